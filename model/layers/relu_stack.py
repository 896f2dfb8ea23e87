"""Trains a stack of linear layers, each with ReLU and dropout, as one operation on a CPU.

One pass over a layer's output applies both, and notes which values are left. That pattern serves
the next layer's product and both of this layer's backward products, which read the gradient only
there. A wide layer often has many units that are zero in every row of a batch. They pass nothing on
and get no gradient, so the products leave them out.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from xdeepfm.model.layers import gemm, sparse
from xdeepfm.model.layers.sparse import Pattern
from xdeepfm.model.native.build import needs_plain_operators

WORTH_A_COPY = 0.8  # the share of a product's work that may be left, for a copy to pay

Units = Tensor | None  # the indices of those that are used, or None for all
Gradients = tuple[Tensor, Tensor, Tensor]  # of a layer's input, weight and bias


def relu_stack(x: Tensor, layers: Sequence[gemm.Linear], dropout: float) -> Tensor:
    """Maps (B, inputs) to (B, the last layer's units). Every layer has a bias."""
    parameters = [each for layer in layers for each in (layer.weight, layer.bias)]
    return _ReluStack.apply(dropout, x, *parameters)


class _ReluStack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dropout: float, x: Tensor, *parameters: Tensor) -> Tensor:
        vectors, ctx.patterns, ctx.units, ctx.scale = [x], [], [None], 1 / (1 - dropout)
        for weight, bias in zip(parameters[::2], parameters[1::2], strict=True):
            weight = _select(weight, 1, ctx.units[-1])
            if ctx.patterns and ctx.patterns[-1].density <= gemm.DENSEST:
                x, _ = sparse.multiply(x, ctx.patterns[-1], weight.T, bias)
            else:
                x = gemm.dense_affine(x, weight.T, bias)
            pattern, units = sparse.rectify(x, dropout), None
            is_last = 2 * len(vectors) == len(parameters)
            if not is_last and 0 < len(used := pattern.used_columns()) < WORTH_A_COPY * len(bias):
                x, units = x.index_select(1, used), used
                pattern = sparse.find(x)
            vectors.append(x)
            ctx.patterns.append(pattern)
            ctx.units.append(units)
        ctx.save_for_backward(*vectors, *parameters)
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, depth, units = ctx.saved_tensors, len(ctx.patterns), ctx.units
        vectors, whole, biases = (
            list(saved[: depth + 1]),
            saved[depth + 1 :: 2],
            saved[depth + 2 :: 2],
        )
        weights = [
            _select(_select(whole[at], 0, units[at + 1]), 1, units[at]) for at in range(depth)
        ]
        patterns = [None, *ctx.patterns]
        if torch.is_grad_enabled() or needs_plain_operators([grad]):
            # For a second derivative, torch must record how the vectors came about, and all below.
            patterns = [None] * (depth + 1)
            for at in range(depth - 1):
                bias = _select(biases[at], 0, units[at + 1])
                gate = (vectors[at + 1] != 0) * ctx.scale
                vectors[at + 1] = gate * torch.addmm(bias, vectors[at], weights[at].T)
        grads: list[Tensor] = []
        for at in reversed(range(depth)):
            output = saved[at + 1].detach()
            grad, of_weight, of_bias = _layer_backward(
                grad, weights[at], vectors[at], patterns[at], output, patterns[at + 1], ctx.scale
            )
            rows, columns = whole[at].shape
            of_weight = _spread(_spread(of_weight, 1, units[at], columns), 0, units[at + 1], rows)
            grads[:0] = of_weight, _spread(of_bias, 0, units[at + 1], rows)
        return None, grad, *grads


def _layer_backward(
    grad: Tensor,
    weight: Tensor,
    x: Tensor,
    of_x: Pattern | None,
    output: Tensor,
    of_output: Pattern | None,
    scale: float,
) -> Gradients:
    """Skips the zeros of the sparser factor. With no patterns it uses only torch's operators."""
    density = of_output.density if of_output else 1
    by_input = of_x and of_x.density <= min(gemm.DENSEST, WORTH_A_COPY * density)
    if of_output and density <= gemm.DENSEST and not by_input:
        of_weight, sums = sparse.multiply(grad.T, of_output.transposed(), x, scale=scale)
        return sparse.multiply(grad, of_output, weight, scale=scale)[0], of_weight, sums.sum(0)
    grad = torch.ops.aten.threshold_backward(grad if scale == 1 else grad * scale, output, 0)
    matmul = gemm.matmul if of_output else torch.matmul
    if of_x and by_input:
        of_weight = sparse.multiply(x.T, of_x.transposed(), grad)[0].T
    else:
        of_weight = matmul(grad.T, x)
    if of_output and density <= gemm.DENSEST:
        return sparse.multiply(grad, of_output, weight)[0], of_weight, grad.sum(0)
    return matmul(grad, weight), of_weight, grad.sum(0)


def _select(values: Tensor, axis: int, units: Units) -> Tensor:
    return values if units is None else values.index_select(axis, units)


def _spread(values: Tensor, axis: int, units: Units, size: int) -> Tensor:
    """Undoes `_select`, with zeros for the other units."""
    if units is None:
        return values
    shape = [size if at == axis else length for at, length in enumerate(values.shape)]
    return values.new_zeros(shape).index_copy(axis, units, values)
