"""What the training rows say about each task's label, and whether it can be learned."""

import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from xdeepfm.configs.errors import UserError
from xdeepfm.pipelines.artifacts.dataset import TaskInfo
from xdeepfm.pipelines.features.tasks import TaskLabels
from xdeepfm.pipelines.sources.raw_rows import TRAIN, LabelledRows

log = logging.getLogger(__name__)


@dataclass
class LabelSums:
    """Weighted, over the training rows in which the task's condition happened."""

    reached: float = 0.0
    labelled: float = 0.0
    total: float = 0.0
    squares: float = 0.0
    negatives: Counter[str] = field(default_factory=Counter)  # of all rows, as is the next
    without_condition: int = 0

    def add(self, other: "LabelSums") -> None:
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)
        self.negatives = Counter(dict(self.negatives.most_common(100)))


def summarise(tasks: TaskLabels, rows: LabelledRows) -> dict[str, LabelSums]:
    if not tasks.tasks:
        return {}
    labels, found = tasks.matrix(rows.columns).astype(np.float64), {}
    weights = (rows.split == TRAIN) * tasks.unsampled(labels) * rows.columns.get("weight", 1.0)
    for place, (name, notes) in enumerate(rows.task_notes.items(), 1):
        reached = weights.astype(np.float64) * tasks.reached(name, labels)
        labelled, values = reached * ~np.isnan(labels[:, place]), np.nan_to_num(labels[:, place])
        sums = reached.sum(), labelled.sum(), labelled @ values, labelled @ values**2
        found[name] = LabelSums(*sums, notes.negatives, notes.without_condition)
    return found


def fit(
    tasks: TaskLabels, sums: Mapping[str, LabelSums], earlier: Mapping[str, TaskInfo]
) -> dict[str, TaskInfo]:
    """A warm start keeps the `earlier` scale of each label, since its weights are for that.

    It has learned the task already, so a day may lack that label.
    """
    infos = {}
    for name, task in tasks.tasks.items():
        own, column = sums[name], task.label or name
        tasks.check_binary(name, own.negatives)
        rows = f"training row with {task.given}" if task.given else "training row"
        if own.without_condition:
            log.warning(
                f"tasks.{name}: {own.without_condition:,} rows have {column} without {task.given}, "
                "and count as 0. If it can happen alone, leave `given` out."
            )
        share = own.labelled / (own.reached or 1)
        if name in earlier:
            if not own.labelled:
                log.warning(f"tasks.{name}: no {rows} has a value in the column {column!r}.")
            infos[name] = TaskInfo(share, earlier[name].mean, earlier[name].deviation)
            continue
        if not own.labelled:
            raise UserError(f"tasks.{name}: no {rows} has a value in the column {column!r}.")
        mean = own.total / own.labelled
        variance = own.squares / own.labelled - mean**2
        if variance <= 1e-12 * mean**2:
            advice = (
                f" Check tasks.{name}.positive or threshold. A class that is in data.missing must "
                f"be listed in tasks.{name}.negative."
                if task.is_binary
                else ""
            )
            raise UserError(f"tasks.{name}: the label is {mean:g} in every {rows}.{advice}")
        infos[name] = TaskInfo(share, mean, variance**0.5)
    return infos
