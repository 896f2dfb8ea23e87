"""Brings the stored aggregates in line with a log, by comparing their ledgers with its listing.

New inputs are read and their events added, and the events of inputs that have gone are taken out.
So the result depends on what the log holds, and not on how it came to hold that. The exception is
the *settled* past, before the retention period and an aggregate's look-back, which a log may drop.
"""

import contextlib
import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

from xdeepfm.configs.durations import duration, format_duration
from xdeepfm.configs.errors import UserError
from xdeepfm.configs.periods import start_of
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts.lookups import Part, PeriodCounts, StoredLookups
from xdeepfm.pipelines.engine import blobs
from xdeepfm.pipelines.engine.base import Engine, Frame
from xdeepfm.pipelines.lookups import ledger, segments
from xdeepfm.pipelines.lookups.aggregates import Aggregation
from xdeepfm.pipelines.lookups.as_of_join import SENT_KEYS, AsOfJoin
from xdeepfm.pipelines.lookups.columns import NO_TIME
from xdeepfm.pipelines.lookups.event_scan import (
    MAX_EARLY_ROWS,
    MIN_LOG_ROWS,
    EventScan,
    FileBounds,
    LogStats,
)
from xdeepfm.pipelines.lookups.ledger import (
    Departures,
    Input,
    Ledger,
    LedgerChange,
    LogListing,
    total_rows,
)
from xdeepfm.pipelines.lookups.options import UpdateOptions
from xdeepfm.pipelines.lookups.plan import LookupPlan
from xdeepfm.pipelines.lookups.segments import SegmentChange
from xdeepfm.pipelines.lookups.stored_aggregate import EntryUpdate, StoredAggregate
from xdeepfm.pipelines.sources.raw_rows import RawRows
from xdeepfm.pipelines.sources.time_bounds import possible_times

log = logging.getLogger(__name__)
MAX_PERIODS = 400  # how many periods the manifest has figures for
MAX_AHEAD_SHARE = 0.2  # if more of its newest rows are ahead of the clock, the log itself is
_PLAUSIBLE_ARRIVAL = start_of("2001-01-01")  # an archive or a build may give its files a fixed time
_SCAN_SCHEMA = blobs.frame_schema("lookup", *SENT_KEYS)


class RecountError(Exception):
    """These aggregates must be dropped and counted anew, which needs inputs that were not read."""

    def __init__(self, fingerprints: Collection[str]) -> None:
        self.fingerprints = set(fingerprints)


class SpellingsError(Exception):
    """These columns have two spellings of a value, so they must be counted again as exact ids."""

    def __init__(self, columns: set[str]) -> None:
        self.columns = columns


@dataclass(frozen=True)
class Counted:
    """The result of `count`."""

    store: StoredLookups  # not yet published
    stats: LogStats
    scanned: Frame | None  # what reading the log gave, if there was anything to read


def inputs_to_read(
    store: StoredLookups, aggregates: Iterable[Aggregation], options: UpdateOptions
) -> set[int]:
    """Returns the listed inputs that any of the aggregates has to read."""
    stored = [StoredAggregate.of(store, each, options) for each in aggregates]
    unknown = (options.log.inputs.keys() - each.ledger.keys() for each in stored)
    return set[int]().union(*unknown, *(each.lacking(options.log) for each in stored))


@contextlib.contextmanager
def count(
    engine: Engine,
    raw: RawRows,
    aggregates: Sequence[Aggregation],
    store: StoredLookups,
    options: UpdateOptions,
    undecided: Collection[str] = (),
    join: AsOfJoin | None = None,
) -> Iterator[Counted]:
    """Updates the store. Until the block ends, `join` can be finished from the same scan.

    Raises `SpellingsError`, before it writes anything, if an `undecided` column needs exact ids.
    """
    listing, stored = options.log, [StoredAggregate.of(store, each, options) for each in aggregates]
    if store.row_columns is None:
        store = replace(store, row_columns=_row_columns(raw))
    gone = {each.id: each for one in stored for each in ledger.unlisted(one.ledger, listing)}
    sources = {source for source, _ in listing.searched}
    sought = [e for e in gone.values() if e.source not in sources or listing.has_searched_for(e)]

    with contextlib.ExitStack() as stack:
        stats, scanned = LogStats(), None
        if len(raw.partitions):
            scan = replace(
                _scan(raw, stored, store, sought, options), undecided=undecided, join=join
            )
            step = engine.generate(len(raw.partitions), scan.read_partition, _SCAN_SCHEMA)
            scanned = stack.enter_context(engine.cached(step))
            for result in engine.collect(scanned):
                if isinstance(result, LogStats):
                    stats.add(result)
        if stats.two_spellings:
            raise SpellingsError(stats.two_spellings)
        _check_times(stats, str(raw.data.time), options.force)

        empty = {key: listing.inputs[key] for key in inputs_to_read(store, aggregates, options)}
        read = empty | stats.read  # a file with no rows gives no batch
        departures = Departures.of(list(gone.values()), listing, read, stats.found, store.sources)
        store = replace(store, sources=departures.sources)
        # Aggregates with one history share a ledger, which is compared once.
        ledgers = {each.ledger_name: each.ledger for each in stored}
        changes = {
            name: LedgerChange.of(old, listing, read, departures) for name, old in ledgers.items()
        }
        updates = [
            each.updated(changes[each.ledger_name], stats.event_bytes.get(at, {}), options, stats)
            for at, each in enumerate(stored)
        ]
        if stuck := [a.fingerprint for a, u in zip(aggregates, updates, strict=True) if u is None]:
            raise RecountError(stuck)
        events = scanned and scanned.having("lookup", ["lookup", "blob"])
        updated = _written(engine, store, list(filter(None, updates)), events, listing)
        first = next((each for each in stored if each.entry), stored[0])
        updated = _with_figures(updated, first, changes[first.ledger_name], stats, listing)
        yield Counted(updated, stats, scanned)


