"""The commands that score rows with a trained model, each with its arguments.

As in commands.py, each function imports its own pipeline.
"""

import argparse
import contextlib
import functools
import json
import logging
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from xdeepfm.configs.checks import require
from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import CATALOG_FORMAT, Config
from xdeepfm.jobs.console import (
    MODEL_FOLDER,
    Parser,
    add_allow,
    add_format,
    format_option,
    temporary_log,
)
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.runtime.logs import log_warnings

if TYPE_CHECKING:
    from xdeepfm.pipelines.artifacts.bundle import Bundle
    from xdeepfm.pipelines.scoring.query_input import ChosenQuery, InputSchema, QueryOptions

log = logging.getLogger(__name__)


def add_predict_arguments(parser: Parser) -> None:
    add = parser.add_argument
    add("output", metavar="OUTPUT_DIR", help=MODEL_FOLDER)
    add(
        "input",
        metavar="INPUT",
        help="The file, folder, glob or table to score. It needs no labels.",
    )
    add("result", metavar="RESULT", help="The .csv or .parquet file to write.")
    add("--spark", action="store_true", help="Score with Spark. RESULT is then a folder of files.")
    _add_input_options(parser)
    add_allow(parser)


def predict(arguments: Namespace) -> None:
    from xdeepfm.pipelines.artifacts.bundle import find_bundle
    from xdeepfm.pipelines.scoring import files, inputs

    format = format_option(arguments) or inputs.input_format(arguments.output, arguments.input)
    bundle = find_bundle(arguments.output)
    options = arguments.input, arguments.result, arguments.max_rejected, format, arguments.allow
    choose = functools.partial(_query_for_predict, bundle)
    with _input_query(arguments, format, [bundle.settings()], choose, arguments.spark) as query:
        if not (arguments.spark or query or format == CATALOG_FORMAT):
            files.predict(bundle.url, *options)
            return
        from xdeepfm.pipelines.scoring import spark

        (spark.predict if arguments.spark else spark.predict_on_driver)(bundle.url, *options, query)


def add_explain_arguments(parser: Parser) -> None:
    add = parser.add_argument
    add("output", metavar="OUTPUT_DIR", help=MODEL_FOLDER)
    add("input", metavar="INPUT", help="The file, folder, glob or table of raw rows.")
    add(
        "--rows",
        metavar="NUMBERS",
        help="The rows to explain, counted from 1, as in 7,20-25 or all (default: the first 3).",
    )
    shown = parser.add_mutually_exclusive_group().add_argument
    shown(
        "--top", type=int, default=20, metavar="N", help="Number of features to list (default: 20)."
    )
    shown(
        "--json", action="store_true", help="Print a line of JSON for each row, with every feature."
    )
    _add_input_options(parser)
    add_allow(parser)


def explain(arguments: Namespace) -> None:
    from xdeepfm.pipelines.artifacts.bundle import find_bundle
    from xdeepfm.pipelines.scoring import explain_files, inputs
    from xdeepfm.pipelines.scoring.predictor import Predictor

    require(arguments.top > 0, "--top must be at least 1.")
    if arguments.json:  # progress would go to stdout too
        logging.getLogger("xdeepfm").setLevel(logging.WARNING)
    chosen = explain_files.parse_rows(arguments.rows)
    format = format_option(arguments) or inputs.input_format(arguments.output, arguments.input)
    model = Predictor(find_bundle(arguments.output), allow=arguments.allow)
    choose = functools.partial(_query_for_predict, model.bundle)
    with _input_query(arguments, format, [model.config], choose) as query:
        options = chosen, format, query, arguments.max_rejected
        for row in explain_files.explain_input(model, arguments.input, *options):
            text = json.dumps(row) if arguments.json else explain_files.as_text(row, arguments.top)
            print(text, flush=True)


def _query_for_predict(
    bundle: "Bundle", schema: "InputSchema", options: "QueryOptions"
) -> "ChosenQuery | None":
    from xdeepfm.pipelines.scoring.query_input import query_for_predict

    return query_for_predict(bundle, schema, options)


def add_compare_arguments(parser: Parser) -> None:
    add = parser.add_argument
    add("input", metavar="INPUT", help="The file, folder, glob or table of labelled rows.")
    add(
        "outputs",
        nargs="+",
        metavar="OUTPUT_DIR",
        help="A run's output folder, a version's folder or a bundle. The first is the baseline.",
    )
    add(
        "--versions",
        nargs="*",
        metavar="VERSION",
        help="Compare these versions of one OUTPUT_DIR, or all of its versions if none is named.",
    )
    add("--slices", nargs="*", metavar="NAME", help="Features or columns to slice the metrics by.")
    add("--group", metavar="COLUMN", help="Use this column instead of the models' data.group.")
    add(
        "--top-k",
        type=int,
        default=10,
        metavar="K",
        help="Number of top positions that NDCG and the hit rate count (default: 10).",
    )
    add("--json", metavar="FILE", help="Also write the result to this JSON file.")
    _add_input_options(parser)
    add_allow(parser)


