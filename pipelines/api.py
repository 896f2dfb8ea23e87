"""The Python API, with a function for each stage. `xdeepfm` exports them, and the CLI calls them.

Each stage imports Spark or torch itself, because a machine may have only one of the two.
"""

import contextlib
import datetime
import functools
import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from xdeepfm.configs.durations import SECOND
from xdeepfm.configs.errors import UserError, nearest
from xdeepfm.configs.loader import ConfigSource
from xdeepfm.configs.periods import period_name
from xdeepfm.configs.schema import Config
from xdeepfm.pipelines.artifacts import owned
from xdeepfm.pipelines.artifacts.bundle import Bundle, Rounding, find_bundle
from xdeepfm.pipelines.artifacts.lookups import StoredLookups, folder_in
from xdeepfm.pipelines.artifacts.results import RunMetrics, Verdict
from xdeepfm.pipelines.artifacts.run import RunFolder
from xdeepfm.pipelines.artifacts.usage import ExportUsage
from xdeepfm.pipelines.artifacts.versions import PROMOTED, Registry
from xdeepfm.pipelines.config import check_config, config_to_run
from xdeepfm.pipelines.features.times import parse_time
from xdeepfm.pipelines.preprocess import demo_log
from xdeepfm.pipelines.resume import runs
from xdeepfm.pipelines.resume.datasets import locked_dataset
from xdeepfm.pipelines.retraining import cycle
from xdeepfm.pipelines.retraining.attempt import Attempt
from xdeepfm.pipelines.runtime.extras import naming_missing_extras
from xdeepfm.pipelines.runtime.logs import log_warnings, progress_shown
from xdeepfm.pipelines.scoring import preflight
from xdeepfm.pipelines.storage import naming_full_disks
from xdeepfm.pipelines.tracking.tracker import require_client, send_export
from xdeepfm.pipelines.training.distributed.launch import RankTask, launch

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

log = logging.getLogger(__name__)
# `run` imports these while the ranks start, so that the export can start at once.
_EXPORT_MODULES = [
    "torch",
    "xdeepfm.pipelines.training.export",
    "xdeepfm.pipelines.evaluation.report.page",
]


@dataclass(frozen=True)
class PreprocessResult:
    url: str
    rows: dict[str, int]  # as in the manifest: read = written + rejected + sampled_out
    splits: dict[str, int]  # the number of rows in each split


@dataclass(frozen=True)
class TrainResult:
    output: str
    metrics: RunMetrics  # as in metrics.json


@dataclass(frozen=True)
class ExportResult:
    model: str
    report: str | None  # None until training has finished
    rounding: Rounding | None = None  # None if the tables are stored as float32


@dataclass(frozen=True)
class RunResult:
    output: str
    dataset: PreprocessResult
    metrics: RunMetrics
    model: str
    report: str | None


@dataclass(frozen=True)
class RetrainResult:
    date: str
    promoted: bool  # False if a stage was run alone, or the date is deferred or rolled back
    version: str | None  # the name of the date's candidate
    current: str | None  # the version that is now served
    gate: Verdict | None  # None until the candidate is promoted


@dataclass(frozen=True)
class RefreshResult:
    url: str
    rows: int  # the number of new rows
    time: datetime.datetime | None  # the time up to which the aggregates are complete, in UTC


def preprocess(
    config: Config | ConfigSource,
    *,
    spark: "SparkSession | None" = None,
    train: "DataFrame | None" = None,
) -> PreprocessResult:
    """Builds the dataset, unless it is up to date.

    A `spark` session that is passed in is left running. `train` replaces `data.train`.
    """
    with _stage(config) as config:
        from xdeepfm.pipelines.engine.session import JobNeeds, spark_on_demand
        from xdeepfm.pipelines.preprocess import build

        if config.data.generate:
            log.info(f"Writing a generated click log of {config.data.generate:,} rows.")
            demo_log.write_log(config.output, config.data.generate)
        if train is not None:
            spark = _session_of(train, spark)
        with spark_on_demand(config.spark, spark, JobNeeds.of(config)) as get_spark:
            dataset = build.preprocess(config, get_spark, train=train)
    splits = {name: split.rows for name, split in dataset.splits.items()}
    return PreprocessResult(dataset.url, dataset.rows, splits)


