"""Works out how a config's tasks relate to each other and how they are blended, and checks that."""

import numbers
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from xdeepfm.configs.checks import require, require_defaults
from xdeepfm.configs.errors import UserError, nearest
from xdeepfm.configs.schema import MAX_TASKS, Config, Data, Task

PROBABILITY = "probability"  # the main task's name among predictions
SCORE = "score"  # the name of their blend
_LARGEST_WEIGHT = 1e30  # a blend must stay finite in float32, which an ONNX graph computes in

Values = TypeVar("Values")  # a NumPy array or a tensor


def label_columns(tasks: Mapping[str, Task]) -> dict[str, str]:
    """Maps each task's label column to the config key that names it."""
    return {task.label or name: f"tasks.{name}" for name, task in tasks.items()}


def task_conditions(tasks: Mapping[str, Task], main_label: str) -> dict[str, int | None]:
    """Maps each task to the index of the task in its `given`, or to None. The main task is 0."""
    by_label = {main_label: 0}
    by_name: dict[str, int] = {}
    indices: dict[str, int | None] = {}
    for index, (name, task) in enumerate(tasks.items(), 1):
        earlier = by_name | by_label
        if task.given is not None and task.given not in earlier:
            raise UserError(
                f"tasks.{name}.given: {task.given!r} is neither data.label nor a binary task that "
                f"is listed before it. {nearest(task.given, earlier)}"
            )
        indices[name] = None if task.given is None else earlier[task.given]
        if task.is_binary:
            by_name[name] = index
            by_label.setdefault(task.label or name, index)
    return indices


def check_tasks(tasks: Mapping[str, Task], data: Data) -> None:
    require(len(tasks) <= MAX_TASKS, f"There are {len(tasks):,} tasks; the limit is {MAX_TASKS}.")
    for name, task in tasks.items():
        key, column = f"tasks.{name}", task.label or name
        require(
            name not in (PROBABILITY, *data.ids),
            f"{key}: predict would write two columns called {name!r}. Rename the task.",
        )
        require(
            name != data.label or column == name,
            f"{key} has the name of data.label. Rename the task.",
        )
        spellings = ["positive", "negative"]
        if not task.is_binary:
            require_defaults(task, [*spellings, "threshold"], key, "applies only to a binary task")
        elif task.threshold is not None:
            require_defaults(task, spellings, key, f"cannot be used with {key}.threshold")
        both = set(task.positive or []) & set(task.negative or [])
        require(not both, f"{key}.positive and {key}.negative both hold {sorted(both)}.")
    task_conditions(tasks, data.label)


def blended_score(
    predictions: Mapping[str, Values], blend: Mapping[str, float], main_label: str
) -> Values:
    """Returns what rows are ranked by: the weighted sum, or the probability if `blend` is empty.

    `predictions` holds probabilities and numbers, not logits. A blend names the main task
    `probability`, or by its label.
    """
    named: dict[str, Any] = {main_label: predictions[PROBABILITY], **predictions}
    terms = [float(weight) * named[name] for name, weight in blend.items()]
    return sum(terms[1:], terms[0]) if terms else predictions[PROBABILITY]


def with_score(predictions: Mapping[str, Values], config: Config) -> dict[str, Values]:
    """Returns the predictions, followed by their `score` if the model has a blend."""
    if not config.blend:
        return dict(predictions)
    return {**predictions, SCORE: blended_score(predictions, config.blend, config.data.label)}


def output_names(config: Config) -> list[str]:
    """Returns the keys of what `with_score` returns."""
    return [PROBABILITY, *config.tasks, *([SCORE] if config.blend else [])]


def check_weights(blend: Mapping[str, float], tasks: Iterable[str], main_label: str) -> None:
    """Checks a config's blend, or a request's."""
    names = [PROBABILITY, *tasks]
    for name, weight in blend.items():
        shown = str(name)[:60]
        if name not in (*names, main_label):
            raise UserError(f"blend: there is no task {shown!r}. {nearest(shown, names)}")
        if not (isinstance(weight, numbers.Real) and abs(weight) <= _LARGEST_WEIGHT):
            raise UserError(
                f"blend: the weight of {shown!r} must be a number between "
                f"{-_LARGEST_WEIGHT:g} and {_LARGEST_WEIGHT:g}."
            )


def check_blend(config: Config) -> None:
    if not config.blend:
        return
    check_weights(config.blend, config.tasks, config.data.label)
    require(any(config.blend.values()), "blend: every weight is 0, so all rows would tie.")
    clash = f"blend adds a column called {SCORE!r} to the predictions, and so does"
    require(
        SCORE not in config.tasks,
        f"{clash} tasks.{SCORE}. Rename the task, and name its column in its `label`.",
    )
    require(SCORE not in config.data.ids, f"{clash} data.ids. Take it out of data.ids.")
