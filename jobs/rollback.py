"""Makes an earlier version current."""

import argparse

from xdeepfm.pipelines.retraining.registry import Registry


def run(arguments: argparse.Namespace) -> None:
    print(f"The current version is {Registry(arguments.output).rollback(arguments.to)}.")
