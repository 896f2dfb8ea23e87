"""What each of the server's processes counts, and the board on which they all read it."""

import bisect
import contextlib
import fcntl
import os
import pickle
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import IO

import numpy as np

from xdeepfm.pipelines.scoring.server.reloading import CurrentModel
from xdeepfm.pipelines.scoring.server.served_model import ModelState

PUBLISH_SECONDS = 0.5  # the most by which another process's counts are out of date
LOG, SHADOW = "log", "shadow"  # the uses of a sample of requests
Key = tuple[str, ...]  # a metric's name, and then its labels' values


@dataclass
class Statistics:
    """The counts of one process, and of those that it has replaced."""

    pid: int = 0
    in_flight: int = 0
    counts: Counter[Key] = field(default_factory=Counter)
    # Each has a count for each bucket, one for larger values, and then the values' sum.
    histograms: dict[Key, list[float]] = field(default_factory=dict)
    is_shadow: bool = False
    is_load_failing: bool | None = None  # None for a process that has no model to load
    model: ModelState | None = None


class Board:
    """Has an unnamed file for each process. Make them all before the first fork."""

    def __init__(self) -> None:
        self._files: list[IO[bytes]] = []

    def recorder(self) -> "Recorder":
        self._files.append(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
        return Recorder(self._files[-1], self._files)


class Recorder:
    def __init__(self, own: IO[bytes], files: Sequence[IO[bytes]]) -> None:
        self._own, self._files = own, files
        self._current: CurrentModel | None = None
        self._counting, self._using_files = threading.Lock(), threading.Lock()
        self.statistics = Statistics()

    def start(self, current: CurrentModel | None = None, is_shadow: bool = False) -> None:
        """Takes over any earlier process's counts, so that none falls, and keeps publishing."""
        earlier, self._current = _read(self._own), current
        self.statistics = Statistics(os.getpid(), 0, earlier.counts, earlier.histograms, is_shadow)
        self.publish()
        threading.Thread(target=self._keep_publishing, daemon=True).start()

    def count(self, *key: str, by: float = 1) -> None:
        with self._counting:
            self.statistics.counts[key] += by  # type: ignore[assignment]

    def observe(self, *key: str, buckets: Sequence[float], values: float | np.ndarray) -> None:
        with self._counting:
            found = self.statistics.histograms.setdefault(key, [0] * (len(buckets) + 2))
            for value in values.tolist() if isinstance(values, np.ndarray) else [values]:
                found[bisect.bisect_left(buckets, value)] += 1
                found[-1] += value

    def publish(self) -> None:
        with self._using_files:
            if self._current:
                self.statistics.is_load_failing = self._current.is_failing
                model = self._current.model
                self.statistics.model = model.state() if model else None
            with self._counting:
                content = pickle.dumps(self.statistics)
            with _locked(self._own), contextlib.suppress(OSError):  # the disk may be full
                os.pwrite(self._own.fileno(), content, 0)

    def of_all_processes(self) -> list[Statistics]:
        """Reads only published counts, so they never fall from one worker's answer to the next."""
        self.publish()
        with self._using_files:
            return list(map(_read, self._files))

    def _keep_publishing(self) -> None:
        while True:
            time.sleep(PUBLISH_SECONDS)
            self.publish()


@contextlib.contextmanager
def _locked(file: IO[bytes]) -> Iterator[None]:
    """Holds a lock that ends with its process."""
    fcntl.lockf(file, fcntl.LOCK_EX)
    try:
        yield
    finally:
        fcntl.lockf(file, fcntl.LOCK_UN)


def _read(file: IO[bytes]) -> Statistics:
    with _locked(file):
        content = os.pread(file.fileno(), os.fstat(file.fileno()).st_size, 0)
    with contextlib.suppress(Exception):  # it is empty, or its writer was killed midway
        return pickle.loads(content)
    return Statistics()
