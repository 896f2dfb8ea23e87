"""The check stage: checks a date's data, and plans which days its run trains on and from where."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

from xdeepfm.configs.errors import JobError, RefusedError, UserError
from xdeepfm.configs.schema import Config, Retrain, Train
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts import dataset_files
from xdeepfm.pipelines.artifacts.versions import Day, Plan, Registry, Version
from xdeepfm.pipelines.engine.choice import GetSpark
from xdeepfm.pipelines.evaluation.quality import day_checks
from xdeepfm.pipelines.readers.files import RejectedRowsError
from xdeepfm.pipelines.resume import warm_start
from xdeepfm.pipelines.resume.datasets import dataset_settings
from xdeepfm.pipelines.resume.runs import model_settings
from xdeepfm.pipelines.resume.warm_start import TrainedModel
from xdeepfm.pipelines.retraining import days, measurement, outcomes
from xdeepfm.pipelines.retraining.attempt import ALL, BODY, HELD_OUT, with_registry_split
from xdeepfm.pipelines.scoring.preflight import FaultsError
from xdeepfm.pipelines.sources.raw_rows import FileSet

if TYPE_CHECKING:
    from xdeepfm.pipelines.retraining.lookups import Draft

log = logging.getLogger(__name__)
UNIT_CHANGE_DAYS = 90  # how many days' records are searched for an accepted change of unit


def check(
    config: Config,
    date: str,
    force: bool = False,
    rebuild: bool = False,
    get_spark: GetSpark | None = None,
    accept: bool = False,
) -> Day:
    """Checks the days of the date's window, and records its plan, unless it is already decided."""
    registry, force = Registry(config.output), force or accept
    for day in outcomes.changed_by_rollbacks(registry):
        registry.write_day(day)
    if outcomes.is_decided(config, date, registry, force, get_spark):
        return _decided_day(registry, date, accept)

    config, current = with_registry_split(config, date, announce=True), registry.current()
    parent = _parent_version(registry, current, date)
    warm_config = None if rebuild else _warm_start_config(config, date, parent, registry)
    config = warm_config or config
    warm_from = parent.plan if parent and warm_config else None
    counted = _counted_parts(warm_from, config.retrain) if warm_from else {}

    files = _fetch_or_refuse(config, date, registry, get_spark)
    wanted = _earlier_parts(config.retrain, date, warm_from, counted, registry, accept)
    earlier = list(filter(None, (days.fetch_or_skip(config, other, get_spark) for other in wanted)))
    with _draft_lookups(config, date, [*earlier, files], get_spark, force) as draft:
        checker = _DayChecker(config, registry, parent, draft)
        fingerprints = checker.usable_days(earlier)
        parts = {other: wanted[other] for other in fingerprints}
        dataset_files.remove_all_staged(config.output, but=[*parts, date])
        day = checker.checked(files, is_own_date=True)
        if day.faults and not force:
            raise RefusedError(
                f"The data for {date} is refused: {'; '.join(day.faults)}. The current model "
                "stays. Add --force to train on it anyway, or --accept if the change is here to "
                "stay."
            )
        if draft:
            draft.publish()
            fingerprints |= draft.side_stamps
    if day.faults:
        log.warning("%s is trained on, though %s.", date, "; ".join(day.faults))
    day.faults, day.is_new_normal = [], day.is_new_normal or accept

    plan = Plan(
        name="",
        date=date,
        parent=parent.plan.name if parent else None,
        warm=warm_from is not None,
        cold_date=warm_from.cold_date if warm_from else date,
        days={**parts, date: BODY},
        fingerprints={**fingerprints, date: day.fingerprint},
        counted=counted,
        replaces=current.plan.name if current and current is not parent else None,
        refitted=_columns_to_refit(day, warm_from, registry) if warm_from else [],
    )
    if warm_from and not (
        day.is_new_normal or _adds_features(config.features, warm_from, registry)
    ):
        plan.epochs = _warm_epochs(config.retrain, config.train, day)
    plan.name = _plan_name(plan, config)
    if plan != day.plan or (force and outcomes.stays_rolled_back(day)):
        day.plan, day.outcome, day.reasons, day.gate = plan, None, [], None
    registry.write_day(day)
    return day


def replan_without(registry: Registry, day: Day, earlier_date: str) -> None:
    """Drops an earlier day, which has turned out to be unreadable, from a day's plan."""
    assert day.plan is not None
    plan = dataclasses.replace(day.plan, days=dict(day.plan.days))
    del plan.days[earlier_date]
    plan.name = f"{plan.date}-{storage.fingerprint([day.plan.name, earlier_date])[:6]}"
    day.plan = plan
    registry.write_day(day)


