"""The growth that a part's counts predict is compared with the whole log's vocabulary."""

from collections import Counter

import numpy as np
import pytest
from support import read_vocabulary

from xdeepfm.pipelines.planning.growth import frequent_values, read_spectra

ROWS, SCALE = 600_000, 20
LOGS = {
    "1 / rank, levelling off": lambda draw: (50_001 ** draw.random(ROWS)).astype(int),
    "1 / rank, far from its end": lambda draw: (1e8 ** draw.random(ROWS)).astype(int),
    "a steeper power law": lambda draw: draw.zipf(1.3, ROWS),
    "uniform": lambda draw: draw.integers(0, 20_000, ROWS),
    "a few values": lambda draw: draw.integers(0, 7, ROWS),
}


def spectrum_of(values):
    return Counter(np.unique(values, return_counts=True)[1].tolist())


@pytest.mark.parametrize("name", LOGS)
def test_a_twentieth_of_a_log_predicts_its_vocabulary(name):
    values = LOGS[name](np.random.default_rng(0))
    part, counts = spectrum_of(values[: ROWS // SCALE]), np.unique(values, return_counts=True)[1]
    for min_count in (1, 2, 10):
        expected = (counts >= min_count).sum()
        assert frequent_values(part, min_count, SCALE) == pytest.approx(expected, rel=0.15)


def test_unique_values_grow_with_the_rows_and_stay_rare():
    assert frequent_values(Counter({1: 50_000}), 1, 100) == pytest.approx(5e6, rel=0.01)
    assert frequent_values(Counter({1: 50_000}), 2, 100) < 5000
    assert frequent_values(Counter(), 1, 100) == 0


def test_spectra_count_the_stored_values_with_and_without_ids(clicks):
    stored = read_vocabulary(clicks.url).items()
    expected = Counter((table, count) for (table, _), (count, _) in stored if count)
    found = read_spectra(clicks.dataset).items()
    assert {(table, n): size for table, own in found for n, size in own.items()} == expected
