"""The function behind each command of `xdeepfm`.

Each function imports its own pipeline. A command therefore starts quickly, and runs on a machine
that lacks the extras of the other commands.
"""

import codecs
import contextlib
import functools
import json
import logging
import os
import re
from argparse import Namespace
from collections.abc import Sequence
from typing import TYPE_CHECKING

from xdeepfm.configs.checks import check_data, require, require_choice
from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import CATALOG_FORMAT, Config, Data
from xdeepfm.jobs.console import log_to_output, redirect_logs, temporary_log
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts import owned
from xdeepfm.pipelines.artifacts.run import RunFolder
from xdeepfm.pipelines.runtime.extras import check_fbgemm
from xdeepfm.pipelines.runtime.logs import log_warnings

if TYPE_CHECKING:
    from xdeepfm.pipelines.scoring.query_input import InputSchema

log = logging.getLogger(__name__)
LOCAL_POLL_SECONDS, REMOTE_POLL_SECONDS = 1, 10
MAX_DEFAULT_THREADS = 4  # More do not help, because part of each request holds Python's GIL.


def init(arguments: Namespace) -> None:
    from xdeepfm.pipelines import readers
    from xdeepfm.pipelines.autoconfig.inference import infer_config

    data = Data(
        label=arguments.label,
        sql=arguments.sql,
        positive=[arguments.positive] if arguments.positive else None,
        threshold=arguments.threshold,
        encoding=arguments.encoding,
        decimal=arguments.decimal,
        separator=_unescape(arguments.separator),
    )
    check_data(data)
    format = _format_option(arguments) or readers.table_format(arguments.file)
    with temporary_log("init") if format or data.sql else contextlib.nullcontext():
        text = infer_config(arguments.file, data, arguments.no_header, format)
    print(text)


def _unescape(separator: str | None) -> str | None:
    """Turns `\\t`, `\\x01` or Hive's `\\001` into the control character, which is hard to type."""
    escape = r"\\(t|x[0-9a-fA-F]{2}|[0-3][0-7]{2}|u[0-9a-fA-F]{4})"
    if separator and re.fullmatch(escape, separator):
        return codecs.decode(separator, "unicode_escape")
    return separator


def _format_option(arguments: Namespace) -> str | None:
    from xdeepfm.pipelines.readers import format_names

    if arguments.format:
        require_choice(arguments.format, "--format", format_names())
    return arguments.format


def _load_config(arguments: Namespace) -> Config:
    from xdeepfm.pipelines.config import config_to_run

    return config_to_run(arguments.config, arguments.overrides)


def stage(arguments: Namespace) -> None:
    """Runs `run`, `preprocess`, `train`, `evaluate` or `export`."""
    from xdeepfm.pipelines import api

    config = _load_config(arguments)
    options = {"force": arguments.force} if "force" in arguments else {}
    with log_to_output(config.output, owned.RUN, arguments.command):
        getattr(api, arguments.command)(config, **options)


def plan(arguments: Namespace) -> None:
    config = _load_config(arguments)
    with redirect_logs(os.devnull):
        import torch

        check_fbgemm(torch.cuda.is_available())
        from xdeepfm.pipelines.training.distributed.sizing import Cluster, describe

        cluster = Cluster(
            arguments.world_size,
            arguments.gpus_per_node,
            arguments.gpu_memory * 1e9,
            arguments.host_memory * 1e9,
        )
        print(describe(config, cluster))


def sweep(arguments: Namespace) -> None:
    from xdeepfm.pipelines import api
    from xdeepfm.pipelines.experiments.sweep import plan_trials, run_trials

    base, trials = plan_trials(arguments.config, arguments.overrides)
    with log_to_output(base.output, owned.SWEEP, "sweep"):
        run_trials(base, trials, api.export)


def embeddings(arguments: Namespace) -> None:
    from xdeepfm.pipelines.training.embeddings import write_embeddings

    write_embeddings(arguments.output, arguments.feature, arguments.file)


def predict(arguments: Namespace) -> None:
    from xdeepfm.pipelines.artifacts.bundle import find_bundle
    from xdeepfm.pipelines.scoring import files, inputs

    format = _format_option(arguments) or inputs.input_format(arguments.output, arguments.input)
    bundle, query = find_bundle(arguments.output), None
    options = arguments.input, arguments.result, arguments.max_rejected, format, arguments.allow
    with contextlib.ExitStack() as stack:
        if needs_spark := arguments.spark or format == CATALOG_FORMAT:
            stack.enter_context(temporary_log("predict"))
        if schema := _input_schema(arguments, format, [bundle.settings()], stack):
            from xdeepfm.pipelines.scoring.query_input import QueryOptions, query_for_predict

            query_options = QueryOptions.parse(arguments.sql, arguments.date)
            query = query_for_predict(bundle, schema, query_options)
        if not (needs_spark or query):
            files.predict(bundle.url, *options)
            return
        if not needs_spark:
            stack.enter_context(temporary_log("predict"))
        from xdeepfm.pipelines.scoring import spark

        (spark.predict if arguments.spark else spark.predict_on_driver)(bundle.url, *options, query)


