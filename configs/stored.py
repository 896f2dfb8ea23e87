"""Reads and compares the settings that any release stored in a dataset, checkpoint or bundle."""

import copy
import dataclasses
import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from xdeepfm.configs.loader import without_defaults
from xdeepfm.configs.models import is_own_model
from xdeepfm.configs.schema import Aggregate, Config, Data, Feature, Join, Task
from xdeepfm.configs.syntax import KeyPath, Tree, key_paths, leaves, merged
from xdeepfm.configs.validation import build_section

STORED_DEFAULTS = Path(__file__).with_name("stored_defaults.yaml")
_ENTRIES = {"joins": "join", "aggregates": "aggregate"}  # keys of `data` that hold named sections


@functools.cache
def stored_defaults() -> Tree:
    """Returns, by section, the value that each key has when stored settings lack it."""
    today = dataclasses.asdict(Config())
    for entry in (Feature(), Task(), Join(), Aggregate()):
        today[type(entry).__name__.lower()] = dataclasses.asdict(entry)
    return merged(today, yaml.safe_load(STORED_DEFAULTS.read_text()))


def without_stored_defaults(section: Any, name: str) -> Tree:
    """Returns only the keys that differ from their stored defaults.

    A key that a later release adds therefore changes no fingerprint.
    """
    tree = without_defaults(dataclasses.asdict(section), stored_defaults()[name])
    for key in _ENTRIES.keys() & tree.keys():
        entries = getattr(section, key).items()
        tree[key] = {
            entry_name: without_stored_defaults(entry, _ENTRIES[key])
            for entry_name, entry in entries
        }
    return tree


def with_stored_defaults(stored: Mapping[str, Any]) -> Tree:
    """Returns the stored sections, with their stored defaults for the keys that they lack."""
    defaults = stored_defaults()
    whole = dict(stored)
    for name, section in stored.items():
        if name in ("features", "tasks"):
            entry = defaults[name.removesuffix("s")]
            whole[name] = {key: merged(entry, item) for key, item in section.items()}
        elif name in defaults and isinstance(section, dict):
            whole[name] = merged(defaults[name], section)
    for key, entry in _ENTRIES.items() if "data" in whole else ():
        entries = whole["data"][key].items()
        whole["data"][key] = {name: merged(defaults[entry], item) for name, item in entries}
    return whole


def stored_data(stored: Mapping[str, Any]) -> Data:
    return build_section(Data, with_stored_defaults({"data": stored})["data"], "data")


def stored_config(stored: Mapping[str, Any]) -> Config:
    return build_section(Config, merged(dataclasses.asdict(Config()), with_stored_defaults(stored)))


def differences(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> list[str]:
    """Returns a phrase for each dotted key on which two trees of settings disagree."""
    old, new = dict(leaves(stored)), dict(leaves(wanted))
    return [
        f"{key} is {json.dumps(old.get(key))} there and {json.dumps(new.get(key))} here"
        for key in {**old, **new}
        if old.get(key) != new.get(key)
    ]


def with_stored_values(config: Config, stored: Mapping[str, Any]) -> tuple[Config, list[str]]:
    """Returns a copy of the config in which each key that the user left unset has its stored value.

    The second result lists the keys that this changed, as `key=value`.
    """
    now = dict(key_paths(dataclasses.asdict(config)))
    result, changes = copy.deepcopy(config), []
    for path, value in key_paths(stored):
        # A program may have assigned to the key since the config was loaded.
        is_unset = path in config.unset and now.get(path) == config.unset[path]
        # Only the user may name a class to import. A stored name must never do so.
        names_code = path == ("model", "name") and is_own_model(value)
        if is_unset and not names_code and path in now and now[path] != value:
            _assign(result, path, value)
            changes.append(f"{'.'.join(path)}={json.dumps(value)}")
    return result, changes


def _assign(config: Config, path: KeyPath, value: Any) -> None:
    section: Any = config
    for name in path[:-1]:
        section = section[name] if isinstance(section, dict) else getattr(section, name)
    if isinstance(section, dict):
        section[path[-1]] = value
    else:
        setattr(section, path[-1], value)
