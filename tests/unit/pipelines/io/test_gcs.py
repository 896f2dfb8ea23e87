"""What gcsfs asks of GCS and makes of its replies, against a server that gives one answer."""

import http.server
import json
import threading

import fsspec
import gcsfs
import pytest

from xdeepfm.configs.errors import JobError, UserError
from xdeepfm.pipelines.io import gcs, storage
from xdeepfm.pipelines.io.readers.files import File, list_files

URL = "gs://bucket/file"


class Answer(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.paths.append(self.path)
        body = json.dumps(self.server.body).encode()
        self.send_response(self.server.status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET


@pytest.fixture
def server(monkeypatch):
    # The default class also asks for each bucket's kind, over gRPC.
    monkeypatch.setattr(gcs, "FileSystem", gcsfs.core.GCSFileSystem)
    monkeypatch.setattr("gcsfs.retry.is_retriable", lambda error: False)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Answer) as server:
        server.paths, server.body = [], {"error": {"message": "No."}}
        options = {"token": "anon", "endpoint_url": f"http://127.0.0.1:{server.server_port}"}
        monkeypatch.setitem(fsspec.config.conf, "gs", options)
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        yield server
        server.shutdown()


def test_a_new_file_is_written_only_if_there_is_none(server):
    server.status = 412
    storage.create_new(URL, b"late")
    (path,) = server.paths
    assert "ifGenerationMatch=0" in path


def test_the_stamp_is_the_generation(server):
    server.status, server.body = 200, {"name": "file", "size": "3", "generation": "7", "etag": "e"}
    assert list_files([URL], "k") == [File(URL, 3, "7")]


@pytest.mark.parametrize("status", [401, 403, 503])
def test_failures_are_explained(status, server):
    server.status = status
    kind, message = (JobError, "is out of reach") if status == 503 else (UserError, "No access to")
    for action in (storage.exists, storage.names, lambda url: storage.write_text(url, "")):
        with pytest.raises(kind, match=message):
            action(URL)
