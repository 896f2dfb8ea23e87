"""Runs a date's stages in order: check, preprocess, train and gate.

Each stage imports its heavy dependencies only when it runs, so the stages can run on different
machines.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from xdeepfm.configs.errors import JobError, RefusedError, UserError
from xdeepfm.configs.schema import Config, Retrain
from xdeepfm.configs.secrets import redact
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts import owned
from xdeepfm.pipelines.artifacts.checkpoint import CheckpointSet
from xdeepfm.pipelines.artifacts.dataset import StoredDataset
from xdeepfm.pipelines.artifacts.dataset_files import damaged_file
from xdeepfm.pipelines.artifacts.ledger import HELD_OUT, Input
from xdeepfm.pipelines.artifacts.run import RunFolder
from xdeepfm.pipelines.artifacts.versions import (
    DEFERRED,
    PROMOTED,
    REFUSED,
    ROLLED_BACK,
    LastRetraining,
    Plan,
    Registry,
    timestamp,
)
from xdeepfm.pipelines.engine.choice import GetSpark
from xdeepfm.pipelines.readers.files import MissingError
from xdeepfm.pipelines.resume import runs
from xdeepfm.pipelines.retraining import days, planning, status, versions
from xdeepfm.pipelines.retraining.attempt import Attempt, UncheckedError
from xdeepfm.pipelines.sources.raw_rows import is_staged, is_table
from xdeepfm.pipelines.storage.lock import HeldError, Lock

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

log = logging.getLogger(__name__)
STAGES = ("check", "preprocess", "train", "gate")
MAX_INPUTS_SHOWN = 16
TrainCandidate = Callable[[Attempt], object]  # runs the ranks that train an attempt's candidate


def require_retrainable(config: Config, date: str) -> None:
    """Raises UserError if the config, or its output folder, cannot be used for retraining."""
    data, output = config.data, config.output
    days.with_date(data, config.retrain.periods.named(date))
    if not days.tells_apart(data, days.hours_of(config)):
        raise UserError(
            f"With retrain.period at {config.retrain.period}, data.train or data.sql must tell the "
            "hours apart, as logs/{date:%Y-%m-%d/%H} does. A bare {date} is the whole day."
        )
    if is_table(data) and config.retrain.checks.marker:
        raise UserError("retrain.checks.marker does not apply to a table, which has no such file.")
    if data.valid or data.test or config.dataset.url or not data.split.test:
        raise UserError(
            "Retraining splits each period itself and keeps a dataset with each version: leave "
            "data.valid, data.test and dataset.url null, and data.split.test above 0."
        )
    owned.REGISTRY.refuse_foreign_files(output)
    if not (config.overwrite or Registry(output).current_name()) and _holds_a_run(output):
        raise UserError(
            f"{output} holds a run, whose model the first version would hide. Choose another "
            "output, or add overwrite=true."
        )


def needs_spark(config: Config, stages: Sequence[str]) -> bool:
    data, registry = config.data, Registry(config.output)
    if "check" in stages and (is_staged(data) or days.needs_lookups(data, registry)):
        return True
    return "preprocess" in stages


def retrain(
    config: Config,
    date: str,
    train: TrainCandidate,
    stages: Sequence[str] = STAGES,
    force: bool = False,
    rebuild: bool = False,
    spark: "SparkSession | None" = None,
    accept: bool = False,
) -> None:
    """Runs these stages for a date. Raises RefusedError if its data or its candidate is refused."""
    require_retrainable(config, date)
    owned.REGISTRY.take(config.output)
    registry = Registry(config.output)
    with (
        registry.lock() as lock,
        _recording_outcome(registry, config.retrain, date, lock),
        contextlib.ExitStack() as with_spark,
    ):
        get_spark = None
        if needs_spark(config, stages):
            from xdeepfm.pipelines.engine.session import JobNeeds, spark_on_demand

            on_demand = spark_on_demand(config.spark, spark, JobNeeds.of(config))
            get_spark = with_spark.enter_context(on_demand)
        if "check" in stages:
            planning.check(config, date, force, rebuild, get_spark, accept)
        attempt = Attempt.of(config, date)
        if attempt is None:
            _log_decided(registry, date)
            return
        _log_plan(attempt.plan)
        if "preprocess" in stages:
            attempt = _preprocess(config, attempt, get_spark)
        with_spark.close()  # training needs the memory
        if "train" in stages and not attempt.is_judged():
            train(attempt)
        if "gate" in stages:
            from xdeepfm.pipelines.retraining.gate import run_gate

            run_gate(attempt, lock)


def next_stage(config: Config, date: str) -> str:
    """Returns the date's first unfinished stage, or "done", and writes nothing.

    Raises RefusedError if the date was refused.
    """
    require_retrainable(config, date)
    day = Registry(config.output).day(date)
    if day and days.has_new_files(config.data, day):
        return "check"
    try:
        attempt = Attempt.of(config, date)
    except UncheckedError:
        return "check"
    if attempt is None:
        return "done"
    if attempt.is_judged():
        return "gate"
    dataset = StoredDataset.read(attempt.config.dataset_url)
    if dataset is None or damaged_file(dataset):
        return "preprocess"
    return "gate" if runs.ConfiguredRun.of(attempt.config, dataset).finished_metrics() else "train"


def catch_up(
    config: Config, date: str, train: TrainCandidate, spark: "SparkSession | None" = None
) -> None:
    """Runs each period after the current version's and before `date`.

    A period is skipped if it is missing, unreadable or refused, or if it fails twice in a row.
    """
    registry, periods = Registry(config.output), config.retrain.periods
    current, last_run = registry.current(), registry.last_run()
    last_failed = last_run.date if last_run and last_run.outcome == status.FAILED else ""
    first = periods.shift(periods.containing(current.plan.end - 1), 1) if current else date
    for earlier in periods.between(first, date)[:-1]:
        day = registry.day(earlier)
        is_settled = day and ((day.faults and day.source) or day.outcome == DEFERRED)
        if day and is_settled and not days.has_new_files(config.data, day):
            continue
        try:
            retrain(config, earlier, train, spark=spark)
        except HeldError:
            raise
        except UserError as error:
            if isinstance(error, JobError) and earlier > last_failed:
                raise
            log.warning("%s is skipped. %s", earlier, error)


@contextlib.contextmanager
def _recording_outcome(
    registry: Registry, settings: Retrain, date: str, lock: Lock
) -> Iterator[None]:
    """When a date's run ends, records its outcome, prunes, and updates the status files."""

    def record(outcome: str, message: str) -> None:
        lock.check()
        registry.write_last_run(LastRetraining(date, outcome, redact(message), timestamp()))
        if outcome != status.FAILED:
            versions.prune(registry, settings)
        status.publish(registry)

    try:
        yield
    except RefusedError as error:
        record(REFUSED, str(error))
        raise
    except UncheckedError:  # the outcome that the check stage recorded says more
        raise
    except Exception as error:
        outcome = status.LATE if isinstance(error, MissingError) else status.FAILED
        with contextlib.suppress(UserError, OSError):  # a second error must not hide the first
            record(outcome, str(error))
        raise
    day = registry.day(date)
    if day and day.plan and day.plan.name == registry.current_name():
        record(PROMOTED, f"Promoted {day.plan.name}.")
    elif day and day.outcome == DEFERRED:
        record(DEFERRED, f"{date} is deferred: {'; '.join(day.reasons)}.")


