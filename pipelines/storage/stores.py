"""Finds the filesystem for a URL, and turns a remote store's errors into plain messages.

S3, GCS, Azure and HDFS each have a module of their own, because each imports an optional package.
Such a module is imported only when a URL needs it, and provides:

- `FileSystem`, an fsspec class whose `put_file` and `pipe_file(mode="create")` are atomic;
- `is_denied(error)`, which recognises its client's errors for missing or wrong credentials;
- `is_transient(error)`, which recognises its client's errors for a network or server fault.
"""

import contextlib
import errno
import glob
import importlib
import re
from collections.abc import Iterator
from types import ModuleType

import fsspec

from xdeepfm.configs.errors import JobError, UserError

_STORE_BY_PROTOCOL = {
    "s3": "s3",
    "s3a": "s3",
    "gs": "gcs",
    "gcs": "gcs",
    "abfs": "azure",
    "abfss": "azure",
    "az": "azure",
    "hdfs": "hdfs",
}
_PACKAGE_BY_STORE = {"s3": "s3fs", "gcs": "gcsfs", "azure": "adlfs", "hdfs": "pyarrow"}
_FSSPEC_NAME_OF_HADOOP_PROTOCOL = {"s3n": "s3", "wasb": "abfs", "wasbs": "abfss"}
_SERVER_ERRNOS = (errno.EBUSY, errno.EIO, errno.EREMOTEIO)  # as s3fs and libhdfs report them
_PROTOCOL_AND_HOST = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]*)://([^/]*)")
_ONE_SLASH_URL = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]+):/(?!/)(.*)", re.DOTALL)


def protocol(url: str) -> str | None:
    match = _PROTOCOL_AND_HOST.match(url)
    return match[1] if match else None


def store_name(url: str) -> str:
    """Returns `s3`, `gcs`, `azure` or `hdfs`, or an empty string for any other filesystem."""
    return _STORE_BY_PROTOCOL.get(protocol(url.rpartition("::")[2]) or "", "")


def locate(url: str) -> tuple[fsspec.AbstractFileSystem, str]:
    """Returns a URL's filesystem, and the URL's path within that filesystem."""
    check_spelling(url)
    try:
        store = None if "::" in url else _store_module(url)  # fsspec chains filesystems with `::`
        if store is None:
            return fsspec.url_to_fs(url, use_listings_cache=False)
        kind = store.FileSystem
        with accessing(url):
            filesystem = kind(**kind._get_kwargs_from_urls(url), use_listings_cache=False)
        return filesystem, kind._strip_protocol(url)
    except (ImportError, OSError, TypeError, ValueError) as error:  # such as a missing libhdfs
        raise UserError(f"Cannot open {url}: {error}") from None


def check_spelling(url: str) -> None:
    """Refuses URL forms that only Hadoop knows. fsspec would read `hdfs:/x` as a local path."""
    if (match := _ONE_SLASH_URL.fullmatch(url)) and match[1] not in ("file", "local"):
        name, path = _FSSPEC_NAME_OF_HADOOP_PROTOCOL.get(match[1], match[1]), match[2]
        spellings = {
            "dbfs": f"/dbfs/{path}, where Databricks mounts it, or the URL of the store behind it",
            "hdfs": f"hdfs:///{path}, or hdfs://HOST:PORT/{path}",
        }
        spelling = spellings.get(name, f"{name}://{path}")
        raise UserError(f"Cannot open {url} as it is spelt. Write {spelling}.")
    if (given := protocol(url)) in _FSSPEC_NAME_OF_HADOOP_PROTOCOL:
        spelling = _FSSPEC_NAME_OF_HADOOP_PROTOCOL[given] + url.removeprefix(given)
        raise UserError(f"Cannot open {url} as it is spelt. Write {spelling}.")


def url_of_path(url: str, filesystem: fsspec.AbstractFileSystem, path: str) -> str:
    """Returns the URL of another path on `url`'s filesystem, with the same host or account."""
    match = _PROTOCOL_AND_HOST.match(url)
    if match is None or match[1] in ("file", "local"):
        return path if "file" in filesystem.protocol else filesystem.unstrip_protocol(path)
    # Stored fingerprints spell s3a:// as s3://, and an HTTP path is already a URL.
    if match[1] in ("s3", "s3a", "http", "https") or glob.has_magic(match[2]):
        return filesystem.unstrip_protocol(path)
    bucket = filesystem._strip_protocol(f"{match[0]}/").strip("/")  # empty if the URL has a host
    return f"{match[0]}/{path.lstrip('/').removeprefix(bucket).lstrip('/')}"


def may_share_a_store(url: str, other: str) -> bool:
    """Returns false only if the two URLs name different filesystems, hosts or accounts.

    A URL that leaves its host or account to the settings may mean the same one as the other.
    """
    filesystem = locate(url)[0]
    if type(filesystem) is not type(locate(other)[0]):
        return False
    first, second = filesystem._get_kwargs_from_urls(url), filesystem._get_kwargs_from_urls(other)
    named = {"host", "port", "account_name"} & first.keys() & second.keys()
    return all(str(first[key]).lower() == str(second[key]).lower() for key in named)


@contextlib.contextmanager
def accessing(url: str) -> Iterator[None]:
    """Raises UserError if a remote store denies access, and JobError if it cannot be reached.

    Retries are left to the store's client library.
    """
    try:
        yield
    except Exception as error:
        if "://" not in url:
            raise
        store = _store_module(url)
        cause = str(error).partition("\n")[0]  # Azure appends the whole HTTP response
        if isinstance(error, PermissionError) or (store and store.is_denied(error)):
            raise UserError(
                f"No access to {url}: {cause}. Check the credentials in the environment."
            ) from None
        server_failed = isinstance(error, OSError) and error.errno in _SERVER_ERRNOS
        connection_lost = isinstance(error, ConnectionError | TimeoutError)
        if server_failed or connection_lost or (store and store.is_transient(error)):
            raise JobError(f"{url} is out of reach: {cause}") from error
        raise


def _store_module(url: str) -> ModuleType | None:
    name = store_name(url)
    try:
        return importlib.import_module(f"{__package__}.{name}") if name else None
    except ImportError as error:
        raise UserError(f"Cannot open {url}: {error}. Install {_PACKAGE_BY_STORE[name]}.") from None
