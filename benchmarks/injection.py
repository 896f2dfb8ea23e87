"""Makes the storage layer fail at a chosen write, in every process that has installed it.

The processes share a small file, which holds the fault and counts the writes. Run as a module, this
is Spark's daemon of Python workers, with the same faults.
"""

import contextlib
import errno
import fcntl
import functools
import json
import os
import signal
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from xdeepfm.configs.errors import JobError
from xdeepfm.pipelines import storage

VARIABLE = "XDEEPFM_FAULT_FILE"
# The index of the URL among each function's arguments.
WRITES = {"publish": 1, "create_new": 0, "remove_file": 0}
READS = ("details", "read_bytes", "open_file", "open_ranges", "names")
rival: list[Callable[[], object]] = []  # starts a second run; set only in the main process


class Killed(BaseException):
    """Simulates a kill: no error handler runs, and every later write fails too."""


def arm(**fault: Any) -> None:
    """Sets the fault, or clears it if there are no arguments.

    A fault has a `kind`, the write `at` which it starts, and the number of operations that it
    `lasts`. A kill also ends the process `group`, if one is given.
    """
    with _state() as state:
        state.clear()
        state.update(fault, writes=0, fired=0)


def counts() -> tuple[int, int]:
    """Returns the number of writes since `arm`, and of operations that the fault has hit."""
    with _state() as state:
        return state["writes"], state["fired"]


@contextlib.contextmanager
def _state() -> Iterator[dict[str, Any]]:
    with open(os.environ[VARIABLE], "r+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        state = json.loads(file.read() or "{}")
        yield state
        file.seek(0)
        file.write(json.dumps(state).ljust(256))  # in one step, since a kill may come at any time


def _due(name: str, url: str) -> dict[str, Any] | None:
    """Returns the fault if it should hit this operation."""
    is_heartbeat = name == "publish" and "/.lock/" in url  # their number depends on timing
    with _state() as state:
        state["writes"] += name in WRITES and not is_heartbeat
        kind = state.get("kind")
        if kind is None or state["writes"] < state["at"] or state["fired"] >= state["lasts"]:
            return None
        if kind == "full disk" and name not in ("publish", "create_new"):
            return None
        if kind == "two runs" and (is_heartbeat or not rival):
            return None
        state["fired"] += 1
        return state


def _with_faults(name: str, original: Callable[..., Any], is_worker: bool) -> Callable[..., Any]:
    @functools.wraps(original)
    def operation(*arguments: Any) -> Any:
        url = arguments[WRITES.get(name, 0)]
        match fault := _due(name, url):
            case {"kind": "two runs"}:
                rival[0]()
            case {"kind": "kill"}:
                if "group" in fault:
                    os.killpg(fault["group"], signal.SIGKILL)
                os.kill(os.getpid(), signal.SIGKILL)  # Spark's workers are in a group of their own
            case {"kind": "simulated kill"}:
                is_main = threading.current_thread() is threading.main_thread()
                raise Killed if is_main and not is_worker else RuntimeError("killed")
            case {"kind": "full disk"}:
                with storage.writing(url):
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            case {"kind": "store away"}:
                raise JobError(f"{url} is out of reach: the drill has cut it off.")
        return original(*arguments)

    return operation


@contextlib.contextmanager
def installed(path: Path | None = None, is_worker: bool = False) -> Iterator[None]:
    if path:
        os.environ[VARIABLE] = str(path)
        path.touch()
        arm()
    originals = {name: getattr(storage, name) for name in (*WRITES, *READS)}
    for name, original in originals.items():
        setattr(storage, name, _with_faults(name, original, is_worker))
    try:
        yield
    finally:
        for name, original in originals.items():
            setattr(storage, name, original)


if __name__ == "__main__":
    from pyspark import daemon

    with installed(is_worker=True):
        daemon.manager()
