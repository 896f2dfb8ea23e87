"""Arrow functions as steps of a Spark job.

Only DataFrame calls that Spark 3.5 and Spark Connect have are used, here and in the steps.
"""

import contextlib
import itertools
import json
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark import StorageLevel
from pyspark.sql import Column, DataFrame, SparkSession, Window
from pyspark.sql import functions as F
from pyspark.sql.types import StructType

from xdeepfm.configs.errors import ERRORS, UserError, portable
from xdeepfm.pipelines import storage
from xdeepfm.pipelines import engine as _e
sql_options = lambda *a: _e.spark.sql_options(*a)  # noqa

Batches = Iterator[pa.RecordBatch]
Schema = str | StructType
_ERROR_TAG = "xdeepfm error: "
SQL_TYPES = {pa.int32(): "int", pa.int64(): "long", pa.string(): "string", pa.binary(): "binary"}


@dataclass(frozen=True)
class Engine:
    """Runs functions on the executors, with the config's fsspec options in force."""

    spark: SparkSession
    storage_options: Mapping[str, Any]
    shared_file: str | None = None  # one that the driver wrote, and that each task must find

    def for_each(self, count: int, task: Callable[[int], Batches], schema: Schema) -> DataFrame:
        """The rows of `task(0)`, `task(1)` and so on, in a Spark task each."""

        def run(batches: Batches) -> Batches:
            for batch in batches:
                for number in batch["id"].to_pylist():
                    yield from task(number)

        return self.map(self.spark.range(count, numPartitions=max(1, count)), run, schema)

    def for_each_group(
        self,
        frame: DataFrame,
        columns: list[str],
        groups: int,
        task: Callable[[int, Batches], Batches],
        schema: str,
    ) -> DataFrame:
        """Gives `task` the rows of each value of `columns[0]`, from 0 up, sorted by the others."""

        def run(batches: Batches) -> Batches:
            for value, group in grouped(batches, columns[0]):
                yield from task(value, group)

        spread = frame.repartition(max(1, groups), _own_partition(columns[0], max(1, groups)))
        return self.map(spread.sortWithinPartitions(*columns), run, schema)

    def map(
        self, frame: DataFrame, task: Callable[[Batches], Batches], schema: Schema
    ) -> DataFrame:
        options, shared_file = self.storage_options, self.shared_file

        def run(batches: Iterable[pa.RecordBatch]) -> Batches:
            storage.configure(options)
            pa.default_memory_pool().release_unused()  # what the worker's last task left
            try:
                if shared_file and not storage.exists(shared_file):
                    raise not_shared(posixpath.dirname(shared_file))
                yield from task(iter(batches))
            except UserError as error:
                sent = portable(error)
                details = json.dumps([type(sent).__name__, str(sent)])
                raise RuntimeError(_ERROR_TAG + details) from None

        return frame.mapInArrow(run, schema)

    # The rest of what a plain build does to a frame, so that local.py can do it without Spark.

    def options(
        self, values: Mapping[str, str], configured: Mapping[str, str]
    ) -> AbstractContextManager[None]:
        return sql_options(self.spark, values, configured)

    def cached(self, frame: DataFrame) -> AbstractContextManager[DataFrame]:
        return cached(frame)

    def having(self, frame: DataFrame, column: str, kept: Sequence[str]) -> DataFrame:
        """The columns `kept`, of the rows in which a column is not null."""
        return frame.where(F.col(column).isNotNull()).select(*kept)

    def union(self, first: DataFrame, second: DataFrame) -> DataFrame:
        """A column that one of them lacks is null in its rows."""
        return first.unionByName(second, allowMissingColumns=True)

    def collect(self, frame: DataFrame) -> list[tuple[Any, ...]]:
        return list(frame.collect())

    def numbered(self, count: int, column: str, **constants: int) -> DataFrame:
        others = (F.lit(value).alias(name) for name, value in constants.items())
        return self.spark.range(count).select(F.col("id").cast("int").alias(column), *others)

    def with_quotient(self, frame: DataFrame, name: str, column: str, divisor: int) -> DataFrame:
        return frame.withColumn(name, F.expr(f"{column} div {divisor}"))

    def sum_before(
        self, frame: DataFrame, column: str, by: str, order: Sequence[str], groups: int
    ) -> DataFrame:
        """Replaces a column by its sum over the earlier rows that have the same `by`."""
        earlier = F.sum(column).over(Window.partitionBy(by).orderBy(*order)) - F.col(column)
        return frame.repartition(max(1, groups), by).withColumn(column, earlier)


