"""Walks the folders that a pattern can reach, listing all those at one depth at once."""

import fnmatch
import glob
import os
import posixpath
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass

from xdeepfm.configs.errors import UserError
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.readers import commits
from xdeepfm.pipelines.storage import Details, stores, urls


@dataclass(frozen=True)
class Glob:
    """The parts of a pattern below its first folder. With none, it takes everything there.

    A position is the number of parts matched so far. After `**` a path can be at several.
    """

    parts: Sequence[str] = ()

    @classmethod
    def split(cls, path: str) -> tuple[str, "Glob"]:
        """The folder before the first wildcard, and the rest."""
        parts = path.split("/")
        first = next(index for index, part in enumerate(parts) if glob.has_magic(part))
        rest = [part for part in parts[first:] if part]
        if rest[-1] == "**":
            rest.append("*")
        return "/".join(parts[:first]) or ("/" if path.startswith("/") else ""), cls(rest)

    def step(self, positions: frozenset[int], name: str) -> frozenset[int]:
        """The positions after one more name. Only a literal part matches a hidden name."""
        visible, reached = not commits.is_hidden(name), set()
        for position in positions:
            while position < len(self.parts) and self.parts[position] == "**":
                if visible:
                    reached.add(position)
                position += 1
            if position == len(self.parts):  # within a folder that has matched
                if visible:
                    reached.add(position)
            elif self._matches(self.parts[position], name, visible):
                reached.add(position + 1)
        return frozenset(reached)

    def is_matched(self, positions: frozenset[int]) -> bool:
        return len(self.parts) in positions

    @staticmethod
    def _matches(part: str, name: str, visible: bool) -> bool:
        return visible and fnmatch.fnmatchcase(name, part) if glob.has_magic(part) else name == part


@dataclass(frozen=True)
class _Folder:
    path: str
    positions: frozenset[int]
    scope: commits.Scope


class Walk:
    """Finds the committed files under one pattern. `key` names the pattern in errors."""

    def __init__(self, pattern: str, key: str, pool: Executor) -> None:
        self.filesystem = stores.locate(pattern)[0]
        self._pattern, self._key, self._pool = pattern, key, pool
        self._is_local = storage.local_path(pattern) is not None
        self.matched_a_folder = False

    def url(self, path: str) -> str:
        return path if self._is_local else urls.beside(self._pattern, self.filesystem, path)

    def files(self, root: str, pattern: Glob) -> dict[str, Details]:
        """By path."""
        real_root = os.path.realpath(root) if self._is_local else root.rstrip("/")
        scope = commits.scope_above(real_root, self.url, self._pool)
        found: dict[str, Details] = {}
        level = [_Folder(root, frozenset({0}), scope)]
        while level:
            visits = self._pool.map(lambda folder: self._visit(folder, pattern), level)
            level = []
            for files, folders in visits:
                found |= files
                level += folders
        return found

    def _visit(self, folder: _Folder, pattern: Glob) -> tuple[dict[str, Details], list[_Folder]]:
        url = self.url(folder.path)
        entries = storage.entries(self.filesystem, folder.path, url)
        inner = [name for name, details in entries if details["type"] == "directory"]
        scope = folder.scope.within(url, inner)
        uncommitted = commits.databricks_uncommitted(url, [name for name, _ in entries])
        files, folders = {}, []
        for name, details in entries:
            positions = pattern.step(folder.positions, name)
            path = posixpath.join(folder.path, name)
            if details["type"] == "directory":
                self.matched_a_folder |= pattern.is_matched(positions)
                if positions:
                    its_scope = commits.Scope() if commits.is_hidden(name) else scope
                    folders.append(_Folder(path, positions, its_scope))
            elif pattern.is_matched(positions) and scope.admits(name) and name not in uncommitted:
                if scope.table:
                    raise UserError(f"{self._key}: {scope.table.refusal()}")
                files[path] = self._target(path) if details.get("islink") else details
        return files, folders

    def _target(self, link: str) -> Details:
        """A link such as `latest` often leads to a folder beside it, which would count twice."""
        details = storage.details(self.url(link))
        if details is None or details["type"] == "directory":
            target = "nothing" if details is None else "a folder"
            raise UserError(
                f"{self._key}: {self.url(link)} is a link to {target}. Name what is to be read "
                "itself, or use a pattern that leaves the link out."
            )
        return details
