"""Gives any source as a Spark DataFrame, runs `data.sql` over it, and reads the result as Arrow."""

import contextlib
import functools
import logging
import re
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import pyarrow as pa
from pyspark import TaskContext, errors
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Data, Spark
from xdeepfm.pipelines.engine.base import NO_COLUMNS, Batches, Frame, Outputs, one_row
from xdeepfm.pipelines.engine.session import JobNeeds, spark_session
from xdeepfm.pipelines.engine.spark import (
    BATCH_ROWS_OPTION,
    JOIN_OPTIONS,
    SparkEngine,
    SparkFrame,
    dataframe_of,
    sql_options,
)
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.readers.arrow_types import SPARK_VECTOR
from xdeepfm.pipelines.readers.files import MissingError
from xdeepfm.pipelines.readers.records import ColumnRequest, find_columns, simplify
from xdeepfm.pipelines.readers.schemas import ColumnHints
from xdeepfm.pipelines.readers.typed_rows import UNREADABLE
from xdeepfm.pipelines.sources.sql.rewriting import NUMBERED_LOG, ROW, ScoringQuery
from xdeepfm.pipelines.sources.sql.syntax import OPTIONS, quoted
from xdeepfm.pipelines.sources.typed_files import (
    PARTITION,
    TypedFiles,
    column_hints,
    in_utc,
    open_typed_files,
)

log = logging.getLogger(__name__)
BATCH_ROWS = 8192
SAMPLE_ROWS = 100_000
QUERY_RESULT = "The result of data.sql"  # its name in messages
OUTPUT_ORDER = "xdeepfm_place"  # the column that orders the rows made from one input row
_ITEM_BYTES = 8
_VECTOR_BYTES = 4096  # a guess, since SQL cannot look into Spark ML's vectors

# The errors that a query or its rows cause, as opposed to those of the cluster.
_QUERY_ERRORS = (
    errors.AnalysisException,
    errors.ArithmeticException,
    errors.ArrayIndexOutOfBoundsException,
    errors.DateTimeException,
    errors.IllegalArgumentException,
    errors.SparkRuntimeException,
)
# Spark 3.5 reports such an error from a task only in the text of a stack trace.
_TASK_ERROR = re.compile(
    r"Spark(?:Arithmetic|ArrayIndexOutOfBounds|DateTime|IllegalArgument|NumberFormat|Runtime)"
    r"Exception: (.*)"
)
# Spark's positions refer to our wrapped query, and its advice is about settings that we control.
_NOISE = re.compile(r"\s*(SQLSTATE: \w+|\(?line \d+,? pos \d+\)?|If necessary set \"spark).*")


@dataclass
class FrameSource:
    """A source's rows before any query. Rows of files that cannot be read are not in the frame."""

    name: str
    frame: DataFrame
    files: TypedFiles | None = None  # None for a catalog table or the user's DataFrame

    @property
    def rejected(self) -> int:
        return self.files.rejected if self.files else 0

    @property
    def examples(self) -> list[tuple[str, int, str]]:
        return self.files.examples() if self.files else []

    def count_rows(self) -> int:
        return self.files.count_rows() if self.files else self.frame.count()


@contextlib.contextmanager
def open_source(
    engine: SparkEngine,
    data: Data,
    hints: ColumnHints,
    names: Sequence[str],
    given: str,
    key: str | None = None,
) -> Iterator[FrameSource]:
    """Opens the tables or files of a split. Messages name `key`, or else `data.{given}`."""
    key = key or f"data.{given}"
    if data.in_catalog:
        yield open_catalog_tables(engine.spark, names, key)
    else:
        with open_typed_files(engine, data, hints, names, given, key) as files:
            yield FrameSource(files.name, dataframe_of(files.rows()), files)


def open_catalog_tables(spark: SparkSession, names: Sequence[str], key: str) -> FrameSource:
    frames = []
    for name in names:
        try:
            with explaining_errors(key):
                spark.catalog.refreshTable(name)  # a session caches a table's list of files
                frames.append(spark.table(name))
                frames[-1].schema  # noqa: B018 (Spark Connect resolves a table only when asked)
        except UserError as error:
            if "_NOT_FOUND]" in str(error):
                raise MissingError(f"{key}: {name} does not exist in Spark's catalog.") from None
            raise
    with explaining_errors(key):
        frame = functools.reduce(lambda first, second: first.unionByName(second), frames)
    return FrameSource(", ".join(names), frame)