def train(config: Config | ConfigSource) -> TrainResult:
    """Starts or resumes training on `train.nproc` ranks, and evaluates the best checkpoint."""
    with _stage(config) as config:
        return TrainResult(config.output, launch(RankTask("train", config)))


def evaluate(config: Config | ConfigSource) -> TrainResult:
    """Measures the best checkpoint on the validation and test rows."""
    with _stage(config) as config:
        return TrainResult(config.output, launch(RankTask("evaluate", config)))


def export(config: Config | ConfigSource, *, force: bool = False) -> ExportResult:
    """Writes the best checkpoint as a bundle that scores raw rows, and the report.

    `force` overrides a refusal by the check before serving.
    """
    called = time.perf_counter()
    with _stage(config) as config:
        from xdeepfm.pipelines.evaluation.report.page import write_report
        from xdeepfm.pipelines.scoring.predictor import Predictor
        from xdeepfm.pipelines.training.export import export as write_bundle
        from xdeepfm.pipelines.training.export import is_promoted

        require_client(config)
        started = time.perf_counter()
        model = write_bundle(config, functools.partial(_check_export, config, force))
        written = time.perf_counter()
        if is_promoted(config.output):  # its rows are gone, and it keeps the gate's report
            return ExportResult(model, None, find_bundle(model).rounding)
        with locked_dataset(config) as dataset:
            predictor = Predictor(model, allow=[config.model.name], in_place=True)
            report = write_report(config.output, dataset, predictor)
        usage = ExportUsage(
            writing_seconds=written - started,
            starting_seconds=started - called,
            report_seconds=time.perf_counter() - written,
            bundle_bytes=sum(predictor.bundle.files.values()),
        )
        RunFolder(config.output).write_export(usage, predictor.bundle.source["run"])
        if report:
            log.info("The report is at %s", report)
        else:
            log.info("There is no report until `xdeepfm train` has finished.")
        send_export(config, config.output, {})
    return ExportResult(model, report, predictor.bundle.rounding)


def _check_export(
    config: Config, force: bool, bundle: Bundle, lookups: tuple[StoredLookups, StoredLookups] | None
) -> None:
    faults = preflight.model_faults(bundle, [config.model.name], lookups[1] if lookups else None)
    if lookups:
        faults += preflight.export_faults(bundle, *lookups, config.retrain.checks)
    override = "If the change is meant, run `xdeepfm export CONFIG --force`."
    preflight.refuse_faults(faults, "The export", override, force)


def run(config: Config | ConfigSource, *, spark: "SparkSession | None" = None) -> RunResult:
    """Preprocesses, trains, evaluates and exports. Finished stages are not run again."""
    with _stage(config) as config:
        require_client(config)
        owned.RUN.refuse_foreign_files(config.output)
        if config.data.has_lookups:
            owned.LOOKUPS.refuse_foreign_files(folder_in(config.output))
        dataset = preprocess(config, spark=spark)
        metrics = launch(RankTask("train", config, logs_warnings=False), _EXPORT_MODULES)
        if config.data.generate:
            best = demo_log.best_possible(config.data.generate)
            log.info(
                f"The generated test rows' true probabilities score AUC {best['auc']:.4f}, "
                f"logloss {best['logloss']:.4f}"
            )
        exported = export(config)
        metrics = RunFolder(config.output).read_metrics() or metrics  # the export adds importance
        log_warnings(metrics["warnings"])
    return RunResult(config.output, dataset, metrics, exported.model, exported.report)


def select(config: Config | ConfigSource, *, spark: "SparkSession | None" = None) -> str:
    """Returns the config as YAML, without the features that no task needs.

    Its trainings are in `OUTPUT/select`, so a run in `OUTPUT` stays as it is.
    """
    with _user_messages():
        from xdeepfm.pipelines.engine.session import JobNeeds, spark_on_demand
        from xdeepfm.pipelines.experiments.selection import select_features

        config = config_to_run(config)
        with spark_on_demand(config.spark, spark, JobNeeds.of(config)) as get_spark:
            return select_features(config, get_spark)


