"""What training writes for other tools: TensorBoard's curves, and torch.profiler's trace."""

import contextlib
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping

import torch
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts import layouts
from xdeepfm.pipelines.storage import ownership

UNPROFILED_STEPS = 3  # the first ones allocate, compile and fill the pipeline
_PREFIX = "events.out.tfevents."


class Curves:
    """Each checkpoint brings a file of the points since the last, as a store cannot append."""

    def __init__(self, url: str) -> None:
        self.url = url
        self._events: list[Event] = []

    def forget_after(self, step: int) -> None:
        ownership.remove(
            self.url, layouts.CURVE_FILES, keep=lambda name: name <= f"{_PREFIX}{step:012}"
        )

    def add(self, step: int, section: str, metrics: Mapping[str, object]) -> None:
        event = Event(wall_time=time.time(), step=step)
        for name, value in metrics.items():
            if isinstance(value, float):
                event.summary.value.add(tag=f"{section}/{name}", simple_value=value)
        self._events.append(event)

    def take(self, step: int) -> Callable[[], None]:
        """A function that writes the points so far."""
        events, self._events = self._events, []

        def write() -> None:
            with storage.create(storage.join(self.url, f"{_PREFIX}{step:012}")) as file:
                for event in [Event(wall_time=time.time(), file_version="brain.Event:2"), *events]:
                    RecordWriter(file).write(event.SerializeToString())

        return write


@contextlib.contextmanager
def profiled(output: str, steps: int | None, rank: int) -> Iterator[Callable[[], None]]:
    """Gives a function to call after each step."""
    if not steps:
        yield lambda: None
        return

    def write(profiler: torch.profiler.profile) -> None:
        url = storage.join(output, "profile", f"rank-{rank}.json")
        with tempfile.TemporaryDirectory() as folder:
            profiler.export_chrome_trace(f"{folder}/trace.json")
            storage.upload(f"{folder}/trace.json", url)

    schedule = torch.profiler.schedule(wait=UNPROFILED_STEPS - 1, warmup=1, active=steps, repeat=1)
    with torch.profiler.profile(schedule=schedule, on_trace_ready=write) as profiler:
        yield profiler.step
