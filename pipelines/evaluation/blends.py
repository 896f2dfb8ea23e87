"""Measures how well a blend of the tasks' predictions ranks each task's label.

A ranking metric needs a binary label. For a regression task, a row counts as positive if its label
is above the training rows' mean.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from xdeepfm.configs.schema import Config
from xdeepfm.configs.tasks import PROBABILITY, blended_score
from xdeepfm.pipelines.artifacts.dataset import TaskInfo
from xdeepfm.pipelines.artifacts.results import (
    BlendPoint,
    BlendTradeoffs,
    metric_interval,
    metric_value,
)
from xdeepfm.pipelines.evaluation.comparison import Comparison
from xdeepfm.pipelines.evaluation.metrics import sigmoid
from xdeepfm.pipelines.features.labels import TaskLabels

FACTORS = (0, 0.1, 0.3, 1, 3, 10)  # by which each weight is moved
# The sample has as many rows as keep rows x blends x labels within this, and within the limits.
MAX_EVALUATIONS = 2_000_000
MIN_ROWS, MAX_ROWS = 1_000, 100_000

Predictions = dict[str, np.ndarray]


class RankedRows(NamedTuple):
    """The rows of a batch that have one task's label."""

    kept: np.ndarray  # a mask over the batch
    labels: np.ndarray  # binary
    weights: np.ndarray


def ranked_rows(
    tasks: TaskLabels, infos: Mapping[str, TaskInfo], labels: np.ndarray, weights: np.ndarray
) -> dict[str, RankedRows]:
    """Splits (B, T) labels by task. The main task's name is `probability`."""
    by_task, factors = {}, tasks.weights(labels, infos)
    for index, name in enumerate([PROBABILITY, *tasks.tasks]):
        kept, own = factors[:, index] > 0, labels[:, index]
        if index and not tasks.tasks[name].is_binary:
            own = (own > infos[name].mean).astype(np.float32)
        by_task[name] = RankedRows(kept, own[kept], (weights * factors[:, index])[kept])
    return by_task


def predictions_of(scores: np.ndarray, config: Config) -> Predictions:
    """Turns (B, T) scores into each task's probability or number."""
    is_binary = {PROBABILITY: True} | {name: task.is_binary for name, task in config.tasks.items()}
    return {
        name: sigmoid(column) if is_binary[name] else column.astype(np.float64)
        for name, column in zip(is_binary, scores.T, strict=True)
    }


def blend_of(scores: np.ndarray, config: Config) -> np.ndarray:
    """Returns what a model ranks rows by, from its (B, T) scores."""
    return blended_score(predictions_of(scores, config), config.blend, config.data.label)


def blend_weights(config: Config) -> dict[str, float]:
    """Returns the weights that are not 0. The main task is `probability`, even with no blend."""
    weights = dict.fromkeys([PROBABILITY, *config.tasks], 0.0)
    for name, weight in (config.blend or {PROBABILITY: 1}).items():
        weights[name if name in weights else PROBABILITY] += weight
    return {name: weight for name, weight in weights.items() if weight}


class BlendSample:
    """Keeps a bounded sample of scored rows, to measure many blends on.

    It takes the groups with the lowest hashes, or the first batches if there are no groups. So
    merged samples hold the same rows, however many ranks there are.
    """

    def __init__(self, config: Config, infos: Mapping[str, TaskInfo]) -> None:
        self.config, self.infos, count = config, infos, 1 + len(config.tasks)
        self.size = int(np.clip(MAX_EVALUATIONS / (len(FACTORS) * count**2), MIN_ROWS, MAX_ROWS))
        scalars = [("group", "i8"), ("step", "i8"), ("weight", "f4")]
        self._dtype = np.dtype([*scalars, ("scores", "f4", (count,)), ("labels", "f4", (count,))])
        self._parts, self._steps, self._pending = [np.zeros(0, self._dtype)], 0, 0

    def add(
        self, scores: np.ndarray, labels: np.ndarray, weights: np.ndarray, groups: np.ndarray | int
    ) -> None:
        """Adds one step's (B, T) scores and labels."""
        rows = np.zeros(len(scores), self._dtype)
        rows["scores"], rows["labels"], rows["weight"] = scores, labels, weights
        rows["group"], rows["step"] = groups, self._steps
        self._parts.append(rows[rows["group"] != 0] if self.config.data.group else rows)
        self._steps, self._pending = self._steps + 1, self._pending + len(rows)
        if self._pending > self.size:
            self.compact()

    def merge(self, other: "BlendSample") -> None:
        self._parts += other._parts
        self.compact()

    def compact(self) -> "BlendSample":
        """Drops the rows beyond the sample's size, but never part of one group's step."""
        rows = np.concatenate(self._parts)
        if len(rows) > self.size:
            last = rows[np.lexsort((rows["step"], rows["group"]))[self.size - 1]]
            is_early = (rows["group"] == last["group"]) & (rows["step"] <= last["step"])
            rows = rows[(rows["group"] < last["group"]) | is_early]
        self._parts, self._pending = [rows], 0
        return self

    def tradeoffs(self) -> BlendTradeoffs:
        """Moves each weight in turn, and measures the change in every task's ranking."""
        config, (rows,) = self.config, self.compact()._parts
        predictions, base = predictions_of(rows["scores"], config), blend_weights(config)
        moves = _moves(predictions, base)
        blends = [base, *(base | {name: weight} for name, weight in moves)]
        scores = np.stack([blended_score(predictions, each, config.data.label) for each in blends])

        metric = "gauc" if config.data.group else "auc"
        result = BlendTradeoffs(weights=base, rows=len(rows), metric=metric, base={}, curves={})
        points = [BlendPoint(weight=weight, changes={}, intervals={}) for _, weight in moves]
        tasks = TaskLabels(config.tasks, config.data)
        for name, own in ranked_rows(tasks, self.infos, rows["labels"], rows["weight"]).items():
            comparison = Comparison(len(blends), grouped=bool(config.data.group))
            comparison.add(scores[:, own.kept], own.labels, own.weights, rows["group"][own.kept])
            paired = comparison.result()
            result["base"][name] = metric_value(paired["metrics"][0], metric)
            for point, difference in zip(points, paired["differences"], strict=True):
                point["changes"][name] = metric_value(difference, metric)
                point["intervals"][name] = metric_interval(difference, metric)
        for (name, _), point in zip(moves, points, strict=True):
            result["curves"].setdefault(name, []).append(point)
        return result


def _moves(predictions: Predictions, base: Mapping[str, float]) -> list[tuple[str, float]]:
    """Returns the tasks and the weights to try for them.

    A task with no weight yet moves around the one at which it would vary as much as the blend does.
    """
    moves = []
    for name, values in predictions.items():
        if set(base) == {name}:  # scaling the only weight changes no order
            continue
        if (centre := base.get(name)) is None:
            if not len(values) or not values.std():
                continue
            spread = blended_score(predictions, base, PROBABILITY).std()
            centre = float(f"{spread / values.std() or 1:.1g}")
        moves += [(name, float(f"{centre * factor:.12g}") or 0.0) for factor in FACTORS]
    return moves
