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
from xdeepfm.model.cin.quartic import GradientHook

LARGEST_QUARTIC = 72  # fields; its index holds m**4 / 4 entries


def _chained(layer: Layer, is_first: bool) -> Tensor:
    """Rewrites a layer below the top as a bilinear one with no bias.

    The input gains a constant 1. The layer passes on two more maps: the logit so far, and 1.
    """
    size, head = len(layer.weight), _head_of_all_maps(layer)
    # Autograd copies a whole tensor for each slice or assignment, so there are few.
    passed = layer.weight if layer.passed == size else layer.weight[: layer.passed]
    logit = (head @ layer.weight.flatten(1)).view(1, *layer.weight.shape[1:])
    weight = pad(torch.cat([passed, logit]), (0, 1, 0, 1 if is_first else 2, 0, 1))
    if layer.bias is not None:
        weight[:-1, -1, -1] = torch.cat([layer.bias[: layer.passed], head[None] @ layer.bias])
    # Constants, in the padding. Assigning one would copy it from the host and stall a GPU.
    with torch.no_grad():
        weight[-1, -1, -1].fill_(1)
        if not is_first:
            weight[-2, -2, -1].fill_(1)
    return weight


def _mixed(mix: Tensor, layer: Layer, is_first: bool) -> Tensor:
    """Multiplies a (K, maps passed on + 2) matrix into `_chained(layer)`.

    That tensor is never built: copying it, and then its gradient, takes longer than the product.
    """
    passed, logit, one = mix.split([layer.passed, 1, 1], 1)
    size, inputs, m = layer.weight.shape
    maps = pad(passed, (0, size - layer.passed)) + logit * _head_of_all_maps(layer)
    constant = one if layer.bias is None else one + maps @ layer.bias[:, None]
    times_one = constant if is_first else torch.cat([logit, constant], 1)
    times_fields = (maps @ layer.weight.flatten(1)).view(-1, inputs, m)
    times_fields = pad(times_fields, (0, 0, 0, times_one.shape[1]))
    return torch.cat([times_fields, pad(times_one, (inputs, 0))[:, :, None]], 2)


def _head_of_all_maps(layer: Layer) -> Tensor:
    return pad(layer.head, (len(layer.weight) - len(layer.head), 0))


def _top(layers: Sequence[Layer]) -> Tensor:
    """Returns the (H', m) weights of the last layer's logit."""
    head = layers[-1].head
    logit_alone = torch.eye(1, 2, dtype=head.dtype, device=head.device)
    return _mixed(logit_alone, layers[-1], len(layers) == 1)[0]


def _top_two(layers: Sequence[Layer]) -> Tensor:
    """Returns the (H', pairs) weights of the last two layers, merged."""
    return symmetrise(_mixed(_top(layers).T, layers[-2], len(layers) == 2).transpose(0, 1))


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


def cheapest(layers: Sequence[Layer], columns: int, kernels: Kernels) -> str:
    m = layers[0].weight.shape[2] + 1
    costs = multiply_adds([m, *(layer.passed + 2 for layer in layers[:-1])], columns)
    if kernels.quartic is None or not devices.is_cpu(layers[0].head):  # it is many small operations
        costs.pop("quartic", None)
    if kernels.cubic is None:
        costs.pop("cubic", None)
    if "quartic" in costs:
        costs["quartic"] += columns * kernels.quartic_overhead * pair_count(m)
    return min(costs, key=lambda order: costs[order])


def polynomial(layers: Sequence[Layer], on_gradient: GradientHook | None = None) -> Tensor:
    """Returns the coefficients of two layers' cubic or three layers' quartic: see quartic.py."""
    weights = _top_two(layers)
    if len(layers) == 3:
        weights = symmetrise(_chained(layers[0], True)).T @ weights
    return quartic.collect(weights, layers[0].weight.shape[2] + 1, on_gradient)


def fold(
    layers: Sequence[Layer],
    order: str,
    dtype: torch.dtype,
    kernels: Kernels,
    on_gradient: GradientHook | None = None,
) -> Evaluate:
    """Does the work that does not depend on the input.

    The function returned takes columns that end in 1. `on_gradient` is that of `polynomial`.
    """
    quadratic = kernels.quadratic
    if kernel := kernels.polynomial(order):
        return kernel(polynomial(layers, on_gradient).to(dtype), layers[0].weight.shape[2] + 1)
    top, unmerged = (
        (_top(layers), layers[:-1]) if order == "top" else (_top_two(layers), layers[:-2])
    )
    lower = [_chained(layer, k == 0) for k, layer in enumerate(unmerged)]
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
