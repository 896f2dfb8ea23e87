"""Verifies the checksums of the files that scoring reads, and memory-maps those files.

What is mapped is an unnamed copy in the temporary folder. If the file itself were mapped, a `cp`
over it would change a running model's weights, or kill the process with SIGBUS. Processes on one
machine share the copy of a large file, and the kernel frees a copy when its last process ends.
"""

import contextlib
import fcntl
import logging
import os
import re
import tempfile
import time
import weakref
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import IO

import numpy as np
import pyarrow as pa

from xdeepfm.pipelines import storage
from xdeepfm.pipelines.storage import DamagedError, naming_full_disks

log = logging.getLogger(__name__)
BLOCK_BYTES = 2**26  # each block has its own CRC-32, so that threads can share the work
READ_BYTES = 2**20  # stays in the processor's cache between the read, the CRC and the write
SHARED_BYTES = 2**26  # smaller copies are not shared, since sharing costs a descriptor
THREADS = 8
STALE_SECONDS = 3600  # no copy takes this long, so an older list with no holder is of no use


def block_checksums(url: str, size: int, copy: IO[bytes] | None = None) -> list[int]:
    """Returns the CRC-32 of each block of a file, and writes the blocks to `copy` if given."""

    def checksum(start: int) -> int:
        total = 0
        with storage.open_file(url) as file:
            file.seek(start)
            for place in range(start, min(size, start + BLOCK_BYTES), READ_BYTES):
                content = file.read(READ_BYTES)
                total = zlib.crc32(content, total)
                if copy:
                    os.pwrite(copy.fileno(), content, place)
        return total

    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(checksum, range(0, size, BLOCK_BYTES)))


def written_checksums(file: IO[bytes]) -> list[int]:
    """Returns the checksums of a file that `storage.create` is about to publish."""
    file.flush()
    return block_checksums(file.name, file.tell())


@dataclass(frozen=True)
class ListedFile:
    """A file with the size and checksums that its manifest lists."""

    url: str
    size: int
    checksums: list[int] | None  # None for a format version that had no checksums
    remedy: str  # tells the user what to do if the file is damaged

    def damaged(self, cause: str) -> DamagedError:
        return DamagedError(f"{self.url} is damaged or gone: {cause}. {self.remedy}")

    def verify(self) -> None:
        with self._reading():
            if self.checksums is not None:
                self._compare(block_checksums(self.url, self.size))

    def state(self) -> list[object]:
        """Returns a value that changes if the file or its listing does."""
        return [{storage.absolute(self.url): storage.revision(self.url)}, self.checksums]

    def mapped(self, in_place: bool = False, share: bool = False) -> np.ndarray:
        """Returns the verified bytes, read-only. A short task may skip the copy with `in_place`.

        With `share`, the copy is shared even if it is small.
        """
        path = storage.local_path(self.url)
        if path is None:
            with self._reading(), naming_full_disks(f"a copy of {self.url}"):
                return self._mapped_copy(share)
        if not in_place:
            try:
                with self._reading():
                    return self._mapped_copy(share)
            except OSError as error:
                log.warning(
                    f"{self.url} is mapped in place, since the temporary folder cannot hold a copy "
                    f"({error.strerror}). Writing over it would break this process. Set TMPDIR to "
                    "a folder with more room."
                )
        self.verify()
        with self._reading():
            return _map(path)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        found = storage.details(self.url)
        if found is None:
            raise self.damaged("there is no such file")
        if found["size"] != self.size:
            raise self.damaged(f"it has {found['size']:,} bytes in place of {self.size:,}")
        try:
            yield
        except FileNotFoundError:
            if storage.exists(self.url):  # so what is missing is the temporary folder
                raise
            raise self.damaged("there is no such file") from None

    def _compare(self, found: list[int]) -> None:
        if self.checksums not in (None, found):
            raise self.damaged("its checksum differs from the one in the manifest")

    def _mapped_copy(self, share: bool) -> np.ndarray:
        if share or self.size >= SHARED_BYTES:
            return shared_copy(self.state(), self._copy)
        with _new_copy(self._copy) as copy:
            return _map(_path_of(copy))

    def _copy(self, copy: IO[bytes]) -> None:
        os.posix_fallocate(copy.fileno(), 0, self.size)  # a full disk fails at once
        self._compare(block_checksums(self.url, self.size, copy))


