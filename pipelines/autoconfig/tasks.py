"""Infers the tasks besides the main one: each label's kind, and the outcome that it follows."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Data, Task
from xdeepfm.pipelines.autoconfig.leaks import MAX_P_VALUE
from xdeepfm.pipelines.autoconfig.options import Declared
from xdeepfm.pipelines.autoconfig.profiles import first_problem, new_context
from xdeepfm.pipelines.autoconfig.sampling import choose_positive_class, find_label
from xdeepfm.pipelines.features.labels import check_binary, reading_of, to_optional_labels
from xdeepfm.pipelines.features.values import Values

MAX_UNREADABLE_LABELS = 0.01
# `given` turns a task's label to 0 wherever its condition did not happen, so it allows few
# exceptions. With somewhat more, a comment mentions it.
MAX_EXCEPTIONS, MAX_EXCEPTIONS_TO_MENTION = 0.005, 0.1
MAX_SCALE_VALUES = 10


@dataclass
class TaskSample:
    """A task's label in the sampled rows."""

    values: np.ndarray  # NaN where it is missing
    is_unreadable: np.ndarray
    notes: list[str]

    @property
    def happened(self) -> np.ndarray:
        return np.abs(self.values) > 0


def infer_tasks(
    declared: Declared, columns: dict[str, pa.Array], labels: np.ndarray, data: Data
) -> dict[str, TaskSample]:
    """Fills in `declared.tasks`, and puts each of them after the task that it follows."""
    samples = {}
    for name, task in declared.tasks.items():
        source = data.train[0] if data.train else ""
        column = find_label(task.label or name, list(columns), f"The log {source}")
        task.label = None if column == name else column
        has_kind = f"tasks.{name}.kind" in declared.keys
        samples[name] = _read_label(name, task, has_kind, columns[column], data)

    order = sorted(
        samples,
        key=lambda name: (not declared.tasks[name].is_binary, -samples[name].happened.sum()),
    )
    declared.tasks = {name: declared.tasks[name] for name in order}
    conditions = {data.label: labels}
    for name, task in declared.tasks.items():
        sample = samples[name]
        if f"tasks.{name}.given" not in declared.keys:
            task.given = _find_condition(sample, task.is_binary, conditions)
        if task.given in conditions:
            sample.values = np.where(conditions[task.given], sample.values, 0)
        _require_variety(name, task, sample, conditions.get(task.given or ""))
        if task.is_binary:
            conditions[name] = sample.happened
            sample.notes.insert(0, f"{np.nanmean(sample.values):.1%} of the sample is positive")
        if (missing := np.isnan(sample.values).mean()) >= 0.001:
            sample.notes.append(f"{missing:.1%} of the rows have no label, and skip this task")
    return samples


def _read_label(name: str, task: Task, has_kind: bool, column: pa.Array, data: Data) -> TaskSample:
    """Reads a label, after setting the task's kind and classes if the user has not."""
    key, notes = f"tasks.{name}", []
    context = new_context(task.label or name, data)
    numbers = Values(column, context).numbers()
    distinct = np.unique(numbers[~np.isnan(numbers)])
    is_numeric = len(context.problems) <= MAX_UNREADABLE_LABELS * len(column)
    is_declared = has_kind or task.positive or task.negative or task.threshold is not None
    if not is_declared and is_numeric and len(distinct) > 2:
        if distinct.tolist() == [-1, 0, 1]:
            raise UserError(
                f"The label {context.name!r} holds -1, 0 and 1, so its kind is unclear. Add "
                f"{key}.positive=1 or {key}.kind=regression."
            )
        task.kind = "regression"
        if len(distinct) <= MAX_SCALE_VALUES:
            notes.append(f"close call: {len(distinct)} values; a `threshold` would make it binary")

    if task.is_binary:
        reading = reading_of(name, task, data)
        advice = f"{key}.positive=VALUE or {key}.threshold=X"
        notes += filter(None, [choose_positive_class(column, reading, advice)])
        task.positive, task.negative = reading.positive, reading.negative
        context = new_context(reading.label, reading)
        numbers, negatives = to_optional_labels(column, context, key)
        check_binary(negatives, reading, key)
    if len(context.problems) > MAX_UNREADABLE_LABELS * len(column):
        raise UserError(
            f"{key}: {len(context.problems):,} of {len(column):,} labels cannot be read. In the "
            f"first, {first_problem(context)}."
        )
    is_unreadable = np.zeros(len(column), bool)
    is_unreadable[list(context.problems)] = True
    return TaskSample(np.where(is_unreadable, np.nan, numbers), is_unreadable, notes)


def _find_condition(
    sample: TaskSample, is_binary: bool, conditions: dict[str, np.ndarray]
) -> str | None:
    """Returns the rarest outcome without which this one does not happen, if there is one."""
    happened, near_miss = sample.happened, ""
    for name in sorted(conditions, key=lambda name: conditions[name].sum()):
        met = conditions[name]
        is_same = is_binary and not (sample.values[met] == 0).any()
        if is_same or met.mean() ** happened.sum() >= MAX_P_VALUE:
            continue
        exceptions = (~met[happened]).mean()
        if exceptions <= MAX_EXCEPTIONS * (1 - met.mean()):
            sample.notes.append(f"it happens {'almost ' if exceptions else ''}only after {name!r}")
            return name
        if exceptions <= MAX_EXCEPTIONS_TO_MENTION * (1 - met.mean()):
            near_miss = f"no `given`: {exceptions:.1%} of its events come without {name!r}"
    sample.notes += filter(None, [near_miss])
    return None


def _require_variety(name: str, task: Task, sample: TaskSample, met: np.ndarray | None) -> None:
    values = sample.values if met is None else sample.values[met]
    if len(np.unique(values[~np.isnan(values)])) > 1:
        return
    where = f" where {task.given!r} happened" if task.given else ""
    message = f"The label {task.label or name!r} has fewer than two values in the sample{where}."
    if np.isnan(values).any():
        message += " An empty cell is an unknown label. If it means 0, fill it in with --sql."
    raise UserError(message)
