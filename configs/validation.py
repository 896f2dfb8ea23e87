"""Checks keys, types and limits with pydantic, and words its errors for users.

The sections stay plain dataclasses. They are described to pydantic's core validator directly:
`pydantic.TypeAdapter` would add 140 ms to every start, and cannot check a partial layer.
"""

import dataclasses
import enum
import functools
import types
import typing
from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic_core import (
    CoreSchema,
    ErrorDetails,
    PydanticCustomError,
    SchemaValidator,
    ValidationError,
    core_schema,
)

from xdeepfm.configs.errors import UserError, nearest
from xdeepfm.configs.schema import Config
from xdeepfm.configs.syntax import Tree, leaves

Section = TypeVar("Section")
_PYDANTIC_BOUNDS = {"least": "ge", "above": "gt", "most": "le", "below": "lt"}
_BOUND_WORDS = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}
_MESSAGES = {  # by pydantic's error type
    "bool_parsing": "{key} takes true or false, not {found!r}.",
    "int_parsing": "{key} takes a whole number, not {found!r}.",
    "float_parsing": "{key} takes a number, not {found!r}.",
    "finite_number": "{key} must be finite.",
    "single_value": "{key} takes a single value, not {found!r}.",
    "dict_type": "{key} must hold `key: value` pairs, not {found!r:.80}.",
    "missing": "{key} is not set, and has no default.",
}
_key_types = functools.cache(typing.get_type_hints)


class _Check(enum.Enum):
    KEYS = enum.auto()  # Keys and nesting only. Any key may be null.
    TYPES = enum.auto()  # Values are converted, and sections become dataclasses.
    TYPES_OR_REFERENCES = enum.auto()  # The same, but any value may still be a `${...}`.
    LIMITS = enum.auto()  # Choices and ranges too.


def checked_layer(tree: Any) -> Tree:
    """Returns a file's or an override's tree, with a list wherever a key takes one.

    Unknown keys and wrong nesting are refused.
    """
    return _validate(Config, tree, _Check.KEYS, "")


def build_section(
    section: type[Section], tree: Any, key: str = "", keep_references: bool = False
) -> Section:
    """Returns the tree as a dataclass, with each value converted to its key's type.

    `key` is the section's dotted name, for messages. With `keep_references`, each `${...}` is left
    for the caller to resolve.
    """
    check = _Check.TYPES_OR_REFERENCES if keep_references else _Check.TYPES
    return _validate(section, tree, check, key)


def check_limits(section: Any, key: str = "") -> None:
    """Refuses a value that is outside the choices or the range that its `option` declares."""
    _validate(type(section), dataclasses.asdict(section), _Check.LIMITS, key)


def is_reference(value: Any) -> bool:
    return isinstance(value, str) and "${" in value


def _validate(section: type, tree: Any, check: _Check, key: str) -> Any:
    try:
        return _validator(section, check).validate_python(tree)
    except ValidationError as error:
        raise UserError(_message(error.errors()[0], section, key)) from None


@functools.cache
def _validator(section: type, check: _Check) -> SchemaValidator:
    return SchemaValidator(_schema(section, check, {}))


def _schema(annotation: Any, check: _Check, limits: Mapping[str, Any]) -> CoreSchema:
    """Returns pydantic's description of a key's type. `limits` is the metadata of its `option`."""
    kind = _without_none(annotation)
    container, arguments = typing.get_origin(kind) or kind, typing.get_args(kind) or (Any,)
    schema: CoreSchema
    if kind is Any:
        return core_schema.any_schema()
    if container is list:
        items = core_schema.list_schema(_schema(arguments[0], check, limits))
        schema = core_schema.no_info_before_validator_function(_as_list, items)
    elif container is dict:
        schema = core_schema.dict_schema(values_schema=_schema(arguments[-1], check, limits))
    elif dataclasses.is_dataclass(kind):
        schema = _section_schema(kind, check)
    elif kind in (str, bool, int, float):
        schema = _scalar_schema(kind, check, limits)
    else:  # Only a user's own `Options` has other types, such as a tuple or a union.
        from pydantic import TypeAdapter

        schema = core_schema.no_info_plain_validator_function(TypeAdapter(kind).validate_python)
    is_nullable = check is _Check.KEYS or kind is not annotation
    return core_schema.nullable_schema(schema) if is_nullable else schema


