"""The plain deep tower."""

from collections.abc import Callable, Iterator, Sequence
from typing import cast

from torch import Tensor, nn

from xdeepfm.configs.schema import Dnn
from xdeepfm.model.axes import FieldAxis, Label
from xdeepfm.model.layers.gemm import Linear
from xdeepfm.model.layers.hidden import Hidden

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
        for layer in layers:
            input = layer(input)
        return Hidden(input, cast(nn.Linear, head).weight[0])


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
