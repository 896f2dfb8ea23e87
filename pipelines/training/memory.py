"""Estimates how much memory a model takes, and warns or refuses before it is allocated."""

import heapq
import logging
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import torch

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.models import model_spec
from xdeepfm.configs.schema import TableOptimizer, Train
from xdeepfm.model.fields import Field, TableGroup
from xdeepfm.model.network import Network
from xdeepfm.pipelines.artifacts.dataset import StoredDataset
from xdeepfm.pipelines.features.encoder import Encoder

log = logging.getLogger(__name__)
NEAR_UNIQUE = 0.5  # table rows per training value
FEWEST_NARROWED_ROWS = 100  # a smaller table would save little more than its projection takes


@dataclass
class RowBytes:
    fused: int  # weights and state in FBGEMM's kernel
    added: int  # the state that `LocalTables` keeps besides

    @property
    def total(self) -> int:
        return self.fused + self.added


def row_bytes(group: TableGroup, train: Train, width: int = 0) -> RowBytes:
    """Returns the bytes of a whole padded row, or of `width` columns of one."""
    settings: TableOptimizer = getattr(train, group.optimizer)
    width = width or -(-group.width // 4) * 4
    weight_bytes = 2 if train.table_dtype == "float16" else 4
    squares = {"sgd": 0, "adam": 0, "rowwise_adagrad": 1}.get(settings.optimizer, width)
    if settings.optimizer == "ftrl":
        added = width  # the residuals
    elif train.average:
        added = width + 1  # the average, and the step at which the row was last looked up
    else:
        added = 0 if settings.l2 == 0 else 1
    if settings.optimizer == "adam":
        added += 2 * width
    return RowBytes(weight_bytes * width + 4 * squares, 4 * added)


def table_bytes(network: Network, train: Train) -> Counter[str]:
    """Returns the bytes of the tables and their optimiser state, by the feature that owns each."""
    sizes: Counter[str] = Counter()
    for group in network.groups.values():
        for members in group.tables().values():
            sizes[members[0].table] += members[0].rows * row_bytes(group, train).total
    return sizes


def fitting_widths(
    network: Network,
    budget: float,
    bytes_per_row: Callable[[TableGroup], int],
    fixed: Collection[str] = (),
) -> dict[str, int] | None:
    """Returns the values of `features.NAME.dim` that bring all tables within a budget of bytes.

    Widths fall with the square root of the rows, as in mixed-dimension embeddings (Ginart et al.
    2021). They are powers of two, since each width is a lookup of its own. The features in `fixed`
    keep theirs. The result is empty if the tables fit already, and None if no widths would fit.
    """
    tables: dict[str, list[tuple[TableGroup, Field]]] = {}  # by the feature that owns them
    for group in network.groups.values():
        for first, *_ in group.tables().values():
            tables.setdefault(first.table, []).append((group, first))

    def size(name: str, dim: int) -> int:
        total = 0
        for group, member in tables[name]:
            scale = dim / (member.dim or network.dim) if group.optimizer == "deep" else 1
            total += member.rows * bytes_per_row(replace(group, width=round(group.width * scale)))
        return total

    queue: list[tuple[float, str, int]] = []  # the next table to be narrowed comes first
    total = 0
    for name, ((_, member), *_) in tables.items():
        dim = member.dim or network.dim
        total += size(name, dim)
        if name not in fixed and member.rows >= FEWEST_NARROWED_ROWS:
            heapq.heappush(queue, (-dim * member.rows**0.5, name, dim))
    widths = {}
    while total > budget and queue:
        priority, name, dim = heapq.heappop(queue)
        narrower = 2 ** (dim - 1).bit_length() // 2
        if narrower and (saved := size(name, dim) - size(name, narrower)):  # padding may undo it
            total, widths[name] = total - saved, narrower
            heapq.heappush(queue, (priority * narrower / dim, name, narrower))
    return widths if total <= budget else None


def tower_bytes(network: Network, train: Train) -> int:
    """Returns each rank's bytes for the towers' weights, gradients, state and average."""
    copies = 2 + {"adam": 2, "adagrad": 1, "sgd": 0}[train.dense.optimizer] + bool(train.average)
    return 4 * copies * sum(parameter.numel() for parameter in network.parameters())


def refuse_large_towers(build: Callable[[], Network], train: Train, room: float) -> None:
    """Refuses towers that cannot fit.

    They are sized on the meta device, which allocates nothing.
    """
    try:
        with torch.device("meta"):
            network = build()
    except (RuntimeError, TypeError):  # a user's own network may need values as it is built
        return
    if (needed := tower_bytes(network, train)) > room:
        sizes = Counter[str]()
        for name, parameter in network.named_parameters():
            sizes[name.split(".")[0]] += parameter.numel()
        largest, _ = sizes.most_common(1)[0]
        raise UserError(
            f"It does not fit. The towers and their optimiser state take {format_bytes(needed)} on "
            f"each rank, which has {format_bytes(room)}. The largest is {largest}: "
            "give it fewer or smaller layers."
        )


def format_bytes(count: float) -> str:
    unit = min(4, max(1, (len(str(int(count))) - 1) // 3))
    return f"{count / 1000**unit:,.1f} {' kMGT'[unit]}B"


def advise(
    model: str,
    network: Network,
    train: Train,
    dataset: StoredDataset,
    ranks: int,
    earlier_rows: int = 0,
) -> None:
    """Logs the tables' size, warns of wasteful features, and refuses settings with no effect.

    A warm start's tables also hold the values of the `earlier_rows` that its ancestors learned.
    """
    if not network.groups:
        raise UserError(
            f"{model} would have no tables: every feature is a scaled number. Use another "
            "encoding for one."
        )
    for table in dataset.vectors:
        if not network.group_of(table):
            raise UserError(
                f"features.{table}.vectors has no use: {model} gives that feature no shared "
                "embedding."
            )
    _refuse_unused_rates(model, network, train)
    _refuse_unused_widths(model, network)
    sizes = table_bytes(network, train)
    log.info(
        f"Tables and their optimiser state take {format_bytes(sizes.total())}, or "
        f"{format_bytes(sizes.total() / ranks)} a rank if spread evenly."
    )
    for name, info in dataset.fields.items():
        values = info.values_per_row * (earlier_rows + dataset.fresh_rows)
        if name in sizes and min(info.cardinality or 0, info.table_rows) > max(
            100, NEAR_UNIQUE * values
        ):
            log.warning(
                f"{name} is nearly unique: {info.table_rows:,} table rows "
                f"({format_bytes(sizes[name])}) for {values:,.0f} training values. Raise "
                f"features.{name}.min_count, set its hash_buckets, or leave it out."
            )
    if not model_spec(model).needs_trees:  # the trees read the features, and the network the trees
        _warn_of_unused(model, network, Encoder(dataset.features))


def _refuse_unused_rates(model: str, network: Network, train: Train) -> None:
    for part, what in (("deep", "embedding"), ("wide", "first-order weight")):
        groups = [group for group in network.groups.values() if group.optimizer == part]
        used = {name for group in groups for f in group.fields for name in (f.name, f.table)}
        for name in getattr(train, part).features.keys() - used:
            raise UserError(f"train.{part}.features.{name} has no use: {model} gives it no {what}.")


def _refuse_unused_widths(model: str, network: Network) -> None:
    groups = [group for group in network.groups.values() if group.optimizer == "deep"]
    embedded = {member.table for group in groups for member in group.fields}
    for member in network.fields:
        if member.dim and member.table not in embedded:
            raise UserError(
                f"features.{member.table}.dim has no use: {model} gives it no embedding."
            )


def _warn_of_unused(model: str, network: Network, encoder: Encoder) -> None:
    layout = network.input_layout()
    used = {*layout.bags, *layout.sequences, *layout.dense_widths}
    for name, kind in encoder.kinds.items():
        used |= set(kind.parts(name)) - {name}
    if unused := [name for name in encoder.features if name not in used]:
        log.warning(f"No tower of {model} uses {', '.join(unused)}.")
