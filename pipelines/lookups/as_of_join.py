"""Gives each row of a log the values that its lookups had at the row's time.

1. Each input partition lists the distinct pairs of key and cutoff time in each chunk of its rows.
   So a key that fills half the log costs little more than another. Aggregates with the same key
   form a group, and share its pairs.
2. The pairs go to the task that holds their keys. It searches its parts of the group's timelines,
   and sends the values back in the same order.
3. Each partition spreads the values over its rows, and writes the new columns to a scratch file.
"""

import itertools
import re
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from xdeepfm.configs.periods import start_of
from xdeepfm.pipelines.artifacts import added, owned
from xdeepfm.pipelines.artifacts.lookups import Entry, Part, StoredLookups, map_part
from xdeepfm.pipelines.engine import blobs
from xdeepfm.pipelines.engine.base import Batches, Engine, Frame, Outputs, Result
from xdeepfm.pipelines.lookups import timelines, writer
from xdeepfm.pipelines.lookups.aggregates import Aggregation, Last, Rate
from xdeepfm.pipelines.lookups.columns import LATEST, NO_KEY, NO_TIME, ParsedColumns
from xdeepfm.pipelines.lookups.narrowing import from_steps, to_steps
from xdeepfm.pipelines.lookups.timelines import Lookup, Timeline
from xdeepfm.pipelines.lookups.writer import KeyRanges, power_of_two_above
from xdeepfm.pipelines.sources.partitions import RowBatch
from xdeepfm.pipelines.sources.raw_rows import TRAIN, RawRows

PARTITIONS_PER_TASK = 4  # a search task serves at most about this many input partitions
MAX_GROUP_SIZE = 4  # a task opens the parts of all its group's timelines
CHUNK_VALUES = 2**20  # a chunk ends once its rows, times the number of lookups, reach this
# A blob of pairs names the partition that it came from as `origin`. A blob of values, or of a
# chunk's own rows, goes to its `partition`.
_RETURN_ORDER = ["partition", "chunk", "group", "start"]
_PAIR_KEYS = ["origin", *_RETURN_ORDER[1:]]
SENT_KEYS = ["origin", *_RETURN_ORDER]
_MATCHED = ""  # among a join's values, the column that says whether the table has the key
_UNCOUNTED = Entry("", [], LATEST)  # stands for an aggregate that is still being counted


@dataclass
class JoinStats:
    """What an `AsOfJoin` has written."""

    rows: int = 0
    bytes: int = 0
    matched: Counter[str] = field(default_factory=Counter)  # rows with a match, by the join's name

    def add(self, other: "JoinStats") -> None:
        self.rows += other.rows
        self.bytes += other.bytes
        self.matched.update(other.matched)


