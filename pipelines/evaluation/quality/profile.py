"""What one day's rows are like, measured with no model and no other day."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xdeepfm.configs.schema import Data
from xdeepfm.pipelines.artifacts.samples import ValueSample
from xdeepfm.pipelines.evaluation.quality.leaks import SignalSample, Views, view_of, views_of
from xdeepfm.pipelines.evaluation.quality.skill import LabelSkill
from xdeepfm.pipelines.features import hashing
from xdeepfm.pipelines.features.cells import ColumnContext, Text, to_text
from xdeepfm.pipelines.features.classes import ClassCounts
from xdeepfm.pipelines.features.kinds.base import Parsed
from xdeepfm.pipelines.features.values import Values
from xdeepfm.pipelines.readers.records import Problems
from xdeepfm.pipelines.sources.raw_rows import REJECTED, LabelledRows, RawRows
from xdeepfm.pipelines.storage import Json

WHOLE_ROWS = ""  # among the samples, in place of a column's name
SPELLINGS_READ = 500  # of each run's cells
_CHARACTERS = {"digits": "[0-9]", "lower case": "[a-z]", "upper case": "[A-Z]", "signs": r"[\W_]"}


@dataclass
class ColumnProfile:
    missing: int = 0  # rows
    sample: ValueSample = field(default_factory=ValueSample)
    spellings: Counter[str] = field(default_factory=Counter)  # the kinds of character in a value
    sizes: np.ndarray = field(
        default_factory=lambda: np.zeros(3)
    )  # count, sum and squares of log |x|

    def add(self, cells: Parsed, readable: np.ndarray, compares_values: bool) -> np.ndarray:
        """Returns a hash of each row's cell, which is 0 if that is empty."""
        text = cells.text if cells.numbers is None else _rounded(cells.numbers)
        if text is None:
            assert cells.vectors is not None
            self.missing += int((readable & (cells.vectors.lengths == 0)).sum())
            return np.zeros(len(readable), np.uint64)

        rows = np.arange(len(readable))
        if cells.lengths is not None:
            rows = np.repeat(rows, cells.lengths)
        chosen = (text.index >= 0) & readable[rows]
        rows, index, hashes = rows[chosen], text.index[chosen], hashing.hash_text(text.values)
        of_rows = np.zeros(len(readable), np.uint64)
        np.add.at(of_rows, rows, hashes[index])
        self.missing += int((readable & (of_rows == 0)).sum())

        if compares_values:
            self.sample.add(hashes, np.bincount(index, minlength=len(hashes)))
        if cells.numbers is None:
            self.spellings.update(_spellings(text.values.take(index[:SPELLINGS_READ])))
        else:
            sizes = np.abs(cells.numbers[readable])
            logs = np.log(sizes[sizes > 0])
            self.sizes += len(logs), logs.sum(), np.square(logs).sum()
        return of_rows

    def measures(self, rows: int) -> Json:
        found: Json = {"missing": self.missing / max(1, rows)}
        count, total, squares = self.sizes
        if count and len(self.sample) > 1:  # one that is the same all day may be the day's number
            mean = total / count
            deviation = max(0, squares / count - mean**2) ** 0.5
            found |= {"log_size": mean, "log_size_error": deviation / count**0.5}
        if self.spellings:
            found["spelling"] = self.spellings.most_common(1)[0][0]
        return found


