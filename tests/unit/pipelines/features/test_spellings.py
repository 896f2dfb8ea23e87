"""Ids, lists, booleans and missing values as pandas, Spark, Hive and databases write them."""

import datetime
import decimal
import json
import uuid

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import config_of, read_vocabulary, write_csv

import xdeepfm
from xdeepfm import Scorer
from xdeepfm.configs.schema import Data, Feature
from xdeepfm.pipelines.artifacts.dataset import StoredDataset
from xdeepfm.pipelines.features import hashing, spellings
from xdeepfm.pipelines.features.encoder import Encoder, search
from xdeepfm.pipelines.features.kinds.base import Learned
from xdeepfm.pipelines.readers.in_memory import columns_of
from xdeepfm.pipelines.readers.records import FileSplit, Records
from xdeepfm.pipelines.scoring import files
from xdeepfm.pipelines.scoring.predictor import Predictor
from xdeepfm.pipelines.training import stages

ID = uuid.UUID(int=0xAB << 120 | 255)


def parse(cells, **options):
    """Reads one feature, given as Python values."""
    records = Records({}, np.arange(len(cells)), len(cells))
    records.columns["x"] = columns_of([{"x": c} for c in cells], "").convert("x", records.problems)
    return Encoder({"x": Feature(**options)}).parse(records, Data())["x"], records.problems


def values_of(parsed):
    return [None if at < 0 else parsed.text.values[at].as_py() for at in parsed.text.index]


@pytest.mark.parametrize(
    ("plain", "others"),
    [
        ("8", [8, 8.0, "8.0", "8.00", "8.000000000000000000e+00", decimal.Decimal("8.0"), "[8]"]),
        ("12345678", ["1.2345678E7"]),
        ("1000000000000000", ["1e+15", 1e15]),
        ("0.7", [np.float32(0.7), 0.699999988079071, "0.6999999881", "6.99999988079071e-1"]),
        ("-0.5", ["-0.50", -0.5, "-5e-01"]),
        ("true", [True, "True", "TRUE"]),
        ("São P", ["Sa\u0303o P", "São\u00a0P", "São P\0\0", "\x1b[31mSão P\x1b[0m"]),
        ("abc", [b"abc", "b'abc'"]),
        (str(ID), [ID, ID.bytes, str(ID).upper(), f"{{{str(ID).upper()}}}"]),
        ("2024-03-05", [datetime.date(2024, 3, 5), "2024-03-05T00:00:00.000"]),
        ("2024-03-05 14:07:00", ["2024-03-05T15:07:00+01:00", pd.Timestamp("2024-03-05 14:07")]),
        (None, [None, "", "\\N", "NULL", "null", "nan", "None", "<NA>", pd.NA, float("nan")]),
    ],
)
def test_an_id_has_one_spelling(plain, others):
    assert set(values_of(parse([plain, *others])[0])) == {plain}
    assert {values_of(parse([other])[0])[0] for other in others} == {plain}


def test_what_only_looks_like_another_spelling_stays():
    ids = ["007", "07.0", "100", "1e45", "12e45678", "NA", "1.0.0", "t", "Nan", "(none)", "8."]
    assert values_of(parse(ids)[0]) == ids
    assert values_of(parse(["8.0", "NULL"], exact=True)[0]) == ["8.0", "NULL"]


@given(st.lists(st.text("0189.-+eETrue[]{}b'N\\ ", max_size=6)))
def test_respelling_does_not_depend_on_the_neighbours(values):
    alone = [spellings.plain(pa.array([value])).to_pylist()[0] for value in values]
    assert spellings.plain(pa.array(values, pa.string())).to_pylist() == alone


