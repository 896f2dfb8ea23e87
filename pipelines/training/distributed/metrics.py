"""Computes a split's metrics over all ranks, with each row counted once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from xdeepfm.configs.schema import Config
from xdeepfm.configs.tasks import PROBABILITY
from xdeepfm.pipelines.artifacts.dataset import StoredDataset
from xdeepfm.pipelines.artifacts.results import BlendTradeoffs, Metrics
from xdeepfm.pipelines.evaluation.blends import BlendSample, blend_of, ranked_rows
from xdeepfm.pipelines.evaluation.metrics import ScoreHistogram
from xdeepfm.pipelines.evaluation.orders import order_metrics
from xdeepfm.pipelines.evaluation.ranking import (
    GroupSpill,
    RankingMeans,
    chance_by_group,
    metrics_by_group,
)
from xdeepfm.pipelines.evaluation.slices import NewIdMetrics, SliceMetrics
from xdeepfm.pipelines.evaluation.tasks import TaskMetrics
from xdeepfm.pipelines.features.labels import TaskLabels
from xdeepfm.pipelines.training.data.loader import RankRows
from xdeepfm.pipelines.training.distributed.ranks import Ranks

_GROUPED = np.dtype([("group", "i8"), ("logit", "f4"), ("label", "f4"), ("weight", "f4")])
SPILL_ROWS = 1_000_000  # in a file, and so in memory at once


class GroupedMetrics:
    """Sends each row to the rank that owns its group, which keeps it on disk until the end."""

    def __init__(self, ranks: Ranks, rows: int, top_k: int) -> None:
        self.ranks, self.top_k = ranks, top_k
        self.spill = GroupSpill(_GROUPED, files=-(-rows // ranks.size // SPILL_ROWS))

    def add(self, *columns: np.ndarray) -> None:
        """Adds a step's rows, leaving out those with no group.

        Every rank must call this at each step.
        """
        rows: np.ndarray = np.rec.fromarrays(columns, dtype=_GROUPED)
        rows = rows[rows["group"] != 0]
        owners = rows["group"] % self.ranks.size
        sizes = torch.from_numpy(np.bincount(owners, minlength=self.ranks.size) * _GROUPED.itemsize)
        coming = torch.empty_like(sizes)
        dist.all_to_all_single(coming, sizes, group=self.ranks.control)
        received = torch.empty(int(coming.sum()), dtype=torch.uint8)
        sent = torch.from_numpy(np.asarray(rows[np.argsort(owners)]).view(np.uint8))
        dist.all_to_all_single(
            received, sent, coming.tolist(), sizes.tolist(), group=self.ranks.control
        )
        self.spill.add(np.frombuffer(received.numpy().tobytes(), _GROUPED))

    def metrics(self) -> Metrics:
        found = RankingMeans()
        for rows in self.spill.parts():
            groups, labels, weights = rows["group"], rows["label"], rows["weight"]
            found.add(metrics_by_group(groups, rows["logit"], labels, weights, self.top_k))
            found.add(chance_by_group(groups, labels, weights, self.top_k))
        for mean in found.means.values():
            mean.sums = np.array(self.ranks.sum(*mean.sums))
        return found.metrics(self.top_k)


class SplitMetrics:
    """Collects a split's metrics. Every rank adds its rows at each step, and gets the result."""

    def __init__(
        self,
        ranks: Ranks,
        rows: int,
        top_k: int | None = None,
        slices: Sequence[SliceMetrics] = (),
        new_ids: Sequence[NewIdMetrics] = (),
        tasks: TaskMetrics | None = None,
    ) -> None:
        """Starts with no rows. `top_k` is None if the rows have no groups."""
        self.ranks, self.slices, self.new_ids = ranks, slices, new_ids
        self._fields: list[SliceMetrics | NewIdMetrics] = [*slices, *new_ids]
        self.scores = ScoreHistogram()
        self.groups = GroupedMetrics(ranks, rows, top_k) if top_k else None
        self.tasks = tasks if tasks and tasks.scores else None
        ranked = tasks.binary_names() if tasks else []
        self.task_groups = {name: GroupedMetrics(ranks, rows, top_k) for name in ranked if top_k}

    def add(self, scores: np.ndarray, rows: RankRows) -> None:
        """Adds a step's rows and their (B, T) scores."""
        table, real = rows.table, rows.real
        columns = scores[real, 0], table["label"].to_numpy()[real], rows.weights()[real]
        self.scores.add(*columns)
        if self.groups:
            self.groups.add(table["group"].to_numpy()[real], *columns)
        if self.tasks:
            labels = self.tasks.labels.matrix(table)[real]
            measured = self.tasks.add(scores[real], labels, columns[2])
            for name, groups in self.task_groups.items():
                own = measured[name, False]
                ids = table["group"].to_numpy()[real][own.kept]
                groups.add(ids, own.scores, own.labels, own.weights)
        if self._fields and not real.all():
            table = table.filter(real)
        for field in self._fields:
            field.add(table, *columns)

    def result(self) -> Metrics:
        sliced = [scores for field in self._fields for scores in field.scores]
        by_task = self.tasks.scores.values() if self.tasks else []
        _merge_on_leader([self.scores, *sliced, *by_task], self.ranks)
        # Naming the slices reads the vocabulary, which may take longer than `train.timeout`. Only
        # the final evaluation has slices, so no save is using that group.
        group = self.ranks.background if self.slices else None
        metrics = self.ranks.from_leader(self._merged_metrics, group)
        for name, groups in self.task_groups.items():
            metrics["tasks"][name] |= groups.metrics()
        return metrics | self.groups.metrics() if self.groups else metrics

    def _merged_metrics(self) -> Metrics:
        metrics = self.scores.metrics()
        metrics["calibration_curve"] = self.scores.calibration_curve()
        if self.tasks:
            metrics["tasks"] = self.tasks.metrics()
        if self.slices:
            metrics["slices"] = {field.name: field.metrics() for field in self.slices}
        if self.new_ids:
            metrics["new_ids"] = {field.name: field.metrics() for field in self.new_ids}
        return metrics


