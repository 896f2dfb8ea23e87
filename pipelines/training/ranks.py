"""This process's place among the ranks."""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Train

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """Batches travel on the default group. The other two are gloo's, whatever the device."""

    rank: int
    size: int
    device: torch.device
    control: Any  # for decisions and metrics, while the next batch's ids are in flight
    background: Any  # for the thread that finishes checkpoints

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def from_leader(self, compute: Callable[[], T]) -> T:
        """Rank 0 computes, and every rank gets its result or its UserError."""
        outcome: list[Any] = [None, None]
        if self.leads:
            try:
                outcome[0] = compute()
            except UserError as error:
                outcome[1] = error
        dist.broadcast_object_list(outcome, 0, self.control)
        if outcome[1]:
            raise outcome[1]
        return outcome[0]

    def gather(self, value: T, group: Any = None) -> list[T]:
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group or self.control)
        return values

    def sum(self, *values: float) -> list[float]:
        totals = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(totals, group=self.control)
        return totals.tolist()


@contextlib.contextmanager
def join_ranks(train: Train) -> Iterator[Ranks]:
    """Joins the group that torchrun's environment describes: NCCL on GPUs, gloo on CPUs."""
    if "RANK" not in os.environ:
        raise UserError("Start this with torchrun, or run `xdeepfm train`, which does.")
    local_rank, local_size = int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cpu")
    if train.device == "cuda" or (train.device == "auto" and torch.cuda.is_available()):
        if local_size > torch.cuda.device_count():
            raise UserError(
                f"Each rank needs a GPU, and this machine has {torch.cuda.device_count()} for "
                f"{local_size}. Lower train.nproc, or set train.device=cpu."
            )
        device = torch.device("cuda", local_rank)
        torch.cuda.set_device(device)
    elif train.host_cache:
        raise UserError(
            "train.host_cache needs GPUs. On CPUs the tables are in host memory already."
        )
    # L2 takes unused weights towards zero, and subnormal numbers make a CPU several times slower.
    torch.set_flush_denormal(True)
    timeout = timedelta(seconds=train.timeout)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timeout)
    control = dist.new_group(backend="gloo", timeout=timeout)
    background = dist.new_group(backend="gloo", timeout=max(timeout, timedelta(hours=1)))
    yield Ranks(dist.get_rank(), dist.get_world_size(), device, control, background)
    # Not in `finally`: after a failure, this would wait for peers that never come.
    dist.barrier(control)
    dist.destroy_process_group()
