"""Reads times as seconds since 1970.

A time with an offset is moved to UTC; others are left alone.
"""

import contextlib
import functools
import re
from collections import Counter
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xdeepfm.pipelines.features.cells import (
    FEW,
    ColumnContext,
    byte_lengths,
    content_of,
    convert_present,
    excerpt,
    single,
    to_mask,
    to_text,
)
from xdeepfm.pipelines.features.numbers import (
    DIGITS,
    SPREADSHEET_ROUNDED,
    cast_if_only,
    parse_number,
    to_numbers,
)
from xdeepfm.pipelines.readers.records import Problems
from xdeepfm.pipelines.readers.text_types import NOT_AVAILABLE

_MONTHS = [
    "january",
    "february",
    "march",
    "april",
    "may",
    "june",
    "july",
    "august",
    "september",
    "october",
    "november",
    "december",
]
_CLOCK = re.compile(
    r"(?:,?\s+(?:at\s)?|t|:)(\d{1,2}):(\d\d)(?::(\d\d(?:[.,]\d+)?))?\s*([ap]m)?\s*(?:z|utc|gmt)?(?:([+-])(\d\d):?(\d\d)?)?$"
)
_WEEKDAY = re.compile(r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,?\s+")
_ISO = r"^[0-9]{4}-[0-9]{2}-[0-9]{2}([T ][0-9]{2}:[0-9]{2}:[0-9]{2}(\.[0-9]{1,6})?)?$"
# Within these years a double holds every microsecond, so Arrow and Python give the same seconds.
_ISO_WITH_ZONE = (
    r"^(19|20|21)[0-9]{2}-[0-9]{2}-[0-9]{2}[T ][0-9]{2}:[0-9]{2}:[0-9]{2}(\.[0-9]{1,6})?"
    r"(Z|[-+][0-9]{2}(:?[0-9]{2})?)$"
)
_ADVICE = (
    "Give its `format` (for data.time or `as_of`, `time_format`), such as '%d/%m/%Y %H:%M', "
    "'unix' or 'excel'"
)
_EXCEL_1970 = 25569  # a spreadsheet counts days
UNITS = {"unix_s": 1, "unix_ms": 10**3, "unix_us": 10**6, "unix_ns": 10**9}  # in a second
_UNIX_LAYOUTS = (None, "unix", *UNITS)
_DIGITS = re.compile(r"-?(\d+)(\.\d*)?")
_NUMBER = "^[-+\u2212(]?[0-9][0-9 ,.'\u2019\u00a0\u202f]*(?:[eE][-+]?[0-9]+)?[)]?$"
_DIGIT_LAYOUT = re.compile(r"(?:%[YymdHMS])+")
# These mean one time, whatever a column's format says: ISO 8601, and a month by its name.
_UNAMBIGUOUS = re.compile(
    r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d.*)?$|.*(?:" + "|".join(each[:3] for each in _MONTHS) + ")",
    re.IGNORECASE,
)
_FARTHEST = 1e11  # seconds from 1970, but for the year 9999, which stands for "never"
_YEAR_9999 = 2.533e11, 2.535e11
_ERA = 2.5e8  # seconds, or about 8 years
_TEN_DIGITS = 4  # the era from which seconds have them, in 2001


def parse_time(text: str, layout: str | None, unclear: str | None = None) -> float:
    """Parses one time. It raises ValueError, with the reason, for other or ambiguous text.

    Under the layout `unix`, 11, 14 or 17 digits are either far in the future, or before 1973 in the
    next finer unit. `unclear` may choose: it is "future" (for seconds only), or "early".
    """
    if text.casefold() in NOT_AVAILABLE:
        return np.nan
    if layout == "excel" and re.fullmatch(r"\d{1,6}([.,]\d*)?", text):
        return round((float(text.replace(",", ".")) - _EXCEL_1970) * 86400)
    if layout not in _UNIX_LAYOUTS:
        try:
            return _seconds(datetime.strptime(text, str(layout)))
        except (ValueError, re.error):
            return _in_spite_of_layout(text, str(layout))
    if digits := _DIGITS.fullmatch(text):
        size = len(digits[1])
        if (seconds := _from_unix(text, size, layout)) is not None:
            return seconds
        if size not in (8, 14) or text[:2] not in ("19", "20") or layout in UNITS:
            return _from_unclear(text, size, layout, unclear)
        text = f"{text[:8]}T{text[8:] or '00'}"
    try:
        return _seconds(datetime.fromisoformat(text))
    except ValueError:
        return _written_out(_WEEKDAY.sub("", text.casefold()))


