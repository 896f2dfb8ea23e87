"""Gives identical rows identical scores.

A matrix product rounds a row's sums in a way that depends on its place in the batch. So two copies
of a candidate would differ in their last bits, and could change places in a ranking.
"""

import numpy as np

from xdeepfm.configs.tasks import PROBABILITY
from xdeepfm.pipelines.features import hashing
from xdeepfm.pipelines.features.bags import Column, EncodedRows

_ROUNDING = 5e-5  # the most, as a share of a probability, by which two copies' may differ


def with_ties_kept(predicted: dict[str, np.ndarray], rows: EncodedRows) -> dict[str, np.ndarray]:
    """Returns the predictions with each row's replaced by those of its first copy."""
    if len(rows) < 2:
        return predicted
    order = predicted[PROBABILITY].argsort()
    ordered = predicted[PROBABILITY][order]
    (near,) = (ordered[1:] <= ordered[:-1] * (1 + _ROUNDING)).nonzero()
    if not len(near):
        return predicted
    # Only rows with nearly equal scores can be copies, and a column or two tells most apart.
    places = np.union1d(order[near], order[near + 1])
    keys = np.zeros(len(places), np.uint64)
    for column in rows.columns.values():
        keys = hashing.combine(keys, _cell_hashes(column, places))
        _, groups, sizes = np.unique(keys, return_inverse=True, return_counts=True)
        has_copy = sizes[groups] > 1
        places, keys = places[has_copy], keys[has_copy]
        if not len(places):
            return predicted
    _, firsts, groups = np.unique(keys, return_index=True, return_inverse=True)
    originals = np.arange(len(rows))
    originals[places] = places[firsts][groups]
    return {name: values[originals] for name, values in predicted.items()}


def _cell_hashes(column: Column, places: np.ndarray) -> np.ndarray:
    bits = column.values.view(f"u{column.values.itemsize}")
    if column.lengths is None:
        return bits[places]
    lengths = column.lengths[places].astype(np.int64)
    starts = np.cumsum(column.lengths, dtype=np.int64)[places] - lengths
    within = np.arange(lengths.sum()) - (np.cumsum(lengths) - lengths).repeat(lengths)
    hashes = np.zeros(len(places), np.uint64)
    entries = hashing.combine(within, bits[starts.repeat(lengths) + within])
    np.add.at(hashes, np.arange(len(places)).repeat(lengths), entries)
    return hashes
