"""Decides where each table lives.

TorchRec's planner chooses, except where the config pins a table.
"""

import itertools
import math
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torchrec.distributed import sharding_plan as pins
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.fbgemm_qcomm_codec import (
    CommType,
    QCommsConfig,
    get_qcomm_codecs_registry,
)
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.planner.types import PlannerError, Proposer, ShardingOption
from torchrec.distributed.types import EmbeddingModuleShardingPlan, ShardingPlan
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward
from torchrec.optim.rowwise_adagrad import RowWiseAdagrad

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Train
from xdeepfm.model.fields import Field, TableGroup
from xdeepfm.model.network import Network
from xdeepfm.pipelines.runtime.memory import host_bytes
from xdeepfm.pipelines.training.distributed import limits
from xdeepfm.pipelines.training.distributed.ranks import Ranks
from xdeepfm.pipelines.training.distributed.training_model import TrainingModel
from xdeepfm.pipelines.training.memory import row_bytes, tower_bytes
from xdeepfm.pipelines.training.optim.tables import padding_scale, table_settings

LARGE = 0.05  # of a GPU's memory
BLOCK = 4  # fused kernels take only widths that are multiples of this
# The plan may not change what is learned, so FTRL is AdaGrad's fused step plus a correction.
_FUSED = {
    "adagrad": torch.optim.Adagrad,
    "ftrl": torch.optim.Adagrad,
    "rowwise_adagrad": RowWiseAdagrad,
    "sgd": torch.optim.SGD,
    "adam": torch.optim.SGD,  # which only finds the gradient: see optim/tables.py
}
Options = list[ShardingOption]
COUNTS = 7  # of tables to cut, from one to all


def _pinned(members: list[Field], train: Train) -> str:
    return train.table_sharding.get(members[0].table, train.sharding)


def _column_shards(width: int, ranks: int) -> tuple[int, int]:
    """Returns how many equal shards a width is cut into, and how wide each is."""
    each = BLOCK * math.ceil(width / BLOCK / ranks)
    return math.ceil(width / each), each


def padded_width(group: TableGroup, train: Train, ranks: int) -> int:
    by_column = any(_pinned(members, train) == "column_wise" for members in group.tables().values())
    return math.prod(_column_shards(group.width, ranks if by_column else 1))


def build_model(network: Network, train: Train, ranks: int) -> TrainingModel:
    padded = {name: padded_width(group, train, ranks) for name, group in network.groups.items()}
    model = TrainingModel(network, padded, float16=train.table_dtype == "float16")
    for name, group in network.groups.items():
        settings = table_settings(train, group)
        eps = settings.eps * padding_scale(settings, group.width, model.towers.padded[name])
        options = {"lr": settings.lr}
        if settings.optimizer not in ("sgd", "adam"):
            options["eps"] = eps
        apply_optimizer_in_backward(
            _FUSED[settings.optimizer], model.tables[name].parameters(), options
        )
    return model


def make_sharder(train: Train) -> EmbeddingBagCollectionSharder:
    precision = {"float16": CommType.FP16, "bfloat16": CommType.BF16}.get(train.communication)
    # Gradients of a mean loss underflow float16, so they travel with float32's range.
    codecs = precision and get_qcomm_codecs_registry(QCommsConfig(precision, CommType.BF16))
    cache = {"cache_load_factor": train.host_cache} if train.host_cache else None
    return EmbeddingBagCollectionSharder(fused_params=cache, qcomm_codecs_registry=codecs)


def _seen_by_planner(network: Network, train: Train) -> float:
    """Returns the share of a row's bytes that the planner counts: weights and AdaGrad's state."""
    sizes = [row_bytes(group, train) for group in network.groups.values()]
    return min(size.fused / size.total for size in sizes)


def _can_cut(rows: int, parts: int) -> bool:
    """Says whether each part would get rows.

    TorchRec leaves the last parts of a small table empty.
    """
    return parts > 1 and math.ceil(rows / parts) * (parts - 1) < rows


