"""A bad model says so, and a good one does not."""

import html
import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from support import config_of, read_csv, write_csv

import xdeepfm
from xdeepfm import Scorer, UserError
from xdeepfm.pipelines.artifacts.checkpoint import Progress
from xdeepfm.pipelines.evaluation.comparison import Comparison
from xdeepfm.pipelines.evaluation.diagnosis import Evidence, diagnose
from xdeepfm.pipelines.evaluation.metrics import RegressionErrors, ScoreHistogram, sigmoid
from xdeepfm.pipelines.evaluation.quality.coverage import gaps_in_split
from xdeepfm.pipelines.scoring.files import predict
from xdeepfm.pipelines.training import stages

ROWS = 3000


def clicks(seed, effect=2.0):
    draw = np.random.default_rng(seed)
    item, slot = draw.integers(30, size=ROWS), draw.integers(4, size=ROWS)
    label = draw.random(ROWS) < 1 / (1 + np.exp(-effect * np.sin(item) + effect * (slot - 1.5) / 4))
    return pd.DataFrame({"label": label.astype(int), "item": item, "slot": slot})


def config_for(folder, train, valid, kinds=None, data=None, **settings):
    train.to_csv(folder / "train.csv", index=False)
    valid.to_csv(folder / "valid.csv", index=False)
    paths = {split: str(folder / f"{split}.csv") for split in ("train", "valid")}
    names = set(train.columns) - {"label", *(data or {}).values()}
    return config_of(
        output=str(folder / "run"),
        data={**paths, "split": {"test": 0}, **(data or {})},
        features={name: (kinds or {}).get(name, {}) for name in sorted(names)},
        model={"name": "lr"},
        train={"device": "cpu", "batch_size": 100, "epochs": 4, "wide": {"lr": 0.5}} | settings,
    )


@pytest.fixture
def warnings_of(one_rank, tmp_path):
    def run(*arguments, **options):
        config = config_for(tmp_path, *arguments, **options)
        xdeepfm.preprocess(config)
        return stages.train(config, one_rank)["warnings"]

    return run


def test_a_good_model_has_none(warnings_of):
    assert warnings_of(clicks(0), clicks(1)) == []


def test_features_that_say_nothing(warnings_of):
    first, *_ = warnings_of(clicks(0, effect=0), clicks(1, effect=0))
    assert "no better than a constant prediction" in first and "may say nothing" in first


def with_new_items():
    train, valid = clicks(0), clicks(1)
    valid["item"] += 100 * valid.label + 100 * (valid.index % 2)  # the clicked ones are all new
    train.loc[:300, ["item", "label"]] = [[1000 + n, 0] for n in range(301)]
    for frame in (train, valid):
        frame["request"] = frame.index // 6
    return train, valid


def test_hiding_ids_keeps_new_items_from_ranking_below_chance(warnings_of):
    found = warnings_of(*with_new_items(), data={"group": "request"}, epochs=2)
    assert not any("below chance" in text for text in found)


def test_new_items_rank_below_chance_and_everything_says_why(tmp_path, caplog):
    train, valid = with_new_items()
    config = config_for(tmp_path, train, valid, data={"group": "request"}, epochs=2, hide_ids=0)
    result = xdeepfm.run(config)
    warnings = result.metrics["warnings"]
    assert "ranks below chance within each request" in warnings[0]
    assert "of the values of item there are unknown" in warnings[0]
    assert any(text.startswith("item (") and "mostly unknown" in text for text in warnings)
    assert caplog.messages[-len(warnings) :] == warnings and caplog.messages.count(warnings[0]) == 1
    assert json.loads((tmp_path / "run/metrics.json").read_text())["warnings"] == warnings
    page = html.unescape(Path(result.report).read_text())
    assert page.index(warnings[0]) < page.index("<table")


def test_rates_that_differ_and_a_column_that_went_missing(warnings_of):
    valid = clicks(1).assign(slot=None)
    calibration, missing = warnings_of(
        clicks(0), valid[(valid.label == 0) | (valid.index % 3 == 0)]
    )[-2:]
    assert "far off in calibration" in calibration and "keep_negatives" in calibration
    assert missing.startswith("slot (100%, against 0% in training) is mostly missing")


