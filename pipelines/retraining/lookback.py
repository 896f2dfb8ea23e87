"""Works out which earlier periods a run looks at, and what their records say against them."""

import dataclasses
import logging
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from xdeepfm.configs.durations import DAY, duration
from xdeepfm.configs.periods import HOUR, Periods, start_of
from xdeepfm.configs.schema import Config
from xdeepfm.pipelines.artifacts import owned
from xdeepfm.pipelines.artifacts.ledger import Input, Ledger
from xdeepfm.pipelines.artifacts.versions import (
    DEFERRED,
    REFUSED,
    ROLLED_BACK,
    Day,
    Plan,
    Registry,
)
from xdeepfm.pipelines.retraining import days
from xdeepfm.pipelines.retraining.listings import NAME, Listings
from xdeepfm.pipelines.sources.raw_rows import FileSet, is_staged
from xdeepfm.pipelines.storage import ownership

log = logging.getLogger(__name__)
MAX_FAILURES = 2  # rows are left out once this many candidates have failed with them
RECENT_PERIODS = 8  # a table or a query is asked about these in each run, and about others daily
_THREADS = 16  # an object store needs one request for each record
_TOO_OLD = "further back than retraining looks (data.backfill)"


class Lookback:
    """The periods before a run's date.

    The run learns from those since `first`. It watches as many again before them, only to report
    rows that have come too late.
    """

    def __init__(
        self, config: Config, date: str, parent: Plan | None, is_warm: bool, accept: bool = False
    ) -> None:
        settings, periods = config.retrain, config.retrain.periods
        self.config, self.date, self.parent, self.is_warm = config, date, parent, is_warm
        self.registry, self.ledger = Registry(config.output), parent.ledger if parent else Ledger()
        kept = settings.keep_days * periods.per_day - 1  # older periods have no record
        back = max(min(duration(config.data.backfill) // periods.length, kept), settings.window - 1)
        self.window_start = periods.shift(date, 1 - settings.window)
        self.first = periods.shift(date, -back)
        self.first_watched = periods.shift(date, -max(back, min(2 * back, kept)))

        oldest = self.first_watched
        if parent:  # no run has looked at the periods since the parent's
            oldest = min(oldest, max(parent.date, periods.shift(date, -kept)))
        self._oldest = oldest
        names = [name for name in self.registry.dates() if oldest[:10] <= name <= date]
        with ThreadPoolExecutor(_THREADS) as pool:
            self.records = {day.date: day for day in pool.map(self.registry.day, names) if day}
        # Periods from before a lasting change are no longer like those that the model will score.
        changes = [name for name, day in self.records.items() if day.is_new_normal]
        self.last_change = max([parent.replay_since if parent else "", *changes, date * accept])
        self.records.pop(date, None)

    def periods(self) -> dict[str, int]:
        """Returns the length in hours of each period that the run may learn from, oldest first."""
        return {
            period: hours
            for period, hours in self._all_periods().items()
            if period >= self.last_change and self._may_learn(period)
        }

    def in_window(self, period: str) -> bool:
        return start_of(period) >= start_of(self.window_start)

    def is_due(self, period: str) -> bool:
        """Returns whether to look for more rows of a period, which for a query means running it."""
        periods = self.config.retrain.periods
        age = (start_of(self.date) - start_of(period)) // periods.length
        is_new = self.parent is None or period > self.parent.date
        is_recent = is_new or age <= RECENT_PERIODS or age % periods.per_day == 0
        return is_recent or not is_staged(self.config.data)

    def spoilers(self) -> list[Input]:
        """Returns the inputs with which too many candidates have been refused or rolled back."""
        failures, found = Counter[tuple[str, int]](), []
        for day in self.records.values():
            is_cumulative = bool(day.gate and day.gate.get("is_cumulative"))
            has_failed = day.outcome in (REFUSED, ROLLED_BACK) and not is_cumulative
            if has_failed and day.plan and day.plan.parent:
                for each in (each for each in day.plan.inputs if each.is_new):
                    failures[each.period, each.delivery] += 1
                    if failures[each.period, each.delivery] >= MAX_FAILURES:
                        found.append(each)
        return found

    def leave_out(self, period: str, hours: int, reason: str) -> None:
        """Says why rows of a period are not learned, in the log and in its record, once."""
        day = self.registry.day(period) or Day(period, "", {}, [], hours=hours)
        if day.left_out != reason:
            log.warning("%s is left out: %s.", period, reason)
            day.left_out = reason
            self.registry.write_day(day)

    def report_beyond(self, listings: Listings) -> None:
        """Reports the rows that no version has learned, and that this run does not reach."""
        reached, data = self.periods(), self.config.data
        for period, hours in self._all_periods().items():
            if period in reached or period <= self.ledger.forgotten:
                continue
            entry, day = self.ledger.entries.get(period), self.records.get(period)
            is_settled = day and (day.faults or day.left_out or day.promotion or day.learned_rows)
            if entry is None and not is_settled:
                is_unseen = self.parent is not None and period >= self.ledger.start
                if is_staged(data):
                    is_unseen = self.parent is not None and period > self.parent.date
                if day or (is_unseen and (is_staged(data) or days.has_files(data, period, hours))):
                    self.leave_out(period, hours, f"it is {self._why_beyond(period)}")
            elif entry and self.is_warm and not is_staged(data) and period < self.first:
                self._report_late_files(listings, period, hours)

    def forget(self, ledger: Ledger) -> Ledger:
        """Returns a new version's ledger without the periods that no later run will look at."""
        entries = {
            period: entry
            for period, entry in ledger.entries.items()
            if start_of(period) + entry.hours * HOUR > start_of(self.first_watched)
        }
        for period, entry in self.ledger.entries.items():
            if period not in entries and (day := self.registry.day(period)) and entry.rows:
                day.learned_rows = ledger.entries.get(period, entry).learned_rows
                self.registry.write_day(day)
        if self.parent:
            back = start_of(self.date) - start_of(self.first_watched)
            since = Periods().containing(start_of(self.parent.date) - back - DAY)
            for period in self.registry.dates():
                if since <= period < min(self.first_watched[:10], self.parent.date):
                    ownership.remove(self.registry.listings_folder(period), owned.LISTINGS)
        forgotten = max([ledger.forgotten, *(ledger.entries.keys() - entries.keys())])
        return dataclasses.replace(ledger, entries=entries, forgotten=forgotten)

    def _may_learn(self, period: str) -> bool:
        day, is_near = self.records.get(period), period >= self.first
        if not self.is_warm:
            is_waiting = bool(day and day.outcome == DEFERRED) and period not in self.ledger.entries
            return self.in_window(period) or (is_near and is_waiting)
        if self.parent and period == self.parent.date:  # its held-out rows are always learned
            return True
        is_ours = period >= self.ledger.start or period in self.ledger.entries
        return period > self.ledger.forgotten and is_near and (is_ours or self.in_window(period))

    def _why_beyond(self, period: str) -> str:
        if period < self.last_change:
            return f"from before the lasting change of {self.last_change}"
        if not self.is_warm or period < self.ledger.start:
            return "from before the window of a cold start (retrain.window)"
        return _TOO_OLD

    def _report_late_files(self, listings: Listings, period: str, hours: int) -> None:
        data, entry, day = self.config.data, self.ledger.entries[period], self.records.get(period)
        if not (days.tells_apart(data, hours) and days.has_files(data, period, hours)):
            return
        files = FileSet(period, "train", days.period_files(data, period, hours))
        if files.fingerprint() == entry.seen or not listings.of(files, entry.deliveries[:1]):
            return
        refused = [late.fingerprint for late in (day.late if day else []) if late.faults]
        known = listings.of(files, [*entry.deliveries, *entry.replaced, *refused])
        if late := listings.select(files, known, inside=False, match=NAME):
            self.leave_out(period, hours, f"{len(late.files):,} of its files came {_TOO_OLD}")

    def _all_periods(self) -> dict[str, int]:
        """Cuts the time before the date into periods that do not overlap, with their lengths.

        If `retrain.period` has changed, what was learned or kept out keeps its length.
        """
        own = days.hours_of(self.config)
        learned = {period: entry.hours for period, entry in self.ledger.entries.items()}
        kept_out = {
            name: day.hours for name, day in self.records.items() if day.faults or day.promotion
        }
        candidates = [*learned.items(), *kept_out.items()]
        for hours in sorted({own, *(each for each in learned.values() if each < own)})[::-1]:
            names = Periods(hours * HOUR).between(self._oldest, self.date)
            candidates += ((name, hours) for name in names)
        chosen, taken = {}, set[int]()
        for period, hours in candidates:
            covered = range(start_of(period), start_of(period) + hours * HOUR, HOUR)
            if covered.stop <= start_of(self.date) and taken.isdisjoint(covered):
                chosen[period] = hours
                taken.update(covered)
        return dict(sorted(chosen.items()))
