"""Rows cross a shuffle in blobs, which the JVM moves without looking inside.

A blob is its columns' bytes, end to end. It has no header, since with thousands of shards it holds
only a few rows, and Arrow's own format would take more room than they do.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

BLOB_BYTES = 2**17  # about the most, since Spark bounds a batch by its rows and not by their size
BLOB_COLUMNS = "rows int, blob binary"
_LENGTH = np.dtype(np.int32)


def batch_blobs(features: int) -> int:
    """That Spark hands to a task at a time. Each column has a fixed cost in each batch."""
    return max(64, features // 4)


def pack(rows: pa.RecordBatch, by: Sequence[str] = ()) -> pa.RecordBatch:
    """The columns `by`, which the rows are sorted by, and then `BLOB_COLUMNS`.

    The other columns hold numbers, lists of numbers or text, and no nulls.
    """
    parts = [part for column in rows.drop_columns(by).columns for part in _parts(column)]
    before = np.zeros(len(rows) + 1, np.int64)  # the bytes of all earlier rows
    for values, offsets in parts:
        if offsets is not None:
            before += (offsets - offsets[0]) * np.int64(values.itemsize)
    width = sum(values.itemsize for values, offsets in parts if offsets is None)
    before += np.arange(len(rows) + 1) * width

    is_start = np.diff(before[:-1] // BLOB_BYTES, prepend=-1) != 0
    for name in by:
        is_start[1:] |= np.diff(rows[name].to_numpy()) != 0
    bounds = np.append(np.flatnonzero(is_start), len(rows))
    cut = [
        _binary(
            values, (bounds if offsets is None else offsets[bounds]) * np.int64(values.itemsize)
        )
        for values, offsets in parts
    ]
    blobs = pc.binary_join_element_wise(*cut, pa.scalar(b"", pa.large_binary()))
    columns = {name: rows[name].take(bounds[:-1]) for name in by}
    counts = np.diff(bounds).astype(np.int32)
    return pa.record_batch({**columns, "rows": counts, "blob": blobs.cast(pa.binary())})


def unpack(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """The rows in a batch's blobs. A row of the batch that has no blob is passed over."""
    batch = batch.filter(batch["blob"].is_valid()) if batch["blob"].null_count else batch
    if not len(batch):
        return pa.RecordBatch.from_pylist([], schema)
    counts = batch["rows"].to_numpy().astype(np.int64)
    content, starts = _bytes_and_offsets(batch["blob"].cast(pa.large_binary()), np.int64)
    cursor, every_other = starts[:-1].copy(), pa.array(2 * np.arange(len(batch)))

    def take(items: np.ndarray, dtype: np.dtype[np.generic]) -> np.ndarray:
        """The next so many items of each blob."""
        ends = cursor + items * dtype.itemsize
        taken = _binary(content, np.stack([cursor, ends], 1).ravel()).take(every_other)
        cursor[:] = ends
        return np.frombuffer(taken.buffers()[2], dtype, int(items.sum()))

    columns = []
    for column in schema.types:
        if pa.types.is_primitive(column):
            columns.append(pa.array(take(counts, np.dtype(column.to_pandas_dtype()))))
            continue
        offsets = np.append(0, np.cumsum(take(counts, _LENGTH))).astype(np.int32)
        items = np.diff(offsets[np.append(0, np.cumsum(counts))]).astype(np.int64)
        if pa.types.is_string(column):
            buffers = map(pa.py_buffer, (offsets, take(items, np.dtype(np.uint8))))
            columns.append(pa.StringArray.from_buffers(len(offsets) - 1, *buffers))
        else:
            values = take(items, np.dtype(column.value_type.to_pandas_dtype()))
            columns.append(pa.ListArray.from_arrays(offsets, values))
    return pa.record_batch(columns, schema)


def unpack_all(batches: Iterable[pa.RecordBatch], schema: pa.Schema) -> pa.Table:
    return pa.Table.from_batches([unpack(batch, schema) for batch in batches], schema)


def _parts(column: pa.Array) -> list[tuple[np.ndarray, np.ndarray | None]]:
    """Each is some items, and the offsets of the rows' items unless every row has one."""
    if pa.types.is_primitive(column.type):
        return [(column.to_numpy(), None)]
    if pa.types.is_string(column.type):
        items, offsets = _bytes_and_offsets(column, np.int32)
    else:
        items, offsets = column.values.to_numpy(), column.offsets.to_numpy()
    return [(np.diff(offsets), None), (items, offsets)]


def _bytes_and_offsets(
    column: pa.Array, offset_type: type[np.integer]
) -> tuple[np.ndarray, np.ndarray]:
    _, offsets, content = column.buffers()
    own = np.frombuffer(offsets, offset_type)[column.offset : column.offset + len(column) + 1]
    return np.frombuffer(content or b"", np.uint8), own


def _binary(content: np.ndarray, offsets: np.ndarray) -> pa.Array:
    buffers = [None, pa.py_buffer(offsets.astype(np.int64)), pa.py_buffer(content)]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)
