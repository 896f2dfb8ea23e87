"""With the identity activation the CIN is a polynomial, and its head folds into its layers.

docs/cin.md has the algebra. The fold is made of ordinary tensor operations on the paper's
parameters, so autograd carries the gradient back through it.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from xdeepfm.model import devices
from xdeepfm.model.cin import quartic
from xdeepfm.model.cin.definition import Layer
from xdeepfm.model.cin.kernels import Evaluate, Kernels
from xdeepfm.model.cin.products import pair_count, symmetrise

LARGEST_QUARTIC = 72  # fields; its index holds m**4 / 4 entries


def chain(layers: Sequence[Layer]) -> list[Tensor]:
    """Rewrites the CIN as bilinear layers with no bias, the last of which has one feature map.

    The input gains a constant 1. Each layer passes on two more maps: the logit so far, and 1.
    """
    weights = []
    for k, layer in enumerate(layers):
        # Autograd copies a whole tensor for each partial slice or assignment, so there are few.
        pooled = slice(len(layer.weight) - len(layer.head), None)
        maps = (layer.head @ layer.weight[pooled].flatten(1)).view(1, *layer.weight.shape[1:])
        if layer.passed:
            maps = torch.cat([layer.weight[: layer.passed], maps])
        weight = pad(maps, (0, 1, 0, 2 if k else 1, 0, 1 if layer.passed else 0))
        if layer.bias is not None:
            read_out = layer.head[None] @ layer.bias[pooled]
            weight[: len(maps), -1, -1] = torch.cat([layer.bias[: layer.passed], read_out])
        # Constants, in the padding. Assigning one would copy it from the host and stall a GPU.
        with torch.no_grad():
            if k:
                weight[layer.passed, -2, -1].fill_(1)
            if layer.passed:
                weight[-1, -1, -1].fill_(1)
        weights.append(weight)
    return weights


def multiply_adds(sizes: Sequence[int], columns: int) -> dict[str, int]:
    """Returns the forward cost of each order of evaluation.

    `sizes` is m, followed by the number of maps that each layer passes on.
    """
    m, depth = sizes[0], len(sizes)
    pairs = pair_count(m)
    layers = [sizes[k] * (pairs if k == 1 else sizes[k - 1] * m) for k in range(1, depth)]
    costs = {"top": columns * (sum(layers) + sizes[-1] * m)}
    if depth >= 2:
        fold = sizes[-1] * sizes[-2] * m * m
        costs["top_two"] = columns * (sum(layers[:-1]) + sizes[-2] * pairs) + fold
        if depth == 2:
            costs["cubic"] = columns * math.comb(m + 2, 3) + fold
        if depth == 3 and m <= LARGEST_QUARTIC:
            costs["quartic"] = columns * quartic.multiply_adds(m) + fold + sizes[1] * pairs**2
    return costs


def cheapest(weights: Sequence[Tensor], columns: int, kernels: Kernels) -> str:
    costs = multiply_adds([weight.shape[1] for weight in weights], columns)
    if kernels.quartic is None or not devices.is_cpu(weights[0]):  # it is many small operations
        costs.pop("quartic", None)
    if kernels.cubic is None:
        costs.pop("cubic", None)
    if "quartic" in costs:
        costs["quartic"] += columns * kernels.quartic_overhead * pair_count(weights[0].shape[1])
    return min(costs, key=lambda order: costs[order])


def polynomial(weights: Sequence[Tensor]) -> Tensor:
    """Returns the coefficients of two layers' cubic or three layers' quartic: see quartic.py."""
    *lower, (top,) = weights
    m, top = top.shape[1], symmetrise(torch.einsum("hk,hij->ikj", top, lower.pop()))
    if lower:
        return quartic.collect(symmetrise(lower[0]).T @ top, m)
    return quartic.collect_cubic(top)


def fold(weights: Sequence[Tensor], order: str, dtype: torch.dtype, kernels: Kernels) -> Evaluate:
    """Does the work that does not depend on the input.

    The function returned takes columns that end in 1.
    """
    *lower, (top,) = weights  # top is (H, m)
    m, quadratic = top.shape[1], kernels.quadratic
    if kernel := kernels.polynomial(order):
        return kernel(polynomial(weights).to(dtype), m)
    if order != "top":
        top = symmetrise(torch.einsum("hk,hij->ikj", top, lower.pop()))  # (H', pairs)
    first = symmetrise(lower[0]) if lower else None
    if first is not None and order == "top_two" and len(lower) == 1:
        both = torch.cat([first, top]).to(dtype)
        return lambda x: torch.mul(*quadratic(both, x).chunk(2)).sum(0)
    bottom = None if first is None else first.to(dtype)
    middle, top = [weight.to(dtype) for weight in lower[1:]], top.to(dtype)

    def evaluate(x: Tensor) -> Tensor:
        maps = x if bottom is None else quadratic(bottom, x)
        for weight in middle:
            maps = kernels.bilinear(weight, maps, x)
        return (maps * (top @ x if order == "top" else quadratic(top, x))).sum(0)

    return evaluate
