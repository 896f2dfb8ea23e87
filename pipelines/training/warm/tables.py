"""The tables in a warm start.

A new value was unknown until now, so its row starts as the unknown row, and no prediction moves. So
does a row that eviction has freed. Only one that has a pretrained vector starts as that. A new
table starts at zero, unless a gain holds its field at zero.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from xdeepfm.configs.schema import Config
from xdeepfm.model.fields import TableGroup
from xdeepfm.model.network import Network
from xdeepfm.pipelines.artifacts.dataset import StoredDataset
from xdeepfm.pipelines.artifacts.dataset_files import read_freed, read_vectors
from xdeepfm.pipelines.artifacts.tensors import Part, Parts, TensorReader
from xdeepfm.pipelines.features.bags import UNKNOWN
from xdeepfm.pipelines.training.optim import initial


@dataclass
class TableCarrier:
    network: Network
    earlier: Network
    reader: TensorReader
    dataset: StoredDataset
    config: Config

    def carry(self, parts: Parts) -> None:
        wanted, loaded = [], []
        for path, part in parts:
            owner, state = path.rsplit("/", 1)
            _, group, table = owner.split("/", 2)
            if state == "last_step":
                continue
            if f"{owner}/weight" not in self.reader:
                if state == "weight":
                    self._start_new_table(path, part, group, table)
                continue
            is_weight = state in ("weight", "average")
            source = self.reader.exported(owner) if is_weight else path
            if state == "weight" and self._has_other_columns(group):
                initial.randomise(path, part, self.config.train.deep.init, self.config.seed)
            first_row = torch.zeros_like(part.tensor[:1])  # the state of a new row is zero
            unknown = Part(first_row, (UNKNOWN, part.offsets[1]), part.size)
            for each in (part, unknown) if is_weight else (part,):
                wanted += [(source, file_split) for file_split in self._pieces(each, group, table)]
            loaded.append((path, part, table, self.reader.rows(source), first_row))
        self.reader.load(wanted)

        freed: dict[str, np.ndarray] = {}
        for path, part, table, rows, first_row in loaded:
            if table not in freed:
                freed = {table: self._freed(table)}
            places = freed[table] - part.offsets[0]
            places = places[(places >= 0) & (places < len(part.tensor))]
            part.tensor[max(0, rows - part.offsets[0]) :] = first_row
            part.tensor[torch.from_numpy(places).long()] = first_row
            if path == f"tables/deep/{table}/weight":
                initial.copy_vectors(table, part, self._new_vectors(table, rows, freed[table]))

    def _start_new_table(self, path: str, part: Part, group: str, table: str) -> None:
        if group == "deep" and all(m.has_gain for m in self.network.groups[group].tables()[table]):
            initial.randomise(path, part, self.config.train.deep.init, self.config.seed)
            initial.copy_vectors(table, part, read_vectors(self.dataset, table))

    def _freed(self, table: str) -> np.ndarray:
        path = self.dataset.freed.get(self.dataset.fields[table].table)
        return read_freed(self.dataset.url_of(path)) if path else np.zeros(0, np.int32)

    def _new_vectors(
        self, table: str, rows: int, freed: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for ids, vectors in read_vectors(self.dataset, table):
            is_new = (ids >= rows) | np.isin(ids, freed)
            yield ids[is_new], vectors[is_new]

    def _has_other_columns(self, group: str) -> bool:
        own, old = self.network.groups[group], self.earlier.groups[group]
        return own.is_field_aware and _others(own, "") != _others(old, "")

    def _pieces(self, part: Part, group: str, table: str) -> Iterator[Part]:
        """Its columns, placed as the parent has them."""
        is_per_row = part.size[1] != self.network.groups[group].width
        if is_per_row or not self._has_other_columns(group):
            yield part
            return
        (row, column), dim = part.offsets, self.network.dim
        old = _others(self.earlier.groups[group], table)
        for at, other in enumerate(_others(self.network.groups[group], table)):
            start, stop = max(at * dim, column), min((at + 1) * dim, column + part.tensor.shape[1])
            if other in old and start < stop:
                offsets = row, start + (old.index(other) - at) * dim
                yield Part(part.tensor[:, start - column : stop - column], offsets, part.size)


def _others(group: TableGroup, table: str) -> list[str]:
    return [member.name for member in group.fields if member.name != table]
