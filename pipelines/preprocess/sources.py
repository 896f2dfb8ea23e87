"""Any source as a DataFrame: tables of Spark's catalog, or files that our own readers read."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import from_arrow_schema

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Data
from xdeepfm.configs.secrets import redact
from xdeepfm.pipelines.artifacts.dataset_files import Reject
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.features.portions import Portions
from xdeepfm.pipelines.features.splits import needed_columns
from xdeepfm.pipelines.io import readers
from xdeepfm.pipelines.io.readers import whole
from xdeepfm.pipelines.io.readers.files import MissingError
from xdeepfm.pipelines.io.readers.schemas import Needs, final_schema, merge_schemas
from xdeepfm.pipelines.preprocess import query, rejects, summary
from xdeepfm.pipelines.preprocess.rejects import Rejects
from xdeepfm.pipelines.preprocess.summary import SUMMARY, Summary
from xdeepfm.pipelines.preprocess.tasks import Batches, Tasks, cached, in_sql, one_row, padded

# A row holds a part of a summary, some rejects, or a portion's Arrow schema.
_DESCRIBED = pa.schema(
    [*SUMMARY, *((name, pa.binary()) for name in ("rejects", "schema", "alike"))]
)


@dataclass
class Source:
    name: str
    frame: DataFrame
    count_rows: Callable[[], int]
    rejected: int = 0  # rows of files that cannot be read, and so are not in the frame
    # Writes those to a folder, and refuses too many of them.
    report_rejects: Callable[[str], None] = lambda folder: None


@contextlib.contextmanager
def opened(
    tasks: Tasks, data: Data, needs: Needs, names: Sequence[str], given: str
) -> Iterator[Source]:
    """The tables or files that are named for a split."""
    if data.in_catalog:
        yield of_tables(tasks, names, f"data.{given}")
    else:
        with _of_files(tasks, data, needs, names, given) as source:
            yield source


def of_tables(tasks: Tasks, names: Sequence[str], key: str) -> Source:
    frames = []
    for name in names:
        try:
            with query.naming_cause(key):
                tasks.spark.catalog.refreshTable(name)  # a session remembers a table's files
                frames.append(tasks.spark.table(name))
                frames[-1].schema  # noqa: B018 (Spark Connect looks only when it is asked)
        except UserError as error:
            if "_NOT_FOUND]" in str(error):
                raise MissingError(f"{key}: {name} does not exist in Spark's catalog.") from None
            raise
    with query.naming_cause(key):
        frame = functools.reduce(lambda first, second: first.unionByName(second), frames)
    return Source(", ".join(names), frame, frame.count)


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
    tasks: Tasks, data: Data, needs: Needs, patterns: Sequence[str], given: str
) -> Iterator[Source]:
    """A first pass finds the columns' types, and the rows that cannot be read."""
    name, portions = redact(", ".join(patterns)), Portions()
    portions.add_set(readers.list_files(patterns, f"data.{given}", data.format), lambda _: data)
    describe = summary.reporting_bad_input(
        lambda number: _describe(portions, number, data, needs, given)
    )

    def task(number: int) -> Batches:
        return (padded(rows, _DESCRIBED) for rows in describe(number))

    with cached(tasks.for_each(len(portions), task, in_sql(_DESCRIBED))) as described:
        counts = summary.total(tasks, described, len(portions)).rejects
        if not counts.read[given]:
            raise MissingError(f"data.{given} has no rows: {name}")
        if counts.rejected[given] == counts.read[given]:  # and so there may be no columns
            _, example = counts.examples[given][0]
            raise UserError(f"No row of {name} can be read. For example: {example.reason}.")
        schema = _schema(described, needs)

        def read(number: int) -> Batches:
            for piece in portions[number].pieces:
                yield from whole.read_whole(piece, data, needs, schema)

        def report_rejects(folder: str) -> None:
            unit = readers.FORMATS[data.format].unit
            rejects.write(tasks, described, counts, portions, folder)
            rejects.judge(counts, portions, data.max_rejected, unit, folder)

        spark_schema = from_arrow_schema(schema, prefer_timestamp_ntz=True)
        frame, rejected = tasks.for_each(len(portions), read, spark_schema), counts.rejected[given]
        yield Source(name, frame, lambda: counts.read[given] - rejected, rejected, report_rejects)


def _describe(portions: Portions, number: int, data: Data, needs: Needs, given: str) -> Batches:
    total, schemas, found = Summary(), [], []
    for piece in portions[number].pieces:
        described = whole.describe(piece, data, needs)
        own = [Reject(piece.url, *reject) for reject in described.rejects]
        rows = described.rows + len(own)
        total.rejects.add(Rejects.of(given, number, rows, described.lines, own))
        schemas.append(described.schema)
        found += own
    yield from rejects.to_rows(number, found, 0)
    yield total.to_rows(number)
    merged = merge_schemas(schemas, needs)
    # Its metadata names a file, so only the columns tell whether two portions are alike.
    alike = merged.remove_metadata().serialize().to_pybytes()
    yield one_row(portion=number, alike=alike, schema=merged.serialize().to_pybytes())


def _schema(described: DataFrame, needs: Needs) -> pa.Schema:
    firsts = (
        described.where("schema is not null")
        .groupBy("alike")
        .agg(F.min("portion").alias("portion"), F.min_by("schema", "portion").alias("first"))
        .select("portion", "first")
    )
    schemas = (pa.ipc.read_schema(pa.py_buffer(row.first)) for row in sorted(firsts.collect()))
    return final_schema(merge_schemas(schemas, needs))
