"""All of a source's columns in one schema, as `data.sql` and staging read them."""

import datetime as dt
import json
import pickle
import random
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Data
from xdeepfm.pipelines import readers
from xdeepfm.pipelines.readers import layout, lines, typed_rows
from xdeepfm.pipelines.readers.records import ColumnRequest, simplify
from xdeepfm.pipelines.readers.schemas import ColumnHints, final_schema, merge_schemas

INT, FLOAT, BOOL, TEXT = pa.int64(), pa.float64(), pa.bool_(), pa.string()


def hints_of(mentioned=(), text=()):
    return ColumnHints(frozenset([*mentioned, *text]), frozenset(text))


def described(url, data, hints):
    files = readers.list_files([str(url)], "a test", data.format)
    file_splits = [file_split for file in files for file_split in readers.file_splits(file, data)]
    return {
        p: pickle.loads(pickle.dumps(typed_rows.TypedReader(p, data, hints).inspect()))
        for p in file_splits
    }


def table_of(url, mentioned=(), text=(), **options):
    data, hints = Data(**options), hints_of(mentioned, text)
    file_splits = described(url, data, hints)
    schema = final_schema(merge_schemas([p.schema for p in file_splits.values()], hints))
    batches = [
        batch
        for file_split in file_splits
        for batch in typed_rows.TypedReader(file_split, data, hints).read(schema)
    ]
    assert all(batch.schema.equals(schema, check_metadata=True) for batch in batches)
    table = pa.Table.from_batches(batches, schema)
    table.validate(full=True)
    assert len(table) == sum(file_split.rows for file_split in file_splits.values())
    return table


def write_json(path, *rows):
    path.write_text("\n".join(map(json.dumps, rows)))


def test_csv_below_titles_with_its_rejects(tmp_path):
    (tmp_path / "a.csv").write_text(
        "Views; by day\n;Watch MS;price;zip;seen;user;none\n"
        "0;3001;1,5;007;TRUE;NA;\n\n1;2\n2; NA ;-9;12;false;5;\n;;;;;;\n"
    )
    options = {"decimal": ",", "missing": ["-9"]}
    table = table_of(tmp_path, ["select", "watch_ms", "label", "false"], ["user"], **options)
    assert table.schema.types == [INT, FLOAT, TEXT, BOOL, TEXT, TEXT]
    assert table.to_pydict() == {
        "watch_ms": [3001, None],
        "price": [1.5, None],
        "zip": ["007", "12"],
        "seen": [True, False],
        "user": ["NA", "5"],
        "none": [None, None],
    }
    (found,) = described(tmp_path, Data(), hints_of(["price"])).values()
    assert (found.lines, found.rejects) == (7, [(4, "expected 7 columns, found 2", "1;2")])


@pytest.mark.parametrize("header", ["", "a,b\n"])
def test_data_columns_with_and_without_a_header(tmp_path, header):
    (tmp_path / "a.csv").write_text(f"{header}1,x\n2,y\n")
    table = table_of(tmp_path, ["select", "a", "label"], columns=["a", "b"])
    assert table.to_pydict() == {"a": [1, 2], "b": ["x", "y"]}


def test_a_column_that_some_files_lack_or_have_twice(tmp_path):
    for name, content in {"a": "id,old\n1,2\n", "b": "", "c": "new,ID,new\nx,3,y\n"}.items():
        (tmp_path / name).write_text(content)
    assert table_of(tmp_path, ["id"]).to_pydict() == {
        "id": [1, 3],
        "old": [2, None],
        "new": [None, "x"],
    }
    with pytest.raises(UserError, match=r"/c has no column 'old', which .*/a has"):
        table_of(tmp_path, ["id", "old"])
    with pytest.raises(UserError, match="several columns named 'new'"):
        table_of(tmp_path, ["id", "new"])


CELLS = {
    "null": dict.fromkeys(["", " "]),
    "absent": dict.fromkeys(["NA", "nan", "\\N"]),
    "int": {"0": 0, " -12": -12, str(2**63 - 1): 2**63 - 1, str(-(2**63)): -(2**63)},
    "float": {"1.50": 1.5, "-.5": -0.5, "1E3": 1000.0, "+2": 2.0, "3.": 3.0, "-Inf": -float("inf")},
    "bool": {"true": True, "false": False},
    "loud": {"TRUE": True, "False": False},
    "text": dict.fromkeys(["007", "00.5", str(2**63), "-" + "9" * 25, "0x1f", "1_0", "é", "."]),
}


