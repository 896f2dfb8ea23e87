"""Joins side tables to the sample of the log, so that their columns are judged like its own."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Data, Join
from xdeepfm.pipelines import readers
from xdeepfm.pipelines.autoconfig.column_types import (
    FEW_VALUES,
    detect_decimal_mark,
    profile_column,
    profile_times,
)
from xdeepfm.pipelines.autoconfig.join_keys import KeyColumn, find_key, has_named_key, key_columns
from xdeepfm.pipelines.autoconfig.profiles import (
    DAY,
    ID_NAMES,
    PREFIX_END,
    ColumnProfile,
    Profiles,
    new_context,
)
from xdeepfm.pipelines.autoconfig.sampling import RowSample, concatenate, draw_table_sample
from xdeepfm.pipelines.features.values import Values
from xdeepfm.pipelines.lookups.columns import NO_KEY, NO_TIME, ParsedColumns
from xdeepfm.pipelines.readers.records import ColumnRequest, Records, find_columns, simplify

LOW_MATCH_RATE = 0.5
Columns = dict[str, pa.Array]


@dataclass
class JoinedTable:
    """A side table, and what it adds to the sample of the log."""

    name: str
    join: Join
    source: Data  # the options with which the table is read
    sample: RowSample
    notes: list[str] = field(default_factory=list)
    added: dict[str, str] = field(default_factory=dict)  # the table's name for each added column
    rows: np.ndarray = field(default_factory=lambda: np.zeros(0, int))  # each log row's, or -1

    @property
    def setting(self) -> str:
        return f"data.joins.{self.name}"


def join_tables(log: RowSample, label_columns: set[str], data: Data) -> list[JoinedTable]:
    """Fills in `data.joins`, and adds their columns to the log, where later joins can use them."""
    waiting = [_open_table(name, join, data, log.names) for name, join in data.joins.items()]
    usable = {name: cells for name, cells in log.columns.items() if name not in label_columns}
    usable.pop(data.position or "", None)
    keys = key_columns(usable, data) if waiting else {}
    taken, done = set(map(simplify, log.names)), []
    while waiting:
        ready = (each for each in waiting if _is_ready(each, keys))
        table = next(ready, waiting[0])
        waiting = [each for each in waiting if each is not table]
        if not find_key(table.name, table.join, table.sample, table.source, keys):
            table.notes.append("close call: the key was found by its values")
        _name_added_columns(table, taken)
        added = _look_up(table, log.columns, data)
        log.columns |= added
        keys |= key_columns(added, table.source) if waiting else {}
        done.append(table)
    if any(table.join.encoding == data.encoding for table in done) and not data.in_catalog:
        is_text = "encoding" in readers.FORMATS[data.format].options
        data.encoding = data.encoding if is_text else Data().encoding  # it was meant for a table
    data.joins = {table.name: table.join for table in done}
    return done


def _is_ready(table: JoinedTable, keys: dict[str, KeyColumn]) -> bool:
    if table.join.key:
        return set(map(simplify, table.join.key)) <= set(map(simplify, keys))
    return has_named_key(table.name, table.sample, keys)


def _open_table(name: str, join: Join, data: Data, log_names: list[str]) -> JoinedTable:
    """Samples a table, and records in the join how it is read."""
    setting, source = f"data.joins.{name}", data.for_side_table(join, "csv")
    (url,) = join.url or []

    def for_this_table(message: str) -> str:
        """Rewrites advice about the log's flags and keys."""
        message = re.sub(r"set data\.(encoding)\b", r"add data.\1=NAME, such as latin-1", message)
        message = re.sub(r"--(decimal) ", r"data.\1=", message).replace("FILE", "url")
        message = message.replace("--separator", "data.separator")
        return re.sub(
            r"\bdata\.(?=encoding|decimal|separator|quoted|columns|format)", f"{setting}.", message
        )

    if join.encoding == Join().encoding:
        source.encoding = data.encoding
    known = set(map(simplify, [*log_names, *(join.table_key or [])]))
    try:
        sample = draw_table_sample(url, source, join.format or readers.table_format(url), known)
        options = frozenset() if source.in_catalog else readers.FORMATS[source.format].options
        if "decimal" in options and not (source.decimal or source.sql):
            source.decimal = data.decimal if source.separator == data.separator else None
            source.decimal = source.decimal or detect_decimal_mark(sample.columns, source)
    except UserError as error:
        raise UserError(f"{setting}: {for_this_table(str(error))}") from None

    table = JoinedTable(name, join, source, sample)
    if len(sample.names) == 1 and source.separator:
        raise UserError(f"{setting}: {url} seems to have one column. Add {setting}.separator=TEXT.")
    if source.columns and not join.columns:
        table.notes.append("it has no header")
    if sample.rejected_share:
        problem = f"{sample.rejected_share:.1%} of its rows cannot be read"
        reason = for_this_table(sample.first_problem)
        if sample.rejected_share > data.max_rejected:
            raise UserError(
                f"{setting}: {problem}, which is over data.max_rejected. In the first, {reason}."
            )
        table.notes.append(f"{problem}: {reason}")
    for option in options:
        setattr(join, option, getattr(source, option))
    if source.format != (readers.format_of(url) or "csv") or join.format:
        join.format = source.format
    return table


