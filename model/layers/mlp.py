"""The plain deep tower."""

from collections.abc import Callable

from torch import nn

from xdeepfm.configs.schema import Dnn
from xdeepfm.model.layers.gemm import Linear

ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "identity": nn.Identity,
    "relu": nn.ReLU,
    "sigmoid": nn.Sigmoid,
    "tanh": nn.Tanh,
    "silu": nn.SiLU,
}


class MLP(nn.Sequential):
    """(B, inputs) to (B,) logits. The network holds the one output bias."""

    def __init__(self, inputs: int, config: Dnn) -> None:
        super().__init__()
        for units in config.layers:
            self.append(Linear(inputs, units, bias=not config.batch_norm))
            self.append(nn.BatchNorm1d(units) if config.batch_norm else nn.Identity())
            self.append(ACTIVATIONS[config.activation]())
            self.append(nn.Dropout(config.dropout))
            inputs = units
        self.append(nn.Linear(inputs, 1, bias=False))
        self.append(nn.Flatten(0))
        for layer in self:
            if isinstance(layer, nn.Linear):
                nn.init.xavier_normal_(layer.weight)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)
