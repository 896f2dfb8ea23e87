"""A date's stages, in order. Each imports only what it needs, so it can run apart."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from xdeepfm.configs.errors import JobError, RefusedError, UserError
from xdeepfm.configs.schema import Config
from xdeepfm.configs.secrets import redact
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts import layouts
from xdeepfm.pipelines.artifacts.checkpoint import CheckpointSet
from xdeepfm.pipelines.artifacts.dataset import StoredDataset
from xdeepfm.pipelines.artifacts.dataset_files import damaged_file
from xdeepfm.pipelines.artifacts.run import RunFolder
from xdeepfm.pipelines.artifacts.versions import (
    PROMOTED,
    REFUSED,
    ROLLED_BACK,
    LastRun,
    Plan,
    Registry,
    timestamp,
)
from xdeepfm.pipelines.readers.files import MissingError
from xdeepfm.pipelines.resume import runs
from xdeepfm.pipelines.retraining import days, history, outcomes, planning, status
from xdeepfm.pipelines.retraining.attempt import Attempt, UncheckedError
from xdeepfm.pipelines.sources.raw_rows import is_staged, is_table
from xdeepfm.pipelines.storage.lock import HeldError, Lock

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

log = logging.getLogger(__name__)
STAGES = ("check", "preprocess", "train", "gate")
Train = Callable[[Attempt], object]  # runs an attempt's ranks


def refuse_unfit(config: Config, date: str) -> None:
    """Raises UserError if the config or its folder is not one for retraining."""
    data, output = config.data, config.output
    days.dated(data, date)
    if is_table(data) and config.retrain.checks.marker:
        raise UserError("retrain.checks.marker does not apply to a table, which has no such file.")
    if data.valid or data.test or config.dataset.url or not data.split.test:
        raise UserError(
            "Retraining splits each day itself and keeps a dataset with each version: leave "
            "data.valid, data.test and dataset.url null, and data.split.test above 0."
        )
    layouts.REGISTRY.refuse_others(output)
    if not (config.overwrite or Registry(output).current_name()) and _holds_a_run(output):
        raise UserError(
            f"{output} holds a run, whose model the first version would hide. Choose another "
            "output, or add overwrite=true."
        )


def needs_spark(config: Config, stages: Sequence[str]) -> bool:
    if "check" in stages and (is_staged(config.data) or days.needs_lookups(config)):
        return True
    return "preprocess" in stages


def retrain(
    config: Config,
    date: str,
    train: Train,
    stages: Sequence[str] = STAGES,
    force: bool = False,
    rebuild: bool = False,
    spark: "SparkSession | None" = None,
    accept: bool = False,
) -> None:
    refuse_unfit(config, date)
    layouts.REGISTRY.take(config.output)
    registry = Registry(config.output)
    with (
        registry.lock() as lock,
        _recorded(registry, config, date, lock),
        contextlib.ExitStack() as with_spark,
    ):
        get_spark = None
        if needs_spark(config, stages):
            from xdeepfm.pipelines.engine.new_session import JobNeeds
            from xdeepfm.pipelines.engine.session import spark_on_demand

            on_demand = spark_on_demand(config.spark, spark, JobNeeds.of(config))
            get_spark = with_spark.enter_context(on_demand)
        if "check" in stages:
            planning.check(config, date, force, rebuild, get_spark, accept)
        attempt = Attempt.of(config, date)
        if attempt is None:
            _say_decided(registry, date)
            return
        _announce(attempt.plan)
        if "preprocess" in stages:
            attempt = _preprocessed(config, attempt, get_spark)
        with_spark.close()  # training needs the memory
        if "train" in stages and not attempt.is_judged():
            train(attempt)
        if "gate" in stages:
            from xdeepfm.pipelines.retraining.gate import gate

            gate(attempt, lock)


def next_stage(config: Config, date: str) -> str:
    """The first that has not finished, or "done". It writes nothing. A refusal is raised again."""
    refuse_unfit(config, date)
    day = Registry(config.output).day(date)
    if day and outcomes.has_new_files(config, day):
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
    return "gate" if runs.finished_metrics(attempt.config, dataset) else "train"


def catch_up(config: Config, date: str, train: Train, spark: "SparkSession | None" = None) -> None:
    """Runs the days between the current version and the date.

    One that is missing, unreadable or refused is passed over. So is one that fails twice in a row.
    """
    registry = Registry(config.output)
    current, last = registry.current(), registry.last_run()
    failed_before = last.date if last and last.outcome == status.FAILED else ""
    other = current.plan.date if current else date
    while (other := days.shifted(other, 1)) < date:
        day = registry.day(other)
        if day and day.faults and day.source and not outcomes.has_new_files(config, day):
            continue
        try:
            retrain(config, other, train, spark=spark)
        except HeldError:
            raise
        except UserError as error:
            if isinstance(error, JobError) and other > failed_before:
                raise
            log.warning("%s is passed over. %s", other, error)


@contextlib.contextmanager
def _recorded(registry: Registry, config: Config, date: str, lock: Lock) -> Iterator[None]:
    """Once a date's run has come to an end: prunes, and shows the operator how it went."""

    def finish(outcome: str, message: str) -> None:
        lock.check()
        registry.write_last_run(LastRun(date, outcome, redact(message), timestamp()))
        if outcome != status.FAILED:
            history.prune(registry, config.retrain)
        status.publish(registry)

    try:
        yield
    except RefusedError as error:
        finish(REFUSED, str(error))
        raise
    except Exception as error:
        if isinstance(error, UncheckedError):  # the check's own outcome says more
            raise
        outcome = status.LATE if isinstance(error, MissingError) else status.FAILED
        with contextlib.suppress(UserError, OSError):  # it must not hide the cause
            finish(outcome, str(error))
        raise
    day = registry.day(date)
    if day and day.plan and day.plan.name == registry.current_name():
        finish(PROMOTED, f"Promoted {day.plan.name}.")


