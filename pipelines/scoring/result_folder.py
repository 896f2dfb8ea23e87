"""The folder of files that Spark's scoring writes, and how one result replaces another.

Whenever a job is killed, a folder that has `_SUCCESS` holds exactly one whole result, and a result
that was there is given up only for a whole new one.
"""

import contextlib
import ctypes
import os
import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from xdeepfm.configs.errors import UserError
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts import layouts
from xdeepfm.pipelines.storage import ownership

FINISHED = "_SUCCESS"
NEXT = "_next"  # Spark and Arrow pass over a name that starts so
_COPIERS = 16
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2  # Linux's


class ResultFolder:
    def __init__(self, url: str) -> None:
        self.url, self._next = url, storage.join(url, NEXT)
        self.drafts = url  # where the new files go

    def refuse_other_files(self) -> None:
        """Whoever reads the result would take them for scores."""
        layout = layouts.SPARK_RESULT
        others = [
            name
            for name in storage.names(self.url)
            if layout.signature(name) is None and layout.folder(name) is None
        ]
        if others or storage.is_file(self.url):
            raise UserError(
                f"{self.url} holds something other than a Spark result. Choose another name."
            )

    @contextlib.contextmanager
    def drafting(self) -> Iterator[None]:
        """Readies `drafts` for a job's files, and removes those if its input is refused."""
        was_there = storage.exists(self.url)
        if not _is_whole(self.url) and (names := self._whole_drafts()):
            self._copy_in(names)  # a replacement that was cut short
        self.drafts = self._next if _is_whole(self.url) else self.url
        for leftovers in filter(None, [self._next, self._sibling()]):
            _remove(leftovers)
        ownership.remove(self.drafts, layouts.SPARK_RESULT)
        try:
            yield
        except UserError:
            ownership.remove(self.drafts, layouts.SPARK_RESULT)
            storage.remove_empty_folder(self._next if was_there else self.url)
            raise

    def publish(self, names: Sequence[str]) -> None:
        if self.drafts == self.url:
            storage.write_text(storage.join(self.url, FINISHED), "")
            return
        self.refuse_other_files()
        if len(names) == 1 and set(storage.names(self.url)) == {FINISHED, NEXT, *names}:
            self._copy(names[0])  # one file is replaced in one step anywhere
        else:
            storage.write_text(storage.join(self._next, FINISHED), "\n".join(names))
            if not self._exchange():
                self._copy_in(names)
        _remove(self._next)

    def _whole_drafts(self) -> list[str]:
        if not _is_whole(self._next):
            return []
        listed = storage.read_bytes(storage.join(self._next, FINISHED)).decode().split()
        return listed if set(listed) <= set(storage.names(self._next)) else []

    def _exchange(self) -> bool:
        """Swaps the two folders in one step. Returns false where the file system cannot."""
        sibling = self._sibling()
        if sibling is None:
            return False
        folder = os.path.realpath(self.url)
        try:
            shutil.copymode(folder, self._next)
            os.rename(self._next, sibling)
        except OSError:  # the folder is a mount point, or its parent is not ours to write
            return False
        if not _exchanged(sibling, folder):
            os.rename(sibling, self._next)
            return False
        _remove(sibling)
        return True

    def _copy_in(self, names: Sequence[str]) -> None:
        """The drafts stay whole meanwhile, so that a later job can start this again."""
        storage.remove_file(storage.join(self.url, FINISHED))
        with ThreadPoolExecutor(_COPIERS) as pool:
            list(pool.map(self._copy, names))
        kept = set(names)
        ownership.remove(
            self.url, layouts.SPARK_RESULT, lambda path: path in kept or path.startswith(NEXT)
        )
        storage.write_text(storage.join(self.url, FINISHED), "")

    def _copy(self, name: str) -> None:
        with (
            storage.open_file(storage.join(self._next, name)) as draft,
            storage.create(storage.join(self.url, name)) as file,
        ):
            shutil.copyfileobj(draft, file)

    def _sibling(self) -> str | None:
        if storage.local_path(self.url) is None:
            return None
        parent, name = os.path.split(os.path.realpath(self.url))
        return os.path.join(parent, f".xdeepfm-next-{name}")


def _is_whole(url: str) -> bool:
    return storage.exists(storage.join(url, FINISHED))


def _remove(url: str) -> None:
    """The marker goes first, so that no remnant looks whole."""
    if _is_whole(url):
        storage.remove_file(storage.join(url, FINISHED))
    ownership.remove(url, layouts.SPARK_RESULT)
    storage.remove_empty_folder(url)


def _exchanged(first: str, second: str) -> bool:
    """Python has no call for this. NFS refuses it, and only Linux has it."""
    with contextlib.suppress(AttributeError):
        paths = _AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second)
        return bool(ctypes.CDLL(None).renameat2(*paths, _RENAME_EXCHANGE) == 0)
    return False
