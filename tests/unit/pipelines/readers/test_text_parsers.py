"""Seeded messy files, read by the text readers and by the standard library's `csv` and `json`."""

import csv
import gzip
import json
import random

import fsspec
import pytest
from support import read_raw

from xdeepfm.configs.schema import Data
from xdeepfm.pipelines import readers
from xdeepfm.pipelines.readers import delimited, jsonl, lines
from xdeepfm.pipelines.readers.records import FileSplit, Problems

NAMES = ["label", "id", "city"]
SLIPS = ['"', '"', '""', ' "', '" ', ",", ";", "\t", "\n", "\r", "\0", "\ufeff", "\x1f", "\\", "é"]
JSON_NAMES = ["id", "user id", "tags", "geo.city", "absent"]
JSON_SCALARS = [
    *("0", "-0", "7.0", "7.00", "1e5", "1e999", "18446744073709551617", "true", "null"),
    *('""', '"7.0"', '"2024-01-01"', '"é"', r'"\ud83d\ude00"', r'"a\" 1"', r'"\\"', '"[1, 2]"'),
]
JSON_ODDITIES = ["NaN", "01", r'"\ud83d"', "[[1]]", '{"x": 0.5}', "[1]", "1", '"a"} {"id": 2']


def rows_of(path, names, **options):
    """Returns each row's line number, cells, reason for rejection if any, and text."""
    rows, done = [], 0
    for records in read_raw(path, Data(**options), names):
        cells = zip(*(records.columns[name].to_pylist() for name in names), strict=True)
        for at, row in enumerate(cells):
            line = done + int(records.lines[at]) + 1
            rows.append((line, row, records.problems.get(at), records.show(at)))
        done += records.line_count
    return rows


def with_slip(text, draw, rate):
    if draw.random() >= rate:
        return text
    at = draw.choice([0, len(text), draw.randint(0, len(text))])
    return text[:at] + draw.choice(SLIPS) + text[at + draw.randrange(2) :]


def messy_csv(draw, separator):
    def cell():
        text = draw.choice(["", "1", "007", "NA", "São Paulo", "18446744073709551617"])
        if draw.random() < 0.2:
            return '"' + with_slip(text, draw, 0.3).replace('"', '""') + '"'
        return text

    header = separator.join(NAMES)
    rows = [separator.join(cell() for _ in range(draw.choice([3] * 9 + [2, 4]))) for _ in range(60)]
    rows = [with_slip(row, draw, 0.2) for row in [*rows, "", separator * 2, header]]
    draw.shuffle(rows)
    return draw.choice(["\n", "\r\n", "\r"]).join(["A title", header, *rows])


def messy_json(draw):
    def scalar():
        return draw.choice(JSON_SCALARS)

    def row():
        members = [
            f'"id": {scalar()}',
            f'"User_ID":{scalar()}',
            f'"tags": [{", ".join(scalar() for _ in range(draw.randrange(3)))}]',
            f'"geo": {{"city": {scalar()}, "zip": {scalar()}}}',
        ]
        members = draw.sample(members, draw.randint(2, 4))
        if draw.random() < 0.02:  # often a key that the row has already
            key = draw.choice(["id", "ID", "tags", "geo", "geo.city", "absent", "other"])
            members.append(f'"{key}": {draw.choice(JSON_ODDITIES)}')
        return with_slip("{" + ", ".join(members) + "}", draw, 0.05)

    return "\n".join(row() for _ in range(60))


def csv_row_at(text, at, separator, quoted):
    """Returns the cells of the row that starts at a line, or None, and its number of lines."""
    line = text[at]
    if not quoted or len(separator) > 1 or '"' not in line:
        return line.split(separator), 1
    dialect = {"delimiter": separator, "skipinitialspace": separator != " "}
    reader = csv.reader((each + "\n" for each in text[at:]), strict=True, **dialect)
    try:
        cells = next(reader)
    except csv.Error:
        return None if line.count('"') % 2 else next(csv.reader([line], **dialect)), 1
    if reader.line_num == 1 or len(cells) == len(NAMES):
        return cells, reader.line_num
    return None, 1


