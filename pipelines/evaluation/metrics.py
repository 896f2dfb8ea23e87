"""Accumulates binary and regression metrics in bounded memory.

The results do not depend on the order of the rows, and accumulators from several ranks can be
merged.
"""

import numpy as np

from xdeepfm.pipelines.artifacts.results import Metrics

CAPACITY = 2**20  # distinct scores
Z95 = 1.959964
# The sums that are kept for each distinct score. The squared weights give the intervals.
NEGATIVE, POSITIVE, NEGATIVE_SQUARED, POSITIVE_SQUARED, PREDICTED = range(5)


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits.astype(np.float64)))


def run_starts(values: np.ndarray) -> np.ndarray:
    """Returns the index at which each run of equal values starts."""
    return np.flatnonzero(np.append(len(values) > 0, values[1:] != values[:-1]))


def _sort_keys(logits: np.ndarray) -> np.ndarray:
    """Returns integers that sort in the same order as the logits do in float32."""
    bits = (logits.astype(np.float32) + np.float32(0)).view(np.int32)
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


def _logits_of(keys: np.ndarray) -> np.ndarray:
    """Undoes `_sort_keys`."""
    return (keys ^ ((keys >> 31) & 0x7FFFFFFF)).view(np.float32).astype(np.float64)


class ScoreHistogram:
    """Sums each class's weight at each distinct score, which gives all the binary metrics.

    The metrics are exact up to `capacity` distinct scores. Beyond that, scores lose as few of
    their lowest bits as possible, so a model whose scores are close together keeps its resolution.
    """

    def __init__(self, capacity: int = CAPACITY) -> None:
        self.capacity, self.dropped_bits = capacity, 0
        self.keys, self.sums = np.zeros(0, np.int32), np.zeros((5, 0))
        self.rows, self.loss = 0, 0.0
        self._pending: list[tuple[np.ndarray, np.ndarray]] = []
        self._compacted_rows = 0

    def add(self, logits: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> None:
        logits, weights = logits.astype(np.float64), weights.astype(np.float64)
        self.rows += len(logits)
        self.loss += float((weights * (np.logaddexp(0, logits) - labels * logits)).sum())
        by_class = np.stack([weights * (1 - labels), weights * labels])
        sums = np.vstack([by_class, by_class**2, weights * sigmoid(logits)])
        self._pending.append((_sort_keys(logits), sums))
        if self.rows - self._compacted_rows > self.capacity // 4:
            self.compact()

    def merge(self, other: "ScoreHistogram") -> None:
        self.rows, self.loss = self.rows + other.rows, self.loss + other.loss
        self.dropped_bits = max(self.dropped_bits, other.dropped_bits)
        self._pending += [(other.keys, other.sums), *other._pending]
        self.compact()

    def compact(self) -> "ScoreHistogram":
        """Folds the pending rows into the histogram, and returns it."""
        parts = [(self.keys, self.sums), *self._pending]
        keys = np.concatenate([keys for keys, _ in parts])
        order = np.argsort(keys, kind="stable")
        keys = keys[order]
        while len(starts := run_starts(keys >> self.dropped_bits)) > self.capacity:
            self.dropped_bits += 1
        self.keys, self.sums = keys[starts], np.zeros((5, len(starts)))
        for index in range(5 if len(keys) else 0):
            values = np.concatenate([sums[index] for _, sums in parts])
            self.sums[index] = np.add.reduceat(values[order], starts)
        self._pending, self._compacted_rows = [], self.rows
        return self

    def metrics(self) -> Metrics:
        """Returns the metrics. Those that need both classes are None if one is absent."""
        sums = self.compact().sums
        negative, positive = self.class_weights()
        total = (negative + positive) or 1.0
        rate = positive / total
        result: Metrics = {
            "auc": None,
            "logloss": self.loss / total,
            "rows": self.rows,
            "positive_rate": rate,
            "auc_interval": None,
            "pr_auc": None,
            "normalized_entropy": None,
            "normalized_entropy_interval": None,
            "calibration": None,
            "calibration_interval": None,
        }
        if not (negative and positive):
            return result

        of_positive, of_negative = self._placements_by_score()
        auc = float((sums[POSITIVE] * of_positive).sum() / positive)
        margin = self._margin((of_negative - auc) / negative, (of_positive - auc) / positive)
        result["auc"] = auc
        result["auc_interval"] = [max(0.0, auc - margin), min(1.0, auc + margin)]

        best_first = sums[:, ::-1]
        hits = np.cumsum(best_first[POSITIVE])
        retrieved = np.maximum(np.cumsum(best_first[NEGATIVE] + best_first[POSITIVE]), 1e-300)
        result["pr_auc"] = (best_first[POSITIVE] * hits / retrieved).sum() / positive

        entropy = -(rate * np.log(rate) + (1 - rate) * np.log1p(-rate))
        result["normalized_entropy"] = ratio = result["logloss"] / entropy
        logits = _logits_of(self.keys)
        margin = self._margin(
            np.logaddexp(0, logits) + ratio * np.log1p(-rate),
            np.logaddexp(0, -logits) + ratio * np.log(rate),
        ) / (total * entropy)
        result["normalized_entropy_interval"] = [ratio - margin, ratio + margin]

        # With few positives the calibration is skewed, so its interval is that of its logarithm.
        result["calibration"] = ratio = sums[PREDICTED].sum() / positive
        expected = sigmoid(logits) / (ratio or 1)
        factor = np.exp(self._margin(expected, expected - 1) / positive)
        result["calibration_interval"] = [ratio / factor, ratio * factor]
        return result

    def _margin(self, of_negative: np.ndarray, of_positive: np.ndarray) -> float:
        """Returns half of a 95% interval, from each class's error term at each score."""
        variance = (self.sums[NEGATIVE_SQUARED] * of_negative**2).sum()
        return float(Z95 * (variance + (self.sums[POSITIVE_SQUARED] * of_positive**2).sum()) ** 0.5)

    def class_weights(self) -> tuple[float, float]:
        """Returns the negative and the positive rows' total weights. Call `compact` first."""
        return self.sums[NEGATIVE].sum(), self.sums[POSITIVE].sum()

    def placements(self, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Returns DeLong's placement values for rows that were added. Call `compact` first.

        A row's placement value is the share of the other class that it is ranked correctly against.
        """
        bits = self.dropped_bits
        index = np.searchsorted(self.keys >> bits, _sort_keys(logits) >> bits)
        of_positive, of_negative = self._placements_by_score()
        return np.where(labels, of_positive[index], of_negative[index])

    def _placements_by_score(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the placement values of a positive row and of a negative row at each score."""
        negatives_below, positives_below = (
            (np.cumsum(weights) - weights / 2) / weights.sum()
            for weights in (self.sums[NEGATIVE], self.sums[POSITIVE])
        )
        return negatives_below, 1 - positives_below

    def calibration_curve(self, bins: int = 20) -> list[list[float]]:
        """Returns the mean prediction and the positive rate in bins of equal weight."""
        sums = self.compact().sums
        weight = sums[NEGATIVE] + sums[POSITIVE]
        bin_of_score = ((np.cumsum(weight) - weight / 2) / (weight.sum() or 1) * bins).astype(int)
        total, predicted, observed = (
            np.bincount(bin_of_score, values)
            for values in (weight, sums[PREDICTED], sums[POSITIVE])
        )
        return [[p / t, o / t] for t, p, o in zip(total, predicted, observed, strict=True) if t]


def auc_of(predictions: np.ndarray, labels: np.ndarray) -> float:
    """Returns the unweighted AUC, or 0.5 if the labels are all of one class."""
    histogram = ScoreHistogram()
    histogram.add(predictions, labels.astype(float), np.ones(len(labels)))
    auc = histogram.metrics()["auc"]
    return 0.5 if auc is None else auc


class RegressionErrors:
    """Sums a regression's errors. Its interface is that of `ScoreHistogram`.

    Labels are summed as distances from `centre`, so that a large mean does not cancel their
    variance in floating point.
    """

    def __init__(self, centre: float = 0.0) -> None:
        self.centre, self.rows, self.sums = centre, 0, np.zeros(6)
        self.products = np.zeros((4, 4))  # of the terms that R²'s interval combines

    def add(self, predicted: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> None:
        errors, offsets = predicted.astype(np.float64) - labels, labels - np.float64(self.centre)
        terms = [np.ones(len(labels)), errors, errors**2, np.abs(errors), offsets, offsets**2]
        weighted = np.stack([errors**2, offsets**2, offsets, terms[0]]) * weights
        self.products += weighted @ weighted.T
        self.rows, self.sums = self.rows + len(labels), self.sums + np.stack(terms) @ weights

    def merge(self, other: "RegressionErrors") -> None:
        self.rows, self.sums = self.rows + other.rows, self.sums + other.sums
        self.products += other.products

    def compact(self) -> "RegressionErrors":
        return self

    def metrics(self) -> Metrics:
        result: Metrics = {
            "rmse": None,
            "mae": None,
            "r2": None,
            "r2_interval": None,
            "mean": None,
            "calibration": None,
            "rows": self.rows,
        }
        if not self.sums[0]:
            return result
        bias, squared, absolute, offset, offset_squared = (self.sums[1:] / self.sums[0]).tolist()
        mean, variance = self.centre + offset, offset_squared - offset**2
        result["rmse"], result["mae"], result["mean"] = squared**0.5, absolute, mean
        if variance > 1e-9 * offset_squared:
            result["r2"] = r2 = 1 - squared / variance
            # A row moves R² by its squared error, less 1 - R² of its squared gap from the mean.
            factors = np.array([1, *(r2 - 1) * np.array([1, -2 * offset, offset**2])])
            squares = max(0.0, factors @ self.products @ factors)
            margin = float(Z95 * squares**0.5 / (self.sums[0] * variance))
            result["r2_interval"] = [r2 - margin, min(1.0, r2 + margin)]
        if mean:
            result["calibration"] = 1 + bias / mean
        return result
