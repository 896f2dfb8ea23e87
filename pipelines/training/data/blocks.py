"""Shuffles a block's rows, and copies ranges of them from many blocks into a batch's arrays.

Arrow takes microseconds to slice and join each column of each range, with Python's lock held, and a
large batch has thousands. So native/gather.c does both, and takes no lock. With no compiler, Arrow
does the same.
"""

import abc
import ctypes
import functools
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from xdeepfm.model.native import build
from xdeepfm.pipelines.features.bags import Column, EncodedRows, column_of

SPARE_BYTES = 256  # for each column: its entry in the block's table, and its alignment
_capsule_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class ColumnTypes:
    """Caches what the loader needs of a schema, which is slow to ask for each block."""

    def __init__(self, schema: pa.Schema) -> None:
        self.lists = {field.name for field in schema if pa.types.is_list(field.type)}
        items = (f.type.value_type if f.name in self.lists else f.type for f in schema)
        self.dtypes = {
            name: np.dtype(item.to_pandas_dtype())
            for name, item in zip(schema.names, items, strict=True)
        }
        self.sizes = np.array([dtype.itemsize for dtype in self.dtypes.values()])
        places = {name: at for at, name in enumerate(self.dtypes)}
        self.places = functools.cache(lambda names: np.array([places[n] for n in names], np.int64))


class PackedBlock:
    """Holds some of a record batch's rows in one buffer, in a given order that repeats none."""

    def __init__(self, rows: pa.RecordBatch, order: np.ndarray, types: ColumnTypes) -> None:
        self.types, self.num_rows = types, len(order)
        size = rows.get_total_buffer_size() + SPARE_BYTES * len(types.sizes)
        self._memory = pa.allocate_buffer(size)  # Arrow's pool reuses pages that are mapped already
        self.address: int = self._memory.address
        _, exported = rows.__arrow_c_array__()
        source = _capsule_address(exported, b"arrow_array")
        _call("take", self.address, source, types.sizes, order, len(order))


Block: TypeAlias = PackedBlock | pa.RecordBatch


class RowRange(NamedTuple):
    """Names consecutive rows of a block."""

    block: Block
    start: int
    rows: int


class Rows(abc.ABC):
    """Holds encoded rows, whose columns can be copied end to end into the caller's arrays."""

    types: ColumnTypes
    count: int

    @abc.abstractmethod
    def count_values(self, names: tuple[str, ...]) -> list[int]:
        """Returns the number of values in each of these columns."""

    @abc.abstractmethod
    def copy_values(self, names: tuple[str, ...], out: np.ndarray) -> None:
        """Fills `out` with the values of these columns, which have its type."""

    @abc.abstractmethod
    def copy_lengths(self, names: tuple[str, ...], out: np.ndarray) -> None:
        """Fills the int32 array `out` with the length of each row's list in these columns."""

    def columns(self, names: Sequence[str]) -> EncodedRows:
        columns = {}
        for name, count in zip(names, self.count_values(tuple(names)), strict=True):
            values, lengths = np.empty(count, self.types.dtypes[name]), None
            self.copy_values((name,), values)
            if name in self.types.lists:
                lengths = np.empty(self.count, np.int32)
                self.copy_lengths((name,), lengths)
            columns[name] = Column(values, lengths)
        return EncodedRows(columns, self.count)


class PackedRows(Rows):
    def __init__(self, ranges: Sequence[RowRange]) -> None:
        self._ranges = ranges  # they keep the blocks' memory
        self._described = np.array([(block.address, start, rows) for block, start, rows in ranges])
        self.types, self.count = ranges[0].block.types, int(self._described[:, 2].sum())

    def count_values(self, names: tuple[str, ...]) -> list[int]:
        counts = np.empty(len(names), np.int64)
        self._fill("count_values", names, counts)
        return counts.tolist()

    def copy_values(self, names: tuple[str, ...], out: np.ndarray) -> None:
        self._fill("copy_values", names, out)

    def copy_lengths(self, names: tuple[str, ...], out: np.ndarray) -> None:
        self._fill("copy_lengths", names, out)

    def _fill(self, function: str, names: tuple[str, ...], out: np.ndarray) -> None:
        if names:
            places = self.types.places(names)
            _call(function, out, places, len(names), self._described, len(self._ranges))


class ArrowRows(Rows):
    def __init__(self, table: pa.RecordBatch) -> None:
        self._table, self.types, self.count = table, ColumnTypes(table.schema), len(table)

    def count_values(self, names: tuple[str, ...]) -> list[int]:
        return [len(column_of(self._table, name).values) for name in names]

    def copy_values(self, names: tuple[str, ...], out: np.ndarray) -> None:
        if names:
            np.concatenate([column_of(self._table, name).values for name in names], out=out)

    def copy_lengths(self, names: tuple[str, ...], out: np.ndarray) -> None:
        if names:
            np.concatenate([np.diff(self._table[name].offsets) for name in names], out=out)


def taken(rows: pa.RecordBatch, order: np.ndarray, types: ColumnTypes) -> Block:
    """Returns a block of these rows, which have just been read, in an order that repeats none."""
    return PackedBlock(rows, order, types) if build.library("gather") else rows.take(order)


def joined(ranges: Sequence[RowRange]) -> Rows:
    if isinstance(ranges[0].block, PackedBlock):
        return PackedRows(ranges)
    tables: list[pa.RecordBatch] = [span.block for span in ranges]
    parts = (table.slice(span.start, span.rows) for table, span in zip(tables, ranges, strict=True))
    return ArrowRows(pa.concat_batches(list(parts)))


def _call(name: str, *arguments: np.ndarray | int) -> None:
    """Calls a function of gather.c.

    Arrays must be contiguous, and of the types that it declares.
    """
    words = (each if isinstance(each, int) else each.ctypes.data for each in arguments)
    getattr(build.library("gather"), name)(*map(ctypes.c_long, words))
