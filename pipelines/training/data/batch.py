"""Turns Arrow rows into the batches that TorchRec's pipeline moves, ahead of the step."""

import queue
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor
from torchrec.streamable import Pipelineable

from xdeepfm.model.fields import InputLayout
from xdeepfm.model.network import Network
from xdeepfm.pipelines.artifacts.dataset import StoredDataset
from xdeepfm.pipelines.features.bags import VALUE, dense_values
from xdeepfm.pipelines.features.forest import Forest
from xdeepfm.pipelines.features.labels import TaskLabels
from xdeepfm.pipelines.features.positions import POSITION, position_indices
from xdeepfm.pipelines.training.data import hiding
from xdeepfm.pipelines.training.data.loader import Loader, RankRows
from xdeepfm.pipelines.training.data.sparse import CompactBags
from xdeepfm.pipelines.training.distributed.ranks import Ranks

AHEAD = 4  # batches, each made by a thread of its own
MOST_BATCH_ROWS = 2**25
CLOSING_SECONDS = 10


@dataclass
class Batch(Pipelineable):  # type: ignore[misc]
    sparse: CompactBags | KeyedJaggedTensor  # the ids, which `to` turns into TorchRec's form
    dense: Tensor  # (B, values): see model/fields.py
    labels: Tensor
    weights: Tensor
    rows: RankRows  # stays on the host, for the metrics
    tasks: Tensor | None = None  # (2, B, T - 1): the other tasks' labels, and their weights
    groups: Tensor | None = None  # (B,), for a listwise loss: see `RankRows`
    positions: Tensor | None = None  # (B,) indices among the dataset's positions

    @classmethod
    def of(
        cls,
        rows: RankRows,
        layout: InputLayout,
        tasks: np.ndarray | None = None,
        pinned: bool = False,
        positions: np.ndarray | None = None,
    ) -> "Batch":
        def tensor(values: np.ndarray, dtype: type = np.float32) -> Tensor:
            made = torch.from_numpy(values.astype(dtype, order="C", copy=False))
            return made.pin_memory() if pinned else made

        numbers = rows.rows.columns([f"{VALUE}:{name}" for name in layout.dense_widths])
        return cls(
            CompactBags.of(rows.rows, layout, pinned),
            tensor(dense_values(numbers, layout.dense_widths)),
            tensor(rows.column("label")),
            tensor(rows.weights()),
            rows,
            None if tasks is None else tensor(tasks),
            None if rows.groups is None else tensor(rows.groups, np.int32),
            None if positions is None else tensor(positions, np.int64),
        )

    def to(self, device: torch.device, non_blocking: bool) -> "Batch":
        tensors = {name: part for name, part in vars(self).items() if isinstance(part, Tensor)}
        sparse = self.sparse.to(device, non_blocking)
        sent = {name: part.to(device, non_blocking=non_blocking) for name, part in tensors.items()}
        return Batch(sparse, rows=self.rows, **sent)

    def record_stream(self, stream: torch.Stream) -> None:
        for part in vars(self).values():
            if isinstance(part, Tensor | KeyedJaggedTensor):
                part.record_stream(stream)


