"""Tables with widths of their own, from training to scoring and through warm starts."""

import copy
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from rigs.kills import tensors
from rigs.outcomes import outcome_rows
from sklearn.metrics import log_loss
from support import assert_same_weights, write_csv
from torchrec.distributed.planner import Topology

from xdeepfm import Scorer
from xdeepfm.configs.errors import UserError
from xdeepfm.pipelines.config import load_config
from xdeepfm.pipelines.networks.build import network_for
from xdeepfm.pipelines.preprocess.build import preprocess
from xdeepfm.pipelines.training import stages
from xdeepfm.pipelines.training.distributed import sharding
from xdeepfm.pipelines.training.embeddings import write_embeddings
from xdeepfm.pipelines.training.export import export

STILL = [f"train.{part}.lr=1e-12" for part in ("dense", "deep", "wide")]
FEATURES = {
    "user": {"dim": 3},
    "item": {"dim": 5},
    "history": {"kind": "sequence", "target": "item", "max_length": 3},
    "seen": {"kind": "multi", "column": "history", "share": "item"},
    "watch_ms": {"kind": "numeric"},
}


@pytest.fixture(scope="module")
def log(one_rank, tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("widths"), outcome_rows(100, 1)
    data = {"label": "clicked", "test": write_csv(folder / "test.csv", rows)}
    data["train"] = write_csv(folder / "train.csv", outcome_rows(600, 0))

    def config(output, *words, features=FEATURES, parent=None):
        tree = {
            "output": str(output),
            "data": data,
            "features": copy.deepcopy(features),
            "model": {"dim": 8, "dnn": {"layers": [8]}, "cin": {"layers": [4]}},
            "train": {"epochs": 1, "batch_size": 200, "device": "cpu", "start_from": parent},
        }
        return load_config(tree, words)

    def train(*arguments, **options):
        own = config(*arguments, **options)
        preprocess(own)
        metrics = stages.train(own, one_rank)
        export(own)
        return SimpleNamespace(url=own.output, metrics=metrics, scorer=Scorer(own.output))

    return SimpleNamespace(rows=rows, config=config, train=train, first=train(folder / "first"))


def embeddings(run, feature, folder):
    write_embeddings(run.url, feature, str(folder / "e.parquet"))
    table = pq.read_table(folder / "e.parquet").sort_by("id")
    return np.array(table["vector"].to_pylist())


def test_the_scorer_agrees_with_training_and_ranks_and_explains(log):
    scorer, rows = log.first.scorer, log.rows
    scores, labels = scorer.score(rows), [row["clicked"] for row in rows]
    assert log.first.metrics["test"]["logloss"] == pytest.approx(log_loss(labels, scores), abs=1e-6)
    assert tensors(log.first.url)["tables/deep3/user/weight"].shape[1] == 3

    context = {key: rows[0][key] for key in ("user", "history", "watch_ms")}
    candidates = [{"item": f"i{number}"} for number in range(9)]
    expected = np.sort(scorer.score([context | each for each in candidates]))[::-1]
    found = [each.probability for each in scorer.rank(context, candidates)]
    np.testing.assert_allclose(found, expected, atol=1e-6)

    own = scorer.explain(rows[:1])[0]["predictions"]["probability"]
    logit = own["base"] + sum(own["shares"].values())
    assert 1 / (1 + np.exp(-logit)) == pytest.approx(scores[0], abs=1e-5)


def test_a_run_resumes_bit_for_bit_and_exports_rounded_tables(log, tmp_path):
    whole = log.train(tmp_path / "whole", "train.epochs=2")
    log.train(tmp_path / "parts")
    rounded = log.train(tmp_path / "parts", "train.epochs=2", "export.tables=int8")
    assert_same_weights(tmp_path / "parts", tmp_path / "whole", exact=True)
    change = np.abs(rounded.scorer.score(log.rows) - whole.scorer.score(log.rows)).max()
    assert 0 < change < 2e-3


def test_another_width_keeps_the_dataset_and_is_another_run(log, one_rank):
    same, other = log.config(log.first.url), log.config(log.first.url, "features.user.dim=2")
    assert preprocess(other).fingerprint == preprocess(same).fingerprint
    with pytest.raises(UserError, match=r"features.user.dim is 3 there and 2 here"):
        stages.train(other, one_rank)
    unset = log.config(log.first.url, features=FEATURES | {"user": {}})
    assert stages.train(unset, one_rank)["test"]["auc"] == log.first.metrics["test"]["auc"]


def test_the_only_table_of_a_width_can_be_pinned(log):
    config = log.config(log.first.url, "train.table_sharding={user: row_wise, item: column_wise}")
    model = sharding.build_model(network_for(config, preprocess(config)), config.train, 2)
    plan = sharding.make_plan(model, config.train, {}, Topology(world_size=2, compute_device="cpu"))
    kinds = {each["group"]: each["sharding"] for each in sharding.describe_plan(model, plan)}
    assert (kinds["deep3"], kinds["deep5"]) == ("row_wise", "column_wise")


@pytest.mark.parametrize(
    "words",
    [
        ["features.user.dim=6", "features.item.dim=null", "features.watch_ms.dim=11"],
        ["features.row={dim: 2, hash_buckets: 9}", "features.other={column: item, share: user}"],
    ],
)
def test_wider_tables_and_added_features_move_no_prediction(log, words, tmp_path, caplog):
    warm = log.train(tmp_path, *words, *STILL, parent=log.first.url)
    np.testing.assert_allclose(
        warm.scorer.score(log.rows), log.first.scorer.score(log.rows), atol=1e-5
    )
    assert "start anew" not in caplog.text


def test_a_narrower_table_keeps_the_principal_components_and_its_pace(log, tmp_path):
    warm = log.train(tmp_path / "warm", "features.watch_ms.dim=2", *STILL, parent=log.first.url)
    before, after = tensors(log.first.url), tensors(warm.url)
    left, sizes, right = np.linalg.svd(before["tables/deep/watch_ms/average"], full_matrices=False)
    matrix = after["network/table_projections.deep.4.weight/average"]
    np.testing.assert_allclose(
        after["tables/deep2/watch_ms/average"] @ matrix,
        left[:, :2] * sizes[:2] @ right[:2],
        atol=1e-5,
    )
    inherited = before["tables/deep/watch_ms/squares"].mean(1, keepdim=True)
    assert (after["tables/deep2/watch_ms/squares"] >= 0.9 * inherited).all()


def test_a_field_aware_table_changes_its_width_and_its_fields_at_once(log, tmp_path):
    features = {name: FEATURES[name] for name in ("user", "item", "watch_ms")}
    words = ["model.name=ffm", "train.deep.optimizer=rowwise_adagrad"]
    old = log.train(tmp_path / "old", *words, features=features)
    features = {"row": {"dim": 2, "hash_buckets": 9}, **features, "user": {"dim": 5}}
    new = log.train(tmp_path / "new", *words, *STILL, features=features, parent=old.url)
    np.testing.assert_allclose(new.scorer.score(log.rows), old.scorer.score(log.rows), atol=1e-5)


def test_fnn_starts_from_the_fms_projections_too(log, tmp_path, monkeypatch):
    copy_tables, key = stages.start.copy_tables, "network/table_projections.deep.0.weight"
    started = {}

    def watched(model, pretrained):
        copy_tables(model, pretrained)
        started.update({name: part.tensor.clone() for name, part in model.parts()})

    monkeypatch.setattr(stages.start, "copy_tables", watched)
    log.train(tmp_path, "model.name=fnn")
    assert torch.equal(started[f"{key}/weight"], tensors(tmp_path / "fm")[f"{key}/average"])


def test_embeddings_are_written_projected_and_give_another_table_its_width(log, tmp_path):
    vectors = embeddings(log.first, "seen", tmp_path)
    assert vectors.shape[1] == 8 and np.linalg.matrix_rank(vectors, 1e-5) == 5
    words = [f"features.item.vectors={tmp_path}/e.parquet", "model.dim=4"]
    with pytest.raises(UserError, match=r"vectors are 8 wide, and features.item.dim is 5"):
        log.train(tmp_path / "run", *words)
    run = log.train(tmp_path / "run", *words, "features.item.dim=null", "train.vectors.frozen=true")
    table = tensors(run.url)["tables/deep8/item/weight"]
    np.testing.assert_allclose(np.sort(table[2:], 0), np.sort(vectors, 0), atol=1e-7)


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("model.name=lr", "features.user.dim has no use: lr has no embeddings"),
        ("features.seen.dim=2", "features.seen.dim belongs on 'item'"),
        ("features.history.dim=2", "features.history.dim belongs on 'item'"),
        ("features.image={kind: vector, dim: 2}", "does not apply to a vector feature"),
        ("features.user.dim=0", "features.user.dim must be at least 1"),
    ],
)
def test_a_width_that_can_mean_nothing_is_refused(log, word, message, tmp_path):
    with pytest.raises(UserError, match=message):
        log.config(tmp_path, word)


def test_a_width_of_a_table_that_no_tower_embeds_is_refused(log, tmp_path):
    with pytest.raises(UserError, match=r"features.pair.dim has no use: xdeepfm gives it no emb"):
        log.train(tmp_path, "features.pair={kind: cross, of: [user, item], dim: 2}")
