"""Narrowed columns come back as they were."""

import numpy as np
import pyarrow as pa

from xdeepfm.pipelines.lookups.columns import LATEST, NO_TIME
from xdeepfm.pipelines.lookups.narrowing import from_steps, to_steps


def test_any_rows_of_a_narrowed_batch_are_restored_and_regular_columns_shrink():
    draw, count = np.random.default_rng(0), 1000
    times = 1_700_000_000_000_000 + draw.integers(0, 200, count) * 600_000_000
    rows = pa.record_batch({
        "time": times,
        "off_step": times + (np.arange(count) == 1),  # the sample for the step misses this row
        "constant": np.full(count, -(2**63)),
        "signed": draw.integers(-30_000, 30_000, count),
        "key": draw.integers(-(2**63), 2**63, count),
        "extremes": draw.choice([NO_TIME, LATEST], count),
        "text": ["a", None] * (count // 2),
    })  # fmt: skip
    narrow, some = to_steps(rows), draw.permutation(count)[:70]
    assert from_steps(narrow) == rows == from_steps(rows)
    assert from_steps(narrow.take(some)[3:]) == rows.take(some)[3:]
    assert from_steps(to_steps(rows[:0])) == rows[:0]
    assert [narrow[name].nbytes // count for name in ("time", "constant", "signed")] == [1, 0, 2]
