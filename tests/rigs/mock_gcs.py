"""Serves a folder as a GCS bucket on loopback: to gcsfs in JSON, and to deltalake in XML."""

import contextlib
import gzip
import http.server
import json
import threading
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

# Without these, gcsfs asks the metadata server of a Google machine where it runs.
OFFLINE = {"NO_GCE_CHECK": "true", "GCSFS_NO_TELEMETRY": "true"}
TIME = "2026-01-01T00:00:00.000Z"


class Bucket(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.paths.append(self.path)
        url = urlsplit(self.path)
        path, query = unquote(url.path), dict(parse_qsl(url.query))
        if self.server.status:
            self.reply(self.server.status, json.dumps({"error": {"message": "No."}}).encode())
        elif path.rstrip("/") == "/storage/v1/b/bucket/o":
            names, folders = self.listed(query)
            listing = {"items": [self.described(name) for name in names], "prefixes": folders}
            self.reply(200, json.dumps({"kind": "storage#objects", **listing}).encode())
        elif path.rstrip("/") == "/bucket":
            self.reply(200, self.xml_listing(query).encode())
        else:
            name = path.partition("/bucket/o/" if "/storage/v1/" in path else "/bucket/")[2]
            if not (self.server.folder / name).is_file():
                self.reply(404, b"{}")
            elif path.startswith("/storage/v1/"):
                self.reply(200, json.dumps(self.described(name)).encode())
            else:
                self.send_content(name)

    do_POST = do_HEAD = do_GET

    def listed(self, query):
        root, prefix = self.server.folder, query.get("prefix", "")
        names = sorted(str(path.relative_to(root)) for path in root.rglob("*") if path.is_file())
        names = [n for n in names if n.startswith(prefix) and n > query.get("start-after", "")]
        deeper = {n for n in names if query.get("delimiter") and "/" in n[len(prefix) :]}
        folders = sorted({name[: name.index("/", len(prefix)) + 1] for name in deeper})
        return [name for name in names if name not in deeper], folders

    def described(self, name):
        size = (self.server.folder / name).stat().st_size
        encoding = {"contentEncoding": "gzip"} if name in self.server.encoded else {}
        return {"name": name, "size": str(size), "generation": "7", "updated": TIME, **encoding}

    def xml_listing(self, query):
        entries = (
            f"<Contents><Key>{escape(name)}</Key><Size>{self.described(name)['size']}</Size>"
            f"<LastModified>{TIME}</LastModified></Contents>"
            for name in self.listed(query)[0]
        )
        return f"<ListBucketResult>{''.join(entries)}</ListBucketResult>"

    def send_content(self, name):
        """As in GCS, a client that takes no gzip gets the whole content, whatever its range."""
        content, headers = (self.server.folder / name).read_bytes(), {}
        if name in self.server.encoded:
            if self.server.transcodes or "gzip" not in self.headers.get("Accept-Encoding", ""):
                return self.reply(200, gzip.decompress(content))
            headers["Content-Encoding"] = "gzip"
        if not (asked := self.headers.get("Range")):
            return self.reply(200, content, headers)
        first, last = asked.removeprefix("bytes=").split("-")
        start = int(first) if first else max(0, len(content) - int(last))
        part = content[start : int(last) + 1 if first and last else None]
        headers["Content-Range"] = f"bytes {start}-{start + len(part) - 1}/{len(content)}"
        return self.reply(206, part, headers)

    def reply(self, status, body, headers=None):
        self.send_response(status)
        always = {"Content-Length": len(body), "ETag": '"e"', "x-goog-generation": 7}
        always["Last-Modified"] = "Thu, 01 Jan 2026 00:00:00 GMT"
        for name, value in (always | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def gcs_server(folder):
    """`encoded` names the objects with a Content-Encoding. With a `status`, all requests fail."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Bucket) as server:
        server.folder, server.paths, server.encoded = folder, [], set()
        server.status, server.transcodes = None, False
        server.options = {"token": "anon", "endpoint_url": f"http://127.0.0.1:{server.server_port}"}
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()
