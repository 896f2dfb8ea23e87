"""Finds the columns by which a side table joins the log, from their names and their values.

Values alone are weak evidence for whole numbers, since the ids 1 to 900 of users are all among the
ids 1 to 1,700 of films. So such a column must also span the table's keys.
"""

import itertools
import re
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Data, Join
from xdeepfm.pipelines.autoconfig.column_types import profile_times
from xdeepfm.pipelines.autoconfig.profiles import (
    ID_NAMES,
    PREFIX_END,
    QUANTITY_NAMES,
    NamePattern,
    new_context,
    snake_case,
)
from xdeepfm.pipelines.autoconfig.sampling import RowSample
from xdeepfm.pipelines.features import hashing
from xdeepfm.pipelines.features.cells import Text
from xdeepfm.pipelines.features.values import Values
from xdeepfm.pipelines.readers.records import ColumnRequest, find_columns

NEARLY_UNIQUE = 0.9  # distinct values per row
# Columns with unrelated names need this score if they hold numbers, and this one if they hold text.
MIN_NUMBER_SCORE, MIN_TEXT_SCORE = 0.6, 0.1
MIN_LEAD = 0.9  # a second pair of columns with this fraction of the best one's score is a tie
_START_NAMES = NamePattern("from|start|since|as of|effective|snapshot|updat|modif|chang")


@dataclass
class KeyColumn:
    """A column that could be part of a key."""

    name: str
    ids: Text
    hashes: np.ndarray  # of the distinct values
    numbers: np.ndarray | None  # the distinct values, if all of them are numbers

    @property
    def is_nearly_unique(self) -> bool:
        return len(self.hashes) >= NEARLY_UNIQUE * int((self.ids.index >= 0).sum())

    @property
    def is_quantity(self) -> bool:
        has_fractions = self.numbers is not None and bool(np.nansum(self.numbers % 1))
        return self.name not in ID_NAMES and (has_fractions or self.name in QUANTITY_NAMES)

    def __str__(self) -> str:
        return f"{self.name!r} ({', '.join(each[:30] for each in self.ids.values[:3].to_pylist())})"


def key_columns(columns: dict[str, pa.Array], data: Data) -> dict[str, KeyColumn]:
    """Returns the columns that hold one id a row, read as a join reads them."""
    found = {}
    for name, cells in columns.items():
        if pa.types.is_nested(cells.type):
            continue
        ids, context = Values(cells, new_context(name, data)).ids(), new_context(name, Data())
        if len(ids.values):
            numbers = Values(ids.values, context).numbers()
            is_numeric = len(context.problems) <= 0.1 * len(numbers)
            hashes = hashing.hash_text(ids.values)
            found[name] = KeyColumn(name, ids, hashes, numbers if is_numeric else None)
    return found


@dataclass
class _Pair:
    """A column of the log and one of the table, which may hold the same ids."""

    ours: KeyColumn
    theirs: KeyColumn
    is_named: bool  # their names agree, or the user has named one of them
    score: float  # from 0 to 1, how well their values agree

    def rank(self) -> tuple[float, bool, bool]:
        """Prefers the column that comes closest to identifying the table's rows."""
        distinct = np.inf if self.theirs.is_nearly_unique else len(self.theirs.hashes)
        return distinct, self.is_named, self.is_named and self.ours.name in ID_NAMES

    def __str__(self) -> str:
        return f"the log's {self.ours} with the table's {self.theirs}"


def find_key(
    name: str, join: Join, table: RowSample, source: Data, log: dict[str, KeyColumn]
) -> bool:
    """Sets the join's `key`, `table_key` and `as_of`. Returns False if only values show the key."""
    setting, columns = f"data.joins.{name}", key_columns(table.columns, source)
    join.key = join.key and _spelled(join.key, f"{setting}.key", log, "The log")
    if join.key and len(join.key) > 1:
        join.table_key = join.table_key or join.key
    join.table_key = join.table_key and _spelled(
        join.table_key, f"{setting}.table_key", columns, "The table"
    )
    if join.table_key and len(join.table_key) > 1:
        join.key = join.key or _spelled(join.table_key, f"{setting}.key", log, "The log")
    join.as_of = join.as_of and _spelled([join.as_of], f"{setting}.as_of", columns, "The table")[0]

    times = [
        n for n, each in columns.items() if profile_times(n, table.columns[n], each.ids, source)
    ]
    is_named, further = True, []
    if not (join.key and join.table_key):
        pairs = _candidate_pairs(name, join, table, columns, log)
        pairs = [pair for pair in pairs if pair.theirs.name not in times] or pairs
        best = _best_pair(pairs, setting, columns)
        is_named, join.key, join.table_key = best.is_named, [best.ours.name], [best.theirs.name]
        further = [pair for pair in pairs if pair.is_named and pair.score and pair is not best]
    elif len(join.key) != len(join.table_key):
        raise UserError(f"{setting}.table_key must name as many columns as its key.")
    if not join.as_of and _repeats([columns[each] for each in join.table_key]):
        _complete_key(join, setting, columns, times, further)
    return is_named


def has_named_key(name: str, table: RowSample, log: dict[str, KeyColumn]) -> bool:
    """Returns whether an id of the log is named like the table, or like its first column."""
    first = next(iter(table.columns), "")
    return any(ours in ID_NAMES and _names_agree(ours, first, name) for ours in log)


