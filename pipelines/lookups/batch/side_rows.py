"""Reads a join's table from any source, as rows of a key, a time and the columns in use."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Data
from xdeepfm.pipelines.artifacts import dataset_files, layouts
from xdeepfm.pipelines.artifacts.dataset_files import Reject
from xdeepfm.pipelines.engine import exchange, session
from xdeepfm.pipelines.engine.properties import sql_options
from xdeepfm.pipelines.engine.spark import Batches, Engine, cached
from xdeepfm.pipelines.features.cells import ColumnContext, is_list
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.features.values import Values
from xdeepfm.pipelines.lookups.cells import NO_KEY, Cells
from xdeepfm.pipelines.lookups.joins import KEY_TEXT, SideTable, stored_name
from xdeepfm.pipelines.readers.files import RejectedRowsError
from xdeepfm.pipelines.readers.records import ColumnRequest, Problems, Records, find_columns
from xdeepfm.pipelines.readers.schemas import Needs
from xdeepfm.pipelines.sources import frames, staging, tables
from xdeepfm.pipelines.sources.rejects import EXAMPLES, FILE_REJECTS
from xdeepfm.pipelines.sources.sql import query
from xdeepfm.pipelines.storage import ownership

log = logging.getLogger(__name__)
_CELL_REJECTS = 99_999  # numbers their file, after those of the partitions' unreadable lines


@dataclass
class ColumnsInUse:
    """Those that a config reads, from the log or from any join."""

    data: Data
    encoder: Encoder
    names: list[str]
    numbers: dict[str, list[str]]  # those read only as numbers, with their own marks for missing
    ids: set[str]

    @classmethod
    def of(cls, data: Data, encoder: Encoder) -> "ColumnsInUse":
        names = [*encoder.columns(), *data.lookup_columns()]
        numbers: dict[str, list[str]] = {
            name: [] for name in encoder.number_columns() - data.lookup_columns().keys()
        }
        for name, feature in encoder.features.items():
            numbers.get(feature.column or name, []).extend(feature.missing)
        own = [name for name in dict.fromkeys(names) if name not in data.aggregates]
        return cls(data, encoder, own, numbers, set(frames.needs_of(data, encoder).text))

    def reject_unreadable(self, added: Records) -> None:
        """Reads a table's cells as they will be read once they are joined.

        A cell that failed only then would cost every row and request that has its key.
        """
        features = [
            name
            for name, kind in self.encoder.kinds.items()
            if kind.raw_column(name) in added.columns
        ]
        self.encoder.parse(added, self.data, features)
        cells = Cells(added, self.data)
        for aggregate in self.data.aggregates.values():
            summed = aggregate.of if aggregate.kind != "last" else None
            for name in added.columns.keys() & {summed, aggregate.where}:
                cells.numbers(name)


@dataclass
class Account:
    schema: pa.Schema | None = None
    size: int = 0
    rows: int = 0  # that are kept
    without_key: int = 0
    unreadable: int = 0
    rejects: list[Reject] = field(default_factory=list)  # the first of those

    def add(self, other: "Account") -> None:
        self.schema = other.schema if other.rows else self.schema
        self.size, self.rows = self.size + other.size, self.rows + other.rows
        self.without_key += other.without_key
        self.unreadable += other.unreadable
        self.rejects += other.rejects[: FILE_REJECTS - len(self.rejects)]


@dataclass
class OpenTable:
    table: SideTable
    own: Data  # how its files are read
    in_use: ColumnsInUse
    source: frames.FrameSource
    frame: DataFrame  # after any query
    rejects: str  # the folder for them

    def offered(self) -> list[str]:
        """Returns the columns that the join adds, whether or not the config reads them."""
        table, names = self.table, staging.flat_names(self.frame.schema.fields)
        join, source = table.join, f"The table of {table.setting}"
        keys = find_columns(ColumnRequest(_key_columns(table), ""), names, source).values()
        if join.select is None:
            places = [at for at in range(len(names)) if at not in keys]
        else:
            selected = ColumnRequest(dict.fromkeys(join.select, f"{table.setting}.select"), "")
            places = list(find_columns(selected, names, source).values())
        return [join.prefix + names[at] for at in places]

    @contextlib.contextmanager
    def rows(
        self, engine: Engine, columns: Mapping[str, str]
    ) -> Iterator[tuple[DataFrame, Account]]:
        """Yields them as messages. `columns` has the table's name for each column to store."""
        table, own, in_use = self.table, self.own, self.in_use
        wanted = ColumnRequest(
            dict.fromkeys(columns.values(), table.setting) | _key_columns(table), ""
        )

        def task(batches: Batches) -> Batches:
            total = Account()
            for batch in batches:
                records = tables.to_records(batch, wanted, table.setting)
                rows, found = _keyed(records, table, own, columns, in_use)
                total.add(found)
                yield exchange.packed(rows, lookup=0)
            yield exchange.account(0, total)

        chosen = tables.wanted_columns(self.frame, wanted, table.setting)
        with contextlib.ExitStack() as stack:
            with (
                sql_options(engine.spark, {session.BATCH_ROWS: str(tables.BATCH_ROWS)}, {}),
                query.naming_cause(table.setting),
            ):
                sent = engine.map(chosen, exchange.reporting_bad_input(task), exchange.MESSAGES)
                total = Account()
                for account in exchange.accounts(stack.enter_context(cached(sent))):
                    total.add(account)
            self._judge(total)
            yield sent, total

    def _judge(self, total: Account) -> None:
        setting, allowed = self.table.setting, self.own.max_rejected
        if total.unreadable:
            dataset_files.write_rejects(self.rejects, _CELL_REJECTS, 0, total.rejects)
            unreadable = total.unreadable + self.source.rejected
            read = total.rows + total.without_key + unreadable
            found = f"{setting}: {unreadable:,} of the table's {read:,} rows cannot be read"
            examples = "".join(f"\n  {reject.reason}" for reject in total.rejects[:EXAMPLES])
            examples += f"\nThey are in {dataset_files.rejects_url(self.rejects)}"
            if unreadable > allowed * read or not total.rows:
                raise RejectedRowsError(
                    f"{found}, and data.max_rejected allows a share of {allowed:g}. For "
                    f"example:{examples}"
                )
            log.warning(f"{found}, and are left out. For example:{examples}")
        if not total.rows:
            raise UserError(f"{setting}: the table has no row with a key.")
        if total.without_key:
            log.warning(f"{setting}: {total.without_key:,} rows have no key, and are left out.")


