"""One date of scheduled retraining. spark-submit and torchrun can each run their stage of it."""

import argparse
import contextlib
import os
import sys

from xdeepfm.configs.checks import require
from xdeepfm.configs.errors import UserError
from xdeepfm.jobs import cli, worker
from xdeepfm.jobs.console import logged_in
from xdeepfm.pipelines import api
from xdeepfm.pipelines.artifacts import layouts
from xdeepfm.pipelines.config import config_to_run
from xdeepfm.pipelines.retraining import cycle
from xdeepfm.pipelines.retraining.attempt import Attempt
from xdeepfm.pipelines.training.distributed.launch import RankTask


def run(arguments: argparse.Namespace) -> None:
    config = config_to_run(arguments.config, arguments.overrides)
    cycle.refuse_unfit(config, str(arguments.date))
    if arguments.next:
        others = arguments.stage, arguments.catch_up, arguments.force, arguments.accept
        require(not any([*others, arguments.rebuild]), "--next runs nothing, so use it alone.")
        print(cycle.next_stage(config, str(arguments.date)))
        return
    name = f"{arguments.date}-{arguments.stage or 'retrain'}"
    with logged_in(config.output, layouts.REGISTRY, name), contextlib.ExitStack() as stack:
        if cycle.needs_spark(config, [arguments.stage]):
            from xdeepfm.pipelines.engine.new_session import JobNeeds
            from xdeepfm.pipelines.engine.session import spark_on_demand

            # Under spark-submit this starts Spark, as YARN requires even of a day that is done.
            stack.enter_context(spark_on_demand(config.spark, needs=JobNeeds.of(config)))
        api.retrain(
            config,
            arguments.date,
            stage=arguments.stage,
            catch_up=arguments.catch_up,
            force=arguments.force,
            rebuild=arguments.rebuild,
            accept=arguments.accept,
        )


def _rank_task() -> RankTask | None:
    arguments = cli.parse(["retrain", *sys.argv[1:]])
    if arguments.stage != "train":
        raise UserError("Under torchrun, add `--stage train`.")
    attempt = Attempt.of(config_to_run(arguments.config, arguments.overrides), str(arguments.date))
    if attempt is None or attempt.is_judged():
        return None
    return RankTask("train", attempt.config, attempt.parent())


if __name__ == "__main__":
    if "TORCHELASTIC_RUN_ID" in os.environ:
        worker.main(_rank_task)
    sys.exit(cli.main(["retrain", *sys.argv[1:]]))
