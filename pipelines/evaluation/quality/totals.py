"""The data checks on a period's totals: its rows, its repeated rows and its positive labels.

Their limits follow from sampling error and from how much the log has varied before, so a large and
steady log is held more tightly than a small or erratic one. docs/retraining.md describes them.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from xdeepfm.configs.schema import Checks
from xdeepfm.pipelines.artifacts.manifests import day_size_unit
from xdeepfm.pipelines.artifacts.results import DayHealth
from xdeepfm.pipelines.evaluation.quality.baseline import (
    Baseline,
    ReferenceDay,
    UsualRange,
    measure_at,
)

SIGMAS = 3.5  # the number of standard deviations by which a change is too large to be chance
FEW_ROWS = 100  # fewer rows than this may all be empty, or all occur twice, by chance
# The standard deviations that are assumed until a log has shown its own: of the log odds of a
# day's and an hour's positive rate, and of the logarithm of an hour's size.
DAILY_ODDS_PRIOR, HOURLY_ODDS_PRIOR, HOURLY_SIZE_PRIOR = 0.1, 0.15, 0.25


def draws(health: DayHealth) -> int:
    """Returns the number of a period's independent draws: its groups, or else its rows."""
    return max(1, health.get("groups") or health.get("rows_read", 10**6))


def log_odds(share: float, count: int) -> float:
    """Returns the log odds of a share of `count` draws, smoothed so that they are finite."""
    return math.log((share * count + 0.5) / ((1 - share) * count + 0.5))


