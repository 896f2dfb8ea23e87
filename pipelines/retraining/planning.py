"""The check stage: decides what a date's run trains on, and whether it starts warm."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from xdeepfm.configs.errors import JobError, RefusedError, UserError
from xdeepfm.configs.schema import Config
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts import staged
from xdeepfm.pipelines.artifacts.versions import Day, Plan, Registry, Version
from xdeepfm.pipelines.evaluation.quality import day_checks
from xdeepfm.pipelines.readers.files import RejectedRowsError
from xdeepfm.pipelines.resume import warm_start
from xdeepfm.pipelines.resume.datasets import dataset_settings
from xdeepfm.pipelines.resume.runs import model_settings
from xdeepfm.pipelines.resume.trained import TrainedModel
from xdeepfm.pipelines.retraining import days, health, outcomes
from xdeepfm.pipelines.retraining.attempt import with_folders_split
from xdeepfm.pipelines.scoring.preflight import FaultsError
from xdeepfm.pipelines.sources.raw_rows import FileSet

if TYPE_CHECKING:  # it needs Spark
    from xdeepfm.pipelines.retraining.lookups import Draft

log = logging.getLogger(__name__)
# A day's "held" rows validate and gate its own run, and its "body" is the rest.
_PARTS = {"all": ["body", "held"], "body": ["body"], "held": ["held"]}


def check(
    config: Config,
    date: str,
    force: bool = False,
    rebuild: bool = False,
    get_spark: days.GetSpark | None = None,
    accept: bool = False,
) -> Day:
    """Examines the window's days and records the plan. A date that has been decided stays so."""
    registry, force = Registry(config.output), force or accept
    for day in outcomes.changed_by_rollbacks(registry):
        registry.write_day(day)
    if outcomes.is_decided(config, date, registry, force, get_spark):
        return _as_it_stands(registry, date, accept)
    config, current = with_folders_split(config, date, says_so=True), registry.current()
    parent = _parent(registry, current, date)
    warm_config = None if rebuild else _warm_config(config, date, parent, registry)
    config = warm_config or config
    warm_from = parent.plan if parent and warm_config else None
    counted = _counted_after(warm_from, config) if warm_from else {}

    files = _fetch(config, date, registry, get_spark)
    wanted = _earlier_parts(config, date, warm_from, counted, registry, accept)
    found = (days.fetch_earlier(config, other, get_spark) for other in wanted)
    earlier = [each for each in found if each]
    with _drafted(config, date, [*earlier, files], get_spark, force) as draft:
        stamps = {
            each.name: each.stamp()
            for each in earlier
            if _is_fit(config, each, registry, parent, draft)
        }
        parts = {other: wanted[other] for other in stamps}
        staged.remove_all(config.output, but=[*parts, date])
        day = _examined(config, files, registry, parent, draft, again=True)
        if day.faults and not force:
            raise _refusal(day)
        if draft:
            draft.publish()
            stamps |= draft.side_stamps
    if day.faults:
        log.warning("%s is trained on, though %s.", date, "; ".join(day.faults))
    day.faults, day.is_new_normal = [], day.is_new_normal or accept

    plan = Plan(
        name="",
        date=date,
        parent=parent.plan.name if parent else None,
        warm=warm_from is not None,
        cold_date=warm_from.cold_date if warm_from else date,
        days={**parts, date: "body"},
        stamps={**stamps, date: day.stamp},
        counted=counted,
        replaces=current.plan.name if current and current is not parent else None,
        refitted=_in_new_units(day, warm_from, registry) if warm_from else [],
    )
    if warm_from and not (day.is_new_normal or _adds_features(config, warm_from, registry)):
        plan.epochs = _warm_epochs(config, day)
    _record(day, plan, config, registry, force)
    return day


def leave_out(registry: Registry, day: Day, other: str) -> None:
    """Plans the day again without an earlier one, which has turned out to be unreadable."""
    assert day.plan is not None
    plan = dataclasses.replace(day.plan, days=dict(day.plan.days))
    del plan.days[other]
    plan.name = f"{plan.date}-{storage.fingerprint([day.plan.name, other])[:6]}"
    day.plan = plan
    registry.write_day(day)


