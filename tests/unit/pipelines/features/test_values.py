"""A value means the same in every type, carrier and role, alone and among others."""

import datetime
import decimal
import json
import math
import random

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import config_of, read_raw

import xdeepfm
from xdeepfm import Scorer, UserError
from xdeepfm.configs.schema import Data, Feature, Task
from xdeepfm.pipelines.features import hashing
from xdeepfm.pipelines.features.cells import ColumnContext
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.features.labels import TaskLabels, check_binary, to_labels, to_weights
from xdeepfm.pipelines.features.numbers import narrowed, narrowed_number
from xdeepfm.pipelines.features.values import Values
from xdeepfm.pipelines.lookups.columns import NO_KEY, NO_TIME, ParsedColumns
from xdeepfm.pipelines.readers.in_memory import columns_of
from xdeepfm.pipelines.readers.records import Problems, Records
from xdeepfm.pipelines.sources.raw_rows import hash_column
from xdeepfm.pipelines.training import stages

EPOCH = datetime.datetime(1970, 1, 1)
DATA = Data(missing=["-1", "1970-01-01"], time="x", time_format="unix_ms")


def python_rows(table):
    return table.to_pylist()


def numpy_rows(table):
    columns = {name: table[name].to_numpy() for name in table.column_names}
    return [{name: cells[at] for name, cells in columns.items()} for at in range(len(table))]


def json_rows(table):
    return json.loads(json.dumps(table.to_pylist(), default=str))


# Each gives a table's rows as a program would hand them to a Scorer.
IN_MEMORY = {
    "a dict of columns": pa.Table.to_pydict,
    "arrow": lambda table: table,
    "python": python_rows,
    "numpy": numpy_rows,
    "json": json_rows,
    "pandas": lambda table: table.to_pandas(),
    "nullable pandas": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
    "frame of json": lambda table: pd.DataFrame(json_rows(table)),  # as MLflow's server makes one
}


def write_json(table, path):
    path.write_text("".join(json.dumps(row) + "\n" for row in json_rows(table)))


def write_pandas_json(table, path):
    table.to_pandas().to_json(path, orient="records", lines=True, date_format="iso")


IN_FILES = {
    "a.parquet": pq.write_table,
    "arrow.csv": pyarrow.csv.write_csv,
    "pandas.csv": lambda table, path: table.to_pandas().to_csv(path, index=False),
    "widened.csv": lambda table, path: pd.DataFrame(table.to_pylist()).to_csv(path, index=False),
    "a.jsonl": write_json,
    "pandas.jsonl": write_pandas_json,
}


def carried(column, folder):
    """Yields each carrier's name, and the cells that reach the parsers through it."""
    table = pa.table({"x": column, "n": range(len(column))})
    for name, carry in IN_MEMORY.items():
        yield name, columns_of(carry(table), "rows").convert("x", Problems())
    for name, write in IN_FILES.items():
        write(table, folder / name)
        (records,) = read_raw(folder / name, Data(name.split(".")[1]), ["x", "n"])
        yield name, records.columns["x"]


def records_of(cells):
    return Records({"x": cells}, np.arange(len(cells)), len(cells))


def source_of(records):
    return ColumnContext("x", DATA, records.problems)


def parsed(records, **options):
    features = {"item": Feature(), "x": Feature(**options)}
    return Encoder(features).parse(records, DATA, ["x"])["x"]


def words(text):
    return [None if at < 0 else text.values[at].as_py() for at in text.index]


def bag_entries(records, **options):
    bags = parsed(records, **options)
    entries = iter(words(bags.text))
    return [next(entries) if length else None for length in bags.lengths]


def by_hash(hashes, absent, candidates, key=lambda hashes: hashes):
    names = dict(zip(key(hashing.hash_text(candidates)).tolist(), candidates, strict=True))
    return [None if each == absent else names[each] for each in hashes.tolist()]


def as_key(hashes):
    return hashing.combine(np.zeros(len(hashes), np.uint64), hashes).view(np.int64)


