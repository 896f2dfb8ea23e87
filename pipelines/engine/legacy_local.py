"""Runs a small build's tasks in this process, since Spark would take longer to start than they do.

The tasks are the same, and so is the dataset. A frame is an Arrow table.
"""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xdeepfm.pipelines.engine.legacy import SQL_TYPES, Batches, Engine, Schema, grouped

MOST_FILE_BYTES = 2**24
MOST_FRAME_BYTES = 2**27
BATCH_ROWS = 64  # as Spark hands blobs to a task


class TooLargeError(Exception):
    """Small files may hold many values. Spark then takes over."""


class LocalEngine(Engine):
    def __init__(self) -> None:
        super().__init__(cast(Any, None), {})

    def for_each(self, count: int, task: Callable[[int], Batches], schema: Schema) -> pa.Table:
        return _frame((batch for number in range(count) for batch in task(number)), schema)

    def for_each_group(
        self,
        frame: pa.Table,
        columns: list[str],
        groups: int,
        task: Callable[[int, Batches], Batches],
        schema: str,
    ) -> pa.Table:
        in_groups = grouped(_batches(_sorted(frame, columns)), columns[0])
        return _frame((batch for group in in_groups for batch in task(*group)), schema)

    def map(self, frame: pa.Table, task: Callable[[Batches], Batches], schema: Schema) -> pa.Table:
        return _frame(task(_batches(frame)), schema)

    def options(
        self, values: Mapping[str, str], configured: Mapping[str, str]
    ) -> AbstractContextManager[None]:
        return contextlib.nullcontext()

    def cached(self, frame: pa.Table) -> AbstractContextManager[pa.Table]:
        return contextlib.nullcontext(frame)

    def having(self, frame: pa.Table, column: str, kept: Sequence[str]) -> pa.Table:
        return frame.select(kept).filter(frame[column].is_valid())

    def union(self, first: pa.Table, second: pa.Table) -> pa.Table:
        return pa.concat_tables([first, second], promote_options="default")

    def collect(self, frame: pa.Table) -> list[tuple[Any, ...]]:
        return [tuple(row.values()) for row in frame.to_pylist()]

    def numbered(self, count: int, column: str, **constants: int) -> pa.Table:
        others = {name: np.full(count, value, np.int32) for name, value in constants.items()}
        return pa.table({column: np.arange(count, dtype=np.int32), **others})

    def with_quotient(self, frame: pa.Table, name: str, column: str, divisor: int) -> pa.Table:
        return frame.append_column(name, pc.divide(frame[column], divisor))

    def sum_before(
        self, frame: pa.Table, column: str, by: str, order: Sequence[str], groups: int
    ) -> pa.Table:
        frame = _sorted(frame, [by, *order])
        values, keys = frame[column].to_numpy(), frame[by].to_numpy()
        before = np.cumsum(values) - values
        before -= before[np.searchsorted(keys, keys)]
        return frame.drop_columns(column).append_column(column, pa.array(before))


def _sorted(frame: pa.Table, columns: Sequence[str]) -> pa.Table:
    """As in Spark, nulls come first."""
    keys = [frame[name].cast(pa.int64()).fill_null(-(2**63)).to_numpy() for name in columns]
    return frame.take(np.lexsort(keys[::-1]))


def _batches(frame: pa.Table) -> Batches:
    return (batch for batch in frame.to_batches(BATCH_ROWS) if len(batch))


def _frame(batches: Iterable[pa.RecordBatch], schema: Schema) -> pa.Table:
    types = {word: kind for kind, word in SQL_TYPES.items()}
    columns = (column.split() for column in str(schema).split(", "))
    wanted, held, size = pa.schema([(name, types[word]) for name, word in columns]), [], 0
    for batch in batches:
        held.append(batch.rename_columns(wanted.names).cast(wanted))
        if (size := size + batch.nbytes) > MOST_FRAME_BYTES:
            raise TooLargeError
    return pa.Table.from_batches(held, wanted)
