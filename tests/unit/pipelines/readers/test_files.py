"""Which files a path, folder or glob stands for."""

import json
import os
import threading
import time

import deltalake
import pyarrow as pa
import pytest
from fsspec.implementations.local import LocalFileSystem

from xdeepfm.configs.errors import UserError
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.readers.files import MissingError, list_files
from xdeepfm.pipelines.storage import File

UUID = "0b1c2d3e-0000-4000-8000-123456789abc"


def make(folder, *paths):
    for path in paths:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text("x")


def listed(folder, pattern=""):
    files = list_files([f"{folder}/{pattern}"], "data.train")
    return [file.url.removeprefix(f"{folder}/") for file in files]


@pytest.mark.parametrize(
    "pattern, expected",
    [
        ("", "_k=1/d.csv a.csv dt=1/b.csv dt=1/h=2/c.csv dt=1/n.txt"),
        ("**", "_k=1/d.csv a.csv dt=1/b.csv dt=1/h=2/c.csv dt=1/n.txt"),
        ("**/*.csv", "_k=1/d.csv a.csv dt=1/b.csv dt=1/h=2/c.csv"),
        ("*/*.csv", "_k=1/d.csv dt=1/b.csv"),
        ("*/**", "_k=1/d.csv dt=1/b.csv dt=1/h=2/c.csv dt=1/n.txt"),
        ("dt=*", "dt=1/b.csv dt=1/h=2/c.csv dt=1/n.txt"),
        ("dt=?/h=[12]/", "dt=1/h=2/c.csv"),
        ("**/h=2/**/c.csv", "dt=1/h=2/c.csv"),
        ("_temporary", "_temporary/0/e.csv"),
        ("_temporary/*/*.csv", "_temporary/0/e.csv"),
        ("*/_temporary/*.csv", "dt=1/_temporary/f.csv"),
    ],
)
def test_hidden_output_is_read_only_where_it_is_named(pattern, expected, tmp_path):
    make(tmp_path, "a.csv", "dt=1/b.csv", "dt=1/n.txt", "dt=1/h=2/c.csv", "_k=1/d.csv")
    make(tmp_path, "_temporary/0/e.csv", "dt=1/_temporary/f.csv", ".spark-staging-1/dt=1/g.csv")
    make(tmp_path, "_SUCCESS", "dt=1_$folder$", "dt=1/h=2_$folder$", ".dt=1.crc", "__magic/h.csv")
    assert listed(tmp_path, pattern) == expected.split()


def test_a_local_fingerprint_is_the_time_of_modification(tmp_path):
    make(tmp_path, "real/a.csv")
    os.utime(tmp_path / "real/a.csv", (0, 1700000000.25))
    (tmp_path / "links").mkdir()
    (tmp_path / "links/a.csv").symlink_to(tmp_path / "real/a.csv")
    for folder in (tmp_path / "real", tmp_path / "links"):
        for pattern in (folder, f"file:{folder}", f"file://{folder}/*", folder / "a.csv"):
            assert list_files([str(pattern)], "k") == [File(f"{folder}/a.csv", 1, "1700000000.25")]


def test_what_is_missing_or_unfinished_is_named(tmp_path):
    make(tmp_path, "empty/_SUCCESS", "copying/a.csv", "copying/b.csv._COPYING_")
    for pattern, problem in {
        "absent": "does not exist",
        "absent/*": "matches no file",
        "empty": "holds no files",
        "emp*": "holds no files",
        "copying": "is unfinished: .*b.csv._COPYING_ is there",
    }.items():
        with pytest.raises(MissingError, match=problem):
            listed(tmp_path, pattern)


def test_a_link_to_a_folder_is_read_only_where_it_is_named(tmp_path):
    make(tmp_path, "day/a.csv")
    (tmp_path / "latest").symlink_to(tmp_path / "day")
    assert listed(tmp_path, "latest") == ["latest/a.csv"]
    assert listed(tmp_path, "**/*.csv") == ["day/a.csv"]
    with pytest.raises(UserError, match="latest is a link to a folder"):
        listed(tmp_path)


