"""`data.position` with a user's own model, on two ranks and through ONNX."""

import json
import sys

import numpy as np
import onnxruntime
import pyarrow.parquet as pq
from rigs.outcomes import CONFIG, OWN_MODEL, write_own_model
from rigs.slates import Slates
from support import assert_same_weights, train_all

from xdeepfm import Scorer
from xdeepfm.pipelines.config import load_config
from xdeepfm.pipelines.preprocess.build import preprocess
from xdeepfm.pipelines.scoring.onnx import write_onnx
from xdeepfm.pipelines.training import stages
from xdeepfm.pipelines.training.export import export


def test_two_ranks_learn_the_same_effects_and_the_graph_takes_no_position(
    one_rank, tmp_path, monkeypatch, request
):
    write_own_model(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    request.addfinalizer(lambda: sys.modules.pop("my_models", None))
    pq.write_table(rows := Slates(items=30).log(300), "log.parquet")
    data = {"format": "parquet", "train": "log.parquet", "label": "clicked", "group": "request"}
    tree = {
        "data": data | {"position": "slot", "keep_negatives": 0.5},
        "dataset": {"url": "dataset"},
        "features": {"item": {}, "segment": {}},
        "model": {"name": OWN_MODEL, "dnn": CONFIG["model"]["dnn"]},
        "train": CONFIG["train"] | {"ranking_loss": 0.3},
    }
    (tmp_path / "config.yaml").write_text(json.dumps(tree))
    preprocess(config := load_config("config.yaml", ["output=one"]))
    stages.train(config, one_rank)
    train_all(2, "config.yaml", [["output=two"]])
    assert_same_weights(tmp_path / "two", tmp_path / "one")

    write_onnx(export(config), "model.onnx", allow=[OWN_MODEL])
    inputs = onnxruntime.InferenceSession("model.onnx").get_inputs()
    assert {each.name.partition(":")[2] for each in inputs} == {"item", "segment"}
    found = Scorer("one", onnx="model.onnx").predict(rows.drop_columns("slot"))["probability"]
    expected = Scorer("one", allow=OWN_MODEL).predict(rows)["probability"]
    np.testing.assert_allclose(found, expected, rtol=1e-4)
