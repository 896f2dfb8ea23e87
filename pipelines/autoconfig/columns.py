"""What kind of feature a column should be, or why it should be none."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Data
from xdeepfm.pipelines.autoconfig import names
from xdeepfm.pipelines.autoconfig.codes import FEW_VALUES, read_whole_numbers
from xdeepfm.pipelines.autoconfig.guess import MAX_UNREADABLE, Guess, left_out, new_source, share
from xdeepfm.pipelines.autoconfig.lists import guess_lists, guess_lists_in_text, holds_comma_lists
from xdeepfm.pipelines.autoconfig.times import guess_time
from xdeepfm.pipelines.features.cells import Text, is_list, to_text
from xdeepfm.pipelines.features.numbers import to_numbers
from xdeepfm.pipelines.features.spellings import in_plain_spelling
from xdeepfm.pipelines.features.values import Values
from xdeepfm.pipelines.readers.conversion import without_extension
from xdeepfm.pipelines.readers.structs import is_spark_vector

_STAND_INS = (-1, -99, -999, -9999, -99999)  # for a missing quantity
_SECOND_NAME = {"numeric": "number", "categorical": "code"}


def find_decimal(columns: dict[str, pa.Array], data: Data) -> str | None:
    """A mark is named only if numbers have commas, and one reading fits more of them."""
    unreadable = dict.fromkeys([None, ".", ","], 0)
    for name, column in columns.items():
        text = to_text(column, name)
        is_numeric = len(text.values) and share(text, r"^[^a-zA-Z|\[{]*\d[^a-zA-Z|]*$") > 0.9
        if is_numeric and share(text, r"\d[,.]\d") > 0 and not holds_comma_lists(name, text):
            failures = {}
            for mark in unreadable:
                source = new_source(name, replace(data, decimal=mark))
                to_numbers(column, source)
                failures[mark] = len(source.problems)
            if min(failures.values()) < 0.1 * len(column):  # or else these are lists
                unreadable = {mark: unreadable[mark] + failures[mark] for mark in unreadable}
    if unreadable["."] == unreadable[","] < unreadable[None]:
        raise UserError(
            "The file has numbers such as 1,234, whose comma could mark decimals or thousands. "
            "Add --decimal , or --decimal ."
        )
    return min(unreadable, key=lambda mark: unreadable[mark])


def guess_column(
    name: str, column: pa.Array, labels: np.ndarray, data: Data, sampled: float
) -> Guess:
    """`sampled` is the share of all rows that these are."""
    column = without_extension(column)
    try:
        if is_list(column) or is_spark_vector(column.type):
            return guess_lists(name, column, data)
        return _guess_scalars(name, column, labels, data, sampled)
    except (UserError, pa.ArrowException):
        return left_out(f"its type, {column.type}, cannot be read")


def _guess_scalars(
    name: str, column: pa.Array, labels: np.ndarray, data: Data, sampled: float
) -> Guess:
    written = to_text(column, name)
    text = in_plain_spelling(written, [], data.decimal)
    present, distinct = int((text.index >= 0).sum()), len(text.values)
    if not present:
        return left_out("it is empty")
    if distinct == 1 and present == len(column):
        return left_out("it is constant")
    if guess := guess_time(name, column, text, data):
        return guess

    source = new_source(name, data)
    numbers = to_numbers(column, source)
    known = numbers[~np.isnan(numbers)]
    # In a small sample of a large log, even a user's id seldom comes twice.
    repeats = present - distinct
    is_unique = present >= 20 and repeats < 0.05 * present * min(1, 5 * sampled)
    is_numeric = len(known) > 0 and len(source.problems) <= MAX_UNREADABLE * present
    if not is_numeric or share(text, "^(true|false)$") == 1 or holds_comma_lists(name, written):
        if guess := guess_lists_in_text(name, column, written, data):
            return guess
        guess = _row_id(text) if is_unique else Guess({name: {"kind": "categorical"}}, ids=text)
        if (
            guess.features
            and source.problems
            and len(known) > 0.8 * present
            and name not in names.IDS
        ):
            guess.notes.append(f"numbers, but for {next(iter(source.problems.values()))!r}")
        return guess

    kinds: tuple[str, ...] = ("numeric",)
    notes = []
    if (known == np.floor(known)).all():
        is_code = name in names.IDS or share(text, r"^0\d+$") > 0 or np.abs(known).max() > 1e14
        counts_rows = (np.diff(known) > 0).all() or np.ptp(known) < len(known)
        as_ids = new_source(name, data)
        if is_code:
            Values(column, as_ids).ids()
        if len(as_ids.problems) > MAX_UNREADABLE * present:  # it cannot name a group either
            return left_out(next(iter(as_ids.problems.values())).partition(": ")[2])
        if is_unique and (is_code or counts_rows):
            return _row_id(text)
        if is_code or (distinct <= FEW_VALUES and present > 200):
            kinds = ("categorical",)
        else:
            reading = read_whole_numbers(name, numbers, labels)
            kinds, notes = reading.kinds, [reading.note] if reading.note else []

    guess = Guess({name: {"kind": kinds[0]}}, notes, ids=text, numbers=numbers)
    for kind in kinds[1:]:
        guess.features[f"{name}_{_SECOND_NAME[kind]}"] = {"kind": kind, "column": name}
    if kinds[0] == "numeric" and (stand_in := _stand_in(known)):
        guess.features[name]["missing"] = [stand_in]
        guess.notes.append(f"{stand_in} seems to stand for missing")
    elif kinds == ("categorical",) and len(known) < present - len(source.problems):
        words = np.unique(text.index[np.isnan(numbers) & (text.index >= 0)])
        words = np.setdiff1d(words, text.index[list(source.problems)])
        guess.features[name]["missing"] = text.values.take(words).to_pylist()
    return guess


def _stand_in(known: np.ndarray) -> int | None:
    """The one negative value of a column that has no others."""
    negative = np.unique(known[known < 0])
    is_common = (known < 0).mean() >= 0.01 and len(np.unique(known)) > FEW_VALUES
    return (
        int(negative[0]) if len(negative) == 1 and negative[0] in _STAND_INS and is_common else None
    )


def _row_id(text: Text) -> Guess:
    has_spaces = share(text, r"\s") > 0  # free text is unique too, but names no row
    return Guess(
        notes=["nearly every row has its own value, like a row id"], is_row_id=not has_spaces
    )
