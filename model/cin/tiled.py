"""Evaluates a CIN with any activation, layer by layer, holding one tile's products at a time."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from xdeepfm.model.cin.definition import Layer
from xdeepfm.model.cin.kernels import Evaluate, Kernels
from xdeepfm.model.cin.products import symmetrise

Activation = Callable[[Tensor], Tensor]


def layer_by_layer(
    layers: Sequence[Layer], activation: Activation, dtype: torch.dtype, kernels: Kernels
) -> Evaluate:
    maps_of = _maps(layers, activation, dtype, kernels)

    def evaluate(x: Tensor) -> Tensor:
        pairs = zip(layers, maps_of(x), strict=True)
        logits = [layer.head.to(dtype) @ maps[-len(layer.head) :] for layer, maps in pairs]
        return torch.stack(logits).sum(0)

    return evaluate


def pooled_maps(
    layers: Sequence[Layer], activation: Activation, dtype: torch.dtype, kernels: Kernels
) -> Callable[[Tensor], Tensor]:
    """Computes `definition.pooled_maps` for a tile of rows.

    With no activation the last layer is linear, so it can come after the sum over D, at a D-th of
    the cost.
    """
    sums_first = isinstance(activation, torch.nn.Identity) and len(layers) > 1
    lower, last = layers[:-1] if sums_first else layers, layers[-1]
    maps_of = _maps(lower, activation, dtype, kernels)

    def evaluate(x: Tensor) -> Tensor:
        dim, pooled = x.shape[2], []
        for layer, maps in zip(lower, maps_of(as_columns(x)), strict=True):
            by_row = maps.unflatten(1, (-1, dim)).transpose(0, 1)  # (B, H, D)
            pooled.append(by_row[:, -len(layer.head) :].sum(2))
        if sums_first:
            sums = by_row[:, : lower[-1].passed] @ x.mT  # (B, H', m)
            top = sums.flatten(1) @ last.weight.flatten(1).T.to(dtype)
            pooled.append(top if last.bias is None else top + dim * last.bias.to(dtype))
        return torch.cat(pooled, 1)

    return evaluate


def as_columns(x: Tensor, with_one: bool = False) -> Tensor:
    """Rearranges (B, m, D) as (m, B * D). `with_one` adds a last row of ones, in the same copy."""
    fields = x.transpose(0, 1)
    if with_one:
        fields = torch.cat([fields, fields.new_ones(1, *fields.shape[1:])])
    return fields.flatten(1).contiguous()


def _maps(
    layers: Sequence[Layer], activation: Activation, dtype: torch.dtype, kernels: Kernels
) -> Callable[[Tensor], Iterator[Tensor]]:
    """Maps columns (m, n) to each layer's (H, n)."""
    weights = [
        symmetrise(layers[0].weight).to(dtype),
        *(layer.weight.to(dtype) for layer in layers[1:]),
    ]
    bilinear = (isinstance(activation, torch.nn.ReLU) and kernels.rectified) or kernels.bilinear

    def maps_of(x: Tensor) -> Iterator[Tensor]:
        maps = x
        for layer, weight in zip(layers, weights, strict=True):
            maps = kernels.quadratic(weight, x) if maps is x else bilinear(weight, maps, x)
            maps = activation(maps if layer.bias is None else maps + layer.bias.to(dtype)[:, None])
            yield maps
            maps = maps[: layer.passed]

    return maps_of
