"""Reads and writes files at any fsspec URL. A written file appears whole or not at all."""

import contextlib
import datetime
import errno
import gzip
import hashlib
import io
import json
import os
import shutil
import tempfile
import uuid
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import IO, Any

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
from fsspec.implementations.local import LocalFileSystem
from fsspec.spec import AbstractBufferedFile

from xdeepfm.configs.errors import JobError, UserError
from xdeepfm.pipelines.storage.stores import accessing, locate, may_share_a_store, store_name

Json = dict[str, Any]
Details = dict[str, Any]  # fsspec's `info` for a file or folder
MANIFEST = "manifest.json"
GZIP_START = b"\x1f\x8b"
_DISK_REMEDIES = {
    errno.ENOSPC: "Free some space on that disk",
    errno.EDQUOT: "Free some space or raise your quota",
    errno.EFBIG: "Raise the limit on a file's size (ulimit -f)",
    errno.EROFS: "Mount that disk for writing",
}
# `tempfile` raises this when it can write to none of the usual folders.
_NO_TEMPORARY_FOLDER = "No usable temporary directory"


class DamagedError(UserError):
    """A stored file differs from what was written."""


@dataclass(frozen=True)
class File:
    url: str
    size: int
    fingerprint: str  # changes when the content does


def configure(options: Mapping[str, Any]) -> None:
    """Sets fsspec's options, by protocol, for this process."""
    for protocol, values in options.items():
        if not isinstance(values, dict):
            raise UserError(
                f"storage.{protocol} must hold one protocol's options, as in storage.s3.anon=true."
            )
        fsspec.config.conf.setdefault(protocol, {}).update(values)


# URLs and listings


def join(url: str, *parts: str) -> str:
    return "/".join([url.rstrip("/"), *parts])


def local_path(url: str) -> str | None:
    """Returns the absolute path if the URL is on a local disk, and None otherwise."""
    filesystem, path = locate(url)
    return path if isinstance(filesystem, LocalFileSystem) else None


def absolute(url: str) -> str:
    """Returns a URL that names the same place from any working directory."""
    return local_path(url) or url


def details(url: str) -> Details | None:
    """Returns fsspec's `info`, or None if nothing is there.

    Use this in place of fsspec's `exists` and `isfile`, which return false on any failure.
    """
    filesystem, path = locate(url)
    try:
        with accessing(url):
            return filesystem.info(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def exists(url: str) -> bool:
    return details(url) is not None


def is_file(url: str) -> bool:
    return (details(url) or {}).get("type") == "file"


def size(url: str) -> int:
    filesystem, path = locate(url)
    with accessing(url):
        return filesystem.size(path)


def modified(url: str) -> datetime.datetime:
    filesystem, path = locate(url)
    with accessing(url):
        return filesystem.modified(path)


def entries(
    filesystem: fsspec.AbstractFileSystem, path: str, url: str
) -> list[tuple[str, Details]]:
    """Returns the name and details of each entry in a folder. A missing folder has no entries."""
    try:
        with accessing(url):
            listed = filesystem.ls(path, detail=True)
    except (FileNotFoundError, NotADirectoryError):
        return []
    paths = ((entry["name"].rstrip("/"), entry) for entry in listed)
    # A file lists itself, and so does a folder for which an object store keeps a placeholder.
    return [(name.rsplit("/", 1)[-1], entry) for name, entry in paths if name != path.rstrip("/")]


def names(url: str) -> list[str]:
    """Returns the sorted names in a folder. A missing folder has none."""
    return sorted({name for name, _ in entries(*locate(url), url)})


# Fingerprints


def fingerprint(content: Any) -> str:
    """Returns a 64-bit hash of JSON content, in hex. The names and the order of keys count."""
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]


def file_fingerprint(found: Details) -> str:
    """Returns the ETag on S3 and Azure, the generation on GCS, and elsewhere the modification time.

    Datasets store these values, so their spelling must not change.
    """
    azure_tag = str(found.get("etag") or "").strip('"')  # only some responses quote it
    tag = found.get("ETag") or found.get("generation") or azure_tag
    return str(tag or found.get("mtime") or "")


def revision(url: str) -> tuple[object, ...] | None:
    """Returns a stricter fingerprint that is valid only on this machine, or None for no file.

    `cp -p` keeps a local file's size and modification time, but not its inode's change time.
    """
    if path := local_path(url):
        try:
            status = os.stat(path)
        except FileNotFoundError:
            return None
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns
    found = details(url)
    return (found["size"], file_fingerprint(found)) if found else None


