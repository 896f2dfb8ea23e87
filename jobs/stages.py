"""The commands `run`, `preprocess`, `train`, `evaluate` and `export`."""

import argparse

from xdeepfm.jobs.console import logged_in
from xdeepfm.pipelines import api
from xdeepfm.pipelines.artifacts import layouts
from xdeepfm.pipelines.config import config_to_run


def run(arguments: argparse.Namespace) -> None:
    config = config_to_run(arguments.config, arguments.overrides)
    stage = getattr(api, arguments.command)
    with logged_in(config.output, layouts.RUN, arguments.command):
        stage(config, **{"force": arguments.force} if "force" in arguments else {})
