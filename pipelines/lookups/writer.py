"""Sorts rows into timelines and writes them, with one task for each range of keys."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from xdeepfm.pipelines.artifacts.lookups import Part, Segment, map_part, write_part
from xdeepfm.pipelines.engine import blobs
from xdeepfm.pipelines.engine.base import Batches, Engine, Frame, Outputs, Result
from xdeepfm.pipelines.lookups.columns import LATEST, NO_TIME
from xdeepfm.pipelines.lookups.timelines import part_of

PART_BYTES = 2**24  # the rows of one part, which a task holds several times over as it sorts them
NEW_ROWS = blobs.frame_schema("lookup")  # the schema of the frame that `write_timelines` takes
# Given a lookup's number and some of its rows, returns each row's timeline, or -1 to drop the row.
Route = Callable[[int, pa.RecordBatch], np.ndarray]


class TaskRanges:
    """Numbers the tasks of a step in which each lookup has a consecutive range of them."""

    def __init__(self, counts: Sequence[int]) -> None:
        self.counts, self._starts = list(counts), [0, *itertools.accumulate(counts)]
        self.total = self._starts[-1]

    def of_lookup(self, lookup: int) -> slice:
        return slice(self._starts[lookup], self._starts[lookup + 1])

    def of_keys(self, lookup: int, keys: np.ndarray) -> np.ndarray:
        """Returns the task that is responsible for each of a lookup's keys."""
        return self._starts[lookup] + part_of(keys, self.counts[lookup])

    def locate(self, task: int) -> tuple[int, int]:
        """Returns a task's lookup, and the task's position in that lookup's range."""
        lookup = int(np.searchsorted(self._starts, task, "right")) - 1
        return lookup, task - self._starts[lookup]


def power_of_two_above(value: float) -> int:
    return 2 ** int(value).bit_length()


@dataclass(frozen=True)
class TimelineSpec:
    """How to make one timeline from new rows and from the timelines that it replaces."""

    schema: pa.Schema  # the schema of the new rows
    new_bytes: int
    # Makes one part from the new rows and the old rows of a range of keys.
    build: Callable[[pa.RecordBatch, list[pa.RecordBatch]], pa.RecordBatch]
    old: list[list[Part]] = field(default_factory=list)  # the parts of each old timeline
    # Converts an old part to the rows that `build` takes.
    decode: Callable[[pa.RecordBatch], pa.RecordBatch] = lambda part: part

    def size(self) -> int:
        return self.new_bytes + sum(part.size for parts in self.old for part in parts)


def pack_new_rows(rows: pa.RecordBatch, lookup: int) -> pa.RecordBatch:
    """Packs rows for the timeline at position `lookup` among those of `write_timelines`."""
    return blobs.pack(rows, with_schema=True, lookup=lookup)


def write_timelines(
    engine: Engine,
    url: str,
    specs: Sequence[TimelineSpec],
    new_rows: Frame | None,
    route: Route | None = None,
) -> list[Segment]:
    """Writes new files in the folder of lookups at `url`, and returns each timeline's.

    With no `route`, each lookup's rows go to the timeline at the lookup's position.
    """
    tasks = TaskRanges([power_of_two_above(spec.size() / PART_BYTES) for spec in specs])

    def write(task: int, batches: Batches) -> Outputs:
        timeline, number = tasks.locate(task)
        spec, count = specs[timeline], tasks.counts[timeline]
        new = [pa.RecordBatch.from_pylist([], spec.schema)]
        new += [rows for _, rows in blobs.unpack_each(batches)]
        old = [rows for parts in spec.old for rows in _old_rows(url, spec, parts, number, count)]
        rows = spec.build(pa.concat_batches(new), old)
        times = rows["time"].to_numpy()
        start, end = int(times.min(initial=LATEST)), int(times.max(initial=NO_TIME)) + 1
        yield Result(Segment(start, end, [write_part(url, rows)]))

    if new_rows is None:
        written = engine.generate(tasks.total, lambda task: write(task, iter([])))
    elif route is None and tasks.total == len(specs):  # a timeline's number is then its task's
        written = engine.shuffle(new_rows, ["lookup"], tasks.total, write, include_empty=True)
    else:
        by_task = _split_by_task(engine, new_rows, tasks, route)
        written = engine.shuffle(by_task, ["task"], tasks.total, write, include_empty=True)
    results: list[Segment] = engine.collect(written)
    return [
        Segment(
            min(each.start for each in pieces),
            max(each.end for each in pieces),
            [each.parts[0] for each in pieces],
        )
        for pieces in (results[tasks.of_lookup(number)] for number in range(len(specs)))
    ]


def _old_rows(
    url: str, spec: TimelineSpec, parts: list[Part], number: int, new_count: int
) -> list[pa.RecordBatch]:
    """Reads the old rows whose keys belong in part `number` of the `new_count` new parts."""
    first, end = number * len(parts) // new_count, -(-(number + 1) * len(parts) // new_count)
    overlapping = (spec.decode(map_part(url, part)) for part in parts[first:end])
    return [
        rows.filter(part_of(rows["key"].to_numpy(), new_count) == number) for rows in overlapping
    ]


def _split_by_task(
    engine: Engine, new_rows: Frame, tasks: TaskRanges, route: Route | None
) -> Frame:
    """Repacks the rows by task. The number of tasks was not known when they were first packed."""

    def repack(batches: Batches) -> Outputs:
        for batch in batches:
            by_lookup: dict[int, list[pa.RecordBatch]] = {}
            for keys, rows in blobs.unpack_each([batch]):
                by_lookup.setdefault(keys["lookup"], []).append(rows)
            for lookup, pieces in by_lookup.items():
                rows = pa.concat_batches(pieces)
                hashes = rows["key"].to_numpy()
                timelines = route(lookup, rows) if route else np.full(len(rows), lookup)
                targets = np.full(len(rows), -1)
                for timeline in np.flatnonzero(np.bincount(timelines + 1)[1:]).tolist():
                    own = timelines == timeline
                    targets[own] = tasks.of_keys(timeline, hashes[own])
                order = np.argsort(targets, kind="stable")[np.count_nonzero(targets < 0) :]
                if len(order):
                    yield blobs.pack(rows.take(order), with_schema=True, task=targets[order])

    return engine.map(new_rows, repack, blobs.frame_schema("task"))
