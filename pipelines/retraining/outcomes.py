"""Works out which dates are already decided, so that running one again changes nothing."""

import dataclasses
import logging

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Config
from xdeepfm.pipelines.artifacts.versions import PROMOTED, ROLLED_BACK, Day, Registry, Version
from xdeepfm.pipelines.engine.choice import GetSpark
from xdeepfm.pipelines.readers.files import MissingError, RejectedRowsError
from xdeepfm.pipelines.retraining import days

log = logging.getLogger(__name__)


def changed_by_rollbacks(registry: Registry) -> list[Day]:
    """Returns corrected records for the days whose stored outcome a rollback has made wrong.

    A rollback changes only the pointer to the current version, since a run may be writing the
    days' records at that moment.
    """
    current, changed = registry.current(), []
    if current is None:
        return []
    for date in registry.dates():
        day = registry.day(date) if date > current.plan.date else None
        if day and day.outcome == PROMOTED:
            changed.append(dataclasses.replace(day, outcome=ROLLED_BACK))
    ancestor: Version | None = current
    while ancestor:
        day = registry.day(ancestor.plan.date)
        if day and day.plan == ancestor.plan and day.outcome != PROMOTED:
            changed.append(dataclasses.replace(day, outcome=PROMOTED))
        ancestor = registry.version(ancestor.plan.parent) if ancestor.plan.parent else None
    return changed


def stays_rolled_back(day: Day) -> bool:
    """Returns whether a day's version was rolled back, and its rows have not changed since."""
    return bool(
        day.outcome == ROLLED_BACK
        and day.plan
        and day.plan.fingerprints[day.date] == day.fingerprint
    )


def is_decided(
    config: Config, date: str, registry: Registry, force: bool, get_spark: GetSpark | None
) -> bool:
    """Returns whether there is nothing to do for a date.

    A date that has had a version runs again only if its rows have changed, or if it was rolled
    back and is now forced.
    """
    day, current = registry.day(date), registry.current()
    if current and date < current.plan.date:
        if not (day and (day.faults or day.outcome)):
            raise UserError(
                f"The current version is from {current.plan.date}, so {date} is past. Days run in "
                "order; `xdeepfm rollback` goes back."
            )
        if days.has_new_files(config.data, day):
            log.warning(
                "The files for %s have changed. To run it again, first roll back to a version "
                "before that date.",
                date,
            )
        return True
    if day is None:
        return False
    if current and date == current.plan.date:
        if _rows_differ(config, day, current.plan.fingerprints[date], get_spark):
            log.info("The rows for %s have changed since it was promoted.", date)
            return False
        _restore_promoted_record(registry, day, current)
        return True
    if day.outcome == ROLLED_BACK and day.plan and not force:
        return not _rows_differ(config, day, day.plan.fingerprints[date], get_spark)
    return False


def _rows_differ(config: Config, day: Day, fingerprint: str, get_spark: GetSpark | None) -> bool:
    """Returns whether a day now has rows other than those with this fingerprint."""
    if day.source and not days.has_new_files(config.data, day):
        return day.fingerprint != fingerprint
    try:
        return days.fetch(config, day.date, get_spark).fingerprint() != fingerprint
    except MissingError:
        return False
    except RejectedRowsError:
        return True


def _restore_promoted_record(registry: Registry, day: Day, current: Version) -> None:
    """Corrects the record of a day whose rows were replaced, and have since been put back."""
    trained_on = current.plan.fingerprints[day.date]
    if day.fingerprint != trained_on or day.plan != current.plan:
        day.fingerprint, day.plan, day.outcome = trained_on, current.plan, PROMOTED
        day.faults, day.reasons, day.source = [], [], None
        registry.write_day(day)
