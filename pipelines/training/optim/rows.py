"""Picks rows of a table, in the way that is fastest on a CPU or does not make a GPU wait."""

import numpy as np
import torch
from torch import Tensor


def take(table: Tensor, rows: Tensor) -> Tensor:
    """On a CPU, NumPy gathers from a table that is larger than the cache up to thrice as fast."""
    if not table.is_cpu:
        return table.index_select(0, rows)
    return torch.from_numpy(table.numpy().take(rows.numpy(), 0))


def distinct(rows: Tensor, count: int) -> Tensor:
    """Every update here gives a row's duplicates one value, so a GPU need not stop to drop them."""
    if not rows.is_cpu:
        return rows
    if count > 32 * len(rows):
        return torch.from_numpy(np.sort(rows.numpy())).unique_consecutive()
    return torch.zeros(count, dtype=torch.bool).index_fill_(0, rows, True).nonzero()[:, 0]


def nonzero_rows(seen: Tensor) -> Tensor:
    """The rows that are not zero. A GPU would wait for their count, so it repeats one instead."""
    if seen.is_cpu:
        return seen.nonzero()[:, 0]
    return torch.where(seen > 0, torch.arange(len(seen), device=seen.device), seen.argmax())
