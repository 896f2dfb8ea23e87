"""Places a config's tables on a described cluster, and estimates their memory and traffic."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from torchrec.distributed.planner import Topology

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import MAX_ROWS, Config, Feature, Train
from xdeepfm.model.network import Network
from xdeepfm.pipelines.artifacts.dataset import FieldInfo
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.networks.build import build_network, task_specs, with_widths
from xdeepfm.pipelines.runtime.tables import text_table
from xdeepfm.pipelines.training import memory
from xdeepfm.pipelines.training.distributed import limits, sharding
from xdeepfm.pipelines.training.distributed.limits import TablePlan, TablesTooLargeError
from xdeepfm.pipelines.training.memory import format_bytes, tower_bytes

MAX_RANKS = 4096
LISTED = 12  # tables
SHRINK = 0.9  # the factor on the budget for widths, each time that the planner refuses them


@dataclass(frozen=True)
class Cluster:
    ranks: int
    per_node: int
    gpu_bytes: float | None  # None if the ranks are on CPUs
    host_bytes: float  # of a node

    def topology(self) -> Topology:
        per_node = min(self.per_node, self.ranks)
        if self.ranks % per_node:
            raise UserError(
                f"{self.ranks} ranks do not fill nodes of {per_node}. Set --ranks-per-node."
            )
        return Topology(
            world_size=self.ranks,
            local_world_size=per_node,
            compute_device="cuda" if self.gpu_bytes else "cpu",
            hbm_cap=int(self.gpu_bytes) if self.gpu_bytes else None,
            ddr_cap=int(self.host_bytes / per_node),
        )

    def with_at_least(self, ranks: float) -> "Cluster":
        """Returns the smallest such cluster with that many ranks, in one node or in full ones."""
        unit = self.per_node if ranks > self.per_node else 1
        return replace(self, ranks=unit * math.ceil(ranks / unit))


@dataclass(frozen=True)
class Placement:
    cluster: Cluster
    network: Network
    tables: list[TablePlan]
    table_bytes: np.ndarray  # by rank, with their optimiser state
    traffic: dict[str, float]  # the bytes that a rank sends in a step, by purpose


@dataclass(frozen=True)
class SizedModel:
    """A config's model, with a number of rows for each table."""

    config: Config
    features: dict[str, Feature]
    fields: dict[str, FieldInfo]

    @classmethod
    def largest(cls, config: Config) -> "SizedModel":
        """Gives each table the most rows that the config allows."""
        fields = {}
        for name, kind in Encoder(config.features).kinds.items():
            table = kind.table(name)
            values = min(kind.most_values, vocabulary_limits(config, table)[1])
            if kind.has_vocabulary(name) and values == MAX_ROWS:
                raise UserError(
                    f"The size of {table}'s table is not known. Run `xdeepfm preprocess` first, on "
                    f"a sample of the log if it is large, or set features.{table}.max_size."
                )
            size = kind.table_rows(name, kind.largest_fit(name), values)
            fields[name] = FieldInfo(table, size, None, kind.longest_bag(name), {}, {}, None)
        return cls(config, config.features, fields)

    def network(self) -> Network:
        tasks = task_specs(self.config, {})
        return build_network(self.config.model, self.features, self.fields, tasks=tasks)

    def place(self, cluster: Cluster) -> Placement:
        """Makes the plan that training would make, or raises the error that it would raise."""
        train, topology = self.config.train, cluster.topology()
        network = self._fitting_network(topology)
        lengths = {name: info.values_per_row for name, info in self.fields.items()}
        model = sharding.build_model(network, train, cluster.ranks)
        tables = sharding.describe_plan(model, sharding.make_plan(model, train, lengths, topology))
        held = limits.table_memory(tables, network, train, cluster.ranks)
        traffic = _traffic(tables, network, model.towers.padded, lengths, train, cluster.ranks)
        placement = Placement(cluster, network, tables, held, traffic)
        if train.host_cache and fullest_node(placement) > limits.USABLE * cluster.host_bytes:
            raise TablesTooLargeError(
                f"It does not fit. A node would keep {format_bytes(fullest_node(placement))} of "
                f"tables in its {format_bytes(cluster.host_bytes)} of host memory. Add nodes."
            )
        return placement

    def place_on_enough(self, cluster: Cluster) -> Placement:
        """Grows the cluster until the tables fit. If that does not help, it tries the given one."""
        least = cluster.ranks * self._bytes_per_room(cluster)
        larger = cluster.with_at_least(min(max(cluster.ranks, least), MAX_RANKS))
        while larger.ranks <= min(MAX_RANKS, 4 * max(least, cluster.per_node)):
            with contextlib.suppress(TablesTooLargeError):
                return self.place(larger)
            larger = larger.with_at_least(max(larger.ranks + 1, 1.1 * larger.ranks))
        return self.place(cluster)

    def suggest_widths(self, cluster: Cluster) -> tuple[dict[str, int], Placement] | None:
        """Returns values of `features.NAME.dim` with which the planner finds a plan, and that."""
        for widths in self._narrower_widths(cluster):
            features = with_widths(self.features, self.config.widths | widths)
            with contextlib.suppress(TablesTooLargeError):
                return widths, replace(self, features=features).place(cluster)
        return None

    def _narrower_widths(self, cluster: Cluster) -> Iterator[dict[str, int]]:
        """Yields ever smaller sets of widths, from the first that fits all ranks' memory."""
        network, train = self.network(), self.config.train
        fixed = [name for name, feature in self.features.items() if feature.vectors]
        budget = memory.table_bytes(network, train).total() / max(1, self._bytes_per_room(cluster))
        tried: list[dict[str, int] | None] = [{}]
        while tried[-1] is not None:
            widths = memory.fitting_widths(
                network, budget, lambda group: memory.row_bytes(group, train).total, fixed
            )
            if widths and widths not in tried:
                yield widths
            tried.append(widths)
            budget *= SHRINK

    def _bytes_per_room(self, cluster: Cluster) -> float:
        """Returns the tables' bytes over the bytes that all ranks have for them."""
        train, topology = self.config.train, cluster.topology()
        network = self._fitting_network(topology)
        needed = memory.table_bytes(network, train).total() * (train.host_cache or 1)
        return needed / max(1, cluster.ranks * limits.table_room(network, train, topology))

    def _fitting_network(self, topology: Topology) -> Network:
        room = limits.USABLE * limits.rank_bytes(topology)
        memory.refuse_large_towers(self.network, self.config.train, room)
        return self.network()