def checksum(url: str) -> int | None:
    """Returns a file's CRC-32, or None if the file is missing."""
    if not exists(url):
        return None
    total = 0
    with open_file(url) as file:
        while block := file.read(2**24):
            total = zlib.crc32(block, total)
    return total


# Reading


def open_file(url: str) -> IO[bytes]:
    """Opens a file for sequential reading."""
    path = local_path(url)
    return open(path, "rb") if path else io.BufferedReader(_open_remote(url), 2**22)


def open_ranges(url: str) -> IO[bytes]:
    """Opens a file with no read-ahead, for Arrow to read scattered byte ranges."""
    path = local_path(url)
    file = pa.OSFile(path) if path else _open_remote(url)
    if not isinstance(file, gzip.GzipFile):
        return file
    with file, naming_full_disks(f"a copy of {url}"):  # gzip restarts at every backward seek
        plain = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            shutil.copyfileobj(file, plain)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise UserError(f"Cannot read {url}: {error}") from None
        plain.seek(0)
        return plain


def read_bytes(url: str) -> bytes:
    filesystem, path = locate(url)
    with accessing(url):
        return filesystem.cat_file(path)


def read_json(url: str) -> Any:
    try:
        return json.loads(read_bytes(url))
    except ValueError as error:
        raise DamagedError(f"{url} is damaged: {error}") from None


def read_parquet(url: str, columns: list[str] | None = None) -> pa.Table:
    with open_ranges(url) as file:
        return pq.ParquetFile(file, pre_buffer=True).read(columns)


def is_gzip_encoded(url: str) -> bool:
    """Returns whether GCS stores an object compressed under its plain name (`gsutil cp -Z`)."""
    return store_name(url) == "gcs" and (details(url) or {}).get("contentEncoding") == "gzip"


def _open_remote(url: str) -> Any:
    """Opens a file that makes one request for each read, or downloads it if it has no ranges."""
    filesystem, path = locate(url)
    with accessing(url):
        file = filesystem.open(path, "rb", cache_type="none")
    if store_name(url) == "gcs" and file.details.get("contentEncoding") == "gzip":
        from xdeepfm.pipelines.storage import gcs

        file.close()
        return gcs.open_gzip_encoded(url)
    if isinstance(file, AbstractBufferedFile):
        # Readers would mistake a later OSError, as from expired credentials, for a damaged file.
        file.cache.fetcher = accessing(url)(file.cache.fetcher)
    return file


# Writing and removing


@contextlib.contextmanager
def create(url: str) -> Iterator[IO[bytes]]:
    """Yields a file that appears at the URL only if the block ends without an error.

    The content first goes to a draft on a local disk, so that a failed upload can be repeated.
    """
    path = local_path(url)
    with drafting(url):
        folder = os.path.dirname(path) if path else tempfile.gettempdir()
        draft = os.path.join(folder, f".xdeepfm-{uuid.uuid4().hex}")
        try:
            os.makedirs(folder, exist_ok=True)
            raw = _Draft(draft, "w")
            raw.url = url
            with io.BufferedWriter(raw) as file, naming_full_disks():
                yield file
            publish(draft, url)
        finally:
            if os.path.exists(draft):
                os.remove(draft)


class _Draft(io.FileIO):
    """Explains its own failed writes, since other errors in the block may concern another disk."""

    url: str

    def write(self, content: Any) -> int:
        try:
            return super().write(content)
        except OSError:
            with drafting(self.url):
                raise


def publish(draft: str, url: str) -> None:
    """Uploads a local file to a remote URL, or syncs and renames it to a path on the same disk."""
    filesystem, path = locate(url)
    if not isinstance(filesystem, LocalFileSystem):
        with accessing(url):
            filesystem.put_file(draft, path)
        return
    with open(draft, "rb") as file:
        os.fsync(file.fileno())
    os.replace(draft, path)


def create_new(url: str, content: bytes) -> None:
    """Writes a file unless it exists, in one atomic step."""
    filesystem, path = locate(url)
    with writing(url):
        if isinstance(filesystem, LocalFileSystem):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with contextlib.suppress(FileExistsError), open(path, "xb", buffering=0) as file:
                try:
                    file.write(content)
                except OSError:  # the next job would have to wait for an empty lock to expire
                    os.remove(path)
                    raise
            return
        try:
            with contextlib.suppress(FileExistsError), accessing(url):
                filesystem.pipe_file(path, content, mode="create")
        except OSError as error:
            # MinIO does not say which condition failed, so s3fs reports an invalid argument.
            if error.errno != errno.EINVAL or not exists(url):
                raise


