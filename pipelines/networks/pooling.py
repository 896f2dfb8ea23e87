"""Looks up and pools a network's inputs for encoded rows, on one machine and without TorchRec."""

from collections.abc import Callable, Collection, Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from xdeepfm.model.fields import DENSE, Field, TableGroup
from xdeepfm.model.network import Network
from xdeepfm.pipelines.features.bags import Bags, Encoded, as_arrow, dense_values
from xdeepfm.pipelines.networks.build import group_bags

BATCH_VALUES = 2**21  # of pooled vectors
BATCH_ROWS = 4096
FEW_IDS = 200  # up to which NumPy sums them sooner than torch starts to
Tables = Mapping[
    str, Callable[[np.ndarray], np.ndarray]
]  # by group: the float32 rows at some places


def first_rows(group: TableGroup) -> dict[str, int]:
    """Returns where each field's table starts. A group's tables are stored end to end."""
    found: dict[str, int] = {}
    start = 0
    for members in group.tables().values():
        found |= {member.name: start for member in members}
        start += members[0].rows
    return found


def table_places(rows: Encoded, group: TableGroup) -> np.ndarray:
    """Returns the positions, among the group's table rows, that these rows look up."""
    bags = group_bags(rows, group)
    return bags.ids + _FieldBags(group, group.fields).starts.repeat(bags.lengths.sum(1))


class _Gathered:
    def __init__(self, bags: Bags) -> None:
        self.ids, self.weights, self.sizes = bags.ids, bags.weights, bags.lengths.sum(1)
        self.lengths = bags.lengths.ravel()
        self.starts, self.filled = self.lengths.cumsum() - self.lengths, self.lengths > 0

    def sums(self, vectors: np.ndarray) -> np.ndarray:
        """Returns each bag's weighted sum of its ids' vectors."""
        if len(vectors) > FEW_IDS:
            return torch.embedding_bag(
                torch.from_numpy(vectors),
                torch.arange(len(vectors)),
                torch.from_numpy(self.starts),
                per_sample_weights=torch.from_numpy(self.weights),
            )[0].numpy()
        sums = np.zeros((len(self.lengths), vectors.shape[1]), np.float32)
        sums[self.filled] = np.add.reduceat(
            vectors * self.weights[:, None], self.starts[self.filled]
        )
        return sums


Gathered = dict[tuple[str, ...], _Gathered]


class _FieldBags:
    """Pools the bags of some of a group's fields."""

    def __init__(self, group: TableGroup, fields: list[Field]) -> None:
        self.group, self.fields = group, fields
        own, starts = group.bags(fields), first_rows(group)
        self.places = [at for at, name in enumerate(group.bags()) if name in own]
        self.starts = np.array([starts[member.name] for member in own.values()], np.int64)
        # Groups mostly look up the same bags, which are then gathered once.
        self.key = tuple(own)

    def pool(
        self, rows: Encoded, table: Callable[[np.ndarray], np.ndarray], seen: Gathered
    ) -> np.ndarray:
        """Returns the pooled vectors as (bags, B, width)."""
        if self.key not in seen:
            seen[self.key] = _Gathered(group_bags(rows, self.group, self.fields))
        bags = seen[self.key]
        vectors = table(bags.ids + self.starts.repeat(bags.sizes))
        return bags.sums(vectors).reshape(len(self.starts), len(rows), self.group.width)


class Pooling:
    """Makes a network's inputs.

    The fields in `shared` come from a context of one row, looked up once.
    """

    def __init__(self, network: Network, tables: Tables, shared: Collection[str] = ()) -> None:
        self.tables = tables
        self._bags = {
            name: (
                _FieldBags(group, [each for each in group.fields if each.name not in shared]),
                _FieldBags(group, [each for each in group.fields if each.name in shared]),
            )
            for name, group in network.groups.items()
        }
        widths = network.input_layout().dense_widths
        self._own_widths = {name: size for name, size in widths.items() if name not in shared}
        self._shared_widths = {name: size for name, size in widths.items() if name in shared}
        self._is_shared_value = np.repeat([n in shared for n in widths], list(widths.values()))
        width = sum(group.width * len(group.bags()) for group in network.groups.values())
        self._batch_rows = max(1, min(BATCH_ROWS, BATCH_VALUES // max(1, width)))

    def batches(self, rows: Encoded, context: Encoded | None = None) -> Iterator[dict[str, Tensor]]:
        step = self._batch_rows
        if 0 < len(rows) <= step:
            yield self._inputs(rows, context)
        else:
            whole = as_arrow(rows)
            for start in range(0, len(rows), step):
                yield self._inputs(whole.slice(start, step), context)

    def _inputs(self, rows: Encoded, context: Encoded | None) -> dict[str, Tensor]:
        inputs = {DENSE: torch.from_numpy(self._dense(rows, context))}
        seen: Gathered = {}
        for name, (own, shared) in self._bags.items():
            table = self.tables[name]
            if shared.fields:
                shape = len(own.places) + len(shared.places), len(rows), own.group.width
                pooled = np.empty(shape, np.float32)
                pooled[shared.places] = shared.pool(context, table, seen)
                if own.fields:
                    pooled[own.places] = own.pool(rows, table, seen)
            else:
                pooled = own.pool(rows, table, seen)
            inputs[name] = torch.from_numpy(pooled.transpose(1, 0, 2))
        return inputs

    def _dense(self, rows: Encoded, context: Encoded | None) -> np.ndarray:
        own = dense_values(rows, self._own_widths)
        if not self._shared_widths:
            return own
        values = np.empty((len(rows), len(self._is_shared_value)), np.float32)
        values[:, ~self._is_shared_value] = own
        values[:, self._is_shared_value] = dense_values(context, self._shared_widths)
        return values
