"""A matrix product that skips the zeros which a ReLU or dropout leaves: see native/sparse.c."""

import ctypes
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from xdeepfm.model.native import build

DEPTH, BLOCK = 64, 512  # as in sparse.c
_SIZES = ("rows", "inner", "columns", "threads", "a_row", "a_inner", "b_inner", "b_column")
_TENSORS = ("a", "b", "bias", "kept", "masks", "transposed", "values", "totals", "out")


class _Job(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_long) for name in (*_SIZES, "rectifies")),
        ("scale", ctypes.c_double),
        *((name, ctypes.c_void_p) for name in _TENSORS),
    )


class Pattern(NamedTuple):
    """Says which values of a matrix are not zero."""

    masks: Tensor  # (columns / DEPTH, rows), with a bit for each value
    columns: int
    density: float

    def transposed(self) -> "Pattern":
        rows = self.masks.shape[1]
        masks = _empty_masks(self.columns, rows)
        tensors = {"masks": self.masks, "transposed": masks}
        build.call(_library().transpose, _Job(rows, self.columns), tensors)
        return Pattern(masks, rows, self.density)

    def used_columns(self) -> Tensor:
        """Returns the indices of the columns that are not all zero."""
        masks = np.bitwise_or.reduce(self.masks.numpy(), 1)
        return torch.from_numpy(np.flatnonzero(masks[:, None] >> np.arange(DEPTH) & 1))


def is_built() -> bool:
    return build.library("sparse") is not None


def _library() -> ctypes.CDLL:
    library = build.library("sparse")
    assert library is not None
    library.find_values.restype = ctypes.c_long
    return library


def _empty_masks(rows: int, columns: int) -> Tensor:
    return torch.empty(-(-columns // DEPTH), rows, dtype=torch.int64, device="cpu")


def find(a: Tensor, **options: float) -> Pattern:
    """Returns the pattern of a row-major matrix. `options` are fields of the kernel's job."""
    assert a.is_contiguous() and a.dtype == torch.float32
    masks, threads = _empty_masks(*a.shape), torch.get_num_threads()
    job = _Job(*a.shape, threads=threads, a=a.data_ptr(), masks=masks.data_ptr(), **options)
    count = _library().find_values(ctypes.byref(job))
    return Pattern(masks, a.shape[1], count / max(1, a.numel()))


def rectify(a: Tensor, dropout: float) -> Pattern:
    """Applies ReLU and dropout in place. It draws the same numbers as torch's dropout."""
    if not dropout:
        return find(a, rectifies=True)
    kept = torch.empty_like(a, dtype=torch.int32).bernoulli_(1 - dropout)
    return find(a, rectifies=True, kept=kept.data_ptr(), scale=1 / (1 - dropout))


def multiply(
    a: Tensor, pattern: Pattern, b: Tensor, bias: Tensor | None = None, scale: float = 1.0
) -> tuple[Tensor, Tensor]:
    """Multiplies (M, K) by (K, N), with `a` scaled, and taken as zero outside the pattern.

    It also returns that matrix's partial sums, which add up to each row's sum along the first axis.
    """
    (rows, inner), columns = a.shape, b.shape[1]
    if rows > 2 * BLOCK:  # each block reads all of b
        b = b.contiguous()
    sizes = rows, inner, columns, torch.get_num_threads(), *a.stride(), *b.stride()
    job = _Job(*sizes, scale=scale, a=a.data_ptr(), b=b.data_ptr())
    out, totals = a.new_empty(rows, columns), a.new_empty(pattern.masks.shape)
    tensors = {"masks": pattern.masks, "totals": totals, "out": out}
    tensors["values"] = a.new_empty(totals.numel() * DEPTH)
    build.call(_library().multiply, job, tensors | ({} if bias is None else {"bias": bias}))
    return out, totals


def product(a: Tensor, b: Tensor, bias: Tensor | None, densest: float) -> Tensor | None:
    """Multiplies (M, K) by (K, N) in float32, or returns None if `a` is denser than `densest`."""
    if not is_built():
        return None
    pattern = find(a.T).transposed() if a.T.is_contiguous() else find(a.contiguous())
    return multiply(a, pattern, b, bias)[0] if pattern.density <= densest else None
