"""Scores a file of raw rows."""

import argparse

from xdeepfm.pipelines.scoring.predict import predict


def run(arguments: argparse.Namespace) -> None:
    predict(arguments.output, arguments.input, arguments.result, arguments.max_rejected)
