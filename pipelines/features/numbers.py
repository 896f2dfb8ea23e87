"""Reads numbers in any spelling. NaN stands for a missing one, and an infinity counts as missing.

A program may also have widened a float32, or rounded a long id to a float. The float32 0.7 is
0.699999988079071 as a double, which is how Python, JSON and Spark pass it on. A spreadsheet keeps
15 digits of that, and pandas' `to_json` 10 decimals. All of them are read as 0.7.
"""

import contextlib
import math
import re
import struct
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xdeepfm.pipelines.features.cells import (
    FEW,
    ColumnContext,
    Text,
    as_strings,
    content_of,
    convert_present,
    excerpt,
    may_match,
    single,
    text_and_lists,
    to_mask,
    to_text,
)
from xdeepfm.pipelines.readers.text_types import NOT_AVAILABLE

LARGEST = 1e100  # squares of sums of these still fit a double
_INFINITE = {"inf", "+inf", "-inf", "infinity", "+infinity", "-infinity"}
_TRUTH = {"true": 1.0, "false": 0.0}
# Full-width digits and signs, as East Asian keyboards type them, and a typographer's minus.
_TO_ASCII = {0xFF00 + at: 0x20 + at for at in range(1, 0x20)} | {0x2212: ord("-")}
_CURRENCY = "[$€£¥]"
_PLAIN = r"^-?[0-9]+(\.[0-9]+)?$"
DIGITS = b"0123456789"
_DIGITS_AND_SIGNS = DIGITS + b"+-eE"
_FLOAT32 = struct.Struct("f")
_FIFTEEN_DIGITS = 5.1e-15  # the relative error of a number that is printed with them
_TEN_DECIMALS = 1e10
_SPLITTER = 2.0**29 + 1  # Veltkamp's, with which a double is rounded to a float32's 24 bits
_WHOLE_FROM = 2.0**23  # no larger float32 has a fraction
_LARGE = r"^-?[0-9](?:\.[0-9]+[eE]\+?|[eE]\+)[0-9]{2}$"
# A spreadsheet saves a number of 12 digits or more as it shows it, with six of them at most.
SPREADSHEET_ROUNDED = re.compile(r"^-?[0-9]\.[0-9]{2,5}E\+(?:1[1-9]|[2-9][0-9])$")


def _grammar(point: str, group: str) -> re.Pattern[str]:
    grouped = (
        rf"[1-9]\d{{0,2}}(?:(?:[{group} '\u2019\u00a0\u202f]\d{{3}})+|(?:,\d\d)+[{group}]\d{{3}})"
    )
    number = rf"(?P<whole>{grouped}|\d*)(?:[{point}](?P<part>\d*))?(?P<power>e[+-]?\d+)?"
    return re.compile(
        rf"(?P<sign>[+-]?)(?:{_CURRENCY}\s?)?(?P<late_sign>-?){number}(?:\s?(?P<unit>%|{_CURRENCY}))?"
    )


_GRAMMARS = {".": _grammar(".", ","), ",": _grammar(",", ".")}


def parse_number(text: str, decimal: str | None) -> float:
    """Parses one number. It raises ValueError, with the reason, for other or ambiguous text."""
    spelt = text.casefold() if text.isascii() else text.casefold().translate(_TO_ASCII)
    if spelt in NOT_AVAILABLE or spelt in _INFINITE:
        return np.nan
    if spelt in _TRUTH:
        return _TRUTH[spelt]
    if spelt.startswith("(") and spelt.endswith(")"):  # an accountant's negative
        spelt = "-" + spelt[1:-1]
    elif spelt.endswith("-"):  # as SAP writes one
        spelt = "-" + spelt[:-1]
    if decimal is None and re.fullmatch(r"[^,.\d]*[1-9]\d{0,2},\d{3}[^,.\d]*", spelt):
        raise ValueError(
            "could hold a decimal or a thousands comma. Set data.decimal to ',' or '.'"
        )
    match = _GRAMMARS[decimal or "."].fullmatch(spelt)
    if not match or not (match["whole"] or match["part"]) or (match["sign"] and match["late_sign"]):
        other = "." if decimal == "," else ","
        if other in spelt and _GRAMMARS[other].fullmatch(spelt):
            raise ValueError(
                f"seems to have the decimal mark {other!r}. If so, set data.decimal to it"
            )
        raise ValueError("is not a number")
    digits = re.sub(r"\D", "", match["whole"])
    value = float(
        f"{match['sign']}{match['late_sign']}0{digits}.{match['part'] or ''}{match['power'] or ''}"
    )
    return value / 100 if match["unit"] == "%" else value


def to_numbers(column: pa.Array, context: ColumnContext) -> np.ndarray:
    """Returns one float64 for each cell.

    An entry such as libsvm's `index:value` gives its value.
    """
    cells, weights = single(column, context)
    if weights is not None:
        text, _ = text_and_lists(column)
        cells = weights if text is None else pc.coalesce(weights, text)
    if pa.types.is_integer(cells.type):
        return _unmarked(cells.to_numpy(zero_copy_only=False).astype(np.float64), context)
    if pa.types.is_float64(cells.type):
        numbers = cells.to_numpy(zero_copy_only=False).astype(np.float64)
    else:  # a float32 goes through its shortest text, so that 0.1 is the same in any file
        numbers = _from_text(cells, context)
    numbers = _unmarked(numbers if context.legacy else narrowed(numbers), context)
    if np.fmax.reduce(np.abs(numbers), initial=0) <= LARGEST:
        return numbers
    return np.where(np.isfinite(numbers), numbers.clip(-LARGEST, LARGEST), np.nan)