@pytest.mark.parametrize("format", ["csv", "jsonl"])
@pytest.mark.parametrize("seed", range(12))
def test_types_follow_the_cells_however_they_are_cut(tmp_path, monkeypatch, format, seed):
    draw = random.Random(seed)
    monkeypatch.setattr(lines, "FILE_SPLIT_BYTES", draw.choice([3000, 10**6]))
    monkeypatch.setattr(typed_rows, "JSON_BYTES", draw.choice([2000, 10**6]))
    columns, types, expected, ids = {"row": list(map(str, range(100)))}, [INT], {}, []
    for name in map("c{}".format, range(12)):
        usual, *rare = kinds = draw.sample(list(CELLS), draw.randint(1, 3))
        cells = columns[name] = draw.choices(list(CELLS[usual]), k=100)
        for kind, at in zip(rare, draw.sample(range(100), 2), strict=False):
            cells[at] = draw.choice(list(CELLS[kind]))
        present = set(kinds) - {"null"}
        if draw.random() < 0.3:
            ids.append(name)
            allowed = {INT: {"int"}, BOOL: {"bool"}}
        else:
            present -= {"absent"}
            allowed = {INT: {"int"}, FLOAT: {"int", "float"}, BOOL: {"bool", "loud"}}
        types.append(next((t for t in allowed if present and present <= allowed[t]), TEXT))
        values = {cell: value for kind in kinds for cell, value in CELLS[kind].items()}
        if types[-1] == TEXT:
            values = {cell: cell.strip() or None for cell in values}
        elif types[-1] == FLOAT:
            values = {cell: value and float(value) for cell, value in values.items()}
        expected[name] = [values[cell] for cell in cells]
    rows = list(zip(*columns.values(), strict=True))
    if format == "csv":
        (tmp_path / "a").write_text("\n".join(map(",".join, [columns, *rows])))
    else:
        write_json(tmp_path / "a", *(dict(zip(columns, row, strict=True)) for row in rows))
    table = table_of(tmp_path, ["row"], ids, format=format)
    assert table.schema.types == types
    assert table.drop_columns("row").to_pydict() == expected


def test_json_keeps_its_nesting(tmp_path):
    slate = [{"item": 2**64, "ms": 10}, None, {"Item": 3, "ms": 0.5, "seen": True}]
    write_json(tmp_path / "a", {"slate": slate, "tags": {"a": 0.5}, "geo": {"zip": "007"}, "e": {}})
    write_json(
        tmp_path / "b",
        {"slate": [], "tags": ["b", 7], "geo": "", "odd": {"a": "b"}, "Ids": 1},
        {"odd": 5, "ids": [2, 3], "name": "\ud800"},
    )
    table = table_of(tmp_path, ["slate", "geo", "name"], ["tags"], format="jsonl")
    assert table.to_pydict() == {
        "slate": [
            [
                {"item": str(2**64), "ms": 10.0, "seen": None},
                None,
                {"item": "3", "ms": 0.5, "seen": True},
            ],
            [],
            None,
        ],
        "tags": [[("a", 0.5)], [("b", 1.0), ("7", 1.0)], None],
        "geo": [{"zip": "007"}, None, None],
        "e": [[], None, None],
        "odd": [None, '{"a": "b"}', "5"],
        "Ids": [None, [1], [2, 3]],
        "name": [None, None, "?"],
    }
    with pytest.raises(UserError, match="/b: Column 'odd' holds single values in some rows"):
        table_of(tmp_path, ["odd"], format="jsonl")


@pytest.mark.parametrize(("keys", "shape"), [(200, pa.StructType), (201, pa.MapType)])
@pytest.mark.parametrize("files", [1, 3])
def test_an_object_with_many_keys_is_a_map(tmp_path, keys, shape, files):
    for file in range(files):
        write_json(tmp_path / str(file), *({"a": {f"k{n}": n}} for n in range(file, keys, files)))
    column = table_of(tmp_path, format="jsonl")["a"]
    assert isinstance(column.type, shape) and dict(column[0].as_py())["k0"] == 0


