"""Importance, on a log in which each task is known to depend on features of its own."""

import json
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import xdeepfm
from xdeepfm.pipelines.artifacts.dataset import StoredDataset
from xdeepfm.pipelines.config import load_config
from xdeepfm.pipelines.evaluation import importance
from xdeepfm.pipelines.scoring.predictor import Predictor
from xdeepfm.pipelines.training import stages


@pytest.fixture(scope="module")
def config(outcomes, one_rank, tmp_path_factory):
    config = load_config(outcomes.config, [f"output={tmp_path_factory.mktemp('importance')}"])
    stages.train(config, one_rank)
    xdeepfm.export(config)
    return config


def stored_metrics(config):
    return json.loads(Path(config.output, "metrics.json").read_text())


def test_each_task_needs_the_features_that_its_label_was_made_from(config):
    found = stored_metrics(config)["importance"]
    causes = {"like": "item", "watch": "user", "skip": "user"}
    assert list(found) == ["probability", *causes]
    for task, cause in causes.items():
        name, first = next(iter(found[task]["features"].items()))
        assert name == cause and first["interval"][0] > 0
    main = found["probability"]["features"]
    assert main["history"]["interval"][0] > 0 > main["user"]["interval"][0]

    page = Path(config.output, "report.html").read_text()
    section = page.partition("Importance for watch")[2].partition("</table>")[0]
    assert "R²" in section and f"{found['watch']['features']['user']['value']:.4f}" in section


def test_the_losses_before_shuffling_are_those_of_the_evaluation(config):
    metrics = stored_metrics(config)
    tasks = metrics["valid"]["tasks"]
    like, watch = tasks["like"]["given"], tasks["watch"]["given"]
    expected = {
        "probability": (metrics["valid"]["rows"], metrics["valid"]["logloss"]),
        "like": (like["rows"], like["logloss"]),
        "watch": (watch["rows"], 1 - watch["r2"]),
        "skip": (tasks["skip"]["rows"], tasks["skip"]["logloss"]),
    }
    for task, found in metrics["importance"].items():
        assert (found["rows"], found["loss"]) == pytest.approx(expected[task], abs=1e-4)


def test_an_interval_takes_each_group_as_one_draw(config):
    model = Predictor(config.output)
    rows = importance.validation_sample(StoredDataset.read(config.dataset_url), 10_000)
    shuffler, labels = importance.Shuffler(model, rows), rows["label"].to_numpy()
    before, after = (shuffler.outputs(*names)[:, 0] for names in ([], ["history"]))
    signs = 1 - 2 * labels.astype(float)
    rises = np.log1p(np.exp(signs * after)) - np.log1p(np.exp(signs * before))
    errors = defaultdict(float)
    for group, rise in zip(rows["group"].to_pylist(), rises, strict=True):
        errors[group] += (rise - rises.mean()) / len(rises)
    variance = sum(error**2 for error in errors.values()) * len(errors) / (len(errors) - 1)
    expected = stats.t.interval(0.95, len(errors) - 1, rises.mean(), variance**0.5)
    found = stored_metrics(config)["importance"]["probability"]["features"]["history"]
    assert len(errors) == 20 and found["interval"] == pytest.approx(expected, abs=1e-5)


def test_evaluating_the_same_weights_again_keeps_the_importance(config, one_rank):
    before = stored_metrics(config)["importance"]
    stages.evaluate(config, one_rank)
    assert stored_metrics(config)["importance"] == before
