"""What must hold on every store. Each check takes the URL of an empty folder."""

import json
import struct
import uuid
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from deltalake import write_deltalake

from xdeepfm.configs.errors import JobError, UserError
from xdeepfm.configs.schema import Data
from xdeepfm.pipelines import readers, storage
from xdeepfm.pipelines.artifacts import tensors
from xdeepfm.pipelines.readers.files import contains, list_files
from xdeepfm.pipelines.readers.records import ColumnRequest
from xdeepfm.pipelines.storage import ownership
from xdeepfm.pipelines.storage.lock import Lock


def listing(url, tmp_path):
    for path in ("dt=1/a.csv", "dt=10/b.csv", "dt=1/_temporary/c.csv", "dt=1_$folder$"):
        storage.write_text(f"{url}/logs/{path}", "one")
    files = list_files([f"{url}/logs/**/?.csv"], "k")
    assert [file.url for file in files] == [f"{url}/logs/dt=1/a.csv", f"{url}/logs/dt=10/b.csv"]
    assert list_files([f"{url}/logs/"], "k") == files
    assert list_files([files[0].url], "k") == list_files([f"{url}/logs/dt=1"], "k") == files[:1]
    assert [contains(f"{url}/logs/dt=1", file) for file in files] == [True, False]
    assert storage.names(f"{url}/logs/dt=1/") == ["_temporary", "a.csv"]
    storage.write_text(f"{url}/logs/_delta_log/0.json", "")
    with pytest.raises(UserError, match=f"{url}/logs is a Delta table"):
        list_files([f"{url}/logs/dt=1"], "k")


def files(url, tmp_path):
    table = pa.table({"number": range(1000)})
    with storage.create(f"{url}/f/draft") as file:
        pq.write_table(table, file)
    storage.write_text(f"{url}/f/table", "")
    assert storage.read_bytes(f"{url}/f/table") == b"" and storage.checksum(f"{url}/f/table") == 0
    storage.move(f"{url}/f/draft", f"{url}/f/table")
    assert storage.read_parquet(f"{url}/f/table") == table
    assert storage.names(f"{url}/f") == ["table"] and storage.names(f"{url}/f/table") == []
    ownership.remove(f"{url}/f", ownership.OwnedPaths("table", signature="PAR1"))
    storage.remove_file(f"{url}/f/table")
    assert not storage.exists(f"{url}/f")


def checkpoint(url, tmp_path):
    saved, loaded, local = torch.arange(1000.0), torch.zeros(1000), tmp_path / "checkpoint"
    tensors.write_tensors(str(local), [("table", tensors.TensorPart.whole(saved))], None)
    for file in local.iterdir():
        storage.upload(str(file), f"{url}/{file.name}")
    tensors.TensorReader(url).load([("table", tensors.TensorPart.whole(loaded))])
    assert torch.equal(loaded, saved)


def one_creator_wins(url, tmp_path):
    def wins(content):
        storage.create_new(f"{url}/new", content)
        return storage.read_bytes(f"{url}/new") == content

    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(wins, [b"%d" % number for number in range(8)])) == 1
    with Lock(url), pytest.raises(JobError, match="Another job is working"):
        Lock(url).acquire()
    with Lock(url) as lock:
        lock.check()


def a_pointer_is_always_whole(url, tmp_path):
    def promote():
        for number in range(20):
            storage.write_json(f"{url}/pointer", {"version": number})

    storage.write_json(f"{url}/pointer", {"version": 0})
    with ThreadPoolExecutor(2) as pool:
        writers = [pool.submit(promote) for _ in range(2)]
        while not all(writer.done() for writer in writers):
            assert storage.exists(f"{url}/pointer")
            assert "version" in storage.read_json(f"{url}/pointer")
    assert [writer.exception() for writer in writers] == [None, None]
    assert storage.names(url) == ["pointer"]


def _delete_second_row(folder):
    """Gives the table's largest file a deletion vector, which deltalake itself does not write."""
    log = folder / "_delta_log"
    actions = map(json.loads, (log / f"{0:020}.json").read_text().splitlines())
    added = max((each["add"] for each in actions if "add" in each), key=lambda add: add["size"])
    bitmap = struct.pack("<IQIIIHHIH", 1681511377, 1, 0, 12346, 1, 0, 0, 16, 1)
    content = struct.pack(f">BI{len(bitmap)}sI", 1, len(bitmap), bitmap, zlib.crc32(bitmap))
    (folder / f"deletion_vector_{uuid.UUID(int=0)}.bin").write_bytes(content)
    vector = {"storageType": "u", "pathOrInlineDv": "0" * 20, "offset": 1, "cardinality": 1}
    vector["sizeInBytes"] = len(bitmap)
    commit = [
        {"remove": added | {"deletionTimestamp": 1}},
        {"add": added | {"deletionVector": vector}},
    ]
    (log / f"{1:020}.json").write_text("\n".join(map(json.dumps, commit)))


def check_delta_table(url, folder, upload=True):
    """Writes a table in a local folder, copies it to the URL, and reads its live rows there."""
    rows = pa.table({"n": [1, 2, 3, 4], "day": ["a b", "a b", "a b", "c"]})
    vectors = {"delta.enableDeletionVectors": "true"}
    write_deltalake(folder, rows, partition_by=["day"], configuration=vectors)
    _delete_second_row(folder)
    for path in filter(Path.is_file, folder.rglob("*")) if upload else ():
        storage.upload(str(path), f"{url}/{path.relative_to(folder)}")
    data, wanted = Data(format="delta"), ColumnRequest({"n": "a test"}, "label")
    found = [
        number
        for file in readers.FORMATS["delta"].list_files([f"{url}/day=a b"], "k")
        for file_split in readers.file_splits(file, data)
        for run in readers.read(file_split, data, wanted)
        for number in run.columns["n"].to_pylist()
    ]
    assert found == [1, 3]


CHECKS = [listing, files, checkpoint, one_creator_wins, a_pointer_is_always_whole]
