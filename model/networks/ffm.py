"""Field-aware FM (Juan et al., RecSys 2016): a feature has one vector for each other field."""

from xdeepfm.configs.schema import Model
from xdeepfm.model.fields import Inputs
from xdeepfm.model.heads import Towers
from xdeepfm.model.layers.hidden import Hidden
from xdeepfm.model.layers.pairs import FieldAwarePairs
from xdeepfm.model.network import Network


class FFM(Network):
    def build(self, config: Model) -> None:
        self.weights = self.first_order(config.linear)
        self.pairs = FieldAwarePairs(self, self.choose(config.fm, least=2))

    def towers(self, inputs: Inputs) -> Towers:
        return {"linear": self.weights(inputs).sum(1), "ffm": Hidden(self.pairs(inputs).flatten(1))}
