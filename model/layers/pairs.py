"""Products of pairs of fields. Pairs (i, j) have i < j, in the order of i and then j."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from xdeepfm.model.axes import of_pairs
from xdeepfm.model.fields import Field, Inputs, TableGroup
from xdeepfm.model.network import Network


def bi_interaction(x: Tensor) -> Tensor:
    """Sums x_i * x_j over all pairs, in linear time. It maps (B, m, D) to (B, D)."""
    return 0.5 * (x.sum(1).square() - x.square().sum(1))


class Pairs(nn.Module):
    """Multiplies chosen vectors of (B, vectors, D) two by two, which gives (B, pairs, D)."""

    left: Tensor
    right: Tensor

    def __init__(self, pairs: Sequence[tuple[int, int]]) -> None:
        super().__init__()
        self.count = len(pairs)
        self.register_buffer("left", torch.tensor([i for i, _ in pairs]).long(), persistent=False)
        self.register_buffer("right", torch.tensor([j for _, j in pairs]).long(), persistent=False)

    @classmethod
    def all_of(cls, m: int) -> "Pairs":
        return cls(list(itertools.combinations(range(m), 2)))

    def forward(self, x: Tensor) -> Tensor:
        return x.index_select(1, self.left) * x.index_select(1, self.right)

    def dots(self, x: Tensor) -> Tensor:
        """Returns the pairs' inner products, (B, pairs)."""
        return (x @ x.mT).flatten(1).index_select(1, self.left * x.shape[1] + self.right)


class FieldAwarePairs(nn.Module):
    """Computes v[i, for j] * v[j, for i] over the pairs of `fields`, which gives (B, pairs, D).

    A table's row holds one vector for each other field of `among`, in their order.
    """

    def __init__(
        self, network: Network, fields: Sequence[Field], among: Sequence[Field] = ()
    ) -> None:
        super().__init__()
        among = list(among or fields)
        others, self.dim = len(among) - 1, network.dim
        group = TableGroup(others * self.dim, "deep", is_field_aware=True)
        self.vectors = network.view("field_aware", group, among)
        self.labels = of_pairs([member.name for member in among if member in fields], self.dim)
        pairs = itertools.combinations(sorted(among.index(member) for member in fields), 2)
        self.pairs = Pairs([(i * others + j - 1, j * others + i) for i, j in pairs])
        self.outputs = self.pairs.count * self.dim

    def forward(self, inputs: Inputs) -> Tensor:
        return self.pairs(self.vectors(inputs).unflatten(2, (-1, self.dim)).flatten(1, 2))
