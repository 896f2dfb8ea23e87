"""Ranking and calibration metrics in bounded memory, whatever the order of the rows."""

from typing import Any

import numpy as np

CAPACITY = 2**20
Z95 = 1.959964
# What is summed for each distinct score. The squared weights give the AUC's variance.
NEGATIVE, POSITIVE, NEGATIVE_SQUARED, POSITIVE_SQUARED, PREDICTED = range(5)


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits.astype(np.float64)))


def _sortable(logits: np.ndarray) -> np.ndarray:
    """Integers in the same order as the float32 values."""
    bits = (logits.astype(np.float32) + np.float32(0)).view(np.int32)
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


class Scores:
    """Each class's weight at each distinct score.

    That is exact up to `capacity` distinct scores. Beyond it, scores lose their lowest bits, as
    few as will do, so a model whose scores are all close together keeps its resolution.
    """

    def __init__(self, capacity: int = CAPACITY) -> None:
        self.capacity, self.dropped_bits = capacity, 0
        self.keys, self.sums = np.zeros(0, np.int32), np.zeros((5, 0))
        self.rows, self.loss = 0, 0.0
        self._pending: list[tuple[np.ndarray, np.ndarray]] = []
        self._merged_rows = 0

    def add(self, logits: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> None:
        logits, weights = logits.astype(np.float64), weights.astype(np.float64)
        self.rows += len(logits)
        self.loss += float((weights * (np.logaddexp(0, logits) - labels * logits)).sum())
        by_class = np.stack([weights * (1 - labels), weights * labels])
        self._pending.append(
            (_sortable(logits), np.vstack([by_class, by_class**2, weights * sigmoid(logits)]))
        )
        if self.rows - self._merged_rows > self.capacity // 4:
            self.compact()

    def merge(self, other: "Scores") -> None:
        self.rows, self.loss = self.rows + other.rows, self.loss + other.loss
        self.dropped_bits = max(self.dropped_bits, other.dropped_bits)
        self._pending += [(other.keys, other.sums), *other._pending]
        self.compact()

    def compact(self) -> "Scores":
        parts = [(self.keys, self.sums), *self._pending]
        keys = np.concatenate([keys for keys, _ in parts])
        order = np.argsort(keys, kind="stable")
        keys = keys[order]
        while len(starts := _starts(keys >> self.dropped_bits)) > self.capacity:
            self.dropped_bits += 1
        self.keys, self.sums = keys[starts], np.zeros((5, len(starts)))
        for at in range(5 if len(keys) else 0):
            self.sums[at] = np.add.reduceat(
                np.concatenate([sums[at] for _, sums in parts])[order], starts
            )
        self._pending, self._merged_rows = [], self.rows
        return self

    def metrics(self) -> dict[str, Any]:
        """A metric that needs both classes is None without them."""
        sums = self.compact().sums
        negative, positive = self.class_weights()
        total = (negative + positive) or 1.0
        result = {
            "auc": None,
            "logloss": self.loss / total,
            "rows": self.rows,
            "positive_rate": positive / total,
        }
        result |= dict.fromkeys(["auc_interval", "pr_auc", "normalized_entropy", "calibration"])
        if not (negative and positive):
            return result
        beaten, beating = self._placements_by_score()
        auc = float((sums[POSITIVE] * beaten).sum() / positive)
        variance = (sums[POSITIVE_SQUARED] * (beaten - auc) ** 2).sum() / positive**2
        variance += (sums[NEGATIVE_SQUARED] * (beating - auc) ** 2).sum() / negative**2
        hits, taken = (
            np.cumsum(sums[POSITIVE, ::-1]),
            np.cumsum(sums[NEGATIVE, ::-1] + sums[POSITIVE, ::-1]),
        )
        rate, margin = positive / total, Z95 * variance**0.5
        return result | {
            "auc": auc,
            "auc_interval": [max(0.0, auc - margin), min(1.0, auc + margin)],
            "pr_auc": (sums[POSITIVE, ::-1] * hits / np.maximum(taken, 1e-300)).sum() / positive,
            "normalized_entropy": self.loss
            / total
            / -(rate * np.log(rate) + (1 - rate) * np.log1p(-rate)),
            "calibration": sums[PREDICTED].sum() / positive,
        }

    def class_weights(self) -> tuple[float, float]:
        """Negative and positive. This and `placements` are for after `metrics`."""
        return self.sums[NEGATIVE].sum(), self.sums[POSITIVE].sum()

    def placements(self, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """DeLong's, of rows that were added: the share of the other class that each is on the
        right side of."""
        bits = self.dropped_bits
        at = np.searchsorted(self.keys >> bits, _sortable(logits) >> bits)
        beaten, beating = self._placements_by_score()
        return np.where(labels, beaten[at], beating[at])

    def _placements_by_score(self) -> tuple[np.ndarray, np.ndarray]:
        """For a positive row, and for a negative one."""
        negatives_below, positives_below = (
            (np.cumsum(weights) - weights / 2) / weights.sum()
            for weights in (self.sums[NEGATIVE], self.sums[POSITIVE])
        )
        return negatives_below, 1 - positives_below

    def calibration_curve(self, bins: int = 20) -> list[list[float]]:
        """Mean prediction and positive rate, in bins of equal weight."""
        sums = self.compact().sums
        weight = sums[NEGATIVE] + sums[POSITIVE]
        place = ((np.cumsum(weight) - weight / 2) / (weight.sum() or 1) * bins).astype(int)
        total, predicted, observed = (
            np.bincount(place, values) for values in (weight, sums[PREDICTED], sums[POSITIVE])
        )
        return [[p / t, o / t] for t, p, o in zip(total, predicted, observed, strict=True) if t]


def auc_of(predictions: np.ndarray, labels: np.ndarray) -> float:
    """Of rows that are all in memory and weigh alike. 0.5 without both classes."""
    scores = Scores()
    scores.add(predictions, labels.astype(float), np.ones(len(labels)))
    auc = scores.metrics()["auc"]
    return 0.5 if auc is None else auc


def _starts(sorted_keys: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.append(len(sorted_keys) > 0, sorted_keys[1:] != sorted_keys[:-1]))


def auc_by_group(
    groups: np.ndarray, logits: np.ndarray, labels: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each group's AUC, NaN if it has one class, and its weight."""
    order = np.lexsort((logits, groups))
    groups, logits, labels, weights = (
        groups[order],
        logits[order],
        labels[order],
        weights[order].astype(np.float64),
    )
    ties = np.union1d(_starts(groups), _starts(logits))
    negative, positive = (
        np.add.reduceat(weights * (1 - labels), ties),
        np.add.reduceat(weights * labels, ties),
    )
    starts = _starts(groups[ties])
    before = np.cumsum(negative) - negative
    beaten = before - np.repeat(before[starts], np.diff(starts, append=len(ties))) + negative / 2
    wins, negative, positive = (
        np.add.reduceat(values, starts) for values in (positive * beaten, negative, positive)
    )
    return wins / np.where(
        negative * positive > 0, negative * positive, np.nan
    ), negative + positive
