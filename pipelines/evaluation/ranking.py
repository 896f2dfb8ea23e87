"""Measures how well the rows within each group are ranked: GAUC, NDCG, MRR and the hit rate.

Tied scores count as if they were ordered at random, so no metric depends on the order of the rows.
What a metric would be by chance is therefore exactly its value when all the scores are tied.
"""

import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import cast

import numpy as np

from xdeepfm.configs.schema import RANKING_METRICS
from xdeepfm.pipelines.artifacts.results import (
    Interval,
    Metrics,
    metric_chance,
    metric_value,
)
from xdeepfm.pipelines.evaluation.metrics import Z95, run_starts

HELD_BYTES = 2**24  # a GroupSpill writes its rows to disk once it holds more than this
GroupValues = dict[str, tuple[np.ndarray, np.ndarray]]  # by metric: each group's value and weight


class GroupSpill:
    """Buffers records with a `group` field until all have arrived, spilling to a local disk.

    All the records of one group go to the same file.
    """

    def __init__(self, dtype: np.dtype[np.void], files: int) -> None:
        self.dtype, self.files = dtype, files
        self._held: list[np.ndarray] = []
        self._held_bytes = 0
        self._folder: tempfile.TemporaryDirectory[str] | None = None

    def add(self, rows: np.ndarray) -> None:
        self._held.append(rows)
        self._held_bytes += rows.nbytes
        if self._held_bytes > HELD_BYTES:
            self._spill()

    def parts(self) -> Iterator[np.ndarray]:
        """Yields all the rows, in parts that share no group. This empties the buffer."""
        if self._folder is None:
            if len(rows := self._take_held()):
                yield rows
            return
        self._spill()
        with self._folder as folder:
            for name in sorted(os.listdir(folder)):
                yield np.fromfile(os.path.join(folder, name), self.dtype)

    def _take_held(self) -> np.ndarray:
        rows = np.concatenate([np.zeros(0, self.dtype), *self._held])
        self._held, self._held_bytes = [], 0
        return rows

    def _spill(self) -> None:
        self._folder = self._folder or tempfile.TemporaryDirectory(prefix="xdeepfm-groups-")
        rows = self._take_held()
        files = (rows["group"] >> 32) % self.files  # the low bits have chosen the group's rank
        for number in np.unique(files):
            with open(os.path.join(self._folder.name, str(number)), "ab") as file:
                file.write(rows[files == number].tobytes())


def metrics_by_group(
    groups: np.ndarray, logits: np.ndarray, labels: np.ndarray, weights: np.ndarray, top_k: int
) -> GroupValues:
    """Returns every ranking metric for each group, with NaN where a group cannot give one."""
    kept = weights > 0
    positional = _positional_metrics(groups[kept], logits[kept], labels[kept], weights[kept], top_k)
    return {"gauc": auc_by_group(groups, logits, labels, weights), **positional}


def chance_by_group(
    groups: np.ndarray, labels: np.ndarray, weights: np.ndarray, top_k: int
) -> GroupValues:
    """Returns each group's mean metrics over all orders of its rows, under `_chance` keys."""
    tied = metrics_by_group(groups, np.zeros(len(groups)), labels, weights, top_k)
    return {f"{name}_chance": values for name, values in tied.items()}


def auc_by_group(
    groups: np.ndarray, logits: np.ndarray, labels: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each group's AUC and its total weight. A group with one class gets NaN."""
    order = np.lexsort((logits, groups))
    groups, logits, labels = groups[order], logits[order], labels[order]
    weights = weights[order].astype(np.float64)

    # First sum over each set of tied scores, and then over each group's sets.
    ties = np.union1d(run_starts(groups), run_starts(logits))
    negative = np.add.reduceat(weights * (1 - labels), ties)
    positive = np.add.reduceat(weights * labels, ties)
    starts = run_starts(groups[ties])
    below = np.cumsum(negative) - negative
    beaten = below - np.repeat(below[starts], np.diff(starts, append=len(ties))) + negative / 2
    wins, negative, positive = (
        np.add.reduceat(values, starts) for values in (positive * beaten, negative, positive)
    )
    pairs = negative * positive
    return wins / np.where(pairs > 0, pairs, np.nan), negative + positive


def _positional_metrics(
    groups: np.ndarray, logits: np.ndarray, labels: np.ndarray, weights: np.ndarray, top_k: int
) -> GroupValues:
    """Returns each group's expected NDCG, MRR and hit rate over the orders of its tied rows."""
    order = np.lexsort((-logits, groups))
    groups, logits, labels = groups[order], logits[order], labels[order].astype(np.int64)
    starts_group, starts_tie = np.ones((2, len(order)), bool)
    starts_group[1:] = groups[1:] != groups[:-1]
    starts_tie[1:] = starts_group[1:] | (logits[1:] != logits[:-1])
    group, tie = np.cumsum(starts_group) - 1, np.cumsum(starts_tie) - 1
    index = np.arange(len(order))
    position = index - index[starts_group][group]  # from 0
    position_in_tie = index - index[starts_tie][tie]

    def group_sums(values: np.ndarray) -> np.ndarray:
        return np.bincount(group, values)

    positives = group_sums(labels)
    tied, tied_positives = np.bincount(tie)[tie], np.bincount(tie, labels).astype(np.int64)[tie]
    discounts = (position < top_k) / np.log2(position + 2)
    dcg = group_sums(discounts * tied_positives / tied)
    ideal_dcg = group_sums(discounts * (position < positives[group]))

    log_factorials = np.append(0, np.cumsum(np.log(np.arange(1, tied.max(initial=0) + 1))))

    def log_binomial(count: np.ndarray, chosen: np.ndarray) -> np.ndarray:
        return log_factorials[count] - log_factorials[chosen] - log_factorials[count - chosen]

    # Find the probability that each position holds its group's first positive.
    earlier = np.cumsum(labels) - labels
    positives_before_tie = earlier[starts_tie][tie] - earlier[starts_group][group]
    later_in_tie = tied - position_in_tie - 1
    possible = (positives_before_tie == 0) & (tied_positives > 0)
    possible &= later_in_tie >= tied_positives - 1
    is_first = np.zeros(len(order))
    is_first[possible] = np.exp(
        log_binomial(later_in_tie[possible], tied_positives[possible] - 1)
        - log_binomial(tied[possible], tied_positives[possible])
    )

    by_metric = {
        "ndcg": dcg / np.where(ideal_dcg > 0, ideal_dcg, 1),
        "mrr": group_sums(is_first / (position + 1)),
        "hit_rate": group_sums(is_first * (position < top_k)),
    }
    mean_weights = group_sums(weights[order]) / np.bincount(group)
    return {
        name: (np.where(positives > 0, values, np.nan), mean_weights)
        for name, values in by_metric.items()
    }


def margin_of_error(squares: float, draws: float) -> float | None:
    """Returns half of a 95% interval, given the sum of independent draws' squared error terms.

    With few draws the variance is itself uncertain, so this uses a series for Student's t.
    """
    if draws < 2:
        return None
    z, freedom = Z95, draws - 1
    t = z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)
    return float(t * (max(0.0, squares) * draws / freedom) ** 0.5)


