"""Keeps each group's training rows together in a shard, for `train.ranking_loss`."""

from dataclasses import dataclass, field

import numpy as np

from xdeepfm.pipelines.artifacts.dataset import MAX_GROUP_ROWS
from xdeepfm.pipelines.features import hashing
from xdeepfm.pipelines.preprocess.parsed_rows import ParsedRows
from xdeepfm.pipelines.sources.raw_rows import TRAIN, LabelledRows

COUNTED_GROUPS = 2**15
PART_ROWS = 32  # of a large group, on average. A batch of a few long parts gives a noisy gradient


@dataclass
class GroupSizes:
    """Counts the training rows of the largest groups, in a Misra-Gries summary of bounded size.

    A count is never too high, and is too low by at most the rows divided by `COUNTED_GROUPS`.
    """

    groups: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))  # sorted
    sizes: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))

    @classmethod
    def of(cls, rows: LabelledRows) -> "GroupSizes":
        return cls(*np.unique(rows.columns["group"][_is_grouped(rows)], return_counts=True))

    def add(self, other: "GroupSizes") -> None:
        if not len(other.groups):
            return
        groups, places = np.unique(np.append(self.groups, other.groups), return_inverse=True)
        sizes = np.bincount(places, np.append(self.sizes, other.sizes)).astype(np.int64)
        if len(sizes) > COUNTED_GROUPS:
            sizes -= np.sort(sizes)[-COUNTED_GROUPS - 1]
        self.groups, self.sizes = groups[sizes > 0], sizes[sizes > 0]

    def shuffle_keys(self, rows: ParsedRows) -> np.ndarray:
        """Returns the hashes that choose the rows' shards and places. A group's rows share one.

        A large group is dealt at random into parts, so that it fills neither a batch nor a shard.
        """
        groups, own = rows.columns["group"], rows.columns["shuffle"]
        parts = np.ones(len(groups), np.uint64)
        if len(self.groups):
            at = np.searchsorted(self.groups, groups) % len(self.groups)
            is_large = (self.groups[at] == groups) & (self.sizes[at] > MAX_GROUP_ROWS)
            parts[is_large] = self.sizes[at[is_large]] // PART_ROWS
        return np.where(_is_grouped(rows), hashing.combine(groups, own % parts), own)


def _is_grouped(rows: LabelledRows | ParsedRows) -> np.ndarray:
    return (rows.split == TRAIN) & (rows.columns["group"] != 0)
