"""Joins the towers' optimiser and the tables' into one, for TorchRec's pipeline to call."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from xdeepfm.configs.schema import DenseOptimizer, Train
from xdeepfm.model import devices
from xdeepfm.model.network import Network
from xdeepfm.pipelines.artifacts.checkpoint import Progress
from xdeepfm.pipelines.artifacts.tensors import TensorPart
from xdeepfm.pipelines.training.optim.tables import LocalTables

# The effects of positions are few, and may be far from where they start. At the towers' rate they
# would take hundreds of steps to get there, while the embeddings learned the difference instead.
# At several times this rate, they take over some of what sets the top positions' rows apart.
POSITION_LR = 0.02


def _dense_optimizer(
    parameters: list[torch.nn.Parameter], settings: DenseOptimizer
) -> torch.optim.Optimizer:
    groups: list[dict[str, Any]] = [
        {"params": [p for p in parameters if p.dim() > 1], "weight_decay": settings.l2},
        {"params": [p for p in parameters if p.dim() <= 1]},
    ]
    if settings.optimizer == "sgd":
        return torch.optim.SGD(groups, lr=settings.lr)
    if settings.optimizer == "adagrad":
        return torch.optim.Adagrad(groups, lr=settings.lr)
    adam = torch.optim.Adam(groups, lr=settings.lr, fused=True)
    for p in parameters:  # Adam would make its state at the first step: too late to load into
        adam.state[p] = {
            "step": p.new_zeros(()),
            "exp_avg": torch.zeros_like(p),
            "exp_avg_sq": torch.zeros_like(p),
        }
    return adam


class Optimizer:
    def __init__(self, network: Network, tables: list[LocalTables], train: Train) -> None:
        self.network, self.tables, self.train = network, tables, train
        self._parameters = dict(network.named_parameters())
        effects = network.position_effects.weight if network.position_effects else None
        towers = [each for each in self._parameters.values() if each is not effects]
        self.dense = _dense_optimizer(towers, train.dense)
        self._rates = {self.dense: train.dense.lr}  # by optimiser
        if effects is not None:
            settings = DenseOptimizer("adam", POSITION_LR, l2=0.0)
            self._rates[_dense_optimizer([effects], settings)] = settings.lr
        self._values = {name: value.detach() for name, value in network.state_dict().items()}
        self._floats = {
            name: value for name, value in self._values.items() if value.is_floating_point()
        }
        self._average = {
            name: value.clone() for name, value in self._floats.items() if train.average
        }
        self._rate: float | None = None
        self.steps = 0

    def set_position(self, progress: Progress) -> None:
        self.steps = progress.step
        for tables in self.tables:
            tables.step, tables.averaged_to = progress.step, progress.validated_step
            tables.earlier_steps = progress.earlier_steps

    def set_rate(self, scale: float) -> None:
        if scale == self._rate:
            return
        self._rate = scale
        for optimizer, lr in self._rates.items():
            for group in optimizer.param_groups:
                group["lr"] = lr * scale
        for tables in self.tables:
            tables.set_rate(scale)

    def zero_grad(self) -> None:
        for optimizer in self._rates:
            optimizer.zero_grad()

    def step(self) -> None:
        # The towers alone are clipped: which tables have a gradient depends on the plan.
        if self.train.clip_norm:
            self._clip(self.train.clip_norm)
        for optimizer in self._rates:
            optimizer.step()
        if self.network.position_effects:
            self.network.position_effects.move_top_into(self.network.bias)
        for tables in self.tables:
            tables.finish_step()
        self.steps += 1
        if self._average:
            kept = ((self.steps - 1) / self.steps) ** (1 / self.train.average)
            torch._foreach_lerp_(
                list(self._average.values()), list(self._floats.values()), 1 - kept
            )

    def _clip(self, limit: float) -> None:
        parameters = [each for each in self._parameters.values() if each.grad is not None]
        norm = get_total_norm([cast(Tensor, each.grad) for each in parameters], foreach=True)
        # Most steps need no scaling, but only a CPU can look at the norm without waiting.
        if not (devices.is_cpu(norm) and norm <= limit):
            clip_grads_with_norm_(parameters, limit, norm, foreach=True)

    @contextlib.contextmanager
    def exported_weights(self) -> Iterator[None]:
        """Swaps in the weights to be exported: averaged, with rank 0's batch-norm statistics."""
        held = {name: value.clone() for name, value in self._floats.items()}
        self._assign(self._average)
        for name in self._floats:
            if name not in self._parameters:
                dist.broadcast(self._floats[name], 0)
        for tables in self.tables:
            tables.swap_average()
        yield
        for tables in self.tables:
            tables.swap_average()
        self._assign(held)

    def _assign(self, values: Mapping[str, Tensor]) -> None:
        for name, value in values.items():
            self._floats[name].copy_(value)

    def parts(self) -> list[tuple[str, TensorPart]]:
        """Returns this rank's part of every tensor that a checkpoint holds."""
        whole = {f"network/{name}/weight": value for name, value in self._values.items()}
        whole |= {f"network/{name}/average": value for name, value in self._average.items()}
        states = {each: state for own in self._rates for each, state in own.state.items()}
        for name, parameter in self._parameters.items():
            state = states.get(parameter, {})
            whole |= {f"network/{name}/{key}": value for key, value in state.items()}
        parts = [
            (name, TensorPart.whole(value, copy=dist.get_rank() > 0))
            for name, value in whole.items()
        ]
        return parts + [part for tables in self.tables for part in tables.parts()]
