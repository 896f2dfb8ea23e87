import contextlib
import datetime
import decimal
import shutil

import fsspec
import numpy as np
import onnxruntime
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import torch
from support import probabilities, read_csv, write_csv

from xdeepfm import Scorer, UserError
from xdeepfm.configs.models import MODELS
from xdeepfm.pipelines.artifacts.checkpoint import Checkpoint, Series
from xdeepfm.pipelines.config import load_config
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.io.readers import lines
from xdeepfm.pipelines.resume import runs
from xdeepfm.pipelines.scoring import onnx as onnx_graph
from xdeepfm.pipelines.scoring import spark as spark_scoring
from xdeepfm.pipelines.scoring.files import predict
from xdeepfm.pipelines.training import stages, start
from xdeepfm.pipelines.training.export import export


@pytest.fixture(scope="module")
def scorer(trained):
    return Scorer(trained)


@pytest.fixture
def rows(clicks):
    return read_csv(clicks.test)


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
    checkpoints = Series(str(trained)).checkpoints()
    best = runs.find_best(checkpoints, config.train.monitor, Checkpoint.damaged)
    model, batches = stages.build_model(config, clicks.dataset, one_rank, best.progress)
    start.resume(model, best)
    with model.evaluating(), contextlib.closing(batches.in_order("test")) as stream:
        steps = [model.score_step(stream, shift=0) for _ in range(batches.steps("test"))]
    logits = torch.tensor(np.concatenate([own[scored.real, 0] for own, scored in steps]))
    # The dataset's rows are shuffled.
    np.testing.assert_allclose(np.sort(logits.sigmoid()), np.sort(expected), rtol=0, atol=1e-6)

    spark_scoring.predict(str(trained), clicks.test, str(tmp_path / "p.parquet"))
    by_spark = pq.read_table(tmp_path / "p.parquet")["probability"]
    for found in (by_spark, by_onnx(trained, tmp_path / "m.onnx", rows)):
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-6)


OTHER_CIN = ["model.cin={layers: [6, 4, 2], activation: relu, split_half: true, bias: true}"]


@pytest.mark.parametrize(
    "words",
    [[f"model.name={name}"] for name in MODELS if name != "xdeepfm"]
    + [[*OTHER_CIN, "model.dnn.batch_norm=true", "model.cin.fields=[slot, item]"]],
    ids=lambda words: words[0],
)
def test_every_network_goes_to_onnx(words, train_here, trees, rows, tmp_path):
    export(train_here(tmp_path, *words, "train.epochs=1", "train.batch_size=900")[0])
    found = by_onnx(tmp_path, tmp_path / "m.onnx", rows)
    np.testing.assert_allclose(found, Scorer(tmp_path).score(rows), rtol=0, atol=1e-5)


def test_large_weights_get_a_file_of_their_own(scorer, trained, rows, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_graph, "INLINE_BYTES", 0)
    found = by_onnx(trained, tmp_path / "m.onnx", rows)
    np.testing.assert_allclose(found, scorer.score(rows), atol=1e-6)
    assert (tmp_path / "m.onnx.data").stat().st_size > 10_000


def test_dicts_tables_and_frames_score_as_the_file_does(scorer, rows, trained, clicks, tmp_path):
    predict(str(trained), clicks.test, str(tmp_path / "p.csv"))
    table, frame = pyarrow.csv.read_csv(clicks.test), pd.read_csv(clicks.test)
    typed = [
        row
        | {
            "history": {}
            if not row["history"]
            else dict(entry.split(":") for entry in row["history"].split("|")),
            "price": [float, decimal.Decimal, str][at % 3](row["price"] or "nan"),
            "time": datetime.datetime.fromtimestamp(int(row["time"]), datetime.UTC),
        }
        for at, row in enumerate(rows)
    ]
    once = [
        len(new["history"]) == old["history"].count(":")
        for new, old in zip(typed, rows, strict=True)
    ]
    expected = probabilities(tmp_path / "p.csv")
    for given in (
        rows,
        table,
        table.to_pylist(),
        frame,
        frame.astype(object),
        frame.convert_dtypes().set_index(frame.index[::-1]),
        frame.astype({"slot": "category"}).rename(columns=str.upper),
        frame.to_dict("records"),
    ):
        np.testing.assert_allclose(scorer.score(given), expected, atol=1e-6)
    np.testing.assert_allclose(scorer.score(typed)[once], expected[once], atol=1e-6)
    assert scorer.score([]).shape == (0,)


