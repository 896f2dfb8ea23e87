"""The CUDA planner's plans and the GPU branches, on gloo ranks. Each must train as one CPU rank."""

import json

import pytest
from rigs.criteo import small_criteo
from support import assert_same_weights, train_all

import xdeepfm

# As in conftest.py, rounding must not be magnified.
SMOOTH = [
    "model.dnn={layers: [16], dropout: 0, activation: silu}",
    "model.cin.layers=[4, 4]",
    "train.deep={eps: 0.001, init: 0.1}",
    "train.wide.eps=0.001",
    "train.dense={optimizer: sgd, lr: 0.01}",
    "train.fused_cin=false",
]
ADAGRAD = ["model.dim=24", "train.deep.optimizer=adagrad"]
OTHERS = ["model.dim=8", "train.deep.optimizer=adam", "train.wide.optimizer=ftrl"]
HALF = ["model.dim=16", "train.table_dtype=float16", "train.deep.init=0.5"]
# The settings, those of the plan, and sharding types that the plan must have.
CASES = {
    "auto": ([], [], {"table_row_wise", "data_parallel"}),
    "row_wise": (ADAGRAD, ["train.sharding=row_wise"], {"row_wise", "table_wise"}),
    "table_wise": (ADAGRAD, ["train.sharding=table_wise"], {"table_wise"}),
    "column_wise": (ADAGRAD, ["train.sharding=column_wise"], {"column_wise"}),
    "data_parallel": (ADAGRAD, ["train.sharding=data_parallel"], {"data_parallel"}),
    "adam_ftrl": (OTHERS, ["train.table_sharding.C1=row_wise"], {"row_wise", "data_parallel"}),
    "float16": (HALF, [], {"table_row_wise", "table_wise"}),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Trains on two nodes of four ranks, and on one rank. The last batch is short."""
    folder = tmp_path_factory.mktemp("plans")
    config = small_criteo(folder, rows=700, batch_size=150)
    xdeepfm.preprocess(config)
    runs = [[f"output={folder / n}", *SMOOTH, *own, *plan] for n, (own, plan, _) in CASES.items()]
    done = train_all(8, config, runs, STAND_IN_GPUS_PER_NODE="4")
    assert "without CUDA graphs" not in done.stderr and "are not used" not in done.stderr
    train_all(
        1, config, [[f"output={folder / n}-1", *SMOOTH, *own] for n, (own, *_) in CASES.items()]
    )
    return folder


@pytest.mark.parametrize("name", CASES)
def test_eight_gpus_plan_trains_as_one_rank(folder, name):
    record = json.loads((folder / name / "training.json").read_text())
    assert CASES[name][2] <= {table["sharding"] for table in record["plan"]}
    assert all(rows for table in record["plan"] for _, rows, _ in table["shards"])
    assert record["cuda_graphs"]
    found, expected = (
        json.loads((folder / run / "metrics.json").read_text())["test"]
        for run in (name, f"{name}-1")
    )
    assert found["rows"] == expected["rows"]
    # FBGEMM rounds to float16 at random.
    assert found["logloss"] == pytest.approx(
        expected["logloss"], rel=1e-2 if name == "float16" else 1e-5
    )
    if name != "float16":
        assert_same_weights(folder / name, folder / f"{name}-1")
