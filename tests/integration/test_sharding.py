"""Through the real torchrun: the number of ranks and the plan change nothing but rounding."""

import json
import shutil

import numpy as np
import pytest
from rigs.outcomes import OWN_MODEL, write_own_model
from sklearn.metrics import log_loss, roc_auc_score
from support import assert_same_weights, command, probabilities, read_csv, train_all

from xdeepfm import Scorer
from xdeepfm.configs.models import MODELS
from xdeepfm.configs.syntax import leaves
from xdeepfm.pipelines.artifacts.checkpoint import CheckpointSet
from xdeepfm.pipelines.artifacts.tensors import TensorReader
from xdeepfm.pipelines.scoring.files import predict
from xdeepfm.pipelines.training.export import export

SHARDINGS = ["auto", "table_wise", "row_wise", "column_wise", "data_parallel"]
OTHER_OPTIMIZERS = [
    "train.deep.optimizer=rowwise_adagrad",
    "train.wide.optimizer=ftrl",
    "train.wide.l1=0.01",
]
PLAIN = [
    "train.deep.optimizer=sgd",
    "train.deep.eps=1e-8",
    "train.deep.lr=1",
    "train.dense.optimizer=sgd",
    "train.dense.lr=0.1",
    "train.clip_norm=0.05",
]
CASES = {
    **{kind: ([], [f"train.sharding={kind}"]) for kind in SHARDINGS},
    **{
        f"other-{kind}": (OTHER_OPTIMIZERS, [f"train.sharding={kind}"])
        for kind in ("row_wise", "data_parallel")
    },
    "sgd-mixed": (
        PLAIN,
        ["train.table_sharding={item: row_wise, user: column_wise, slot: data_parallel}"],
    ),
    **{
        name: ([f"model.name={name}", "train.epochs=1"], ["train.table_sharding.item=row_wise"])
        for name in MODELS
    },
}
# Dropout is seeded by rank. The config turns off only the first DNN's.
CASES["final_mlp"][0].append("model.second_dnn={dropout: 0, activation: silu}")
CASES["qnn"][0].append("model.quadratic.dropout=0")
CASES["adam"] = (
    ["train.deep={optimizer: adam, lr: 0.01}", "train.deep.features.item={lr: 0.003, l2: 0.01}"],
    ["train.table_sharding={item: row_wise, user: column_wise, slot: data_parallel}"],
)
# The ranks average the gradient of these CINs' polynomials, and not that of their weights. Adam
# would hide a gradient of the wrong size.
CASES["quartic"] = (
    [*PLAIN, "train.epochs=1", "model.cin={layers: [150, 150, 150], bias: true, pool_input: true}"],
    [],
)
CASES["cubic"] = ([*PLAIN, "train.epochs=1", "model.cin.layers=[200, 200]"], [])
# Each of these tables is the only one of its width, so a rank may hold nothing of a lookup.
CASES["widths"] = (
    ["features={item: {dim: 6}, user: {dim: 2}, slot: {dim: 13}, price: {dim: 4}}"],
    ["train.table_sharding={item: column_wise, user: row_wise, slot: table_wise}"],
)
# On the dataset with tasks and a history: the sharing, and where the history's table goes.
WITH_TASKS = {"shared": "column_wise", "mmoe": "row_wise", "ple": "data_parallel"}


def with_tasks(outcomes, sharing):
    words = [f"base={outcomes.config}", f"model.sharing={sharing}", "train.epochs=1"]
    return words if sharing == "shared" else [*words, "model.experts.activation=silu"]


def launch(ranks, clicks, runs):
    train_all(ranks, clicks.config, runs)


