"""Describes a network's fields, the tables behind them, and the tensors that it is given."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from xdeepfm.model.axes import Label, of_fields, of_no_field

# By group, (B, bags, width) as a network is given them, or (B, fields, width) as its towers are.
Inputs = Mapping[str, Tensor]
# Also among the inputs, (B, values): the standardised numeric fields, then the vectors, and then
# each sequence's length.
DENSE = "dense"


@dataclass(frozen=True)
class Field:
    name: str
    table: str  # fields with the same table share a vocabulary
    rows: int  # 0 if it has no ids, and so no table
    numeric: bool = False  # it has a dense value
    continuous: bool = False  # and its vector is only that value times one embedding
    cross: bool = False
    projected: int = 0  # the length of a vector of numbers, whose projection is added to its row
    sequence: int = 0  # the places of a history, which is pooled by attention to `target`
    target: str | None = None
    # It joined a trained model with vectors that were not zero. A learned gain, which starts at
    # zero, multiplies them.
    has_gain: bool = False
    dim: int | None = None  # the width of its table's vectors, if that is not the model's


def place_names(sequence: str, length: int) -> list[str]:
    """Names one bag for each position in a history.

    TorchRec cannot share a table between pooled and sequence collections. So each position is
    looked up as a bag of one id, or of none.
    """
    return [f"{sequence}\t{place}" for place in range(length)]


@dataclass
class TableGroup:
    """Holds tables of one width and one optimiser. The network is given only their output."""

    width: int
    optimizer: str  # "wide" or "deep": a section of `train`
    shared: bool = False  # whether fields that share a vocabulary share their vectors too
    fields: list[Field] = field(default_factory=list)
    is_field_aware: bool = False  # a row is a vector for each other field, in their order
    feeds: str = ""  # the name of the group in which the towers find these fields

    def by_width(self, name: str, dim: int) -> dict[str, "TableGroup"]:
        """Splits a group that the towers read into one group for each width of its tables.

        Tables of the model's width `dim` keep the group's name. Others add theirs, as in `deep4`.
        """
        groups: dict[str, TableGroup] = {}
        for member in self.fields:
            own = member.dim if member.dim and self.optimizer == "deep" else dim
            empty = replace(self, width=self.width * own // dim, fields=[], feeds=name)
            groups.setdefault(name if own == dim else f"{name}{own}", empty).fields.append(member)
        return groups

    def tables(self) -> dict[str, list[Field]]:
        """Returns the fields that use each table."""
        tables: dict[str, list[Field]] = {}
        for member in self.fields:
            tables.setdefault(member.table if self.shared else member.name, []).append(member)
        return tables

    def column_labels(self, name: str) -> list[Label]:
        """Labels the columns of a field's vector."""
        if not self.is_field_aware:
            return of_no_field(self.width)
        others = [member.name for member in self.fields if member.name != name]
        return of_fields(others, self.width // len(others), is_from_tables=False)

    def attends(self, member: Field) -> bool:
        """Says whether a field is pooled by attention.

        First-order weights take a history's mean instead.
        """
        return bool(member.sequence) and self.optimizer == "deep"

    def bags(self, members: Sequence[Field] | None = None) -> dict[str, Field]:
        """Returns the bags that are looked up for these fields, or for all, each with its field."""
        found: dict[str, Field] = {}
        for member in self.fields if members is None else members:
            places = place_names(member.name, member.sequence) if self.attends(member) else []
            found |= dict.fromkeys(places or [member.name], member)
        return found


@dataclass(frozen=True)
class InputLayout:
    """Lists the parts of an encoded row that a network reads."""

    bags: list[str]
    sequences: dict[str, int]  # each one's places
    dense_widths: dict[str, int]  # in the order of DENSE


@functools.cache
def _index(places: tuple[int, ...], device: torch.device) -> Tensor:
    """Keeps an index on the device, since a copy from the host would make a GPU wait."""
    with torch.inference_mode(False):
        return torch.tensor(places, dtype=torch.long, device=device)


def select_fields(x: Tensor, places: Sequence[int]) -> Tensor:
    if list(places) == list(range(x.shape[1])):
        return x
    if torch.compiler.is_compiling():
        return x[:, list(places)]
    return x.index_select(1, _index(tuple(places), x.device))


class Reordered(torch.autograd.Function):
    """Is `select_fields` for places that hold each field once.

    The gradient is then gathered back, which takes a fraction of the time that adding it up does.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, places: Sequence[int]) -> Tensor:
        ctx.places = places
        return select_fields(x, places)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        back = sorted(range(len(ctx.places)), key=ctx.places.__getitem__)
        return select_fields(grad, back), None


@dataclass(frozen=True)
class View:
    """Selects a tower's fields from those of a table group."""

    group: str
    places: list[int]
    width: int = 1
    names: Sequence[str] = ()

    def labels(self) -> list[Label]:
        """Labels the view's values, as they lie when flattened."""
        return of_fields(self.names, self.width, is_from_tables=self.group != DENSE)

    def __len__(self) -> int:
        return len(self.places)

    def __call__(self, inputs: Inputs) -> Tensor:
        return select_fields(inputs[self.group], self.places)
