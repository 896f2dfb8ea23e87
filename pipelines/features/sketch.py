"""Summarises a numeric column's moments and quantiles, in bounded memory."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

POINTS = 4096  # kept for one task's rows: its quantiles are right to 1 / POINTS


@dataclass
class Moments:
    """Holds the count, mean and spread of numbers, or of each position in vectors."""

    count: int = 0
    mean: Any = 0.0
    squares: Any = 0.0  # summed squared distances from the mean

    @classmethod
    def of(cls, values: np.ndarray) -> "Moments":
        if not len(values):
            return cls()
        mean = values.mean(keepdims=True)
        return cls(len(values), float(mean[0]), float(values.var(mean=mean) * len(values)))

    def add(self, other: "Moments") -> None:
        total = max(1, self.count + other.count)
        shift = other.mean - self.mean
        self.squares += other.squares + shift**2 * self.count * other.count / total
        self.mean += shift * other.count / total
        self.count += other.count

    @property
    def deviation(self) -> Any:
        """Returns the standard deviation, or 1 for a constant column, for use as a divisor."""
        deviation = (self.squares / max(1, self.count)) ** 0.5
        return np.where(deviation > 1e-12 * abs(self.mean), deviation, 1.0).tolist()


def signed_log(values: np.ndarray) -> np.ndarray:
    return np.sign(values) * np.log1p(np.abs(values))


def _run_starts(values: np.ndarray) -> np.ndarray:
    """Returns the position at which each run of equal values starts."""
    is_first = np.ones(len(values), bool)
    is_first[1:] = values[1:] != values[:-1]
    return is_first.nonzero()[0]


@dataclass
class Sketch:
    """Holds sorted values, each of which stands for a number of rows."""

    values: np.ndarray = field(default_factory=lambda: np.zeros(0))
    weights: np.ndarray = field(default_factory=lambda: np.zeros(0))
    plain: Moments = field(default_factory=Moments)
    logged: Moments = field(default_factory=Moments)
    by_length: dict[int, Moments] = field(default_factory=dict)  # of vectors, which have only this

    @classmethod
    def of(cls, numbers: np.ndarray, points: int = POINTS) -> "Sketch":
        present = np.sort(numbers)
        present = present[: present.searchsorted(np.nan)]
        starts = _run_starts(present)
        values, counts = present[starts], np.append(starts[1:], len(present)) - starts
        logs = signed_log(values).repeat(counts)
        sketch = cls(values, counts.astype(float), Moments.of(present), Moments.of(logs))
        sketch.thin(points)
        return sketch

    def add(self, other: "Sketch", most_points: int = 32 * POINTS) -> None:
        values = np.append(self.values, other.values)
        order = np.argsort(values, kind="stable")  # which merges two sorted runs in one pass
        starts = _run_starts(values[order])
        self.values = values[order[starts]]
        self.weights = np.add.reduceat(np.append(self.weights, other.weights)[order], starts)
        self.plain.add(other.plain)
        self.logged.add(other.logged)
        for length, moments in other.by_length.items():
            self.by_length.setdefault(length, Moments()).add(moments)
        if len(self.values) > most_points:
            self.thin(most_points // 2)

    def quantiles(self, shares: np.ndarray) -> np.ndarray:
        """Returns the least value with more than each share of the rows at or below it."""
        if not len(self.values):
            return np.zeros(len(shares))
        below = np.cumsum(self.weights)
        at = np.searchsorted(below, shares * below[-1] * (1 + 1e-12), "right")
        return self.values[np.minimum(at, len(below) - 1)]

    def thin(self, points: int) -> None:
        if len(self.values) > points:
            total = self.weights.sum()
            self.values, counts = np.unique(
                self.quantiles((np.arange(points) + 0.5) / points), return_counts=True
            )
            self.weights = counts * (total / points)