# Shared copies. A key is JSON content that determines a copy's bytes.


def shared_copy(key: object, write: Callable[[IO[bytes]], None]) -> np.ndarray:
    """Maps the copy that some process of this user holds, or else one that `write` fills."""
    flags = os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW
    with open(os.open(_holders_path(key), flags, 0o600), "r+") as holders:
        fcntl.lockf(holders, fcntl.LOCK_EX)
        held = _open_held_copy(holders)
        if held is None:
            holders.truncate(0)
            _remove_stale_lists()
            held = _new_copy(write)
        print(_path_of(held, os.getpid()), _identity(held), file=holders)
    content = _map(_path_of(held))
    weakref.finalize(content, held.close)
    return content


def held_copy(key: object) -> np.ndarray | None:
    """Maps a copy only if some process holds it already."""
    held = _copy_listed_at(_holders_path(key))
    if held is None:
        return None
    with held:
        return _map(_path_of(held))


def _new_copy(write: Callable[[IO[bytes]], None]) -> IO[bytes]:
    with contextlib.ExitStack() as on_failure:
        copy = on_failure.enter_context(tempfile.TemporaryFile())
        write(copy)
        copy.flush()
        on_failure.pop_all()
    return copy


def _holders_path(key: object) -> str:
    """Returns the path of the list of processes that have held a copy."""
    name = f"xdeepfm-copy-{storage.fingerprint([os.getuid(), key])}"
    return os.path.join(tempfile.gettempdir(), name)


def _copy_listed_at(path: str) -> IO[bytes] | None:
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW)) as holders:
            return _open_held_copy(holders)
    except FileNotFoundError:
        return None


def _remove_stale_lists() -> None:
    """Removes the old lists whose copies are gone, since a server makes some for each version."""
    with contextlib.suppress(OSError), os.scandir(tempfile.gettempdir()) as entries:
        for entry in entries:
            if re.fullmatch("xdeepfm-copy-[0-9a-f]{16}", entry.name):
                with contextlib.suppress(OSError, ValueError):
                    _remove_if_stale(entry)


def _remove_if_stale(entry: os.DirEntry[str]) -> None:
    status = entry.stat(follow_symlinks=False)
    if status.st_uid == os.getuid() and status.st_mtime < time.time() - STALE_SECONDS:
        if held := _copy_listed_at(entry.path):
            held.close()
        else:
            os.remove(entry.path)


def _open_held_copy(holders: IO[str]) -> IO[bytes] | None:
    """Opens the copy through /proc, if a listed process still has it open."""
    for line in holders.readlines():
        path, _, identity = line.strip().partition(" ")
        with contextlib.suppress(OSError):
            if os.path.isfile(path):  # by now the descriptor may be a pipe, which would block
                copy = open(path, "rb")  # noqa: SIM115
                if _identity(copy) == identity and os.fstat(copy.fileno()).st_uid == os.getuid():
                    return copy
                copy.close()
    return None


def _identity(copy: IO[bytes]) -> str:
    """Returns text that distinguishes a copy from a later file with its descriptor and inode."""
    status = os.fstat(copy.fileno())
    return f"{status.st_dev} {status.st_ino} {status.st_size} {status.st_ctime_ns}"


def _path_of(copy: IO[bytes], process: int | str = "self") -> str:
    return f"/proc/{process}/fd/{copy.fileno()}"


def _map(path: str) -> np.ndarray:
    """Maps a file with Arrow, which unlike `mmap` holds no descriptor. Lookups have many files."""
    with pa.memory_map(path) as file:
        return np.frombuffer(memoryview(file.read_buffer()).toreadonly(), np.uint8)
