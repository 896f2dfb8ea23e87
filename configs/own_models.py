"""Reads what a user's own model class declares: its sections under `model`, and its `Options`.

These functions import the user's code, so they may be given only a name that the user typed,
never a stored one. model/own_models.py checks that the class is a network.
"""

import dataclasses
import importlib
import importlib.util
import os
import re
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from xdeepfm.configs.checks import require, require_choice
from xdeepfm.configs.errors import UserError
from xdeepfm.configs.models import ModelSpec, is_own_model, model_spec
from xdeepfm.configs.syntax import Tree, merged
from xdeepfm.configs.validation import build_section, check_limits


def can_import_class(name: str) -> bool:
    """Returns whether the name is a user's class and torch, which the class needs, is installed."""
    return is_own_model(name) and importlib.util.find_spec("torch") is not None


def import_own_module(name: str) -> tuple[ModuleType, str]:
    """Imports the module of `package.module:Class`, and returns it with the class's name.

    The module is looked for in the installed packages first, and then in the working folder.
    """
    is_well_formed = re.fullmatch(r"\w+(\.\w+)*:\w+", name) is not None
    require(is_well_formed, f"model.name: write {name!r} as package.module:Class.")
    module_name, class_name = name.split(":")
    require(
        module_name != "__main__",
        f"model.name: the ranks cannot import {name}. Move the class to a module of its own.",
    )
    if importlib.util.find_spec(module_name.split(".")[0]) is None:
        sys.path.append(os.getcwd())
    try:
        return importlib.import_module(module_name), class_name
    except (ImportError, SyntaxError) as error:
        raise UserError(
            f"model.name: cannot import {module_name} ({error}). It must be installed, on "
            "PYTHONPATH or in the working folder."
        ) from None


def import_root(name: str) -> str:
    """Returns the folder that another process needs on its path to import the same class."""
    package = sys.modules[getattr(*import_own_module(name)).__module__.split(".")[0]]
    return os.path.dirname(next(iter(getattr(package, "__path__", [package.__file__]))))


def declared_spec(name: str) -> ModelSpec:
    """Returns the model's spec. A user's class gets only the sections that it lists."""
    spec = model_spec(name)
    if not can_import_class(name):
        return spec
    module, class_name = import_own_module(name)
    sections = getattr(getattr(module, class_name, None), "sections", None)
    if sections is None:  # It is not a network, which model/own_models.py reports.
        return spec
    for section in sections:
        require_choice(section, f"{name}.sections", spec.towers.split())
    return dataclasses.replace(spec, towers=" ".join([*sections, "options"]))


def read_options(network: Any, given: Mapping[str, Any]) -> Any:
    """Returns `model.options` as an instance of the network class's `Options`, fully checked."""
    declared = network.Options
    require(dataclasses.is_dataclass(declared), f"{network.__name__}.Options must be a dataclass.")
    if given and not dataclasses.fields(declared):
        raise UserError(f"model.options: {network.__name__} declares no Options.")
    options = build_section(
        declared, merged(_nested_defaults(declared), {**given}), "model.options"
    )
    check_limits(options, "model.options")
    return options


def _nested_defaults(declared: Any) -> Tree:
    """Returns the defaults that are dicts or dataclasses, since a config may set part of one."""
    defaults = {}
    for field in dataclasses.fields(declared):
        factory = field.default_factory
        default: Any = field.default if factory is dataclasses.MISSING else factory()
        if isinstance(default, dict):
            defaults[field.name] = default
        elif dataclasses.is_dataclass(type(default)):
            defaults[field.name] = dataclasses.asdict(default)
    return defaults
