"""The gate's false alarms and its power, on simulated scores whose true losses are known."""

from types import MappingProxyType

import numpy as np
import pytest

from xdeepfm.configs.schema import Gate
from xdeepfm.pipelines.evaluation.comparison import Comparison
from xdeepfm.pipelines.evaluation.metrics import Z95, RegressionErrors, sigmoid
from xdeepfm.pipelines.evaluation.tasks import RegressionComparison
from xdeepfm.pipelines.evaluation.verdict import carried_losses, judge


class Compared(Comparison):
    """Stands in for a comparison of models that have one task, no position and no blend."""

    borrowers, judged_blend = (), MappingProxyType({})


def scored(draw, rows, noises=(0.3, 0.3), bias=-1.0, group_size=0):
    """Adds noise to the true logits for each model, so equal noises are equally good."""
    truth = bias + draw.normal(size=rows)
    labels = draw.random(rows) < sigmoid(truth)
    logits = truth + np.array(noises)[:, None] * draw.normal(size=(len(noises), rows))
    comparison = Compared(len(noises), grouped=bool(group_size), top_k=3)
    comparison.add(logits, labels, 1, 1 + np.arange(rows) // group_size if group_size else 0)
    return comparison


class Measured:
    """Stands in for a comparison that found a loss of AUC and logloss, with a standard error."""

    models, rows, positives = 2, 10**6, 10**5
    borrowers, judged_blend, tasks = (), MappingProxyType({}), MappingProxyType({})

    def __init__(self, loss, error):
        self.loss, self.margin = loss, Z95 * error

    def result(self):
        old = {"auc": 0.7, "auc_interval": [0.6, 0.8], "logloss": 0.3, "calibration": 1.0}
        old |= {"rows": self.rows, "positive_rate": 0.1}
        new = old | {"auc": 0.7 - self.loss, "logloss": 0.3 + self.loss}
        gaps = {"auc_interval": [-self.loss - self.margin, -self.loss + self.margin]}
        gaps |= {"logloss_interval": [self.loss - self.margin, self.loss + self.margin]}
        return {"metrics": [old, new], "differences": [gaps], "tasks": self.tasks}


def in_turn(comparisons, limits=None, tasks=None):
    """Judges each candidate against the last that passed, as retraining does."""
    promoted, refused, verdicts = {}, {}, []
    for number, comparison in enumerate(comparisons):
        earlier = carried_losses(promoted, refused)
        if tasks:
            comparison.tasks = tasks[number]
        verdict = judge(comparison, limits or Gate(), earlier)
        if verdict["reasons"]:
            refused = verdict.get("losses", refused)
        else:
            promoted, refused = verdict["losses"], {}
        verdicts.append(verdict)
    return verdicts


def refusals(verdicts):
    return np.array([bool(verdict["reasons"]) for verdict in verdicts])


@pytest.mark.parametrize(
    ("rows", "bias", "limits"),
    [(300, -1, Gate()), (300, -3.5, Gate()), (320, -1, Gate(gauc=0.002, ndcg=0.002, mrr=0.002))],
)
def test_few_candidates_as_good_as_their_parents_are_refused(rows, bias, limits):
    draw, group_size = np.random.default_rng(1), 8 * bool(limits.gauc)
    days = (scored(draw, rows, bias=bias, group_size=group_size) for _ in range(365))
    assert refusals(in_turn(days, limits)).mean() < 0.02


def test_false_alarms_stay_rare_over_many_years():
    losses = np.random.default_rng(2).normal(0, 0.01, 10_000)
    assert refusals(in_turn(Measured(loss, 0.01) for loss in losses)).mean() < 0.012


def test_a_clearly_worse_candidate_is_refused_on_few_rows():
    draw = np.random.default_rng(3)
    assert refusals(judge(scored(draw, 300, (0.3, 2)), Gate()) for _ in range(100)).mean() > 0.95


def test_on_many_rows_the_limit_alone_decides():
    assert not judge(Measured(0.0019, 0.0003), Gate())["reasons"]
    assert judge(Measured(0.0021, 0.0003), Gate())["reasons"] == [
        "its AUC is 0.6979 against 0.7000 (retrain.gate.auc allows 0.002 less)",
        "its logloss is 0.3021 against 0.3000 (retrain.gate.logloss allows 0.002 more)",
    ]


def test_a_negative_limit_demands_a_gain_however_few_the_rows():
    assert judge(Measured(-0.005, 0.05), Gate(auc=-0.01))["reasons"]
    assert not judge(Measured(-0.02, 0.05), Gate(auc=-0.01))["reasons"]


def test_small_losses_on_large_days_stop_at_the_limit():
    verdicts = in_turn(Measured(0.0006, 0.0001) for _ in range(30))
    assert refusals(verdicts).tolist() == [False] * 3 + [True] * 27
    assert verdicts[-1]["is_cumulative"]
    assert "its AUC has worsened by 0.0023 over 4 versions" in verdicts[-1]["reasons"][0]


def test_losses_and_gains_that_cancel_pass():
    assert not refusals(in_turn(Measured(x, 0.0001) for x in [0.0015, -0.0015] * 20)).any()


@pytest.mark.parametrize(("errors", "most_passed"), [(1, 20), (0.5, 55)])
def test_losses_that_hide_in_the_noise_are_stopped(errors, most_passed):
    """Judged one by one, at least 96 of the 100 would pass."""
    draw = np.random.default_rng(4)
    runs = draw.normal(0.01 * errors, 0.01, (30, 100))
    passed = [(~refusals(in_turn(Measured(x, 0.01) for x in run))).sum() for run in runs]
    assert np.mean(passed) < most_passed


def test_a_slow_decay_in_real_scores_is_stopped():
    draw, noise, promoted, refused, passed = np.random.default_rng(5), 0.3, {}, {}, 0
    for _ in range(60):
        worse = np.hypot(noise, 0.3)
        truth = draw.normal(size=1000) - 1
        parent = truth + noise * draw.normal(size=1000)
        logits = np.stack([parent, parent + 0.3 * draw.normal(size=1000)])
        comparison = Compared(2, grouped=False)
        comparison.add(logits, draw.random(1000) < sigmoid(truth))
        verdict = judge(comparison, Gate(), earlier=carried_losses(promoted, refused))
        if verdict["reasons"]:
            refused = verdict.get("losses", refused)
        else:
            noise, promoted, refused, passed = worse, verdict["losses"], {}, passed + 1
    assert passed < 12


def test_promotions_resume_once_candidates_stop_losing():
    days = [Measured(0.01, 0.01)] * 40 + [Measured(-0.01, 0.01)] * 5
    assert refusals(in_turn(days))[35:].tolist() == [True] * 7 + [False] * 3


def test_one_broken_candidate_does_not_count_against_the_next():
    days = [Measured(0.01, 0.01)] * 5 + [Measured(0.3, 0.01)] + [Measured(0.01, 0.01)]
    assert refusals(in_turn(days)).tolist() == [False] * 5 + [True, False]


def test_another_task_is_held_to_the_same_rules():
    def reasons(*losses, error=0.005, **new):
        tasks = [{"like": Measured(loss, error).result()} for loss in losses]
        tasks[-1]["like"]["metrics"][1].update(new)
        return in_turn([Measured(0, 0.001)] * len(losses), tasks=tasks)[-1]["reasons"]

    assert reasons(0.01) == []
    assert "for like, its AUC is 0.6900 against 0.7000" in reasons(0.01, error=0.002)[0]
    assert "for like, its AUC has worsened" in reasons(*[0.01] * 8)[0]
    assert "for like, it predicts 1.30 times" in reasons(0, calibration=1.3)[0]


def regression(draw, rows, noises, group_size=1):
    groups = 1 + np.arange(rows) // group_size
    labels = 5 + draw.normal(size=groups[-1] + 1)[groups]
    predicted = 5 + np.array(noises)[:, None] * draw.normal(size=(2, groups[-1] + 1))[:, groups]
    comparison, metrics = RegressionComparison(2), []
    comparison.add(predicted, labels, np.ones(rows), groups)
    for own in predicted:
        errors = RegressionErrors()
        errors.add(own, labels, np.ones(rows))
        metrics.append(errors.metrics())
    return {"metrics": metrics, "differences": comparison.differences(metrics)}


def test_the_interval_of_an_rmse_difference_covers_the_true_one():
    draw, truth = np.random.default_rng(6), np.hypot(1, 0.5) - np.hypot(1, 0.3)
    ends = [regression(draw, 600, (0.3, 0.5), 3)["differences"][0] for _ in range(400)]
    low, high = np.array([each["rmse_interval"] for each in ends]).T
    assert ((low < truth) & (truth < high)).mean() == pytest.approx(0.95, abs=0.03)


def test_a_regression_task_is_refused_for_harm_and_not_for_noise():
    def verdicts(noises, days):
        tasks = [{"watch": regression(draw, 300, noises)} for _ in range(days)]
        return in_turn([Measured(0, 0.001)] * days, tasks=tasks)

    draw = np.random.default_rng(7)
    assert refusals(verdicts((0.3, 0.3), 365)).mean() < 0.02
    assert "for watch, its RMSE is 1." in verdicts((0.3, 1), 1)[0]["reasons"][0]


def test_too_few_rows_defer_a_candidate_but_refuse_a_first_version():
    draw = np.random.default_rng(8)
    verdict = judge(scored(draw, 15), Gate(), min_class_rows=10)
    assert verdict["is_deferred"] and "too few to judge" in verdict["reasons"][0]
    verdict = judge(scored(draw, 20, (0.3,), bias=-9), Gate(), min_class_rows=10)
    assert "is_deferred" not in verdict and "both labels" in verdict["reasons"][0]


def test_the_gate_can_refuse_a_model_that_only_ranks_worse():
    draw = np.random.default_rng(0)
    groups = np.repeat(np.arange(1, 501), 8)
    between, within = 3 * draw.normal(size=501)[groups], draw.normal(size=len(groups)) / 2
    labels = draw.random(len(groups)) < 1 / (1 + np.exp(-between - within))

    def reasons(limits):
        compared = Compared(2, grouped=True, top_k=3)
        compared.add(np.stack([within, between]), labels, 1, groups)
        return judge(compared, limits)["reasons"]

    assert reasons(Gate()) == []
    (reason,) = reasons(Gate(mrr=0.005))
    assert "its MRR is" in reason and "retrain.gate.mrr" in reason
