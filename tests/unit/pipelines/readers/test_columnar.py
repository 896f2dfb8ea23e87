"""Parquet, ORC and Delta as the features read them, and what any reader makes of a failure."""

import datetime as dt
import errno
import io
import json
import pickle
import struct
import sys
import zlib

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.orc
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake

from xdeepfm.configs.errors import JobError, UserError
from xdeepfm.configs.schema import Data
from xdeepfm.pipelines import readers, storage
from xdeepfm.pipelines.readers import columnar, delta, lines, typed_rows
from xdeepfm.pipelines.readers.files import MissingError
from xdeepfm.pipelines.readers.records import ColumnRequest, FileSplit
from xdeepfm.pipelines.readers.schemas import ColumnHints

WRITERS = {
    "parquet": lambda table, path: pq.write_table(table, path, store_schema=False),
    "orc": lambda table, path: pyarrow.orc.write_table(
        table, path, compression="zstd", dictionary_key_size_threshold=1.0
    ),
    "delta": lambda table, path: write_deltalake(path, table),
}


def splits_of(url, format):
    files = pickle.loads(pickle.dumps(readers.list_files([str(url)], "data.train", format)))
    file_splits = [
        file_split
        for file in files
        for file_split in readers.file_splits(file, Data(format=format))
    ]
    assert len(set(files)) == len(files) and len(set(file_splits)) == len(file_splits)
    return pickle.loads(pickle.dumps(file_splits))


def batches_of(url, format, names, size=0):
    wanted = ColumnRequest(dict.fromkeys(names, "a test"), "label")
    for file_split in splits_of(url, format):
        yield from readers.read(file_split, Data(format=format), wanted, size)


def rows_of(url, format, names, size=0):
    return [
        row
        for run in batches_of(url, format, names, size)
        for row in zip(*(run.columns[name].to_pylist() for name in names), strict=True)
    ]


def counted(url, format):
    data, hints = Data(format=format), ColumnHints()
    return sum(
        typed_rows.TypedReader(file_split, data, hints).inspect().rows
        for file_split in splits_of(url, format)
    )


@pytest.mark.parametrize("format", ["parquet", "orc"])
def test_folders_members_and_lists(tmp_path, format):
    table = pa.table({"Label": [1, 0], "geo": [{"city": "Oslo"}, None], "a.b": [[1, 2], None]})
    for day in ("a%2Fb", "__HIVE_DEFAULT_PARTITION__"):
        (tmp_path / f"day={day}").mkdir()
        WRITERS[format](table, tmp_path / f"day={day}/part")
    assert rows_of(tmp_path, format, ["label", "geo.city", "a.b", "day"]) == [
        (1, "Oslo", [1, 2], None),
        (0, None, None, None),
        (1, "Oslo", [1, 2], "a/b"),
        (0, None, None, "a/b"),
    ]
    assert rows_of(tmp_path, format, ["day"]) == [(None,), (None,), ("a/b",), ("a/b",)]
    assert readers.recognise(str(tmp_path / "day=a%2Fb/part"), "utf-8") == format
    with pytest.raises(UserError, match=r"no column 'geo\.town'"):
        rows_of(tmp_path, format, ["geo.town"])


@pytest.mark.parametrize("format", ["parquet", "orc"])
def test_splits_in_a_store_hold_each_row_once(tmp_path, monkeypatch, format):
    monkeypatch.setattr(lines, "FILE_SPLIT_BYTES", 30_000)
    monkeypatch.setattr(columnar, "SMALL_FILE", 0)
    ids = np.random.default_rng(0).integers(2**62, size=20_000).tolist()
    url = f"memory://{tmp_path.name}/a"
    with fsspec.open(url, "wb") as file:
        if format == "orc":
            pyarrow.orc.write_table(pa.table({"id": ids}), file, stripe_size=10_000)
        else:
            pq.write_table(pa.table({"id": ids}), file, row_group_size=1500)
    assert len(splits_of(url, format)) > 3
    assert rows_of(url, format, ["id"]) == [(each,) for each in ids]
    assert counted(url, format) == len(ids)


@pytest.mark.parametrize("format", ["parquet", "orc"])
def test_a_file_with_no_rows(tmp_path, format):
    WRITERS[format](pa.table({"id": pa.array([], pa.int64())}), tmp_path / "a")
    assert rows_of(tmp_path / "a", format, ["id"]) == []
    assert counted(tmp_path / "a", format) == 0


