"""Saves checkpoints in the background, and removes those no longer needed."""

import contextlib
import copy
import logging
import os
import socket
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from xdeepfm.configs.schema import Checkpoints
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts import tensors
from xdeepfm.pipelines.artifacts.checkpoint import Checkpoint, CheckpointSet, Progress, RunSettings
from xdeepfm.pipelines.runtime.memory import free_host_bytes
from xdeepfm.pipelines.storage.lock import Lock
from xdeepfm.pipelines.training.distributed.ranks import Ranks

log = logging.getLogger(__name__)
SPARE = 0.6  # the share of a machine's free memory that its ranks' copies may take
SLOW_SECONDS = 10


class CopyNeed(NamedTuple):
    """Holds the size of a rank's copy of its shards, and the free memory of its machine."""

    machine: str
    size: int
    free: int


def copies_fit(needs: Sequence[CopyNeed]) -> bool:
    totals: Counter[str] = Counter()
    for need in needs:
        totals[need.machine] += need.size
    return all(totals[need.machine] < SPARE * need.free for need in needs)


def _in_background(work: Callable[[], None]) -> Future[None]:
    """Runs work in a daemon thread, which unlike an executor's cannot hold up a failing process."""
    future: Future[None] = Future()

    def run() -> None:
        try:
            work()
            future.set_result(None)
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


class CheckpointSaver:
    def __init__(
        self,
        checkpoint_set: CheckpointSet,
        settings: RunSettings,
        options: Checkpoints,
        ranks: Ranks,
        lock: Lock,
    ) -> None:
        self.checkpoint_set, self.settings, self.options = checkpoint_set, settings, options
        self.ranks, self.lock = ranks, lock
        self._finishing: Future[None] | None = None
        self._saved_at = time.monotonic()
        self._was_copied = False

    def is_overdue(self) -> bool:
        """Says whether a timed save is due.

        It never is while the last is being written, which would stall.
        """
        minutes, is_busy = self.options.minutes, self._finishing and not self._finishing.done()
        return (
            not is_busy and minutes is not None and time.monotonic() - self._saved_at > 60 * minutes
        )

    def save(
        self, parts: tensors.TensorParts, progress: Progress, also: Callable[[], None]
    ) -> None:
        """Starts a save.

        Training waits only for a copy in host memory, or for a local disk if there is no room.

        A thread does the rest. There rank 0 calls `also`, just before the checkpoint becomes
        complete.
        """
        self._wait()
        started, url = time.monotonic(), self.checkpoint_set.url(progress.step)
        checkpoint = Checkpoint(url, self.settings, copy.deepcopy(progress), files={})
        written: Future[None] = Future()
        is_copied = self._has_room(tensors.saved_bytes(parts))
        unwritten = list(tensors.snapshot(parts) if is_copied else parts)

        def write_and_finish() -> None:
            with contextlib.ExitStack() as drafts:
                try:
                    folder = self._write(url, unwritten, drafts)
                finally:
                    unwritten.clear()
                    written.set_result(None)
                self._finish(folder, checkpoint, also)
            if (seconds := time.monotonic() - started) > SLOW_SECONDS:
                log.info(
                    f"The save of step {checkpoint.step:,} took {seconds:,.0f} s to become whole. "
                    "A job that is stopped needs up to twice that."
                )

        self._finishing = _in_background(write_and_finish)
        if not is_copied:
            written.result()
        self._saved_at = time.monotonic()

    def _has_room(self, size: int) -> bool:
        """Gives all ranks one answer.

        If only some waited for the disk, the others would time out.
        """
        if self.ranks.device.type == "cuda" and self._was_copied:
            return True  # the copy is in pinned memory, which torch keeps for the next save
        # Several of torchrun's nodes may share a machine, and so its memory.
        own = CopyNeed(socket.gethostname(), size, free_host_bytes())
        # Another rank may still be finishing the last save, for longer than `train.timeout`.
        self._was_copied = copies_fit(self.ranks.gather(own, self.ranks.background))
        return self._was_copied

    def _write(self, url: str, parts: tensors.TensorParts, drafts: contextlib.ExitStack) -> str:
        """Writes the tensors, and returns their local folder.

        A temporary one lasts until `drafts` closes.
        """
        with storage.drafting(url):
            if folder := storage.local_path(url):
                self.lock.check()
            else:
                folder = drafts.enter_context(
                    tempfile.TemporaryDirectory(prefix="xdeepfm-checkpoint-")
                )
            tensors.write_tensors(folder, parts, self.ranks.background)
        return folder

    def raise_any_failure(self) -> None:
        """Raises the error of a background save that has failed."""
        if self._finishing and self._finishing.done():
            self._wait()

    def wait_on_all_ranks(self) -> None:
        """Holds every rank until rank 0 has written the last manifest."""
        self._wait()
        self.ranks.wait_for_slowest()

    def _wait(self) -> None:
        if self._finishing:
            self._finishing.result()
            self._finishing = None

    def _finish(self, folder: str, checkpoint: Checkpoint, also: Callable[[], None]) -> None:
        self.lock.check()
        checksums = {}
        for name in tensors.files_of_rank(folder, self.ranks.rank):
            checksums[name] = storage.checksum(os.path.join(folder, name)) or 0
            with storage.writing(checkpoint.url):
                storage.publish(os.path.join(folder, name), storage.join(checkpoint.url, name))
        for share in self.ranks.gather(checksums, self.ranks.background):
            checkpoint.files |= share
        if self.ranks.is_leader:
            self.lock.check()
            also()
            checkpoint.write_manifest()
            recent = self.checkpoint_set.checkpoints()[: self.options.keep]
            kept = {step for each in recent for step in (each.step, each.progress.best_step)}
            self.checkpoint_set.remove(lambda step: step < checkpoint.step and step not in kept)
