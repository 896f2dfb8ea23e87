"""What a float32 becomes when a program widens it, and what a float does to a long id.

The float32 0.7 is 0.699999988079071 as a double, which is how Python, JSON and Spark pass it on.
A spreadsheet keeps 15 digits of that, and pandas' `to_json` 10 decimals. All of them are 0.7.
"""

import re
import struct

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xdeepfm.pipelines.features.cells import FEW, Text, may_match, to_mask

_FLOAT32 = struct.Struct("f")
_FIFTEEN_DIGITS = 5.1e-15  # the relative error of a number that is printed with them
_TEN_DECIMALS = 1e10
_SPLITTER = 2.0**29 + 1  # Veltkamp's, with which a double is rounded to a float32's 24 bits
_WHOLE_FROM = 2.0**23  # no larger float32 has a fraction
_LARGE = r"^-?[0-9](?:\.[0-9]+[eE]\+?|[eE]\+)[0-9]{2}$"
# A spreadsheet saves a number of 12 digits or more as it shows it, with six of them at most.
SPREADSHEET_ROUNDED = re.compile(r"^-?[0-9]\.[0-9]{2,5}E\+(?:1[1-9]|[2-9][0-9])$")


def narrowed(numbers: np.ndarray) -> np.ndarray:
    """Returns the numbers, with each widened float32 as the short decimal that it stands for."""
    (places,) = (np.abs(numbers) < _WHOLE_FROM).nonzero()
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
    if may_match(text.values, _LARGE):
        is_large = to_mask(pc.match_substring_regex(text.values, _LARGE))
        large = text.values.filter(is_large)
        is_cut = to_mask(pc.match_substring_regex(large, SPREADSHEET_ROUNDED.pattern))
        rounded[is_large] = is_cut | rounded_floats(large.cast(pa.float64()))
    return text.spread(rounded, False)
