"""An aggregate as a timeline of events, each at the time when it became known.

Events of one key are merged within a step, which is as long as `data.refresh` unless the window
needs a shorter one. So a key that fills half the log has no more rows than the log has steps.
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
from xdeepfm.pipelines.lookups.base import Lookup
from xdeepfm.pipelines.lookups.cells import NO_KEY, NO_TIME, Cells

DEFAULT_REFRESH = "1h"
# Sums are kept as whole numbers and billionths, so that no order of adding changes them.
BILLION = 10**9


class Aggregation(Lookup):
    options: ClassVar[frozenset[str]]  # the keys under `data.aggregates.NAME` that apply
    required: ClassVar[tuple[str, ...]] = ()
    schema: pa.Schema  # of its events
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

        meaning: list[object] = [aggregate.kind, self.keys, self.of, aggregate.where, data.time]
        meaning += [self.refresh, self.delay, self.window, self.horizon, aggregate.length]
        meaning += [sorted(data.missing)]
        if self.reads_label:
            meaning += [sorted(map(canonical, data.positive or [])), data.threshold]
        self.fingerprint = storage.fingerprint(meaning)

    def reads(self) -> list[str]:
        return [*self.keys, *filter(None, [self.of, self.aggregate.where])]

    def reach(self) -> int:
        """How far back a row looks."""
        return (self.window or self.horizon) + self.delay

    def boundary(self, time: int) -> int:
        """The last multiple of `data.refresh`."""
        return time // self.refresh * self.refresh

    def time_of_request(self, entry: Entry, now: int) -> int:
        return min(max(now, entry.until), entry.until + self.refresh - 1)

    def moments(self, times: np.ndarray, entry: Entry) -> np.ndarray:
        """Past the lookups' time a window would only empty, so it stays where it was."""
        return np.minimum(times // self.refresh * self.refresh, entry.until)

    def counts(self, cells: Cells) -> np.ndarray:
        """Which rows are events. This parses every cell that `events` needs."""
        chosen = (cells.keys(self.keys, self.ids) != NO_KEY) & (cells.times() != NO_TIME)
        return (
            chosen & (cells.outcomes(self.aggregate.where) > 0) if self.aggregate.where else chosen
        )

    def events(self, cells: Cells, rows: np.ndarray) -> pa.RecordBatch:
        """Of these rows, which all count. They are not yet merged."""
        raise NotImplementedError

    def merged(self, events: pa.RecordBatch) -> pa.RecordBatch:
        """In order, and as few as give the same answers."""
        raise NotImplementedError

    def still_needed(self, events: pa.RecordBatch, since: int) -> pa.RecordBatch:
        """Of merged events: those that a moment from `since` on can see."""
        raise NotImplementedError

    def timeline(self, events: pa.RecordBatch) -> pa.RecordBatch:
        """Merged events, in the form that is stored and searched."""
        return events

    def events_in(self, timeline: pa.RecordBatch) -> pa.RecordBatch:
        return timeline.select(self.schema.names)

    def _starts_anew(self, keys: np.ndarray, first: np.ndarray, last: np.ndarray) -> np.ndarray:
        """Whether each merged event is its key's first, or the first after it was forgotten."""
        anew = timelines.is_first(keys)
        anew[1:] |= first[1:] - last[:-1] > self.horizon
        return anew


class Count(Aggregation):
    """Its timeline has running totals, so that any window is a difference of two rows."""

    options = frozenset({"window"})
    required: ClassVar[tuple[str, ...]] = ("window",)
    totals: ClassVar[tuple[str, ...]] = ("count",)

    def __init__(self, name: str, aggregate: Aggregate, data: Data) -> None:
        super().__init__(name, aggregate, data)
        self.schema = pa.schema(dict.fromkeys(["key", "time", *self.totals], pa.int64()))
        self.span = self.window or 0
        self.step = math.gcd(self.refresh, self.span)

    def events(self, cells: Cells, rows: np.ndarray) -> pa.RecordBatch:
        steps = (cells.times()[rows] + self.delay) // self.step * self.step
        return pa.record_batch(
            [cells.keys(self.keys, self.ids)[rows], steps, *self._amounts(cells, rows)], self.schema
        )

    def _amounts(self, cells: Cells, rows: np.ndarray) -> list[np.ndarray]:
        return [np.ones(len(rows), np.int64)]

    def merged(self, events: pa.RecordBatch) -> pa.RecordBatch:
        keys, times, *amounts = (column.to_numpy() for column in events.columns)
        order, starts = timelines.sort_pairs(keys, times)
        sums = [np.add.reduceat(each[order], starts) for each in amounts]
        return pa.record_batch([keys[order[starts]], times[order[starts]], *sums], self.schema)

    def still_needed(self, events: pa.RecordBatch, since: int) -> pa.RecordBatch:
        return events.filter(events["time"].to_numpy() >= since - self.span)

    def timeline(self, events: pa.RecordBatch) -> pa.RecordBatch:
        # A total may wrap around, which leaves its differences right.
        totals = [np.cumsum(events[name].to_numpy()) for name in self.totals]
        return pa.record_batch([events["key"], events["time"], *totals], self.schema)

    def events_in(self, timeline: pa.RecordBatch) -> pa.RecordBatch:
        amounts = [np.diff(timeline[name].to_numpy(), prepend=0) for name in self.totals]
        return pa.record_batch([timeline["key"], timeline["time"], *amounts], self.schema)

    def answer(
        self, timeline: pa.RecordBatch, keys: np.ndarray, moments: np.ndarray
    ) -> pa.RecordBatch:
        starts, ends = timelines.rows_of(timeline, keys)
        ends = timelines.first_from(timeline, starts, ends, moments)
        starts = timelines.first_from(timeline, starts, ends, moments - self.span)
        in_window = [
            timelines.value_before(timeline, name, ends)
            - timelines.value_before(timeline, name, starts)
            for name in self.totals
        ]
        return pa.record_batch(in_window, self.totals)

    def columns(
        self,
        answers: pa.RecordBatch,
        has_key: np.ndarray,
        times: np.ndarray,
        priors: Mapping[str, float],
    ) -> dict[str, pa.Array]:
        values = self._values(answers, priors).astype(np.float64)
        return {self.name: pa.array(values, mask=~has_key | np.isnan(values))}

    def _values(self, answers: pa.RecordBatch, priors: Mapping[str, float]) -> np.ndarray:
        return answers["count"].to_numpy()


class Sum(Count):
    options = Count.options | {"of"}
    required: ClassVar[tuple[str, ...]] = ("of", "window")
    totals = ("count", "whole", "billionths")

    def numbers(self, cells: Cells) -> np.ndarray:
        return cells.numbers(str(self.of))

    def counts(self, cells: Cells) -> np.ndarray:
        return super().counts(cells) & ~np.isnan(self.numbers(cells))

    def _amounts(self, cells: Cells, rows: np.ndarray) -> list[np.ndarray]:
        fractions, wholes = np.modf(self.numbers(cells)[rows])
        parts = wholes.astype(np.int64), np.round(fractions * BILLION).astype(np.int64)
        return [np.ones(len(rows), np.int64), *parts]

    def _values(self, answers: pa.RecordBatch, priors: Mapping[str, float]) -> np.ndarray:
        return answers["whole"].to_numpy() + answers["billionths"].to_numpy() / BILLION


class Mean(Sum):
    def _values(self, answers: pa.RecordBatch, priors: Mapping[str, float]) -> np.ndarray:
        counts = answers["count"].to_numpy()
        return super()._values(answers, priors) / np.where(counts > 0, counts, np.nan)


class Rate(Sum):
    options = Sum.options | {"smoothing"}
    required = ("window",)

    def numbers(self, cells: Cells) -> np.ndarray:
        return cells.outcomes(str(self.of))

    def _values(self, answers: pa.RecordBatch, priors: Mapping[str, float]) -> np.ndarray:
        smoothing, sums = self.aggregate.smoothing, super()._values(answers, priors)
        return (sums + smoothing * priors[self.name]) / (answers["count"].to_numpy() + smoothing)


class Age(Aggregation):
    """A step's `first` is when its key was first seen, and `last` is its own last event."""

    options = frozenset({"horizon"})
    schema = pa.schema(dict.fromkeys(["key", "time", "first", "last"], pa.int64()))

    def events(self, cells: Cells, rows: np.ndarray) -> pa.RecordBatch:
        known = cells.times()[rows] + self.delay
        steps = known // self.refresh * self.refresh
        return pa.record_batch(
            [cells.keys(self.keys, self.ids)[rows], steps, known, known], self.schema
        )

    def merged(self, events: pa.RecordBatch) -> pa.RecordBatch:
        keys, times, first, last = (column.to_numpy() for column in events.columns)
        order, starts = timelines.sort_pairs(keys, times)
        keys, times = keys[order[starts]], times[order[starts]]
        first, last = (
            np.minimum.reduceat(first[order], starts),
            np.maximum.reduceat(last[order], starts),
        )
        anew = self._starts_anew(keys, first, last)
        first = np.minimum.reduceat(first, np.flatnonzero(anew))[np.cumsum(anew) - 1]
        return pa.record_batch([keys, times, first, last], self.schema)

    def still_needed(self, events: pa.RecordBatch, since: int) -> pa.RecordBatch:
        keys, times, _, last = (column.to_numpy() for column in events.columns)
        is_newest_before = np.roll(timelines.is_first(keys, times < since), -1)
        return events.filter((times >= since) | (is_newest_before & (last >= since - self.horizon)))

    def answer(
        self, timeline: pa.RecordBatch, keys: np.ndarray, moments: np.ndarray
    ) -> pa.RecordBatch:
        starts, ends = timelines.rows_of(timeline, keys)
        ends = timelines.first_from(timeline, starts, ends, moments)
        is_recent = timelines.value_before(timeline, "last", ends) >= moments - self.horizon
        first = timelines.value_before(timeline, "first", ends) - self.delay
        return pa.record_batch({"first": np.where((ends > starts) & is_recent, first, NO_TIME)})

    def columns(
        self,
        answers: pa.RecordBatch,
        has_key: np.ndarray,
        times: np.ndarray,
        priors: Mapping[str, float],
    ) -> dict[str, pa.Array]:
        first = answers["first"].to_numpy()
        return {self.name: pa.array((times - first) / SECOND, mask=first == NO_TIME)}


class Last(Aggregation):
    """Its timeline has single events. `depth` is how long the history is that ends at each."""

    options = frozenset({"of", "length", "window", "horizon"})
    required = ("of",)
    schema = pa.schema({"key": pa.int64(), "time": pa.int64(), "value": pa.string()})

    def id_columns(self) -> list[str]:
        return [*self.keys, str(self.of)]

    def counts(self, cells: Cells) -> np.ndarray:
        return super().counts(cells) & (cells.keys([str(self.of)], self.ids) != NO_KEY)

    def events(self, cells: Cells, rows: np.ndarray) -> pa.RecordBatch:
        ids = cells.ids(str(self.of), self.ids)
        known, values = cells.times()[rows] + self.delay, ids.values.take(ids.index[rows])
        return pa.record_batch([cells.keys(self.keys, self.ids)[rows], known, values], self.schema)

    def merged(self, events: pa.RecordBatch) -> pa.RecordBatch:
        """Events of one time go in the order of their text."""
        keys, times = events["key"].to_numpy(), events["time"].to_numpy()
        coded = events["value"].dictionary_encode()
        ranks = pc.rank(coded.dictionary).take(coded.indices).to_numpy()
        order = np.argsort(timelines.pair_numbers(timelines.pair_numbers(keys, times), ranks))
        later = _later_in_run(keys[order], times[order] // self.refresh)
        return events.take(order[later < self.aggregate.length])

    def still_needed(self, events: pa.RecordBatch, since: int) -> pa.RecordBatch:
        keys, times = events["key"].to_numpy(), events["time"].to_numpy()
        later = _later_in_run(keys, times < since)
        is_remembered = times[np.arange(len(times)) + later] >= since - self.horizon
        in_window = times >= (NO_TIME if self.window is None else since - self.window)
        is_recent = (later < self.aggregate.length) & is_remembered & in_window
        return events.filter((times >= since) | is_recent)

    def timeline(self, events: pa.RecordBatch) -> pa.RecordBatch:
        keys, times = events["key"].to_numpy(), events["time"].to_numpy()
        depths = timelines.places_in_runs(self._starts_anew(keys, times, times)) + 1
        return events.append_column("depth", pa.array(depths))

    def answer(
        self, timeline: pa.RecordBatch, keys: np.ndarray, moments: np.ndarray
    ) -> pa.RecordBatch:
        starts, ends = timelines.rows_of(timeline, keys)
        ends = timelines.first_from(timeline, starts, ends, moments)
        if self.window is not None:
            starts = timelines.first_from(timeline, starts, ends, moments - self.window)
        depths = np.minimum(timelines.value_before(timeline, "depth", ends), self.aggregate.length)
        is_recent = timelines.value_before(timeline, "time", ends) >= moments - self.horizon
        lengths = np.minimum(depths, ends - starts) * is_recent
        offsets = np.append(0, np.cumsum(lengths))
        places = np.repeat(ends - offsets[1:], lengths) + np.arange(offsets[-1])
        values = timeline["value"].take(places)
        return pa.record_batch(
            {"values": pa.ListArray.from_arrays(offsets.astype(np.int32), values)}
        )

    def columns(
        self,
        answers: pa.RecordBatch,
        has_key: np.ndarray,
        times: np.ndarray,
        priors: Mapping[str, float],
    ) -> dict[str, pa.Array]:
        return {self.name: answers["values"]}


def _later_in_run(*columns: np.ndarray) -> np.ndarray:
    """How many of the following rows have the same values."""
    return timelines.places_in_runs(timelines.is_first(*(each[::-1] for each in columns)))[::-1]
