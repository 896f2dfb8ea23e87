"""Inspects, flattens and converts Arrow columns, at any depth of nesting."""

import json
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xdeepfm.pipelines.readers.records import simplify

SPARK_VECTOR = ["type", "size", "indices", "values"]  # the fields of a Spark ML vector's struct
# Takes the fields that are present and those that are wanted. Returns each wanted field's index.
FieldMatcher = Callable[[Sequence[pa.Field], Sequence[pa.Field]], list[int | None]]


def is_list(arrow_type: pa.DataType) -> bool:
    """Returns whether the type is a list in any of Arrow's layouts. A map does not count."""
    layouts = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
    views = (pa.ListViewType, pa.LargeListViewType)
    return isinstance(arrow_type, layouts + views) and not pa.types.is_map(arrow_type)


def is_spark_vector(arrow_type: pa.DataType) -> bool:
    return pa.types.is_struct(arrow_type) and [each.name for each in arrow_type] == SPARK_VECTOR


def flat_names(fields: Iterable[pa.Field]) -> list[str]:
    """Returns the column names, with each struct replaced by its members as `struct.member`.

    A Spark ML vector is listed both as a whole and by its members.
    """
    names = []
    for field in fields:
        if is_spark_vector(field.type) or not pa.types.is_struct(field.type):
            names.append(field.name)
        if pa.types.is_struct(field.type):
            names += flat_names(field.flatten())
    return names


def flattened(rows: pa.Table | pa.RecordBatch) -> pa.Table:
    """Returns the same rows, with the columns that `flat_names` lists."""
    columns = [member for column in rows.columns for member in _flat_columns(column)]
    return pa.table(columns, flat_names(rows.schema))


def _flat_columns(column: pa.Array | pa.ChunkedArray) -> Iterator[pa.Array | pa.ChunkedArray]:
    if is_spark_vector(column.type) or not pa.types.is_struct(column.type):
        yield column
    if pa.types.is_struct(column.type):
        for member in column.flatten():
            yield from _flat_columns(member)


def without_dictionaries(arrow_type: pa.DataType) -> pa.DataType:
    """Replaces dictionaries and string views, which many Arrow functions lack, by plain types."""

    def decoded(field: pa.Field) -> pa.Field:
        return field.with_type(without_dictionaries(field.type))

    if not any(word in str(arrow_type) for word in ("dictionary<", "string_view", "binary_view")):
        return arrow_type
    if arrow_type in (pa.string_view(), pa.binary_view()):
        return pa.string() if arrow_type == pa.string_view() else pa.binary()
    if pa.types.is_dictionary(arrow_type):
        return arrow_type.value_type
    if pa.types.is_struct(arrow_type):
        return pa.struct(map(decoded, arrow_type))
    if pa.types.is_map(arrow_type):
        return pa.map_(decoded(arrow_type.key_field), decoded(arrow_type.item_field))
    return pa.list_(decoded(arrow_type.value_field)) if is_list(arrow_type) else arrow_type


def without_extension(column: pa.Array) -> pa.Array:
    """Returns UUIDs as their usual text, and any other extension type as it is stored."""
    if isinstance(column.type, pa.UuidType):
        ids = column.storage.to_pylist()
        return pa.array([each and str(uuid.UUID(bytes=each)) for each in ids], pa.string())
    return column.storage if isinstance(column, pa.ExtensionArray) else column


def bytes_as_text(value: bytes) -> str:
    """Decodes a binary id. If it is not UTF-8, 16 bytes become a UUID and others become hex."""
    try:
        return value.decode()
    except UnicodeDecodeError:
        return str(uuid.UUID(bytes=value)) if len(value) == 16 else value.hex()


def match_by_name(present: Sequence[pa.Field], wanted: Sequence[pa.Field]) -> list[int | None]:
    """Matches each wanted field to the first one that has the same simplified name."""
    indices = {simplify(field.name): at for at, field in reversed(list(enumerate(present)))}
    return [indices.get(simplify(field.name)) for field in wanted]


def convert(column: pa.Array, target: pa.DataType, match: FieldMatcher = match_by_name) -> pa.Array:
    """Casts a column. Members that a struct lacks are null, and a scalar becomes a list of one.

    Arrow's own cast matches struct members by exact name only, and silently nulls the others.
    """
    column = without_extension(column)
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if pa.types.is_null(column.type):
        return pa.nulls(len(column), target)
    if not pa.types.is_nested(target):
        return column if column.type == target else _convert_scalars(column, target)
    nulls = column.is_null() if column.null_count else None
    if pa.types.is_struct(target):
        members, fields = column.flatten(), list(target)
        converted = [
            pa.nulls(len(column), field.type)
            if at is None
            else convert(members[at], field.type, match)
            for field, at in zip(fields, match(list(column.type), fields), strict=True)
        ]
        return pa.StructArray.from_arrays(converted, fields=fields, mask=nulls)
    offsets, items = _offsets_and_items(column)
    if pa.types.is_map(target):
        if pa.types.is_struct(items.type):
            keys, values = items.flatten()
        else:  # ids without weights get the weight 1
            keys, values = convert(items, pa.string()).fill_null(""), pa.repeat(1, len(items))
        keys = convert(keys, target.key_type, match)
        values = convert(values, target.item_type, match)
        return pa.MapArray.from_arrays(offsets, keys, values, target, mask=nulls)
    items = convert(items, target.value_type, match)
    return pa.ListArray.from_arrays(offsets, items, target, mask=nulls)


def offsets_of(lengths: Sequence[int] | pa.Array) -> pa.Array:
    return pa.array(np.append(0, np.cumsum(lengths, dtype=np.int64)), pa.int32())


def _offsets_and_items(column: pa.Array) -> tuple[pa.Array, pa.Array]:
    if pa.types.is_map(column.type):
        column = column.cast(pa.list_(pa.struct([column.type.key_field, column.type.item_field])))
    if not is_list(column.type):
        return offsets_of(column.is_valid().cast(pa.int32())), column.drop_null()
    return offsets_of(pc.list_value_length(column).fill_null(0)), column.flatten()


def _convert_scalars(column: pa.Array, target: pa.DataType) -> pa.Array:
    source = column.type
    if pa.types.is_nested(source):
        rows = column.to_pylist()
        return pa.array([None if r is None else json.dumps(r, default=str) for r in rows], target)
    if pa.types.is_duration(source):
        return _convert_scalars(column.cast(pa.int64()), target)
    if pa.types.is_floating(source) and pa.types.is_string(target):
        # The float 1e15 must give the same id as the integer does.
        numbers = column.cast(pa.float64()).to_numpy(zero_copy_only=False)
        whole = (np.abs(numbers) < 2**63) & (numbers == np.floor(numbers))
        integers = pa.array(np.where(whole, numbers, 0).astype(np.int64), mask=~whole)
        return pc.if_else(whole | np.isnan(numbers), integers.cast(target), column.cast(target))
    if pa.types.is_decimal(source) and pa.types.is_string(target):
        return pc.replace_substring_regex(column.cast(target), r"\.0*$|(\.\d*[1-9])0+$", r"\1")
    if pa.types.is_float64(target) and (pa.types.is_float32(source) or pa.types.is_decimal(source)):
        return column.cast(pa.string()).cast(target)  # 0.1 stays 0.1, as features read it
    if pa.types.is_integer(source) and pa.types.is_decimal(target):
        # Arrow refuses a decimal that could not hold every value of the integer type.
        column = column.cast(pa.decimal128(20))
    rounds = pa.types.is_floating(target) or pa.types.is_temporal(target)
    return column.cast(target, safe=not rounds)
