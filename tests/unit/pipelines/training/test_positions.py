"""`data.position`, from a log whose old ranker had favourites to scores and warm starts."""

from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from rigs.slates import EXAMINATION, Slates, ndcg
from sklearn.metrics import log_loss
from support import assert_same_weights

import xdeepfm
from xdeepfm.pipelines.config import load_config
from xdeepfm.pipelines.preprocess.build import preprocess
from xdeepfm.pipelines.readers.records import Records
from xdeepfm.pipelines.scoring.predictor import Predictor
from xdeepfm.pipelines.training import stages
from xdeepfm.pipelines.training.export import export

WORLD = Slates(items=30)
VALID_ROWS = 2000
FROZEN = ["train.epochs=1", "train.dense.lr=1e-9", "train.deep.lr=1e-9", "train.wide.lr=1e-9"]


def with_watch_time(rows):
    """Adds a label that falls by 3 with each position."""
    noise = np.random.default_rng(0).normal(0, 20, len(rows))
    return rows.append_column("watch", [50 - 3 * rows["slot"].to_numpy() + noise])


def train(folder, ranks, rows, *words):
    folder.mkdir(exist_ok=True)
    path, valid = folder / "train.parquet", folder / "valid.parquet"
    if not path.exists():
        pq.write_table(with_watch_time(rows), path)
        pq.write_table(with_watch_time(rows[:VALID_ROWS]), valid)
    data = {"format": "parquet", "train": str(path), "valid": str(valid), "label": "clicked"}
    tree = {
        "output": str(folder / "run"),
        "data": data | {"position": "slot", "split": {"test": 0}},
        "features": {"item": {}, "segment": {}},
        "tasks": {"watch": {"kind": "regression"}},
        "model": {"name": "lr"},
        "train": {"device": "cpu", "epochs": 6, "monitor": "logloss", "wide": {"lr": 0.2}},
    }
    config = load_config(tree, words)
    preprocess(config)
    metrics = stages.train(config, ranks)
    export(config)
    return SimpleNamespace(url=config.output, metrics=metrics, model=Predictor(config.output))


def scores_of(model, rows):
    columns = {name: rows[name].combine_chunks() for name in rows.column_names}
    records, data = Records(columns, np.arange(len(rows)), len(rows)), model.config.data
    return model.scores_as_logged(model.encode(records, data), records, data)


def with_slots(rows, slots):
    return rows.drop_columns("slot").append_column("slot", pa.array(slots))


@pytest.fixture(scope="module")
def rows():
    return WORLD.log(3000)


@pytest.fixture(scope="module")
def run(rows, one_rank, tmp_path_factory):
    return train(tmp_path_factory.mktemp("position"), one_rank, rows)


def test_it_recovers_the_ranking_that_the_old_rankers_favourites_cost(run, rows):
    """The yardsticks are the items' click rates, in this log and in one that was shuffled."""
    fresh = WORLD.log(1000, part=1)

    def by_click_rate(log):
        items = log["item"].to_numpy()
        rates = np.bincount(items, log["clicked"].to_numpy()) / np.bincount(items)
        return ndcg(fresh, rates[fresh["item"].to_numpy()])

    biased, unbiased = by_click_rate(rows), by_click_rate(WORLD.log(3000, shuffled=True))
    found = ndcg(fresh, xdeepfm.Scorer(run.url).predict(fresh.drop_columns("slot"))["probability"])
    assert unbiased - biased > 0.01 and found - biased > 0.9 * (unbiased - biased)


def test_each_task_learns_the_true_effect(run):
    effects = run.model.position_effects()
    clicks, watch = (
        [each["learned"][name] for each in effects] for name in ("probability", "watch")
    )
    np.testing.assert_allclose(clicks, EXAMINATION, atol=0.06)
    np.testing.assert_allclose(watch, -3 * np.arange(10), atol=2)


def test_scoring_ignores_a_position_and_predicts_for_the_top_one(run, rows):
    scorer, top = xdeepfm.Scorer(run.url), rows.filter(rows["slot"].to_numpy() == 1)
    expected = scorer.predict(top.drop_columns("slot"))["probability"]
    for slots in ([7] * len(top), [[1, 2]] * len(top)):
        assert (scorer.predict(with_slots(top, slots))["probability"] == expected).all()
    assert expected.mean() == pytest.approx(top["clicked"].to_numpy().mean(), rel=0.05)


def test_a_bundle_scores_the_logged_position_as_training_did(run, rows):
    scores = scores_of(run.model, rows)
    labels, predicted = rows["clicked"].to_numpy(), 1 / (1 + np.exp(-scores.logged[:, 0]))
    loss = log_loss(labels[:VALID_ROWS], predicted[:VALID_ROWS])
    assert run.metrics["valid"]["logloss"] == pytest.approx(loss, abs=1e-5)
    assert predicted.mean() == pytest.approx(labels.mean(), rel=0.03)

    mean_effect, few = (scores.logged - scores.ranking).mean(0, float), rows[:5]
    for unknown in (few.drop_columns("slot"), with_slots(few, [[1, 2]] * 5)):
        found = scores_of(run.model, unknown)
        np.testing.assert_allclose(found.logged - found.ranking, [mean_effect] * 5, atol=1e-4)


def test_a_resumed_run_ends_with_the_same_weights(rows, one_rank, tmp_path):
    for name, epochs in [("whole", 2), ("resumed", 1), ("resumed", 2)]:
        train(tmp_path / name, one_rank, rows[:2000], f"train.epochs={epochs}")
    assert_same_weights(tmp_path / "resumed/run", tmp_path / "whole/run", exact=True)


def test_a_warm_start_keeps_each_positions_effect_when_the_top_one_changes(
    run, rows, one_rank, tmp_path, monkeypatch
):
    monkeypatch.setattr("xdeepfm.pipelines.training.optim.optimizer.POSITION_LR", 1e-9)
    lower = rows.filter(rows["slot"].to_numpy() > 2)[:4000]
    warm = train(tmp_path, one_rank, lower, f"train.start_from={run.url}", *FROZEN)
    assert warm.model.bundle.positions[0]["name"] == "3"
    found, expected = (scores_of(each.model, lower).logged for each in (warm, run))
    np.testing.assert_allclose(found, expected, atol=1e-3)


def test_a_warm_start_may_drop_the_key_and_add_it_again(run, rows, one_rank, tmp_path):
    words = "data.position=null", f"train.start_from={run.url}", *FROZEN
    dropped = train(tmp_path / "dropped", one_rank, rows[:4000], *words)
    expected = scores_of(run.model, rows.drop_columns("slot")).logged
    np.testing.assert_allclose(scores_of(dropped.model, rows).ranking, expected, atol=1e-3)

    words = f"train.start_from={dropped.url}", "train.epochs=2"
    added = train(tmp_path / "added", one_rank, rows[:8000], *words)
    assert added.metrics["valid"]["logloss"] < dropped.metrics["valid"]["logloss"] - 0.005
