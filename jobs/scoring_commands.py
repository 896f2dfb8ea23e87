"""The commands that score rows with a trained model, each with its arguments.

As in commands.py, each function imports its own pipeline.
"""

import argparse
import contextlib
import functools
import json
import logging
import os
from argparse import Namespace
from collections.abc import Sequence
from typing import TYPE_CHECKING

from xdeepfm.configs.checks import require
from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import CATALOG_FORMAT, Config
from xdeepfm.jobs.console import (
    MODEL_FOLDER,
    RUN_FOLDER,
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
    from xdeepfm.pipelines.scoring.query_input import ChosenQuery, InputSchema

log = logging.getLogger(__name__)
SAMPLED_SHARE, MAX_WORKERS = 0.1, 256
MAX_DEFAULT_THREADS = 4  # More do not help, because part of each request holds Python's GIL.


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
    with contextlib.ExitStack() as stack:
        if needs_spark := arguments.spark or format == CATALOG_FORMAT:
            stack.enter_context(temporary_log("predict"))
        query = _query_to_run(arguments, bundle, format, stack)
        if not (needs_spark or query):
            files.predict(bundle.url, *options)
            return
        if not needs_spark:
            stack.enter_context(temporary_log("predict"))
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
    with contextlib.ExitStack() as stack:
        if in_catalog := format == CATALOG_FORMAT:
            stack.enter_context(temporary_log("explain"))
        query = _query_to_run(arguments, model.bundle, format, stack)
        if query and not in_catalog:
            stack.enter_context(temporary_log("explain"))
        options = chosen, format, query, arguments.max_rejected
        for row in explain_files.explain_input(model, arguments.input, *options):
            text = json.dumps(row) if arguments.json else explain_files.as_text(row, arguments.top)
            print(text, flush=True)


def _query_to_run(
    arguments: Namespace, bundle: "Bundle", format: str | None, stack: contextlib.ExitStack
) -> "ChosenQuery | None":
    if not (schema := _input_schema(arguments, format, [bundle.settings()], stack)):
        return None
    from xdeepfm.pipelines.scoring.query_input import QueryOptions, query_for_predict

    return query_for_predict(bundle, schema, QueryOptions.parse(arguments.sql, arguments.date))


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

    with contextlib.ExitStack() as stack:
        if in_catalog := format == CATALOG_FORMAT:
            stack.enter_context(temporary_log("compare"))
        query, configs = None, [model.config for _, model in models]
        if schema := _input_schema(arguments, format, configs, stack):
            from xdeepfm.pipelines.scoring.query_input import QueryOptions, query_for_compare

            bundles = [(name, model.bundle) for name, model in models]
            extra_columns = [*(slices or []), *filter(None, [arguments.group])]
            query_options = QueryOptions.parse(arguments.sql, arguments.date)
            query = query_for_compare(bundles, schema, query_options, extra_columns)
        if query or in_catalog:
            if not in_catalog:
                stack.enter_context(temporary_log("compare"))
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


def add_serve_arguments(parser: Parser) -> None:
    parser.epilog = "If XDEEPFM_TOKEN is set, requests must send it as a bearer token."
    add = parser.add_argument
    add("output", metavar="OUTPUT_DIR", help=RUN_FOLDER)
    add("--host", default="127.0.0.1", help="Address to listen on (default: 127.0.0.1).")
    add(
        "--port",
        type=int,
        default=8080,
        help="Port to listen on, or 0 for any free port (default: 8080).",
    )
    add(
        "--workers",
        type=int,
        default=1,
        metavar="N",
        help="Number of processes that answer requests; give one for each core (default: 1).",
    )
    add(
        "--threads",
        type=int,
        metavar="N",
        help="Number of scoring threads in each worker (default: its share of the cores, up to 4).",
    )
    add(
        "--max-requests",
        type=int,
        default=32,
        metavar="N",
        help="Most requests in flight in each worker; more get status 503 (default: 32).",
    )
    add(
        "--max-body",
        type=float,
        default=8,
        metavar="MB",
        help="Maximum size of a request's body, in megabytes (default: 8).",
    )
    add(
        "--poll",
        type=float,
        metavar="SECONDS",
        help="Seconds between checks for a new model (default: 1, or 10 in an object store).",
    )
    add(
        "--wait",
        action="store_true",
        help="Start even if there is no model yet, and become ready once there is one.",
    )
    add("--log-requests", metavar="URL", help="Write a sample of the requests there, as Parquet.")
    add("--shadow", metavar="OUTPUT_DIR", help="Also score a sample with this model, for metrics.")
    for flag, use in (("--log-share", "is logged"), ("--shadow-share", "the shadow scores")):
        text = f"Share of the requests that {use} (default: {SAMPLED_SHARE})."
        add(flag, type=float, metavar="SHARE", help=text)
    add_allow(parser)


def serve(arguments: Namespace) -> None:
    from xdeepfm.pipelines.scoring.server import run
    from xdeepfm.pipelines.scoring.server.settings import Settings

    require(0 <= arguments.port < 2**16, f"--port cannot be {arguments.port}.")
    workers = arguments.workers
    require(
        0 < workers <= MAX_WORKERS, f"--workers must be from 1 to {MAX_WORKERS}, not {workers}."
    )
    for name in ("threads", "max_requests", "max_body", "poll"):
        value, flag = getattr(arguments, name), "--" + name.replace("_", "-")
        require(value is None or 0 < value < 10**6, f"{flag} cannot be {value}.")
    for flag, share, needed, url in (
        ("--log-share", arguments.log_share, "--log-requests", arguments.log_requests),
        ("--shadow-share", arguments.shadow_share, "--shadow", arguments.shadow),
    ):
        require(url != "", f"{needed} is empty.")
        require(share is None or url is not None, f"{flag} needs {needed}.")
        require(share is None or 0 < share <= 1, f"{flag} must be above 0 and at most 1.")
    token = os.environ.get("XDEEPFM_TOKEN")
    require(token is None or bool(token.strip()), "XDEEPFM_TOKEN is empty. Set it, or unset it.")

    cores = max(1, len(os.sched_getaffinity(0)) // workers)
    settings = Settings(
        url=arguments.output,
        allow=arguments.allow,
        wait=arguments.wait,
        poll_seconds=arguments.poll,
        token=token and token.strip(),
        workers=workers,
        threads=arguments.threads or min(MAX_DEFAULT_THREADS, cores),
        max_requests=arguments.max_requests,
        max_body_bytes=round(arguments.max_body * 1e6),
        log_url=arguments.log_requests,
        log_share=arguments.log_share or SAMPLED_SHARE,
        shadow_url=arguments.shadow,
        shadow_share=arguments.shadow_share or SAMPLED_SHARE,
    )
    run.serve(settings, arguments.host, arguments.port)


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


def _input_schema(
    arguments: Namespace,
    format: str | None,
    configs: Sequence[Config],
    stack: contextlib.ExitStack,
) -> "InputSchema | None":
    """Describes the input for the models' `data.sql`, or returns None if no query may run."""
    queries = [config.data.sql for config in configs if config.data.sql]
    require(not arguments.sql or bool(queries), "--sql: the model has no data.sql.")
    is_dated = any("{date" in query for query in queries)
    require(not arguments.date or is_dated, "--date: the model has no data.sql with {date}.")
    if not queries or arguments.sql is False:
        return None
    if format == CATALOG_FORMAT:
        from xdeepfm.pipelines.scoring.spark import catalog_schema

        return stack.enter_context(catalog_schema(arguments.input))
    from xdeepfm.pipelines.scoring.query_input import schema_of_files

    return schema_of_files(arguments.input, format, configs)
