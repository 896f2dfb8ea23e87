"""When training validates, cuts its learning rates and stops."""

from dataclasses import dataclass

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import RANKING_METRICS, Train
from xdeepfm.pipelines.artifacts.checkpoint import Progress
from xdeepfm.pipelines.storage import Json


@dataclass(frozen=True)
class Schedule:
    train: Train
    rows: int  # in an epoch

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.rows // self.train.batch_size)

    @property
    def last_step(self) -> int:
        return self.train.epochs * self.steps_per_epoch

    def rows_between(self, first: int, last: int) -> int:
        """Trained on after one step and up to another. An epoch's last batch may be short."""
        return self._rows_until(last) - self._rows_until(first)

    def _rows_until(self, step: int) -> int:
        epochs, steps = divmod(step, self.steps_per_epoch)
        return epochs * self.rows + steps * self.train.batch_size

    def steps_to_validation(self, step: int) -> int:
        """How many more are taken after this one, before the next validation."""
        intervals = self.steps_per_epoch, self.train.eval_steps or self.steps_per_epoch
        return min(interval - step % interval for interval in intervals)

    def validates_at(self, step: int) -> bool:
        return self.steps_to_validation(step - 1) == 1

    def saves_at(self, step: int) -> bool:
        every = self.train.checkpoint.steps
        return self.validates_at(step) or (every is not None and step % every == 0)

    def record_validation(self, progress: Progress, metrics: Json) -> None:
        """Notes a new best, or else counts a miss and perhaps cuts the learning rates."""
        entry = {
            "step": progress.step,
            "epoch": progress.step / self.steps_per_epoch,
            "rate": progress.rate,
            "train_logloss": progress.loss
            / self.rows_between(progress.validated_step, progress.step),
            "valid_auc": metrics["auc"],
            "valid_logloss": metrics["logloss"],
        }
        if (monitor := self.train.monitor) in RANKING_METRICS:
            if metrics[monitor] is None:
                raise UserError(
                    f"train.monitor={monitor}, but no group of the validation rows has the labels "
                    "to give one. Check data.group, or follow another metric."
                )
            entry[f"valid_{monitor}"] = metrics[monitor]
        progress.history.append(entry)
        progress.validated_step, progress.loss = progress.step, 0.0
        score = validation_score(entry, self.train.monitor)
        if progress.best_score is None or score > progress.best_score + self.train.least_gain:
            progress.best_score, progress.best_step, progress.misses = score, progress.step, 0
            return
        progress.misses += 1
        if progress.misses % self.train.plateau_patience == 0:
            progress.rate *= self.train.plateau_factor

    def is_finished(self, progress: Progress) -> bool:
        return progress.step >= self.last_step or progress.misses >= self.train.patience


def validation_score(entry: Json, monitor: str) -> float:
    """Higher is better. With one class there is no AUC, and logloss decides."""
    if monitor != "logloss" and entry[f"valid_{monitor}"] is not None:
        return entry[f"valid_{monitor}"]
    return -entry["valid_logloss"]
