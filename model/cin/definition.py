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


def pooled_maps(
    x0: Tensor, layers: Sequence[Layer], activation: Callable[[Tensor], Tensor]
) -> Tensor:
    """Maps (B, m, D) to (B, the number of feature maps that the head reads, over all layers)."""
    pooled, x = [], x0
    for layer in layers:
        z = x[:, :, None, :] * x0[:, None, :, :]  # (B, H', m, D)
        maps = torch.einsum("hij,bijd->bhd", layer.weight, z)
        maps = activation(maps if layer.bias is None else maps + layer.bias[:, None])
        pooled.append(maps[:, -layer.head.shape[0] :].sum(2))
        x = maps[:, : layer.passed]
    return torch.cat(pooled, 1)


def outer_product_form(
    x0: Tensor, layers: Sequence[Layer], activation: Callable[[Tensor], Tensor]
) -> Tensor:
    """Maps (B, m, D) to (B,) logits."""
    return pooled_maps(x0, layers, activation) @ torch.cat([layer.head for layer in layers])
