"""Outages and refusals, from a real S3 server behind a relay that can fail."""

import contextlib
import hashlib
import os
import socket
import socketserver
import sys
import threading
import time
import zlib

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from rigs.s3 import KEYS, s3_server
from rigs.store_checks import CHECKS, check_delta_table
from support import command, environment, free_port

from xdeepfm.configs.errors import JobError, UserError
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts import tensors
from xdeepfm.pipelines.readers.files import list_files
from xdeepfm.pipelines.storage import File, s3, stores

URL = "s3://bucket/folder/file"
CONTENT = bytes(range(256)) * 2**15  # 8 MB, which is two of `open_file`'s reads
BUSY = b"HTTP/1.1 503 Service Unavailable\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"


class Relay(socketserver.ThreadingTCPServer):
    """Passes bytes to and from the store, except during an outage."""

    daemon_threads = True

    def __init__(self, store_port):
        super().__init__(("127.0.0.1", 0), Connection)
        self.store_port = store_port
        self.fault, self.seconds, self.bytes_left, self.since = None, 0, 0, None

    def fail(self, fault, seconds, after_bytes=0):
        """The fault is to `hang up`, be `busy` or be `silent`, once so many bytes are served."""
        self.fault, self.seconds, self.bytes_left = fault, seconds, after_bytes
        self.since = None if after_bytes else time.monotonic()

    def served(self, count):
        self.bytes_left -= count
        if self.fault and self.since is None and self.bytes_left <= 0:
            self.since = time.monotonic()

    def is_down(self):
        return self.since is not None and time.monotonic() - self.since < self.seconds


class Connection(socketserver.BaseRequestHandler):
    def handle(self):
        relay, client = self.server, self.request
        with (
            contextlib.suppress(OSError),
            socket.create_connection(("127.0.0.1", relay.store_port)) as store,
        ):
            threading.Thread(target=self.pass_replies, args=[store], daemon=True).start()
            while data := client.recv(2**16):
                if not relay.is_down():
                    store.sendall(data)
                elif relay.fault != "silent":
                    client.sendall(BUSY if relay.fault == "busy" else b"")
                    return

    def pass_replies(self, store):
        with contextlib.suppress(OSError):
            while (data := store.recv(2**16)) and not self.server.is_down():
                self.server.served(len(data))
                self.request.sendall(data)
            self.request.shutdown(socket.SHUT_RDWR)


@pytest.fixture(scope="module")
def store_port(tmp_path_factory):
    port = free_port()
    with s3_server(tmp_path_factory.mktemp("minio"), f"127.0.0.1:{port}"):
        yield port


@pytest.fixture
def relay(store_port, monkeypatch):
    """Points this process's S3 options at a new relay, and stores `CONTENT` at `URL`."""
    for name, value in KEYS.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setitem(fsspec.config.conf, "s3", {})
    monkeypatch.setattr(s3, "RETRY_SECONDS", 0.1)
    with Relay(store_port) as relay:
        threading.Thread(target=relay.serve_forever, args=[0.05]).start()
        try:
            relay.endpoint = f"http://127.0.0.1:{relay.server_address[1]}"
            storage.configure({"s3": {"endpoint_url": relay.endpoint}})
            with storage.create(URL) as file:
                file.write(CONTENT)
            yield relay
        finally:
            relay.shutdown()


def read_as_a_file(url):
    with storage.open_file(url) as file:
        return file.read(len(CONTENT))


def download(url, folder):
    filesystem, path = stores.locate(url)
    filesystem.get_file(path, str(folder / "copy"))
    return (folder / "copy").read_bytes()


