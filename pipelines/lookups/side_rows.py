"""Reads a side table from any source, as rows of a key, a time and the columns that are in use."""

import contextlib
import logging
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Data
from xdeepfm.pipelines.artifacts import dataset_files, owned
from xdeepfm.pipelines.artifacts.dataset_files import Reject
from xdeepfm.pipelines.engine.base import NO_COLUMNS, Engine, Frame, Outputs, Result
from xdeepfm.pipelines.features.cells import ColumnContext, is_list
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.features.values import Values
from xdeepfm.pipelines.lookups import writer
from xdeepfm.pipelines.lookups.columns import NO_KEY, ParsedColumns
from xdeepfm.pipelines.lookups.joins import KEY_TEXT, SideTable, stored_name
from xdeepfm.pipelines.readers.files import RejectedRowsError
from xdeepfm.pipelines.readers.records import ColumnRequest, Problems, Records, find_columns
from xdeepfm.pipelines.readers.schemas import ColumnHints
from xdeepfm.pipelines.sources.rejects import MAX_EXAMPLES, REJECTS_PER_FILE
from xdeepfm.pipelines.sources.side_tables import SideSource, open_table
from xdeepfm.pipelines.sources.sql.syntax import identifiers
from xdeepfm.pipelines.sources.typed_files import column_hints
from xdeepfm.pipelines.storage import ownership

log = logging.getLogger(__name__)
# Rows with a bad cell are listed under this partition number, after the files of unreadable lines.
_BAD_CELLS_PARTITION = 99_999


@dataclass(frozen=True)
class ColumnsInUse:
    """The columns that a config reads, each of which may come from the log or from a join."""

    data: Data
    encoder: Encoder
    names: list[str]
    # The columns that are read only as numbers, each with its features' own `missing` values.
    numbers: dict[str, list[str]]
    ids: set[str]

    @classmethod
    def of(cls, data: Data, encoder: Encoder) -> "ColumnsInUse":
        read = dict.fromkeys([*encoder.columns(), *data.lookup_columns()])
        numbers: dict[str, list[str]] = {
            name: [] for name in encoder.number_columns() - data.lookup_columns().keys()
        }
        for name, feature in encoder.features.items():
            numbers.get(feature.column or name, []).extend(feature.missing)
        names = [name for name in read if name not in data.aggregates]
        return cls(data, encoder, names, numbers, set(column_hints(data, encoder).text))

    def reject_unreadable(self, records: Records) -> None:
        """Parses a side table's cells as features and aggregates will, once they are joined.

        A cell that failed only then would cost every log row and every request that has its key.
        """
        features = [
            name
            for name, kind in self.encoder.kinds.items()
            if kind.raw_column(name) in records.columns
        ]
        self.encoder.parse(records, self.data, features)
        parsed = ParsedColumns(records, self.data)
        for aggregate in self.data.aggregates.values():
            summed = aggregate.of if aggregate.kind != "last" else None
            for name in records.columns.keys() & {summed, aggregate.where}:
                parsed.numbers(name)


@dataclass
class TableStats:
    """What reading a side table has found."""

    schema: pa.Schema = field(default_factory=lambda: NO_COLUMNS)  # of the rows that are kept
    bytes: int = 0
    kept: int = 0
    without_key: int = 0
    unreadable: int = 0
    rejects: list[Reject] = field(default_factory=list)  # the first unreadable rows

    def add(self, other: "TableStats") -> None:
        self.schema = other.schema if other.kept else self.schema
        self.bytes += other.bytes
        self.kept += other.kept
        self.without_key += other.without_key
        self.unreadable += other.unreadable
        self.rejects += other.rejects[: REJECTS_PER_FILE - len(self.rejects)]


@dataclass(frozen=True)
class TableReader:
    engine: Engine
    table: SideTable
    source: Data  # the options with which the table is read
    in_use: ColumnsInUse
    rows: SideSource
    rejects_folder: str

    def offered_columns(self) -> list[str]:
        """Returns the columns that the join adds, whether or not the config reads them."""
        table, names = self.table, self.rows.column_names
        join, subject = table.join, f"The table of {table.setting}"
        keys = find_columns(ColumnRequest(_key_columns(table), ""), names, subject).values()
        if join.select is None:
            positions = [at for at in range(len(names)) if at not in keys]
        else:
            selected = ColumnRequest(dict.fromkeys(join.select, f"{table.setting}.select"), "")
            positions = list(find_columns(selected, names, subject).values())
        return [join.prefix + names[at] for at in positions]

    @contextlib.contextmanager
    def read(self, columns: Mapping[str, str]) -> Iterator[tuple[Frame, TableStats]]:
        """Yields the rows, packed for `writer.write_timelines`, unless too many are unreadable.

        `columns` maps the name of each column to store to its name in the table.
        """
        table, source, in_use = self.table, self.source, self.in_use  # tasks cannot be sent `self`
        required = dict.fromkeys(columns.values(), table.setting) | _key_columns(table)

        def parse_partition(batches: Iterator[Records]) -> Outputs:
            stats = TableStats()
            for records in batches:
                rows, batch_stats = _parse(records, table, source, columns, in_use)
                stats.add(batch_stats)
                yield writer.pack_new_rows(rows, 0)
            yield Result(stats)

        wanted = ColumnRequest(required, "")
        with self.rows.mapped(wanted, table.setting, parse_partition, writer.NEW_ROWS) as frame:
            stats = TableStats()
            for partition_stats in self.engine.collect(frame):
                stats.add(partition_stats)
            self._check(stats)
            yield frame, stats

    def _check(self, stats: TableStats) -> None:
        setting, allowed = self.table.setting, self.source.max_rejected
        if stats.unreadable:
            dataset_files.write_rejects(self.rejects_folder, _BAD_CELLS_PARTITION, 0, stats.rejects)
            unreadable = stats.unreadable + self.rows.rejected
            total = stats.kept + stats.without_key + unreadable
            summary = f"{setting}: {unreadable:,} of the table's {total:,} rows cannot be read"
            examples = "".join(f"\n  {reject.reason}" for reject in stats.rejects[:MAX_EXAMPLES])
            examples += f"\nThey are in {dataset_files.rejects_url(self.rejects_folder)}"
            if unreadable > allowed * total or not stats.kept:
                raise RejectedRowsError(
                    f"{summary}, and data.max_rejected allows a share of {allowed:g}. For "
                    f"example:{examples}"
                )
            log.warning(f"{summary}, and are left out. For example:{examples}")
        if not stats.kept:
            raise UserError(f"{setting}: the table has no row with a key.")
        if stats.without_key:
            log.warning(f"{setting}: {stats.without_key:,} rows have no key, and are left out.")