def _section_schema(section: Any, check: _Check) -> CoreSchema:
    keys = {
        field.name: core_schema.typed_dict_field(
            _schema(_key_types(section)[field.name], check, field.metadata),
            required=field.init and field.default is field.default_factory is dataclasses.MISSING,
        )
        for field in dataclasses.fields(section)
    }
    schema = core_schema.typed_dict_schema(keys, extra_behavior="forbid")
    if check in (_Check.KEYS, _Check.LIMITS):
        return schema
    arguments = {field.name for field in dataclasses.fields(section) if field.init}
    return core_schema.no_info_after_validator_function(
        lambda values: section(**{key: values[key] for key in values.keys() & arguments}), schema
    )


def _scalar_schema(kind: type, check: _Check, limits: Mapping[str, Any]) -> CoreSchema:
    limits = limits if check is _Check.LIMITS else {}
    bounds = {_PYDANTIC_BOUNDS[name]: limits[name] for name in limits.keys() & _PYDANTIC_BOUNDS}
    steps: list[CoreSchema] = [core_schema.no_info_plain_validator_function(_as_text)]
    if check is _Check.KEYS:
        return steps[0]
    if kind is bool:
        steps.append(core_schema.bool_schema())
    elif kind is int:
        steps.append(core_schema.int_schema(**bounds))
    elif kind is float:
        steps.append(core_schema.float_schema(allow_inf_nan=not limits, **bounds))
    if choices := list(limits.get("choices", ())):
        context = {"choices": choices}
        steps.append(
            core_schema.custom_error_schema(
                core_schema.literal_schema(choices),
                "choice",
                custom_error_message="The value is not one of the choices",
                custom_error_context=context,
            )
        )
    schema = core_schema.chain_schema(steps)
    if check is not _Check.TYPES_OR_REFERENCES:
        return schema
    return core_schema.no_info_wrap_validator_function(
        lambda value, convert: value if is_reference(value) else convert(value), schema
    )


def _without_none(annotation: Any) -> Any:
    """Returns `X` for `X | None`, and any other type as it is."""
    if typing.get_origin(annotation) in (types.UnionType, typing.Union):
        others = [kind for kind in typing.get_args(annotation) if kind is not types.NoneType]
        if len(others) == 1:
            return others[0]
    return annotation


def _as_list(value: Any) -> Any:
    return value if value is None or isinstance(value, list | tuple) else [value]


def _as_text(value: Any) -> str:
    """Returns a single value as text, so that `true` is never taken for the number 1."""
    if value is None or isinstance(value, dict | list):
        raise PydanticCustomError("single_value", "The key takes a single value")
    return str(value).lower() if isinstance(value, bool) else str(value)


def _message(error: ErrorDetails, section: type, section_key: str) -> str:
    names = [name for name in error["loc"] if isinstance(name, str)]  # without list indices
    key = ".".join(filter(None, [section_key, *names])) or "The config"
    found, context = error["input"], error.get("ctx", {})
    if error["type"] == "extra_forbidden":
        prefix = key.removesuffix(names[-1])
        return f"Unknown key {key!r}. {_suggest_key(names[-1], prefix, _keys_at(section, names))}"
    if found is None:
        return f"{key} cannot be null. Give it a value, or leave it out."
    if error["type"] in _MESSAGES:
        return _MESSAGES[error["type"]].format(key=key, found=found)
    if "choices" in context:
        return f"{key} cannot be {found!r}. {nearest(str(found), map(str, context['choices']))}"
    for bound in context.keys() & _BOUND_WORDS:
        limit = str(context[bound]).removesuffix(".0")
        return f"{key} must be {_BOUND_WORDS[bound]} {limit}, not {found}."
    if "error" in context:  # a ValueError from the `__post_init__` of a user's `Options`
        return f"{key}: {context['error']}"
    return f"{key} cannot be {found!r}. {error['msg']}."


def _keys_at(section: Any, path: list[str]) -> list[str]:
    """Returns the keys of the section in which the last name of the path was found."""
    for name in path[:-1]:
        is_section = dataclasses.is_dataclass(section)
        kind = _key_types(section)[name] if is_section else typing.get_args(section)[-1]
        section = _without_none(kind)
        if typing.get_origin(section) is list:
            section = typing.get_args(section)[0]
    return [field.name for field in dataclasses.fields(section)]


def _suggest_key(name: str, prefix: str, siblings: list[str]) -> str:
    """Suggests a similar key in the same section, or else the same name in another section."""
    advice = nearest(name, siblings)
    if advice.startswith("Did"):
        return advice.replace("'", f"'{prefix}", 1)
    keys = [key for key, _ in leaves(dataclasses.asdict(Config()))]
    elsewhere = [key for key in keys if key.endswith(f".{name}")]
    return f"Did you mean {' or '.join(map(repr, elsewhere))}?" if elsewhere else advice
