"""Shuffles a block's rows, and joins runs of them from many blocks into a batch.

Arrow takes microseconds to slice and join each column of each run, and a large batch has thousands.
So a block is kept as plain addresses, for native/gather.c. With no compiler, Arrow does the same.
"""

import ctypes
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from xdeepfm.model.native import build
from xdeepfm.pipelines.features import bags
from xdeepfm.pipelines.io.readers.records import Array

ALIGNMENT = 64  # bytes, and more than gather.c needs to spare after a column
OFFSET_BYTES = 4


@dataclass
class Packed:
    """Columns of numbers, or of lists of numbers, with no nulls."""

    schema: pa.Schema
    names: tuple[str, ...]  # as in the schema, which is slow to list them
    sizes: Array  # by column: the bytes of a value
    addresses: Array  # (columns, 2): of the values, and of a list's offsets or else 0
    rows: int
    memory: Any  # which the addresses point into

    def __post_init__(self) -> None:
        self.address = self.addresses.ctypes.data

    def __len__(self) -> int:
        return self.rows

    @classmethod
    def of(cls, rows: pa.RecordBatch) -> "Packed":
        """Of rows that have just been read, and so are no slice."""
        found = []
        for column in rows.columns:
            buffers, is_list = column.buffers(), isinstance(column, pa.ListArray)
            size = (column.type.value_type if is_list else column.type).byte_width
            values = buffers[-1].address if buffers[-1] else 0
            found.append((size, values, buffers[1].address if is_list else 0))
        table = np.array(found, np.int64)
        sizes, addresses = table[:, 0].copy(), table[:, 1:].copy()
        return cls(rows.schema, tuple(rows.schema.names), sizes, addresses, len(rows), rows)

    def empty(self, rows: int, values: Array) -> "Packed":
        """With the same columns, and room for so many values in each."""
        is_list = self.addresses[:, 1] != 0
        needed = np.stack([values * self.sizes, is_list * (rows + 1) * OFFSET_BYTES], 1)
        given = (needed // ALIGNMENT + 2) * ALIGNMENT
        memory = pa.py_buffer(np.empty(given.sum(), np.uint8))
        addresses = memory.address + given.cumsum().reshape(-1, 2) - given
        addresses[:, 1] *= is_list
        return Packed(self.schema, self.names, self.sizes, addresses, rows, memory)

    def to_arrow(self, names: Sequence[str]) -> pa.RecordBatch:
        """Of rows that `empty` made room for."""
        counts, columns = _count_values(_described([Run(self, 0, self.rows)]), self), {}
        for name in names:
            at = self.names.index(name)
            kind, (values, offsets) = (
                self.schema.field(at).type,
                self.addresses[at] - self.memory.address,
            )
            item = kind.value_type if offsets >= 0 else kind
            column = pa.Array.from_buffers(item, counts[at], [None, self.memory.slice(values)], 0)
            if offsets >= 0:
                buffers = [None, self.memory.slice(offsets)]
                column = pa.Array.from_buffers(kind, self.rows, buffers, 0, children=[column])
            columns[name] = column
        return pa.record_batch(columns)


Block: TypeAlias = Packed | pa.RecordBatch


class Run(NamedTuple):
    """Some rows of a block that follow one another."""

    block: Block
    start: int
    rows: int

    def to_arrow(self, names: Sequence[str] | None = None) -> pa.RecordBatch:
        """With those of the named columns that there are, or with all."""
        own = self.block.names if isinstance(self.block, Packed) else self.block.schema.names
        chosen = own if names is None else [name for name in names if name in own]
        whole = (
            self.block.to_arrow(chosen)
            if isinstance(self.block, Packed)
            else self.block.select(chosen)
        )
        return whole.slice(self.start, self.rows)


def taken(rows: pa.RecordBatch, order: Array) -> Block:
    """`order` names no row twice."""
    if build.library("gather") is None:
        return rows.take(order)
    block = Packed.of(rows)
    out = block.empty(len(order), _count_values(_described([Run(block, 0, len(rows))]), block))
    _call(
        "take",
        out.addresses,
        out.sizes,
        len(out.sizes),
        block.addresses,
        len(rows),
        order,
        len(order),
    )
    return out


def joined(runs: Sequence[Run]) -> Block:
    first = runs[0].block
    if not isinstance(first, Packed):
        return pa.concat_batches([run.block.slice(run.start, run.rows) for run in runs])  # type: ignore[union-attr]
    described = _described(runs)
    out = first.empty(int(described[:, 2].sum()), _count_values(described, first))
    _call("join", out.addresses, out.sizes, len(out.sizes), described, len(runs))
    return out


def bags_of(run: Run, fields: Sequence[str]) -> bags.Bags:
    block = run.block
    if not isinstance(block, Packed):
        return bags.bags_of(run.to_arrow(), fields)
    columns, described = _columns_of(tuple(fields), block.names), _described([run])
    count = _count_values(described, block)[columns[:, 0]].sum()
    ids, weights = np.empty(count, np.int64), np.empty(count, np.float32)
    lengths = np.empty((len(fields), run.rows), np.int32)
    _call("bags", ids, weights, lengths, columns, len(fields), described)
    return bags.Bags(ids, weights, lengths)


@functools.lru_cache(8)
def _columns_of(fields: tuple[str, ...], names: tuple[str, ...]) -> Array:
    places = {name: at for at, name in enumerate(names)}
    found = [(places[f"{bags.IDS}:{n}"], places.get(f"{bags.WEIGHTS}:{n}", -1)) for n in fields]
    return np.array(found, np.int64).reshape(-1, 2)


def _described(runs: Sequence[Run]) -> Array:
    return np.array([(block.address, start, rows) for block, start, rows in runs], np.int64)


def _count_values(runs: Array, like: Packed) -> Array:
    counts = np.zeros(len(like.sizes), np.int64)
    _call("count_values", counts, len(counts), runs, len(runs))
    return counts


def _call(name: str, *arguments: Array | int) -> None:
    """Arrays are contiguous, and of the types that gather.c declares."""
    words = (each if isinstance(each, int) else each.ctypes.data for each in arguments)
    getattr(build.library("gather"), name)(*map(ctypes.c_long, words))