def task_label(records, **options):
    tasks = TaskLabels({"t": Task(label="x", **options)}, DATA)
    return tasks.read(records, DATA, np.ones(len(records), bool))[0]["task:t"]


def nan_if_rejected(values, records):
    """A weight and the main label are required, so a missing one rejects its row."""
    values = np.where(records.readable(), values, np.nan)
    records.problems.clear()
    return values


def log_times(records):
    micros = ParsedColumns(records, DATA).times()
    return np.where(micros == NO_TIME, np.nan, micros / 1e6)


IDS = {
    "7": [7, 7.0, "7", "7.0", decimal.Decimal("7.00"), np.float32(7), np.uint8(7)],
    "12345678": [12345678, 12345678.0, "1.2345678E7", np.float32(12345678)],
    "0.7": [0.7, np.float32(0.7), "0.70", decimal.Decimal("0.7")],
    "4.1": [4.1, np.float32(4.1), "4.1"],
    "true": [True, "True"],
    "a b": ["a b", " a b"],
    None: [None, -1, -1.0, np.float32(-1), "-1.0", "", "NULL", math.nan],
}
NUMBERS = {
    0.7: [0.7, np.float32(0.7), "7e-1", decimal.Decimal("0.70")],
    0.1: [0.1, np.float32(0.1), ".1", "10%"],
    1234.56: [1234.56, np.float32(1234.56), "1,234.56"],
    3.0: [3, 3.0, np.int8(3), np.float32(3), "3.00"],
    None: [None, -1, -1.0, np.float32(-1), "-1.00", "", "NA", math.nan],
}
LABELS = {
    1: [1, 1.0, True, "yes", np.float32(1), np.int8(1)],
    0: [0, 0.0, False, "no", np.float32(0), np.int8(0)],
    None: [None, -1, -1.0, np.float32(-1), np.int8(-1), "-1", "NA"],
}


def spellings_of_time(moment):
    millis = (moment - EPOCH) // datetime.timedelta(milliseconds=1)
    written = [moment.isoformat(), f"{moment:%d %b %Y %H:%M}", f"{millis:,}", f"{millis:.11e}"]
    return millis / 1000, [millis, float(millis), moment, *written]


TIMES = dict(
    spellings_of_time(datetime.datetime(*each))
    for each in [(2024, 3, 5, 14, 7), (1971, 6, 1), (1970, 1, 15), (1955, 11, 5, 6, 15)]
)
TIMES[None] = [None, -1, -1.0, "-1.0", "", "NaT", EPOCH, "1970-01-01T00:00:00"]
NAMES = [name for name in IDS if name]
ID_ROLES = {
    "feature": lambda r: words(parsed(r).text),
    "bag": lambda r: bag_entries(r, kind="multi"),
    "history": lambda r: bag_entries(r, kind="sequence", target="item"),
    "group": lambda r: by_hash(hash_column("x", r, DATA), 0, NAMES),
    "key": lambda r: by_hash(ParsedColumns(r, DATA).keys(["x"]), NO_KEY, NAMES, as_key),
}
NUMBER_ROLES = {
    "feature": lambda r: parsed(r, kind="numeric").numbers,
    "aggregate": lambda r: ParsedColumns(r, DATA).numbers("x"),
}
FLOAT32_ROLES = {
    "weight": lambda r: nan_if_rejected(to_weights(r.columns["x"], source_of(r)), r),
    "regression": lambda r: task_label(r, kind="regression"),
}
LABEL_ROLES = {
    "label": lambda r: nan_if_rejected(to_labels(r.columns["x"], source_of(r))[0], r),
    "task": task_label,
}


def as_float(value):
    return math.nan if value is None else value


def year_of(seconds):
    return None if seconds is None else str((EPOCH + datetime.timedelta(seconds=seconds)).year)


