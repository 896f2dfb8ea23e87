"""The plain deep tower."""

from collections.abc import Callable, Iterator, Sequence
from typing import cast

from torch import Tensor, nn

from xdeepfm.configs.schema import Dnn
from xdeepfm.model.axes import FieldAxis, Label
from xdeepfm.model.layers import sparse
from xdeepfm.model.layers.gemm import Linear
from xdeepfm.model.layers.hidden import Hidden
from xdeepfm.model.layers.relu_stack import relu_stack
from xdeepfm.model.native.build import needs_plain_operators

ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "identity": nn.Identity,
    "relu": nn.ReLU,
    "sigmoid": nn.Sigmoid,
    "tanh": nn.Tanh,
    "silu": nn.SiLU,
}


class Layers(nn.Sequential):
    """Maps (B, inputs) to (B, the last layer's units)."""

    def __init__(self, inputs: int, config: Dnn) -> None:
        super().__init__(*_hidden_layers(inputs, config))
        _initialise(self)

    def forward(self, input: Tensor) -> Tensor:
        return _through(list(self), input)


class MLP(nn.Sequential):
    """Maps (B, inputs) to the last hidden vector and its head.

    The network holds the output's bias.
    """

    def __init__(self, inputs: int, config: Dnn) -> None:
        super().__init__(*_hidden_layers(inputs, config))
        self.append(nn.Linear([inputs, *config.layers][-1], 1, bias=False))
        _initialise(self)

    def forward(self, input: Tensor) -> Hidden:
        *layers, head = self
        return Hidden(_through(layers, input), cast(nn.Linear, head).weight[0])


def _through(layers: Sequence[nn.Module], x: Tensor) -> Tensor:
    if _can_fuse(layers, x):
        dropout = cast(nn.Dropout, layers[3])
        return relu_stack(x, cast(list[Linear], layers[::4]), dropout.p * dropout.training)
    for layer in layers:
        x = layer(x)
    return x


def _can_fuse(layers: Sequence[nn.Module], x: Tensor) -> bool:
    """Says whether these are plain ReLU layers, which a user's model has not changed or hooked."""
    plain = [Linear, nn.Identity, nn.ReLU, nn.Dropout] * (len(layers) // 4)
    return (
        bool(layers)
        and [type(layer) for layer in layers] == plain
        and cast(Linear, layers[0]).suits_kernels(x)
        and len({(layer.p, layer.training) for layer in layers[3::4]}) == 1
        and all(layer.bias is not None for layer in layers[::4])
        and not needs_plain_operators(each for layer in layers for each in layer.parameters())
        and not any(
            layer._forward_pre_hooks or layer._forward_hooks or layer._backward_hooks
            for layer in layers
        )
        and sparse.is_built()
    )


def input_axis(layers: nn.Module, labels: Sequence[Label]) -> FieldAxis:
    """Labels the input axis of the first linear layer."""
    first = next(each for each in layers.modules() if isinstance(each, nn.Linear))
    return FieldAxis(first.weight, 1, labels)


def _hidden_layers(inputs: int, config: Dnn) -> Iterator[nn.Module]:
    for units in config.layers:
        yield Linear(inputs, units, bias=not config.batch_norm)
        yield nn.BatchNorm1d(units) if config.batch_norm else nn.Identity()
        yield ACTIVATIONS[config.activation]()
        yield nn.Dropout(config.dropout)
        inputs = units


def _initialise(layers: nn.Sequential) -> None:
    for layer in layers:
        if isinstance(layer, nn.Linear):
            nn.init.xavier_normal_(layer.weight)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
