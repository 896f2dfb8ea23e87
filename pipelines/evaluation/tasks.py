"""Measures the tasks other than the main one, for one model or for several on the same rows.

A task is measured on all the rows that have its label. A conditional task is also measured, under
the key `given`, on the rows where its condition happened, using its prediction for that case.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from xdeepfm.pipelines.artifacts.dataset import TaskInfo
from xdeepfm.pipelines.artifacts.results import Metrics, PairedMetrics
from xdeepfm.pipelines.evaluation.comparison import SPILL_FILES, Comparison
from xdeepfm.pipelines.evaluation.metrics import RegressionErrors, ScoreHistogram
from xdeepfm.pipelines.evaluation.ranking import GroupMean, GroupSpill, describe_ranking
from xdeepfm.pipelines.features.hashing import mix
from xdeepfm.pipelines.features.labels import TaskLabels

TaskKey = tuple[str, bool]  # a task, and whether it is measured only where its condition happened


class TaskRows(NamedTuple):
    """The rows of a batch on which one task is measured."""

    kept: np.ndarray  # a mask over the batch
    scores: np.ndarray
    labels: np.ndarray
    weights: np.ndarray


class TaskMetrics:
    """Accumulates one model's metrics for each task."""

    def __init__(self, labels: TaskLabels, infos: Mapping[str, TaskInfo]) -> None:
        self.labels, self.infos = labels, infos
        self.scores: dict[TaskKey, ScoreHistogram | RegressionErrors] = {
            (name, is_given): (
                ScoreHistogram() if task.is_binary else RegressionErrors(infos[name].mean)
            )
            for name, task in labels.tasks.items()
            for is_given in {False, task.given is not None}
        }

    def binary_names(self) -> list[str]:
        return [name for name, task in self.labels.tasks.items() if task.is_binary]

    def add(
        self, scores: np.ndarray, labels: np.ndarray, weights: np.ndarray
    ) -> dict[TaskKey, TaskRows]:
        """Adds (B, T) scores and labels, and returns the rows that each task was measured on."""
        task_weights, added = self.labels.weights(labels, self.infos), {}
        for index, (name, task) in enumerate(self.labels.tasks.items(), 1):
            score, label = scores[:, index], labels[:, index]
            weight, kept = weights * task_weights[:, index], task_weights[:, index] > 0
            added[name, False] = TaskRows(kept, score[kept], label[kept], weight[kept])
            if (condition := self.labels.conditions[name]) is not None:
                kept = kept & self.labels.reached(name, labels)
                given = _conditional_scores(score[kept], scores[kept, condition], task.is_binary)
                added[name, True] = TaskRows(kept, given, label[kept], weight[kept])
        for key, rows in added.items():
            self.scores[key].add(rows.scores, rows.labels, rows.weights)
        return added

    def metrics(self) -> dict[str, Metrics]:
        by_task = {name: self.scores[name, False].metrics() for name in self.labels.tasks}
        for (name, is_given), scores in self.scores.items():
            if is_given:
                by_task[name]["given"] = scores.metrics()
            elif isinstance(scores, ScoreHistogram):
                by_task[name]["calibration_curve"] = scores.calibration_curve()
        return by_task


def _conditional_scores(
    scores: np.ndarray, condition_logits: np.ndarray, is_binary: bool
) -> np.ndarray:
    """Divides a task's predictions by the probability of its condition."""
    log_condition = -np.logaddexp(0, -condition_logits.astype(np.float64))
    if not is_binary:
        return scores * np.exp(np.minimum(-log_condition, 80))
    log_probability = -np.logaddexp(0, -scores.astype(np.float64)) - log_condition
    return log_probability - np.log(-np.expm1(np.minimum(log_probability, -1e-12)))


