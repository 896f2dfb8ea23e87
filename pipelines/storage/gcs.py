"""What gcsfs's errors mean, and how to fetch an encoded object. This needs the gcs extra.

gcsfs is used as it is: an upload appears whole, and `mode="create"` sends `ifGenerationMatch=0`.
"""

from typing import Any

import aiohttp
import gcsfs  # type: ignore[import-untyped]
import requests
from gcsfs.retry import HttpError  # type: ignore[import-untyped]
from google.auth import exceptions as auth

FileSystem = gcsfs.GCSFileSystem
_NETWORK_ERRORS = (aiohttp.ClientError, requests.ConnectionError, auth.TransportError)


def download_as_stored(filesystem: Any, path: str, target: str) -> None:
    """Fetches an object with `Content-Encoding: gzip` whole, and leaves it compressed.

    No range of its content can be asked for. aiohttp would decompress it, and miss a cut-off end.
    """
    options = filesystem.storage_options
    session = {**(options.get("session_kwargs") or {}), "auto_decompress": False}
    client = FileSystem(**{**options, "session_kwargs": session})
    client.get_file(path, target, headers={"Accept-Encoding": "gzip"})


def is_denied(error: Exception) -> bool:
    if isinstance(error, HttpError):
        return error.code in (401, 403)
    if isinstance(error, auth.GoogleAuthError):
        return not isinstance(error, auth.TransportError)
    return isinstance(error, OSError) and str(error).startswith("Forbidden")  # gcsfs's 403


def is_unreachable(error: Exception) -> bool:
    if isinstance(error, HttpError):
        return error.code in (408, 429, 500, 502, 503, 504)
    return isinstance(error, _NETWORK_ERRORS)
