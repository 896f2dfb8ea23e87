"""Azure Blob Storage, against Microsoft's emulator, Azurite."""

import base64
import os
import socket
import uuid

import fsspec
import numpy as np
import pytest
from azure.storage.blob import BlobServiceClient, generate_container_sas
from azure.storage.blob.aio import BlobClient
from rigs.store_checks import CHECKS, check_delta_table
from support import (
    command,
    environment,
    free_port,
    job_warnings,
    probabilities,
    program,
    running,
    wait_until,
)

from xdeepfm.configs.errors import JobError, UserError
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.readers.files import list_files
from xdeepfm.pipelines.storage import stores

KEY = base64.b64encode(b"not-a-real-secret").decode()
ROOT = "abfss://box@tester.dfs.core.windows.net"


def connection_string(port, key=KEY):
    endpoint = f"http://127.0.0.1:{port}/tester"
    return f"AccountName=tester;AccountKey={key};BlobEndpoint={endpoint}"


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("azurite"), free_port()
    words = [program("azurite-blob"), "--blobHost", "127.0.0.1", "--blobPort", port, "--silent"]
    words += ["--disableTelemetry", "--skipApiVersionCheck", "--inMemoryPersistence"]
    with running(words, folder / "log", environment(AZURITE_ACCOUNTS=f"tester:{KEY}"), folder):
        wait_until(lambda: "successfully listens" in (folder / "log").read_text(), 60)
        BlobServiceClient.from_connection_string(connection_string(port)).create_container("box")
        yield port


@pytest.fixture(autouse=True)
def options(port, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "abfs", {"connection_string": connection_string(port)})
    return fsspec.config.conf["abfs"]


@pytest.mark.parametrize("root", [ROOT, "az://box"])
@pytest.mark.parametrize("check", CHECKS)
def test_it_behaves_as_a_store(check, root, tmp_path):
    check(f"{root}/{uuid.uuid4().hex}", tmp_path)


@pytest.mark.parametrize(("root", "has_key"), [(ROOT, True), ("az://box", False)])
def test_a_delta_table_is_reached_by_the_storage_options(root, has_key, options, port, tmp_path):
    if not has_key:
        sas = generate_container_sas("tester", "box", KEY, permission="rwl", expiry="2099-01-01")
        endpoint = f"http://127.0.0.1:{port}/tester"
        options["connection_string"] = f"BlobEndpoint={endpoint};SharedAccessSignature={sas}"
    check_delta_table(f"{root}/{uuid.uuid4().hex}", tmp_path / "clicks")


def test_a_stamp_changes_with_the_content():
    fingerprints = set()
    for text in ("one", "two"):
        storage.write_text(f"{ROOT}/stamped", text)
        fingerprints.add(list_files([f"{ROOT}/stamped"], "k")[0].fingerprint)
    assert len(fingerprints) == 2


def test_an_upload_in_blocks_outlasts_its_twin(port, monkeypatch):
    client = BlobServiceClient.from_connection_string(connection_string(port))
    upload, twins = BlobClient.upload_blob, [client.get_blob_client("box", "large")]

    def twin_commits_first(request):
        if "comp=blocklist" in request.http_request.url and twins:
            twin = twins.pop()
            twin.stage_block("0" * 48, b"twin")
            twin.commit_block_list(["0" * 48])

    def in_blocks(self, *args, **options):
        self._config.max_single_put_size = self._config.max_block_size = 1000
        return upload(self, *args, raw_request_hook=twin_commits_first, **options)

    monkeypatch.setattr(BlobClient, "upload_blob", in_blocks)
    try:
        storage.write_text(f"{ROOT}/large", "x" * 3000)
    finally:
        type(stores.locate(ROOT)[0]).clear_instance_cache()
    assert not twins and storage.read_bytes(f"{ROOT}/large") == b"x" * 3000


def test_another_account_is_not_taken_for_this_one():
    with pytest.raises(UserError, match="its account is other, but the connection string is"):
        storage.exists("abfss://box@other.dfs.core.windows.net/file")


def test_failures_are_explained(port, options):
    actions = (storage.is_file, storage.names, storage.read_bytes, storage.open_file)
    options["connection_string"] = connection_string(port, "d3Jvbmc=")
    for action in (*actions, lambda url: storage.write_text(url, "")):
        with pytest.raises(UserError, match=f"No access to {ROOT}/file"):
            action(f"{ROOT}/file")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # and never listens
        options["connection_string"] = connection_string(closed.getsockname()[1])
        stores.locate(ROOT)[0].service_client._config.retry_policy.total_retries = 0
        for action in actions:
            with pytest.raises(JobError, match=f"{ROOT}/file is out of reach"):
                action(f"{ROOT}/file")


def test_a_whole_run(clicks, port, tmp_path):
    storage.upload(clicks.train, f"{ROOT}/raw/train.csv")
    env = environment(AZURE_STORAGE_CONNECTION_STRING=connection_string(port))
    places = [f"output={ROOT}/run", "dataset.url=az://box/dataset", f"data.train={ROOT}/raw/*.csv"]
    done = command("xdeepfm", "run", clicks.config, *places, env=env, cwd=tmp_path)
    assert job_warnings(done) == [] and not os.listdir(tmp_path)
    command("xdeepfm", "predict", f"{ROOT}/run", clicks.test, f"{ROOT}/p.csv", env=env)
    storage.move(f"{ROOT}/p.csv", str(tmp_path / "p.csv"))
    scores = probabilities(tmp_path / "p.csv")
    assert len(scores) == 603 and np.all((scores > 0) & (scores < 1)) and scores.std() > 0