@contextlib.contextmanager
def opened(
    engine: Engine,
    rejects: str,
    table: SideTable,
    own: Data,
    in_use: ColumnsInUse,
    wanted: list[str],
) -> Iterator[OpenTable]:
    def unprefixed(names: list[str] | set[str]) -> set[str]:
        return {name.removeprefix(table.join.prefix) for name in names}

    as_of = [own.time] if own.time else []
    mentioned = {*table.table_key, *as_of, *unprefixed(wanted), *query.identifiers(own.sql or "")}
    needs = Needs(frozenset(mentioned), frozenset({*table.table_key, *unprefixed(in_use.ids)}))
    with contextlib.ExitStack() as stack:
        given = f"joins.{table.name}.url"
        source = stack.enter_context(frames.opened(engine, own, needs, own.train or [], given))
        ownership.remove(rejects, layouts.SIDE_REJECTS)
        source.report_rejects(rejects)
        frame, key = source.frame, f"{table.setting}.sql"
        if own.sql:
            frame = stack.enter_context(query.applied(engine.spark, own.sql, frame, {}, key))
        yield OpenTable(table, own, in_use, source, frame, rejects)


def _key_columns(table: SideTable) -> dict[str, str]:
    key = "table_key" if table.join.table_key else "key"
    as_of = {table.join.as_of: f"{table.setting}.as_of"} if table.join.as_of else {}
    return dict.fromkeys(table.table_key, f"{table.setting}.{key}") | as_of


def _keyed(
    records: Records, table: SideTable, own: Data, columns: Mapping[str, str], in_use: ColumnsInUse
) -> tuple[pa.RecordBatch, Account]:
    """Returns the rows that have a key and can be read.

    Numbers are parsed here, since the table may spell them otherwise than the log does.
    """
    cells, rule = Cells(records, own), table.table_ids()
    keys = cells.keys(table.table_key, rule)
    is_keyless = (keys == NO_KEY) & records.readable()
    if own.time:
        cells.require_times()
    ids = (cells.ids(name, rule) for name in table.table_key)
    texts = [text.values.take(pa.array(text.index, mask=text.index < 0)) for text in ids]
    key_texts = pc.binary_join_element_wise(*texts, ", ")

    added = {}
    for name, source in columns.items():
        values = records.columns[source]
        if name in in_use.numbers:
            marks = replace(own, missing=[*own.missing, *in_use.numbers[name]])
            # They are stored as given. Each model's feature decides whether to narrow a float32.
            as_given = ColumnContext(source, marks, records.problems, legacy=True)
            values = pa.array(Values(values, as_given).numbers(), from_pandas=True)
        elif table.join.missing and not is_list(values):
            is_missing = Values(values, ColumnContext(source, own, Problems())).ids().index < 0
            values = pc.if_else(is_missing, None, values)
        added[name] = values
    in_use.reject_unreadable(replace(records, columns=added))

    times = cells.times() if own.time else np.zeros(len(keys), np.int64)
    stored = {stored_name(name): values for name, values in added.items()}
    rows = pa.record_batch({"key": keys, "time": times, KEY_TEXT: key_texts, **stored})
    rows = rows.filter(records.readable() & ~is_keyless)
    unreadable = [row for row in sorted(records.problems) if not is_keyless[row]]
    found = Account(rows.schema, rows.nbytes, len(rows), int(is_keyless.sum()), len(unreadable))
    for row in unreadable:
        reason = records.problems[row].replace("data.decimal", f"{table.setting}.decimal")
        reason = f"for the key {(key_texts[row].as_py() or '')[:60]!r}, {reason}"
        found.rejects.append(Reject(table.setting, None, reason, records.show(row)))
    return rows, found
