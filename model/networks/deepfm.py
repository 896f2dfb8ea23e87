"""DeepFM (Guo et al., IJCAI 2017): an FM and an MLP on the same embeddings."""

from torch import Tensor

from xdeepfm.configs.schema import Model
from xdeepfm.model.layers.mlp import MLP
from xdeepfm.model.layers.pairs import bi_interaction
from xdeepfm.model.network import Inputs, Network


class DeepFM(Network):
    def build(self, config: Model) -> None:
        self.weights = self.first_order(config.linear)
        self.fm_input = self.embeddings(self.choose(config.fm, least=2))
        self.dnn_input = self.embeddings(self.choose(config.dnn))
        self.dnn = MLP(len(self.dnn_input) * config.dim, config.dnn)

    def towers(self, inputs: Inputs) -> dict[str, Tensor]:
        return {
            "linear": self.weights(inputs).sum((1, 2)),
            "fm": bi_interaction(self.fm_input(inputs)).sum(1),
            "dnn": self.dnn(self.dnn_input(inputs).flatten(1)),
        }