def plain_numbers(cells: list[Any], context: ColumnContext) -> np.ndarray | None:
    """Does what `to_numbers` does for Python values, if each is None or an ordinary number."""
    numbers = []
    for cell in cells:
        if type(cell) is float and (abs(cell) <= LARGEST or math.isnan(cell)):
            cell = cell if context.legacy else narrowed_number(cell)
        elif not (cell is None or (type(cell) is int and abs(cell) < 2**63)):
            return None
        numbers.append(cell)
    return _unmarked(np.array(numbers, np.float64), context)


def _unmarked(numbers: np.ndarray, context: ColumnContext) -> np.ndarray:
    """Returns the numbers with NaN for each that `data.missing` lists."""
    for mark in missing_numbers(context):
        numbers = np.where(numbers == mark, np.nan, numbers)
    return numbers


def missing_numbers(context: ColumnContext) -> list[float]:
    """Returns those of the marks for a missing value that are numbers."""
    marks = []
    for spelling in context.data.missing:
        with contextlib.suppress(ValueError):
            marks.append(float(spelling) if context.legacy else narrowed_number(float(spelling)))
    return marks


def cast_if_only(strings: pa.Array, allowed: bytes) -> np.ndarray | None:
    """Lets Arrow read the numbers, if they have no other bytes than these."""
    if content_of(strings).translate(None, allowed):
        return None
    return strings.cast(pa.float64()).to_numpy()


def _from_text(column: pa.Array, context: ColumnContext) -> np.ndarray:
    stored = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
    is_typed = pa.types.is_floating(stored) or pa.types.is_decimal(stored)
    decimal = "." if is_typed else context.data.decimal
    column, missing = as_strings(column, context.name), context.data.missing
    if len(column) > FEW:
        allowed = _DIGITS_AND_SIGNS if decimal == "," else _DIGITS_AND_SIGNS + b"."
        numbers = convert_present(column, missing, lambda cells: cast_if_only(cells, allowed))
        if numbers is not None:
            return numbers
    text = to_text(column, context.name, missing)
    values = np.full(len(text.values), np.nan)
    places, others = np.arange(len(values)), text.values
    if len(values) > FEW:  # Arrow reads the plain ones faster
        plain = to_mask(
            pc.match_substring_regex(others, r"^-?[0-9]+$" if decimal == "," else _PLAIN)
        )
        values[plain] = others.filter(plain).cast(pa.float64()).to_numpy()
        places, others = places[~plain], others.filter(~plain)
    reasons = {}
    for at, spelling in zip(places, others.to_pylist(), strict=True):
        try:
            values[at] = parse_number(spelling, decimal)
        except ValueError as error:
            reasons[at] = f"{excerpt(spelling)!r} {error}"
    if reasons:
        context.reject(np.isin(text.index, list(reasons)), lambda cell: reasons[text.index[cell]])
    return text.spread(values, np.nan)


def narrowed(numbers: np.ndarray) -> np.ndarray:
    """Returns the numbers, with each widened float32 as the short decimal that it stands for."""
    (places,) = ((np.floor(numbers) < numbers) & (np.abs(numbers) < _WHOLE_FROM)).nonzero()
    if not len(places):
        return numbers
    chosen = numbers[places]
    singles = chosen.astype(np.float32).astype(np.float64)
    is_near = np.abs(chosen - singles) <= _FIFTEEN_DIGITS * np.abs(singles)
    is_near |= chosen == np.rint(singles * _TEN_DECIMALS) / _TEN_DECIMALS
    is_near &= singles != np.floor(singles)
    places, numbers = places[is_near], numbers.copy()
    if len(places) <= FEW:
        numbers[places] = list(map(narrowed_number, chosen[is_near].tolist()))
    else:
        shortest = pa.array(singles[is_near].astype(np.float32)).cast(pa.string())
        numbers[places] = shortest.cast(pa.float64()).to_numpy()
    return numbers


def narrowed_number(number: float) -> float:
    """Does what `narrowed` does for one number, without the cost of an array."""
    size, scaled = abs(number), number * _SPLITTER
    if not (abs(scaled - (scaled - number) - number) < 1e-10 + 1e-14 * size and size < _WHOLE_FROM):
        return number  # as nearly every double is, it is far from any float32
    if size < 1000 and (8 * number).is_integer():
        return number  # it is short already
    (single,) = _FLOAT32.unpack(_FLOAT32.pack(number))
    is_near = (
        abs(number - single) <= _FIFTEEN_DIGITS * abs(single)
        or number == round(single * _TEN_DECIMALS) / _TEN_DECIMALS
    )
    if not is_near or single.is_integer():
        return number
    return float(np.format_float_scientific(np.float32(single)))


def rounded_floats(column: pa.Array) -> np.ndarray:
    """Marks the floats that are too large for their type to tell two whole numbers apart."""
    limit = 2.0 ** (np.finfo(f"float{column.type.bit_width}").nmant + 1)
    sizes = np.abs(column.cast(pa.float64()).to_numpy(zero_copy_only=False))
    return (sizes >= limit) & np.isfinite(sizes)


def rounded_text(text: Text) -> np.ndarray:
    """Marks the cells that are such floats in print, or numbers that a spreadsheet has cut."""
    rounded = np.zeros(len(text.values), bool)
    content = content_of(text.values)
    if (b"." in content or b"+" in content) and may_match(text.values, _LARGE):
        is_large = to_mask(pc.match_substring_regex(text.values, _LARGE))
        large = text.values.filter(is_large)
        is_cut = to_mask(pc.match_substring_regex(large, SPREADSHEET_ROUNDED.pattern))
        rounded[is_large] = is_cut | rounded_floats(large.cast(pa.float64()))
    return text.spread(rounded, False)
