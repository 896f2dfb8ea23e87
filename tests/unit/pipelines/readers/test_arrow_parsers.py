"""pyarrow's share of the reading, against the same file read by `csv` and `json` alone."""

import gzip
import json
import random

import fsspec
import numpy as np
import pytest
from support import read_raw

from xdeepfm.configs.schema import Data
from xdeepfm.pipelines import readers
from xdeepfm.pipelines.readers import arrow_json, delimited, jsonl, lines

NAMES = ["label", "id", "city"]
SLIPS = ['"', '"', '""', ' "', '" ', ",", ";", "\t", "\n", "\r", "\0", "\ufeff", "\x1f", "\\", "é"]
JSON_NAMES = ["id", "user id", "tags", "geo.city", "absent"]
JSON_SCALARS = [
    *("0", "-0", "7.0", "7.00", "1e5", "1e999", "18446744073709551617", "true", "null"),
    *('""', '"7.0"', '"2024-01-01"', '"é"', r'"\ud83d\ude00"', r'"a\" 1"', r'"\\"', '"[1, 2]"'),
]
JSON_ODDITIES = ["NaN", "01", r'"\ud83d"', "[[1]]", '{"x": 0.5}', "[1]", "1", '"a"} {"id": 2']


def rows_of(path, names, **options):
    """Each row's line, its cells, why it cannot be read if it cannot, and its text."""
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


def refuse(*_):
    raise arrow_json.IrregularError


@pytest.mark.parametrize("quoted", [True, False])
@pytest.mark.parametrize("separator", [",", "\t", " ", "::", "§"])
def test_csv_is_the_same_without_pyarrow(tmp_path, monkeypatch, separator, quoted):
    path, options = tmp_path / "a.csv", {"separator": separator, "quoted": quoted}
    for seed in range(12):
        draw = random.Random(seed)
        path.write_bytes(messy_csv(draw, separator).encode())
        with monkeypatch.context() as patch:
            patch.setattr(delimited, "_irregular", lambda run, *_: np.ones(len(run), bool))
            expected = rows_of(path, NAMES, **options)
        with monkeypatch.context() as patch:
            patch.setattr(lines, "BLOCK", draw.choice([40, 300, 10**6]))
            assert rows_of(path, NAMES, **options) == expected, seed


@pytest.mark.parametrize("seed", range(40))
def test_json_is_the_same_without_pyarrow(tmp_path, monkeypatch, seed):
    path = tmp_path / "a.jsonl"
    path.write_bytes(messy_json(random.Random(seed)).encode())
    monkeypatch.setattr(jsonl, "SAMPLE_ROWS", 5)
    found = rows_of(path, JSON_NAMES, format="jsonl")
    monkeypatch.setattr(jsonl, "_parse_with_arrow", refuse)
    assert found == rows_of(path, JSON_NAMES, format="jsonl")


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


def test_regular_csv_is_left_to_pyarrow(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "split_line", refuse)
    monkeypatch.setattr(delimited, "_quoted_row", refuse)
    (tmp_path / "a.csv").write_text('label,id,city\n1,007,\n0,NA,"a, ""b"""\n')
    found = [cells for _, cells, *_ in rows_of(tmp_path / "a.csv", NAMES)]
    assert found == [("1", "007", ""), ("0", "NA", 'a, "b"')]


def test_regular_json_is_left_to_pyarrow_and_keeps_its_digits(tmp_path, monkeypatch):
    parse, parsed = jsonl._parse_object, set()
    monkeypatch.setattr(jsonl, "_parse_object", lambda line: parsed.add(line) or parse(line))
    rows = [{"id": 2**64 + n, "city": "2024-01-01", "label": n / 2} for n in range(1000)]
    (tmp_path / "a").write_text("\n".join(map(json.dumps, rows)))
    found = [cells for _, cells, *_ in rows_of(tmp_path / "a", NAMES, format="jsonl")]
    assert found == [(f"{n / 2:g}", str(2**64 + n), "2024-01-01") for n in range(1000)]
    assert len(parsed) == jsonl.SAMPLE_ROWS


@pytest.mark.parametrize(("name", "pack"), [("a.csv", bytes), ("a.csv.gz", gzip.compress)])
def test_lines_are_numbered_across_blocks_and_pieces_in_a_store(tmp_path, monkeypatch, name, pack):
    monkeypatch.setattr(lines, "FILE_SPLIT_BYTES", 200)
    monkeypatch.setattr(lines, "BLOCK", 30)
    rows = [f"1,{line},é" if line % 7 else "short" for line in range(2, 100)]
    url = f"memory://{tmp_path.name}/{name}"
    with fsspec.open(url, "wb") as file:
        file.write(pack("\r\n".join(["label,id,city", *rows]).encode()))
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
