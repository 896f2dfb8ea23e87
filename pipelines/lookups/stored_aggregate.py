"""Decides what a change of its ledger does to one aggregate: its times, and the events to drop."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from xdeepfm.configs.errors import UserError
from xdeepfm.pipelines.artifacts.lookups import Entry, StoredLookups
from xdeepfm.pipelines.lookups import ledger, migration
from xdeepfm.pipelines.lookups.aggregates import Aggregation
from xdeepfm.pipelines.lookups.columns import LATEST, NO_TIME, format_time
from xdeepfm.pipelines.lookups.event_scan import (
    LogStats,
)
from xdeepfm.pipelines.lookups.ledger import (
    Ledger,
    LedgerChange,
    LogListing,
)
from xdeepfm.pipelines.lookups.options import UpdateOptions
from xdeepfm.pipelines.lookups.segments import SegmentChange
from xdeepfm.pipelines.sources.time_bounds import CLOCK_SKEW


@dataclass(frozen=True)
class EntryUpdate:
    entry: Entry  # it still lists the old segments and the old ledger
    change: SegmentChange
    ledger: Ledger | None  # None if it stays as it is


@dataclass(frozen=True)
class StoredAggregate:
    """One aggregate as it is stored, if it is."""

    aggregate: Aggregation
    entry: Entry | None
    ledger: Ledger
    withholds: bool

    @classmethod
    def of(
        cls, store: StoredLookups, aggregate: Aggregation, options: UpdateOptions
    ) -> "StoredAggregate":
        entry = store.entries.get(aggregate.fingerprint)
        if migration.watermark_time(entry) > options.now + CLOCK_SKEW:
            entry = None  # a wrong clock has moved that watermark past the rows that are to come
        entry = entry and migration.with_segment_end(aggregate, entry)
        withholds = aggregate.reads_label or not options.labels.isdisjoint(
            aggregate.input_columns()
        )
        return cls(aggregate, entry, ledger.read_ledger(store.url, entry), withholds)

    @property
    def ledger_name(self) -> str:
        return self.entry.ledger.name if self.entry and self.entry.ledger else ""

    def counted(self) -> set[int]:
        return ledger.counted_ids(self.ledger, bool(self.entry and self.entry.withholds))

    def lacking(self, listing: LogListing) -> set[int]:
        return ledger.counted_ids(listing.inputs, self.withholds) - self.counted()

    def updated(
        self,
        change: LedgerChange,
        new_bytes: Mapping[int, int],
        options: UpdateOptions,
        stats: LogStats,
    ) -> EntryUpdate | None:
        """Returns None if the aggregate must be counted anew, from inputs that were not read."""
        aggregate, old = self.aggregate, self.entry or Entry("", [], NO_TIME)
        until = self._until(change.new, options, stats)
        since = None
        if options.retention is not None:
            needed_from = LATEST if options.trains_from is None else options.trains_from
            since = aggregate.period_start(min(until - options.retention, needed_from))
        wanted, counted = ledger.counted_ids(change.new, self.withholds), self.counted()
        earliest = min((each.earliest for each in change.new.values()), default=LATEST)

        if self._past_has_changed(change, since) and self._log_is_whole(change, options.log):
            if wanted & counted:
                return None
            old = Entry("", [], NO_TIME)
        if old.since is not None:
            since = max(old.since, NO_TIME if since is None else since)
            if since > until:
                raise UserError(
                    f"{aggregate.setting} no longer has what was known before "
                    f"{format_time(since)}, so it cannot go back to {format_time(until)}. Run "
                    "`xdeepfm refresh --rebuild`."
                )
        settled = None if since is None else aggregate.settled_time(since)

        # The events of inputs that were rotated away stay, unless they may have been compacted.
        rotated = {each.id for each in change.removed if self._is_before(each.latest, settled)}
        if any(self._is_before(each.earliest, settled) for each in change.added):
            rotated = set()
        dropped = [self.ledger[key] for key in counted - wanted - rotated]
        has_watermark = not self._is_before(migration.watermark_time(old), settled)
        entry = replace(
            old,
            name=aggregate.setting,
            ids=aggregate.ids,
            until=until,
            since=since,
            settled=settled,
            first_row=min(earliest, LATEST if old.first_row is None else old.first_row),
            withholds=self.withholds,
            watermark=old.watermark if has_watermark else None,
        )
        events = SegmentChange(aggregate, old.segments, new_bytes, dropped, old.settled, settled)
        return EntryUpdate(entry, events, change.new)

    def _until(self, inputs: Ledger, options: UpdateOptions, stats: LogStats) -> int:
        """Returns the lookups' time: `--until`, or else the end of the newest row's refresh."""
        aggregate, until = self.aggregate, options.until
        if until is None:
            newest = max(
                [migration.watermark_time(self.entry), *(e.latest for e in inputs.values())]
            )
            if newest == NO_TIME:
                examples = [*stats.examples, *stats.impossible_examples]
                example = f" For example, {examples[0]}." if examples else ""
                raise UserError(
                    f"{aggregate.setting}: the log has no row that it can count.{example}"
                )
            until = newest + aggregate.delay + aggregate.refresh
        if options.is_retraining and self.entry:
            until = max(until, self.entry.until)
        return aggregate.period_start(min(until, options.now))

    def _is_before(self, row_time: int, settled: int | None) -> bool:
        return settled is not None and row_time + self.aggregate.delay < settled

    def _past_has_changed(self, change: LedgerChange, since: int | None) -> bool:
        """Returns whether the update needs, or would alter, events that have been pruned."""
        if self.entry is None or self.entry.since is None:
            return False
        if since is not None and since < self.entry.since:
            return True
        settled, counted = self.entry.settled, self.counted()
        rotated = {each.id for each in change.removed if self._is_before(each.latest, settled)}
        changed = (counted ^ ledger.counted_ids(change.new, self.withholds)) - rotated
        inputs = (change.new.get(key) or change.old[key] for key in changed)
        return self.aggregate.has_memory and any(
            self._is_before(each.earliest, settled) for each in inputs
        )

    def _log_is_whole(self, change: LedgerChange, listing: LogListing) -> bool:
        """Returns whether the listed inputs go back as far as all that was ever counted."""
        assert self.entry is not None and self.entry.first_row is not None
        earliest = min((each.earliest for each in change.new.values()), default=LATEST)
        return change.new.keys() == listing.inputs.keys() and earliest <= self.entry.first_row