@contextlib.contextmanager
def run_query(
    spark: SparkSession,
    sql: str,
    rows: DataFrame,
    configured: Mapping[str, str],
    key: str = "data.sql",
) -> Iterator[DataFrame]:
    """Yields the result of a query in which the table `log` stands for the rows.

    The query runs as a subquery, so it can only read, and a view named `log` is left alone. If the
    rows have the column `ROW`, the query sees it only in the table `NUMBERED_LOG`.
    """
    view = f"xdeepfm_log_{uuid.uuid4().hex}"
    tables = f"log AS (SELECT * FROM {view})"
    if ROW in rows.columns:
        others = ", ".join(quoted(name) for name in rows.columns if name != ROW)
        tables = f"log AS (SELECT {others} FROM {view}), {NUMBERED_LOG} AS (SELECT * FROM {view})"
    # Dropping a view of exactly the same plan would take a caller's DataFrame out of the cache.
    rows.where("true").createTempView(view)
    try:
        with sql_options(spark, OPTIONS, configured):
            with explaining_errors(key):
                body = sql.strip().removesuffix(";")
                result = spark.sql(f"WITH {tables} SELECT * FROM ({body}\n)")
                result.schema  # noqa: B018 (Spark Connect analyses a query only when asked)
            yield result
    finally:
        spark.catalog.dropTempView(view)


@contextlib.contextmanager
def explaining_errors(key: str) -> Iterator[None]:
    """Turns Spark's refusal of a query, a table or a value into a one-line `UserError`."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        if task_error := _TASK_ERROR.search(str(error)):
            cause = task_error[1]
        elif isinstance(error, _QUERY_ERRORS):
            cause = str(error).strip().partition("\n")[0]
        else:
            raise
        raise UserError(f"{key}: {_NOISE.sub('', cause).rstrip(';')}") from None


@dataclass
class SparkRows:
    """A source's rows after any query, for `init`, `predict` and `compare`."""

    engine: SparkEngine
    source: FrameSource
    frame: DataFrame
    is_numbered: bool = False  # whether the frame has `ROW`, `PARTITION` and `OUTPUT_ORDER`

    def collect(self, task: Callable[[int, Batches], Outputs]) -> list[Any]:
        """Runs `task(partition, batches)` on each partition, and returns the results in order."""
        return self.engine.collect(self._map(task))

    def streamed(self) -> Batches:
        """Yields the rows on this machine, a batch at a time."""
        serialized = self._map(_serialize, pa.schema({"batch": pa.binary()}))
        for row in dataframe_of(serialized).toLocalIterator():
            yield from pa.ipc.open_stream(row.batch)

    def _map(
        self, task: Callable[[int, Batches], Outputs], schema: pa.Schema = NO_COLUMNS
    ) -> Frame:
        """Runs a task on each partition. Numbered rows reach it in the order of the input."""
        if self.is_numbered and self.source.files:
            order, count = [PARTITION, ROW, OUTPUT_ORDER], len(self.source.files.partition_rows)
            return self.engine.shuffle(SparkFrame(self.frame), order, count, task, schema)

        def run(batches: Batches) -> Outputs:
            return task(cast(TaskContext, TaskContext.get()).partitionId(), batches)

        return self.engine.map(SparkFrame(self.frame), run, schema)


def _serialize(partition: int, batches: Batches) -> Batches:
    for batch in batches:
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, batch.schema) as writer:
            writer.write_batch(batch)
        yield one_row(batch=sink.getvalue().to_pybytes())


@contextlib.contextmanager
def open_rows(
    data: Data, hints: ColumnHints, in_catalog: bool = False, key: str | None = None
) -> Iterator[SparkRows]:
    """Yields the rows of `data.train` before any query, in a Spark session of their own."""
    needs = JobNeeds(catalog=in_catalog or data.in_catalog)
    with (
        spark_session(Spark(), needs=needs) as spark,
        sql_options(spark, {**JOIN_OPTIONS, BATCH_ROWS_OPTION: str(BATCH_ROWS)}, {}),
    ):
        engine = SparkEngine(spark)
        with open_source(engine, data, hints, data.train or [], "train", key) as source:
            yield SparkRows(engine, source, source.frame)