@dataclass
class GroupMean:
    """Accumulates a weighted mean of one value per group. Its `sums` can be added across ranks."""

    sums: np.ndarray = field(default_factory=lambda: np.zeros(7))

    def add(self, values: np.ndarray, weights: np.ndarray) -> None:
        """Adds groups. One whose value is NaN is only counted, as `left_out`."""
        used = ~np.isnan(values)
        x, w = values[used], weights[used]
        moments = [w, w * x, w**2, w**2 * x, w**2 * x**2]
        self.sums += [used.sum(), (~used).sum(), *(moment.sum() for moment in moments)]

    @property
    def groups(self) -> int:
        return int(self.sums[0])

    @property
    def left_out(self) -> int:
        return int(self.sums[1])

    def mean(self) -> float | None:
        return float(self.sums[3] / self.sums[2]) if self.sums[2] else None

    def interval(self) -> Interval | None:
        if (mean := self.mean()) is None:
            return None
        _, _, weight, _, ww, wwx, wwxx = self.sums
        margin = margin_of_error((wwxx - 2 * mean * wwx + mean**2 * ww) / weight**2, self.groups)
        return None if margin is None else [mean - margin, mean + margin]


@dataclass
class RankingMeans:
    """Accumulates each ranking metric's mean over groups, and what it would be by chance."""

    means: dict[str, GroupMean] = field(
        default_factory=lambda: {
            name + suffix: GroupMean() for name in RANKING_METRICS for suffix in ("", "_chance")
        }
    )

    def add(self, by_metric: GroupValues) -> None:
        for name, (values, weights) in by_metric.items():
            self.means[name].add(values, weights)

    def with_intervals(self) -> Metrics:
        result: dict[str, float | Interval | None] = {}
        for name in RANKING_METRICS:
            mean = self.means[name]
            result[name], result[f"{name}_interval"] = mean.mean(), mean.interval()
        return cast(Metrics, result)

    def metrics(self, top_k: int) -> Metrics:
        gauc = self.means["gauc"]
        counts: Metrics = {"groups": gauc.groups, "groups_left_out": gauc.left_out, "top_k": top_k}
        chances = {key: mean.mean() for key, mean in self.means.items() if key.endswith("_chance")}
        return self.with_intervals() | cast(Metrics, chances) | counts


def ranking_titles(metrics: Metrics) -> dict[str, str]:
    """Returns a title such as "NDCG@10" for each ranking metric that is among `metrics`."""
    cutoff = f"@{metrics.get('top_k', 0)}"
    return {
        key: title + cutoff if key in ("ndcg", "hit_rate") else title
        for key, title in RANKING_METRICS.items()
        if key in metrics
    }


def describe_ranking(metrics: Metrics) -> str:
    """Returns text such as "AUC 0.7012, MRR 0.4100 (chance 0.3125)", for the metrics there are."""
    parts = ["no AUC (one class)" if metrics["auc"] is None else f"AUC {metrics['auc']:.4f}"]
    for key, title in ranking_titles(metrics).items():
        if (value := metric_value(metrics, key)) is not None:
            chance = metric_chance(metrics, key)
            beside = "" if chance is None else f" (chance {round(chance, 4):g})"
            parts.append(f"{title} {value:.4f}{beside}")
    return ", ".join(parts)