def _decided_day(registry: Registry, date: str, accept: bool) -> Day:
    """Returns the record of a decided date, which `--accept` can still make the new baseline."""
    day = registry.day(date)
    assert day is not None
    if accept and not day.is_new_normal:
        day.is_new_normal = True
        registry.write_day(day)
        log.info("Later days will be compared with %s.", date)
    return day


def _parent_version(registry: Registry, current: Version | None, date: str) -> Version | None:
    """Returns the version that the date's candidate follows.

    A date that is run again keeps its first parent, since its own version has trained on its rows.
    """
    if current is None or current.plan.date < date:
        return current
    parent = registry.version(current.plan.parent) if current.plan.parent else None
    if current.plan.parent and parent is None:
        raise UserError(
            f"{date} cannot be redone, since the version before it, {current.plan.parent}, is no "
            "longer kept. Run the next day."
        )
    return parent


def _warm_start_config(
    config: Config, date: str, parent: Version | None, registry: Registry
) -> Config | None:
    """Returns the config with the settings that it inherits, or None if the date starts cold."""
    if parent is None:
        return None
    interval = config.retrain.rebuild_days
    if interval and date >= days.add_days(parent.plan.cold_date, interval):
        return None
    trained = TrainedModel.of_version(registry, parent.plan.name)
    config, inherited = warm_start.with_inherited_values(config, trained)
    if obstacles := warm_start.obstacles(config, trained):
        if config.retrain.on_change == "refuse":
            raise UserError(
                f"Cannot warm-start from {parent.plan.name}: {'; '.join(obstacles[:3])}. Add "
                "--rebuild, or set retrain.on_change=cold."
            )
        return None
    if inherited:
        log.warning(
            "The warm start keeps %s, which the config leaves unset. --rebuild takes the defaults.",
            ", ".join(inherited),
        )
    return config


def _counted_parts(parent: Plan, settings: Retrain) -> dict[str, list[str]]:
    """Returns the parts of each recent day that the parent's vocabularies have counted."""
    remembered = max(settings.keep_days, settings.window)
    counted = {}
    for date in sorted({*parent.counted, *parent.days})[-remembered:]:
        parts = set(parent.counted.get(date, []))
        if part := parent.days.get(date):
            parts |= {BODY, HELD_OUT} if part == ALL else {part}
        counted[date] = sorted(parts)
    return counted


def _earlier_parts(
    settings: Retrain,
    date: str,
    warm_from: Plan | None,
    counted: Mapping[str, list[str]],
    registry: Registry,
    accept: bool,
) -> dict[str, str]:
    """Returns the part of each earlier day that the run should learn from, oldest first."""
    parts = {warm_from.date: HELD_OUT} if warm_from else {}
    for other in (days.add_days(date, -back) for back in range(1, settings.window)):
        if settings.repeat_days or other not in counted:
            parts[other] = ALL
        elif HELD_OUT not in counted[other]:
            parts[other] = HELD_OUT
    # Days from before a lasting change are no longer like those that the model will score.
    recent = [registry.day(date), *registry.days_before(date, settings.keep_days)]
    first = date if accept else next((day.date for day in recent if day and day.is_new_normal), "")
    return {other: parts[other] for other in sorted(parts) if other >= first}


def _fetch_or_refuse(
    config: Config, date: str, registry: Registry, get_spark: GetSpark | None
) -> FileSet:
    try:
        return days.fetch(config, date, get_spark)
    except RejectedRowsError as error:  # too many rows of the files that a query reads
        day = registry.day(date) or Day(date, "", {}, [])
        day.fingerprint, day.source, day.health = "", days.source_fingerprint(config.data, date), {}
        day.faults = [str(error)]
        registry.write_day(day)
        raise RefusedError(f"The data for {date} is refused: {error}") from None


@contextlib.contextmanager
def _draft_lookups(
    config: Config, date: str, sets: list[FileSet], get_spark: GetSpark | None, force: bool
) -> Iterator["Draft | None"]:
    """Yields the lookups updated with these days, if there are any. A refusal is recorded."""
    registry = Registry(config.output)
    if not days.needs_lookups(config.data, registry):
        yield None
        return
    from xdeepfm.pipelines.retraining.lookups import drafted

    assert get_spark is not None
    with contextlib.ExitStack() as stack:
        try:
            draft = stack.enter_context(drafted(config, date, sets, get_spark, force))
        except FaultsError as error:
            # The day's own rows may be sound. Empty fingerprints make a later run check them.
            day = registry.day(date) or Day(date, "", {}, [])
            day.fingerprint, day.source, day.faults = "", "", error.faults
            registry.write_day(day)
            raise
        yield draft


