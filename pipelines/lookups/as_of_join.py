"""Gives each row of a log the values that its lookups had at the row's time.

1. Each input partition sends the distinct pairs of key and cutoff time in each of its batches to
   the task that holds that key. So a key that fills half the log costs little more than another.
2. Those tasks search their parts of the timelines, and send the results back in the same order.
3. Each partition spreads the results over its rows, and writes the new columns to a scratch file.
"""

import itertools
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from xdeepfm.configs.periods import start_of
from xdeepfm.pipelines.artifacts import added, owned
from xdeepfm.pipelines.artifacts.lookups import Entry, Part, StoredLookups, map_part
from xdeepfm.pipelines.engine import blobs
from xdeepfm.pipelines.engine.base import Batches, Engine, Outputs, Result
from xdeepfm.pipelines.lookups import timelines
from xdeepfm.pipelines.lookups.aggregates import Aggregation, Rate
from xdeepfm.pipelines.lookups.columns import NO_KEY, NO_TIME, ParsedColumns
from xdeepfm.pipelines.lookups.timelines import Lookup, Timeline
from xdeepfm.pipelines.lookups.writer import TaskRanges, power_of_two_above
from xdeepfm.pipelines.readers.records import Records
from xdeepfm.pipelines.sources.partitions import RowBatch
from xdeepfm.pipelines.sources.raw_rows import TRAIN, FileSet, RawRows

