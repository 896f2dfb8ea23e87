"""Declares the operations that every order of evaluation is made of, and gives them in PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from xdeepfm.model.cin import products, quartic

Evaluate = Callable[[Tensor], Tensor]  # columns (m, n) to their logits (n,)


@dataclass(frozen=True)
class Kernels:
    quadratic: Callable[[Tensor, Tensor], Tensor]  # (H, pairs) and (m, n) to (H, n)
    bilinear: Callable[[Tensor, Tensor, Tensor], Tensor]  # (H, H', m), (H', n), (m, n) to (H, n)
    quartic: Callable[[Tensor, int], Evaluate] | None = None
    quartic_overhead: int = 0  # its extra passes over the pairs are worth this many maps
    holds_products: bool = False  # in memory, for all the columns that it is given
    dtype: torch.dtype | None = None  # if it has only one
    rectified: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None  # bilinear, after a ReLU
    cubic: Callable[[Tensor, int], Evaluate] | None = None

    def polynomial(self, order: str) -> Callable[[Tensor, int], Evaluate] | None:
        """Returns the kernel of an order that has a coefficient for each monomial, if any."""
        return {"cubic": self.cubic, "quartic": self.quartic}.get(order)


TORCH = Kernels(products.quadratic, products.bilinear, quartic.quartic, 60, holds_products=True)


def _quadratic(weight: Tensor, x: Tensor) -> Tensor:
    j, k = products.pair_index(len(x), x.device)
    return weight @ (x.index_select(0, j) * x.index_select(0, k))


def _bilinear(weight: Tensor, maps: Tensor, x: Tensor) -> Tensor:
    return weight.flatten(1) @ (maps[:, None] * x).flatten(0, 1)


# Nothing but ordinary operators, for a graph that is exported.
TRACEABLE = Kernels(_quadratic, _bilinear)
