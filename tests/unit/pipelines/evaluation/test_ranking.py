"""NDCG, MRR and the hit rate, what follows them, and hidden ids."""

import itertools
import json
import math

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import ndcg_score

from xdeepfm.pipelines.evaluation.comparison import Comparison
from xdeepfm.pipelines.evaluation.ranking import describe_ranking, metrics_by_group
from xdeepfm.pipelines.experiments.table import Result, summarise
from xdeepfm.pipelines.features.bags import MISSING, UNKNOWN
from xdeepfm.pipelines.training.data.hiding import hidden

slates = st.lists(st.tuples(st.integers(0, 2), st.integers(0, 1)), min_size=1, max_size=5)


def over_every_order(slate, k):
    """The mean NDCG, MRR and hit rate over all the orders that the scores allow."""
    found = []
    for order in itertools.permutations(slate):
        if [score for score, _ in order] == sorted((score for score, _ in slate), reverse=True):
            labels = [label for _, label in order]
            best = sum(1 / math.log2(at + 2) for at in range(min(k, sum(labels))))
            gain = sum(label / math.log2(at + 2) for at, label in enumerate(labels[:k]))
            found.append([gain / best, 1 / (labels.index(1) + 1), max(labels[:k])])
    return np.mean(found, 0)


@given(st.lists(slates, min_size=1, max_size=5), st.integers(1, 4), st.randoms())
def test_each_groups_figures_are_the_mean_over_its_ties_orders(slates, k, draw):
    rows = [(group, *row) for group, slate in enumerate(slates) for row in slate]
    draw.shuffle(rows)
    groups, scores, labels = np.array(rows).T
    found = metrics_by_group(groups, scores.astype(np.float32), labels, np.ones(len(rows)), k)
    for at, slate in enumerate(slates):
        own = [found[name][0][at] for name in ("ndcg", "mrr", "hit_rate")]
        if not any(label for _, label in slate):
            assert np.isnan(own).all()
            continue
        assert own == pytest.approx(over_every_order(slate, k))
        if len(slate) > 1:
            assert own[0] == pytest.approx(ndcg_score(*np.array(slate).T[::-1, None], k=k))


@given(st.lists(slates, min_size=1, max_size=5), st.integers(1, 4))
def test_chance_is_the_mean_over_every_order_of_the_groups_at_hand(slates, k):
    rows = [(group, *row) for group, slate in enumerate(slates, 1) for row in slate]
    groups, scores, labels = np.array(rows).T
    comparison = Comparison(1, grouped=True, top_k=k)
    comparison.add(scores[None], labels, groups, groups)  # a group's number is also its weight
    (found,) = comparison.result()["metrics"]
    expected = {
        group: over_every_order([(0, label) for _, label in slate], k)
        for group, slate in enumerate(slates, 1)
        if any(label for _, label in slate)
    }
    chances = [found[f"{name}_chance"] for name in ("ndcg", "mrr", "hit_rate")]
    if expected:
        assert chances == pytest.approx(np.average(list(expected.values()), 0, list(expected)))
        text = f"MRR {found['mrr']:.4f} (chance {round(chances[1], 4):g})"
        assert text in describe_ranking(found)
    else:
        assert chances == [None] * 3
    assert found["gauc_chance"] == (None if found["gauc"] is None else pytest.approx(0.5))


def test_a_sweep_ranks_by_the_metric_that_is_followed():
    results = [
        Result(
            {"model.dim": dim},
            {"valid": {"auc": auc, "logloss": 1 - auc, "ndcg": ndcg}, "best_epoch": 1},
            folder=dim,
        )
        for dim, auc, ndcg in (("4", 0.8, 0.3), ("8", 0.7, 0.4))
    ]
    assert [row.settings["model.dim"] for row in summarise(results, "ndcg")] == ["8", "4"]


def test_the_best_checkpoint_can_follow_a_ranking_metric(train_here, tmp_path):
    _, metrics = train_here(tmp_path, "train.monitor=ndcg", "train.top_k=2", "model.name=fm")
    history = json.loads((tmp_path / "training.json").read_text())["history"]
    assert metrics["valid"]["ndcg"] == pytest.approx(max(each["valid_ndcg"] for each in history))
    assert metrics["test"]["top_k"] == 2
    by_age = metrics["test"]["new_ids"]["item"]
    assert by_age["new"]["rows"] + by_age["known"]["rows"] == metrics["test"]["rows"]


def test_hiding_takes_its_share_of_known_ids_whatever_the_ranks():
    ids = np.tile(np.array([MISSING, 5, 6, 7], np.int32), 2000)
    bags = pa.ListArray.from_arrays(np.arange(0, 16001, 2, dtype=np.int32), np.repeat(ids, 2))
    rows = pa.record_batch({"ids:item": ids, "ids:bag": bags, "ids:other": ids})
    shares = {"item": 0.3, "bag": 0.1}
    whole = hidden(rows, shares, 0, places := 100 + np.arange(len(rows)))
    halves = [
        hidden(rows[start : start + 4000], shares, 0, places[start : start + 4000])
        for start in (0, 4000)
    ]
    assert pa.concat_batches(halves) == whole
    items = whole["ids:item"].to_numpy()
    assert (items[ids == MISSING] == MISSING).all() and whole["ids:other"] == rows["ids:other"]
    assert (items[ids != MISSING] == UNKNOWN).mean() == pytest.approx(0.3, abs=0.02)
    assert (whole["ids:bag"].flatten().to_numpy() == UNKNOWN).mean() == pytest.approx(
        0.075, abs=0.02
    )