def _name_added_columns(table: JoinedTable, taken: set[str]) -> None:
    """Gives the join a prefix if it needs one, and adds its columns' names to those `taken`."""
    join, names = table.join, table.sample.names
    offered = [name for name in names if name not in [*(join.table_key or []), join.as_of]]
    if join.select:
        wanted = ColumnRequest(dict.fromkeys(join.select, f"{table.setting}.select"), "")
        offered = [names[at] for at in find_columns(wanted, names, "The table").values()]

    def clashes() -> list[str]:
        return [name for name in offered if simplify(join.prefix + name) in taken]

    if not join.prefix and (clashes() or "it has no header" in table.notes):
        if not table.source.columns:
            table.notes.append(f"it has a prefix, since {clashes()[0]!r} is there already")
        join.prefix = table.name + PREFIX_END
    if clashes():
        raise UserError(
            f"{table.setting} would add {join.prefix + clashes()[0]!r}, which is there already. "
            f"Add {table.setting}.prefix=TEXT with another prefix."
        )
    taken.update(simplify(join.prefix + name) for name in offered)
    table.added = {join.prefix + name: name for name in offered if name in table.sample.columns}


def _look_up(table: JoinedTable, log: Columns, data: Data) -> Columns:
    """Returns the added columns for the log's rows, and notes the match rate.

    The whole table is read, since samples of a large table and a large log share few keys. Only
    the rows that the log's sample uses are kept.
    """
    join, setting = table.join, table.setting
    assert join.key and join.table_key
    if join.as_of:
        _prepare_as_of(table, data)
    wanted = _keys_and_times(log, join.key, data if join.as_of else replace(data, time=None))
    _refuse_repeats(table, table.sample.columns)
    kept = {name: cells[:0] for name, cells in table.sample.columns.items()}
    for batch in _all_rows(table):
        _refuse_repeats(table, both := {n: concatenate([kept[n], batch[n]]) for n in kept})
        rows = _newest_rows(wanted, _keys_and_times(both, join.table_key, table.source))
        used = np.unique(rows[rows >= 0])
        kept = {name: cells.take(used) for name, cells in both.items()}
    table.rows = _newest_rows(wanted, _keys_and_times(kept, join.table_key, table.source))

    rate = float((table.rows >= 0).mean())
    if not rate:
        by_time = f", with {join.as_of!r} not after {data.time!r}" if join.as_of else ""
        raise UserError(
            f"{setting}: no sampled row of the log has a match by {', '.join(join.key)}{by_time}."
        )
    is_estimate = _is_read_by_spark(table) and table.sample.sampled_share < 1
    rate = min(1.0, rate / table.sample.sampled_share) if is_estimate else rate
    note = f"{'about ' if is_estimate else ''}{rate:.1%} of the sample's rows have a match"
    table.notes.insert(0, note if rate >= LOW_MATCH_RATE else f"only {note}: is the key right?")
    if join.table_key == join.key:
        join.table_key = None
    indices = pa.array(table.rows, mask=table.rows < 0)
    return {name: kept[own_name].take(indices) for name, own_name in table.added.items()}


def _prepare_as_of(table: JoinedTable, data: Data) -> None:
    """Finds the format of the table's times, and checks that the log has times too."""
    join, source, name = table.join, table.source, str(table.join.as_of)
    if not data.time:
        raise UserError(
            f"{table.setting} has several rows for a key, told apart by {name!r}, so the log needs "
            "a time. Add data.time=COLUMN, and data.time_format=FORMAT if that is ambiguous."
        )
    cells = table.sample.columns[name]
    values = Values(cells, new_context(name, source))
    if not join.time_format:
        profile = profile_times(name, cells, values.ids(), source)
        if profile and profile.seconds is None:
            raise UserError(
                f"{table.setting}: the format of {name!r} is ambiguous. Add one, as in "
                f"{table.setting}.time_format=%d/%m/%Y."
            )
        join.time_format = profile.time_format if profile else None
    source.time, source.time_format = name, join.time_format
    seconds = values.times(join.time_format)
    if (share := np.isnan(seconds).mean()) > data.max_rejected:
        raise UserError(
            f"{table.setting}: {share:.1%} of its rows have no readable time in {name!r}, "
            "which is over data.max_rejected. Mend them, or add "
            f"{table.setting}.time_format=FORMAT, or {table.setting}.as_of with another column."
        )
    note = f"a log row gets its key's newest row by {name!r}"
    if not np.nansum(seconds % DAY):
        note += ", from the start of that day, so it must not sum up that day"
    table.notes.append(note)


def _is_read_by_spark(table: JoinedTable) -> bool:
    return table.source.in_catalog or table.source.sql is not None


