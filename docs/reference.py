"""Writes config.md from the schema and the presets."""

import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from xdeepfm.configs.loader import PRESETS, preset_names
from xdeepfm.configs.schema import (
    CATALOG_FORMAT,
    Aggregate,
    Config,
    Feature,
    Join,
    TableRates,
    Task,
)
from xdeepfm.pipelines.features.kinds import KINDS
from xdeepfm.pipelines.readers import FORMATS

INTRODUCTION = """# Config reference

A config is a YAML file or a preset's name. Later layers win: the defaults below, the model's own
defaults, the file's `base`, the file, then `key=value` overrides.

- `base: NAME` starts from another file or a preset. `base=NAME` on the command line replaces it.
- `by_model: {NAME: {...}}` holds settings that apply only when that model is chosen.
- `${output}` and `${oc.env:NAME}` are OmegaConf's interpolations.
- `features.NAME=null` drops a feature, and the same goes for a task, a join or an aggregate.
- An unknown key, or one that does not apply to the feature or the model, is an error. A file's
  model options are dropped when a later layer chooses a model that does not take them, and its
  `data.split` when a later layer names both `data.valid` and `data.test`.
"""
NAMED_SECTIONS = {
    "features": Feature(),
    "tasks": Task(),
    "data.joins": Join(),
    "data.aggregates": Aggregate(),
    "train.deep.features": TableRates(),
    "train.wide.features": TableRates(),
}
REGISTERED = {"data.format": [*FORMATS, CATALOG_FORMAT], "features.NAME.kind": KINDS}


def rows(section: Any, prefix: str = "") -> Iterator[str]:
    for field in dataclasses.fields(section):
        key, value, about = prefix + field.name, getattr(section, field.name), field.metadata["doc"]
        if key in NAMED_SECTIONS:
            yield from rows(NAMED_SECTIONS[key], f"{key}.NAME.")
        elif dataclasses.is_dataclass(value):
            yield from rows(value, f"{key}.")
        else:
            if choices := field.metadata.get("choices") or REGISTERED.get(key):
                about += f" The choices are {', '.join(f'`{choice}`' for choice in choices)}."
            kinds = [name for name, kind in KINDS.items() if field.name in kind.options]
            if isinstance(section, Feature) and kinds:
                about += f" It applies to these kinds: {', '.join(kinds)}."
            cells = (f"`{key}`", f"`{json.dumps(value)}`", about)
            yield "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def reference() -> str:
    lines = [INTRODUCTION, "## Presets", "", "| Name | Description |", "|---|---|"]
    for name in preset_names():
        text = (PRESETS / f"{name}.yaml").read_text().splitlines()
        lines.append(
            f"| `{name}` | {' '.join(line[2:] for line in text if line.startswith('# '))} |"
        )
    lines += ["", "## Keys", "", "| Key | Default | Meaning |", "|---|---|---|", *rows(Config())]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("config.md").write_text(reference())
