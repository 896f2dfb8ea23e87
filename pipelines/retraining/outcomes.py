"""Which dates are decided, and stay so when they are run again."""

import dataclasses
import logging

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Config
from xdeepfm.pipelines.artifacts.versions import PROMOTED, ROLLED_BACK, Day, Registry, Version
from xdeepfm.pipelines.readers.files import MissingError, RejectedRowsError
from xdeepfm.pipelines.retraining import days

log = logging.getLogger(__name__)


def changed_by_rollbacks(registry: Registry) -> list[Day]:
    """The days whose records do not yet say what the current version implies, as they should be.

    A rollback changes only the pointer, since a run may be writing the records at that moment.
    """
    current, changed = registry.current(), []
    if current is None:
        return []
    for date in registry.dates():
        day = registry.day(date) if date > current.plan.date else None
        if day and day.outcome == PROMOTED:
            changed.append(dataclasses.replace(day, outcome=ROLLED_BACK))
    version: Version | None = current
    while version:
        day = registry.day(version.plan.date)
        if day and day.plan == version.plan and day.outcome != PROMOTED:
            changed.append(dataclasses.replace(day, outcome=PROMOTED))
        version = registry.version(version.plan.parent) if version.plan.parent else None
    return changed


def is_held_back(day: Day) -> bool:
    """Its version was rolled back, and it still has the rows which that was trained on."""
    is_rolled_back = day.outcome == ROLLED_BACK
    return bool(is_rolled_back and day.plan and day.plan.stamps[day.date] == day.stamp)


def is_decided(
    config: Config, date: str, registry: Registry, force: bool, get_spark: days.GetSpark | None
) -> bool:
    """A day that has had a version is run again only with other rows, or if it is forced back."""
    day, current = registry.day(date), registry.current()
    if current and date < current.plan.date:
        if not (day and (day.faults or day.outcome)):
            raise UserError(
                f"The current version is from {current.plan.date}, so {date} is past. Days run in "
                "order; `xdeepfm rollback` goes back."
            )
        if has_new_files(config, day):
            log.warning(
                "The files for %s have changed. To run it again, first roll back to before it.",
                date,
            )
        return True
    if day is None:
        return False
    if current and date == current.plan.date:
        trained_on = current.plan.stamps[date]
        if _stamp_now(config, day, get_spark) not in (None, trained_on):
            log.info("The rows for %s have changed since it was promoted.", date)
            return False
        if day.stamp != trained_on or day.plan != current.plan:  # its first rows are back
            day.stamp, day.plan, day.outcome = trained_on, current.plan, PROMOTED
            day.faults, day.reasons, day.source = [], [], None
            registry.write_day(day)
        return True
    if day.outcome == ROLLED_BACK and day.plan and not force:
        return _stamp_now(config, day, get_spark) in (None, day.plan.stamps[date])
    return False


def has_new_files(config: Config, day: Day) -> bool:
    """Where that can be told without reading them."""
    try:
        return day.source is not None and days.source_stamp(config.data, day.date) != day.source
    except MissingError:
        return False


def _stamp_now(config: Config, day: Day, get_spark: days.GetSpark | None) -> str | None:
    """None if its rows are gone."""
    if day.source and not has_new_files(config, day):
        return day.stamp
    try:
        return days.fetch(config, day.date, get_spark).stamp()
    except MissingError:
        return None
    except RejectedRowsError:
        return ""
