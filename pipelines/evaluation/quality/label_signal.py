"""Measures how well columns predict a label without training a model.

Each row is scored by the label rate of its values in the other half of the rows. `init` and
training use this to find leaks. Retraining uses it each day, to find new leaks and broken labels.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from xdeepfm.pipelines.artifacts.results import ColumnSignal, DayHealth, LabelSignals
from xdeepfm.pipelines.evaluation.comparison import Comparison
from xdeepfm.pipelines.evaluation.metrics import auc_of
from xdeepfm.pipelines.features import hashing
from xdeepfm.pipelines.features.bags import Column
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.features.kinds.base import Parsed
from xdeepfm.pipelines.features.labels import TaskLabels

BINS = 16  # a number is treated as a category by its quantile
MAIN_LABEL = "data.label"
# A column may be read in several ways. Each such view has the key (column, name of the view).
ColumnViews = dict[tuple[str, str], pa.Array]


@dataclass(frozen=True)
class CodedColumn:
    """A column's values as integer codes from 0. A missing value has a code like any other."""

    codes: np.ndarray
    rows: np.ndarray | None = None  # the row of each code, if a row may have several
    weights: np.ndarray | None = None
    ranks: np.ndarray | None = None  # the rank of each row, if the column holds numbers

    @classmethod
    def of_ids(
        cls, ids: np.ndarray, lengths: np.ndarray | None = None, weights: np.ndarray | None = None
    ) -> "CodedColumn":
        """Codes one id per row or, with `lengths`, the rows' bags of ids laid end to end."""
        distinct, codes = np.unique(ids, return_inverse=True)
        if lengths is None:
            return cls(codes, weights=weights)
        empty = np.flatnonzero(lengths == 0)
        return cls(
            np.append(codes, np.full(len(empty), len(distinct))),
            np.append(np.repeat(np.arange(len(lengths)), lengths), empty),
            None if weights is None else np.append(weights, np.ones(len(empty))),
        )

    @classmethod
    def of_numbers(cls, numbers: np.ndarray) -> "CodedColumn":
        """Codes numbers by their quantile. NaN stands for a missing number."""
        is_missing = np.isnan(numbers)
        _, ranks, counts = np.unique(
            np.where(is_missing, -np.inf, numbers), return_inverse=True, return_counts=True
        )
        bins = ((np.cumsum(counts) - counts / 2) / len(numbers) * BINS).astype(int)
        return cls(np.where(is_missing, BINS, bins[ranks]), ranks=ranks)


@dataclass(frozen=True)
class LabelSignal:
    auc: float = 0.5
    r2: float = 0.0  # the share of the label's variance that the column explains


def column_signal(
    codings: Iterable[CodedColumn], labels: np.ndarray, held_out: np.ndarray | None = None
) -> LabelSignal:
    """Returns how well one column alone predicts the labels, in the best of its codings.

    With a mask of `held_out` rows, only those are scored. Otherwise the rows are split at random,
    and each half is scored by the other.
    """
    signals = [LabelSignal(), *(label_signal(coding, labels, held_out) for coding in codings)]
    return LabelSignal(max(signal.auc for signal in signals), max(signal.r2 for signal in signals))


def label_signal(
    column: CodedColumn, labels: np.ndarray, held_out: np.ndarray | None = None
) -> LabelSignal:
    """Measures one coding of a column. Numbers are also tried as scores, in either direction."""
    if not 0 < labels.sum() < len(labels):
        return LabelSignal()
    half = random_half(len(labels)) if held_out is None else held_out
    scored = slice(None) if held_out is None else held_out
    effects, labels = held_out_effects(column, labels, half)[scored], labels[scored]
    auc = max(0.5, auc_of(effects, labels))
    if column.ranks is not None:
        auc = max(auc, 0.5 + abs(auc_of(column.ranks[scored], labels) - 0.5))
    correlation = np.corrcoef(effects, labels)[0, 1] if effects.std() and labels.std() else 0.0
    return LabelSignal(auc, max(0.0, float(correlation)) ** 2)


def held_out_effects(
    column: CodedColumn, labels: np.ndarray, half: np.ndarray, prior: float = 1
) -> np.ndarray:
    """Returns, for each row, how far its values' label rates in the other half are from the mean.

    Each rate is smoothed by adding `prior` rows that have the mean rate.
    """
    rows = slice(None) if column.rows is None else column.rows
    weights = np.ones(len(column.codes)) if column.weights is None else column.weights
    slots = 2 * column.codes + half[rows]  # so `slot ^ 1` is the same value in the other half
    size = int(slots.max(initial=0)) + 2
    residuals = np.bincount(slots, (labels - labels.mean())[rows] * weights, size)
    effects = (residuals / (np.bincount(slots, weights, size) + prior))[slots ^ 1] * weights
    return effects if column.rows is None else np.bincount(column.rows, effects, len(labels))


