"""Estimates a config's sharding, memory and traffic on a described cluster, for `xdeepfm plan`."""

import itertools
import math
from dataclasses import dataclass

from torchrec.distributed.planner import Topology

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import MAX_ROWS, Config, Feature, Train
from xdeepfm.model.network import Network
from xdeepfm.pipelines.artifacts.dataset import FieldInfo, StoredDataset
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.networks.build import build_network, task_specs
from xdeepfm.pipelines.resume.datasets import open_dataset
from xdeepfm.pipelines.runtime.tables import text_table
from xdeepfm.pipelines.training.distributed import limits, sharding
from xdeepfm.pipelines.training.distributed.limits import TablePlan
from xdeepfm.pipelines.training.memory import format_bytes, refuse_large_towers, tower_bytes

MAX_GPUS = 4096
LISTED = 12  # tables


@dataclass
class Cluster:
    gpus: int
    per_node: int
    gpu_bytes: float
    host_bytes: float

    def topology(self) -> Topology:
        per_node = min(self.per_node, self.gpus)
        if not 1 <= self.gpus <= MAX_GPUS or not min(per_node, self.gpu_bytes, self.host_bytes) > 0:
            raise UserError(f"--world-size must be 1 to {MAX_GPUS:,}, and the other sizes above 0.")
        if self.gpus % per_node:
            raise UserError(
                f"{self.gpus} GPUs do not fill nodes of {per_node}. Set --gpus-per-node."
            )
        memory = {"hbm_cap": int(self.gpu_bytes), "ddr_cap": int(self.host_bytes / per_node)}
        return Topology(
            world_size=self.gpus, local_world_size=per_node, compute_device="cuda", **memory
        )


def _fields(config: Config) -> tuple[dict[str, Feature], dict[str, FieldInfo]]:
    """Returns the dataset's features and fields, or else the largest that the config allows."""
    if StoredDataset.read(config.dataset_url):
        dataset = open_dataset(config)
        return dataset.features, dataset.fields
    fields = {}
    for name, kind in Encoder(config.features).kinds.items():
        table = kind.table(name)
        values = min(kind.most_values, config.features[table].max_size or config.dataset.max_size)
        if kind.has_vocabulary(name) and values == MAX_ROWS:
            raise UserError(
                f"The size of {table}'s table is not known. Run `xdeepfm preprocess` first, or set "
                f"features.{table}.max_size."
            )
        rows = kind.table_rows(name, kind.largest_fit(name), values)
        fields[name] = FieldInfo(table, rows, None, kind.longest_bag(name), {}, {}, None)
    return config.features, fields


def describe(config: Config, cluster: Cluster) -> str:
    train, topology, (features, fields) = config.train, cluster.topology(), _fields(config)

    def build() -> Network:
        return build_network(config.model, features, fields, tasks=task_specs(config, {}))

    refuse_large_towers(build, train, limits.USABLE * cluster.gpu_bytes)
    network = build()
    lengths = {name: info.values_per_row for name, info in fields.items()}
    model = sharding.build_model(network, train, cluster.gpus)
    tables = sharding.describe_plan(model, sharding.make_plan(model, train, lengths, topology))
    memory = limits.table_memory(tables, network, train, cluster.gpus)
    on_gpu = memory * (train.host_cache or 1)

    per_node, share = topology.local_world_size, math.ceil(train.batch_size / cluster.gpus)
    lines = [
        f"{config.model.name} on {cluster.gpus} GPUs of {format_bytes(cluster.gpu_bytes)}, "
        f"{per_node} a node, at {share:,} rows a GPU a step",
        "",
        *_placement(tables),
        "",
        "Memory of a GPU, without activations",
    ]
    held = [format_bytes(float(amount)) for amount in on_gpu]
    for amount, ranks in itertools.groupby(range(cluster.gpus), held.__getitem__):
        lines.append(f"  {'GPU ' + _ranges(list(ranks)):<14}{amount:>10} of tables and their state")
    towers = 4 * sum(parameter.numel() for parameter in network.parameters())
    with_state = format_bytes(tower_bytes(network, train))
    lines.append(f"  {'each':<14}{with_state:>10} of towers and their state")
    if train.host_cache:
        fullest = memory.reshape(-1, per_node).sum(1).max()
        lines.append(f"  {'host':<14}{format_bytes(fullest):>10} on the fullest node")
    lines += ["", "Sent by a GPU in a step, on average"]
    traffic = _traffic(tables, network, model.towers.padded, lengths, train, cluster.gpus, towers)
    lines += [f"  {name:<32}{format_bytes(amount):>10}" for name, amount in traffic.items()]
    return "\n".join(lines)


def _traffic(
    tables: list[TablePlan],
    network: Network,
    padded: dict[str, int],
    lengths: dict[str, float],
    train: Train,
    gpus: int,
    towers: int,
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
    away, rows = 1 - 1 / gpus, math.ceil(train.batch_size / gpus)
    return {
        "ids and their weights": rows * ids * away,
        "pooled vectors and gradients": rows * vectors * away,
        "all-reduce of gradients": 2 * (towers + replicated) * away,
    }


def _placement(tables: list[TablePlan]) -> list[str]:
    tables = sorted(tables, key=lambda table: -table["rows"] * table["width"])
    rows = [["table", "rows", "width", "sharding", "GPUs"]]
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
