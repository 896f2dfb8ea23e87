"""Field-aware FM (Juan et al., RecSys 2016): a feature has one vector for each other field."""

from torch import Tensor

from xdeepfm.configs.schema import Model
from xdeepfm.model.layers.pairs import FieldAwarePairs
from xdeepfm.model.network import Inputs, Network


class FFM(Network):
    def build(self, config: Model) -> None:
        self.weights = self.first_order(config.linear)
        self.pairs = FieldAwarePairs(self, self.choose(config.fm, least=2))

    def towers(self, inputs: Inputs) -> dict[str, Tensor]:
        return {"linear": self.weights(inputs).sum((1, 2)), "ffm": self.pairs(inputs).sum((1, 2))}
