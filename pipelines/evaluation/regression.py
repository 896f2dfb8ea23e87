"""A regression's metrics, from sums that any number of ranks can add up."""

from typing import Any

import numpy as np


class Errors:
    """It has the methods of `metrics.Scores`. Labels are summed as distances from `centre`, so that
    a large mean does not swallow their variance."""

    def __init__(self, centre: float = 0.0) -> None:
        self.centre, self.rows, self.sums = centre, 0, np.zeros(6)

    def add(self, predicted: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> None:
        errors, spread = predicted.astype(np.float64) - labels, labels - np.float64(self.centre)
        terms = [np.ones(len(labels)), errors, errors**2, np.abs(errors), spread, spread**2]
        self.rows, self.sums = self.rows + len(labels), self.sums + np.stack(terms) @ weights

    def merge(self, other: "Errors") -> None:
        self.rows, self.sums = self.rows + other.rows, self.sums + other.sums

    def compact(self) -> "Errors":
        return self

    def metrics(self) -> dict[str, Any]:
        """`calibration` is the mean prediction over the mean label."""
        if not self.sums[0]:
            return dict.fromkeys(["rmse", "mae", "r2", "mean", "calibration"]) | {"rows": self.rows}
        bias, squared, absolute, spread, spread_squared = (self.sums[1:] / self.sums[0]).tolist()
        mean, variance = self.centre + spread, spread_squared - spread**2
        return {
            "rmse": squared**0.5,
            "mae": absolute,
            "r2": 1 - squared / variance if variance > 1e-9 * spread_squared else None,
            "mean": mean,
            "calibration": 1 + bias / mean if mean else None,
            "rows": self.rows,
        }
