"""The kinds of aggregate. Each is stored as a timeline of events, by the time they became known.

Events of one key are merged within a step, which is as long as `data.refresh` unless the window
needs a shorter one. So even a key that fills half the log has no more rows than there are steps.
"""

import math
from collections.abc import Mapping
from typing import ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xdeepfm.configs.durations import SECOND, duration
from xdeepfm.configs.schema import Aggregate, Data
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts.lookups import Entry
from xdeepfm.pipelines.features.labels import canonical
from xdeepfm.pipelines.lookups import timelines
from xdeepfm.pipelines.lookups.columns import NO_KEY, NO_TIME, ParsedColumns
from xdeepfm.pipelines.lookups.timelines import Lookup

DEFAULT_REFRESH = "1h"
# Sums are kept as whole numbers and billionths, so that the order of additions cannot change them.
BILLION = 10**9


class Aggregation(Lookup):
    options: ClassVar[frozenset[str]]  # the keys under `data.aggregates.NAME` that apply
    required: ClassVar[tuple[str, ...]] = ()
    schema: pa.Schema  # the schema of its events
    needs_time = reads_time = True

    def __init__(self, name: str, aggregate: Aggregate, data: Data) -> None:
        self.name, self.aggregate, self.setting = name, aggregate, f"data.aggregates.{name}"
        self.keys, self.outputs = aggregate.by or [], [name]
        self.of = aggregate.of or (data.label if aggregate.kind == "rate" else None)
        self.reads_label = data.label in (self.of, aggregate.where)
        self.refresh = duration(data.refresh or DEFAULT_REFRESH)
        self.delay = duration(aggregate.delay or (data.label_delay if self.reads_label else "0"))
        self.window = duration(aggregate.window) if aggregate.window else None
        self.horizon = duration(aggregate.horizon)

        definition: list[object] = [aggregate.kind, self.keys, self.of, aggregate.where, data.time]
        definition += [self.refresh, self.delay, self.window, self.horizon, aggregate.length]
        definition += [sorted(data.missing)]
        if self.reads_label:
            definition += [sorted(map(canonical, data.positive or [])), data.threshold]
        self.fingerprint = storage.fingerprint(definition)

    def input_columns(self) -> list[str]:
        return [*self.keys, *filter(None, [self.of, self.aggregate.where])]

    def lookback(self) -> int:
        """Returns how far before its own time a row can see events."""
        return (self.window or self.horizon) + self.delay

    def period_start(self, time: int) -> int:
        """Rounds a time down to a multiple of `data.refresh`."""
        return time // self.refresh * self.refresh

    def default_time(self, entry: Entry, now: int) -> int:
        return min(max(now, entry.until), entry.until + self.refresh - 1)

    def cutoff_times(self, times: np.ndarray, entry: Entry) -> np.ndarray:
        """Rounds the times down to `data.refresh`, and caps them at the last update.

        Without the cap, a window would slide past the last update and empty.
        """
        return np.minimum(times // self.refresh * self.refresh, entry.until)

    def is_event(self, parsed: ParsedColumns) -> np.ndarray:
        """Returns which rows count as events. This parses every column that `events` reads."""
        is_event = (parsed.keys(self.keys, self.ids) != NO_KEY) & (parsed.times() != NO_TIME)
        if self.aggregate.where:
            is_event &= parsed.outcomes(self.aggregate.where) > 0
        return is_event

    def events(self, parsed: ParsedColumns, rows: np.ndarray) -> pa.RecordBatch:
        """Returns one event for each of the given rows, all of which must pass `is_event`."""
        raise NotImplementedError

    def merge(self, events: pa.RecordBatch) -> pa.RecordBatch:
        """Sorts events, and combines them into the fewest that give the same results."""
        raise NotImplementedError

    def prune(self, events: pa.RecordBatch, since: int) -> pa.RecordBatch:
        """Drops the merged events that no cutoff time from `since` onwards can see."""
        raise NotImplementedError

    def timeline(self, events: pa.RecordBatch) -> pa.RecordBatch:
        """Converts merged events to the form that is stored and searched."""
        return events

    def events_of(self, timeline: pa.RecordBatch) -> pa.RecordBatch:
        return timeline.select(self.schema.names)

    def _starts_history(self, keys: np.ndarray, first: np.ndarray, last: np.ndarray) -> np.ndarray:
        """Returns whether each event is its key's first, or follows a gap over `horizon`."""
        is_start = timelines.is_first(keys)
        is_start[1:] |= first[1:] - last[:-1] > self.horizon
        return is_start


class Count(Aggregation):
    """The timeline holds running totals, so any window is the difference of two rows."""

    options = frozenset({"window"})
    required: ClassVar[tuple[str, ...]] = ("window",)
    totals: ClassVar[tuple[str, ...]] = ("count",)

    def __init__(self, name: str, aggregate: Aggregate, data: Data) -> None:
        super().__init__(name, aggregate, data)
        self.schema = pa.schema(dict.fromkeys(["key", "time", *self.totals], pa.int64()))
        self.window_length = self.window or 0
        self.step = math.gcd(self.refresh, self.window_length)

    def events(self, parsed: ParsedColumns, rows: np.ndarray) -> pa.RecordBatch:
        steps = (parsed.times()[rows] + self.delay) // self.step * self.step
        return pa.record_batch(
            [parsed.keys(self.keys, self.ids)[rows], steps, *self._amounts(parsed, rows)],
            self.schema,
        )

    def _amounts(self, parsed: ParsedColumns, rows: np.ndarray) -> list[np.ndarray]:
        return [np.ones(len(rows), np.int64)]

    def merge(self, events: pa.RecordBatch) -> pa.RecordBatch:
        keys, times, *amounts = (column.to_numpy() for column in events.columns)
        order, starts = timelines.sort_pairs(keys, times)
        sums = [np.add.reduceat(each[order], starts) for each in amounts]
        return pa.record_batch([keys[order[starts]], times[order[starts]], *sums], self.schema)

    def prune(self, events: pa.RecordBatch, since: int) -> pa.RecordBatch:
        return events.filter(events["time"].to_numpy() >= since - self.window_length)

    def timeline(self, events: pa.RecordBatch) -> pa.RecordBatch:
        # A total may wrap around, which leaves its differences right.
        totals = [np.cumsum(events[name].to_numpy()) for name in self.totals]
        return pa.record_batch([events["key"], events["time"], *totals], self.schema)

    def events_of(self, timeline: pa.RecordBatch) -> pa.RecordBatch:
        amounts = [np.diff(timeline[name].to_numpy(), prepend=0) for name in self.totals]
        return pa.record_batch([timeline["key"], timeline["time"], *amounts], self.schema)

    def search(
        self, timeline: pa.RecordBatch, keys: np.ndarray, cutoff_times: np.ndarray
    ) -> pa.RecordBatch:
        starts, ends = timelines.key_ranges(timeline, keys)
        ends = timelines.bisect_times(timeline, starts, ends, cutoff_times)
        starts = timelines.bisect_times(timeline, starts, ends, cutoff_times - self.window_length)
        in_window = [
            timelines.value_before(timeline, name, ends)
            - timelines.value_before(timeline, name, starts)
            for name in self.totals
        ]
        return pa.record_batch(in_window, self.totals)

    def output_values(
        self,
        results: pa.RecordBatch,
        has_key: np.ndarray,
        times: np.ndarray,
        priors: Mapping[str, float],
    ) -> dict[str, pa.Array]:
        values = self._values(results, priors).astype(np.float64)
        return {self.name: pa.array(values, mask=~has_key | np.isnan(values))}

    def _values(self, results: pa.RecordBatch, priors: Mapping[str, float]) -> np.ndarray:
        return results["count"].to_numpy()


class Sum(Count):
    options = Count.options | {"of"}
    required: ClassVar[tuple[str, ...]] = ("of", "window")
    totals = ("count", "whole", "billionths")

    def numbers(self, parsed: ParsedColumns) -> np.ndarray:
        return parsed.numbers(str(self.of))

    def is_event(self, parsed: ParsedColumns) -> np.ndarray:
        return super().is_event(parsed) & ~np.isnan(self.numbers(parsed))

    def _amounts(self, parsed: ParsedColumns, rows: np.ndarray) -> list[np.ndarray]:
        fractions, wholes = np.modf(self.numbers(parsed)[rows])
        parts = wholes.astype(np.int64), np.round(fractions * BILLION).astype(np.int64)
        return [np.ones(len(rows), np.int64), *parts]

    def _values(self, results: pa.RecordBatch, priors: Mapping[str, float]) -> np.ndarray:
        return results["whole"].to_numpy() + results["billionths"].to_numpy() / BILLION


class Mean(Sum):
    def _values(self, results: pa.RecordBatch, priors: Mapping[str, float]) -> np.ndarray:
        counts = results["count"].to_numpy()
        return super()._values(results, priors) / np.where(counts > 0, counts, np.nan)


class Rate(Sum):
    options = Sum.options | {"smoothing"}
    required = ("window",)

    def numbers(self, parsed: ParsedColumns) -> np.ndarray:
        return parsed.outcomes(str(self.of))

    def _values(self, results: pa.RecordBatch, priors: Mapping[str, float]) -> np.ndarray:
        smoothing, sums = self.aggregate.smoothing, super()._values(results, priors)
        return (sums + smoothing * priors[self.name]) / (results["count"].to_numpy() + smoothing)


class Age(Aggregation):
    """In each step, `first` is when the key was first seen, and `last` is the step's last event."""

    options = frozenset({"horizon"})
    schema = pa.schema(dict.fromkeys(["key", "time", "first", "last"], pa.int64()))

    def events(self, parsed: ParsedColumns, rows: np.ndarray) -> pa.RecordBatch:
        known = parsed.times()[rows] + self.delay
        steps = known // self.refresh * self.refresh
        return pa.record_batch(
            [parsed.keys(self.keys, self.ids)[rows], steps, known, known], self.schema
        )

    def merge(self, events: pa.RecordBatch) -> pa.RecordBatch:
        keys, times, first, last = (column.to_numpy() for column in events.columns)
        order, starts = timelines.sort_pairs(keys, times)
        keys, times = keys[order[starts]], times[order[starts]]
        first, last = (
            np.minimum.reduceat(first[order], starts),
            np.maximum.reduceat(last[order], starts),
        )
        is_start = self._starts_history(keys, first, last)
        first = np.minimum.reduceat(first, np.flatnonzero(is_start))[np.cumsum(is_start) - 1]
        return pa.record_batch([keys, times, first, last], self.schema)

    def prune(self, events: pa.RecordBatch, since: int) -> pa.RecordBatch:
        keys, times, _, last = (column.to_numpy() for column in events.columns)
        is_newest_before = np.roll(timelines.is_first(keys, times < since), -1)
        return events.filter((times >= since) | (is_newest_before & (last >= since - self.horizon)))

    def search(
        self, timeline: pa.RecordBatch, keys: np.ndarray, cutoff_times: np.ndarray
    ) -> pa.RecordBatch:
        starts, ends = timelines.key_ranges(timeline, keys)
        ends = timelines.bisect_times(timeline, starts, ends, cutoff_times)
        is_recent = timelines.value_before(timeline, "last", ends) >= cutoff_times - self.horizon
        first = timelines.value_before(timeline, "first", ends) - self.delay
        return pa.record_batch({"first": np.where((ends > starts) & is_recent, first, NO_TIME)})

    def output_values(
        self,
        results: pa.RecordBatch,
        has_key: np.ndarray,
        times: np.ndarray,
        priors: Mapping[str, float],
    ) -> dict[str, pa.Array]:
        first = results["first"].to_numpy()
        return {self.name: pa.array((times - first) / SECOND, mask=first == NO_TIME)}


class Last(Aggregation):
    """The timeline holds single events, and `depth` is the length of the history up to each."""

    options = frozenset({"of", "length", "window", "horizon"})
    required = ("of",)
    schema = pa.schema({"key": pa.int64(), "time": pa.int64(), "value": pa.string()})

    def id_columns(self) -> list[str]:
        return [*self.keys, str(self.of)]

    def is_event(self, parsed: ParsedColumns) -> np.ndarray:
        return super().is_event(parsed) & (parsed.keys([str(self.of)], self.ids) != NO_KEY)

    def events(self, parsed: ParsedColumns, rows: np.ndarray) -> pa.RecordBatch:
        ids = parsed.ids(str(self.of), self.ids)
        known, values = parsed.times()[rows] + self.delay, ids.values.take(ids.index[rows])
        return pa.record_batch([parsed.keys(self.keys, self.ids)[rows], known, values], self.schema)

    def merge(self, events: pa.RecordBatch) -> pa.RecordBatch:
        """Sorts events, with ties by their text, and keeps the last `length` in each period."""
        keys, times = events["key"].to_numpy(), events["time"].to_numpy()
        coded = events["value"].dictionary_encode()
        ranks = pc.rank(coded.dictionary).take(coded.indices).to_numpy()
        order = np.argsort(timelines.pair_ranks(timelines.pair_ranks(keys, times), ranks))
        later = _rows_until_run_ends(keys[order], times[order] // self.refresh)
        return events.take(order[later < self.aggregate.length])

    def prune(self, events: pa.RecordBatch, since: int) -> pa.RecordBatch:
        keys, times = events["key"].to_numpy(), events["time"].to_numpy()
        later = _rows_until_run_ends(keys, times < since)
        is_remembered = times[np.arange(len(times)) + later] >= since - self.horizon
        in_window = times >= (NO_TIME if self.window is None else since - self.window)
        is_recent = (later < self.aggregate.length) & is_remembered & in_window
        return events.filter((times >= since) | is_recent)

    def timeline(self, events: pa.RecordBatch) -> pa.RecordBatch:
        keys, times = events["key"].to_numpy(), events["time"].to_numpy()
        depths = timelines.places_in_runs(self._starts_history(keys, times, times)) + 1
        return events.append_column("depth", pa.array(depths))

    def search(
        self, timeline: pa.RecordBatch, keys: np.ndarray, cutoff_times: np.ndarray
    ) -> pa.RecordBatch:
        starts, ends = timelines.key_ranges(timeline, keys)
        ends = timelines.bisect_times(timeline, starts, ends, cutoff_times)
        if self.window is not None:
            starts = timelines.bisect_times(timeline, starts, ends, cutoff_times - self.window)
        depths = np.minimum(timelines.value_before(timeline, "depth", ends), self.aggregate.length)
        is_recent = timelines.value_before(timeline, "time", ends) >= cutoff_times - self.horizon
        lengths = np.minimum(depths, ends - starts) * is_recent
        offsets = np.append(0, np.cumsum(lengths))
        positions = np.repeat(ends - offsets[1:], lengths) + np.arange(offsets[-1])
        values = timeline["value"].take(positions)
        return pa.record_batch(
            {"values": pa.ListArray.from_arrays(offsets.astype(np.int32), values)}
        )

    def output_values(
        self,
        results: pa.RecordBatch,
        has_key: np.ndarray,
        times: np.ndarray,
        priors: Mapping[str, float],
    ) -> dict[str, pa.Array]:
        return {self.name: results["values"]}


AGGREGATES: dict[str, type[Aggregation]] = {
    "count": Count,
    "sum": Sum,
    "mean": Mean,
    "rate": Rate,
    "age": Age,
    "last": Last,
}


def _rows_until_run_ends(*columns: np.ndarray) -> np.ndarray:
    """Returns, for each row, how many of the rows directly after it have the same values."""
    return timelines.places_in_runs(timelines.is_first(*(each[::-1] for each in columns)))[::-1]
