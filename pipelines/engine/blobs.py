"""Packs rows into binary blobs, which the JVM moves across a shuffle without looking inside.

By default a blob is its columns' bytes, end to end. It has no header, since with thousands of
shards a blob holds only a few rows, and Arrow's header would cost more than they do. Rows of any
other types, and rows whose schema the receiver does not know, are packed `with_schema`.
"""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

BLOB_BYTES = 2**17  # roughly the largest blob. Spark limits a batch by its rows, not by its size
_LENGTH_TYPE, _BYTE = np.dtype(np.int32), np.dtype(np.uint8)
# The items of one part of a column, and each row's offset in them unless every row has one item.
_Buffer = tuple[np.ndarray, np.ndarray | None]


def frame_schema(*keys: str) -> pa.Schema:
    """Returns the schema of a frame of blobs that have these integer keys."""
    return pa.schema({**dict.fromkeys([*keys, "rows"], pa.int32()), "blob": pa.binary()})


def pack(
    rows: pa.RecordBatch, *, with_schema: bool = False, start: int = 0, **keys: np.ndarray | int
) -> pa.RecordBatch:
    """Returns a row for each blob, with the keys and the columns `start`, `rows` and `blob`.

    A key is one number, or a number for each row. A new blob begins wherever a key changes, so the
    rows should be sorted by their keys. `start` is the position of a blob's first row, by which a
    shuffle can keep the order. Unless `with_schema` is set, the columns must hold numbers, lists of
    numbers, strings or bytes of a fixed length, and no nulls.
    """
    key_columns = {name: np.broadcast_to(key, len(rows)) for name, key in keys.items()}
    if with_schema:
        is_first = np.zeros(len(rows), bool)
        is_first[:: BLOB_BYTES * len(rows) // max(1, rows.nbytes) + 1] = True
        bounds = _blob_bounds(is_first, keys.values())
        streams = [ipc_stream(rows[first:stop]) for first, stop in itertools.pairwise(bounds)]
        blobs = pa.array(streams, pa.binary())
    else:
        buffers = [buffer for column in rows.columns for buffer in buffers_of(column)]
        is_first = np.diff(_sizes_before(buffers, len(rows)) // BLOB_BYTES, prepend=-1) != 0
        bounds = _blob_bounds(is_first, keys.values())
        blobs = _joined(buffers, bounds)
    numbers = {name: key[bounds[:-1]] for name, key in key_columns.items()}
    numbers |= {"start": start + bounds[:-1], "rows": np.diff(bounds)}
    columns = {name: values.astype(np.int32) for name, values in numbers.items()}
    return pa.record_batch({**columns, "blob": blobs})


def replaced(blobs: pa.RecordBatch, rows: pa.RecordBatch) -> pa.RecordBatch:
    """Packs rows in the place of some blobs, of which only the keys and `rows` are given."""
    buffers = [buffer for column in rows.columns for buffer in buffers_of(column)]
    bounds = np.append(0, np.cumsum(blobs["rows"].to_numpy()))
    return blobs.append_column("blob", _joined(buffers, bounds))


def unpack(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """Returns the rows in a batch's blobs. Rows of the batch that have no blob are skipped."""
    batch = batch.filter(batch["blob"].is_valid()) if batch["blob"].null_count else batch
    if not len(batch):
        return pa.RecordBatch.from_pylist([], schema)
    counts = batch["rows"].to_numpy().astype(np.int64)
    content, starts = _bytes_and_offsets(batch["blob"].cast(pa.large_binary()), np.int64)
    cursors, every_other = starts[:-1].copy(), pa.array(2 * np.arange(len(batch)))

    def read(items: np.ndarray, dtype: np.dtype[np.generic]) -> np.ndarray:
        """Reads the next `items[i]` items of each blob `i`, into one array."""
        ends = cursors + items * dtype.itemsize
        taken = _binary_array(content, np.stack([cursors, ends], 1).ravel()).take(every_other)
        cursors[:] = ends
        return np.frombuffer(taken.buffers()[2], dtype, int(items.sum()))

    columns = []
    for column_type in schema.types:
        if pa.types.is_primitive(column_type):
            columns.append(pa.array(read(counts, np.dtype(column_type.to_pandas_dtype()))))
            continue
        if pa.types.is_fixed_size_binary(column_type):
            buffers = [None, pa.py_buffer(read(counts * column_type.byte_width, _BYTE))]
            columns.append(pa.Array.from_buffers(column_type, int(counts.sum()), buffers))
            continue
        offsets = to_offsets(read(counts, _LENGTH_TYPE))
        items = np.diff(offsets[np.append(0, np.cumsum(counts))]).astype(np.int64)
        if pa.types.is_string(column_type):
            columns.append(strings_of(offsets, read(items, _BYTE)))
        else:
            values = read(items, np.dtype(column_type.value_type.to_pandas_dtype()))
            columns.append(pa.ListArray.from_arrays(offsets, values))
    return pa.record_batch(columns, schema)


def unpack_all(batches: Iterable[pa.RecordBatch], schema: pa.Schema) -> pa.Table:
    return pa.Table.from_batches([unpack(batch, schema) for batch in batches], schema)


def unpack_each(
    batches: Iterable[pa.RecordBatch],
) -> Iterator[tuple[dict[str, int], pa.RecordBatch]]:
    """Yields the keys and the rows of each blob that was packed `with_schema`."""
    for batch in batches:
        for keys in batch.to_pylist():
            keys.pop("rows", None)
            if (blob := keys.pop("blob")) is not None:
                yield keys, pa.ipc.open_stream(blob).read_next_batch()


def to_offsets(lengths: np.ndarray) -> np.ndarray:
    offsets = np.zeros(len(lengths) + 1, np.int32)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def strings_of(offsets: np.ndarray, content: np.ndarray) -> pa.Array:
    return pa.StringArray.from_buffers(len(offsets) - 1, *map(pa.py_buffer, (offsets, content)))


def _blob_bounds(is_first: np.ndarray, keys: Iterable[np.ndarray | int]) -> np.ndarray:
    """Returns the first row of each blob, and then the number of rows."""
    for key in keys:
        if isinstance(key, np.ndarray):
            is_first[1:] |= key[1:] != key[:-1]
    return np.append(np.flatnonzero(is_first), len(is_first))


def ipc_stream(rows: pa.RecordBatch) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, rows.schema) as writer:
        writer.write_batch(rows)
    return sink.getvalue().to_pybytes()


def buffers_of(column: pa.Array) -> list[_Buffer]:
    """Returns a column's values, which for strings and lists follow their lengths."""
    if pa.types.is_primitive(column.type):
        return [(column.to_numpy(), None)]
    if pa.types.is_fixed_size_binary(column.type):
        size, content = column.type.byte_width, column.buffers()[1] or b""
        return [(np.frombuffer(content, f"V{size}", len(column), column.offset * size), None)]
    if pa.types.is_string(column.type):
        items, offsets = _bytes_and_offsets(column, np.int32)
    else:
        items, offsets = column.values.to_numpy(), column.offsets.to_numpy()
    return [(np.diff(offsets), None), (items, offsets)]


def _sizes_before(buffers: list[_Buffer], rows: int) -> np.ndarray:
    """Returns, for each row, the bytes of all earlier rows."""
    sizes = np.arange(rows) * sum(items.itemsize for items, offsets in buffers if offsets is None)
    for items, offsets in buffers:
        if offsets is not None:
            sizes += (offsets[:-1] - offsets[0]) * np.int64(items.itemsize)
    return sizes


def _joined(buffers: list[_Buffer], bounds: np.ndarray) -> pa.Array:
    """Cuts each buffer at the blobs' bounds, and joins the pieces of each blob."""
    pieces = []
    for items, offsets in buffers:
        item_bounds = bounds if offsets is None else offsets[bounds]
        pieces.append(_binary_array(items, item_bounds * np.int64(items.itemsize)))
    blobs = pc.binary_join_element_wise(*pieces, pa.scalar(b"", pa.large_binary()))
    return blobs.cast(pa.binary())


def _bytes_and_offsets(
    column: pa.Array, offset_type: type[np.integer]
) -> tuple[np.ndarray, np.ndarray]:
    _, offsets, content = column.buffers()
    own = np.frombuffer(offsets, offset_type)[column.offset : column.offset + len(column) + 1]
    return np.frombuffer(content or b"", np.uint8), own


def _binary_array(content: np.ndarray, offsets: np.ndarray) -> pa.Array:
    buffers = [None, pa.py_buffer(offsets.astype(np.int64)), pa.py_buffer(content.view(_BYTE))]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)
