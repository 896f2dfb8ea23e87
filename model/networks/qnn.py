"""Quadratic neural network (Li et al., KDD 2025): linear + layers that gate their own input."""

from typing import cast

from torch import Tensor, nn

from xdeepfm.configs.schema import Dnn, Model, Quadratic
from xdeepfm.model.axes import FieldAxis, Label
from xdeepfm.model.fields import Inputs
from xdeepfm.model.heads import Towers
from xdeepfm.model.layers.mlp import MLP, Layers, input_axis
from xdeepfm.model.network import Network


class QuadraticLayer(nn.Module):
    """Computes x + x * sum_r relu(W_r x + b_r), where x is (B, d) and r counts the gates."""

    def __init__(self, d: int, config: Quadratic) -> None:
        super().__init__()
        self.count = config.gates
        layer = Dnn(layers=[self.count * d], dropout=config.dropout, batch_norm=config.batch_norm)
        self.gates = Layers(d, layer)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor) -> Tensor:
        return self.dropout(x + x * self.gates(x).unflatten(1, (self.count, -1)).sum(1))

    def field_axes(self, labels: list[Label]) -> list[FieldAxis]:
        outputs = [own._replace(part=(r, own.part)) for r in range(self.count) for own in labels]
        tensors = self.gates.state_dict(keep_vars=True).values()  # with batch norm's statistics
        axes = [FieldAxis(each, 0, outputs) for each in tensors if each.dim()]
        return [*axes, input_axis(self.gates, labels)]


class QNN(Network):
    def build(self, config: Model) -> None:
        self.weights = self.first_order(config.linear)
        self.vectors = self.embeddings(self.choose(config.quadratic))
        d = len(self.vectors) * config.dim
        layers = [QuadraticLayer(d, config.quadratic) for _ in range(config.quadratic.layers)]
        self.quadratic = nn.Sequential(*layers, MLP(d, Dnn(layers=[])))  # the last is the head

    def towers(self, inputs: Inputs) -> Towers:
        return {
            "linear": self.weights(inputs).sum(1),
            "quadratic": self.quadratic(self.vectors(inputs).flatten(1)),
        }

    def field_axes(self) -> list[FieldAxis]:
        labels, (*layers, head) = self.vectors.labels(), self.quadratic
        axes = [axis for layer in layers for axis in cast(QuadraticLayer, layer).field_axes(labels)]
        return [*axes, input_axis(head, labels)]
