"""Wraps the functions of native/cin.c for autograd."""

import ctypes
import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from xdeepfm.model.cin import rectified
from xdeepfm.model.cin.kernels import Evaluate, Kernels
from xdeepfm.model.cin.products import outer_index, pair_count, pair_index
from xdeepfm.model.native import build
from xdeepfm.model.native.build import ROWS

FEWEST_RECTIFIED = 48  # maps; a narrower layer does not repay the gathering
_CPU = torch.device("cpu")
_SIZES = ("n", "threads", "a_rows", "b_rows", "maps")
_TENSORS = ("a", "b", "weight", "transposed", "grad", "out", "grad_a", "grad_b", "grad_weight")


class _Products(ctypes.Structure):
    _fields_ = (
        ("count", ctypes.c_long),
        *((name, ctypes.c_void_p) for name in ("left", "right", "start", "stop")),
    )

    @classmethod
    def of(cls, count: int, *columns: Tensor | int) -> "_Products":
        table = torch.stack([torch.as_tensor(column).expand(count) for column in columns]).int()
        made = cls(count, *(column.data_ptr() for column in table))
        made.table = table  # which must live as long as the pointers
        return made


class _Job(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_long) for name in _SIZES),
        *((name, _Products) for name in ("pairs", "outer")),
        *((name, ctypes.c_void_p) for name in _TENSORS),
    )


Shape = tuple[_Products, _Products]  # the weights' columns, and their rows


def _call(name: str, shape: Shape, **tensors: Tensor) -> Tensor:
    """Calls a C function.

    A backward one returns the weights' gradient, and the others return `out`.
    """
    library, (pairs, maps) = build.library("cin"), shape
    assert library is not None
    a, b = tensors["a"], tensors.get("b", tensors["a"])
    threads = build.threads(a.shape[1])
    if "grad" in tensors:
        width = library.panel_width()
        size = (threads, pairs.count + -pairs.count % ROWS, maps.count + -maps.count % width)
        tensors["grad_weight"] = a.new_zeros(size)
    job = _Job(a.shape[1], threads, len(a), len(b), maps.count, pairs, maps)
    build.call(getattr(library, name), job, tensors)
    if "grad" in tensors:
        return functools.reduce(torch.add, tensors["grad_weight"])[: pairs.count, : maps.count].T
    return tensors["out"]


def _packed(weight: Tensor) -> Tensor:
    whole = pad(weight.detach(), (0, 0, 0, -len(weight) % ROWS))
    return whole.unflatten(0, (-1, ROWS)).mT.contiguous()


@functools.cache
def _layer_shape(maps: int, inputs: int | None, m: int) -> Shape:
    left, right = outer_index(inputs, m, _CPU) if inputs else pair_index(m, _CPU)
    return _Products.of(len(left), left, right, 0, maps), _Products.of(maps, 0, 0, 0, len(left))


@functools.cache
def _quartic_shape(m: int) -> Shape:
    """Describes the staircase of quartic.py: row (i, j) meets column (k, l) where j <= k."""
    count, (j, i), (k, last) = pair_count(m), torch.tril_indices(m, m), pair_index(m, _CPU)
    return (
        _Products.of(count, k, last, 0, (k + 1) * (k + 2) // 2),
        _Products.of(count, j, i, count - (m - j) * (m - j + 1) // 2, count),
    )


@functools.cache
def _cubic_shape(m: int) -> Shape:
    """Describes a cubic's staircase: row j meets column (k, l) where j <= k.

    The row's other factor is the constant 1.
    """
    count, j, (k, last) = pair_count(m), torch.arange(m), pair_index(m, _CPU)
    return (
        _Products.of(count, k, last, 0, k + 1),
        _Products.of(m, m - 1, j, count - (m - j) * (m - j + 1) // 2, count),
    )


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shape: Shape, weight: Tensor, a: Tensor, b: Tensor) -> Tensor:
        ctx.shape = shape
        ctx.save_for_backward(weight, a, b)
        out = a.new_empty(len(weight), a.shape[1])
        return _call("layer", shape, a=a, b=b, weight=_packed(weight), out=out)

    @staticmethod
    @torch.no_grad()
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, a, b = ctx.saved_tensors
        grads = {"grad_a": a.new_empty(a.shape), "grad_b": b.new_empty(b.shape)}
        transposed = _packed(weight.T)
        grad_weight = _call(
            "layer_backward", ctx.shape, a=a, b=b, transposed=transposed, grad=grad, **grads
        )
        return None, grad_weight, *grads.values()


class _Quartic(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, coefficients: Tensor, shape: Shape, packed: dict[str, Tensor]
    ) -> Tensor:
        names = ("grad_a", "grad_b") if "transposed" in packed else ()
        slopes = {name: x.new_empty(x.shape) for name in names}
        ctx.shape, out = shape, x.new_empty(x.shape[1])
        _call("quartic", shape, a=x, out=out, **packed, **slopes)
        if slopes:
            ctx.save_for_backward(x, slopes["grad_a"].add_(slopes["grad_b"]))
        return out

    @staticmethod
    @torch.no_grad()
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Off the staircase the coefficients' gradient is arbitrary. The fold does not read it."""
        x, slope = ctx.saved_tensors
        return slope * grad, _call("quartic_backward", ctx.shape, a=x, grad=grad), None, None


def _quadratic(weight: Tensor, x: Tensor) -> Tensor:
    return _Layer.apply(_layer_shape(len(weight), None, len(x)), weight, x, x)


def _bilinear(weight: Tensor, maps: Tensor, x: Tensor) -> Tensor:
    return _Layer.apply(_layer_shape(*weight.shape), weight.flatten(1), maps, x)


def _rectified(weight: Tensor, maps: Tensor, x: Tensor) -> Tensor:
    if len(weight) >= FEWEST_RECTIFIED and (library := build.library("rectified")):
        return rectified.Layer.apply(library, weight, maps, x)
    return _bilinear(weight, maps, x)


def _staircase(coefficients: Tensor, shape: Shape) -> Evaluate:
    packed = {"weight": _packed(coefficients)}
    if torch.is_grad_enabled():
        packed["transposed"] = _packed(coefficients.T)

    def evaluate(x: Tensor) -> Tensor:
        if torch.is_inference_mode_enabled():  # autograd's own work would be most of one row's
            return _call(
                "quartic", shape, a=x, out=x.new_empty(x.shape[1]), weight=packed["weight"]
            )
        return _Quartic.apply(x, coefficients, shape, packed)

    return evaluate


def _quartic(coefficients: Tensor, m: int) -> Evaluate:
    return _staircase(coefficients, _quartic_shape(m))


def _cubic(coefficients: Tensor, m: int) -> Evaluate:
    return _staircase(coefficients, _cubic_shape(m))


def kernels() -> Kernels | None:
    """Returns the compiled kernels, or None where there is no C compiler with OpenMP."""
    if build.library("cin") is None:
        return None
    return Kernels(
        _quadratic, _bilinear, _quartic, 10, dtype=torch.float32, rectified=_rectified, cubic=_cubic
    )
