"""Declares a key."""

import copy
from dataclasses import field
from typing import Any


def option(default: Any, doc: str = "", **limits: Any) -> Any:
    """A documented key. Limits are `choices`, `least`, `above`, `most` and `below`."""
    metadata = {"doc": doc, **limits}
    if default is None or isinstance(default, str | int | float):
        return field(default=default, metadata=metadata)
    return field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)
