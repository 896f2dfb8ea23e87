"""Scores raw rows. Run it as `xdeepfm predict`, or with spark-submit."""

import argparse
import sys

from xdeepfm.configs.checks import require_choice
from xdeepfm.configs.schema import CATALOG_FORMAT
from xdeepfm.jobs import cli
from xdeepfm.jobs.console import temporary_log
from xdeepfm.pipelines.io.readers import format_names
from xdeepfm.pipelines.scoring import files


def run(arguments: argparse.Namespace) -> None:
    words = arguments.output, arguments.input, arguments.result, arguments.max_rejected
    if arguments.format:
        require_choice(arguments.format, "--format", format_names())
    format = arguments.format or files.input_format(arguments.output, arguments.input)
    if not arguments.spark and format != CATALOG_FORMAT:
        files.predict(*words, format, arguments.allow)
        return
    from xdeepfm.pipelines.scoring import spark as spark_scoring

    with temporary_log("predict"):
        if arguments.spark:
            spark_scoring.predict(*words, format, arguments.allow)
        else:
            spark_scoring.predict_here(*words, arguments.allow)


if __name__ == "__main__":
    sys.exit(cli.main(["predict", "--spark", *sys.argv[1:]]))
