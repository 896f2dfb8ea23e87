"""Drift: its histograms, its index and their decay, and what a served model reports."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rigs.server import metrics_of
from support import read_csv

from xdeepfm.pipelines.evaluation import drift
from xdeepfm.pipelines.scoring.server.reloading import CurrentModel


@given(st.lists(st.sampled_from([math.nan, 0, 1]) | st.floats(-10, 10, width=32), min_size=1))
def test_values_do_not_drift_from_themselves(values):
    values = np.float32(values)
    reference = drift.histogram_of(values)
    recent = drift.RecentValues({"x": reference, "longer": drift.histogram_of(np.arange(99.0))})
    recent.add(["x"], values[None])
    *counts, total = recent.counts()["x"]
    assert sum(reference["shares"]) == pytest.approx(1) and counts[0] == np.isnan(values).sum()
    assert drift.stability_index(np.array(counts), reference) == pytest.approx(0, abs=1e-9)
    assert total == pytest.approx(np.nansum(values), abs=1e-3)


def test_the_index_is_the_usual_sum_and_a_constant_can_drift_either_way():
    reference = drift.histogram_of(np.arange(1000.0))
    expected = sum((share - 0.1) * math.log(share / 0.1) for share in [0.05] * 5 + [0.15] * 5)
    found = drift.stability_index(np.array([0] + [5] * 5 + [15] * 5), reference)
    assert found == pytest.approx(expected, abs=0.005)
    for value in (-1, 1, math.nan):
        recent = drift.RecentValues({"x": drift.histogram_of(np.zeros(100))})
        recent.add(["x"], np.full((1, 1000), value))
        assert drift.stability_index(recent.counts()["x"][:-1], recent.reference["x"]) > 5


def test_counts_halve_with_time_until_few_are_left(monkeypatch):
    monkeypatch.setattr(drift.time, "monotonic", lambda: clock)
    clock = 0
    recent = drift.RecentValues({"x": drift.histogram_of(np.zeros(9))})
    recent.add(["x"], np.zeros((1, 10_000)))
    for clock, rows in ((0, 10_000), (600, 5000), (10**6, drift.KEPT_ROWS)):  # noqa: B007
        assert recent.counts()["x"][:-1].sum() == pytest.approx(rows)


@pytest.mark.parametrize("read", [str, float])  # text takes the kinds, and numbers the kernel
def test_a_server_sees_prices_in_another_unit_and_nothing_in_usual_rows(trained, clicks, read):
    def metrics(factor):
        current = CurrentModel(str(trained), ())
        current.load()
        rows = [row | {"price": read(factor * float(row["price"] or "nan"))} for row in valid]
        for start in range(0, 2 * len(rows), 50):
            current.model.score_request((rows + rows)[start : start + 50])
        found = metrics_of(current).items()
        return {(name.removeprefix("xdeepfm_"), *labels[:-1]): v for (name, *labels), v in found}

    valid = read_csv(clicks.valid)
    usual, in_cents = metrics(1), metrics(100)
    assert usual["score_drift",] < 0.1 and usual["feature_drift", "price"] < 0.1
    assert usual["score_mean",] == pytest.approx(usual["score_mean_in_training",], rel=0.05)
    assert abs(usual["feature_shift", "price"]) < 0.15 < 2 < in_cents["feature_shift", "price"]
    assert in_cents["feature_drift", "price"] > 2 and in_cents["feature_drift", "log price"] > 2
    assert in_cents["score_drift",] > 0.25