class BlendMetrics:
    """Measures how the config's blend ranks each task's label, and keeps a sample to try others."""

    def __init__(self, ranks: Ranks, config: Config, dataset: StoredDataset, split: str) -> None:
        self.ranks, self.config, self.infos = ranks, config, dataset.task_infos
        self.labels = TaskLabels(config.tasks, config.data)
        names = [PROBABILITY, *config.tasks] if config.blend else []
        rows, top_k = dataset.splits[split].rows, config.train.top_k
        self.scores = {name: ScoreHistogram() for name in names}
        self.groups = {n: GroupedMetrics(ranks, rows, top_k) for n in names if config.data.group}
        self.sample = BlendSample(config, self.infos) if config.tasks and split == "valid" else None

    def add(self, scores: np.ndarray, rows: RankRows) -> None:
        """Adds a step's rows and their (B, T) scores."""
        if not (self.scores or self.sample):
            return
        real, is_grouped = rows.real, bool(self.config.data.group)
        scores, weights = scores[real], rows.weights()[real]
        labels = self.labels.matrix(rows.table)[real]
        groups = rows.table["group"].to_numpy()[real] if is_grouped else np.zeros(len(labels), int)
        if self.sample:
            self.sample.add(scores, labels, weights, groups)
        if self.scores:
            blended = blend_of(scores, self.config)
            for name, own in ranked_rows(self.labels, self.infos, labels, weights).items():
                self.scores[name].add(blended[own.kept], own.labels, own.weights)
                if is_grouped:
                    self.groups[name].add(groups[own.kept], blended[own.kept], *own[1:])

    def add_result_to(self, metrics: Metrics) -> None:
        if self.scores:
            _merge_on_leader(list(self.scores.values()), self.ranks)
        for name, scores in self.scores.items():
            blended = order_metrics(self.ranks.from_leader(scores.metrics))
            if self.groups:
                blended |= self.groups[name].metrics()
            (metrics if name == PROBABILITY else metrics["tasks"][name])["blended"] = blended

    def tradeoffs(self) -> BlendTradeoffs | None:
        if not self.sample:
            return None
        _merge_on_leader([self.sample], self.ranks)
        return self.ranks.from_leader(self.sample.tradeoffs)


def _merge_on_leader(scores: list[Any], ranks: Ranks) -> None:
    """Merges the ranks' scores two by two, so that no rank holds more than two ranks' scores."""
    distance = 1
    while distance < ranks.size:
        if ranks.rank % (2 * distance):
            dist.send_object_list(
                [[each.compact() for each in scores]], ranks.rank - distance, ranks.control
            )
            return
        if ranks.rank + distance < ranks.size:
            received: list[Any] = [None]
            dist.recv_object_list(received, ranks.rank + distance, ranks.control)
            for own, other in zip(scores, received[0], strict=True):
                own.merge(other)
        distance *= 2
