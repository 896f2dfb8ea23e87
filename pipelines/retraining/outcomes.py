"""Works out what has become of each period, so that running a decided one again changes nothing."""

import dataclasses
import logging
from dataclasses import dataclass

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.periods import start_of
from xdeepfm.configs.schema import Config
from xdeepfm.pipelines.artifacts.versions import (
    DEFERRED,
    PROMOTED,
    REPLACED,
    ROLLED_BACK,
    Day,
    Event,
    Registry,
    Version,
    timestamp,
)
from xdeepfm.pipelines.engine.choice import GetSpark
from xdeepfm.pipelines.readers.files import MissingError, RejectedRowsError
from xdeepfm.pipelines.retraining import days

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PeriodRows:
    """How many rows a period has, and what became of them.

    These are estimates if the check read a sample, or while some of the rows are held out.
    """

    arrived: int
    late: int  # arrived after the period was first checked
    learned: int  # by the current version or its ancestors
    left_out: int  # will not be learned
    reason: str  # why some rows are left out, even if their number is not known


def period_rows(day: Day, current: Version | None) -> PeriodRows:
    late = sum(each.rows for each in day.late)
    arrived, learned, waiting = day.health.get("rows", 0) + late, 0, 0
    if current and (entry := current.plan.ledger.entries.get(day.date)):
        learned, waiting = entry.learned_rows, entry.held_rows * entry.is_held
        if not entry.rows:  # an older format did not count them
            learned = day.health.get("rows", 0)
    elif current and day.date < current.plan.date:
        learned = day.learned_rows
    rest = max(0, arrived - learned - waiting)
    if day.faults:
        return PeriodRows(arrived, late, learned, rest, "its data was refused")
    if not learned and day.promotion and day.promotion.outcome == ROLLED_BACK:
        return PeriodRows(arrived, late, learned, rest, "it was rolled back")
    if day.left_out:
        return PeriodRows(arrived, late, learned, rest, day.left_out)
    refused = sum(each.rows for each in day.late if each.faults)
    return PeriodRows(arrived, late, learned, refused, "late rows were refused" if refused else "")


def changed_by_rollbacks(registry: Registry) -> list[Day]:
    """Returns corrected records for the periods whose stored outcome a rollback has made wrong.

    A rollback changes only the pointer to the current version, since a run may be writing the
    periods' records at that moment.
    """
    current, changed = registry.current(), []
    if current is None:
        return []
    for date in registry.dates():
        day = registry.day(date) if date > current.plan.date else None
        if day and day.promotion and day.promotion.outcome == PROMOTED:
            time = registry.rolled_back_at() or timestamp()
            day.add_event(dataclasses.replace(day.promotion, outcome=ROLLED_BACK, time=time))
            day.outcome = ROLLED_BACK if day.outcome == PROMOTED else day.outcome
            changed.append(day)
    ancestor: Version | None = current
    while ancestor:
        day = registry.day(ancestor.plan.date)
        if day and day.plan == ancestor.plan and day.outcome != PROMOTED:
            day.outcome = PROMOTED
            day.note_outcome()
            changed.append(day)
        ancestor = registry.version(ancestor.plan.parent) if ancestor.plan.parent else None
    return changed


def is_decided(
    config: Config, date: str, registry: Registry, force: bool, get_spark: GetSpark | None
) -> bool:
    """Returns whether there is nothing to do for a date.

    A date that has had a version runs again only if its rows have changed, or if it was rolled
    back and is now forced.
    """
    day, current = registry.day(date), registry.current()
    if current and date != current.plan.date and start_of(date) < current.plan.end:
        _pass_over(config, date, day, registry, current)
        return True
    if day is None:
        return False
    if current and date == current.plan.date:
        if fingerprint := _new_fingerprint(config, day, current, get_spark):
            log.info("The rows for %s have changed since it was promoted.", date)
            day.add_event(Event(REPLACED, timestamp(), fingerprint=fingerprint))
            registry.write_day(day)
            return False
        _restore_promoted_record(registry, day, current)
        return True
    if day.outcome == ROLLED_BACK and day.plan and not force:
        return not _new_fingerprint(config, day, day, get_spark)
    return False


def defer(registry: Registry, day: Day, reason: str) -> None:
    """Records that a period gets no candidate of its own, so that a later run learns its rows."""
    day.plan, day.outcome, day.reasons, day.gate = None, DEFERRED, [reason], None
    registry.write_day(day)


def _pass_over(
    config: Config, date: str, day: Day | None, registry: Registry, current: Version
) -> None:
    """Handles a date from before the current version's. A day that never ran is an error."""
    hours = days.hours_of(config)
    is_covered = current.plan.date <= date  # by a version whose period was longer
    if day and (day.faults or day.outcome):
        if days.has_new_files(config.data, day):
            log.warning(
                "The files for %s have changed. The next run learns any late ones. To learn "
                "replaced ones, roll back to a version from before that date, and run it again.",
                date,
            )
    elif hours < 24 and not is_covered:  # a scheduler may still be retrying an empty hour
        day = day or Day(date, "", {}, [], hours=hours)
        defer(registry, day, f"the current version, of {current.plan.date}, is later")
    else:
        raise UserError(
            f"The current version is from {current.plan.date}, so {date} is past. The next run "
            "learns any of its rows that no version has, as far back as data.backfill. `xdeepfm "
            "rollback` goes back."
        )


def _new_fingerprint(
    config: Config, day: Day, trained: Day | Version, get_spark: GetSpark | None
) -> str | None:
    """Returns a period's fingerprint, if it now has rows other than those that were trained on."""
    assert trained.plan is not None
    before = trained.plan.own_input.fingerprint
    if day.source and not days.has_new_files(config.data, day):
        now = day.fingerprint or day.source
    else:
        try:
            now = days.fetch(config, day.date, get_spark).fingerprint()
        except MissingError:
            return None
        except RejectedRowsError:
            now = days.source_fingerprint(config.data, day.date, day.hours) or "unreadable"
    return None if now == before else now


def _restore_promoted_record(registry: Registry, day: Day, current: Version) -> None:
    """Corrects the record of a period whose rows were replaced, and have since been put back."""
    trained_on = current.plan.own_input.fingerprint
    if day.fingerprint != trained_on or day.plan != current.plan:
        day.fingerprint, day.plan, day.outcome = trained_on, current.plan, PROMOTED
        day.faults, day.reasons, day.source = [], [], None
        registry.write_day(day)
