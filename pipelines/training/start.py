"""Fills a model's weights from a checkpoint or a seed. See also warm_start.py."""

import logging
from dataclasses import dataclass

from xdeepfm.pipelines.artifacts.checkpoint import Checkpoint, CheckpointSet
from xdeepfm.pipelines.artifacts.dataset import StoredDataset
from xdeepfm.pipelines.artifacts.dataset_files import read_vectors
from xdeepfm.pipelines.artifacts.tensors import TensorReader
from xdeepfm.pipelines.networks.build import require_same_towers
from xdeepfm.pipelines.resume import runs
from xdeepfm.pipelines.resume.schedule import validation_score
from xdeepfm.pipelines.training.distributed.ranks import Ranks
from xdeepfm.pipelines.training.distributed.sharded_model import ShardedModel
from xdeepfm.pipelines.training.optim import initial

log = logging.getLogger(__name__)


@dataclass
class DamageFinder:
    """Lists a checkpoint's damaged files. The ranks share the work of reading them."""

    ranks: Ranks

    def __call__(self, checkpoint: Checkpoint) -> list[str]:
        own = checkpoint.damaged(self.ranks.rank, self.ranks.size)
        shares = self.ranks.gather(own, self.ranks.background)
        return [name for share in shares for name in share]


def checkpoint_to_resume(
    checkpoint_set: CheckpointSet, monitor: str, ranks: Ranks
) -> Checkpoint | None:
    """Returns the newest sound checkpoint.

    If its best one is lost, the best of the others replaces it.
    """
    checkpoints, find_damage = ranks.from_leader(checkpoint_set.checkpoints), DamageFinder(ranks)
    while checkpoints and (damaged := find_damage(checkpoints[0])):
        url = checkpoints.pop(0).url
        log.warning("The checkpoint %s is passed over: %s is damaged or gone.", url, damaged[0])
    if not checkpoints:
        return None
    newest, progress = checkpoints[0], checkpoints[0].progress
    best = runs.find_best(
        checkpoints, monitor, lambda each: [] if each is newest else find_damage(each)
    )
    if best is None:
        progress.best_step, progress.best_score, progress.misses = 0, None, 0
    else:
        progress.best_step = best.step
        progress.best_score = validation_score(best.progress.history[-1], monitor)
    return newest


def resume(model: ShardedModel, checkpoint: Checkpoint) -> None:
    reader = TensorReader(checkpoint.url)
    require_same_towers(model.network, reader)
    model.clear_tables()
    reader.load(model.parts())
    model.optimizer.set_position(checkpoint.progress)


def start_cold(model: ShardedModel, dataset: StoredDataset, seed: int) -> None:
    model.clear_tables()
    for tables in model.optimizer.tables:
        for name, part in tables.parts():
            if name.endswith("/weight"):
                initial.randomise(name, part, tables.settings.init, seed)
    for table in dataset.vectors:
        for name, part in model.parts():
            if name == f"tables/{model.network.group_of(table)}/{table}/weight":
                initial.copy_vectors(table, part, read_vectors(dataset, table))


def copy_tables(model: ShardedModel, pretrained: Checkpoint) -> None:
    reader = TensorReader(pretrained.url)
    weights = [
        (reader.exported(name.removesuffix("/weight")), part)
        for name, part in model.parts()
        if name.startswith(("tables/", "network/table_projections.")) and name.endswith("/weight")
    ]
    reader.load(weights)
