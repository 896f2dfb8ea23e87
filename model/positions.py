"""What a row's position does to each task's output, apart from what the row itself does."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class PositionEffects(nn.Module):
    """Adds a learned number for each position and task to outputs that hold at the top position."""

    shares: Tensor

    def __init__(self, rows: Sequence[int], tasks: int) -> None:
        """`rows` counts the training rows at each of the P positions, with the top one first."""
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(len(rows), tasks))
        self.register_buffer("shares", torch.tensor(rows) / sum(rows), persistent=False)

    def effects(self) -> Tensor:
        """Returns (P + 1, T). The last is the mean effect, which an unknown position gets."""
        return torch.cat([self.weight, (self.shares[:, None] * self.weight).sum(0, keepdim=True)])

    @torch.no_grad()
    def move_top_into(self, bias: Tensor) -> None:
        """Makes the top position's effect zero again after a step, and changes no prediction.

        If that effect were held at zero, it could only be learned at the bias's slower rate.
        """
        bias.add_(self.weight[0])
        self.weight.sub_(self.weight[0].clone())

    def forward(self, outputs: Tensor, positions: Tensor) -> Tensor:
        return outputs + self.effects().index_select(0, positions)