# Each has the spellings of some values, roles that read them, and what a role should give.
MEANINGS = {
    "id": (IDS, [(ID_ROLES, lambda name: name)]),
    "number": (
        NUMBERS,
        [
            (NUMBER_ROLES, as_float),
            (FLOAT32_ROLES, lambda x: np.float32(as_float(x))),
            (
                {"threshold": lambda r: task_label(r, threshold=0.7)},
                lambda x: as_float(x and x >= 0.7),
            ),
        ],
    ),
    "label": (LABELS, [(LABEL_ROLES, as_float)]),
    "time": (
        TIMES,
        [
            ({"data.time": log_times}, as_float),
            (
                {
                    "feature": lambda r: words(
                        parsed(r, kind="time", part="year", format="unix_ms").text
                    )
                },
                year_of,
            ),
        ],
    ),
}


def typed_columns(spellings, draw):
    """Yields, for each type, a column of the spellings of that type and what each one means."""
    cells = [(cell, meaning) for meaning, own in spellings.items() for cell in own]
    for kind in dict.fromkeys(type(cell) for cell, _ in cells if cell is not None):
        own = [pair for pair in cells if type(pair[0]) is kind] + [(None, None)] * draw.randrange(2)
        draw.shuffle(own)
        yield pa.array([cell for cell, _ in own]), [meaning for _, meaning in own]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("meaning", MEANINGS)
def test_a_value_means_the_same_in_every_type_carrier_and_role(meaning, seed, tmp_path):
    (spellings, readers), draw = MEANINGS[meaning], random.Random(seed)
    mixed = [(cell, value) for value, own in spellings.items() for cell in own]
    draw.shuffle(mixed)
    of_any_type = columns_of([{"x": cell} for cell, _ in mixed], "rows").convert("x", Problems())
    cases = [("mixed", of_any_type, [value for _, value in mixed])]
    for column, values in typed_columns(spellings, draw):
        for carrier, cells in carried(column, tmp_path):
            at = draw.randrange(len(values))
            cases.append((f"{column.type} in {carrier}", cells, values))
            cases.append((f"{column.type} in {carrier}, alone", cells[at : at + 1], [values[at]]))
    for case, cells, values in cases:
        for roles, expected in readers:
            for role, read in roles.items():
                records = records_of(cells)
                found = list(read(records))
                assert not records.problems, (case, role)
                np.testing.assert_equal(found, list(map(expected, values)), f"{case}, as a {role}")


@pytest.fixture(scope="module")
def scorer(one_rank, tmp_path_factory):
    """A model in which each value above has weights of its own."""
    folder, draw = tmp_path_factory.mktemp("values"), random.Random(0)
    rows = [
        {
            "label": draw.randrange(2),
            "video_id": draw.choice(NAMES),
            "long": 2**60 + draw.randrange(3),
            "price": draw.choice([0.1, 0.7, 3.0, 1234.56]),
            "born": round(1000 * draw.choice([each for each in TIMES if each])),
            "user": {"age": draw.randrange(20, 60)},
        }
        for _ in range(400)
    ]
    table = pa.Table.from_pylist(rows)
    table = table.set_column(3, "price", table["price"].cast(pa.float32()))
    pq.write_table(table, folder / "log.parquet")
    number = {"kind": "numeric", "column": "price"}
    config = config_of(
        output=str(folder / "run"),
        data={"train": str(folder / "log.parquet"), "format": "parquet", "missing": DATA.missing},
        features={
            "video_id": {},
            "hashed": {"column": "video_id", "hash_buckets": 1000},
            "long": {},
            "price": number,
            "edges": number | {"encoding": "edges", "edges": [0.1, 0.7, 1234.56]},
            "quantile": number | {"encoding": "quantile"},
            "born": {"kind": "time", "part": "year", "format": "unix"},
            "age": {"kind": "numeric", "column": "user.age"},
        },
        train={"device": "cpu", "epochs": 1, "batch_size": 80, "wide": {"init": 0.3}},
    )
    xdeepfm.preprocess(config)
    stages.train(config, one_rank)
    return Scorer(xdeepfm.export(config).model)


