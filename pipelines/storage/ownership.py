"""Decides which files xdeepfm may replace or remove: only those that it wrote.

Before a stage writes in a folder, it *takes* the folder and leaves a marker file there. From then
on xdeepfm owns the entries that the folder's `OwnedPaths` name, and nothing else in it. A folder
cannot be taken while one of those entries holds something that xdeepfm did not make.

Users may keep their own files among ours, so nothing is ever removed recursively.
artifacts/owned.py lists the paths for each kind of folder.
"""

import fnmatch
import functools
import os
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from xdeepfm.configs.errors import UserError
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.storage import stores

_PLACEHOLDERS = {
    "n": r"\d+",
    "n9": r"\d{9,}",
    "n12": r"\d{12}",
    "date": r"\d{4}-\d\d-\d\d(?:T\d\d)?",
    "hex": "[0-9a-f]+",
    "hex6": "[0-9a-f]{6}",
    "hex16": "[0-9a-f]{16}",
    "hex32": "[0-9a-f]{32}",
    "any": ".*",
}
# A process that is killed while it writes leaves a draft. On HDFS the final name may follow.
_DRAFT = re.compile(r"\.xdeepfm-[0-9a-f]{32}(-.+)?")
_MARKER = re.compile(r"\.xdeepfm-[a-z-]+")
_SIGNATURE_BYTES = 2**16
_REMOVAL_THREADS = 16  # an object store needs one request for each file


@functools.cache
def name_pattern(template: str) -> str:
    """Returns the regular expression for a name such as `part-{n}.{csv,parquet}`.

    Braces hold either one of `_PLACEHOLDERS` or a list of choices.
    """
    pattern = ""
    for text, braces in re.findall(r"([^{]*)(?:\{(.*?)\})?", template):
        choices = "|".join(map(re.escape, braces.split(",")))
        pattern += re.escape(text) + (f"(?:{_PLACEHOLDERS.get(braces, choices)})" if braces else "")
    return pattern


class OwnedPaths:
    """The paths, relative to a folder, of the files that xdeepfm writes there.

    A name that people also give their own files, such as `report.html`, needs a `signature`: a
    regular expression that the start of our file matches. Other files by that name are not ours.
    """

    def __init__(self, *paths: "str | OwnedPaths", signature: str = "") -> None:
        self._signatures: dict[str, str] = {}  # by path; empty if any content is ours
        for path in paths:
            self._signatures |= {path: signature} if isinstance(path, str) else path._signatures

    def under(self, folder: str) -> "OwnedPaths":
        """Returns the same paths within a subfolder."""
        paths = self._signatures.items()
        return OwnedPaths(*(OwnedPaths(f"{folder}/{path}", signature=s) for path, s in paths))

    def signature(self, name: str) -> str | None:
        """Returns the signature of our file with this name, or None if we write no such file."""
        for path, signature in self._signatures.items():
            if "/" not in path and re.fullmatch(name_pattern(path), name):
                return signature
        return "" if _DRAFT.fullmatch(name) else None

    def folder(self, name: str) -> "OwnedPaths | None":
        """Returns our paths within the subfolder with this name, or None if we write none there."""
        inner = []
        for path, signature in self._signatures.items():
            first, _, rest = path.partition("/")
            if rest and re.fullmatch(name_pattern(first), name):
                inner.append(OwnedPaths(rest, signature=signature))
        return OwnedPaths(*inner) if inner else None


@dataclass(frozen=True)
class MarkedFolder:
    """One use of a folder, such as a run or a dataset, and the entries that xdeepfm owns in it."""

    name: str
    paths: OwnedPaths
    # Format version 1 wrote no marker. Such a folder is known by an owned file that matches a glob.
    recognised_by: tuple[str, ...] = ("*",)
    # Globs for the other entries that the folder may already hold when it is first taken.
    may_hold: tuple[str, ...] = ("*",)

    @property
    def marker(self) -> str:
        return f".xdeepfm-{self.name}"

    def is_ours(self, url: str) -> bool:
        if storage.exists(storage.join(url, self.marker)):
            return True
        return any(_matches(path, self.recognised_by) for path in our_files(url, self.paths))

    def take(self, url: str) -> None:
        """Marks the folder as ours, unless someone else's files are where ours would go."""
        self.refuse_foreign_files(url)
        if not storage.exists(storage.join(url, self.marker)):
            storage.write_text(storage.join(url, self.marker), f"An xdeepfm {self.name}.\n")

    def refuse_foreign_files(self, url: str) -> None:
        """Raises UserError if an entry that we would own was made by someone else."""
        is_ours = self.is_ours(url)
        for name, is_folder in _entries(url).items():
            entry, signature = storage.join(url, name), self.paths.signature(name)
            if inner := self.paths.folder(name):
                is_foreign = not is_folder or _is_foreign_folder(entry, inner, is_ours)
            elif signature is not None and not name.startswith("."):
                is_foreign = is_folder or not (is_ours and _has_signature(entry, signature))
            else:
                is_foreign = not (is_ours or _matches(name, self.may_hold))
            if is_foreign:
                raise UserError(
                    f"{entry} was not written by xdeepfm, and is where the {self.name}'s files "
                    "would go. Move it, or choose another folder."
                )


