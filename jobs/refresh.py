"""Brings the lookups up to date. Run it as `xdeepfm refresh`, or with spark-submit."""

import argparse
import sys

from xdeepfm.jobs import cli
from xdeepfm.jobs.console import redirect_logs
from xdeepfm.pipelines import api
from xdeepfm.pipelines.artifacts.run import RunFolder
from xdeepfm.pipelines.config import config_to_run


def run(arguments: argparse.Namespace) -> None:
    config = config_to_run(arguments.config, arguments.overrides)
    with redirect_logs(RunFolder(config.output).log_url("refresh")):
        api.refresh(
            config,
            until=arguments.until,
            rebuild=arguments.rebuild,
            force=arguments.force,
            forget_snapshots=arguments.forget_snapshots,
        )


if __name__ == "__main__":
    sys.exit(cli.main(["refresh", *sys.argv[1:]]))