class AsOfJoin:
    """One pass over a log, for lookups whose input columns the rows already have."""

    def __init__(self, raw: RawRows, lookups: Sequence[Lookup], store: StoredLookups) -> None:
        """The store may lack the aggregates until `finish`."""
        self.raw, self.lookups, self.groups = raw, lookups, _groups(lookups)
        self.entries = {
            each.fingerprint: store.entries.get(each.fingerprint, _UNCOUNTED) for each in lookups
        }
        self.rates = [each for each in lookups if isinstance(each, Rate)]

    def send_keys(self, engine: Engine) -> AbstractContextManager[Frame]:
        """Runs step 1 as a pass of its own."""

        def send(partition: int) -> Outputs:
            sender = KeySender(self, partition)
            for batch in self.raw.batches(partition, sender.required, sender.optional):
                yield from sender.add(batch, ParsedColumns(batch.records, self.raw.data))
            yield from sender.finish()

        schema = blobs.frame_schema(*SENT_KEYS)
        return engine.cached(engine.generate(len(self.raw.partitions), send, schema))

    def finish(
        self, engine: Engine, sent: Frame, store: StoredLookups, known_priors: Mapping[str, float]
    ) -> tuple[JoinStats, dict[str, float]]:
        """Runs steps 2 and 3. Also returns the priors, measuring any that are new."""
        sums = np.sum([each for each in engine.collect(sent) if isinstance(each, np.ndarray)], 0)
        priors, columns, partitions = dict(known_priors), self.raw.added, len(self.raw.partitions)
        for rate, (total, rows) in zip(self.rates, sums, strict=True):
            priors.setdefault(rate.name, float(total / max(1, rows)))

        def write(partition: int, batches: Batches) -> Outputs:
            stats = JoinStats()
            added.write(columns.lookups, columns.rounds, partition, self._spread(batches, stats))
            yield Result(stats)

        values = self._search(engine, sent.having("origin", [*_PAIR_KEYS, "blob"]), store, priors)
        returned = values.union(sent.having("partition", [*_RETURN_ORDER, "blob"]))
        written = engine.shuffle(returned, _RETURN_ORDER, partitions, write, include_empty=True)
        stats = JoinStats()
        for partition_stats in engine.collect(written):
            stats.add(partition_stats)
        return stats, priors

    def _search(
        self, engine: Engine, pairs: Frame, store: StoredLookups, priors: Mapping[str, float]
    ) -> Frame:
        """Step 2. Several tasks share a part if the log is much larger than the timeline."""
        url, entries = store.url, {key: store.entries[key] for key in self.entries}
        sizes = [sum(entries[each.fingerprint].size() for each in group) for group in self.groups]
        least = len(self.raw.partitions) / (PARTITIONS_PER_TASK + 1)
        task_bytes = writer.PARTS_PER_TASK * writer.PART_BYTES
        tasks = KeyRanges([power_of_two_above(max(least, size / task_bytes)) for size in sizes])
        new = (entries[key] for key, entry in self.entries.items() if entry is _UNCOUNTED)
        just_written = {part.name for entry in new for part in entry.timeline_parts()}

        def split_by_task(batches: Batches) -> Outputs:
            for address, rows in blobs.unpack_each(batches):
                keys = from_steps(rows.select(["key"]))["key"].to_numpy()
                task = tasks.of_keys(address["group"], keys)
                yield blobs.pack(rows, with_schema=True, task=task, **address)

        def search(task: int, batches: Batches) -> Outputs:
            opened: dict[str, Timeline] = {}

            def open_part(part: Part) -> Timeline:
                if part.name not in opened:
                    listed = part._replace(checksums=None) if part.name in just_written else part
                    opened[part.name] = Timeline(map_part(url, listed))
                return opened[part.name]

            for address, rows in blobs.unpack_each(batches):
                keys, cutoff_times = (each.to_numpy() for each in from_steps(rows).columns)
                values: dict[str, pa.Array] = {}
                for lookup in self.groups[address["group"]]:
                    entry, cutoffs = entries[lookup.fingerprint], cutoff_times
                    if isinstance(lookup, Aggregation):
                        cutoffs = np.minimum(cutoff_times, entry.until)
                    results = lookup.search(entry, open_part, keys, cutoffs)
                    values |= lookup.found_values(results, keys != NO_KEY, priors)
                    if "matched" in results.schema.names:
                        values[_MATCHED] = results["matched"]
                back = dict(zip(_RETURN_ORDER, map(address.__getitem__, _PAIR_KEYS), strict=True))
                yield blobs.pack(pa.record_batch(values), with_schema=True, **back)

        by_task = engine.map(pairs, split_by_task, blobs.frame_schema("task", *_PAIR_KEYS))
        schema = blobs.frame_schema(*_RETURN_ORDER)
        return engine.shuffle(by_task, ["task"], tasks.total, search, schema)

    def _spread(self, batches: Batches, stats: JoinStats) -> Batches:
        """Step 3. Each chunk's values arrive group by group, and are followed by its rows."""
        values: dict[int, pa.RecordBatch] = {}
        runs = itertools.groupby(
            blobs.unpack_each(batches), lambda blob: (blob[0]["chunk"], blob[0]["group"])
        )
        for (_, number), run in runs:
            if number < len(self.groups):
                values[number] = pa.concat_batches([rows for _, rows in run])
            else:
                yield from (self._new_columns(from_steps(rows), values, stats) for _, rows in run)

    def _new_columns(
        self, rows: pa.RecordBatch, values: Mapping[int, pa.RecordBatch], stats: JoinStats
    ) -> pa.RecordBatch:
        columns = {added.PROBLEM: rows[added.PROBLEM].cast(pa.string())}
        for number, group in enumerate(self.groups):
            by_row = values[number].take(rows[f"position {number}"])
            for lookup in group:
                own = {name: by_row[name] for name in lookup.outputs}
                columns |= lookup.at_times(own, rows["time"].to_numpy())
            if _MATCHED in by_row.schema.names:
                stats.matched[group[0].name] += by_row[_MATCHED].true_count
        batch = pa.record_batch(columns)
        stats.add(JoinStats(len(batch), batch.nbytes))
        return batch


