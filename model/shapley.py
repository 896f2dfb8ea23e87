"""Estimates Shapley values from permutations of the features (Strumbelj and Kononenko, 2014).

A walk starts at a background row, and takes over the explained row's features one at a time. Each
feature is credited with the change that it makes, so a walk's credits add up to its whole change.
Each background row is walked in one order and then in the reverse. That makes the estimate exact
for a model in which features interact at most in pairs.

The letters are R background rows, m features, T outputs and N mixed rows.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

# Is given each mixed row's background row, (N,), and whether it takes each feature from the
# explained row instead, (N, m). It returns the outputs, (N, T).
Evaluate = Callable[[np.ndarray, np.ndarray], np.ndarray]


class Shares(NamedTuple):
    base: np.ndarray  # (T,): the mean output for the background rows
    shares: np.ndarray  # (m, T)
    total: np.ndarray  # (T,): the output for the explained row


def mixed_rows(features: int, background_rows: int) -> int:
    """Returns how many rows `shapley_values` evaluates."""
    return 2 * background_rows * (features + 1)


def shapley_values(
    evaluate: Evaluate, features: int, background_rows: int, batch_rows: int
) -> Shares:
    """Shares out one row's outputs. The orders are fixed, so the result is repeatable."""
    in_order = np.tile(np.arange(features), (background_rows, 1))
    turns = np.random.default_rng(0).permuted(in_order, axis=1)  # (R, m): when each is taken over
    turns = np.concatenate([turns, features - 1 - turns])
    count, parts = mixed_rows(features, background_rows), []
    for start in range(0, count, batch_rows):
        walks, steps = np.divmod(np.arange(start, min(count, start + batch_rows)), features + 1)
        parts.append(evaluate(walks % background_rows, turns[walks] < steps[:, None]))
    outputs = np.concatenate(parts, dtype=np.float64).reshape(len(turns), features + 1, -1)
    credits = np.take_along_axis(np.diff(outputs, axis=1), turns[:, :, None], axis=1)
    return Shares(outputs[:, 0].mean(0), credits.mean(0), outputs[:, -1].mean(0))
