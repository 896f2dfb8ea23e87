"""Linear + the FFM term + an MLP over the same field-aware pair products."""

from xdeepfm.configs.schema import Model
from xdeepfm.model.axes import FieldAxis
from xdeepfm.model.fields import Inputs
from xdeepfm.model.heads import Towers
from xdeepfm.model.layers.hidden import Hidden
from xdeepfm.model.layers.mlp import MLP, input_axis
from xdeepfm.model.layers.pairs import FieldAwarePairs
from xdeepfm.model.network import Network


class DeepFFM(Network):
    def build(self, config: Model) -> None:
        self.weights = self.first_order(config.linear)
        for_ffm, for_dnn = self.choose(config.fm, least=2), self.choose(config.dnn, least=2)
        both = list(dict.fromkeys(for_ffm + for_dnn))
        self.ffm_pairs = FieldAwarePairs(self, for_ffm, both)
        self.dnn_pairs = (
            self.ffm_pairs if for_dnn == for_ffm else FieldAwarePairs(self, for_dnn, both)
        )
        self.dnn = MLP(self.dnn_pairs.outputs, config.dnn)

    def towers(self, inputs: Inputs) -> Towers:
        products = self.ffm_pairs(inputs)  # (B, pairs, D)
        dnn_input = products if self.dnn_pairs is self.ffm_pairs else self.dnn_pairs(inputs)
        return {
            "linear": self.weights(inputs).sum(1),
            "ffm": Hidden(products.flatten(1)),
            "dnn": self.dnn(dnn_input.flatten(1)),
        }

    def field_axes(self) -> list[FieldAxis]:
        return [input_axis(self.dnn, self.dnn_pairs.labels)]
