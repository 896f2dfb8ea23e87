"""Finds the network class for each value of `model.name`. The names are in configs/models.py."""

import importlib

from xdeepfm.configs.models import is_own_model, model_spec
from xdeepfm.model.network import Network
from xdeepfm.model.own_models import import_class


def network_class(name: str) -> type[Network]:
    """Returns the class.

    A user's own is imported, so the caller must have checked a stored name.
    """
    if is_own_model(name):
        return import_class(name)
    file, class_name = model_spec(name).network.split(".")
    return getattr(importlib.import_module(f"xdeepfm.model.networks.{file}"), class_name)
