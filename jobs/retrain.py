"""Runs `xdeepfm retrain` under spark-submit, or its training stage under torchrun."""

import os
import sys

from xdeepfm.configs.errors import UserError
from xdeepfm.jobs import cli, worker
from xdeepfm.pipelines.config import config_to_run
from xdeepfm.pipelines.retraining.attempt import Attempt
from xdeepfm.pipelines.training.distributed.launch import RankTask


def _rank_task() -> RankTask | None:
    arguments = cli.parse(["retrain", *sys.argv[1:]])
    if arguments.stage != "train":
        raise UserError("Under torchrun, add `--stage train`.")
    config = config_to_run(arguments.config, arguments.overrides)
    attempt = Attempt.of(config, config.retrain.periods.named(arguments.date))
    if attempt is None or attempt.is_judged():
        return None
    return RankTask("train", attempt.config, attempt.parent())


if __name__ == "__main__":
    if "TORCHELASTIC_RUN_ID" in os.environ:
        worker.main(_rank_task)
    sys.exit(cli.main(["retrain", *sys.argv[1:]]))
