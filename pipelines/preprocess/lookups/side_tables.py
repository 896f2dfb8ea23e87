"""Reads a join's table from any source, and stores it by key."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import CATALOG_FORMAT, Data
from xdeepfm.pipelines.artifacts import layouts
from xdeepfm.pipelines.artifacts.lookups import Entry
from xdeepfm.pipelines.features.cells import Source, is_list, to_text
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.features.numbers import to_numbers
from xdeepfm.pipelines.io import ownership, readers, storage
from xdeepfm.pipelines.io.readers import files
from xdeepfm.pipelines.io.readers.records import Records, Wanted, find_column, find_columns
from xdeepfm.pipelines.io.readers.schemas import Needs
from xdeepfm.pipelines.lookups.cells import NO_KEY, Cells
from xdeepfm.pipelines.lookups.joins import KEY_TEXT, SideTable, reading_of, stored_name
from xdeepfm.pipelines.preprocess import query, session, sources, staging, tables
from xdeepfm.pipelines.preprocess.lookups import exchange, storing
from xdeepfm.pipelines.preprocess.properties import sql_options
from xdeepfm.pipelines.preprocess.tasks import Batches, Tasks, cached

log = logging.getLogger(__name__)


@dataclass
class ColumnsInUse:
    """Those that a config reads, from the log or from any join."""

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
        return cls(own, numbers, set(sources.needs_of(data, encoder).text))


@dataclass
class _Account:
    schema: pa.Schema | None = None
    size: int = 0
    rows: int = 0
    without_key: int = 0


def reading(table: SideTable, data: Data) -> Data:
    urls, format = table.join.url or [], table.join.format
    if format is None and readers.is_delta(urls[0]):
        format = "delta"
    elif format is None:
        first = files.list_files(urls, f"{table.setting}.url")[0]
        format = readers.recognise(first.url, table.join.encoding)
    return reading_of(table.join, data, format or "csv")


def stamp(get_tasks: Callable[[], Tasks], table: SideTable, data: Data) -> str:
    """Changes when the table does. Only one in Spark's catalog needs Spark."""
    own, key = reading(table, data), f"{table.setting}.url"
    if own.format != CATALOG_FORMAT:
        return files.stamp(readers.list_files(own.train or [], key, own.format))
    source, given = sources.of_tables(get_tasks(), own.train or [], key), f"joins.{table.name}.url"
    with staging.hashed(get_tasks(), source, Data(), Wanted({}, ""), given, {}) as rows:
        return rows.described.stamp


def store(
    tasks: Tasks,
    url: str,
    table: SideTable,
    data: Data,
    in_use: ColumnsInUse,
    old: Entry | None,
    now: int,
) -> Entry:
    """Columns that were stored stay, for the earlier models that read them."""
    wanted = list(dict.fromkeys([*in_use.names, *(old.columns if old else [])]))
    settings = [str(replace(table.join, url=None)), table.join.sql, sorted(in_use.numbers.items())]
    new_stamp = storage.fingerprint([stamp(lambda: tasks, table, data), settings])
    if old and old.stamp == new_stamp and set(_found(wanted, old.offered)) <= set(old.columns):
        return replace(old, until=now)

    own, prefix = reading(table, data), table.join.prefix
    with _opened(tasks, url, table, own, in_use, wanted) as frame:
        offered = _offered(table, frame)
        columns = {
            name: found.removeprefix(prefix) for name, found in _found(wanted, offered).items()
        }
        with _rows(tasks, frame, table, own, columns, in_use.numbers) as (sent, total):
            assert total.schema is not None
            timeline = storing.Timeline(total.schema, total.size, table.timeline)
            (parts,) = storing.store(tasks, url, [timeline], sent)
    if total.without_key:
        log.warning(f"{table.setting}: {total.without_key:,} rows have no key, and are left out.")
    return Entry(table.setting, parts, now, columns=list(columns), offered=offered, stamp=new_stamp)


def _found(wanted: list[str], offered: list[str]) -> dict[str, str]:
    """The table's spelling of each wanted column that it has."""
    places = {name: find_column(name, offered, "A side table") for name in wanted}
    return {name: offered[at] for name, at in places.items() if at is not None}


