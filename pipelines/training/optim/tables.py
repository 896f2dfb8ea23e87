"""Updates this rank's rows of the tables, around FBGEMM's fused step.

FBGEMM ignores weight decay on CPUs, and has neither FTRL nor Adam there. TorchRec gives
data-parallel tables to the dense optimiser. Here every table gets the same update under any plan,
at the cost of the rows that were looked up. docs/models.md has the formulas.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torchrec.distributed.batched_embedding_kernel import (
    BaseBatchedEmbeddingBag,
    BatchedDenseEmbeddingBag,
)

from xdeepfm.configs.schema import TableOptimizer, TableRates, Train
from xdeepfm.model import devices
from xdeepfm.model.fields import TableGroup
from xdeepfm.pipelines.artifacts.dataset import FieldInfo, StoredDataset
from xdeepfm.pipelines.artifacts.tensors import BLOCK_VALUES, TensorPart
from xdeepfm.pipelines.training.optim import cpu_step, lazy
from xdeepfm.pipelines.training.optim.lazy import LazyUpdates, Visit, distinct, nonzero_rows, take

MOST_DEFAULT_L2 = 1e-3
LEAST_VECTOR_FACTOR = 0.1
BETAS = 0.9, 0.999  # Adam's


@dataclass(frozen=True)
class Rates:
    scale: float  # of the group's learning rate
    l2: float
    frozen: bool


def table_rates(
    name: str, group: TableGroup, train: Train, dataset: StoredDataset, training_rows: int
) -> dict[str, Rates]:
    """Returns each table's rates.

    A feature's own settings win, then `train.vectors`, then the group's.
    """
    settings: TableOptimizer = getattr(train, group.optimizer)
    # A fixed prior on the weights counts for less in the mean loss as the rows grow.
    default_l2 = min(MOST_DEFAULT_L2, settings.prior / training_rows)
    usual = TableRates(False, settings.lr, default_l2 if settings.l2 is None else settings.l2)
    rates = {}
    for table, members in group.tables().items():
        layers = [usual]
        if group.feeds == "deep" and table in dataset.vectors:
            layers.append(_for_vectors(train, dataset.fields[table]))
        owner = members[0].table if group.optimizer == "deep" else table
        layers.append(settings.features.get(owner, TableRates()))
        chosen = {k: v for layer in layers for k, v in vars(layer).items() if v is not None}
        rates[table] = Rates(chosen["lr"] / settings.lr, chosen["l2"], chosen["frozen"])
    return rates


def _for_vectors(train: Train, info: FieldInfo) -> TableRates:
    """Lowers a pretrained table's rate by the share of its ids that have a vector.

    At the full rate, AdaGrad's first steps erase a vector. But the ids without one must still
    learn.
    """
    factor = train.vectors.lr_factor
    if factor is None:
        covered = info.pretrained["share"] if info.pretrained else 1
        factor = 1 if train.host_cache else max(LEAST_VECTOR_FACTOR, 1 - covered)
    return TableRates(train.vectors.frozen, factor * train.deep.lr, train.vectors.l2)


def padding_scale(settings: TableOptimizer, width: int, padded: int) -> float:
    """Scales the rate and eps, since a row's mean squared gradient counts the padding's zeros."""
    return math.sqrt(width / padded) if settings.optimizer == "rowwise_adagrad" else 1.0


def table_settings(train: Train, group: TableGroup) -> TableOptimizer:
    """Returns a group's settings, with the damping added to `eps` on the scale of a mean loss."""
    settings: TableOptimizer = getattr(train, group.optimizer)
    if settings.optimizer != "adagrad":
        return settings
    return replace(settings, eps=settings.eps + settings.damping / train.batch_size, damping=0)


def _as_one(tables: Sequence[Tensor]) -> Tensor:
    """Views a kernel's tables, which lie end to end in one buffer, as one table."""
    first, last = tables[0], tables[-1]
    rows, width = sum(map(len, tables)), first[0].numel()
    assert last.storage_offset() + last.numel() == first.storage_offset() + rows * width
    return first.detach().as_strided((rows, width), (width, 1))


