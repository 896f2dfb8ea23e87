"""Turns a tree of plain values into the schema's dataclasses, with each value in its key's type."""

import dataclasses
import functools
import types
import typing
from typing import Any

from xdeepfm.configs.errors import UserError

_TRUTHS = dict.fromkeys(("true", "yes", "y", "on", "1"), True)
_TRUTHS |= dict.fromkeys(("false", "no", "n", "off", "0"), False)
_TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a number"}
key_types = functools.cache(typing.get_type_hints)


def typed(value: Any, kind: Any, key: str = "", keep_references: bool = False) -> Any:
    """Returns the value as that type. A section's keys that are not given take their defaults.

    With `keep_references`, a `${...}` is left for the caller to resolve, whatever its key's type.
    """
    if kind is Any:
        return value
    if isinstance(kind, types.UnionType):
        if value is None:
            return None
        kind = typing.get_args(kind)[0]
    if value is None:
        raise UserError(f"{key} cannot be null. Give it a value, or leave it out.")

    def inner(item: Any, own_kind: Any, name: str | None = None) -> Any:
        own_key = key if name is None else f"{key}.{name}".lstrip(".")
        return typed(item, own_kind, own_key, keep_references)

    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is list:
        return [inner(item, arguments[0]) for item in value]
    if origin is dict:
        return {name: inner(item, arguments[1], name) for name, item in value.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        kinds = key_types(kind)
        if unknown := [f"{key}.{name}".lstrip(".") for name in value if name not in kinds]:
            raise UserError(f"Unknown key {unknown[0]!r}.")
        return kind(**{name: inner(item, kinds[name], name) for name, item in value.items()})
    if keep_references and is_reference(value):
        return value
    return _single(value, kind, key)


def is_reference(value: Any) -> bool:
    return isinstance(value, str) and "${" in value


def _single(value: Any, kind: type, key: str) -> Any:
    if isinstance(value, dict | list):
        raise UserError(f"{key} takes a single value, not {value!r}.")
    try:
        # Going through text refuses `true` as a number, and 2.5 as a whole one.
        return _TRUTHS[str(value).lower()] if kind is bool else kind(str(value))
    except (KeyError, ValueError):
        raise UserError(f"{key} takes {_TYPE_NAMES[kind]}, not {value!r}.") from None