def _spelled(names: list[str], key: str, columns: dict[str, KeyColumn], subject: str) -> list[str]:
    present = list(columns)
    found = find_columns(ColumnRequest(dict.fromkeys(names, key), ""), present, subject)
    return [present[at] for at in found.values()]


def _candidate_pairs(
    name: str,
    join: Join,
    table: RowSample,
    columns: dict[str, KeyColumn],
    log: dict[str, KeyColumn],
) -> list[_Pair]:
    def choices(among: dict[str, KeyColumn], declared: list[str] | None) -> list[KeyColumn]:
        if declared:
            return [among[declared[0]]]
        return [each for each in among.values() if not each.is_quantity]

    pairs, first = [], next(iter(columns), None)
    for ours, theirs in itertools.product(choices(log, join.key), choices(columns, join.table_key)):
        if theirs.name == join.as_of:
            continue
        score = _agreement(ours, theirs, table.sampled_share)
        if _names_agree(ours.name, theirs.name, name) and (score or theirs.name in ID_NAMES):
            pairs.append(_Pair(ours, theirs, True, score))
            continue
        could_be_key = theirs.is_nearly_unique or theirs.name in ID_NAMES or theirs.name == first
        if join.key:
            is_likely = score > 0
        elif ours.numbers is None:
            is_likely = score >= MIN_TEXT_SCORE
        else:  # any two columns of row numbers agree
            is_likely = score >= MIN_NUMBER_SCORE and not ours.is_nearly_unique
        if is_likely and (could_be_key or join.table_key):
            pairs.append(_Pair(ours, theirs, False, score))
    return pairs


def _names_agree(ours: str, theirs: str, table: str) -> bool:
    """Matches `user_id` with `userId` and `user`, and with `id` or `c1` in the table `users`."""

    def stem(name: str) -> str:
        own_name = snake_case(name.rpartition(PREFIX_END)[2])
        return re.sub(r"(^|_)(id|key|code|no|number)$|id$|^c\d+$", "", own_name)

    if stem(theirs) or not stem(ours):
        return bool(stem(ours)) and stem(ours).replace("_", "") == stem(theirs).replace("_", "")
    plural = re.sub("y$", "(y|ies)", re.escape(stem(ours)))
    return re.search(f"(^|_){plural}(e?s)?(_|$)", snake_case(table)) is not None


def _agreement(ours: KeyColumn, theirs: KeyColumn, sampled_share: float) -> float:
    """Returns the share of the log's values that the table has, times the share that they span."""
    is_shared = np.isin(theirs.hashes, ours.hashes)
    score = min(1.0, is_shared.sum() / len(ours.hashes) / sampled_share)
    if score and (numbers := theirs.numbers) is not None:
        shared = np.nan_to_num(numbers[is_shared])
        score *= max(((numbers >= shared.min()) & (numbers <= shared.max())).mean(), 1e-9)
    return float(score)


def _best_pair(pairs: list[_Pair], setting: str, columns: dict[str, KeyColumn]) -> _Pair:
    advice = f"Add {setting}.key=LOG_COLUMN and {setting}.table_key=TABLE_COLUMN."
    if not pairs:
        listed = ", ".join(map(str, list(columns.values())[:6]))
        raise UserError(
            f"{setting}: no column of the log clearly holds the table's ids. Its columns start "
            f"with {listed}. {advice}"
        )
    best, *others = sorted(pairs, key=lambda pair: (pair.rank(), pair.score), reverse=True)
    if not best.score:
        raise UserError(
            f"{setting}: no value matches in {best}. Spell the ids alike, with --sql or "
            f"{setting}.sql. Or is the key another column? {advice}"
        )
    for other in others[:1]:
        is_composite = best.is_named and not best.theirs.is_nearly_unique
        if (
            other.rank() == best.rank()
            and other.score >= MIN_LEAD * best.score
            and not is_composite
        ):
            raise UserError(f"{setting}: the key could match {best}, or {other}. {advice}")
    return best


def _repeats(columns: list[KeyColumn]) -> int:
    """Counts the rows that have all these columns, with the same values as an earlier row."""
    codes = np.stack([column.ids.index for column in columns], 1)
    codes = codes[(codes >= 0).all(1)]
    return len(codes) - len(np.unique(codes, axis=0))


def _complete_key(
    join: Join,
    setting: str,
    columns: dict[str, KeyColumn],
    times: list[str],
    further: list[_Pair],
) -> None:
    """Tells a key's rows apart by a second key, a time or both. The join refuses what remains."""
    assert join.key and join.table_key
    key = [columns[name] for name in join.table_key]
    further = [
        pair
        for pair in further
        if pair.theirs.name not in join.table_key and pair.ours.name not in join.key
    ]
    has_key = key[0].ids.index >= 0
    complete = [name for name in times if (columns[name].ids.index[has_key] >= 0).mean() > 0.9]
    for names, pair in [
        *(([], pair) for pair in further),
        *((complete, p) for p in [None, *further]),
    ]:
        wider = [*key, pair.theirs] if pair else key
        fitting = [name for name in names if not _repeats([*wider, columns[name]])]
        if not fitting and _repeats(wider):
            continue
        if pair:
            join.key, join.table_key = [*join.key, pair.ours.name], [each.name for each in wider]
        fitting = [name for name in fitting if name in _START_NAMES] or fitting
        if len(fitting) > 1:
            raise UserError(
                f"{setting}: the table has several rows for a key, and each could hold from "
                f"{' or '.join(map(repr, fitting))}. Add {setting}.as_of=COLUMN."
            )
        if fitting:
            join.as_of = fitting[0]
        return
