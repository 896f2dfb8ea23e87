"""Works out from earlier periods what is usual for a period, which the data checks compare it with.

A day is compared with earlier days, and an hour with the same hour of earlier days. Until there is
such an hour, the hours just before it give a rough baseline.
"""

import functools
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from xdeepfm.configs.durations import DAY
from xdeepfm.configs.periods import Periods, start_of
from xdeepfm.pipelines.artifacts.results import DayHealth
from xdeepfm.pipelines.artifacts.versions import Day, Registry, ValueSketch, read_sketches

HISTORY_DAYS = 28  # the number of earlier days that a baseline reads one record of
MEDIAN_DAYS = 5  # the number of similar days whose median is taken
THREE_SIGMAS = 3 * 1.4826  # in median absolute deviations
READING_THREADS = 16  # an object store needs a request for each record

Measure = Callable[[DayHealth], float | None]


def kept_samples(periods: Periods) -> int:
    """Returns how many periods keep their value samples. A rollback may need seven older ones."""
    return _reference_periods(periods) + 7


def _reference_periods(periods: Periods) -> int:
    """Returns how far back a reference is looked for. With hours, a fault may last a weekend."""
    return max(14, 3 * periods.per_day)


@dataclass(frozen=True)
class UsualRange:
    """The usual values of one measure, which lie between two medians.

    One is the median of the recent days of the same kind: weekdays, or weekend days. The other is
    the median for the same day of the week. A rough range spans all the values that it comes from.
    """

    low: float
    high: float
    count: int  # the number of values behind the first median
    spread: float = 0.0  # three standard deviations among days of that kind, if there are enough
    surprises: tuple[float, ...] = ()  # how far each earlier value was from its own first median
    is_guess: bool = False  # True if there has been no day of that kind, as on the first weekend
    is_rough: bool = False  # True if the values are from other hours, or are for whole periods

    def deviation(self, prior: float) -> float:
        """Estimates the standard deviation of a healthy period's distance from this range.

        `prior` counts as one more surprise, so that a short history gives wide limits. Outliers,
        such as a day that was forced, are clipped.
        """
        if self.is_rough:
            return 2 * prior
        largest = max(2 * prior, 4 * statistics.median(self.surprises or [0.0]))
        squares = [prior**2, *(min(surprise, largest) ** 2 for surprise in self.surprises)]
        return float((statistics.fmean(squares) + self.is_guess * prior**2) ** 0.5)


@dataclass(frozen=True)
class ReferenceDay:
    """The earlier period with which a column's values are compared."""

    date: str
    periods_ago: int
    sample: ValueSketch
    health: DayHealth


