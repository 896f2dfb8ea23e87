"""A catalog table's or a query's rows as Arrow columns, for `init`, `predict` and `compare`."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Data, Spark
from xdeepfm.pipelines.engine import session
from xdeepfm.pipelines.engine.new_session import JobNeeds
from xdeepfm.pipelines.engine.properties import sql_options
from xdeepfm.pipelines.engine.session import spark_session
from xdeepfm.pipelines.engine.spark import Batches, Engine, one_row
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.readers.records import ColumnRequest, Records, find_columns, simplify
from xdeepfm.pipelines.readers.schemas import Needs
from xdeepfm.pipelines.readers.structs import flattened
from xdeepfm.pipelines.readers.whole import UNREAD
from xdeepfm.pipelines.sources import frames
from xdeepfm.pipelines.sources.frames import PARTITION, FrameSource
from xdeepfm.pipelines.sources.sql import query
from xdeepfm.pipelines.sources.sql.rewriting import ROW, ScoringQuery
from xdeepfm.pipelines.sources.staging import in_utc, places_of, row_size

log = logging.getLogger(__name__)
BATCH_ROWS = 8192
SAMPLE_ROWS = 100_000
PLACE = "xdeepfm_place"  # a column that orders the rows which a query makes of one


@dataclass
class Rows:
    """A source's rows after any query."""

    tasks: Engine
    source: FrameSource
    frame: DataFrame
    is_numbered: bool = False  # the frame then has `ROW`, `PARTITION` and `PLACE`

    def each_part(self, task: Callable[[int, Batches], Batches], schema: str) -> DataFrame:
        """Runs a task on each part. Numbered rows come in their input's order."""
        if self.is_numbered:
            order, parts = [PARTITION, ROW, PLACE], self.source.partitions
            return self.tasks.for_each_group(self.frame, order, parts, task, schema)

        def run(batches: Batches) -> Batches:
            context = TaskContext.get()
            assert context is not None
            return task(context.partitionId(), batches)

        return self.tasks.map(self.frame, run, schema)

    def streamed(self) -> Batches:
        """Yields the rows on this machine, a batch at a time."""
        for row in self.each_part(_serialised, "batch binary").toLocalIterator():
            yield from pa.ipc.open_stream(row.batch)


@contextlib.contextmanager
def opened(
    data: Data, needs: Needs, in_catalog: bool = False, key: str | None = None
) -> Iterator[Rows]:
    """Gives the rows of `data.train`, before any query, in a session of their own."""
    with contextlib.ExitStack() as stack:
        job = JobNeeds(catalog=in_catalog or data.in_catalog)
        spark = stack.enter_context(spark_session(Spark(), needs=job))
        # Spark takes the rows of our readers for a few bytes, and would broadcast them in a join.
        options = {**session.SQL, session.BATCH_ROWS: str(BATCH_ROWS)}
        stack.enter_context(sql_options(spark, options, {}))
        tasks = Engine(spark, {})
        source = stack.enter_context(
            frames.opened(tasks, data, needs, data.train or [], "train", key)
        )
        yield Rows(tasks, source, source.frame)


@contextlib.contextmanager
def queried(
    rows: Rows,
    scoring: ScoringQuery,
    wanted: ColumnRequest,
    configured: Mapping[str, str],
    null_columns: Sequence[str] = (),
    own_ids: Sequence[str] = (),
) -> Iterator[Rows]:
    """Gives the wanted columns of a query's result.

    If the query carries each row's number, an input row that it does not put out keeps its place.
    Such a row has no `PLACE`, and of the other columns only `own_ids`, which the input gives.
    """
    numbered = rows.source.numbered if scoring.row_column else None
    log_rows = numbered().where(f"not {UNREAD}").drop(UNREAD, PARTITION) if numbered else rows.frame
    present = set(map(simplify, log_rows.columns))
    nulls = {name: F.lit(None) for name in null_columns if name not in present}
    log_rows = log_rows.withColumns(nulls) if nulls else log_rows
    with query.applied(rows.tasks.spark, scoring.sql, log_rows, configured) as result:
        name = "The result of data.sql"
        if numbered is None:
            yield replace(rows, frame=wanted_columns(result, wanted, name))
            return
        # An id within a struct stays with the struct, which the query gives.
        ids = [each for each in own_ids if simplify(each) in present]
        required = {each: key for each, key in wanted.required.items() if each not in ids}
        row = str(scoring.row_column)
        made = wanted_columns(result, replace(wanted, required=required | {row: "xdeepfm"}), name)
        made = made.withColumnRenamed(row, ROW).withColumn(PLACE, F.monotonically_increasing_id())
        kept = ColumnRequest(dict.fromkeys([*ids, ROW, PARTITION], "data.ids"), wanted.label)
        places = wanted_columns(numbered(), kept, rows.source.name)
        yield replace(rows, frame=places.join(made, ROW, "left"), is_numbered=True)


def sample(data: Data, size: int) -> tuple[pa.Table, int]:
    """About `size` bytes of rows, drawn from all after `data.sql`, and how many those are."""
    with contextlib.ExitStack() as stack:
        given = stack.enter_context(opened(data, frames.needs_of(data, Encoder({}))))
        frame, source = given.frame, given.source
        if source.rejected:
            log.warning(
                f"{source.rejected:,} rows of {source.name} cannot be read, and are left out."
            )
        if data.sql:
            frame = stack.enter_context(query.applied(given.tasks.spark, data.sql, frame, {}))
        names = frame.columns
        frame = frame.toDF(*(f"c{at}" for at in range(len(names))))
        with query.naming_cause("--sql" if data.sql else "FILE"):
            ((rows, total),) = frame.agg(F.count("*"), F.sum(row_size(frame))).collect()
            if not rows:
                raise UserError(f"{'--sql leaves' if data.sql else 'The table has'} no rows.")
            drawn = frame.sample(fraction=min(1.0, size / total, SAMPLE_ROWS / rows), seed=0)
            batches = list(replace(given, frame=drawn).streamed())
    columns = (
        pa.concat_arrays([in_utc(batch[at]) for batch in batches]) for at in range(len(names))
    )
    return pa.table(list(columns), names), rows


def wanted_columns(frame: DataFrame, wanted: ColumnRequest, name: str) -> DataFrame:
    """So that Spark reads no others."""
    fields = frame.schema.fields
    places = places_of(wanted, fields, name)
    by_place = frame.toDF(*(f"c{at}" for at in range(len(fields))))
    return by_place.select(*(by_place[f"c{at}"].alias(fields[at].name) for at in places))


def to_records(batch: pa.RecordBatch, wanted: ColumnRequest, name: str) -> Records:
    table = flattened(pa.table(list(map(in_utc, batch.columns)), batch.schema.names))
    places = find_columns(wanted, table.column_names, name)
    columns = {column: table.column(at).combine_chunks() for column, at in places.items()}
    return Records(columns, np.arange(len(batch)), len(batch))


def _serialised(number: int, batches: Batches) -> Batches:
    for batch in batches:
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, batch.schema) as writer:
            writer.write_batch(batch)
        yield one_row(batch=sink.getvalue().to_pybytes())
