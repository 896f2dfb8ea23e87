"""A vocabulary's entries, as they cross shuffles: a value, its count, and who asks for its id."""

import numpy as np
import pyarrow as pa

NO_ID = 0
OWED_ID = 1  # it gets an id whatever its count, as with a pretrained vector. Real ids are larger
NO_PARTITION = -1  # for an entry of the parent's vocabulary
# A span is some runs of a partition's rows, and goes by the number of its first. `idle` is the days
# since the value was last seen.
ENTRY = pa.schema({
    "table": pa.int32(), "key": pa.int64(), "value": pa.string(), "count": pa.int64(),
    "id": pa.int32(), "partition": pa.int32(), "span": pa.int32(), "idle": pa.int32(),
})  # fmt: skip
COUNTED = pa.schema([ENTRY.field(name) for name in ("table", "key", "count", "id")])


def of(
    table: np.ndarray,
    key: np.ndarray,
    value: pa.Array,
    count: np.ndarray,
    ids: np.ndarray | int = NO_ID,
    partition: int = NO_PARTITION,
    span: int = 0,
    idle: np.ndarray | int = 0,
) -> pa.RecordBatch:
    rest = [np.full(len(key), each, np.int32) for each in (ids, partition, span, idle)]
    return pa.record_batch([table, key, value, count, *rest], ENTRY)


def add_up(entries: pa.Table) -> tuple[pa.RecordBatch, np.ndarray]:
    """One entry for each value, in the order of the keys, and each given entry's place there.

    The entries have the columns of `ENTRY` or of `COUNTED`. Values of one table whose 64-bit keys
    collide are one value, as they are to any lookup.
    """
    if not len(entries):
        return pa.RecordBatch.from_pylist([], entries.schema), np.zeros(0, np.int64)
    keys, tables = entries["key"].to_numpy(), entries["table"].to_numpy()
    order = np.argsort(keys)
    is_start = np.append(True, np.diff(keys[order]) != 0)
    if np.diff(tables[order])[~is_start[1:]].any():  # two tables share a key
        order = np.lexsort((tables, keys))
        is_start[1:] |= np.diff(tables[order]) != 0
    starts = np.flatnonzero(is_start)
    places = np.empty(len(order), np.int64)
    places[order] = np.cumsum(is_start) - 1

    columns = {
        "count": np.add.reduceat(entries["count"].to_numpy()[order], starts),
        "id": np.maximum.reduceat(entries["id"].to_numpy()[order], starts),
    }
    if "idle" in entries.column_names:
        columns["idle"] = np.minimum.reduceat(entries["idle"].to_numpy()[order], starts)
    first = pa.array(order[starts])
    for name in set(entries.column_names) - columns.keys():
        columns[name] = entries[name].take(first).combine_chunks()
    return pa.record_batch([columns[name] for name in entries.column_names], entries.schema), places
