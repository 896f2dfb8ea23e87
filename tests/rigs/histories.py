"""Generates a log in which only the history's match with the item predicts the click."""

import numpy as np
import pyarrow as pa

LENGTH = 30


def matching_log(rows: int, items: int = 1000, longest: int = LENGTH, seed: int = 0) -> pa.Table:
    """Half of the items are in their row's history. 90% of those are clicked, and 10% of others."""
    draw = np.random.default_rng(seed)
    lengths = draw.integers(longest // 2, longest + 1, rows)
    drawn = [draw.choice(items, length + 1, replace=False) for length in lengths]
    matches = draw.random(rows) < 0.5
    shown = [
        draw.choice(own[1:]) if hit else own[0] for own, hit in zip(drawn, matches, strict=True)
    ]
    return pa.table({
        "item": shown,
        "history": [own[1:] for own in drawn],
        "label": draw.random(rows) < np.where(matches, 0.9, 0.1),
    })  # fmt: skip
