"""Adds a log's new rows to the stored aggregates, and drops events after the retention period."""

import functools
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from xdeepfm.configs.durations import DAY, SECOND
from xdeepfm.configs.errors import UserError
from xdeepfm.pipelines.artifacts.lookups import Entry, StoredLookups, Watermark
from xdeepfm.pipelines.engine.base import Engine, Frame, Outputs, Result
from xdeepfm.pipelines.features.sketch import Sketch
from xdeepfm.pipelines.lookups import watermarks, writer
from xdeepfm.pipelines.lookups.aggregates import Aggregation
from xdeepfm.pipelines.lookups.columns import LATEST, NO_TIME, ParsedColumns
from xdeepfm.pipelines.lookups.plan import UpdateOptions
from xdeepfm.pipelines.lookups.timelines import is_first
from xdeepfm.pipelines.sources.raw_rows import RawRows
from xdeepfm.pipelines.sources.rejects import MAX_EXAMPLES

log = logging.getLogger(__name__)
# A few rows with a wrong clock would move the watermark past all the real rows that are to come,
# so rows from the future are skipped. Above this share, the log itself is taken to be ahead.
MAX_FUTURE_SHARE = 0.01
BUFFER_BYTES = 2**22  # a task collects and merges this much of one aggregate's events at a time
TIME_POINTS = 128  # the size of the sketch of each set's times


@dataclass
class LogStats:
    """What a scan for events has found in a log. A set is one `FileSet`, by its name."""

    rows: Counter[str] = field(default_factory=Counter)  # by set
    expired: Counter[str] = field(default_factory=Counter)  # rows before the retention, by set
    new: int = 0  # rows that at least one aggregate had not counted
    unreadable: int = 0
    future: int = 0
    examples: list[str] = field(default_factory=list)  # the first unreadable rows
    earliest: int = LATEST  # the time of the oldest row that has not expired
    newest_by_file: dict[str, int] = field(default_factory=dict)
    times: dict[str, Sketch] = field(default_factory=dict)  # in seconds, by set

    def add(self, other: "LogStats") -> None:
        self.rows.update(other.rows)
        self.expired.update(other.expired)
        self.new += other.new
        self.unreadable += other.unreadable
        self.future += other.future
        self.examples = [*self.examples, *other.examples][:MAX_EXAMPLES]
        self.earliest = min(self.earliest, other.earliest)
        for url, time in other.newest_by_file.items():
            self.newest_by_file[url] = max(time, self.newest_by_file.get(url, time))
        for name, sketch in other.times.items():
            self.times.setdefault(name, Sketch()).add(sketch, TIME_POINTS)


@dataclass(frozen=True)
class _PartitionResult:
    stats: LogStats
    event_bytes: list[int]  # by aggregate
    newest: list[Watermark | None]  # the watermark of the new rows, by aggregate


def count(
    engine: Engine,
    raw: RawRows,
    aggregates: Sequence[Aggregation],
    store: StoredLookups,
    options: UpdateOptions,
) -> tuple[StoredLookups, LogStats]:
    """Counts the log's new rows. Returns the updated store, which is not yet published."""
    stored = [store.entries.get(each.fingerprint) for each in aggregates]
    since = max((old.since for old in stored if old and old.since is not None), default=NO_TIME)
    scan = _EventScan(
        raw,
        aggregates,
        [_watermarks_by_set(entry, raw, options.by_day) for entry in stored],
        [_end_time(aggregate, options) for aggregate in aggregates],
        since,
        future=options.now + DAY,
    )
    while True:
        step = engine.generate(len(raw.partitions), scan.read_partition, writer.NEW_ROWS)
        with engine.cached(step) as events:
            results: list[_PartitionResult] = engine.collect(events)
            stats = LogStats()
            for result in results:
                stats.add(result.stats)
            if stats.future > MAX_FUTURE_SHARE * stats.rows.total():
                scan = replace(scan, future=LATEST)
                continue
            if stats.future:
                log.warning(
                    f"{stats.future:,} rows are over a day in the future, and are not counted."
                )

            entries, sizes = [], []
            for number, (aggregate, old) in enumerate(zip(aggregates, stored, strict=True)):
                newest = watermarks.latest(result.newest[number] for result in results)
                entries.append(_advance(aggregate, old, newest, stats, options))
                sizes.append(sum(result.event_bytes[number] for result in results))
            if stats.new or None in stored:
                entries = _rewrite(engine, store.url, aggregates, entries, events, sizes)
            return _with_entries(store, aggregates, entries), stats


