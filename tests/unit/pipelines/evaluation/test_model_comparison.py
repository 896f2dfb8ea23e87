"""Positions and blends in a comparison and at the gate, on scores whose quality is known."""

import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from xdeepfm.configs.schema import Config, Data, Gate, Task
from xdeepfm.pipelines.artifacts.dataset import TaskInfo
from xdeepfm.pipelines.evaluation.comparison import format_comparison
from xdeepfm.pipelines.evaluation.metrics import sigmoid
from xdeepfm.pipelines.evaluation.model_comparison import ComparedModel, ModelComparison
from xdeepfm.pipelines.evaluation.verdict import judge
from xdeepfm.pipelines.features.positions import TaskScores

ROWS, SLATE = 8000, 8
GROUPS = 1 + np.arange(ROWS) // SLATE
INFOS = {"like": TaskInfo(1, 0.3, 0.46), "watch": TaskInfo(1, 5, 1.4)}
TASKS = {"like": Task(), "watch": Task(kind="regression")}
STRICT = Gate(gauc=0.002, ndcg=0.002)


def compared(models, columns, members=()):
    """Compares (scores, position, blend) triples. Scores with three columns have both tasks."""
    described = []
    for scores, position, blend in models:
        tasks = TASKS if scores.logged.shape[1] > 1 else {}
        config = Config(data=Data(position=position), tasks=tasks, blend=blend)
        described.append(ComparedModel(config, INFOS, frozenset()))
    sliced_by = ["half"] if members else []
    comparison = ModelComparison(described, Data(group="request"), 3, sliced_by, is_gate=True)
    scores = [scores for scores, _, _ in models]
    comparison.add(scores, np.ones(ROWS, bool), columns | {"group": GROUPS}, members)
    return comparison


def printed(result):
    header = {"models": ["a", "b"], "rows": ROWS, "group": "request", "served": []}
    return format_comparison(header | result)


@pytest.fixture(scope="module")
def biased():
    """A log whose old ranker placed rows by a feature that has nothing to do with their appeal."""
    draw = np.random.default_rng(0)
    appeal, favour, luck = draw.normal(size=(3, ROWS))
    slots = (-favour - luck / 2).reshape(-1, SLATE).argsort(1).argsort(1).ravel()
    effect = -0.4 * slots

    def model(logits, position=None):
        logged = logits + effect if position else logits
        return TaskScores(logits[:, None], logged[:, None]), position, {}

    labels = draw.random(ROWS) < sigmoid(appeal + effect)
    return {"label": labels}, {
        "naive": model(0.95 * appeal + 0.75 * favour - 1.33),
        "right": model(appeal, "slot"),
        "half": model(appeal + 0.4 * favour, "slot"),
        "broken": model(0.3 * appeal, "slot"),
    }


def test_calibration_has_the_logged_position_and_ranking_has_none(biased):
    columns, models = biased
    half = np.arange(ROWS) < ROWS // 2
    comparison = compared([models["naive"], models["right"]], columns, [half[None]])
    result = comparison.result([{0: "first"}])
    (unplaced, logged), labels = (each[:, 0] for each in models["right"][0]), columns["label"]
    for metrics, rows in ((result, ...), (result["slices"]["half"][0], half)):
        found = metrics["metrics"][1]
        assert found["auc"] == pytest.approx(roc_auc_score(labels[rows], unplaced[rows]))
        assert found["logloss"] == pytest.approx(log_loss(labels[rows], sigmoid(logged[rows])))
        assert found["calibration"] == pytest.approx(1, abs=0.05)
        expected = roc_auc_score(labels[rows], logged[rows])
        assert found["with_position"]["auc"] == pytest.approx(expected)

    borrowed = models["naive"][0].logged[:, 0] + logged - unplaced
    found = result["metrics"][0]["with_position"]["auc"]
    assert found == pytest.approx(roc_auc_score(labels, borrowed))
    (difference,) = result["differences"]
    assert difference["gauc_interval"][1] < 0 < difference["with_position"]["gauc_interval"][0]
    assert "The main task, with the logged position:" in printed(result)


@pytest.mark.parametrize(
    ("current", "candidate", "passes"),
    [
        ("naive", "right", True),
        ("half", "right", True),
        ("naive", "broken", False),
        ("right", "half", False),
        ("right", "naive", False),
    ],
)
def test_the_gate_is_not_misled_by_biased_clicks(biased, current, candidate, passes):
    columns, models = biased
    reasons = judge(compared([models[current], models[candidate]], columns), STRICT)["reasons"]
    assert (reasons == []) == passes
    if candidate == "naive":  # only its ranking counts against it
        assert not any("logloss" in reason for reason in reasons)


@pytest.fixture(scope="module")
def outcomes_log():
    draw = np.random.default_rng(1)
    truth = draw.normal(size=(ROWS, 3)) + np.array([-1, -1, 5])
    clicked, liked = (draw.random((ROWS, 2)) < sigmoid(truth[:, :2])).T
    watched = truth[:, 2] + draw.normal(size=ROWS)
    return truth, {"label": clicked, "task:like": liked, "task:watch": watched}


def blended(scores, **blend):
    return TaskScores(scores, scores), None, blend


def test_each_model_is_ranked_by_its_own_blend_for_each_label(outcomes_log):
    truth, columns = outcomes_log
    models = [blended(truth), blended(truth, probability=1, like=4, watch=0.1)]
    result = compared(models, columns).result()
    clicks, likes = sigmoid(truth[:, :2]).T
    labels = [columns["label"], columns["task:like"], columns["task:watch"] > 5]
    for task, own in zip([result, *result["tasks"].values()], labels, strict=True):
        found = [metrics["blended"]["auc"] for metrics in task["metrics"]]
        orders = [clicks, clicks + 4 * likes + 0.1 * truth[:, 2]]
        assert found == pytest.approx([roc_auc_score(own, each) for each in orders], abs=1e-6)
    assert result["differences"][0]["auc"] == 0
    text = printed(result)
    assert "Task like, ranked by each model's blend:" in text and "chance" in text


def test_a_new_blend_is_no_reason_to_refuse(outcomes_log):
    truth, columns = outcomes_log
    models = [blended(truth, probability=1, like=0.1), blended(truth, probability=1, like=4)]
    verdict = judge(compared(models, columns), STRICT)
    assert verdict["candidate"]["blended"]["auc"] < verdict["current"]["blended"]["auc"] - 0.1
    assert verdict["reasons"] == [] and "the blend.gauc" in verdict["losses"]

    lacking = blended(truth[:, :1])
    verdict = judge(compared([lacking, models[1]], columns), STRICT)
    assert verdict["reasons"] == [] and "the blend.auc" not in verdict["losses"]


@pytest.mark.parametrize("weight", [1, -1])
def test_a_blend_may_trade_tasks_but_not_lose_as_a_whole(outcomes_log, weight):
    """Shrinking one task's predictions keeps its own ranking, and spoils the blend's balance."""
    truth, columns = outcomes_log
    shrunk = truth.copy()
    shrunk[:, 1] = -0.85 + 0.1 * (truth[:, 1] + 1)
    good, poor = (blended(each, probability=1, like=weight) for each in (truth, shrunk))
    limits = Gate(logloss=9)
    verdict = judge(compared([poor, good], columns), limits)
    assert verdict["candidate"]["blended"]["auc"] < verdict["current"]["blended"]["auc"] - 0.02
    assert verdict["reasons"] == []
    (reason,) = judge(compared([good, poor], columns), limits)["reasons"]
    assert reason.startswith("for the blend, its AUC is 0.6")
