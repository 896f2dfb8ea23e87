"""Stages the rows of a table, a DataFrame or a query as Parquet, ordered by a hash of each row.

Such rows have no stable order. With the hash, a row's split and the source's fingerprint depend
only on the rows' content.
"""

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Data
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts.staged import (
    ROW_HASH,
    StagedRows,
    remove_staged,
    write_staged_part,
)
from xdeepfm.pipelines.engine.base import Batches, Outputs, Result, check_visible
from xdeepfm.pipelines.engine.spark import (
    BATCH_ROWS_OPTION,
    SparkEngine,
    SparkFrame,
    persisted,
    sql_options,
)
from xdeepfm.pipelines.features import hashing
from xdeepfm.pipelines.readers.files import MissingError
from xdeepfm.pipelines.readers.records import ColumnRequest
from xdeepfm.pipelines.sources import tables
from xdeepfm.pipelines.sources.tables import FrameSource
from xdeepfm.pipelines.sources.typed_files import in_utc

log = logging.getLogger(__name__)
FILE_BYTES = 2**27  # the rows of one file, as `tables.row_size` estimates them
BATCH_BYTES = 2**22
_HASHING = {"spark.sql.legacy.allowHashOnMapType": "true"}


class _Part(NamedTuple):
    """A staged file that a task has written."""

    name: str
    size: int
    rows: int
    hash_sum: int