def rows_by_csv_module(content, separator, quoted):
    text = content.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    rows, at = [], 2
    while at < len(text):
        cells, length = csv_row_at(text, at, separator, quoted)
        is_blank = not text[at].strip(f' \t"{separator}') and text[at] != '""'
        if not is_blank and text[at] != text[1]:
            reason = None
            if cells is None:
                reason = delimited.UNCLOSED_QUOTE
            elif len(cells) != len(NAMES):
                reason = f"expected 3 columns, found {len(cells)}"
            rows.append((at + 1, (None,) * 3 if reason else tuple(cells), reason, text[at]))
        at += length
    return rows


def object_by_json_module(line):
    try:
        row = json.loads(
            line,
            parse_int=str,
            parse_float=lambda text: text.removesuffix(".0"),
            parse_constant=lambda _: None,
        )
    except ValueError:
        return None
    return row if isinstance(row, dict) else None


def rows_by_json_module(content):
    text = content.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n").split("\n")
    filled = [(at + 1, line) for at, line in enumerate(text) if line.strip(" \t")]
    objects = [object_by_json_module(line) for _, line in filled]
    problems = Problems({at: jsonl.NOT_AN_OBJECT for at, row in enumerate(objects) if row is None})
    dicts = [row or {} for row in objects]
    columns = [
        jsonl.to_column(name, jsonl.values_of(dicts, name, "", JSON_NAMES), problems).to_pylist()
        for name in JSON_NAMES
    ]
    return [
        (number, tuple(column[at] for column in columns), problems.get(at), line)
        for at, (number, line) in enumerate(filled)
    ]


@pytest.mark.parametrize("quoted", [True, False])
@pytest.mark.parametrize("separator", [",", "\t", " ", "::", "§"])
def test_csv_rows_are_those_of_the_csv_module(tmp_path, separator, quoted):
    path = tmp_path / "a.csv"
    for seed in range(30):
        # The `csv` module has no setting for Spark's \", which test_foreign.py covers.
        content = messy_csv(random.Random(seed), separator).replace('\\"', '\\x"')
        path.write_bytes(content.encode())
        found = rows_of(path, NAMES, separator=separator, quoted=quoted)
        assert found == rows_by_csv_module(content, separator, quoted), seed


@pytest.mark.parametrize("seed", range(40))
def test_json_rows_are_those_of_the_json_module(tmp_path, monkeypatch, seed):
    draw, path = random.Random(seed), tmp_path / "a.jsonl"
    content = messy_json(draw)
    path.write_bytes(content.encode())
    monkeypatch.setattr(jsonl, "_STEP_LINES", draw.choice([1, 5, 128]))
    assert rows_of(path, JSON_NAMES, format="jsonl") == rows_by_json_module(content)


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("-0", "-0"),
        ("1" * 5000, "1" * 5000),
        ("0.10", "0.10"),
        ("-Infinity", None),
        (r'["NaN \" -0]", NaN, -0, "\ud83d"]', ['NaN " -0]', None, "-0", "?"]),
    ],
    ids=range(5),
)
def test_a_json_value_is_the_same_in_a_column_and_in_an_object(tmp_path, written, expected):
    (path := tmp_path / "a").write_text(f'{{"id": {written}}}')
    assert rows_of(path, ["id"], format="jsonl")[0][1:3] == ((expected,), None)
    ((_, objects),) = jsonl.read_objects(FileSplit(str(path)), Data("jsonl"), 0)
    assert objects == [{"id": expected}]


def test_a_json_key_may_first_appear_late_or_hold_a_quote(tmp_path):
    rows = [{"a": 1}] * 300 + [{"B": 2, 'c"': 3}] + [{"a": 4}] * 300
    (path := tmp_path / "a").write_text("\n".join(map(json.dumps, rows)))
    found = [cells for _, cells, *_ in rows_of(path, ["a", "b", 'c"'], format="jsonl")]
    assert found == [("1", None, None)] * 300 + [(None, "2", "3")] + [("4", None, None)] * 300


