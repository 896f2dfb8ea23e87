"""Several models' metrics on the same rows, and an interval for each difference from the first's.

A metric's error is close to a sum with one term for each row. For the AUC these are DeLong's. A
difference's variance is then that of the terms' differences, added up within each group first,
since only groups are independent. The terms need the final metrics, so the rows wait on disk.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from xdeepfm.configs.schema import Train
from xdeepfm.pipelines.evaluation.groups import GroupSpill, margin
from xdeepfm.pipelines.evaluation.metrics import CAPACITY, Scores, sigmoid
from xdeepfm.pipelines.evaluation.ranking import RankingMeans, by_group
from xdeepfm.pipelines.evaluation.slices import SLICE_CAPACITY
from xdeepfm.pipelines.features.hashing import mix
from xdeepfm.pipelines.storage import Json

PAIRED = ("auc", "logloss", "calibration")
SPILL_FILES = 128


class _Subset:
    """All the rows, or those of a slice."""

    def __init__(self, models: int, capacity: int) -> None:
        self.scores = [Scores(capacity) for _ in range(models)]
        self.squares = np.zeros((models, len(PAIRED)))
        self.draws = 0
        self.metrics: list[Json] = []

    def add(self, rows: np.ndarray) -> None:
        for scores, logits in zip(self.scores, rows["logits"].T, strict=True):
            scores.add(logits, rows["label"], rows["weight"])

    def add_errors(self, rows: np.ndarray) -> None:
        """Once all rows have been added: some whole groups of them, again."""
        groups, place = np.unique(rows["group"], return_inverse=True)
        self.draws += len(groups)
        first = self._terms(0, rows)
        for model in range(1, len(self.scores)):
            for at, terms in enumerate(self._terms(model, rows) - first):
                self.squares[model, at] += np.square(np.bincount(place, terms)).sum()

    def _terms(self, model: int, rows: np.ndarray) -> np.ndarray:
        """(PAIRED, rows)"""
        scores, metrics = self.scores[model], self.metrics[model]
        logits, labels = rows["logits"][:, model].astype(np.float64), rows["label"]
        negative, positive = scores.class_weights()
        terms = np.zeros((len(PAIRED), len(rows)))
        losses = np.logaddexp(0, logits) - labels * logits
        terms[1] = (losses - metrics["logloss"]) / (negative + positive or 1)
        if metrics["auc"] is not None:
            own_class = np.where(labels, positive, negative)
            terms[0] = (scores.placements(logits, labels) - metrics["auc"]) / own_class
            terms[2] = (sigmoid(logits) - metrics["calibration"] * labels) / positive
        return terms * rows["weight"]

    def result(self) -> Json:
        differences = []
        for model, metrics in list(enumerate(self.metrics))[1:]:
            found: Json = {}
            for name, squares in zip(PAIRED, self.squares[model], strict=True):
                found[name] = found[f"{name}_interval"] = None
                if metrics[name] is not None:
                    found[name] = gap = float(metrics[name] - self.metrics[0][name])
                    if (half := margin(squares, self.draws)) is not None:
                        found[f"{name}_interval"] = [gap - half, gap + half]
            differences.append(found)
        return {"metrics": self.metrics, "differences": differences}


class Comparison:
    def __init__(
        self, models: int, grouped: bool, sliced_by: Sequence[str] = (), top_k: int = Train.top_k
    ) -> None:
        self.models, self.grouped, self.sliced_by, self.top_k = models, grouped, sliced_by, top_k
        self.rows = self.positives = 0
        self._whole = _Subset(models, CAPACITY)
        self._slices: dict[tuple[int, int], _Subset] = {}  # by field, and number within it
        fields = [("group", "i8"), ("has_group", "?"), ("label", "f4"), ("weight", "f4")]
        lists = [("logits", "f4", (models,)), ("slices", "u4", (len(sliced_by),))]
        self._spill = GroupSpill(np.dtype([*fields, *lists]), SPILL_FILES)

    def add(
        self,
        logits: np.ndarray,
        labels: np.ndarray,
        weights: np.ndarray | float = 1,
        groups: np.ndarray | int = 0,
        members: Sequence[np.ndarray] = (),
    ) -> None:
        """`logits` is (models, rows), and each of `members` is (slices, rows).

        A row whose group is 0 is a draw of its own.
        """
        rows = np.zeros(len(labels), self._spill.dtype)
        rows["logits"], rows["label"], rows["weight"] = logits.T, labels, weights
        rows["has_group"] = np.not_equal(groups, 0)
        alone = mix(np.arange(self.rows, self.rows + len(rows))).view(np.int64)
        rows["group"] = np.where(rows["has_group"], groups, alone)
        self.rows, self.positives = self.rows + len(rows), self.positives + int(labels.sum())
        self._whole.add(rows)
        for field, member in enumerate(members):
            for number in np.flatnonzero(member.any(1)).tolist():
                if (field, number) not in self._slices:
                    self._slices[field, number] = _Subset(self.models, SLICE_CAPACITY)
                self._slices[field, number].add(rows[member[number]])
                rows["slices"][member[number], field] |= 1 << number
        if self.grouped or self.models > 1:
            self._spill.add(rows)

    def result(self, slice_names: Sequence[Mapping[int, str]] = ()) -> Json:
        """`metrics` by model, and `differences` for all but the first. It can be called once."""
        for subset in (self._whole, *self._slices.values()):
            subset.metrics = [scores.metrics() for scores in subset.scores]
        means, gaps = ([RankingMeans() for _ in range(self.models)] for _ in range(2))
        for rows in self._spill.parts():
            self._whole.add_errors(rows)
            for (field, number), subset in self._slices.items():
                if (chosen := rows["slices"][:, field] >> number & 1 == 1).any():
                    subset.add_errors(rows[chosen])
            _add_groups(rows[rows["has_group"]], means, gaps, self.top_k)

        result = self._whole.result()
        if self.grouped:
            for metrics, own in zip(result["metrics"], means, strict=True):
                metrics |= own.metrics(self.top_k)
            for difference, gap in zip(result["differences"], gaps[1:], strict=True):
                difference |= gap.intervals()
        result["slices"] = {
            name: [
                {"value": value, **self._slices[field, number].result()}
                for number, value in names.items()
                if (field, number) in self._slices
            ]
            for field, (name, names) in enumerate(zip(self.sliced_by, slice_names, strict=True))
        }
        return result


def _add_groups(
    rows: np.ndarray, means: list[RankingMeans], gaps: list[RankingMeans], top_k: int
) -> None:
    if not len(rows):
        return
    by_model = [
        by_group(rows["group"], logits, rows["label"], rows["weight"], top_k)
        for logits in rows["logits"].T
    ]
    for found, own, gap in zip(by_model, means, gaps, strict=True):
        own.add(found)
        gap.add(
            {
                name: (values - by_model[0][name][0], weights)
                for name, (values, weights) in found.items()
            }
        )
