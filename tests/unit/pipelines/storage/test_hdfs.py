"""HDFS, against a mock: no server is packaged."""

import errno
import os

import pytest
from rigs.mock_hdfs import Cluster
from rigs.store_checks import CHECKS

from xdeepfm.configs.errors import JobError, UserError
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.readers.files import contains, list_files
from xdeepfm.pipelines.storage import hdfs

URL = "hdfs://nn2:8020/ads"
FILE = f"{URL}/file"


@pytest.fixture(autouse=True)
def cluster(tmp_path, monkeypatch):
    cluster = Cluster(tmp_path)
    monkeypatch.setattr("pyarrow.fs.HadoopFileSystem", cluster.connect)
    yield cluster
    hdfs.FileSystem.clear_instance_cache()


def in_the_gap(cluster, action):
    """Acts once, when a writer has deleted `FILE` and is about to rename its own."""

    def before(request, path):
        if request == "rename" and not os.path.exists(f"{cluster.folder}/nn2-8020/ads/file"):
            cluster.before = lambda *_: None
            action()

    cluster.before = before


@pytest.mark.parametrize("check", CHECKS)
def test_it_behaves_as_a_store(check, tmp_path):
    check(URL, tmp_path)


def test_name_nodes_are_told_apart(tmp_path):
    other = "hdfs://nn1:8020/ads"
    storage.write_text(FILE, "rows")
    (file,) = list_files([URL], "k")
    assert contains(URL, file) and contains("hdfs:///ads", file) and not contains(other, file)
    os.utime(tmp_path / "nn2-8020/ads/file", (0, 0))
    assert list_files([URL], "k")[0].fingerprint != file.fingerprint
    storage.move(FILE, f"{other}/file")
    assert storage.read_bytes(f"{other}/file") == b"rows" and not storage.exists(FILE)


def test_a_file_is_whole_between_any_two_requests(cluster):
    storage.write_text(FILE, "old")
    seen = []

    def look(*_):
        cluster.before = lambda *_: None
        assert "file" in storage.names(URL) and storage.size(FILE) == 3
        storage.create_new(FILE, b"bad")
        seen.append(storage.read_bytes(FILE))
        cluster.before = look

    cluster.before = look
    storage.write_text(FILE, "new")
    assert set(seen) == {b"old", b"new"}


def test_a_writer_that_is_killed_in_the_gap_loses_nothing(cluster):
    def kill():
        raise SystemExit

    storage.write_text(FILE, "old")
    in_the_gap(cluster, kill)
    with pytest.raises(SystemExit):
        storage.write_text(FILE, "new")
    assert storage.read_bytes(FILE) == b"new" and storage.names(URL) == ["file"]
    storage.remove_file(FILE)
    assert storage.names(URL) == []


def test_a_tasks_twin_may_write_in_the_gap(cluster):
    storage.write_text(FILE, "old")
    in_the_gap(cluster, lambda: storage.write_text(FILE, "twin"))
    storage.write_text(FILE, "new")
    assert storage.read_bytes(FILE) == b"new" and storage.names(URL) == ["file"]


def test_a_slow_rival_cannot_take_a_lease_during_its_heartbeat(cluster, monkeypatch):
    def rival():
        monkeypatch.setattr(hdfs.FileSystem, "exists", lambda *_: False)  # it looked long ago
        storage.create_new(FILE, b"rival")
        assert storage.read_bytes(FILE) == b"beat"

    storage.create_new(FILE, b"holder")
    in_the_gap(cluster, rival)
    storage.write_text(FILE, "beat")
    assert storage.read_bytes(FILE) == b"beat"


@pytest.mark.parametrize(
    "number, kind, message",
    [(errno.EACCES, UserError, "No access to"), (255, JobError, "is out of reach")],
)
def test_a_failure_is_not_taken_for_no(number, kind, message, cluster):
    cluster.errno = number
    for action in (storage.exists, storage.names, storage.read_bytes, storage.remove_file):
        with pytest.raises(kind, match=message):
            action(FILE)
    with pytest.raises(kind, match=message):
        storage.write_text(FILE, "")
