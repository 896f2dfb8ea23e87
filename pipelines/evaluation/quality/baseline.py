"""Works out from earlier days what is usual for a day, which the data checks compare it with."""

import datetime
import functools
import statistics
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from xdeepfm.pipelines.artifacts.results import DayHealth
from xdeepfm.pipelines.artifacts.versions import Day, Registry, ValueSketch, read_sketches

HISTORY_DAYS = 28  # the number of earlier days' records that a baseline reads
SAMPLED_DAYS = 14  # how many of those, newest first, can serve as a reference day
MEDIAN_DAYS = 5  # the number of similar days whose median is taken
THREE_SIGMAS = 3 * 1.4826  # in median absolute deviations


@dataclass(frozen=True)
class UsualRange:
    """The usual values of one measure, which lie between two medians.

    One is the median of the recent days of the same kind: weekdays, or weekend days. The other is
    the median for the same day of the week.
    """

    low: float
    high: float
    spread: float  # three standard deviations among days of that kind, or 0 if there are too few
    is_guess: bool  # True if there has been no day of that kind yet, as on the first weekend


@dataclass(frozen=True)
class ReferenceDay:
    """The earlier day with which a column's values are compared."""

    date: str
    days_ago: int
    sample: ValueSketch
    spelling: str | None


class Baseline:
    """The days before a date, back to the last one that was accepted as a lasting change."""

    def __init__(self, registry: Registry, date: str) -> None:
        self.date = datetime.date.fromisoformat(date)
        self.days: list[Day] = []  # newest first
        for day in registry.days_before(date, HISTORY_DAYS):
            self.days.append(day)
            if day.is_new_normal:
                break
        self._samples = functools.cache(lambda date: read_sketches(registry.day_folder(date)))

    def range(self, *path: str) -> UsualRange | None:
        """Returns the range of the measure at this path, or None if no accepted day has it."""
        values = {
            datetime.date.fromisoformat(day.date): value
            for day in self.days
            if not day.faults and (value := measure_at(day.health, *path)) is not None
        }
        if not values:
            return None
        weekday = self.date.weekday()
        same_kind = [v for date, v in values.items() if (date.weekday() >= 5) == (weekday >= 5)]
        same_weekday = [v for date, v in values.items() if date.weekday() == weekday]
        similar = same_kind or list(values.values())
        medians = [statistics.median(own[:MEDIAN_DAYS]) for own in (similar, same_weekday) if own]
        spread = 0.0
        if len(similar) >= MEDIAN_DAYS:
            middle = statistics.median(similar)
            spread = THREE_SIGMAS * statistics.median(abs(value - middle) for value in similar)
        return UsualRange(min(medians), max(medians), spread, is_guess=not same_kind)

    def reference_day(self, column: str, sample: ValueSketch) -> ReferenceDay | None:
        """Returns the eligible day that shares the most values with this sample of a column."""
        eligible = self._eligible_days(column)
        return max(eligible, key=lambda day: sample.share_in(day.sample), default=None)

    def _eligible_days(self, column: str) -> Iterator[ReferenceDay]:
        """Yields the last day on which a column was sound, and any day that was forced since.

        That day may have been refused for another cause, so one refusal does not lead to the next.
        """
        for day in self.days[:SAMPLED_DAYS]:
            is_sound = column not in day.health.get("faulty_columns", {})
            if (is_sound or not day.faults) and (sample := self._samples(day.date).get(column)):
                days_ago = (self.date - datetime.date.fromisoformat(day.date)).days
                spelling = day.health.get("columns", {}).get(column, {}).get("spelling")
                yield ReferenceDay(day.date, days_ago, sample, spelling)
                if is_sound:
                    return


def measure_at(health: DayHealth, *path: str) -> float | None:
    """Returns the measure at a path of keys, such as ("columns", "price", "missing"), or None."""
    node: Mapping[str, Any] = health
    for key in path[:-1]:
        node = node.get(key, {})
    return node.get(path[-1])
