import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score, log_loss, roc_auc_score

from xdeepfm.pipelines.evaluation.metrics import RegressionErrors, ScoreHistogram, sigmoid
from xdeepfm.pipelines.evaluation.ranking import auc_by_group


def drawn(seed, rows, spread=1.0, centre=0.0, decimals=9):
    draw = np.random.default_rng(seed)
    signal = draw.normal(size=rows).round(decimals)
    labels = (draw.random(rows) < sigmoid(signal)).astype(np.int8)
    labels[:2] = 0, 1
    return (centre + spread * signal).astype(np.float32), labels, draw.integers(1, 5, rows) / 2


def in_parts(columns, parts, capacity):
    total = ScoreHistogram(capacity)
    for part in zip(*(np.array_split(column, parts) for column in columns), strict=True):
        scores = ScoreHistogram(capacity)
        scores.add(*part)
        total.merge(scores)
    return total


@given(st.integers(0, 999), st.integers(2, 300), st.integers(0, 4), st.integers(1, 5))
def test_metrics_equal_scikit_learns(seed, rows, decimals, parts):
    logits, labels, weights = columns = drawn(seed, rows, decimals=decimals)
    found, p = in_parts(columns, parts, 1000).metrics(), sigmoid(logits)
    rate = np.average(labels, weights=weights)
    expected = {
        "auc": roc_auc_score(labels, logits, sample_weight=weights),
        "logloss": log_loss(labels, p, sample_weight=weights),
        "pr_auc": average_precision_score(labels, logits, sample_weight=weights),
        "normalized_entropy": log_loss(labels, p, sample_weight=weights)
        / log_loss(labels, np.full(rows, rate), sample_weight=weights),
        "calibration": np.average(p, weights=weights) / rate,
        "rows": rows,
    }
    assert {key: found[key] for key in expected} == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(("spread", "centre"), [(1, 0), (30, 0), (1e-3, -4)])
def test_auc_stays_close_when_the_scores_do_not_fit(spread, centre):
    logits, labels, weights = columns = drawn(0, 300_000, spread, centre)
    scores = in_parts(columns, 7, 8192)
    assert len(scores.keys) <= 8192 and scores.dropped_bits > 0
    assert scores.metrics()["auc"] == pytest.approx(
        roc_auc_score(labels, logits, sample_weight=weights), abs=1e-5
    )
    assert scores.metrics()["auc"] == pytest.approx(
        in_parts(columns, 2, 8192).metrics()["auc"], abs=1e-12
    )


def test_the_interval_has_the_spread_of_repeated_samples():
    found = [in_parts(drawn(seed, 1000), 1, 4096).metrics() for seed in range(300)]
    margin = np.mean([m["auc_interval"][1] - m["auc"] for m in found])
    assert margin == pytest.approx(1.96 * np.std([m["auc"] for m in found]), rel=0.12)


def test_one_class_has_a_loss_and_no_auc():
    found = in_parts((np.zeros(3), np.ones(3), np.ones(3)), 5, 8).metrics()
    assert found["auc"] is None and found["logloss"] == pytest.approx(np.log(2))


@given(st.integers(0, 999), st.integers(0, 2))
def test_auc_by_group(seed, decimals):
    logits, labels, weights = drawn(seed, 80, decimals=decimals)
    groups = np.random.default_rng(seed).integers(-9, 9, 80)
    masks = [groups == group for group in np.unique(groups)]
    expected = [
        roc_auc_score(labels[m], logits[m], sample_weight=weights[m])
        if 0 < labels[m].mean() < 1
        else np.nan
        for m in masks
    ]
    np.testing.assert_allclose(
        auc_by_group(groups, logits, labels, weights),
        [expected, [weights[m].sum() for m in masks]],
        atol=1e-12,
    )


def test_the_intervals_of_calibration_entropy_and_r2_cover_the_true_values():
    def measure(rows):
        truth, weights = draw.normal(size=rows) - 2, draw.exponential(size=rows)
        histogram, errors = ScoreHistogram(), RegressionErrors(centre=-2)
        histogram.add(0.7 * truth, draw.random(rows) < 1 / (1 + np.exp(-truth)), weights)
        errors.add(0.7 * truth, truth + draw.normal(size=rows), weights)
        return errors.metrics() | histogram.metrics()

    draw = np.random.default_rng(0)
    true, samples = measure(300_000), [measure(1000) for _ in range(300)]
    for name in ("calibration", "normalized_entropy", "r2"):
        low, high = np.array([each[f"{name}_interval"] for each in samples]).T
        covered = (low < true[name]) & (true[name] < high)
        assert covered.mean() == pytest.approx(0.95, abs=0.035), name


@pytest.mark.parametrize("centre", [4, 30])
def test_the_interval_of_r2_has_the_spread_of_repeated_samples(centre):
    """A conditional task's centre is its mean where the condition happened, not over all rows."""
    draw, found = np.random.default_rng(0), []
    for _ in range(300):
        errors, mean = RegressionErrors(centre), draw.gamma(4, size=2000)
        labels, weights = mean + 3 * draw.normal(size=2000), draw.random(2000)
        for half in np.split(np.arange(2000), 2):
            (part := RegressionErrors(centre)).add(mean[half], labels[half], weights[half])
            errors.merge(part)
        found.append([(metrics := errors.metrics())["r2"], np.ptp(metrics["r2_interval"]) / 2])
    r2, margins = np.array(found).T
    assert margins.mean() == pytest.approx(1.96 * r2.std(), rel=0.1)