ROW = {"video_id": "7", "long": 2**60 + 1, "price": 3, "born": "1971-06-01", "user": {"age": 30}}


@pytest.mark.parametrize(
    ("name", "spellings"), [("video_id", IDS), ("price", NUMBERS), ("born", TIMES)]
)
def test_a_row_scores_the_same_in_every_carrier_alone_and_among_others(scorer, name, spellings):
    def plain(value):
        return round(1000 * value) if name == "born" and value else value

    expected = {value: scorer.score([ROW | {name: plain(value)}])[0] for value in spellings}
    assert np.diff(sorted(expected.values())).min() > 1e-5
    draw = random.Random(0)
    for column, values in typed_columns(spellings, draw):
        table = pa.Table.from_pylist([ROW] * len(column)).drop_columns(name)
        table, scores = table.append_column(name, column), [expected[each] for each in values]
        for carrier, carry in IN_MEMORY.items():
            case, at = f"{column.type} in {carrier}", draw.randrange(len(table))
            np.testing.assert_allclose(scorer.score(carry(table)), scores, 0, 1e-6, err_msg=case)
            alone = scorer.score(carry(table.slice(at, 1)))
            np.testing.assert_allclose(alone, scores[at], 0, 1e-6, err_msg=case)


@given(st.floats(2.0**-20, 2.0**23, width=32), st.floats(-1e9, 1e9, allow_subnormal=False))
def test_a_widened_float32_is_its_short_decimal_and_other_doubles_stay(single, double):
    short = single if single.is_integer() else float(str(np.float32(single)))
    forms = [single, short, float(f"{single:.15g}")] * 40  # so many go through Arrow
    assert narrowed(np.array(forms)).tolist() == [short] * 120
    assert list(map(narrowed_number, forms[:3])) == [short] * 3
    found = narrowed(np.array([double, *forms]))[0]
    assert found == narrowed_number(double) and np.float32(found) == np.float32(double)


def test_ordinary_doubles_and_whole_numbers_are_not_narrowed():
    numbers = np.array([math.pi, 0.1 + 0.2, np.nextafter(0.7, 0), 1709647616, 1709647620.5, 1e300])
    assert narrowed(numbers).tolist() == numbers.tolist()
    ties = [1234567.25, 1234567.75] * 40  # two short decimals are equally near each
    assert narrowed(np.array(ties)).tolist() == list(map(narrowed_number, ties))


def test_a_group_that_lost_digits_is_refused():
    records = records_of(pa.array([2.0**60, 7.0]))
    hash_column("x", records, DATA)
    assert list(records.problems) == [0] and "lost digits" in records.problems[0]


@pytest.mark.parametrize("role", ["feature", "bag", "history"])
def test_an_id_that_lost_digits_is_refused(role, tmp_path):
    keeps_digits = {
        "a dict of columns",
        "arrow",
        "python",
        "json",
        "nullable pandas",
        "a.parquet",
        "arrow.csv",
        "a.jsonl",
    }
    for carrier, cells in carried(pa.array([2**60 + 1, None]), tmp_path):
        records = records_of(cells)
        found = ID_ROLES[role](records)
        if carrier in keeps_digits:
            assert (found, records.problems) == ([str(2**60 + 1), None], {}), carrier
        else:
            assert list(records.problems) == [0] and "lost digits" in records.problems[0], carrier
    for rows in (
        [np.float32(2**24 + 1), np.float32(2**24 - 1)],
        [float(2**53 + 1), 2**60 + 1],
        ["1.23457E+11", "1.2E11"],
        [np.float32([2**24 + 1]), np.float32([7])],
        [[2.0**60], [2**60 + 1]],
    ):
        records = records_of(columns_of([{"x": x} for x in rows], "").convert("x", Problems()))
        ID_ROLES[role](records)
        assert list(records.problems) == [0], rows


