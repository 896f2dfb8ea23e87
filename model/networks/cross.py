"""The cross network alone (Wang et al., ADKDD 2017), or DCN-V2's (Wang et al., WWW 2021)."""

import torch
from torch import Tensor, nn

from xdeepfm.configs.schema import Model, Tower
from xdeepfm.model.axes import FieldAxis, Label
from xdeepfm.model.fields import Inputs
from xdeepfm.model.heads import Towers
from xdeepfm.model.layers.gemm import Linear
from xdeepfm.model.layers.hidden import Hidden
from xdeepfm.model.network import Network


class Stacked:
    """Puts a tower's embeddings and its numeric fields' values side by side."""

    def __init__(self, network: Network, tower: Tower) -> None:
        fields = network.choose(tower, without_ids=True)
        self.vectors = network.embeddings([member for member in fields if not member.continuous])
        self.values = network.numbers(fields)
        self.size = len(self.vectors) * network.dim + len(self.values)

    def labels(self) -> list[Label]:
        return [*self.vectors.labels(), *self.values.labels()]

    def __call__(self, inputs: Inputs) -> Tensor:
        return torch.cat(
            [view(inputs).flatten(1) for view in (self.vectors, self.values) if len(view)], 1
        )


class CrossAlone(Network):
    def build(self, config: Model) -> None:
        self.cross_input = Stacked(self, config.cross)
        d, self.matrix = self.cross_input.size, config.cross.matrix
        self.w = nn.ModuleList(
            Linear(d, d if self.matrix else 1, bias=False) for _ in range(config.cross.layers)
        )
        self.b = nn.ParameterList(torch.zeros(d) for _ in range(config.cross.layers))
        self.head = nn.Linear(d, 1, bias=False)

    def towers(self, inputs: Inputs) -> Towers:
        x = x0 = self.cross_input(inputs)  # (B, d)
        for w, b in zip(self.w, self.b, strict=True):
            x = x0 * (w(x) + b) + x if self.matrix else x0 * w(x) + b + x
        return {"cross": Hidden(x, self.head.weight[0])}

    def field_axes(self) -> list[FieldAxis]:
        labels = self.cross_input.labels()
        axes = [FieldAxis(self.head.weight, 1, labels), *(FieldAxis(b, 0, labels) for b in self.b)]
        for w in self.w.parameters():
            axes += [FieldAxis(w, dim, labels) for dim in ((0, 1) if self.matrix else (1,))]
        return axes
