"""Every network scores the same in ONNX Runtime."""

import contextlib

import numpy as np
import onnxruntime
import pyarrow.parquet as pq
import pytest
import torch

from xdeepfm import Scorer
from xdeepfm.configs.models import MODELS
from xdeepfm.pipelines.artifacts.checkpoint import Checkpoint, CheckpointSet
from xdeepfm.pipelines.config import load_config
from xdeepfm.pipelines.resume import runs
from xdeepfm.pipelines.scoring import onnx as onnx_graph
from xdeepfm.pipelines.scoring import spark as spark_scoring
from xdeepfm.pipelines.training import stages, start
from xdeepfm.pipelines.training.export import export


@pytest.fixture(scope="module")
def scorer(trained):
    return Scorer(trained)


def by_onnx(output, path, rows):
    onnx_graph.write_onnx(str(output), str(path))
    session, scorer = onnxruntime.InferenceSession(path), Scorer(output)
    parts = (rows[:1], rows[1:])  # the graph takes any number of rows, and of values in a bag
    return np.concatenate([session.run(None, scorer.onnx_inputs(part))[0] for part in parts])


def test_the_trainer_the_scorer_spark_and_onnx_agree(
    scorer, rows, trained, clicks, one_rank, spark, tmp_path
):
    fields = clicks.dataset.fields
    assert fields["item"].unknown_rate["test"] and fields["price"].missing_rate["test"]
    expected = scorer.score(rows)

    config = load_config(clicks.config, [f"output={trained}"])
    checkpoints = CheckpointSet(str(trained)).checkpoints()
    best = runs.find_best(checkpoints, config.train.monitor, Checkpoint.damaged)
    model, batches = stages.build_model(config, clicks.dataset, one_rank, best.progress)
    start.resume(model, best)
    with model.evaluating(), contextlib.closing(batches.in_order("test")) as stream:
        steps = [model.scores_step(stream, shift=0) for _ in range(batches.steps("test"))]
    logits = torch.tensor(np.concatenate([own.ranking[scored.real, 0] for own, scored in steps]))
    # The dataset's rows are shuffled.
    np.testing.assert_allclose(np.sort(logits.sigmoid()), np.sort(expected), rtol=0, atol=1e-6)

    spark_scoring.predict(str(trained), clicks.test, str(tmp_path / "p.parquet"))
    by_spark = pq.read_table(tmp_path / "p.parquet")["probability"]
    for found in (by_spark, by_onnx(trained, tmp_path / "m.onnx", rows)):
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-6)


def test_spark_and_onnx_follow_a_changed_blend(scorer, trained_copy, clicks, rows, spark, tmp_path):
    """Spark's workers keep the model that they have opened."""
    for weight in (3, 1):
        words = [f"output={trained_copy}", f"blend.probability={weight}"]
        export(load_config(clicks.config, words))
        spark_scoring.predict(str(trained_copy), clicks.test, str(tmp_path / "p.parquet"))
        found = pq.read_table(tmp_path / "p.parquet")["score"]
        np.testing.assert_allclose(found, weight * scorer.score(rows), atol=1e-5)
    onnx_graph.write_onnx(str(trained_copy), str(tmp_path / "m.onnx"))
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    for found in session.run(["probability", "score"], scorer.onnx_inputs(rows)):
        np.testing.assert_allclose(found, scorer.score(rows), atol=1e-5)


OTHER_CIN = ["model.cin={layers: [6, 4, 2], activation: relu, split_half: true, bias: true}"]


@pytest.mark.parametrize(
    "words",
    [[f"model.name={name}"] for name in MODELS if name != "xdeepfm"]
    + [[*OTHER_CIN, "model.dnn.batch_norm=true", "model.cin.fields=[slot, item]"]]
    + [["features={item: {dim: 6}, user: {dim: 2}, price: {dim: 13}}", "export.tables=int8"]],
    ids=lambda words: words[0],
)
def test_every_network_goes_to_onnx_and_is_explained(words, train_here, trees, rows, tmp_path):
    export(train_here(tmp_path, *words, "train.epochs=1", "train.batch_size=900")[0])
    found = by_onnx(tmp_path, tmp_path / "m.onnx", rows)
    scorer = Scorer(tmp_path)
    np.testing.assert_allclose(found, scorer.score(rows), rtol=0, atol=1e-5)
    own = scorer.explain(rows[:1])[0]["predictions"]["probability"]
    logit = own["base"] + sum(own["shares"].values())
    assert 1 / (1 + np.exp(-logit)) == pytest.approx(found[0], abs=1e-5)


def test_large_weights_get_a_file_of_their_own(scorer, trained, rows, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_graph, "INLINE_BYTES", 0)
    found = by_onnx(trained, tmp_path / "m.onnx", rows)
    np.testing.assert_allclose(found, scorer.score(rows), atol=1e-6)
    assert (tmp_path / "m.onnx.data").stat().st_size > 10_000
