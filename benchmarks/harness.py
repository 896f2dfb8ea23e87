"""What the benchmarks share. It uses the standard library alone, since peers import it too."""

import contextlib
import json
import math
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rigs.processes import descendants

FIELDS, DIM, BATCH, TABLE_ROWS = 39, 10, 4096, 2_000_000
PAPER = [200, 200, 200]
SHAPES = {"paper": (PAPER, [400, 400]), "narrow": ([16, 16], [400, 400, 400])}  # CIN and DNN
# The peers get the allocator settings that xdeepfm's ranks give themselves.
SAME_FOR_ALL = {
    "OMP_NUM_THREADS": "1",
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**28),
}


def hardware() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{model[1] if model else platform.machine()}, {len(os.sched_getaffinity(0))} cores"


def own_memory(field: str) -> int:
    """Bytes, from a field of /proc/self/status such as VmRSS, or VmHWM for its peak."""
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def cpu_seconds() -> float:
    """Covers this process and those that it has started, Spark's among them."""
    ticks = 0
    for pid in (os.getpid(), *descendants(os.getpid())):
        with contextlib.suppress(OSError):
            fields = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()
            ticks += sum(map(int, fields[11:15]))
    return ticks / os.sysconf("SC_CLK_TCK")


def _resident(pid: int) -> int:
    try:
        return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    except OSError:
        return 0


def _worker_peak(pid: int) -> int:
    """The most that a process has held, if it is one of Spark's Python workers."""
    with contextlib.suppress(OSError, IndexError):
        if b"pyspark.daemon" in Path(f"/proc/{pid}/cmdline").read_bytes():
            status = Path(f"/proc/{pid}/status").read_text()
            return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0])
    return 0


def measure(python: str, script: str, *arguments: object, **env: str) -> dict[str, Any]:
    """Runs `script --measure ...` in a new process, which prints a line of JSON.

    Adds `tree_bytes`, the peak resident memory of that process and its descendants added up.
    A page that several of them share counts in each. `worker_bytes` is the largest peak of one of
    Spark's Python workers.
    """
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        child = subprocess.Popen(
            [python, script, "--measure", *map(str, arguments)],
            stdout=out,
            stderr=errors,
            env=os.environ | env,
        )
        peak = worker = 0
        while child.poll() is None:
            processes = [child.pid, *descendants(child.pid)]
            peak = max(peak, sum(map(_resident, processes)))
            worker = max(worker, *map(_worker_peak, processes))
            time.sleep(0.5)
        out.seek(0)
        errors.seek(0)
        if child.returncode:
            sys.exit(f"{script} {arguments} failed:\n{errors.read()[-4000:]}")
        return {
            **json.loads([line for line in out if line.startswith("{")][-1]),
            "tree_bytes": peak,
            "worker_bytes": worker,
        }


def seconds_per_row(step: Callable[[], object], rows: int) -> float:
    """The quickest of at least three steps, or two slow ones, over at least two seconds."""
    times: list[float] = []
    while sum(times) < 2 or len(times) < (2 if sum(times) > 10 else 3):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return min(times) / rows


@dataclass
class Verdict:
    name: str
    value: float
    target: float
    met: bool
    speed: bool  # whether it is a ratio to a peer's speed

    def __bool__(self) -> bool:
        return bool(self.met)


def verdict(
    name: str, value: float, least: float | None = None, most: float = math.inf, speed: bool = False
) -> Verdict:
    met = (least is None or value >= least) and value <= most
    target = f"at least {least:g}" if least is not None else f"at most {most:g}"
    print(f"{name}: {value:.3g} (target: {target}) {'met' if met else 'MISSED'}", flush=True)
    return Verdict(name, value, most if least is None else least, met, speed)
