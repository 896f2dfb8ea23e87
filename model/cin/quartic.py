"""Evaluates the quartic sum of C[ij, kl] x_i x_j x_k x_l over i <= j <= k <= l.

Each monomial appears once. With the left pairs in the order of j and the right pairs in the order
of k, C is a staircase that fills a sixth of its square. It is multiplied in steps of a few fields.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from xdeepfm.model.cin.products import pair_count, pairs, pairs_backward
from xdeepfm.model.layers.gemm import matmul

STEP = 4
GradientHook = Callable[[Tensor], Tensor]


def _steps(m: int) -> list[tuple[slice, slice]]:
    """Returns, for each few fields, the left pairs whose j and the right pairs whose k is one."""
    bounds = [(start, min(m, start + STEP)) for start in range(0, m, STEP)]
    total = pair_count(m)
    return [
        (
            slice(pair_count(a), pair_count(b)),
            slice(total - pair_count(m - a), total - pair_count(m - b)),
        )
        for a, b in bounds
    ]


def multiply_adds(m: int) -> int:
    return sum(
        (left.stop - left.start) * (pair_count(m) - right.start) for left, right in _steps(m)
    )


def cells_of(monomials: Tensor, m: int) -> Tensor:
    """Returns the monomials' positions in C.

    The last axis has each one's four fields, or a cubic's three.
    """
    *first, j, k, last = monomials.sort(-1).values.unbind(-1)
    count, row = pair_count(m), j * (j + 1) // 2 + first[0] if first else j
    return (row * count + count - (m - k) * (m - k + 1) // 2 + last - k).long()


@functools.cache
def _monomials(is_cubic: bool, m: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns each monomial's position in C, and the monomial of each product of two factors."""
    with torch.inference_mode(False):
        pair = torch.triu_indices(m, m, device=device).T.int()
        left = torch.arange(m, device=device, dtype=torch.int32)[:, None] if is_cubic else pair
        both = [left[:, None].expand(-1, len(pair), -1), pair.expand(len(left), -1, -1)]
        cells = cells_of(torch.cat(both, 2), m).flatten()
        is_used = torch.zeros_like(cells).index_fill_(0, cells, 1)
        return is_used.nonzero()[:, 0], (is_used.cumsum(0) - 1)[cells]


def collect(weights: Tensor, m: int, on_gradient: GradientHook | None = None) -> Tensor:
    """Builds C from the weights of each pair times each pair.

    A cubic's C[j, kl] is built from the (m, pairs) weights of each field times each pair.
    `on_gradient` may replace the gradient of the monomials' coefficients.
    """
    cells, monomials = _monomials(len(weights) == m, m, weights.device)
    coefficients = weights.new_zeros(len(cells)).index_add_(0, monomials, weights.flatten())
    if on_gradient and coefficients.requires_grad:
        coefficients.register_hook(on_gradient)
    return weights.new_zeros(weights.numel()).index_add_(0, cells, coefficients).view_as(weights)


def _left_pairs(x: Tensor, last: Tensor) -> Tensor:
    """Returns x_i last_j for i <= j, in the order of j and then i."""
    products = x.new_empty(pair_count(len(x)), x.shape[1])
    for j, rows in enumerate(products.split(list(range(1, len(x) + 1)))):
        torch.mul(x[: j + 1], last[j], out=rows)
    return products


class _Quartic(torch.autograd.Function):
    """A column's value is one number, so the forward pass can find its slope in x as well."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, transposed: list[Tensor], *blocks: Tensor) -> Tensor:
        m, steps = len(x), _steps(len(x))
        right = pairs(x)
        sums = [
            matmul(block, right[k.start :]) for block, (_, k) in zip(blocks, steps, strict=True)
        ]
        by_j = [
            rows
            for a, step in enumerate(sums)
            for rows in step.split(list(range(a * STEP + 1, min(m, (a + 1) * STEP) + 1)))
        ]
        slope, last = torch.zeros_like(x), torch.empty_like(x)
        for j, rows in enumerate(by_j):
            if transposed:
                slope[: j + 1].addcmul_(rows, x[j])
            torch.sum(rows.mul_(x[: j + 1]), 0, out=last[j])
        if transposed:
            left = _left_pairs(x, x)
            sums = [
                matmul(block, left[: j.stop])
                for block, (j, _) in zip(transposed, steps, strict=True)
            ]
            ctx.save_for_backward(x, slope + last + pairs_backward(x, torch.cat(sums, out=right)))
        return (last * x).sum(0)

    @staticmethod
    @torch.no_grad()
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, slope = ctx.saved_tensors
        left, right = _left_pairs(x, x * grad), pairs(x)
        return slope * grad, None, *(matmul(left[j], right[k.start :].T) for j, k in _steps(len(x)))


def quartic(coefficients: Tensor, m: int) -> Callable[[Tensor], Tensor]:
    """Returns the quartic as a function from (m, n) to (n,)."""
    steps = _steps(m)
    rows = coefficients.split([j.stop - j.start for j, _ in steps])
    blocks = [block[:, k.start :].contiguous() for block, (_, k) in zip(rows, steps, strict=True)]
    transposed = [
        coefficients.detach()[: j.stop, k].T.contiguous()
        for j, k in steps
        if torch.is_grad_enabled()
    ]
    return lambda x: _Quartic.apply(x, transposed, *blocks)
