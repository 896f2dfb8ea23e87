"""Compares whole models on the same rows: every task, with and without positions, and by blends.

`compare`, retraining's checks and its gate all measure models through this.
"""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Config, Data, Task, Train
from xdeepfm.configs.tasks import PROBABILITY, task_conditions
from xdeepfm.pipelines.artifacts.dataset import TaskInfo
from xdeepfm.pipelines.artifacts.results import ComparisonResult, Metrics, PairedMetrics
from xdeepfm.pipelines.evaluation.blends import blend_of, blend_weights, ranked_rows
from xdeepfm.pipelines.evaluation.comparison import Comparison
from xdeepfm.pipelines.evaluation.orders import (
    BLENDED,
    BLENDED_ALIKE,
    WITH_POSITION,
    join_positions,
    order_metrics,
)
from xdeepfm.pipelines.evaluation.tasks import TaskComparison
from xdeepfm.pipelines.features.labels import TaskLabels
from xdeepfm.pipelines.features.positions import TaskScores


class ComparedModel(NamedTuple):
    config: Config
    task_infos: Mapping[str, TaskInfo]
    columns: frozenset[str]  # the raw columns that its features read


class ModelComparison:
    """Accumulates several models' scores on the same rows. The first model is the reference.

    The main task is always compared. With `all_tasks`, so are the blends, and the tasks that all
    the models define alike. With `is_gate`, the last model's blend is also applied to them all.
    """

    def __init__(
        self,
        models: Sequence[ComparedModel],
        data: Data,
        top_k: int = Train.top_k,
        sliced_by: Sequence[str] = (),
        all_tasks: bool = True,
        is_gate: bool = False,
    ) -> None:
        self.configs = configs = [model.config for model in models]
        self.models, grouped = len(models), data.group is not None
        common = _common_tasks([each.tasks for each in configs], data.label) if all_tasks else {}
        self.labels = TaskLabels(common, data)
        self._infos = models[-1].task_infos if models else {}
        self._score_columns = [
            [0, *(1 + list(each.tasks).index(name) for name in common)] for each in configs
        ]

        # A model that knows nothing of the position borrows its effect from the last that does.
        with_position = [at for at, each in enumerate(configs) if each.data.position]
        self._lender = with_position[-1] if with_position else None
        self.borrowers = [
            at
            for at, model in enumerate(models)
            if with_position
            and at not in with_position
            and configs[with_position[-1]].data.position not in model.columns
        ]
        self._predictions = [
            (
                Comparison(self.models, grouped, sliced_by, top_k),
                TaskComparison(self.models, self.labels, self._infos, top_k),
            )
            for _ in range(2 if with_position else 1)  # with the logged position, and without
        ]

        self.judged_blend: dict[str, float] = {}  # the weights that the gate ranks all models by
        if is_gate and self.models > 1 and configs[-1].blend:
            weights = blend_weights(configs[-1])
            self.judged_blend = weights if weights.keys() <= {PROBABILITY, *common} else {}
        is_changed = any(blend_weights(each) != self.judged_blend for each in configs)
        names = [PROBABILITY, *common]
        binary = [PROBABILITY, *(name for name, task in common.items() if task.is_binary)]
        orders = {
            WITH_POSITION: binary if self.borrowers else [],
            BLENDED: names if all_tasks and any(each.blend for each in configs) else [],
            BLENDED_ALIKE: names if self.judged_blend and (is_changed or with_position) else [],
        }
        self._orders = {
            (order, name): Comparison(self.models, grouped, top_k=top_k)
            for order, own_names in orders.items()
            for name in own_names
        }

    @property
    def rows(self) -> int:
        return self._predictions[0][0].rows

    @property
    def positives(self) -> int:
        return self._predictions[0][0].positives

    def add(
        self,
        scores: Sequence[TaskScores],
        kept: np.ndarray,
        columns: Mapping[str, np.ndarray],
        members: Sequence[np.ndarray] = (),
    ) -> None:
        """Adds the kept rows of each model's scores.

        `columns` holds the labels, and any weights and groups. `members` has the slices' masks.
        """
        weights = columns.get("weight", np.ones(len(kept)))[kept]
        groups = columns.get("group", np.zeros(len(kept), np.int64))[kept]
        labels, members = self.labels.matrix(columns)[kept], [mask[:, kept] for mask in members]
        logged = self._common_scores([each.logged[kept] for each in scores])
        unplaced = self._common_scores([each.ranking[kept] for each in scores])
        for (main, tasks), own in zip(self._predictions, (logged, unplaced), strict=False):
            main.add(own[..., 0], labels[:, 0], weights, groups, members)
            tasks.add(own, labels, weights, groups)
        if not self._orders:
            return

        if self._lender is not None:
            logged[self.borrowers] += logged[self._lender] - unplaced[self._lender]
        own_blends = [
            blend_of(s.ranking[kept], c) for s, c in zip(scores, self.configs, strict=True)
        ]
        by_order = {BLENDED: np.stack(own_blends)}
        if self.judged_blend:
            alike = replace(
                self.configs[-1], tasks=dict(self.labels.tasks), blend=self.judged_blend
            )
            by_order[BLENDED_ALIKE] = np.stack([blend_of(each, alike) for each in logged])
        by_task = ranked_rows(self.labels, self._infos, labels, weights)
        for (order, name), comparison in self._orders.items():
            ordering = by_order.get(order, logged[..., list(by_task).index(name)])
            rows = by_task[name]
            comparison.add(ordering[:, rows.kept], rows.labels, rows.weights, groups[rows.kept])

    def _common_scores(self, scores: Sequence[np.ndarray]) -> np.ndarray:
        """Returns (models, B, T) for the main task and the common ones."""
        return np.stack([each[:, at] for each, at in zip(scores, self._score_columns, strict=True)])

    def result(self, slice_names: Sequence[Mapping[int, str]] = ()) -> ComparisonResult:
        """Returns the result. Call this only once."""
        results = [main.result(slice_names) for main, _ in self._predictions]
        if self.labels.tasks:
            for result, (_, tasks) in zip(results, self._predictions, strict=True):
                result["tasks"] = tasks.result()
        result = join_positions(*results) if len(results) > 1 else results[0]
        for (order, name), comparison in self._orders.items():
            task: PairedMetrics = result if name == PROBABILITY else result["tasks"][name]
            paired = comparison.result()
            for part in ("metrics", "differences"):
                for metrics, own in zip(task[part], paired[part], strict=True):
                    metrics.update(cast(Metrics, {order: order_metrics(own)}))
        return result


def _common_tasks(tasks_by_model: Sequence[Mapping[str, Task]], label: str) -> dict[str, Task]:
    """Returns the tasks that differ between the models in nothing but their loss weight."""
    common: dict[str, Task] = {}
    for name, task in tasks_by_model[-1].items() if tasks_by_model else ():
        others = [tasks.get(name) for tasks in tasks_by_model]
        if all(other and replace(other, weight=task.weight) == task for other in others):
            with contextlib.suppress(UserError):  # the task's condition is not a common task
                task_conditions(common | {name: task}, label)
                common[name] = task
    return common
