"""The function behind each command of `xdeepfm`, but for those that score rows.

Each function imports its own pipeline. A command therefore starts quickly, and runs on a machine
that lacks the extras of the other commands.
"""

import codecs
import contextlib
import json
import re
from argparse import Namespace
from dataclasses import fields

from xdeepfm.configs.checks import require
from xdeepfm.configs.schema import Config, Data
from xdeepfm.jobs.console import (
    format_option,
    log_to_output,
    progress_on_stderr,
    redirect_logs,
    temporary_log,
)
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts import owned
from xdeepfm.pipelines.artifacts.run import RunFolder
from xdeepfm.pipelines.runtime.extras import check_fbgemm


def init(arguments: Namespace) -> None:
    from xdeepfm.pipelines import readers
    from xdeepfm.pipelines.autoconfig.inference import infer_config
    from xdeepfm.pipelines.autoconfig.options import declare

    data = Data(
        label=arguments.label[0],
        sql=arguments.sql,
        positive=[arguments.positive] if arguments.positive else None,
        threshold=arguments.threshold,
        encoding=arguments.encoding,
        decimal=arguments.decimal,
        separator=_unescape(arguments.separator),
    )
    data, declared = declare(data, arguments.label[1:], arguments.join, arguments.overrides)
    format = format_option(arguments) or readers.table_format(arguments.file)
    with temporary_log("init") if format or data.sql or data.joins else contextlib.nullcontext():
        text = infer_config(arguments.file, data, arguments.no_header, format, declared)
    print(text)


def _unescape(separator: str | None) -> str | None:
    """Turns `\\t`, `\\x01` or Hive's `\\001` into the control character, which is hard to type."""
    escape = r"\\(t|x[0-9a-fA-F]{2}|[0-3][0-7]{2}|u[0-9a-fA-F]{4})"
    if separator and re.fullmatch(escape, separator):
        return codecs.decode(separator, "unicode_escape")
    return separator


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
    with temporary_log("plan"):
        import torch

        check_fbgemm(torch.cuda.is_available())
        from xdeepfm.pipelines.planning.hardware import Hardware
        from xdeepfm.pipelines.planning.text import describe_plan

        given = {field.name: getattr(arguments, field.name, None) for field in fields(Hardware)}
        print(describe_plan(config, arguments.rows, Hardware(**given)))


def sweep(arguments: Namespace) -> None:
    from xdeepfm.pipelines import api
    from xdeepfm.pipelines.experiments.search import plan_sweep

    search = plan_sweep(arguments.config, arguments.overrides, arguments.trials, arguments.time)
    with log_to_output(search.base.output, owned.SWEEP, "sweep"):
        search.run(api.export)


def select(arguments: Namespace) -> None:
    from xdeepfm.pipelines import api

    config = _load_config(arguments)
    folder = storage.join(config.output, owned.SELECTION_NAME)
    with progress_on_stderr(), log_to_output(folder, owned.SELECTION, "select"):
        text = api.select(config)
    print(text, end="")


def embeddings(arguments: Namespace) -> None:
    from xdeepfm.pipelines.training.embeddings import write_embeddings

    write_embeddings(arguments.output, arguments.feature, arguments.file)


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