def _all_rows(table: JoinedTable) -> Iterator[Columns]:
    """Yields the table in batches. Of a catalog table or a query, it yields only the sample."""
    source, columns = table.source, table.sample.columns
    if _is_read_by_spark(table):
        yield columns
        return
    request = ColumnRequest(dict.fromkeys(columns, table.setting), source.label)
    for file in readers.list_files(source.train or [], f"{table.setting}.url", source.format):
        for split in readers.file_splits(file, source):
            for records in readers.read(split, source, request):
                yield {name: records.columns[name].filter(records.readable()) for name in columns}


def _keys_and_times(columns: Columns, key: list[str], data: Data) -> tuple[np.ndarray, np.ndarray]:
    """Returns each row's key and `data.time`. A row that lacks either gets `NO_KEY`."""
    count = len(columns[key[0]])
    parsed = ParsedColumns(Records(columns, np.arange(count), count), data)
    times = parsed.times() if data.time else np.zeros(count, np.int64)
    return np.where(times == NO_TIME, NO_KEY, parsed.keys(key)), times


def _newest_rows(
    log: tuple[np.ndarray, np.ndarray], table: tuple[np.ndarray, np.ndarray]
) -> np.ndarray:
    """Returns, for each log row, the table's newest row with its key that is not later, or -1."""
    count = len(table[0])
    keys, times = np.append(table[0], log[0]), np.append(table[1], log[1])
    order = np.lexsort((times, keys))  # it is stable, so the table's row comes first in a tie
    latest = order[np.maximum.accumulate(np.where(order < count, np.arange(len(order)), 0))]
    is_match = (latest < count) & (keys[latest] == keys[order]) & (keys[order] != NO_KEY)
    rows = np.empty(len(order), np.int64)
    rows[order] = np.where(is_match, latest, -1)
    return rows[count:]


def _refuse_repeats(table: JoinedTable, columns: Columns) -> None:
    key, setting = table.join.table_key or [], table.setting
    keys, times = _keys_and_times(columns, key, table.source)
    order = np.lexsort((times, keys))
    is_repeat = (np.diff(keys[order]) == 0) & (np.diff(times[order]) == 0)
    if len(repeats := order[1:][is_repeat & (keys[order[1:]] != NO_KEY)]):
        named = [*key, *filter(None, [table.join.as_of])]
        example = ", ".join(f"{name}={str(columns[name][repeats[0]])[:60]}" for name in named)
        raise UserError(
            f"{setting}: the table has several rows with {example}, and a join takes one. If each "
            f"holds from a time, add {setting}.as_of=COLUMN. If the key has more columns, add "
            f"'{setting}.key=[A,B]'. Otherwise keep one row for each key, as "
            f"'{setting}.sql=SELECT DISTINCT * FROM log' does for exact copies."
        )


def profile_added_columns(
    table: JoinedTable, log: RowSample, labels: np.ndarray, profiles: Profiles
) -> Profiles:
    """Adds and returns a profile for each of a table's columns, and makes the log's key an id."""
    for name in table.join.key or []:
        if (key := profiles[name]).is_numeric() and key.ids:
            key.features, key.notes = {name: {"kind": "categorical"}}, []
    is_matched = table.rows >= 0
    once = np.flatnonzero(is_matched)[np.unique(table.rows[is_matched], return_index=True)[1]]
    # Among few of a large table's rows, even a shared attribute seldom occurs twice.
    min_unique = max(20, len(once) * (1 - min(0.05, 0.25 * len(once) / table.sample.total_rows)))
    for name, own_name in table.added.items():
        cells = log.columns[name]
        profile = profile_column(name, cells, labels, table.source, log.sampled_share)
        distinct = len(profile.ids.values) if profile.ids else 0
        if profile.numbers is not None and distinct > FEW_VALUES:
            # The log repeats each key's value, which makes a quantity look like codes.
            per_key = profile_column(name, cells.take(once), labels[once], table.source, 1)
            if per_key.is_numeric():
                profile.features, profile.notes = per_key.features, per_key.notes
        if own_name != name and _are_equal(cells, log.columns.get(own_name), is_matched):
            profile = ColumnProfile.left_out(f"it is a copy of {own_name!r}")
        elif profile.ids and distinct == 1 and (profile.ids.index[is_matched] == 0).all():
            profile = ColumnProfile.left_out("it is constant")
        elif profile.kinds() == {"categorical"} and name not in ID_NAMES and distinct >= min_unique:
            unreadable = [note for note in profile.notes if note.startswith("numbers, but")]
            profile = ColumnProfile(notes=[*unreadable, "nearly every key has its own value"])
        profile.join, profile.is_row_id = table.name, False
        profiles[name] = profile
    return {name: profiles[name] for name in table.added}


def _are_equal(cells: pa.Array, others: pa.Array | None, rows: np.ndarray) -> bool:
    if others is None or pa.types.is_nested(cells.type) or pa.types.is_nested(others.type):
        return False
    first, second = (_keys_and_times({"": each}, [""], Data())[0] for each in (cells, others))
    return bool((first == second)[rows].all())
