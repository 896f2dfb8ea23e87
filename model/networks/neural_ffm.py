"""Linear + an MLP over the field-aware pair products."""

from xdeepfm.configs.schema import Model
from xdeepfm.model.axes import FieldAxis
from xdeepfm.model.fields import Inputs
from xdeepfm.model.heads import Towers
from xdeepfm.model.layers.mlp import MLP, input_axis
from xdeepfm.model.layers.pairs import FieldAwarePairs
from xdeepfm.model.network import Network


class NeuralFFM(Network):
    def build(self, config: Model) -> None:
        self.weights = self.first_order(config.linear)
        self.pairs = FieldAwarePairs(self, self.choose(config.dnn, least=2))
        self.dnn = MLP(self.pairs.outputs, config.dnn)

    def towers(self, inputs: Inputs) -> Towers:
        return {
            "linear": self.weights(inputs).sum(1),
            "dnn": self.dnn(self.pairs(inputs).flatten(1)),
        }

    def field_axes(self) -> list[FieldAxis]:
        return [input_axis(self.dnn, self.pairs.labels)]
