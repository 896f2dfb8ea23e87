"""The checks on totals, on records alone: their false alarms, their power and their baselines."""

import numpy as np
import pytest

from xdeepfm.configs.periods import Periods
from xdeepfm.configs.schema import Checks
from xdeepfm.pipelines.artifacts.versions import Day
from xdeepfm.pipelines.evaluation.metrics import sigmoid
from xdeepfm.pipelines.evaluation.quality.baseline import Baseline
from xdeepfm.pipelines.evaluation.quality.totals import TotalChecks

MONDAY = "2026-03-02"


class Records:
    """Stands in for a registry, and counts the records that are read."""

    def __init__(self, period="1d"):
        self.periods, self.days, self.reads = Periods.of(period), {}, 0

    def dates(self):
        return list(self.days)

    def day(self, date):
        self.reads += 1
        return self.days[date]

    def baseline(self):
        return Baseline(self, self.periods.shift(MONDAY, len(self.days)), self.periods)

    def faults(self, rows, rate, trusts_model=True, **measures):
        """Checks the next period, and returns its faults and its measures."""
        health = {"rows": rows, "rows_read": rows, "is_sampled": False, "positive_rate": rate}
        health |= {"repeated": 0.0, "paired": 0.0} | measures
        checks = TotalChecks(health, self.baseline(), Checks())
        found = [*checks.size(), *checks.repeats(rows), *checks.labels(trusts_model)]
        return "; ".join(found), health

    def add(self, rows, rate, is_new_normal=False, **measures):
        """Checks and records the next period, and returns its faults."""
        faults, health = self.faults(rows, rate, **measures)
        baseline = self.baseline()
        health["baseline_start"] = baseline.start
        day = Day(baseline.date, "", health, [faults] if faults and not is_new_normal else [])
        day.is_new_normal, self.days[day.date] = is_new_normal, day
        return faults


def rate_of(draw, rows, odds, spread):
    return draw.binomial(rows, sigmoid(np.array(odds + spread * draw.normal()))) / rows


@pytest.mark.parametrize(("rows", "spread"), [(40_000, 0.03), (40_000, 0.1), (500, 0.03)])
def test_healthy_days_pass_however_small_or_erratic(rows, spread):
    draw, refused = np.random.default_rng(1), 0
    for _ in range(8):
        log = Records()
        refused += sum(bool(log.add(rows, rate_of(draw, rows, -2, spread))) for _ in range(30))
    assert refused <= (2 if spread == 0.1 else 0)


@pytest.mark.parametrize("odds", [-2.4, -0.15])
def test_a_quarter_of_the_positives_lost_shows_after_a_week(odds):
    draw, log, caught = np.random.default_rng(2), Records(), []
    for day in range(60):
        rate = rate_of(draw, 40_000, odds, 0.03)
        for broken in (0.75 * rate, 0.75 * rate / (1 - rate / 4)) if day >= 7 else ():
            caught.append("positives may be lost" in log.faults(40_000, broken)[0])
        assert not log.add(40_000, rate)
    assert np.mean(caught) > 0.97


def test_the_models_calibration_tells_a_change_of_mix_from_lost_positives():
    log = Records()
    assert not any(log.add(40_000, 0.1, odds_gap=0.0) for _ in range(10))
    assert not log.faults(40_000, 0.07, odds_gap=-0.01)[0]
    assert log.faults(40_000, 0.07, odds_gap=-0.35)[0]
    assert log.faults(40_000, 0.07, odds_gap=-0.01, trusts_model=False)[0]
    assert not log.faults(40_000, 0.1, odds_gap=-0.5)[0]  # the model is stale


def test_the_models_calibration_finds_lost_positives_that_an_erratic_rate_hides():
    log = Records()
    assert not any(log.add(40_000, rate, odds_gap=0.0) for rate in [0.1, 0.12, 0.085] * 4)
    assert not log.faults(40_000, 0.075)[0] and log.faults(40_000, 0.075, odds_gap=-0.31)[0]


def test_a_tenth_of_the_rows_repeated_is_told_from_the_repeats_of_a_larger_day():
    def repeated(rows, extra=0):
        values = draw.integers(100_000, size=rows)
        return 1 - len(np.unique(values)) / (rows + extra)

    draw, log = np.random.default_rng(3), Records()
    assert not any(log.add(20_000, 0.1, repeated=repeated(20_000)) for _ in range(4))
    assert not log.faults(60_000, 0.1, repeated=repeated(60_000))[0]
    assert "repeat another" in log.faults(22_000, 0.1, repeated=repeated(20_000, 2000))[0]


def hourly_rows(hour):
    """Nights have a fiftieth of the rows, and weekends have 60%."""
    return round((20_000 if hour % 24 >= 7 else 400) * (0.6 if hour // 24 % 7 >= 5 else 1))


def test_a_quiet_night_passes_and_a_quiet_noon_does_not():
    log = Records("1h")
    assert not any(log.add(hourly_rows(hour), 0.1) for hour in range(9 * 24 + 12))
    assert log.faults(10_000, 0.1)[0] == "it has 10,000 rows, where 20,000 are usual"


def test_in_the_first_day_only_a_broken_hour_is_refused():
    log = Records("1h")
    assert not any(log.add(*hour) for hour in [(20_000, 0.1), (9000, 0.06), (300, 0.15), (9, 0)])
    assert "both labels" in Records("1h").faults(5000, 0)[0]
    log = Records("1h")
    assert not log.add(20_000, 0.1) and "one class" in log.faults(20_000, 0.003)[0]


def test_an_hour_reads_few_records_and_still_knows_of_an_accepted_change():
    log = Records("1h")
    for hour in range(30 * 24):
        date = log.periods.shift(MONDAY, hour)
        log.days[date] = Day(date, "", {"rows": 20_000, "rows_read": 20_000}, [])
    log.add(2000, 0.1, is_new_normal=True)
    assert not any(log.add(2000, 0.1) for _ in range(60))
    log.reads = 0
    assert log.baseline().range("rows").high == 2000 and log.reads <= 28 + 24