def our_files(url: str, paths: OwnedPaths) -> Iterator[str]:
    """Yields the relative path of each file in a folder that xdeepfm wrote."""
    for name, is_folder in _entries(url).items():
        entry = storage.join(url, name)
        if is_folder:
            if inner := paths.folder(name):
                yield from (f"{name}/{path}" for path in our_files(entry, inner))
        elif (signature := paths.signature(name)) is not None and _has_signature(entry, signature):
            yield name


def remove(url: str, paths: OwnedPaths, keep: Callable[[str], bool] = lambda path: False) -> None:
    """Removes our files, except those whose path `keep` accepts, and then the emptied folders."""
    files = {path for path in our_files(url, paths) if not keep(path)}
    # Manifests go first, so that what a killed job leaves never looks complete. Markers go last,
    # innermost first, so that the next job still recognises the remains as ours.
    manifests = {path for path in files if path.endswith(storage.MANIFEST)}
    markers = {path for path in files if _MARKER.fullmatch(os.path.basename(path))}
    one_by_one = ([path] for path in sorted(markers, key=lambda path: -path.count("/")))
    with ThreadPoolExecutor(_REMOVAL_THREADS) as pool:
        for group in (manifests, files - manifests - markers, *one_by_one):
            list(pool.map(storage.remove_file, (storage.join(url, path) for path in group)))
        already_empty = _empty_folders(url, paths) if storage.local_path(url) else ()
        parts = [path.split("/") for path in (*files, *already_empty)]
        for depth in reversed(range(max(map(len, parts), default=0))):
            folders = {storage.join(url, *part[:depth]) for part in parts if len(part) > depth}
            list(pool.map(storage.remove_empty_folder, folders))


def generation_path(generation: int) -> str:
    """Returns a result's subfolder. A replacement is written beside the result it replaces."""
    return "" if generation == 1 else f"generation-{generation}/"


def generations(url: str) -> list[int]:
    """Returns the generations in a folder, newest first. The first is always included."""
    matches = (re.fullmatch(r"generation-(\d+)", name) for name in storage.names(url))
    return sorted({1, *(int(match[1]) for match in matches if match)}, reverse=True)


def with_generations(paths: OwnedPaths) -> OwnedPaths:
    return OwnedPaths(paths, paths.under("generation-{n}"))


def _matches(path: str, globs: tuple[str, ...]) -> bool:
    return any(fnmatch.fnmatchcase(path, glob) for glob in globs)


def _entries(url: str) -> dict[str, bool]:
    """Maps each name in a folder to whether it is a folder too."""
    filesystem, path = stores.locate(url)
    entries = {}
    for name, entry in storage.entries(filesystem, path, url):
        is_linked_folder = entry.get("islink", False) and filesystem.isdir(entry["name"])
        entries[name] = entry["type"] == "directory" or is_linked_folder
    return dict(sorted(entries.items()))


def _empty_folders(url: str, paths: OwnedPaths) -> Iterator[str]:
    """Yields our empty subfolders, such as a released lock's, each with a trailing slash."""
    for name, is_folder in _entries(url).items():
        if is_folder and (inner := paths.folder(name)):
            entry = storage.join(url, name)
            found = _empty_folders(entry, inner) if _entries(entry) else [""]
            yield from (f"{name}/{path}" for path in found)


def _has_signature(url: str, signature: str) -> bool:
    if not signature:
        return True
    try:
        with storage.open_ranges(url) as file:
            start = file.read(_SIGNATURE_BYTES)
    except FileNotFoundError:  # a dangling link
        return False
    return re.search(signature.encode(), start, re.DOTALL) is not None


def _is_foreign_folder(url: str, paths: OwnedPaths, parent_is_ours: bool) -> bool:
    """Returns whether a subfolder holds only other people's files, or one under a name of ours."""
    if not _holds_a_file(url):
        return False
    for name, is_folder in _entries(url).items():
        signature = paths.signature(name)
        if signature and (is_folder or not _has_signature(storage.join(url, name), signature)):
            return True
    return not (parent_is_ours and any(our_files(url, paths)))


def _holds_a_file(url: str) -> bool:
    entries = _entries(url).items()
    return any(not is_folder or _holds_a_file(storage.join(url, n)) for n, is_folder in entries)