def test_a_long_id_beside_a_null_is_never_scored_as_another(scorer):
    rows = [ROW, ROW | {"long": None}]
    assert scorer.score(rows)[0] == pytest.approx(scorer.score([ROW])[0], abs=1e-6)
    with pytest.raises(UserError, match=r"row 0, column 'long'.*lost digits.*Int64"):
        scorer.score(pd.DataFrame(rows))


def test_a_legacy_feature_reads_cells_as_its_release_did():
    def read(cells, **options):
        records = records_of(pa.array(cells))
        found = parsed(records, legacy=True, **options)
        assert not records.problems
        return words(found.text) if found.text else found.numbers.tolist()

    widened = float(np.float32(0.7))
    assert read([widened, 2.0**60]) == ["0.699999988079071", str(2**60)]
    assert read([widened], kind="numeric") == [widened]
    assert read([44582400000], kind="time", part="year", format="unix") == ["3382"]
    assert read([EPOCH], kind="time", part="year") == ["1970"]


@pytest.mark.parametrize("cell", [{"a": 1}, {"a": 1, "b": 2}, {"a": None}])
@pytest.mark.parametrize("name", ["price", "video_id", "born"])
def test_an_object_is_no_single_value(scorer, name, cell):
    with pytest.raises(UserError, match=f"1 of the 2 rows.*row 1, column '{name}': an object"):
        scorer.score([ROW, ROW | {name: cell}])


def test_an_object_does_not_change_the_numbers_beside_it():
    cells = columns_of([{"x": x} for x in (9.5, {"a": 1}, False, None)], "").convert("x", {})
    records = records_of(cells)
    numbers = Values.of(records, "x", Data()).numbers()
    np.testing.assert_equal((numbers[[0, 2, 3]], list(records.problems)), ([9.5, 0, np.nan], [1]))


@pytest.mark.parametrize("user", [{"age": None}, None, {}, {"city": "Oslo"}])
def test_a_null_within_an_object_is_missing_alone_too(scorer, user):
    row = ROW | {"user": user}
    among_others, with_age = scorer.score([row, ROW])
    assert abs(among_others - with_age) > 1e-4
    forms = [[row], pd.DataFrame([row]), *([pa.Table.from_pylist([row])] if user != {} else [])]
    found = [scorer.score(form)[0] for form in forms]
    own = {key: value for key, value in row.items() if key != "user"}
    found.append(scorer.rank({"user": user}, [own])[0].probability)
    found.append(scorer.rank(own, [{"user": user}])[0].probability)
    np.testing.assert_allclose(found, among_others, atol=1e-6)


@pytest.mark.parametrize("row", [{"user": {"agee": 3}}, {"user": 3}, {"person": None}])
def test_a_misspelt_nested_column_is_refused(scorer, row):
    with pytest.raises(UserError, match=r"no column 'user\.age'"):
        scorer.score([{key: value for key, value in ROW.items() if key != "user"} | row])


def test_each_candidate_may_spell_a_key_in_its_own_way(scorer):
    context = {key: value for key, value in ROW.items() if key != "video_id"}
    keys = ["video_id", "videoId", "VideoID", "Video Id", "videoid"]
    candidates = [{key: name} for key, name in zip(keys, NAMES, strict=False)]
    expected = scorer.rank(context, [{"video_id": name} for name in NAMES[: len(keys)]])
    for form in (candidates, pd.DataFrame(candidates), pa.table(pd.DataFrame(candidates))):
        assert scorer.rank(context, form) == expected
    with pytest.raises(UserError, match="2 columns named 'video_id': 'videoId', 'VideoID'"):
        scorer.rank(context, [{"videoId": "7", "VideoID": "4.1"}])


@pytest.mark.parametrize("count", [1, 600])  # Arrow parses a long file
def test_a_key_is_not_taken_for_another_column(tmp_path, count):
    names = ["video_id", "day_s", "days", "f1_1", "id"]
    row = {"videoId": "v", "days": "d", "f11": "f", "_id": "i"}
    (tmp_path / "a").write_text(count * (json.dumps(row) + "\n"))
    (records,) = read_raw(tmp_path / "a", Data("jsonl"), names)
    assert [records.columns[name][-1].as_py() for name in names] == ["v", None, "d", None, None]
    given = columns_of([row], "rows", wanted=names)
    assert [name for name in names if given.find(name)] == ["video_id", "days"]