@pytest.mark.parametrize("format", WRITERS)
@pytest.mark.parametrize("kind", ["lists", "text"])
def test_runs_are_sized_by_decoded_bytes(tmp_path, format, kind):
    """Short rows, then 32 MB of a few long values, which take little room in the file."""
    long = [[n] * 500 if kind == "lists" else f"{n:04}" * 1000 for n in range(20)]
    values = pa.array([long[0][:1], *long])
    places = np.append(np.zeros(5000, int), 1 + np.arange(8000) % 20)
    WRITERS[format](pa.table({"history": values.take(places)}), tmp_path / "a")
    size, done, before = 2**20, 0, pa.total_allocated_bytes()
    for number, run in enumerate(batches_of(tmp_path / "a", format, ["history"], size)):
        assert pa.total_allocated_bytes() - before < 14 * size
        assert run.columns["history"].nbytes <= 1.5 * size and number < 64
        assert run.columns["history"].to_pylist()[-1] == values[places[done + len(run) - 1]].as_py()
        done += len(run)
    assert done == len(places)


def test_a_dictionary_column_counts_as_its_text(tmp_path):
    column = pa.DictionaryArray.from_arrays(np.zeros(4000, np.int32), ["x" * 4000])
    pq.write_table(pa.table({"text": column}), tmp_path / "a")
    runs = list(batches_of(tmp_path / "a", "parquet", ["text"], 2**20))
    assert sum(map(len, runs)) == 4000 and max(map(len, runs)) < 400


@pytest.mark.parametrize("format", ["csv", "parquet", "orc"])
@pytest.mark.parametrize("good_reads", [0, 1, 2])
@pytest.mark.parametrize(
    ("error", "status"),
    [
        (OSError(errno.EIO, "Input/output error"), 1),
        (OSError(errno.ESTALE, "Stale file handle"), 1),
        (ConnectionResetError("reset"), 1),
        (TimeoutError("timed out"), 1),
        (JobError("out of reach"), 1),
        (PermissionError(errno.EACCES, "Permission denied"), 2),
    ],
)
def test_only_a_passing_failure_is_a_job_error(monkeypatch, format, good_reads, error, status):
    table, content = (
        pa.table({"id": np.random.default_rng(0).random(40_000)}),
        pa.BufferOutputStream(),
    )
    WRITERS.get(format, pa.csv.write_csv)(table, content)
    left = iter(range(min(good_reads, 1) if format == "parquet" else good_reads))

    class Failing(io.BytesIO):
        def read(self, size=-1):
            if next(left, None) is None:
                raise error
            return super().read(size)

        def readinto(self, buffer):
            content = self.read(len(buffer))
            buffer[: len(content)] = content
            return len(content)

        read1, readinto1 = read, readinto

    monkeypatch.setattr(columnar, "SMALL_FILE", 0)
    for opener in ("open_file", "open_ranges"):
        monkeypatch.setattr(storage, opener, lambda _: Failing(content.getvalue()))
    with pytest.raises(UserError, match=error.args[-1]) as raised:
        list(
            readers.read(
                FileSplit("a"), Data(format=format), ColumnRequest({"id": "a test"}, "label")
            )
        )
    assert raised.value.status == status


@pytest.mark.parametrize("format", ["csv", "parquet", "orc"])
@pytest.mark.parametrize("content", [None, b"PAR1 and nothing more"])
def test_a_missing_or_damaged_file_is_the_users_to_mend(tmp_path, format, content):
    if content:
        (tmp_path / "a.gz").write_bytes(content)
    with pytest.raises(UserError, match=r"Cannot read .*a\.gz") as raised:
        list(
            readers.read(
                FileSplit(f"{tmp_path}/a.gz"), Data(format=format), ColumnRequest({}, "label")
            )
        )
    assert raised.value.status == 2


def commit(root, version, *actions):
    (root / "_delta_log").mkdir(parents=True, exist_ok=True)
    (root / f"_delta_log/{version:020}.json").write_text("\n".join(map(json.dumps, actions)))