class Batches:
    """Makes this rank's batches of a dataset, with the fields that a network reads."""

    def __init__(
        self,
        dataset: StoredDataset,
        network: Network,
        forest: Forest | None,
        batch_size: int,
        seed: int,
        ranks: Ranks,
    ) -> None:
        self.dataset, self.forest, self.seed, self.ranks = dataset, forest, seed, ranks
        self._layout, self.tasks = network.input_layout(), TaskLabels(dataset.tasks, dataset.data)
        self._loaders = {
            name: Loader(dataset.url, split, batch_size, ranks.rank, ranks.size)
            for name, split in dataset.splits.items()
        }
        training = dataset.splits["train"]
        self._training = Loader(
            dataset.url, training, batch_size, ranks.rank, ranks.size, training.longest_group > 0
        )
        self.mean_weight = (training.weight or 1.0) / training.rows  # of a training row
        self.hidden: Mapping[str, float] = {}  # by feature: the share of training ids to hide
        self._waited = 0.0

    def steps(self, split: str) -> int:
        return self._loaders[split].steps

    def training_rows(self) -> int:
        """Returns the rows in each of this rank's batches. A short batch is padded to that size."""
        return len(self._training.slots)

    def training(self, first_step: int, last_step: int) -> Generator[Batch, None, None]:
        """Yields the training batches, epoch after epoch, each epoch in an order of its own."""
        unread = () if self.forest else unread_columns(self.dataset.fields, self._layout)

        def epochs() -> Iterator[RankRows]:
            first_epoch, start = divmod(first_step, self.steps("train"))
            for epoch in range(first_epoch, last_step // self.steps("train")):
                yield from self._training.read((self.seed, epoch), start, unread)
                start = 0

        def batch(step: int, rows: RankRows) -> Batch:
            if self.hidden:
                slots = self._training.slots if rows.groups is None else rows.groups
                places, grouped = step * MOST_BATCH_ROWS + slots, rows.groups is not None
                table = hiding.hidden(rows.table, self.hidden, self.seed, places, grouped)
                rows = rows.with_table(table)
            return self._batch(rows)

        jobs = (partial(batch, step, rows) for step, rows in enumerate(epochs(), first_step))
        return prefetched(jobs, self._note_wait)

    def in_order(self, split: str) -> Generator[Batch, None, None]:
        def batch(rows: RankRows) -> Batch:
            made = self._batch(rows)
            _ = made.rows.table  # the metrics need it, and should not have to make it
            return made

        jobs = (partial(batch, rows) for rows in self._loaders[split].read())
        return prefetched(jobs, lambda seconds: None)

    def take_wait(self) -> float:
        """Returns the seconds that training has waited for data since the last call."""
        waited, self._waited = self._waited, 0.0
        return waited

    def _note_wait(self, seconds: float) -> None:
        self._waited += seconds

    def _batch(self, rows: RankRows) -> Batch:
        if self.forest:
            rows = rows.with_table(self.forest.leaves(rows.table))
        tasks = self._task_targets(rows) if self.tasks.tasks else None
        known = self.dataset.positions
        positions = position_indices(known, rows.column(POSITION)) if known else None
        return Batch.of(rows, self._layout, tasks, self.ranks.device.type == "cuda", positions)

    def _task_targets(self, rows: RankRows) -> np.ndarray:
        """Returns the other tasks' labels and weights.

        The main task undoes the sampling of its negatives by a shift. The others cannot, so for
        them a negative row weighs as many rows as it stands for, and the mean weight stays 1.
        """
        labels = self.tasks.matrix({name: rows.column(name) for name in self.tasks.columns})
        split = self.dataset.splits["train"]
        log_rows = (
            split.positives + (split.rows - split.positives) / self.dataset.data.keep_negatives
        )
        own = rows.weights() * self.tasks.unsampled(labels) * (split.rows / log_rows)
        weights = own[:, None] * self.tasks.weights(labels, self.dataset.task_infos)
        return np.stack([np.nan_to_num(labels), weights])[:, :, 1:]


def unread_columns(fields: Iterable[str], layout: InputLayout) -> set[str]:
    return {f"{VALUE}:{name}" for name in fields if name not in layout.dense_widths}


def prefetched(
    jobs: Iterable[Callable[[], Batch]], waited: Callable[[float], None]
) -> Generator[Batch, None, None]:
    """Yields each job's batch in order, and tells `waited` how long each was waited for.

    One thread draws on `jobs`, which only says where the rows lie. Others make the batches.
    """
    ready: queue.Queue[Future[Batch] | BaseException | None] = queue.Queue(AHEAD)
    closed = threading.Event()

    def fill() -> None:
        try:
            with ThreadPoolExecutor(AHEAD) as makers:
                for job in jobs:
                    ready.put(makers.submit(job))
                    if closed.is_set():
                        return
            ready.put(None)
        except BaseException as error:
            ready.put(error)

    filler = threading.Thread(target=fill, daemon=True)
    filler.start()
    try:
        while True:
            start = time.perf_counter()
            item = ready.get()
            if isinstance(item, BaseException):
                raise item
            if item is None:
                return
            batch = item.result()
            waited(time.perf_counter() - start)
            yield batch
    finally:
        closed.set()
        while not ready.empty():
            ready.get()
        filler.join(CLOSING_SECONDS)  # a thread that frees a tensor as Python exits aborts it