def vocabulary_limits(config: Config, table: str) -> tuple[int, int]:
    """Returns a table's `min_count` and `max_size`."""
    feature, defaults = config.features[table], config.dataset
    return feature.min_count or defaults.min_count, feature.max_size or defaults.max_size


def fullest_node(placement: Placement) -> float:
    """Returns the most bytes of tables that one node's ranks have together."""
    cluster = placement.cluster
    return placement.table_bytes.reshape(-1, min(cluster.per_node, cluster.ranks)).sum(1).max()


def describe(config: Config, placement: Placement) -> str:
    """Lists the tables' sharding, and each rank's memory and traffic."""
    train, cluster = config.train, placement.cluster
    ranks, per_node = cluster.ranks, min(cluster.per_node, cluster.ranks)
    unit = "GPU" if cluster.gpu_bytes else "CPU rank"
    size = format_bytes(cluster.gpu_bytes or cluster.host_bytes / per_node)
    lines = [
        f"{config.model.name} on {ranks} {unit}{'s' * (ranks > 1)} of {size}, {per_node} a node, "
        f"at {math.ceil(train.batch_size / ranks):,} rows a {unit} a step",
        "",
        *_placement(placement.tables, unit),
        "",
        f"Memory of a {unit}, without activations",
    ]
    held = [format_bytes(amount * (train.host_cache or 1)) for amount in placement.table_bytes]
    for amount, numbers in itertools.groupby(range(ranks), held.__getitem__):
        name = f"{unit} {_ranges(list(numbers))}"
        lines.append(f"  {name:<14}{amount:>10} of tables and their state")
    towers = format_bytes(tower_bytes(placement.network, train))
    lines.append(f"  {'each':<14}{towers:>10} of towers and their state")
    if train.host_cache:
        lines.append(
            f"  {'host':<14}{format_bytes(fullest_node(placement)):>10} on the fullest node"
        )
    if ranks > 1:
        lines += ["", f"Sent by a {unit} in a step, on average"]
        lines += [f"  {key:<32}{format_bytes(sent):>10}" for key, sent in placement.traffic.items()]
    return "\n".join(lines)


def _traffic(
    tables: list[TablePlan],
    network: Network,
    padded: dict[str, int],
    lengths: dict[str, float],
    train: Train,
    ranks: int,
) -> dict[str, float]:
    """Estimates the bytes sent in a step.

    Each holder of a table's rows answers for the whole batch.
    """
    value_bytes = 4 if train.communication == "float32" else 2
    ids = vectors = replicated = 0.0
    for table in tables:
        group, shards = network.groups[table["group"]], table["shards"]
        sizes = sharding.bag_sizes(group, group.tables()[table["table"]], lengths)
        if not shards:
            replicated += 4 * table["rows"] * (padded[table["group"]] + 1)
            continue
        copies = len(shards) if table["sharding"] == "column_wise" else 1
        for size in sizes:  # an id and its weight take 12 bytes, and a bag's length 4
            ids += 12 * size * copies + 4 * len(shards)
        vectors += 2 * len(sizes) * sum(width for _, _, width in shards) * value_bytes
    away, rows = 1 - 1 / ranks, math.ceil(train.batch_size / ranks)
    towers = 4 * sum(parameter.numel() for parameter in network.parameters())
    return {
        "ids and their weights": rows * ids * away,
        "pooled vectors and gradients": rows * vectors * away,
        "all-reduce of gradients": 2 * (towers + replicated) * away,
    }


def _placement(tables: list[TablePlan], unit: str) -> list[str]:
    tables = sorted(tables, key=lambda table: -table["rows"] * table["width"])
    rows = [["table", "rows", "width", "sharding", f"{unit}s"]]
    for table in tables[:LISTED]:
        name = f"{table['group']} {table['table']}"
        ranks = _ranges(sorted({rank for rank, _, _ in table["shards"]})) or "all"
        rows.append([name, f"{table['rows']:,}", str(table["width"]), table["sharding"], ranks])
    lines = [text_table(rows, "<>><")]
    rest = sorted(table["sharding"] for table in tables[LISTED:])
    if rest:
        lines.append(
            "and smaller ones: "
            + ", ".join(f"{rest.count(kind)} {kind}" for kind in dict.fromkeys(rest))
        )
    return lines


def _ranges(numbers: list[int]) -> str:
    runs = [
        [n for _, n in run]
        for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    ]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
