"""Reads a source's files as Arrow batches with one schema, on either engine.

`data.sql`, staging and side tables all get the rows of files from here.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Data
from xdeepfm.configs.secrets import redact
from xdeepfm.pipelines import readers
from xdeepfm.pipelines.artifacts.dataset_files import Reject
from xdeepfm.pipelines.engine.base import Batches, Engine, Frame, Outputs, Result, one_row
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.readers.arrow_types import flattened
from xdeepfm.pipelines.readers.files import MissingError
from xdeepfm.pipelines.readers.records import ColumnRequest, Records, find_columns
from xdeepfm.pipelines.readers.schemas import ColumnHints, final_schema, merge_schemas
from xdeepfm.pipelines.readers.typed_rows import UNREADABLE, TypedReader
from xdeepfm.pipelines.sources import rejects
from xdeepfm.pipelines.sources.partitions import InputPartitions
from xdeepfm.pipelines.sources.raw_rows import needed_columns
from xdeepfm.pipelines.sources.rejects import RejectCounts
from xdeepfm.pipelines.sources.sql.column_types import with_cleaners
from xdeepfm.pipelines.sources.sql.rewriting import ROW
from xdeepfm.pipelines.sources.sql.syntax import identifiers

PARTITION = "xdeepfm_partition"  # the column with the number of each row's input partition
# The first pass yields two kinds of rows: some rejected rows, or a partition's serialised schema.
_INSPECTED = pa.schema([*rejects.SCHEMA, ("group", pa.int32()), ("schema", pa.binary())])


@dataclass(frozen=True)
class PartitionReader:
    """What a task needs to read any partition in the source's schema."""

    partitions: InputPartitions
    data: Data
    hints: ColumnHints
    schema: pa.Schema

    def batches(self, partition: int, keep_rejected: bool = False) -> Batches:
        for file_split in self.partitions[partition].file_splits:
            reader = TypedReader(file_split, self.data, self.hints)
            yield from reader.read(self.schema, keep_rejected)

    def numbered_batches(self, partition: int, first_row: int) -> Batches:
        """Yields rejected rows too, and adds the columns `UNREADABLE`, `ROW` and `PARTITION`."""
        for batch in self.batches(partition, keep_rejected=True):
            batch = batch.append_column(ROW, pa.array(np.arange(first_row, first_row + len(batch))))
            yield batch.append_column(PARTITION, pa.array(np.full(len(batch), partition, np.int32)))
            first_row += len(batch)


@dataclass
class TypedFiles:
    """A source's files, once the first pass has found their schema and their rejected rows."""

    name: str
    engine: Engine
    reader: PartitionReader
    counts: RejectCounts
    partition_rows: list[int]  # including rejected rows
    inspected: Frame  # the first pass's output, which holds the rejected rows

    @property
    def rejected(self) -> int:
        return self.counts.rejected.total()

    def count_rows(self) -> int:
        return sum(self.partition_rows) - self.rejected

    def rows(self) -> Frame:
        return self.engine.generate(
            len(self.partition_rows), self.reader.batches, self.reader.schema
        )

    def numbered_rows(self) -> Frame:
        """Returns the rows of `PartitionReader.numbered_batches`, numbered across all files."""
        reader, starts = self.reader, [0, *itertools.accumulate(self.partition_rows)]
        added = [(UNREADABLE, pa.bool_()), (ROW, pa.int64()), (PARTITION, pa.int32())]
        return self.engine.generate(
            len(self.partition_rows),
            lambda partition: reader.numbered_batches(partition, starts[partition]),
            pa.schema([*reader.schema, *added]),
        )

    def examples(self) -> list[tuple[str, int, str]]:
        """Returns the file, the line and the reason of the first few rejected rows."""
        first_lines = self.reader.partitions.first_lines(self.counts.line_counts)
        return [
            (reject.file, first_lines[partition] + (reject.line or 0), reject.reason)
            for partition, reject in itertools.chain(*self.counts.examples.values())
        ]

    def report_rejects(self, folder: str) -> None:
        """Writes the rejected rows to a folder, and raises if they exceed `data.max_rejected`."""
        partitions, data = self.reader.partitions, self.reader.data
        unit = readers.FORMATS[data.format].unit
        rejects.write(self.engine, self.inspected, self.counts, partitions, folder)
        rejects.check_limit(self.counts, partitions, data.max_rejected, unit, folder)


