"""Locks on a folder, built from leases so that they work on disks and object stores alike.

A lease is a file in `.lock/` that its holder rewrites as a heartbeat. Another job watches the file
for a change, so no two clocks are compared. To lock a folder, a job creates the next numbered
lease, which only one job can do. A holder that finds a higher number has lost the lock, and writes
nothing more. Each reader has a lease of its own, which blocks only a job that would rebuild.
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
from typing import TypedDict

from xdeepfm.configs.errors import JobError, UserError
from xdeepfm.pipelines import storage

log = logging.getLogger(__name__)
BEAT_SECONDS = 2.0
# The tokens of leases that this process released while the disk was full or the store unreachable.
_unrecorded_releases: set[str] = set()


class _LeaseRecord(TypedDict, total=False):
    """The content of a lease's file."""

    host: str
    pid: int
    machine: str
    token: str  # unique to one lease
    beat: int  # counts the heartbeats
    released: bool


class HeldError(JobError):
    """Another job holds the lock."""


class Lock:
    """An exclusive lock on a folder. Locks with different names do not block each other."""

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
                lease.start_heartbeat()  # last, since nothing would stop it after an error
                self._lease = lease

    def acquire_within(self, seconds: float) -> None:
        """Waits up to `seconds` for another holder to release the lock."""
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
        """Raises JobError if this job has lost the lock to another."""
        if self._lease and self._file(self._newest()) != self._lease.url:
            raise JobError(f"Lost the lock on {self.folder}: this job's heartbeat expired.")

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


# Builders and readers each write their own lease before they look for the other's, so that they
# cannot both go ahead.


@contextlib.contextmanager
def building(folder: str) -> Iterator[Lock]:
    """Locks a folder against readers and other builders."""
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
    """Locks a folder against builders. Any number of jobs may read at once."""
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
        self._heartbeat: threading.Thread | None = None
        self._owner: _LeaseRecord = {
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "machine": _machine(),
            "token": uuid.uuid4().hex,
        }

    def create(self) -> bool:
        """Returns false if another job created the file first."""
        storage.create_new(self.url, json.dumps(self._owner).encode())
        return (_read(self.url) or {}).get("token") == self._owner["token"]

    def start_heartbeat(self) -> None:
        self._heartbeat = threading.Thread(target=self._beat, daemon=True)
        self._heartbeat.start()

    def release(self) -> None:
        self._released.set()
        if self._heartbeat:
            self._heartbeat.join()

    def remove(self) -> None:
        self.release()
        with contextlib.suppress(UserError, OSError):  # it is marked released, or soon expires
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
            except Exception as error:  # the job's own writes report a lasting outage
                log.debug("A heartbeat failed: %s", error)
                if released:
                    _unrecorded_releases.add(self._owner["token"])


def _live_holder(folder: str, leases: list[str]) -> str | None:
    """Watches leases, and describes the first holder that sends a heartbeat.

    Returns None once every lease has been released or has expired.
    """
    lease_seconds = float(os.environ.get("XDEEPFM_LEASE_SECONDS", "60"))
    watched = {url: lease for url in leases if (lease := _read(url)) is not None}
    watched = {url: lease for url, lease in watched.items() if not _has_ended(lease)}
    start, has_logged = time.monotonic(), False
    while watched and time.monotonic() < start + lease_seconds:
        if not has_logged and time.monotonic() > start + 2 * BEAT_SECONDS:
            log.info(
                "The job that holds the lock on %s sends no heartbeat. The lock expires in %.0f "
                "seconds.",
                folder,
                lease_seconds - 2 * BEAT_SECONDS,
            )
            has_logged = True
        time.sleep(BEAT_SECONDS / 8)
        for url, first in list(watched.items()):
            lease = _read(url)
            if lease is None or _has_ended(lease):
                del watched[url]
            elif lease and lease != first:
                return f"process {lease['pid']} on {lease['host']}"
    return None


def _read(url: str) -> _LeaseRecord | None:
    """Returns None if the lease is gone, and an empty record if its file is incomplete."""
    try:
        return json.loads(storage.read_bytes(url))
    except FileNotFoundError:
        return None
    except ValueError:
        return {}


def _has_ended(lease: _LeaseRecord) -> bool:
    died_here = lease.get("machine") == _machine() and not is_running(lease["pid"])
    return bool(lease.get("released")) or died_here or lease.get("token") in _unrecorded_releases


def _machine() -> str:
    """Identifies this boot and PID namespace, outside which a process id means nothing."""
    with open("/proc/sys/kernel/random/boot_id") as boot:
        return f"{boot.read().strip()} {os.readlink('/proc/self/ns/pid')}"


def is_running(pid: int) -> bool:
    try:
        with open(f"/proc/{pid}/stat") as status:
            return status.read().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False
