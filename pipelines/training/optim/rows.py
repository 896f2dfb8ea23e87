"""Picks rows of a table, in the way that is fastest on a CPU or does not make a GPU wait."""

import numpy as np
import torch
from torch import Tensor

from xdeepfm.model import devices


def take(table: Tensor, rows: Tensor) -> Tensor:
    """On a CPU, NumPy gathers from a table that is larger than the cache up to thrice as fast."""
    if not devices.is_cpu(table):
        return table.index_select(0, rows)
    return torch.from_numpy(table.numpy().take(rows.numpy(), 0))


def distinct(rows: Tensor, count: int) -> Tensor:
    """Every update here gives a row's duplicates one value, so a GPU need not stop to drop them."""
    if not devices.is_cpu(rows):
        return rows
    if count > 32 * len(rows):
        return torch.from_numpy(np.sort(rows.numpy())).unique_consecutive()
    return torch.zeros(count, dtype=torch.bool).index_fill_(0, rows, True).nonzero()[:, 0]


def nonzero_rows(seen: Tensor) -> Tensor:
    """The rows that are not zero. A GPU would wait for their count, so it repeats one instead."""
    if devices.is_cpu(seen):
        return seen.nonzero()[:, 0]
    return torch.where(seen > 0, torch.arange(len(seen), device=seen.device), seen.argmax())
