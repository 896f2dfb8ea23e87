"""Writes an inferred config as YAML, by hand, since PyYAML cannot write comments."""

import json
import re
from collections.abc import Mapping

from xdeepfm.configs.loader import non_default_values
from xdeepfm.configs.schema import Data, Task
from xdeepfm.configs.syntax import escape_references
from xdeepfm.pipelines.autoconfig.options import source_name
from xdeepfm.pipelines.autoconfig.profiles import Profiles
from xdeepfm.pipelines.autoconfig.settings import Setting


def config_text(
    data: Data,
    tasks: Mapping[str, Task],
    comments: Mapping[str, str],
    profiles: Profiles,
    left_out: list[str],
    other_settings: list[Setting],
) -> str:
    """`comments` are by the keys of `data`, and by `joins.NAME` and `tasks.NAME`."""
    (pattern,) = data.train or []
    settings = {"format": data.format, "train": pattern, "label": data.label}
    for key, value in non_default_values(data).items():
        if key not in ("joins", "aggregates"):
            settings.setdefault(key, value)
    lines = [f"output: runs/{source_name(pattern, data.in_catalog)}", "data:"]
    lines += [_line(key, value, comments.get(key, "")) for key, value in settings.items()]
    if data.joins:
        lines.append("  joins:")
    for name, join in data.joins.items():
        lines.append(f"    {_flow_yaml(name)}:  # {_on_one_line(comments[f'joins.{name}'])}")
        for key, value in non_default_values(join).items():
            is_single = key in ("url", "key", "table_key") and len(value) == 1
            lines.append(f"    {_line(key, value[0] if is_single else value, '')}")
    if data.aggregates:
        lines.append(f"  aggregates:  # {comments['aggregates']}")
    for name, aggregate in data.aggregates.items():
        options = {"kind": aggregate.kind, **non_default_values(aggregate)}
        lines.append(f"  {_line(name, options, '')}")
    if tasks:
        lines.append("tasks:")
    for name, task in tasks.items():
        options = {"kind": task.kind, **non_default_values(task)}
        lines.append(_line(name, options, comments[f"tasks.{name}"]))
    lines += _features_section(profiles)
    if left_out:
        lines += ["# Left out:", *(f"#   {_on_one_line(note)}" for note in left_out)]
    for section in dict.fromkeys(setting.section for setting in other_settings):
        lines.append(f"{section}:")
        lines += [_line(*setting[1:]) for setting in other_settings if setting.section == section]
    return "\n".join(lines)


def _features_section(profiles: Profiles) -> list[str]:
    lines, taken = ["features:"], set(profiles)
    for column, profile in profiles.items():
        comment = "; ".join(dict.fromkeys(profile.notes))
        for proposed_name, options in profile.features.items():
            name = proposed_name
            while name != column and name in taken:  # the log may have a `seen_hour` beside `seen`
                name, options = f"{name}_", {"column": proposed_name, **options}
            taken.add(name)
            lines.append(_line(name, options, comment))
            comment = ""
    return lines


def _on_one_line(comment: str) -> str:
    """Escapes control characters, so that a line break in a quoted cell cannot end a comment."""
    return comment if comment.isprintable() else repr(comment)[1:-1]


def _line(key: str, value: object, comment: str) -> str:
    line = f"  {_flow_yaml(key)}: {_flow_yaml(escape_references(value))}"
    return f"{line}  # {_on_one_line(comment)}" if comment else line


def _flow_yaml(value: object) -> str:
    """Writes a value on one line, with quotes only where YAML might read it as something else."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_flow_yaml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_flow_yaml, value))}]"
    text = str(value)
    is_keyword = re.fullmatch("null|true|false|yes|no|on|off", text, re.IGNORECASE)
    if re.fullmatch(r"[A-Za-z_/][\w./*-]*", text) and not is_keyword:
        return text
    return json.dumps(value, ensure_ascii=not text.isprintable())