def _plannable(rows: int, width: int, train: Train, topology: Topology) -> list[str]:
    """Returns the sharding types that the planner may choose for a table.

    The CPU planner refuses the row-wise types, though they run. Column-wise sharding needs padding.
    """
    kinds, ranks, per_node = ["table_wise"], topology.world_size, topology.local_world_size
    if topology.compute_device == "cuda":
        # Each holder of a table's rows answers for the whole batch, so few tables repay a cut over
        # several nodes. And the planner takes its time over each shard of each choice.
        is_large = 4 * rows * width > LARGE * limits.rank_bytes(topology)
        if _can_cut(rows, ranks) and (is_large or per_node == ranks):
            kinds.append("row_wise")
        if _can_cut(rows, per_node) and per_node < ranks:
            kinds.append("table_row_wise")
    if ranks > 1 and train.table_dtype == "float32" and not train.host_cache:
        kinds.append("data_parallel")
    return kinds


def _pin(kind: str, width: int, ranks: int, turn: int) -> Any:
    """Places a table by hand. One that is too narrow to be cut by column goes whole to one rank."""
    shards, _ = _column_shards(width, ranks)
    if kind == "data_parallel":
        return pins.data_parallel()
    if kind == "row_wise":
        return pins.row_wise()
    if kind == "column_wise" and shards > 1:
        return pins.column_wise(ranks=[(turn + shard) % ranks for shard in range(shards)])
    return pins.table_wise(rank=turn % ranks)


