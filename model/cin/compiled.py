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
        *((name, ctypes.c_void_p) for name in ("left", "right", "start", "stop", "end")),
    )

    @classmethod
    def of(cls, count: int, *columns: Tensor | int) -> "_Products":
        table = torch.stack([torch.as_tensor(column).expand(count) for column in columns])
        table = torch.cat([table, torch.searchsorted(table[:1], table[:1], right=True)]).int()
        made = cls(count, *(column.data_ptr() for column in table))
        made.table = table  # which must live as long as the pointers
        return made

    def packed_cells(self, row_step: int, column_step: int) -> Tensor:
        """Lists a staircase's cells as `add_slope` reads them, with these products as its rows."""
        starts, stops = self.table[2:4].tolist()
        blocks = []
        for first in range(0, self.count, ROWS):
            rows = torch.arange(first, first + ROWS).clamp(max=self.count - 1)
            columns = torch.arange(starts[first], stops[int(rows[-1])])
            blocks.append((rows * row_step + columns[:, None] * column_step).flatten())
        return torch.cat(blocks)


class _Job(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_long) for name in _SIZES),
        *((name, _Products) for name in ("pairs", "outer")),
        *((name, ctypes.c_void_p) for name in _TENSORS),
    )


Shape = tuple[_Products, _Products]  # the weights' columns, and their rows


def _call(name: str, shape: Shape, **tensors: Tensor) -> Tensor:
    """Calls a C function.

    A backward one returns the weights' gradient in tiles, and the others return `out`.
    """
    library, (pairs, maps) = build.library("cin"), shape
    assert library is not None
    a, b = tensors["a"], tensors.get("b", tensors["a"])
    threads = build.threads(a.shape[1])
    if "grad" in tensors:
        width = library.panel_width()
        size = (threads, -(-pairs.count // ROWS), -(-maps.count // width), ROWS, width)
        tensors["grad_weight"] = a.new_zeros(size)
    job = _Job(a.shape[1], threads, len(a), len(b), maps.count, pairs, maps)
    build.call(getattr(library, name), job, tensors)
    if "grad" in tensors:
        return functools.reduce(torch.add, tensors["grad_weight"])
    return tensors["out"]


def _packed(weight: Tensor) -> Tensor:
    whole = pad(weight.detach(), (0, 0, 0, -len(weight) % ROWS))
    return whole.unflatten(0, (-1, ROWS)).mT.contiguous()


@functools.cache
def _layer_shape(maps: int, inputs: int | None, m: int) -> Shape:
    left, right = outer_index(inputs, m, _CPU) if inputs else pair_index(m, _CPU)
    return _Products.of(len(left), left, right, 0, maps), _Products.of(maps, 0, 0, 0, len(left))


@functools.cache
def _staircase_shape(rows: int, m: int) -> tuple[Shape, Tensor, Tensor]:
    """Describes a staircase of quartic.py, and lists its cells packed by row and by column.

    A quartic's row (i, j) meets column (k, l) where j <= k. A cubic has m rows, and the constant 1
    in place of i.
    """
    count, (k, last) = pair_count(m), pair_index(m, _CPU)
    if rows == m:
        j = torch.arange(m)
        factors, stop = (torch.tensor(m - 1), j), k + 1
    else:
        j, i = torch.tril_indices(m, m)
        factors, stop = (j, i), (k + 1) * (k + 2) // 2
    pairs = _Products.of(count, k, last, 0, stop)
    outer = _Products.of(rows, *factors, count - (m - j) * (m - j + 1) // 2, count)
    return (pairs, outer), outer.packed_cells(count, 1), pairs.packed_cells(1, count)


@functools.cache
def _places_in_tiles(rows: int, m: int, width: int) -> Tensor:
    """Returns where `add_weight_gradient` leaves each cell of a staircase."""
    (pairs, _), *_ = _staircase_shape(rows, m)
    row, column = torch.arange(rows)[:, None], torch.arange(pairs.count)
    last = (column[::ROWS] + ROWS - 1).clamp(max=pairs.count - 1)
    counts = -(-pairs.table[3, last] // width)  # of the tiles of each block of columns
    tile = (counts.cumsum(0) - counts)[column // ROWS] + row // width
    return ((tile * ROWS + column % ROWS) * width + row % width).flatten().int()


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
        tiles = _call(
            "layer_backward", ctx.shape, a=a, b=b, transposed=transposed, grad=grad, **grads
        )
        by_product = tiles.transpose(1, 2).flatten(2).flatten(0, 1)
        return None, by_product.T[: len(weight), : weight.shape[1]], *grads.values()


class _Quartic(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, coefficients: Tensor, shape: Shape, packed: dict[str, Tensor]
    ) -> Tensor:
        slope = {"grad_a": x.new_empty(x.shape)} if "transposed" in packed else {}
        ctx.shape, out = shape, x.new_empty(x.shape[1])
        _call("quartic", shape, a=x, out=out, **packed, **slope)
        ctx.save_for_backward(x, *slope.values())
        return out

    @staticmethod
    @torch.no_grad()
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Off the staircase the coefficients' gradient is arbitrary. The fold does not read it."""
        x, slope = ctx.saved_tensors
        tiles, rows = _call("quartic_backward", ctx.shape, a=x, grad=grad), ctx.shape[1].count
        cells = tiles.flatten().index_select(0, _places_in_tiles(rows, len(x), tiles.shape[3]))
        return slope * grad, cells.view(rows, -1), None, None


def _quadratic(weight: Tensor, x: Tensor) -> Tensor:
    return _Layer.apply(_layer_shape(len(weight), None, len(x)), weight, x, x)


def _bilinear(weight: Tensor, maps: Tensor, x: Tensor) -> Tensor:
    return _Layer.apply(_layer_shape(*weight.shape), weight.flatten(1), maps, x)


def _rectified(weight: Tensor, maps: Tensor, x: Tensor) -> Tensor:
    if len(weight) >= FEWEST_RECTIFIED and (library := build.library("rectified")):
        return rectified.Layer.apply(library, weight, maps, x)
    return _bilinear(weight, maps, x)


def _staircase(coefficients: Tensor, m: int) -> Evaluate:
    shape, by_row, by_column = _staircase_shape(len(coefficients), m)
    cells = coefficients.detach().flatten()
    packed = {"weight": cells.index_select(0, by_row)}
    if torch.is_grad_enabled():
        packed["transposed"] = cells.index_select(0, by_column)

    def evaluate(x: Tensor) -> Tensor:
        if torch.is_inference_mode_enabled():  # autograd's own work would be most of one row's
            return _call(
                "quartic", shape, a=x, out=x.new_empty(x.shape[1]), weight=packed["weight"]
            )
        return _Quartic.apply(x, coefficients, shape, packed)

    return evaluate


def kernels() -> Kernels | None:
    """Returns the compiled kernels, or None where there is no C compiler with OpenMP."""
    if build.library("cin") is None:
        return None
    return Kernels(
        _quadratic,
        _bilinear,
        _staircase,
        10,
        dtype=torch.float32,
        rectified=_rectified,
        cubic=_staircase,
    )
