"""Works out how a config's tasks relate to the main task and to each other, and checks them."""

from collections.abc import Mapping

from xdeepfm.configs.checks import require, require_defaults
from xdeepfm.configs.errors import UserError, nearest
from xdeepfm.configs.schema import MAX_TASKS, Data, Task

PROBABILITY = "probability"  # the main task's name among predictions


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
