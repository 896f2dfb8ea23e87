"""A text file's column of numbers stays one for a query, and a row with an odd cell is rejected."""

import json
import random

import pyarrow as pa
import pytest
from support import write_csv

from xdeepfm.configs.schema import Data
from xdeepfm.pipelines import readers
from xdeepfm.pipelines.readers import lines, typed_rows
from xdeepfm.pipelines.readers.schemas import ColumnHints, final_schema, merge_schemas
from xdeepfm.pipelines.sources.query_checks import same_value
from xdeepfm.pipelines.sources.sql import syntax
from xdeepfm.pipelines.sources.sql.column_types import with_cleaners

both_formats = pytest.mark.parametrize("format", ["csv", "jsonl"])


def write(folder, rows, format):
    if format == "csv":
        write_csv(folder / "log", rows)
    else:
        (folder / "log").write_text("\n".join(map(json.dumps, rows)))


def read(folder, sql, format, ids=(), keep_rejected=False, **options):
    """Returns what the query is given, and the reasons for the rejected rows."""
    data = Data(format=format, sql=sql, **options)
    files = readers.list_files([str(folder)], "a test", format)
    hints = with_cleaners(
        ColumnHints(frozenset(syntax.identifiers(sql)), frozenset(ids)), files, data
    )
    file_splits = [file_split for file in files for file_split in readers.file_splits(file, data)]
    described = [
        typed_rows.TypedReader(file_split, data, hints).inspect() for file_split in file_splits
    ]
    schema = final_schema(merge_schemas([each.schema for each in described], hints))
    batches = [
        b
        for file_split in file_splits
        for b in typed_rows.TypedReader(file_split, data, hints).read(schema, keep_rejected)
    ]
    reasons = [reason for each in described for _, reason, _ in each.rejects]
    return pa.Table.from_batches(batches), reasons


@both_formats
@pytest.mark.parametrize(
    "sql",
    [
        "SELECT * FROM log WHERE ms > n",
        "SELECT MS / 1000 AS seconds FROM log",
        "SELECT ln(coalesce(t, 1)) AS x FROM (SELECT ms AS t FROM log)",
        "SELECT row_number() OVER (PARTITION BY n ORDER BY ms) AS place FROM log",
        "SELECT max(ms) AS longest FROM log GROUP BY n",
        "SELECT CAST(ms AS BIGINT) AS ms FROM log",
        "SELECT CASE WHEN ms IN (9, 10) THEN 'short' ELSE 'long' END AS length FROM log",
    ],
)
def test_an_odd_cell_costs_its_row(tmp_path, format, sql):
    cells = [9, 10, "oops", "NA", "$200"]
    write(tmp_path, [{"n": n, "ms": cell} for n, cell in enumerate(cells)], format)
    table, reasons = read(tmp_path, sql, format)
    assert table.to_pydict() == {"n": [0, 1, 3, 4], "ms": [9, 10, None, 200]}
    assert table.schema.types == [pa.int64()] * 2
    assert reasons == ["column 'ms': 'oops' is not a number"]


@both_formats
@pytest.mark.parametrize(
    "sql",
    [
        "SELECT * FROM log",
        "SELECT size AS shoe, count(*) OVER (PARTITION BY size) AS n FROM log WHERE size = other",
        "SELECT try_cast(size AS INT) + 1 AS n FROM log",
        "SELECT size * 2 AS n FROM log WHERE size <> 'XL'",
        "SELECT CASE size WHEN 'XL' THEN 46 ELSE int(size) END AS n FROM log",
        "SELECT double(regexp_replace(size, '[A-Z]', '')) AS n FROM log",
        "SELECT max(string(size)) AS n FROM log",
    ],
)
def test_a_column_that_the_query_can_take_as_text_loses_no_row(tmp_path, format, sql):
    write(tmp_path, [{"size": cell, "other": "a"} for cell in ("38", "040", "XL")], format)
    table, reasons = read(tmp_path, sql, format)
    assert (table["size"].to_pylist(), reasons) == (["38", "040", "XL"], [])


@both_formats
def test_text_times_and_ids_keep_their_spelling(tmp_path, format):
    columns = {
        "day": ["2026-03-01", "2026-03-02", "7"],
        "item": ["007", "12", "b7"],
        "event": [str(2**64 - 1), str(2**63 + 1), "5"],
    }
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    write(tmp_path, rows, format)
    sql = "SELECT item AS article FROM log WHERE day >= other ORDER BY item, event"
    table, reasons = read(tmp_path, sql, format, ids=["article"])
    assert (table.to_pydict(), reasons) == (columns, [])


@both_formats
def test_a_column_of_true_and_false(tmp_path, format):
    write(
        tmp_path, [{"bot": cell, "n": 1} for cell in (True, False, "TRUE", 0, "maybe", 7)], format
    )
    table, reasons = read(tmp_path, "SELECT * FROM log WHERE NOT bot", format)
    assert table["bot"].to_pylist() == [True, False, True, False] and len(reasons) == 2