def test_a_leak(warnings_of):
    train, valid = (
        each.assign(seconds=each.label * (each.index % 90)) for each in map(clicks, (0, 1))
    )
    (warning,) = warnings_of(train, valid, {"seconds": {"kind": "numeric"}})
    assert warning.startswith("seconds alone gives an AUC of 0.99")


def test_a_run_that_stopped_too_soon(warnings_of):
    found = warnings_of(clicks(0), clicks(1), epochs=1, batch_size=1000)
    assert "still improving" in found[-1] and "train.epochs" in found[-1]


def test_memorised_rows(warnings_of):
    train, valid = (clicks(seed, 0.4) for seed in (0, 1))
    for at, frame in enumerate((train, valid)):
        for name in range(3):
            frame[f"noise{name}"] = np.random.default_rng([at, name]).integers(900, size=ROWS)
    assert any("far better on training rows" in text for text in warnings_of(train, valid))


def diagnosed(by_split, tasks=(), history=(), ran_out=False):
    split = SimpleNamespace(rows=1000, positives=500)
    data = SimpleNamespace(group="user", keep_negatives=1)
    splits = dict.fromkeys(("train", "valid", "test"), split)
    dataset = SimpleNamespace(data=data, fields={}, tasks=tasks, splits=splits)
    progress = Progress(step=10, best_step=10, history=list(history))
    return diagnose(Evidence(dataset, by_split, progress, ran_out, dict, dict))


def warnings_for(training_auc, history=(), **valid):
    """Diagnoses a calibrated model with AUC 0.6 that ran out of epochs after 10 steps."""
    metrics = {"auc": 0.6, "auc_interval": [0.58, 0.62], "logloss": 0.6, "rows": 4000}
    metrics |= {"normalized_entropy": 0.9, "normalized_entropy_interval": [0.88, 0.92]}
    metrics |= {"positive_rate": 0.5, "calibration": 1.0, "calibration_interval": [0.97, 1.03]}
    metrics |= {"calibration_curve": [[0.5, 0.5]], **valid}
    training = {"auc": training_auc, "auc_interval": [training_auc - 0.01, training_auc + 0.01]}
    return " ".join(diagnosed({"valid": metrics, "train_sample": training}, (), history, True))


def test_a_model_is_not_said_both_to_overfit_and_to_be_improving():
    assert "still improving" in warnings_for(0.6)
    text = warnings_for(0.95)
    assert "It overfits" in text and "still improving" not in text
    rising = [{"step": step, "epoch": step, "valid_auc": 0.5 + step / 100} for step in (5, 10)]
    text = warnings_for(0.95, rising)
    assert "far better on training rows" in text and "still improving" in text
    assert "overfits" not in text


def test_a_rise_within_the_interval_is_not_an_improvement():
    history = [{"step": step, "epoch": step, "valid_auc": 0.59 + step / 1000} for step in (2, 10)]
    assert warnings_for(0.6, history) == ""


@pytest.mark.parametrize(
    ("interval", "words"),
    [([0.4, 0.58], None), ([0.47, 0.51], "no better than"), ([0.485, 0.495], "below")],
)
def test_a_gauc_is_poor_only_if_its_whole_interval_is(interval, words):
    text = warnings_for(0.6, gauc=0.49, gauc_interval=interval, groups=50)
    assert f"ranks {words} chance within each user" in text if words else "chance" not in text