def random_half(rows: int) -> np.ndarray:
    """Returns a random mask that is the same on every call."""
    return hashing.uniform(hashing.mix(np.arange(rows))) < 0.5


class ColumnSignalSample:
    """Samples a day's rows, to measure how well each column alone predicts each label."""

    MAX_ROWS, MAX_BYTES = 2**17, 2**26

    def __init__(self, tasks: TaskLabels) -> None:
        self._tasks = tasks
        self._rows_seen = 0
        self._sampling_rate = 1.0
        self._views: dict[str, dict[str, None]] = {}  # each column's views, as named in `_parts`
        self._parts: list[pa.Table] = []

    def __len__(self) -> int:
        return sum(map(len, self._parts))

    def add(
        self, views: ColumnViews, labels: Mapping[str, np.ndarray], readable: np.ndarray
    ) -> None:
        """Adds a batch of rows. `labels` are the columns of `LabelledRows`."""
        draws = hashing.uniform(hashing.combine(self._rows_seen + np.arange(len(readable)), 0))
        self._rows_seen += len(readable)
        arrays = {"draw": draws, **{name: labels[name] for name in self._tasks.columns}}
        for key, cells in views.items():
            self._views.setdefault(key[0], {})[repr(key)] = None
            arrays[repr(key)] = cells
        self._parts.append(pa.table(arrays).filter(readable & (draws < self._sampling_rate)))
        while len(self) > self.MAX_ROWS or sum(p.nbytes for p in self._parts) > self.MAX_BYTES:
            self._sampling_rate *= 0.8
            self._parts = [
                part.filter(part["draw"].to_numpy() < self._sampling_rate) for part in self._parts
            ]

    def measures(self, max_rows: int = MAX_ROWS) -> dict[str, LabelSignals]:
        """Returns the columns' signals for each label, by the label's config key."""
        if not len(self):
            return {}
        table = pa.concat_tables(self._parts).sort_by("draw").slice(0, max_rows)
        result: dict[str, LabelSignals] = {}
        for name, has_label, labels in self._binary_labels(table):
            columns: dict[str, ColumnSignal] = {}
            for column, views in self._views.items():
                codings = (_coded(table[view].filter(has_label).combine_chunks()) for view in views)
                signal = column_signal(codings, labels)
                columns[column] = {"auc": round(signal.auc, 4), "r2": round(signal.r2, 4)}
            rarer_class = int(min(labels.sum(), (~labels).sum()))
            result[name] = {"rows": len(table), "rarer_class": rarer_class, "columns": columns}
        return result

    def _binary_labels(self, table: pa.Table) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
        """Yields each label that varies: its config key, a mask of its rows, and its values there.

        A regression task's label is split into two classes at its median.
        """
        matrix = self._tasks.matrix({name: table[name].to_numpy() for name in self._tasks.columns})
        reached = {MAIN_LABEL: np.ones(len(table), bool)}
        reached |= {f"tasks.{n}": self._tasks.reached(n, matrix) for n in self._tasks.tasks}
        for index, name in enumerate(reached):
            has_label = reached[name] & ~np.isnan(matrix[:, index])
            values = matrix[has_label, index]
            if len(values) and np.ptp(values):
                median = np.median(values)
                labels = values > median if values.max() > median else values == median
                yield name, has_label, labels


def feature_views(encoder: Encoder, parsed: Mapping[str, Parsed]) -> ColumnViews:
    """Returns a view of each feature's cells, and one of whether they hold its `target` or `share`.

    A history that is logged after the click leaks the label only in the second view.
    """
    views: ColumnViews = {}
    for name, cells in parsed.items():
        column, feature = str(encoder.kinds[name].raw_column(name)), encoder.features[name]
        views[column, name] = cell_view(cells)
        target = parsed.get(feature.target or feature.share or "")
        if cells.text and target and target.text and target.lengths is None:
            wanted = _hashes(target)
            rows = np.repeat(np.arange(len(wanted)), 1 if cells.lengths is None else cells.lengths)
            matches = (_hashes(cells) == wanted[rows]) & (wanted[rows] != 0)
            views[column, f"{name} has its target"] = pa.array(
                np.bincount(rows[matches], minlength=len(wanted)).astype(np.float64)
            )
    return views


