"""A cross feature hashes every combination of other features' values."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from xdeepfm.configs.checks import require, require_features
from xdeepfm.pipelines.features import hashing
from xdeepfm.pipelines.features.bags import IDS, WEIGHTS, Bag, Column
from xdeepfm.pipelines.features.kinds.base import (
    MAX_VALUES,
    Ids,
    Kind,
    Learned,
    ModelInputs,
    Parsed,
    hashed_ids,
)
from xdeepfm.pipelines.readers.records import Problems

DEFAULT_BUCKETS = 100_000


class Cross(Kind):
    options = frozenset({"of", "hash_buckets"})
    tree_input = "member"

    def check(self, name: str) -> None:
        parts, key = self.parts(name), f"features.{name}.of"
        require(len(parts) >= 2, f"{key} must name two or more features.")
        require_features(parts, key, self.features)
        nested = any(self.kinds[part] is self for part in parts)
        require(not nested, f"{key} names a cross. List that cross's own features instead.")
        for part in parts:
            kind = self.features[part].kind
            require(self.kinds[part].can_be_crossed, f"{key} names {part!r}, which is a {kind}.")

    def raw_column(self, name: str) -> None:
        return None

    def parts(self, name: str) -> list[str]:
        return self.features[name].of or []

    def stored_columns(self, name: str) -> list[str]:
        return [IDS, WEIGHTS] if self.is_multi_valued(name) else [IDS]

    def model_inputs(self, name: str) -> ModelInputs:
        return ModelInputs(linear_only=True)

    def is_multi_valued(self, name: str) -> bool:
        return any(self.kinds[part].is_multi_valued(part) for part in self.parts(name))

    def hash_buckets(self, name: str) -> int:
        return self.features[name].hash_buckets or DEFAULT_BUCKETS

    def check_rows(self, name: str, parsed: Mapping[str, Parsed], problems: Problems) -> None:
        lengths = [each for part in self.parts(name) if (each := parsed[part].lengths) is not None]
        if lengths:
            problems.add(
                np.flatnonzero(np.prod(lengths, 0, float) > MAX_VALUES),
                f"the cross {name!r} has over {MAX_VALUES:,} values, which is the limit",
            )

    def encode(
        self, names: Sequence[str], parsed: Mapping[str, Parsed], learned: Learned, ids: Ids
    ) -> dict[str, Column]:
        @functools.cache  # a feature is often in several crosses
        def hashes(part: str) -> Bag:
            return self.kinds[part].cross_hashes(part, parsed, learned)

        columns: dict[str, Column] = {}
        for name in names:
            crossed = functools.reduce(_pairs, map(hashes, self.parts(name)))
            buckets = hashed_ids(crossed.ids, self.hash_buckets(name))
            columns |= Bag(buckets, crossed.lengths, crossed.weights).columns(name)
        return columns


def _pairs(left: Bag, right: Bag) -> Bag:
    """Hashes every pair from two bags of hashes, and multiplies their weights."""
    if left.lengths is None and right.lengths is None:
        return Bag(hashing.combine(left.ids, right.ids))
    left_lengths, right_lengths = _lengths(left), _lengths(right)
    lengths = left_lengths * right_lengths
    lengths[lengths > MAX_VALUES] = 0  # these rows are rejected
    rows = np.repeat(np.arange(len(lengths)), lengths)
    i, j = np.divmod(np.arange(len(rows)) - _starts(lengths)[rows], right_lengths[rows])
    i, j = i + _starts(left_lengths)[rows], j + _starts(right_lengths)[rows]
    weights = np.ones(len(rows))
    for bag, at in ((left, i), (right, j)):
        if bag.weights is not None:
            weights *= bag.weights[at]
    return Bag(hashing.combine(left.ids[i], right.ids[j]), lengths, weights)


def _lengths(bag: Bag) -> np.ndarray:
    return np.ones(len(bag.ids), np.int64) if bag.lengths is None else bag.lengths.astype(np.int64)


def _starts(lengths: np.ndarray) -> np.ndarray:
    return np.cumsum(lengths) - lengths
