"""Measures the memory available to this process, which a container's cgroup may limit."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

CGROUPS, PROCESS_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# For cgroup v2 and v1: the file with the limit, and the counters of unreclaimable memory.
_CGROUP_FILES = {
    "": ("memory.max", "anon|shmem"),
    "memory": ("memory.limit_in_bytes", "total_rss|total_shmem"),
}
_CGROUP_EVENTS = {"": "memory.events", "memory": "memory.oom_control"}


def host_bytes() -> int:
    return min([_meminfo("MemTotal"), *(limit for limit, _ in _cgroup_limits())])


def free_host_bytes() -> int:
    return min([_meminfo("MemAvailable"), *(limit - used for limit, used in _cgroup_limits())])


def oom_kills() -> int:
    """Returns how many processes in this cgroup the kernel has killed for lack of memory."""
    for controllers, folder in _cgroups():
        with contextlib.suppress(OSError, IndexError):  # the cgroup is hidden or lacks the counter
            events = (folder / _CGROUP_EVENTS[controllers]).read_text()
            return int(re.findall(r"(?m)^oom_kill (\d+)", events)[0])
    return 0


def _meminfo(key: str) -> int:
    return 1024 * int(re.findall(rf"{key}:\s*(\d+)", Path("/proc/meminfo").read_text())[0])


def _cgroup_limits() -> Iterator[tuple[int, int]]:
    """Yields the limit and the unreclaimable bytes of this process's cgroup and its ancestors."""
    for controllers, folder in _cgroups():
        limit_file, held = _CGROUP_FILES[controllers]
        with contextlib.suppress(OSError, ValueError):  # the cgroup is hidden or has no limit
            used = re.findall(rf"(?m)^(?:{held}) (\d+)", (folder / "memory.stat").read_text())
            yield int((folder / limit_file).read_text()), sum(map(int, used))


def _cgroups() -> Iterator[tuple[str, Path]]:
    """Yields the controllers and the folder of this process's memory cgroup and its ancestors."""
    for line in PROCESS_CGROUPS.read_text().splitlines() if PROCESS_CGROUPS.exists() else []:
        _, controllers, path = line.split(":", 2)
        if controllers in _CGROUP_FILES:
            for group in (Path(path), *Path(path).parents):
                yield controllers, CGROUPS / controllers / group.relative_to("/")
