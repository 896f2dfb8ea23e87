"""Reads labels and sample weights, for the main task and for the others."""

import contextlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Data, Task
from xdeepfm.configs.tasks import task_conditions
from xdeepfm.pipelines.artifacts.dataset import TaskInfo
from xdeepfm.pipelines.features.cells import ColumnContext, Text, single, to_text
from xdeepfm.pipelines.features.numbers import narrowed_number
from xdeepfm.pipelines.features.values import Values
from xdeepfm.pipelines.readers.records import Records
from xdeepfm.pipelines.readers.text_types import NOT_AVAILABLE

_POSITIVE = ("1", "true", "yes", "t", "y")
_NEGATIVE = ("0", "-1", "false", "no", "f", "n")
_MOST_LISTED = 8
TASK = "task"  # a shard's column is `task:NAME`
MAX_LABEL = 1e15


def canonical(label: str) -> str:
    """Returns one spelling of a label, in which `Yes` is `yes`, and `+1` and `1.0` are `1`."""
    label = label.strip().casefold()
    with contextlib.suppress(ValueError):
        return repr(float(label.replace("\u2212", "-").replace(",", ".")) + 0.0).removesuffix(".0")
    return label


def to_labels(column: pa.Array, context: ColumnContext) -> tuple[np.ndarray, Counter[str]]:
    """Returns whether each row is positive, and how often each value was taken as negative."""
    labels, negatives = to_optional_labels(column, context, "data")
    reason = "the label is missing"
    if marks := [mark for mark in context.data.missing if canonical(mark) == "-1"]:
        reason += f". If {marks[0]!r} in data.missing is a class here, list it in data.negative"
    context.reject(np.isnan(labels), reason)
    return labels == 1, negatives


def to_optional_labels(
    column: pa.Array, context: ColumnContext, key: str
) -> tuple[np.ndarray, Counter[str]]:
    """Reads labels as `to_labels` does, with NaN for a missing one.

    `key` is the section named in errors.

    A value that the config lists as a class is that class. Any other value in `data.missing` is
    missing, except 0 and 1 as the usual classes: a log that marks missing cells with 0 still has
    labels.
    """
    data = context.data
    if data.threshold is not None:
        numbers, threshold = (
            Values(column, context).numbers(),
            narrowed_number(data.threshold + 0.0),
        )
        return np.where(np.isnan(numbers), np.nan, numbers >= threshold), Counter()
    text = to_text(single(column, context)[0], context.name)
    values = np.array([canonical(value) for value in text.values.to_pylist()], object)

    def among(spellings: list[str] | tuple[str, ...]) -> np.ndarray:
        known = set(map(canonical, spellings))
        return np.array([value in known for value in values], bool)

    classes = [*(data.positive or ["1"]), *(data.negative or ([] if data.positive else ["0"]))]
    missing = among([*NOT_AVAILABLE, *data.missing]) & ~among(classes)
    positive = among(data.positive or _POSITIVE) & ~missing
    if data.negative:
        negative = among(data.negative)
        positive &= ~negative
    else:
        negative = (~positive if data.positive else among(_NEGATIVE)) & ~missing
    known = positive | negative
    advice = f"is not a binary label. Set {key}.positive and {key}.negative, or {key}.threshold"
    context.reject(text.spread(~known & ~missing, False), lambda row: f"{text.at(row)!r} {advice}")
    return text.spread(np.where(known, positive, np.nan), np.nan), _count(text, values, negative)


def _count(text: Text, values: np.ndarray, chosen: np.ndarray) -> Counter[str]:
    counts = np.bincount(text.index + 1, minlength=len(values) + 1)[1:]
    found: Counter[str] = Counter()
    for value, count in zip(values[chosen], counts[chosen], strict=True):
        found[value[:40]] += int(count)
    return Counter(dict(found.most_common(_MOST_LISTED)))


def check_binary(negatives: Counter[str], data: Data, key: str = "data") -> None:
    """Refuses a label with several other classes, unless the config says that all are negative."""
    zero_may_be_missing = "0" in negatives and "0" in map(canonical, data.missing)
    spellings_of_no = set(negatives) if data.positive or zero_may_be_missing else {"0", "-1"}
    if data.negative or len(spellings_of_no & set(negatives)) < 2:
        return
    listed = ", ".join(
        f"{value!r} ({count:,} rows)" for value, count in negatives.most_common(_MOST_LISTED)
    )
    raise UserError(
        f"The label {data.label!r} is not binary: besides the positive value it holds {listed}. "
        f"List the values in {key}.positive and {key}.negative, or set {key}.threshold."
    )


