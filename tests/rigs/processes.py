"""Finds and ends the processes that a process has started. It needs only the standard library."""

import contextlib
import os
import signal
from pathlib import Path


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
