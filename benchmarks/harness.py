"""What the benchmarks share. It uses the standard library alone, since peers import it too."""

import contextlib
import json
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any


def hardware() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{model[1] if model else platform.machine()}, {len(os.sched_getaffinity(0))} cores"


def own_memory(field: str) -> int:
    """Bytes, from a field of /proc/self/status such as VmRSS, or VmHWM for its peak."""
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def descendants(pid: int) -> list[int]:
    try:
        children = [
            int(child)
            for task in Path(f"/proc/{pid}/task").iterdir()
            for child in (task / "children").read_text().split()
        ]
    except OSError:
        return []
    return [found for child in children for found in (child, *descendants(child))]


def kill_tree(pid: int) -> None:
    """Kills a process that the caller started, and those that it started."""
    for each in [pid, *descendants(pid)]:
        with contextlib.suppress(ProcessLookupError):
            os.kill(each, signal.SIGKILL)


def _resident(pid: int) -> int:
    try:
        return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    except OSError:
        return 0


def measure(python: str, script: str, *arguments: object) -> dict[str, Any]:
    """Runs `script --measure ...` in a new process, which prints a line of JSON.

    Adds `tree_bytes`, the peak resident memory of that process and its descendants added up.
    A page that several of them share counts in each.
    """
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        child = subprocess.Popen(
            [python, script, "--measure", *map(str, arguments)], stdout=out, stderr=errors
        )
        peak = 0
        while child.poll() is None:
            peak = max(peak, sum(map(_resident, [child.pid, *descendants(child.pid)])))
            time.sleep(0.5)
        out.seek(0)
        errors.seek(0)
        if child.returncode:
            sys.exit(f"{script} {arguments} failed:\n{errors.read()[-4000:]}")
        return {
            **json.loads([line for line in out if line.startswith("{")][-1]),
            "tree_bytes": peak,
        }


def verdict(name: str, value: float, least: float | None = None, most: float | None = None) -> bool:
    met = (least is None or value >= least) and (most is None or value <= most)
    target = f"at least {least:g}" if least is not None else f"at most {most:g}"
    print(f"{name}: {value:.3g} (target: {target}) {'met' if met else 'MISSED'}", flush=True)
    return met
