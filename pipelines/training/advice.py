"""What a user should hear before the tables are allocated."""

import logging

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Config, TableOptimizer
from xdeepfm.model.network import TableGroup
from xdeepfm.pipelines.features.manifest import Manifest
from xdeepfm.pipelines.networks import build_network

log = logging.getLogger(__name__)
NEAR_UNIQUE = 0.5  # table rows per training value


def row_bytes(group: TableGroup, config: Config) -> int:
    """One row's weights and state, as `tables.Kernel` holds them."""
    settings: TableOptimizer = getattr(config.train, group.optimizer)
    width = -(-group.width // 4) * 4
    squares = {"sgd": 0, "rowwise_adagrad": 1}.get(settings.optimizer, width)
    return 4 * (
        width + squares + 1 + width * bool(config.train.average or settings.optimizer == "ftrl")
    )


def size(count: float) -> str:
    unit = min(4, max(1, (len(str(int(count))) - 1) // 3))
    return f"{count / 1000**unit:,.1f} {' kMGT'[unit]}B"


def advise(config: Config, dataset: Manifest, ranks: int) -> None:
    network = build_network(config, dataset.fields)
    if not network.groups:
        raise UserError(
            f"{config.model.name} would have no tables: every feature is a scaled number. Use another encoding for one."
        )
    memory: dict[str, int] = {}
    for group in network.groups.values():
        for members in group.tables().values():
            memory[members[0].table] = memory.get(members[0].table, 0) + members[
                0
            ].rows * row_bytes(group, config)
    log.info(
        f"Tables and their optimiser state take {size(sum(memory.values()))}, or {size(sum(memory.values()) / ranks)} a rank if spread evenly."
    )
    for name, info in dataset.fields.items():
        values = info.values_per_row * dataset.splits["train"].rows
        if name in memory and info.cardinality and info.table_rows > max(100, NEAR_UNIQUE * values):
            log.warning(
                f"{name} is nearly unique: {info.table_rows:,} table rows ({size(memory[name])}) for {values:,.0f} training values. "
                f"Raise features.{name}.min_count, set its hash_buckets, or leave it out."
            )
    for table in dataset.vectors:
        if "deep" not in network.groups or table not in network.groups["deep"].tables():
            raise UserError(
                f"features.{table}.vectors has no use: {config.model.name} gives that feature no shared embedding."
            )
    crossed = {part for feature in config.features.values() for part in feature.of or []}
    if config.model.name == "gbdt_lr":
        return
    if unused := [
        name
        for name in config.features
        if name not in {*network.sparse_fields(), *network.dense_fields, *crossed}
    ]:
        log.warning(f"No tower of {config.model.name} uses {', '.join(unused)}.")
