"""Any source as a DataFrame: tables of Spark's catalog, or files that our own readers read."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import from_arrow_schema

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Data
from xdeepfm.configs.secrets import redact
from xdeepfm.pipelines import readers
from xdeepfm.pipelines.artifacts.dataset_files import Reject
from xdeepfm.pipelines.engine.spark import Batches, Engine, cached, in_sql, one_row, padded
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.preprocess import summary
from xdeepfm.pipelines.preprocess.summary import SUMMARY, Summary
from xdeepfm.pipelines.readers import whole
from xdeepfm.pipelines.readers.files import MissingError
from xdeepfm.pipelines.readers.schemas import Needs, final_schema, merge_schemas
from xdeepfm.pipelines.sources import rejects
from xdeepfm.pipelines.sources.partitions import InputPartitions
from xdeepfm.pipelines.sources.raw_rows import needed_columns
from xdeepfm.pipelines.sources.rejects import Rejects
from xdeepfm.pipelines.sources.sql import query, typed_columns
from xdeepfm.pipelines.sources.sql.rewriting import ROW

# A row holds a part of a summary, some rejects, or a partition's Arrow schema and its count of rows.
_DESCRIBED = pa.schema(
    [*SUMMARY, *((name, pa.binary()) for name in ("rejects", "schema", "alike")), ("read", "int64")]
)
PARTITION = "xdeepfm_partition"  # a column


@dataclass
class FrameSource:
    name: str
    frame: DataFrame
    count_rows: Callable[[], int]
    rejected: int = 0  # rows of files that cannot be read, and so are not in the frame
    # Writes those to a folder, and refuses too many of them.
    report_rejects: Callable[[str], None] = lambda folder: None
    examples: list[tuple[str, int, str]] = field(default_factory=list)  # file, line and reason
    partitions: int = 0
    # For files: all of their rows, with the columns `whole.UNREAD`, `ROW` and `PARTITION` too.
    numbered: Callable[[], DataFrame] | None = None


@contextlib.contextmanager
def opened(
    engine: Engine,
    data: Data,
    needs: Needs,
    names: Sequence[str],
    given: str,
    key: str | None = None,
) -> Iterator[FrameSource]:
    """The tables or files that are named for a split. `key` is for messages, if not the split's."""
    key = key or f"data.{given}"
    if data.in_catalog:
        yield of_tables(engine, names, key)
    else:
        with _of_files(engine, data, needs, names, given, key) as source:
            yield source


def of_tables(engine: Engine, names: Sequence[str], key: str) -> FrameSource:
    frames = []
    for name in names:
        try:
            with query.naming_cause(key):
                engine.spark.catalog.refreshTable(name)  # a session remembers a table's files
                frames.append(engine.spark.table(name))
                frames[-1].schema  # noqa: B018 (Spark Connect looks only when it is asked)
        except UserError as error:
            if "_NOT_FOUND]" in str(error):
                raise MissingError(f"{key}: {name} does not exist in Spark's catalog.") from None
            raise
    with query.naming_cause(key):
        frame = functools.reduce(lambda first, second: first.unionByName(second), frames)
    return FrameSource(", ".join(names), frame, frame.count)


def needs_of(data: Data, encoder: Encoder) -> Needs:
    mentioned = {*needed_columns(data, encoder, "train"), *data.lookup_columns(), *data.ids}
    inputs = {name: kind.model_inputs(name) for name, kind in encoder.kinds.items()}
    as_ids = [name for name, each in inputs.items() if not (each.dense or each.projected)]
    text = {*encoder.columns(as_ids), *data.ids, *([data.group] if data.group else [])}
    text.update(name for join in data.joins.values() for name in join.key or [])
    for aggregate in data.aggregates.values():
        text.update(aggregate.by or [], [str(aggregate.of)] if aggregate.kind == "last" else [])
    return Needs(frozenset(mentioned | query.identifiers(data.sql or "")), frozenset(text))