@contextlib.contextmanager
def _opened(
    tasks: Tasks, url: str, table: SideTable, own: Data, in_use: ColumnsInUse, wanted: list[str]
) -> Iterator[DataFrame]:
    def unprefixed(names: list[str] | set[str]) -> set[str]:
        return {name.removeprefix(table.join.prefix) for name in names}

    as_of = [own.time] if own.time else []
    mentioned = {*table.table_key, *as_of, *unprefixed(wanted), *query.identifiers(own.sql or "")}
    needs = Needs(frozenset(mentioned), frozenset({*table.table_key, *unprefixed(in_use.ids)}))
    with contextlib.ExitStack() as stack:
        given = f"joins.{table.name}.url"
        source = stack.enter_context(sources.opened(tasks, own, needs, own.train or [], given))
        rejects = storage.join(url, f"join-{table.fingerprint}")
        ownership.remove(rejects, layouts.SIDE_REJECTS)
        source.report_rejects(rejects)
        frame, key = source.frame, f"{table.setting}.sql"
        if own.sql:
            frame = stack.enter_context(query.applied(tasks.spark, own.sql, frame, {}, key))
        yield frame


def _offered(table: SideTable, frame: DataFrame) -> list[str]:
    """The columns that the join adds, whether or not the config reads them."""
    join, names = table.join, staging.flat_names(frame.schema.fields)
    source = f"The table of {table.setting}"
    keys = find_columns(Wanted(_key_columns(table), ""), names, source).values()
    if join.select is None:
        places = [at for at in range(len(names)) if at not in keys]
    else:
        selected = Wanted(dict.fromkeys(join.select, f"{table.setting}.select"), "")
        places = list(find_columns(selected, names, source).values())
    return [join.prefix + names[at] for at in places]


def _key_columns(table: SideTable) -> dict[str, str]:
    key = "table_key" if table.join.table_key else "key"
    as_of = {table.join.as_of: f"{table.setting}.as_of"} if table.join.as_of else {}
    return dict.fromkeys(table.table_key, f"{table.setting}.{key}") | as_of


@contextlib.contextmanager
def _rows(
    tasks: Tasks,
    frame: DataFrame,
    table: SideTable,
    own: Data,
    columns: Mapping[str, str],
    numbers: Mapping[str, list[str]],
) -> Iterator[tuple[DataFrame, _Account]]:
    """As messages. `columns` has the table's name for each column to store."""
    wanted = Wanted(dict.fromkeys(columns.values(), table.setting) | _key_columns(table), "")

    def task(batches: Batches) -> Batches:
        found = _Account()
        for batch in batches:
            rows = _keyed(
                tables.to_records(batch, wanted, table.setting), table, own, columns, numbers
            )
            found.schema, found.size = rows.schema, found.size + rows.nbytes
            found.rows += len(rows)
            found.without_key += len(batch) - len(rows)
            yield exchange.packed(rows, lookup=0)
        yield exchange.account(0, found)

    chosen = tables.wanted_columns(frame, wanted, table.setting)
    with contextlib.ExitStack() as stack:
        with (
            sql_options(tasks.spark, {session.BATCH_ROWS: str(tables.BATCH_ROWS)}, {}),
            query.naming_cause(table.setting),
        ):
            sent = tasks.map(chosen, exchange.reporting_bad_input(task), exchange.MESSAGES)
            accounts = exchange.accounts(stack.enter_context(cached(sent)))
        total = _Account(next((each.schema for each in accounts if each.rows), None))
        for name in ("size", "rows", "without_key"):
            setattr(total, name, sum(getattr(each, name) for each in accounts))
        if not total.rows:
            raise UserError(f"{table.setting}: the table has no row with a key.")
        yield sent, total


def _keyed(
    records: Records,
    table: SideTable,
    own: Data,
    columns: Mapping[str, str],
    numbers: Mapping[str, list[str]],
) -> pa.RecordBatch:
    """Numbers are parsed here, since the table may spell them otherwise than the log does."""
    cells = Cells(records, own)
    keys = cells.keys(table.table_key)
    if own.time:
        cells.require_times()
    texts = [
        text.values.take(pa.array(text.index, mask=text.index < 0))
        for text in map(cells.ids, table.table_key)
    ]
    rows = {
        "key": keys,
        "time": cells.times() if own.time else np.zeros(len(keys), np.int64),
        KEY_TEXT: pc.binary_join_element_wise(*texts, ", "),
    }
    for name, source in columns.items():
        values = records.columns[source]
        if name in numbers:
            marks = replace(own, missing=[*own.missing, *numbers[name]])
            values = pa.array(
                to_numbers(values, Source(source, marks, records.problems)), from_pandas=True
            )
        elif table.join.missing and not is_list(values):
            values = pc.if_else(to_text(values, source, own.missing).index < 0, None, values)
        rows[stored_name(name)] = values
    for row, reason in records.problems.items():
        if keys[row] != NO_KEY:
            reason = reason.replace("data.decimal", f"{table.setting}.decimal")
            raise UserError(
                f"{table.setting}: for the key {rows[KEY_TEXT][row].as_py()[:60]!r}, {reason}."
            )
    return pa.record_batch(rows).filter(keys != NO_KEY)
