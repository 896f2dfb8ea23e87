import csv
import gzip
import io

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import read_raw

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Data
from xdeepfm.pipelines.readers import lines
from xdeepfm.pipelines.readers.files import list_files

CLEAN = "label,user id,city\n1,007,Oslo\n0,8,São Paulo\n"
ROWS = [("1", "007", "Oslo"), ("0", "8", "São Paulo")]


def rows_of(path, content=None, names=("label", "user id", "city"), **options):
    """Returns each row's cells, or the reason why it cannot be read."""
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    found = []
    for records in read_raw(path, Data(**options), names):
        cells = zip(*(records.columns[name].to_pylist() for name in names), strict=True)
        found += [records.problems.get(at, row) for at, row in enumerate(cells)]
    return found


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.rstrip(),
        "\ufeff" + CLEAN,
        *(CLEAN.replace("\n", end) for end in ("\r\n", "\r", "\n\n", "\n,,\n", "\n  \n")),
        *(CLEAN.replace(",", separator) for separator in ";\t|"),
        "Clicks by city, March\n\n" + CLEAN,
        "label,,\n,,\n" + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace("label,user id,city", " Label ,USER_ID,City"),
        CLEAN.replace("\n", ",\n"),
        'city,extra,"user id",label\n"Oslo","a, ""b""\nc",007,1\nSão Paulo,,"8",0\n',
        "label,user id,city\n1,007,Oslo\nlabel,user id,city\n0,8,São Paulo\n",
    ],
)
def test_a_file_as_people_save_it(tmp_path, content):
    assert rows_of(tmp_path / "a.csv", content) == ROWS


def test_a_configured_separator_is_tried_first(tmp_path):
    for separator in ("::", ";"):
        assert rows_of(tmp_path / "a", CLEAN.replace(",", separator), separator="::") == ROWS


def test_gzip_and_other_encodings(tmp_path):
    assert rows_of(tmp_path / "a.csv.gz", gzip.compress(CLEAN.encode())) == ROWS
    assert rows_of(tmp_path / "a.csv", CLEAN.encode("utf-16"), encoding="utf-16") == ROWS
    assert "set data.encoding" in rows_of(tmp_path / "a.csv", CLEAN.encode("cp1252"))[1]


@pytest.mark.parametrize("top", ["", "|1x3 junk\n", "label,user id,city\n"])
def test_no_header(tmp_path, top):
    content = top + CLEAN.split("\n", 1)[1]
    assert rows_of(tmp_path / "a", content, columns=["label", "user id", "city"]) == ROWS


def test_rows_to_score_may_lack_the_label_or_every_value(tmp_path):
    options = {"names": ["a", "b"], "columns": ["label", "a", "b"]}
    assert rows_of(tmp_path / "a", "x\ty\n\t\nz\t\n", **options) == [
        ("x", "y"),
        ("", ""),
        ("z", ""),
    ]


def test_a_bad_row_costs_only_itself(tmp_path):
    found = rows_of(
        tmp_path / "a", 'label,user id,city\n1,"7,a\n1,8\n1,9,b,c\n0,5" disk,"d"\n0,6,e\n'
    )
    assert "quote is not closed" in found[0]
    assert found[1:3] == ["expected 3 columns, found 2", "expected 3 columns, found 4"]
    assert found[3:] == [("0", '5" disk', "d"), ("0", "6", "e")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "label,user id,cty\n1,2,3\n", "no column 'city'.*Did you mean 'cty'"),
        ("a.csv", "label,user id,city,city\n1,2,3,4\n", "2 columns named 'city'"),
        ("a.csv", "1,2,3\n", "data.columns"),
        ("a.csv", CLEAN.encode("utf-16"), "data.encoding"),
        ("a.csv", CLEAN + "x" * (lines.MAX_LINE + 1), "line of over"),
        ("a.csv.gz", gzip.compress(CLEAN.encode())[:-9], "Cannot read"),
    ],
    ids=range(6),
)
def test_a_file_that_cannot_be_read(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        rows_of(tmp_path / name, content)


cell = st.text('ab,;" \né', max_size=6).map(lambda text: f"x{text}")


@given(
    st.lists(st.tuples(cell, cell, cell), max_size=8),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]),
)
def test_what_a_csv_writer_writes_is_read_back(tmp_path_factory, rows, separator, quoting):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, quoting=quoting).writerows(
        [("label", "user id", "city"), *rows]
    )
    assert rows_of(tmp_path_factory.getbasetemp() / "drawn.csv", text.getvalue()) == rows