class LocalTables:
    """Holds the shards that one FBGEMM kernel looks up. They have the same width and optimiser."""

    def __init__(
        self,
        name: str,
        group: TableGroup,
        lookup: Any,
        settings: TableOptimizer,
        rates: Mapping[str, Rates],
        average: float,
    ) -> None:
        self.name, self.group, self.settings = name, group, settings
        self.module, self.shards = lookup.emb_module, lookup.config.embedding_tables
        self.replicated = isinstance(lookup, BatchedDenseEmbeddingBag)
        self.weight = _as_one(self.module.split_embedding_weights())
        rows, width = self.weight.shape
        row_wise = settings.optimizer == "rowwise_adagrad"
        self._padding_scale = padding_scale(settings, group.width, width)
        self.eps = settings.eps * self._padding_scale
        self._tables = [list(rates)[int(shard.name.rsplit("_", 1)[1])] for shard in self.shards]
        self._rates = [rates[table] for table in self._tables]
        self._has_l2 = any(own.l2 for own in rates.values())
        self._is_adam = settings.optimizer == "adam"
        # Whether the kernel's step is corrected afterwards, from a copy of the rows before it.
        self._corrects = self._is_adam or any(own.frozen or own.scale != 1 for own in self._rates)
        self.state: dict[str, Tensor] = {"weight": self.weight}
        if self._is_adam:
            self.state["mean"], self.state["mean_squares"] = self.weight.new_zeros(2, rows, width)
        elif settings.optimizer != "sgd" and self.replicated:
            self.state["squares"] = self.weight.new_zeros(rows, 1 if row_wise else width)
        elif settings.optimizer != "sgd":
            self.state["squares"] = _as_one(
                [states[0] for states in self.module.split_optimizer_states()]
            )
        if settings.optimizer == "ftrl":
            self.state["residual"] = torch.zeros_like(self.weight, dtype=torch.float32)
        elif average:  # an average of FTRL's weights would lose their zeros
            self.state["average"] = torch.zeros_like(self.weight, dtype=torch.float32)
        if "average" in self.state or (self._has_l2 and settings.optimizer != "ftrl"):
            self.state["last_step"] = self.weight.new_zeros(rows, 1, dtype=torch.int32)
        self._per_row = {"last_step", "squares"} if row_wise else {"last_step"}
        self._starts = [
            sum(shard.local_rows for shard in self.shards[:at]) for at in range(len(self.shards))
        ]
        starts = [
            start
            for start, shard in zip(self._starts, self.shards, strict=True)
            for _ in shard.feature_names
        ]
        self._feature_starts = torch.tensor(starts, device=self.weight.device)
        by_shard = [[own.scale, float(own.l2), own.frozen] for own in self._rates]
        self._rates_by_shard = torch.tensor(by_shard, device=self.weight.device)
        self.lazy_updates = LazyUpdates(
            self.state,
            torch.tensor(self._starts, device=self.weight.device),
            self._rates_by_shard[:, 1].contiguous(),
            self.eps,
            power=1 / average if average else 0.0,
        )
        self._only_shrinks = not (self._corrects or "residual" in self.state)
        self._visit: Visit | None = None
        self._seen: tuple[Tensor, Any] | None = None  # a replicated table's rows, on their way
        self._before: Tensor | None = None
        self.step = self.averaged_to = self.earlier_steps = 0
        self.lr = settings.lr
        self._hook_into(lookup)

    def _hook_into(self, lookup: nn.Module) -> None:
        on_cpu = devices.is_cpu(self.weight)
        if on_cpu and self._only_shrinks and not self.replicated and cpu_step.suits(self.weight):
            self._cpu_step = cpu_step.CpuStep(
                self.lazy_updates, [len(s.feature_names) for s in self.shards]
            )
            self.module.forward = self._look_up_on_cpu
        elif not self._only_shrinks or "last_step" in self.state:
            lookup.register_forward_pre_hook(self._note_rows)
            if not on_cpu and self._only_shrinks and self.weight.dtype == torch.float32:
                self.lazy_updates = lazy.on_gpu(self.lazy_updates)
        if self._corrects and not self.replicated:
            lookup.register_forward_hook(lambda *_: self._hold_rows())
        # Otherwise FBGEMM finds the gradient of the ids' weights, which are data.
        unneeded = {
            "feature_requires_grad": torch.zeros_like(self._feature_starts, dtype=torch.int32)
        }
        self.module.register_forward_pre_hook(
            lambda _, arguments, keywords: (arguments, keywords | unneeded), with_kwargs=True
        )

    def set_rate(self, scale: float) -> None:
        self.lr = self.settings.lr * scale * self._padding_scale
        if not self.replicated:
            self.module.set_learning_rate(self._kernel_lr)

    @property
    def _kernel_lr(self) -> float:
        return 1.0 if self._is_adam else self.lr

    def clear(self) -> None:
        """Zeroes the weights, padding included, before they are filled from outside."""
        if not self.replicated:
            self.module.reset_cache_states()
        self.weight.zero_()

    def parts(self) -> Iterator[tuple[str, TensorPart]]:
        """Yields each shard's weights and state, placed as in the whole, unpadded table."""
        if not self.replicated:
            self.module.flush()  # a GPU's cache of tables in host memory
        for start, shard, table in zip(self._starts, self.shards, self._tables, strict=True):
            row, column = (0, 0) if self.replicated else shard.local_metadata.shard_offsets
            for key, tensor in self.state.items():
                width, offset = (1, 0) if key in self._per_row else (self.group.width, column)
                view = tensor[start : start + shard.local_rows, : width - offset]
                copy = (self.replicated and dist.get_rank() > 0) or offset != column
                yield (
                    f"tables/{self.name}/{table}/{key}",
                    TensorPart(view, (row, offset), (shard.num_embeddings, width), copy),
                )

    def _look_up_on_cpu(self, **bags: Tensor) -> Tensor:
        return self._cpu_step.look_up(bags, self.step, self.averaged_to, self.lr)

    @torch.no_grad()
    def _note_rows(self, module: nn.Module, arguments: tuple[Any, ...]) -> None:
        if not module.training:
            return
        (features,) = arguments
        ids = features.values()
        per_feature = features.lengths().view(len(self._feature_starts), -1).sum(1)
        rows = ids + self._feature_starts.repeat_interleave(per_feature, output_size=len(ids))
        if not self.replicated:
            self._start_visit(rows)  # the backward pass will change these rows
            return
        seen = self.weight.new_zeros(len(self.weight)).index_fill_(0, rows, 1)
        self._seen = seen, dist.all_reduce(seen, async_op=True)

    def _start_visit(self, rows: Tensor) -> None:
        if "last_step" in self.state:
            self._visit = self.lazy_updates.visit(rows, self.step, self.averaged_to)
        else:
            self._visit = Visit(distinct(rows, len(self.weight)), missed=rows.new_zeros(()))

    @torch.no_grad()
    def _hold_rows(self) -> None:
        """Copies the rows that have just been looked up, before the kernel's step changes them.

        Adam's rows are then zeroed, so that plain SGD at a rate of 1 leaves exactly minus the
        gradient in them. No gradient depends on them, so autograd is not told.
        """
        if self._visit:
            self._before = take(self.weight, self._visit.rows).float()
            if self._is_adam:
                self.weight.data.index_fill_(0, self._visit.rows, 0)

    @torch.no_grad()
    def finish_step(self) -> None:
        if self._seen:
            (seen, summing), self._seen = self._seen, None
            summing.wait()
            self._start_visit(nonzero_rows(seen))
            if self._corrects:
                self._hold_rows()
        if self.replicated:
            self._replicated_step()
        self.step += 1
        visit, self._visit = self._visit, None
        if visit and not self._only_shrinks:
            self.weight.index_copy_(0, visit.rows, self._updated(visit).to(self.weight.dtype))
        elif visit and self._has_l2:
            self.lazy_updates.shrink(visit, self.lr)

    def _replicated_step(self) -> None:
        """Does for data-parallel tables what the fused kernel does in the backward pass."""
        grad, self.module.weights.grad = self.module.weights.grad.view_as(self.weight), None
        if "squares" not in self.state:
            self.weight.sub_(grad, alpha=self._kernel_lr)
            return
        squares = self.state["squares"]
        if "squares" in self._per_row:
            squares += grad.square().mean(1, keepdim=True)
        else:
            squares.addcmul_(grad, grad)
        self.weight.addcdiv_(grad, squares.sqrt().add_(self.eps), value=-self._kernel_lr)

    def _updated(self, visit: Visit) -> Tensor:
        """Returns the rows' final values, from the values that the kernel's step left."""
        state, rows = self.state, visit.rows
        weight, inverse_step = (
            take(self.weight, rows).float(),
            self.lazy_updates.inverse_step(rows, self.lr),
        )
        before, self._before = self._before, None
        l2: Tensor | float = self._rates[0].l2
        if before is not None or len(set(self._rates)) > 1:
            scale, l2, frozen = self._rates_by_shard[self.lazy_updates.shards_of(rows)].split(1, 1)

        if before is not None:
            if self._is_adam:
                mean, inverse_step = self._adam(rows, grad=-weight)
                weight = before - mean / inverse_step
            weight, inverse_step = before.lerp(weight, scale), inverse_step / scale

        if "residual" in state:
            z = take(state["residual"], rows) - inverse_step * weight
            weight = nn.functional.softshrink(-z, self.settings.l1) / (
                inverse_step + l2 * (self.earlier_steps + self.step)
            )
            state["residual"].index_copy_(0, rows, z + inverse_step * weight)
        elif self._has_l2:
            weight /= 1 + l2 * visit.missed / inverse_step
        return weight if before is None else torch.where(frozen > 0, before, weight)

    def _adam(self, rows: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the mean gradient, and one over the step size.

        Only looked-up rows' means move.
        """
        mean = take(self.state["mean"], rows).lerp_(grad, 1 - BETAS[0])
        squares = take(self.state["mean_squares"], rows).lerp_(grad.square(), 1 - BETAS[1])
        self.state["mean"].index_copy_(0, rows, mean)
        self.state["mean_squares"].index_copy_(0, rows, squares)
        first, second = (1 - beta ** (self.earlier_steps + self.step) for beta in BETAS)
        return mean, squares.sqrt_().add_(self.eps).mul_(first / (self.lr * second**0.5))

    @torch.no_grad()
    def swap_average(self) -> None:
        """Exchanges the weights and their average, block by block."""
        if "average" not in self.state:
            return
        size = max(1, BLOCK_VALUES // self.weight.shape[1])
        for start in range(0, len(self.weight), size):
            weight = self.weight[start : start + size]
            average = self.state["average"][start : start + size]
            if self.averaged_to < self.step:
                rows = torch.arange(start, start + len(weight), device=weight.device)
                last_step = self.state["last_step"][start : start + size]
                self.lazy_updates.extend_average(rows, last_step, self.step, self.averaged_to)
            held = weight.clone()
            weight.copy_(average)
            average.copy_(held)
        self.averaged_to = self.step


def find_lookups(sharded: nn.Module) -> list[Any]:
    """Finds the FBGEMM kernels, which TorchRec keeps in a list that `modules()` does not see."""
    lookups: list[nn.Module] = sharded._lookups  # type: ignore[assignment]
    return [
        module
        for lookup in lookups
        for module in lookup.modules()
        if isinstance(module, BaseBatchedEmbeddingBag)
    ]
