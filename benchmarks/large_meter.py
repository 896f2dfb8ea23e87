"""Measures the time, peak memory and peak disk of all processes that this one starts."""

import contextlib
import os
import re
import threading
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TypedDict

from rigs.processes import descendants

MEMORY_SECONDS, DISK_SECONDS, PROGRESS_SECONDS = 0.2, 1, 60
RISE = 1.02  # of the resident memory, at which the shares of its pages are measured again


class Cost(TypedDict):
    """What one stage took. A page that several processes share counts once in each figure."""

    seconds: float
    memory_bytes: int  # anonymous and shared memory, which the kernel cannot drop
    mapped_bytes: int  # resident pages of mapped files, which it can
    process_bytes: int  # the anonymous and shared memory of the largest process
    disk_bytes: int  # the whole folder, with the log and any open files that have no name
    scratch_bytes: int  # the part of that which is temporary


def folder_bytes(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                total += 512 * os.lstat(f"{parent}/{name}").st_blocks
    return total


def _unnamed_bytes(processes: list[int], folder: Path) -> int:
    sizes = {}
    for pid in processes:
        with contextlib.suppress(OSError):
            for link in Path(f"/proc/{pid}/fd").iterdir():
                with contextlib.suppress(OSError):
                    if os.readlink(link).startswith(str(folder)):
                        status = link.stat()
                        sizes[status.st_ino] = 0 if status.st_nlink else 512 * status.st_blocks
    return sum(sizes.values())


def _memory(pid: int, file: str) -> Counter[str]:
    try:
        text = Path(f"/proc/{pid}/{file}").read_text()
    except OSError:
        return Counter()
    return Counter({key: 1024 * int(size) for key, size in re.findall(r"(\w+):\s+(\d+) kB", text)})


class _Peaks:
    def __init__(self, folder: Path, scratch: Path) -> None:
        self.folder, self.scratch = folder, scratch
        self.highest = Counter[str]()
        self._resident = Counter[str]()  # the highest at which the shares have been measured

    def sample_memory(self, processes: list[int]) -> None:
        """Finding each page's share walks the page tables, so it is done only at a new peak."""
        each = [_memory(pid, "status") for pid in processes]
        held = [status["RssAnon"] + status["RssShmem"] for status in each]
        self.highest |= {"process_bytes": max(held, default=0)}
        resident = Counter(held=sum(held), mapped=sum(status["RssFile"] for status in each))
        if any(size > RISE * self._resident[kind] for kind, size in resident.items()):
            self._resident |= resident
            shares = sum((_memory(pid, "smaps_rollup") for pid in processes), Counter())
            self.highest |= {
                "memory_bytes": shares["Pss_Anon"] + shares["Pss_Shmem"],
                "mapped_bytes": shares["Pss_File"],
            }

    def sample_disk(self, processes: list[int]) -> None:
        unnamed = _unnamed_bytes(processes, self.scratch)
        self.highest |= {
            "disk_bytes": folder_bytes(self.folder) + unnamed,
            "scratch_bytes": folder_bytes(self.scratch) + unnamed,
        }


@contextlib.contextmanager
def measuring(folder: Path, scratch: Path) -> Iterator[Cost]:
    """Yields a record that is filled in when the block ends. `scratch` lies within `folder`."""
    peaks, has_ended = _Peaks(folder, scratch), threading.Event()
    cost = Cost(**dict.fromkeys(Cost.__annotations__, 0))
    started = time.monotonic()

    def sample() -> None:
        processes, next_search, next_line = [], 0.0, started + PROGRESS_SECONDS
        while not has_ended.wait(MEMORY_SECONDS):
            if (now := time.monotonic()) > next_search:  # which may take 1% of a core
                before, processes = time.thread_time(), descendants(os.getpid())
                peaks.sample_disk(processes)
                next_search = now + max(DISK_SECONDS, 100 * (time.thread_time() - before))
            peaks.sample_memory(processes)
            if now > next_line:
                next_line += PROGRESS_SECONDS
                memory, disk = (peaks.highest[key] / 1e9 for key in ("memory_bytes", "disk_bytes"))
                line = f"peaks so far: {memory:.1f} GB of memory, {disk:.1f} GB of disk"
                print(f"  after {now - started:.0f} s, {line}", flush=True)

    sampler = threading.Thread(target=sample, daemon=True)
    sampler.start()
    try:
        yield cost
        cost["seconds"] = time.monotonic() - started
    finally:
        has_ended.set()
        sampler.join()
    peaks.sample_disk([])
    cost.update(peaks.highest)
