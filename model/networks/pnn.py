"""Product-based network (Qu et al., ICDM 2016): an MLP over the embeddings and their products."""

import torch

from xdeepfm.configs.schema import Model
from xdeepfm.model.axes import FieldAxis, of_no_field, of_pairs
from xdeepfm.model.fields import Inputs
from xdeepfm.model.heads import Towers
from xdeepfm.model.layers.mlp import MLP, input_axis
from xdeepfm.model.layers.pairs import Pairs
from xdeepfm.model.network import Network


class PNN(Network):
    def build(self, config: Model) -> None:
        self.vectors = self.embeddings(self.choose(config.dnn, least=2))
        self.inner, self.outer = config.product != "outer", config.product != "inner"
        self.pairs = Pairs.all_of(len(self.vectors))
        products = self.inner * self.pairs.count + self.outer * config.dim**2
        self.dnn = MLP(len(self.vectors) * config.dim + products, config.dnn)

    def towers(self, inputs: Inputs) -> Towers:
        f = self.vectors(inputs)  # (B, m, D)
        signals = [f.flatten(1)]
        if self.inner:
            signals.append(self.pairs.dots(f))
        if self.outer:  # the paper's superposition: all outer products, summed
            total = f.sum(1)
            signals.append((total[:, :, None] * total[:, None, :]).flatten(1))
        return {"dnn": self.dnn(torch.cat(signals, 1))}

    def field_axes(self) -> list[FieldAxis]:
        inner = of_pairs(self.vectors.names) if self.inner else []
        outer = of_no_field(self.dim**2) if self.outer else []
        return [input_axis(self.dnn, [*self.vectors.labels(), *inner, *outer])]
