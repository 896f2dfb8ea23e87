"""Parses and formats the durations in a config, such as `90s`, `10m`, `24h`, `7d` or `2w`."""

import re

from xdeepfm.configs.errors import UserError

SECOND = 1_000_000  # times and durations are whole microseconds
DAY = 86_400 * SECOND
LONGEST = 36_500 * DAY
_UNITS = {
    "s|secs?|seconds?": SECOND,
    "m|mins?|minutes?": 60 * SECOND,
    "h|H|hrs?|hours?": 3600 * SECOND,
    "d|D|days?": DAY,
    "w|W|weeks?": 7 * DAY,
}


def duration(text: str, key: str = "A duration") -> int:
    """Returns the duration in microseconds. `key` names the setting in error messages."""
    if text.strip() == "0":
        return 0
    for spellings, unit in _UNITS.items():
        if match := re.fullmatch(rf"(\d{{1,12}}(?:\.\d+)?)\s*(?:{spellings})", text.strip()):
            length = round(float(match[1]) * unit)
            if length % SECOND or length > LONGEST:
                raise UserError(f"{key} must be whole seconds, and at most 100 years: not {text}.")
            return length
    raise UserError(
        f"{key} cannot be {text!r}. Give a number and a unit, as in 90s, 10m, 24h or 7d."
    )


def format_duration(length: int) -> str:
    """Returns a duration in microseconds as rounded text for a message, such as `3 days`."""
    for name, unit in (("days", DAY), ("hours", 3600 * SECOND), ("minutes", 60 * SECOND)):
        if length >= 2 * unit:
            return f"{length / unit:,.0f} {name}"
    return f"{length / SECOND:.0f} seconds"