@pytest.mark.parametrize(
    ("bag", "cells"),
    [
        (
            ["25", "38"],
            ["[25, 38]", "[25 38]", "[ 25  38]", "[25. 38.]", "[25.0, 38.0]", "{25,38}"],
        ),
        (
            ["25", "38"],
            ["(25, 38)", "array([25, 38], dtype=int32)", "[np.int64(25), np.int64(38)]"],
        ),
        (["25", "38"], ["[25, None, 38]", "{25,NULL,38}", "WrappedArray(25, 38)", "[25|38]"]),
        (
            ["a b", "it's"],
            ["['a b', \"it's\"]", "['a b'\n \"it's\"]", '{"a b",it\'s}', "[a b, it's]"],
        ),
        (["x, y", 'q"[]'], [str(["x, y", 'q"[]']), json.dumps(["x, y", 'q"[]'])]),
        (["é"], [json.dumps(["é"]), "['é']", "[é]", "{é}", "('é',)"]),
        (["true", "false"], ["[True, False]", "[ True False]", "[true,false]"]),
        ([], ["[]", "{}", "()", "set()", "", "\\N", "[None]"]),
        (["(no genres listed)"], ["(no genres listed)"]),
        (["(a, b)"], ["(a, b)"]),
    ],
)
def test_a_printed_list_is_the_list(bag, cells):
    for cell in cells:
        parsed, problems = parse([cell], kind="multi")
        assert (values_of(parsed), problems) == (bag, {}), cell
    parsed, _ = parse([*cells, bag], kind="multi")
    assert values_of(parsed) == bag * (len(cells) + 1)


@given(st.lists(st.text(min_size=1).filter(lambda text: text == text.strip()), max_size=4))
def test_any_words_come_back_from_python_numpy_and_json(words):
    words = [word for word in words if "\0" not in word]
    for cell in (str(words), json.dumps(words), str(np.array(words))):
        assert values_of(parse([cell], kind="multi", exact=True)[0]) == words


def test_printed_weights_and_lists_that_cannot_be_read():
    cells = [
        "{'a': 2, 'b': 0.5}",
        '{"a":2,"b":0.5}',
        "{a -> 2, b -> 0.5}",
        "[('a', 2), ('b', 0.5)]",
    ]
    parsed, problems = parse([*cells, {"a": 2, "b": 0.5}, [("a", 2), ("b", 0.5)]], kind="multi")
    assert (values_of(parsed), parsed.weights.tolist()) == (["a", "b"] * 6, [2, 0.5] * 6)
    _, problems = parse([str(np.arange(2000)), "[[1, 2], [3]]", "[1]"], kind="multi")
    assert "cut short" in problems[0] and "nested" in problems[1] and 2 not in problems


def test_a_list_is_never_cut_at_the_separator():
    assert values_of(parse(["3|4", ["3|4"], [3, 4]], kind="multi")[0]) == [
        "3",
        "4",
        "3|4",
        "3",
        "4",
    ]


def test_missing_values_by_feature():
    parsed, _ = parse(["3|0|0", [4, 0], "[5.0, 0.0]"], kind="multi", missing=["0"], pooling="mean")
    assert (values_of(parsed), parsed.weights.tolist()) == (["3", "4", "5"], [1, 1, 1])
    numbers = parse(["-1", "-1.0", "0"], kind="numeric", missing=["-1"])[0].numbers
    np.testing.assert_equal(numbers, [np.nan, np.nan, 0])


@pytest.mark.parametrize(
    ("known", "exact", "given", "expected"),
    [
        (["8", "8.0", "9"], True, ["8", "8.0", "9.0", "7.0"], [2, 3, 4, 1]),
        (["8.0", "True"], True, ["8", "true", "NULL"], [2, 3, 1]),
        (["false", "true"], None, ["f", "t", "0", "1"], [2, 3, 2, 3]),
        (["f", "m"], None, ["0", "t"], [1, 1]),
    ],
)
def test_an_unknown_value_is_tried_in_other_spellings(known, exact, given, expected):
    keys = hashing.keys_in("x", pa.array(known))
    order = np.argsort(keys)
    learned = Learned({}, lambda wanted: search(keys[order], order + 2, wanted), is_whole=True)
    encoded = Encoder({"x": Feature(exact=exact)}).encode(
        {"x": parse(given, exact=exact)[0]}, learned
    )
    assert encoded["ids:x"].to_pylist() == expected


def test_files_may_spell_differently_but_one_file_does_not(tmp_path, caplog):
    (tmp_path / "in").mkdir()
    for name, item in (("a", "{}"), ("b", "{}.0")):
        rows = [
            {"label": n % 2, "item": item.format(n % 3), "version": ["1", "1.0", "1.10"][n % 3]}
            for n in range(200)
        ]
        write_csv(tmp_path / f"in/{name}.csv", rows)
    config = config_of(
        output=str(tmp_path / "run"),
        data={"train": str(tmp_path / "in")},
        features={"item": {}, "version": {}},
    )
    url = xdeepfm.preprocess(config).url
    items, versions = ([("item", v) for v in "012"], [("version", v) for v in ("1", "1.0", "1.10")])
    assert set(read_vocabulary(url)) == {*items, *versions}
    assert StoredDataset.read(url).features["version"].exact
    assert "both '1' and '1.0' in version" in caplog.text