@dataclass
class HashedRows:
    """Rows whose fingerprint is known, and which are ready to be staged."""

    source: FrameSource
    frame: DataFrame  # `hash`, then the columns to keep
    described: StagedRows  # the manifest, which lists no files yet
    hash_sum: int
    through_sql: bool
    # Called with the staging folder, once the rejected rows have been written there.
    check_rejects: Callable[[str], None] = lambda folder: None

    def stage(self, engine: SparkEngine, folder: str) -> StagedRows:
        """Writes the rows to the folder, unless it already holds the same rows."""
        old, new = StagedRows.read(folder), self.described
        if old and (old.fingerprint, old.columns) == (new.fingerprint, new.columns):
            return old
        remove_staged(folder)
        if self.source.files:
            self.source.files.report_rejects(folder)
        self.check_rejects(folder)
        new = replace(new, file_sizes=self._write(engine, folder))
        if self.through_sql:
            new.before_sql, new.rejected_before_sql = self.source.count_rows(), self.source.rejected
            log.info(f"data.sql made {new.rows:,} rows of the {new.before_sql:,} in {new.source}.")
        check_visible(folder, list(new.file_sizes))
        new.publish(folder)
        return new

    def _write(self, engine: SparkEngine, folder: str) -> dict[str, int]:
        """Writes one file for each range of hashes, and returns the files' sizes by name."""
        names, rows, size = self.described.columns, self.described.rows, self.described.size

        def write(number: int, batches: Batches) -> Outputs:
            yield Result(_write_part(folder, number, batches, names))

        bits = part_bits(size)
        part = F.shiftright("hash", 64 - bits) + 2 ** (bits - 1) if bits else F.lit(0)
        batch_rows = str(min(2**16, max(1, BATCH_BYTES * rows // max(1, size))))
        with sql_options(engine.spark, {BATCH_ROWS_OPTION: batch_rows}, {}):
            parts = SparkFrame(self.frame.withColumn("part", part))
            files = engine.collect(engine.shuffle(parts, ["part", "hash"], 2**bits, write))
        written = sum(file.rows for file in files), sum(file.hash_sum for file in files) % 2**64
        if written != (rows, self.hash_sum):
            raise UserError(f"{self.source.name} changed while it was being read. Run again.")
        return {file.name: file.size for file in sorted(files)}


def part_bits(size: int) -> int:
    """Returns how many of the first bits of a row's hash number its file, for rows of this size."""
    return (size // FILE_BYTES).bit_length()


@contextlib.contextmanager
def hash_rows(
    engine: SparkEngine,
    source: FrameSource,
    data: Data,
    wanted: ColumnRequest,
    given: str,
    configured: Mapping[str, str],
    check_result: Callable[[list[str]], None] | None = None,
) -> Iterator[HashedRows]:
    """Runs any `data.sql`, hashes all columns of each row, and keeps the wanted columns.

    `check_result` is called with the query's column names before any of its rows is computed.
    """
    with contextlib.ExitStack() as stack:
        frame, key = source.frame, f"data.{given}"
        if data.sql:
            frame = stack.enter_context(tables.run_query(engine.spark, data.sql, frame, configured))
            key = "data.sql"
        stack.enter_context(sql_options(engine.spark, _HASHING, {}))
        fields = frame.schema.fields
        kept = tables.wanted_indices(
            wanted, fields, tables.QUERY_RESULT if data.sql else source.name
        )
        if data.sql and check_result:
            with tables.explaining_errors(key):
                check_result(tables.flat_names(fields))

        frame = tables.with_positional_names(frame)
        by_name = sorted(range(len(fields)), key=lambda at: fields[at].name.lower())
        typed = [(F.col(f"c{at}"), fields[at].dataType) for at in by_name]
        contents = [each for column, kind in typed for each in _hashable(column, kind)]
        with tables.explaining_errors(key):
            frame = frame.select(
                F.xxhash64(*contents).alias("hash"),
                tables.row_size(frame).alias("size"),
                *(f"c{at}" for at in kept),
            )
            # Persisting makes the query run once, and gives every later step the same rows.
            frame = stack.enter_context(persisted(frame))
            totals = F.count("*"), F.sum(F.col("hash").cast("decimal(38, 0)")), F.sum("size")
            ((rows, hash_sum, total_size),) = frame.agg(*totals).collect()
        if not rows:
            cause = "data.sql leaves no rows of" if data.sql else f"{key} has no rows:"
            raise MissingError(f"{cause} {source.name}")

        hash_sum = int(hash_sum) % 2**64
        names = [fields[at].name.lower() for at in by_name]
        fingerprint = storage.fingerprint([source.name, source.rejected, names, rows, hash_sum])
        described = StagedRows(
            source.name,
            fingerprint,
            rows,
            total_size,
            [fields[at].name for at in kept],
            all_columns=tables.flat_names(fields),
        )
        yield HashedRows(source, frame.drop("size"), described, hash_sum, bool(data.sql))


def _hashable(column: Column, kind: T.DataType) -> list[Column]:
    """Adds a null flag. Spark's hash skips nulls, so (null, 1) and (1, null) would collide."""
    if isinstance(kind, T.IntegralType):
        return [column.cast("long"), column.isNull()]
    if "variant" in kind.simpleString():
        return [column.cast("string"), column.isNull()]
    return [column, column.isNull()]


def _write_part(folder: str, number: int, batches: Batches, names: list[str]) -> _Part:
    """Writes one staged file from batches that are sorted by hash."""
    rows = hash_sum = 0

    def renamed() -> Batches:
        nonlocal rows, hash_sum
        for batch, copies in _with_copy_numbers(batches):
            content = batch["hash"].to_numpy()
            rows, hash_sum = rows + len(batch), hash_sum + int(content.sum())
            columns = map(in_utc, batch.drop_columns(["hash", "part"]).columns)
            yield pa.record_batch([*columns, hashing.combine(content, copies)], [*names, ROW_HASH])

    name, size = write_staged_part(folder, number, renamed())
    return _Part(name, size, rows, hash_sum)


def _with_copy_numbers(
    batches: Iterable[pa.RecordBatch],
) -> Iterator[tuple[pa.RecordBatch, np.ndarray]]:
    """Yields each batch with a number that tells identical rows apart.

    With one hash they would all fall in one split, and a log with few columns is mostly duplicates.
    """
    last_hash, last_copy = None, 0
    for batch in batches:
        hashes = batch["hash"].to_numpy()
        copies = np.arange(len(hashes)) - np.searchsorted(hashes, hashes)
        copies[hashes == last_hash] += last_copy + 1
        last_hash, last_copy = hashes[-1], copies[-1]
        yield batch, copies