@dataclass
class TotalChecks:
    """Each method yields the texts of one kind of fault."""

    health: DayHealth
    baseline: Baseline
    limits: Checks

    def size(self) -> Iterator[str]:
        unit = day_size_unit(self.baseline.range("rows") is not None)
        size, usual = measure_at(self.health, unit), self.baseline.range(unit)
        if size is None or usual is None or usual.is_rough or not self.limits.least_size:
            return
        share = self.limits.least_size ** (2 if usual.is_guess else 1)
        if self.baseline.is_hourly:
            share = min(share, math.exp(-SIGMAS * self._hourly_size_deviation()))
        if size < min(share * usual.low, usual.low - usual.spread) and self._has_lost_many():
            yield f"it has {size:,} {unit}, where {usual.low:,.0f} are usual"
        # If only a sample of the day was read, its duplicates may be in the files that were not.
        largest = max(usual.high / share**1.5, usual.high + usual.spread)
        if self.health["is_sampled"] and size > largest:
            yield (
                f"it has {size:,} {unit}, where {usual.high:,.0f} are usual, so some may be there "
                "twice"
            )

    def _hourly_size_deviation(self) -> float:
        """Returns how much the logarithm of this hour's size varies, which is more than a day's."""
        sizes = self.baseline.range_of(lambda h: math.log1p(h["rows"]) if "rows" in h else None)
        usual = self.baseline.range_of(draws)
        assert sizes and usual
        return math.hypot(sizes.deviation(HOURLY_SIZE_PRIOR), (2 / usual.low) ** 0.5)

    def _has_lost_many(self) -> bool:
        """Returns False for an hour that is usually so quiet that it may be empty by chance."""
        usual = self.baseline.range_of(draws)
        return not (self.baseline.is_hourly and usual and usual.low < SIGMAS**2)

    def repeats(self, distinct_rows: int) -> Iterator[str]:
        health, repeated = self.health, self.health["repeated"]
        usual, usually_paired = self.baseline.range("repeated"), self.baseline.range("paired")
        if health["paired"] > 0.95 and distinct_rows >= FEW_ROWS:
            if not (usually_paired and usually_paired.high > 0.95):
                yield "its rows are there twice"
        elif usual:
            # More rows are equal by chance in a larger period, though never more than this.
            rows = self.baseline.range("rows_read")
            growth = max(1.0, health["rows_read"] / max(1.0, rows.low)) if rows else 1.0
            expected = 1 - (1 - usual.high) ** growth
            if repeated > expected + self._allowed_rise(usual, expected):
                yield f"{repeated:.0%} of its rows repeat another, where {usual.high:.0%} is usual"

    def copies(self, reference: ReferenceDay) -> Iterator[str]:
        # Rows that are equal by chance are about twice as common between periods as within one.
        by_chance = 3 * max(self.health["repeated"], reference.health.get("repeated", 0))
        copied, usual = self.health["copied"], self.baseline.range("copied")
        if usual and not usual.is_rough:
            expected = max(by_chance, 1.3 * usual.high)
            limit = expected + self._allowed_rise(usual, min(1.0, expected))
        else:
            limit = max(by_chance, usual.high if usual else 0) + max(self.limits.repeat_rise, 0.15)
        if copied > limit + 1 / draws(self.health):
            yield f"{copied:.0%} of its rows are also in {reference.date}"

    def _allowed_rise(self, usual: UsualRange, share: float) -> float:
        """Returns how far a share of repeated rows may be above the expected one."""
        count, variance = draws(self.health), share * (1 - share)
        sampling = ((2 * variance + 1 / count) / count) ** 0.5
        chance = SIGMAS * math.hypot(usual.deviation(0.2 * variance), sampling)
        return max(self.limits.repeat_rise, usual.spread, chance)

    def labels(self, trusts_model: bool) -> Iterator[str]:
        """Finds a positive rate that is far from the usual one. A fall is held more tightly.

        `trusts_model` says that the model's predictions cannot follow the period's own labels.
        """
        rate, rows = self.health["positive_rate"], self.health["rows_read"]
        usual = self.baseline.range("positive_rate")
        if rate in (0, 1):
            expected = rows * (usual.low if rate == 0 else 1 - usual.high) if usual else rows / 10
            may_be_chance = self.baseline.is_hourly or self.baseline.is_partial
            if not may_be_chance or expected >= SIGMAS**2:
                yield "it does not have rows of both labels"
        elif usual and (self._has_risen() or self._has_fallen(trusts_model)):
            nearest = min(max(rate, usual.low), usual.high)
            text = f"its positive rate is {rate:.2%}, where {nearest:.2%} is usual"
            if rate < nearest / 5 or 1 - rate < (1 - nearest) / 5:
                yield f"nearly all its labels are of one class: {text}"
            else:
                yield text + (", so some positives may be lost" if rate < nearest else "")

    def _has_risen(self) -> bool:
        odds, usual = _positive_odds(self.health), self.baseline.range_of(_positive_odds)
        assert odds is not None and usual
        chance = self._chance(usual, (odds + usual.high) / 2, self.health["rows_read"])
        return odds - usual.high > max(3 * math.log(self.limits.label_change), chance)

    def _has_fallen(self, trusts_model: bool) -> bool:
        """Weighs the rate and the current model's calibration, which allows for a change of mix."""
        odds, usual = _positive_odds(self.health), self.baseline.range_of(_positive_odds)
        assert odds is not None and usual
        fall, least = usual.low - odds, math.log(self.limits.label_change)
        middle, rows = odds + fall / 2, self.health["rows_read"]
        has_fallen = fall > max(least, self._chance(usual, middle, rows))
        gap, usual_gap = self.health.get("odds_gap"), self.baseline.range("odds_gap")
        if gap is None or usual_gap is None:
            return has_fallen
        unexplained = usual_gap.low - gap
        if has_fallen:
            return not trusts_model or max(unexplained, -gap) > fall / 4
        # The rate itself must be down too, so that a stale model cannot refuse a healthy period.
        return fall > least / 2 and unexplained > max(least, self._chance(usual_gap, middle, rows))

    def groups_without_positives(self) -> Iterator[str]:
        """Finds lost positives in a log that keeps only groups with one, whatever their sizes."""
        share, usual = self.health.get("positive_groups"), self.baseline.range("positive_groups")
        if share is None or usual is None or usual.low < 0.9:
            return
        count = draws(self.health)
        error = (usual.low * (1 - usual.low) / count + 1 / count**2) ** 0.5
        chance = SIGMAS * math.hypot(usual.deviation(0.01), error)
        if share < min(usual.low / self.limits.label_change, usual.low - chance):
            yield (
                f"{share:.0%} of its groups have a positive row, where {usual.low:.0%} is usual, "
                "so some positives may be lost"
            )

    def _chance(self, usual: UsualRange, odds: float, rows: int) -> float:
        """Returns the largest change that chance explains in log odds that are near `odds`."""
        prior = HOURLY_ODDS_PRIOR if self.baseline.is_hourly else DAILY_ODDS_PRIOR
        sampling_variance = (2 + 2 * math.cosh(odds)) / rows * (1 + 1 / usual.count)
        return SIGMAS * math.hypot(usual.deviation(prior), sampling_variance**0.5)


def _positive_odds(health: DayHealth) -> float | None:
    if "positive_rate" not in health:
        return None
    return log_odds(health["positive_rate"], health.get("rows_read", 10**6))
