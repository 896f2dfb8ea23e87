"""Chooses what a run learns from earlier periods: each accepted row that no ancestor has learned.

docs/retraining.md gives the rules for late, replaced, refused and rolled-back rows.
"""

import copy
import dataclasses
import logging
from collections.abc import Iterable
from typing import Protocol

from xdeepfm.configs.errors import JobError, UserError
from xdeepfm.pipelines.artifacts.ledger import ALL, BODY, HELD_OUT, Input, Learned, Ledger, Listing
from xdeepfm.pipelines.artifacts.versions import (
    REPLACED,
    ROLLED_BACK,
    Day,
    Event,
    LateRows,
    timestamp,
)
from xdeepfm.pipelines.engine.choice import GetSpark
from xdeepfm.pipelines.readers.files import MissingError
from xdeepfm.pipelines.retraining import days
from xdeepfm.pipelines.retraining.listings import NAME, SIZE, Listings, size_of
from xdeepfm.pipelines.retraining.lookback import MAX_FAILURES, Lookback
from xdeepfm.pipelines.sources.raw_rows import FileSet

log = logging.getLogger(__name__)
_SPOILED = f"{MAX_FAILURES} candidates that learned it were refused or rolled back"


class Checker(Protocol):
    """Runs the data checks."""

    def whole(self, files: FileSet, hours: int) -> Day:
        """Checks all of a period's rows, unless its record is still valid, and returns that."""

    def part(self, files: FileSet, is_repeat: bool) -> LateRows:
        """Checks some of a period's rows. With `is_repeat` the period may have had them before."""


