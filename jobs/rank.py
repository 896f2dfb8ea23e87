"""The entry point of the ranks that pipelines/training/distributed/launch.py starts."""

import os
import pickle
import sys
from dataclasses import replace
from pathlib import Path

from xdeepfm.jobs import worker

if __name__ == "__main__":
    task_path, store_path, warnings_path, failures_path, level = sys.argv[1:]
    # The launcher's paths vanish if it is killed, and the ranks must then still save.
    store = f"/proc/self/fd/{os.open(store_path, os.O_RDWR)}"
    with (
        open(warnings_path, "a", encoding="utf-8") as warnings,
        open(failures_path, "a", encoding="utf-8") as failures,
    ):
        worker.main(
            lambda: replace(pickle.loads(Path(task_path).read_bytes()), store_file=store),
            warnings,
            failures,
            int(level),
        )