def compare(arguments: Namespace) -> None:
    from xdeepfm.pipelines.evaluation.comparison import format_comparison
    from xdeepfm.pipelines.scoring import inputs
    from xdeepfm.pipelines.scoring.compare import compare as compare_models
    from xdeepfm.pipelines.scoring.compare import open_models

    source, format = arguments.input, format_option(arguments)
    if arguments.json:
        _check_comparison_file(arguments.json)
    require(arguments.top_k > 0, "--top-k must be at least 1.")
    models = open_models(arguments.outputs, arguments.versions, arguments.allow)
    baseline = models[0][1]
    format = format or inputs.input_format(baseline.bundle.url, source)
    slices = arguments.slices
    if slices is not None:
        slices = [name for word in slices for name in word.split(",") if name]
    options = slices, arguments.group, arguments.max_rejected, arguments.top_k

    def choose(schema: "InputSchema", query_options: "QueryOptions") -> "ChosenQuery | None":
        from xdeepfm.pipelines.scoring.query_input import query_for_compare

        bundles = [(name, model.bundle) for name, model in models]
        extra_columns = [*(slices or []), *filter(None, [arguments.group])]
        return query_for_compare(bundles, schema, query_options, extra_columns)

    with _input_query(arguments, format, [model.config for _, model in models], choose) as query:
        if query or format == CATALOG_FORMAT:
            from xdeepfm.pipelines.scoring.spark import SparkInputReader

            reader = SparkInputReader(source, baseline.config, query, arguments.max_rejected)
            result = compare_models(models, reader, *options)
            result["rejected"] += reader.rejected
        else:
            read_files = functools.partial(inputs.read_input, source, format)
            result = compare_models(models, read_files, *options)
    print(format_comparison(result), flush=True)
    if arguments.json:
        storage.write_json(arguments.json, result)
        log.info("Wrote %s", arguments.json)
    log_warnings(result["warnings"])


def _check_comparison_file(url: str) -> None:
    """Refuses to replace anything but an empty file or an earlier comparison."""
    if not storage.exists(url):
        return
    if storage.is_file(url):
        with storage.open_file(url) as file:
            start = b"".join(file.read(100).split())
        if not start or start.startswith(b'{"kind":"comparison"'):
            return
    raise UserError(
        f"{url} is there already, and is not an earlier comparison. Choose another name."
    )


def add_onnx_arguments(parser: Parser) -> None:
    parser.add_argument("output", metavar="OUTPUT_DIR", help=MODEL_FOLDER)
    parser.add_argument("file", metavar="FILE", help="The .onnx file to write.")
    add_allow(parser)


def onnx(arguments: Namespace) -> None:
    from xdeepfm.pipelines.scoring.onnx import write_onnx

    if not arguments.file.lower().endswith(".onnx"):
        raise UserError(f"The graph's file, {arguments.file}, must end in .onnx.")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    write_onnx(arguments.output, arguments.file, arguments.allow)


def _add_input_options(parser: Parser) -> None:
    add = parser.add_argument
    add(
        "--sql",
        action=argparse.BooleanOptionalAction,
        help="Run data.sql over INPUT, with Spark. By default it runs if INPUT lacks its outputs.",
    )
    add("--date", metavar="YYYY-MM-DD[THH]", help="The period that replaces {date} in data.sql.")
    add(
        "--max-rejected",
        type=float,
        metavar="SHARE",
        help="Maximum share of rows that may be unreadable (default: the run's data.max_rejected).",
    )
    add_format(parser)


@contextlib.contextmanager
def _input_query(
    arguments: Namespace,
    format: str | None,
    configs: Sequence[Config],
    choose: Callable[["InputSchema", "QueryOptions"], "ChosenQuery | None"],
    on_spark: bool = False,
) -> Iterator["ChosenQuery | None"]:
    """Yields the models' `data.sql` if it must run. Where Spark runs, its output goes to a log."""
    queries = [config.data.sql for config in configs if config.data.sql]
    require(not arguments.sql or bool(queries), "--sql: the model has no data.sql.")
    is_dated = any("{date" in query for query in queries)
    require(not arguments.date or is_dated, "--date: the model has no data.sql with {date}.")
    with contextlib.ExitStack() as stack:
        chosen, on_spark = None, on_spark or format == CATALOG_FORMAT
        if on_spark:
            stack.enter_context(temporary_log(arguments.command))
        if queries and arguments.sql is not False:
            from xdeepfm.pipelines.scoring.query_input import QueryOptions, schema_of_files

            schema: InputSchema | None
            if format == CATALOG_FORMAT:
                from xdeepfm.pipelines.scoring.spark import catalog_schema

                schema = stack.enter_context(catalog_schema(arguments.input))
            else:
                schema = schema_of_files(arguments.input, format, configs)
            if schema:
                chosen = choose(schema, QueryOptions.parse(arguments.sql, arguments.date))
        if chosen and not on_spark:
            stack.enter_context(temporary_log(arguments.command))
        yield chosen
