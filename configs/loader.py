"""Builds a `Config` from the defaults, the model's own, a file or preset, and overrides."""

import copy
import dataclasses
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import fsspec
import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from xdeepfm.configs.errors import UserError, nearest
from xdeepfm.configs.models import model_spec
from xdeepfm.configs.own_models import can_be_checked, declared_spec, import_class, read_options
from xdeepfm.configs.schema import Config, Model
from xdeepfm.configs.secrets import redact, without_secrets
from xdeepfm.configs.syntax import (
    Tree,
    conform,
    key_paths,
    leaves,
    literal,
    merged,
    parse_override,
    parse_yaml,
)
from xdeepfm.configs.typed import is_reference, typed

PRESETS = Path(__file__).parent / "presets"
ConfigSource = str | os.PathLike[str] | Mapping[str, Any]
_DROPPABLE = {
    "features": "a kind: {kind: categorical}",
    "tasks": "a label: {label: liked}",
    "data.joins": "a table and a key: {url: items.csv, key: item}",
    "data.aggregates": "a kind and a key: {kind: count, by: item, window: 24h}",
}


def preset_names() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.yaml"))


def read_config(source: ConfigSource, overrides: Sequence[str] = ()) -> Config:
    """The config for a YAML file, a preset's name or a dict. Its values are not yet checked."""
    if isinstance(overrides, str):
        raise UserError(f"Give the overrides as a list, as in [{overrides!r}].")
    bases = [text.removeprefix("base=") for text in overrides if text.startswith("base=")]
    overrides = [text for text in overrides if not text.startswith("base=")]
    files = _with_bases(source, bases[-1] if bases else None)
    by_model = [tree.pop("by_model", None) or {} for tree in files]
    layers = [conform(tree) for tree in (*files, *map(parse_override, overrides))]

    name, chosen_at = Model().name, 0
    for at, layer in enumerate(layers):
        if chosen := (layer.get("model") or {}).get("name"):
            name, chosen_at = str(chosen), min(at, len(files))
    given = []
    for at, layer in enumerate(layers):
        # Options for the model that a file chose do not stand in the way of `model.name=other`.
        if at >= chosen_at:
            _refuse_other_options(name, layer)
        given.append(_only_options_of(name, layer))
        if at < len(files):
            given.append(_section_for(name, by_model[at]))

    _drop_replaced_split(given)
    defaults = _model_defaults(name, given)
    config = build_config(*defaults, *given)
    if defaults and config.features and (summed_rate := model_spec(name).summed_rate):
        config.train.wide.lr = min(config.train.wide.lr, summed_rate / len(config.features))
    if can_be_checked(name):  # stored in full, so that a run outlives a change of their defaults
        options = read_options(import_class(name), config.model.options)
        config.model.options = dataclasses.asdict(options)
    set_keys = {path for layer in given for path, _ in key_paths(layer)}
    config.unset = {
        path: value for path, value in key_paths(dataclasses.asdict(config)) if path not in set_keys
    }
    return config


def _model_defaults(name: str, given: list[Tree]) -> list[Tree]:
    spec = model_spec(name)
    if any(key in spec.tuned_for for layer in given for key, _ in leaves(layer)):
        return []
    return [conform(parse_override(text)) for text in spec.defaults]


def build_config(*layers: Tree) -> Config:
    """Merges trees over the defaults. A feature, task, join or aggregate set to null is dropped."""
    config = Config()
    tree = dataclasses.asdict(config)
    for layer in map(copy.deepcopy, layers):
        for key, example in _DROPPABLE.items():
            _drop_nulls(tree, layer, key, example)
        tree = merged(tree, layer)
        config = typed(tree, Config, keep_references=True)  # a later layer must not hide a fault
    if not _has_references(tree):
        return config
    try:
        template = OmegaConf.create(dataclasses.asdict(config))
        resolved = OmegaConf.to_container(template, resolve=True)
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key or 'config'}: {str(error).splitlines()[0]}") from None
    return typed(resolved, Config)


def _has_references(tree: Any) -> bool:
    if isinstance(tree, dict | list):
        return any(map(_has_references, tree.values() if isinstance(tree, dict) else tree))
    return is_reference(tree)