def compare(arguments: Namespace) -> None:
    from xdeepfm.pipelines.evaluation.comparison import format_comparison
    from xdeepfm.pipelines.scoring import inputs
    from xdeepfm.pipelines.scoring.compare import compare as compare_models
    from xdeepfm.pipelines.scoring.compare import open_models

    source, format = arguments.input, _format_option(arguments)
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


def serve(arguments: Namespace) -> None:
    from xdeepfm.pipelines.scoring.server import app
    from xdeepfm.pipelines.scoring.server.reloading import CurrentModel

    require(0 <= arguments.port < 2**16, f"--port cannot be {arguments.port}.")
    for name in ("threads", "max_requests", "max_body", "poll"):
        value, flag = getattr(arguments, name), "--" + name.replace("_", "-")
        require(value is None or 0 < value < 10**6, f"{flag} cannot be {value}.")
    token = os.environ.get("XDEEPFM_TOKEN")
    require(token is None or bool(token.strip()), "XDEEPFM_TOKEN is empty. Set it, or unset it.")

    current = CurrentModel(arguments.output, arguments.allow)
    if arguments.wait:
        current.try_reload()
    else:
        current.load()
    is_local = storage.local_path(arguments.output)
    with app.listen(arguments.host, arguments.port) as listener:
        app.serve(
            current,
            listener,
            app.Limits(round(arguments.max_body * 1e6), arguments.max_requests),
            token and token.strip(),
            arguments.threads or min(MAX_DEFAULT_THREADS, len(os.sched_getaffinity(0))),
            arguments.poll or (LOCAL_POLL_SECONDS if is_local else REMOTE_POLL_SECONDS),
        )


def onnx(arguments: Namespace) -> None:
    from xdeepfm.pipelines.scoring.onnx import write_onnx

    if not arguments.file.lower().endswith(".onnx"):
        raise UserError(f"The graph's file, {arguments.file}, must end in .onnx.")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    write_onnx(arguments.output, arguments.file, arguments.allow)


def retrain(arguments: Namespace) -> None:
    from xdeepfm.pipelines import api
    from xdeepfm.pipelines.retraining import cycle

    config = _load_config(arguments)
    date = config.retrain.periods.named(arguments.date)
    cycle.require_retrainable(config, date)
    if arguments.next:
        others = arguments.stage, arguments.catch_up, arguments.force, arguments.accept
        require(not any([*others, arguments.rebuild]), "--next runs nothing, so use it alone.")
        print(cycle.next_stage(config, date))
        return
    log_name = f"{date}-{arguments.stage or 'retrain'}"
    with log_to_output(config.output, owned.REGISTRY, log_name), contextlib.ExitStack() as stack:
        if cycle.needs_spark(config, [arguments.stage]):
            from xdeepfm.pipelines.engine.session import JobNeeds, spark_on_demand

            # Under spark-submit this starts Spark. YARN requires that even if the date is done.
            stack.enter_context(spark_on_demand(config.spark, needs=JobNeeds.of(config)))
        api.retrain(
            config,
            date,
            stage=arguments.stage,
            catch_up=arguments.catch_up,
            force=arguments.force,
            rebuild=arguments.rebuild,
            accept=arguments.accept,
        )


def refresh(arguments: Namespace) -> None:
    from xdeepfm.pipelines import api

    config = _load_config(arguments)
    with redirect_logs(RunFolder(config.output).log_url("refresh")):
        api.refresh(
            config,
            until=arguments.until,
            rebuild=arguments.rebuild,
            force=arguments.force,
            forget_snapshots=arguments.forget_snapshots,
        )


def versions(arguments: Namespace) -> None:
    from xdeepfm.pipelines.artifacts.versions import Registry
    from xdeepfm.pipelines.retraining import status

    summary = status.summary(Registry(arguments.output))
    if not (summary["versions"] or summary["days"] or summary["last_run"]):
        raise status.no_versions(arguments.output)
    if arguments.json:
        print(json.dumps(summary, indent=2))
    elif arguments.prometheus:
        print(status.prometheus(summary), end="")
    else:
        print(status.as_text(summary))


def copy(arguments: Namespace) -> None:
    from xdeepfm.pipelines.artifacts.copying import copy_model

    copy_model(arguments.output, arguments.folder)


def rollback(arguments: Namespace) -> None:
    from xdeepfm.pipelines.artifacts.versions import Registry
    from xdeepfm.pipelines.retraining.versions import rollback as roll_back

    name = roll_back(Registry(arguments.output), arguments.to, arguments.allow, arguments.force)
    print(f"The current version is {name}.")
