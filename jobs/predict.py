"""Scores raw rows. Run it as `xdeepfm predict`, or with spark-submit."""

import argparse
import contextlib
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from xdeepfm.configs.checks import require, require_choice
from xdeepfm.configs.schema import CATALOG_FORMAT, Config
from xdeepfm.jobs import cli
from xdeepfm.jobs.console import temporary_log
from xdeepfm.pipelines.artifacts.bundle import find_bundle
from xdeepfm.pipelines.readers import format_names
from xdeepfm.pipelines.scoring import files

if TYPE_CHECKING:
    from xdeepfm.pipelines.scoring.query_input import Input


def run(arguments: argparse.Namespace) -> None:
    if arguments.format:
        require_choice(arguments.format, "--format", format_names())
    format = arguments.format or files.input_format(arguments.output, arguments.input)
    bundle, chosen = find_bundle(arguments.output), None
    words = arguments.input, arguments.result, arguments.max_rejected, format, arguments.allow
    with contextlib.ExitStack() as stack:
        if needs_spark := arguments.spark or format == CATALOG_FORMAT:
            stack.enter_context(temporary_log("predict"))
        if given := input_for_query(arguments, format, [bundle.settings()], stack):
            from xdeepfm.pipelines.scoring.query_input import QueryOptions, for_predict

            chosen = for_predict(bundle, given, QueryOptions.parse(arguments.sql, arguments.date))
        if not (needs_spark or chosen):
            files.predict(bundle.url, *words)
            return
        if not needs_spark:
            stack.enter_context(temporary_log("predict"))
        from xdeepfm.pipelines.scoring import spark

        (spark.predict if arguments.spark else spark.predict_here)(bundle.url, *words, chosen)


def input_for_query(
    arguments: argparse.Namespace,
    format: str | None,
    configs: Sequence[Config],
    stack: contextlib.ExitStack,
) -> "Input | None":
    """Returns the input's columns, or None if no query may run over it."""
    queries = [config.data.sql for config in configs if config.data.sql]
    require(not arguments.sql or bool(queries), "--sql: the model has no data.sql.")
    is_dated = any("{date" in query for query in queries)
    require(not arguments.date or is_dated, "--date: the model has no data.sql with {date}.")
    if not queries or arguments.sql is False:
        return None
    if format == CATALOG_FORMAT:
        from xdeepfm.pipelines.scoring.spark import catalog_input

        return stack.enter_context(catalog_input(arguments.input))
    from xdeepfm.pipelines.scoring.query_input import of_files

    return of_files(arguments.input, format, configs)


if __name__ == "__main__":
    sys.exit(cli.main(["predict", "--spark", *sys.argv[1:]]))
