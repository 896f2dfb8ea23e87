"""Starts or resumes training under torchrun."""

import argparse

from xdeepfm.jobs import worker
from xdeepfm.jobs.console import add_config_arguments
from xdeepfm.pipelines.config import config_to_run
from xdeepfm.pipelines.training.distributed.launch import RankTask


def _rank_task() -> RankTask:
    parser = argparse.ArgumentParser(description=__doc__)
    add_config_arguments(parser)
    arguments = parser.parse_args()
    return RankTask("train", config_to_run(arguments.config, arguments.overrides))


if __name__ == "__main__":
    worker.main(_rank_task)
