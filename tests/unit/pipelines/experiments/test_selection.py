"""The search for needless features, with made-up trainings and with real ones."""

from pathlib import Path

import numpy as np
import pytest
import yaml
from support import write_csv

from xdeepfm.pipelines.config import load_config
from xdeepfm.pipelines.experiments import selection
from xdeepfm.pipelines.preprocess.build import preprocess
from xdeepfm.pipelines.training import stages


def eliminate(evidence, aucs):
    """Returns the dropped features. `aucs` gives each task's AUC for a set of dropped ones."""
    config, trainings = load_config({"features": {name: {} for name in evidence}}), []

    def without(dropped):
        trainings.append(frozenset(dropped))
        by_task = enumerate(aucs(set(dropped)))
        scores = {str(task): {"value": auc, "tolerance": 0.0005} for task, auc in by_task}
        return {
            "scores": scores,
            "evidence": {n: e for n, e in evidence.items() if n not in dropped},
        }

    dropped = selection._eliminate(config, without([]), without).dropped
    assert len(set(trainings)) == len(trainings) <= 1 + selection.MAX_TRIALS
    return set(dropped)


def test_one_of_two_features_that_stand_in_for_each_other_stays():
    evidence = {"a": -1, "b": 0, "noise": 1, "more noise": 2, "strong": 9}
    dropped = eliminate(evidence, lambda gone: [0.8, 0.6 if {"a", "b"} <= gone else 0.7])
    assert dropped == {"a", "noise", "more noise"}


def test_small_losses_neither_add_up_nor_hide_behind_a_gain():
    weak = {f"weak {number}": 1 + number / 10 for number in range(7)}

    def aucs(gone):
        return [0.8 + 0.01 * ("noise" in gone) - 0.0004 * len(gone & weak.keys())]

    dropped = eliminate({"noise": -1, **weak, "strong": 9}, aucs)
    assert dropped == {"noise", "weak 0"}


def test_a_killed_selection_continues_and_leaves_the_run_in_its_output_alone(one_rank, tmp_path):
    draw = np.random.default_rng(0)
    item, user, noise = draw.integers(8, size=(3, 3000))
    columns = {
        "label": (draw.random(3000) < 0.1 + 0.1 * item).astype(int),
        "watch": user + draw.normal(size=3000),
        "item": item,
        "copy": [f"item {number}" for number in item],
        "user": user,
        "noise": noise,
    }
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    config = load_config(
        {
            "output": str(tmp_path / "run"),
            "data": {"train": write_csv(tmp_path / "log.csv", rows), "split": {"valid": 0.3}},
            "features": {name: {} for name in ("item", "copy", "user", "noise")},
            "tasks": {"watch": {"kind": "regression"}},
            "model": {"name": "lr"},
            "train": {"device": "cpu", "epochs": 2, "batch_size": 128},
        }
    )
    preprocess(config)
    files = {path: path.read_bytes() for path in Path(config.output).rglob("*") if path.is_file()}
    trained = []

    def train(trial):
        trained.append(set(trial.features))
        stages.train(trial, one_rank, stop_requested=lambda: len(trained) == 2)

    with pytest.raises(Exception, match="Stopped by a signal"):
        selection.select_features(config, train=train)
    text = selection.select_features(config, train=train)
    selected = load_config(yaml.safe_load(text))
    assert set(selected.features) in ({"item", "user"}, {"copy", "user"})
    assert trained[1] == trained[2] and trained[-1] == set(selected.features)
    assert len(set(map(frozenset, trained))) == len(trained) - 1  # only the killed one ran twice
    assert selection.select_features(config, train=pytest.fail) == text
    assert all(path.read_bytes() == content for path, content in files.items())
    assert selected.output == f"{config.output}-selected"


@pytest.mark.parametrize("model", [{"name": "fm"}, {"name": "dnn", "dnn": {"fields": ["slot"]}}])
def test_no_training_starts_without_a_feature_that_the_model_cannot_spare(model, clicks, tmp_path):
    data = {"train": clicks.valid, "label": "clicked"}
    config = load_config({"data": data, "features": {"slot": {}, "item": {}}, "model": model})
    assert selection._Trials(config, str(tmp_path), None, pytest.fail).without(["slot"]) is None