def prune(
    engine: Engine, aggregates: Sequence[Aggregation], store: StoredLookups, retention: int
) -> StoredLookups:
    """Drops the events that only rows from before the retention period could see."""
    updates = []
    for aggregate in aggregates:
        entry = store.entries[aggregate.fingerprint]
        since = aggregate.period_start(entry.until - retention)
        settled = aggregate.settled_time(since)
        change = SegmentChange(aggregate, entry.segments, {}, (), entry.settled, settled)
        updates.append(EntryUpdate(replace(entry, since=since, settled=settled), change, None))
    return _written(engine, store, updates, None, None)


def withhold(
    engine: Engine,
    aggregates: Sequence[Aggregation],
    store: StoredLookups,
    is_refused: Callable[[Input], bool],
) -> StoredLookups:
    """Takes the refused inputs out of those stored aggregates that read a label."""
    updates = []
    for aggregate in aggregates:
        entry = store.entries.get(aggregate.fingerprint)
        old = ledger.read_ledger(store.url, entry)
        refused = [each for each in old.values() if not each.is_withheld and is_refused(each)]
        if entry and refused:
            new = {**old, **{each.id: each._replace(is_withheld=True) for each in refused}}
            dropped, settled = refused if entry.withholds else [], entry.settled
            change = SegmentChange(aggregate, entry.segments, {}, dropped, settled, settled)
            updates.append(EntryUpdate(entry, change, new))
    if not updates:
        return store
    store, inputs = _written(engine, store, updates, None, None), updates[0].ledger or {}
    periods = {each.period for each in inputs.values() if is_refused(each)}
    return replace(store, periods=_period_counts(store, inputs, periods, Counter()))


def _row_columns(raw: RawRows) -> list[str]:
    data = raw.data
    keys = {name for each in LookupPlan(data, {}).lookups for name in each.keys}
    return sorted({*keys, *data.ids, *filter(None, [data.group])} - raw.added.names)


def _scan(
    raw: RawRows,
    stored: Sequence[StoredAggregate],
    store: StoredLookups,
    sought: Sequence[Input],
    options: UpdateOptions,
) -> EventScan:
    listing, backfill = options.log, duration(raw.data.backfill)
    splits = (
        each for number in range(len(raw.partitions)) for each in raw.partitions[number].file_splits
    )
    urls = sorted({each.url for each in splits})

    def bounds(url: str) -> FileBounds:
        listed = listing.inputs[listing.ids[url]]
        arrival = min(options.now, round(storage.modified(url).timestamp() * 1e6))
        if arrival < _PLAUSIBLE_ARRIVAL:
            arrival = options.now
        start = start_of(listed.period) if listed.period else None
        end = None if start is None else start + listing.period_length
        anywhere = possible_times(options.now, arrival=arrival)
        in_period = possible_times(options.now, start, end, backfill, arrival)
        return FileBounds(listed.id, arrival, anywhere, in_period)

    with ThreadPoolExecutor(32) as pool:
        files = dict(zip(urls, pool.map(bounds, urls), strict=True))
    samples = [each.sampled_rows()["hash"] for each in sought]
    return EventScan(
        raw,
        [each.aggregate for each in stored],
        [np.array(sorted(each.lacking(listing)), np.int64) for each in stored],
        [each.entry.watermark if each.entry else None for each in stored],
        files,
        is_dated=any(start is not None for _, start in listing.searched),
        row_columns=store.row_columns or [],
        early_rows={
            key: store.early_rows[each.name]
            for key, each in listing.inputs.items()
            if each.name in store.early_rows
        },
        sought=np.unique(np.concatenate([np.zeros(0, np.uint64), *samples])),
        time=max((each.entry.until for each in stored if each.entry), default=NO_TIME),
        now=options.now,
    )


