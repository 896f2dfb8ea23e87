"""The engine interface: map, shuffle and collect over Arrow record batches.

A job is a few steps, and each step runs one function as many tasks. A task yields record batches,
which form the step's `Frame` and stay on the workers, and `Result`s, which go to the driver. Code
that is written against `Engine` runs unchanged on Spark and in this process.

A task reports bad input by raising `UserError`. The driver raises it again, with the same message
and exit status, but as one of `configs.errors.ERRORS` and not as its own subclass.
"""

import itertools
import math
import posixpath
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from xdeepfm.configs.errors import UserError
from xdeepfm.pipelines import storage

T = TypeVar("T")
NO_COLUMNS = pa.schema([])
MIN_OVERHEAD_MB = 384  # Spark's minimum, which holds a Python worker for a few features
_FEW_FEATURES = 40
_MEMORY_PER_BATCH_BYTE = 32  # a worker's peak memory, as a multiple of the bytes that it reads


@dataclass(frozen=True)
class Result:
    """A small, picklable value that a task sends to the driver."""

    value: Any


Batches = Iterator[pa.RecordBatch]
Outputs = Iterable[pa.RecordBatch | Result]


class Frame(ABC):
    """The output of a step. Only the engine that made it can read it."""

    @abstractmethod
    def having(self, column: str, columns: Sequence[str]) -> "Frame":
        """Returns the given columns of the rows in which `column` is not null."""

    @abstractmethod
    def union(self, other: "Frame") -> "Frame":
        """Returns the rows of both frames. A column that one frame lacks is null in its rows."""


class Engine(ABC):
    """Runs the steps of a job.

    A step may run as soon as it is defined, or each time that a later step needs its rows, so a
    frame that is used twice must be `cached`. Each batch that a task yields is conformed to the
    step's `schema`, so one step can yield several kinds of rows.
    """

    @abstractmethod
    def generate(
        self, count: int, task: Callable[[int], Outputs], schema: pa.Schema = NO_COLUMNS
    ) -> Frame:
        """Runs `task(0)` to `task(count - 1)`."""

    @abstractmethod
    def map(
        self, frame: Frame, task: Callable[[Batches], Outputs], schema: pa.Schema = NO_COLUMNS
    ) -> Frame:
        """Runs the task on each partition of a frame, as the engine has cut it."""

    @abstractmethod
    def shuffle(
        self,
        frame: Frame,
        by: Sequence[str],
        groups: int,
        task: Callable[[int, Batches], Outputs],
        schema: pa.Schema = NO_COLUMNS,
        include_empty: bool = False,
    ) -> Frame:
        """Runs `task(group, batches)` for each value of the column `by[0]`, from 0 to `groups - 1`.

        A group's rows are sorted by the other columns of `by`, which hold integers, with nulls
        first. Ties come in any order. A group with no rows is skipped, unless `include_empty`.
        """

    @abstractmethod
    def collect(self, frame: Frame) -> list[Any]:
        """Returns the values of a step's `Result`s, in the order of its tasks.

        If tasks met bad input, this raises the error of the first of them.
        """

    @abstractmethod
    def cached(self, frame: Frame) -> AbstractContextManager[Frame]:
        """Runs a step now, and keeps its rows and results until the block ends."""

    @abstractmethod
    def batch_rows(self, rows: int) -> AbstractContextManager[None]:
        """Limits the rows of each batch that is handed to a task, for the steps in the block."""

    def call(self, count: int, function: Callable[[int], T]) -> list[T]:
        """Returns `function(0)` to `function(count - 1)`, each computed in a task of its own."""
        return self.collect(self.generate(count, lambda number: [Result(function(number))]))


def conformed(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """Returns the schema's columns of a batch, with nulls for those that the batch lacks."""
    if batch.schema.equals(schema):
        return batch
    names = set(batch.schema.names)
    columns = [
        batch[field.name].cast(field.type)
        if field.name in names
        else pa.nulls(len(batch), field.type)
        for field in schema
    ]
    return pa.record_batch(columns, schema)


def grouped(batches: Iterable[pa.RecordBatch], column: str) -> Iterator[tuple[int, Batches]]:
    """Yields each value of a sorted integer column, with a stream of the rows that have it."""

    def slices() -> Iterator[tuple[int, pa.RecordBatch]]:
        for batch in batches:
            values = batch[column].to_numpy()
            starts = [0, *(np.flatnonzero(np.diff(values)) + 1)] if len(values) else []
            for start, stop in itertools.pairwise([*starts, len(values)]):
                yield int(values[start]), batch.slice(start, stop - start)

    for value, group in itertools.groupby(slices(), key=lambda pair: pair[0]):
        yield value, (batch for _, batch in group)


def task_ranges(partitions: int) -> list[range]:
    """Deals input partitions to the tasks of a step that has little work for each.

    A shuffle has a block for each pair of tasks, so the tasks grow in size as well as in number.
    """
    size = max(1, math.isqrt(partitions) // 2)
    return [range(first, min(first + size, partitions)) for first in range(0, partitions, size)]


def one_row(**values: object) -> pa.RecordBatch:
    return pa.record_batch({name: pa.array([value]) for name, value in values.items()})


def read_batch_bytes(features: int) -> int:
    """Returns how many bytes of a log a task reads at once, which decides a worker's memory.

    Each feature has a fixed cost in each batch, so many features need large batches.
    """
    return min(2**25, max(2**21, features * 80_000))


def worker_megabytes(features: int) -> int:
    """Returns the memory that one of Spark's Python workers needs."""
    excess = max(0, read_batch_bytes(features) - read_batch_bytes(_FEW_FEATURES))
    return MIN_OVERHEAD_MB + _MEMORY_PER_BATCH_BYTE * excess // 2**20


def check_visible(folder: str, paths: Iterable[str]) -> None:
    """Checks that the driver can see the files that tasks have written in a folder."""
    for subfolder, files in itertools.groupby(sorted(paths), posixpath.dirname):
        visible = storage.names(storage.join(folder, subfolder))
        if not set(map(posixpath.basename, files)) <= set(visible):
            raise not_shared_error(folder)


def not_shared_error(folder: str) -> UserError:
    return UserError(
        f"Spark's driver and its executors do not see the same files at {folder}. Choose a place "
        "that they all share, such as an s3:// or hdfs:// URL, or a network disk."
    )
