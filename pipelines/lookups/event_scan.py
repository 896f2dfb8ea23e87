"""The pass that turns a log's new inputs into events, and rejects rows with impossible times.

To save other passes over the same columns, it can also look for ids with two spellings, and do the
first step of an as-of join.
"""

import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from xdeepfm.configs.durations import DAY, SECOND
from xdeepfm.configs.periods import HOUR
from xdeepfm.pipelines.engine.base import Outputs, Result
from xdeepfm.pipelines.features import hashing
from xdeepfm.pipelines.features.sketch import Sketch
from xdeepfm.pipelines.lookups import ledger, writer
from xdeepfm.pipelines.lookups.aggregates import Aggregation
from xdeepfm.pipelines.lookups.as_of_join import AsOfJoin, KeySender
from xdeepfm.pipelines.lookups.columns import LATEST, NO_TIME, ParsedColumns, format_time
from xdeepfm.pipelines.lookups.ledger import Input
from xdeepfm.pipelines.lookups.migration import WatermarkFilter
from xdeepfm.pipelines.lookups.narrowing import to_steps
from xdeepfm.pipelines.lookups.segments import slot_length
from xdeepfm.pipelines.lookups.timelines import is_first
from xdeepfm.pipelines.sources.raw_rows import RawRows
from xdeepfm.pipelines.sources.rejects import MAX_EXAMPLES
from xdeepfm.pipelines.sources.time_bounds import CLOCK_SKEW, REAL_DATES
from xdeepfm.pipelines.storage import Json

BUFFER_BYTES = 2**22  # a task collects and merges this much of one aggregate's events at a time
TIME_POINTS = 128  # the size of the sketch of each set's times
MAX_EARLY_ROWS = 1000  # how many rows that were ahead of the clock are remembered
CLOCK_TOLERANCE = 300 * SECOND
# A log that is in local time has many rows in the hours after it was written, and not just before.
LARGEST_ZONE, RECENT = 15 * HOUR, 2 * HOUR
MIN_LOG_ROWS = 20  # fewer rows than this say nothing about the log as a whole


class FileBounds(NamedTuple):
    """A file that is to be read, and the times that its rows can have."""

    input: int
    arrival: int  # when it was last written
    possible: tuple[int, int]  # the first possible time, and the first impossible one
    in_period: tuple[int, int]  # the same, given the file's period as well

    def allows(self, times: np.ndarray) -> np.ndarray:
        """Rows that count from an origin of their own, or are all of another period, are taken."""
        if times.max() < REAL_DATES:
            return np.ones(len(times), bool)
        is_in_period = (times >= self.in_period[0]) & (times < self.in_period[1])
        if is_in_period.any() or len(times) < MIN_LOG_ROWS:
            return is_in_period
        return (times >= self.possible[0]) & (times < self.possible[1])


@dataclass
class LogStats:
    """What an update has found in a log."""

    read: dict[int, Input] = field(default_factory=dict)  # by id, with only what reading finds
    late: Counter[int] = field(default_factory=Counter)  # rows before the lookups' time, by input
    skipped: Counter[int] = field(default_factory=Counter)  # rows up to a watermark, by input
    examples: list[str] = field(default_factory=list)  # the first unreadable rows
    impossible_examples: list[str] = field(default_factory=list)
    early_rows: dict[int, list[int]] = field(default_factory=dict)  # see `StoredLookups`; by input
    recent: int = 0  # rows in the hours before their file was written
    ahead: int = 0  # rows in the hours after that
    lead: int = 0  # how far the furthest of those is ahead
    times: dict[str, Sketch] = field(default_factory=dict)  # in seconds, by the set's name
    found: Counter[int] = field(default_factory=Counter)  # rows with each `sought` hash
    event_bytes: dict[int, Counter[int]] = field(default_factory=dict)  # by aggregate, then slot
    two_spellings: set[str] = field(default_factory=set)  # the `undecided` columns that have them

    # These are set once the ledger has been compared:
    new: int = 0  # rows that no input had before
    removed: int = 0  # rows that were counted, and that the log no longer has

    def rows(self) -> int:
        return sum(each.rows + each.unreadable + each.impossible for each in self.read.values())

    def add_input(self, found: Input) -> None:
        known = self.read.get(found.id)
        self.read[found.id] = known.plus(found) if known else found

    def add(self, other: "LogStats") -> None:
        for found in other.read.values():
            self.add_input(found)
        self.late.update(other.late)
        self.skipped.update(other.skipped)
        self.found.update(other.found)
        self.two_spellings |= other.two_spellings
        self.examples = [*self.examples, *other.examples][:MAX_EXAMPLES]
        self.impossible_examples += other.impossible_examples
        del self.impossible_examples[MAX_EXAMPLES:]
        for key, marks in other.early_rows.items():
            self.early_rows[key] = [*self.early_rows.get(key, []), *marks][:MAX_EARLY_ROWS]
        self.recent, self.ahead = self.recent + other.recent, self.ahead + other.ahead
        self.lead = max(self.lead, other.lead)
        for name, sketch in other.times.items():
            self.times.setdefault(name, Sketch()).add(sketch, TIME_POINTS)
        for number, sizes in other.event_bytes.items():
            self.event_bytes.setdefault(number, Counter()).update(sizes)


