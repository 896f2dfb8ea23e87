"""Falls back to the CIN's definition where its fast path cannot be used.

The fast path's kernels have hand-written first derivatives and read memory directly. So they cannot
be traced, transformed by `torch.func`, or differentiated twice.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from xdeepfm.model.cin.definition import Layer
from xdeepfm.model.native.build import needs_plain_operators

Definition = Callable[[Tensor, Sequence[Layer]], Tensor]


def with_any_derivative(
    fast: Tensor, definition: Definition, x: Tensor, layers: Sequence[Layer]
) -> Tensor:
    """Returns `fast`, the value of `definition(x, layers)`, made differentiable to any order."""
    if not fast.requires_grad:
        return fast
    passed = [layer.passed for layer in layers]

    def of_tensors(x: Tensor, *parts: Any) -> Tensor:
        return definition(x, list(map(Layer, parts[0::3], parts[1::3], parts[2::3], passed)))

    parts = [part for layer in layers for part in (layer.weight, layer.bias, layer.head)]
    return _Switch.apply(fast, of_tensors, x, *parts)


class _Switch(torch.autograd.Function):
    """Chooses the path in the backward pass, which alone knows if a second derivative is due."""

    @staticmethod
    def forward(ctx: Any, fast: Tensor, definition: Any, *inputs: Tensor | None) -> Tensor:
        ctx.definition = definition
        ctx.save_for_backward(*inputs)
        return fast.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        needed, is_recorded = ctx.needs_input_grad[2:], torch.is_grad_enabled()
        if not is_recorded and not needs_plain_operators([grad]):
            return grad, None, *[None] * len(needed)
        with torch.enable_grad():
            # Aliases, so that an input that was made from another is not counted twice.
            inputs = [None if each is None else each.view_as(each) for each in ctx.saved_tensors]
            wanted: Any = [
                each for each, is_needed in zip(inputs, needed, strict=True) if is_needed
            ]
            grads = iter(
                torch.autograd.grad(
                    ctx.definition(*inputs), wanted, grad, None, is_recorded, allow_unused=True
                )
            )
        return None, None, *(next(grads) if is_needed else None for is_needed in needed)
