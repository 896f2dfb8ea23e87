"""`kind: vector`. The shared dataset has one too, so every network trains and exports with it."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyspark.ml.linalg import Vectors
from support import config_of

import xdeepfm
from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Data, Feature
from xdeepfm.pipelines.features.bags import dense_values
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.features.kinds.base import Learned
from xdeepfm.pipelines.features.sketch import Sketch
from xdeepfm.pipelines.readers.in_memory import columns_of
from xdeepfm.pipelines.readers.records import Records
from xdeepfm.pipelines.training import stages

VECTOR = [0.5, 0.0, -2.0]
ENCODER = Encoder({"x": Feature("vector", length=3)})


def parse(rows):
    given = columns_of(rows if isinstance(rows, pa.Table) else [{"x": x} for x in rows], "")
    records = Records({}, np.arange(given.count), given.count)
    records.columns["x"] = given.convert("x", records.problems)
    return ENCODER.parse(records, Data()), records.problems


def encode(rows):
    parsed, problems = parse(rows)
    learned = Learned({"x": {"mean": [0] * 3, "deviation": [1] * 3}}, None)
    encoded = pa.record_batch(ENCODER.encode(parsed, learned))
    return dense_values(encoded, {"x": 3}).tolist(), encoded["ids:x"].to_pylist(), problems


def test_every_form_is_the_same_vector():
    sparse = {"type": 0, "size": 3, "indices": [0, 2], "values": [0.5, -2.0]}
    dense = {"type": 1, "size": None, "indices": None, "values": VECTOR}
    forms = [
        *(VECTOR, tuple(VECTOR), np.array(VECTOR), np.array(VECTOR, np.float16), sparse, dense),
        *(Vectors.dense(VECTOR), Vectors.sparse(3, [0, 2], [0.5, -2]), "(3,[0,2],[0.5,-2.0])"),
        *(str(VECTOR), str(np.array(VECTOR)), "{0.5,0,-2}", "0.5,0,-2", "0.5|0|-2", "5e-1 0 -2"),
    ]
    for rows in (forms, *([form] for form in forms)):
        assert encode(rows) == ([VECTOR] * len(rows), [2] * len(rows), {})
    for column in (pa.array([VECTOR], pa.list_(pa.float32(), 3)), pa.array([dense, sparse])):
        assert encode(pa.table({"x": column}))[0] == [VECTOR] * len(column)


def test_missing_vectors_and_those_that_cannot_be_read():
    missing = [None, [], "", "\\N", "[]", [np.nan] * 3]
    assert encode(missing) == ([[0, 0, 0]] * 6, [0] * 6, {})
    faults = {
        "length 2, where it has 3": [1.0, 2.0],
        "some numbers are missing": [1.0, None, 2.0],
        "is not a number": "1 x 2",
        "decimal mark": "0,5;1,5;2,5",
        "indices do not fit": "(3,[5],[1.0])",
    }
    problems = encode([*faults.values(), VECTOR])[2]
    assert [reason in problems[row] for row, reason in enumerate(faults)] == [True] * 5
    assert len(problems) == 5


def test_each_place_is_standardised():
    numbers = np.random.default_rng(0).normal([0, 1e3, 0], [1, 50, 0], (90, 3))
    total = Sketch()
    for part in np.split(numbers, 3):
        parsed, _ = parse([*part, None])
        total.add(ENCODER.kinds["x"].sketch("x", parsed["x"], np.ones(31, bool)))
    fitted = ENCODER.kinds["x"].fit("x", total)
    np.testing.assert_allclose(fitted["mean"], numbers.mean(0), atol=1e-4)
    np.testing.assert_allclose(fitted["deviation"], [*numbers.std(0)[:2], 1], rtol=1e-5)


def test_a_vector_cannot_be_crossed():
    features = {"x": {"kind": "vector"}, "y": {}, "xy": {"kind": "cross", "of": ["x", "y"]}}
    with pytest.raises(UserError, match="'x', which is a vector"):
        config_of(features=features)


@pytest.mark.parametrize(("name", "length"), [("lr", 8), ("xdeepfm", 300)])
def test_it_learns_from_vectors_and_from_their_absence(one_rank, tmp_path, name, length):
    draw = np.random.default_rng(0)
    labels, vectors = draw.integers(0, 2, 3000), draw.normal(size=(3000, length))
    vectors[:, :2] += 2 * labels[:, None]
    cells = [
        None if y and n % 10 == 0 else x
        for n, (y, x) in enumerate(zip(labels, vectors, strict=True))
    ]
    cells[1] = np.ones(2)
    pd.DataFrame({"label": labels, "x": cells}).to_parquet(tmp_path / "log.parquet")
    config = config_of(
        output=str(tmp_path / "run"),
        data={"train": str(tmp_path / "log.parquet"), "format": "parquet"},
        features={"x": {"kind": "vector"}},
        model={"name": name},
        train={"device": "cpu", "batch_size": 64, "epochs": 6, "monitor": "logloss"},
    )
    assert xdeepfm.preprocess(config).rows["rejected"] == 1
    assert stages.train(config, one_rank)["test"]["auc"] > 0.94  # the best possible is 0.98
    scorer = xdeepfm.Scorer(xdeepfm.export(config).model)
    absent, usual = scorer.score([{"x": None}, {"x": vectors.mean(0)}])
    assert absent > usual + 0.1
