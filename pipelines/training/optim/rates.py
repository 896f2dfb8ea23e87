"""Each table's own rate and L2, or that it is frozen."""

from dataclasses import dataclass

from xdeepfm.configs.schema import TableOptimizer, TableRates, Train
from xdeepfm.model.fields import TableGroup
from xdeepfm.pipelines.artifacts.dataset import FieldInfo, StoredDataset

MOST_DEFAULT_L2 = 1e-3
LEAST_VECTOR_FACTOR = 0.1


@dataclass(frozen=True)
class Rates:
    scale: float  # of the group's learning rate
    l2: float
    frozen: bool


def table_rates(
    name: str, group: TableGroup, train: Train, dataset: StoredDataset, training_rows: int
) -> dict[str, Rates]:
    """By table. A feature's own settings come first, then `train.vectors`, then the group's."""
    settings: TableOptimizer = getattr(train, group.optimizer)
    # A fixed prior on the weights counts for less in the mean loss as the rows grow.
    default_l2 = min(MOST_DEFAULT_L2, settings.prior / training_rows)
    usual = TableRates(False, settings.lr, default_l2 if settings.l2 is None else settings.l2)
    rates = {}
    for table, members in group.tables().items():
        layers = [usual]
        if name == "deep" and table in dataset.vectors:
            layers.append(_for_vectors(train, dataset.fields[table]))
        owner = members[0].table if group.optimizer == "deep" else table
        layers.append(settings.features.get(owner, TableRates()))
        chosen = {k: v for layer in layers for k, v in vars(layer).items() if v is not None}
        rates[table] = Rates(chosen["lr"] / settings.lr, chosen["l2"], chosen["frozen"])
    return rates


def _for_vectors(train: Train, info: FieldInfo) -> TableRates:
    """At the full rate, AdaGrad's first steps erase a vector. But ids without one must learn."""
    factor = train.vectors.lr_factor
    if factor is None:
        covered = info.pretrained["share"] if info.pretrained else 1
        factor = 1 if train.host_cache else max(LEAST_VECTOR_FACTOR, 1 - covered)
    return TableRates(train.vectors.frozen, factor * train.deep.lr, train.vectors.l2)
