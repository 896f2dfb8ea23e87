"""Logistic regression."""

from xdeepfm.configs.schema import Model
from xdeepfm.model.fields import Inputs
from xdeepfm.model.heads import Towers
from xdeepfm.model.network import Network


class LR(Network):
    def build(self, config: Model) -> None:
        self.weights = self.first_order(config.linear)

    def towers(self, inputs: Inputs) -> Towers:
        return {"linear": self.weights(inputs).sum(1)}
