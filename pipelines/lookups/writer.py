"""Sorts rows into timelines and writes them, in parts that each have a range of keys."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from xdeepfm.pipelines.artifacts.lookups import Part, Segment, map_part, write_part
from xdeepfm.pipelines.engine import blobs
from xdeepfm.pipelines.engine.base import Batches, Engine, Frame, Outputs, Result, grouped
from xdeepfm.pipelines.lookups.columns import LATEST, NO_TIME
from xdeepfm.pipelines.lookups.narrowing import from_steps, scales_of
from xdeepfm.pipelines.lookups.timelines import part_of, sort_order

PART_BYTES = 2**24  # the rows of one part, which a task holds several times over as it sorts them
PARTS_PER_TASK = 4  # a task writes or searches about this many full parts
NEW_ROWS = blobs.frame_schema("lookup")  # the schema of the frame that `write_timelines` takes
# Given a lookup's number and its rows' times, returns each row's timeline, or -1 to drop the row.
Route = Callable[[int, np.ndarray], np.ndarray]


class KeyRanges:
    """Numbers the ranges of keys of several owners, such as timelines, one owner after another."""

    def __init__(self, counts: Sequence[int]) -> None:
        self.counts, self._starts = np.array(counts), np.cumsum([0, *counts])
        self.total = int(self._starts[-1])

    def of_owner(self, owner: int) -> slice:
        return slice(self._starts[owner], self._starts[owner + 1])

    def of_keys(self, owners: int | np.ndarray, keys: np.ndarray) -> np.ndarray:
        """Returns the range that holds each key of its owner."""
        return self._starts[owners] + part_of(keys, self.counts[owners])

    def locate(self, number: int) -> tuple[int, int]:
        """Returns a range's owner, and its position among that owner's ranges."""
        owner = int(np.searchsorted(self._starts, number, "right")) - 1
        return owner, number - int(self._starts[owner])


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
    parts = KeyRanges([power_of_two_above(spec.size() / PART_BYTES) for spec in specs])
    sizes = np.repeat([spec.size() for spec in specs] / parts.counts, parts.counts)
    filled = (sizes.cumsum() - sizes) // (PARTS_PER_TASK * PART_BYTES)
    task_of_part = np.unique(filled, return_inverse=True)[1]
    tasks = int(task_of_part[-1]) + 1

    def write_one(part: int, batches: Batches) -> Segment:
        timeline, number = parts.locate(part)
        spec, count = specs[timeline], int(parts.counts[timeline])
        empty = pa.RecordBatch.from_pylist([], spec.schema)
        new = pa.concat_batches(
            [empty, *(from_steps(rows) for _, rows in blobs.unpack_each(batches))]
        )
        old = [rows for each in spec.old for rows in _old_rows(url, spec, each, number, count)]
        rows = spec.build(new, old)
        times = rows["time"].to_numpy()
        start, end = int(times.min(initial=LATEST)), int(times.max(initial=NO_TIME)) + 1
        return Segment(start, end, [write_part(url, rows)])

    def write(task: int, batches: Batches) -> Outputs:
        written = {part: write_one(part, own) for part, own in grouped(batches, "part")}
        for part in np.flatnonzero(task_of_part == task).tolist():
            yield Result(written.get(part) or write_one(part, iter([])))

    if new_rows is None:
        written = engine.generate(tasks, lambda task: write(task, iter([])))
    else:
        by_part = _split_by_part(engine, new_rows, parts, task_of_part, route)
        written = engine.shuffle(by_part, ["task", "part"], tasks, write, include_empty=True)
    results: list[Segment] = engine.collect(written)
    return [
        Segment(
            min(each.start for each in pieces),
            max(each.end for each in pieces),
            [each.parts[0] for each in pieces],
        )
        for pieces in (results[parts.of_owner(number)] for number in range(len(specs)))
    ]


def _old_rows(
    url: str, spec: TimelineSpec, parts: list[Part], number: int, new_count: int
) -> list[pa.RecordBatch]:
    """Reads the old rows whose keys belong in part `number` of the `new_count` new parts."""
    first, end = number * len(parts) // new_count, -(-(number + 1) * len(parts) // new_count)
    overlapping = [spec.decode(map_part(url, part)) for part in parts[first:end]]
    if new_count <= len(parts):
        return overlapping
    return [
        rows.filter(part_of(rows["key"].to_numpy(), new_count) == number) for rows in overlapping
    ]


def _split_by_part(
    engine: Engine, new_rows: Frame, parts: KeyRanges, task_of_part: np.ndarray, route: Route | None
) -> Frame:
    """Repacks the rows by part. The number of parts was not known when they were first packed."""

    def repack(batches: Batches) -> Outputs:
        for batch in batches:
            alike: dict[tuple[int, bytes], list[pa.RecordBatch]] = {}
            for keys, rows in blobs.unpack_each([batch]):
                alike.setdefault((keys["lookup"], scales_of(rows)), []).append(rows)
            for (lookup, _), pieces in alike.items():
                rows = pa.concat_batches(pieces)
                hashes, times = (
                    each.to_numpy() for each in from_steps(rows.select(["key", "time"])).columns
                )
                timelines = route(lookup, times) if route else np.full(len(rows), lookup)
                targets = parts.of_keys(timelines, hashes)
                targets[timelines < 0] = -1
                if (np.diff(targets, prepend=0) < 0).any():
                    order = sort_order(targets)[np.count_nonzero(targets < 0) :]
                    rows, targets = rows.take(order), targets[order]
                if len(rows):
                    tasks = task_of_part[targets]
                    yield blobs.pack(rows, with_schema=True, task=tasks, part=targets)

    return engine.map(new_rows, repack, blobs.frame_schema("task", "part"))
