"""Pools a history by attention to a target, as in DIN (Zhou et al., KDD 2018)."""

import torch
from torch import Tensor, nn

from xdeepfm.model.axes import FieldAxis, Label

UNITS = 36  # the paper's
SMALL = 1e-4  # a mean square: that of a new table's rows


def _direction(x: Tensor) -> Tensor:
    """Normalises the vectors, whose own products start too small to learn from."""
    return x * (x.square().mean(-1, keepdim=True) + SMALL).rsqrt()


class TargetAttention(nn.Module):
    """Computes the sum of a_j (k_j + p_j) / sqrt(n) over a history of n.

    As in DIN, there is no softmax.

    a_j is an MLP of the directions of the target q and the entry k_j, plus a term for the entry's
    position. p_j is a learned vector for that position. The newest entry has the last position.
    """

    def __init__(self, length: int, width: int) -> None:
        super().__init__()
        self.target = nn.Linear(width, UNITS)
        self.entry = nn.Linear(2 * width + 1, UNITS, bias=False)
        self.score = nn.Linear(UNITS, 1, bias=False)
        self.place_scores = nn.Parameter(torch.zeros(length))
        self.place_vectors = nn.Parameter(torch.randn(width).repeat(length, 1) * SMALL**0.5)

    def forward(self, history: Tensor, target: Tensor, lengths: Tensor) -> Tensor:
        """Maps a history (B, L, width), a target (B, width) and lengths (B,) to (B, width).

        Padding has no effect at all.
        """
        q, k = _direction(target), _direction(history)
        products = q[:, None] * k
        similarity = products.mean(2, keepdim=True)
        units = self.target(q)[:, None] + self.entry(torch.cat([k, products, similarity], 2))
        a = (self.score(nn.functional.silu(units)) + similarity)[:, :, 0] + self.place_scores
        ages = torch.arange(history.shape[1], 0, -1, device=history.device)
        a = torch.where(ages <= lengths[:, None], a, 0) * lengths.clamp(min=1).rsqrt()[:, None]
        return (a[:, :, None] * history).sum(1) + a @ self.place_vectors

    def field_axes(self, name: str, columns: list[Label]) -> list[FieldAxis]:
        if not columns[0].fields:  # only a field-aware vector changes with the fields
            return []
        products = [label._replace(part=("product", label.part)) for label in columns]
        return [
            FieldAxis(self.target.weight, 1, columns),
            FieldAxis(self.entry.weight, 1, [*columns, *products, Label(frozenset())]),
            FieldAxis(self.place_vectors, 1, columns),
        ]
