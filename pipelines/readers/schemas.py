"""Merges the schemas of a source's files into one that Spark accepts.

`pa.unify_schemas` cannot do this. It turns ids into floats, matches only exact names, and refuses
to combine numbers with text or scalars with lists.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import pyarrow as pa

from xdeepfm.configs.errors import UserError
from xdeepfm.pipelines.readers.arrow_types import is_list
from xdeepfm.pipelines.readers.records import simplify

ColumnPath = tuple[str, ...]  # a column's name, followed by the names of nested members

MAX_MEMBERS = 200  # a JSON object with more distinct keys is a map
MAX_DIGITS = 38  # the precision of Spark's widest decimal
# Marks a column that mixes shapes, such as objects and numbers. Its values become JSON text.
MIXED = pa.large_string()
ANY_KEY = "*"  # stands for the values of a map in a path

# Schema metadata that names a file for error messages. `final_schema` drops all metadata.
FILE_KEY = b"file"
# Field metadata that marks a key of a JSON object, which other objects may lack.
JSON_KEY = {b"json": b"key"}

_INTEGER_DIGITS = {pa.int8(): 3, pa.int16(): 5, pa.int32(): 10, pa.int64(): 19}
_SPARK_SUBSTITUTES = {
    pa.uint8(): pa.int16(),
    pa.uint16(): pa.int32(),
    pa.uint32(): pa.int64(),
    pa.uint64(): pa.decimal128(20),
    pa.float16(): pa.float32(),
    pa.date64(): pa.date32(),
    pa.large_binary(): pa.binary(),
    pa.binary_view(): pa.binary(),
}
_SPARK_TYPES = {*_INTEGER_DIGITS, pa.null(), pa.bool_(), pa.float32(), pa.float64()}
_SPARK_TYPES |= {pa.binary(), pa.date32()}


@dataclasses.dataclass(frozen=True)
class ColumnHints:
    """What the config and its query say about a source's columns."""

    mentioned: frozenset[str] = frozenset()  # the config's columns, and the query's identifiers
    text: frozenset[str] = frozenset()  # the columns that the config reads as ids, not as numbers
    # For each simplified path, a function that normalises a cell. ValueError rejects the row.
    cleaners: Mapping[ColumnPath, Callable[[Any], Any]] = dataclasses.field(default_factory=dict)
    labelled: bool = True  # false for rows to score, which may lack the label

    def is_mentioned(self, name: str) -> bool:
        return simplify(name) in self._spellings

    def is_id(self, path: ColumnPath) -> bool:
        """Also matches a member's own name, which it keeps when a query selects it."""
        return simplify(path[-1]) in self._id_names or simplify(".".join(path)) in self._id_names

    def spelling(self, name: str) -> str:
        """Returns the spelling that the config or query uses. Spark ignores only case."""
        name = name.strip()
        spellings = self._spellings.get(simplify(name), [name])
        return name if name.lower() in map(str.lower, spellings) else spellings[0]

    @functools.cached_property
    def _spellings(self) -> dict[str, list[str]]:
        spellings: dict[str, list[str]] = {}
        for name in sorted(self.mentioned):
            for part in (name, *name.split(".")):
                spellings.setdefault(simplify(part), []).append(part)
        return spellings

    @functools.cached_property
    def _id_names(self) -> set[str]:
        return set(map(simplify, self.text))


def merge_schemas(schemas: Iterable[pa.Schema], hints: ColumnHints) -> pa.Schema:
    """Merges schemas associatively. Columns keep their first order and spelling."""
    merged = pa.schema([])
    for schema in schemas:
        if not merged.names:  # an empty file has no columns
            merged = schema
        elif schema.names and schema != merged:
            _check_not_missing(merged, schema, hints)
            _check_not_missing(schema, merged, hints)
            merged = pa.schema(merge_fields([*merged, *schema], (), hints), merged.metadata)
    return merged


def final_schema(schema: pa.Schema) -> pa.Schema:
    """Returns the schema in types that Spark 3.5 takes from Arrow and can write as Parquet."""
    return pa.schema([(field.name, _final_type(spark_type(field.type))) for field in schema])


def spark_type(arrow_type: pa.DataType) -> pa.DataType:
    """Returns the nearest type that Spark has, with every member nullable. Null stays null."""
    if isinstance(arrow_type, pa.UuidType):
        return pa.string()
    if isinstance(arrow_type, pa.BaseExtensionType):
        return spark_type(arrow_type.storage_type)
    if pa.types.is_dictionary(arrow_type):
        return spark_type(arrow_type.value_type)
    if pa.types.is_struct(arrow_type):
        members: dict[str, tuple[str, pa.DataType]] = {}
        for member in arrow_type:
            members.setdefault(simplify(member.name), (member.name, spark_type(member.type)))
        return pa.struct(members.values())
    if pa.types.is_map(arrow_type):
        return pa.map_(spark_type(arrow_type.key_type), spark_type(arrow_type.item_type))
    if is_list(arrow_type):
        return pa.list_(spark_type(arrow_type.value_type))
    if pa.types.is_timestamp(arrow_type):
        return pa.timestamp("us", "UTC" if arrow_type.tz else None)
    if pa.types.is_duration(arrow_type):
        return pa.int64()  # in the file's unit, as Spark reads it from Parquet
    if pa.types.is_fixed_size_binary(arrow_type):
        return pa.binary()
    if pa.types.is_decimal(arrow_type) and 0 <= arrow_type.scale <= arrow_type.precision <= 38:
        return pa.decimal128(arrow_type.precision, arrow_type.scale)
    return (
        arrow_type
        if arrow_type in _SPARK_TYPES
        else _SPARK_SUBSTITUTES.get(arrow_type, pa.string())
    )


