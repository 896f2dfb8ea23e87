"""FinalMLP (Mao et al., AAAI 2023): two MLPs over gated embeddings, fused bilinearly."""

import torch
from torch import nn

from xdeepfm.configs.schema import Dnn, Model, Tower
from xdeepfm.model.axes import FieldAxis
from xdeepfm.model.fields import Inputs
from xdeepfm.model.heads import Towers
from xdeepfm.model.layers.gemm import Linear
from xdeepfm.model.layers.hidden import Hidden
from xdeepfm.model.layers.mlp import MLP, Layers, input_axis
from xdeepfm.model.network import Network


class Stream(nn.Module):
    """Computes MLP(2 sigmoid(gate(context)) * e).

    With no context features, the context is learned.
    """

    def __init__(self, network: Network, config: Dnn, context: list[str], gate: list[int]) -> None:
        super().__init__()
        self.vectors = network.embeddings(network.choose(config))
        self.context = network.embeddings(network.choose(Tower(context)) if context else [])
        self.learned = None if context else nn.Parameter(torch.randn(1, network.dim) * 0.01)
        inputs, width = max(1, len(context)) * network.dim, len(self.vectors) * network.dim
        self.gate = nn.Sequential(
            Layers(inputs, Dnn(layers=gate, activation=config.activation, dropout=0)),
            Linear([inputs, *gate][-1], width),
        )
        self.mlp = MLP(width, config)

    def forward(self, inputs: Inputs) -> Hidden:
        context = self.context(inputs).flatten(1) if self.learned is None else self.learned
        return self.mlp(2 * self.gate(context).sigmoid() * self.vectors(inputs).flatten(1))

    def field_axes(self) -> list[FieldAxis]:
        labels = self.vectors.labels()
        axes = [FieldAxis(each, 0, labels) for each in self.gate[-1].parameters()]
        if self.learned is None:
            axes.append(input_axis(self.gate, self.context.labels()))
        return [*axes, input_axis(self.mlp, labels)]


class FinalMLP(Network):
    def build(self, config: Model) -> None:
        fusion = config.fusion
        self.first = Stream(self, config.dnn, fusion.context, fusion.gate)
        self.second = Stream(self, config.second_dnn, fusion.second_context, fusion.gate)
        rows, columns = (
            each.layers[-1] // fusion.heads for each in (config.dnn, config.second_dnn)
        )
        self.w = nn.Parameter(torch.zeros(fusion.heads, rows, columns))

    def towers(self, inputs: Inputs) -> Towers:
        first, second = self.first(inputs), self.second(inputs)
        parts = first.vector().unflatten(1, (len(self.w), -1)).transpose(0, 1)  # (heads, B, rows)
        products = (parts @ self.w).transpose(0, 1).flatten(1) * second.vector()
        return {"first": first, "second": second, "fusion": Hidden(products)}

    def field_axes(self) -> list[FieldAxis]:
        return [*self.first.field_axes(), *self.second.field_axes()]
