"""FM-supported network (Zhang et al., ECIR 2016): an MLP over each field's (w_i, v_i).

The trainer fits an FM first, and its tables start these.
"""

import torch

from xdeepfm.configs.schema import Model
from xdeepfm.model.axes import FieldAxis, of_fields
from xdeepfm.model.fields import Inputs
from xdeepfm.model.heads import Towers
from xdeepfm.model.layers.mlp import MLP, input_axis
from xdeepfm.model.network import Network


class FNN(Network):
    def build(self, config: Model) -> None:
        self.weights = self.first_order(config.dnn, crosses=False)
        self.vectors = self.embeddings(self.choose(config.dnn, least=2))
        self.dnn = MLP(len(self.vectors) * (self.weights.width + config.dim), config.dnn)

    def towers(self, inputs: Inputs) -> Towers:
        z = torch.cat([self.weights(inputs), self.vectors(inputs)], 2)  # (B, m, T + D)
        return {"dnn": self.dnn(z.flatten(1))}

    def field_axes(self) -> list[FieldAxis]:
        return [input_axis(self.dnn, of_fields(self.vectors.names, self.weights.width + self.dim))]