def test_json_rejects(tmp_path):
    deep = ['{"a":' + "[" * depth + "1" + "]" * depth + "}" for depth in (15, 16)]
    (tmp_path / "a").write_bytes("\n".join([*deep, "", "[1]", '{"b":"é"}']).encode("latin-1"))
    (found,) = described(tmp_path, Data(format="jsonl"), hints_of()).values()
    assert [(line, reason[:15]) for line, reason, _ in found.rejects] == [
        (1, "nested over 16 "),
        (3, "not a JSON obje"),
        (4, "not valid utf-8"),
    ]
    assert table_of(tmp_path, format="jsonl").to_pylist() == [json.loads(deep[0])]


def random_json(draw, depth=0):
    shape = draw.choice(["leaf", "leaf", "array", "object"]) if depth < 3 else "leaf"
    if shape == "array":
        return [random_json(draw, depth + 1) for _ in range(draw.randrange(3))]
    if shape == "object":
        return {key: random_json(draw, depth + 1) for key in draw.sample("xyz", draw.randrange(3))}
    return draw.choice([None, "", "NA", 1, 2.5, True, "text"])


@pytest.mark.parametrize("seed", range(10))
def test_json_of_any_shape_reads_the_same_in_one_file_or_many(tmp_path, seed):
    draw = random.Random(seed)
    rows = [{f"c{n}": random_json(draw) for n in range(30)} for _ in range(3)]
    (tmp_path / "many").mkdir()
    write_json(tmp_path / "one", *rows)
    for number, row in enumerate(rows):
        write_json(tmp_path / f"many/{number}", row)
    assert table_of(tmp_path / "one", format="jsonl") == table_of(tmp_path / "many", format="jsonl")


def test_sparse_formats(tmp_path):
    (tmp_path / "a").write_text("1 qid:4 3:0.5 9:1 # x\n0 oops\n-1 9:2\n")
    assert table_of(tmp_path, ["index_9", "select"], format="libsvm").to_pydict() == {
        "id": ["x", None],
        "index_9": [[("9", "1")], [("9", "2")]],
        "label": [1, -1],
        "qid": [4, None],
    }


def test_parquet_types_become_those_that_spark_takes(tmp_path):
    moment, utc = dt.datetime(2026, 3, 31, 12), pa.timestamp("us", "UTC")
    strict = pa.struct([pa.field("a", pa.uint8(), nullable=False)])
    cases = [  # as stored, its type, as read, its type
        (2**64 - 1, pa.uint64(), Decimal(2**64 - 1), pa.decimal128(20)),
        (2**32 - 1, pa.uint32(), 2**32 - 1, INT),
        (0.5, pa.float16(), 0.5, pa.float32()),
        ("a", pa.large_string(), "a", TEXT),
        ("a", pa.string_view(), "a", TEXT),
        (["a"], pa.large_list(pa.dictionary(pa.int32(), TEXT)), ["a"], pa.list_(TEXT)),
        ([1, 2], pa.list_(pa.uint16(), 2), [1, 2], pa.list_(pa.int32())),
        (b"ab", pa.binary(2), b"ab", pa.binary()),
        (b"a" * 16, pa.uuid(), "61616161-6161-6161-6161-616161616161", TEXT),
        (1001, pa.timestamp("ns"), dt.datetime(1970, 1, 1, 0, 0, 0, 1), pa.timestamp("us")),
        (moment, pa.timestamp("ms", "Asia/Tokyo"), moment.replace(tzinfo=dt.UTC), utc),
        (dt.time(1, 2), pa.time32("ms"), "01:02:00.000", TEXT),
        (5, pa.duration("ms"), 5, INT),
        (Decimal(10**40), pa.decimal256(50), str(10**40), TEXT),
        ({"a": 1}, strict, {"a": 1}, pa.struct({"a": pa.int16()})),
        ([("a", 1)], pa.map_(pa.large_string(), pa.uint8()), [("a", 1)], pa.map_(TEXT, pa.int16())),
        (None, pa.null(), None, TEXT),
    ]
    stored = {f"c{n}": pa.array([case[0], None], case[1]) for n, case in enumerate(cases)}
    pq.write_table(pa.table(stored), tmp_path / "a")
    table = table_of(tmp_path, format="parquet")
    assert table.schema.types == [case[3] for case in cases]
    assert list(table.to_pydict().values()) == [[case[2], None] for case in cases]


