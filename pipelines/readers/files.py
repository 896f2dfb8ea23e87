"""Finds the files that a path, folder or glob names, and notices when they change."""

import glob
import os
import posixpath
import re
from collections.abc import Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass

from fsspec.utils import glob_translate

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.secrets import redact
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.readers import commits
from xdeepfm.pipelines.storage import Details, File, stores

_THREADS = 32  # an object store takes one request for each folder


class MissingError(UserError):
    """The files are not there, or not yet."""


class RejectedRowsError(UserError):
    """Too many of the files' rows cannot be read."""


def list_files(patterns: Sequence[str], key: str) -> list[File]:
    """Returns the committed files in a fixed order. docs/cluster.md says which are left out."""
    # A pattern's thread waits for its folders' threads, so the two cannot share a pool.
    with ThreadPoolExecutor(_THREADS) as folders, ThreadPoolExecutor(_THREADS) as pool:
        matches = pool.map(lambda pattern: _matching_files(pattern, key, folders), patterns)
        return list({file.url: file for files in matches for file in files}.values())


def stamp(files: Sequence[File]) -> str:
    """Returns a fingerprint that changes when any of the files does."""
    return storage.fingerprint([(redact(file.url), file.size, file.fingerprint) for file in files])


def revisions(files: Sequence[File]) -> dict[str, object]:
    """Returns each file's `storage.revision`, by URL."""
    locations = [file.url for file in files]
    with ThreadPoolExecutor(_THREADS) as pool:
        return dict(zip(locations, pool.map(storage.revision, locations), strict=True))


def contains(place: str, file: File) -> bool:
    """Returns whether a file is at a URL or within it, under any spelling and through any link."""
    if not stores.may_share_a_store(place, file.url):
        return False
    outer, inner = stores.locate(place)[1], stores.locate(file.url)[1]
    if storage.local_path(place):
        if os.path.exists(outer) and os.path.samefile(outer, inner):
            return True
        outer, inner = os.path.realpath(outer), os.path.realpath(inner)
    return f"{posixpath.normpath(inner)}/".startswith(posixpath.join(posixpath.normpath(outer), ""))


def _matching_files(pattern: str, key: str, pool: Executor) -> list[File]:
    search, path = _FileSearch(pattern, key, pool), stores.locate(pattern)[1]
    found: dict[str, Details] = {}
    try:
        if details := storage.details(pattern):
            found = search.find(path, ["*"]) if details["type"] == "directory" else {path: details}
            problem = "holds no files"
        elif glob.has_magic(path):
            found = search.find(*_split_at_wildcard(path))
            problem = "holds no files" if search.matched_a_folder else "matches no file"
        else:
            problem = "does not exist"
    except PermissionError as error:  # on a local disk; `storage` explains a store's refusal
        raise UserError(f"{key}: no access to {error.filename or pattern}.") from None
    if not found:
        raise MissingError(f"{key}: {pattern} {problem}.")

    files = [
        File(search.url(name), details["size"], storage.file_fingerprint(details))
        for name, details in sorted(found.items())
    ]
    for file in files:
        if file.url.endswith("._COPYING_"):  # `hdfs dfs -put` is still writing it
            raise MissingError(f"{key}: {pattern} is unfinished: {file.url} is there.")
    return files


def _split_at_wildcard(path: str) -> tuple[str, list[str]]:
    """Returns the folder before the first wildcard, and the parts of the glob below it."""
    parts = path.split("/")
    first = next(at for at, part in enumerate(parts) if glob.has_magic(part))
    root = "/".join(parts[:first]) or ("/" if path.startswith("/") else "")
    # fsspec refuses a `**` that is not a whole part.
    return root, [
        each if each == "**" else re.sub(r"\*+", "*", each) for each in parts[first:] if each
    ]


class _Glob:
    """Matches paths, given as their names below the glob's root folder."""

    def __init__(self, parts: list[str]) -> None:
        self._parts = parts
        self._fixed_depth = parts.index("**") if "**" in parts else len(parts)
        self._whole = re.compile(glob_translate("/".join(parts)))
        self._levels = [re.compile(glob_translate(part)) for part in parts[: self._fixed_depth]]

    def matches(self, names: Sequence[str]) -> bool:
        return bool(self._whole.match("/".join(names)))

    def may_lead_to_match(self, name: str, depth: int) -> bool:
        """Only a part with no wildcard matches a hidden name."""
        if depth >= self._fixed_depth:
            return not commits.is_hidden(name) or name in self._parts[self._fixed_depth :]
        if commits.is_hidden(name):
            return name == self._parts[depth]
        return bool(self._levels[depth].match(name))


@dataclass(frozen=True)
class _Folder:
    path: str
    names: tuple[str, ...]  # the path below the glob's root
    is_matched: bool  # if so, every visible file in it and below it is wanted
    commit_state: commits.CommitState


class _FileSearch:
    """Finds the committed files under one pattern. `key` names the pattern in errors.

    fsspec's own `glob` lists everything below the first wildcard, one folder after another. This
    lists only the folders that can lead to a match, and all those at one depth at once.
    """

    def __init__(self, pattern: str, key: str, pool: Executor) -> None:
        self._filesystem = stores.locate(pattern)[0]
        self._pattern, self._key, self._pool = pattern, key, pool
        self._is_local = storage.local_path(pattern) is not None
        self.matched_a_folder = False

    def url(self, path: str) -> str:
        return path if self._is_local else stores.url_of_path(self._pattern, self._filesystem, path)

    def find(self, root: str, parts: list[str]) -> dict[str, Details]:
        """Returns the details, by path, of the files that match or lie in a folder that does."""
        real_root = os.path.realpath(root) if self._is_local else root.rstrip("/")
        level = [_Folder(root, (), False, commits.inherited_state(real_root, self.url, self._pool))]
        pattern = _Glob(parts)
        found: dict[str, Details] = {}
        while level:
            visits = self._pool.map(lambda folder: self._visit(folder, pattern), level)
            level = []
            for files, folders in visits:
                found |= files
                level += folders
        return found

    def _visit(self, folder: _Folder, pattern: _Glob) -> tuple[dict[str, Details], list[_Folder]]:
        url = self.url(folder.path)
        entries = storage.entries(self._filesystem, folder.path, url)
        subfolders = [name for name, details in entries if details["type"] == "directory"]
        state = folder.commit_state.within(url, subfolders)
        uncommitted = commits.databricks_uncommitted(url, [name for name, _ in entries])
        files, folders = {}, []
        for name, details in entries:
            if not pattern.may_lead_to_match(name, len(folder.names)):
                continue
            path, names = posixpath.join(folder.path, name), (*folder.names, name)
            is_hidden = commits.is_hidden(name)
            is_matched = (folder.is_matched and not is_hidden) or pattern.matches(names)
            if details["type"] == "directory":
                self.matched_a_folder |= is_matched
                inner_state = commits.CommitState() if is_hidden else state
                folders.append(_Folder(path, names, is_matched, inner_state))
            elif is_matched and state.is_committed(name) and name not in uncommitted:
                if state.table:
                    raise UserError(f"{self._key}: {state.table.refusal_message()}")
                files[path] = self._link_target(path) if details.get("islink") else details
        return files, folders

    def _link_target(self, link: str) -> Details:
        """Refuses a link to a folder, since the rows behind `latest` would often count twice."""
        details = storage.details(self.url(link))
        if details is None or details["type"] == "directory":
            target = "nothing" if details is None else "a folder"
            raise UserError(
                f"{self._key}: {self.url(link)} is a link to {target}. Name what is to be read "
                "itself, or use a pattern that leaves the link out."
            )
        return details
