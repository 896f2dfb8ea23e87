"""Wraps native/rectified.c for autograd.

It is a CIN layer that skips the zeros which a ReLU leaves.
"""

import ctypes
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from xdeepfm.model.native import build

_TENSORS = ("a", "x", "weight", "grad", "grad_a", "out", "grad_x", "grad_weight")


class _Job(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_long) for name in ("n", "threads", "inputs", "fields", "maps")),
        *((name, ctypes.c_void_p) for name in _TENSORS),
    )


def _in_rows(tensor: Tensor, width: int) -> Tensor:
    return pad(tensor, (0, -tensor.shape[-1] % width)).contiguous()


def _in_blocks(weight: Tensor, width: int) -> Tensor:
    """Rearranges (inputs, K, N) as (inputs, blocks of N, K, width)."""
    return _in_rows(weight, width).unflatten(2, (-1, width)).transpose(1, 2)


class Layer(torch.autograd.Function):
    """Computes `Kernels.bilinear`, except that the maps get no gradient where they are zero."""

    @staticmethod
    def forward(ctx: Any, library: ctypes.CDLL, weight: Tensor, a: Tensor, x: Tensor) -> Tensor:
        (maps, inputs, m), n, width = weight.shape, a.shape[1], library.panel_width()
        columns, out = _in_rows(x.T, width), a.new_zeros(n, maps + -maps % width)
        ctx.library, ctx.sizes = library, (n, build.threads(n), inputs, m, maps)
        ctx.save_for_backward(weight, a, columns)
        packed = _in_blocks(weight.permute(1, 2, 0), width)
        tensors = {"a": a, "x": columns, "weight": packed, "out": out}
        build.call(library.forward, _Job(*ctx.sizes), tensors)
        return out.T[:maps]

    @staticmethod
    @torch.no_grad()
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (weight, a, columns), width = ctx.saved_tensors, ctx.library.panel_width()
        _, threads, inputs, m, maps = ctx.sizes
        sums = a.new_zeros(threads, inputs, -(-maps // width), m + -m % build.ROWS, width)
        grad_a, grad_x = a.new_zeros(a.shape), torch.zeros_like(columns)
        packed = _in_blocks(weight.transpose(0, 1), width)
        tensors = {"a": a, "x": columns, "weight": packed, "grad": _in_rows(grad.T, width)}
        tensors |= {"grad_a": grad_a, "grad_x": grad_x, "grad_weight": sums}
        build.call(ctx.library.backward, _Job(*ctx.sizes), tensors)
        grad_weight = sums.sum(0).permute(1, 3, 0, 2).flatten(0, 1)[:maps, :, :m]
        return None, grad_weight, grad_a, grad_x.T[:m]
