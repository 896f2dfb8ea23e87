"""Builds a `Config` from the defaults, the model's own, a file or preset, and overrides."""

import copy
import dataclasses
import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import fsspec
import yaml

from xdeepfm.configs.errors import UserError, nearest
from xdeepfm.configs.models import model_spec
from xdeepfm.configs.own_models import can_import_class, declared_spec, read_options
from xdeepfm.configs.schema import Config, Model
from xdeepfm.configs.secrets import redact, without_secrets
from xdeepfm.configs.syntax import (
    Tree,
    escape_references,
    key_paths,
    leaves,
    merged,
    parse_override,
    parse_yaml,
)
from xdeepfm.configs.validation import build_section, checked_layer, is_reference

PRESETS = Path(__file__).parent / "presets"
ConfigSource = str | os.PathLike[str] | Mapping[str, Any]
# A layer can drop an entry of these sections. The values show what an entry needs, for messages.
_DROPPABLE = {
    "features": "a kind: {kind: categorical}",
    "tasks": "a label: {label: liked}",
    "data.joins": "a table and a key: {url: items.csv, key: item}",
    "data.aggregates": "a kind and a key: {kind: count, by: item, window: 24h}",
}


def preset_names() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.yaml"))


def read_config(
    source: ConfigSource, overrides: Sequence[str], import_class: Callable[[str], type]
) -> Config:
    """Returns the config for a YAML file, a preset's name or a dict, after the overrides.

    Keys and types are checked, but limits and contradictions are not. `import_class` is called
    with `model.name` if that names a user's own model.
    """
    if isinstance(overrides, str):
        raise UserError(f"Give the overrides as a list, as in [{overrides!r}].")
    bases = [text.removeprefix("base=") for text in overrides if text.startswith("base=")]
    overrides = [text for text in overrides if not text.startswith("base=")]
    files = _read_with_bases(source, bases[-1] if bases else None)
    name, given = _layers_for_chosen_model(files, overrides)
    _drop_replaced_split(given)
    defaults = _model_defaults(name, given)
    config = _merge_layers(*defaults, *given)
    if defaults and config.features and (summed_rate := model_spec(name).summed_rate):
        config.train.wide.lr = min(config.train.wide.lr, summed_rate / len(config.features))
    if can_import_class(name):
        # Every option is stored, so that a later change of its default does not change the run.
        options = read_options(import_class(name), config.model.options)
        config.model.options = dataclasses.asdict(options)
    set_keys = {path for layer in given for path, _ in key_paths(layer)}
    config.unset = {
        path: value for path, value in key_paths(dataclasses.asdict(config)) if path not in set_keys
    }
    return config


def _layers_for_chosen_model(files: list[Tree], overrides: Sequence[str]) -> tuple[str, list[Tree]]:
    """Returns the chosen model's name, and the layers with only the settings that apply to it."""
    by_model = [tree.pop("by_model", None) or {} for tree in files]
    layers = [checked_layer(tree) for tree in (*files, *map(parse_override, overrides))]
    name, chosen_in = Model().name, 0
    for index, layer in enumerate(layers):
        if chosen := (layer.get("model") or {}).get("name"):
            name, chosen_in = chosen, min(index, len(files))
    applicable = []
    for index, layer in enumerate(layers):
        # A file's options for its own model are dropped if a later layer chooses another model.
        if index >= chosen_in:
            _refuse_other_options(name, layer)
        applicable.append(_only_options_of(name, layer))
        if index < len(files):
            applicable.append(_by_model_layer(name, by_model[index]))
    return name, applicable


def _model_defaults(name: str, given: list[Tree]) -> list[Tree]:
    spec = model_spec(name)
    if any(key in spec.tuned_for for layer in given for key, _ in leaves(layer)):
        return []
    return [checked_layer(parse_override(text)) for text in spec.defaults]


def _merge_layers(*layers: Tree) -> Config:
    """Merges the layers over the defaults, and resolves `${...}` references.

    A feature, task, join or aggregate that a layer sets to null is dropped.
    """
    config = Config()
    tree = dataclasses.asdict(config)
    for layer in map(copy.deepcopy, layers):
        for key, example in _DROPPABLE.items():
            _drop_nulls(tree, layer, key, example)
        tree = merged(tree, layer)
        # Types are checked after each layer, so that a later layer cannot hide a wrong value.
        config = build_section(Config, tree, keep_references=True)
    return _resolve_references(config) if _has_references(tree) else config


def _resolve_references(config: Config) -> Config:
    # Importing OmegaConf takes 70 ms, which scoring and most configs do not need to pay.
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    try:
        template = OmegaConf.create(dataclasses.asdict(config))
        resolved = OmegaConf.to_container(template, resolve=True)
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key or 'config'}: {str(error).splitlines()[0]}") from None
    return build_section(Config, resolved)


def _has_references(tree: Any) -> bool:
    if isinstance(tree, dict | list):
        return any(map(_has_references, tree.values() if isinstance(tree, dict) else tree))
    return is_reference(tree)


