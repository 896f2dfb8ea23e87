"""Shows training's progress: a bar or log lines, TensorBoard curves and profiler traces."""

import contextlib
import logging
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping

import torch
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter
from tqdm import tqdm

from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts import owned
from xdeepfm.pipelines.artifacts.checkpoint import Progress
from xdeepfm.pipelines.artifacts.results import Metrics, metric_value, select_metrics
from xdeepfm.pipelines.evaluation.ranking import describe_ranking
from xdeepfm.pipelines.resume.schedule import Schedule
from xdeepfm.pipelines.storage import ownership
from xdeepfm.pipelines.tracking.tracker import Tracker
from xdeepfm.pipelines.training.distributed.sharded_model import ShardedModel

UNPROFILED_STEPS = 3  # the first ones allocate, compile and fill the pipeline
_PREFIX = "events.out.tfevents."
log = logging.getLogger(__name__)
LINE_SECONDS = 30
CURVE_POINTS = 100


class Curves:
    """Collects TensorBoard's points.

    Each checkpoint writes a new file, since a store cannot append.
    """

    def __init__(self, url: str) -> None:
        self.url = url
        self._events: list[Event] = []

    def forget_after(self, step: int) -> None:
        ownership.remove(
            self.url, owned.CURVE_FILES, keep=lambda name: name <= f"{_PREFIX}{step:012}"
        )

    def add(self, step: int, section: str, metrics: Mapping[str, object]) -> None:
        event = Event(wall_time=time.time(), step=step)
        for name, value in metrics.items():
            if isinstance(value, float) and not name.endswith("_chance"):  # which never changes
                event.summary.value.add(tag=f"{section}/{name}", simple_value=value)
        self._events.append(event)

    def take(self, step: int) -> Callable[[], None]:
        """Takes the points so far, and returns a function that writes them."""
        events, self._events = self._events, []

        def write() -> None:
            with storage.create(storage.join(self.url, f"{_PREFIX}{step:012}")) as file:
                for event in [Event(wall_time=time.time(), file_version="brain.Event:2"), *events]:
                    RecordWriter(file).write(event.SerializeToString())

        return write


@contextlib.contextmanager
def profiled(output: str, steps: int | None, rank: int) -> Iterator[Callable[[], None]]:
    """Profiles some steps, and yields a function to call after each step."""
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


def describe_metrics(metrics: Metrics) -> str:
    return f"{describe_ranking(metrics)}, logloss {metrics['logloss']:.4f}"


def describe_model(name: str, model: ShardedModel) -> str:
    device = "GPU" if model.ranks.device.type == "cuda" else "CPU"
    ranks = f"{model.ranks.size} {device} {'rank' if model.ranks.size == 1 else 'ranks'}"
    towers, tables = model.count_weights()
    counts = Counter(table["sharding"] for table in model.placement)
    shardings = ", ".join(f"{count} {sharding}" for sharding, count in counts.items())
    return f"{name} on {ranks}: {towers:,} tower weights and {tables:,} in tables ({shardings})"


def add_to_curve(curve: list[list[float]], step: int, loss: float, rows: int) -> None:
    """Adds a point: its last step, summed loss and rows.

    Neighbouring points merge as the run grows.
    """
    curve.append([step, loss, rows])
    if len(curve) > CURVE_POINTS:
        ends = [0, *(point[0] for point in curve)]
        at = min(range(CURVE_POINTS), key=lambda at: ends[at + 2] - ends[at])
        first, second = curve[at : at + 2]
        curve[at : at + 2] = [[second[0], first[1] + second[1], first[2] + second[2]]]


class Monitor:
    def __init__(
        self,
        schedule: Schedule,
        progress: Progress,
        curves: Curves,
        step_taken: Callable[[], None],
        is_leader: bool,
        tracker: Tracker | None,
    ) -> None:
        self.schedule, self.progress, self.curves = schedule, progress, curves
        self.step_taken = step_taken  # tells the profiler
        self._tracker = tracker
        self._bar: tqdm | None = None
        self._on_terminal = is_leader and sys.stdout.isatty()
        self._line_at = time.monotonic()
        self._clock = time.perf_counter()
        self._validated_at = progress.step, Counter(progress.seconds)

    def restart_clock(self) -> None:
        """Restarts the training clock, so that validating and saving do not count as training."""
        self._clock = time.perf_counter()

    def log_steps(self, steps: int, loss: float, waited: float) -> None:
        """Records the last steps.

        `loss` is summed over their rows, and `waited` is their wait for data.
        """
        progress, seconds = self.progress, time.perf_counter() - self._clock
        rows = self.schedule.rows_between(progress.step - steps, progress.step)
        progress.loss += loss
        add_to_curve(progress.curve, progress.step, loss, rows)
        for name, spent in (("training", seconds), ("waiting_for_data", waited)):
            progress.seconds[name] = progress.seconds.get(name, 0) + spent
        point = {"logloss": loss / rows, "rows_per_second": rows / seconds, "rate": progress.rate}
        self.curves.add(progress.step, "train", point)
        if self._tracker:
            self._tracker.follow(progress)
        self._show(f"loss {loss / rows:.4f}, {self._speed()}")

    def log_validation(self, metrics: Metrics) -> None:
        progress, entry = self.progress, self.progress.history[-1]
        self.curves.add(progress.step, "valid", metrics)
        if self._tracker:
            self._tracker.follow(progress)
        self.close()
        followed = self.schedule.train.monitor
        shown = ("auc", "logloss", "top_k", followed, f"{followed}_chance")
        valid = describe_metrics(select_metrics(metrics, *shown))
        if "with_position" in metrics:
            valid = f"with the logged position: {valid}"
        for name, own in metrics.get("tasks", {}).items():
            key, title = ("rmse", "RMSE") if "rmse" in own else ("auc", "AUC")
            self.curves.add(progress.step, f"valid/{name}", own)
            if (value := metric_value(own, key)) is not None:
                valid += f", {name} {title} {value:.4g}"
        mark = " *" if progress.best_step == progress.step else ""
        log.info(
            f"epoch {entry['epoch']:.3g}: loss {entry['train_logloss']:.4f}; valid {valid}; "
            f"{self._speed()}{mark}"
        )
        self._line_at = time.monotonic()
        self._validated_at = progress.step, Counter(progress.seconds)

    def take_curves(self) -> Callable[[], None]:
        return self.curves.take(self.progress.step)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def _speed(self) -> str:
        """Describes the speed since the last validation."""
        step, before = self._validated_at
        spent = self.progress.seconds["training"] - before["training"]
        waited = self.progress.seconds["waiting_for_data"] - before["waiting_for_data"]
        rows = self.schedule.rows_between(step, self.progress.step)
        return f"{rows / spent:,.0f} rows/s, {waited / spent:.0%} waiting for data"

    def _show(self, status: str) -> None:
        total = self.schedule.steps_per_epoch
        epoch, done = divmod(self.progress.step - 1, total)
        if self._on_terminal:
            if self._bar is None:
                self._bar = tqdm(
                    desc=f"epoch {epoch + 1}",
                    total=total,
                    initial=done,
                    file=sys.stdout,
                    leave=False,
                    bar_format="{desc} {bar} {n}/{total}, {remaining} left{postfix}",
                )
            self._bar.set_postfix_str(status, refresh=False)
            self._bar.update(done + 1 - self._bar.n)
        elif time.monotonic() - self._line_at > LINE_SECONDS:
            self._line_at = time.monotonic()
            log.info(f"epoch {epoch + 1}, step {done + 1:,} of {total:,}: {status}")
