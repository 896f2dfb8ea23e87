import json

import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score
from support import read_csv, write_csv

from xdeepfm import Scorer
from xdeepfm.jobs import cli
from xdeepfm.pipelines.evaluation import ranking
from xdeepfm.pipelines.evaluation.comparison import Comparison
from xdeepfm.pipelines.scoring import inputs
from xdeepfm.pipelines.training.export import export


@pytest.fixture(scope="module")
def other(train_here, tmp_path_factory):
    output = tmp_path_factory.mktemp("other")
    export(train_here(output, "model.name=lr", "train.epochs=1")[0])
    return output


def compare(tmp_path, *words):
    assert cli.main(["compare", *map(str, words), "--json", str(tmp_path / "c.json")]) == 0
    return json.loads((tmp_path / "c.json").read_text())


@pytest.mark.parametrize("size", [1, 10])
def test_an_interval_has_the_spread_of_repeated_samples(size):
    """Rows of a group share their errors, so as independent draws they would seem surer."""
    draw, found = np.random.default_rng(0), []
    for _ in range(600):
        group = np.arange(600) // size
        labels, weights = (draw.random(600) < 0.4), draw.integers(1, 4, 600)
        first = labels + draw.normal(size=600)
        second = (first + (2 * labels - 1) * draw.normal(size=600)[group] / 2).round(1)
        comparison = Comparison(2, grouped=size > 1)
        comparison.add(np.stack([first, second]), labels, weights, (group + 1) * (size > 1))
        found += comparison.result()["differences"]
    aucs = [roc_auc_score(labels, each, sample_weight=weights) for each in (first, second)]
    assert found[-1]["auc"] == pytest.approx(aucs[1] - aucs[0])
    for key in ("auc", "logloss", "calibration", *(["gauc"] if size > 1 else [])):
        margin = np.mean([np.diff(each[f"{key}_interval"]) / 2 for each in found])
        assert margin == pytest.approx(1.96 * np.std([each[key] for each in found]), rel=0.15), key


def test_its_figures_are_the_trainers_and_scikit_learns(trained, other, clicks, tmp_path, capfd):
    result = compare(tmp_path, clicks.test, trained, other, "--slices", "slot,price", "device")
    for output, metrics in zip((trained, other), result["metrics"], strict=True):
        expected = json.loads((output / "metrics.json").read_text())["test"]
        for key in ("rows", "auc", "gauc", "gauc_interval", "logloss", "calibration"):
            assert metrics[key] == pytest.approx(expected[key], abs=1e-5)
    for field in ("slot", "device"):
        first = result["slices"][field][0]
        rows = [row for row in read_csv(clicks.test) if row[field] == first["value"]]
        labels, weights = ([int(row[key]) for row in rows] for key in ("clicked", "weight"))
        a, b = (
            log_loss(labels, Scorer(url).score(rows), sample_weight=weights)
            for url in (trained, other)
        )
        assert first["differences"][0]["logloss"] == pytest.approx(b - a, abs=1e-5)
    assert sum(each["metrics"][0]["rows"] for each in result["slices"]["price"]) == 603
    printed = capfd.readouterr().out
    assert f"{result['differences'][0]['auc']:+.4f} ±" in printed
    assert "each item as one draw" in printed and "By price" in printed


def test_streaming_through_the_disk_changes_nothing(trained, other, clicks, tmp_path, monkeypatch):
    whole = compare(tmp_path, clicks.test, trained, other)
    monkeypatch.setattr(inputs, "BATCH_BYTES", 9000)
    monkeypatch.setattr(ranking, "HELD_BYTES", 2000)
    streamed = compare(tmp_path, clicks.test, trained, other)
    for key, value in whole["differences"][0].items():
        assert streamed["differences"][0][key] == pytest.approx(value, abs=1e-6)


def test_one_model_and_bad_input(trained, clicks, tmp_path, capfd):
    rows = read_csv(clicks.test)
    rows[3]["price"] = "dear"
    result = compare(tmp_path, write_csv(tmp_path / "a.csv", rows), trained)
    assert (result["rows"], result["rejected"], result["differences"]) == (602, 1, [])
    unlabelled = [{key: row[key] for key in row if key != "clicked"} for row in rows]
    (tmp_path / "mine.json").write_text("{}")
    for words, message in (
        ([write_csv(tmp_path / "b.csv", unlabelled), trained], "no column 'clicked'"),
        ([tmp_path / "a.csv", trained, "--max-rejected", "0"], "'dear' is not a number"),
        ([clicks.test, trained, "--json", tmp_path / "mine.json"], "not an earlier comparison"),
        ([clicks.test, trained, "--versions"], "has no versions"),
        ([clicks.test, trained, "--slices", "slto"], "Did you mean 'slot'"),
    ):
        assert cli.main(["compare", *map(str, words)]) == 2
        assert message in capfd.readouterr().err
    assert (tmp_path / "mine.json").read_text() == "{}"
