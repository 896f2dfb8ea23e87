"""Attentional FM (Xiao et al., IJCAI 2017): linear + p . sum of a_ij (v_i * v_j)."""

import torch
from torch import nn

from xdeepfm.configs.schema import Model
from xdeepfm.model.fields import Inputs
from xdeepfm.model.heads import Towers
from xdeepfm.model.layers.hidden import Hidden
from xdeepfm.model.layers.pairs import Pairs
from xdeepfm.model.network import Network


class AFM(Network):
    def build(self, config: Model) -> None:
        self.weights = self.first_order(config.linear)
        self.vectors = self.embeddings(self.choose(config.attention, least=2))
        self.pairs = Pairs.all_of(len(self.vectors))
        units = config.attention.units
        first = nn.Linear(config.dim, units)
        self.attention = nn.Sequential(first, nn.ReLU(), nn.Linear(units, 1, bias=False))
        # Products of embeddings are small. Beside them a random bias would hold each unit on for
        # every pair, or off, and the softmax would then have nothing to tell the pairs apart by.
        nn.init.normal_(first.weight)
        nn.init.zeros_(first.bias)
        self.dropout = nn.Dropout(config.attention.dropout)
        # Even attention is a mean over the pairs, so this starts as an FM.
        self.p = nn.Parameter(torch.full((config.dim,), float(self.pairs.count)))

    def towers(self, inputs: Inputs) -> Towers:
        products = self.pairs(self.vectors(inputs))  # (B, pairs, D)
        a = self.attention(products).softmax(1)  # (B, pairs, 1)
        return {
            "linear": self.weights(inputs).sum(1),
            "afm": Hidden(self.dropout((a * products).sum(1)), self.p),
        }
