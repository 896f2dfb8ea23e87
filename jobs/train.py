"""Trains, or continues to. Run it with torchrun, or as `xdeepfm train`."""

import argparse

from xdeepfm.jobs import worker
from xdeepfm.jobs.arguments import add_config
from xdeepfm.pipelines.config import config_to_run
from xdeepfm.pipelines.training.distributed.launch import RankTask


def _task() -> RankTask:
    parser = argparse.ArgumentParser(description=__doc__)
    add_config(parser)
    arguments = parser.parse_args()
    return RankTask("train", config_to_run(arguments.config, arguments.overrides))


if __name__ == "__main__":
    worker.main(_task)