def _check_times(stats: LogStats, column: str, force: bool) -> None:
    """Refuses a log that is ahead of the clock as a whole, and reports single rows that are."""
    is_ahead = stats.ahead >= max(MIN_LOG_ROWS, MAX_AHEAD_SHARE * (stats.ahead + stats.recent))
    if is_ahead and not force:
        raise UserError(
            f"The log is ahead of the clock: {stats.ahead:,} rows have a {column!r} up to "
            f"{format_duration(stats.lead)} after their file was written. It is probably in local "
            "time, and a time with no zone is read as UTC. Write the times in UTC or with their "
            "zone, or convert them in data.sql with to_utc_timestamp. The lookups stay as they "
            "were. If only these rows are wrong, add --force to leave them out."
        )
    if impossible := sum(each.impossible for each in stats.read.values()):
        examples = "".join(f"\n  {example}" for example in stats.impossible_examples)
        log.warning(
            f"{impossible:,} of the {stats.rows():,} rows read have an impossible time, and are "
            "not counted. It is after their file was written, far from their period, or in 1970. "
            f"For example:{examples}"
        )


def _written(
    engine: Engine,
    store: StoredLookups,
    updates: Sequence[EntryUpdate],
    events: Frame | None,
    listing: LogListing | None,
) -> StoredLookups:
    """Writes the segments and the ledgers that have changed."""
    new_segments = segments.rewrite(engine, store.url, [each.change for each in updates], events)
    needed_from = min(
        NO_TIME if each.entry.settled is None else each.entry.settled - each.change.aggregate.delay
        for each in updates
    )
    files: list[tuple[Ledger, Part | None]] = []
    entries = {}
    for update, own_segments in zip(updates, new_segments, strict=True):
        entry = replace(update.entry, segments=own_segments)
        if update.ledger is not None:
            # An input that is settled and no longer listed is forgotten, which bounds the ledger.
            kept = {
                key: each
                for key, each in update.ledger.items()
                if listing is None or key in listing.inputs or each.latest >= needed_from
            }
            files.append((ledger.read_ledger(store.url, entry), entry.ledger))
            part = next((part for known, part in files if part and known == kept), None)
            if part is None:
                files.append((kept, part := ledger.write_ledger(store.url, kept)))
            entry = replace(entry, ledger=part)
        entries[update.change.aggregate.fingerprint] = entry
    return store.with_entries(entries)


def _with_figures(
    store: StoredLookups,
    before: StoredAggregate,
    change: LedgerChange,
    stats: LogStats,
    listing: LogListing,
) -> StoredLookups:
    """Sets the numbers of new and removed rows in `stats`, and records the periods' figures."""
    settled = store.entries[before.aggregate.fingerprint].settled or NO_TIME
    gained = total_rows(change.added) - total_rows(change.replaced)
    gained -= sum(stats.skipped[each.id] for each in change.added)
    removed = (each for each in change.removed if each.latest >= settled)
    stats.new, stats.removed = max(0, gained), total_rows(removed)
    if not stats.skipped:
        stats.removed += max(0, -gained)

    late = Counter[str]()
    for each in change.added:
        late[each.period] += stats.late[each.id]
    for each in change.replaced:
        late[each.period] -= each.rows
    periods = {each.period for each in [*listing.inputs.values(), *change.removed]}

    names = {each.name for each in change.new.values()}
    early = {name: marks for name, marks in store.early_rows.items() if name in names}
    early |= {listing.inputs[key].name: stats.early_rows.get(key, []) for key in stats.read}
    newest = [(name, mark) for name, marks in early.items() for mark in marks][-MAX_EARLY_ROWS:]
    early = {}
    for name, mark in newest:
        early.setdefault(name, []).append(mark)
    return replace(
        store, early_rows=early, periods=_period_counts(store, change.new, periods, +late)
    )


def _period_counts(
    store: StoredLookups, inputs: Ledger, periods: set[str], late: Counter[str]
) -> dict[str, PeriodCounts]:
    """Returns the store's figures, with those of these periods taken anew from the ledger."""
    by_period: dict[str, list[Input]] = {period: [] for period in periods if period}
    for each in inputs.values():
        by_period.get(each.period, []).append(each)
    counts = dict(store.periods)
    for period, own in by_period.items():
        rows, impossible = total_rows(own), sum(each.impossible for each in own)
        counts[period] = PeriodCounts(
            arrived=rows + impossible + sum(each.unreadable for each in own),
            late=min(rows, counts.get(period, PeriodCounts()).late + late[period]),
            counted=rows,
            impossible=impossible,
            withheld=total_rows(each for each in own if each.is_withheld),
        )
    return dict(sorted(counts.items())[-MAX_PERIODS:])
