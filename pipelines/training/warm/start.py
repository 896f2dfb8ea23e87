"""Fills a model from its parent. What is unchanged keeps its weights, and averaging starts anew."""

import math

from xdeepfm.configs.schema import Config
from xdeepfm.pipelines.artifacts.checkpoint import Progress
from xdeepfm.pipelines.artifacts.dataset import StoredDataset
from xdeepfm.pipelines.artifacts.tensors import TensorReader
from xdeepfm.pipelines.artifacts.versions import Parent
from xdeepfm.pipelines.networks.build import earlier_network, require_same_towers
from xdeepfm.pipelines.training.distributed.sharded_model import ShardedModel
from xdeepfm.pipelines.training.warm.tables import TableCarrier
from xdeepfm.pipelines.training.warm.towers import carry_towers


def start_warm(
    model: ShardedModel, parent: Parent, progress: Progress, dataset: StoredDataset, config: Config
) -> None:
    reader, earlier = TensorReader(parent.checkpoint.url), earlier_network(config, parent)
    require_same_towers(earlier, reader)
    model.clear_tables()
    parts = model.parts()
    towers = [(name, part) for name, part in parts if name.startswith("network/")]
    carry_towers(towers, model.network, earlier, reader)
    # Sampling negatives at another rate moves the odds that training sees.
    shift = math.log(parent.dataset.data.keep_negatives / dataset.data.keep_negatives)
    for name, part in towers:
        if name in ("network/bias/weight", "network/bias/average"):
            part.tensor[0] += shift
    tables = [(name, part) for name, part in parts if name.startswith("tables/")]
    TableCarrier(model.network, earlier, reader, dataset, config).carry(tables)
    if half_life := config.retrain.half_life_days:
        _age_sums(model, 0.5 ** ((dataset.days - parent.dataset.days) / half_life))
    model.optimizer.set_position(progress)


def _age_sums(model: ShardedModel, share: float) -> None:
    """AdaGrad's sums only grow, so over the months its steps would shrink to nothing."""
    for tables in model.optimizer.tables:
        if "squares" in tables.state and "residual" not in tables.state:  # FTRL's hold its weights
            tables.state["squares"] *= share
    for state in model.optimizer.dense.state.values():
        if "sum" in state:
            state["sum"] *= share