def topology_of(ranks: Ranks) -> Topology:
    local = int(os.environ["LOCAL_WORLD_SIZE"])
    memory = {"ddr_cap": host_bytes() // local}
    if ranks.device.type == "cuda":
        memory["hbm_cap"] = torch.cuda.get_device_properties(ranks.device).total_memory
    return Topology(
        world_size=ranks.size, local_world_size=local, compute_device=ranks.device.type, **memory
    )


def bag_sizes(group: TableGroup, members: list[Field], lengths: Mapping[str, float]) -> list[float]:
    """Returns the mean number of ids in each of a table's bags. `lengths` has each field's mean."""
    return [
        lengths.get(member.name, 1) / (member.sequence if group.attends(member) else 1)
        for member in group.bags(members).values()
    ]


def make_plan(
    model: TrainingModel, train: Train, lengths: Mapping[str, float], topology: Topology
) -> ShardingPlan:
    network, ranks = model.towers.network, topology.world_size
    constraints, pinned = {}, {}
    for name, group in network.groups.items():
        for number, members in enumerate(group.tables().values()):
            kind, table = _pinned(members, train), f"{name}_{number}"
            plannable = _plannable(members[0].rows, group.width, train, topology)
            if kind == "row_wise" and not _can_cut(members[0].rows, ranks):
                kind = "table_wise"
            elif kind == "row_wise" and topology.compute_device == "cuda":
                plannable = [kind]
            constraints[table] = ParameterConstraints(
                sharding_types=[kind] if kind in plannable else plannable,
                compute_kernels=["fused_uvm_caching"] if train.host_cache else ["fused", "dense"],
                pooling_factors=[max(size, 0.01) for size in bag_sizes(group, members, lengths)],
                is_weighted=True,
            )
            if kind != "auto" and kind not in plannable:
                if train.host_cache:
                    raise UserError(f"train.host_cache cannot be used with {kind} sharding.")
                pinned[table] = _pin(kind, group.width, ranks, number)

    sharder = make_sharder(train)
    plan = _planned(model, sharder, constraints, set(pinned), train, topology)
    for name, tables in model.tables.items():
        for table, weight in sharder.shardable_parameters(tables).items():
            if table in pinned:
                placed = pinned[table](
                    weight, topology.local_world_size, ranks, topology.compute_device, sharder
                )
                plan.plan.setdefault(f"tables.{name}", EmbeddingModuleShardingPlan())[table] = (
                    placed
                )
    limits.check(describe_plan(model, plan), network, train, topology)
    return plan


def _planned(
    model: TrainingModel,
    sharder: EmbeddingBagCollectionSharder,
    constraints: dict[str, ParameterConstraints],
    left_out: set[str],
    train: Train,
    topology: Topology,
) -> ShardingPlan:
    network = model.towers.network
    usable = limits.USABLE - tower_bytes(network, train) / limits.rank_bytes(topology)
    planner = EmbeddingShardingPlanner(
        topology,
        batch_size=math.ceil(train.batch_size / topology.world_size),
        constraints=constraints,
        storage_reservation=FixedPercentageStorageReservation(
            1 - max(0, usable) * _seen_by_planner(network, train)
        ),
        proposer=FewProposals(left_out),
        stats=[],
    )
    # The planner refuses a plan that has none of a group's tables, so it is not shown such groups.
    groups = {
        name: tables
        for name, tables in model.tables.items()
        if sharder.shardable_parameters(tables).keys() - left_out
    }
    if not groups:
        return ShardingPlan({})
    try:
        return planner.plan(nn.ModuleDict({"tables": nn.ModuleDict(groups)}), [sharder])
    except PlannerError:
        raise limits.does_not_fit(network, train, topology) from None


def describe_plan(model: TrainingModel, plan: ShardingPlan) -> list[limits.TablePlan]:
    """Lists each table's sharding, and each shard's rank, rows and columns."""
    described: list[limits.TablePlan] = []
    for name, group in model.towers.network.groups.items():
        for number, (table, members) in enumerate(group.tables().items()):
            placed = plan.plan[f"tables.{name}"][f"{name}_{number}"]
            shards = placed.sharding_spec.shards if placed.sharding_spec else []
            described.append({
                "group": name, "table": table, "rows": members[0].rows, "width": group.width,
                "sharding": placed.sharding_type, "kernel": placed.compute_kernel,
                "shards": [[shard.placement.rank(), *shard.shard_sizes] for shard in shards],
            })  # fmt: skip
    return described


def _total_time(option: ShardingOption) -> float:
    return sum(shard.perf.total for shard in option.shards)


def _longest_time(option: ShardingOption) -> float:
    return max(shard.perf.total for shard in option.shards)


def _whole_first(option: ShardingOption) -> tuple[bool, float]:
    return option.sharding_type != "table_wise", _total_time(option)


def _proposals(tables: list[Options]) -> Iterator[Options]:
    """Yields plans in which the largest few tables are cut by row, and the rest follow a rule."""
    tables = sorted(tables, key=lambda options: -options[0].tensor.numel())
    counts = sorted({0, *np.geomspace(1, len(tables), COUNTS).round().astype(int).tolist()})
    rules: list[Callable[[ShardingOption], Any]] = [_total_time, _longest_time, _whole_first]
    for rule, cut in itertools.product(rules, ("table_row_wise", "row_wise")):
        usual = [min(options, key=rule) for options in tables]
        for count in counts:
            first = [
                next((option for option in options if option.sharding_type == cut), otherwise)
                for options, otherwise in zip(tables[:count], usual, strict=False)
            ]
            yield first + usual[count:]


class FewProposals(Proposer):  # type: ignore[misc]
    """Proposes a few dozen plans, however many tables there are.

    TorchRec's own proposers offer several for each table, so their time grows with the square of
    the number of tables.
    """

    def __init__(self, left_out: set[str]) -> None:
        self.left_out = left_out  # tables that are placed by hand

    def load(self, search_space: Options, enumerator: Any = None) -> None:
        tables: dict[str, Options] = {}
        for option in search_space:
            if option.name not in self.left_out:
                tables.setdefault(option.fqn, []).append(option)
        self._coming = _proposals(list(tables.values()))

    def propose(self) -> Options | None:
        return next(self._coming, None)

    def feedback(self, *outcome: Any, **details: Any) -> None:
        """No proposal depends on how the earlier ones fared."""
