"""Files at any fsspec URL. A file appears whole or not at all."""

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
from typing import IO, Any

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
from fsspec.implementations.local import LocalFileSystem
from fsspec.spec import AbstractBufferedFile

from xdeepfm.configs.errors import UserError
from xdeepfm.pipelines.storage import disks
from xdeepfm.pipelines.storage.stores import accessing, locate, may_share_a_store, store_name

Json = dict[str, Any]
Details = dict[str, Any]  # of a file or folder, as fsspec gives them
MANIFEST = "manifest.json"
GZIP_START = b"\x1f\x8b"


class DamagedError(UserError):
    """A stored file is not what was written."""


def configure(options: Mapping[str, Any]) -> None:
    """Sets fsspec's options, by protocol, for this process."""
    for protocol, values in options.items():
        if not isinstance(values, dict):
            raise UserError(
                f"storage.{protocol} must hold one protocol's options, as in storage.s3.anon=true."
            )
        fsspec.config.conf.setdefault(protocol, {}).update(values)


def join(url: str, *parts: str) -> str:
    return "/".join([url.rstrip("/"), *parts])


def local_path(url: str) -> str | None:
    filesystem, path = locate(url)
    return path if isinstance(filesystem, LocalFileSystem) else None


def absolute(url: str) -> str:
    """The same place, named so that another process can find it."""
    return local_path(url) or url


def details(url: str) -> Details | None:
    """None if nothing is there. fsspec's own `exists` and `isfile` take any failure for a no."""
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


def entries(
    filesystem: fsspec.AbstractFileSystem, path: str, url: str
) -> list[tuple[str, Details]]:
    """What a located folder holds, by name; nothing if there is no such folder."""
    try:
        with accessing(url):
            listed = filesystem.ls(path, detail=True)
    except (FileNotFoundError, NotADirectoryError):
        return []
    paths = ((entry["name"].rstrip("/"), entry) for entry in listed)
    # A file lists itself, and so does a folder for which an object store keeps a marker.
    return [(name.rsplit("/", 1)[-1], entry) for name, entry in paths if name != path.rstrip("/")]


def names(url: str) -> list[str]:
    """What a folder holds; nothing if there is no such folder."""
    return sorted({name for name, _ in entries(*locate(url), url)})


def remove_file(url: str) -> None:
    """See ownership.py for folders."""
    filesystem, path = locate(url)
    with accessing(url), contextlib.suppress(FileNotFoundError):
        filesystem.rm_file(path)


def remove_empty_folder(url: str) -> None:
    """Leaves a folder that holds anything. Most object stores have no folders to remove."""
    filesystem, path = locate(url)
    with accessing(url), contextlib.suppress(OSError):
        if isinstance(filesystem, LocalFileSystem):
            os.rmdir(path)
        elif hasattr(filesystem, "remove_empty_folder"):
            filesystem.remove_empty_folder(path)


def move(source: str, target: str) -> None:
    """Moves a file. An object store copies it, and between stores it passes through here."""
    (filesystem, path), (its_filesystem, its_path) = locate(source), locate(target)
    if path == its_path and may_share_a_store(source, target):
        return
    if filesystem is its_filesystem:
        with accessing(source):
            filesystem.mv(path, its_path)
        return
    with open_file(source) as original, create(target) as copy:
        shutil.copyfileobj(original, copy)
    remove_file(source)


def is_gzip_encoded(url: str) -> bool:
    """Whether GCS keeps an object compressed under its plain name, as after `gsutil cp -Z`."""
    return store_name(url) == "gcs" and _is_gzip_encoded(details(url) or {})


def _is_gzip_encoded(found: Details) -> bool:
    return bool(found.get("contentEncoding") == "gzip")


def _open_remote(url: str) -> Any:
    """A file that makes one request for each read, unless it can only be fetched whole."""
    filesystem, path = locate(url)
    with accessing(url):
        file = filesystem.open(path, "rb", cache_type="none")
    if store_name(url) == "gcs" and _is_gzip_encoded(file.details):
        file.close()
        return _download_encoded(url)
    if isinstance(file, AbstractBufferedFile):
        # Readers would take a later OSError, as from expired credentials, for a damaged file.
        file.cache.fetcher = accessing(url)(file.cache.fetcher)
    return file