def _drop_nulls(so_far: Tree, layer: Tree, key: str, example: str) -> None:
    """Takes the entries that a layer sets to null out of it, and out of what is merged so far."""
    outer, _, last = key.rpartition(".")
    section = (layer.get(outer) or {}) if outer else layer
    entries = section.pop(last, None) or {}
    for name in [name for name, value in entries.items() if value is None]:
        del entries[name]
        if (so_far[outer] if outer else so_far)[last].pop(name, None) is None:
            raise UserError(f"{key}.{name} is empty. Give it {example}.")
    if entries:
        section[last] = entries


def dump_config(config: Config) -> str:
    """The resolved configuration as YAML that loads again, with secrets left out."""
    tree = _only_options_of(config.model.name, dataclasses.asdict(config))
    tree["features"] = {
        name: {"kind": feature.kind, **changed(feature)}
        for name, feature in config.features.items()
    }
    tree["tasks"] = {name: changed(task) for name, task in config.tasks.items()}
    for key in ("joins", "aggregates"):
        tree["data"][key] = {
            name: changed(each) for name, each in getattr(config.data, key).items()
        }
    tree["storage"], left_out = without_secrets(config.storage, "storage")
    tree["spark"], more = without_secrets(tree["spark"], "spark")
    text = yaml.safe_dump(
        literal(tree), sort_keys=False, allow_unicode=True, default_flow_style=None
    )
    for key in left_out + more:
        text += f"# Left out, since it may hold a secret: {json.dumps(key)}\n"
    return redact(text)


def changed(section: Any) -> Tree:
    """A section's keys that are off their defaults."""
    return off_defaults(dataclasses.asdict(section), dataclasses.asdict(type(section)()))


def off_defaults(tree: Tree, defaults: Tree) -> Tree:
    return {
        key: off_defaults(value, defaults[key])
        if isinstance(value, dict) and defaults[key]
        else value
        for key, value in tree.items()
        if value != defaults[key]
    }


def _with_bases(source: ConfigSource, other_base: str | None) -> list[Tree]:
    """A source's tree, after those of the configs that it names as its `base`."""
    trees = [_from_dict(source) if isinstance(source, Mapping) else _read(str(source))]
    seen = [str(source)]
    own_base = trees[0].pop("base", None)
    base = other_base or own_base
    while base:
        if str(base) in seen:
            raise UserError(f"{base} is its own base.")
        seen.append(str(base))
        trees.insert(0, _read(str(base)))
        base = trees[0].pop("base", None)
    return trees


def _from_dict(source: Mapping[str, Any]) -> Tree:
    """A copy of plain values. Paths become text, and NumPy's numbers become Python's."""

    def plain(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else os.fspath(value)

    try:
        return json.loads(json.dumps(dict(source), default=plain))
    except (TypeError, ValueError, RecursionError) as error:
        raise UserError(f"A config holds only text, numbers, lists and dicts: {error}") from None


def _read(source: str) -> Tree:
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
    return tree if isinstance(tree, dict) else conform(tree or {})


def _section_for(name: str, by_model: Any) -> Tree:
    """`by_model` holds settings that apply only when that model is chosen. All are checked."""
    if not isinstance(by_model, dict):
        raise UserError("by_model must hold a section of settings for each model's name.")
    sections = {other: conform(tree or {}) for other, tree in by_model.items()}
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
    """How a file cuts its splits does not stand in the way of naming them in a later layer."""
    sections = [layer.get("data") or {} for layer in layers]
    named: Tree = {}
    complete_at = 0  # the layer from which both splits are named
    for at, data in enumerate(sections):
        named |= data
        if not (named.get("valid") and named.get("test")):
            complete_at = at + 1
    if complete_at < len(sections):
        for data in sections[:complete_at]:
            if split := data.get("split"):
                data["split"] = {key: value for key, value in split.items() if key == "seed"}


def _only_options_of(name: str, layer: Tree) -> Tree:
    if not layer.get("model"):
        return layer
    taken = ["name", *declared_spec(name).options]
    return {**layer, "model": {key: item for key, item in layer["model"].items() if key in taken}}
