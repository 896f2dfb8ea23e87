"""Helpers that declare the keys of a config section."""

import copy
from collections.abc import Callable
from dataclasses import field
from typing import Any, TypeVar

Section = TypeVar("Section")


def option(default: Any, doc: str = "", **limits: Any) -> Any:
    """Returns a dataclass field with a default, a description and limits on its value.

    The limits are `choices`, `least`, `above`, `most` and `below`. For a list or a dict, they
    apply to each item.
    """
    metadata = {"doc": doc, **limits}
    if default is None or isinstance(default, str | int | float):
        return field(default=default, metadata=metadata)
    return field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)


def key_order(keys: str) -> Callable[[type[Section]], type[Section]]:
    """Returns a decorator that puts these keys of a dataclass first, in this order.

    Stored fingerprints hash a section's keys in order, so the order must never change. Without
    this decorator, a dataclass would list its inherited keys first.
    """

    def reorder(section: Any) -> Any:
        fields = section.__dataclass_fields__
        section.__dataclass_fields__ = {key: fields[key] for key in (*keys.split(), *fields)}
        return section

    return reorder