class RegressionComparison:
    """Gives an interval for each later model's RMSE minus the first's, with groups as the draws."""

    def __init__(self, models: int) -> None:
        layout = [("group", "i8"), ("weight", "f8"), ("squares", "f8", (models,))]
        self._spill, self._rows = GroupSpill(np.dtype(layout), SPILL_FILES), 0
        self._means = [GroupMean() for _ in range(models - 1)]

    def add(
        self, predicted: np.ndarray, labels: np.ndarray, weights: np.ndarray, groups: np.ndarray
    ) -> None:
        """Adds (models, B) predictions. A row whose group is 0 is independent of all others."""
        rows = np.zeros(len(labels), self._spill.dtype)
        unique_groups = mix(np.arange(self._rows, self._rows + len(rows))).view(np.int64)
        rows["group"], rows["weight"] = np.where(groups != 0, groups, unique_groups), weights
        rows["squares"] = np.square(predicted.astype(np.float64) - labels).T
        self._rows += len(rows)
        self._spill.add(rows[rows["weight"] > 0])

    def differences(self, metrics: Sequence[Metrics]) -> list[Metrics]:
        """Returns the differences, given each model's own metrics. Call this only once."""
        for rows in self._spill.parts():
            _, group_of_row = np.unique(rows["group"], return_inverse=True)
            weights = np.bincount(group_of_row, rows["weight"])
            for model, mean in enumerate(self._means, 1):
                gaps = (rows["squares"][:, model] - rows["squares"][:, 0]) * rows["weight"]
                mean.add(np.bincount(group_of_row, gaps) / weights, weights)
        first, differences = metrics[0]["rmse"], list[Metrics]()
        for mean, other in zip(self._means, metrics[1:], strict=True):
            differences.append({"rmse": None, "rmse_interval": None})
            if first is not None and (rmse := other["rmse"]) is not None:
                differences[-1]["rmse"] = rmse - first
                if ends := mean.interval():  # of b² - a², which is (b - a) * (b + a)
                    differences[-1]["rmse_interval"] = [end / (rmse + first or 1) for end in ends]
        return differences


class TaskComparison:
    """Compares several models on tasks that they all have."""

    def __init__(
        self, models: int, labels: TaskLabels, infos: Mapping[str, TaskInfo], top_k: int
    ) -> None:
        self.by_model = [TaskMetrics(labels, infos) for _ in range(models)]
        self.paired: dict[str, Comparison | RegressionComparison] = {
            name: Comparison(models, labels.data.group is not None, top_k=top_k)
            if task.is_binary
            else RegressionComparison(models)
            for name, task in labels.tasks.items()
        }

    def add(
        self, scores: np.ndarray, labels: np.ndarray, weights: np.ndarray, groups: np.ndarray
    ) -> None:
        """Adds (models, B, T) scores and (B, T) labels."""
        added = [
            metrics.add(model_scores, labels, weights)
            for metrics, model_scores in zip(self.by_model, scores, strict=True)
        ]
        for name, comparison in self.paired.items():
            rows = added[0][name, False]
            logits = np.stack([by_task[name, False].scores for by_task in added])
            comparison.add(logits, rows.labels, rows.weights, groups[rows.kept])

    def result(self) -> dict[str, PairedMetrics]:
        by_model = [model.metrics() for model in self.by_model]
        result: dict[str, PairedMetrics] = {}
        for name, comparison in self.paired.items():
            metrics = [by_task[name] for by_task in by_model]
            if isinstance(comparison, RegressionComparison):
                differences = comparison.differences(metrics)
            else:
                paired = comparison.result()
                metrics = [a | b for a, b in zip(metrics, paired["metrics"], strict=True)]
                differences = paired["differences"]
            for model_metrics in metrics:
                model_metrics.pop("calibration_curve", None)
            result[name] = {"metrics": metrics, "differences": differences}
        return result


def describe_task(metrics: Metrics) -> str:
    if not metrics["rows"]:
        return "no labels"
    if "rmse" in metrics:
        parts = [] if metrics["rmse"] is None else [f"RMSE {metrics['rmse']:.5g}"]
        parts += [] if metrics["r2"] is None else [f"R² {metrics['r2']:.3f}"]
    else:
        parts = [describe_ranking(metrics), f"logloss {metrics['logloss']:.4f}"]
    if metrics["calibration"] is not None:
        parts.append(f"calibration {metrics['calibration']:.3f}")
    return ", ".join(parts)
