"""Logistic regression."""

from torch import Tensor

from xdeepfm.configs.schema import Model
from xdeepfm.model.network import Inputs, Network


class LR(Network):
    def build(self, config: Model) -> None:
        self.weights = self.first_order(config.linear)

    def towers(self, inputs: Inputs) -> dict[str, Tensor]:
        return {"linear": self.weights(inputs).sum((1, 2))}
