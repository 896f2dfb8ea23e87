"""Profiles one day's raw rows. It needs no model and no other day."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xdeepfm.configs.schema import Data
from xdeepfm.pipelines.artifacts.results import ColumnHealth, DayHealth
from xdeepfm.pipelines.artifacts.versions import ValueSketch
from xdeepfm.pipelines.evaluation.quality.label_signal import (
    ColumnSignalSample,
    ColumnViews,
    CombinedSignalSample,
    cell_view,
    feature_views,
)
from xdeepfm.pipelines.features import hashing
from xdeepfm.pipelines.features.cells import ColumnContext, Text, to_text
from xdeepfm.pipelines.features.classes import ClassCounts
from xdeepfm.pipelines.features.kinds.base import Parsed
from xdeepfm.pipelines.features.values import Values
from xdeepfm.pipelines.readers.records import Problems
from xdeepfm.pipelines.sources.raw_rows import REJECTED, LabelledRows, RawRows

WHOLE_ROWS = ""  # stands in for a column's name, as the key of the sample of whole rows
SPELLINGS_PER_BATCH = 500
_CHARACTER_CLASSES = {
    "digits": "[0-9]",
    "lower case": "[a-z]",
    "upper case": "[A-Z]",
    "signs": r"[\W_]",
}


@dataclass
class ColumnProfile:
    missing_rows: int = 0
    sample: ValueSketch = field(default_factory=ValueSketch)
    spellings: Counter[str] = field(default_factory=Counter)  # see `_spellings`
    # The count, the sum and the sum of squares of log |x|, if the column holds numbers.
    log_moments: np.ndarray = field(default_factory=lambda: np.zeros(3))

    def add(self, cells: Parsed, readable: np.ndarray, sample_values: bool) -> np.ndarray:
        """Adds a batch of cells, and returns a hash of each. An empty cell's hash is 0."""
        text = cells.text if cells.numbers is None else _rounded_text(cells.numbers)
        if text is None:
            assert cells.vectors is not None
            self.missing_rows += int((readable & (cells.vectors.lengths == 0)).sum())
            return np.zeros(len(readable), np.uint64)

        rows = np.arange(len(readable))
        if cells.lengths is not None:
            rows = np.repeat(rows, cells.lengths)
        present = (text.index >= 0) & readable[rows]
        rows, index, hashes = rows[present], text.index[present], hashing.hash_text(text.values)
        cell_hashes = np.zeros(len(readable), np.uint64)
        np.add.at(cell_hashes, rows, hashes[index])
        self.missing_rows += int((readable & (cell_hashes == 0)).sum())

        if sample_values:
            self.sample.add(hashes, np.bincount(index, minlength=len(hashes)))
        if cells.numbers is None:
            self.spellings.update(_spellings(text.values.take(index[:SPELLINGS_PER_BATCH])))
        else:
            magnitudes = np.abs(cells.numbers[readable])
            logs = np.log(magnitudes[magnitudes > 0])
            self.log_moments += len(logs), logs.sum(), np.square(logs).sum()
        return cell_hashes

    def measures(self, rows: int) -> ColumnHealth:
        result: ColumnHealth = {"missing": self.missing_rows / max(1, rows)}
        count, total, squares = self.log_moments
        if count and len(self.sample) > 1:  # a number that is the same all day may be the date
            mean = total / count
            deviation = max(0, squares / count - mean**2) ** 0.5
            result["log_size"], result["log_size_error"] = mean, deviation / count**0.5
        if self.spellings:
            result["spelling"] = self.spellings.most_common(1)[0][0]
        return result


