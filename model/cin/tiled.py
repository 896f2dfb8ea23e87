"""The CIN with any activation, layer by layer. It never holds more than a tile's products."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from xdeepfm.model.cin.definition import Layer
from xdeepfm.model.cin.kernels import Evaluate, Kernels
from xdeepfm.model.cin.products import symmetrise


def layer_by_layer(
    layers: Sequence[Layer],
    activation: Callable[[Tensor], Tensor],
    dtype: torch.dtype,
    kernels: Kernels,
) -> Evaluate:
    weights = [
        symmetrise(layers[0].weight).to(dtype),
        *(layer.weight.to(dtype) for layer in layers[1:]),
    ]

    bilinear = (isinstance(activation, torch.nn.ReLU) and kernels.rectified) or kernels.bilinear

    def evaluate(x: Tensor) -> Tensor:
        logits, maps = [], x
        for layer, weight in zip(layers, weights, strict=True):
            maps = kernels.quadratic(weight, x) if maps is x else bilinear(weight, maps, x)
            maps = activation(maps if layer.bias is None else maps + layer.bias.to(dtype)[:, None])
            logits.append(layer.head.to(dtype) @ maps[-len(layer.head) :])
            maps = maps[: layer.passed]
        return torch.stack(logits).sum(0)

    return evaluate
