"""The kernel for plain cells, against the kinds that define their encoding."""

import dataclasses

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from xdeepfm.configs.schema import Data, Feature
from xdeepfm.pipelines.features.bags import as_arrow
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.features.kinds.base import Learned
from xdeepfm.pipelines.readers.in_memory import columns_of, from_values
from xdeepfm.pipelines.readers.records import Records
from xdeepfm.pipelines.scoring.plain_cells import PlainEncoder

ENCODINGS = ["interpolated", "quantile", "scaled", "log", "log_squared"]
FEATURES = {
    "id": Feature(column="x"),
    "shared": Feature(column="x", share="id", missing=["7", "a"]),
    "hashed": Feature(column="x", hash_buckets=1000),
    **{name: Feature(kind="numeric", column="x", encoding=name) for name in ENCODINGS},
    "marked": Feature(kind="numeric", column="x", missing=["-1", "0.7"]),
}
WORDS = ["8", "8.0", "1,0", "1e5", "1e+3", "True", "t", "0", "1", "null", "NA", "<NA>", "\\N", ""]
WORDS += [" a", "a ", "a b", "a-b.c/d", "[a]", "b'a'", "é", "a\0", "\ud800", "2024-03-05T14:07:00"]
WORDS += ["0A1B2C3D-0000-0000-0000-00000000000F", "0a1b2c3d-0000-0000-0000-00000000000f"]
NUMBERS = st.one_of(
    st.sampled_from([None, -1, 7, 9, 2**63 - 1, -(2**63), 2**63, 0.699999988079071, 0.6999999881]),
    st.integers(-5, 50),
    st.floats(-20, 20),
    st.floats(width=32),
    st.floats(),
)
IDS = (
    st.sampled_from([*WORDS, None, True, False]) | st.text("ae10._- E", max_size=20) | st.integers()
)
CELLS = st.lists(NUMBERS, min_size=1, max_size=3) | st.lists(IDS, min_size=1, max_size=3)


def encoders(legacy=False, missing=(), edges=(0.0, 0.7, 9.0)):
    features = {name: dataclasses.replace(each, legacy=legacy) for name, each in FEATURES.items()}
    fitted = {name: {"mean": 1.0, "deviation": 2.0, "edges": list(edges)} for name in features}
    learned = Learned(fitted, lambda keys: np.where(keys % 3, 2 + keys % 9973, 1), is_whole=True)
    encoder, data = Encoder(features), Data(missing=list(missing))

    def by_kinds(cells, names):
        records = Records({}, np.arange(len(cells)), len(cells))
        records.columns["x"] = from_values("x", cells, records.problems)
        encoded = encoder.encode(encoder.parse(records, data, names), learned, names)
        assert not records.problems
        return pa.table(encoded).to_pydict()

    return PlainEncoder(encoder, learned, data, ["x"]), by_kinds


@settings(max_examples=500)
@given(
    CELLS,
    st.booleans(),
    st.sampled_from([[], ["a"], ["7.0", "0.7"]]),
    st.sampled_from([[1.0], [0.0, 0.7, 9.0], [-3.0, 0.0, 1e-3, 7.0, 1e9]]),
)
def test_what_it_encodes_it_encodes_as_the_kinds_do(cells, legacy, missing, edges):
    plain, by_kinds = encoders(legacy, missing, edges)
    for rows in ([{"x": cell} for cell in cells], {"x": cells}):
        if found := plain.encode(columns_of(rows, "rows", wanted=["x"]), list(FEATURES)):
            expected = by_kinds(cells, found.fields.names)
            assert as_arrow(found).to_pydict() == expected


@pytest.mark.parametrize(
    ("rows", "names"),
    [
        ([{"x": 30}, {"x": None}, {"other": 1}], list(FEATURES)),
        ([{"x": "68fd1e64"}, {"x": "shop.example/a-b"}], ["id", "shared", "hashed"]),
        ([{"x": 30.25}, {"x": float("nan")}], [*ENCODINGS, "marked"]),
        ([{"x": 3}, {"X": 4}], []),
        ([{"x": "8.0"}], []),
        ([{"x": [1]}], []),
    ],
)
def test_it_takes_the_usual_cells_and_leaves_the_others(rows, names):
    found = encoders()[0].encode(columns_of(rows, "rows", wanted=["x"]), list(FEATURES))
    assert list(found.fields.names if found else []) == names
