import math
from datetime import UTC, datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import config_of

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Data
from xdeepfm.pipelines.features import hashing
from xdeepfm.pipelines.features.cells import ColumnContext, as_strings
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.features.kinds import numeric
from xdeepfm.pipelines.features.kinds.base import Learned
from xdeepfm.pipelines.features.labels import check_binary, to_labels
from xdeepfm.pipelines.features.numbers import narrowed_number, to_numbers
from xdeepfm.pipelines.features.sketch import Sketch
from xdeepfm.pipelines.features.times import time_part, to_times
from xdeepfm.pipelines.readers.records import Problems, Records

NORMAL = {"allow_subnormal": False}  # training, in an earlier test, has them flushed to zero


def read(function, cells, *arguments, **options):
    source = ColumnContext("c", Data(**options), Problems())
    return function(pa.array(cells), source, *arguments), source.problems


def encode(features, **columns):
    """Fits on the rows and encodes them. Every value is unknown to a vocabulary."""
    config = config_of(features=features)
    encoder, rows = Encoder(config.features), len(next(iter(columns.values())))
    records = Records(
        {name: pa.array(cells) for name, cells in columns.items()}, np.arange(rows), rows
    )
    parsed = encoder.parse(records, config.data)
    fitted = {
        name: encoder.kinds[name].fit(name, Sketch.of(cells.numbers))
        for name, cells in parsed.items()
        if cells.numbers is not None
    }
    encoded = encoder.encode(parsed, Learned(fitted, lambda keys: np.ones(len(keys), int)))
    return {name: column.to_pylist() for name, column in encoded.items()}, records.problems


def slow_hash(text):
    def mix(z):
        z = (z + 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        return z ^ z >> 31

    data = text.encode()
    words = [int.from_bytes(data[at : at + 8], "little") for at in range(0, max(1, len(data)), 8)]
    return mix(mix(sum(mix(mix(at) ^ word) for at, word in enumerate(words))) ^ len(data))


@given(st.lists(st.text(max_size=30), max_size=10), st.integers(0, 3))
def test_the_stored_hash_never_changes(texts, skip):
    assert hashing.hash_text(pa.array(texts, pa.string())[skip:]).tolist() == [
        slow_hash(text) for text in texts[skip:]
    ]


def test_an_id_is_the_same_text_in_any_type():
    for kind, value in [
        (pa.int8(), 7),
        (pa.float32(), 7),
        (pa.decimal128(5, 2), Decimal(7)),
        (pa.binary(), b"7"),
    ]:
        assert as_strings(pa.array([value, None], kind), "c").to_pylist() == ["7", None]
    assert as_strings(pa.array([1e17, 0.5, math.nan]), "c").to_pylist() == [
        "100000000000000000",
        "0.5",
        None,
    ]


@given(st.floats(-1e90, 1e90, **NORMAL), st.sampled_from(["{!r}", "{:.17e}", " {:+.17E} "]))
def test_a_printed_number_is_read_back(number, layout):
    expected = [narrowed_number(number)]
    assert read(to_numbers, [layout.format(number)])[0].tolist() == expected
    with_comma = layout.format(number).replace(".", ",")
    assert read(to_numbers, [with_comma], decimal=",")[0].tolist() == expected


@pytest.mark.parametrize(
    ("text", "decimal", "value"),
    [
        ("1,234.5", None, 1234.5),
        ("1,234,567", None, 1234567),
        ("1 234", None, 1234),
        ("1,234", ".", 1234),
        ("1,234", ",", 1.234),
        ("1.234,5", ",", 1234.5),
        ("\u22123", None, -3),
        ("(3.5)", None, -3.5),
        ("3.25-", None, -3.25),
        ("\uff19\uff0e\uff15", None, 9.5),
        ("-$5", None, -5),
        ("5 €", None, 5),
        ("12%", None, 0.12),
        (".5", None, 0.5),
        ("TRUE", None, 1),
        ("N/A", None, math.nan),
        ("-inf", None, math.nan),
        ("1e999", None, math.nan),
        ("", None, math.nan),
    ],
)
def test_spellings_of_numbers(text, decimal, value):
    numbers, problems = read(to_numbers, [text], decimal=decimal)
    np.testing.assert_equal((numbers[0], dict(problems)), (value, {}))


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("1,234", "data.decimal"),
        ("1,5", "data.decimal"),
        ("1.2.3", "not a number"),
        ("0x10", "not a number"),
        ("e5", "not a number"),
        ("-5-", "not a number"),
        ("10\u00b2", "not a number"),
        ("#DIV/0!", "not a number"),
    ],
)
def test_doubtful_numbers_are_not_guessed(text, reason):
    assert reason in read(to_numbers, ["1", text])[1][1]


