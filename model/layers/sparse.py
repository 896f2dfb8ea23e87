"""A matrix product that skips the zeros which a ReLU or dropout leaves: see native/sparse.c."""

import ctypes

import torch
from torch import Tensor

from xdeepfm.model.native import build

DEPTH = 64  # as in sparse.c
_SIZES = ("rows", "inner", "columns", "threads", "a_row", "a_inner", "b_inner", "b_column")


class _Job(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_long) for name in _SIZES),
        *((name, ctypes.c_void_p) for name in ("a", "b", "bias", "masks", "out")),
    )


def product(a: Tensor, b: Tensor, bias: Tensor | None, densest: float) -> Tensor | None:
    """Multiplies (M, K) by (K, N) in float32, or returns None if `a` is denser than `densest`."""
    library = build.library("sparse")
    if library is None:
        return None
    (rows, inner), columns = a.shape, b.shape[1]
    sizes = rows, inner, columns, torch.get_num_threads(), *a.stride(), *b.stride()
    masks = torch.empty(-(-inner // DEPTH), rows, dtype=torch.int64)
    job = _Job(*sizes, a=a.data_ptr(), b=b.data_ptr(), masks=masks.data_ptr())
    library.find_values.restype = ctypes.c_long
    if library.find_values(ctypes.byref(job)) > densest * a.numel():
        return None
    out = a.new_empty(rows, columns)
    build.call(library.multiply, job, {"out": out} | ({} if bias is None else {"bias": bias}))
    return out