@contextlib.contextmanager
def run_scoring_query(
    rows: SparkRows,
    scoring: ScoringQuery,
    wanted: ColumnRequest,
    configured: Mapping[str, str],
    null_columns: Sequence[str] = (),
    input_ids: Sequence[str] = (),
) -> Iterator[SparkRows]:
    """Yields the wanted columns of a query's result. Absent `null_columns` are added as nulls.

    If the query carries row numbers, an input row that it drops keeps its place. Such a row has
    the `input_ids`, which come from the input, and null in `OUTPUT_ORDER` and all other columns.
    """
    files = rows.source.files if scoring.row_column else None
    log_rows = rows.frame
    if files:
        log_rows = dataframe_of(files.numbered_rows())
        log_rows = log_rows.where(f"not {UNREADABLE}").drop(UNREADABLE, PARTITION)
    present = set(map(simplify, log_rows.columns))
    nulls = {name: F.lit(None) for name in null_columns if name not in present}
    log_rows = log_rows.withColumns(nulls) if nulls else log_rows
    with run_query(rows.engine.spark, scoring.sql, log_rows, configured) as result:
        if files is None:
            yield replace(rows, frame=select_wanted(result, wanted, QUERY_RESULT))
            return
        # An id within a struct stays with the struct, which comes from the query.
        ids = [name for name in input_ids if simplify(name) in present]
        row_column = str(scoring.row_column)
        required = {name: key for name, key in wanted.required.items() if name not in ids}
        from_query = replace(wanted, required=required | {row_column: "xdeepfm"})
        outputs = select_wanted(result, from_query, QUERY_RESULT).withColumnRenamed(row_column, ROW)
        outputs = outputs.withColumn(OUTPUT_ORDER, F.monotonically_increasing_id())
        from_input = ColumnRequest(dict.fromkeys([*ids, ROW, PARTITION], "data.ids"), wanted.label)
        inputs = select_wanted(dataframe_of(files.numbered_rows()), from_input, files.name)
        yield replace(rows, frame=inputs.join(outputs, ROW, "left"), is_numbered=True)


def sample(data: Data, size: int) -> tuple[pa.Table, int]:
    """Returns about `size` bytes of random rows after `data.sql`, and the number of all rows."""
    with contextlib.ExitStack() as stack:
        rows = stack.enter_context(open_rows(data, column_hints(data, Encoder({}))))
        frame, source = rows.frame, rows.source
        if source.rejected:
            log.warning(
                f"{source.rejected:,} rows of {source.name} cannot be read, and are left out."
            )
        if data.sql:
            frame = stack.enter_context(run_query(rows.engine.spark, data.sql, frame, {}))
        names, frame = frame.columns, with_positional_names(frame)
        with explaining_errors("--sql" if data.sql else "FILE"):
            ((count, total),) = frame.agg(F.count("*"), F.sum(row_size(frame))).collect()
            if not count:
                raise UserError(f"{'--sql leaves' if data.sql else 'The table has'} no rows.")
            drawn = frame.sample(fraction=min(1.0, size / total, SAMPLE_ROWS / count), seed=0)
            batches = list(replace(rows, frame=drawn).streamed())
    columns = (
        pa.concat_arrays([in_utc(batch[at]) for batch in batches]) for at in range(len(names))
    )
    return pa.table(list(columns), names), count


def with_positional_names(frame: DataFrame) -> DataFrame:
    """Renames the columns to c0, c1 and so on. Their own names may repeat or need quoting."""
    return frame.toDF(*(f"c{at}" for at in range(len(frame.columns))))


def select_wanted(frame: DataFrame, wanted: ColumnRequest, name: str) -> DataFrame:
    """Selects the wanted columns, so that Spark reads no others."""
    fields, renamed = frame.schema.fields, with_positional_names(frame)
    indices = wanted_indices(wanted, fields, name)
    return renamed.select(*(renamed[f"c{at}"].alias(fields[at].name) for at in indices))


def wanted_indices(wanted: ColumnRequest, fields: list[T.StructField], source: str) -> list[int]:
    """Returns the indices of the fields that are wanted, or that hold a wanted struct member."""
    indices = [at for at, field in enumerate(fields) for _ in flat_names([field])]
    found = find_columns(wanted, flat_names(fields), source)
    return sorted({indices[at] for at in found.values()})


def flat_names(fields: list[T.StructField]) -> list[str]:
    """Does what `arrow_types.flat_names` does for Spark's types, some of which Arrow lacks."""
    names = []
    for field in fields:
        kind = field.dataType
        kind = kind.sqlType() if isinstance(kind, T.UserDefinedType) else kind
        if not isinstance(kind, T.StructType) or kind.names == SPARK_VECTOR:
            names.append(field.name)
        if isinstance(kind, T.StructType):
            names += [f"{field.name}.{member}" for member in flat_names(kind.fields)]
    return names


def row_size(frame: DataFrame) -> Column:
    """Estimates each row's bytes. It sums an array, since many `+` would overflow Spark's stack."""
    sizes = F.array(*(_cell_size(frame[field.name], field.dataType) for field in frame.schema))
    return F.aggregate(sizes, F.lit(0).cast("long"), lambda total, size: total + size)


def _cell_size(column: Column, kind: T.DataType) -> Column:
    if isinstance(kind, T.StringType | T.BinaryType):
        return F.coalesce(F.octet_length(column), F.lit(0)) + 4
    if isinstance(kind, T.ArrayType | T.MapType):
        return F.greatest(F.size(column), F.lit(1)) * 2 * _ITEM_BYTES
    if isinstance(kind, T.StructType):
        members = (_cell_size(column.getField(member.name), member.dataType) for member in kind)
        return sum(members, F.lit(0))
    return F.lit(_VECTOR_BYTES if isinstance(kind, T.UserDefinedType) else _ITEM_BYTES)
