"""Decides when training validates, saves, lowers its learning rates and stops."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import RANKING_METRICS, Train
from xdeepfm.pipelines.artifacts.checkpoint import Progress, Validation

Cutoffs = tuple[tuple[float, float], ...]  # pairs of an epoch and the least best score from then on


@dataclass(frozen=True)
class Schedule:
    train: Train
    rows: int  # training rows in one epoch
    cutoffs: Cutoffs = ()  # a search sets them, to stop a poor trial early

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.rows // self.train.batch_size)

    @property
    def last_step(self) -> int:
        return self.train.epochs * self.steps_per_epoch

    def rows_between(self, first: int, last: int) -> int:
        """Returns the number of rows in the steps after `first`, up to and including `last`."""
        return self._rows_until(last) - self._rows_until(first)

    def _rows_until(self, step: int) -> int:
        epochs, steps = divmod(step, self.steps_per_epoch)
        return epochs * self.rows + steps * self.train.batch_size

    def steps_to_validation(self, step: int) -> int:
        """Returns how many steps follow this one until the next validation."""
        intervals = self.steps_per_epoch, self.train.eval_steps or self.steps_per_epoch
        return min(interval - step % interval for interval in intervals)

    def validates_at(self, step: int) -> bool:
        return self.steps_to_validation(step - 1) == 1

    def saves_at(self, step: int) -> bool:
        every = self.train.checkpoint.steps
        return self.validates_at(step) or (every is not None and step % every == 0)

    def record_validation(self, progress: Progress, metrics: Mapping[str, Any]) -> None:
        """Records a new best score, or counts a miss and lowers the learning rates on a plateau."""
        rows = self.rows_between(progress.validated_step, progress.step)
        entry: Validation = {
            "step": progress.step,
            "epoch": progress.step / self.steps_per_epoch,
            "rate": progress.rate,
            "train_logloss": progress.loss / rows,
            "valid_auc": metrics["auc"],
            "valid_logloss": metrics["logloss"],
        }
        if (monitor := self.train.monitor) in RANKING_METRICS:
            if metrics[monitor] is None:
                raise UserError(
                    f"train.monitor={monitor}, but no group of the validation rows has the labels "
                    "to give one. Check data.group, or follow another metric."
                )
            entry[f"valid_{monitor}"] = metrics[monitor]  # type: ignore[literal-required]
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
        is_behind = progress.best_score is not None and any(
            progress.history[-1]["epoch"] >= epoch and progress.best_score < least
            for epoch, least in self.cutoffs
        )
        has_stalled = progress.misses >= self.train.patience
        return progress.step >= self.last_step or has_stalled or is_behind


def validation_score(entry: Validation, monitor: str) -> float:
    """Returns a score for which higher is better. Logloss stands in for an undefined AUC."""
    score = cast(Mapping[str, float | None], entry)[f"valid_{monitor}"]
    return -entry["valid_logloss"] if monitor == "logloss" or score is None else score
