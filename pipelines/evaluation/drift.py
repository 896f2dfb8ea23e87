"""Measures how far the scores and the numeric features have moved since a model was trained.

Export stores each one's histogram over validation rows, cut at its deciles. A server counts recent
values in the same bins, and the population stability index says how much the two differ.
"""

import time
from collections.abc import Mapping, Sequence

import numpy as np

from xdeepfm.pipelines.artifacts.bundle import Histogram
from xdeepfm.pipelines.features.bags import IDS, MISSING, VALUE, Encoded, column_of

HALF_LIFE_SECONDS = 600
KEPT_ROWS = 2000  # the counts of a quiet server decay no further
FEWEST_ROWS = 500  # below this, chance alone would give an index of over 0.02
BINNED_ROWS = 1024  # of one call. Each stands for those that are passed over
SMALLEST_SHARE = 0.001  # stands for an empty bin, whose logarithm would be infinite
_MARGIN = 1e-4  # keeps an edge off a common value, which rounding could put on either side


def standard_scores(rows: Encoded, feature: str) -> np.ndarray:
    """Returns a numeric feature's dense values, with NaN where it is missing."""
    values = column_of(rows, f"{VALUE}:{feature}").values
    if f"{IDS}:{feature}" not in rows.column_names:  # its kind has no table
        return values
    ids, lengths = column_of(rows, f"{IDS}:{feature}")
    first_ids = ids if lengths is None else ids[lengths.cumsum() - lengths]
    return np.where(first_ids == MISSING, np.nan, values)


def histogram_of(values: np.ndarray) -> Histogram:
    """Cuts the values at their deciles. A value that fills several gets a bin to itself."""
    present = values[np.isfinite(values)].astype(np.float64)
    present = present if len(present) else np.zeros(1)
    deciles = np.quantile(present, np.arange(1, 10) / 10, method="inverted_cdf")
    common = deciles[1:][deciles[1:] == deciles[:-1]]
    below, above = deciles - _MARGIN * np.abs(deciles), common + _MARGIN * np.abs(common)
    edges = np.unique(np.concatenate([below - 1e-12, above + 1e-12]))
    shares = _bin_counts(values[None], edges[None])[0] / len(values)
    return Histogram(edges=edges.tolist(), shares=shares.tolist(), mean=float(present.mean()))


def stability_index(counts: np.ndarray, reference: Histogram) -> float:
    """Returns the population stability index. By custom 0.1 is a notable change, and 0.25 large."""
    expected = np.maximum(reference["shares"], SMALLEST_SHARE)
    found = np.maximum(counts[: len(expected)] / counts.sum(), SMALLEST_SHARE)
    return float((found - expected) @ np.log(found / expected))


class RecentValues:
    """Counts values in the bins of their reference histograms, and lets the counts decay."""

    def __init__(self, reference: Mapping[str, Histogram]) -> None:
        self.reference = reference
        self._places = {name: at for at, name in enumerate(reference)}
        width = max((len(each["edges"]) for each in reference.values()), default=0)
        self._edges = np.full((len(reference), width), np.inf, np.float32)
        for edges, each in zip(self._edges, reference.values(), strict=True):
            edges[: len(each["edges"])] = each["edges"]
        self._counts = np.zeros((len(reference), width + 3))  # each row ends in its values' sum
        self._decayed_at = time.monotonic()

    def add(self, names: Sequence[str], values: np.ndarray) -> None:
        """Adds a row of values for each name. NaN is a missing value."""
        places, chosen = [self._places[name] for name in names], values
        if values.shape[1] > BINNED_ROWS:
            chosen = values[
                :, np.arange(1, 2 * BINNED_ROWS, 2) * values.shape[1] // 2 // BINNED_ROWS
            ]
        weight = values.shape[1] / max(1, chosen.shape[1])
        self._counts[places, :-1] += weight * _bin_counts(chosen, self._edges[places])
        self._counts[places, -1] += weight * np.add.reduce(chosen, 1, where=chosen == chosen)

    def counts(self) -> dict[str, np.ndarray]:
        """Returns each name's counts, which end in the sum of its values. Call it regularly."""
        now = time.monotonic()
        decay = 0.5 ** ((now - self._decayed_at) / HALF_LIFE_SECONDS)
        rows = np.maximum(KEPT_ROWS, self._counts[:, :-1].sum(1, keepdims=True))
        self._counts *= np.maximum(decay, KEPT_ROWS / rows)
        self._decayed_at = now
        return dict(zip(self.reference, self._counts.copy(), strict=True))


def _bin_counts(values: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Counts (n, rows) values by (n, e) edges. The first of the e + 2 bins has the missing ones."""
    reached = np.empty((len(values), edges.shape[1] + 3), np.int64)
    reached[:, 0], reached[:, 1], reached[:, -1] = values.shape[1], (values == values).sum(1), 0
    reached[:, 2:-1] = (values[:, None, :] >= edges[:, :, None]).sum(2)
    return reached[:, :-1] - reached[:, 1:]
