"""Names the periods of retraining: `2026-03-31` for a day, and `2026-03-31T14` for some hours.

A period is named by its start, in UTC. The names sort in the order of time.
"""

import re
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta

from xdeepfm.configs.durations import DAY, SECOND, duration
from xdeepfm.configs.errors import UserError

HOUR = 3600 * SECOND
_EPOCH = datetime(1970, 1, 1)


def period_name(given: date | str) -> str:
    """Returns the usual spelling of a date, or of a date and an hour."""
    moment = given
    if isinstance(given, str):
        try:
            has_hour = re.search(r"\d[T ]\d", given)
            moment = datetime.fromisoformat(given) if has_hour else date.fromisoformat(given)
        except ValueError:
            pass
    if isinstance(moment, datetime):
        return f"{moment.astimezone(UTC) if moment.tzinfo else moment:%Y-%m-%dT%H}"
    if isinstance(moment, date):
        return moment.isoformat()
    raise UserError(f"{given!r} is not a date like 2026-03-31, or an hour like 2026-03-31T14.")


def start_of(name: str) -> int:
    """Returns the time at which a period begins, in microseconds since 1970."""
    return (datetime.fromisoformat(name) - _EPOCH) // timedelta(microseconds=1)


@dataclass(frozen=True)
class Periods:
    """Cuts time into periods of one length, in microseconds."""

    length: int = DAY

    @classmethod
    def of(cls, setting: str) -> "Periods":
        """Reads `retrain.period`."""
        length = duration(setting, "retrain.period")
        if not length or length % HOUR or DAY % length:
            raise UserError(
                f"retrain.period cannot be {setting}. Give 1d, or a number of hours that divides "
                "a day, such as 1h or 6h."
            )
        return cls(length)

    @property
    def per_day(self) -> int:
        return DAY // self.length

    def containing(self, time: int) -> str:
        start = _EPOCH + timedelta(microseconds=time // self.length * self.length)
        return period_name(start.date() if self.length == DAY else start)

    def end_of(self, name: str) -> int:
        return start_of(name) + self.length

    def shift(self, name: str, count: int) -> str:
        """Returns the period that is `count` periods later, or earlier if that is negative."""
        return self.containing(start_of(name) + count * self.length)

    def between(self, first: str, last: str) -> list[str]:
        """Returns the periods from the one that contains `first` to `last`, inclusive."""
        start = start_of(self.containing(start_of(first)))
        return [self.containing(time) for time in range(start, start_of(last) + 1, self.length)]

    def named(self, given: date | str) -> str:
        """Returns the period that `--date` names. A datetime stands for the one it falls in."""
        name = period_name(given)
        period = self.containing(start_of(name))
        if period != name and not isinstance(given, datetime):
            raise UserError(
                f"With retrain.period at {self.length // HOUR} hours, the date must be the start "
                f"of a period, such as {period}, and not {name}."
            )
        return period
