"""Trains a stack of linear layers, each with ReLU and dropout, as one operation on a CPU.

One pass over a layer's output applies both, and notes which values are left. That pattern serves
the next layer's product and both of this layer's backward products, which read the gradient only
there. So the backward pass of ReLU and dropout costs nothing.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from xdeepfm.model.layers import gemm, sparse
from xdeepfm.model.native.build import needs_plain_operators


def relu_stack(x: Tensor, layers: Sequence[gemm.Linear], dropout: float) -> Tensor:
    """Maps (B, inputs) to (B, the last layer's units). Every layer has a bias."""
    parameters = [each for layer in layers for each in (layer.weight, layer.bias)]
    return _ReluStack.apply(dropout, x, *parameters)


class _ReluStack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dropout: float, x: Tensor, *parameters: Tensor) -> Tensor:
        vectors, ctx.patterns, ctx.scale = [x], [], 1 / (1 - dropout)
        for weight, bias in zip(parameters[::2], parameters[1::2], strict=True):
            if ctx.patterns and ctx.patterns[-1].density <= gemm.DENSEST:
                x, _ = sparse.multiply(x, ctx.patterns[-1], weight.T, bias)
            else:
                x = gemm.dense_affine(x, weight.T, bias)
            ctx.patterns.append(sparse.rectify(x, dropout))
            vectors.append(x)
        ctx.save_for_backward(*vectors, *parameters)
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, depth, scale = ctx.saved_tensors, len(ctx.patterns), ctx.scale
        vectors, parameters = saved[: depth + 1], saved[depth + 1 :]
        if torch.is_grad_enabled() or needs_plain_operators([grad]):
            return None, *_recorded_backward(grad, vectors, parameters, scale)
        grads: list[Tensor] = []
        for at in reversed(range(depth)):
            pattern, x, weight = ctx.patterns[at], vectors[at], parameters[2 * at]
            if pattern.density <= gemm.DENSEST:
                grad_weight, sums = sparse.multiply(grad.T, pattern.transposed(), x, scale=scale)
                grad, _ = sparse.multiply(grad, pattern, weight, scale=scale)
            else:
                sums = torch.ops.aten.threshold_backward(grad, vectors[at + 1], 0)
                sums = sums if scale == 1 else sums.mul_(scale)
                grad_weight, grad = gemm.matmul(sums.T, x), gemm.matmul(sums, weight)
            grads[:0] = grad_weight, sums.sum(0)
        return None, grad, *grads


def _recorded_backward(
    grad: Tensor, vectors: Sequence[Tensor], parameters: Sequence[Tensor], scale: float
) -> list[Tensor]:
    """Returns the same gradients by torch's operators, so that they have derivatives too."""
    gates, inputs, grads = [(vector != 0) * scale for vector in vectors[1:]], [vectors[0]], []
    for gate, weight, bias in zip(gates[:-1], parameters[::2], parameters[1::2], strict=False):
        inputs.append(gate * torch.addmm(bias, inputs[-1], weight.T))
    for gate, weight, x in reversed(list(zip(gates, parameters[::2], inputs, strict=True))):
        grad = grad * gate
        grads[:0] = grad.T @ x, grad.sum(0)
        grad = grad @ weight
    return [grad, *grads]