def merge_fields(
    fields: Iterable[pa.Field], path: ColumnPath, hints: ColumnHints
) -> list[pa.Field]:
    """Merges the fields that share a simplified name."""
    merged: dict[str, pa.Field] = {}
    for field in fields:
        key = simplify(field.name)
        first = merged.setdefault(key, field)
        if first.type != field.type:
            merged[key] = first.with_type(
                common_type(first.type, field.type, (*path, first.name), hints)
            )
    return list(merged.values())


def common_type(
    a: pa.DataType, b: pa.DataType, path: ColumnPath, hints: ColumnHints
) -> pa.DataType:
    """Returns the narrowest type that holds the values of both types."""
    if a == b or pa.types.is_null(b):
        return a
    if pa.types.is_null(a):
        return b
    if MIXED in (a, b):
        return MIXED
    if not (pa.types.is_nested(a) or pa.types.is_nested(b)):
        return _common_scalar_type(a, b, hints.is_id(path))
    if pa.types.is_struct(a) and pa.types.is_struct(b):
        members = pa.struct(merge_fields([*a, *b], path, hints))
        if _is_json_object(members) and len(members) > MAX_MEMBERS:
            return _as_map(members, path, hints)
        return members
    if hints.is_id(path) and (pa.types.is_map(a) or pa.types.is_map(b)):
        a, b = _as_weighted_ids(a), _as_weighted_ids(b)
    if all(pa.types.is_map(each) or _is_json_object(each) for each in (a, b)):
        a, b = _as_map(a, path, hints), _as_map(b, path, hints)
        keys = (
            a.key_type
            if a.key_type == b.key_type
            else _common_scalar_type(a.key_type, b.key_type, True)
        )
        return pa.map_(keys, common_type(a.item_type, b.item_type, (*path, ANY_KEY), hints))
    if all(is_list(each) or not pa.types.is_nested(each) for each in (a, b)):
        a, b = (each.value_type if is_list(each) else each for each in (a, b))
        return pa.list_(common_type(a, b, path, hints))
    if hints.is_mentioned(path[-1]):
        raise UserError(
            f"Column {'.'.join(path)!r} holds {_describe_shape(a)} in some rows and "
            f"{_describe_shape(b)} in others. Give it one shape."
        )
    return MIXED


def _common_scalar_type(a: pa.DataType, b: pa.DataType, is_id: bool) -> pa.DataType:
    """Never turns ids into floats, because rounding would make long ids collide."""
    if a in _INTEGER_DIGITS and b in _INTEGER_DIGITS:
        return max(a, b, key=operator.attrgetter("bit_width"))
    if pa.types.is_timestamp(a) and pa.types.is_timestamp(b):
        return pa.timestamp("us", "UTC")
    exact = [digits for each in (a, b) if (digits := _digits(each))]
    if len(exact) == 2:
        whole, scale = map(max, zip(*exact, strict=True))
        if whole + scale <= MAX_DIGITS:
            return pa.decimal128(whole + scale, scale)
    floats = sum(map(pa.types.is_floating, (a, b)))
    if floats == 2 or (floats + len(exact) == 2 and not is_id):
        return pa.float64()
    return pa.string()


def _digits(arrow_type: pa.DataType) -> tuple[int, int] | None:
    """Returns an integer or decimal type's number of digits before and after the point."""
    if pa.types.is_decimal(arrow_type):
        return arrow_type.precision - arrow_type.scale, arrow_type.scale
    return (_INTEGER_DIGITS[arrow_type], 0) if arrow_type in _INTEGER_DIGITS else None


def _is_json_object(arrow_type: pa.DataType) -> bool:
    return pa.types.is_struct(arrow_type) and all(key.metadata == JSON_KEY for key in arrow_type)


def _as_map(arrow_type: pa.DataType, path: ColumnPath, hints: ColumnHints) -> pa.DataType:
    if pa.types.is_map(arrow_type):
        return arrow_type
    values = pa.null()
    for member in arrow_type:
        values = common_type(values, member.type, (*path, ANY_KEY), hints)
    return pa.map_(pa.string(), values)


def _as_weighted_ids(arrow_type: pa.DataType) -> pa.DataType:
    """Turns a type of plain ids into a map, so that it can merge with ids that have weights."""
    ids = arrow_type.value_type if is_list(arrow_type) else arrow_type
    are_plain = ids != MIXED and not pa.types.is_nested(ids)
    return pa.map_(pa.string(), pa.int64()) if are_plain else arrow_type


def _describe_shape(arrow_type: pa.DataType) -> str:
    if is_list(arrow_type):
        return "lists"
    if pa.types.is_nested(arrow_type):
        return "maps" if pa.types.is_map(arrow_type) else "objects"
    return "single values"


def _check_not_missing(schema: pa.Schema, other: pa.Schema, hints: ColumnHints) -> None:
    present = set(map(simplify, other.names))
    for field in schema:
        is_absent = simplify(field.name) not in present and field.metadata != JSON_KEY
        if is_absent and hints.is_mentioned(field.name):
            has, lacks = (
                (s.metadata or {}).get(FILE_KEY, b"a file").decode() for s in (schema, other)
            )
            raise UserError(
                f"{lacks} has no column {field.name!r}, which {has} has and the config names."
            )


def _final_type(arrow_type: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(arrow_type):
        members = [(member.name, _final_type(member.type)) for member in arrow_type]
        # Parquet has no empty struct.
        return pa.struct(members) if members else pa.map_(pa.string(), pa.string())
    if pa.types.is_map(arrow_type):
        return pa.map_(_final_type(arrow_type.key_type), _final_type(arrow_type.item_type))
    if is_list(arrow_type):
        return pa.list_(_final_type(arrow_type.value_type))
    return pa.string() if pa.types.is_null(arrow_type) else arrow_type
