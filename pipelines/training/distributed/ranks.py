"""Joins this process to the other ranks, and offers the small collectives that they share."""

import contextlib
import os
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from xdeepfm.configs.errors import JobError, UserError
from xdeepfm.configs.schema import Train
from xdeepfm.pipelines.runtime import extras

T = TypeVar("T")
START = timedelta(minutes=2)  # the least wait for ranks that are still importing


@dataclass(frozen=True)
class Ranks:
    """Describes this rank. Batches travel on the default group; the other two are always gloo's."""

    rank: int
    size: int
    device: torch.device
    control: Any  # for decisions and metrics, while the next batch's ids are in flight
    background: Any  # for the thread that writes checkpoints, and other long waits

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def from_leader(self, compute: Callable[[], T], group: Any = None) -> T:
        """Computes on rank 0, and gives every rank the result or the UserError."""
        outcome: list[Any] = [None, None]
        if self.is_leader:
            try:
                outcome[0] = compute()
            except UserError as error:
                outcome[1] = error
        dist.broadcast_object_list(outcome, 0, group or self.control)
        if outcome[1]:
            raise outcome[1]
        return outcome[0]

    def gather(self, value: T, group: Any = None) -> list[T]:
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group or self.control)
        return values

    def wait_for_slowest(self) -> None:
        """Waits for work that may take one rank far longer than `train.timeout`.

        Do not call it in a save.
        """
        dist.barrier(self.background)

    def sum(self, *values: float) -> list[float]:
        totals = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(totals, group=self.control)
        return totals.tolist()

    def mean(self, values: torch.Tensor) -> torch.Tensor:
        """Returns the ranks' mean of a tensor on the CPU."""
        shares = values / self.size
        dist.all_reduce(shares, group=self.control)
        return shares

    def are_alike(self) -> bool:
        """Says whether all ranks have what decides the rounding of CPU arithmetic in common."""
        own = dict(torch.cpu.get_capabilities()), torch.get_num_threads(), str(torch.__version__)
        return all(each == own for each in self.gather(own))


def is_lost_contact(error: Exception) -> bool:
    """Recognises a lost peer. gloo raises a plain RuntimeError, so only its text tells."""
    signs = ("gloo", "pair closure", "Connection reset by", "Connection closed by")
    return isinstance(error, dist.DistError) or any(sign in str(error) for sign in signs)


def _fresh_store(timeout: timedelta) -> tuple[dist.Store, int, int]:
    """Returns a store for this attempt alone, with this rank and the number of ranks.

    torchrun keeps one store across restarts, so ranks would read their dead peers' addresses, and
    its restart count differs between nodes. So rank 0 answers each new token with a new prefix.
    """
    store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    token, deadline = uuid.uuid4().hex, time.monotonic() + timeout.total_seconds()
    if rank:
        store.set(f"token/{rank}", token)
        token = store.get(f"prefix/{token}").decode()
    store.add(f"joined/{token}", 1)
    while not rank and store.add(f"joined/{token}", 0) < size:
        if time.monotonic() > deadline:
            raise dist.DistStoreError(f"Not all of the {size} ranks joined.")
        for other in range(1, size):
            store.set(f"prefix/{store.get(f'token/{other}').decode()}", token)
        time.sleep(0.02)
    return dist.PrefixStore(token, store), rank, size


def _file_store(path: str, timeout: timedelta) -> tuple[dist.Store, int, int]:
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store = dist.FileStore(path, size)
    store.set_timeout(timeout)
    return store, rank, size


@contextlib.contextmanager
def join_ranks(train: Train, store_file: str | None = None) -> Iterator[Ranks]:
    """Joins the group that torchrun's environment describes: NCCL on GPUs, gloo on CPUs.

    Ranks on one machine may meet through `store_file`, in place of torchrun's TCP store.
    """
    if "RANK" not in os.environ:
        raise UserError("Start this with torchrun, or run `xdeepfm train`, which does.")
    local_rank, local_size = int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cpu")
    if train.device == "cuda" or (train.device == "auto" and torch.cuda.is_available()):
        if not torch.cuda.is_available() and (fault := extras.driver_fault()):
            raise JobError(fault)
        if local_size > torch.cuda.device_count():
            raise UserError(
                f"Each rank needs a GPU, and this machine has {torch.cuda.device_count()} for "
                f"{local_size}. Lower train.nproc, or set train.device=cpu."
            )
        device = torch.device("cuda", local_rank)
        torch.cuda.set_device(device)
        extras.check_gpu(
            torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device)
        )
    elif train.host_cache:
        raise UserError(
            "train.host_cache needs GPUs. On CPUs the tables are in host memory already."
        )
    # L2 takes unused weights towards zero, and subnormal numbers make a CPU several times slower.
    torch.set_flush_denormal(True)
    timeout = timedelta(seconds=train.timeout)
    start = max(timeout, START)
    store, rank, size = _file_store(store_file, start) if store_file else _fresh_store(start)
    if size == local_size:  # no other machine needs to reach these ranks
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=timeout, world_size=size, rank=rank, store=store)
    control = dist.new_group(backend="gloo", timeout=timeout)
    background = dist.new_group(backend="gloo", timeout=max(timeout, timedelta(hours=1)))
    yield Ranks(rank, size, device, control, background)
    # Not in `finally`: after a failure, this would wait for peers that never come.
    dist.barrier(control)
    dist.destroy_process_group()
