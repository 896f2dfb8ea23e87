"""Which columns hold times, and which parts of them are features."""

import numpy as np
import pyarrow as pa

from xdeepfm.configs.schema import Data
from xdeepfm.pipelines.autoconfig import names
from xdeepfm.pipelines.autoconfig.guess import MAX_UNREADABLE, Guess, left_out, new_source, share
from xdeepfm.pipelines.features.cells import Text
from xdeepfm.pipelines.features.times import time_part, to_times

HOUR, DAY, YEAR = 3600, 86400, 365 * 86400
_TIME_NAMES = names.Names("time|date|hour|(^|_)(ts|at|dt|day)$")
_CLOCKS = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p")
_DATES = [
    *("%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y"),
    *("%d/%m/%y", "%m/%d/%y", "%d-%b-%y", "%d.%m.%y"),
]
_TIME_FORMATS = [date + clock for date in _DATES for clock in _CLOCKS]
_DIGIT_FORMATS = {"%y%m%d%H": r"^\d{8}$", "%Y%m%d%H": r"^\d{10}$", "excel": r"^[34]\d{4}(\.\d+)?$"}


def guess_time(name: str, column: pa.Array, text: Text, data: Data) -> Guess | None:
    """None if the column does not hold times."""
    looks_numeric = share(text, r"^[\d.]+$") > 0.9 and share(text, r"\..*\.") < 0.9
    is_typed = pa.types.is_timestamp(column.type) or pa.types.is_date(column.type)
    if not is_typed and share(text, r"\d") < 0.9:
        return None

    def read(format: str | None) -> np.ndarray | None:
        if not is_typed and _read_times(text.values[:20], name, data, format, 0.2) is None:
            return None  # a quick way to fail
        return _read_times(column, name, data, format, MAX_UNREADABLE)

    if looks_numeric and name not in _TIME_NAMES:
        seconds = None if name in names.IDS or len(text.values) < 20 else read(None)
        if seconds is None or not _are_like_a_log(seconds):
            return None
        guess = _time_features(name, seconds, None)
        guess.notes.append("close call: these numbers are taken for times")
        return guess

    if (seconds := read(None)) is not None:
        return _time_features(name, seconds, None)
    formats = _TIME_FORMATS
    if looks_numeric:
        formats = [format for format, shape in _DIGIT_FORMATS.items() if share(text, shape) == 1]
    fitting = {format: seconds for format in formats if (seconds := read(format)) is not None}
    if not fitting:
        return None
    if len(fitting) > 1:
        choices = " or ".join(map(repr, fitting))
        return left_out(
            f"a time whose format could be {choices}: add it as {{kind: time, format: ...}}, and "
            "as data.time with data.time_format if it says when each row happened"
        )
    format, seconds = fitting.popitem()
    return _time_features(name, seconds, format)


def _are_like_a_log(seconds: np.ndarray) -> bool:
    """Ids that count up from a round number would pass for times too."""
    first, last = np.nanmin(seconds), np.nanmax(seconds)
    starts_round = first % 1e8 < 1e4 and last - first < 30 * DAY and first < 1.2e9
    return bool(first > 20 * YEAR and HOUR <= last - first <= 10 * YEAR and not starts_round)


def _read_times(
    cells: pa.Array, name: str, data: Data, format: str | None, allowed: float
) -> np.ndarray | None:
    """None if the format does not fit."""
    source = new_source(name, data)
    seconds = to_times(cells, source, format)
    if len(source.problems) > allowed * len(cells) or np.isnan(seconds).all():
        return None
    return seconds


def _time_features(name: str, seconds: np.ndarray, format: str | None) -> Guess:
    known = seconds[~np.isnan(seconds)]
    least_spans = {"hour": 0, "weekday": 0, "month": 2 * YEAR, "year": 5 * YEAR}
    parts = [
        part
        for part, span in least_spans.items()
        if np.ptp(known) > span and np.ptp(time_part(known, part)) > 0
    ]
    settings = {"kind": "time", "column": name} | ({"format": format} if format else {})
    features = {f"{name}_{part}": {**settings, "part": part} for part in parts}
    notes = [] if parts else ["its hour and weekday are constant"]
    return Guess(features, notes, seconds=seconds, time_format=format)
