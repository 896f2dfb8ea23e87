"""The metrics of the tasks besides the main one, for one model or for several on the same rows.

A task is measured on all rows that have its label. A conditional one is also measured, under
`given`, on the rows in which its condition happened, with the score that it has for that case.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from xdeepfm.pipelines.artifacts.dataset import TaskInfo
from xdeepfm.pipelines.evaluation.comparison import Comparison
from xdeepfm.pipelines.evaluation.metrics import Scores
from xdeepfm.pipelines.evaluation.ranking import describe_ranking
from xdeepfm.pipelines.evaluation.regression import Errors
from xdeepfm.pipelines.features.tasks import TaskLabels
from xdeepfm.pipelines.storage import Json

Key = tuple[str, bool]  # a task, and whether it is measured only where its condition happened


class Measured(NamedTuple):
    kept: np.ndarray  # which of the rows these are
    scores: np.ndarray
    labels: np.ndarray
    weights: np.ndarray


class TaskMetrics:
    def __init__(self, labels: TaskLabels, infos: Mapping[str, TaskInfo]) -> None:
        self.labels, self.infos = labels, infos
        self.scores: dict[Key, Scores | Errors] = {
            (name, is_given): Scores() if task.is_binary else Errors(infos[name].mean)
            for name, task in labels.tasks.items()
            for is_given in {False, task.given is not None}
        }

    def binary_names(self) -> list[str]:
        return [name for name, task in self.labels.tasks.items() if task.is_binary]

    def add(
        self, scores: np.ndarray, labels: np.ndarray, weights: np.ndarray
    ) -> dict[Key, Measured]:
        """Scores and labels are (B, T). Returns what it added."""
        by_task, measured = self.labels.weights(labels, self.infos), {}
        for at, (name, task) in enumerate(self.labels.tasks.items(), 1):
            own, kept = weights * by_task[:, at], by_task[:, at] > 0
            measured[name, False] = Measured(kept, scores[kept, at], labels[kept, at], own[kept])
            if (given := self.labels.conditions[name]) is not None:
                kept = kept & self.labels.reached(name, labels)
                alone = _conditional(scores[kept, at], scores[kept, given], task.is_binary)
                measured[name, True] = Measured(kept, alone, labels[kept, at], own[kept])
        for key, rows in measured.items():
            self.scores[key].add(rows.scores, rows.labels, rows.weights)
        return measured

    def metrics(self) -> Json:
        found = {name: self.scores[name, False].metrics() for name in self.labels.tasks}
        for (name, is_given), scores in self.scores.items():
            if is_given:
                found[name]["given"] = scores.metrics()
            elif isinstance(scores, Scores):
                found[name]["calibration_curve"] = scores.calibration_curve()
        return found


def _conditional(scores: np.ndarray, condition_logits: np.ndarray, is_binary: bool) -> np.ndarray:
    """Divides by the probability of the condition."""
    log_condition = -np.logaddexp(0, -condition_logits.astype(np.float64))
    if not is_binary:
        return scores * np.exp(np.minimum(-log_condition, 80))
    log_probability = -np.logaddexp(0, -scores.astype(np.float64)) - log_condition
    return log_probability - np.log(-np.expm1(np.minimum(log_probability, -1e-12)))


class TaskComparison:
    """Of the models that have these tasks. Binary ones get intervals for their differences."""

    def __init__(
        self, models: int, labels: TaskLabels, infos: Mapping[str, TaskInfo], top_k: int
    ) -> None:
        self.by_model = [TaskMetrics(labels, infos) for _ in range(models)]
        self.paired = {
            name: Comparison(models, labels.data.group is not None, top_k=top_k)
            for name in self.by_model[0].binary_names()
        }

    def add(
        self, scores: np.ndarray, labels: np.ndarray, weights: np.ndarray, groups: np.ndarray
    ) -> None:
        """`scores` is (models, B, T)."""
        added = [
            metrics.add(own, labels, weights)
            for metrics, own in zip(self.by_model, scores, strict=True)
        ]
        for name, comparison in self.paired.items():
            rows, logits = added[0][name, False], [each[name, False].scores for each in added]
            comparison.add(np.stack(logits), rows.labels, rows.weights, groups[rows.kept])

    def result(self) -> Json:
        """By task: `metrics` by model, and `differences` as a Comparison has them, or none."""
        by_model, found = [each.metrics() for each in self.by_model], {}
        for name in by_model[0]:
            metrics, differences = [own[name] for own in by_model], []
            if name in self.paired:
                paired = self.paired[name].result()
                metrics = [a | b for a, b in zip(metrics, paired["metrics"], strict=True)]
                differences = paired["differences"]
            for own in metrics:
                own.pop("calibration_curve", None)
            found[name] = {"metrics": metrics, "differences": differences}
        return found


def describe_task(metrics: Json) -> str:
    if not metrics["rows"]:
        return "no labels"
    if "rmse" in metrics:
        parts = [] if metrics["rmse"] is None else [f"RMSE {metrics['rmse']:.5g}"]
        parts += [] if metrics["r2"] is None else [f"R² {metrics['r2']:.3f}"]
    else:
        auc = "no AUC (one class)" if metrics["auc"] is None else f"AUC {metrics['auc']:.4f}"
        parts = [auc + describe_ranking(metrics), f"logloss {metrics['logloss']:.4f}"]
    if metrics["calibration"] is not None:
        parts.append(f"calibration {metrics['calibration']:.3f}")
    return ", ".join(parts)
