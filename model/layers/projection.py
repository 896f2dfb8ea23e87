"""Turns a vector of numbers into a field."""

import torch
from torch import Tensor, nn

from xdeepfm.model.axes import FieldAxis, Label, of_fields

# Each weight moves about as far in a step, so a long vector's sum of them is scaled down. This
# much lets a field keep pace with the tables' rows.
GAIN = 4.0


class Projection(nn.Module):
    """Adds a linear map of some dense values to one field of a group."""

    def __init__(self, values: slice, place: int, width: int, deviation: float) -> None:
        super().__init__()
        self.values, self.place = values, place
        length = values.stop - values.start
        self.scale = GAIN / length**0.5
        self.weight = nn.Parameter(torch.randn(width, length) * deviation / GAIN)

    def forward(self, fields: Tensor, dense: Tensor) -> Tensor:
        """Maps the fields (B, m, width) and the dense values (B, n) to (B, m, width)."""
        projected = self.scale * (dense[:, self.values] @ self.weight.T)
        after = fields.shape[1] - self.place - 1
        return fields + nn.functional.pad(projected.unsqueeze(1), (0, 0, self.place, after))

    def field_axes(self, name: str, columns: list[Label]) -> list[FieldAxis]:
        values = of_fields([name], self.weight.shape[1], is_from_tables=False)
        return [FieldAxis(self.weight, 0, columns), FieldAxis(self.weight, 1, values)]