def creation(fields, features=(), partitions=(), **configuration):
    protocol = {"minReaderVersion": 3, "minWriterVersion": 7}
    protocol |= dict.fromkeys(["readerFeatures", "writerFeatures"], features)
    metadata = {
        "id": "00000000-0000-0000-0000-000000000001",
        "format": {"provider": "parquet", "options": {}},
        "schemaString": json.dumps({"type": "struct", "fields": fields}),
        "partitionColumns": partitions,
        "configuration": {f"delta.columnMapping.{k}": v for k, v in configuration.items()},
    }
    return {"protocol": protocol}, {"metaData": metadata}


def column(name, kind, number=None):
    mapping = {"delta.columnMapping.id": number, "delta.columnMapping.physicalName": f"c{number}"}
    return {"name": name, "type": kind, "nullable": True, "metadata": mapping if number else {}}


def addition(path, in_log=None, **more):
    action = {"path": in_log or path.name, "size": path.stat().st_size, "partitionValues": {}}
    action["stats"] = json.dumps({"numRecords": pq.read_metadata(path).num_rows})
    return {"add": {**action, "modificationTime": 1, "dataChange": True, **more}}


def deletion_vector(path, rows):
    """A file with one Roaring bitmap of one array, as Delta's protocol lays it out."""
    bitmap = struct.pack("<IQI", 1681511377, 1, 0)
    bitmap += struct.pack(f"<IIHHI{len(rows)}H", 12346, 1, 0, len(rows) - 1, 16, *rows)
    path.write_bytes(struct.pack(f">BI{len(bitmap)}sI", 1, len(bitmap), bitmap, zlib.crc32(bitmap)))
    place = {"storageType": "p", "pathOrInlineDv": path.as_uri(), "offset": 1}
    return {**place, "sizeInBytes": len(bitmap), "cardinality": len(rows)}


def test_delta_gives_the_latest_snapshot_in_its_latest_columns(tmp_path):
    write_deltalake(tmp_path, pa.table({"id": [1, 2], "geo": [{"city": "a"}, None]}))
    write_deltalake(tmp_path, pa.table({"id": [3], "geo": [{"city": "b"}]}), mode="overwrite")
    DeltaTable(tmp_path).create_checkpoint()
    wider = pa.table({"id": [4], "geo": [{"city": "c", "zip": 7}], "price": [0.5]})
    write_deltalake(tmp_path, wider, mode="append", schema_mode="merge")
    names = ["id", "geo.city", "geo.zip", "price"]
    assert sorted(rows_of(tmp_path, "delta", names)) == [(3, "b", None, None), (4, "c", 7, 0.5)]
    assert readers.FORMATS["delta"].column_names(str(tmp_path), Data(), False) == names


def test_a_delta_url_selects_partitions_by_value(tmp_path):
    root, first, second = tmp_path / "a=b c", dt.date(2026, 3, 30), dt.date(2026, 3, 31)
    rows = {"day": [first, second, second, None], "hour": [3, 3, 4, 3], "site": ["a/ %b", *"ccc"]}
    write_deltalake(root, pa.table({"id": [1, 2, 3, 4], **rows}), partition_by=list(rows))
    for selection, expected in {
        "day=2026-03-31/": [(2, second), (3, second)],
        "hour=03/day=2026-03-31": [(2, second)],
        "day=__HIVE_DEFAULT_PARTITION__": [(4, None)],
        "site=a%2F %25b": [(1, first)],
    }.items():
        assert readers.is_delta(f"{root}/{selection}")
        assert sorted(rows_of(f"{root}/{selection}", "delta", ["id", "day"])) == expected
    assert rows_of(f"{root}/hour=4", "delta", ["site"]) == [("c",)]
    assert readers.is_delta(str(root))
    assert not any(map(readers.is_delta, [str(tmp_path), f"{tmp_path}/x=1", "x=1", f"{root}/x"]))
    for url, kind, message in [
        (f"{root}/day=2026-04-01", MissingError, "matches no partition"),
        (f"{tmp_path}/absent/day=2026-04-01", MissingError, "does not exist"),
        (f"{root}/id=1", UserError, "'id' is not a partition column"),
        (f"{root}/hour=noon", UserError, "hour has the type int64"),
        (tmp_path, UserError, "not a Delta table"),
    ]:
        with pytest.raises(UserError, match=message) as raised:
            splits_of(url, "delta")
        assert raised.type is kind


