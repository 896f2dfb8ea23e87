"""Trains every point of a grid, and ranks the points by their validation score."""

import argparse

from xdeepfm.jobs.console import logged_in
from xdeepfm.pipelines.artifacts import layouts
from xdeepfm.pipelines.experiments.sweep import plan_trials, run_trials


def run(arguments: argparse.Namespace) -> None:
    base, trials = plan_trials(arguments.config, arguments.overrides)
    with logged_in(base.output, layouts.SWEEP, "sweep"):
        run_trials(base, trials)