@dataclasses.dataclass
class _DayChecker:
    """Checks the days of one run's window, reusing the records that are still valid."""

    config: Config
    registry: Registry
    parent: Version | None
    draft: "Draft | None"

    def usable_days(self, earlier: Iterable[FileSet]) -> dict[str, str]:
        """Returns the fingerprint of each earlier day that the run can train on, by its date."""
        usable = {}
        for files in earlier:
            if self.draft and files.name in self.draft.unreadable:
                continue
            if self.draft and files.name in self.draft.forgotten:
                log.warning(
                    "The lookups no longer reach back to %s, so it is left out.", files.name
                )
                continue
            try:
                day = self.checked(files, is_own_date=False)
            except JobError:
                raise
            except UserError as error:
                days.warn_left_out(files.name, error)
                continue
            if _can_train_on(day):
                usable[day.date] = files.fingerprint()
            else:
                cause = "refused" if day.faults else "rolled back"
                log.info("%s was %s, and is left out.", day.date, cause)
        return usable

    def checked(self, files: FileSet, is_own_date: bool) -> Day:
        """Returns a day's record, after checking the day if its rows are new or have changed.

        A day that was refused is also checked again when its own date is run.
        """
        data, date = self.config.data, files.name
        old_day = self.registry.day(date)
        if (
            old_day
            and old_day.fingerprint == files.fingerprint()
            and not (is_own_date and old_day.faults)
        ):
            if is_own_date:  # a query may give the same rows from other files
                old_day.source = days.source_fingerprint(data, date)
            return old_day
        if (
            old_day
            and old_day.plan
            and old_day.fingerprint != files.fingerprint()
            and data.aggregates
        ):
            log.warning(
                "The aggregates are out of date: the rows for %s have changed since they were "
                "counted. Run `xdeepfm refresh --rebuild` to count the log as it is now.",
                date,
            )
        lookups = self.draft.stored if self.draft else None
        day = measurement.check_day(self.config, files, self.registry, self.parent, lookups)
        day.source = days.source_fingerprint(data, date)
        if old_day:
            day.plan, day.outcome, day.reasons = old_day.plan, old_day.outcome, old_day.reasons
            day.gate, day.is_new_normal = old_day.gate, old_day.is_new_normal
        self.registry.write_day(day)
        return day


def _can_train_on(day: Day) -> bool:
    return not (day.faults or outcomes.stays_rolled_back(day))


def _warm_epochs(settings: Retrain, train: Train, day: Day) -> int | None:
    """Returns the number of epochs that give about `retrain.warm_steps` steps on the day's rows."""
    if settings.warm_steps is None:
        return None
    epochs = settings.warm_steps * train.batch_size // (day.health.get("rows") or math.inf)
    return int(max(1, min(train.epochs, epochs)))


def _adds_features(features: Iterable[str], parent: Plan, registry: Registry) -> bool:
    return not set(features) <= registry.dataset(parent.name).fields.keys()


def _columns_to_refit(day: Day, parent: Plan, registry: Registry) -> list[str]:
    """Returns the columns whose change of scale has been accepted since the parent was trained."""
    recent = registry.days_before(day.date, UNIT_CHANGE_DAYS)
    columns = {
        name
        for other in (day, *recent)
        if other.is_new_normal and (other is day or other.date > parent.date)
        for name, kind in other.health.get("faulty_columns", {}).items()
        if kind in (day_checks.UNIT, day_checks.SWAPPED)
    }
    return sorted(columns)


def _plan_name(plan: Plan, config: Config) -> str:
    """Returns a folder name that changes with the plan and with any setting that affects it."""
    settings = [
        dataset_settings(config),
        model_settings(config),
        config.train.epochs,
        dataclasses.asdict(config.retrain.gate),
        config.retrain.growth,
        config.retrain.least_growth,
        config.retrain.half_life_days,
        config.retrain.evict_days,
        config.retrain.warm_gain,
    ]
    return f"{plan.date}-{storage.fingerprint([plan.to_stored(), settings])[:6]}"
