"""Measures how well each column of a day alone predicts each label, which shows a new leak."""

from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa

from xdeepfm.pipelines.evaluation.quality.label_signal import CodedColumn, label_signal
from xdeepfm.pipelines.features import hashing
from xdeepfm.pipelines.features.bags import Column
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.features.kinds.base import Parsed
from xdeepfm.pipelines.features.tasks import TaskLabels
from xdeepfm.pipelines.storage import Json

MAIN_LABEL = "data.label"
MOST_ROWS, MOST_BYTES = 2**17, 2**26  # that are held
# The ways in which each column is read: by the column's name, and a key of its own.
Views = dict[tuple[str, str], pa.Array]


class SignalSample:
    """A random sample of a day's rows, with their labels."""

    def __init__(self, tasks: TaskLabels) -> None:
        self._tasks = tasks
        self._seen = 0  # rows
        self._share = 1.0  # of the rows that are held
        self._columns: dict[str, str] = {}  # for each view that is held, the column that it reads
        self._parts: list[pa.Table] = []

    def __len__(self) -> int:
        return sum(map(len, self._parts))

    def add(self, views: Views, labels: Mapping[str, np.ndarray], readable: np.ndarray) -> None:
        """`labels` are the columns of `LabelledRows`."""
        draws = hashing.uniform(hashing.combine(self._seen + np.arange(len(readable)), 0))
        self._seen += len(readable)
        held = {"draw": draws, **{name: labels[name] for name in self._tasks.columns}}
        for key, cells in views.items():
            self._columns[repr(key)], held[repr(key)] = key[0], cells
        self._parts.append(pa.table(held).filter(readable & (draws < self._share)))
        while len(self) > MOST_ROWS or sum(part.nbytes for part in self._parts) > MOST_BYTES:
            self._share *= 0.8
            self._parts = [p.filter(p["draw"].to_numpy() < self._share) for p in self._parts]

    def measures(self, most_rows: int = MOST_ROWS) -> Json:
        """Returns each column's `auc` and `r2`, by the label's config key."""
        if not len(self):
            return {}
        table = pa.concat_tables(self._parts).sort_by("draw").slice(0, most_rows)
        found: Json = {}
        for name, chosen, labels in self._labels(table):
            columns: Json = {}
            for key, column in self._columns.items():
                signal = label_signal(_coded(table[key].filter(chosen).combine_chunks()), labels)
                own = columns.setdefault(column, {})
                for measure, value in vars(signal).items():
                    own[measure] = max(own.get(measure, 0.0), round(value, 4))
            rarer = int(min(labels.sum(), (~labels).sum()))
            found[name] = {"rows": len(table), "rarer_class": rarer, "columns": columns}
        return found

    def _labels(self, table: pa.Table) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
        """Yields each label that has both classes: its config key, the rows that have it, and its
        values there. A regression task's label is cut in two at its median."""
        matrix = self._tasks.matrix({name: table[name].to_numpy() for name in self._tasks.columns})
        reached = {MAIN_LABEL: np.ones(len(table), bool)}
        reached |= {f"tasks.{n}": self._tasks.reached(n, matrix) for n in self._tasks.tasks}
        for place, name in enumerate(reached):
            chosen = reached[name] & ~np.isnan(matrix[:, place])
            values = matrix[chosen, place]
            if len(values) and np.ptp(values):
                middle = np.median(values)
                yield name, chosen, values > middle if values.max() > middle else values == middle


def views_of(encoder: Encoder, parsed: Mapping[str, Parsed]) -> Views:
    """Reads each feature's cells, and whether they hold the value of its `target` or `share`.

    A history that is logged after the click gives the label away only in the second way.
    """
    views: Views = {}
    for name, cells in parsed.items():
        column, feature = str(encoder.kinds[name].raw_column(name)), encoder.features[name]
        views[column, name] = view_of(cells)
        other = parsed.get(feature.target or feature.share or "")
        if cells.text and other and other.text and other.lengths is None:
            wanted = _hashes(other)
            rows = np.repeat(np.arange(len(wanted)), 1 if cells.lengths is None else cells.lengths)
            matches = (_hashes(cells) == wanted[rows]) & (wanted[rows] != 0)
            views[column, f"{name} has its target"] = pa.array(
                np.bincount(rows[matches], minlength=len(wanted)).astype(np.float64)
            )
    return views


def view_of(cells: Parsed) -> pa.Array:
    """Returns numbers, hashes or lists of hashes. Of a vector it returns only the length."""
    if cells.numbers is not None:
        return pa.array(cells.numbers.astype(np.float64))
    if cells.vectors is not None:
        return pa.array(cells.vectors.lengths.astype(np.uint64))
    return Column(_hashes(cells), cells.lengths).to_arrow()


def _hashes(cells: Parsed) -> np.ndarray:
    assert cells.text is not None
    return cells.text.spread(hashing.hash_text(cells.text.values), 0)


def _coded(cells: pa.Array) -> CodedColumn:
    if pa.types.is_floating(cells.type):
        return CodedColumn.of_numbers(cells.to_numpy())
    if pa.types.is_list(cells.type):
        return CodedColumn.of_ids(cells.flatten().to_numpy(), cells.value_lengths().to_numpy())
    return CodedColumn.of_ids(cells.to_numpy())