class Baseline:
    """The periods before a given one, back to the last that was accepted as a lasting change.

    With `is_partial`, the rows to check are only a part of their period, such as its late files.
    Every range is then rough. `with_own` puts the period's own record into the baseline.
    """

    def __init__(
        self,
        registry: Registry,
        date: str,
        periods: Periods,
        is_partial: bool = False,
        with_own: bool = False,
    ) -> None:
        self.date, self.periods, self.is_partial = date, periods, is_partial
        self._record = functools.cache(registry.day)
        self._samples = functools.cache(lambda date: read_sketches(registry.day_folder(date)))
        earlier = [
            other
            for other in reversed(registry.dates())
            if other < date or (with_own and other == date)
        ]
        # If `retrain.period` has changed between days and hours, the older records are not alike.
        alike = [other for other in earlier if periods.containing(start_of(other)) == other]
        same_hour = [other for other in alike if (start_of(date) - start_of(other)) % DAY == 0]
        same_hour, recent = same_hour[:HISTORY_DAYS], alike[: periods.per_day]
        with ThreadPoolExecutor(READING_THREADS) as pool:
            records = list(filter(None, pool.map(self._record, {*same_hour, *recent})))

        # Most hours' records are not read, so each record passes on the last accepted change.
        self.start = max(map(_baseline_start, records), default="")
        self._same_hour, self._recent = list(self._read(same_hour)), list(self._read(recent))
        self._references = alike[: _reference_periods(periods)]

    @property
    def is_hourly(self) -> bool:
        return self.periods.per_day > 1

    def range(self, *path: str) -> UsualRange | None:
        """Returns the range of the measure at this path, or None if no accepted period has it."""
        return self.range_of(lambda health: measure_at(health, *path))

    def range_of(self, measure: Measure) -> UsualRange | None:
        """Returns the range of a measure that is worked out from a period's record."""
        values = _accepted_values(self._same_hour, measure)
        if self.is_partial or not values:
            rough = list((values or _accepted_values(self._recent, measure)).values())
            return UsualRange(min(rough), max(rough), 1, is_rough=True) if rough else None

        same_kind = _of_same_kind(values, self.date)
        same_weekday = [v for date, v in values.items() if _weekday(date) == _weekday(self.date)]
        similar = same_kind or list(values.values())
        medians = [statistics.median(own[:MEDIAN_DAYS]) for own in (similar, same_weekday) if own]
        spread = 0.0
        if len(similar) >= MEDIAN_DAYS:
            middle = statistics.median(similar)
            spread = THREE_SIGMAS * statistics.median(abs(value - middle) for value in similar)
        surprises = tuple(
            abs(value - statistics.median(before[:MEDIAN_DAYS]))
            for date, value in values.items()
            if (before := _of_same_kind(values, date))
        )
        count = min(len(similar), MEDIAN_DAYS)
        return UsualRange(min(medians), max(medians), count, spread, surprises, not same_kind)

    def reference_day(
        self, column: str, sample: ValueSketch, or_day_before: bool = False
    ) -> ReferenceDay | None:
        """Returns the eligible period that shares the most values with this sample of a column.

        With `or_day_before`, the same hour of the day before is eligible too.
        """
        eligible = list(self._eligible(column, self._references))
        if or_day_before and self.is_hourly:
            eligible += self._eligible(column, [day.date for day in self._same_hour[:1]])
        return max(eligible, key=lambda day: sample.share_in(day.sample), default=None)

    def _eligible(self, column: str, dates: Sequence[str]) -> Iterator[ReferenceDay]:
        """Yields the last period in which a column was sound, and any that was forced since.

        That period may have been refused for another cause, so one refusal does not lead to the
        next.
        """
        for day in self._read(dates):
            is_sound = column not in day.health.get("faulty_columns", {})
            if (is_sound or not day.faults) and (sample := self._samples(day.date).get(column)):
                periods_ago = (start_of(self.date) - start_of(day.date)) // self.periods.length
                yield ReferenceDay(day.date, periods_ago, sample, day.health)
                if is_sound:
                    return

    def _read(self, dates: Sequence[str]) -> Iterator[Day]:
        return (day for date in dates if date >= self.start and (day := self._record(date)))


def _baseline_start(day: Day) -> str:
    return day.date if day.is_new_normal else day.health.get("baseline_start", "")


def _accepted_values(days: Sequence[Day], measure: Measure) -> dict[str, float]:
    return {
        day.date: value
        for day in days
        if not day.faults and (value := measure(day.health)) is not None
    }


def _weekday(date: str) -> int:
    return datetime.fromisoformat(date).weekday()


def _of_same_kind(values: Mapping[str, float], date: str) -> list[float]:
    """Returns the values from before a date that are, like it, of weekdays or of weekends."""
    is_weekend = _weekday(date) >= 5
    return [v for day, v in values.items() if day < date and (_weekday(day) >= 5) == is_weekend]


def measure_at(health: DayHealth, *path: str) -> float | None:
    """Returns the measure at a path of keys, such as ("columns", "price", "missing"), or None."""
    node: Mapping[str, Any] = health
    for key in path[:-1]:
        node = node.get(key, {})
    return node.get(path[-1])
