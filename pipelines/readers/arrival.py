"""Tells whether the files of a day or of a side table have all arrived."""

import posixpath
import re
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

from xdeepfm.pipelines import storage
from xdeepfm.pipelines.storage import File, stores

_DRAFT = re.compile(r"\.(tmp|part|inprogress|_COPYING_)$", re.IGNORECASE)
_PARTITION = re.compile(r"[^=]+=|\d[\dT_-]*$")
_HOUR = re.compile(r"(?:(?:hour|hr|h|hh)=)?([01]?\d|2[0-3])", re.IGNORECASE)


def is_draft(file: File) -> bool:
    return _DRAFT.search(file.url) is not None


def why_unfinished(
    files: Sequence[File], day_paths: Sequence[str], marker: str | None
) -> str | None:
    """Returns the reason to think that more files will come, or None if all have arrived.

    `day_paths` are the patterns that found the files, each cut after the name that has the date.
    """
    depth = min((_depth(path) for path in day_paths), default=None)
    if depth is None:
        depth = _depth(posixpath.dirname(posixpath.commonprefix([file.url for file in files])))
    chains = [_folders_up_to(folder, depth) for folder in {posixpath.dirname(f.url) for f in files}]
    roots = {chain[-1] for chain in chains}
    hours = {storage.join(root, name) for root in roots for name in _hour_names(root)}
    folders = sorted({folder for chain in chains for folder in chain})
    above = {parent for root in roots for parent in _partitioned_parents(root)}

    in_progress = [file.url for file in files if is_draft(file)]
    in_progress += (
        storage.join(each, "_temporary")
        for each in _folders_containing({*folders, *hours, *above}, "_temporary")
    )
    if in_progress:
        return f"{in_progress[0]} is there"
    if not marker:
        return None

    marked = set(_folders_containing(folders, marker))
    for chain in sorted(chains):
        if chain[-1] in marked:
            continue
        if not (marked.intersection(chain) or _is_marked_above(chain[-1], marker, files)):
            return f"{chain[0]} has no {marker}"
        # Neither an hour's marker nor a table's says that no more hours will come.
        own_hours = [_hour(folder) for folder in folders if posixpath.dirname(folder) == chain[-1]]
        if None not in own_hours and own_hours and 23 not in own_hours:
            return f"{chain[-1]} has neither hour 23 nor a {marker} of its own"
    return None


def _depth(url: str) -> int:
    return stores.locate(url)[1].rstrip("/").count("/")


def _folders_up_to(folder: str, depth: int) -> list[str]:
    """Returns the folder and its parents, up to the day's own folder."""
    chain = [folder]
    for _ in range(_depth(folder) - depth):
        chain.append(posixpath.dirname(chain[-1]))
    return chain


def _partitioned_parents(folder: str) -> list[str]:
    """Returns the folders above a partition up to its table's, where Spark keeps `_temporary`."""
    parents = []
    while _PARTITION.match(posixpath.basename(folder)):
        parents.append(folder := posixpath.dirname(folder))
    return parents


def _hour(folder: str) -> int | None:
    match = _HOUR.fullmatch(posixpath.basename(folder))
    return int(match[1]) if match else None


def _hour_names(root: str) -> list[str]:
    return [name for name in storage.names(root) if _hour(name) is not None]


def _is_marked_above(root: str, marker: str, files: Sequence[File]) -> bool:
    """Looks for a marker that is newer than the files, above Spark's `key=value` folders."""
    while "=" in posixpath.basename(root):
        root = posixpath.dirname(root)
        if storage.exists(url := storage.join(root, marker)):
            with ThreadPoolExecutor(32) as pool:
                newest = max(pool.map(storage.modified, (file.url for file in files)))
            return storage.modified(url) >= newest
    return False


def _folders_containing(folders: Iterable[str], name: str) -> list[str]:
    folders = sorted(folders)
    with ThreadPoolExecutor(32) as pool:
        found = pool.map(storage.exists, (storage.join(folder, name) for folder in folders))
        return [folder for folder, is_there in zip(folders, found, strict=True) if is_there]
