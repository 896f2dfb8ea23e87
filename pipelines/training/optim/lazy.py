"""Applies L2 and weight averaging lazily, to the table rows that a step looks up.

A row that is not looked up costs nothing. It catches up when it is next looked up, from the step at
which it last was. `LazyUpdates` is the definition, and serves any device. docs/models.md has the
formulas.
"""

import logging
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from xdeepfm.model import devices

log = logging.getLogger(__name__)
CHECKED_ROWS = 50


@dataclass
class Visit:
    rows: Tensor  # those of one step. On a GPU some come several times
    missed: Tensor  # (rows, 1): the steps since each was last looked up, this one included


@dataclass
class LazyUpdates:
    state: dict[str, Tensor]  # weight and last_step, and perhaps squares and average
    shard_starts: Tensor
    l2: Tensor  # by shard
    eps: float
    power: float  # of the share of the steps that an average already covers

    def visit(self, looked_up: Tensor, step: int, averaged_to: int) -> Visit:
        """Updates the rows' averages and last steps, before the next step changes the rows."""
        rows = distinct(looked_up, len(self.state["weight"]))
        last_step = take(self.state["last_step"], rows)
        self.extend_average(rows, last_step, step, averaged_to)
        self.state["last_step"].index_fill_(0, rows, step + 1)
        return Visit(rows, step + 1 - last_step)

    def extend_average(self, rows: Tensor, last_step: Tensor, step: int, averaged_to: int) -> None:
        """Brings rows' averages up to a step. Their weights have not changed since `last_step`."""
        if "average" in self.state and step:
            kept = ((last_step - 1).clamp_(min=averaged_to) / step) ** self.power
            weight, average = self.state["weight"], self.state["average"]
            extended = take(weight, rows).float().lerp_(take(average, rows), kept)
            average.index_copy_(0, rows, extended)

    def shrink(self, visit: Visit, lr: float) -> None:
        """Applies, after the step, the L2 of all the steps that each row missed."""
        weight, rows = self.state["weight"], visit.rows
        pull = self.l2[self.shards_of(rows), None] * visit.missed
        shrunk = take(weight, rows).float().div_(1 + pull / self.inverse_step(rows, lr))
        weight.index_copy_(0, rows, shrunk.to(weight.dtype))

    def shards_of(self, rows: Tensor) -> Tensor:
        return torch.bucketize(rows, self.shard_starts[1:], right=True)

    def inverse_step(self, rows: Tensor, lr: float) -> Tensor | float:
        """Returns one over each weight's step size."""
        if "squares" not in self.state:
            return 1 / lr
        return take(self.state["squares"], rows).sqrt_().add_(self.eps).div_(lr)


def on_gpu(plain: LazyUpdates) -> LazyUpdates:
    """Returns the same updates on Triton's kernels, if those run here and give the same result."""
    try:
        from xdeepfm.pipelines.training.optim.triton_lazy import TritonLazyUpdates

        check(TritonLazyUpdates, plain)
    except Exception as error:  # Triton has errors of many kinds for a GPU that it does not suit
        log.warning("The tables' fused kernels are not used on %s: %s", plain.l2.device, error)
        return plain
    return TritonLazyUpdates(**vars(plain))


def check(form: type[LazyUpdates], plain: LazyUpdates) -> None:
    """Raises unless `form` does what the definition does, on a few random rows of such a table."""
    device, results = plain.l2.device, []
    for each in (form, LazyUpdates):
        draw = torch.Generator().manual_seed(0)
        state = {
            name: (5 * torch.rand(CHECKED_ROWS, tensor.shape[1], generator=draw)).to(tensor)
            for name, tensor in plain.state.items()
        }
        starts, l2 = torch.tensor([0, 7, 30]).to(device), torch.tensor([0.1, 0, 2]).to(device)
        lazy_updates = each(**vars(replace(plain, state=state, shard_starts=starts, l2=l2)))
        for step, count in ((5, 20), (6, 0), (7, 300)):
            looked_up = torch.randint(CHECKED_ROWS - 1, (count,), generator=draw).to(device)
            lazy_updates.shrink(lazy_updates.visit(looked_up, step, averaged_to=2), lr=0.3)
        results.append(state)
    if not all(torch.allclose(results[0][name], results[1][name], 1e-4) for name in plain.state):
        raise ArithmeticError("their results differ from PyTorch's")


def take(table: Tensor, rows: Tensor) -> Tensor:
    """Gathers rows.

    On a CPU, NumPy is up to three times as fast for a table larger than the cache.
    """
    if not devices.is_cpu(table):
        return table.index_select(0, rows)
    return torch.from_numpy(table.numpy().take(rows.numpy(), 0))


def distinct(rows: Tensor, count: int) -> Tensor:
    """Drops repeated rows on a CPU.

    A GPU keeps them, since every update gives the repeats one value.
    """
    if not devices.is_cpu(rows):
        return rows
    if count > 32 * len(rows):
        return torch.from_numpy(np.sort(rows.numpy())).unique_consecutive()
    return torch.zeros(count, dtype=torch.bool).index_fill_(0, rows, True).nonzero()[:, 0]


def nonzero_rows(seen: Tensor) -> Tensor:
    """Returns the rows that are not zero.

    A GPU would wait for their count, so it repeats one instead.
    """
    if devices.is_cpu(seen):
        return seen.nonzero()[:, 0]
    return torch.where(seen > 0, torch.arange(len(seen), device=seen.device), seen.argmax())
