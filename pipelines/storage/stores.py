"""Finds a URL's filesystem, and explains its errors.

S3, GCS, Azure and HDFS each have a module here, which is imported only when a URL needs it. It
holds a `FileSystem`, whose `put_file` and `pipe_file(mode="create")` are atomic, and says which of
its client's errors mean no access (`is_denied`) or no connection (`is_unreachable`).
"""

import contextlib
import errno
import importlib
from collections.abc import Iterator
from types import ModuleType

import fsspec

from xdeepfm.configs.errors import JobError, UserError
from xdeepfm.pipelines.storage import urls

_MODULES = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "hdfs": "hdfs"}
_MODULES |= dict.fromkeys(["abfs", "abfss", "az"], "azure")
_SERVER_FAULTS = (errno.EBUSY, errno.EIO, errno.EREMOTEIO)  # as s3fs and libhdfs number them


def locate(url: str) -> tuple[fsspec.AbstractFileSystem, str]:
    """A URL's filesystem, and its path there."""
    urls.check_spelling(url)
    try:
        store = None if "::" in url else _store(url)  # fsspec chains filesystems with `::`
        if store is None:
            return fsspec.url_to_fs(url, use_listings_cache=False)
        kind = store.FileSystem
        with accessing(url):
            filesystem = kind(**kind._get_kwargs_from_urls(url), use_listings_cache=False)
        return filesystem, kind._strip_protocol(url)
    except (ImportError, OSError, TypeError, ValueError) as error:  # or a missing libhdfs or option
        raise UserError(f"Cannot open {url}: {error}") from None


def may_share_a_store(url: str, other: str) -> bool:
    """A URL that leaves its host or account to the settings may mean the other's."""
    filesystem = locate(url)[0]
    if type(filesystem) is not type(locate(other)[0]):
        return False
    ours, theirs = filesystem._get_kwargs_from_urls(url), filesystem._get_kwargs_from_urls(other)
    named = {"host", "port", "account_name"} & ours.keys() & theirs.keys()
    return all(str(ours[key]).lower() == str(theirs[key]).lower() for key in named)


@contextlib.contextmanager
def accessing(url: str) -> Iterator[None]:
    """Explains a remote store's refusal or failure. Retries are its client's job."""
    try:
        yield
    except Exception as error:
        if "://" not in url:
            raise
        store = _store(url)
        cause = str(error).partition("\n")[0]  # Azure goes on with the whole reply
        if isinstance(error, PermissionError) or (store and store.is_denied(error)):
            raise UserError(
                f"No access to {url}: {cause}. Check the credentials in the environment."
            ) from None
        failed = isinstance(error, OSError) and error.errno in _SERVER_FAULTS
        lost = isinstance(error, ConnectionError | TimeoutError)
        if failed or lost or (store and store.is_unreachable(error)):
            raise JobError(f"{url} is out of reach: {cause}") from error
        raise


def store_name(url: str) -> str:
    """Returns `s3`, `gcs`, `azure` or `hdfs`, or nothing for any other filesystem."""
    return _MODULES.get(urls.protocol(url.rpartition("::")[2]) or "", "")


def _store(url: str) -> ModuleType | None:
    name = store_name(url)
    try:
        return importlib.import_module(f"{__package__}.{name}") if name else None
    except ImportError as error:
        package = {"s3": "s3fs", "gcs": "gcsfs", "azure": "adlfs"}.get(name, "pyarrow")
        raise UserError(f"Cannot open {url}: {error}. Install {package}.") from None
