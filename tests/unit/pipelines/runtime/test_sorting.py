"""The packed sort gives the order of NumPy's stable one."""

import numpy as np
import pytest

from xdeepfm.pipelines.runtime.sorting import sort_order


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.uint64])
@pytest.mark.parametrize("count", [0, 1, 2, 256, 257, 3000])
def test_the_order_is_that_of_a_stable_sort(dtype, count):
    draw, limits = np.random.default_rng(count), np.iinfo(dtype)
    anywhere = draw.integers(limits.min, limits.max, count, dtype, endpoint=True)
    few = draw.integers(0, 9, count).astype(dtype)
    # These differ only in the low bits, which the positions displace.
    at_both_ends = np.where(draw.random(count) < 0.5, limits.min + few, limits.max - few)
    for keys in (anywhere, few, at_both_ends):
        assert sort_order(keys).tolist() == keys.argsort(kind="stable").tolist()