@contextlib.contextmanager
def open_reader(
    engine: Engine,
    table: SideTable,
    source: Data,
    in_use: ColumnsInUse,
    wanted: list[str],
    rejects_folder: str,
) -> Iterator[TableReader]:
    """Opens a side table, from which the `wanted` columns will be read if it has them."""

    def unprefixed(names: Iterable[str]) -> set[str]:
        return {name.removeprefix(table.join.prefix) for name in names}

    mentioned = {*_key_columns(table), *unprefixed(wanted), *identifiers(source.sql or "")}
    hints = ColumnHints(
        frozenset(mentioned), frozenset({*table.table_key, *unprefixed(in_use.ids)})
    )
    ownership.remove(rejects_folder, owned.SIDE_REJECTS)
    given, sql_key = f"joins.{table.name}.url", f"{table.setting}.sql"
    with open_table(engine, source, hints, given, sql_key, rejects_folder) as rows:
        yield TableReader(engine, table, source, in_use, rows, rejects_folder)


def _key_columns(table: SideTable) -> dict[str, str]:
    """Returns the table's key and time columns, each with the config key that names it."""
    key = "table_key" if table.join.table_key else "key"
    as_of = {table.join.as_of: f"{table.setting}.as_of"} if table.join.as_of else {}
    return dict.fromkeys(table.table_key, f"{table.setting}.{key}") | as_of


def _parse(
    records: Records,
    table: SideTable,
    source: Data,
    columns: Mapping[str, str],
    in_use: ColumnsInUse,
) -> tuple[pa.RecordBatch, TableStats]:
    """Returns the rows that have a key and can be read, with the columns of a timeline."""
    parsed, rule = ParsedColumns(records, source), table.table_id_rule()
    keys = parsed.keys(table.table_key, rule)
    has_no_key = (keys == NO_KEY) & records.readable()
    if source.time:
        parsed.require_times()
    ids = (parsed.ids(name, rule) for name in table.table_key)
    texts = [text.values.take(pa.array(text.index, mask=text.index < 0)) for text in ids]
    key_texts = pc.binary_join_element_wise(*texts, ", ")

    values = {
        name: _normalise(records, column, table, source, in_use.numbers.get(name))
        for name, column in columns.items()
    }
    in_use.reject_unreadable(replace(records, columns=values))

    times = parsed.times() if source.time else np.zeros(len(keys), np.int64)
    stored = {stored_name(name): column for name, column in values.items()}
    rows = pa.record_batch({"key": keys, "time": times, KEY_TEXT: key_texts, **stored})
    rows = rows.filter(records.readable() & ~has_no_key)
    unreadable = [row for row in sorted(records.problems) if not has_no_key[row]]
    stats = TableStats(rows.schema, rows.nbytes, len(rows), int(has_no_key.sum()), len(unreadable))
    for row in unreadable:
        reason = records.problems[row].replace("data.decimal", f"{table.setting}.decimal")
        reason = f"for the key {(key_texts[row].as_py() or '')[:60]!r}, {reason}"
        stats.rejects.append(Reject(table.setting, None, reason, records.show(row)))
    return rows, stats


def _normalise(
    records: Records, column: str, table: SideTable, source: Data, number_missing: list[str] | None
) -> pa.Array:
    """Parses numbers and missing values, which the table may spell differently from the log.

    `number_missing` is None unless the column is read only as numbers.
    """
    values = records.columns[column]
    if number_missing is not None:
        options = replace(source, missing=[*source.missing, *number_missing])
        # Numbers are stored as given. Each model's feature decides whether to narrow a float32.
        as_given = ColumnContext(column, options, records.problems, legacy=True)
        return pa.array(Values(values, as_given).numbers(), from_pandas=True)
    if table.join.missing and not is_list(values):
        is_missing = Values(values, ColumnContext(column, source, Problems())).ids().index < 0
        return pc.if_else(is_missing, None, values)
    return values
