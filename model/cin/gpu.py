"""The CIN's layers in Triton. Products are formed in registers, as an operand of `tl.dot`.

Product p is a[left[p]] * b[right[p]]. No kernel uses atomics, so a result repeats bit for bit.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from xdeepfm.model.cin import products
from xdeepfm.model.cin.kernels import Kernels

MOST_INPUTS = 256  # rows of a or b, whose gradients must fit in registers
LAUNCH = {"num_warps": 8, "maxnreg": 255}  # or ptxas may spill, to fit more blocks on a core
SPLITS = 32  # of the columns, each with its own sum of the weights' gradient


@triton.jit
def _block(matrix, rows, row_mask, columns, width):
    mask = row_mask[:, None] & (columns < width)[None, :]
    return tl.load(matrix + rows[:, None].to(tl.int64) * width + columns[None, :], mask, 0.0)


@triton.jit
def _put(matrix, block, rows, height, columns, width):
    mask = (rows < height)[:, None] & (columns < width)[None, :]
    place = matrix + rows[:, None].to(tl.int64) * width + columns[None, :]
    tl.store(place, block.to(matrix.dtype.element_ty), mask)


@triton.jit
def forward_kernel(
    out, weight, a, b, left, right, n, maps: tl.constexpr, count: tl.constexpr,
    H: tl.constexpr, P: tl.constexpr, N: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    columns, h = tl.program_id(0) * N + tl.arange(0, N), tl.program_id(1) * H + tl.arange(0, H)
    total = tl.zeros((H, N), tl.float32)
    for start in range(0, count, P):
        p = start + tl.arange(0, P)
        i, j = tl.load(left + p, p < count, 0), tl.load(right + p, p < count, 0)
        formed = _block(a, i, p < count, columns, n) * _block(b, j, p < count, columns, n)
        total = tl.dot(_block(weight, h, h < maps, p, count), formed, total, PRECISION)
    _put(out, total, h, maps, columns, n)


@triton.jit
def weight_kernel(
    sums, grad, a, b, left, right, n, maps: tl.constexpr, count: tl.constexpr,
    H: tl.constexpr, P: tl.constexpr, N: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    p, h = tl.program_id(0) * P + tl.arange(0, P), tl.program_id(1) * H + tl.arange(0, H)
    i, j = tl.load(left + p, p < count, 0), tl.load(right + p, p < count, 0)
    total = tl.zeros((H, P), tl.float32)
    for start in range(tl.program_id(2) * N, n, tl.num_programs(2) * N):
        columns = start + tl.arange(0, N)
        formed = _block(a, i, p < count, columns, n) * _block(b, j, p < count, columns, n)
        total = tl.dot(_block(grad, h, h < maps, columns, n), tl.trans(formed), total, PRECISION)
    _put(sums + tl.program_id(2).to(tl.int64) * maps * count, total, h, maps, p, count)


@triton.jit
def input_kernel(
    grad_a, grad_b, grad, weight, a, b, left, right, n, a_rows, b_rows,
    maps: tl.constexpr, count: tl.constexpr, A: tl.constexpr, B: tl.constexpr,
    H: tl.constexpr, P: tl.constexpr, N: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Sends each product's gradient to its factors' rows, by multiplying with a 0/1 matrix."""
    columns = tl.program_id(0) * N + tl.arange(0, N)
    rows_a, rows_b = tl.arange(0, A), tl.arange(0, B)
    total_a, total_b = tl.zeros((A, N), tl.float32), tl.zeros((B, N), tl.float32)
    dtype = a.dtype.element_ty
    for start in range(0, count, P):
        p = start + tl.arange(0, P)
        i, j = tl.load(left + p, p < count, 0), tl.load(right + p, p < count, 0)
        slope = tl.zeros((P, N), tl.float32)
        for first in range(0, maps, H):
            h = first + tl.arange(0, H)
            transposed = tl.trans(_block(weight, h, h < maps, p, count))
            slope = tl.dot(transposed, _block(grad, h, h < maps, columns, n), slope, PRECISION)
        to_a = (slope * _block(b, j, p < count, columns, n)).to(dtype)
        to_b = (slope * _block(a, i, p < count, columns, n)).to(dtype)
        is_a = tl.where(rows_a[:, None] == i[None, :], 1.0, 0.0).to(dtype)
        is_b = tl.where(rows_b[:, None] == j[None, :], 1.0, 0.0).to(dtype)
        total_a = tl.dot(is_a, to_a, total_a, PRECISION)
        total_b = tl.dot(is_b, to_b, total_b, PRECISION)
    _put(grad_a, total_a, rows_a, a_rows, columns, n)
    _put(grad_b, total_b, rows_b, b_rows, columns, n)


