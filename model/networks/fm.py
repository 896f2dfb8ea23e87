"""Factorization machine (Rendle, ICDM 2010): linear + sum of <v_i, v_j> x_i x_j."""

from xdeepfm.configs.schema import Model
from xdeepfm.model.fields import Inputs
from xdeepfm.model.heads import Towers
from xdeepfm.model.layers.hidden import Hidden
from xdeepfm.model.layers.pairs import bi_interaction
from xdeepfm.model.network import Network


class FM(Network):
    def build(self, config: Model) -> None:
        self.weights = self.first_order(config.linear)
        self.fm_input = self.embeddings(self.choose(config.fm, least=2))

    def towers(self, inputs: Inputs) -> Towers:
        return {
            "linear": self.weights(inputs).sum(1),
            "fm": Hidden(bi_interaction(self.fm_input(inputs))),
        }