def test_deletion_vectors_apply_across_splits_and_change_the_fingerprint(tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "FILE_SPLIT_BYTES", 8000)
    root = tmp_path / "my table"
    root.mkdir()
    part = root / "a %20b.parquet"
    pq.write_table(pa.table({"id": range(5000)}), part, row_group_size=700)
    added = addition(part, "a%20%2520b.parquet")
    commit(root, 0, *creation([column("id", "long")], ["deletionVectors"]), added)
    fingerprints = {readers.list_files([str(root)], "", "delta")[0].fingerprint for _ in range(2)}
    for version, deleted in enumerate([[0, 699, 700, 2222], [1, 699, 700, 2222], [7, 4999]], 1):
        removed = {"remove": {**added["add"], "deletionTimestamp": 1}}
        vector = deletion_vector(tmp_path / f"{version}.bin", deleted)
        added = {"add": {**added["add"], "deletionVector": vector}}
        commit(root, version, removed, added)
        live = [(n,) for n in range(5000) if n not in deleted]
        assert rows_of(root, "delta", ["id"], size=1000) == live
        assert counted(root, "delta") == len(live)
        fingerprints.add(readers.list_files([str(root)], "", "delta")[0].fingerprint)
    assert len(splits_of(root, "delta")) > 3 and len(fingerprints) == 4
    with pytest.raises(TypeError, match="part of a table"):
        next(
            readers.read(splits_of(root, "delta")[0], Data(format="parquet"), ColumnRequest({}, ""))
        )


@pytest.mark.parametrize("mode", ["name", "id"])
def test_column_mapping_at_any_depth(tmp_path, mode):
    def stored(number, kind):
        name = f"c{number}" if mode == "name" else f"other{number}"
        return pa.field(name, kind, metadata={"PARQUET:field_id": str(number)})

    def members(*fields):
        return {"type": "struct", "fields": fields}

    item = pa.struct([stored(4, pa.int64()), stored(5, pa.string())])
    schema = pa.schema([stored(1, pa.int64()), stored(2, pa.int64()), stored(3, pa.list_(item))])
    pq.write_table(pa.table([[1, 2], [8, 9], [[(7, "x"), None], None]], schema), tmp_path / "a")
    shown = members(column("title", "string", 5), column("item", "long", 4))
    fields = [
        column("id", "long", 1),
        column("c2", "long", 6),  # the file's second column was dropped, and this one added
        column("slate", {"type": "array", "elementType": shown, "containsNull": True}, 3),
        column("day", "integer", 7),
    ]
    created = creation(fields, ["columnMapping"], ["day"], mode=mode, maxColumnId="7")
    commit(tmp_path, 0, *created, addition(tmp_path / "a", partitionValues={"c7": "31"}))
    assert rows_of(f"{tmp_path}/day=31", "delta", ["id", "c2", "slate", "day"]) == [
        (1, None, [{"title": "x", "item": 7}, None], 31),
        (2, None, None, 31),
    ]
    assert (
        len({readers.list_files([str(tmp_path)], "", "delta")[0].fingerprint for _ in range(5)})
        == 1
    )


@pytest.mark.parametrize(("feature", "kind"), [("timeMachine", "long"), ("variantType", "variant")])
def test_an_unknown_reader_feature_is_refused_by_name(tmp_path, feature, kind):
    commit(tmp_path, 0, *creation([column("id", kind)], [feature]))
    with pytest.raises(UserError, match=feature) as raised:
        splits_of(tmp_path, "delta")
    assert raised.value.status == 2


def test_a_damaged_log_and_a_missing_package(tmp_path, monkeypatch):
    commit(tmp_path, 0, "not an action")
    with pytest.raises(UserError, match="Cannot read") as raised:
        splits_of(tmp_path, "delta")
    assert raised.value.status == 2
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(JobError, match="delta extra"):
        splits_of(tmp_path, "delta")


def test_deltalake_gets_our_s3_options(monkeypatch):
    ours = {"endpoint_url": "http://127.0.0.1:9", "key": "k", "secret": "s"}
    monkeypatch.setitem(fsspec.config.conf, "s3", {**ours, "client_kwargs": {"region_name": "r"}})
    assert delta.table_location("s3://bucket/clicks")[1] == {
        "aws_endpoint_url": "http://127.0.0.1:9",
        "aws_access_key_id": "k",
        "aws_secret_access_key": "s",
        "aws_region": "r",
        "aws_allow_http": "true",
    }