def test_an_id_is_the_same_as_any_type(scorer, rows):
    for same in ([7, 7.0, "7", np.int32(7), b"7"], [2**70, str(2**70)], [None, "", float("nan")]):
        mixed = scorer.score([rows[0] | {"user": user} for user in same])
        alone = [scorer.score([rows[0] | {"user": user}])[0] for user in same]
        np.testing.assert_allclose([*mixed, *alone], mixed[0], atol=1e-6)


@pytest.mark.parametrize("shared", [["user", "history", "time", "slot"], ["price"], []])
def test_rank_orders_as_score_does(scorer, rows, shared, monkeypatch):
    context = {name: rows[5][name] for name in shared}
    candidates = [{k: v for k, v in row.items() if k not in shared} for row in rows[:50]]
    expected = scorer.score([context | candidate for candidate in candidates])
    sizes, encode = {}, Encoder.encode_in_numpy

    def counting(*given):
        columns = encode(*given)
        sizes.update({name: len(column.values) for name, column in columns.items()})
        return columns

    monkeypatch.setattr(Encoder, "encode_in_numpy", counting)
    for given in (candidates, pa.Table.from_pylist(candidates)):
        ranked = scorer.rank(context, given, 7)
        assert [each.candidate for each in ranked] == np.argsort(-expected)[:7].tolist()
        assert [p for _, p in ranked] == pytest.approx(np.sort(expected)[:-8:-1], abs=1e-6)
    assert sizes["ids:user"] == (1 if "user" in shared else 50) and sizes["ids:slot.x.price"] == 50
    assert len(scorer.rank(context, candidates)) == 50 and scorer.rank(context, []) == []


def test_bad_rows_are_named(scorer, rows):
    slip = {key.replace("slot", "solt"): value for key, value in rows[0].items()}
    for attempt, message in (
        (lambda: scorer.score([slip]), "no column 'slot' in rows.*Did you mean 'solt'"),
        (lambda: scorer.rank({}, [slip]), "no column 'slot' in candidates|in context"),
        (lambda: scorer.score([rows[0], rows[1] | {"price": "dear"}]), "row 1, column 'price'"),
        (lambda: scorer.score([rows[0] | {"item": [["a"]]}]), "nested too deeply"),
        (lambda: scorer.score(rows[0]), "must be a list of dicts"),
        (lambda: scorer.rank({"user": "u"}, rows), "'user' is in both"),
        (lambda: scorer.rank({}, rows, -1), "top_k"),
    ):
        with pytest.raises(UserError, match=message):
            attempt()


def test_a_bundle_at_a_url_is_memory_mapped(scorer, rows, trained):
    fsspec.filesystem("memory").put(str(trained / "model"), "/bundle", recursive=True)
    remote = Scorer("memory://bundle")
    assert remote.score(rows).tolist() == scorer.score(rows).tolist()
    assert not any(table.flags.writeable for table in remote._model.tables.values())


def test_spark_keeps_the_order_and_names_the_line(trained, rows, spark, tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "PIECE_BYTES", 20_000)
    rows[500]["price"] = "dear"
    (tmp_path / "in").mkdir()
    shutil.copy(write_csv(tmp_path / "in/a.csv", rows), tmp_path / "in/b.csv")
    words = str(trained), str(tmp_path / "in"), str(tmp_path / "p.csv")
    for _ in range(2):
        spark_scoring.predict(*words)
    parts = sorted((tmp_path / "p.csv").glob("*.csv"))
    scored = [row for part in parts for row in read_csv(part)]
    assert len(parts) > 2 and (tmp_path / "p.csv/_SUCCESS").exists()
    assert [row["row"] for row in scored] == 2 * [row["row"] for row in rows]
    assert [at for at, row in enumerate(scored) if not row["probability"]] == [500, 1103]
    with pytest.raises(UserError, match=r"(?s)a.csv line 502.*b.csv line 502"):
        spark_scoring.predict(*words, max_rejected=0)
    assert sorted((tmp_path / "p.csv").iterdir()) == [tmp_path / "p.csv/_SUCCESS", *parts]
    assert [row for part in parts for row in read_csv(part)] == scored
    (tmp_path / "p.csv/notes.txt").touch()
    for result in ("p.csv", "p.csv/notes.txt.csv"):
        (tmp_path / "p.csv/notes.txt.csv").touch()
        with pytest.raises(UserError, match="something other than a Spark result"):
            spark_scoring.predict(*words[:2], str(tmp_path / result))
