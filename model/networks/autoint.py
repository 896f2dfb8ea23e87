"""AutoInt+ (Song et al., CIKM 2019): self-attention between the fields, beside an MLP."""

from torch import Tensor, nn

from xdeepfm.configs.schema import Model
from xdeepfm.model.axes import FieldAxis, of_fields
from xdeepfm.model.fields import Inputs
from xdeepfm.model.heads import Towers
from xdeepfm.model.layers.hidden import Hidden
from xdeepfm.model.layers.mlp import MLP, input_axis
from xdeepfm.model.network import Network


class InteractingLayer(nn.Module):
    """Maps (B, m, inputs) to (B, m, heads * units). As in the paper, the scores are not scaled."""

    def __init__(self, inputs: int, heads: int, units: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.residual = (
            nn.Linear(inputs, heads * units, bias=False) for _ in range(4)
        )

    def forward(self, e: Tensor) -> Tensor:
        q, k, v = (
            project(e).unflatten(2, (self.heads, -1)).transpose(1, 2)  # (B, heads, m, units)
            for project in (self.query, self.key, self.value)
        )
        attended = (q @ k.mT).softmax(3) @ v
        return (attended.transpose(1, 2).flatten(2) + self.residual(e)).relu()


class AutoInt(Network):
    def build(self, config: Model) -> None:
        own = config.self_attention
        self.vectors = self.embeddings(self.choose(own, least=2))
        widths = [config.dim, *[own.heads * own.units] * own.layers]
        self.layers = nn.Sequential(
            *(InteractingLayer(inputs, own.heads, own.units) for inputs in widths[:-1])
        )
        self.head = nn.Linear(len(self.vectors) * widths[-1], 1, bias=False)
        self.dnn_input = self.embeddings(self.choose(config.dnn))
        self.dnn = MLP(len(self.dnn_input) * config.dim, config.dnn)

    def towers(self, inputs: Inputs) -> Towers:
        return {
            "attention": Hidden(self.layers(self.vectors(inputs)).flatten(1), self.head.weight[0]),
            "dnn": self.dnn(self.dnn_input(inputs).flatten(1)),
        }

    def field_axes(self) -> list[FieldAxis]:
        width = self.head.in_features // len(self.vectors)
        attended = of_fields(self.vectors.names, width, is_from_tables=False)
        return [input_axis(self.head, attended), input_axis(self.dnn, self.dnn_input.labels())]
