"""The worker processes of gpu.py use this module to report, to take turns and to time steps.

It needs only PyTorch, because the peers' environment imports it too.
"""

import json
import sys
import time
from collections.abc import Callable
from importlib import metadata

import torch

REPORT_PREFIX = "report: "  # libraries print to stdout too
LEAST_STEPS = 3


def report(event: str, **values: object) -> None:
    """Sends a result to gpu.py at once, so that the result survives if this worker is cut."""
    print(f"\n{REPORT_PREFIX}{json.dumps({'event': event, **values})}", flush=True)


def report_versions(*packages: str) -> None:
    """Reports the versions of PyTorch, of CUDA and of those packages that are installed."""
    versions = {"torch": torch.__version__, "CUDA": torch.version.cuda}
    for package in packages:
        versions[package] = next((d.version for d in metadata.distributions(name=package)), None)
    report("versions", versions={name: found for name, found in versions.items() if found})


def wait_for_turn() -> None:
    """Blocks until gpu.py gives this worker the machine. The worker exits if gpu.py has gone."""
    report("ready")
    if not sys.stdin.readline():
        sys.exit(1)


def describe_error(error: Exception) -> str:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return "ran out of memory"
    return f"failed: {type(error).__name__}: {' '.join(str(error).split())[:300]}"


def run_steps(step: Callable[[], object], seconds: float, device: str) -> tuple[int, float]:
    """Repeats `step` for at least `seconds`, and returns the steps taken and their wall time.

    The wall time includes the work that the GPU still had queued after the last call.
    """
    synchronize = torch.cuda.synchronize if device == "cuda" else lambda: None
    synchronize()
    steps, start = 0, time.perf_counter()
    while steps < LEAST_STEPS or time.perf_counter() - start < seconds:
        step()
        steps += 1
    synchronize()
    return steps, time.perf_counter() - start
