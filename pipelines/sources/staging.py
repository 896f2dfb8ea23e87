"""Gives rows that have no order and no pieces both, by a hash of each row's content.

So their splits, and whether a dataset is up to date, depend on the rows alone.
"""

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Data
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts import staged
from xdeepfm.pipelines.artifacts.staged import ROW_HASH, StagedRows
from xdeepfm.pipelines.engine.properties import sql_options
from xdeepfm.pipelines.engine.session import BATCH_ROWS
from xdeepfm.pipelines.engine.spark import Batches, Engine, cached, one_row
from xdeepfm.pipelines.features import hashing
from xdeepfm.pipelines.preprocess import checks
from xdeepfm.pipelines.readers.files import MissingError
from xdeepfm.pipelines.readers.records import ColumnRequest, find_columns
from xdeepfm.pipelines.readers.structs import SPARK_VECTOR
from xdeepfm.pipelines.sources.frames import FrameSource
from xdeepfm.pipelines.sources.sql import query

log = logging.getLogger(__name__)
FILE_BYTES = 2**27  # of rows as `_size` estimates them
BATCH_BYTES = 2**22
_HASHING = {"spark.sql.legacy.allowHashOnMapType": "true"}
_ITEM_BYTES = 8
_VECTOR_BYTES = 4096  # a guess, since SQL cannot look into Spark ML's vectors


