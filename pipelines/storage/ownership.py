"""Which files are the product's own. Everything that replaces or removes a file goes through here.

A stage first claims its folder. It then writes a new result beside the old one, checks it,
switches the manifest over to it, and only then removes the old one's files.
"""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from xdeepfm.configs.errors import UserError
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.storage import stores

ANY_CONTENT = ""
SIGNATURE_BYTES = 2**16
# Left by a process that was killed as it wrote. On HDFS the file's own name may follow.
_DRAFT = r"\.xdeepfm-[0-9a-f]{32}(-.+)?"
_MARKER = r"\.xdeepfm-[a-z-]+"
_REMOVERS = 16  # threads, since a store takes a request for each file


@dataclass(frozen=True)
class Layout:
    """What the product writes in a folder. Names are regular expressions."""

    # A name that others use too comes with a signature, which is found early in our file.
    files: Mapping[str, str] = field(default_factory=dict)
    folders: Mapping[str, "Layout"] = field(default_factory=dict)

    def __or__(self, other: "Layout") -> "Layout":
        return Layout({**self.files, **other.files}, {**self.folders, **other.folders})

    def signature(self, name: str) -> str | None:
        files = {**self.files, _DRAFT: ANY_CONTENT}
        return next((files[pattern] for pattern in files if re.fullmatch(pattern, name)), None)

    def folder(self, name: str) -> "Layout | None":
        matches = (pattern for pattern in self.folders if re.fullmatch(pattern, name))
        return next((self.folders[pattern] for pattern in matches), None)


@dataclass(frozen=True)
class Claim:
    """One use of a folder, such as a run or a dataset."""

    name: str
    layout: Layout
    # Folders of format version 1 have no marker, and are known by one of our files at such a path.
    proof: str
    neighbours: str = ".*"  # other names that may be there when the folder is first claimed

    @property
    def marker(self) -> str:
        return f".xdeepfm-{self.name}"

    def is_ours(self, url: str) -> bool:
        if storage.exists(storage.join(url, self.marker)):
            return True
        return any(re.fullmatch(self.proof, path) for path in our_files(url, self.layout))

    def take(self, url: str) -> None:
        """Marks the folder as ours, unless someone else's files are where ours would go."""
        self.refuse_others(url)
        if not storage.exists(storage.join(url, self.marker)):
            storage.write_text(storage.join(url, self.marker), f"An xdeepfm {self.name}.\n")

    def refuse_others(self, url: str) -> None:
        ours = self.is_ours(url)
        for name, is_folder in _entries(url).items():
            place, inner = storage.join(url, name), self.layout.folder(name)
            signature = self.layout.signature(name)
            if inner:
                in_the_way = not is_folder or _is_foreign(place, inner, ours)
            elif signature is not None and not name.startswith("."):
                in_the_way = is_folder or not (ours and _is_signed(place, signature))
            else:
                in_the_way = not (ours or re.fullmatch(self.neighbours, name))
            if in_the_way:
                raise UserError(
                    f"{place} was not written by xdeepfm, and is where the {self.name}'s files "
                    "would go. Move it, or choose another folder."
                )


def our_files(url: str, layout: Layout) -> Iterator[str]:
    """The paths, within a folder, of the files that the product wrote."""
    for name, is_folder in _entries(url).items():
        place = storage.join(url, name)
        if is_folder:
            if inner := layout.folder(name):
                yield from (f"{name}/{path}" for path in our_files(place, inner))
        elif (signature := layout.signature(name)) is not None and _is_signed(place, signature):
            yield name


def remove(url: str, layout: Layout, keep: Callable[[str], bool] = lambda path: False) -> None:
    """Removes our files but those at the paths to `keep`, and the folders that this empties."""
    paths = [path for path in our_files(url, layout) if not keep(path)]
    # Manifests go first, so that no remnant looks whole. Markers go last, so that it is still ours.
    manifests = {path for path in paths if path.endswith(storage.MANIFEST)}
    markers = [path for path in paths if re.fullmatch(_MARKER, os.path.basename(path))]
    inner_first = ([path] for path in sorted(markers, key=lambda path: -path.count("/")))
    with ThreadPoolExecutor(_REMOVERS) as pool:
        for group in (manifests, set(paths).difference(manifests, markers), *inner_first):
            list(pool.map(storage.remove_file, (storage.join(url, path) for path in group)))
        empty = _empty_folders(url, layout) if storage.local_path(url) else ()
        parts = [path.split("/") for path in (*paths, *empty)]
        for depth in reversed(range(max(map(len, parts), default=0))):
            folders = {storage.join(url, *part[:depth]) for part in parts if len(part) > depth}
            list(pool.map(storage.remove_empty_folder, folders))


def _empty_folders(url: str, layout: Layout) -> Iterator[str]:
    """Of ours, such as one whose last lock has been released. Each path ends with a slash."""
    for name, is_folder in _entries(url).items():
        if is_folder and (inner := layout.folder(name)):
            place = storage.join(url, name)
            paths = _empty_folders(place, inner) if _entries(place) else [""]
            yield from (f"{name}/{path}" for path in paths)


def generation_path(generation: int) -> str:
    """Where, within its folder, a result goes. One that replaces another is written beside it."""
    return "" if generation == 1 else f"generation-{generation}/"


def generations(url: str) -> list[int]:
    """Those that a folder may hold, newest first."""
    matches = (re.fullmatch(r"generation-(\d+)", name) for name in storage.names(url))
    return sorted({1, *(int(match[1]) for match in matches if match)}, reverse=True)


def with_generations(layout: Layout) -> Layout:
    return layout | Layout(folders={r"generation-\d+": layout})


def _entries(url: str) -> dict[str, bool]:
    """The names in a folder, and whether each is a folder too."""
    filesystem, path = stores.locate(url)
    entries = {}
    for name, entry in storage.entries(filesystem, path, url):
        is_linked_folder = entry.get("islink", False) and filesystem.isdir(entry["name"])
        entries[name] = entry["type"] == "directory" or is_linked_folder
    return dict(sorted(entries.items()))


def _is_signed(url: str, signature: str) -> bool:
    if signature == ANY_CONTENT:
        return True
    try:
        with storage.open_ranges(url) as file:
            start = file.read(SIGNATURE_BYTES)
    except FileNotFoundError:  # a link to nowhere
        return False
    return re.search(signature.encode(), start, re.DOTALL) is not None


def _is_foreign(url: str, layout: Layout, within_ours: bool) -> bool:
    """Others' files may lie among ours, but not under our names, nor in a folder of their own."""
    entries = _entries(url)
    if not any(_holds_a_file(storage.join(url, name), entries[name]) for name in entries):
        return False
    for name, is_folder in entries.items():
        signature = layout.signature(name)
        if signature and (is_folder or not _is_signed(storage.join(url, name), signature)):
            return True
    return not (within_ours and any(our_files(url, layout)))


def _holds_a_file(url: str, is_folder: bool) -> bool:
    if not is_folder:
        return True
    return any(_holds_a_file(storage.join(url, name), each) for name, each in _entries(url).items())