def _say_decided(registry: Registry, date: str) -> None:
    day = registry.day(date)
    if day and day.outcome == ROLLED_BACK:
        log.info("%s was rolled back, and stays so. --force runs it again.", date)
    else:
        log.info("%s has been promoted already. There is nothing to do.", date)


def _preprocessed(config: Config, attempt: Attempt, get_spark: days.GetSpark | None) -> Attempt:
    """The check reads only a part of a large day, so an earlier one may yet prove unreadable."""
    from xdeepfm.pipelines.preprocess.build import preprocess

    while not attempt.is_judged():
        sets = [attempt.files(date) for date in attempt.plan.days]
        parent, lookups = attempt.parent_dataset(), attempt.lookups()
        try:
            preprocess(
                attempt.config, get_spark, sets, parent, lookups=lookups, ageing=attempt.ageing()
            )
            break
        except UserError as error:
            culprit = days.blamed(error, sets)
            if culprit is None or culprit.name == attempt.plan.date:
                raise
            days.leave_out(culprit.name, error)
        planning.leave_out(attempt.registry, attempt.day, culprit.name)
        replanned = Attempt.of(config, attempt.plan.date)
        assert replanned is not None
        attempt = replanned
    return attempt


def _holds_a_run(output: str) -> bool:
    manifest = storage.join(RunFolder(output).model_url, storage.MANIFEST)
    has_model = layouts.RUN.is_ours(output) and storage.exists(manifest)
    return has_model or any(series.steps() for series in CheckpointSet.all_in(output))


def _announce(plan: Plan) -> None:
    used = [
        f"{date} (its held-out rows)" if part == "held" else date
        for date, part in plan.days.items()
    ]
    start = f"warm from {plan.parent}" if plan.warm else "cold"
    limit = f", with train.epochs={plan.epochs}" if plan.epochs else ""
    log.info(f"{plan.date}: starting {start}, on {', '.join(used)}{limit}.")