class Profile:
    """Of the log's own columns: those that its features, its lookups and its groups read."""

    def __init__(self, raw: RawRows) -> None:
        self.raw, self.data = raw, raw.data
        self.rows = self.unreadable = self.positives = 0
        self.first_problem, self.classes = "", ClassCounts()
        self.negatives: Counter[str] = Counter()
        self.columns: dict[str, ColumnProfile] = {}
        self.whole_rows = ValueSample()
        self._skill = LabelSkill(is_grouped=raw.data.group is not None)
        self.signals = SignalSample(raw.tasks)

    def add(self, rows: LabelledRows, joined: Views) -> None:
        """`joined` has the features that only a model's lookups can give."""
        readable, labels = rows.split != REJECTED, rows.columns["label"]
        self.rows += int(readable.sum())
        self.unreadable += int((~readable).sum())
        self.positives += int(labels[readable].sum())
        self.negatives.update(rows.negatives)
        self.classes.add(ClassCounts.of(rows.records, self.data, self.raw.encoder.tasks))
        self.first_problem = self.first_problem or next(iter(rows.records.problems.values()), "")

        times, row_hashes, inputs = self._time_columns(), hashing.mix(labels), []
        features = self._feature_cells(rows)
        for name, cells in (self._other_cells(rows, features) | features).items():
            column = self.columns.setdefault(name, ColumnProfile())
            hashes = column.add(cells, readable, compares_values=name not in times)
            if name in features and name != self.data.group:
                inputs.append(hashes[readable])
            if cells.numbers is not None:
                hashes = np.nan_to_num(cells.numbers).astype(np.float64).view(np.uint64)
            row_hashes = hashing.combine(row_hashes, hashes)
        self.whole_rows.add(row_hashes[readable], np.ones(readable.sum(), np.int64))
        groups = rows.columns.get("group", np.zeros(len(labels), np.int64))
        self._skill.add(inputs, labels[readable], groups[readable], row_hashes[readable])
        self.signals.add(self._views(rows, features) | joined, rows.columns, readable)

    def samples(self) -> dict[str, ValueSample]:
        found = {name: each.sample for name, each in self.columns.items()}
        found[WHOLE_ROWS] = self.whole_rows
        return {name: sample for name, sample in found.items() if len(sample)}

    def measures(self) -> Json:
        counts = self.whole_rows.counts
        return {
            "positive_rate": self.positives / max(1, self.rows),
            "repeated": 1 - len(counts) / int(counts.sum()) if len(counts) else 0.0,
            **self._skill.measures(),
            "columns": {name: each.measures(self.rows) for name, each in self.columns.items()},
        }

    def _views(self, rows: LabelledRows, features: dict[str, Parsed]) -> Views:
        """Returns what a model may learn from: the log's features, and the keys of lookups."""
        views = views_of(self.raw.encoder, rows.parsed)
        views = {key: cells for key, cells in views.items() if key[0] not in self.raw.added.names}
        keys = sorted(features.keys() - {column for column, _ in views})
        return views | {(column, ""): view_of(features[column]) for column in keys}

    def _time_columns(self) -> set[str]:
        """Each day has new values of these."""
        features, data = self.raw.encoder.features, self.data
        of_features = {
            each.column or name for name, each in features.items() if each.kind == "time"
        }
        return of_features | _own_times(data)

    def _feature_cells(self, rows: LabelledRows) -> dict[str, Parsed]:
        """By column, the keys of lookups among them. A time is read whole, and not as its part."""
        found: dict[str, Parsed] = {}
        left_out = self.raw.added.names | self._time_columns()
        for name, cells in rows.parsed.items():
            if (column := self.raw.encoder.kinds[name].raw_column(name)) not in left_out:
                found.setdefault(str(column), cells)
        keys = [join.key for join in self.data.joins.values()]
        keys += [aggregate.by for aggregate in self.data.aggregates.values()]
        for column in (column for key in keys for column in key or []):
            if column not in found and column not in left_out:
                found[column] = Parsed(self._values(rows, column).ids())
        return found

    def _other_cells(self, rows: LabelledRows, known: dict[str, Parsed]) -> dict[str, Parsed]:
        """These may give the label away, so they are no measure of how well it can be predicted."""
        data, found = self.data, {}
        summed = {each.of for each in data.aggregates.values() if each.kind != "last"}
        names = {*data.lookup_columns(), *self._time_columns(), data.group or data.label}
        for column in sorted(names - {data.label, *self.raw.added.names, *known}):
            if column in summed:
                found[column] = Parsed(numbers=self._values(rows, column).numbers())
            else:
                found[column] = Parsed(self._values(rows, column).ids())
        return found

    def _values(self, rows: LabelledRows, column: str) -> Values:
        """Measuring a column rejects no row."""
        return Values(rows.records.columns[column], ColumnContext(column, self.data, Problems()))


def other_columns(data: Data) -> set[str]:
    """Those that a profile reads, and that a dataset may not."""
    return {*data.lookup_columns(), *_own_times(data)}


def _own_times(data: Data) -> set[str]:
    split_by = data.split_column if data.effective_split.by == "time" else None
    return {name for name in (data.time, split_by) if name}


def _rounded(numbers: np.ndarray) -> Text:
    """To two digits. A small whole number is then like an id, with which it may be swapped."""
    sizes = np.abs(np.nan_to_num(numbers))
    steps = 10 ** (np.floor(np.log10(np.where(sizes > 1e-300, sizes, 1))) - 1)
    rounded = np.round(np.round(numbers / steps) * steps, 12)
    distinct, places = np.unique(rounded, return_inverse=True)
    text = to_text(pa.array(distinct, from_pandas=True), "a number")
    return Text(text.values, text.index[places])


def _spellings(values: pa.Array) -> list[str]:
    has = [pc.match_substring_regex(values, each).to_pylist() for each in _CHARACTERS.values()]
    return [
        ", ".join(name for name, is_there in zip(_CHARACTERS, row, strict=True) if is_there)
        for row in zip(*has, strict=True)
    ]
