"""What training shows and records as it goes: a bar or log lines, its curves and its times."""

import logging
import sys
import time
from collections import Counter
from collections.abc import Callable

from tqdm import tqdm

from xdeepfm.pipelines.artifacts.checkpoint import Progress
from xdeepfm.pipelines.evaluation.ranking import describe_ranking
from xdeepfm.pipelines.resume.schedule import Schedule
from xdeepfm.pipelines.storage import Json
from xdeepfm.pipelines.tracking.tracker import Tracker
from xdeepfm.pipelines.training.distributed.sharded_model import ShardedModel
from xdeepfm.pipelines.training.traces import Curves

log = logging.getLogger(__name__)
LINE_SECONDS = 30
CURVE_POINTS = 100


def describe_metrics(metrics: Json) -> str:
    auc = "no AUC (one class)" if metrics["auc"] is None else f"AUC {metrics['auc']:.4f}"
    return f"{auc}{describe_ranking(metrics)}, logloss {metrics['logloss']:.4f}"


def describe_model(name: str, model: ShardedModel) -> str:
    device = "GPU" if model.ranks.device.type == "cuda" else "CPU"
    ranks = f"{model.ranks.size} {device} {'rank' if model.ranks.size == 1 else 'ranks'}"
    towers, tables = model.count_weights()
    counts = Counter(table["sharding"] for table in model.placement)
    shardings = ", ".join(f"{count} {sharding}" for sharding, count in counts.items())
    return f"{name} on {ranks}: {towers:,} tower weights and {tables:,} in tables ({shardings})"


def add_to_curve(curve: list[list[float]], step: int, loss: float, rows: int) -> None:
    """A point is a last step, a summed loss and its rows. Points merge as the run grows."""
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
        """Validating and saving do not count as training."""
        self._clock = time.perf_counter()

    def log_steps(self, steps: int, loss: float, waited: float) -> None:
        """`loss` is summed over the last steps' rows, and `waited` is their wait for data."""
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

    def log_validation(self, metrics: Json) -> None:
        progress, entry = self.progress, self.progress.history[-1]
        self.curves.add(progress.step, "valid", metrics)
        if self._tracker:
            self._tracker.follow(progress)
        self.close()
        shown = ("auc", "logloss", "top_k", self.schedule.train.monitor)
        valid = describe_metrics({key: metrics.get(key) for key in shown})
        for name, own in metrics.get("tasks", {}).items():
            key, title = ("rmse", "RMSE") if "rmse" in own else ("auc", "AUC")
            self.curves.add(progress.step, f"valid/{name}", own)
            valid += "" if own[key] is None else f", {name} {title} {own[key]:.4g}"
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
        """Since the last validation."""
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