def not_shared(folder: str) -> UserError:
    return UserError(
        f"Spark's driver and its executors do not see the same files at {folder}. Choose a place "
        "that they all share, such as an s3:// or hdfs:// URL, or a network disk."
    )


@contextlib.contextmanager
def cached(frame: DataFrame) -> Iterator[DataFrame]:
    try:
        yield frame.persist(StorageLevel.DISK_ONLY)
    finally:
        frame.unpersist()


@contextlib.contextmanager
def task_errors() -> Iterator[None]:
    """Raises a task's UserError on the driver. Spark hands over nothing of it but its text."""
    try:
        yield
    except Exception as error:
        if sent := re.search(rf"{_ERROR_TAG}(\[.*\])", str(error)):
            kind, message = json.loads(sent[1])
            raise ERRORS[kind](message) from None
        raise


def grouped(batches: Iterable[pa.RecordBatch], column: str) -> Iterator[tuple[int, Batches]]:
    """Streams rows that are sorted by an integer column, one value of it at a time."""

    def slices() -> Iterator[tuple[int, pa.RecordBatch]]:
        for batch in batches:
            values = batch[column].to_numpy()
            starts = [0, *(np.flatnonzero(np.diff(values)) + 1)] if len(values) else []
            for start, stop in itertools.pairwise([*starts, len(values)]):
                yield int(values[start]), batch.slice(start, stop - start)

    for value, group in itertools.groupby(slices(), key=lambda pair: pair[0]):
        yield value, (batch for _, batch in group)


def one_row(**values: object) -> pa.RecordBatch:
    return pa.record_batch({name: pa.array([value]) for name, value in values.items()})


def padded(rows: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """With nulls for the columns that it lacks, for a step that puts out several sorts of rows."""
    columns = [
        rows[field.name].cast(field.type)
        if field.name in rows.schema.names
        else pa.nulls(len(rows), field.type)
        for field in schema
    ]
    return pa.record_batch(columns, schema)


def in_sql(schema: pa.Schema) -> str:
    return ", ".join(f"{field.name} {SQL_TYPES[field.type]}" for field in schema)


def _own_partition(column: str, count: int) -> Column:
    """Four bytes that Spark's hash sends to the partition that the column numbers.

    Hashing the number itself would give some tasks several groups and others none.
    """
    tried = np.arange(30 * count, dtype=np.uint32)
    partitions, first = np.unique(_murmur3(tried).view(np.int32) % count, return_index=True)
    keys = np.zeros(count, "<u4")
    keys[partitions] = tried[first]
    return F.lit(bytearray(keys)).substr((F.col(column) * 4 + 1).cast("int"), F.lit(4))


def _murmur3(words: np.ndarray) -> np.ndarray:
    """Of four bytes, with Spark's seed."""

    def rotated(values: np.ndarray, bits: int) -> np.ndarray:
        return (values << bits) | (values >> (32 - bits))

    mixed = rotated(words * 0xCC9E2D51, 15) * 0x1B873593
    state = (rotated(mixed ^ 42, 13) * 5 + 0xE6546B64) ^ 4
    state = (state ^ (state >> 16)) * 0x85EBCA6B
    state = (state ^ (state >> 13)) * 0xC2B2AE35
    return state ^ (state >> 16)
