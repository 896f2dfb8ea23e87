"""Evaluates a folded CIN for candidates that share a context.

The context's values are put into the polynomial once. That leaves, for each of the D coordinates, a
polynomial in the candidates' own fields alone, which has far fewer terms.
"""

import ctypes
import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from xdeepfm.model.cin.kernels import Evaluate
from xdeepfm.model.cin.products import pair_count
from xdeepfm.model.cin.quartic import cells_of
from xdeepfm.model.native import build

# What making one coordinate's polynomial costs, in a kernel's multiply-adds.
FIXED_COST, TERM_COST = 2_000_000, 40


class _Cubic(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_long) for name in ("m", "dim", "shared")),
        *((name, ctypes.c_void_p) for name in ("order", "coefficients")),
    )


class CubicInContext:
    """Gives the (B,) logits of two folded layers for (B, m, D) fields, in native/frozen.c."""

    def __init__(
        self, coefficients: Tensor, is_shared: Sequence[bool], library: ctypes.CDLL
    ) -> None:
        m = len(is_shared)
        by_sharing = torch.tensor(is_shared).argsort(descending=True, stable=True)
        self._order = torch.cat([torch.tensor([m]), by_sharing])  # the constant 1 comes first
        is_ordered = torch.ones(m + 1, m + 1, dtype=torch.bool).triu()
        monomials = self._order[(is_ordered[:, :, None] & is_ordered).nonzero()]
        self._coefficients = coefficients.flatten()[cells_of(monomials, m + 1)].float()
        self._shared, self._run = 1 + sum(is_shared), library.run_cubic
        self._run.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_long, ctypes.c_void_p

    def __call__(self, x: Tensor) -> Tensor:
        (rows, m, dim), x = x.shape, x.contiguous()
        job = _Cubic(m, dim, self._shared, self._order.data_ptr(), self._coefficients.data_ptr())
        out = x.new_empty(rows)
        build.check(self._run(ctypes.byref(job), x.data_ptr(), rows, out.data_ptr()))
        return out


class QuarticInContext:
    """Evaluates columns (m, B * D) that end in 1, and whose shared fields are equal in all rows.

    With too few rows to repay the substitution, it calls `whole`.
    """

    def __init__(
        self,
        coefficients: Tensor,
        kernel: Callable[[Tensor, int], Evaluate],
        whole: Evaluate,
        is_shared: Sequence[bool],
        dim: int,
    ) -> None:
        self.coefficients, self.kernel, self.whole, self.dim = coefficients, kernel, whole, dim
        self.is_shared = torch.tensor([*is_shared, False])
        self.own = (~self.is_shared).nonzero()[:, 0]  # the constant 1 is the last
        m, own = len(self.is_shared), len(self.own)
        self.shape = pair_count(own), pair_count(own)
        terms, left = (math.comb(size + 3, 4) for size in (m, own))
        self.fewest_rows = (FIXED_COST + TERM_COST * terms) / (terms - left)

    def __call__(self, x: Tensor) -> Tensor:
        by_row = x.view(len(x), -1, self.dim)
        if by_row.shape[1] < self.fewest_rows:
            return self.whole(x)
        factors, uses, offsets, weights = self._terms
        products = by_row[:, 0][factors].prod(1)  # of the context's fields: (products, D)
        summed = torch.embedding_bag(products, uses, offsets, per_sample_weights=weights)[0]
        polynomials = summed.T.contiguous().view(self.dim, *self.shape)
        columns = by_row.index_select(0, self.own).permute(2, 0, 1).contiguous()  # (D, own, B)
        pairs = zip(polynomials, columns, strict=True)
        return torch.stack([self.kernel(c, len(self.own))(z) for c, z in pairs], 1).flatten()

    @functools.cached_property
    def _terms(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Splits each term into a weight, a product of shared fields and a product of own fields.

        The first result has the fields of each distinct shared product. The other three list the
        terms in the order of their own products' cells: the shared product that each term uses,
        where each cell starts, and each term's weight.
        """
        m, own = len(self.is_shared), len(self.own)
        rows, columns = self.coefficients.nonzero().T
        left, right = torch.tril_indices(m, m), torch.triu_indices(m, m)
        fields = torch.cat([left[:, rows], right[:, columns]]).T
        is_shared = self.is_shared[fields]

        own_places = (~self.is_shared).cumsum(0) - 1
        cells = cells_of(torch.where(is_shared, own - 1, own_places[fields]), own)
        shared = torch.where(is_shared, fields, m - 1)
        distinct, uses = cells_of(shared, m).unique(return_inverse=True)
        factors = shared.new_empty(len(distinct), 4)
        factors[uses] = shared.sort(1).values

        order = cells.argsort(stable=True)
        counts = cells.bincount(minlength=math.prod(self.shape))
        weights = self.coefficients[rows, columns]
        return factors, uses[order], counts.cumsum(0) - counts, weights[order]
