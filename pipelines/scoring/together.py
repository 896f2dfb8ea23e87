"""Several models' scores on the same raw rows, for `xdeepfm compare` and for retraining's gate."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Data, Task
from xdeepfm.configs.tasks import conditions
from xdeepfm.pipelines.evaluation.tasks import TaskComparison
from xdeepfm.pipelines.features.tasks import TaskLabels
from xdeepfm.pipelines.lookups.cells import Cells
from xdeepfm.pipelines.readers.records import Records
from xdeepfm.pipelines.storage import Json

if TYPE_CHECKING:  # a Spark machine imports this, and needs no torch
    from xdeepfm.pipelines.scoring.predictor import Predictor


def score_together(models: Sequence["Predictor"], records: Records, data: Data) -> list[np.ndarray]:
    """Each model's (rows, its tasks) scores. Each encodes the rows in its own way.

    A row that any of them cannot read is added to `records.problems`. So is one with no time, if
    lookups need that: the newest ones would hold its own label.
    """
    scores = [np.zeros((len(records), 1 + len(model.config.tasks))) for model in models]
    for own, model in zip(scores, models, strict=True):
        if any(
            lookup.needs_time
            for lookup in model.lookups.plan.dependencies_of(model.wanted.required)
        ):
            Cells(records, model.own_settings(data)).require_times()
        encoded = model.encode(records, data)
        own[records.readable()] = model.scores(encoded)
    return scores


def main_logits(scores: Sequence[np.ndarray], kept: np.ndarray) -> np.ndarray:
    """(models, the kept rows)"""
    return np.array([own[kept, 0] for own in scores]).reshape(len(scores), kept.sum())


class CommonTasks:
    """Compares models on the tasks that they all define alike, with their conditions."""

    def __init__(self, models: Sequence["Predictor"], data: Data, top_k: int) -> None:
        configs = [model.config for model in models]
        common: dict[str, Task] = {}
        for name, task in configs[-1].tasks.items() if configs else ():
            others = [config.tasks.get(name) for config in configs]
            if all(other and replace(other, weight=task.weight) == task for other in others):
                with contextlib.suppress(UserError):  # its condition is not among them
                    conditions(common | {name: task}, data.label)
                    common[name] = task
        self.labels = TaskLabels(common, data)
        self._places = [[0, *(1 + list(c.tasks).index(name) for name in common)] for c in configs]
        self._comparison = None
        if common:
            infos = models[-1].bundle.task_infos
            self._comparison = TaskComparison(len(models), self.labels, infos, top_k)

    def add(
        self, scores: Sequence[np.ndarray], kept: np.ndarray, columns: Mapping[str, np.ndarray]
    ) -> None:
        """`columns` are those of `LabelledRows`, for all the rows that were scored."""
        if self._comparison:
            chosen = [own[kept][:, at] for own, at in zip(scores, self._places, strict=True)]
            weights = columns.get("weight", np.ones(len(kept)))[kept]
            groups = columns.get("group", np.zeros(len(kept), np.int64))[kept]
            labels = self.labels.matrix(columns)[kept]
            self._comparison.add(np.stack(chosen), labels, weights, groups)

    def result(self) -> Json:
        """What they add to a comparison's result."""
        return {"tasks": self._comparison.result()} if self._comparison else {}
