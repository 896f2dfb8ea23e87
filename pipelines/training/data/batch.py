"""Arrow rows as the batches that TorchRec's pipeline moves, made ahead of the step."""

import itertools
import queue
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor
from torchrec.streamable import Pipelineable

from xdeepfm.model.fields import InputLayout
from xdeepfm.model.network import Network
from xdeepfm.pipelines.artifacts.dataset import StoredDataset
from xdeepfm.pipelines.features.bags import IDS, VALUE, dense_values, joined, places_of
from xdeepfm.pipelines.features.forest import Forest
from xdeepfm.pipelines.features.tasks import TaskLabels
from xdeepfm.pipelines.networks import lookup_names
from xdeepfm.pipelines.training.data import blocks, hiding
from xdeepfm.pipelines.training.data.loader import Loader, RankRows
from xdeepfm.pipelines.training.distributed.ranks import Ranks

AHEAD = 4  # batches
MOST_BATCH_ROWS = 2**25


@dataclass
class Batch(Pipelineable):  # type: ignore[misc]
    sparse: KeyedJaggedTensor  # ids, each with a weight
    dense: Tensor  # (B, values): see model/fields.py
    labels: Tensor
    weights: Tensor
    rows: RankRows  # stays on the host, for the metrics
    tasks: Tensor | None = None  # (2, B, T - 1): the other tasks' labels, and their weights

    @classmethod
    def of(cls, rows: RankRows, layout: InputLayout) -> "Batch":
        histories = (f"{IDS}:{name}" for name in layout.sequences)
        table = rows.run.to_arrow(
            ["label", *histories, *(f"{VALUE}:{n}" for n in layout.dense_widths)]
        )
        places = (places_of(table, name, length) for name, length in layout.sequences.items())
        bags = joined(
            [blocks.bags_of(rows.run, layout.bags), *places]
        )  # as `lookup_names` has them
        jagged = KeyedJaggedTensor(
            keys=lookup_names(layout),
            values=torch.from_numpy(bags.ids),
            weights=torch.from_numpy(bags.weights),
            lengths=torch.from_numpy(bags.lengths).flatten(),
            stride=len(table),
            length_per_key=bags.lengths.sum(1).tolist(),
        )
        values = torch.from_numpy(dense_values(table, layout.dense_widths))
        labels = torch.tensor(table["label"].to_numpy(), dtype=torch.float32)
        return cls(jagged, values, labels, torch.from_numpy(rows.weights()), rows)

    def to(self, device: torch.device, non_blocking: bool) -> "Batch":
        return self._map(lambda part: part.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> "Batch":
        return self._map(lambda part: part.pin_memory())

    def record_stream(self, stream: torch.Stream) -> None:
        for part in (self.sparse, self.dense, self.labels, self.weights, self.tasks):
            if part is not None:
                part.record_stream(stream)

    def _map(self, move: Callable[[Tensor], Tensor]) -> "Batch":
        sparse, dense = move(self.sparse), move(self.dense)
        tasks = None if self.tasks is None else move(self.tasks)
        return Batch(sparse, dense, move(self.labels), move(self.weights), self.rows, tasks)


class Batches:
    """This rank's batches of a dataset, with the fields that a network reads."""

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
        self.mean_weight = (training.weight or 1.0) / training.rows  # of a training row
        self.hidden: Mapping[str, float] = {}  # by feature: the share of training ids to hide
        self._waited = 0.0

    def steps(self, split: str) -> int:
        return self._loaders[split].steps

    def training_rows(self) -> int:
        """In each of this rank's batches, since a short one is filled up."""
        return len(self._loaders["train"].slots)

    def training(self, first_step: int, last_step: int) -> Generator[Batch, None, None]:
        """Epoch after epoch, each in an order of its own."""
        unread = () if self.forest else unread_columns(self.dataset.fields, self._layout)

        def epochs() -> Iterator[RankRows]:
            first_epoch, start = divmod(first_step, self.steps("train"))
            for epoch in range(first_epoch, last_step // self.steps("train")):
                yield from self._loaders["train"].read((self.seed, epoch), start, unread)
                start = 0

        def hiding_ids(step: int, rows: RankRows) -> RankRows:
            places = step * MOST_BATCH_ROWS + self._loaders["train"].slots
            return RankRows.of(hiding.hidden(rows.table, self.hidden, self.seed, places), rows.real)

        stream = map(hiding_ids, itertools.count(first_step), epochs()) if self.hidden else epochs()
        return _prefetched(map(self._batch, stream), self._note_wait)

    def in_order(self, split: str) -> Generator[Batch, None, None]:
        return _prefetched(map(self._batch, self._loaders[split].read()), lambda seconds: None)

    def take_wait(self) -> float:
        """The seconds that training has waited for data since the last call."""
        waited, self._waited = self._waited, 0.0
        return waited

    def _note_wait(self, seconds: float) -> None:
        self._waited += seconds

    def _batch(self, rows: RankRows) -> Batch:
        if self.forest:
            rows = RankRows.of(self.forest.leaves(rows.table), rows.real)
        batch = Batch.of(rows, self._layout)
        if self.tasks.tasks:
            batch.tasks = self._task_targets(rows)
        return batch.pin_memory() if self.ranks.device.type == "cuda" else batch

    def _task_targets(self, rows: RankRows) -> Tensor:
        """The main task undoes the sampling of its negatives by a shift. The others cannot, so for
        them a negative row weighs as many as it stands for, and the mean weight stays 1."""
        labels, split = self.tasks.matrix(rows.table), self.dataset.splits["train"]
        log_rows = (
            split.positives + (split.rows - split.positives) / self.dataset.data.keep_negatives
        )
        own = rows.weights() * self.tasks.unsampled(labels) * (split.rows / log_rows)
        weights = own[:, None] * self.tasks.weights(labels, self.dataset.task_infos)
        return torch.tensor(
            np.stack([np.nan_to_num(labels), weights])[:, :, 1:], dtype=torch.float32
        )


def unread_columns(fields: Iterable[str], layout: InputLayout) -> set[str]:
    return {f"{VALUE}:{name}" for name in fields if name not in layout.dense_widths}


def _prefetched(
    source: Iterable[Batch], waited: Callable[[float], None]
) -> Generator[Batch, None, None]:
    """Draws on `source` in a thread, and tells `waited` how long each batch was waited for."""
    ready: queue.Queue[Batch | BaseException | None] = queue.Queue(AHEAD)
    closed = threading.Event()

    def fill() -> None:
        try:
            for batch in source:
                ready.put(batch)
                if closed.is_set():
                    return
            ready.put(None)
        except BaseException as error:
            ready.put(error)

    threading.Thread(target=fill, daemon=True).start()
    try:
        while True:
            start = time.perf_counter()
            item = ready.get()
            waited(time.perf_counter() - start)
            if isinstance(item, BaseException):
                raise item
            if item is None:
                return
            yield item
    finally:
        closed.set()
        while not ready.empty():
            ready.get()
