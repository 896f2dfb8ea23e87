"""Files as other tools write them."""

import bz2
import gzip
import io
import lzma
import tarfile
import uuid
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import read_raw

from xdeepfm import UserError
from xdeepfm.configs.schema import Data, Feature
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.readers import typed_rows
from xdeepfm.pipelines.readers.in_memory import columns_of
from xdeepfm.pipelines.readers.records import FileSplit
from xdeepfm.pipelines.readers.schemas import ColumnHints

ID = uuid.UUID(int=0xAB << 120 | 255)


def values_of(parsed):
    return [None if at < 0 else parsed.text.values[at].as_py() for at in parsed.text.index]


def column_of(path, name, **options):
    runs = read_raw(path, Data(**options), [name])
    assert not any(run.problems for run in runs)
    return [cell for run in runs for cell in run.columns[name].to_pylist()]


def test_sparks_default_csv(tmp_path):
    titles = [
        '"55\\" wide, black"',
        '"the \\"best\\""',
        '"\\",\\\\"',
        "C:\\x",
        '"C:\\"',
        '"a\\""b"',
    ]
    for site in "ab":
        (tmp_path / f"site={site}").mkdir()
        lines = ["label,title,n", *(f"1,{title},\\N" for title in titles)]
        (tmp_path / f"site={site}/part-0.csv").write_text("\n".join(lines))
    expected = ['55" wide, black', 'the "best"', '",\\', "C:\\x", "C:\\", 'a\\"b']
    assert column_of(tmp_path, "title") == expected * 2
    assert column_of(tmp_path, "site") == ["a"] * 6 + ["b"] * 6
    assert set(column_of(tmp_path, "n")) == {"\\N"}


@pytest.mark.parametrize(
    ("format", "text"), [("csv", "label\n1\n"), ("jsonl", '{"label": 1}'), ("libffm", "1 0:1:1")]
)
def test_folders_are_columns_in_every_format(tmp_path, format, text):
    (tmp_path / "site=a%20b").mkdir()
    (path := tmp_path / "site=a%20b/part").write_text(text)
    assert column_of(tmp_path, "site", format=format) == ["a b"]
    assert (
        "site"
        in typed_rows.TypedReader(FileSplit(str(path)), Data(format), ColumnHints())
        .inspect()
        .schema.names
    )


@pytest.mark.parametrize(
    "text",
    [
        "label::x\n1::a b\n0::c\n",
        "label\x01x\n1\x01a b\n0\x01c\n",
        '"label" "x"\n1 "a b"\n0 "c"\n',
        'A label report\n  label     x\n      1  "a b" \n      0 \tc\n',
    ],
)
def test_other_tools_separators(tmp_path, text):
    (tmp_path / "a").write_text(text)
    (run,) = read_raw(tmp_path / "a", Data(), ["label", "x"])
    assert {name: cells.to_pylist() for name, cells in run.columns.items()} == {
        "label": ["1", "0"],
        "x": ["a b", "c"],
    }


def zipped(content, *names):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            archive.writestr(name, content)
    return file.getvalue()


def tarred(content):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w:gz") as archive:
        (member := tarfile.TarInfo("a.csv")).size = len(content)
        archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


CODECS = {
    "gz": gzip.compress,
    "BZ2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda content: pa.compress(content, "zstd", asbytes=True),
    "lz4": lambda content: pa.compress(content, "lz4", asbytes=True),
    "zip": lambda content: zipped(content, "a.csv", "__MACOSX/._a.csv"),
}


@pytest.mark.parametrize("suffix", CODECS)
def test_a_compressed_file_is_read_whole_or_refused(tmp_path, suffix):
    numbers = [str(n * n) for n in range(50_000)]
    content = CODECS[suffix]("\n".join(["x", *numbers]).encode())
    (path := tmp_path / f"a.csv.{suffix}").write_bytes(content)
    assert column_of(path, "x") == numbers
    path.write_bytes(content[:-50])
    with pytest.raises(UserError, match="Cannot read"):
        column_of(path, "x")


@pytest.mark.parametrize(
    ("name", "content", "format", "what"),
    [
        ("a.json", b'[{"x": 1}, {"x": 2}]', "jsonl", "one JSON array"),
        ("a.json", b'[\n  {\n    "x": 1\n  }\n]', "jsonl", "one JSON array"),
        ("a.json", b'{"x":{"0":1,"1":2}}', "csv", "one JSON object of columns"),
        ("a.zip", zipped(b"x\n1", "a.csv", "b.csv"), "csv", "zip archive of 2 files"),
        ("a.tar.gz", tarred(b"x\n1"), "csv", "tar archive"),
        ("a.xlsx", zipped(b"x", "[Content_Types].xml"), "csv", "Excel"),
        ("a.csv", gzip.compress(b"x\n1"), "csv", "compressed with gzip"),
        ("a.vw", b"1 |user u1 |item i2:0.5\n-1 2 'tag|user u2\n", "csv", "Vowpal Wabbit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_of_another_kind_is_named(tmp_path, name, content, format, what):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=what):
        read_raw(tmp_path / name, Data(format), ["x"])


@pytest.mark.parametrize(("format", "row"), [("libffm", "1:7:1 2:9:3"), ("libsvm", "7:1 9:3")])
def test_sparse_rows_need_no_label(tmp_path, format, row):
    (tmp_path / "a").write_text(f"1 {row}\n{row}\nqid:4 {row}\n")
    assert column_of(tmp_path / "a", "1", format=format) == [[("7", "1")]] * 3
    assert column_of(tmp_path / "a", "label", format=format) == ["1", None, None]


def test_uuids_and_structs_within_structs(tmp_path):
    table = pa.table({"user": pa.array([ID.bytes], pa.uuid()), "a": [{"b": {"c": "x"}}]})
    pq.write_table(table, tmp_path / "a.parquet")
    (run,) = read_raw(tmp_path / "a.parquet", Data("parquet"), ["user", "a.b.c"])
    parsed = Encoder({"user": Feature(), "a.b.c": Feature()}).parse(run, Data())
    assert [values_of(cells) for cells in parsed.values()] == [[str(ID)], ["x"]]
    for rows in (table, table.to_pylist(), table.select(["a"]).to_pandas()):
        assert columns_of(rows, "", ["a.b.c"]).convert("a.b.c", {}).to_pylist() == ["x"]
