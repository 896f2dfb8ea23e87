"""How well one column alone predicts a label. `init`, training and retraining all ask this."""

from dataclasses import dataclass

import numpy as np

from xdeepfm.pipelines.evaluation.metrics import auc_of
from xdeepfm.pipelines.features import hashing

BINS = 16  # the quantiles in which a number is taken for a category


@dataclass(frozen=True)
class CodedColumn:
    """A column's values as codes from 0. A missing value has a code like any other."""

    codes: np.ndarray
    rows: np.ndarray | None = None  # the row of each code, if a row may have several
    weights: np.ndarray | None = None
    ranks: np.ndarray | None = None  # the order of a column of numbers

    @classmethod
    def of_ids(
        cls, ids: np.ndarray, lengths: np.ndarray | None = None, weights: np.ndarray | None = None
    ) -> "CodedColumn":
        """Takes one id for each row or, with `lengths`, each row's bag of them, end to end."""
        distinct, codes = np.unique(ids, return_inverse=True)
        if lengths is None:
            return cls(codes, weights=weights)
        empty = np.flatnonzero(lengths == 0)
        return cls(
            np.append(codes, np.full(len(empty), len(distinct))),
            np.append(np.repeat(np.arange(len(lengths)), lengths), empty),
            None if weights is None else np.append(weights, np.ones(len(empty))),
        )

    @classmethod
    def of_numbers(cls, numbers: np.ndarray) -> "CodedColumn":
        """Takes NaN for a missing number."""
        is_missing = np.isnan(numbers)
        _, ranks, counts = np.unique(
            np.where(is_missing, -np.inf, numbers), return_inverse=True, return_counts=True
        )
        bins = ((np.cumsum(counts) - counts / 2) / len(numbers) * BINS).astype(int)
        return cls(np.where(is_missing, BINS, bins[ranks]), ranks=ranks)


@dataclass(frozen=True)
class LabelSignal:
    auc: float = 0.5
    r2: float = 0.0  # the share of the label's variance that the column explains


def label_signal(
    column: CodedColumn, labels: np.ndarray, held_out: np.ndarray | None = None
) -> LabelSignal:
    """Scores rows by their values' label rates in other rows, and a number by its order too.

    With a mask of `held_out` rows only those are scored. Otherwise each random half of the rows
    is scored by the other.
    """
    if not 0 < labels.sum() < len(labels):
        return LabelSignal()
    half = random_half(len(labels)) if held_out is None else held_out
    scored = slice(None) if held_out is None else held_out
    effects, labels = held_out_effects(column, labels, half)[scored], labels[scored]
    auc = max(0.5, auc_of(effects, labels))
    if column.ranks is not None:
        auc = max(auc, 0.5 + abs(auc_of(column.ranks[scored], labels) - 0.5))
    correlation = np.corrcoef(effects, labels)[0, 1] if effects.std() and labels.std() else 0.0
    return LabelSignal(auc, max(0.0, float(correlation)) ** 2)


def held_out_effects(
    column: CodedColumn, labels: np.ndarray, half: np.ndarray, prior: float = 1
) -> np.ndarray:
    """Returns, for each row, how far its values' label rates in the other half are from usual.

    Each rate is smoothed by `prior` rows of the usual one.
    """
    rows = slice(None) if column.rows is None else column.rows
    weights = np.ones(len(column.codes)) if column.weights is None else column.weights
    places = 2 * column.codes + half[rows]  # a value's two halves lie side by side
    size = int(places.max(initial=0)) + 2
    surprises = np.bincount(places, (labels - labels.mean())[rows] * weights, size)
    effects = (surprises / (np.bincount(places, weights, size) + prior))[places ^ 1] * weights
    return effects if column.rows is None else np.bincount(column.rows, effects, len(labels))


def random_half(rows: int) -> np.ndarray:
    """Returns a mask that is the same on every call."""
    return hashing.uniform(hashing.mix(np.arange(rows))) < 0.5
