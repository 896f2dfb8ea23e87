"""Neural FM (He and Chua, SIGIR 2017): linear + an MLP over the summed pair products."""

from torch import nn

from xdeepfm.configs.schema import Model
from xdeepfm.model.fields import Inputs
from xdeepfm.model.heads import Towers
from xdeepfm.model.layers.mlp import MLP
from xdeepfm.model.layers.pairs import bi_interaction
from xdeepfm.model.network import Network


class NFM(Network):
    def build(self, config: Model) -> None:
        self.weights = self.first_order(config.linear)
        self.vectors = self.embeddings(self.choose(config.dnn, least=2))
        self.norm = nn.BatchNorm1d(config.dim) if config.dnn.batch_norm else nn.Identity()
        self.dnn = MLP(config.dim, config.dnn)

    def towers(self, inputs: Inputs) -> Towers:
        pooled = self.norm(bi_interaction(self.vectors(inputs)))  # (B, D)
        return {"linear": self.weights(inputs).sum(1), "dnn": self.dnn(pooled)}