def _drop_nulls(earlier: Tree, layer: Tree, key: str, example: str) -> None:
    """Removes the entries that a layer sets to null, from the layer and from the earlier layers."""
    outer, _, last = key.rpartition(".")
    section = (layer.get(outer) or {}) if outer else layer
    entries = section.pop(last, None) or {}
    for name in [name for name, value in entries.items() if value is None]:
        del entries[name]
        if (earlier[outer] if outer else earlier)[last].pop(name, None) is None:
            raise UserError(f"{key}.{name} is empty. Give it {example}.")
    if entries:
        section[last] = entries


def dump_config(config: Config) -> str:
    """Returns the resolved config as YAML that can be loaded again, with secrets left out."""
    tree = _only_options_of(config.model.name, dataclasses.asdict(config))
    tree["features"] = {
        name: {"kind": feature.kind, **non_default_values(feature)}
        for name, feature in config.features.items()
    }
    tree["tasks"] = {name: non_default_values(task) for name, task in config.tasks.items()}
    for key in ("joins", "aggregates"):
        tree["data"][key] = {
            name: non_default_values(each) for name, each in getattr(config.data, key).items()
        }
    tree["storage"], left_out = without_secrets(config.storage, "storage")
    tree["spark"], more = without_secrets(tree["spark"], "spark")
    text = yaml.safe_dump(
        escape_references(tree), sort_keys=False, allow_unicode=True, default_flow_style=None
    )
    for key in left_out + more:
        text += f"# Left out, since it may hold a secret: {json.dumps(key)}\n"
    return redact(text)


def non_default_values(section: Any) -> Tree:
    """Returns the section's keys whose values differ from their defaults, with those values."""
    return without_defaults(dataclasses.asdict(section), dataclasses.asdict(type(section)()))


def without_defaults(tree: Tree, defaults: Tree) -> Tree:
    return {
        key: without_defaults(value, defaults[key])
        if isinstance(value, dict) and defaults[key]
        else value
        for key, value in tree.items()
        if value != defaults[key]
    }


def _read_with_bases(source: ConfigSource, other_base: str | None) -> list[Tree]:
    """Returns the trees of a source and its chain of `base` configs, the deepest base first."""
    trees = [_from_dict(source) if isinstance(source, Mapping) else _read_file(str(source))]
    seen = [str(source)]
    own_base = trees[0].pop("base", None)
    base = other_base or own_base
    while base:
        if str(base) in seen:
            raise UserError(f"{base} is its own base.")
        seen.append(str(base))
        trees.insert(0, _read_file(str(base)))
        base = trees[0].pop("base", None)
    return trees


def _from_dict(source: Mapping[str, Any]) -> Tree:
    """Returns a copy of plain values: paths become text, and NumPy's numbers become Python's."""

    def plain(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else os.fspath(value)

    try:
        return json.loads(json.dumps(dict(source), default=plain))
    except (TypeError, ValueError, RecursionError) as error:
        raise UserError(f"A config holds only text, numbers, lists and dicts: {error}") from None


def _read_file(source: str) -> Tree:
    url = str(PRESETS / f"{source}.yaml") if source in preset_names() else source
    try:
        filesystem, path = fsspec.url_to_fs(url)
        with filesystem.open(path, "rt", encoding="utf-8-sig") as file:
            tree = parse_yaml(file.read(2_000_000), source)
    except (FileNotFoundError, IsADirectoryError):
        advice = nearest(source, preset_names())
        raise UserError(f"{source} is neither a config file nor a preset. {advice}") from None
    except (OSError, ValueError, ImportError) as error:
        raise UserError(f"Cannot read the config {source}: {error}") from None
    return tree if isinstance(tree, dict) else checked_layer(tree or {})


def _by_model_layer(name: str, by_model: Any) -> Tree:
    """Checks every section of `by_model`, and returns the section for the chosen model."""
    if not isinstance(by_model, dict):
        raise UserError("by_model must hold a section of settings for each model's name.")
    sections = {other: checked_layer(tree or {}) for other, tree in by_model.items()}
    for other, section in sections.items():
        _refuse_other_options(other, section)
    return sections.get(name, {})


def _refuse_other_options(name: str, layer: Tree) -> None:
    options = declared_spec(name).options
    for key, value in (layer.get("model") or {}).items():
        if key != "name" and key not in options:
            named, _ = next(leaves(value, f"model.{key}"), (f"model.{key}", None))
            takes = ", ".join(f"model.{option}" for option in options)
            raise UserError(f"{named} does not apply to {name}, which takes {takes}.")


def _drop_replaced_split(layers: list[Tree]) -> None:
    """Drops an earlier layer's `data.split` if a later layer names both held-out splits."""
    sections = [layer.get("data") or {} for layer in layers]
    named: Tree = {}
    complete_at = 0  # the index of the first layer from which on both splits are named
    for index, data in enumerate(sections):
        named |= data
        if not (named.get("valid") and named.get("test")):
            complete_at = index + 1
    if complete_at < len(sections):
        for data in sections[:complete_at]:
            if split := data.get("split"):
                data["split"] = {key: value for key, value in split.items() if key == "seed"}


def _only_options_of(name: str, layer: Tree) -> Tree:
    if not layer.get("model"):
        return layer
    taken = ["name", *declared_spec(name).options]
    return {**layer, "model": {key: item for key, item in layer["model"].items() if key in taken}}
