"""What a server asks of a Scorer: processes, threads, few rows, shared contexts, small tables."""

import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest
import safetensors.numpy
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score
from support import read_csv, write_csv

import xdeepfm
from xdeepfm import Scorer, UserError
from xdeepfm.configs.schema import Data, Feature
from xdeepfm.model.cin import context
from xdeepfm.model.cin.kernels import TORCH
from xdeepfm.model.cin.module import CIN
from xdeepfm.pipelines.artifacts.arrays import StoredTable
from xdeepfm.pipelines.features import cells, hashing, numbers
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.features.kinds.base import Learned
from xdeepfm.pipelines.preprocess.build import preprocess
from xdeepfm.pipelines.readers.in_memory import from_values
from xdeepfm.pipelines.readers.records import Records
from xdeepfm.pipelines.scoring.onnx import write_onnx
from xdeepfm.pipelines.scoring.server.served_model import ServedModel
from xdeepfm.pipelines.training import stages
from xdeepfm.pipelines.training.export import export


@pytest.fixture(scope="module")
def rows(clicks):
    return read_csv(clicks.test)


def test_a_pickle_holds_no_tables_and_never_becomes_another_model(clicks, trained_copy, rows):
    scorer = Scorer(trained_copy)
    pickled = pickle.dumps(scorer)
    assert len(pickled) < 2000
    assert pickle.loads(pickled).score(rows).tolist() == scorer.score(rows).tolist()
    export(xdeepfm.load_config(clicks.config, [f"output={trained_copy}", "export.tables=int8"]))
    with pytest.raises(UserError, match="replaced since this Scorer was pickled"):
        pickle.loads(pickled)


def test_threads_share_it_and_every_row_is_counted(trained, rows):
    scorer = Scorer(trained)
    with ThreadPoolExecutor(8) as threads:
        alone = np.concatenate(list(threads.map(lambda row: scorer.score([row]), rows)))
    together = Scorer(trained)
    np.testing.assert_allclose(alone, together.score(rows), atol=1e-6)
    assert scorer._monitor.totals() == together._monitor.totals()


FEATURES = {
    "id": Feature(column="x"),
    "exact": Feature(column="x", exact=True, missing=["7"]),
    "hashed": Feature(column="x", hash_buckets=1000),
    "bag": Feature(kind="multi", column="x", max_length=2, keep="last", pooling="mean"),
    "weighted": Feature(kind="multi", column="x", weight_separator=":"),
    "number": Feature(kind="numeric", column="x", missing=["-1"]),
    "squared": Feature(kind="numeric", column="x", encoding="log_squared"),
}
WORDS = ["8", "8.0", "1.5", "1,0", "1e+3", "True", "t", "null", "NA", "[a]", "[1, 2]", " a", "a\n"]
WORDS += [
    "a|b",
    "a||7",
    "a:2",
    "",
    "é",
    "e\u0301",
    "a\u00a0b",
    "a\0",
    "\ud800",
    "2024-03-05T14:07:00",
]
SINGLE = st.one_of(
    st.sampled_from([*WORDS, None, True, -1, 7, 2**63, 1e200]),
    st.sampled_from([0.699999988079071, 0.6999999881, "0.699999988079071", "1234.56005859375"]),
    st.text("a10.,-e |[]", max_size=20),
    st.integers(),
    st.floats(),
)
CELLS = st.lists(SINGLE | st.lists(SINGLE, max_size=3), min_size=1, max_size=3)


@settings(max_examples=400)
@given(CELLS, st.sampled_from([None, "."]), st.sampled_from([[], ["a"], ["7.0", "0.7"]]))
def test_a_few_python_values_are_encoded_as_a_long_column_is(values, decimal, missing):
    fitted = {name: {"mean": 1.0, "deviation": 2.0, "edges": [0.0, 1.0, 9.0]} for name in FEATURES}
    learned = Learned(fitted, lambda keys: np.where(keys % 3, 2 + keys % 9973, 1), is_whole=True)
    encoder, data = Encoder(FEATURES), Data(decimal=decimal, missing=missing)

    def encoded(name, is_short):
        records = Records({}, np.arange(len(values)), len(values))
        with pytest.MonkeyPatch.context() as patch:
            if not is_short:
                records.columns["x"] = from_values("x", values, records.problems)
                patch.setattr(cells, "FEW", -1)
                patch.setattr(numbers, "FEW", -1)
            parsed = encoder.parse(records, data, [name], {"x": values} if is_short else None)
            return records.problems, pa.table(encoder.encode(parsed, learned, [name])).to_pydict()

    for name in FEATURES:
        assert encoded(name, is_short=True) == encoded(name, is_short=False), name