@pytest.mark.parametrize(
    "url, spelling",
    [
        ("dbfs:/mnt/x", "/dbfs/mnt/x"),
        ("hdfs:/x", "hdfs:///x"),
        ("s3:/bucket/x", "s3://bucket/x"),
        ("gs:/bucket/x", "gs://bucket/x"),
        ("s3n://bucket/x", "s3://bucket/x"),
        ("wasbs://c@a.blob.core.windows.net/x", "abfss://c@a.blob.core.windows.net/x"),
    ],
)
def test_hadoops_spellings_are_not_local_folders(url, spelling, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for action in (lambda: list_files([url], "k"), lambda: storage.write_text(url, "")):
        with pytest.raises(UserError, match=f"Write {spelling}") as raised:
            action()
        assert raised.value.status == 2
    assert not os.listdir()


@pytest.mark.parametrize("pattern", ["", "**/*.parquet", "t", "t/dt=1", "t/*/*.parquet", "link"])
def test_a_delta_table_is_refused(pattern, tmp_path):
    deltalake.write_deltalake(tmp_path / "t", pa.table({"dt": [1], "x": [2]}), partition_by="dt")
    if pattern == "link":
        (tmp_path / "link").symlink_to(tmp_path / "t/dt=1")
    message = f"data.train: {tmp_path}/t is a Delta table.* data.format=delta"
    with pytest.raises(UserError, match=message) as raised:
        listed(tmp_path, pattern)
    assert raised.value.status == 2 and not isinstance(raised.value, MissingError)


@pytest.mark.parametrize(
    "kind, log, folder",
    [
        ("an Iceberg", f"t/metadata/00001-{UUID}.metadata.json", "t/data/dt=1"),
        ("an Iceberg", "t/metadata/v2.metadata.json", "t/data"),
        ("a Hudi", "t/.hoodie/hoodie.properties", "t/2026/01"),
        ("a Hive ACID", "t/base_0000005/_orc_acid_version", "t/delta_0000006_0000006_0000"),
    ],
)
def test_other_tables_are_refused(kind, log, folder, tmp_path):
    make(tmp_path, log, f"{folder}/rows")
    for pattern in ("", "t", "t/**/rows", folder, f"{folder}/r*"):
        with pytest.raises(UserError, match=f"{tmp_path}/t is {kind} table.* data.format=table"):
            listed(tmp_path, pattern)


def test_what_only_lies_near_a_table_is_read(tmp_path):
    make(tmp_path, "t/_delta_log/0.json", "t/a.parquet", "t/_export/b.csv", "plain/c.csv")
    make(tmp_path, "metadata/my.metadata.json", "base_20260101/d.csv")
    assert listed(tmp_path, "**/*.csv") == ["base_20260101/d.csv", "plain/c.csv"]
    assert listed(tmp_path, "t/_export") == listed(tmp_path, "*/_export") == ["t/_export/b.csv"]
    assert listed(tmp_path, "t/a.parquet") == ["t/a.parquet"]


def test_databricks_markers_choose_the_files(tmp_path):
    replaced, kept, failed_task, unfinished, vacuumed = (
        f"part-0000{part}-tid-{write}-{UUID}-1-1-c000.parquet"
        for part, write in enumerate([11, 22, 22, 33, 44])
    )
    make(tmp_path, replaced, kept, failed_task, unfinished, vacuumed, "_started_22", "_started_33")
    (tmp_path / "_committed_11").write_text(json.dumps({"added": [replaced], "removed": []}))
    (tmp_path / "_committed_22").write_text(json.dumps({"added": [kept], "removed": [replaced]}))
    assert listed(tmp_path) == listed(tmp_path, "*.parquet") == [kept, vacuumed]
    (tmp_path / "_committed_33").write_text("{")
    with pytest.raises(UserError, match="_committed_33 cannot be read as Databricks"):
        listed(tmp_path)


def test_only_what_is_named_must_be_readable(tmp_path, monkeypatch):
    make(tmp_path, "mine/a.csv", "theirs/b.csv")
    info = LocalFileSystem.info

    def guarded(self, path, **options):
        if os.fspath(path) != str(tmp_path) and "/mine" not in os.fspath(path):
            raise PermissionError(13, "Permission denied", os.fspath(path))
        return info(self, path, **options)

    monkeypatch.setattr(LocalFileSystem, "info", guarded)
    assert listed(tmp_path, "mine") == listed(tmp_path, "mine/*.csv") == ["mine/a.csv"]
    with pytest.raises(UserError, match=r"data.train: no access to .*theirs"):
        listed(tmp_path)


@pytest.mark.parametrize("patterns", [["*/*.csv"], [str(number) for number in range(8)]])
def test_folders_are_listed_at_once(patterns, tmp_path, monkeypatch):
    make(tmp_path, *(f"{number}/a.csv" for number in range(8)))
    together, ls = threading.Barrier(8, timeout=20), LocalFileSystem.ls

    def waiting(self, path, **options):
        if path != str(tmp_path):
            together.wait()
        return ls(self, path, **options)

    monkeypatch.setattr(LocalFileSystem, "ls", waiting)
    assert len(list_files([f"{tmp_path}/{pattern}" for pattern in patterns], "k")) == 8


def test_only_folders_that_can_match_are_listed(tmp_path, monkeypatch):
    make(tmp_path, "2025-12/x/a.csv", "2026-01/x/b.csv", "2026-01/y/c.csv")
    seen, ls = [], LocalFileSystem.ls

    def recording(self, path, **options):
        seen.append(os.path.relpath(path, tmp_path))
        return ls(self, path, **options)

    monkeypatch.setattr(LocalFileSystem, "ls", recording)
    assert listed(tmp_path, "2026-*/x") == ["2026-01/x/b.csv"]
    assert seen == [".", "2026-01", "2026-01/x"]


def test_many_files_are_listed_quickly(tmp_path):
    make(tmp_path, *(f"dt={number % 50}/{number}.csv" for number in range(2000)))
    start = time.process_time()
    assert len(listed(tmp_path, "**/*.csv")) == 2000
    assert time.process_time() - start < 0.5
