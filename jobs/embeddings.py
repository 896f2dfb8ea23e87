"""Writes a feature's trained embeddings, with their ids."""

import argparse

from xdeepfm.pipelines.training.embeddings import write_embeddings


def run(arguments: argparse.Namespace) -> None:
    write_embeddings(arguments.output, arguments.feature, arguments.file)