@given(st.lists(st.text(max_size=30), max_size=5))
def test_a_list_hashes_as_an_array(words):
    expected = hashing.hash_text(pa.array(words, pa.string()))
    assert hashing.hash_text(words).tolist() == expected.tolist()


@pytest.mark.parametrize("kernels", [None, TORCH])
@pytest.mark.parametrize("layers", [[16, 16], [120, 120, 120]])
@pytest.mark.parametrize("is_shared", [[1, 0, 0, 1, 1, 0, 1], [1] * 7, [0] * 6 + [1]])
def test_a_cin_in_a_context_equals_its_definition(kernels, layers, is_shared, monkeypatch):
    monkeypatch.setattr(context, "FIXED_COST", 0)
    monkeypatch.setattr(context, "TERM_COST", 0)
    torch.manual_seed(0)
    cin, x, mask = CIN(7, layers, bias=True, pool_input=True), torch.randn(9, 7, 4), is_shared
    for bias in cin.biases:
        torch.nn.init.normal_(bias)
    x = torch.where(torch.tensor(mask, dtype=torch.bool)[:, None], x[:1], x)
    cin.kernels = kernels
    cin.freeze()
    twin = cin.in_context(list(map(bool, is_shared)), 4)
    assert isinstance(twin._frozen[0], context.QuarticInContext) == (len(layers) == 3)
    assert bool(twin._in_context) == (kernels is None and len(layers) == 2)
    with torch.inference_mode():
        torch.testing.assert_close(twin(x), cin.definition(x), rtol=1e-4, atol=1e-3)
        torch.testing.assert_close(cin(x[:1]), cin.definition(x[:1]), rtol=1e-4, atol=1e-3)


