"""What each task gains and loses as a blend's weights move."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score
from support import read_csv

from xdeepfm import Scorer
from xdeepfm.configs.schema import Config, Data, Task
from xdeepfm.pipelines.artifacts.dataset import TaskInfo
from xdeepfm.pipelines.config import load_config
from xdeepfm.pipelines.evaluation import blends
from xdeepfm.pipelines.evaluation.metrics import sigmoid
from xdeepfm.pipelines.training import stages
from xdeepfm.pipelines.training.export import export

ROWS, BATCH = 3000, 300
INFOS = {"like": TaskInfo(1, 0.3, 0.46), "watch": TaskInfo(1, 5000, 1400)}


def log():
    draw = np.random.default_rng(0)
    scores = (draw.normal(size=(ROWS, 3)) * [1, 1, 1000] + [-1, -1, 5000]).astype(np.float32)
    labels = (draw.random((ROWS, 3)) < sigmoid(scores)).astype(np.float32)
    labels[:, 2] = scores[:, 2] + 1000 * draw.normal(size=ROWS)
    labels[::7, 1] = np.nan
    return scores, labels


def sample_of(blend, groups=None, ranks=1):
    tasks = {"like": Task(), "watch": Task(kind="regression")}
    data = Data(label="clicked", group=None if groups is None else "request")
    samples = [
        blends.BlendSample(Config(data=data, tasks=tasks, blend=blend), INFOS) for _ in range(ranks)
    ]
    scores, labels = log()
    for batch in np.arange(ROWS).reshape(-1, BATCH):
        for sample, rows in zip(samples, np.array_split(batch, ranks), strict=True):
            own_groups = 0 if groups is None else groups[rows]
            sample.add(scores[rows], labels[rows], np.ones(len(rows)), own_groups)
    for other in samples[1:]:
        samples[0].merge(other.compact())
    return samples[0]


def test_each_change_is_that_of_the_auc_under_the_moved_blend():
    found = sample_of({"clicked": 1, "like": -2}).tradeoffs()
    assert found["weights"] == {"probability": 1, "like": -2} and found["rows"] == ROWS
    scores, labels = log()
    predictions = {"probability": sigmoid(scores[:, 0]), "like": sigmoid(scores[:, 1])}
    predictions["watch"] = scores[:, 2].astype(float)
    labels[:, 2] = labels[:, 2] > 5000

    def aucs(weights):
        score = sum(weight * predictions[name] for name, weight in weights.items())
        return np.array([roc_auc_score(own[own >= 0], score[own >= 0]) for own in labels.T])

    base = aucs(found["weights"])
    assert list(found["base"].values()) == pytest.approx(base, abs=1e-5)
    assert [point["weight"] for point in found["curves"]["like"]] == [0, -0.2, -0.6, -2, -6, -20]
    assert found["curves"]["watch"][3]["weight"] == 0.0004  # it then varies as the blend does
    for name, points in found["curves"].items():
        for point in points[::2]:
            expected = aucs(found["weights"] | {name: point["weight"]}) - base
            assert list(point["changes"].values()) == pytest.approx(expected, abs=1e-5)
            low, high = point["intervals"]["like"]
            assert low <= point["changes"]["like"] <= high


@pytest.mark.parametrize("group_size", [None, 10, ROWS])
def test_the_sample_is_bounded_and_the_same_for_any_number_of_ranks(group_size, monkeypatch):
    monkeypatch.setattr(blends, "MAX_ROWS", 1000)
    groups = group_size and 1 + np.random.default_rng(1).permutation(ROWS) // group_size
    one, three = (sample_of({}, groups, ranks).tradeoffs() for ranks in (1, 3))
    assert one["rows"] == three["rows"] == (1000 if group_size == 10 else 1200)
    assert list(one["curves"]) == ["like", "watch"]
    for name, points in one["curves"].items():
        for point, other in zip(points, three["curves"][name], strict=True):
            assert point["changes"] == pytest.approx(other["changes"])
        assert points[-1]["changes"]["probability"] < 0 < points[-1]["changes"][name]


def test_a_run_is_measured_by_the_score_that_it_serves(outcomes, one_rank, tmp_path):
    words = ["model.name=lr", "train.epochs=1", "train.batch_size=1000", "blend.probability=1"]
    config = load_config(outcomes.config, [f"output={tmp_path}", *words, "blend.skip=-0.5"])
    metrics = stages.train(config, one_rank)
    rows = read_csv(outcomes.valid)
    score = Scorer(export(config)).predict(rows)["score"]
    clicked = np.array([int(row["clicked"]) for row in rows])
    valid = metrics["valid"]
    assert valid["blended"]["auc"] == pytest.approx(roc_auc_score(clicked, score), abs=1e-4)
    skipped = np.array([row["skipped"] for row in rows])
    expected = roc_auc_score(skipped[skipped != "NA"] == "Skipped", score[skipped != "NA"])
    assert valid["tasks"]["skip"]["blended"]["auc"] == pytest.approx(expected, abs=1e-4)
    blended = {"probability": valid, **valid["tasks"]}
    expected = {name: own["blended"]["gauc"] for name, own in blended.items()}
    assert metrics["blend"]["base"] == pytest.approx(expected, abs=1e-5)
