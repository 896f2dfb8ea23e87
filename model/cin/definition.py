"""The CIN as Lian et al. (KDD 2018) define it. It is slow, and it is the oracle for the rest."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class Layer:
    weight: Tensor  # (H, maps passed on by the layer before, m)
    bias: Tensor | None  # (H,)
    head: Tensor  # the output weights of the last len(head) maps
    passed: int  # the first this many maps feed the next layer


def outer_product_form(
    x0: Tensor, layers: Sequence[Layer], activation: Callable[[Tensor], Tensor]
) -> Tensor:
    """(B, m, D) to (B,)"""
    logit, x = x0.new_zeros(len(x0)), x0
    for layer in layers:
        z = x[:, :, None, :] * x0[:, None, :, :]  # (B, H', m, D)
        maps = torch.einsum("hij,bijd->bhd", layer.weight, z)
        maps = activation(maps if layer.bias is None else maps + layer.bias[:, None])
        logit = logit + maps[:, -len(layer.head) :].sum(2) @ layer.head
        x = maps[:, : layer.passed]
    return logit
