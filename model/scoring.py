"""Prepares a trained network for scoring, and for ranking candidates that share a context."""

import copy
from collections.abc import Collection, Sequence
from typing import cast

import torch
from torch import Tensor, nn

from xdeepfm.model.cin.kernels import Kernels
from xdeepfm.model.cin.module import CIN
from xdeepfm.model.fields import View
from xdeepfm.model.layers.gemm import affine
from xdeepfm.model.layers.hidden import Hidden
from xdeepfm.model.layers.mlp import MLP
from xdeepfm.model.network import Network


def freeze(network: Network, kernels: Kernels | None = None) -> None:
    """Prepares a network whose weights are loaded. It cannot be trained afterwards."""
    network.eval().requires_grad_(False)
    for module in list(network.modules()):
        if isinstance(module, CIN):
            module.kernels = kernels
            module.freeze()
    for name in _field_readers(network):
        if isinstance(module := getattr(network, name), MLP):
            setattr(network, name, FrozenMLP(module))


def _field_readers(network: Network) -> dict[str, View]:
    """Ignores inherited field readers, since a subclass's towers may give them other inputs."""
    return network.field_readers() if "field_readers" in vars(type(network)) else {}


class FrozenMLP(nn.Module):
    """Calls only the layers that do something, without the hooks that dominate one row's time."""

    def __init__(self, mlp: MLP) -> None:
        super().__init__()
        self.mlp = mlp  # an exported graph finds the weights here
        *layers, head = mlp
        self.layers = [each for each in layers if not isinstance(each, nn.Identity | nn.Dropout)]
        self.head = cast(nn.Linear, head)

    def forward(self, input: Tensor) -> Hidden:
        for layer in self.layers:
            input = layer.forward(input)
        return Hidden(input, self.head.weight[0])


def in_context(network: Network, context: Collection[str]) -> Network:
    """Returns a copy of a frozen network for rows in which the `context` fields are all equal.

    The copy gives the same results, and computes those fields' share of the first layers once.
    """
    shared = {
        member.name
        for member in network.fields
        if member.name in context and (member.target is None or member.target in context)
    }
    twin = copy.copy(network)
    twin._modules = dict(network._modules)  # so that its towers can be replaced
    for name, view in _field_readers(network).items():
        reader, is_shared = getattr(network, name), [each in shared for each in view.names]
        if isinstance(reader, CIN):
            reader = reader.in_context(is_shared, view.width)
        elif any(is_shared) and reader.layers:
            first, *later = reader.layers
            reader = copy.copy(reader)
            reader.layers = [_FirstLayer(first, is_shared), *later]
        setattr(twin, name, reader)
    return twin


class _FirstLayer(nn.Module):
    """Applies a linear layer to flattened fields, adding the shared fields' product to its bias."""

    def __init__(self, layer: nn.Linear, is_shared: Sequence[bool]) -> None:
        super().__init__()
        mask = torch.tensor(is_shared)
        self.fields, self.bias = len(mask), layer.bias
        self.shared, self.own = mask.nonzero()[:, 0], (~mask).nonzero()[:, 0]
        self.shared_weight = self._take(layer.weight, self.shared)
        self.own_weight = self._take(layer.weight, self.own)

    def _take(self, values: Tensor, fields: Tensor) -> Tensor:
        return values.unflatten(1, (self.fields, -1)).index_select(1, fields).flatten(1)

    def forward(self, x: Tensor) -> Tensor:
        once = nn.functional.linear(self._take(x[:1], self.shared), self.shared_weight, self.bias)
        if not len(self.own):
            return once.expand(len(x), -1)
        return affine(self._take(x, self.own), self.own_weight.T, once[0])
