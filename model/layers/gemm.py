"""Runs matrix products through the processor's fastest library.

`torch.matmul` takes fp32 on x86 to MKL. On AMD processors with AVX-512 that runs at as little as a
third of oneDNN's rate, and on Intel's the two are level. With AVX2 alone, MKL is the faster. The
choice is by rule and not by timing, so that a run repeats bit for bit.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from xdeepfm.model import devices
from xdeepfm.model.layers import sparse
from xdeepfm.model.native.build import needs_plain_operators

_WIDE = torch.backends.cpu.get_cpu_capability() == "AVX512"
_ONEDNN = _WIDE and torch.backends.mkldnn.is_available()
_SMALLEST = 2**21  # multiply-adds; below this a library's set-up costs more than it saves
DENSEST = 0.4 if _WIDE else 0.65  # the share of non-zero values up to which skipping zeros pays


def _is_large(a: Tensor, columns: int) -> bool:
    return columns > 1 and devices.is_cpu(a) and a.numel() * columns >= _SMALLEST


def _suits_onednn(a: Tensor, columns: int) -> bool:
    return _ONEDNN and a.dtype == torch.float32 and _is_large(a, columns) and _onednn_works()


def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


@functools.cache
def _onednn_works() -> bool:
    """Tries the operator, which is private to torch: a later release may drop it or change it."""
    # Small whole numbers multiply exactly, and leave the random generator as it was.
    values = torch.arange(12, dtype=torch.float32, device="cpu")
    a, b, bias = values[:6].view(2, 3), values.view(3, 4), values[:4]
    try:
        with torch.autocast("cpu", enabled=False):
            return torch.equal(_onednn_linear(a, b.T, None), a @ b) and torch.equal(
                _onednn_linear(a, b.T.contiguous(), bias), a @ b + bias
            )
    except Exception:  # whatever went wrong, torch's own product will do
        return False


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Multiplies (M, K) by (K, N), outside autograd.

    `a` is best contiguous; `b` may be transposed.
    """
    return onednn_matmul(a, b) if _suits_onednn(a, b.shape[1]) else a @ b


def onednn_matmul(a: Tensor, b: Tensor) -> Tensor:
    dense = b if b.is_contiguous() or b.T.is_contiguous() else b.contiguous()
    return _onednn_linear(a, dense.T, None)


def affine(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """Computes `matmul` plus a bias. The zeros of `a` are skipped if it has enough of them."""
    product = sparse.product(a, b, bias, DENSEST)
    return dense_affine(a, b, bias) if product is None else product


def dense_affine(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return matmul(a, b)
    if _suits_onednn(a, b.shape[1]):
        return _onednn_linear(a, b.T, bias)
    return torch.addmm(bias, a, b)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return affine(x, weight.T, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor, Tensor | None]:
        x, weight = ctx.saved_tensors
        # For a second derivative, these products must be recorded too.
        plain = torch.is_grad_enabled() or needs_plain_operators([grad])
        multiply: Callable[[Tensor, Tensor], Tensor] = torch.matmul if plain else affine
        return (
            multiply(grad, weight) if ctx.needs_input_grad[0] else None,
            multiply(grad.T, x),
            grad.sum(0) if ctx.needs_input_grad[2] else None,
        )


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        multiply = _Linear.apply if self.suits_kernels(input) else nn.functional.linear
        return multiply(input, self.weight, self.bias)

    def suits_kernels(self, input: Tensor) -> bool:
        return not (
            torch.compiler.is_compiling()
            or torch.jit.is_tracing()
            or not _is_large(input, self.out_features)
            or needs_plain_operators([input, self.weight])
            or torch.is_autocast_enabled("cpu")
            or input.dim() != 2
            or not input.dtype == self.weight.dtype == torch.float32
            or input.shape[1] != self.in_features  # for torch to say so
        )