@pytest.fixture(scope="module")
def two_ranks(clicks, trees, outcomes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    runs = {name: [*settings, *plan] for name, (settings, plan) in CASES.items()}
    for sharing, sharding in WITH_TASKS.items():
        runs[sharing] = [*with_tasks(outcomes, sharing), f"train.sharding={sharding}"]
    launch(2, clicks, [[f"output={folder / name}", *words] for name, words in runs.items()])
    return folder


def metrics_of(output):
    return json.loads((output / "metrics.json").read_text())["test"]


@pytest.mark.parametrize("name", CASES)
def test_two_ranks_train_as_one(name, two_ranks, train_here, trained, clicks, tmp_path):
    settings, _ = CASES[name]
    alone = tmp_path if settings else trained
    config, _ = train_here(alone, *settings)
    assert_same_weights(two_ranks / name, alone)
    found, expected = metrics_of(two_ranks / name), metrics_of(alone)
    for key in ("auc", "logloss", "gauc", "groups", "rows", "pr_auc", "calibration"):
        assert found[key] == pytest.approx(expected[key], abs=2e-4)

    for ours, theirs in zip(found["slices"]["slot"], expected["slices"]["slot"], strict=True):
        assert (ours["value"], ours["rows"]) == (theirs["value"], theirs["rows"])
        assert ours["logloss"] == pytest.approx(theirs["logloss"], abs=2e-4)

    config.output = str(two_ranks / name)
    predict(export(config), clicks.test, str(tmp_path / "p.csv"))
    rows, p = read_csv(clicks.test), probabilities(tmp_path / "p.csv")
    labels, weights = (np.array([int(row[key]) for row in rows]) for key in ("clicked", "weight"))
    assert found["rows"] == len(rows)
    assert found["auc"] == pytest.approx(roc_auc_score(labels, p, sample_weight=weights), abs=1e-5)
    assert found["logloss"] == pytest.approx(log_loss(labels, p, sample_weight=weights), abs=1e-6)


@pytest.mark.parametrize("sharing", WITH_TASKS)
def test_two_ranks_train_tasks_and_a_history_as_one(
    sharing, two_ranks, train_here, outcomes, tmp_path
):
    train_here(tmp_path, *with_tasks(outcomes, sharing))
    assert_same_weights(two_ranks / sharing, tmp_path)
    found, expected = (
        dict(leaves(metrics_of(run)["tasks"])) for run in (two_ranks / sharing, tmp_path)
    )
    for key in ("like.rows", "like.gauc", "like.given.auc", "watch.rmse", "skip.logloss"):
        assert found[key] == pytest.approx(expected[key], rel=1e-3)


def test_the_docs_own_model_runs_on_two_ranks_through_to_scoring(outcomes, tmp_path):
    write_own_model(tmp_path)
    words = [outcomes.config, "output=run", f"model.name={OWN_MODEL}", "model.options.units=3"]
    command("xdeepfm", "run", *words, "train.nproc=2", "train.sharding=row_wise", cwd=tmp_path)
    scoring = ["xdeepfm", "predict", "run", outcomes.test, "p.csv"]
    command(*scoring, "--allow", OWN_MODEL, cwd=tmp_path)
    command("xdeepfm", "onnx", "run", "m.onnx", "--allow", OWN_MODEL, cwd=tmp_path)
    rows, p = read_csv(outcomes.test), probabilities(tmp_path / "p.csv")
    auc = roc_auc_score([int(row["clicked"]) for row in rows], p)
    assert 0.7 < auc == pytest.approx(metrics_of(tmp_path / "run")["auc"], abs=1e-5)

    (tmp_path / "my_models.py").write_text("open('imported', 'w')")
    assert "never imports code" in command(*scoring, status=2, cwd=tmp_path).stderr
    assert not (tmp_path / "imported").exists()
    by_onnx = Scorer(tmp_path / "run", onnx=tmp_path / "m.onnx").score(rows)
    np.testing.assert_allclose(by_onnx, p, atol=1e-5)


@pytest.mark.parametrize("kind", SHARDINGS[1:])
def test_the_tables_really_were_split(kind, two_ranks, clicks):
    """Each rank's file in the checkpoint holds what that rank held."""
    index = TensorReader(CheckpointSet(str(two_ranks / kind)).checkpoints()[0].url).read_metadata()

    def shards(table):
        files = {
            key.offset: info.relative_path
            for key, info in index.storage_data.items()
            if key.fqn == table
        }
        return sorted(
            (files[chunk.offsets][2], *chunk.sizes)
            for chunk in index.state_dict_metadata[table].chunks
        )

    rows, item = clicks.dataset.fields["item"].table_rows, shards("tables/deep/item/weight")
    expected = {
        "table_wise": [(item[0][0], rows, 10)],
        "row_wise": [("0", -(-rows // 2), 10), ("1", rows // 2, 10)],
        "column_wise": [("0", rows, 2), ("1", rows, 8)],
        "data_parallel": [("0", rows, 10)],
    }
    assert item == expected[kind]
    owners = {
        owner
        for name in index.state_dict_metadata
        if name.startswith("tables/")
        for owner, *_ in shards(name)
    }
    assert owners == ({"0"} if kind == "data_parallel" else {"0", "1"})
    plan = json.loads((two_ranks / kind / "training.json").read_text())["plan"]
    assert {table["sharding"] for table in plan if table["group"] == "deep"} == {kind}


def test_a_run_continues_on_other_ranks_under_another_plan(two_ranks, clicks, train_here, tmp_path):
    four = "train.epochs=4", "train.patience=9"
    train_here(tmp_path / "unbroken", *four)
    launch(
        3,
        clicks,
        [
            [
                f"output={tmp_path / 'moved'}",
                "train.patience=9",
                "train.epochs=1",
                "train.sharding=column_wise",
            ],
            [
                f"output={tmp_path / 'moved'}",
                "train.patience=9",
                "train.epochs=3",
                "train.sharding=row_wise",
            ],
        ],
    )
    train_here(tmp_path / "moved", *four)
    assert_same_weights(tmp_path / "moved", tmp_path / "unbroken")

    shutil.copytree(two_ranks / "other-row_wise", tmp_path / "from-two")
    launch(4, clicks, [[f"output={tmp_path / 'from-two'}", *OTHER_OPTIMIZERS, "train.epochs=3"]])
    train_here(tmp_path / "alone", *OTHER_OPTIMIZERS, "train.epochs=3")
    assert_same_weights(tmp_path / "from-two", tmp_path / "alone")
    curves = [
        json.loads((tmp_path / run / "training.json").read_text())["history"]
        for run in ("from-two", "alone")
    ]
    np.testing.assert_allclose(
        *([entry["train_logloss"] for entry in curve] for curve in curves), rtol=1e-5
    )