def prune(
    engine: Engine, aggregates: Sequence[Aggregation], store: StoredLookups, retention: int
) -> StoredLookups:
    """Drops the events that only rows from before the retention period could see."""
    entries = []
    for aggregate in aggregates:
        entry = store.entries[aggregate.fingerprint]
        entries.append(replace(entry, since=aggregate.period_start(entry.until - retention)))
    entries = _rewrite(engine, store.url, aggregates, entries, None, [0] * len(entries))
    return _with_entries(store, aggregates, entries)


@dataclass(frozen=True)
class _EventScan:
    """The pass that turns a log's new rows into events. It is sent to every task."""

    raw: RawRows
    aggregates: Sequence[Aggregation]
    counted_up_to: list[list[Watermark | None]]  # by aggregate, and then by set
    end_times: list[int]  # by aggregate: rows from this time on are left for a later update
    since: int  # the start of the retention period
    future: int  # rows from this time on are taken to have a wrong clock

    def read_partition(self, partition: int) -> Outputs:
        raw, data = self.raw, self.raw.data
        set_number = raw.partitions[partition].set_number
        filters = [watermarks.NewRowFilter(marks[set_number]) for marks in self.counted_up_to]
        buffers: list[list[pa.RecordBatch]] = [[] for _ in self.aggregates]
        stats, event_bytes = LogStats(), [0] * len(self.aggregates)

        def flush() -> Outputs:
            for number, aggregate in enumerate(self.aggregates):
                if buffers[number]:
                    events = aggregate.merge(pa.concat_batches(buffers[number]))
                    buffers[number].clear()
                    event_bytes[number] += events.nbytes
                    yield writer.pack_new_rows(events, number)

        required = {name: each.setting for each in self.aggregates for name in each.input_columns()}
        required[str(data.time)] = "data.time"
        tie_breakers = [*data.ids, *filter(None, [data.group])]
        for batch in raw.batches(partition, required, tie_breakers):
            parsed = ParsedColumns(batch.records, data)
            parsed.require_times()
            is_event = [aggregate.is_event(parsed) for aggregate in self.aggregates]
            times = parsed.times()
            is_usable = batch.records.readable() & (times < self.future)
            stats.add(self._stats_of(parsed, batch.urls, raw.sets[set_number].name))
            for column in tie_breakers:
                parsed.keys([column])  # so that `row_digests` tells rows with one time apart
            is_new_to_any = np.zeros(len(batch), bool)
            for number, aggregate in enumerate(self.aggregates):
                is_due = is_usable & (times < self.end_times[number])
                is_new = filters[number].select(parsed, is_due)
                rows = np.flatnonzero(is_new & is_event[number])
                buffers[number].append(aggregate.events(parsed, rows))
                is_new_to_any |= is_new
            stats.new += int(is_new_to_any.sum())
            if max(sum(events.nbytes for events in buffer) for buffer in buffers) > BUFFER_BYTES:
                yield from flush()
        yield from flush()
        yield Result(_PartitionResult(stats, event_bytes, [each.newest for each in filters]))

    def _stats_of(self, parsed: ParsedColumns, urls: np.ndarray, set_name: str) -> LogStats:
        problems = parsed.records.problems
        times = parsed.times()[parsed.records.readable()]
        sample = times[:: len(times) // TIME_POINTS + 1] / SECOND
        file_starts = np.flatnonzero(is_first(urls))
        newest = np.maximum.reduceat(parsed.times(), file_starts).tolist()
        return LogStats(
            rows=Counter({set_name: len(parsed)}),
            expired=Counter({set_name: int((times < self.since).sum())}),
            unreadable=len(problems),
            future=int((times >= self.future).sum()),
            examples=[f"{urls[row]}: {problems[row]}" for row in sorted(problems)[:MAX_EXAMPLES]],
            earliest=int(times[times >= self.since].min(initial=LATEST)),
            newest_by_file=dict(zip(urls[file_starts], newest, strict=True)),
            times={set_name: Sketch.of(sample, len(sample))},
        )


def _watermarks_by_set(entry: Entry | None, raw: RawRows, by_day: bool) -> list[Watermark | None]:
    return [watermarks.watermark_for(entry, files.name if by_day else None) for files in raw.sets]


def _end_time(aggregate: Aggregation, options: UpdateOptions) -> int:
    """Returns the time from which rows are left for later, since their labels may still change."""
    if options.until is not None:
        return options.until - aggregate.delay
    return options.now - aggregate.delay if options.is_live and aggregate.delay else LATEST


def _advance(
    aggregate: Aggregation,
    old: Entry | None,
    newest: Watermark | None,
    stats: LogStats,
    options: UpdateOptions,
) -> Entry:
    """Returns the aggregate's entry with its new times. It still lists the old parts."""
    entry = old or Entry(aggregate.setting, [], NO_TIME)
    entry = watermarks.advance(entry, newest, stats.rows.keys() if options.by_day else None)

    if options.until is not None:
        until = aggregate.period_start(options.until)
    elif (newest_time := watermarks.newest_time(entry)) is not None:
        start = aggregate.period_start(newest_time + aggregate.delay)
        is_current_period = start == aggregate.period_start(options.now)
        until = start if is_current_period else start + aggregate.refresh
    else:
        example = f" For example, {stats.examples[0]}." if stats.examples else ""
        raise UserError(f"{aggregate.setting}: the log has no row that it can count.{example}")
    until = max(until, entry.until)

    since = entry.since
    if options.retention is not None:
        # The days that retraining reads are about to be looked up, however old they are.
        needed_from = min(until - options.retention, stats.earliest if options.by_day else LATEST)
        since = max(aggregate.period_start(needed_from), NO_TIME if since is None else since)
    return replace(entry, name=aggregate.setting, ids=aggregate.ids, until=until, since=since)


def _rewrite(
    engine: Engine,
    url: str,
    aggregates: Sequence[Aggregation],
    entries: Sequence[Entry],
    events: Frame | None,
    event_bytes: Sequence[int],
) -> list[Entry]:
    """Merges new events into the entries' timelines, and returns entries with the new parts."""
    specs = [
        writer.TimelineSpec(
            aggregate.schema,
            size,
            functools.partial(_build_part, aggregate, entry.since),
            entry.parts,
            aggregate.events_of,
        )
        for aggregate, entry, size in zip(aggregates, entries, event_bytes, strict=True)
    ]
    written = writer.write_timelines(engine, url, specs, events)
    return [replace(entry, parts=parts) for entry, parts in zip(entries, written, strict=True)]


def _build_part(
    aggregate: Aggregation, since: int | None, new: pa.RecordBatch, old: list[pa.RecordBatch]
) -> pa.RecordBatch:
    events = aggregate.merge(pa.concat_batches([new, *old]))
    return aggregate.timeline(events if since is None else aggregate.prune(events, since))


def _with_entries(
    store: StoredLookups, aggregates: Sequence[Aggregation], entries: Sequence[Entry]
) -> StoredLookups:
    fingerprints = [each.fingerprint for each in aggregates]
    return store.with_entries(dict(zip(fingerprints, entries, strict=True)))
