"""Passes a sample of the answered requests to another process, without delaying any answer."""

import pickle
import random
import select
import socket
import tempfile
import threading
from collections.abc import Iterator
from dataclasses import dataclass

from xdeepfm.pipelines.scoring.scorer import Scored
from xdeepfm.pipelines.scoring.server.served_model import ModelDescription
from xdeepfm.pipelines.scoring.server.statistics import Recorder

MAX_WAITING_BYTES = 2**24  # in each worker, for each use. More are dropped
SEND_SECONDS = 0.1  # between two batches
FINISH_SECONDS = 5  # for the last batch, when the server stops
_OVERHEAD_BYTES = 2048  # of a sample's Python objects


@dataclass
class Sample:
    model: ModelDescription
    request_id: str
    time: int  # in microseconds since 1970
    body: bytearray  # which is smaller than what it parses to
    scored: Scored

    def size(self) -> int:
        arrays = *self.scored.predictions.values(), *self.scored.looked_up.values()
        return _OVERHEAD_BYTES + len(self.body) + sum(array.nbytes for array in arrays)


class SampleQueue:
    """Carries batches of samples from the workers to one process. Make it before they fork.

    A batch is an unnamed file, whose descriptor is sent. So it arrives whole or not at all,
    whichever process dies. The socket holds only a few.
    """

    def __init__(self, share: float) -> None:
        self.share = share
        self._inlet, self._outlet = socket.socketpair(type=socket.SOCK_DGRAM)
        self._inlet.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)  # the least that is allowed

    def put(self, batch: list[Sample]) -> None:
        """Waits while the queue is full."""
        with tempfile.TemporaryFile() as file:
            pickle.dump(batch, file, pickle.HIGHEST_PROTOCOL)
            file.seek(0)
            socket.send_fds(self._inlet, [b"+"], [file.fileno()])

    def batches(self, channel: socket.socket, drains: bool) -> Iterator[list[Sample]]:
        """Yields a batch, which may be empty, at least once a second until the channel ends."""
        while True:
            ready, *_ = select.select([self._outlet, channel], [], [], 1)
            if channel in ready and not (drains and self._outlet in ready):
                return
            descriptors = socket.recv_fds(self._outlet, 1, 1)[1] if ready else []
            batch = []
            for descriptor in descriptors:
                with open(descriptor, "rb") as file:
                    batch = pickle.load(file)
            yield batch


class Sampler:
    """A worker's end of a queue. A thread sends what has gathered, and only that thread waits."""

    def __init__(self, use: str, queue: SampleQueue, recorder: Recorder) -> None:
        self._metric, self._queue, self._recorder = f"{use}_requests", queue, recorder
        self._waiting: list[Sample] = []
        self._bytes = 0  # of those, and of the batch that is being sent
        self._lock, self._is_finishing = threading.Lock(), threading.Event()
        self._thread: threading.Thread | None = None

    def wants(self) -> bool:
        return random.random() < self._queue.share

    def offer(self, sample: Sample) -> None:
        size = sample.size()
        with self._lock:
            if has_room := not self._bytes or self._bytes + size <= MAX_WAITING_BYTES:
                self._waiting.append(sample)
                self._bytes += size
        if not has_room:
            self._recorder.count(self._metric, "dropped")

    def start(self) -> None:
        self._thread = threading.Thread(target=self._keep_sending, daemon=True)
        self._thread.start()

    def finish(self) -> None:
        assert self._thread is not None
        self._is_finishing.set()
        self._thread.join(FINISH_SECONDS)

    def _keep_sending(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._is_finishing.wait(SEND_SECONDS)
            with self._lock:
                batch, size, self._waiting = self._waiting, self._bytes, []
            try:
                if batch:
                    self._queue.put(batch)
            except OSError:  # the temporary folder is full
                self._recorder.count(self._metric, "dropped", by=len(batch))
            with self._lock:
                self._bytes -= size


class Samplers(dict[str, Sampler]):
    """A worker's samplers, by their use. They send within a `with` block."""

    def __enter__(self) -> None:
        for sampler in self.values():
            sampler.start()

    def __exit__(self, *_: object) -> None:
        for sampler in self.values():
            sampler.finish()