@pytest.mark.parametrize("size", [1, 7, 16, 17, 100])
@pytest.mark.parametrize("quote", ["", '"\n'])
def test_file_splits_hold_each_row_once(tmp_path, monkeypatch, size, quote):
    monkeypatch.setattr(lines, "FILE_SPLIT_BYTES", size + 30)
    monkeypatch.setattr(lines, "BATCH_CHARACTERS", size + 30)
    rows = [("1", f"u{n}", "é" * (n % 9) + quote[1:]) for n in range(60)]
    content = "A title, and a long one too, that fills a piece\nlabel,user id,city\n"
    content += "".join(f"{a},{b},{quote[:1]}{c}{quote[:1]}\r\n" for a, b, c in rows)
    assert rows_of(tmp_path / "a.csv", content) == rows


def test_json_lines(tmp_path):
    content = (
        '{"id": 18446744073709551617, "Tags": ["a", 2], '
        ' "w": {"x": 0.5}, "geo": {"city": "Oslo"}}\n\n'
        '{"id": 7.0, "Tags": null, "w": ["y"]}\n[1]\n{"id": true, "Tags": [[1]]}\n' + "[" * 10**5
    )
    assert rows_of(tmp_path / "a", content, ["id", "tags", "w", "geo.city"], format="jsonl") == [
        ("18446744073709551617", ["a", "2"], [("x", "0.5")], "Oslo"),
        ("7", [], [("y", "1")], None),
        "not a JSON object",
        "column 'tags' is nested too deeply",
        "not a JSON object",
    ]


def test_libffm(tmp_path):
    content = "1 0:5:1 3:99999999999:0.5 3:7:2%row 1\n-1  3:8:1\n0 3:8\n"
    assert rows_of(tmp_path / "a", content, ["label", "0", "3", "id"], format="libffm") == [
        ("1", [("5", "1")], [("99999999999", "0.5"), ("7", "2")], "row 1"),
        ("-1", [], [("8", "1")], ""),
        "'3:8' is not field:index:value",
    ]


def test_libsvm(tmp_path):
    content = "# a comment\n+1 qid:4 5:1 9:0.25\n0\n"
    assert rows_of(
        tmp_path / "a", content, ["label", "2", "index_5", "all", "qid"], format="libsvm"
    ) == [
        ("+1", [("9", "0.25")], [("5", "1")], [("5", "1"), ("9", "0.25")], "4"),
        ("0", [], [], [], None),
    ]


def test_parquet_partitions_and_structs(tmp_path):
    for day in ("01", "02"):
        (tmp_path / f"day={day}").mkdir()
        pq.write_table(
            pa.table({"geo": [{"city": "Oslo", "zip": 1}], "Label": [1]}),
            tmp_path / f"day={day}/a.parquet",
        )
    (tmp_path / "_SUCCESS").touch()
    assert rows_of(tmp_path, None, ["label", "geo.city", "day"], format="parquet") == [
        (1, "Oslo", "01"),
        (1, "Oslo", "02"),
    ]


def test_listing(tmp_path):
    for name in ("b.csv", "a.csv", ".a.csv", "c[1].csv"):
        (tmp_path / name).touch()
    assert [file.url[-5:] for file in list_files([f"{tmp_path}/*.csv"], "k")] == [
        "a.csv",
        "b.csv",
        "].csv",
    ]
    assert len(list_files([f"{tmp_path}/c[1].csv"], "k")) == 1
    with pytest.raises(UserError, match=r"data.valid: .*\*.tsv matches no file"):
        list_files([str(tmp_path), f"{tmp_path}/*.tsv"], "data.valid")
