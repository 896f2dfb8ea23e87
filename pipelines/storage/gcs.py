"""Classifies gcsfs's errors, and reads gzip-encoded objects. Importing this needs the gcs extra.

gcsfs needs no subclass: an upload appears whole, and `mode="create"` sends `ifGenerationMatch=0`.
"""

import gzip
import os
import tempfile
from typing import Any

import aiohttp
import gcsfs  # type: ignore[import-untyped]
import requests
from gcsfs.retry import HttpError  # type: ignore[import-untyped]
from google.auth import exceptions as auth

from xdeepfm.pipelines.storage import GZIP_START, naming_full_disks, stores

FileSystem = gcsfs.GCSFileSystem
_NETWORK_ERRORS = (aiohttp.ClientError, requests.ConnectionError, auth.TransportError)


def is_denied(error: Exception) -> bool:
    if isinstance(error, HttpError):
        return error.code in (401, 403)
    if isinstance(error, auth.GoogleAuthError):
        return not isinstance(error, auth.TransportError)
    return isinstance(error, OSError) and str(error).startswith("Forbidden")  # gcsfs's 403


def is_transient(error: Exception) -> bool:
    if isinstance(error, HttpError):
        return error.code in (408, 429, 500, 502, 503, 504)
    return isinstance(error, _NETWORK_ERRORS)


def open_gzip_encoded(url: str) -> Any:
    """Downloads an object with `Content-Encoding: gzip`, and opens its decompressed content.

    GCS serves no byte ranges of such an object. The local copy is freed when it is closed.
    """
    filesystem, path = stores.locate(url)
    options = filesystem.storage_options
    # aiohttp would decompress the download itself, and would not notice a truncated end.
    session = {**(options.get("session_kwargs") or {}), "auto_decompress": False}
    with naming_full_disks(f"a copy of {url}"), tempfile.TemporaryDirectory() as folder:
        copy = os.path.join(folder, "object")
        with stores.accessing(url):
            client = FileSystem(**{**options, "session_kwargs": session})
            client.get_file(path, copy, headers={"Accept-Encoding": "gzip"})
        with open(copy, "rb") as file:
            is_compressed = file.read(2) == GZIP_START  # a proxy may have decompressed it
        return gzip.open(copy) if is_compressed else open(copy, "rb")