class KeySender:
    """Does step 1 for one input partition, whose batches must have the `required` columns."""

    def __init__(self, join: AsOfJoin, partition: int) -> None:
        raw, lookups = join.raw, join.lookups
        self._join, self._partition, self._files = join, partition, raw.set_of(partition)
        self.required = {name: each.setting for each in lookups for name in each.input_columns()}
        self._needs_time = any(each.needs_time for each in lookups)
        if self._needs_time:
            self.required[str(raw.data.time)] = "data.time"
        if join.rates and self._files.given == "train":
            self.required = raw.split_columns() | self.required
        is_timed = any(each.depends_on_time(join.entries[each.fingerprint]) for each in lookups)
        self.optional = [raw.data.time] if is_timed and raw.data.time else []
        # If the log has no time, a retraining day gets the snapshot that it was checked with.
        name = self._files.name
        self._day = start_of(name) if re.fullmatch(owned.DATE, name) else NO_TIME

        # Step 3 holds a chunk's values. Unless they are all numbers, their size is not known.
        are_numbers = all(isinstance(e, Aggregation) and not isinstance(e, Last) for e in lookups)
        self._chunk_rows = CHUNK_VALUES // max(8, len(lookups)) if are_numbers else 1
        self._chunk = self._rows = 0
        self._buffer: list[list[np.ndarray]] = []  # by batch, the times and then each group's keys
        self._problems: dict[int, str] = {}
        self._sums = np.zeros((len(join.rates), 2))

    def add(self, batch: RowBatch, parsed: ParsedColumns) -> Outputs:
        join, problems = self._join, parsed.records.problems
        if self._needs_time:
            parsed.require_times()
        times = parsed.times() if self.optional else np.full(len(batch), self._day)
        for lookup in join.lookups:
            if isinstance(lookup, Aggregation):
                lookup.is_event(parsed)  # this rejects the rows that counting rejected
            keys, entry = parsed.keys(lookup.keys, lookup.ids), join.entries[lookup.fingerprint]
            if entry.since is not None:
                lookup.reject_expired(keys, lookup.cutoff_times(times, entry), entry, problems)
        if join.rates:
            splits = join.raw.destinations(replace(batch, records=parsed.records), self._files)
            is_training = (splits == TRAIN) & parsed.records.readable()
            for sums, rate in zip(self._sums, join.rates, strict=True):
                values = rate.numbers(parsed)[is_training & rate.is_event(parsed)]
                sums += values.sum(), len(values)

        self._buffer.append(
            [times, *(parsed.keys(each.keys, each.ids) for each, *_ in join.groups)]
        )
        self._problems |= {self._rows + row: reason for row, reason in problems.items()}
        self._rows += len(batch)
        if self._rows >= self._chunk_rows:
            yield from self._flush()

    def finish(self) -> Outputs:
        """The result is each rate's total and count over the partition's training rows."""
        if self._rows:
            yield from self._flush()
        yield Result(self._sums)

    def _flush(self) -> Outputs:
        join, partition, chunk = self._join, self._partition, self._chunk
        times, *keys = map(np.concatenate, zip(*self._buffer, strict=True))
        rows = {"time": times, added.PROBLEM: pa.nulls(len(times))}
        if self._problems:
            rows[added.PROBLEM] = pa.array(map(self._problems.get, range(len(times))), pa.string())
        self._chunk, self._rows, self._buffer, self._problems = chunk + 1, 0, [], {}
        for number, (lookup, *_) in enumerate(join.groups):
            # A group's aggregates may have been updated at different times, so step 2 caps these.
            entry = (
                _UNCOUNTED if isinstance(lookup, Aggregation) else join.entries[lookup.fingerprint]
            )
            cutoff_times = lookup.cutoff_times(times, entry)
            pairs, rows[f"position {number}"] = _distinct_pairs(keys[number], cutoff_times)
            yield blobs.pack(
                to_steps(pairs), with_schema=True, origin=partition, chunk=chunk, group=number
            )
        yield blobs.pack(
            to_steps(pa.record_batch(rows)),
            with_schema=True,
            partition=partition,
            chunk=chunk,
            group=len(join.groups),  # so that the rows are sorted after all their values
        )


def _groups(lookups: Sequence[Lookup]) -> list[list[Lookup]]:
    """Groups the aggregates that have the same keys. Each join is a group of its own."""
    alike: dict[Hashable, list[Lookup]] = {}
    for each in lookups:
        keys = tuple((name, name in each.ids.exact, each.ids.legacy) for name in each.keys)
        alike.setdefault(keys if isinstance(each, Aggregation) else each, []).append(each)
    return [
        group[start : start + MAX_GROUP_SIZE]
        for group in alike.values()
        for start in range(0, len(group), MAX_GROUP_SIZE)
    ]


def _distinct_pairs(
    keys: np.ndarray, cutoff_times: np.ndarray
) -> tuple[pa.RecordBatch, np.ndarray]:
    """Returns the distinct pairs sorted by key, and the position of each row's pair among them."""
    order = timelines.sort_order(keys, cutoff_times)
    is_start = timelines.is_first(keys[order], cutoff_times[order])
    positions = np.empty(len(keys), np.int32)
    positions[order] = np.cumsum(is_start, dtype=np.int32) - 1
    firsts = order[np.flatnonzero(is_start)]
    return pa.record_batch({"key": keys[firsts], "cutoff": cutoff_times[firsts]}), positions
