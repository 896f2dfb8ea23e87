import itertools
import math

import numpy as np
import pytest

from xdeepfm.model.shapley import mixed_rows, shapley_values

FEATURES = 5
DRAW = np.random.default_rng(0)
BACKGROUND, ROW = DRAW.normal(size=(64, FEATURES)), DRAW.normal(size=FEATURES) + 1


def in_pairs(x):
    """Has two outputs, and ignores the last feature."""
    return np.stack([x[:, 0] * x[:, 1] + np.sin(x[:, 2]) * x[:, 0] + x[:, 3], x[:, 1] ** 2], 1)


def in_fours(x):
    return np.tanh(x[:, :4].sum(1, keepdims=True) - 2) + 0.1 * x[:, :3].prod(1, keepdims=True)


def exact(function):
    """Shapley's formula, over every subset of the features."""
    shares = 0 * np.tile(function(BACKGROUND)[0], (FEATURES, 1))
    for subset in itertools.product([False, True], repeat=FEATURES):
        for feature in np.flatnonzero(~np.array(subset)):
            larger = np.array(subset) | (np.arange(FEATURES) == feature)
            before, after = (function(np.where(s, ROW, BACKGROUND)) for s in (subset, larger))
            weight = 1 / (FEATURES * math.comb(FEATURES - 1, sum(subset)))
            shares[feature] += weight * (after - before).mean(0)
    return shares


@pytest.mark.parametrize(("function", "error"), [(in_pairs, 1e-12), (in_fours, 0.04)])
@pytest.mark.parametrize("batch_rows", [7, 4096])
def test_the_shares_are_shapleys_and_add_up(function, error, batch_rows):
    sizes = []

    def evaluate(starts, is_taken):
        sizes.append(len(starts))
        return function(np.where(is_taken, ROW, BACKGROUND[starts]))

    base, shares, total = shapley_values(evaluate, FEATURES, len(BACKGROUND), batch_rows)
    np.testing.assert_allclose(shares, exact(function), rtol=0, atol=error)
    np.testing.assert_allclose(base, function(BACKGROUND).mean(0), rtol=1e-12)
    np.testing.assert_allclose(total, function(ROW[None])[0], rtol=1e-12)
    np.testing.assert_allclose(base + shares.sum(0), total, rtol=1e-12)
    assert not shares[-1].any()
    assert max(sizes) <= batch_rows and sum(sizes) == mixed_rows(FEATURES, len(BACKGROUND))