@pytest.mark.parametrize(
    "cell",
    [
        "2024-03-05 14:07:00",
        "2024-03-05T15:07+01:00",
        "2024-03-05T14:07:00.000Z",
        "2024/3/5 14:07",
        "5.3.2024 14:07",
        "5-Mar-2024 2:07 PM",
        "Tuesday, March 5th, 2024 14:07 UTC",
        "05/Mar/2024:09:07:00 -0500",
        "1709647620",
        "1709647620000",
        "20240305140700",
        1709647620,
        1709647620.0,
        datetime(2024, 3, 5, 14, 7),
    ],
)
def test_spellings_of_a_time(cell):
    assert read(to_times, [cell], None)[0].tolist() == [1709647620]


@pytest.mark.parametrize(
    "text",
    [
        "05/03/2024",
        "13/03/2024",
        "5-Mar-24",
        "14102100",
        "2024030514",
        "45356",
        "soon",
        "2024-02-30",
    ],
)
def test_doubtful_times_are_not_guessed(text):
    assert list(read(to_times, ["2024-03-05", text], None)[1]) == [1]


def test_a_format_settles_a_time():
    assert read(to_times, ["45356.5"], "excel")[0][0] == 1709640000
    assert (
        read(to_times, ["14102100"], "%y%m%d%H")[0][0]
        == datetime(2014, 10, 21, tzinfo=UTC).timestamp()
    )


@given(st.datetimes(datetime(1900, 1, 1), datetime(2200, 1, 1)))
def test_parts_of_a_time(moment):
    seconds, _ = read(to_times, [moment.isoformat(timespec="seconds")], None)
    expected = {name: getattr(moment, name) for name in ("year", "month", "day", "hour", "minute")}
    expected |= {
        "weekday": moment.weekday(),
        "weekend": moment.weekday() > 4,
        "hour_of_week": moment.weekday() * 24 + moment.hour,
    }
    assert {part: time_part(seconds, part)[0] for part in expected} == expected


@pytest.mark.parametrize(
    ("cells", "options"),
    [
        (["1", "0"], {}),
        (["+1", "-1"], {}),
        (["1.0", "0.0"], {}),
        (["True", "FALSE"], {}),
        ([" Yes", "no"], {}),
        ([True, False], {}),
        ([1.0, 0.0], {}),
        (["click", "view"], {"positive": ["Click"]}),
        (["4", "3.5"], {"threshold": 4}),
        (["0", "1"], {"positive": ["0"]}),
    ],
)
def test_labels(cells, options):
    (labels, _), problems = read(to_labels, cells, **options)
    assert (labels.tolist(), problems) == ([True, False], {})


def test_labels_that_are_not_binary():
    assert sorted(read(to_labels, ["1", "2", "", "0.5", "0"])[1]) == [1, 2, 3]
    for cells, options in [(["1", "0", "-1"], {}), (["a", "b", "c"], {"positive": ["a"]})]:
        with pytest.raises(UserError, match="not binary"):
            check_binary(read(to_labels, cells, **options)[0][1], Data(**options))


def test_a_log_scaled_column_with_awkward_values():
    found, problems = encode(
        {"x": {"kind": "numeric", "encoding": "log"}}, x=["-3", "-1", "0", "", "inf"]
    )
    logs = np.array([-math.log(4), -math.log(2), 0])
    assert found["ids:x"] == [2, 2, 2, 0, 0] and not problems
    np.testing.assert_allclose(
        found["weights:x"], [*(logs - logs.mean()) / logs.std(), 1, 1], rtol=1e-6
    )