def _as_it_stands(registry: Registry, date: str, accept: bool) -> Day:
    day = registry.day(date)
    assert day is not None
    if accept and not day.is_new_normal:
        day.is_new_normal = True
        registry.write_day(day)
        log.info("Later days will be compared with %s.", date)
    return day


def _parent(registry: Registry, current: Version | None, date: str) -> Version | None:
    """A day that is redone starts where it did before: its own version has trained on its rows."""
    if current is None or current.plan.date < date:
        return current
    parent = registry.version(current.plan.parent) if current.plan.parent else None
    if current.plan.parent and parent is None:
        raise UserError(
            f"{date} cannot be redone, since the version before it, {current.plan.parent}, is no "
            "longer kept. Run the next day."
        )
    return parent


def _fetch(
    config: Config, date: str, registry: Registry, get_spark: days.GetSpark | None
) -> FileSet:
    try:
        return days.fetch(config, date, get_spark)
    except RejectedRowsError as error:  # of the files that a query reads
        day = registry.day(date) or Day(date, "", {}, [])
        day.stamp, day.source, day.health = "", days.source_stamp(config.data, date), {}
        day.faults = [str(error)]
        registry.write_day(day)
        raise RefusedError(f"The data for {date} is refused: {error}") from None


def _refusal(day: Day) -> RefusedError:
    return RefusedError(
        f"The data for {day.date} is refused: {'; '.join(day.faults)}. The current model stays. "
        "Add --force to train on it anyway, or --accept if the change is here to stay."
    )


def _record(day: Day, plan: Plan, config: Config, registry: Registry, force: bool) -> None:
    plan.name = _name(plan, config)
    if plan != day.plan or (force and outcomes.is_held_back(day)):
        day.plan, day.outcome, day.reasons, day.gate = plan, None, [], None
    registry.write_day(day)


def _warm_config(
    config: Config, date: str, current: Version | None, registry: Registry
) -> Config | None:
    """None if the date is to start cold."""
    if current is None:
        return None
    every = config.retrain.rebuild_days
    if every and date >= days.shifted(current.plan.cold_date, every):
        return None
    earlier = TrainedModel.of_version(registry, current.plan.name)
    config, kept = warm_start.inherited(config, earlier)
    if obstacles := warm_start.obstacles(config, earlier):
        if config.retrain.on_change == "refuse":
            raise UserError(
                f"Cannot warm-start from {current.plan.name}: {'; '.join(obstacles[:3])}. Add "
                "--rebuild, or set retrain.on_change=cold."
            )
        return None
    if kept:
        log.warning(
            "The warm start keeps %s, which the config leaves unset. --rebuild takes the defaults.",
            ", ".join(kept),
        )
    return config


def _earlier_parts(
    config: Config,
    date: str,
    warm_from: Plan | None,
    counted: dict[str, list[str]],
    registry: Registry,
    accept: bool,
) -> dict[str, str]:
    """By date, oldest first: the part of each earlier day that the run is to learn from."""
    window = {days.shifted(date, -back) for back in range(1, config.retrain.window)}
    parts = {warm_from.date: "held"} if warm_from else {}
    for other in window:
        if config.retrain.repeat_days or other not in counted:
            parts[other] = "all"
        elif "held" not in counted[other]:
            parts[other] = "held"
    # Days from before a lasting change are no longer like those that the model will score.
    recent = [registry.day(date), *registry.days_before(date, config.retrain.keep_days)]
    first = date if accept else next((d.date for d in recent if d and d.is_new_normal), "")
    return {other: parts[other] for other in sorted(parts) if other >= first}


