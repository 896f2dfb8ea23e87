"""A long column takes short cuts that one cell does not. Both must give the same values."""

import datetime
import itertools
import random

import numpy as np
import pyarrow as pa
import pytest

from xdeepfm.configs.schema import Data
from xdeepfm.pipelines.features import hashing, numbers, times
from xdeepfm.pipelines.features.cells import FEW, ColumnContext
from xdeepfm.pipelines.features.kinds import numeric
from xdeepfm.pipelines.features.sketch import Sketch
from xdeepfm.pipelines.features.values import Values
from xdeepfm.pipelines.readers.records import Problems

NUMBERS = ["0", "7", "-3", "007", "2.50", "0.699999988079071", "1e-05", "12345678901234567890"]
ODD_NUMBERS = ["-0", " 7", "-1.0", "1,5", "NA", "-", "inf", "1e999", "9" * 400, "5-", "0x10"]
ODD_IDS = ["a ", "\u2003a", "8.0", "1e+15", "None", "\\N", "TRUE", "[a]", "b'a'", "e\u0301", "-1"]
ODD_TIMES = [
    *("0", "-1", "1990010110", "201001011010", "0001700000000", "99999999999", "1700000001"),
    *("2024-02-30", "2024-01-01T10", "2024-01-01 10:00:60", "2024-01-01T10:00:00.1234567"),
    *("2024-01-01T10:00:00+24:00", "1500-01-01T10:00:00.000001Z", "2024-01-01T10:00:00"),
]
SETTINGS = [Data(), Data(missing=["-1", "1700000001"]), Data(decimal=",")]


def ids(values):
    text = values.ids()
    assert len(text.values.unique()) == len(text.values)
    return text.spread(np.array(text.values.to_pylist(), object), None)


def read(role, column, data):
    """Returns each cell's value as text, which tells -0.0 from 0.0, and why it was rejected."""
    context = ColumnContext("x", data, Problems())
    found = role(Values(column, context)).tolist()
    return [(repr(value), context.problems.get(row)) for row, value in enumerate(found)]


def assert_same_alone(role, usual, odd, arrow_type=None):
    for data, extra in itertools.product(SETTINGS, [[], [None], *([each] for each in odd)]):
        cells = [*usual, *extra]
        alone = [read(role, pa.array([cell], arrow_type or pa.string()), data)[0] for cell in cells]
        column = pa.array(cells * (FEW + 2), arrow_type)[len(cells) :]  # a slice has an offset
        assert read(role, column, data) == alone * (FEW + 1), (extra, data)


def test_numbers():
    assert_same_alone(Values.numbers, NUMBERS, ["", *ODD_NUMBERS])
    assert_same_alone(Values.numbers, ["", "12"], ["-1", "1.000", "1e3"])
    assert_same_alone(Values.numbers, [0.1, 3.0], [-1.0, float("nan")], pa.float32())


def test_arrow_reads_no_number_that_the_grammar_reads_otherwise():
    for size in range(1, 6):
        for text in map("".join, itertools.product("1+-.e", repeat=size)):
            try:
                (found,) = numbers.cast_if_only(pa.array([text]), text.encode())
            except pa.ArrowInvalid:
                continue
            assert found == numbers.parse_number(text, None), text


def test_ids():
    assert_same_alone(ids, ["a", "8", "05db9164"], ["", *ODD_IDS])
    assert_same_alone(ids, [8, 2**62], [-1], pa.int64())
    assert_same_alone(ids, [8.0, 0.0, 0.5], [-0.0, -1.0, float("nan"), 2.0**60], pa.float64())


@pytest.mark.parametrize(
    ("usual", "layout"),
    [
        (["1700000000", "1700000000123"], None),
        (["1700000000123456", "5"], "unix_us"),
        (["2024-03-05 14:07:00.25", "2024-03-05"], None),
        (["2024-03-05T14:07:00Z", "2024-03-05T14:07:00.1-05:30"], "unix"),
    ],
)
def test_times(usual, layout):
    assert_same_alone(lambda values: values.times(layout), usual, ["", *ODD_TIMES])
    if usual[0].isdigit():
        odd = [int(each) for each in ODD_TIMES[:7]]
        assert_same_alone(lambda v: v.times(layout), list(map(int, usual)), odd, pa.int64())


def test_times_with_a_zone_are_pythons():
    draw, texts = random.Random(0), []
    for zone in ["Z", "+01:00", "-0530", "+02", "-00:00"] * 40:
        since = datetime.timedelta(days=draw.randrange(109_000), microseconds=draw.getrandbits(36))
        texts.append((datetime.datetime(1900, 1, 1) + since).isoformat() + zone)
    found = times.to_times(pa.array(texts), ColumnContext("x", Data(), Problems()), None)
    assert found.tolist() == [datetime.datetime.fromisoformat(each).timestamp() for each in texts]


def test_a_short_value_has_one_hash_among_short_and_long_ones():
    short = ["", "a", "a\0", "é", "05db9164"]
    expected = hashing.hash_text(short).tolist()
    assert hashing.hash_text(pa.array(["x", *short])[1:]).tolist() == expected
    assert hashing.hash_text(pa.array([*short, "123456789"]))[:-1].tolist() == expected


@pytest.mark.parametrize("knots", [[3.0], [0.0, 1.0, 3.0, 40.0], list(np.arange(300) / 7)])
def test_many_numbers_are_placed_as_numpy_places_them(knots):
    values = np.append(np.random.default_rng(0).normal(10, 20, numeric.MANY_ROWS), knots)
    expected = np.interp(values, knots, np.arange(len(knots)))
    np.testing.assert_array_max_ulp(numeric._place_among(values, knots), expected, 1)
    buckets = numeric._bucket_ids(np.append(values, np.nan), knots)
    assert buckets.tolist() == [*(2 + np.searchsorted(knots, values, "right")), 0]


def test_a_sketch_counts_repeated_numbers_and_leaves_out_missing_ones():
    sketch = Sketch.of(np.array([3.0, np.nan, -1.0, 3.0, 0.0]))
    assert (sketch.values.tolist(), sketch.weights.tolist()) == ([-1, 0, 3], [1, 1, 2])
    logs = np.log([4, 1 / 2, 4, 1])
    assert [sketch.logged.mean, sketch.logged.deviation] == pytest.approx([logs.mean(), logs.std()])
    assert not len(Sketch.of(np.array([np.nan])).values)