def measured(draw, rows, bias, signal=1.0, skill=1.0, new_shift=0.0):
    """Measures a model on groups of 8 weighted rows, of which a tenth have new items.

    With `skill` 1 it knows the true logits. With 0 it gives faint noise around the right rate.
    """

    def binary(logits, labels, weights):
        histogram = ScoreHistogram()
        histogram.add(logits, labels, weights)
        return histogram.metrics() | {"calibration_curve": histogram.calibration_curve()}

    def task(bias):
        truth = bias + signal * draw.normal(size=rows)
        labels, rate = draw.random(rows) < sigmoid(truth), sigmoid(truth).mean()
        logits = truth if skill else np.log(rate / (1 - rate)) + 0.05 * draw.normal(size=rows)
        logits = logits + new_shift * is_new
        comparison = Comparison(1, grouped=True)
        comparison.add(logits[None], labels, weights, 1 + np.arange(rows) // 8)
        new = binary(logits[is_new], labels[is_new], weights[is_new])
        metrics = comparison.result()["metrics"][0] | binary(logits, labels, weights)
        return metrics | {"new_ids": {"item": {"new": new}}}

    weights, is_new = draw.exponential(size=rows), draw.random(rows) < 0.1
    errors, mean = RegressionErrors(3), 3 + 0.3 * draw.normal(size=rows)
    errors.add(mean, mean + draw.normal(size=rows), weights)
    return task(bias) | {"tasks": {"like": task(bias - 1), "watch": errors.metrics()}}


def simulated_warnings(draw, *arguments, **options):
    splits = ("valid", "test", "train_sample")
    by_split = {split: measured(draw, *arguments, **options) for split in splits}
    return diagnosed(by_split, ["like", "watch"])


@pytest.mark.parametrize(("rows", "bias", "signal"), [(300, -1, 1), (1000, -3, 1), (1000, -1, 0.5)])
def test_healthy_runs_are_rarely_warned(rows, bias, signal):
    draw = np.random.default_rng(0)
    assert sum(bool(simulated_warnings(draw, rows, bias, signal)) for _ in range(40)) <= 2


@pytest.mark.parametrize(("rows", "least"), [(100, 18), (2000, 20)])
def test_a_useless_model_is_warned_of_however_few_the_rows(rows, least):
    draw = np.random.default_rng(1)
    firsts = [(simulated_warnings(draw, rows, -1, skill=0) or [""])[0] for _ in range(20)]
    assert sum("chance" in text or "constant" in text for text in firsts) >= least
    assert any("too few to tell" in text for text in firsts) == (rows == 100)


def test_new_items_that_are_far_off_in_calibration():
    draw = np.random.default_rng(2)
    (warning,) = simulated_warnings(draw, 8000, -1, new_shift=-1.1)
    assert "rows whose item is new to the model, it predicts 0.4" in warning
    assert "too low" in warning
    assert simulated_warnings(draw, 400, -1, new_shift=-0.5) == []


@pytest.mark.parametrize(
    ("training", "share", "rows", "is_gap"),
    [(0, 0.6, 20, False), (0, 0.6, 500, True), (0.8, 0.97, 5000, False), (0.99, 1, 5000, True)],
)
def test_unknown_values_need_enough_rows_and_a_row_id_is_unknown_in_training_too(
    training, share, rows, is_gap
):
    none = {"train": 0, "valid": 0}
    info = SimpleNamespace(unknown_rate={"train": training, "valid": share}, missing_rate=none)
    assert bool(gaps_in_split({"user": info}, "valid", rows)) == is_gap


@pytest.mark.parametrize(
    ("weight", "message"),
    [(lambda rows: 0, "Every train row has the weight 0"), (lambda rows: rows.label, "one class")],
)
def test_nothing_to_learn_from(warnings_of, weight, message):
    with pytest.raises(UserError, match=message) as raised:
        warnings_of(clicks(0).assign(w=weight), clicks(1).assign(w=1), data={"weight": "w"})
    assert raised.value.status == 2


def test_unknown_values_at_scoring(trained, request, tmp_path, caplog):
    rows = read_csv(request.getfixturevalue("clicks").test)
    scorer = Scorer(trained)
    scorer.score(rows)
    assert not caplog.messages
    rows = [row | {"slot": row["slot"].upper()} for row in rows]
    predict(str(trained), write_csv(tmp_path / "a.csv", rows), str(tmp_path / "p.csv"))
    assert "slot (100%, against 0% in training) is mostly unknown" in caplog.messages[-1]
    caplog.clear()
    for start in range(0, 600, 50):
        scorer.score(rows[start : start + 50])
    (message,) = caplog.messages
    assert "mostly unknown to the model at scoring" in message
