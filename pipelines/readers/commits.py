"""Reads a folder's commit logs and markers to find which of its files hold committed rows."""

import json
import posixpath
import re
from collections.abc import Callable, Collection
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from urllib.parse import unquote

from xdeepfm.configs.errors import JobError, UserError
from xdeepfm.pipelines import storage

_STREAM_LOG = "_spark_metadata"
_ICEBERG_LOG = "metadata"
_TABLE_LOGS = {"_delta_log": "a Delta", ".hoodie": "a Hudi"}
_LOGS = (*_TABLE_LOGS, _ICEBERG_LOG, _STREAM_LOG)
_ICEBERG_VERSION = re.compile(r"(v\d+|\d{5,}-[0-9a-f-]{36})(\.gz)?\.metadata\.json(\.gz)?")
_ACID_FOLDER = re.compile(r"(base_\d{7}|(delete_)?delta_\d{7}_\d{7}(_\d+)?)(_v\d+)?")
_DATABRICKS_WRITE = re.compile(r"-tid-(\d+)-")
_LOG_THREADS = 16


def is_hidden(name: str) -> bool:
    """Follows Spark, for which `_x=1` is a partition. `NAME_$folder$` is EMR's folder marker."""
    is_partition = "=" in name and not name.startswith(".")
    return (name.startswith((".", "_")) and not is_partition) or name.endswith("_$folder$")


@dataclass(frozen=True)
class ManagedTable:
    """A table whose folder also holds files that were replaced, deleted or never committed."""

    kind: str
    url: str

    def refusal_message(self) -> str:
        fix = (
            f"Set data.format=delta, and name {self.url} itself."
            if self.kind == "a Delta"
            else "Set data.format=table, and give the table's name in Spark's catalog."
        )
        return (
            f"{self.url} is {self.kind} table. Read as plain files, it would also give rows that "
            f"were deleted, replaced or never committed. {fix}"
        )


@dataclass(frozen=True)
class CommitState:
    """The table or the streaming log, if any, that governs the files of a folder."""

    table: ManagedTable | None = None
    stream_files: frozenset[str] | None = None  # the names that a streaming query has committed

    def within(self, url: str, folders: Collection[str]) -> "CommitState":
        """Returns the state inside the folder at `url`, given the names of its subfolders."""
        if self.table:
            return self
        if kind := _table_kind(url, folders):
            return CommitState(ManagedTable(kind, url))
        if _STREAM_LOG in folders:
            return replace(self, stream_files=_stream_files(storage.join(url, _STREAM_LOG)))
        return self

    def is_committed(self, name: str) -> bool:
        return self.stream_files is None or name in self.stream_files


def inherited_state(path: str, url_of: Callable[[str], str], pool: Executor) -> CommitState:
    """Returns the state that a folder inherits. Its parents may be large, so none is listed."""
    children = {}  # maps each parent's URL to the next name on the way down
    while True:
        path, name = posixpath.split(path)
        if not name or not path or is_hidden(name):  # a hidden folder is not part of a table
            break
        children[url_of(path)] = name
    probes = [storage.join(url, log) for url in children for log in _LOGS]
    present = dict(zip(probes, pool.map(_is_readable_folder, probes), strict=True))
    state = CommitState()
    for url, child in reversed(children.items()):
        logs = [log for log in _LOGS if present[storage.join(url, log)]]
        state = state.within(url, [child, *logs])
    return state


def databricks_uncommitted(url: str, names: Collection[str]) -> set[str]:
    """Returns the files of a folder that its Databricks commit markers exclude.

    A write puts its id in its files' names. It begins with `_started_ID`, and ends with
    `_committed_ID`, which lists the files that it added and those that it replaced.
    """
    commits = [name for name in names if name.startswith("_committed_")]
    writes = {name.split("_")[2] for name in names if name.startswith(("_started_", "_committed_"))}
    if not writes:
        return set()
    added: set[str] = set()
    removed: set[str] = set()
    for marker, content in _read_all(url, commits).items():
        try:
            commit = json.loads(content)
            added.update(commit["added"])
            removed.update(commit["removed"])
        except (ValueError, KeyError, TypeError):
            raise _unreadable(marker, "Databricks' commit marker") from None
    tracked = {
        name for name in names if (match := _DATABRICKS_WRITE.search(name)) and match[1] in writes
    }
    return removed | (tracked - added)


def _table_kind(url: str, folders: Collection[str]) -> str | None:
    for log, kind in _TABLE_LOGS.items():
        if log in folders:
            return kind
    if any(_ACID_FOLDER.fullmatch(name) for name in folders):
        return "a Hive ACID"
    if _ICEBERG_LOG in folders:
        names = _names_if_allowed(storage.join(url, _ICEBERG_LOG))
        if any(_ICEBERG_VERSION.fullmatch(name) for name in names):
            return "an Iceberg"
    return None


def _stream_files(log: str) -> frozenset[str]:
    """Returns the names of the files that a streaming query has committed.

    Spark's file sink logs each batch as `N`, and now and then all batches so far as `N.compact`.
    A file's name holds a UUID, so the name alone finds it, even if the folder has been moved.
    """
    matches = (re.fullmatch(r"(\d+)(\.compact)?", name) for name in storage.names(log))
    batches = {match[0]: int(match[1]) for match in matches if match}
    first = max((batches[name] for name in batches if name.endswith(".compact")), default=0)
    names = set()
    for url, content in _read_all(log, [n for n in batches if batches[n] >= first]).items():
        try:
            version, *lines = content.splitlines()
            if version != b"v1":
                raise ValueError(version)
            names |= {unquote(posixpath.basename(json.loads(line)["path"])) for line in lines}
        except (ValueError, KeyError, TypeError):
            raise _unreadable(url, "a streaming query's log") from None
    return frozenset(names)


def _read_all(folder: str, names: Collection[str]) -> dict[str, bytes]:
    urls = [storage.join(folder, name) for name in names]
    with ThreadPoolExecutor(_LOG_THREADS) as pool:
        return dict(zip(urls, pool.map(storage.read_bytes, urls), strict=True))


def _unreadable(url: str, what: str) -> UserError:
    return UserError(
        f"{url} cannot be read as {what}, so the committed files are not known. Set "
        "data.format=table, and give the table's name in Spark's catalog."
    )


# Access is often granted to one folder and to nothing around it. An outage is still an error.


def _is_readable_folder(url: str) -> bool:
    try:
        details = storage.details(url)
    except JobError:
        raise
    except (UserError, OSError):
        return False
    return details is not None and details["type"] == "directory"


def _names_if_allowed(url: str) -> list[str]:
    try:
        return storage.names(url)
    except JobError:
        raise
    except (UserError, OSError):
        return []
