"""Makes an earlier version current."""

import argparse

from xdeepfm.pipelines.artifacts.versions import Registry
from xdeepfm.pipelines.retraining.rollback import rollback


def run(arguments: argparse.Namespace) -> None:
    name = rollback(Registry(arguments.output), arguments.to, arguments.allow, arguments.force)
    print(f"The current version is {name}.")
