"""Looks up and pools a network's inputs for encoded rows, on one machine and without TorchRec."""

import ctypes
from collections.abc import Callable, Collection, Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from xdeepfm.model.fields import DENSE, Field, TableGroup
from xdeepfm.model.native import build
from xdeepfm.model.network import Network
from xdeepfm.pipelines.features.bags import Bags, Encoded, GatheredRows, as_arrow, dense_values
from xdeepfm.pipelines.networks.build import group_bags

BATCH_VALUES = 2**21  # of pooled vectors
BATCH_ROWS = 4096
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


Gathered = dict[tuple[str, ...], tuple[Bags, np.ndarray]]  # with each bag's number of ids


class _FieldBags:
    """Pools the bags of some of a group's fields."""

    def __init__(self, group: TableGroup, fields: list[Field]) -> None:
        self.group, self.fields = group, fields
        own, starts = group.bags(fields), first_rows(group)
        self.places = np.array(
            [at for at, name in enumerate(group.bags()) if name in own], np.int64
        )
        self.starts = np.array([starts[member.name] for member in own.values()], np.int64)
        # Groups mostly look up the same bags, which are then gathered once.
        self.key = tuple(own)

    def pool(
        self,
        rows: Encoded,
        table: Callable[[np.ndarray], np.ndarray],
        seen: Gathered,
        out: np.ndarray,
    ) -> None:
        """Writes each bag's weighted sum to its place in `out`, which is (B, all bags, width)."""
        if self.key in seen:
            bags, sizes = seen[self.key]
        elif isinstance(rows, GatheredRows) and rows.fields.names == self.key:
            bags, sizes = rows.bags, rows.sizes
        else:
            bags = group_bags(rows, self.group, self.fields)
            _, sizes = seen[self.key] = bags, bags.lengths.sum(1)
        vectors = table(bags.ids + self.starts.repeat(sizes))
        if kernel := _pooling_kernel():
            arrays = map(build.address, (vectors, bags.weights, bags.lengths, self.places))
            kernel(*arrays, len(self.places), *out.shape, build.address(out))
            return
        lengths = torch.from_numpy(bags.lengths).flatten()
        sums, *_ = torch.embedding_bag(
            torch.from_numpy(vectors),
            torch.arange(len(vectors)),
            lengths.cumsum(0) - lengths,
            per_sample_weights=torch.from_numpy(bags.weights),
        )
        out[:, self.places] = sums.view(len(self.places), len(out), -1).transpose(0, 1).numpy()


def _pooling_kernel() -> Callable[..., int] | None:
    pointer, number = ctypes.c_void_p, ctypes.c_long
    return build.holding_gil("lookup", "pool", *[pointer] * 4, *[number] * 4, pointer)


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
            shape = len(rows), len(own.places) + len(shared.places), own.group.width
            pooled = np.empty(shape, np.float32)
            if shared.fields:
                shared.pool(context, self.tables[name], seen, pooled[:1])
                pooled[1:] = pooled[0]
            if own.fields:
                own.pool(rows, self.tables[name], seen, pooled)
            inputs[name] = torch.from_numpy(pooled)
        return inputs

    def _dense(self, rows: Encoded, context: Encoded | None) -> np.ndarray:
        own = dense_values(rows, self._own_widths)
        if not self._shared_widths:
            return own
        values = np.empty((len(rows), len(self._is_shared_value)), np.float32)
        values[:, ~self._is_shared_value] = own
        values[:, self._is_shared_value] = dense_values(context, self._shared_widths)
        return values
