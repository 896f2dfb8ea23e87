"""Measures each feature's importance to each task, by shuffling it between validation rows.

Every row's loss is compared with its own loss before the shuffle. The intervals treat a group of
rows as one draw, since the rows of a user or a request are not independent.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import torch

from xdeepfm.configs.schema import Config
from xdeepfm.configs.tasks import PROBABILITY
from xdeepfm.model.network import Network
from xdeepfm.pipelines.artifacts.bundle import Bundle
from xdeepfm.pipelines.artifacts.dataset import StoredDataset
from xdeepfm.pipelines.artifacts.dataset_files import ShardReader
from xdeepfm.pipelines.artifacts.results import FeatureImportance, TaskImportance
from xdeepfm.pipelines.evaluation.ranking import GroupMean
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.features.labels import TaskLabels

MAX_CELLS = 2**23  # rows times fields, over all the passes of a short run's measurement
LONG_RUN_FACTOR = 8  # a run with many training rows measures up to this many times as many rows


class LoadedModel(Protocol):
    """What is needed of an exported model. Scoring's `Predictor` provides it."""

    bundle: Bundle
    config: Config
    encoder: Encoder
    network: Network
    shift: float  # is added to the logits, to undo the down-sampling of negatives

    def batches(self, rows: pa.RecordBatch) -> Iterator[dict[str, torch.Tensor]]: ...

    def at_logged_positions(self, rows: pa.RecordBatch, outputs: torch.Tensor) -> torch.Tensor: ...

    def position_effects(self) -> Sequence[Mapping[str, Any]]: ...


def sample_size(dataset: StoredDataset) -> int:
    """Returns a number of rows whose passes cost little beside the training itself."""
    fields = len(dataset.fields)
    least = max(32, min(4096, MAX_CELLS // fields**2))
    return int(
        np.clip(dataset.splits["train"].rows // (2 * fields), least, LONG_RUN_FACTOR * least)
    )


def validation_sample(dataset: StoredDataset, size: int) -> pa.RecordBatch:
    """Returns the first validation rows, which are a random sample as the shards are shuffled."""
    split, blocks = dataset.splits["valid"], list[pa.RecordBatch]()
    for shard in split.shards:
        reader = ShardReader(dataset.url, shard)
        for number in range(-(-shard.rows // split.block_rows)):
            blocks.append(reader.block(number))
            if sum(map(len, blocks)) >= size:
                return pa.concat_batches(blocks).slice(0, size)
    return pa.concat_batches(blocks)


def stored_columns(encoder: Encoder, feature: str) -> list[str]:
    return [f"{part}:{feature}" for part in encoder.kinds[feature].stored_columns(feature)]


class Shuffler:
    """Scores rows with chosen features shuffled. A feature is shuffled alike every time."""

    def __init__(self, model: LoadedModel, rows: pa.RecordBatch, seed: int = 0) -> None:
        self.model, self.rows = model, rows
        self._seeds = {name: [seed, index] for index, name in enumerate(model.config.features)}

    @torch.inference_mode()
    def towers(self, *shuffled: str) -> dict[str, np.ndarray]:
        """Returns each tower's (B, T) outputs."""
        rows = self.rows
        for feature in shuffled:
            order = np.random.default_rng(self._seeds[feature]).permutation(len(rows))
            for name in stored_columns(self.model.encoder, feature):
                rows = rows.set_column(
                    rows.schema.get_field_index(name), name, rows[name].take(order)
                )
        parts = list(map(self.model.network.tower_logits, self.model.batches(rows)))
        return {
            name: torch.cat([part[name] for part in parts]).double().numpy() for name in parts[0]
        }

    def total(self, towers: dict[str, np.ndarray]) -> np.ndarray:
        """Returns the whole model's (B, T) outputs, with no position."""
        outputs = np.sum(list(towers.values()), 0) + self.model.network.bias.detach().numpy()
        outputs[:, 0] += self.model.shift
        return outputs

    def outputs(self, *shuffled: str) -> np.ndarray:
        """Returns the whole model's (B, T) outputs at the positions where the rows were shown."""
        total = torch.from_numpy(self.total(self.towers(*shuffled)))
        with torch.no_grad():
            return self.model.at_logged_positions(self.rows, total).numpy()


class RowLosses:
    """Gives each row's loss at each task: the logloss, or a regression's share of 1 - R².

    A conditional task counts only the rows where its condition happened. On all rows, the features
    that predict the condition would seem to be its own.
    """

    def __init__(self, model: LoadedModel, rows: pa.RecordBatch) -> None:
        config, specs = model.config, model.network.tasks
        tasks = TaskLabels(config.tasks, config.data)
        labels = tasks.matrix(rows).astype(np.float64)
        self.names = [PROBABILITY, *config.tasks]
        self.is_binary = np.array([True, *(spec.is_binary for spec in specs)])
        self.weights = (~np.isnan(labels)).astype(np.float64)  # (B, T)
        if config.data.weight:
            self.weights *= rows["weight"].to_numpy()[:, None]
        self._labels, self._variances = np.nan_to_num(labels), np.ones(len(self.names))
        for index, spec in enumerate(specs, 1):
            weights, own = self.weights[:, index], self._labels[:, index]
            weights *= tasks.reached(spec.name, labels)
            if not spec.is_binary and weights.any():
                own[:] = (own - spec.mean) / spec.deviation  # as the network predicts it
                squares = (own - np.average(own, weights=weights)) ** 2
                self._variances[index] = max(np.average(squares, weights=weights), 1e-9)

        groups = rows["group"].to_numpy() if config.data.group else np.zeros(len(rows), np.int64)
        numbers = np.unique(groups, return_inverse=True)[1]
        self._draws = np.where(groups != 0, numbers, len(rows) + np.arange(len(rows)))

    def of(self, outputs: np.ndarray) -> np.ndarray:
        """Returns the (B, T) losses of (B, T) outputs."""
        logloss = np.logaddexp(0, outputs) - self._labels * outputs
        return np.where(self.is_binary, logloss, (outputs - self._labels) ** 2 / self._variances)

    def mean(self, values: np.ndarray, task: int) -> GroupMean:
        """Returns the weighted mean of one task's column of (B, T) values."""
        weights = np.bincount(self._draws, self.weights[:, task])
        sums = np.bincount(self._draws, self.weights[:, task] * values[:, task])
        mean, used = GroupMean(), weights > 0
        mean.add(sums[used] / weights[used], weights[used])
        return mean


def measure_importance(shufflers: Sequence[Shuffler]) -> dict[str, TaskImportance]:
    """Returns the importance for each task that has labels, averaged over a sample's shuffles."""
    first = shufflers[0]
    losses = RowLosses(first.model, first.rows)
    plain = losses.of(first.outputs())
    by_task: list[dict[str, FeatureImportance]] = [{} for _ in losses.names]
    for feature in first.model.config.features:
        rises = np.mean([losses.of(each.outputs(feature)) for each in shufflers], 0) - plain
        for task, features in enumerate(by_task):
            mean = losses.mean(rises, task)
            if (value := mean.mean()) is not None:
                features[feature] = {"value": value, "interval": mean.interval()}
    return {
        losses.names[task]: {
            "metric": "logloss" if losses.is_binary[task] else "r2",
            "rows": int(np.count_nonzero(losses.weights[:, task])),
            "loss": losses.mean(plain, task).mean() or 0.0,
            "features": dict(sorted(features.items(), key=lambda item: -item[1]["value"])),
        }
        for task, features in enumerate(by_task)
        if features
    }
