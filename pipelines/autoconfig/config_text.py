"""Writes what was inferred as a short, commented config."""

import json
import re
from typing import Any

from xdeepfm.configs.loader import changed
from xdeepfm.configs.schema import Data
from xdeepfm.configs.syntax import literal
from xdeepfm.pipelines.autoconfig.guess import Guess


def config_text(
    data: Data,
    comments: dict[str, str],
    guesses: dict[str, Guess],
    left_out: list[str],
    sizes: dict[str, tuple[int, str]],
) -> str:
    """`comments` are for the keys of `data`, and `sizes` has other values by their dotted keys."""
    (pattern,) = data.train or []
    settings = {"format": data.format, "train": pattern, "label": data.label}
    for key, value in changed(data).items():
        if key != "aggregates":
            settings.setdefault(key, value)
    lines = [f"output: runs/{_run_name(pattern, data.in_catalog)}", "data:"]
    lines += [_line(key, value, comments.get(key, "")) for key, value in settings.items()]
    if data.aggregates:
        lines.append(f"  aggregates:  # {comments['aggregates']}")
        for name, aggregate in data.aggregates.items():
            options = {"kind": aggregate.kind, **changed(aggregate)}
            lines.append(f"  {_line(name, options, '')}")
    lines += _features_section(guesses)
    if left_out:
        lines += ["# Left out:", *(f"#   {_comment(note)}" for note in left_out)]
    for dotted, (value, reason) in sizes.items():
        section, key = dotted.split(".")
        lines += [f"{section}:", _line(key, value, reason)]
    return "\n".join(lines)


def _run_name(pattern: str, in_catalog: bool) -> str:
    name = pattern.rstrip("/").rsplit("/", 1)[-1]
    stem = name if in_catalog else name.split(".")[0]
    return re.sub(r"\W+", "_", stem).strip("_") or "model"


def _features_section(guesses: dict[str, Guess]) -> list[str]:
    lines, taken = ["features:"], set(guesses)
    for column, guess in guesses.items():
        comment = "; ".join(guess.notes)
        for name, feature in guess.features.items():
            own = name
            while name != column and name in taken:  # such as `seen_hour`, beside that column
                name, feature = f"{name}_", {"column": own} | feature
            taken.add(name)
            lines.append(_line(name, feature, comment))
            comment = ""
    return lines


def _comment(text: str) -> str:
    """A line break in a cell must not end it."""
    return text if text.isprintable() else repr(text)[1:-1]


def _line(key: str, value: Any, comment: str) -> str:
    line = f"  {_yaml(key)}: {_yaml(literal(value))}"
    return f"{line}  # {_comment(comment)}" if comment else line


def _yaml(value: Any) -> str:
    """On one line, and in quotes only where YAML might read it as something else."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_yaml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_yaml, value))}]"
    text = str(value)
    is_keyword = re.fullmatch("null|true|false|yes|no|on|off", text, re.IGNORECASE)
    if re.fullmatch(r"[A-Za-z_/][\w./*-]*", text) and not is_keyword:
        return text
    return json.dumps(value, ensure_ascii=not text.isprintable())
