"""Predicts how a vocabulary grows with the rows, from how many of its values are rare.

Each value arrives at a steady rate. Among the rare values, the rates are taken to follow a power
law down to some lowest rate, which is the finite Zipf-Mandelbrot model. Its exponent and its lowest
rate are fitted to the numbers of values that were seen once, twice and so on. The fit then tells
how many values are still unseen, and how many will reach `min_count`.
"""

from collections import Counter, defaultdict

import numpy as np
import pyarrow.compute as pc
import torch

from xdeepfm.pipelines.artifacts.dataset import StoredDataset
from xdeepfm.pipelines.artifacts.dataset_files import vocabulary_batches

Spectrum = Counter[int]  # how many of a table's values have each count
RARE = 4  # the largest count that the power law is fitted to
_RATES = np.geomspace(1e-9, 20, 500)  # a value's expected count in the rows that were counted
_EXPONENTS = np.append(np.arange(-0.5, 1.5, 0.02), np.geomspace(1.5, 20, 20))


def read_spectra(dataset: StoredDataset) -> dict[str, Spectrum]:
    """Returns each table's spectrum. The vocabulary is read one batch at a time."""
    spectra: dict[str, Spectrum] = defaultdict(Counter)
    for path in dataset.vocabulary:
        for batch in vocabulary_batches(dataset.url_of(path), ["table", "count"]):
            tables, counts = pc.dictionary_encode(batch["table"]), batch["count"].to_numpy()
            names = tables.dictionary.to_pylist()
            pairs = (counts * len(names) + tables.indices.to_numpy())[counts > 0]
            for pair, values in zip(*np.unique(pairs, return_counts=True), strict=True):
                count, table = divmod(int(pair), len(names))
                spectra[names[table]][count] += int(values)
    return spectra


def frequent_values(spectrum: Spectrum, min_count: int, scale: float = 1) -> float:
    """Returns how many values will occur at least `min_count` times in `scale` times the rows."""
    if scale == 1:
        return sum(values for count, values in spectrum.items() if count >= min_count)
    common = np.array([each for each in spectrum.items() if each[0] > RARE]).reshape(-1, 2)
    total = common[:, 1] @ _reaches(min_count - common[:, 0], (scale - 1) * common[:, 0])
    observed = np.array([spectrum[count] for count in range(1, RARE + 1)])
    if not observed.any():
        return float(total)

    # Both arrays are (rates, counts so far), from a count of 0 on.
    counts, rates = np.arange(RARE + 1), _RATES[:, None]
    chance = rates**counts * np.exp(-rates) / np.cumprod(np.maximum(1, counts))
    reaching = chance * _reaches(min_count - counts, (scale - 1) * rates)

    def summed(by_rate: np.ndarray) -> np.ndarray:
        """Sums over the values of each model, as (exponents times lowest rates, counts)."""
        density = _RATES ** -_EXPONENTS[:, None]
        return np.cumsum((density[..., None] * by_rate)[:, ::-1], 1).reshape(-1, RARE + 1)

    expected, reached = summed(chance), summed(reaching)
    seen = expected[:, 1:].sum(1)
    likelihood = np.log(expected[:, 1:] / seen[:, None]) @ observed
    predicted = (reached / expected)[:, 1:] @ observed + observed.sum() * reached[:, 0] / seen
    # Few rare values fit many models, so this takes the median prediction, weighted by the fit.
    order = np.argsort(predicted)
    weights = np.cumsum(np.exp(likelihood - likelihood.max())[order])
    return float(total + predicted[order][np.searchsorted(weights, weights[-1] / 2)])


def _reaches(needed: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """Returns the chance that a Poisson count with this mean is at least `needed`."""
    shape, mean = np.broadcast_arrays(np.maximum(1.0, needed), 1.0 * mean)
    return np.where(needed > 0, torch.special.gammainc(*map(torch.tensor, (shape, mean))), 1)
