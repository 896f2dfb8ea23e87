"""Trains a two-layer CIN on a CPU, for one task or for several at little more than the cost of one.

Each task's logit is a cubic of a column, summed over the D columns. The tasks differ only in their
coefficients. So each monomial is first summed over D, which gives a row's third moments, and
each task then costs one multiply-add for each moment, not D. One task needs the moments only for
its coefficients' gradient, since its value follows from its slopes. The work is in
native/moments.c.
"""

import ctypes
import functools
import math
from typing import Any

import torch
from torch import Tensor

from xdeepfm.model.cin.products import pair_count
from xdeepfm.model.cin.quartic import cells_of
from xdeepfm.model.native import build


class _Job(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_long) for name in ("n", "threads", "fields", "dim", "tasks", "cells")),
        *((name, ctypes.c_long) for name in ("x_row", "x_field")),
        *((name, ctypes.c_void_p) for name in ("x", "coefficients", "grad")),
        *((name, ctypes.c_void_p) for name in ("out", "grad_x", "grad_coefficients")),
    )


def is_built() -> bool:
    return build.library("moments") is not None


def multiply_adds(m: int, dim: int, tasks: int) -> int:
    """Returns a row's cost, on the scale of `folded.multiply_adds`.

    Training makes four passes over the columns where the folds make three. A task's own work
    waits on memory, and costs about as much as one more column.
    """
    return math.comb(m + 2, 3) * (4 * dim // 3 + tasks)


@functools.cache
def _kernel_order(m: int) -> Tensor:
    """Returns, for each cell of the kernel's rectangles, its position in quartic.py's C.

    A cell that only pads a rectangle gets a position off the staircase, whose coefficient is 0.
    """
    unused, rectangles = (m - 1) * pair_count(m), []
    for k in range(m):
        first, last = torch.arange(k + 1 + (k + 1) % 2), torch.arange(k, m + (m - k) % 2)
        monomials = torch.cartesian_prod(first, torch.tensor([k]), last)
        is_padding = (monomials[:, 0] > k) | (monomials[:, 2] == m)
        rectangles.append(cells_of(monomials, m).masked_fill(is_padding, unused))
    return torch.cat(rectangles)


def _call(x: Tensor, coefficients: Tensor, threads: int, **tensors: Tensor) -> None:
    library = build.library("moments")
    assert library is not None
    job = _Job(len(x), threads, *x.shape[1:], *coefficients.shape)
    build.call(library.cubics, job, {"x": x, "coefficients": coefficients, **tensors})


class _Cubics(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, coefficients: Tensor) -> Tensor:
        ctx.save_for_backward(x, coefficients)
        out = x.new_empty(len(x), len(coefficients))
        _call(x, coefficients, build.threads(len(x)), out=out)
        return out

    @staticmethod
    @torch.no_grad()
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, coefficients = ctx.saved_tensors
        threads = build.threads(len(x))
        grad_x, by_thread = x.new_empty(x.shape), x.new_zeros(threads, *coefficients.shape)
        _call(x, coefficients, threads, grad=grad, grad_x=grad_x, grad_coefficients=by_thread)
        return grad_x, by_thread.sum(0)


def cubics(coefficients: Tensor, x: Tensor) -> Tensor:
    """Returns (B, T) sums over D, from (T, m, pairs) coefficients and (B, m, D) fields."""
    return _Cubics.apply(x, coefficients.flatten(1).index_select(1, _kernel_order(x.shape[1])))


def _call_for_one(x: Tensor, coefficients: Tensor, threads: int, **tensors: Tensor) -> None:
    library, (rows, m, dim) = build.library("moments"), x.shape
    assert library is not None and x.dtype == torch.float32
    x = x if x.stride(2) == 1 else x.contiguous()
    job = _Job(rows, threads, m + 1, dim, 1, len(coefficients), *x.stride()[:2], x=x.data_ptr())
    build.call(library.cubic, job, {"coefficients": coefficients, **tensors})


class _Cubic(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, coefficients: Tensor) -> Tensor:
        out, slopes = x.new_empty(len(x), x.shape[2]), x.new_empty(x.shape)
        _call_for_one(x, coefficients, build.threads(out.numel()), out=out, grad_x=slopes)
        ctx.save_for_backward(x, coefficients, slopes)
        return out.sum(1)

    @staticmethod
    @torch.no_grad()
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, coefficients, slopes = ctx.saved_tensors
        threads = build.threads(len(x) * x.shape[2])
        by_thread = x.new_zeros(threads, len(coefficients))
        _call_for_one(x, coefficients, threads, grad=grad, grad_coefficients=by_thread)
        return slopes * grad[:, None, None], by_thread.sum(0)


def cubic(coefficients: Tensor, x: Tensor) -> Tensor:
    """Returns (B,) sums over D, from (B, m, D) fields that lack the constant 1.

    The (m + 1, pairs) coefficients count it as the last field.
    """
    return _Cubic.apply(x, coefficients.flatten().index_select(0, _kernel_order(x.shape[1] + 1)))