def test_buckets():
    x = [1, 2, 3, 4, 5, 6, 7, 8, None]
    assert encode({"x": {"kind": "numeric", "encoding": "quantile", "buckets": 4}}, x=x)[0][
        "ids:x"
    ] == [2, 2, 3, 3, 4, 4, 5, 5, 0]
    assert encode({"x": {"kind": "numeric", "encoding": "edges", "edges": [2, 7.5]}}, x=x)[0][
        "ids:x"
    ] == [2, 3, 3, 3, 3, 3, 3, 4, 0]
    mostly_zero = encode({"x": {"kind": "numeric", "encoding": "quantile"}}, x=[0] * 99 + [5])[0][
        "ids:x"
    ]
    assert mostly_zero[0] != mostly_zero[-1]


def test_criteos_buckets():
    config = config_of(features={"x": {"kind": "numeric", "encoding": "log_squared"}})
    x = [-2, 0, 2, 3, 100, 23255]
    text = read(
        lambda cells, source: Encoder(config.features).kinds["x"].parse("x", cells, source), x
    )[0].text
    assert [text.at(row) for row in range(6)] == [
        str(int(math.log(v) ** 2) if v > 2 else v) for v in x
    ]


@given(st.lists(st.floats(-1e6, 1e6, width=32, **NORMAL), min_size=1, max_size=40))
def test_interpolation_blends_the_knots_back_into_the_number(numbers):
    kind = Encoder(config_of(features={"x": {"kind": "numeric", "buckets": 4}}).features).kinds["x"]
    fitted = kind.fit("x", Sketch.of(np.array(numbers)))
    (bag,) = numeric._blend(np.array([numbers]), [fitted["edges"]])
    assert bag.ids.max() < kind.table_rows("x", fitted, 0)
    blended = np.add.reduceat(
        np.array(fitted["edges"])[bag.ids - 2] * bag.weights, np.cumsum(bag.lengths) - bag.lengths
    )
    np.testing.assert_allclose(blended, numbers, atol=1e-6)


def test_sketches_of_runs_add_up_to_the_whole():
    numbers = np.sort(np.random.default_rng(0).lognormal(size=400_000)) + 1e9
    total = Sketch()
    for run in np.array_split(numbers, 45):
        total.add(Sketch.of(run))
    shares = np.linspace(0.05, 0.95, 19)
    np.testing.assert_allclose(
        np.searchsorted(numbers, total.quantiles(shares)) / len(numbers), shares, atol=3e-4
    )
    np.testing.assert_allclose(
        [total.plain.mean, total.plain.deviation], [numbers.mean(), numbers.std()], rtol=1e-6
    )


def test_weights_pooling_and_the_length_cap():
    feature = {
        "kind": "multi",
        "weight_separator": ":",
        "pooling": "mean",
        "max_length": 2,
        "keep": "last",
    }
    found, problems = encode({"x": feature}, x=["a:2|b|c:4", "", None, "|a|", "a:x"])
    assert found["weights:x"][:4] == [[0.5, 2], [], [], [1]] and list(problems) == [4]


def test_too_many_values_reject_the_row():
    features = {
        "a": {"kind": "multi"},
        "b": {"kind": "multi"},
        "ab": {"kind": "cross", "of": ["a", "b"]},
    }
    _, problems = encode(features, a=["x|" * 10_001, "x|" * 101, "x"], b=["y", "y|" * 100, "y"])
    assert "max_length" in problems[0] and "cross 'ab'" in problems[1] and 2 not in problems


def test_a_cross_holds_every_pair():
    features = {
        "a": {"kind": "multi", "weight_separator": ":"},
        "b": {"kind": "multi"},
        "ab": {"kind": "cross", "of": ["a", "b"]},
    }
    found, _ = encode(features, a=["x:2|y:3", "x", "y", "u", ""], b=["u|v", "u", "v", "x", "u"])
    both, (xu,), (yv,), (ux,), empty = found["ids:ab"]
    assert (both[0], both[3], len({*both, ux}), empty) == (xu, yv, 5, [])
    assert found["weights:ab"][0] == [2, 2, 3, 3]
