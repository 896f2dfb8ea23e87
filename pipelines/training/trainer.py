"""The training loop."""

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Iterator

import torch

from xdeepfm.configs.errors import JobError
from xdeepfm.pipelines.artifacts.checkpoint import Progress
from xdeepfm.pipelines.resume.schedule import Schedule
from xdeepfm.pipelines.training.data.batch import Batches
from xdeepfm.pipelines.training.distributed.sharded_model import ShardedModel
from xdeepfm.pipelines.training.evaluate import evaluate_split
from xdeepfm.pipelines.training.monitor import Monitor
from xdeepfm.pipelines.training.saver import CheckpointSaver

LOG_STEPS = 10  # between the all-reduces in which ranks share the loss, the clock and signals


def fit(
    model: ShardedModel,
    batches: Batches,
    schedule: Schedule,
    progress: Progress,
    monitor: Monitor,
    saver: CheckpointSaver,
    stop_requested: Callable[[], bool],
) -> None:
    """Trains from `progress.step` until the schedule ends. Every rank runs this in step."""
    ranks = model.ranks
    with contextlib.closing(batches.training(progress.step, schedule.last_step)) as stream:
        # TorchRec's pipeline reads ahead, and must be empty before it can validate. So it is given
        # only the batches up to the next validation.
        upcoming = itertools.islice(stream, schedule.steps_to_validation(progress.step))
        losses = []

        for step in range(progress.step + 1, schedule.last_step + 1):
            # Step. The loss stays on the device, so that a GPU is not made to wait for it.
            losses.append(model.train_step(upcoming, progress.rate))
            progress.step = step
            monitor.step_taken()
            if step % LOG_STEPS and not schedule.saves_at(step):
                continue

            # Log.
            saver.raise_any_failure()
            own_loss = torch.stack(losses).double().sum().item()
            loss, stopping, overdue = ranks.sum(own_loss, stop_requested(), saver.is_overdue())
            _require_finite(loss, f"The loss stopped being finite by step {step:,}", saver)
            monitor.log_steps(len(losses), loss / batches.mean_weight, batches.take_wait())
            losses = []

            # Validate.
            if schedule.validates_at(step):
                with _timed(progress, "validating"):
                    metrics = evaluate_split(model, batches, "valid", schedule.train.top_k)
                problem = f"The validation loss is not finite at step {step:,}"
                _require_finite(metrics["logloss"], problem, saver)
                schedule.record_validation(progress, metrics)
                monitor.log_validation(metrics)
                upcoming = itertools.islice(stream, schedule.steps_to_validation(step))

            # Save.
            if schedule.saves_at(step) or stopping or overdue:
                with _timed(progress, "saving"):
                    saver.save(model.parts(), progress, also=monitor.take_curves())

            if stopping:
                saver.wait_on_all_ranks()
                raise JobError(
                    f"Stopped by a signal, and saved at step {step:,}. Run the same command to "
                    "continue."
                )
            if schedule.is_finished(progress):
                break
            monitor.restart_clock()
    saver.wait_on_all_ranks()


def _require_finite(loss: float, problem: str, saver: CheckpointSaver) -> None:
    if not math.isfinite(loss):
        saver.wait_on_all_ranks()  # a save that is under way is of sound weights
        raise JobError(f"{problem}. Lower the learning rates. Saved checkpoints are unharmed.")


@contextlib.contextmanager
def _timed(progress: Progress, name: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    progress.seconds[name] = progress.seconds.get(name, 0) + time.perf_counter() - start
