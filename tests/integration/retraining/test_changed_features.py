"""Warm starts in which features come and go."""

import copy
import functools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from rigs.kills import tensors
from rigs.outcomes import outcome_rows
from support import write_csv

import xdeepfm
from xdeepfm.configs.models import MODELS
from xdeepfm.pipelines.config import load_config
from xdeepfm.pipelines.preprocess.build import preprocess
from xdeepfm.pipelines.training import stages
from xdeepfm.pipelines.training.export import export

STILL = [f"train.{part}.lr=1e-12" for part in ("dense", "deep", "wide")]
OLD = {
    "user": {},
    "item": {},
    "image": {"kind": "vector"},
    "history": {"kind": "sequence", "target": "item", "max_length": 3},
    "watch_ms": {"kind": "numeric"},
    "hour": {"kind": "time", "column": "time"},
}
# They come first, so that every old field moves.
ADDED = {
    "hint": {},
    "price": {"kind": "numeric"},
    "sound": {"kind": "vector", "column": "image"},
    "recent": {"kind": "sequence", "column": "history", "target": "item", "max_length": 2},
    "seen": {"kind": "multi", "column": "history", "share": "item"},
    "pair": {"kind": "cross", "of": ["user", "item"], "hash_buckets": 50},
}
# A softmax gives a field of zeros a share, and so takes from the others. The trees are made anew.
EXACT = [name for name in MODELS if name not in ("afm", "autoint", "gbdt_lr")]


@pytest.fixture(scope="module")
def log(one_rank, tmp_path_factory):
    folder, draw = tmp_path_factory.mktemp("changed"), np.random.default_rng(0)
    rows = outcome_rows(600, 0)
    for number, row in enumerate(rows):
        row |= {"image": str(draw.normal(size=2).round(2).tolist()), "price": draw.integers(99)}
        row |= {"hint": f"h{row['clicked']}", "time": 1_772_323_200 + 144 * number}
    data = {"train": write_csv(folder / "log.csv", rows), "label": "clicked"}
    data["split"] = {"by": "time", "column": "time"}

    def config(name, features, *words, parent=None):
        own = "-".join([*features, "cold" if parent is None else "warm"])
        tree = {
            "output": str(folder / f"{name}-{own}-{len(words)}"),
            "data": data,
            "features": copy.deepcopy(features),
            "dataset": {"url": str(folder / own)},
            "model": {"name": name},
            "train": {"epochs": 1, "batch_size": 250, "device": "cpu", "start_from": parent},
        }
        return load_config(tree, words)

    def train(*arguments, **options):
        own = config(*arguments, **options)
        preprocess(own)
        stages.train(own, one_rank)
        export(own)
        return own.output

    return SimpleNamespace(rows=rows, config=config, train=train)


def features_for(name):
    """Attention scales a history's vectors by their length, and field-aware ones get longer."""
    old = {key: own for key, own in OLD.items() if not ("ffm" in name and key == "history")}
    return old, ADDED | old


def moved(log, first, second):
    before, after = (xdeepfm.Scorer(url).score(log.rows[:100]) for url in (first, second))
    assert before.std() > 1e-3
    return np.abs(after - before).max()


@pytest.mark.parametrize(
    ("name", "words"),
    [
        *((name, []) for name in EXACT),
        ("xdeepfm", ["model.cin={rank: 2, pool_input: true, layers: [4, 4]}"]),
        ("dcn", ["model.cross.matrix=true"]),
        ("qnn", ["model.quadratic={layers: 2, gates: 2, batch_norm: true}"]),
    ],
)
def test_added_features_move_no_prediction(log, name, words, caplog, monkeypatch):
    few, many = features_for(name)
    old = log.train(name, few, *words)
    # Batch norm's statistics would move at any learning rate.
    still = functools.partial(torch.nn.BatchNorm1d, momentum=0.0)
    monkeypatch.setattr("torch.nn.BatchNorm1d", still)
    assert moved(log, old, log.train(name, many, *words, *STILL, parent=old)) < 1e-5
    assert "start anew" not in caplog.text


def test_added_features_are_learned_and_stay(log):
    old = log.train("dnn", OLD)
    new = log.train("dnn", ADDED | OLD, "train.epochs=8", parent=old)
    weights = tensors(new)
    assert weights["network/gains.weight/weight"].abs().min() > 0
    assert weights["tables/deep/hint/weight"].abs().max() > 0.1
    again = log.train("dnn", OLD | ADDED, *STILL, parent=new)
    assert moved(log, new, again) < 1e-5


@pytest.mark.parametrize("name", ["xdeepfm", "autoint"])
def test_the_other_features_keep_their_weights_when_one_is_removed(log, name):
    old = log.train(name, OLD)
    new = log.train(name, dict(list(OLD.items())[1:]), *STILL, parent=old)
    before, after = tensors(old), tensors(new)
    for key, kept in (("tables/deep/item", ...), ("network/dnn.0.weight", np.s_[:, 10:])):
        torch.testing.assert_close(after[f"{key}/weight"], before[f"{key}/average"][kept])


def test_another_share_of_negatives_moves_no_prediction(log, tmp_path):
    old = log.train("fm", OLD)
    words = ["data.keep_negatives=0.5", f"dataset.url={tmp_path}/dataset", *STILL]
    assert moved(log, old, log.train("fm", OLD, *words, parent=old)) < 1e-5


def test_sharded_field_aware_tables_follow_their_fields(log):
    few, many = features_for("ffm")
    old = log.train("ffm", few)
    shards = "train.table_sharding={user: column_wise, item: row_wise}"
    config = log.config("ffm", many, *STILL, shards, "train.nproc=2", parent=old)
    assert moved(log, old, xdeepfm.run(config).output) < 1e-5


def test_the_last_hours_of_a_split_by_time_are_not_unknown(log):
    assert set(preprocess(log.config("fm", OLD)).fields["hour"].unknown_rate.values()) == {0}