def test_parquet_files_that_differ(tmp_path):
    first = {"id": [2**60 + 1], "x": pa.array([0.1], pa.float32()), "s": [[{"a": 1}]], "n": [-1]}
    second = {
        "ID": [1e15],
        "x": [2],
        "s": [[{"b": "c", "A": 0.5}]],
        "n": pa.array([7], pa.uint64()),
    }
    first["bag"], second["bag"] = [[3]], pa.array([[("a", 0.5)]], pa.map_(TEXT, FLOAT))
    for folder, columns in {"hour=3/at=03": first, "hour=12/at=12": second}.items():
        (tmp_path / folder).mkdir(parents=True)
        pq.write_table(pa.table(columns), tmp_path / folder / "a")
    assert table_of(tmp_path, text=["id", "bag"], format="parquet").to_pydict() == {
        "ID": [str(10**15), str(2**60 + 1)],
        "x": [2.0, 0.1],
        "s": [[{"b": "c", "A": 0.5}], [{"b": None, "A": 1.0}]],
        "n": [7, -1],
        "bag": [[("a", 0.5)], [("3", 1.0)]],
        "hour": [12, 3],
        "at": ["12", "03"],
    }


def test_int96_timestamps_beyond_nanoseconds(tmp_path):
    table = pa.table({"until": [dt.datetime(9999, 12, 31)]})
    pq.write_table(table, tmp_path / "a", use_deprecated_int96_timestamps=True, store_schema=False)
    assert table_of(tmp_path, format="parquet") == table


def random_type(draw, depth=0):
    shape = draw.choice([*["leaf"] * 4, "list", "struct", "map"]) if depth < 2 else "leaf"
    if shape == "list":
        return pa.list_(random_type(draw, depth + 1))
    if shape == "struct":
        return pa.struct({key: random_type(draw, depth + 1) for key in draw.sample("xyz", 2)})
    if shape == "map":
        return pa.map_(draw.choice([INT, TEXT]), random_type(draw, depth + 1))
    numbers = [pa.int8(), INT, pa.float32(), FLOAT, pa.decimal128(20), pa.decimal128(30, 25)]
    times = [pa.date32(), pa.timestamp("us"), pa.timestamp("us", "UTC")]
    return draw.choice([pa.null(), BOOL, TEXT, *numbers, *times])


def test_merging_is_associative():
    draw, hints = random.Random(0), ColumnHints(frozenset(), frozenset({"a", "x"}))

    def merge(*schemas):
        return merge_schemas(schemas, hints)

    for _ in range(1500):
        a, b, c = (
            pa.schema({name: random_type(draw) for name in draw.sample("abc", draw.randrange(4))})
            for _ in range(3)
        )
        assert merge(merge(a, b), c) == merge(a, merge(b, c)) == merge(merge(a, b, c), b)


def test_the_header_is_the_first_widest_line_with_the_most_names(tmp_path):
    """As found by comparing every cell of every line."""
    draw = random.Random(0)
    cells = ["User ID", '"user-id"', '"la"bel', "STRASSE", "straße", "user", "label x", "1", ""]
    names = ["user_id", "label", "Straße"]
    for _ in range(300):
        text = [draw.choice(",;").join(draw.choices(cells, k=draw.randint(2, 4))) for _ in range(5)]
        (tmp_path / "a").write_text("\n".join(text))
        splits = [
            (at, layout._split_line(line, s, True)) for at, line in enumerate(text) for s in ",;"
        ]
        scores = [(len({*map(simplify, names)} & {*map(simplify, s)}), len(s)) for _, s in splits]
        found = layout.find_layout(
            f"{tmp_path}/a", Data(), ColumnRequest(dict.fromkeys(names, ""), "label")
        )
        if max(scores) >= (1, 2):
            assert (found.skip - 1, found.names) == splits[scores.index(max(scores))]