class Selection:
    """Builds a plan's inputs and its ledger. Call `fetch`, then `choose`, and then `finish`."""

    def __init__(self, lookback: Lookback, get_spark: GetSpark | None = None) -> None:
        self.lookback, self.config, self.registry = lookback, lookback.config, lookback.registry
        self.listings, self._get_spark = Listings(self.config, get_spark), get_spark
        self.inputs: list[Input] = []
        self.withdrawn: list[str] = []  # the periods whose learned rows have since been replaced
        self.ledger = Ledger(start=lookback.window_start)
        if lookback.is_warm:
            self.ledger = copy.deepcopy(lookback.ledger)
        self._hours, self._spoilers = lookback.periods(), lookback.spoilers()

    def fetch(self) -> list[FileSet]:
        """Returns all the rows of each earlier period that may have something to learn."""
        return list(filter(None, map(self._fetch, self._hours)))

    def choose(self, sets: Iterable[FileSet], checker: Checker) -> None:
        """Checks whatever is new in these periods, and adds what passes to the inputs."""
        for files in sets:
            period = files.name
            learned: Learned | None
            try:
                if entry := self.lookback.ledger.entries.get(period):
                    inputs, learned = self._rest_of(files, copy.deepcopy(entry), checker)
                else:
                    inputs, learned = self._first_delivery(files, checker)
            except JobError:
                raise
            except UserError as error:
                days.warn_left_out(period, error)
                continue
            self.inputs += inputs
            if learned and (inputs or self.lookback.is_warm):
                self.ledger.entries[period] = learned

    def finish(self, files: FileSet, day: Day) -> None:
        """Adds the rows of the run's own date, and reports what the run does not reach."""
        split, rows = self.config.data.split, day.health.get("rows", 0)
        held, fingerprint = round(rows * (split.valid + split.test)), self.listings.store(files)
        self.inputs.append(Input(day.date, BODY, fingerprint, rows - held, hours=day.hours))
        self.ledger.entries[day.date] = Learned(
            [fingerprint], rows, is_held=True, held_rows=held, seen=fingerprint, hours=day.hours
        )
        self.lookback.report_beyond(self.listings)
        self.ledger = self.lookback.forget(self.ledger)

    def _is_repeated(self, period: str) -> bool:
        """Returns whether the run trains on what the parent has already learned of a period."""
        repeats = self.config.retrain.repeat_days or not self.lookback.is_warm
        return repeats and self.lookback.in_window(period)

    def _fetch(self, period: str) -> FileSet | None:
        lookback, data, hours = self.lookback, self.config.data, self._hours[period]
        entry, day = lookback.ledger.entries.get(period), lookback.records.get(period)
        known = None  # a fingerprint that means that there is nothing to learn
        if entry and not (entry.is_held or self._is_repeated(period)):
            known = entry.seen
        elif not entry and day and day.faults:
            known = day.fingerprint
        is_expected = known is None and bool(entry or day or lookback.in_window(period))
        if not (is_expected or lookback.is_due(period)):
            return None
        if hours != days.hours_of(self.config) and (
            days.has_date_in_query(data) or not days.tells_apart(data, hours)
        ):  # the config can no longer name this period, but its last run may have staged it
            staged = days.staged_files(self.config.output, data, period, hours, period)
            return staged if is_expected else None
        try:
            files = days.fetch(self.config, period, self._get_spark, hours, known)
        except JobError:
            raise
        except UserError as error:
            is_gap = hours == 24 and bool(lookback.parent and period > lookback.parent.date)
            is_empty = bool(day and not day.health.get("rows"))
            if (is_expected and not is_empty) or is_gap or not isinstance(error, MissingError):
                days.warn_left_out(period, error)
            return None
        return None if files.fingerprint() == known else files

    def _first_delivery(
        self, files: FileSet, checker: Checker
    ) -> tuple[list[Input], Learned | None]:
        """Chooses from a period of which no ancestor has learned anything."""
        period, hours, listings = files.name, self._hours[files.name], self.listings
        day = self.registry.day(period)
        event = day.promotion if day else None
        if event and event.outcome == ROLLED_BACK and listings.contains(files, event.fingerprint):
            log.info("%s was rolled back, and is left out.", period)
            return [], None
        spoilers = [each for each in self._spoilers if each.period == period and not each.is_late]
        if any(listings.contains(files, each.fingerprint) for each in spoilers):
            self.lookback.leave_out(period, hours, _SPOILED)
            return [], None

        chosen: FileSet | None = files
        if day and not day.faults and listings.contains(files, day.fingerprint):
            listings.store(files)
            checked = listings.of(files, [day.fingerprint])
            if late := listings.select(files, checked, inside=False):
                self._check_late(late, day, checker)
                chosen = listings.select(files, self._kept_out(files, day), inside=False)
        else:
            day = checker.whole(files, hours)
            listings.store(files)
        if day.faults:
            log.warning("%s is refused, and is left out: %s.", period, "; ".join(day.faults))
            return [], None
        assert chosen is not None
        rows = day.health.get("rows", 0) + self._late_rows(chosen, day)
        if not rows:
            return [], None
        fingerprint = listings.store(chosen)
        learned = Learned([fingerprint], rows, seen=files.fingerprint(), hours=hours)
        return [Input(period, ALL, fingerprint, rows, hours=hours)], learned

    def _rest_of(
        self, files: FileSet, entry: Learned, checker: Checker
    ) -> tuple[list[Input], Learned]:
        """Chooses from a period that the parent's ledger has, and returns the updated entry."""
        period, listings = files.name, self.listings
        day = self.registry.day(period) or Day(period, "", {}, [], hours=entry.hours)
        entry.rows = entry.rows or day.health.get("rows", 0)  # an older format did not count them
        if files.fingerprint() in entry.deliveries:
            listings.store(files)  # nor did it list them
        deliveries = listings.of(files, entry.deliveries)
        known = [*deliveries, *listings.of(files, entry.replaced)]
        late = listings.select(files, known, inside=False, match=NAME)

        is_unknown = not deliveries or len(deliveries) < len(entry.deliveries)
        kept, listed = listings.count(files, deliveries, NAME), sum(d.count for d in deliveries)
        # A row that is corrected in a table comes back as a new one, and is learned as such.
        is_rewritten = late is not None and kept < (listed / 2 if files.staged else listed)
        if is_unknown or is_rewritten:
            inputs = self._learned_before(files, entry, [], checker)
            entry.replaced += entry.deliveries
            entry.deliveries, late = [listings.store(files)], None
        else:
            learned = listings.select(files, known, inside=True, match=NAME)
            inputs = self._learned_before(learned, entry, deliveries, checker) if learned else []
        is_resized = not files.staged and listings.count(files, deliveries, SIZE) < kept
        if files.staged and not kept and size_of(files) == listed:
            log.info("The rows of %s have other columns now, and are not learned again.", period)
        elif files.fingerprint() != entry.seen and (is_rewritten or is_resized):
            self._note_replaced(files, day)
        elif is_unknown and files.fingerprint() != day.fingerprint:
            reason = "its files have changed, and which of them were learned is not recorded"
            self.lookback.leave_out(period, entry.hours, reason)

        is_refused = bool(day.faults) and day.fingerprint == files.fingerprint()
        if late and not is_refused:
            self._check_late(late, day, checker)
            if late := listings.select(late, self._kept_out(files, day), inside=False):
                number, rows = len(entry.deliveries + entry.replaced), self._late_rows(late, day)
                inputs.append(Input(period, ALL, listings.store(late), rows, [], number, day.hours))
                entry.deliveries.append(late.fingerprint())
                entry.rows += rows
        entry.seen, entry.is_held = files.fingerprint(), False
        return inputs, entry

    def _learned_before(
        self, files: FileSet, entry: Learned, deliveries: list[Listing], checker: Checker
    ) -> list[Input]:
        """Returns the input for a period's held-out or repeated rows, if the run trains on any.

        `files` are what is left of the deliveries, or all of the period if it was rewritten.
        """
        period, listings, lookback = files.name, self.listings, self.lookback
        is_repeated, is_held = self._is_repeated(period), entry.is_held and lookback.is_warm
        if not (is_repeated or is_held):
            return []
        if is_held and not self._can_find_held_out(files, deliveries):
            log.warning("The held-out rows of %s are left out, as its files have changed.", period)
            entry.rows, is_held = entry.rows - entry.held_rows, False
            if not is_repeated:
                return []
        elif is_held and deliveries:
            files = listings.select(files, deliveries[:1], inside=True, match=NAME) or files
        is_checked = listings.count(files, deliveries) == size_of(files)
        if not is_checked and (faults := checker.part(files, is_repeat=True).faults):
            log.warning("%s has changed, and is left out: %s.", period, "; ".join(faults))
            entry.rows -= entry.held_rows * is_held
            return []
        counted = ([BODY] if is_held else [BODY, HELD_OUT]) if lookback.is_warm else []
        part, rows = (ALL, entry.rows) if is_repeated else (HELD_OUT, entry.held_rows)
        chosen = Input(period, part, listings.store(files), rows, counted, hours=entry.hours)
        if is_repeated and lookback.is_warm:
            chosen.repeated_rows = rows - entry.held_rows * is_held
        return [chosen]

    def _can_find_held_out(self, files: FileSet, deliveries: list[Listing]) -> bool:
        """Returns whether a period's rows still fall in the splits that its own run gave them."""
        parent = self.lookback.parent
        if self.config.data.effective_split.by == "time" and parent and files.name == parent.date:
            return True  # the parent's dataset has the times at which it was cut
        if not deliveries:
            return False
        found = self.listings.count(files, deliveries[:1], SIZE)
        return found > 0 if files.staged else found == deliveries[0].count

    def _check_late(self, late: FileSet, day: Day, checker: Checker) -> None:
        """Checks those of a period's late rows that are new, and adds them to its record."""
        listings = self.listings
        checked = listings.of(late, [each.fingerprint for each in day.late])
        if unchecked := listings.select(late, checked, inside=False):
            result = checker.part(unchecked, is_repeat=False)
            listings.store(unchecked)
            day.late.append(result)
            self.registry.write_day(day)
            if result.faults:
                log.warning(
                    f"{result.rows:,} late rows of {day.date} are refused, and are left out: "
                    f"{'; '.join(result.faults)}."
                )

    def _kept_out(self, files: FileSet, day: Day) -> list[Listing]:
        """Returns the listings of a period's late rows that were refused, or that spoiled runs."""
        refused = [late.fingerprint for late in day.late if late.faults]
        spoilers = self.listings.of(
            files, [e.fingerprint for e in self._spoilers if e.period == day.date and e.is_late]
        )
        if self.listings.count(files, spoilers):
            self.lookback.leave_out(day.date, day.hours, f"of its late rows, {_SPOILED}")
        return [*self.listings.of(files, refused), *spoilers]

    def _late_rows(self, chosen: FileSet, day: Day) -> int:
        """Returns how many of the period's accepted late rows are among the chosen ones."""
        return sum(
            late.rows * self.listings.count(chosen, [listing]) // listing.count
            for late in day.late
            for listing in self.listings.of(chosen, [] if late.faults else [late.fingerprint])
        )

    def _note_replaced(self, files: FileSet, day: Day) -> None:
        self.withdrawn.append(day.date)
        day.add_event(Event(REPLACED, timestamp(), fingerprint=files.fingerprint()))
        day.left_out = "its rows were replaced after they had been learned"
        self.registry.write_day(day)
        log.warning(
            "The rows of %s were replaced after they had been learned, and are not learned again. "
            "To learn them as they are now, roll back to a version from before that date.",
            day.date,
        )


def without_period(ledger: Ledger, period: str, before: Ledger | None) -> Ledger:
    """Returns a plan's ledger as if the plan had learned nothing of one period."""
    entries = {name: entry for name, entry in ledger.entries.items() if name != period}
    if before and period in before.entries:
        entries[period] = before.entries[period]
    return dataclasses.replace(ledger, entries=dict(sorted(entries.items())))
