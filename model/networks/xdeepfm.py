"""xDeepFM (Lian et al., KDD 2018): linear + CIN + MLP."""

from torch import Tensor

from xdeepfm.configs.schema import Model
from xdeepfm.model.cin.module import CIN
from xdeepfm.model.layers.mlp import MLP
from xdeepfm.model.network import Inputs, Network


class XDeepFM(Network):
    def build(self, config: Model) -> None:
        self.weights = self.first_order(config.linear)
        self.cin_input = self.embeddings(self.choose(config.cin))
        self.cin = CIN.from_config(len(self.cin_input), config.cin)
        self.dnn_input = self.embeddings(self.choose(config.dnn))
        self.dnn = MLP(len(self.dnn_input) * config.dim, config.dnn)

    def towers(self, inputs: Inputs) -> dict[str, Tensor]:
        return {
            "linear": self.weights(inputs).sum((1, 2)),
            "cin": self.cin(self.cin_input(inputs)),
            "dnn": self.dnn(self.dnn_input(inputs).flatten(1)),
        }
