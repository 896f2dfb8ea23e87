"""Spreads a network over the ranks, with its optimiser and TorchRec's pipeline."""

import contextlib
import math
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torchrec.distributed import DistributedModelParallel, comm
from torchrec.distributed.model_parallel import DefaultDataParallelWrapper
from torchrec.distributed.train_pipeline import TrainPipelineSparseDist

from xdeepfm.configs.schema import Train
from xdeepfm.model import devices
from xdeepfm.model.cin.module import CIN
from xdeepfm.model.network import Network
from xdeepfm.model.tasks import scores
from xdeepfm.pipelines.artifacts.checkpoint import Progress
from xdeepfm.pipelines.artifacts.tensors import TensorParts
from xdeepfm.pipelines.features.positions import TaskScores
from xdeepfm.pipelines.training import precision
from xdeepfm.pipelines.training.data.batch import Batch, Batches
from xdeepfm.pipelines.training.data.loader import RankRows
from xdeepfm.pipelines.training.distributed import graphs, sharding
from xdeepfm.pipelines.training.distributed.ranks import Ranks
from xdeepfm.pipelines.training.optim.optimizer import Optimizer
from xdeepfm.pipelines.training.optim.tables import (
    LocalTables,
    find_lookups,
    table_rates,
    table_settings,
)


class _WithoutRandomFill(TorchFunctionMode):
    """Skips TorchRec's random fill of each new shard, which is slow and would be replaced."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func is Tensor.uniform_ else func(*args, **(kwargs or {}))


def _is_built_in(network: Network) -> bool:
    return type(network).__module__.startswith("xdeepfm.")


def _wants_graphs(network: Network, train: Train) -> bool:
    """Says whether to use CUDA graphs.

    They skip Python, where a user's own network may make decisions.
    """
    wanted = _is_built_in(network) if train.cuda_graphs is None else train.cuda_graphs
    return wanted and not devices.is_cpu(network.bias)


def _weights_averaged_by_cin(network: Network, train: Train, ranks: Ranks) -> set[Tensor]:
    """Lets a large CIN on CPUs average its own gradient, and returns the weights that this covers.

    Experts, and perhaps a user's own network, use those weights outside the fold. And unlike
    machines would round the fold's backward pass differently, so that their weights drift apart.
    """
    cin = next((module for module in network.modules() if isinstance(module, CIN)), None)
    if cin is None or ranks.size == 1 or not devices.is_cpu(network.bias):
        return set()
    if not _is_built_in(network) or (network.task_heads and network.task_heads.experts):
        return set()
    rows, tasks = -(-train.batch_size // ranks.size), len(network.bias)
    if not (
        ranks.are_alike() and cin.average_folded_gradient(ranks.mean, rows, network.dim, tasks)
    ):
        return set()
    for weight in cin.weights:  # as DistributedDataParallel does for the others
        dist.broadcast(weight.detach(), 0)
    return set(cin.weights)


def _limit_node_groups(seconds: float) -> None:
    """Sets the timeout of TorchRec's groups within and across nodes, by default 30 minutes."""
    for group in (comm._INTRA_PG, comm._CROSS_PG):
        if group is not None:
            group.set_timeout(timedelta(seconds=seconds))


