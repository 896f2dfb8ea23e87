"""The engine that runs tasks on Spark's executors, through `mapInArrow`.

It uses only DataFrame calls that both Spark 3.5 and Spark Connect have.
"""

import contextlib
import functools
import gc
import json
import pickle
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
import pyarrow as pa
from pyspark import StorageLevel, TaskContext
from pyspark.errors import IllegalArgumentException
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import from_arrow_schema

from xdeepfm.configs.errors import ERRORS, JobError, UserError, portable_error
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.engine import base
from xdeepfm.pipelines.engine.base import NO_COLUMNS, Batches, Frame, Outputs, Result

BATCH_ROWS_OPTION = "spark.sql.execution.arrow.maxRecordsPerBatch"
# Spark takes the output of a Python task for a few bytes, and would broadcast it in a join.
JOIN_OPTIONS = {
    "spark.sql.autoBroadcastJoinThreshold": "-1",
    "spark.sql.join.preferSortMergeJoin": "false",
}
# A step that is collected or cached has these columns too. They are null except in the row that
# ends each task, which holds the task's results or its error.
_REPORT = pa.schema({"xdeepfm_task": pa.int32(), "xdeepfm_report": pa.binary()})
_PLACEHOLDER = "xdeepfm_placeholder"  # a column that marks a row which only keeps a group alive
_ERROR_TAG = "xdeepfm error: "
_CANDIDATES_PER_PARTITION = 32  # the chance that none lands in a given partition is exp(-32)
_integer_hashes: list[int] = []  # Spark's hashes of 0, 1, 2 ..., which are alike in all sessions


class SparkFrame(Frame):
    """Wraps a DataFrame, so that it can be the input of a step."""

    def __init__(self, rows: DataFrame, results: list[Any] | None = None) -> None:
        self._rows, self.results = rows, results

    def dataframe(self) -> DataFrame:
        return self._rows

    def having(self, column: str, columns: Sequence[str]) -> Frame:
        return SparkFrame(self.dataframe().where(F.col(column).isNotNull()).select(*columns))

    def union(self, other: Frame) -> Frame:
        rows = self.dataframe().unionByName(dataframe_of(other), allowMissingColumns=True)
        return SparkFrame(rows)


class _Step(SparkFrame):
    """A step that has not run. How its tasks report depends on how its frame comes to be used."""

    def __init__(
        self, source: DataFrame, task: Callable[[Batches], Outputs], schema: pa.Schema
    ) -> None:
        super().__init__(source)
        self.task, self.schema = task, schema

    def dataframe(self) -> DataFrame:
        """Returns the rows alone. Bad input fails the task, since no one would read a report."""
        task, schema = self.task, self.schema

        def run(batches: Iterable[pa.RecordBatch]) -> Batches:
            with _encoding_errors():
                for output in task(iter(batches)):
                    if not isinstance(output, Result):
                        yield base.conformed(output, schema)

        return self._rows.mapInArrow(run, from_arrow_schema(schema, prefer_timestamp_ntz=True))

    def with_reports(self) -> DataFrame:
        """Returns the rows and each task's report.

        Bad input goes in the report, since Spark would retry a task that failed. A `JobError` may
        be transient, so it does fail the task.
        """
        task, schema = self.task, pa.schema([*self.schema, *_REPORT])

        def run(batches: Iterable[pa.RecordBatch]) -> Batches:
            results: list[Any] = []
            report: list[Any] | UserError = results
            with _encoding_errors():
                try:
                    for output in task(iter(batches)):
                        if isinstance(output, Result):
                            results.append(output.value)
                        else:
                            yield base.conformed(output, schema)
                except JobError:
                    raise
                except UserError as error:
                    report = portable_error(error)
            number = cast(TaskContext, TaskContext.get()).partitionId()
            row = base.one_row(xdeepfm_task=number, xdeepfm_report=pickle.dumps(report))
            yield base.conformed(row, schema)

        return self._rows.mapInArrow(run, from_arrow_schema(schema, prefer_timestamp_ntz=True))


def dataframe_of(frame: Frame) -> DataFrame:
    """Returns the rows of a frame that a `SparkEngine` made, for work that only Spark can do."""
    return cast(SparkFrame, frame).dataframe()


