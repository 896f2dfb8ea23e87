"""Records which fields each entry of a weight belongs to, so that a warm start can change them."""

import itertools
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


class Label(NamedTuple):
    """Names one position along an axis of a weight."""

    fields: frozenset[str]
    part: Hashable = 0  # tells apart the places of the same fields
    # Whether what it multiplies comes from the fields' tables, and so starts at zero with those.
    is_from_tables: bool = True


@dataclass(frozen=True)
class FieldAxis:
    """Labels each position along one dimension of a weight."""

    weight: Tensor
    dim: int
    labels: Sequence[Label]


def of_fields(names: Iterable[str], width: int = 1, is_from_tables: bool = True) -> list[Label]:
    return [Label(frozenset([name]), at, is_from_tables) for name in names for at in range(width)]


def of_pairs(names: Iterable[str], width: int = 1) -> list[Label]:
    pairs = itertools.combinations(names, 2)
    return [Label(frozenset(pair), at) for pair in pairs for at in range(width)]


def of_no_field(count: int) -> list[Label]:
    return [Label(frozenset(), at) for at in range(count)]
