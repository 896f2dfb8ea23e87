"""Finds and ends the processes that a process has started. It needs only the standard library."""

import contextlib
import ipaddress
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


def listening_addresses(pid: int) -> list[str]:
    """Returns the address of each TCP socket on which a process, or one it started, listens."""
    opened = set()
    for each in [pid, *descendants(pid)]:
        for link in Path(f"/proc/{each}/fd").glob("*"):
            with contextlib.suppress(OSError):
                opened.add(os.readlink(link))
    found = []
    for table in Path(f"/proc/{pid}/net").glob("tcp*"):
        for fields in map(str.split, table.read_text().splitlines()[1:]):
            if fields[3] == "0A" and f"socket:[{fields[9]}]" in opened:
                words = bytes.fromhex(fields[1].partition(":")[0])  # each of 4 bytes, reversed
                packed = b"".join(words[at : at + 4][::-1] for at in range(0, len(words), 4))
                address = ipaddress.ip_address(packed)
                found.append(str(getattr(address, "ipv4_mapped", None) or address))
    return found
