"""Where a model's weights come from: a checkpoint, an earlier model, or a seed."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

import torch

from xdeepfm.pipelines.artifacts.checkpoint import Checkpoint, Progress, Series
from xdeepfm.pipelines.artifacts.dataset import StoredDataset
from xdeepfm.pipelines.artifacts.dataset_files import read_vectors
from xdeepfm.pipelines.artifacts.tensors import Part, TensorReader
from xdeepfm.pipelines.features.bags import UNKNOWN
from xdeepfm.pipelines.networks import require_same_towers
from xdeepfm.pipelines.resume import runs
from xdeepfm.pipelines.resume.schedule import validation_score
from xdeepfm.pipelines.training.distributed.ranks import Ranks
from xdeepfm.pipelines.training.distributed.sharded_model import ShardedModel
from xdeepfm.pipelines.training.optim import initial

log = logging.getLogger(__name__)


@dataclass
class DamageFinder:
    """The ranks share the work of reading a checkpoint's files."""

    ranks: Ranks

    def __call__(self, checkpoint: Checkpoint) -> list[str]:
        shares = self.ranks.gather(checkpoint.damaged(self.ranks.rank, self.ranks.size))
        return [name for share in shares for name in share]


def checkpoint_to_resume(series: Series, monitor: str, ranks: Ranks) -> Checkpoint | None:
    """The newest that is whole. If its best is lost, the best of the others takes that place."""
    checkpoints, find_damage = ranks.from_leader(series.checkpoints), DamageFinder(ranks)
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
    _copy_vectors(model, dataset, first_new_row=lambda table: 0)


def _copy_vectors(
    model: ShardedModel, dataset: StoredDataset, first_new_row: Callable[[str], int]
) -> None:
    for table in dataset.vectors:
        for name, part in model.parts():
            if name == f"tables/deep/{table}/weight":
                blocks = read_vectors(dataset, table)
                initial.copy_vectors(table, part, blocks, first_new_row(name))


def copy_tables(model: ShardedModel, pretrained: Checkpoint) -> None:
    reader = TensorReader(pretrained.url)
    weights = [
        (reader.exported(name.removesuffix("/weight")), part)
        for name, part in model.parts()
        if name.startswith("tables/") and name.endswith("/weight")
    ]
    reader.load(weights)


def start_warm(
    model: ShardedModel, earlier: Checkpoint, progress: Progress, dataset: StoredDataset
) -> None:
    """Takes the weights that were exported, and the optimisers' state. Averaging starts anew.

    The tables may have grown. A new value was unknown until now, so its row starts as the unknown
    row, and no prediction moves. Only one that has a pretrained vector starts as that.
    """
    reader, wanted, grown = TensorReader(earlier.url), [], []
    require_same_towers(model.network, reader)
    model.clear_tables()
    for name, part in model.parts():
        owner, state = name.rsplit("/", 1)
        if state == "last_step":
            continue
        if state not in ("weight", "average"):
            wanted.append((name, part))
            continue
        source = reader.exported(owner)
        wanted.append((source, part))
        if name.startswith("tables/"):
            first_row, first_column = part.offsets
            unknown = Part(torch.empty_like(part.tensor[:1]), (UNKNOWN, first_column), part.size)
            wanted.append((source, unknown))
            grown.append((part.tensor[max(0, reader.rows(source) - first_row) :], unknown))
    reader.load(wanted)
    for new_rows, unknown in grown:
        new_rows.copy_(unknown.tensor)
    _copy_vectors(model, dataset, first_new_row=reader.rows)
    model.optimizer.set_position(progress)