def test_a_stray_quote_costs_one_row_and_keeps_the_line_numbers(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text('Title\nlabel,id,city\n1,"2,a\n\n0,3,b\n1,4\n0,5,"c\nd"\n1,6,"e"\n')
    found = rows_of(path, NAMES)
    assert [line for line, *_ in found] == [3, 5, 6, 7, 9]
    assert [(line, text) for line, _, reason, text in found if reason] == [
        (3, '1,"2,a'),
        (6, "1,4"),
    ]
    assert [cells for _, cells, reason, _ in found if not reason] == [
        ("0", "3", "b"),
        ("0", "5", "c\nd"),
        ("1", "6", "e"),
    ]


def test_an_open_quote_in_aligned_columns_rejects_its_own_row(tmp_path):
    (path := tmp_path / "a").write_text('label  id  city\n1  2  "a b\n0  3  c"\n')
    assert [row[1:3] for row in rows_of(path, NAMES, separator=r"\s+")] == [
        ((None, None, None), delimited.UNCLOSED_QUOTE),
        (("0", "3", 'c"'), None),
    ]


def test_standard_csv_is_not_repaired(tmp_path, monkeypatch):
    monkeypatch.delattr(delimited._QuoteRepair, "_row_at")
    (tmp_path / "a.csv").write_text('label,id,city\n1,007,\n0,NA,"a, ""b"""\n')
    found = [cells for _, cells, *_ in rows_of(tmp_path / "a.csv", NAMES)]
    assert found == [("1", "007", ""), ("0", "NA", 'a, "b"')]


def test_quotes_in_the_header_alone_are_not_looked_for_in_the_rows(tmp_path, monkeypatch):
    monkeypatch.delattr(delimited, "_QuoteRepair")
    (tmp_path / "a.csv").write_text('"label","id","city"\n1,007,\n0,NA,b\n')
    found = [cells for _, cells, *_ in rows_of(tmp_path / "a.csv", NAMES)]
    assert found == [("1", "007", ""), ("0", "NA", "b")]


def test_json_scalars_keep_their_digits_and_never_become_python_values(tmp_path, monkeypatch):
    monkeypatch.delattr(jsonl, "_parse_value")
    rows = [{"id": 2**64 + n, "city": "2024-01-01", "label": n / 2} for n in range(1000)]
    (tmp_path / "a").write_text("\n".join(map(json.dumps, rows)))
    found = [cells for _, cells, *_ in rows_of(tmp_path / "a", NAMES, format="jsonl")]
    assert found == [(f"{n / 2:g}", str(2**64 + n), "2024-01-01") for n in range(1000)]


@pytest.mark.parametrize("end", ["\n", "\r\n"])
@pytest.mark.parametrize(("name", "pack"), [("a.csv", bytes), ("a.csv.gz", gzip.compress)])
def test_lines_are_numbered_across_batches_and_splits(tmp_path, monkeypatch, name, pack, end):
    monkeypatch.setattr(lines, "FILE_SPLIT_BYTES", 200)
    monkeypatch.setattr(lines, "BATCH_CHARACTERS", 30)
    rows = [f"1,{line},é" if line % 7 else "short" for line in range(2, 100)]
    url = f"memory://{tmp_path.name}/{name}"
    with fsspec.open(url, "wb") as file:
        file.write(pack(end.join(["label,id,city", *rows]).encode()))
    assert [(line, cells[1]) for line, cells, *_ in rows_of(url, NAMES)] == [
        (line, str(line) if line % 7 else None) for line in range(2, 100)
    ]


def test_a_new_format_is_one_class_and_one_line(tmp_path, monkeypatch):
    class Events(jsonl.JsonLines):
        suffixes = ("events",)

    monkeypatch.setitem(readers.FORMATS, "events", Events())
    (tmp_path / "a.events").write_text('{"id": 7}')
    assert readers.format_of("a.events.gz") == "events"
    assert rows_of(tmp_path / "a.events", ["id"], format="events")[0][1] == ("7",)