def _preprocess(config: Config, attempt: Attempt, get_spark: GetSpark | None) -> Attempt:
    """Builds the attempt's dataset, and returns the attempt, whose plan may have lost periods.

    The check reads only a sample of a large period, so an earlier one may prove unreadable.
    """
    from xdeepfm.pipelines.preprocess.build import preprocess
    from xdeepfm.pipelines.preprocess.replay import Replay

    while not attempt.is_judged():
        sets, parent, lookups = attempt.sets(), attempt.parent_dataset(), attempt.lookups()
        replay = Replay(attempt.plan.replay_since, tuple(attempt.plan.withdrawn))
        try:
            preprocess(
                attempt.config,
                get_spark,
                sets,
                parent,
                lookups=lookups,
                ageing=attempt.ageing(),
                replay=replay,
            )
            break
        except UserError as error:
            unreadable = days.day_named_in(error, sets)
            if unreadable is None or unreadable.name == attempt.plan.date:
                raise
            days.warn_left_out(unreadable.name, error)
        planning.replan_without(attempt.registry, attempt.day, unreadable.name)
        replanned = Attempt.of(config, attempt.plan.date)
        assert replanned is not None
        attempt = replanned
    return attempt


def _holds_a_run(output: str) -> bool:
    manifest = storage.join(RunFolder(output).model_url, storage.MANIFEST)
    has_model = owned.RUN.is_ours(output) and storage.exists(manifest)
    return has_model or any(checkpoints.steps() for checkpoints in CheckpointSet.all_in(output))


def _log_decided(registry: Registry, date: str) -> None:
    day = registry.day(date)
    if day and day.outcome == ROLLED_BACK:
        log.info("%s was rolled back, and stays so. Add --force to run it again.", date)
    elif day and day.outcome == DEFERRED:
        reasons = "; ".join(day.reasons)
        log.info("%s is deferred: %s. A later run learns any rows that it has.", date, reasons)
    else:
        log.info("%s has been promoted already. There is nothing to do.", date)


def _log_plan(plan: Plan) -> None:
    used = list(map(_describe, plan.inputs))
    if len(used) > MAX_INPUTS_SHOWN:
        used[2:-2] = [f"{len(used) - 4} more"]
    start = f"warm from {plan.parent}" if plan.warm else "cold"
    limit = f", with train.epochs={plan.epochs}" if plan.epochs else ""
    log.info(f"{plan.date}: starting {start}, on {', '.join(used)}{limit}.")
    if not plan.warm:
        log.info(
            f"A cold start learns the log from {plan.inputs[0].period} on. If it has earlier rows, "
            "raise retrain.window to learn those too."
        )


def _describe(used: Input) -> str:
    if used.part == HELD_OUT:
        return f"{used.period} (its held-out rows)"
    return f"{used.period} ({used.rows:,} late rows)" if used.is_late else used.period