ROW = st.fixed_dictionaries(
    {
        "item": st.none() | st.integers(0, 12),
        "hashed": st.none() | st.integers(0, 2**50),
        "flag": st.none() | st.booleans(),
        "word": st.none() | st.sampled_from(["a", "007", "NA", 'say "b", c', "é"]),
        "share": st.none() | st.sampled_from([0.5, 2.0, 1e-5]),
        "day": st.none()
        | st.sampled_from([datetime.datetime(2024, 3, 5, hour) for hour in (0, 9)]),
        "price": st.none() | st.integers(0, 4000).map(lambda n: n / 8),
        "history": st.none() | st.lists(st.integers(0, 12), max_size=3),
        "tags": st.none() | st.lists(st.sampled_from(["a b", "it's", "x,y", "p|q"]), max_size=3),
        "image": st.none()
        | st.lists(st.integers(-9, 9).map(lambda n: n / 4), min_size=2, max_size=2),
    }
)


@pytest.fixture(scope="module")
def model(one_rank, tmp_path_factory):
    """One in which every value above has weights of its own."""
    folder, draw = tmp_path_factory.mktemp("spellings"), np.random.default_rng(0)
    choices = {
        "item": range(13),
        "hashed": range(50),
        "flag": [True, False],
        "word": ["a", "007", "NA", 'say "b", c', "é"],
        "share": [0.5, 2.0, 1e-5],
        "day": [datetime.datetime(2024, 3, 5, hour) for hour in (0, 9)],
        "price": range(500),
        "history": [[1, 2], [], [12]],
        "tags": [["a b", "it's"], ["x,y", "p|q"]],
        "image": [[1.0, 0.5], [-1.0, 0.0], None],
        "label": [0, 1],
    }
    rows = [{key: own[draw.integers(len(own))] for key, own in choices.items()} for _ in range(400)]
    pq.write_table(pa.Table.from_pylist(rows), folder / "log.parquet")
    features = {name: {} for name in ("item", "flag", "word", "share", "day")} | {
        "hashed": {"hash_buckets": 1000},
        "price": {"kind": "numeric"},
        "history": {"kind": "multi", "share": "item"},
        "tags": {"kind": "multi"},
        "image": {"kind": "vector"},
        "crossed": {"kind": "cross", "of": ["item", "flag"], "hash_buckets": 100},
    }
    config = config_of(
        output=str(folder / "run"),
        data={"train": str(folder / "log.parquet"), "format": "parquet"},
        features=features,
        model={"name": "lr"},
        train={"device": "cpu", "epochs": 1, "batch_size": 50, "wide": {"init": 0.3}},
    )
    xdeepfm.preprocess(config)
    stages.train(config, one_rank)
    url = xdeepfm.export(config).model
    return Scorer(url), Predictor(url), folder


@given(rows=st.lists(ROW, min_size=1, max_size=6))
def test_one_table_scores_the_same_in_any_form(model, rows):
    scorer, predictor, folder = model
    frame = pd.DataFrame(rows).assign(row=range(len(rows)))
    frame.to_parquet(folder / "a.parquet")
    frame.to_json(folder / "a.jsonl", orient="records", lines=True, date_format="iso")
    frame.to_csv(folder / "a.csv", index=False)
    frame.to_csv(folder / "hive.csv", index=False, na_rep="\\N", sep="\x01")
    read_back = pd.read_parquet(folder / "a.parquet")  # its lists are NumPy's arrays
    read_back.to_csv(folder / "numpy.csv")

    expected = [scorer.score([row])[0] for row in rows]
    forms = rows, frame, read_back, frame.convert_dtypes(), frame.to_dict("records")
    for form in (*forms, pa.Table.from_pylist(rows)):
        np.testing.assert_allclose(scorer.score(form), expected, atol=1e-6)
    for name in ("a.parquet", "a.jsonl", "a.csv", "hive.csv", "numpy.csv"):
        tables = []
        files.score_file_split(predictor, FileSplit(str(folder / name)), None, tables.append)
        found = pa.concat_tables(tables)["probability"]
        np.testing.assert_allclose(found, expected, atol=1e-6, err_msg=name)
