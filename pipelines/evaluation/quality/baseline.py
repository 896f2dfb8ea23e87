"""What is usual for a day, by the days before it."""

import datetime
import functools
import statistics
from collections.abc import Iterator
from dataclasses import dataclass

from xdeepfm.pipelines.artifacts.samples import ValueSample, read_samples
from xdeepfm.pipelines.artifacts.versions import Day, Registry
from xdeepfm.pipelines.storage import Json

HISTORY_DAYS = 28  # that have records, and are looked at
SAMPLED_DAYS = 14  # the newest of those, which keep their samples
LIKE_DAYS = 5  # whose median is taken
DEVIATIONS = 3 * 1.4826  # median deviations in three standard ones


@dataclass(frozen=True)
class Band:
    """The medians of recent days of the same kind, and of those of the same day of the week."""

    low: float
    high: float
    spread: float  # how far days of that kind stray
    is_guess: bool  # there has been no such day yet, as on the first weekend


@dataclass(frozen=True)
class Reference:
    """The day with which a column's values are compared."""

    date: str
    gap: int  # in days
    sample: ValueSample
    spelling: str | None


class Usual:
    def __init__(self, registry: Registry, date: str) -> None:
        self.date = datetime.date.fromisoformat(date)
        self.days: list[Day] = []  # newest first
        for day in registry.days_before(date, HISTORY_DAYS):
            self.days.append(day)
            if day.is_new_normal:
                break
        self._samples = functools.cache(lambda date: read_samples(registry.day_folder(date)))

    def band(self, *path: str) -> Band | None:
        """Of the measure at this path in a day's health. None if no accepted day has it."""
        values = {
            datetime.date.fromisoformat(day.date): value
            for day in self.days
            if not day.faults and (value := _at(day.health, path)) is not None
        }
        if not values:
            return None
        is_weekend = self.date.weekday() >= 5
        same_kind = [each for date, each in values.items() if (date.weekday() >= 5) == is_weekend]
        same_day = [each for date, each in values.items() if date.weekday() == self.date.weekday()]
        like = same_kind or list(values.values())
        medians = [statistics.median(own[:LIKE_DAYS]) for own in (like, same_day) if own]
        middle = statistics.median(like)
        spread = DEVIATIONS * statistics.median(abs(each - middle) for each in like)
        is_enough = len(like) >= LIKE_DAYS
        return Band(min(medians), max(medians), spread if is_enough else 0, not same_kind)

    def reference(self, column: str, sample: ValueSample) -> Reference | None:
        """Of the days that it may follow, the one that this sample is most like."""
        return max(self._references(column), key=lambda r: sample.share_in(r.sample), default=None)

    def _references(self, column: str) -> Iterator[Reference]:
        """The last day on which this column was sound, even if the day was refused for another
        cause, so that one refusal does not lead to the next. Also any forced day since then."""
        for day in self.days[:SAMPLED_DAYS]:
            is_sound = column not in day.health.get("faulty_columns", {})
            if (is_sound or not day.faults) and (sample := self._samples(day.date).get(column)):
                gap = (self.date - datetime.date.fromisoformat(day.date)).days
                spelling = day.health.get("columns", {}).get(column, {}).get("spelling")
                yield Reference(day.date, gap, sample, spelling)
                if is_sound:
                    return


def _at(health: Json, path: tuple[str, ...]) -> float | None:
    for key in path[:-1]:
        health = health.get(key, {})
    return health.get(path[-1])