def test_identical_candidates_tie_and_keep_their_order(trained, rows):
    scorer, draw = Scorer(trained), random.Random(0)
    context = {"user": rows[0]["user"]}
    for count in (2, 3, 5, 9, 17, 40, 131):
        picks = [draw.randrange(1 + count // 3) for _ in range(count)]
        candidates = [{k: v for k, v in rows[at].items() if k != "user"} for at in picks]
        ranked = scorer.rank(context, candidates)
        scores = scorer.score([context | each for each in candidates])
        for at in set(picks):
            own = [each for each in ranked if picks[each.candidate] == at]
            places = [each.candidate for each in own]
            assert places == sorted(places) and len({each.probability for each in own}) == 1
            assert len(set(scores[places])) == 1
            alone = scorer.score([context | candidates[places[0]]])
            np.testing.assert_allclose([own[0].probability, scores[places[0]]], alone[0], atol=1e-6)


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        (["1", "0", "-1"], {"missing": ["-1"]}, [1, 0, None]),
        (["true", "false", "-1.0"], {"missing": ["-1"]}, [1, 0, None]),
        (["1", "-1"], {"missing": ["-1"], "negative": ["-1"]}, [1, 0]),
        (["1", "0"], {"missing": ["0", "1"]}, [1, 0]),
        (["1", "-1", "0"], {"missing": ["0"], "negative": ["-1"]}, [1, 0, None]),
    ],
)
def test_a_mark_for_missing_is_no_class(cells, options, expected):
    source = ColumnContext("x", Data(**options), Problems())
    labels, negatives = to_labels(pa.array(cells), source)
    check_binary(negatives, source.data)
    assert [None if at in source.problems else x for at, x in enumerate(labels)] == expected


def test_zero_beside_another_negative_is_not_guessed_to_be_one():
    source = ColumnContext("x", Data(missing=["0"]), Problems())
    with pytest.raises(UserError, match="not binary"):
        check_binary(to_labels(pa.array(["true", "false", "0"]), source)[1], source.data)


@pytest.mark.parametrize(
    ("layout", "cells"),
    [
        (None, ["1.7096022E9", "1,709,602,200", "1.7096022e+12", "+1709602200.0"]),
        ("unix", ["1709602200000", "1 709 602 200", "1709602200,0", "5 Mar 2024 1:30"]),
        ("unix_s", ["1709602200", "1709602200000000000", "2024-03-05T02:30:00+01:00"]),
        ("excel", ["45356.0625", "45356,0625", "45,356.0625", "4.53560625E4"]),
        ("%d%m%y%H%M", ["0503240130", "503240130", "503240130.0", "2024-03-05T01:30:00Z"]),
        ("%m/%d/%Y %H:%M", ["03/05/2024 01:30", "5 Mar 2024 01:30", "1709602200000"]),
    ],
)
def test_any_spelling_of_a_number_or_a_time_is_read_under_any_format(layout, cells):
    values = Values(pa.array(cells), ColumnContext("x", Data(), Problems()))
    assert values.times(layout).tolist() == [1709602200] * len(cells), values.context.problems


@pytest.mark.parametrize(
    ("layout", "cell", "reason"),
    [
        ("unix", "44582400000", "unix_ms"),
        ("unix", "1.70965E+12", "spreadsheet"),
        ("%m.%d.%Y", "13.03.2024", "does not fit"),
        ("%Y%m%d%H", "1709602299", "does not fit"),
    ],
)
def test_a_time_that_could_be_another_is_refused(layout, cell, reason):
    values = Values(pa.array([cell]), ColumnContext("x", Data(), Problems()))
    values.times(layout)
    assert reason in values.context.problems[0]
