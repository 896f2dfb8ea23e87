"""Sorts rows into timelines and writes them, with one task for each range of keys."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from xdeepfm.pipelines.artifacts.lookups import Part, map_part, write_part
from xdeepfm.pipelines.engine import blobs
from xdeepfm.pipelines.engine.base import Batches, Engine, Frame, Outputs, Result
from xdeepfm.pipelines.lookups.timelines import part_of

PART_BYTES = 2**24  # the rows of one part, which a task holds several times over as it sorts them
NEW_ROWS = blobs.frame_schema("lookup")  # the schema of the frame that `write_timelines` takes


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
    """How to make one timeline from new rows and from the parts that it replaces."""

    schema: pa.Schema  # the schema of the new rows
    new_bytes: int
    # Makes one part from the new rows and the old rows of a range of keys.
    build: Callable[[pa.RecordBatch, list[pa.RecordBatch]], pa.RecordBatch]
    old_parts: list[Part] = field(default_factory=list)
    # Converts an old part to the rows that `build` takes.
    decode: Callable[[pa.RecordBatch], pa.RecordBatch] = lambda part: part


def pack_new_rows(rows: pa.RecordBatch, lookup: int) -> pa.RecordBatch:
    """Packs rows for the timeline at position `lookup` among those of `write_timelines`."""
    return blobs.pack(rows, with_schema=True, lookup=lookup)


def write_timelines(
    engine: Engine, url: str, specs: Sequence[TimelineSpec], new_rows: Frame | None
) -> list[list[Part]]:
    """Writes new files in the folder of lookups at `url`, and returns each timeline's parts."""
    sizes = [spec.new_bytes + sum(part.size for part in spec.old_parts) for spec in specs]
    tasks = TaskRanges([power_of_two_above(size / PART_BYTES) for size in sizes])

    def write(task: int, batches: Batches) -> Outputs:
        lookup, number = tasks.locate(task)
        spec = specs[lookup]
        new = [pa.RecordBatch.from_pylist([], spec.schema)]
        new += [rows for _, rows in blobs.unpack_each(batches)]
        old = _old_rows(url, spec, number, tasks.counts[lookup])
        yield Result(write_part(url, spec.build(pa.concat_batches(new), old)))

    if new_rows is None:
        written = engine.generate(tasks.total, lambda task: write(task, iter([])))
    elif tasks.total == len(specs):  # each timeline has one part, so its number is the task's
        written = engine.shuffle(new_rows, ["lookup"], tasks.total, write, include_empty=True)
    else:
        by_task = _split_by_key(engine, new_rows, tasks)
        written = engine.shuffle(by_task, ["task"], tasks.total, write, include_empty=True)
    parts = engine.collect(written)
    return [parts[tasks.of_lookup(lookup)] for lookup in range(len(specs))]


def _old_rows(url: str, spec: TimelineSpec, number: int, new_count: int) -> list[pa.RecordBatch]:
    """Reads the old rows whose keys belong in part `number` of the `new_count` new parts."""
    old_count = len(spec.old_parts)
    first, end = number * old_count // new_count, -(-(number + 1) * old_count // new_count)
    overlapping = (spec.decode(map_part(url, part)) for part in spec.old_parts[first:end])
    return [
        rows.filter(part_of(rows["key"].to_numpy(), new_count) == number) for rows in overlapping
    ]


def _split_by_key(engine: Engine, new_rows: Frame, tasks: TaskRanges) -> Frame:
    """Repacks the rows by task. The number of tasks was not known when they were first packed."""

    def repack(batches: Batches) -> Outputs:
        for batch in batches:
            by_lookup: dict[int, list[pa.RecordBatch]] = {}
            for keys, rows in blobs.unpack_each([batch]):
                by_lookup.setdefault(keys["lookup"], []).append(rows)
            for lookup, pieces in by_lookup.items():
                rows = pa.concat_batches(pieces)
                targets = tasks.of_keys(lookup, rows["key"].to_numpy())
                order = np.argsort(targets, kind="stable")
                yield blobs.pack(rows.take(order), with_schema=True, task=targets[order])

    return engine.map(new_rows, repack, blobs.frame_schema("task"))
