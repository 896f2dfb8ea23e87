"""Keeps each state of a side table that has no `as_of`, as the rows that changed.

The first snapshot's rows have the time 0. A later row has the time of its snapshot, and a key that
was removed gets a row in which `present` is false.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xdeepfm.pipelines.artifacts.lookups import Snapshot
from xdeepfm.pipelines.features.cells import as_strings, is_list, to_lists, to_mask
from xdeepfm.pipelines.lookups.timelines import is_first

PRESENT = "present"  # a timeline from which no key has been removed has no such column
_INDEX_COLUMNS = ("key", "time", PRESENT)


@dataclass(frozen=True)
class SnapshotUpdate:
    """Where a new snapshot goes among a table's stored ones."""

    snapshots: list[Snapshot]  # the snapshots that are kept, including the new one
    start: int  # the time that the new snapshot's rows get
    end: int | None  # the start of the next snapshot, if the new one is not the newest

    @classmethod
    def of(
        cls, old: Sequence[Snapshot], new: Snapshot, is_dated: bool, since: int | None = None
    ) -> "SnapshotUpdate":
        """Places a new snapshot, and drops those that were replaced before `since`.

        Only a table whose URL or query has a date (`is_dated`) can be inserted before a later
        snapshot.
        """
        if old and not is_dated and old[-1].stamp == new.stamp:  # only the options have changed
            new = new._replace(seen=min(new.seen, old[-1].seen))
        earlier = [each for each in old if each.seen < new.seen]
        later = [each for each in old if each.seen > new.seen and is_dated]
        if since is not None:
            expired = sum(each.seen <= since for each in [*earlier, new][1:])
            earlier = earlier[expired:]
        start = new.seen if earlier else 0
        return cls([*earlier, new, *later], start, later[0].seen if later else None)

    def apply(
        self, table: pa.RecordBatch, parts: Sequence[pa.RecordBatch], numbers: Collection[str]
    ) -> pa.RecordBatch:
        """Merges the table's new rows with the stored parts into one timeline.

        All must be sorted by key. `numbers` names the columns that were parsed as numbers.
        """
        timeline = pa.concat_batches(list(map(_with_present, parts)))
        table, timeline = _with_same_columns(_with_present(table), timeline, numbers)
        times = timeline["time"].to_numpy()
        # Among rows with the same key and time, the one that comes last in this list wins.
        rows = [timeline.filter(times < self.start), _tombstones(timeline, self.start)]
        rows.append(_with_time(table, self.start))
        if self.end is not None:
            rows += [
                _tombstones(table, self.end),
                _with_time(timeline.filter(times <= self.end), self.end),
            ]
            rows.append(timeline.filter(times > self.end))

        merged = pa.concat_batches(rows)
        keys, times = merged["key"].to_numpy(), merged["time"].to_numpy()
        times = np.where(times <= self.snapshots[0].seen, 0, times)
        order = np.lexsort((times, keys))
        order = order[np.roll(is_first(keys[order], times[order]), -1)]
        return _drop_unchanged(_replace_columns(merged, time=pa.array(times)).take(order))


def present_keys(timeline: pa.RecordBatch) -> np.ndarray:
    """Returns the sorted keys of the newest snapshot."""
    keys = timeline["key"].to_numpy()
    is_last = np.roll(is_first(keys), -1)
    return keys[is_last & to_mask(_with_present(timeline)[PRESENT])]


def _with_present(rows: pa.RecordBatch) -> pa.RecordBatch:
    if PRESENT in rows.schema.names:
        return rows
    return rows.append_column(PRESENT, pa.repeat(True, len(rows)))


def _replace_columns(rows: pa.RecordBatch, **columns: pa.Array) -> pa.RecordBatch:
    return pa.record_batch(dict(zip(rows.schema.names, rows.columns, strict=True)) | columns)


def _with_time(rows: pa.RecordBatch, time: int) -> pa.RecordBatch:
    return _replace_columns(rows, time=pa.array(np.full(len(rows), time)))


def _tombstones(rows: pa.RecordBatch, time: int) -> pa.RecordBatch:
    """Returns a row for each key that marks it as removed from the given time on."""
    keys = np.unique(rows["key"].to_numpy())
    empty = pa.record_batch({field.name: pa.nulls(len(keys), field.type) for field in rows.schema})
    return _with_time(
        _replace_columns(empty, key=pa.array(keys), present=pa.repeat(False, len(keys))), time
    )


def _with_same_columns(
    table: pa.RecordBatch, timeline: pa.RecordBatch, numbers: Collection[str]
) -> tuple[pa.RecordBatch, pa.RecordBatch]:
    """Gives both batches the new table's columns, in types that can hold the values of both.

    If a column is new, or no type can hold both, its new values apply to all earlier times too.
    """
    positions = pc.index_in(timeline["key"], table["key"])
    positions = pc.if_else(timeline[PRESENT], positions, None)
    new, old = {}, {}
    for name, values in zip(table.schema.names, table.columns, strict=True):
        earlier = timeline[name] if name in timeline.schema.names else None
        if earlier is not None and pa.types.is_null(values.type):  # the table has dropped it
            values = pa.nulls(len(values), earlier.type)
        elif earlier is not None and earlier.type != values.type:
            if name in numbers or is_list(values) or is_list(earlier):
                earlier = None
            else:
                values, earlier = as_strings(values, name), as_strings(earlier, name)
        new[name], old[name] = values, values.take(positions) if earlier is None else earlier
    return pa.record_batch(new), pa.record_batch(old)


def _drop_unchanged(rows: pa.RecordBatch) -> pa.RecordBatch:
    """Drops each row that equals the previous row of its key."""
    is_new_key, present = is_first(rows["key"].to_numpy()), to_mask(rows[PRESENT])
    differs = is_first(present)
    for name in rows.schema.names:
        if name not in _INDEX_COLUMNS and len(rows):
            differs[1:] |= ~_are_equal(rows[name][1:], rows[name][:-1])
    rows = rows.filter(np.where(is_new_key, present, differs))
    return rows if rows[PRESENT].false_count else rows.drop_columns(PRESENT)


def _are_equal(first: pa.Array, second: pa.Array) -> np.ndarray:
    """Compares cells of any type. Two nulls are equal."""
    both_null = to_mask(first.is_null()) & to_mask(second.is_null())
    if pa.types.is_struct(first.type):
        members = map(_are_equal, first.flatten(), second.flatten())
        return np.logical_and.reduce([*members, np.ones(len(first), bool)])
    if not is_list(first):
        return both_null if both_null.all() else both_null | to_mask(pc.equal(first, second))
    equal = to_lists(first).lengths == to_lists(second).lengths
    left, right = to_lists(first.filter(equal)), to_lists(second.filter(equal))
    items_equal = _are_equal(left.items, right.items)
    if left.weights is not None:
        items_equal &= _are_equal(left.weights, right.weights)
    equal[np.flatnonzero(equal)[left.rows()[~items_equal]]] = False
    return equal
