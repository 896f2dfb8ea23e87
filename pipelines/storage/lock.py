"""Leases on a folder, for file systems and object stores alike.

A lease is a file in `.lock/` that its holder rewrites as a heartbeat. Another job watches it for a
change, so no two clocks are compared. To hold a folder alone, a job creates the next numbered
file, which only one job can do. A holder that finds a higher number has lost the folder, and
writes nothing more. Readers have a file each, and keep out only the job that would rebuild.
"""

import contextlib
import json
import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import Future

from xdeepfm.configs.errors import JobError, UserError
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.storage import Json
from xdeepfm.pipelines.storage.threads import in_background

log = logging.getLogger(__name__)
BEAT_SECONDS = 2.0
_unrecorded_releases: set[str] = set()  # this process's tokens, where the disk was full or away


class HeldError(JobError):
    """Another job has the lock."""


class Lock:
    """Holds a folder against other jobs that take a lock of the same name."""

    def __init__(self, folder: str, name: str = "train") -> None:
        self.folder = folder
        self._url = storage.join(folder, ".lock", name)
        self._lease: _Lease | None = None

    def __enter__(self) -> "Lock":
        self.acquire()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def acquire(self) -> None:
        while self._lease is None:
            newest = self._newest()
            self._refuse_if_held(newest)
            lease = _Lease(self._file(newest + 1))
            if lease.create() and self._newest() == newest + 1:
                for name in storage.names(self._url):
                    if name.isdigit() and int(name) < newest:
                        storage.remove_file(storage.join(self._url, name))
                lease.start_heartbeat()  # last, since after an error nothing would stop it
                self._lease = lease

    def acquire_within(self, seconds: float) -> None:
        """Waits for its turn."""
        deadline = time.monotonic() + seconds
        while self._lease is None:
            try:
                self.acquire()
            except HeldError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(BEAT_SECONDS)

    def refuse_if_held(self) -> None:
        self._refuse_if_held(self._newest())

    def check(self) -> None:
        """Raises if this job held the folder, and no longer does."""
        if self._lease and self._file(self._newest()) != self._lease.url:
            raise JobError(f"Another job has taken over {self.folder}, since this one fell silent.")

    def close(self) -> None:
        if self._lease:
            self._lease.release()
            self._lease = None

    def _refuse_if_held(self, number: int) -> None:
        if number and (holder := _live_holder(self.folder, [self._file(number)])):
            raise HeldError(
                f"Another job is working in {self.folder}: {holder}. Wait for it, or choose "
                "another folder."
            )

    def _file(self, number: int) -> str:
        return storage.join(self._url, f"{number:09}")

    def _newest(self) -> int:
        return max((int(name) for name in storage.names(self._url) if name.isdigit()), default=0)


# Each side shows itself before it looks for the other, so they cannot both go ahead.


@contextlib.contextmanager
def building(folder: str) -> Iterator[Lock]:
    """Keeps out readers and other builders."""
    with Lock(folder, "build") as lock:
        readers = storage.join(folder, ".lock", "read")
        leases = [storage.join(readers, name) for name in storage.names(readers) if name.isalnum()]
        if holder := _live_holder(folder, leases):
            raise JobError(
                f"Another job is reading {folder}: {holder}. Wait for it, or choose another folder."
            )
        for url in leases:
            storage.remove_file(url)
        yield lock


@contextlib.contextmanager
def reading(folder: str) -> Iterator[None]:
    """Keeps out builders. Any number of jobs may read at once."""
    lease = _Lease(storage.join(folder, ".lock", "read", uuid.uuid4().hex))
    with contextlib.ExitStack() as held:
        try:
            lease.create()
        except (UserError, OSError, NotImplementedError):
            log.info("%s cannot be written to, so it is read without a lock.", folder)
        else:
            lease.start_heartbeat()
            held.callback(lease.remove)
        Lock(folder, "build").refuse_if_held()
        yield


class _Lease:
    def __init__(self, url: str) -> None:
        self.url = url
        self._released = threading.Event()
        self._heartbeat: Future[None] | None = None
        self._owner = {
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "machine": _machine(),
            "token": uuid.uuid4().hex,
        }

    def create(self) -> bool:
        """False if another job made the file first."""
        storage.create_new(self.url, json.dumps(self._owner).encode())
        return (_read(self.url) or {}).get("token") == self._owner["token"]

    def start_heartbeat(self) -> None:
        self._heartbeat = in_background(self._beat)

    def release(self) -> None:
        self._released.set()
        if self._heartbeat:
            self._heartbeat.result()

    def remove(self) -> None:
        self.release()
        with contextlib.suppress(UserError, OSError):  # it says "released", or soon lapses
            storage.remove_file(self.url)

    def _beat(self) -> None:
        released, beat = False, 0
        while not released:
            released = self._released.wait(BEAT_SECONDS)
            beat += 1
            try:
                storage.write_text(
                    self.url, json.dumps({**self._owner, "beat": beat, "released": released})
                )
            except Exception as error:  # the work itself reports a store that stays away
                log.debug("A heartbeat failed: %s", error)
                if released:
                    _unrecorded_releases.add(str(self._owner["token"]))


def _live_holder(folder: str, leases: list[str]) -> str | None:
    """Watches leases until one beats, or until each has been released or has lapsed."""
    lapse = float(os.environ.get("XDEEPFM_LEASE_SECONDS", "60"))
    watched = {url: lease for url in leases if (lease := _read(url)) is not None}
    watched = {url: lease for url, lease in watched.items() if not _is_over(lease)}
    start, told = time.monotonic(), False
    while watched and time.monotonic() < start + lapse:
        if not told and time.monotonic() > start + 2 * BEAT_SECONDS:
            log.info(
                "The last job in %s has fallen silent. Its lock lapses in %.0f seconds.",
                folder,
                lapse - 2 * BEAT_SECONDS,
            )
            told = True
        time.sleep(BEAT_SECONDS / 8)
        for url, first in list(watched.items()):
            lease = _read(url)
            if lease is None or _is_over(lease):
                del watched[url]
            elif lease and lease != first:
                return f"process {lease['pid']} on {lease['host']}"
    return None


def _read(url: str) -> Json | None:
    """None if it is gone, and empty if it is still being written or was never finished."""
    try:
        return json.loads(storage.read_bytes(url))
    except FileNotFoundError:
        return None
    except ValueError:
        return {}


def _is_over(lease: Json) -> bool:
    died_here = lease.get("machine") == _machine() and not is_running(lease["pid"])
    return bool(lease.get("released")) or died_here or lease.get("token") in _unrecorded_releases


def _machine() -> str:
    """Process ids mean the same only within one boot and one namespace."""
    with open("/proc/sys/kernel/random/boot_id") as boot:
        return f"{boot.read().strip()} {os.readlink('/proc/self/ns/pid')}"


def is_running(pid: int) -> bool:
    try:
        with open(f"/proc/{pid}/stat") as status:
            return status.read().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False
