"""Opens the table of a join. Files need Spark only if the join has a query."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

import pyarrow as pa

from xdeepfm.configs.schema import Data
from xdeepfm.pipelines.engine.base import Batches, Engine, Frame, Outputs
from xdeepfm.pipelines.readers.arrow_types import flat_names
from xdeepfm.pipelines.readers.records import ColumnRequest, Records, find_columns
from xdeepfm.pipelines.readers.schemas import ColumnHints
from xdeepfm.pipelines.sources.typed_files import TypedFiles, open_typed_files, to_records

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

    from xdeepfm.pipelines.engine.spark import SparkEngine


@dataclass
class SideSource:
    """The rows of a join's table, after any query."""

    engine: Engine
    column_names: list[str]  # with struct members as `struct.member`
    rejected: int  # the lines of its files that could not be read
    rows: "TypedFiles | DataFrame"

    @contextlib.contextmanager
    def mapped(
        self,
        wanted: ColumnRequest,
        name: str,
        task: Callable[[Iterator[Records]], Outputs],
        schema: pa.Schema,
    ) -> Iterator[Frame]:
        """Runs a task on the wanted columns of each partition, and yields its cached output.

        `name` names the table in messages.
        """

        def run(batches: Batches) -> Outputs:
            return task(to_records(batch, wanted, name) for batch in batches)

        if isinstance(self.rows, TypedFiles):
            find_columns(wanted, self.column_names, name)  # reports a missing column at once
            read, count = self.rows.reader.batches, len(self.rows.partition_rows)
            step = self.engine.generate(count, lambda partition: run(read(partition)), schema)
            with self.engine.cached(step) as output:
                yield output
            return

        from xdeepfm.pipelines.engine.spark import SparkFrame
        from xdeepfm.pipelines.sources import tables

        step = self.engine.map(
            SparkFrame(tables.select_wanted(self.rows, wanted, name)), run, schema
        )
        with contextlib.ExitStack() as stack:
            with self.engine.batch_rows(tables.BATCH_ROWS), tables.explaining_errors(name):
                output = stack.enter_context(self.engine.cached(step))
            yield output


@contextlib.contextmanager
def open_table(
    engine: Engine, data: Data, hints: ColumnHints, given: str, sql_key: str, rejects_folder: str
) -> Iterator[SideSource]:
    """Opens `data.train`, where `data` holds the join's own options, and reports its bad lines.

    Messages call the table `data.{given}` and its query `sql_key`. A catalog table or a query needs
    a `SparkEngine`.
    """
    names, key = data.train or [], f"data.{given}"
    if not (data.in_catalog or data.sql):
        with open_typed_files(engine, data, hints, names, given, key) as files:
            files.report_rejects(rejects_folder)
            yield SideSource(engine, flat_names(files.reader.schema), files.rejected, files)
        return

    from xdeepfm.pipelines.sources import tables

    on_spark = cast("SparkEngine", engine)
    with contextlib.ExitStack() as stack:
        source = stack.enter_context(tables.open_source(on_spark, data, hints, names, given))
        if source.files:
            source.files.report_rejects(rejects_folder)
        rows = source.frame
        if data.sql:
            rows = stack.enter_context(
                tables.run_query(on_spark.spark, data.sql, rows, {}, sql_key)
            )
        yield SideSource(engine, tables.flat_names(rows.schema.fields), source.rejected, rows)


def catalog_fingerprint(engine: "SparkEngine", names: Sequence[str], key: str, given: str) -> str:
    """Returns a fingerprint of the rows of catalog tables, which takes one pass over them."""
    from xdeepfm.pipelines.sources import staging, tables

    source = tables.open_catalog_tables(engine.spark, names, key)
    with staging.hash_rows(engine, source, Data(), ColumnRequest({}, ""), given, {}) as rows:
        return rows.described.fingerprint
