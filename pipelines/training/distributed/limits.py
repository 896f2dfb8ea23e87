"""Refuses, before anything is allocated, a plan that the ranks could not run."""

import math
from collections import Counter
from typing import TypedDict

import numpy as np
from torchrec.distributed.planner import Topology

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Train
from xdeepfm.model.network import Network
from xdeepfm.pipelines.training.memory import format_bytes, row_bytes, table_bytes, tower_bytes

USABLE = 0.85  # of a device's memory; activations need the rest
WIDEST = 2048  # shard that FBGEMM's CUDA kernels take
PLAN_HINT = "`xdeepfm plan` sizes a cluster, and suggests widths."
PLACE_BITS = 32  # in which they name a lookup and a row of the batch


class TablePlan(TypedDict):
    group: str
    table: str
    rows: int
    width: int
    sharding: str
    kernel: str
    shards: list[list[int]]  # each one's rank, rows and columns; empty for a data-parallel table


class TablesTooLargeError(UserError):
    """The tables do not fit, which more ranks or narrower tables may mend."""


def rank_bytes(topology: Topology) -> int:
    memory = topology.devices[0].storage
    return memory.hbm if topology.compute_device == "cuda" else memory.ddr


def table_room(network: Network, train: Train, topology: Topology) -> float:
    """Returns the bytes that each rank has for tables."""
    return max(0, rank_bytes(topology) * USABLE - tower_bytes(network, train))


def does_not_fit(network: Network, train: Train, topology: Topology) -> TablesTooLargeError:
    count, on_gpus = topology.world_size, topology.compute_device == "cuda"
    needed, usable = table_bytes(network, train).total(), table_room(network, train, topology)
    ranks = f"{count} {'GPU' if on_gpus else 'rank'}{' has' if count == 1 else 's have'}"
    uneven = ", but they do not divide evenly enough" if needed < count * usable else ""
    more, setting = ("GPUs", "host_cache") if on_gpus else ("machines", "sharding=row_wise")
    return TablesTooLargeError(
        f"It does not fit. The tables and their optimiser state take {format_bytes(needed)}, and "
        f"{ranks} {format_bytes(count * usable)} for them{uneven}. Add {more}, lower model.dim or "
        "a large table's features.NAME.dim, or set train.deep.optimizer=rowwise_adagrad, "
        f"train.average=0, train.table_dtype=float16 or train.{setting}. {PLAN_HINT}"
    )


def table_memory(tables: list[TablePlan], network: Network, train: Train, ranks: int) -> np.ndarray:
    """Returns the bytes of tables on each rank, under a described plan."""
    memory = np.zeros(ranks)
    for table in tables:
        group = network.groups[table["group"]]
        for rank, rows, width in table["shards"]:
            memory[rank] += rows * row_bytes(group, train, width).total
        if not table["shards"]:  # it is on every rank
            memory += table["rows"] * row_bytes(group, train).total
    return memory


def check(tables: list[TablePlan], network: Network, train: Train, topology: Topology) -> None:
    fullest = table_memory(tables, network, train, topology.world_size).max()
    if fullest * (train.host_cache or 1) > table_room(network, train, topology):
        raise does_not_fit(network, train, topology)
    if topology.compute_device == "cuda":
        _check_widths(tables)
        _check_batch(tables, network, train.batch_size, topology.world_size)


def _check_widths(tables: list[TablePlan]) -> None:
    for table in tables:
        width = max((width for _, _, width in table["shards"]), default=table["width"])
        if width > WIDEST:
            needed = math.ceil(table["width"] / WIDEST)
            raise UserError(
                f"The table of {table['table']} would be {width:,} wide on a GPU, and FBGEMM's "
                f"CUDA kernels take at most {WIDEST:,}. Lower model.dim, or set "
                f"train.sharding=column_wise on {needed} GPUs or more, with a table optimizer "
                "other than rowwise_adagrad."
            )


def _check_batch(tables: list[TablePlan], network: Network, batch_size: int, ranks: int) -> None:
    """Refuses too large a batch.

    A kernel has one group's tables of one sharding, and all ranks' rows.
    """
    share, lookups = math.ceil(batch_size / ranks), Counter[tuple[str, str, int]]()
    members = {name: group.tables() for name, group in network.groups.items()}
    for table in tables:
        count = len(network.groups[table["group"]].bags(members[table["group"]][table["table"]]))
        for rank in [rank for rank, _, _ in table["shards"]] or [0]:
            lookups[table["group"], table["sharding"], rank] += count
    for (_, sharding, _), count in lookups.items():
        rows, most = (
            share * (1 if sharding == "data_parallel" else ranks),
            2 ** (PLACE_BITS - count.bit_length()) - 1,
        )
        if rows > most:
            raise UserError(
                f"A GPU would make {count:,} lookups for each of {rows:,} rows, and with so many "
                f"FBGEMM's CUDA kernels take at most {most:,} rows. Lower train.batch_size."
            )