def _download_encoded(url: str) -> Any:
    """Opens a local copy, whose space is freed when it is closed."""
    from xdeepfm.pipelines.storage.gcs import download_as_stored

    with disks.naming_full_disks(f"a copy of {url}"), tempfile.TemporaryDirectory() as folder:
        copy = os.path.join(folder, "object")
        with accessing(url):
            download_as_stored(*locate(url), copy)
        with open(copy, "rb") as file:
            is_compressed = file.read(2) == GZIP_START  # a proxy may have decompressed it
        return gzip.open(copy) if is_compressed else open(copy, "rb")


def open_file(url: str) -> IO[bytes]:
    path = local_path(url)
    return open(path, "rb") if path else io.BufferedReader(_open_remote(url), 2**22)


def open_ranges(url: str) -> IO[bytes]:
    """A file for Arrow to read scattered ranges of, with no reading ahead."""
    path = local_path(url)
    file = pa.OSFile(path) if path else _open_remote(url)
    if not isinstance(file, gzip.GzipFile):
        return file
    with file, disks.naming_full_disks(f"a copy of {url}"):  # gzip starts again at each seek back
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


def read_parquet(url: str, columns: list[str] | None = None) -> pa.Table:
    with open_ranges(url) as file:
        return pq.ParquetFile(file, pre_buffer=True).read(columns)


def size(url: str) -> int:
    filesystem, path = locate(url)
    with accessing(url):
        return filesystem.size(path)


def modified(url: str) -> datetime.datetime:
    filesystem, path = locate(url)
    with accessing(url):
        return filesystem.modified(path)


def checksum(url: str) -> int | None:
    """A file's CRC-32, or None if it is gone."""
    if not exists(url):
        return None
    total = 0
    with open_file(url) as file:
        while block := file.read(2**24):
            total = zlib.crc32(block, total)
    return total


@contextlib.contextmanager
def writing(url: str) -> Iterator[None]:
    """Names the place in an error from a local disk."""
    try:
        yield
    except (PermissionError, NotADirectoryError, FileExistsError, IsADirectoryError) as error:
        raise UserError(f"Cannot write {url}: {error.strerror or error}.") from None
    except (OSError, RuntimeError) as error:
        if cause := disks.disk_error(error):
            raise disks.cannot_write(url, cause) from None
        raise


@contextlib.contextmanager
def drafting(url: str) -> Iterator[None]:
    """As `writing`, for a file that waits in the temporary folder if it is bound for a store."""
    with writing(url) if local_path(url) else disks.naming_full_disks(f"a draft of {url}"):
        yield


class _Draft(io.FileIO):
    """Explains its own failed writes. One in the code that fills it may be of another disk."""

    url: str

    def write(self, content: Any) -> int:
        try:
            return super().write(content)
        except OSError:
            with drafting(self.url):
                raise


@contextlib.contextmanager
def create(url: str) -> Iterator[IO[bytes]]:
    """A file that takes its name only if the block ends without an error.

    It is drafted on a local disk, so that a failed upload can be repeated.
    """
    path = local_path(url)
    with drafting(url):
        folder = os.path.dirname(path) if path else tempfile.gettempdir()
        draft = os.path.join(folder, f".xdeepfm-{uuid.uuid4().hex}")
        try:
            os.makedirs(folder, exist_ok=True)
            raw = _Draft(draft, "w")
            raw.url = url
            with io.BufferedWriter(raw) as file, disks.naming_full_disks():
                yield file
            publish(draft, url)
        finally:
            if os.path.exists(draft):
                os.remove(draft)


def publish(draft: str, url: str) -> None:
    """Makes a local file durable under a name. A local name must be on the same disk."""
    filesystem, path = locate(url)
    if not isinstance(filesystem, LocalFileSystem):
        with accessing(url):
            filesystem.put_file(draft, path)
        return
    with open(draft, "rb") as file:
        os.fsync(file.fileno())
    os.replace(draft, path)


def upload(path: str, url: str) -> None:
    with open(path, "rb") as source, create(url) as file:
        shutil.copyfileobj(source, file)


def create_new(url: str, content: bytes) -> None:
    """Writes a file unless it exists, in one atomic step."""
    filesystem, path = locate(url)
    with writing(url):
        if isinstance(filesystem, LocalFileSystem):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with contextlib.suppress(FileExistsError), open(path, "xb", buffering=0) as file:
                try:
                    file.write(content)
                except OSError:  # the next job would wait for an empty lock to lapse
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


def write_json(url: str, content: Json) -> None:
    write_text(url, json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def read_json(url: str) -> Json:
    try:
        return json.loads(read_bytes(url))
    except ValueError as error:
        raise DamagedError(f"{url} is damaged: {error}") from None


def fingerprint(content: Any) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]
