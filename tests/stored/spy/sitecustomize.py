"""Notes which file each xdeepfm module comes from, in every process that has this on its path."""

import json
import os
import sys


def role():
    if "pyspark.daemon" in sys.orig_argv or "pyspark.worker" in sys.orig_argv:
        return "Spark worker"
    return "rank" if "RANK" in os.environ else "command"


class Spy:
    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] != "xdeepfm":
            return None
        for finder in sys.meta_path:
            if finder is not self and (spec := finder.find_spec(name, path, target)):
                with open(os.environ["IMPORTS_LOG"], "a") as log:
                    log.write(json.dumps([role(), spec.origin]) + "\n")
                return spec
        return None


sys.meta_path.insert(0, Spy())