class DayProfile:
    """Accumulates a profile of the log's own columns that features, lookups and groups read."""

    def __init__(self, raw: RawRows) -> None:
        self.raw, self.data = raw, raw.data
        self.rows = self.unreadable = self.positives = 0
        self.first_problem, self.classes = "", ClassCounts()
        self.negatives: Counter[str] = Counter()
        self.columns: dict[str, ColumnProfile] = {}
        self.whole_rows = ValueSketch()
        self._groups, self._positives = ValueSketch(), ValueSketch()  # rows, by their group
        self.column_signals = ColumnSignalSample(raw.tasks)
        self._combined_signal = CombinedSignalSample(is_grouped=raw.data.group is not None)

    def add(self, rows: LabelledRows, joined: ColumnViews) -> None:
        """Adds a batch of rows. `joined` has the columns that only a model's lookups can give."""
        readable, labels = rows.split != REJECTED, rows.columns["label"]
        self.rows += int(readable.sum())
        self.unreadable += int((~readable).sum())
        self.positives += int(labels[readable].sum())
        self.negatives.update(rows.negatives)
        self.classes.add(ClassCounts.of(rows.records, self.data, self.raw.encoder.tasks))
        self.first_problem = self.first_problem or next(iter(rows.records.problems.values()), "")

        times, row_hashes, input_hashes = self._time_columns(), hashing.mix(labels), []
        inputs = self._input_cells(rows)
        for name, cells in (self._other_cells(rows, inputs) | inputs).items():
            column = self.columns.setdefault(name, ColumnProfile())
            hashes = column.add(cells, readable, sample_values=name not in times)
            if name in inputs and name != self.data.group:
                input_hashes.append(hashes[readable])
            if cells.numbers is not None:  # whole rows are compared by their unrounded numbers
                hashes = np.nan_to_num(cells.numbers).astype(np.float64).view(np.uint64)
            row_hashes = hashing.combine(row_hashes, hashes)
        row_hashes = row_hashes[readable]
        self.whole_rows.add(row_hashes, np.ones(len(row_hashes), np.int64))
        groups = rows.columns.get("group", np.zeros(len(labels), np.int64))
        self._combined_signal.add(input_hashes, labels[readable], groups[readable])
        in_group = readable & (groups != 0)
        for sketch, chosen in (
            (self._groups, in_group),
            (self._positives, in_group & (labels > 0)),
        ):
            sketch.add(hashing.mix(groups[chosen]), np.ones(chosen.sum(), np.int64))
        self.column_signals.add(self._input_views(rows, inputs) | joined, rows.columns, readable)

    def samples(self) -> dict[str, ValueSketch]:
        samples = {name: column.sample for name, column in self.columns.items()}
        samples[WHOLE_ROWS] = self.whole_rows
        return {name: sample for name, sample in samples.items() if len(sample)}

    def measures(self) -> DayHealth:
        counts = self.whole_rows.counts
        return {
            "positive_rate": self.positives / max(1, self.rows),
            "repeated": 1 - len(counts) / int(counts.sum()) if len(counts) else 0.0,
            **self._group_measures(),
            **self._combined_signal.measures(),
            "columns": {name: column.measures(self.rows) for name, column in self.columns.items()},
        }

    def _group_measures(self) -> DayHealth:
        if not len(self._groups):
            return {}
        share_sampled = (int(self._groups.limit) + 1) / 2**64
        has_positive = np.isin(self._groups.hashes, self._positives.hashes)
        return {
            "groups": round(len(self._groups) / share_sampled),
            "positive_groups": float(has_positive.mean()),
        }

    def _input_views(self, rows: LabelledRows, inputs: dict[str, Parsed]) -> ColumnViews:
        """Returns views of what a model may learn from: the log's features, and lookup keys."""
        views = feature_views(self.raw.encoder, rows.parsed)
        views = {key: cells for key, cells in views.items() if key[0] not in self.raw.added.names}
        keys = sorted(inputs.keys() - {column for column, _ in views})
        return views | {(column, ""): cell_view(inputs[column]) for column in keys}

    def _time_columns(self) -> set[str]:
        """Returns the columns that hold times. Their values are new each day, as they should be."""
        features = self.raw.encoder.features
        of_features = {
            feature.column or name for name, feature in features.items() if feature.kind == "time"
        }
        return of_features | _data_time_columns(self.data)

    def _input_cells(self, rows: LabelledRows) -> dict[str, Parsed]:
        """Returns the cells of the features' columns and of the lookup keys, except for times."""
        inputs: dict[str, Parsed] = {}
        excluded = self.raw.added.names | self._time_columns()
        for name, cells in rows.parsed.items():
            if (column := self.raw.encoder.kinds[name].raw_column(name)) not in excluded:
                inputs.setdefault(str(column), cells)
        keys = [join.key for join in self.data.joins.values()]
        keys += [aggregate.by for aggregate in self.data.aggregates.values()]
        for column in (column for key in keys for column in key or []):
            if column not in inputs and column not in excluded:
                inputs[column] = Parsed(self._values(rows, column).ids())
        return inputs

    def _other_cells(self, rows: LabelledRows, inputs: dict[str, Parsed]) -> dict[str, Parsed]:
        """Returns the cells of the times, the group, the position and what aggregates read.

        Some may be outcomes, so none of these columns counts towards the label signal.
        """
        data, others = self.data, {}
        summed = {each.of for each in data.aggregates.values() if each.kind != "last"}
        roles = filter(None, (data.group, data.position))
        names = {*data.lookup_columns(), *self._time_columns(), *roles}
        for column in sorted(names - {data.label, *self.raw.added.names, *inputs}):
            if column in summed:
                others[column] = Parsed(numbers=self._values(rows, column).numbers())
            else:
                others[column] = Parsed(self._values(rows, column).ids())
        return others

    def _values(self, rows: LabelledRows, column: str) -> Values:
        """Reads a column with its own list of problems, so that profiling it rejects no row."""
        return Values(rows.records.columns[column], ColumnContext(column, self.data, Problems()))


def extra_profile_columns(data: Data) -> set[str]:
    """Returns the columns that a profile reads even if no feature does."""
    return {*data.lookup_columns(), *_data_time_columns(data)}


def _data_time_columns(data: Data) -> set[str]:
    split_by = data.split_column if data.effective_split.by == "time" else None
    return {name for name in (data.time, split_by) if name}


def _rounded_text(numbers: np.ndarray) -> Text:
    """Returns the numbers as text, rounded to two significant digits.

    A small whole number then looks like an id, so a swap with a column of ids can be detected.
    """
    magnitudes = np.abs(np.nan_to_num(numbers))
    steps = 10 ** (np.floor(np.log10(np.where(magnitudes > 1e-300, magnitudes, 1))) - 1)
    rounded = np.round(np.round(numbers / steps) * steps, 12)
    distinct, inverse = np.unique(rounded, return_inverse=True)
    text = to_text(pa.array(distinct, from_pandas=True), "a number")
    return Text(text.values, text.index[inverse])


def _spellings(values: pa.Array) -> list[str]:
    """Returns the classes of character in each value, such as "digits, lower case"."""
    matches = [
        pc.match_substring_regex(values, pattern).to_pylist()
        for pattern in _CHARACTER_CLASSES.values()
    ]
    return [
        ", ".join(name for name, occurs in zip(_CHARACTER_CLASSES, row, strict=True) if occurs)
        for row in zip(*matches, strict=True)
    ]