def to_weights(column: pa.Array, context: ColumnContext) -> np.ndarray:
    weights = Values(column, context).numbers()
    usable = (weights >= 0) & (weights <= 1e12)
    context.reject(~usable, "a weight must be a number from 0 to 1e12")
    return np.where(usable, weights, 0).astype(np.float32)


@dataclass
class TaskNotes:
    """Holds what was noticed while a task's labels were read."""

    negatives: Counter[str] = field(default_factory=Counter)
    without_condition: int = 0  # rows in which it happened although its condition did not


class TaskLabels:
    """Reads the labels of the tasks besides the main one, and weighs each row for each task."""

    def __init__(self, tasks: Mapping[str, Task], data: Data) -> None:
        self.tasks, self.data = tasks, data
        self.conditions = task_conditions(tasks, data.label)
        self.columns = ["label", *(f"{TASK}:{name}" for name in tasks)]  # as a dataset names them

    def read(
        self, records: Records, data: Data, main: np.ndarray
    ) -> tuple[dict[str, np.ndarray], dict[str, TaskNotes]]:
        """Returns the columns to store, with NaN for a missing label.

        `data` says how the input is spelt.

        Where a task's condition did not happen, neither did the task, whatever its cell says.
        """
        labels, notes = [main.astype(np.float32)], {}
        for name, task in self.tasks.items():
            reading = reading_of(name, task, data)
            cells, notes[name] = records.columns[reading.label], TaskNotes()
            context = ColumnContext(reading.label, reading, records.problems)
            if task.is_binary:
                own, notes[name].negatives = to_optional_labels(cells, context, f"tasks.{name}")
            else:
                own = Values(cells, context).numbers()
                context.reject(np.abs(own) > MAX_LABEL, f"a label beyond {MAX_LABEL:g}")
                own = own.clip(-MAX_LABEL, MAX_LABEL)
            if (given := self.conditions[name]) is not None:
                first = labels[given]
                notes[name].without_condition = int(((first == 0) & (np.abs(own) > 0)).sum())
                own = np.where(first == 1, own, first)
            labels.append(own.astype(np.float32))
        return dict(zip((f"{TASK}:{name}" for name in self.tasks), labels[1:], strict=True)), notes

    def check_binary(self, name: str, negatives: Counter[str]) -> None:
        check_binary(negatives, reading_of(name, self.tasks[name], self.data), f"tasks.{name}")

    def matrix(self, rows: Mapping[str, np.ndarray] | pa.RecordBatch) -> np.ndarray:
        """Returns the (B, T) labels, with the main task's first."""
        return np.stack([np.asarray(rows[name], np.float32) for name in self.columns], 1)

    def reached(self, name: str, labels: np.ndarray) -> np.ndarray:
        """Marks the rows in which a task's condition happened, or all rows if it has none."""
        given = self.conditions[name]
        return np.ones(len(labels), bool) if given is None else labels[:, given] == 1

    def weights(self, labels: np.ndarray, infos: Mapping[str, TaskInfo]) -> np.ndarray:
        """Returns the (B, T) factors of each row's own weight. A missing label gets 0.

        A conditional task can lack its label only where its condition happened. The other rows are
        weighed down by the same share, or the outcome would seem rarer than it is.
        """
        weights = (~np.isnan(labels)).astype(np.float32)
        for place, (name, given) in enumerate(self.conditions.items(), 1):
            if given is not None:
                thinned = np.where(labels[:, given] == 0, infos[name].labelled_share, 1)
                weights[:, place] *= weights[:, given] * thinned
        return weights

    def unsampled(self, labels: np.ndarray) -> np.ndarray:
        """Returns (B,): how many rows of the log each training row stands for."""
        return np.where(labels[:, 0] == 0, np.float32(1 / self.data.keep_negatives), np.float32(1))


def reading_of(name: str, task: Task, data: Data) -> Data:
    """Returns the settings with which a task's label is read as the main one would be."""
    spellings = {key: getattr(task, key) for key in ("positive", "negative", "threshold")}
    return replace(data, label=task.label or name, **spellings)