@contextlib.contextmanager
def _of_files(
    engine: Engine, data: Data, needs: Needs, patterns: Sequence[str], given: str, key: str
) -> Iterator[FrameSource]:
    """A first pass finds the columns' types, and the rows that cannot be read."""
    name, partitions = redact(", ".join(patterns)), InputPartitions()
    files = readers.list_files(patterns, key, data.format)
    partitions.add_set(files, lambda _: data)
    needs = typed_columns.with_cleaners(needs, files, data)
    describe = summary.reporting_bad_input(
        lambda number: _describe(partitions, number, data, needs, given)
    )

    def task(number: int) -> Batches:
        return (padded(rows, _DESCRIBED) for rows in describe(number))

    with cached(engine.for_each(len(partitions), task, in_sql(_DESCRIBED))) as described:
        counts = summary.total(engine, described, len(partitions)).rejects
        if not counts.read[given]:
            raise MissingError(f"{key} has no rows: {name}")
        if counts.rejected[given] == counts.read[given]:  # and so there may be no columns
            _, example = counts.examples[given][0]
            raise UserError(f"No row of {name} can be read. For example: {example.reason}.")
        schema = _schema(described, needs)

        def read(number: int) -> Batches:
            for file_split in partitions[number].file_splits:
                yield from whole.read_whole(file_split, data, needs, schema)

        def numbered() -> DataFrame:
            sizes = sorted(
                described.where("read is not null").select("partition", "read").collect()
            )
            starts = [0, *itertools.accumulate(size for _, size in sizes)]
            added = [(whole.UNREAD, pa.bool_()), (ROW, pa.int64()), (PARTITION, pa.int32())]
            return engine.for_each(
                len(partitions),
                lambda number: _numbered(partitions, number, starts[number], data, needs, schema),
                from_arrow_schema(pa.schema([*schema, *added]), prefer_timestamp_ntz=True),
            )

        def report_rejects(folder: str) -> None:
            unit = readers.FORMATS[data.format].unit
            rejects.write(engine, described, counts, partitions, folder)
            rejects.judge(counts, partitions, data.max_rejected, unit, folder)

        spark_schema = from_arrow_schema(schema, prefer_timestamp_ntz=True)
        frame, rejected = (
            engine.for_each(len(partitions), read, spark_schema),
            counts.rejected[given],
        )
        source = FrameSource(
            name, frame, lambda: counts.read[given] - rejected, rejected, report_rejects
        )
        source.partitions, source.numbered = len(partitions), numbered
        first_lines = partitions.first_lines(counts.line_counts)
        for partition, (url, line, reason, *_) in counts.examples[given]:
            source.examples.append((url, first_lines[partition] + (line or 0), reason))
        yield source


def _numbered(
    partitions: InputPartitions,
    number: int,
    start: int,
    data: Data,
    needs: Needs,
    schema: pa.Schema,
) -> Batches:
    for file_split in partitions[number].file_splits:
        for batch in whole.read_whole(file_split, data, needs, schema, marked=True):
            batch = batch.append_column(ROW, pa.array(np.arange(start, start + len(batch))))
            yield batch.append_column(PARTITION, pa.array(np.full(len(batch), number, np.int32)))
            start += len(batch)


def _describe(
    partitions: InputPartitions, number: int, data: Data, needs: Needs, given: str
) -> Batches:
    total, schemas, found = Summary(), [], []
    for file_split in partitions[number].file_splits:
        described = whole.describe(file_split, data, needs)
        own = [Reject(file_split.url, *reject) for reject in described.rejects]
        rows = described.rows + len(own)
        total.rejects.add(Rejects.of(given, number, rows, described.lines, own))
        schemas.append(described.schema)
        found += own
    yield from rejects.to_rows(number, found, 0)
    yield total.to_rows(number)
    merged = merge_schemas(schemas, needs)
    # Its metadata names a file, so only the columns tell whether two partitions are alike.
    alike = merged.remove_metadata().serialize().to_pybytes()
    schema, read = merged.serialize().to_pybytes(), total.rejects.read[given]
    yield one_row(partition=number, alike=alike, schema=schema, read=read)


def _schema(described: DataFrame, needs: Needs) -> pa.Schema:
    firsts = (
        described.where("schema is not null")
        .groupBy("alike")
        .agg(F.min("partition").alias("partition"), F.min_by("schema", "partition").alias("first"))
        .select("partition", "first")
    )
    schemas = (pa.ipc.read_schema(pa.py_buffer(row.first)) for row in sorted(firsts.collect()))
    return final_schema(merge_schemas(schemas, needs))