@contextlib.contextmanager
def open_typed_files(
    engine: Engine, data: Data, hints: ColumnHints, patterns: Sequence[str], given: str, key: str
) -> Iterator[TypedFiles]:
    """Runs the first pass. Messages call the rows `data.{given}`, and the patterns `key`."""
    name, partitions = redact(", ".join(patterns)), InputPartitions()
    files = readers.list_files(patterns, key, data.format)
    partitions.add_set(files, lambda _: data)
    hints = with_cleaners(hints, files, data)
    first_pass = engine.generate(
        len(partitions), lambda number: _inspect(partitions, number, data, hints, given), _INSPECTED
    )
    with engine.cached(first_pass) as inspected:
        counts, partition_rows = RejectCounts(), []
        for partition_counts in engine.collect(inspected):
            counts.add(partition_counts)
            partition_rows.append(partition_counts.read[given])
        if not counts.read[given]:
            raise MissingError(f"{key} has no rows: {name}")
        if counts.rejected[given] == counts.read[given]:  # the schema may then have no columns
            _, example = counts.examples[given][0]
            raise UserError(f"No row of {name} can be read. For example: {example.reason}.")
        reader = PartitionReader(partitions, data, hints, _merged_schema(engine, inspected, hints))
        yield TypedFiles(name, engine, reader, counts, partition_rows, inspected)


def _inspect(
    partitions: InputPartitions, number: int, data: Data, hints: ColumnHints, given: str
) -> Outputs:
    counts, schemas, rejected = RejectCounts(), [], []
    for file_split in partitions[number].file_splits:
        found = TypedReader(file_split, data, hints).inspect()
        own = [Reject(file_split.url, *reject) for reject in found.rejects]
        counts.add(RejectCounts.of(given, number, found.rows + len(own), found.lines, own))
        schemas.append(found.schema)
        rejected += own
    yield from rejects.to_batches(number, rejected, 0)
    schema = merge_schemas(schemas, hints).serialize().to_pybytes()
    yield one_row(group=0, partition=number, schema=schema)
    yield Result(counts)


def _merged_schema(engine: Engine, inspected: Frame, hints: ColumnHints) -> pa.Schema:
    """Merges the partitions' schemas in a task, so that the driver never holds all of them."""

    def merge(_: int, batches: Batches) -> Outputs:
        distinct: dict[bytes, pa.Schema] = {}
        for serialized in (cell.as_buffer() for batch in batches for cell in batch["schema"]):
            schema = pa.ipc.read_schema(serialized)
            # The metadata names a file, so only the columns tell whether two schemas are equal.
            distinct.setdefault(schema.remove_metadata().serialize().to_pybytes(), schema)
        yield Result(final_schema(merge_schemas(distinct.values(), hints)))

    schemas = inspected.having("schema", ["group", "partition", "schema"])
    (merged,) = engine.collect(engine.shuffle(schemas, ["group", "partition"], 1, merge))
    return merged


def column_hints(data: Data, encoder: Encoder) -> ColumnHints:
    """Returns the columns that a config names, and which of them it reads as ids."""
    mentioned = {*needed_columns(data, encoder, "train"), *data.lookup_columns(), *data.ids}
    inputs = {name: kind.model_inputs(name) for name, kind in encoder.kinds.items()}
    id_features = [name for name, each in inputs.items() if not (each.dense or each.projected)]
    ids = {*encoder.columns(id_features), *data.ids, *([data.group] if data.group else [])}
    ids.update(name for join in data.joins.values() for name in join.key or [])
    for aggregate in data.aggregates.values():
        ids.update(aggregate.by or [], [str(aggregate.of)] if aggregate.kind == "last" else [])
    return ColumnHints(frozenset(mentioned | identifiers(data.sql or "")), frozenset(ids))


def to_records(batch: pa.RecordBatch, wanted: ColumnRequest, name: str) -> Records:
    """Returns the wanted columns of a typed batch. `name` names its source in messages."""
    table = flattened(pa.table(list(map(in_utc, batch.columns)), batch.schema.names))
    indices = find_columns(wanted, table.column_names, name)
    columns = {column: table.column(at).combine_chunks() for column, at in indices.items()}
    return Records(columns, np.arange(len(batch)), len(batch))


def in_utc(column: pa.Array) -> pa.Array:
    """Relabels times as UTC. Spark labels them with its session's zone, which shows in text."""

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