def cell_view(cells: Parsed) -> pa.Array:
    """Returns the cells as numbers, hashes or lists of hashes. A vector becomes its length."""
    if cells.numbers is not None:
        return pa.array(cells.numbers.astype(np.float64))
    if cells.vectors is not None:
        return pa.array(cells.vectors.lengths.astype(np.uint64))
    return Column(_hashes(cells), cells.lengths).to_arrow()


def _hashes(cells: Parsed) -> np.ndarray:
    assert cells.text is not None
    return cells.text.spread(hashing.hash_text(cells.text.values), 0)


def _coded(view: pa.Array) -> CodedColumn:
    if pa.types.is_floating(view.type):
        return CodedColumn.of_numbers(view.to_numpy())
    if pa.types.is_list(view.type):
        return CodedColumn.of_ids(view.flatten().to_numpy(), view.value_lengths().to_numpy())
    return CodedColumn.of_ids(view.to_numpy())


class CombinedSignalSample:
    """Samples a day's rows, to measure how well all the columns together predict the main label.

    The columns' effects are added up as in naive Bayes. Since they come from that day alone, this
    measure cannot go stale as a model does, and shuffled labels take it down to chance.
    """

    MAX_ROWS, MAX_CELLS = 2**18, 2**23
    BUCKETS = 2**18  # that a column's values are hashed into
    PRIOR_PRECISION = 5.0  # of a value's effect on the log odds

    def __init__(self, is_grouped: bool) -> None:
        self.is_grouped = is_grouped
        self._rows_seen = 0
        self._parts: list[np.ndarray] = []
        self._sampling_rate = 1.0

    def add(
        self, cell_hashes: Sequence[np.ndarray], labels: np.ndarray, groups: np.ndarray
    ) -> None:
        """Adds a batch of rows. `cell_hashes` has one array for each column."""
        if not (cell_hashes and len(labels)):
            return
        layout = [("label", "i1"), ("group", "i8"), ("draw", "f8"), ("half", "?")]
        rows = np.zeros(len(labels), [*layout, ("values", "i4", (len(cell_hashes),))])
        # A group's rows stay in one half, or they would predict each other. If that leaves too few
        # units to split, each row is a unit. The halves must not depend on the labels.
        positions = hashing.mix(self._rows_seen + np.arange(len(labels)))
        self._rows_seen += len(labels)
        units = np.where(groups != 0, groups.view(np.uint64), positions)
        if len(np.unique(units)) < len(units) / 100:
            units = positions
        rows["label"], rows["group"] = labels, groups
        rows["draw"], rows["half"] = hashing.uniform(hashing.mix(units)), hashing.mix(units) % 2
        rows["values"] = np.stack(cell_hashes, 1) % self.BUCKETS
        self._parts.append(rows[rows["draw"] < self._sampling_rate])
        while sum(map(len, self._parts)) > min(self.MAX_ROWS, self.MAX_CELLS // len(cell_hashes)):
            self._sampling_rate /= 2
            self._parts = [part[part["draw"] < self._sampling_rate] for part in self._parts]

    def measures(self) -> DayHealth:
        """Returns the label signal's AUC and GAUC under their stored names, where they exist."""
        if not any(map(len, self._parts)):
            return {}
        rows: np.ndarray = np.concatenate(self._parts)
        labels, rate = rows["label"].astype(np.float64), rows["label"].mean()
        variance = rate * (1 - rate) or 1.0
        logits, prior = np.zeros(len(rows)), self.PRIOR_PRECISION / variance
        for values in rows["values"].T:
            logits += held_out_effects(CodedColumn(values), labels, rows["half"], prior) / variance

        comparison = Comparison(1, self.is_grouped)
        comparison.add(logits[None], labels, 1, rows["group"])
        (metrics,) = comparison.result()["metrics"]
        result: DayHealth = {}
        label_signal_auc, interval = metrics["auc"], metrics["auc_interval"]
        if label_signal_auc is not None and interval:
            result["skill"] = label_signal_auc - 0.5
            result["skill_margin"] = interval[1] - label_signal_auc
        label_signal_gauc, interval = metrics.get("gauc"), metrics.get("gauc_interval")
        if label_signal_gauc is not None and interval:
            result["group_skill"] = label_signal_gauc - 0.5
            result["group_skill_margin"] = interval[1] - label_signal_gauc
        return result