def test_files_behave_as_local_ones(relay, tmp_path):
    table = pa.table({"number": range(1000)})
    for folder in ("s3://bucket/same", "s3a://bucket/alike", str(tmp_path)):
        storage.create_new(f"{folder}/lines", b"one\ntwo\n")
        storage.create_new(f"{folder}/lines", b"too late")
        storage.write_text(f"{folder}/empty", "")
        with storage.create(f"{folder}/table") as file:
            pq.write_table(table, file)
        assert storage.names(folder) == ["empty", "lines", "table"]
        assert storage.read_parquet(f"{folder}/table") == table
        assert storage.checksum(f"{folder}/lines") == zlib.crc32(b"one\ntwo\n")
        assert read_as_a_file(f"{folder}/empty") == b""
        with storage.open_file(f"{folder}/lines") as file:
            assert list(file) == [b"one\n", b"two\n"]
            file.seek(-4, os.SEEK_END)
            assert file.read() == b"two\n"
        assert not storage.exists(f"{folder}/absent") and storage.names(f"{folder}/absent") == []
        with pytest.raises(FileNotFoundError):
            storage.open_file(f"{folder}/absent")


@pytest.mark.parametrize("check", CHECKS)
def test_it_behaves_as_a_store(check, relay, tmp_path):
    check(f"s3://bucket/{check.__name__}", tmp_path)


def test_a_listed_file_is_as_stored_datasets_have_it(relay):
    expected = File(URL, len(CONTENT), f'"{hashlib.md5(CONTENT).hexdigest()}"')
    for pattern in (URL, "s3a://bucket/folder", "s3://bucket/fol*/*"):
        assert list_files([pattern], "k") == [expected]


@pytest.mark.parametrize("fault", ["hang up", "busy", "silent"])
def test_an_outage_is_ridden_out_with_one_warning(fault, relay, caplog):
    storage.configure({"s3": {"config_kwargs": {"read_timeout": 1}}})
    relay.fail(fault, 4)
    assert storage.exists(URL) and not relay.is_down()
    (warning,) = caplog.messages
    assert warning.startswith(f"Cannot reach {relay.endpoint}/bucket/folder/file, and will keep")


def test_a_write_is_ridden_out(relay, caplog):
    relay.fail("hang up", 4)
    storage.write_text("s3://bucket/late", "whole")
    assert storage.read_bytes("s3://bucket/late") == b"whole" and "keep trying" in caplog.text


@pytest.mark.parametrize("in_parts", [False, True])
@pytest.mark.parametrize("how", ["file", "bytes", "download"])
def test_an_outage_in_mid_read_is_ridden_out(how, in_parts, relay, tmp_path, caplog):
    if in_parts:  # as s3fs fetches a file over 50 MB
        storage.configure({"s3": {"default_block_size": 2**21}})
    read = {
        "file": read_as_a_file,
        "bytes": storage.read_bytes,
        "download": lambda url: download(url, tmp_path),
    }[how]
    relay.fail("hang up", 3, after_bytes=5_000_000)
    assert read(URL) == CONTENT
    assert "will keep trying" in caplog.text


def test_an_outage_while_a_checkpoint_loads_is_ridden_out(relay, tmp_path, caplog):
    saved, loaded = torch.arange(2.0**20), torch.zeros(2**20)
    tensors.write_tensors(str(tmp_path), [("table", tensors.TensorPart.whole(saved))], None)
    for file in tmp_path.iterdir():
        storage.upload(str(file), f"s3://bucket/checkpoint/{file.name}")
    reader = tensors.TensorReader("s3://bucket/checkpoint")
    relay.fail("hang up", 3, after_bytes=1_000_000)
    reader.load([("table", tensors.TensorPart.whole(loaded))])
    assert torch.equal(loaded, saved) and "will keep trying" in caplog.text


@pytest.mark.parametrize("fault", ["hang up", "busy", "silent"])
def test_a_long_outage_ends_the_job_on_time(fault, relay, monkeypatch):
    monkeypatch.setattr(s3, "OUTAGE_SECONDS", 1)
    storage.configure({"s3": {"config_kwargs": {"read_timeout": 1}}})
    with storage.open_file(URL) as file:
        relay.fail(fault, 60)
        for action in (storage.exists, storage.names, lambda _: file.read(1)):
            start = time.monotonic()
            with pytest.raises(JobError, match="has been out of reach for 1 seconds"):
                action(URL)
            assert 1 < time.monotonic() - start < 10


