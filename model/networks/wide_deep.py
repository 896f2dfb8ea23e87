"""Wide & Deep (Cheng et al., 2016). Its preset pairs FTRL (wide) with AdaGrad (deep)."""

from xdeepfm.configs.schema import Model
from xdeepfm.model.axes import FieldAxis
from xdeepfm.model.fields import Inputs, View
from xdeepfm.model.heads import Towers
from xdeepfm.model.layers.mlp import MLP, input_axis
from xdeepfm.model.network import Network


class WideDeep(Network):
    def build(self, config: Model) -> None:
        self.weights = self.first_order(config.linear)
        self.dnn_input = self.embeddings(self.choose(config.dnn))
        self.dnn = MLP(len(self.dnn_input) * config.dim, config.dnn)

    def towers(self, inputs: Inputs) -> Towers:
        return {
            "linear": self.weights(inputs).sum(1),
            "dnn": self.dnn(self.dnn_input(inputs).flatten(1)),
        }

    def field_axes(self) -> list[FieldAxis]:
        return [input_axis(self.dnn, self.dnn_input.labels())]

    def field_readers(self) -> dict[str, View]:
        return {"dnn": self.dnn_input}
