"""Lets a field join a trained model with no effect at first."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from xdeepfm.model.axes import FieldAxis, of_fields
from xdeepfm.model.fields import Field

SPEED = 10.0  # a weight moves little in a step, and a gain has to go from 0 to about 1


class Gains(nn.Module):
    """Multiplies the vector of each field that has a gain."""

    chosen: Tensor

    def __init__(self, fields: Sequence[Field]) -> None:
        super().__init__()
        self.names = [member.name for member in fields if member.has_gain]
        self.weight = nn.Parameter(torch.full((len(self.names),), 1 / SPEED))
        chosen = [[float(member.name == name) for member in fields] for name in self.names]
        self.register_buffer("chosen", torch.tensor(chosen), persistent=False)  # (gains, m)

    def forward(self, fields: Tensor) -> Tensor:
        """Maps (B, m, D) to (B, m, D)."""
        gains = 1 + ((SPEED * self.weight - 1)[:, None] * self.chosen).sum(0)
        return fields * gains[:, None].to(fields.dtype)

    def field_axis(self) -> FieldAxis:
        return FieldAxis(self.weight, 0, of_fields(self.names, is_from_tables=False))
