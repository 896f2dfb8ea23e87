"""Projects vectors of numbers, and the rows of tables with a width of their own, to fields."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from xdeepfm.model.axes import FieldAxis, Label, of_fields
from xdeepfm.model.fields import Inputs, Reordered, TableGroup, select_fields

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


@functools.cache
def orthogonal(width: int, dim: int) -> np.ndarray:
    """Returns a (width, dim) matrix with orthonormal rows, or columns if those are fewer.

    It is the same for all tables, and a narrower table gets its first rows. So narrow tables start
    in one subspace, where their products are not zero.
    """
    draws = np.random.default_rng(0).standard_normal(sorted((width, dim)))
    columns = np.linalg.qr(draws.T).Q.astype(np.float32)
    return np.ascontiguousarray(columns if width > dim else columns.T)


def normalised(weights: Tensor) -> Tensor:
    """Scales each (width, dim) matrix to the norm of an orthogonal one.

    A matrix that could grow would let its table shrink, and so escape the table's L2.
    """
    squares = weights.square().sum((-2, -1), keepdim=True)
    return weights * (min(weights.shape[-2:]) / squares).sqrt()


class TableProjection(nn.Module):
    """Holds the matrix that takes one table's vectors to the model's width."""

    def __init__(self, width: int, dim: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.tensor(orthogonal(width, dim)))

    def field_axes(self, name: str, columns: list[Label]) -> list[FieldAxis]:
        return []


class TableProjections(nn.ModuleDict):
    """Projects the pooled vectors of tables of several widths, and joins them as one group.

    A projection has no bias, so projecting a bag's sum is the same as projecting each of its rows.
    Each is named by the position of its table's feature among `features`.
    """

    def __init__(
        self,
        joined: TableGroup,
        groups: Mapping[str, TableGroup],
        features: Sequence[str],
        dim: int,
    ) -> None:
        super().__init__()
        self.by_table: dict[str, TableProjection] = {}
        # By group: its tables' projections, and the index among them of each bag's.
        self.by_group: dict[str, tuple[list[TableProjection], list[int]]] = {}
        for name, group in groups.items():
            tables = group.tables() if group.width != joined.width else {}
            for table, members in tables.items():
                projection = TableProjection(members[0].dim or dim, dim)
                self[str(features.index(table))] = self.by_table[table] = projection
            indices = {bag: at for at, own in enumerate(tables.values()) for bag in group.bags(own)}
            self.by_group[name] = (
                [self.by_table[table] for table in tables],
                [indices[bag] for bag in group.bags() if tables],
            )
        bags = [bag for group in groups.values() for bag in group.bags()]
        places = {bag: at for at, bag in enumerate(bags)}
        self.order = [places[bag] for bag in joined.bags()]

    def forward(self, inputs: Inputs) -> Tensor:
        """Maps each group's (B, its bags, its width) to (B, all bags, the joined group's width)."""
        parts = []
        for name, (projections, indices) in self.by_group.items():
            vectors = inputs[name]
            if projections:
                matrices = normalised(torch.stack([each.weight for each in projections]))
                matrices = select_fields(matrices[None], indices)[0]  # (bags, d, D)
                # A field-aware row holds k vectors, and any other holds one.
                vectors = vectors.unflatten(2, (-1, matrices.shape[1]))
                vectors = torch.einsum("bmkd,mde->bmke", vectors, matrices).flatten(2)
            parts.append(vectors)
        reorder = Reordered.apply if self.training else select_fields
        return reorder(torch.cat(parts, 1), self.order)
