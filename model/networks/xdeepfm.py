"""xDeepFM (Lian et al., KDD 2018): linear + CIN + MLP."""

from xdeepfm.configs.schema import Model
from xdeepfm.model.axes import FieldAxis
from xdeepfm.model.cin.module import CIN
from xdeepfm.model.fields import Inputs, View
from xdeepfm.model.heads import Towers
from xdeepfm.model.layers.mlp import MLP, input_axis
from xdeepfm.model.network import Network


class XDeepFM(Network):
    def build(self, config: Model) -> None:
        self.weights = self.first_order(config.linear)
        self.cin_input = self.embeddings(self.choose(config.cin))
        self.cin = CIN.from_config(len(self.cin_input), config.cin)
        self.dnn_input = self.embeddings(self.choose(config.dnn))
        self.dnn = MLP(len(self.dnn_input) * config.dim, config.dnn)

    def towers(self, inputs: Inputs) -> Towers:
        return {
            "linear": self.weights(inputs).sum(1),
            "cin": self.cin.hidden(self.cin_input(inputs)),
            "dnn": self.dnn(self.dnn_input(inputs).flatten(1)),
        }

    def field_axes(self) -> list[FieldAxis]:
        return [
            *self.cin.field_axes(self.cin_input.names),
            input_axis(self.dnn, self.dnn_input.labels()),
        ]

    def field_readers(self) -> dict[str, View]:
        return {"cin": self.cin_input, "dnn": self.dnn_input}