def test_an_id_that_is_compared_as_a_number_stays_whole(tmp_path):
    write(tmp_path, [{"slot": cell, "n": 1} for cell in ("9", "10.0", "NA", "top")], "csv")
    table, reasons = read(tmp_path, "SELECT * FROM log WHERE slot < n", "csv", ids=["slot"])
    assert table["slot"].to_pylist() == [9, 10, None] and len(reasons) == 1


@pytest.mark.parametrize(
    ("use", "is_checked"),
    [
        ("day >= '2026-03-02'", True),
        ("hour(day) > 1", True),
        ("dayofweek(day) = 1", True),
        ("datediff(day, '2026-03-02') > 1", True),
        ("date_format(day, 'E') = 'Mon'", True),
        ("to_timestamp(day) < now()", True),
        ("to_timestamp(day, 'dd/MM/yyyy') < now()", False),
        ("month(to_date(day, 'dd/MM/yyyy')) = 3", False),
        ("unix_timestamp(day, 'dd/MM/yyyy') > 0", False),
        ("try_cast(day AS DATE) IS NULL", False),
    ],
)
def test_a_time_that_spark_would_compare_as_text_or_fail_on(tmp_path, use, is_checked):
    cells = ["2026-03-01", "2026-03-31T12:00:00Z", "31/03/2026", "0000-00-00", "NaT"]
    write(tmp_path, [{"day": cell, "n": 1} for cell in cells], "csv")
    table, reasons = read(tmp_path, f"SELECT * FROM log WHERE {use}", "csv")
    assert table["day"].to_pylist() == ([*cells[:2], None] if is_checked else cells)
    assert len(reasons) == 2 * is_checked


def test_json_at_any_depth_and_in_any_shape(tmp_path):
    good = {"price": 2.5, "slate": [{"ms": 9}, {"ms": 10}], "ranks": [1, 2]}
    odd = [{"price": {"a": 1}}, {"price": [1]}, {"slate": [{"ms": "x"}]}, {"ranks": [1, "y"]}]
    write(tmp_path, [*[good] * 3, *(good | each for each in odd)], "jsonl")
    sql = """SELECT price / 2, shown.ms > 9, rank + 1 FROM log
             LATERAL VIEW explode(slate) AS shown LATERAL VIEW explode(ranks) AS rank"""
    table, reasons = read(tmp_path, sql, "jsonl")
    assert table.to_pylist() == [good] * 3
    assert reasons == [
        "column 'price': an object is not a number",
        "column 'price': a list is not a number",
        "column 'slate.ms': 'x' is not a number",
        "column 'ranks': 'y' is not a number",
    ]


def test_a_decimal_comma(tmp_path):
    (tmp_path / "log").write_text('n;price\n1;1,5\n2;"1.200,25"\n3;5 %\n4;2.5\n')
    table, reasons = read(tmp_path, "SELECT price / 2 FROM log", "csv", decimal=",")
    assert table["price"].to_pylist() == [1.5, 1200.25, 0.05] and "data.decimal" in reasons[0]


SPELLINGS = {"7": 7, " -2.5": -2.5, "1E3": 1000, "": None, "n/a": None, "$4": 4, "(3)": -3}
SPELLINGS |= {"50%": 0.5, "1,200.5": 1200.5, "007": 7, "true": 1, "\u22128": -8, "9" * 25: 1e25}
ODD = ["9.5 EUR", "1,200", "#DIV/0!", "0x1f", "1.2.3"]


@both_formats
@pytest.mark.parametrize("seed", range(4))
def test_the_query_gets_what_a_feature_would_however_the_file_is_cut(
    tmp_path, monkeypatch, format, seed
):
    draw = random.Random(seed)
    monkeypatch.setattr(lines, "FILE_SPLIT_BYTES", draw.choice([900, 10**6]))
    cells = [*["7", " -2.5"] * 60, *SPELLINGS, *ODD]
    draw.shuffle(cells)
    write(tmp_path, [{"n": n, "x": cell} for n, cell in enumerate(cells)], format)
    with open(tmp_path / "log", "a") as file:
        file.write("\n{broken")
    table, reasons = read(tmp_path, "SELECT n, x * 2 FROM log", format, keep_rejected=True)
    assert table.to_pydict() == {
        "n": [*range(len(cells)), None],
        "x": [*map(SPELLINGS.get, cells), None],
        typed_rows.UNREADABLE: [*(cell in ODD for cell in cells), True],
    }
    assert len(reasons) == len(ODD) + 1


@pytest.mark.parametrize(
    ("before", "after", "as_number", "as_id"),
    [
        ("7", "7.0", True, True),
        ("true", "1", True, True),
        ("9.5", "9", False, False),
        ("5", "true", False, False),
        ("007", "7", True, False),
        ("1152921504606846977", "1.152921504606847E18", True, False),
        ("0.123456789", "0.12345679", True, False),
        ("[1.0, 2.5]", "[1, 2]", False, False),
        ("2026-03-01T12:00:00Z", "2026-03-01 12:00:00", True, True),
        ("2026-03-01 00:10:00", "2026-03-01", False, False),
        ("1772323200", "2026-03-01 00:00:00", True, True),
    ],
)
def test_which_casts_keep_a_value(before, after, as_number, as_id):
    assert (same_value(before, after, False), same_value(before, after, True)) == (as_number, as_id)
