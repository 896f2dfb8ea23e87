"""Turns `init`'s further labels, side tables and `key=value` words into parts of a config."""

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from xdeepfm.configs.checks import check_data, check_source, require, require_choice
from xdeepfm.configs.schema import Config, Data, Task
from xdeepfm.configs.syntax import Tree, leaves, merged, parse_override
from xdeepfm.configs.validation import build_section, check_limits, checked_layer
from xdeepfm.pipelines import readers

_DATA_KEYS = ("columns", "time", "time_format", "group", "position", "max_rejected")


@dataclass
class Declared:
    """What the user has declared besides `data`. `init` infers the rest, and fills in `tasks`."""

    tasks: dict[str, Task] = field(default_factory=dict)
    keys: frozenset[str] = frozenset()  # the dotted keys that were set, even if to null


def declare(
    data: Data, labels: Sequence[str], tables: Sequence[str], overrides: Sequence[str]
) -> tuple[Data, Declared]:
    """Returns `data` with a join for each table, a task for each label, and the overrides."""
    tasks: Tree = {}
    for label in labels:
        name = re.sub(r"\W+", "_", label).strip("_")
        require(name not in tasks and label != data.label, f"--label {label} is given twice.")
        tasks[name] = {"label": label}
    joins: Tree = {}
    for url in tables:
        name = source_name(url, not readers.is_delta(url) and bool(readers.table_format(url)))
        joins[f"{name}_{len(joins) + 1}" if name in joins else name] = {"url": [url]}

    tree, keys = {"data": dataclasses.asdict(data) | {"joins": joins}, "tasks": tasks}, set()
    for override in overrides:
        layer = checked_layer(parse_override(override))
        for key, _ in leaves(layer):
            require(
                re.fullmatch(rf"(tasks|data\.joins)\..+\..+|data\.({'|'.join(_DATA_KEYS)})", key)
                is not None,
                f"init does not take {key}: set it in the config that init prints. It takes "
                f"tasks.NAME.KEY, data.joins.NAME.KEY, data.{', data.'.join(_DATA_KEYS)}.",
            )
            keys.add(key)
        tree = merged(tree, layer)
    config = build_section(Config, tree)
    check_limits(config)
    check_data(config.data)
    for name, join in config.data.joins.items():
        require(
            len(join.url or []) == 1,
            f"data.joins.{name} needs one table in its url. The joins of --join are called: "
            f"{', '.join(joins) or '(none)'}.",
        )
        require_choice(join.format or "csv", f"data.joins.{name}.format", readers.format_names())
        check_source(join, f"data.joins.{name}")
    return config.data, Declared(config.tasks, frozenset(keys))


def source_name(url: str, in_catalog: bool) -> str:
    """Returns `users` for `users.csv.gz`, `users/*.parquet`, `u.users` or the table `db.users`."""
    for part in reversed(url.split("/")):
        words = [re.sub(r"\W+", "_", word).strip("_") for word in part.split(".")]
        if in_catalog:
            return words[-1]
        if words[0]:
            is_initial = len(words[0]) == 1 and len(words) > 1 and not readers.format_of(part)
            return words[1] or words[0] if is_initial else words[0]
    return "data"
