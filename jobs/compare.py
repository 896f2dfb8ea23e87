"""Measures one or more models on labelled raw rows."""

import argparse
import contextlib
import functools
import logging

from xdeepfm.configs.checks import require, require_choice
from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import CATALOG_FORMAT
from xdeepfm.jobs.console import temporary_log
from xdeepfm.jobs.predict import input_for_query
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.evaluation.report.comparison import as_text
from xdeepfm.pipelines.readers import format_names
from xdeepfm.pipelines.runtime.logs import log_warnings
from xdeepfm.pipelines.scoring import compare, files

log = logging.getLogger(__name__)


def run(arguments: argparse.Namespace) -> None:
    source, path = arguments.input, arguments.json
    if arguments.format:
        require_choice(arguments.format, "--format", format_names())
    if path:
        _refuse_other_file(path)
    require(arguments.top_k > 0, "--top-k must be at least 1.")
    models = compare.open_models(arguments.outputs, arguments.versions, arguments.allow)
    first = models[0][1]
    format = arguments.format or files.input_format(first.bundle.url, source)
    slices = arguments.slices
    if slices is not None:
        slices = [name for word in slices for name in word.split(",") if name]
    options = slices, arguments.group, arguments.max_rejected, arguments.top_k

    with contextlib.ExitStack() as stack:
        if in_catalog := format == CATALOG_FORMAT:
            stack.enter_context(temporary_log("compare"))
        chosen, configs = None, [model.config for _, model in models]
        if given := input_for_query(arguments, format, configs, stack):
            from xdeepfm.pipelines.scoring.query_input import QueryOptions, for_compare

            bundles = [(name, model.bundle) for name, model in models]
            also = [*(slices or []), *filter(None, [arguments.group])]
            query_options = QueryOptions.parse(arguments.sql, arguments.date)
            chosen = for_compare(bundles, given, query_options, also)
        if chosen or in_catalog:
            if not in_catalog:
                stack.enter_context(temporary_log("compare"))
            from xdeepfm.pipelines.scoring.spark import SparkRuns

            runs = SparkRuns(source, first.config, chosen, arguments.max_rejected)
            result = compare.compare(models, runs, *options)
            result["rejected"] += runs.rejected
        else:
            read_runs = functools.partial(files.file_runs, source, format)
            result = compare.compare(models, read_runs, *options)
    print(as_text(result), flush=True)
    if path:
        storage.write_json(path, result)
        log.info("Wrote %s", path)
    log_warnings(result["warnings"])


def _refuse_other_file(url: str) -> None:
    """Only an empty file or an earlier comparison may be replaced."""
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
