"""Lets a retraining version store only what changed, and inherit the rest from earlier versions.

A version's bundle, its checkpoint and its vocabulary each have a *chain*: a list of *links*, oldest
first. The first link is a whole copy, and each later one holds one version's changes. A manifest
lists every file that it inherits, with its checksums, so reading a chain needs no earlier manifest,
and pruning keeps just the files that are listed.
"""

import posixpath
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts.owned import VERSION_NAME
from xdeepfm.pipelines.artifacts.verified import ListedFile, block_checksums

SMALLEST_BYTES = 2**26  # anything smaller is always written whole
MAX_LINKS = 48
MAX_CHANGES = 0.5  # what a chain may hold besides one whole copy, as a share of one


@dataclass(frozen=True)
class ChainFile:
    """A file of a link. Its path is relative to the folder of the manifest that lists it."""

    path: str
    size: int
    checksums: list[int]  # see verified.py

    @classmethod
    def of(cls, folder: str, path: str) -> "ChainFile":
        """Reads a file to find its checksums."""
        url = resolve(folder, path)
        size = storage.size(url)
        return cls(path, size, block_checksums(url, size))

    def url(self, folder: str) -> str:
        return resolve(folder, self.path)

    def inherited(self, parent_folder: str, folder: str) -> "ChainFile":
        """Returns a file of the parent's manifest as the manifest in `folder` must list it."""
        return replace(self, path=relative(self.url(parent_folder), folder))

    def listed(self, folder: str, own_remedy: str | None = None) -> ListedFile:
        url = self.url(folder)
        return ListedFile(url, self.size, self.checksums, own_remedy or remedy(url))


Link = list[ChainFile]


def read_links(stored: Iterable[Iterable[Mapping[str, Any]]]) -> list[Link]:
    return [[ChainFile(**file) for file in link] for link in stored]


def inherit(links: Iterable[Link], parent_folder: str, folder: str) -> list[Link]:
    """Returns the links of the parent's manifest as the manifest in `folder` must list them."""
    return [[file.inherited(parent_folder, folder) for file in link] for link in links]


def urls(links: Iterable[Link], folder: str) -> list[str]:
    return [file.url(folder) for link in links for file in link]


def sizes(links: Iterable[Link]) -> list[int]:
    return [sum(file.size for file in link) for link in links]


def allowance(whole_bytes: int, link_bytes: Sequence[int]) -> int:
    """Returns the most bytes that a new link may have. With more, a whole copy is written.

    `whole_bytes` is the size of that copy, and `link_bytes` has the sizes of the parent's links. So
    a chain's length and its total size are both bounded. 0 means that no link may be added.
    """
    if whole_bytes < SMALLEST_BYTES or not 0 < len(link_bytes) < MAX_LINKS:
        return 0
    unused = max(0, link_bytes[0] - whole_bytes)  # as after a feature is removed
    return max(0, int(MAX_CHANGES * whole_bytes) - sum(link_bytes[1:]) - unused)


def can_inherit(parent_folder: str, folder: str) -> bool:
    """Returns whether two folders lie in different versions of one retraining folder."""
    parent, own = version_of(parent_folder), version_of(folder)
    return bool(parent and own and parent[0] == own[0] and parent[1] != own[1])


def version_of(url: str) -> tuple[str, str] | None:
    """Returns the retraining folder and the name of the version that a URL lies in, if any."""
    found = re.fullmatch(rf"(.*)/versions/({VERSION_NAME})(?:/.*)?", storage.absolute(url))
    return (found[1], found[2]) if found else None


def remedy(url: str) -> str:
    """Tells the user what to do about a damaged file that several versions may need."""
    output, name = version_of(url) or ("OUTPUT", "its own")
    return (
        f"Later versions inherit this file from version {name}. Restore it, choose a version that "
        f"does not need it with `xdeepfm rollback {output} --to NAME`, or run `xdeepfm retrain` "
        "with --rebuild."
    )


def resolve(folder: str, path: str) -> str:
    """Returns the URL of a relative path. An object store would not understand its `..`."""
    url = storage.absolute(folder).rstrip("/")
    while path.startswith("../"):
        url, path = posixpath.dirname(url), path[3:]
    return storage.join(url, path)


def relative(url: str, folder: str) -> str:
    return posixpath.relpath(f"/{storage.absolute(url)}", f"/{storage.absolute(folder)}")