class ShardedModel:
    def __init__(
        self, network: Network, train: Train, seed: int, batches: Batches, progress: Progress
    ) -> None:
        self.network, self.seed, self.ranks = network, seed, batches.ranks
        ranks, split = batches.ranks, batches.dataset.splits["train"]
        log_odds = math.log(split.positives / (split.rows - split.positives))
        others = [math.log(t.mean / (1 - t.mean)) if t.is_binary else 0 for t in network.tasks]
        network.bias.detach().copy_(torch.tensor([log_odds, *others]))

        # Tables on the meta device, their fused optimisers, the plan, and then the shards.
        model = sharding.build_model(network, train, ranks.size)
        lengths = {name: info.values_per_row for name, info in batches.dataset.fields.items()}
        plan = ranks.from_leader(
            lambda: sharding.make_plan(model, train, lengths, sharding.topology_of(ranks)),
            ranks.background,
        )
        self.placement = sharding.describe_plan(model, plan)

        network.to(ranks.device).train()
        self.precision = precision.choose_precision(train.precision, ranks)
        model.towers.trains_in_bfloat16 = in_bfloat16 = self.precision == "bfloat16"
        self.fused = precision.choose_kernels(network, train, self.precision, ranks, progress.fused)
        if _wants_graphs(network, train):
            with precision.matmul_precision(self.precision):
                model.towers.graphed = graphs.captured(
                    network, batches.training_rows(), in_bfloat16
                )
        self.graphed = model.towers.graphed is not None

        by_cin = _weights_averaged_by_cin(network, train, ranks)
        averaged = [name for name, weight in model.named_parameters() if weight in by_cin]
        with _WithoutRandomFill():
            self.module = DistributedModelParallel(
                model,
                device=ranks.device,
                plan=plan,
                sharders=[sharding.make_sharder(train)],
                init_data_parallel=ranks.size > 1,  # one rank would only copy its gradients
                data_parallel_wrapper=DefaultDataParallelWrapper(params_to_ignore=averaged),
            )
        _limit_node_groups(train.timeout)

        rows_seen = progress.earlier_rows + batches.dataset.fresh_rows
        tables = [
            LocalTables(name, group, lookup, table_settings(train, group), rates, train.average)
            for name, group in network.groups.items()
            for rates in [table_rates(name, group, train, batches.dataset, rows_seen)]
            for lookup in find_lookups(model.tables[name])
        ]
        self.optimizer = Optimizer(network, tables, train)
        self._pipeline = TrainPipelineSparseDist(self.module, self.optimizer, ranks.device)

        # Ranks' gradients are averaged. Dividing by the mean weight of a batch, not by each batch's
        # own, needs no collective and gives the rows of a short last batch no more say than others.
        batch_weight = batches.mean_weight * min(train.batch_size, split.rows)
        model.towers.loss_scale = ranks.size / batch_weight
        model.towers.shift = math.log(batches.dataset.data.keep_negatives)
        model.towers.ranking_loss = train.ranking_loss
        self.module.train()

    def train_step(self, batches: Iterator[Batch], rate: float) -> Tensor:
        """Takes one step, and returns this rank's summed loss.

        `rate` multiplies the learning rates.
        """
        self.optimizer.set_rate(rate)
        # Dropout's randomness follows from the step, so there is no generator state to save.
        self._generator().manual_seed(
            hash((self.seed, self.optimizer.steps, self.ranks.rank)) % 2**63
        )
        with precision.matmul_precision(self.precision):
            loss, _, _ = self._pipeline.progress(batches)
        return loss

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Makes `scores_step` use the weights that would be exported."""
        self.module.eval()
        with torch.no_grad(), self.optimizer.exported_weights():
            yield
        self.module.train()

    def scores_step(self, batches: Iterator[Batch], shift: float) -> tuple[TaskScores, RankRows]:
        """Returns this rank's next rows, and their scores at the top and at the logged position."""
        _, outputs, batch = self._pipeline.progress(batches)
        ranking = logged = scores(outputs, self.network.tasks, shift).cpu().numpy()
        if batch.positions is not None:
            shown = self.network.at_positions(outputs, batch.positions)
            logged = scores(shown, self.network.tasks, shift).cpu().numpy()
        return TaskScores(ranking, logged), batch.rows

    def parts(self) -> TensorParts:
        """Returns this rank's part of every tensor that a checkpoint holds."""
        return self.optimizer.parts()

    def count_weights(self) -> tuple[int, int]:
        """Counts the weights in the towers, and those in all ranks' tables."""
        towers = sum(parameter.numel() for parameter in self.network.parameters())
        return towers, sum(table["rows"] * table["width"] for table in self.placement)

    def clear_tables(self) -> None:
        for tables in self.optimizer.tables:
            tables.clear()

    def _generator(self) -> torch.Generator:
        device = self.ranks.device
        if device.type == "cuda":
            return torch.cuda.default_generators[device.index]
        return torch.default_generator
