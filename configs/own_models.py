"""A user's own model. Only a name that the user gave may come here, never a stored one."""

import dataclasses
import importlib
import importlib.util
import os
import re
import sys
from collections.abc import Mapping
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from xdeepfm.configs.checks import check_limits, require, require_choice
from xdeepfm.configs.errors import UserError, nearest
from xdeepfm.configs.models import ModelSpec, is_own_model, model_spec
from xdeepfm.configs.syntax import conform, literal


def can_be_checked(name: str) -> bool:
    """A machine that only preprocesses has no torch, and so cannot import the class."""
    return is_own_model(name) and importlib.util.find_spec("torch") is not None


def import_class(name: str) -> Any:
    """From the installed packages, or else from the working folder."""
    is_well_formed = re.fullmatch(r"\w+(\.\w+)*:\w+", name) is not None
    require(is_well_formed, f"model.name: write {name!r} as package.module:Class.")
    module_name, class_name = name.split(":")
    require(
        module_name != "__main__",
        f"model.name: the ranks cannot import {name}. Move the class to a module of its own.",
    )
    network = importlib.import_module("xdeepfm.model").Network
    if importlib.util.find_spec(module_name.split(".")[0]) is None:
        sys.path.append(os.getcwd())
    try:
        module = importlib.import_module(module_name)
    except (ImportError, SyntaxError) as error:
        raise UserError(
            f"model.name: cannot import {module_name} ({error}). It must be installed, on "
            "PYTHONPATH or in the working folder."
        ) from None
    classes = {
        key: value
        for key, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, network) and value is not network
    }
    if class_name not in classes:
        raise UserError(
            f"model.name: {module_name} has no subclass of xdeepfm.model.Network called "
            f"{class_name!r}. {nearest(class_name, classes) if classes else ''}".rstrip()
        )
    return classes[class_name]


def import_root(name: str) -> str:
    """The folder that another process needs on its path, to import the same class."""
    package = sys.modules[import_class(name).__module__.split(".")[0]]
    return os.path.dirname(next(iter(getattr(package, "__path__", [package.__file__]))))


def declared_spec(name: str) -> ModelSpec:
    """With only the sections under `model` that a user's class says that it reads."""
    spec = model_spec(name)
    if not can_be_checked(name):
        return spec
    sections = import_class(name).sections
    for section in sections:
        require_choice(section, f"{name}.sections", spec.towers.split())
    return dataclasses.replace(spec, towers=" ".join([*sections, "options"]))


def read_options(network: Any, given: Mapping[str, Any]) -> Any:
    """An instance of the class's `Options`, with each value in its type and within its limits."""
    declared = network.Options
    require(dataclasses.is_dataclass(declared), f"{network.__name__}.Options must be a dataclass.")
    if given and not dataclasses.fields(declared):
        raise UserError(f"model.options: {network.__name__} declares no Options.")
    tree = literal(conform(dict(given), declared, "model.options"))
    try:
        options = OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(declared), tree))
    except OmegaConfBaseException as error:
        raise UserError(f"model.options.{error.full_key}: {str(error).splitlines()[0]}") from None
    except ValueError as error:  # from the class's own __post_init__
        raise UserError(f"model.options: {error}") from None
    check_limits(options, "model.options")
    return options
