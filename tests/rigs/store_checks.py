"""What must hold on every store. Each check takes the URL of an empty folder."""

from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from xdeepfm.configs.errors import JobError, UserError
from xdeepfm.pipelines.artifacts import tensors
from xdeepfm.pipelines.io import ownership, storage
from xdeepfm.pipelines.io.lock import Lock
from xdeepfm.pipelines.io.readers.files import contains, list_files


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
    ownership.remove(f"{url}/f", ownership.Layout({"table": "PAR1"}))
    storage.remove_file(f"{url}/f/table")
    assert not storage.exists(f"{url}/f")


def checkpoint(url, tmp_path):
    saved, loaded, local = torch.arange(1000.0), torch.zeros(1000), tmp_path / "checkpoint"
    tensors.write_tensors(str(local), [("table", tensors.Part.whole(saved))], None)
    for file in local.iterdir():
        storage.upload(str(file), f"{url}/{file.name}")
    tensors.TensorReader(url).load([("table", tensors.Part.whole(loaded))])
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


CHECKS = [listing, files, checkpoint, one_creator_wins, a_pointer_is_always_whole]
