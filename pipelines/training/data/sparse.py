"""Sends a batch's ids to the device in as few bytes as will do."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from xdeepfm.model.fields import InputLayout
from xdeepfm.pipelines.features.bags import IDS, WEIGHTS, places_of
from xdeepfm.pipelines.networks.build import bag_names
from xdeepfm.pipelines.training.data.blocks import Rows


class MostlyOnes(NamedTuple):
    """Holds a vector of which only some spans are stored. The others are all ones."""

    stored: Tensor
    spans: list[tuple[bool, int]]  # whether each span is stored, and its size

    @classmethod
    def of(cls, stored: Tensor, is_stored: Sequence[bool], sizes: Sequence[int]) -> "MostlyOnes":
        runs = itertools.groupby(zip(is_stored, sizes, strict=True), lambda span: span[0])
        return cls(stored, [(kind, sum(size for _, size in run)) for kind, run in runs])

    def to(self, device: torch.device, non_blocking: bool) -> Tensor:
        """Sends the stored spans, and returns the whole vector."""
        stored = self.stored.to(device, non_blocking=non_blocking)
        gaps = [size for is_stored, size in self.spans if not is_stored]
        if not gaps:
            return stored
        ones = stored.new_ones(max(gaps))
        if len(self.spans) == 1:
            return ones
        parts = iter(stored.split([size for is_stored, size in self.spans if is_stored]))
        return torch.cat([next(parts) if kept else ones[:size] for kept, size in self.spans])


@dataclass
class CompactBags:
    """Holds each bag's 32-bit ids, with weights and lengths only for the bags that have any."""

    keys: list[str]
    ids: Tensor
    weights: MostlyOnes
    lengths: MostlyOnes
    counts: list[int]  # of each lookup's ids
    rows: int

    @classmethod
    def of(cls, rows: Rows, layout: InputLayout, pinned: bool) -> "CompactBags":
        """Copies the rows once, into memory from which a GPU can read if `pinned`."""
        id_columns = tuple(f"{IDS}:{name}" for name in layout.bags)
        weight_columns = [f"{WEIGHTS}:{name}" for name in layout.bags]
        has_weights = [column in rows.types.dtypes for column in weight_columns]
        has_lengths = [column in rows.types.lists for column in id_columns]
        counts = rows.count_values(id_columns)
        id_count, length_count = sum(counts), sum(has_lengths) * rows.count

        # Each place of a history is a lookup of its own, with one id or none.
        histories = rows.columns([f"{IDS}:{name}" for name in layout.sequences])
        places = [places_of(histories, name, length) for name, length in layout.sequences.items()]
        for history in places:
            counts += history.lengths.sum(1).tolist()
            has_weights += [False] * len(history.lengths)
            has_lengths += [True] * len(history.lengths)

        def empty(size: int, dtype: torch.dtype) -> Tensor:
            return torch.empty(size, dtype=dtype, pin_memory=pinned)

        ids = empty(sum(counts), torch.int32)
        weights = empty(sum(itertools.compress(counts, has_weights)), torch.float32)
        lengths = empty(sum(has_lengths) * rows.count, torch.int32)
        id_array, length_array = ids.numpy(), lengths.numpy()
        rows.copy_values(id_columns, id_array[:id_count])
        rows.copy_values(tuple(itertools.compress(weight_columns, has_weights)), weights.numpy())
        lists = tuple(itertools.compress(id_columns, has_lengths))
        rows.copy_lengths(lists, length_array[:length_count])
        for history in places:
            id_array[id_count : id_count + history.ids.size] = history.ids
            length_array[length_count : length_count + history.lengths.size] = history.lengths.flat
            id_count += history.ids.size
            length_count += history.lengths.size

        return cls(
            bag_names(layout),
            ids,
            MostlyOnes.of(weights, has_weights, counts),
            MostlyOnes.of(lengths, has_lengths, [rows.count] * len(counts)),
            counts,
            rows.count,
        )

    @property
    def nbytes(self) -> int:
        return self.ids.nbytes + self.weights.stored.nbytes + self.lengths.stored.nbytes

    def to(self, device: torch.device, non_blocking: bool) -> KeyedJaggedTensor:
        return KeyedJaggedTensor(
            keys=self.keys,
            values=self.ids.to(device, non_blocking=non_blocking),
            weights=self.weights.to(device, non_blocking),
            lengths=self.lengths.to(device, non_blocking),
            stride=self.rows,
            length_per_key=self.counts,
        )
