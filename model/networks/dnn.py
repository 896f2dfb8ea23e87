"""An MLP over the field embeddings."""

from torch import Tensor

from xdeepfm.configs.schema import Model
from xdeepfm.model.layers.mlp import MLP
from xdeepfm.model.network import Inputs, Network


class DNN(Network):
    def build(self, config: Model) -> None:
        self.dnn_input = self.embeddings(self.choose(config.dnn))
        self.dnn = MLP(len(self.dnn_input) * config.dim, config.dnn)

    def towers(self, inputs: Inputs) -> dict[str, Tensor]:
        return {"dnn": self.dnn(self.dnn_input(inputs).flatten(1))}