def _in_spite_of_layout(text: str, layout: str) -> float:
    """Parses a time that does not fit the layout, if it is written in a way that needs none."""
    is_unix = text.isdigit() and len(text) > 9 and not _DIGIT_LAYOUT.fullmatch(layout)
    if is_unix or _UNAMBIGUOUS.match(text):
        with contextlib.suppress(ValueError):
            return parse_time(text, None)
    raise ValueError(f"does not fit the format {layout!r}")


def _from_unix(text: str, size: int, layout: str | None) -> float | None:
    """Returns the seconds, or None if neither the layout nor the digits give the unit."""
    number = float(text)
    if layout in UNITS:
        seconds = number / UNITS[layout]
        if abs(seconds) < _FARTHEST or _YEAR_9999[0] < seconds < _YEAR_9999[1]:
            return seconds
    elif layout is None and text[0] == "-":
        return None
    elif (layout and size < 11) or size == 9 or (size == 10 and text < "1990"):
        return number  # ten digits from 1990... on could be YYYYMMDDHH
    is_calendar = layout is None and size == 12 and text[:2] in ("19", "20")
    if size in (12, 13, 15, 16, 18, 19) and not is_calendar:
        return number / int(1000 ** ((size - 9) // 3))
    return None


def _from_unclear(text: str, size: int, layout: str | None, unclear: str | None) -> float:
    if layout is None:
        raise ValueError(f"could be several times. {_ADVICE}")
    if layout != "unix" or size > 19:
        raise ValueError(f"does not fit the format {layout!r}")
    if unclear == "future" and size == 11:
        return float(text)
    if unclear == "early":
        return float(text) / int(1000 ** ((size - 8) // 3))
    raise ValueError(
        f"could be in two units. Give the column's own as its format: {', '.join(UNITS)}"
    )


def _as_number(text: str, decimal: str | None) -> float | None:
    """Reads either decimal mark, since no time is so small that the mark is in doubt."""
    if re.match(_NUMBER, text):
        for mark in ",." if decimal == "," else ".,":
            with contextlib.suppress(ValueError):
                return parse_number(text, mark)
    return None


def _in_digits(text: str, layout: str | None, decimal: str | None) -> str:
    """Returns a time that is a number, in any spelling, as the digits that its layout takes."""
    is_digit_layout = bool(layout and _DIGIT_LAYOUT.fullmatch(layout))
    if not (is_digit_layout or layout == "excel" or layout in _UNIX_LAYOUTS):
        return text
    if not text.isdigit():
        if SPREADSHEET_ROUNDED.match(text):
            raise ValueError("was rounded by a spreadsheet. Save the column as text")
        if (number := _as_number(text, decimal)) is None:
            return text
        text = np.format_float_positional(number, trim="-")
    if layout and is_digit_layout and not layout.startswith("%Y"):
        # As a number, 0130 has lost the zero that tells it from 13:00.
        return text.zfill(len(layout.replace("%Y", "YYYY")))
    return text


def _seconds(moment: datetime) -> float:
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


def _written_out(text: str) -> float:
    if len(text) > 100:  # no time is so long, and the searches below are slow
        raise ValueError(f"is not a time. {_ADVICE}")
    clock = _CLOCK.search(text)
    hour, minute, second, half, sign, hours, minutes = clock.groups("") if clock else [""] * 7
    words = re.findall(
        r"[a-z]+|\d+",
        re.sub(r"(?<=\d)(st|nd|rd|th)\b", "", text[: clock.start()] if clock else text),
    )
    numbers = [word for word in words if word.isdigit()]
    months = [
        at + 1
        for word in words
        for at, name in enumerate(_MONTHS)
        if len(word) > 2 and name.startswith(word)
    ]
    if len(words) != 3 or len(numbers) + len(months) != 3 or len(months) > 1:
        raise ValueError(f"is not a time. {_ADVICE}")
    if len(numbers[0]) == 4:
        year, month, day = int(numbers[0]), (months or [int(numbers[1])])[0], int(numbers[-1])
    elif len(numbers[-1]) != 4:
        raise ValueError(f"has no four-digit year. {_ADVICE}")
    elif months:
        year, month, day = int(numbers[-1]), months[0], int(numbers[0])
    elif re.match(r"\d+\.\d+\.", text):  # with dots, the day always comes first
        day, month, year = map(int, numbers)
    else:  # 13/01 is clear, but reading it alone would drop the first 12 days of each month
        raise ValueError(f"could have the day or the month first. {_ADVICE}")
    hour_of_day = int(hour) % 12 + 12 * (half == "pm") if half else int(hour or 0)
    try:
        moment = datetime(year, month, day, hour_of_day, int(minute or 0))
    except (ValueError, OverflowError):
        raise ValueError("is not in the calendar") from None
    offset = (int(hours or 0) * 3600 + int(minutes or 0) * 60) * (-1 if sign == "-" else 1)
    return _seconds(moment) + float(second.replace(",", ".") or 0) - offset


def to_times(
    column: pa.Array, context: ColumnContext, layout: str | None, guess_unit: bool = False
) -> np.ndarray:
    """Returns each cell's seconds since 1970, with NaN for a missing time.

    With `guess_unit`, a Unix time whose digits leave its unit open is taken for an early one, and
    not rejected. That suits a feature, whose unit `column_unit` then infers.
    """
    column, _ = single(column, context)
    marks = () if context.legacy else tuple(context.data.missing)
    if _is_typed(column):
        seconds = _from_timestamps(column)
    else:
        unclear = "future" if context.legacy else "early" if guess_unit else None
        seconds = _from_text(column, context, layout, unclear)
    if marks and (moments := _marked_times(marks, layout)):
        return np.where(np.isin(seconds, moments), np.nan, seconds)
    return seconds


def _is_typed(column: pa.Array) -> bool:
    return bool(pa.types.is_timestamp(column.type) or pa.types.is_date(column.type))


def _from_text(
    column: pa.Array, context: ColumnContext, layout: str | None, unclear: str | None
) -> np.ndarray:
    data = context.data
    if layout in _UNIX_LAYOUTS and len(column) > FEW:
        seconds = _in_one_spelling(column, data.missing, layout)
        if seconds is not None:
            return seconds
    text = to_text(column, context.name, data.missing)
    values = np.full(len(text.values), np.nan)
    if layout in _UNIX_LAYOUTS:  # the common spellings, without Python
        values = _common_unix(text.values, layout)
        for pattern, zone in ((_ISO, None), (_ISO_WITH_ZONE, "UTC")):
            iso = to_mask(pc.match_substring_regex(text.values, pattern))
            with contextlib.suppress(pa.ArrowInvalid):  # those not in the calendar are found below
                values[iso] = _from_timestamps(text.values.filter(iso), zone)
    reasons = {}
    rest = np.isnan(values)
    for at, spelling in zip(
        np.flatnonzero(rest), text.values.filter(rest).to_pylist(), strict=True
    ):
        try:
            digits = spelling if context.legacy else _in_digits(spelling, layout, data.decimal)
            values[at] = parse_time(digits, layout, unclear)
        except ValueError as error:
            number = _as_number(spelling, data.decimal)
            if number is None or all(_as_number(each, ".") != number for each in data.missing):
                reasons[at] = f"{excerpt(spelling)!r} {error}"
    if reasons:
        context.reject(np.isin(text.index, list(reasons)), lambda cell: reasons[text.index[cell]])
    return text.spread(values, np.nan)


def _in_one_spelling(column: pa.Array, missing: list[str], layout: str | None) -> np.ndarray | None:
    """Reads a column of nothing but common Unix times, or of ISO times, or returns None.

    Nearly every time differs from the others, so it does not pay to find the distinct ones.
    """

    def convert(cells: pa.Array) -> np.ndarray | None:
        lengths, first = byte_lengths(cells), cells[0].as_py()
        if re.match(_ISO_WITH_ZONE, first):
            agree = pc.match_substring_regex(cells, _ISO_WITH_ZONE).true_count == len(cells)
            return _from_timestamps(cells, "UTC") if agree else None
        if re.match(_ISO, first):
            # Arrow also reads times with no seconds, which are the only ones of these lengths.
            return None if ((lengths > 10) & (lengths < 19)).any() else _from_timestamps(cells)
        numbers = cast_if_only(cells, DIGITS)
        if numbers is None or lengths.max() > 19:
            return None
        if layout not in UNITS and (lengths != np.where(numbers < 1e12, 10, 13)).any():
            return None
        seconds = _unix_seconds(numbers, layout)
        return None if np.isnan(seconds).any() else seconds

    if pa.types.is_string(column.type):
        return convert_present(column, missing, convert)
    if not pa.types.is_integer(column.type):
        return None
    numbers = column.to_numpy(zero_copy_only=False).astype(np.float64)
    seconds = _unix_seconds(numbers, layout)
    is_unread = np.isnan(seconds) != np.isnan(numbers)
    if layout not in UNITS:
        is_unread |= (numbers < 1e8) | (numbers >= 1e13)
    is_unread |= np.isin(numbers, [float(mark) for mark in missing if _DIGITS.fullmatch(mark)])
    return None if is_unread.any() else seconds


def _common_unix(values: pa.Array, layout: str | None) -> np.ndarray:
    """Reads whole numbers of a known unit, and today's seconds and milliseconds. Others are NaN."""
    pattern = r"^-?[0-9]{1,19}$" if layout in UNITS else r"^(?:[0-9]{9,10}|[1-9][0-9]{12})$"
    chosen = to_mask(pc.match_substring_regex(values, pattern))
    numbers = np.full(len(values), np.nan)
    numbers[chosen] = values.filter(chosen).cast(pa.float64()).to_numpy()
    return _unix_seconds(numbers, layout)


def _unix_seconds(numbers: np.ndarray, layout: str | None) -> np.ndarray:
    if layout in UNITS:
        seconds = numbers / UNITS[layout]
        return np.where(np.abs(seconds) < _FARTHEST, seconds, np.nan)
    return np.where(numbers >= 1e12, numbers / 1000, np.where(numbers < 1.99e9, numbers, np.nan))


@functools.lru_cache(maxsize=1024)  # each request asks again
def _marked_times(marks: tuple[str, ...], layout: str | None) -> list[float]:
    """Returns the times that stand for a missing one, such as 1970-01-01."""
    moments = []
    for mark in marks:
        with contextlib.suppress(ValueError):
            moments.append(parse_time(_in_digits(mark, layout, "."), layout))
    return moments


def count_units(
    column: pa.Array, context: ColumnContext, layout: str | None
) -> Counter[tuple[int, int]]:
    """Counts Unix times by the unit that each one's own size suggests, and by its era then."""
    context = replace(context, problems=Problems())
    column, _ = single(column, context)
    if _is_typed(column):
        return Counter()
    is_digits = pa.types.is_string(column.type) and content_of(column).isdigit()
    if not (is_digits or pa.types.is_integer(column.type)):
        text = to_text(column, context.name)
        is_number = text.spread(to_mask(pc.match_substring_regex(text.values, _NUMBER)), False)
        column = column.filter(is_number)
    numbers = to_numbers(column, context)
    numbers = numbers[np.abs(numbers) >= 1e5]  # 0 or -1 is no sign of a unit
    if layout is None:  # nor is YYYYMMDDHHMM, with or without its seconds
        numbers = numbers[~np.isin(numbers // 1e10, (19, 20)) & ~np.isin(numbers // 1e12, (19, 20))]
    units = np.searchsorted([1e10, 1e13, 1e16], np.abs(numbers), "right")
    eras = np.floor(numbers / 1000.0**units / _ERA).clip(-50, 49).astype(np.int64)
    keys, counts = np.unique(100 * units + eras + 50, return_counts=True)
    pairs = zip(keys.tolist(), counts.tolist(), strict=True)
    return Counter({(key // 100, key % 100 - 50): count for key, count in pairs})


def column_unit(found: Counter[tuple[int, int]], layout: str | None) -> str | None:
    """Returns the unit of a column, or None if each of its numbers shows its own.

    Recent times do, so a log may mix seconds and milliseconds. Dates near 1970 do not.
    """
    votes: Counter[int] = Counter()
    for (unit, _), count in found.items():
        votes[unit] += count
    usual = max(sorted(votes), key=votes.__getitem__)
    eras = [era for unit, era in found if unit == usual]
    if layout is None and (usual == 0 or set(eras) <= {-1, 0}):
        return None  # nothing says that its small numbers are Unix times
    mixed = strays = 0
    for (unit, era), count in found.items():
        if unit != usual and era > 0 and min(eras) - 1 <= era <= max(eras) + 1:
            mixed += count  # the same period, in another unit
        elif unit != usual or (usual > 0 and era in (-1, 0)):
            strays += count
    is_early = usual > 0 and min(eras) < _TEN_DIGITS
    return list(UNITS)[usual] if (strays or is_early) and mixed <= strays else None


def _from_timestamps(column: pa.Array, zone: str | None = None) -> np.ndarray:
    micros = column.cast(pa.timestamp("us", getattr(column.type, "tz", zone)), safe=False)
    return micros.cast(pa.int64()).to_numpy(zero_copy_only=False) / 1e6


def time_part(seconds: np.ndarray, part: str) -> np.ndarray:
    """Returns a part of each time, such as its hour. Monday is weekday 0."""
    moments = np.floor(np.nan_to_num(seconds)).astype(np.int64)
    hour, weekday = moments // 3600 % 24, (moments // 86400 + 3) % 7
    simple = {
        "minute": moments // 60 % 60,
        "hour": hour,
        "weekday": weekday,
        "weekend": weekday >= 5,
        "hour_of_week": weekday * 24 + hour,
    }
    values = (
        simple[part]
        if part in simple
        else getattr(pc, part)(pa.array(moments, pa.timestamp("s"))).to_numpy()
    )
    return np.where(np.isnan(seconds), np.nan, values)
