"""Converts a parent's table for a warm start in which its rows have other columns.

That happens when a feature's `dim` changes, and when a field-aware model gains or loses a field.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from xdeepfm.model.layers.projection import normalised, orthogonal
from xdeepfm.model.network import Network
from xdeepfm.pipelines.artifacts.tensors import BLOCK_VALUES, TensorPart, TensorReader


@dataclass(frozen=True)
class RowShape:
    """Describes a table's row as k vectors of one width."""

    group: str  # in which the table is stored
    vectors: list[str]  # the other fields if the row is field-aware, and otherwise one empty name
    width: int  # of each vector
    projection: str | None  # its name in a checkpoint, if the table has one

    @classmethod
    def of(cls, network: Network, tower_group: str, table: str) -> "RowShape | None":
        """Returns None if the network has no such table."""
        if (group := network.group_of(table, tower_group)) is None:
            return None
        joined, names = network.tower_groups[tower_group], [each.name for each in network.fields]
        others = [member.name for member in joined.fields if member.name != table]
        vectors = others if joined.is_field_aware else [""]
        projection = (
            projection_name(tower_group, names.index(table)) if group != tower_group else None
        )
        return cls(group, vectors, network.groups[group].width // len(vectors), projection)


def projection_name(tower_group: str, feature_index: int) -> str:
    return f"network/table_projections.{tower_group}.{feature_index}.weight"


def read_projection(reader: TensorReader, name: str) -> Tensor:
    """Returns the (width, D) matrix by which an exported table's rows are multiplied."""
    weight = torch.empty(reader.shape(reader.exported(name)))
    reader.load([(reader.exported(name), TensorPart.whole(weight))])
    return normalised(weight)


@dataclass(frozen=True)
class Resizing:
    """Maps each vector of a parent's table to one that the towers see as nearly the same."""

    old: RowShape
    new: RowShape
    matrix: Tensor  # (old width, new width)
    projection: Tensor  # the new table's, (new width, D)
    gradient_ratio: float  # of the new table's mean squared gradient to the old one's

    @classmethod
    def fit(
        cls, old: RowShape, new: RowShape, dim: int, reader: TensorReader, weights: str
    ) -> "Resizing":
        """Fits the map to the first rows of the parent's `weights`, which are its commonest ids.

        A table narrower than the model keeps the principal components of its projected vectors. So
        nothing is lost unless the table becomes narrower than it was.
        """
        before = read_projection(reader, old.projection) if old.projection else torch.eye(dim)
        if new.width == old.width:
            return cls(old, new, torch.eye(old.width), before, 1.0)
        if new.width < dim:
            rows = min(reader.rows(weights), max(1, BLOCK_VALUES // reader.shape(weights)[1]))
            sample = reader.stored.read_rows(weights, 0, rows).double().view(-1, old.width)
            moments = before.double().T @ (sample.T @ sample) @ before.double()
            components = torch.linalg.eigh(moments).eigenvectors.flip(1)[:, : new.width]
            after = components.T.float()
        elif new.width > dim:
            after = torch.tensor(orthogonal(new.width, dim))
        else:
            after = torch.eye(dim)
        ratio = float(after.square().mean() / before.square().mean())
        return cls(old, new, before @ after.pinverse(), after, ratio)

    def load(self, reader: TensorReader, source: str, state: str, part: TensorPart) -> None:
        """Fills a part from the parent's tensor, block by block. New vectors stay as they are."""
        (first, column), (rows, columns) = part.offsets, part.tensor.shape
        kept = [name for name in self.new.vectors if name in self.old.vectors]
        old, new = ([each.vectors.index(name) for name in kept] for each in (self.old, self.new))
        step = max(1, BLOCK_VALUES // max(reader.shape(source)[1], part.size[1]))
        stop = min(first + rows, reader.rows(source))
        for start in range(first, stop, step):
            stored = reader.stored.read_rows(source, start, min(start + step, stop)).float()
            target = part.tensor[start - first :][: len(stored)]
            if state == "row_squares":
                target.copy_(stored * self.gradient_ratio)
                continue
            whole = torch.zeros(len(stored), len(self.new.vectors), self.new.width)
            own = whole.flatten(1)[:, column : column + columns].copy_(target)
            whole[:, new] = self._convert(stored.unflatten(1, (-1, self.old.width))[:, old], state)
            target.copy_(own)

    def _convert(self, vectors: Tensor, state: str) -> Tensor:
        if self.old.width == self.new.width:
            return vectors
        if state in ("squares", "mean_squares"):  # from zero, the first steps would erase the row
            return (
                vectors.mean(2, keepdim=True).expand(-1, -1, self.new.width) * self.gradient_ratio
            )
        return vectors @ self.matrix