@contextlib.contextmanager
def _drafted(
    config: Config, date: str, sets: list[FileSet], get_spark: days.GetSpark | None, force: bool
) -> Iterator["Draft | None"]:
    if not days.needs_lookups(config):
        yield None
        return
    from xdeepfm.pipelines.retraining.lookups import drafted

    assert get_spark is not None
    with contextlib.ExitStack() as stack:
        try:
            draft = stack.enter_context(drafted(config, date, sets, get_spark, force))
        except FaultsError as error:
            _record_refused_lookups(Registry(config.output), date, error.faults)
            raise
        yield draft


def _record_refused_lookups(registry: Registry, date: str, faults: list[str]) -> None:
    """The day's own rows may be sound. With no stamps, any later run examines them again."""
    day = registry.day(date) or Day(date, "", {}, [])
    day.stamp, day.source, day.faults = "", "", faults
    registry.write_day(day)


def _is_fit(
    config: Config,
    files: FileSet,
    registry: Registry,
    parent: Version | None,
    draft: "Draft | None",
) -> bool:
    """Of an earlier day."""
    date = files.name
    if draft and date in draft.unreadable:
        return False
    if draft and date in draft.forgotten:
        log.warning("The lookups no longer reach back to %s, so it is left out.", date)
        return False
    try:
        day = _examined(config, files, registry, parent, draft, again=False)
    except JobError:
        raise
    except UserError as error:
        days.leave_out(date, error)
        return False
    if day.faults or outcomes.is_held_back(day):
        log.info("%s was %s, and is left out.", date, "refused" if day.faults else "rolled back")
        return False
    return True


def _examined(
    config: Config,
    files: FileSet,
    registry: Registry,
    parent: Version | None,
    draft: "Draft | None",
    again: bool,
) -> Day:
    """A day is examined again if its rows have changed, or if it was refused and `again` is set."""
    known = registry.day(files.name)
    if known and known.stamp == files.stamp() and not (again and known.faults):
        if again:  # a query may give the same rows from other files
            known.source = days.source_stamp(config.data, files.name)
        return known
    if known and known.plan and known.stamp != files.stamp() and config.data.aggregates:
        log.warning(
            "The aggregates have counted the earlier rows of %s. `xdeepfm refresh --rebuild` "
            "counts the log as it is now.",
            files.name,
        )
    day = health.examine(config, files, registry, parent, draft.stored if draft else None)
    day.source = days.source_stamp(config.data, files.name)
    if known:
        day.plan, day.outcome = known.plan, known.outcome
        day.reasons, day.gate, day.is_new_normal = known.reasons, known.gate, known.is_new_normal
    registry.write_day(day)
    return day


def _warm_epochs(config: Config, day: Day) -> int | None:
    if config.retrain.warm_steps is None:
        return None
    epochs = (
        config.retrain.warm_steps * config.train.batch_size // (day.health.get("rows") or math.inf)
    )
    return int(max(1, min(config.train.epochs, epochs)))


def _adds_features(config: Config, warm_from: Plan, registry: Registry) -> bool:
    return bool(config.features.keys() - registry.dataset(warm_from.name).fields.keys())


def _in_new_units(day: Day, warm_from: Plan, registry: Registry) -> list[str]:
    """The columns whose numbers have taken another scale for good since the parent was trained."""
    since = [other for other in registry.days_before(day.date, 90) if other.date > warm_from.date]
    changes = [
        each.health.get("faulty_columns", {}) for each in (day, *since) if each.is_new_normal
    ]
    kinds = day_checks.UNIT, day_checks.SWAPPED
    return sorted({name for each in changes for name, kind in each.items() if kind in kinds})


def _counted_after(plan: Plan, config: Config) -> dict[str, list[str]]:
    remembered = max(config.retrain.keep_days, config.retrain.window)
    dates = sorted({*plan.counted, *plan.days})[-remembered:]
    return {
        date: sorted({*plan.counted.get(date, []), *_PARTS.get(plan.days.get(date, ""), [])})
        for date in dates
    }


def _name(plan: Plan, config: Config) -> str:
    """Another plan, or other settings, get another folder."""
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
    return f"{plan.date}-{storage.fingerprint([dataclasses.asdict(plan), settings])[:6]}"
