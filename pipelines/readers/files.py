"""Finds the files that a path, folder or glob names, and notices when they change."""

import glob
import os
import posixpath
from collections.abc import Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.secrets import redact
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.readers.walk import Glob, Walk
from xdeepfm.pipelines.storage import Details, stores

_THREADS = 32  # a store takes a request for each folder


class MissingError(UserError):
    """The files are not there, or not yet."""


class RejectedRowsError(UserError):
    """Too many of the files' rows cannot be read."""


@dataclass(frozen=True)
class File:
    url: str
    size: int
    stamp: str  # changes when the content does


def list_files(patterns: Sequence[str], key: str) -> list[File]:
    """The committed files, in a fixed order. docs/stores.md says which are left out or refused."""
    # A pattern's thread waits for its folders' threads, so the two cannot share a pool.
    with ThreadPoolExecutor(_THREADS) as folders, ThreadPoolExecutor(_THREADS) as pool:
        matches = pool.map(lambda pattern: _matching(pattern, key, folders), patterns)
        return list({file.url: file for files in matches for file in files}.values())


def stamp(files: Sequence[File]) -> str:
    """Changes when any of the files does."""
    return storage.fingerprint([(redact(file.url), file.size, file.stamp) for file in files])


def revisions(files: Sequence[File]) -> dict[str, object]:
    """A stricter stamp, by URL, that holds on this machine alone.

    A copy can keep a file's size and its time of modification, but not its time of change.
    """

    def revision(file: File) -> object:
        if path := storage.local_path(file.url):
            try:
                status = os.stat(path)
            except FileNotFoundError:
                return None
            return status.st_size, status.st_mtime_ns, status.st_ctime_ns
        details = storage.details(file.url)
        return details and (details["size"], _stamp_of(details))

    with ThreadPoolExecutor(_THREADS) as pool:
        return dict(zip([file.url for file in files], pool.map(revision, files), strict=True))


def contains(place: str, file: File) -> bool:
    """Whether a file is at a URL or within it, under any spelling and through any link."""
    if not stores.may_share_a_store(place, file.url):
        return False
    outer, inner = stores.locate(place)[1], stores.locate(file.url)[1]
    if storage.local_path(place):
        if os.path.exists(outer) and os.path.samefile(outer, inner):
            return True
        outer, inner = os.path.realpath(outer), os.path.realpath(inner)
    return f"{posixpath.normpath(inner)}/".startswith(posixpath.join(posixpath.normpath(outer), ""))


def _matching(pattern: str, key: str, pool: Executor) -> list[File]:
    walk, path = Walk(pattern, key, pool), stores.locate(pattern)[1]
    found: dict[str, Details] = {}
    try:
        if details := storage.details(pattern):
            is_folder = details["type"] == "directory"
            found = walk.files(path, Glob()) if is_folder else {path: details}
            problem = "holds no files"
        elif glob.has_magic(path):
            found = walk.files(*Glob.split(path))
            problem = "holds no files" if walk.matched_a_folder else "matches no file"
        else:
            problem = "does not exist"
    except PermissionError as error:  # of a local disk; a store's is explained already
        raise UserError(f"{key}: no access to {error.filename or pattern}.") from None
    if not found:
        raise MissingError(f"{key}: {pattern} {problem}.")

    files = [File(walk.url(name), it["size"], _stamp_of(it)) for name, it in sorted(found.items())]
    for file in files:
        if file.url.endswith("._COPYING_"):  # `hdfs dfs -put` is still writing it
            raise MissingError(f"{key}: {pattern} is unfinished: {file.url} is there.")
    return files


def _stamp_of(details: Details) -> str:
    """S3's ETag, GCS's generation, Azure's ETag, or else the time. Datasets store these."""
    azure_tag = str(details.get("etag") or "").strip('"')  # quoted in some replies only
    tag = details.get("ETag") or details.get("generation") or azure_tag
    return str(tag or details.get("mtime") or "")