def test_a_refused_connection_is_not_taken_for_no(relay, monkeypatch):
    monkeypatch.setattr(s3, "OUTAGE_SECONDS", 1)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # and never listens
        storage.configure({"s3": {"endpoint_url": f"http://127.0.0.1:{closed.getsockname()[1]}"}})
        with pytest.raises(JobError, match="out of reach for 1 seconds: Could not connect"):
            storage.exists(URL)


def test_bad_credentials_are_refused_at_once(relay, caplog):
    storage.configure({"s3": {"key": "tester", "secret": "wrong"}})
    for action in (storage.exists, storage.names, storage.read_bytes, storage.open_file):
        with pytest.raises(UserError, match=f"No access to {URL}") as raised:
            action(URL)
        assert raised.value.status == 2
    with pytest.raises(UserError, match="No access to"):
        storage.write_text(URL, "")
    assert not caplog.messages


@pytest.mark.parametrize("unset", [["SECRET_ACCESS_KEY"], ["SECRET_ACCESS_KEY", "ACCESS_KEY_ID"]])
def test_missing_credentials_are_refused(unset, relay, monkeypatch, tmp_path):
    for name in unset:
        monkeypatch.delenv(f"AWS_{name}")
    monkeypatch.setenv("HOME", str(tmp_path))
    storage.configure({"s3": {"max_concurrency": 2}})  # a new client
    with pytest.raises(UserError, match=r"No access to .* credentials"):
        storage.exists(URL)


def test_a_delta_table_is_reached_by_a_profile(relay, monkeypatch, tmp_path):
    (tmp_path / "config").write_text(
        f"[profile ads]\nregion = us-east-1\nendpoint_url = {relay.endpoint}\n"
        + "".join(f"{name.lower()} = {value}\n" for name, value in KEYS.items())
    )
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another account's")
    storage.configure({"s3": {"profile": "ads"}})
    check_delta_table("s3a://bucket/clicks", tmp_path / "clicks")
    storage.configure({"s3": {"profile": "misspelt"}})
    with pytest.raises(UserError, match=r"No access to .*misspelt"):
        storage.exists(URL)


def test_the_users_own_retries_replace_the_wait(relay, caplog):
    storage.configure({"s3": {"config_kwargs": {"retries": {"total_max_attempts": 1}}}})
    relay.fail("busy", 60)
    with pytest.raises(JobError, match=f"{URL} is out of reach"):
        storage.exists(URL)
    assert not caplog.messages


def test_fsspecs_variables_set_the_retries_too(relay):
    env = environment(
        FSSPEC_S3_ENDPOINT_URL=relay.endpoint,
        FSSPEC_S3='{"config_kwargs": {"retries": {"total_max_attempts": 1}}}',
    )
    relay.fail("busy", 60)
    script = "import sys; from xdeepfm.jobs.cli import main; sys.exit(main())"
    done = command(sys.executable, "-c", script, "versions", "s3://bucket/ads", env=env, status=1)
    assert "is out of reach" in done.stderr and "keep trying" not in done.stderr


def test_other_code_keeps_s3fss_own_retries(relay, caplog):
    theirs = fsspec.filesystem("s3", use_listings_cache=False)
    assert theirs is not stores.locate(URL)[0] and theirs.config_kwargs == {}
    relay.fail("busy", 60)
    with pytest.raises(OSError, match="Service Unavailable"):
        theirs.info(URL)
    assert not caplog.messages


def test_a_local_error_is_left_as_it_is(tmp_path):
    with pytest.raises(PermissionError), stores.accessing(str(tmp_path)):
        raise PermissionError
