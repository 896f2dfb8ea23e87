"""The labels of the tasks besides the main one, and how much each row counts for each of them."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from xdeepfm.configs.schema import Data, Task
from xdeepfm.configs.tasks import conditions
from xdeepfm.pipelines.artifacts.dataset import TaskInfo
from xdeepfm.pipelines.features.cells import ColumnContext
from xdeepfm.pipelines.features.labels import check_binary, to_optional_labels
from xdeepfm.pipelines.features.values import Values
from xdeepfm.pipelines.readers.records import Records

TASK = "task"  # a shard's column is `task:NAME`
MAX_LABEL = 1e15


@dataclass
class TaskNotes:
    """Holds what was noticed while a task's labels were read."""

    negatives: Counter[str] = field(default_factory=Counter)
    without_condition: int = 0  # rows in which it happened although its condition did not


class TaskLabels:
    """Reads the labels of the tasks besides the main one, and weighs each row for each task."""

    def __init__(self, tasks: Mapping[str, Task], data: Data) -> None:
        self.tasks, self.data = tasks, data
        self.conditions = conditions(tasks, data.label)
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
            source = ColumnContext(reading.label, reading, records.problems)
            if task.is_binary:
                own, notes[name].negatives = to_optional_labels(cells, source, f"tasks.{name}")
            else:
                own = Values(cells, source).numbers()
                source.reject(np.abs(own) > MAX_LABEL, f"a label beyond {MAX_LABEL:g}")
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