def write_text(url: str, text: str) -> None:
    with create(url) as file:
        file.write(text.encode())


def write_json(url: str, content: Mapping[str, object]) -> None:
    write_text(url, json.dumps(dict(content), indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def upload(path: str, url: str) -> None:
    with open(path, "rb") as source, create(url) as file:
        shutil.copyfileobj(source, file)


def copy(source: str, target: str) -> None:
    """Copies a file through this process, so the two URLs may be on different stores."""
    with open_file(source) as original, create(target) as file:
        shutil.copyfileobj(original, file)


def move(source: str, target: str) -> None:
    (filesystem, path), (target_filesystem, target_path) = locate(source), locate(target)
    if path == target_path and may_share_a_store(source, target):
        return
    if filesystem is target_filesystem:
        with accessing(source):
            filesystem.mv(path, target_path)
        return
    copy(source, target)
    remove_file(source)


def remove_file(url: str) -> None:
    """Removes a file if it exists. `ownership.remove` removes the files in a folder."""
    filesystem, path = locate(url)
    with accessing(url), contextlib.suppress(FileNotFoundError):
        filesystem.rm_file(path)


def remove_empty_folder(url: str) -> None:
    """Removes a folder only if it is empty. Most object stores have no folders to remove."""
    filesystem, path = locate(url)
    with accessing(url), contextlib.suppress(OSError):
        if isinstance(filesystem, LocalFileSystem):
            os.rmdir(path)
        elif hasattr(filesystem, "remove_empty_folder"):
            filesystem.remove_empty_folder(path)


# Messages for a local disk that is full or read-only


@contextlib.contextmanager
def writing(url: str) -> Iterator[None]:
    """Turns a local disk's error into a message that names the URL and a remedy."""
    try:
        yield
    except (PermissionError, NotADirectoryError, FileExistsError, IsADirectoryError) as error:
        raise UserError(f"Cannot write {url}: {error.strerror or error}.") from None
    except (OSError, RuntimeError) as error:
        if cause := disk_error(error):
            raise cannot_write(url, cause) from None
        raise


@contextlib.contextmanager
def drafting(url: str) -> Iterator[None]:
    """Works like `writing`, but blames the temporary folder if the URL is remote."""
    with writing(url) if local_path(url) else naming_full_disks(f"a draft of {url}"):
        yield


@contextlib.contextmanager
def naming_full_disks(purpose: str = "a file") -> Iterator[None]:
    """Turns a failed write in the temporary folder into a message that suggests TMPDIR."""
    try:
        yield
    except Exception as error:
        if isinstance(error, FileNotFoundError) and _NO_TEMPORARY_FOLDER in str(error):
            raise JobError(
                f"{error.strerror}. Free some space in one of them, or set TMPDIR to a folder on "
                "another disk, and run the same command again."
            ) from None
        if (cause := disk_error(error)) is None:
            raise
        folder = tempfile.gettempdir()
        if cause.filename and not str(cause.filename).startswith(folder + os.sep):
            raise cannot_write(str(cause.filename), cause) from None
        place = str(cause.filename or f"{purpose} in the temporary folder {folder}")
        raise cannot_write(place, cause, "set TMPDIR to a folder on another disk") from None


def disk_error(error: BaseException) -> OSError | None:
    """Returns the underlying disk error, which torch wraps in another and the JVM sends as text."""
    cause: BaseException | None = error
    while cause and not isinstance(cause, UserError):
        if isinstance(cause, OSError) and cause.errno in _DISK_REMEDIES:
            return cause
        cause = cause.__cause__ or cause.__context__
    if isinstance(error, UserError):
        return None
    numbers = (number for number in _DISK_REMEDIES if os.strerror(number) in str(error))
    return next((OSError(number, os.strerror(number)) for number in numbers), None)


def cannot_write(place: str, error: OSError, alternative: str = "") -> JobError:
    assert error.errno is not None
    remedy = _DISK_REMEDIES[error.errno] + (f", or {alternative}" if alternative else "")
    return JobError(
        f"Cannot write {place}: {os.strerror(error.errno)}. {remedy}, and run the same command "
        "again."
    )