def retrain(
    config: Config | ConfigSource,
    date: datetime.date | str,
    *,
    stage: str | None = None,
    catch_up: bool = False,
    force: bool = False,
    rebuild: bool = False,
    accept: bool = False,
    spark: "SparkSession | None" = None,
) -> RetrainResult:
    """Trains on a period's data, and promotes the model if it passes the gate.

    `date` is a day such as "2026-03-31", an hour such as "2026-03-31T14", or a datetime within the
    period. A refused period or model raises a UserError whose `status` is 3.
    """
    period_name(date)  # a date that makes no sense is refused before anything is loaded
    if stage not in (None, *cycle.STAGES):
        raise UserError(f"There is no stage {stage!r}. {nearest(str(stage), cycle.STAGES)}")
    if stage and catch_up:
        raise UserError("--catch-up runs whole periods, so it cannot be used with --stage.")
    if (force or rebuild or accept) and stage not in (None, "check"):
        raise UserError("--force, --accept and --rebuild belong with `--stage check`.")

    def train_candidate(attempt: Attempt) -> None:
        launch(RankTask("train", attempt.config, attempt.parent()))

    with _user_messages():
        config = config_to_run(config)
        date = config.retrain.periods.named(date)
        if catch_up:
            cycle.catch_up(config, date, train_candidate, spark)
        stages = [stage] if stage else cycle.STAGES
        cycle.retrain(config, date, train_candidate, stages, force, rebuild, spark, accept)

    registry = Registry(config.output)
    day = registry.day(date)
    assert day is not None
    name = day.plan.name if day.plan else None
    version = registry.version(name) if name else None
    return RetrainResult(
        date,
        promoted=day.outcome == PROMOTED,
        version=name,
        current=registry.current_name(),
        gate=version.gate if version else None,
    )


def refresh(
    config: Config | ConfigSource,
    *,
    until: datetime.datetime | str | None = None,
    rebuild: bool = False,
    force: bool = False,
    forget_snapshots: bool = False,
    spark: "SparkSession | None" = None,
) -> RefreshResult:
    """Updates the lookups that are stored beside the model, without training.

    With `until`, later rows are not counted, and the log is taken to be complete up to that time. A
    side table that looks broken raises a UserError whose `status` is 3, unless `force` is set.
    """
    with _user_messages():
        from xdeepfm.pipelines.engine.session import JobNeeds, spark_on_demand
        from xdeepfm.pipelines.retraining.refresh import refresh as bring_up_to_date

        config, end = config_to_run(config), None if until is None else _microseconds(str(until))
        with spark_on_demand(config.spark, spark, JobNeeds.of(config)) as get_spark:
            done = bring_up_to_date(config, get_spark, end, rebuild, force, forget_snapshots)
    complete = (
        None
        if done.time is None
        else datetime.datetime.fromtimestamp(done.time / SECOND, datetime.UTC)
    )
    return RefreshResult(done.url, done.rows, complete)


def _microseconds(text: str) -> int:
    try:
        return round(parse_time(text.strip(), None) * SECOND)
    except ValueError:
        raise UserError(f"until: {text!r} is not a time like 2026-03-31T12:00.") from None


@contextlib.contextmanager
def _user_messages() -> Iterator[None]:
    """Shows progress, and turns a missing extra or a full disk into a `UserError`."""
    with progress_shown(), naming_missing_extras(), naming_full_disks():
        yield


@contextlib.contextmanager
def _stage(source: Config | ConfigSource) -> Iterator[Config]:
    """Yields the checked config, with a resumed run's stored values for the unset keys."""
    with _user_messages():
        yield runs.resumed_config(config_to_run(source), check_config)


def _session_of(frame: "DataFrame", given: "SparkSession | None") -> "SparkSession":
    if not hasattr(type(frame), "mapInArrow"):  # Spark Connect 3.5 has a class of its own
        raise UserError(
            f"train must be a Spark DataFrame, not this {type(frame).__name__}. "
            "`spark.createDataFrame` makes one."
        )
    if frame.isStreaming:
        raise UserError("train is a stream, which has no last row. Use `spark.read`.")
    if given not in (None, frame.sparkSession):
        raise UserError("train belongs to another session than spark. Leave spark out.")
    return frame.sparkSession