@given(st.integers(1, 9), st.integers(1, 40), st.integers(1, 70), st.integers(0, 511))
def test_a_cubic_in_a_context_holds_for_any_sizes(fields, dim, rows, shared_bits):
    torch.manual_seed(0)
    is_shared = [bool(shared_bits >> at & 1) for at in range(fields)]
    cin, x = CIN(fields, [16, 16], bias=True), torch.randn(rows, fields, dim)
    x = torch.where(torch.tensor(is_shared)[:, None], x[:1], x)
    cin.freeze()
    with torch.inference_mode():
        found = cin.in_context(is_shared, dim)(x)
        torch.testing.assert_close(found, cin.definition(x), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("name", ["deepfm", "cin", "dcn", "ffm"])
def test_each_kind_of_network_ranks_as_it_scores(name, train_here, rows, tmp_path):
    export(train_here(tmp_path, f"model.name={name}", "train.epochs=1", "train.batch_size=900")[0])
    scorer = Scorer(tmp_path)
    for shared in (["user", "history", "time"], ["price", "image", "slot"], scorer.columns):
        shared = {key: rows[1][key] for key in shared}
        candidates = [{k: v for k, v in row.items() if k not in shared} for row in rows]
        expected = scorer.score([shared | each for each in candidates])
        ranked = sorted(scorer.rank(shared, candidates))
        np.testing.assert_allclose([p for _, p in ranked], expected, atol=1e-6)


def test_the_server_refuses_a_small_request_that_a_cross_would_blow_up(one_rank, tmp_path):
    log = [{"seen": f"a{n % 5}|b", "tags": f"c{n % 3}|d", "label": n % 2} for n in range(400)]
    features = {"seen": {"kind": "multi"}, "tags": {"kind": "multi"}}
    features["both"] = {"kind": "cross", "of": ["seen", "tags"]}
    data = {"train": write_csv(tmp_path / "log.csv", log)}
    tree = {"output": str(tmp_path / "run"), "data": data, "features": features}
    config = xdeepfm.load_config(tree, ["train.epochs=1", "train.device=cpu"])
    preprocess(config)
    stages.train(config, one_rank)
    export(config)
    model, hundred = ServedModel(config.output, ()), "|".join(map(str, range(100)))

    assert len(model.rank({"seen": hundred}, 50 * [{"tags": hundred}])) == 50
    with pytest.raises(UserError, match="candidates have 5,050,000 values, counting those of"):
        model.rank({"seen": hundred}, 500 * [{"tags": hundred}])
    with pytest.raises(UserError, match="rows have 5,100,000 values"):
        model.score(500 * [{"seen": hundred, "tags": hundred}])
    with pytest.raises(UserError, match="'seen' of context is repeated for 10,000 rows"):
        model.rank({"seen": "x" * 10**6}, 10_000 * [{"tags": "d"}])
    for item, most in (([1], 100_000), ("a", 2**20)):
        too_long = f"'tags' has {most + 1:,} .* limit is {most:,}"
        for rows in ([{"tags": item * (most + 1)}], {"tags": 40 * [None] + [item * (most + 1)]}):
            with pytest.raises(UserError, match=too_long):
                model.rank({"seen": "a"}, rows)
        with pytest.raises(UserError, match=too_long):
            model.rank({"tags": item * (most + 1)}, [{"seen": "a"}])
    assert len(model.score([{"seen": "a", "tags": "a" * 2**20}])) == 1


@given(st.integers(0, 99), st.sampled_from([0, 1e-12, 1, 1e30]))
def test_int8_is_within_half_a_step_of_each_row(seed, scale):
    values = (np.random.default_rng(seed).normal(size=(5, 16)) * scale).astype(np.float32)
    found = StoredTable.of(values, "int8").rows(np.arange(5))
    assert (np.abs(found - values) <= np.abs(values).max(1, keepdims=True) / 253.9).all()


def test_float16_refuses_what_it_cannot_hold():
    with pytest.raises(UserError, match="float16 cannot hold"):
        StoredTable.of(np.float32([[1e5]]), "float16")


@pytest.mark.parametrize(("dtype", "share"), [("float16", 0.51), ("int8", 0.38)])
def test_smaller_tables_cost_what_the_export_says(
    dtype, share, clicks, trained, trained_copy, caplog
):
    words = [f"output={trained_copy}", f"export.tables={dtype}"]
    cost = xdeepfm.export(xdeepfm.load_config(clicks.config, words)).rounding
    assert f"As {dtype} the tables take" in caplog.text
    assert 'id="rounding"' in (trained_copy / "report.html").read_text()
    assert json.loads((trained_copy / "model/manifest.json").read_text())["rounding"] == cost

    small, large = (next(run.glob("model/**/tables.*")) for run in (trained_copy, trained))
    assert small.stat().st_size < share * large.stat().st_size
    assert safetensors.numpy.load_file(small)["deep"].dtype == dtype
    scorer, valid = Scorer(trained_copy), read_csv(clicks.valid)
    assert not any(table.flags.writeable for table in scorer._model.tables.values())

    labels, weights = ([int(row[key]) for row in valid] for key in ("clicked", "weight"))
    found = {"float32": Scorer(trained).score(valid), "stored": scorer.score(valid)}
    for key, scores in found.items():
        assert cost[key]["auc"] == pytest.approx(
            roc_auc_score(labels, scores, sample_weight=weights)
        )
    change = np.abs(found["stored"] - found["float32"]).max()
    assert 0 < change == pytest.approx(cost["largest_change"], abs=1e-6) and change < 0.01

    write_onnx(str(trained_copy), str(trained_copy / "m.onnx"))
    by_onnx = Scorer(trained_copy, onnx=trained_copy / "m.onnx").score(valid)
    np.testing.assert_allclose(by_onnx, found["stored"], atol=1e-5)