@dataclass(frozen=True)
class EventScan:
    """Each task reads one input partition, and yields its events and then its `LogStats`."""

    raw: RawRows
    aggregates: Sequence[Aggregation]
    wanted: list[np.ndarray]  # by aggregate, the inputs whose events it lacks
    watermarks: list[Json | None]  # by aggregate
    files: Mapping[str, FileBounds]  # by URL
    is_dated: bool  # the name of each set is then its period
    row_columns: Sequence[str]
    early_rows: Mapping[int, Sequence[int]]  # by input, what its earlier state had
    sought: np.ndarray  # the sorted hashes in the samples of the inputs that are no longer listed
    time: int  # the lookups' time before the update
    now: int
    undecided: Collection[str] = ()  # id columns that are exact if a value has two spellings
    join: AsOfJoin | None = None

    def read_partition(self, partition: int) -> Outputs:
        raw, data, stats = self.raw, self.raw.data, LogStats()
        buffers: list[list[pa.RecordBatch]] = [[] for _ in self.aggregates]
        set_name = raw.set_of(partition).name
        marked = list(itertools.compress(self.aggregates, self.watermarks))
        filters = [
            WatermarkFilter(mark, set_name if self.is_dated else "", marked) if mark else None
            for mark in self.watermarks
        ]
        required = {name: each.setting for each in self.aggregates for name in each.input_columns()}
        required[str(data.time)] = "data.time"
        also = [*self.row_columns, *data.ids, *filter(None, [data.group])]
        sender = KeySender(self.join, partition) if self.join else None
        required = sender.required | required if sender else required

        for batch in raw.batches(partition, required, also):
            if not len(batch):
                continue
            parsed = ParsedColumns(batch.records, data)
            parsed.require_times()
            is_event = [aggregate.is_event(parsed) for aggregate in self.aggregates]
            stats.two_spellings |= {
                name
                for name in set(self.undecided) - stats.two_spellings
                if parsed.has_two_spellings(name, batch.urls)
            }
            if sender:  # a row that only the join rejects is still counted, and the reverse
                yield from sender.add(batch, parsed.fork())
            inputs, is_usable = np.zeros(len(batch), np.int64), np.zeros(len(batch), bool)
            hashes, is_readable = self._row_hashes(parsed), batch.records.readable()
            for url, rows in _rows_by_file(batch.urls):
                inputs[rows] = self.files[url].input
                is_usable[rows] = self._examine(parsed, url, rows, hashes, is_readable, stats)
            stats.add(_batch_stats(parsed, batch.urls, is_usable, set_name))

            is_skipped, starts = np.zeros(len(batch), bool), np.flatnonzero(is_first(inputs))
            lengths = np.diff(starts, append=len(batch))
            for number, aggregate in enumerate(self.aggregates):
                is_new = is_usable & np.isin(inputs[starts], self.wanted[number]).repeat(lengths)
                if watermark := filters[number]:
                    is_after = watermark.select(parsed, is_usable)
                    is_new, is_skipped = is_new & is_after, is_skipped | (is_usable & ~is_after)
                events = aggregate.events(parsed, np.flatnonzero(is_new & is_event[number]), inputs)
                buffers[number].append(events)
            stats.skipped.update(_tally(inputs[is_skipped]))
            stats.late.update(
                _tally(inputs[is_usable & ~is_skipped & (parsed.times() < self.time)])
            )
            if max(sum(events.nbytes for events in buffer) for buffer in buffers) > BUFFER_BYTES:
                yield from self._flush(buffers, stats)
        yield from self._flush(buffers, stats)
        yield from sender.finish() if sender else []
        yield Result(stats)

    def _flush(self, buffers: list[list[pa.RecordBatch]], stats: LogStats) -> Outputs:
        for number, (aggregate, buffer) in enumerate(zip(self.aggregates, buffers, strict=True)):
            if any(map(len, buffer)):
                events, slot = aggregate.merge(pa.concat_batches(buffer)), slot_length(aggregate)
                slots, width = (
                    events["time"].to_numpy() // slot * slot,
                    events.nbytes // len(events),
                )
                sizes = {start: count * width for start, count in _tally(slots).items()}
                stats.event_bytes.setdefault(number, Counter()).update(sizes)
                yield writer.pack_new_rows(to_steps(events), number)
            buffer.clear()

    def _row_hashes(self, parsed: ParsedColumns) -> np.ndarray:
        hashes = parsed.times().view(np.uint64)
        for name in self.row_columns:
            hashes = hashing.combine(hashes, parsed.keys([name]).view(np.uint64))
        return hashing.mix(hashes)

    def _examine(
        self,
        parsed: ParsedColumns,
        url: str,
        rows: slice,
        hashes: np.ndarray,
        is_readable: np.ndarray,
        stats: LogStats,
    ) -> np.ndarray:
        """Adds some rows of one file to the stats, and returns which of them can be counted."""
        file, times, is_readable = self.files[url], parsed.times()[rows], is_readable[rows]
        is_possible = file.allows(times)
        if file.input in self.early_rows or not is_possible.all():
            # A row's place tells it from a true row that its file gains later. Staged rows move.
            places = 0 if self.raw.sets[0].staged else parsed.records.lines[rows]
            marks = hashing.combine(hashes[rows], places).view(np.int64)
            was_early = np.isin(marks, self.early_rows.get(file.input, []))
            end = file.possible[1]
            is_early = was_early | ((times >= end) & (times < end + 365 * DAY))
            stats.add(LogStats(early_rows={file.input: marks[is_readable & is_early].tolist()}))
            is_possible &= ~was_early

        is_usable, impossible = is_readable & is_possible, times[is_readable & ~is_possible]
        stats.impossible_examples += [
            f"{url}: {format_time(time)}"
            for time in impossible[: MAX_EXAMPLES - len(stats.impossible_examples)].tolist()
        ]
        leads = times[is_readable] - file.arrival
        is_ahead = leads >= min(self.now + CLOCK_TOLERANCE - file.arrival, CLOCK_SKEW)
        ahead = leads[is_ahead & (leads < LARGEST_ZONE)]
        stats.recent += int(np.count_nonzero(~is_ahead & (leads > -RECENT)))
        stats.ahead, stats.lead = stats.ahead + len(ahead), int(ahead.max(initial=stats.lead))

        times, hashes = times[is_usable], hashes[rows][is_usable]
        if len(self.sought):
            is_sought = self.sought.take(self.sought.searchsorted(hashes), mode="clip") == hashes
            stats.found.update(_tally(hashes[is_sought]))
        distinct, counts = np.unique(hashes, return_counts=True)
        found = Input(file.input, "", "")._replace(
            rows=len(times),
            unreadable=int(np.count_nonzero(~is_readable)),
            impossible=len(impossible),
            earliest=int(times.min(initial=LATEST)),
            latest=int(times.max(initial=NO_TIME)),
            sample=ledger.sample_of(distinct[: ledger.SAMPLE_ROWS], counts[: ledger.SAMPLE_ROWS]),
        )
        stats.add_input(found)
        return is_usable


def _batch_stats(
    parsed: ParsedColumns, urls: np.ndarray, is_usable: np.ndarray, set_name: str
) -> LogStats:
    problems, times = parsed.records.problems, parsed.times()[is_usable]
    sample = times[:: len(times) // TIME_POINTS + 1] / SECOND
    return LogStats(
        examples=[f"{urls[row]}: {problems[row]}" for row in sorted(problems)[:MAX_EXAMPLES]],
        times={set_name: Sketch.of(sample, len(sample))},
    )


def _rows_by_file(urls: np.ndarray) -> Iterator[tuple[str, slice]]:
    for start, end in itertools.pairwise([*np.flatnonzero(is_first(urls)).tolist(), len(urls)]):
        yield urls[start], slice(start, end)


def _tally(values: np.ndarray) -> dict[int, int]:
    distinct, counts = np.unique(values, return_counts=True)
    return dict(zip(distinct.tolist(), counts.tolist(), strict=True))
