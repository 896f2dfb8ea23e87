"""Looks up rows on a CPU, and runs their step, L2 and averaging in one pass of native/rows.c.

FBGEMM's CPU step waits for memory at every row, and takes several times as long. Its lookup makes a
pass of its own to check the ids.
"""

import ctypes
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from xdeepfm.model.native import build
from xdeepfm.pipelines.training.optim.lazy import LazyUpdates

_SIZES = ("threads", "batch", "width", "squares_width", "shards", "step", "averaged_to")
_STATE = ("weight", "squares", "average", "last_step", "shard_starts", "first_lookups", "l2")
_BATCH = ("ids", "offsets", "id_weights", "grad", "out")


class _Job(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_long) for name in _SIZES),
        *((name, ctypes.c_double) for name in ("power", "lr", "eps")),
        *((name, ctypes.c_void_p) for name in (*_STATE, *_BATCH)),
    )


def suits(weight: Tensor) -> bool:
    return weight.dtype == torch.float32 and build.library("rows") is not None


class CpuStep:
    def __init__(self, lazy_updates: LazyUpdates, lookups_by_shard: Sequence[int]) -> None:
        self.lazy_updates, weight = lazy_updates, lazy_updates.state["weight"]
        self._tensors = lazy_updates.state | {
            "shard_starts": torch.cat([lazy_updates.shard_starts, torch.tensor([len(weight)])]),
            "first_lookups": torch.tensor([0, *itertools.accumulate(lookups_by_shard)]),
            "l2": lazy_updates.l2,
        }
        self._lookups = sum(lookups_by_shard)

    def look_up(self, bags: Mapping[str, Tensor], step: int, averaged_to: int, lr: float) -> Tensor:
        """Stands in for FBGEMM's forward pass, given its arguments. The backward pass steps."""
        updates, library = self.lazy_updates, build.library("rows")
        assert library is not None
        batch, weight = (len(bags["offsets"]) - 1) // self._lookups, updates.state["weight"]
        squares_width = updates.state["squares"].shape[1] if "squares" in updates.state else 0
        sizes = torch.get_num_threads(), batch, weight.shape[1], squares_width, len(updates.l2)
        job = _Job(*sizes, step, averaged_to, updates.power, lr, updates.eps)
        tensors = self._tensors | {
            "ids": bags["indices"].long(),
            "offsets": bags["offsets"].long(),
            "id_weights": bags["per_sample_weights"],
        }
        pooled = weight.new_empty(batch, self._lookups * weight.shape[1])
        build.call(library.look_up, job, tensors | {"out": pooled})
        if not torch.is_grad_enabled():
            return pooled
        return _TakesGradient.apply(
            pooled.requires_grad_(),
            lambda grad: build.call(library.step, job, tensors | {"grad": grad}),
        )


class _TakesGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, take: Callable[[Tensor], None]) -> Tensor:
        ctx.take = take
        return values.view_as(values)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        ctx.take(grad)
        return None, None
