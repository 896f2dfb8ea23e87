"""DLRM (Naumov et al., 2019): an MLP over the dot products of all pairs of vectors.

The numeric fields make one of those vectors, through a bottom MLP, and it goes to the top MLP too.
"""

import dataclasses

import torch

from xdeepfm.configs.schema import Model
from xdeepfm.model.axes import FieldAxis, of_no_field, of_pairs
from xdeepfm.model.fields import Inputs
from xdeepfm.model.heads import Towers
from xdeepfm.model.layers.mlp import MLP, Layers, input_axis
from xdeepfm.model.layers.pairs import Pairs
from xdeepfm.model.network import Network


class DLRM(Network):
    def build(self, config: Model) -> None:
        fields = self.choose(config.dnn, least=2)
        self.vectors = self.embeddings([member for member in fields if not member.continuous])
        self.values = self.numbers(fields)
        count, inputs = len(self.vectors), 0
        if self.values:
            bottom = dataclasses.replace(config.dnn, layers=[*config.bottom, config.dim], dropout=0)
            self.bottom = Layers(len(self.values), bottom)
            count, inputs = count + 1, config.dim
        self.pairs = Pairs.all_of(count)
        self.dnn = MLP(inputs + self.pairs.count, config.dnn)

    def towers(self, inputs: Inputs) -> Towers:
        dense = [self.bottom(self.values(inputs))] if self.values else []  # (B, D)
        sparse = [self.vectors(inputs)] if self.vectors else []  # (B, m, D)
        vectors = torch.cat([*(each[:, None] for each in dense), *sparse], 1)
        return {"dnn": self.dnn(torch.cat([*dense, self.pairs.dots(vectors)], 1))}

    def field_axes(self) -> list[FieldAxis]:
        if not self.values:
            return [input_axis(self.dnn, of_pairs(self.vectors.names))]
        top = [*of_no_field(self.dim), *of_pairs(["", *self.vectors.names])]  # "" is the bottom's
        return [input_axis(self.bottom, self.values.labels()), input_axis(self.dnn, top)]