@dataclass(frozen=True)
class SparkEngine(base.Engine):
    spark: SparkSession
    storage_options: Mapping[str, Any] = field(default_factory=dict)  # for fsspec, in each task
    shared_file: str | None = None  # a file that the driver wrote, and that each task must see
    spark_conf: Mapping[str, str] = field(default_factory=dict)  # the user's, which takes priority

    def generate(
        self, count: int, task: Callable[[int], Outputs], schema: pa.Schema = NO_COLUMNS
    ) -> Frame:
        def run(batches: Batches) -> Outputs:
            for batch in batches:
                for number in batch["id"].to_pylist():
                    yield from task(number)

        numbers = self.spark.range(count, numPartitions=max(1, count))
        return self.map(SparkFrame(numbers), run, schema)

    def map(
        self, frame: Frame, task: Callable[[Batches], Outputs], schema: pa.Schema = NO_COLUMNS
    ) -> Frame:
        options, shared_file = self.storage_options, self.shared_file

        def run(batches: Batches) -> Outputs:
            storage.configure(options)
            pa.default_memory_pool().release_unused()  # what the worker's previous task left
            if shared_file and not storage.exists(shared_file):
                raise base.not_shared_error(posixpath.dirname(shared_file))
            _freeze_imports()
            yield from task(batches)

        return _Step(dataframe_of(frame), run, schema)

    def shuffle(
        self,
        frame: Frame,
        by: Sequence[str],
        groups: int,
        task: Callable[[int, Batches], Outputs],
        schema: pa.Schema = NO_COLUMNS,
        include_empty: bool = False,
    ) -> Frame:
        key, partitions, rows = by[0], max(1, groups), dataframe_of(frame)
        if include_empty:
            placeholders = self.spark.range(groups, numPartitions=1).select(
                F.col("id").cast("int").alias(key), F.lit(True).alias(_PLACEHOLDER)
            )
            rows = rows.unionByName(placeholders, allowMissingColumns=True)

        def run(batches: Batches) -> Outputs:
            for group, own in base.grouped(batches, key):
                yield from task(group, _without_placeholders(own) if include_empty else own)

        rows = rows.repartition(partitions, partitioning_key(self.spark, key, partitions))
        if len(by) > 1:  # a partition holds one group
            rows = rows.sortWithinPartitions(*by[1:])
        return self.map(SparkFrame(rows), run, schema)

    def collect(self, frame: Frame) -> list[Any]:
        if isinstance(frame, _Step):
            return _results(frame.with_reports())
        return list(cast(SparkFrame, frame).results or [])

    @contextlib.contextmanager
    def cached(self, frame: Frame) -> Iterator[Frame]:
        with persisted(cast(_Step, frame).with_reports()) as outputs:
            rows = outputs.where(F.col("xdeepfm_task").isNull()).drop(*_REPORT.names)
            yield SparkFrame(rows, _results(outputs))

    def batch_rows(self, rows: int) -> AbstractContextManager[None]:
        return sql_options(self.spark, {BATCH_ROWS_OPTION: str(rows)}, self.spark_conf)


def partitioning_key(spark: SparkSession, column: str, partitions: int) -> Column:
    """Returns a value that `repartition` sends to the partition whose number is in the column.

    Hashing the number itself would give some tasks several groups and others none. So this asks
    Spark for its hashes of the first integers, and picks an integer for each partition.
    """
    if partitions == 1:
        return F.lit(0)
    if len(_integer_hashes) < (needed := _CANDIDATES_PER_PARTITION * partitions):
        hashes = F.expr(f"transform(sequence(0, {max(needed, 2**12)}), n -> hash(n))")
        _integer_hashes[:] = spark.range(1, numPartitions=1).select(hashes).collect()[0][0]
    _, integers = np.unique(np.array(_integer_hashes) % partitions, return_index=True)
    # One string is far quicker to send to the JVM than a literal for each integer.
    table = F.split(F.lit(",".join(map(str, integers))), ",").cast("array<int>")
    return F.element_at(table, (F.col(column) + 1).cast("int"))


@functools.cache
def _freeze_imports() -> None:
    """Hides a worker's modules from the garbage collector, which PySpark runs after every task."""
    gc.freeze()


def _without_placeholders(batches: Batches) -> Batches:
    for batch in batches:
        is_real = batch[_PLACEHOLDER].is_null()
        if is_real.true_count:
            rows = batch.filter(is_real) if is_real.false_count else batch
            yield rows.drop_columns(_PLACEHOLDER)


def _results(outputs: DataFrame) -> list[Any]:
    """Runs a step. Returns its tasks' results, or raises the first task's error."""
    with task_errors():
        rows = outputs.where(F.col("xdeepfm_task").isNotNull()).select(*_REPORT.names).collect()
    results = []
    for row in sorted(rows):
        report = pickle.loads(row.xdeepfm_report)
        if isinstance(report, UserError):
            raise report
        results += report
    return results


@contextlib.contextmanager
def _encoding_errors() -> Iterator[None]:
    """Puts a task's `UserError` in an exception's text, which is all that Spark passes on."""
    try:
        yield
    except UserError as error:
        sent = portable_error(error)
        raise RuntimeError(_ERROR_TAG + json.dumps([type(sent).__name__, str(sent)])) from None


@contextlib.contextmanager
def task_errors() -> Iterator[None]:
    """Turns the exception of a failed Spark job back into the `UserError` that failed its task."""
    try:
        yield
    except Exception as error:
        if sent := re.search(rf"{_ERROR_TAG}(\[.*\])", str(error)):
            kind, message = json.loads(sent[1])
            raise ERRORS[kind](message) from None
        raise


@contextlib.contextmanager
def persisted(rows: DataFrame) -> Iterator[DataFrame]:
    """Keeps a DataFrame on the executors' disks until the block ends."""
    try:
        yield rows.persist(StorageLevel.DISK_ONLY)
    finally:
        rows.unpersist()


@contextlib.contextmanager
def sql_options(
    spark: SparkSession, options: Mapping[str, str], configured: Mapping[str, str]
) -> Iterator[None]:
    """Sets options of a session until the block ends. A value in `configured` takes priority."""
    # `conf.get` may return an unset option's default, and Spark 3.5 has no `conf.getAll`.
    already_set = {row.key for row in spark.sql("SET").collect()} if options else set()
    with contextlib.ExitStack() as stack:
        for key, value in options.items():
            previous = spark.conf.get(key) if key in already_set else None
            try:
                spark.conf.set(key, configured.get(key, value))
            except IllegalArgumentException:  # its text holds the value, which may be a secret
                raise UserError(f"spark.conf: Spark refuses the value of {key}.") from None
            if previous is None:
                stack.callback(spark.conf.unset, key)
            else:
                stack.callback(spark.conf.set, key, previous)
        yield