@dataclass
class HashedRows:
    """Rows whose stamp is known, and which can be staged."""

    source: FrameSource
    frame: DataFrame  # `hash`, then the columns to keep
    described: StagedRows  # with no files
    hash_sum: int
    through_sql: bool
    check_rejects: Callable[[str], None] = lambda folder: None  # once they are in that folder

    def stage(self, engine: Engine, folder: str) -> StagedRows:
        """Replaces what is staged in the folder, unless that is these rows."""
        old, new = StagedRows.read(folder), self.described
        if old and (old.stamp, old.columns) == (new.stamp, new.columns):
            return old
        staged.remove(folder)
        self.source.report_rejects(folder)
        self.check_rejects(folder)
        new = replace(new, file_sizes=self._write(engine, folder))
        if self.through_sql:
            new.before_sql, new.rejected_before_sql = self.source.count_rows(), self.source.rejected
            log.info(f"data.sql made {new.rows:,} rows of the {new.before_sql:,} in {new.source}.")
        checks.check_visible(folder, list(new.file_sizes))
        new.publish(folder)
        return new

    def _write(self, engine: Engine, folder: str) -> dict[str, int]:
        names, rows, size = self.described.columns, self.described.rows, self.described.size

        def write(number: int, batches: Batches) -> Batches:
            yield _write_part(folder, number, batches, names)

        bits = (size // FILE_BYTES).bit_length()
        part = F.shiftright("hash", 64 - bits) + 2 ** (bits - 1) if bits else F.lit(0)
        schema = "name string, size long, rows long, hash_sum long"
        batch_rows = str(min(2**16, max(1, BATCH_BYTES * rows // max(1, size))))
        with sql_options(engine.spark, {BATCH_ROWS: batch_rows}, {}):
            parts = self.frame.withColumn("part", part)
            files = engine.for_each_group(parts, ["part", "hash"], 2**bits, write, schema).collect()
        written = sum(file.rows for file in files), sum(file.hash_sum for file in files) % 2**64
        if written != (rows, self.hash_sum):
            raise UserError(f"{self.source.name} changed while it was being read. Run again.")
        return {file.name: file.size for file in sorted(files)}


@contextlib.contextmanager
def hashed(
    engine: Engine,
    source: FrameSource,
    data: Data,
    wanted: ColumnRequest,
    given: str,
    configured: Mapping[str, str],
    check_result: Callable[[list[str]], None] | None = None,
) -> Iterator[HashedRows]:
    """Runs `data.sql`, if there is one. All columns are hashed, and the wanted ones are kept.

    `check_result` is given the names of the query's columns before any of its rows is computed.
    """
    with contextlib.ExitStack() as stack:
        frame, key = source.frame, f"data.{given}"
        if data.sql:
            frame = stack.enter_context(query.applied(engine.spark, data.sql, frame, configured))
            key = "data.sql"
        stack.enter_context(sql_options(engine.spark, _HASHING, {}))
        fields = frame.schema.fields
        kept = places_of(wanted, fields, "The result of data.sql" if data.sql else source.name)
        if data.sql and check_result:
            with query.naming_cause(key):
                check_result(flat_names(fields))

        # A name may be there twice, or be anything at all, so columns go by their places.
        frame = frame.toDF(*(f"c{at}" for at in range(len(fields))))
        by_name = sorted(range(len(fields)), key=lambda at: fields[at].name.lower())
        typed = [(F.col(f"c{at}"), fields[at].dataType) for at in by_name]
        contents = [each for column, kind in typed for each in _hashable(column, kind)]
        with query.naming_cause(key):
            frame = frame.select(
                F.xxhash64(*contents).alias("hash"),
                row_size(frame).alias("size"),
                *(f"c{at}" for at in kept),
            )
            # Kept, so that a query runs once, and gives each later step the same rows.
            frame = stack.enter_context(cached(frame))
            totals = F.count("*"), F.sum(F.col("hash").cast("decimal(38, 0)")), F.sum("size")
            ((rows, hash_sum, total_size),) = frame.agg(*totals).collect()
        if not rows:
            cause = "data.sql leaves no rows of" if data.sql else f"{key} has no rows:"
            raise MissingError(f"{cause} {source.name}")

        hash_sum = int(hash_sum) % 2**64
        names = [fields[at].name.lower() for at in by_name]
        stamp = storage.fingerprint([source.name, source.rejected, names, rows, hash_sum])
        described = StagedRows(
            source.name,
            stamp,
            rows,
            total_size,
            [fields[at].name for at in kept],
            all_columns=flat_names(fields),
        )
        yield HashedRows(source, frame.drop("size"), described, hash_sum, bool(data.sql))


def places_of(wanted: ColumnRequest, fields: list[T.StructField], source: str) -> list[int]:
    """Of the columns that are wanted, or that hold a wanted `struct.member`."""
    names, places = [], []
    for at, field in enumerate(fields):
        own = _flat_names(field.name, field.dataType)
        names += own
        places += [at] * len(own)
    return sorted({places[at] for at in find_columns(wanted, names, source).values()})


def flat_names(fields: list[T.StructField]) -> list[str]:
    return [name for field in fields for name in _flat_names(field.name, field.dataType)]


def _flat_names(name: str, kind: T.DataType) -> list[str]:
    """As `structs.flat_names`, for Spark's types."""
    if isinstance(kind, T.UserDefinedType):
        kind = kind.sqlType()
    if not isinstance(kind, T.StructType):
        return [name]
    members = [
        inner for each in kind for inner in _flat_names(f"{name}.{each.name}", each.dataType)
    ]
    return [name, *members] if kind.names == SPARK_VECTOR else members


def row_size(frame: DataFrame) -> Column:
    """An estimate of each row's bytes. A sum of many terms would overflow Spark's stack."""
    sizes = F.array(*(_size(frame[field.name], field.dataType) for field in frame.schema))
    return F.aggregate(sizes, F.lit(0).cast("long"), lambda total, size: total + size)


def in_utc(column: pa.Array) -> pa.Array:
    """Spark labels times with its session's zone, which would show when they are read as text."""

    def relabelled(kind: pa.DataType) -> pa.DataType:
        if pa.types.is_timestamp(kind) and kind.tz:
            return pa.timestamp(kind.unit, "UTC")
        if pa.types.is_struct(kind):
            # Under a null struct, Spark gives nulls even to members that it declares not null.
            return pa.struct([(member.name, relabelled(member.type)) for member in kind])
        if pa.types.is_list(kind):
            return pa.list_(kind.value_field.with_type(relabelled(kind.value_type)))
        return kind

    return column.cast(relabelled(column.type))


def _hashable(column: Column, kind: T.DataType) -> list[Column]:
    """Spark's hash passes over a null, so that (null, 1) and (1, null) would be alike."""
    if isinstance(kind, T.IntegralType):
        return [column.cast("long"), column.isNull()]
    if "variant" in kind.simpleString():
        return [column.cast("string"), column.isNull()]
    return [column, column.isNull()]


def _size(column: Column, kind: T.DataType) -> Column:
    if isinstance(kind, T.StringType | T.BinaryType):
        return F.coalesce(F.octet_length(column), F.lit(0)) + 4
    if isinstance(kind, T.ArrayType | T.MapType):
        return F.greatest(F.size(column), F.lit(1)) * 2 * _ITEM_BYTES
    if isinstance(kind, T.StructType):
        members = (_size(column.getField(member.name), member.dataType) for member in kind)
        return sum(members, F.lit(0))
    return F.lit(_VECTOR_BYTES if isinstance(kind, T.UserDefinedType) else _ITEM_BYTES)


def _write_part(folder: str, number: int, batches: Batches, names: list[str]) -> pa.RecordBatch:
    """The batches are sorted by hash."""
    rows = hash_sum = 0

    def renamed() -> Batches:
        nonlocal rows, hash_sum
        for batch, copies in _with_copy_numbers(batches):
            content = batch["hash"].to_numpy()
            rows, hash_sum = rows + len(batch), hash_sum + int(content.sum())
            columns = map(in_utc, batch.drop_columns(["hash", "part"]).columns)
            yield pa.record_batch([*columns, hashing.combine(content, copies)], [*names, ROW_HASH])

    name, size = staged.write_part(folder, number, renamed())
    return one_row(name=name, size=size, rows=rows, hash_sum=(hash_sum + 2**63) % 2**64 - 2**63)


def _with_copy_numbers(
    batches: Iterable[pa.RecordBatch],
) -> Iterator[tuple[pa.RecordBatch, np.ndarray]]:
    """Numbers the copies of a row. With one hash they would all fall in one split, and a log of
    few columns is mostly copies."""
    last_hash, last_copy = None, 0
    for batch in batches:
        hashes = batch["hash"].to_numpy()
        copies = np.arange(len(hashes)) - np.searchsorted(hashes, hashes)
        copies[hashes == last_hash] += last_copy + 1
        last_hash, last_copy = hashes[-1], copies[-1]
        yield batch, copies
