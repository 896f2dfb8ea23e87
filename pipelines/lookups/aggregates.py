"""The kinds of aggregate. Each is stored as a timeline of events, by the time they became known.

Events of one key and one input are merged within a step, which is as long as `data.refresh` unless
the window needs a shorter one. So even a key that fills half the log has few rows. Each event names
its input, so that an input can be taken out again after its file has changed or gone.
"""

import math
from collections.abc import Iterator, Mapping
from typing import ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xdeepfm.configs.durations import SECOND, duration
from xdeepfm.configs.schema import Aggregate, Data
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts.lookups import Entry, Segment
from xdeepfm.pipelines.features.labels import canonical
from xdeepfm.pipelines.lookups import timelines
from xdeepfm.pipelines.lookups.columns import LATEST, NO_KEY, NO_TIME, ParsedColumns
from xdeepfm.pipelines.lookups.timelines import Lookup, OpenPart, Timeline

DEFAULT_REFRESH = "1h"
# Sums are kept as whole numbers and billionths, so that the order of additions cannot change them.
BILLION = 10**9
INPUT = "input"  # the column with the id of each event's input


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

    @property
    def has_memory(self) -> bool:
        """Whether a key's unbroken history matters however far back it goes."""
        return self.window is None

    def settled_time(self, since: int) -> int:
        """Returns the time of the first events that rows from `since` onwards can see directly."""
        return self.period_start(since - (self.window or self.horizon))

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

    def events(self, parsed: ParsedColumns, rows: np.ndarray, inputs: np.ndarray) -> pa.RecordBatch:
        """Returns one event for each of the given rows, all of which must pass `is_event`."""
        keys, known = parsed.keys(self.keys, self.ids)[rows], parsed.times()[rows] + self.delay
        columns = [keys, *self._event_columns(parsed, rows, known), inputs[rows]]
        return pa.record_batch(columns, self.schema)

    def _event_columns(
        self, parsed: ParsedColumns, rows: np.ndarray, known: np.ndarray
    ) -> list[np.ndarray | pa.Array]:
        """Returns the columns between the key and the input, given when each row became known."""
        raise NotImplementedError

    def merge(self, events: pa.RecordBatch) -> pa.RecordBatch:
        """Sorts events, and combines each input's into the fewest that give the same results."""
        raise NotImplementedError

    def prune(self, events: pa.RecordBatch, settled: int) -> pa.RecordBatch:
        """Drops the merged events before `settled`, except what later histories build on."""
        return events.filter(events["time"].to_numpy() >= settled)

    def timeline(self, events: pa.RecordBatch) -> pa.RecordBatch:
        """Converts merged events to the form that is stored and searched."""
        raise NotImplementedError

    def events_of(self, timeline: pa.RecordBatch) -> pa.RecordBatch:
        """Undoes `timeline`."""
        return timeline.select(self.schema.names)

    def _visible_segments(self, entry: Entry, cutoff_times: np.ndarray) -> Iterator[Segment]:
        """Yields the segments that some of these cutoff times can see, newest first."""
        last = cutoff_times.max(initial=NO_TIME)
        first = cutoff_times.min(initial=LATEST) - self.window if self.window else NO_TIME
        return (each for each in entry.segments[::-1] if each.start < last and each.end > first)

    def _key_ranges(
        self,
        segment: Segment,
        open_part: OpenPart,
        keys: np.ndarray,
        cutoff_times: np.ndarray,
        rows: np.ndarray,
    ) -> Iterator[tuple[Timeline, np.ndarray, np.ndarray, np.ndarray]]:
        """Yields each part with its share of `rows`, and the ranges of the events that they see.

        A segment that lies wholly within every window needs no search by time.
        """
        if len(rows) >= timelines.MANY_KEYS:  # a log's rows span more time than one segment serves
            end = segment.end + self.window if self.window else LATEST
            can_see = (cutoff_times > segment.start) & (cutoff_times < end)
            rows = rows if can_see.all() else rows.compress(can_see[rows])
        for number, own in timelines.by_part(len(segment.parts), keys, rows):
            part, cutoffs = open_part(segment.parts[number]), cutoff_times[own]
            if not (len(part.rows) and len(own)):
                continue
            starts, ends = part.key_ranges(keys[own])
            if cutoffs.min() < segment.end:
                ends = part.bisect(starts, ends, cutoffs)
            if self.window and cutoffs.max() - self.window > segment.start:
                starts = part.bisect(starts, ends, cutoffs - self.window)
            yield part, own, starts, ends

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
        self.schema = pa.schema(dict.fromkeys(["key", "time", *self.totals, INPUT], pa.int64()))
        self.step = math.gcd(self.refresh, self.window or 0)

    def _event_columns(
        self, parsed: ParsedColumns, rows: np.ndarray, known: np.ndarray
    ) -> list[np.ndarray | pa.Array]:
        return [known // self.step * self.step, *self._amounts(parsed, rows)]

    def _amounts(self, parsed: ParsedColumns, rows: np.ndarray) -> list[np.ndarray]:
        return [np.ones(len(rows), np.int64)]

    def merge(self, events: pa.RecordBatch) -> pa.RecordBatch:
        return _reduced(events, [np.add] * len(self.totals))

    def timeline(self, events: pa.RecordBatch) -> pa.RecordBatch:
        # A total may wrap around, which leaves its differences right.
        totals = [np.cumsum(events[name].to_numpy()) for name in self.totals]
        return pa.record_batch([events["key"], events["time"], *totals, events[INPUT]], self.schema)

    def events_of(self, timeline: pa.RecordBatch) -> pa.RecordBatch:
        amounts = [np.diff(timeline[name].to_numpy(), prepend=0) for name in self.totals]
        columns = [timeline["key"], timeline["time"], *amounts, timeline[INPUT]]
        return pa.record_batch(columns, self.schema)

    def search(
        self, entry: Entry, open_part: OpenPart, keys: np.ndarray, cutoff_times: np.ndarray
    ) -> pa.RecordBatch:
        totals = {name: np.zeros(len(keys), np.int64) for name in self.totals}
        rows = np.arange(len(keys))
        for segment in self._visible_segments(entry, cutoff_times):
            ranges = self._key_ranges(segment, open_part, keys, cutoff_times, rows)
            for part, own, starts, ends in ranges:
                for name, total in totals.items():
                    total[own] += part.before(name, ends) - part.before(name, starts)
        return pa.record_batch(totals)

    def found_values(
        self, results: pa.RecordBatch, has_key: np.ndarray, priors: Mapping[str, float]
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
        numbers = self.numbers(parsed)[rows]
        wholes = numbers.astype(np.int64)
        billionths = np.rint((numbers - wholes) * BILLION).astype(np.int64)
        return [np.ones(len(rows), np.int64), wholes, billionths]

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
    """An event has the times of an input's first and last rows in a step.

    The timeline adds `first`, at which the key's history in the segment starts, and `last`, which
    is the step's last row in any input.
    """

    options = frozenset({"horizon"})
    schema = pa.schema(dict.fromkeys(["key", "time", "own_first", "own_last", INPUT], pa.int64()))

    def _event_columns(
        self, parsed: ParsedColumns, rows: np.ndarray, known: np.ndarray
    ) -> list[np.ndarray | pa.Array]:
        return [known // self.refresh * self.refresh, known, known]

    def merge(self, events: pa.RecordBatch) -> pa.RecordBatch:
        return _reduced(events, [np.minimum, np.maximum])

    def prune(self, events: pa.RecordBatch, settled: int) -> pa.RecordBatch:
        keys, times, own_first, own_last, inputs = (each.to_numpy() for each in events.columns)
        (first, last), is_settled = self._histories(events), times < settled
        ends = np.where(is_settled, first, own_first), np.where(is_settled, last, own_last)
        is_newest = np.roll(timelines.is_first(keys, is_settled), -1)
        is_kept = ~is_settled | (is_newest & (last >= settled - self.horizon))
        return pa.record_batch([keys, times, *ends, inputs], self.schema).filter(is_kept)

    def timeline(self, events: pa.RecordBatch) -> pa.RecordBatch:
        first, last = map(pa.array, self._histories(events))
        return events.append_column("first", first).append_column("last", last)

    def _histories(self, events: pa.RecordBatch) -> tuple[np.ndarray, np.ndarray]:
        """Returns the timeline's columns `first` and `last`."""
        keys, times, first, last, _ = (column.to_numpy() for column in events.columns)
        starts_step = timelines.is_first(keys, times)
        steps = np.flatnonzero(starts_step)
        first, last = _reduce_runs([np.minimum, np.maximum], [first, last], starts_step)
        is_start = self._starts_history(keys[steps], first, last)
        first = np.minimum.reduceat(first, np.flatnonzero(is_start))[np.cumsum(is_start) - 1]
        step_of_row = np.cumsum(starts_step) - 1
        return first[step_of_row], last[step_of_row]

    def search(
        self, entry: Entry, open_part: OpenPart, keys: np.ndarray, cutoff_times: np.ndarray
    ) -> pa.RecordBatch:
        """Follows each key's history back through the segments, until a gap exceeds `horizon`."""
        reached, rows = cutoff_times.copy(), np.arange(len(keys))
        for segment in self._visible_segments(entry, cutoff_times):
            rows = rows[reached[rows] - self.horizon - self.refresh < segment.end]
            if not len(rows):
                break
            ranges = self._key_ranges(segment, open_part, keys, cutoff_times, rows)
            for part, own, starts, ends in ranges:
                so_far, newest = reached[own], ends - 1
                continues = (ends > starts) & (part["last"][newest] >= so_far - self.horizon)
                reached[own] = np.where(continues, part["first"][newest], so_far)
        first = np.where(reached < cutoff_times, reached - self.delay, NO_TIME)
        return pa.record_batch({"first": first})

    def found_values(
        self, results: pa.RecordBatch, has_key: np.ndarray, priors: Mapping[str, float]
    ) -> dict[str, pa.Array]:
        return {self.name: results["first"]}

    def at_times(self, values: dict[str, pa.Array], times: np.ndarray) -> dict[str, pa.Array]:
        first = values[self.name].to_numpy()
        return {self.name: pa.array((times - first) / SECOND, mask=first == NO_TIME)}


class Last(Aggregation):
    """The timeline holds single events, and `depth` is the length of the history up to each."""

    options = frozenset({"of", "length", "window", "horizon"})
    required = ("of",)
    schema = pa.schema(
        {"key": pa.int64(), "time": pa.int64(), "value": pa.string(), INPUT: pa.int64()}
    )

    def id_columns(self) -> list[str]:
        return [*self.keys, str(self.of)]

    def is_event(self, parsed: ParsedColumns) -> np.ndarray:
        return super().is_event(parsed) & (parsed.keys([str(self.of)], self.ids) != NO_KEY)

    def _event_columns(
        self, parsed: ParsedColumns, rows: np.ndarray, known: np.ndarray
    ) -> list[np.ndarray | pa.Array]:
        ids = parsed.ids(str(self.of), self.ids)
        return [known, ids.values.take(ids.index[rows])]

    def merge(self, events: pa.RecordBatch) -> pa.RecordBatch:
        """Sorts events, with ties by their text. Keeps each input's last `length` in a period."""
        keys, times, inputs = (events[name].to_numpy() for name in ("key", "time", INPUT))
        order = timelines.sort_order(keys, times, inputs)
        is_start = timelines.is_first(keys[order], times[order])
        tied = np.flatnonzero(~(is_start & np.roll(is_start, -1)))
        coded = events["value"].take(order[tied]).dictionary_encode()
        texts = pc.rank(coded.dictionary).take(coded.indices).to_numpy().astype(np.int64)
        order[tied] = order[tied][timelines.sort_order(np.cumsum(is_start[tied]), texts)]
        places = timelines.sort_order(inputs[order])
        by_input = order[places]
        later = _rows_until_run_ends(
            inputs[by_input], keys[by_input], times[by_input] // self.refresh
        )
        return events.take(order[np.sort(places[later < self.aggregate.length])])

    def prune(self, events: pa.RecordBatch, settled: int) -> pa.RecordBatch:
        if not self.has_memory:
            return super().prune(events, settled)
        keys, times = events["key"].to_numpy(), events["time"].to_numpy()
        later = _rows_until_run_ends(keys, times < settled)
        is_remembered = times[np.arange(len(times)) + later] >= settled - self.horizon
        return events.filter((times >= settled) | ((later < self.aggregate.length) & is_remembered))

    def timeline(self, events: pa.RecordBatch) -> pa.RecordBatch:
        keys, times = events["key"].to_numpy(), events["time"].to_numpy()
        depths = timelines.places_in_runs(self._starts_history(keys, times, times)) + 1
        return events.append_column("depth", pa.array(depths))

    def search(
        self, entry: Entry, open_part: OpenPart, keys: np.ndarray, cutoff_times: np.ndarray
    ) -> pa.RecordBatch:
        """Follows each key's history back through the segments, until it is long enough or ends."""
        reached, rows = cutoff_times.copy(), np.arange(len(keys))
        lengths = np.zeros(len(keys), np.int64)
        values, owners, distances = [], [], []  # a distance is counted from the end of the list
        for segment in self._visible_segments(entry, cutoff_times):
            is_open = (lengths[rows] < self.aggregate.length) & (
                reached[rows] - self.horizon < segment.end
            )
            if not len(rows := rows[is_open]):
                break
            ranges = self._key_ranges(segment, open_part, keys, cutoff_times, rows)
            for part, own, starts, ends in ranges:
                so_far, had, times = reached[own], lengths[own], part["time"]
                counts = np.minimum(part["depth"][ends - 1], ends - starts)
                counts = np.minimum(counts, self.aggregate.length - had)
                counts *= times[ends - 1] >= so_far - self.horizon
                totals = counts.cumsum()
                back = totals.repeat(counts) - np.arange(totals[-1])
                values.append(part.rows["value"].take(ends.repeat(counts) - back))
                owners.append(own.repeat(counts))
                distances.append(had.repeat(counts) + back)
                lengths[own] = had + counts
                reached[own] = np.where(counts, times.take(ends - counts, mode="clip"), so_far)

        offsets = np.append(0, lengths.cumsum())
        found = pa.concat_arrays(values) if values else pa.array([], pa.string())
        if len(values) > 1:
            order = np.empty(len(found), np.int64)
            places = offsets[1:][np.concatenate(owners)] - np.concatenate(distances)
            order[places] = np.arange(len(found))
            found = found.take(order)
        return pa.record_batch(
            {"values": pa.ListArray.from_arrays(offsets.astype(np.int32), found)}
        )

    def found_values(
        self, results: pa.RecordBatch, has_key: np.ndarray, priors: Mapping[str, float]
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


def _reduced(events: pa.RecordBatch, functions: list[np.ufunc]) -> pa.RecordBatch:
    """Sorts events, and combines those of one key, time and input with a function per column."""
    keys, times, *values, inputs = (column.to_numpy() for column in events.columns)
    order = timelines.sort_order(keys, times, inputs)
    keys, times, inputs = keys[order], times[order], inputs[order]
    is_start = timelines.is_first(keys, times, inputs)
    reduced = _reduce_runs(functions, [each[order] for each in values], is_start)
    starts = np.flatnonzero(is_start)
    return pa.record_batch([keys[starts], times[starts], *reduced, inputs[starts]], events.schema)


def _reduce_runs(
    functions: list[np.ufunc], columns: list[np.ndarray], is_start: np.ndarray
) -> list[np.ndarray]:
    """Does what `reduceat` does, which is slow where most runs have one row."""
    starts, others = np.flatnonzero(is_start), np.flatnonzero(~is_start)
    runs, reduced = others - np.arange(1, len(others) + 1), [each[starts] for each in columns]
    for function, result, values in zip(functions, reduced, columns, strict=True):
        function.at(result, runs, values[others])
    return reduced


def _rows_until_run_ends(*columns: np.ndarray) -> np.ndarray:
    """Returns, for each row, how many of the rows directly after it have the same values."""
    return timelines.places_in_runs(timelines.is_first(*(each[::-1] for each in columns)))[::-1]
