"""Prepares a trained network for scoring, and for ranking candidates that share a context."""

import copy
from collections.abc import Collection

from xdeepfm.model.cin.kernels import Kernels
from xdeepfm.model.cin.module import CIN
from xdeepfm.model.fields import View
from xdeepfm.model.layers.frozen_mlp import FrozenMLP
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
        if kernels is None and isinstance(module := getattr(network, name), MLP):
            setattr(network, name, FrozenMLP.of(module))


def _field_readers(network: Network) -> dict[str, View]:
    """Ignores inherited field readers, since a subclass's towers may give them other inputs."""
    return network.field_readers() if "field_readers" in vars(type(network)) else {}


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
        if isinstance(reader, CIN | FrozenMLP):
            setattr(twin, name, reader.in_context(is_shared, view.width))
    return twin
