"""The check stage: decides what a date's run trains on, and whether it starts warm."""

import contextlib
import dataclasses
import logging
from typing import TYPE_CHECKING

from xdeepfm.configs.errors import RefusedError, UserError
from xdeepfm.configs.schema import Config
from xdeepfm.pipelines.artifacts import staged
from xdeepfm.pipelines.artifacts.versions import Day, Plan, Registry, Version
from xdeepfm.pipelines.features.splits import FileSet
from xdeepfm.pipelines.io import storage
from xdeepfm.pipelines.io.readers.files import MissingError
from xdeepfm.pipelines.resume import warm_start
from xdeepfm.pipelines.resume.datasets import dataset_settings
from xdeepfm.pipelines.resume.runs import model_settings
from xdeepfm.pipelines.resume.trained import TrainedModel
from xdeepfm.pipelines.retraining import days, health

if TYPE_CHECKING:  # it needs Spark
    from xdeepfm.pipelines.retraining.lookups import Draft

log = logging.getLogger(__name__)
# A day's "held" rows validate and gate its own run, and its "body" is the rest.
_PARTS = {"all": ["body", "held"], "body": ["body"], "held": ["held"]}
REMEMBERED_DAYS = 1100  # longer than any window


def check(
    config: Config,
    date: str,
    force: bool = False,
    rebuild: bool = False,
    get_spark: days.GetSpark | None = None,
) -> Day:
    """Examines the window's days and records the plan. A date that has been decided stays so."""
    registry = Registry(config.output)
    current = registry.current()
    if decided := _decided(registry.day(date), date, current):
        return decided
    warm_config = None if rebuild else _warm_config(config, date, current, registry)
    config = warm_config or config
    parent = current.plan if current else None
    warm_from = parent if warm_config else None

    files = days.fetch(config, date, get_spark)
    earlier = _earlier_days(config, date, warm_from, registry, get_spark)
    with _drafted(config, date, [*earlier.values(), files], get_spark) as draft:
        parts, stamps = _accepted(config, date, earlier, registry, draft)
        staged.remove_all(config.output, but=[*parts, date])
        day = _examined(config, files, registry, draft)
        if day.faults and not force:
            raise RefusedError(
                f"The data for {date} is refused: {'; '.join(day.faults)}. The current model "
                "stays. Add --force to train on it anyway."
            )
        if draft:
            draft.publish()
            stamps |= draft.side_stamps
    day.faults = []

    plan = Plan(
        name="",
        date=date,
        parent=parent.name if parent else None,
        warm=warm_from is not None,
        cold_date=warm_from.cold_date if warm_from else date,
        days={**parts, date: "body"},
        stamps={**stamps, date: day.stamp},
        counted=_counted_after(warm_from) if warm_from else {},
    )
    plan.name = _name(plan, config)
    if plan != day.plan:
        day.plan, day.outcome, day.reasons = plan, None, []
    registry.write_day(day)
    return day


def _decided(day: Day | None, date: str, current: Version | None) -> Day | None:
    if day and day.outcome == "promoted":
        return day
    if day and day.plan and current and current.plan.name == day.plan.name:
        return day  # the last run was killed just after promoting
    if current and date <= current.plan.date:
        if day and (day.faults or day.outcome):
            return day
        raise UserError(
            f"The current version is from {current.plan.date}, so {date} is past. Days run in "
            "order; `xdeepfm rollback` goes back."
        )
    return None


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


def _earlier_days(
    config: Config,
    date: str,
    warm_from: Plan | None,
    registry: Registry,
    get_spark: days.GetSpark | None,
) -> dict[str, FileSet]:
    """Those of the window, and any others that the run is to learn from, if they are there."""
    held = set()  # days whose held rows a warm start has yet to learn from
    if warm_from:
        gated = [day.date for day in registry.days_before(date, 30) if day.outcome]
        held = {warm_from.date, *gated[:1]}
    found = {}
    for other in sorted(_window(date, config.retrain.window) | held):
        try:
            found[other] = days.fetch(config, other, get_spark)
        except MissingError as error:
            log.warning("%s It is left out.", error)
    return found


def _window(date: str, length: int) -> set[str]:
    return {days.shifted(date, -back) for back in range(1, length)}


def _drafted(
    config: Config, date: str, sets: list[FileSet], get_spark: days.GetSpark | None
) -> contextlib.AbstractContextManager["Draft | None"]:
    if not days.needs_lookups(config):
        return contextlib.nullcontext()
    from xdeepfm.pipelines.retraining.lookups import drafted

    assert get_spark is not None
    return drafted(config, date, sets, get_spark)


def _accepted(
    config: Config,
    date: str,
    earlier: dict[str, FileSet],
    registry: Registry,
    draft: "Draft | None",
) -> tuple[dict[str, str], dict[str, str]]:
    """By date: the part to train on, and the stamp of the files."""
    parts, stamps, window = {}, {}, _window(date, config.retrain.window)
    for other, files in earlier.items():
        if draft and other in draft.forgotten:
            log.warning("The lookups no longer reach back to %s, so it is left out.", other)
            continue
        day = _examined(config, files, registry, draft)
        if day.faults:
            log.info("%s was refused, and is left out.", other)
            continue
        parts[other] = "all" if other in window else "held"
        stamps[other] = day.stamp
    return parts, stamps


def _examined(config: Config, files: FileSet, registry: Registry, draft: "Draft | None") -> Day:
    """A day is examined again only if its files have been replaced."""
    known = registry.day(files.name)
    if known and known.stamp == files.stamp():
        return known
    day = health.examine(config, files.name, files, registry, draft.stored if draft else None)
    if known:
        day.plan, day.outcome, day.reasons = known.plan, known.outcome, known.reasons
    registry.write_day(day)
    return day


def _counted_after(plan: Plan) -> dict[str, list[str]]:
    dates = sorted({*plan.counted, *plan.days})[-REMEMBERED_DAYS:]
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
    ]
    return f"{plan.date}-{storage.fingerprint([dataclasses.asdict(plan), settings])[:6]}"
