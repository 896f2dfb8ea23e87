"""Builds a `Config` from defaults, the model's preset, a file or preset, and overrides."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import fsspec
import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from xdeepfm.configs.checks import check
from xdeepfm.configs.errors import UserError, nearest
from xdeepfm.configs.schema import Config, Feature, Model
from xdeepfm.configs.syntax import Tree, conform, leaves, parse_override, parse_yaml

PRESETS = Path(__file__).parent / "presets"
_SECRET = re.compile("secret|password|token|credential|key|connection_string|auth", re.IGNORECASE)


def preset_names(folder: Path = PRESETS) -> list[str]:
    return sorted(path.stem for path in folder.glob("*.yaml"))


def load_config(source: str, overrides: Sequence[str] = ()) -> Config:
    """The checked configuration for a YAML file or a preset's name."""
    bases = [text.removeprefix("base=") for text in overrides if text.startswith("base=")]
    overrides = [text for text in overrides if not text.startswith("base=")]
    files = _read(source, bases[-1] if bases else "")
    by_model = [tree.pop("by_model", None) or {} for tree in files]
    layers = [conform(tree) for tree in (*files, *map(parse_override, overrides))]
    names = [(layer.get("model") or {}).get("name") for layer in layers]
    name = next((str(name) for name in reversed(names) if name), Model().name)
    preset = _model_preset(name)
    # Options for the model that a file chose do not stand in the way of `model.name=other`.
    in_files = len(layers) - len(overrides)
    chosen_at = max((min(at, in_files) for at, n in enumerate(names) if n), default=0)
    layers = [
        _only_options_of(name, preset, layer, strict=at >= chosen_at)
        for at, layer in enumerate(layers)
    ]
    for at, sections in reversed(list(enumerate(by_model))):
        layers.insert(at + 1, _section_for(name, sections))
    config = build_config(preset, *layers)
    check(config)
    return config


def build_config(*layers: Tree) -> Config:
    """Merges trees over the defaults. A feature set to null is dropped."""
    merged = OmegaConf.structured(Config)
    try:
        for layer in layers:
            features = layer.get("features") or {}
            kept = {name: value for name, value in features.items() if value is not None}
            merged = OmegaConf.merge(merged, cast(Any, {**layer, "features": kept}))
            for name in features.keys() - kept.keys():
                if merged.features.pop(name, None) is None:
                    raise UserError(
                        f"features.{name} is empty. Give it a kind: {{kind: categorical}}."
                    )
        return cast(Config, OmegaConf.to_object(merged))
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key or 'config'}: {str(error).splitlines()[0]}") from None


def dump_config(config: Config) -> str:
    """The resolved configuration as YAML that loads again, with secrets left out."""
    tree = dataclasses.asdict(config)
    default = dataclasses.asdict(Feature())
    tree["features"] = {
        name: {
            key: value for key, value in feature.items() if key == "kind" or value != default[key]
        }
        for name, feature in tree["features"].items()
    }
    tree["storage"] = _without_secrets(tree["storage"])
    tree["spark"] = _without_secrets(tree["spark"])
    tree = _only_options_of(config.model.name, _model_preset(config.model.name), tree, strict=False)
    return redact(
        yaml.safe_dump(literal(tree), sort_keys=False, allow_unicode=True, default_flow_style=None)
    )


def literal(value: Any) -> Any:
    """Escapes `${`, so that OmegaConf leaves the text in a tree as it is."""
    if isinstance(value, dict):
        return {key: literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return [literal(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def redact(text: str) -> str:
    """Removes passwords and signed queries from the URLs in a text."""
    text = re.sub(r"(?<=://)[^/\s:@]+:[^/\s@]+@", "", text)
    return re.sub(r"(https?://[^\s?]+)\?[^\s,'\"\]}]+", r"\1", text)


def _without_secrets(tree: Any) -> Any:
    if not isinstance(tree, dict):
        return tree
    return {key: _without_secrets(value) for key, value in tree.items() if not _SECRET.search(key)}


def _read(source: str, other_base: str = "", children: tuple[str, ...] = ()) -> list[Tree]:
    """A source's tree, after those of the configs that it names as its `base`."""
    if source in children:
        raise UserError(f"{source} is its own base.")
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
    base = tree.pop("base", None) if isinstance(tree, dict) else None
    base = other_base or base
    return [
        *(_read(str(base), "", (*children, source)) if base else []),
        tree if isinstance(tree, dict) else conform(tree or {}),
    ]


def _section_for(name: str, sections: Any) -> Tree:
    """`by_model` holds settings that apply only when that model is chosen. All are checked."""
    if not isinstance(sections, dict):
        raise UserError("by_model must hold a section of settings for each model's name.")
    checked = {
        other: _only_options_of(other, _model_preset(other), conform(tree or {}), strict=True)
        for other, tree in sections.items()
    }
    return checked.get(name, {})


def _model_preset(name: str) -> Tree:
    names = preset_names(PRESETS / "models")
    if name not in names:
        raise UserError(f"model.name: there is no model {name!r}. {nearest(name, names)}")
    return conform(parse_yaml((PRESETS / "models" / f"{name}.yaml").read_text(), name))


def _only_options_of(name: str, preset: Tree, layer: Tree, strict: bool) -> Tree:
    """Drops the `model` keys that this model's preset does not list, or refuses them if strict."""
    given = layer.get("model")
    if not given:
        return layer
    unused = {key: value for key, value in given.items() if key not in preset["model"]}
    if strict and unused:
        key = next(leaves(unused, "model"), (f"model.{next(iter(unused))}",))[0]
        takes = ", ".join(f"model.{key}" for key in preset["model"] if key != "name")
        raise UserError(f"{key} does not apply to {name}, which takes {takes}.")
    return {**layer, "model": {key: value for key, value in given.items() if key not in unused}}
