"""The shipped GCS client, against a mock server on loopback."""

import gzip
import json

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from rigs.mock_gcs import OFFLINE, gcs_server
from rigs.store_checks import check_delta_table
from support import read_raw

from xdeepfm.configs.errors import JobError, UserError
from xdeepfm.configs.schema import Data
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.readers import delta, lines
from xdeepfm.pipelines.readers.files import list_files
from xdeepfm.pipelines.storage import File

URL = "gs://bucket/file"
USERS = [f"user_{number * 7919 % 1009}" for number in range(3000)]
CSV = "".join(f"{line}\n" for line in ["user,label", *(f"{user},1" for user in USERS)]).encode()


@pytest.fixture
def server(monkeypatch, tmp_path):
    for name, value in OFFLINE.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("gcsfs.retry.is_retriable", lambda error: False)
    with gcs_server(tmp_path) as server:
        monkeypatch.setitem(fsspec.config.conf, "gs", server.options)
        yield server


def read_users(server, name, stored, format="csv"):
    (server.folder / name).write_bytes(stored)
    server.encoded.add(name)
    runs = read_raw(f"gs://bucket/{name}", Data(format=format), ["user"])
    return [user for run in runs for user in run.columns["user"].to_pylist()]


def test_a_new_file_is_written_only_if_there_is_none(server):
    server.status = 412
    storage.create_new(URL, b"late")
    (path,) = server.paths
    assert "ifGenerationMatch=0" in path


def test_the_fingerprint_is_the_generation(server):
    (server.folder / "file").write_text("abc")
    assert list_files([URL], "k") == [File(URL, 3, "7")]


@pytest.mark.parametrize("status", [401, 403, 503])
def test_failures_are_explained(status, server):
    server.status = status
    kind, message = (JobError, "is out of reach") if status == 503 else (UserError, "No access to")
    for action in (storage.exists, storage.names, lambda url: storage.write_text(url, "")):
        with pytest.raises(kind, match=message):
            action(URL)


@pytest.mark.parametrize("transcodes", [False, True])
def test_an_object_with_a_content_encoding_is_read_whole(server, monkeypatch, transcodes):
    monkeypatch.setattr(lines, "FILE_SPLIT_BYTES", 1000)  # far below its stored size
    server.transcodes, once, parquet = transcodes, gzip.compress(CSV), pa.BufferOutputStream()
    pq.write_table(pa.table({"user": USERS}), parquet, row_group_size=500)
    assert read_users(server, "a.csv", once) == USERS
    assert read_users(server, "once.csv.gz", once) == USERS
    assert read_users(server, "twice.csv.gz", gzip.compress(once)) == USERS
    composed = gzip.compress(CSV[:999]) + gzip.compress(CSV[999:])
    assert read_users(server, "composed.csv", composed) == USERS
    assert read_users(server, "a.parquet", gzip.compress(parquet.getvalue()), "parquet") == USERS


@pytest.mark.parametrize("format", ["csv", "parquet"])
def test_a_cut_off_encoded_object_is_refused(server, format):
    with pytest.raises(UserError, match=f"Cannot read gs://bucket/cut.{format}.*ended before"):
        read_users(server, f"cut.{format}", gzip.compress(CSV)[:-200], format)


@pytest.mark.parametrize("scheme", ["gs", "gcs"])
def test_a_delta_table_is_reached_by_the_storage_options(server, scheme):
    check_delta_table(f"{scheme}://bucket/clicks", server.folder / "clicks", upload=False)


def test_deltalake_gets_a_credentials_file_and_no_raw_token(server, tmp_path):
    path = tmp_path / "user.json"
    path.write_text(json.dumps(dict.fromkeys(["refresh_token", "client_id", "client_secret"], "x")))
    server.options["token"] = str(path)
    assert delta.table_location("gcs://bucket/clicks") == (
        "gs://bucket/clicks",
        {
            "google_base_url": server.options["endpoint_url"],
            "google_application_credentials": str(path),
        },
    )
    server.options["token"] = {"refresh_token": "x", "client_id": "x", "client_secret": "x"}
    with pytest.raises(UserError, match=r"storage\.gs\.token"):
        delta.table_location("gs://bucket/clicks")