def _covering(size: int, most: int = MOST_INPUTS) -> int:
    return max(16, min(most, triton.next_power_of_2(size)))


def constants(kernel: Any, maps: int, count: int, a_rows: int, b_rows: int) -> dict[str, Any]:
    """Returns block sizes that fit sm_80's shared memory in float32, and `LAUNCH`'s registers."""
    # Three TF32 products give float32's accuracy on tensor cores.
    precision = "tf32x3" if torch.get_float32_matmul_precision() == "highest" else "tf32"
    common = {"maps": maps, "count": count, "PRECISION": precision}
    if kernel is input_kernel:
        rows = {"A": _covering(a_rows), "B": _covering(b_rows)}
        columns = 32 if sum(rows.values()) <= 128 else 16
        return common | rows | {"H": _covering(maps, 32), "P": 16, "N": columns}
    sides = {"P": 16, "N": 64} if kernel is forward_kernel else {"P": 64, "N": 16}
    return common | sides | {"H": _covering(maps, 128)}


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *given: Tensor) -> Tensor:
        weight, a, b, *index = tensors = [tensor.contiguous() for tensor in given]
        ctx.save_for_backward(*tensors)
        n, sizes = a.shape[1], constants(forward_kernel, len(weight), len(index[0]), len(a), len(b))
        out = a.new_empty(len(weight), n)
        grid = triton.cdiv(n, sizes["N"]), triton.cdiv(len(weight), sizes["H"])
        forward_kernel[grid](out, weight, a, b, *index, n, **sizes, **LAUNCH)
        return out

    @staticmethod
    @torch.no_grad()
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, a, b, *index = ctx.saved_tensors
        grad, n, (maps, count) = grad.contiguous(), a.shape[1], weight.shape
        sizes = constants(weight_kernel, maps, count, len(a), len(b))
        splits = max(1, min(SPLITS, n // 64, 2**26 // weight.numel()))
        sums = weight.new_empty((splits, maps, count), dtype=torch.float32)
        grid = triton.cdiv(count, sizes["P"]), triton.cdiv(maps, sizes["H"]), splits
        weight_kernel[grid](sums, grad, a, b, *index, n, **sizes, **LAUNCH)
        sizes = constants(input_kernel, maps, count, len(a), len(b))
        grad_a, grad_b = torch.empty_like(a), torch.empty_like(b)
        input_kernel[(triton.cdiv(n, sizes["N"]),)](
            grad_a, grad_b, grad, weight, a, b, *index, n, len(a), len(b), **sizes, **LAUNCH
        )
        return sums.sum(0).to(weight.dtype), grad_a, grad_b, None, None


def _quadratic(weight: Tensor, x: Tensor) -> Tensor:
    return _Layer.apply(weight, x, x, *products.pair_index(len(x), x.device))


def _bilinear(weight: Tensor, maps: Tensor, x: Tensor) -> Tensor:
    index = products.outer_index(len(maps), len(x), x.device)
    return _Layer.apply(weight.flatten(1), maps, x, *index)


KERNELS = Kernels(_quadratic, _bilinear)