PARTITIONS_PER_TASK = 4  # a search task serves at most about this many input partitions
# A blob of keys goes to a search `task`, and names the partition that it came from as `origin`.
# A blob of results, or of a batch's own rows, goes to its `partition`.
_RETURN_ORDER = ["partition", "batch", "lookup", "start"]
_SEARCH_COLUMNS = ["task", "origin", "batch", "lookup", "start", "blob"]
_STEP_SCHEMA = blobs.frame_schema("task", "origin", *_RETURN_ORDER)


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
        self.raw, self.lookups, self.url = raw, lookups, store.url
        self.entries = [store.entries[each.fingerprint] for each in lookups]
        min_tasks = power_of_two_above(len(raw.partitions) / (PARTITIONS_PER_TASK + 1))
        self.tasks = TaskRanges([max(min_tasks, _key_ranges(entry)) for entry in self.entries])
        self.rates = [each for each in lookups if isinstance(each, Rate)]

    def run(
        self, engine: Engine, scratch: str, pass_number: int, known_priors: Mapping[str, float]
    ) -> tuple[JoinStats, dict[str, float]]:
        """Writes the columns in `scratch`. Also returns the priors, measuring any that are new."""
        partitions = len(self.raw.partitions)
        with engine.cached(engine.generate(partitions, self._send_keys, _STEP_SCHEMA)) as sent:
            priors, sums = dict(known_priors), np.sum(engine.collect(sent), 0)
            for rate, (total, rows) in zip(self.rates, sums, strict=True):
                priors.setdefault(rate.name, float(total / max(1, rows)))

            def write(partition: int, batches: Batches) -> Outputs:
                stats = JoinStats()
                added.write(scratch, pass_number, partition, self._spread(batches, priors, stats))
                yield Result(stats)

            keys = sent.having("task", _SEARCH_COLUMNS)
            results = engine.shuffle(keys, ["task"], self.tasks.total, self._search, _STEP_SCHEMA)
            returned = results.union(sent.having("partition", [*_RETURN_ORDER, "blob"]))
            written = engine.shuffle(returned, _RETURN_ORDER, partitions, write, include_empty=True)
            stats = JoinStats()
            for partition_stats in engine.collect(written):
                stats.add(partition_stats)
        return stats, priors

    def _send_keys(self, partition: int) -> Outputs:
        """Step 1. The task's result is each rate's total and count over its training rows."""
        raw, data, files = self.raw, self.raw.data, self.raw.set_of(partition)
        required = {name: each.setting for each in self.lookups for name in each.input_columns()}
        needs_time = any(each.needs_time for each in self.lookups)
        if needs_time:
            required[str(data.time)] = "data.time"
        if self.rates and files.given == "train":
            required = raw.split_columns() | required
        pairs = list(zip(self.lookups, self.entries, strict=True))
        is_timed = any(lookup.depends_on_time(entry) for lookup, entry in pairs)
        time_columns = [data.time] if is_timed and data.time else []
        # If the log has no time, a retraining day gets the snapshot that it was checked with.
        day = start_of(files.name) if re.fullmatch(owned.DATE, files.name) else NO_TIME

        sums = np.zeros((len(self.rates), 2))
        for batch_number, batch in enumerate(raw.batches(partition, required, time_columns)):
            parsed = ParsedColumns(batch.records, data)
            if needs_time:
                parsed.require_times()
            times = parsed.times() if time_columns else np.full(len(batch), day)
            rows = {"time": times}
            for number, (lookup, entry) in enumerate(pairs):
                if isinstance(lookup, Aggregation):
                    lookup.is_event(parsed)  # this rejects the rows that counting rejected
                keys = parsed.keys(lookup.keys, entry.ids)
                cutoff_times = lookup.cutoff_times(times, entry)
                lookup.reject_expired(keys, cutoff_times, entry, batch.records.problems)
                distinct, rows[f"position {number}"] = _distinct_pairs(keys, cutoff_times)
                rows[f"has key {number}"] = keys != NO_KEY
                yield blobs.pack(
                    distinct,
                    with_schema=True,
                    task=self.tasks.of_keys(number, distinct["key"].to_numpy()),
                    origin=partition,
                    batch=batch_number,
                    lookup=number,
                )
            sums += self._training_sums(batch, files, parsed)
            yield blobs.pack(
                pa.record_batch({**rows, added.PROBLEM: _reject_reasons(batch.records)}),
                with_schema=True,
                partition=partition,
                batch=batch_number,
                lookup=len(self.lookups),  # so that the rows are sorted after all their results
            )
        yield Result(sums)

    def _training_sums(self, batch: RowBatch, files: FileSet, parsed: ParsedColumns) -> np.ndarray:
        sums = np.zeros((len(self.rates), 2))
        if self.rates:
            is_training = (self.raw.destinations(batch, files) == TRAIN) & batch.records.readable()
            for number, rate in enumerate(self.rates):
                values = rate.numbers(parsed)[is_training & rate.is_event(parsed)]
                sums[number] = values.sum(), len(values)
        return sums

    def _search(self, task: int, batches: Batches) -> Outputs:
        """Step 2. Several tasks share a part if the log is much larger than the timeline."""
        number, _ = self.tasks.locate(task)
        lookup, entry = self.lookups[number], self.entries[number]
        opened: dict[str, Timeline] = {}

        def open_part(part: Part) -> Timeline:
            if part.name not in opened:
                opened[part.name] = Timeline(map_part(self.url, part))
            return opened[part.name]

        for address, pairs in blobs.unpack_each(batches):
            yield blobs.pack(
                lookup.search(
                    entry, open_part, pairs["key"].to_numpy(), pairs["cutoff"].to_numpy()
                ),
                with_schema=True,
                partition=address["origin"],
                batch=address["batch"],
                lookup=number,
                start=address["start"],
            )

    def _spread(self, batches: Batches, priors: Mapping[str, float], stats: JoinStats) -> Batches:
        """Step 3. Each batch's results arrive lookup by lookup, and are followed by its rows."""
        results: dict[int, pa.RecordBatch] = {}
        groups = itertools.groupby(
            blobs.unpack_each(batches), lambda blob: (blob[0]["batch"], blob[0]["lookup"])
        )
        for (_, number), group in groups:
            if number < len(self.lookups):
                results[number] = pa.concat_batches([rows for _, rows in group])
            else:
                yield from (self._new_columns(rows, results, priors, stats) for _, rows in group)

    def _new_columns(
        self,
        rows: pa.RecordBatch,
        results: Mapping[int, pa.RecordBatch],
        priors: Mapping[str, float],
        stats: JoinStats,
    ) -> pa.RecordBatch:
        columns = {added.PROBLEM: rows[added.PROBLEM]}
        for number, lookup in enumerate(self.lookups):
            by_row = results[number].take(rows[f"position {number}"])
            has_key = rows[f"has key {number}"].to_numpy(zero_copy_only=False)
            columns |= lookup.output_values(by_row, has_key, rows["time"].to_numpy(), priors)
            if "matched" in by_row.schema.names:
                stats.matched[lookup.name] += by_row["matched"].true_count
        batch = pa.record_batch(columns)
        stats.add(JoinStats(len(batch), batch.nbytes))
        return batch


def _key_ranges(entry: Entry) -> int:
    """Returns the number of tasks with which each needs only one part of any segment."""
    return max([len(entry.parts), *(len(segment.parts) for segment in entry.segments)])


def _distinct_pairs(
    keys: np.ndarray, cutoff_times: np.ndarray
) -> tuple[pa.RecordBatch, np.ndarray]:
    """Returns the distinct pairs sorted by key, and the position of each row's pair among them."""
    order, starts = timelines.sort_pairs(keys, cutoff_times)
    positions = np.empty(len(keys), np.int32)
    positions[order] = np.repeat(np.arange(len(starts)), np.diff(starts, append=len(keys)))
    firsts = order[starts]
    return pa.record_batch({"key": keys[firsts], "cutoff": cutoff_times[firsts]}), positions


def _reject_reasons(records: Records) -> pa.Array:
    if not records.problems:
        return pa.nulls(len(records), pa.string())
    return pa.array([records.problems.get(row) for row in range(len(records))], pa.string())
