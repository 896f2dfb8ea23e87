"""Infers and applies types for the cells of CSV and JSON Lines files.

The readers give every cell as text, including JSON's numbers. Types let a query compare numbers as
numbers, while ids stay as they are written. Columns are concatenated and handled as one array,
because one Arrow call for each column would take most of a small file's time.
"""

import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xdeepfm.configs.schema import Data
from xdeepfm.pipelines.readers import jsonl
from xdeepfm.pipelines.readers.arrow_types import offsets_of
from xdeepfm.pipelines.readers.records import simplify
from xdeepfm.pipelines.readers.schemas import (
    ANY_KEY,
    JSON_KEY,
    MAX_MEMBERS,
    ColumnHints,
    ColumnPath,
    common_type,
    merge_fields,
)

JsonObject = dict[str, Any]

NOT_AVAILABLE = {"na", "n/a", "#n/a", "nan", "nat", "null", "none", "nil", "?", "-", "\\n", "<na>"}
SAMPLE_CELLS = 64

_NOT_AVAILABLE = pa.array(sorted(NOT_AVAILABLE))
_BOOLEANS = pa.array(["true", "false"])
_NULL = pa.scalar(None, pa.string())
_INT64_DIGITS = 19


def infer_types(
    columns: Sequence[pa.Array], are_ids: Sequence[bool], data: Data
) -> list[pa.DataType]:
    """Returns the first of null, int64, float64, bool and string that fits each whole column.

    An id column gets a type other than string only if that gives back the same text.
    """
    # For most text columns, the first few cells already rule out every other type.
    types = _infer_from_all_cells([column[:SAMPLE_CELLS] for column in columns], are_ids, data)
    undecided = [
        at
        for at, column in enumerate(columns)
        if len(column) > SAMPLE_CELLS and types[at] != pa.string()
    ]
    found = _infer_from_all_cells(
        [columns[at] for at in undecided], [are_ids[at] for at in undecided], data
    )
    for at, arrow_type in zip(undecided, found, strict=True):
        types[at] = arrow_type
    return types


def parse_text(
    columns: Sequence[pa.Array], types: Sequence[pa.DataType], data: Data
) -> list[pa.Array]:
    """Parses each column as the type that `infer_types` gave it, or as a wider type."""
    parsed = {}
    for target in set(types):
        indices = [at for at, each in enumerate(types) if each == target]
        cells = _trim(pa.concat_arrays([columns[at] for at in indices]), data)
        if not pa.types.is_string(target):
            cells = pc.ascii_lower(cells)
            cells = _null_where(cells, pc.is_in(cells, _NOT_AVAILABLE))
            if data.decimal == ",":
                cells = pc.replace_substring(cells, ",", ".")
            cells = cells.cast(target)
        for at in indices:
            parsed[at], cells = cells[: len(columns[at])], cells[len(columns[at]) :]
    return [parsed[at] for at in range(len(columns))]


def _infer_from_all_cells(
    columns: list[pa.Array], are_ids: Sequence[bool], data: Data
) -> list[pa.DataType]:
    if not columns:
        return []
    cells = _trim(pa.concat_arrays(columns), data)
    column_of = np.repeat(np.arange(len(columns), dtype=np.int32), [len(c) for c in columns])
    column_of, cells = column_of[_mask(cells.is_valid())], cells.drop_null()

    def any_in_column(chosen: np.ndarray) -> np.ndarray:
        return np.bincount(column_of[chosen], minlength=len(columns)) > 0

    is_integer = _mask(pc.match_substring_regex(cells, r"^(?:0|-?[1-9][0-9]*)$"))
    has_integer = any_in_column(is_integer)
    has_long_id = any_in_column(_beyond_int64(cells, is_integer))

    column_of, cells = column_of[~is_integer], cells.filter(~is_integer)
    is_id, lowered = np.array(are_ids, bool)[column_of], pc.ascii_lower(cells)
    is_null = ~is_id & _mask(pc.is_in(lowered, _NOT_AVAILABLE))
    is_float = ~is_id & _mask(
        pc.match_substring_regex(lowered, number_pattern(data.decimal or "."))
    )
    is_bool = np.where(
        is_id, _mask(pc.is_in(cells, _BOOLEANS)), _mask(pc.is_in(lowered, _BOOLEANS))
    )
    has_float, has_bool = any_in_column(is_float), any_in_column(is_bool)
    has_text = any_in_column(~(is_null | is_float | is_bool))

    is_text = has_text | has_long_id | (has_bool & (has_integer | has_float))
    types = [pa.string(), pa.bool_(), pa.float64(), pa.int64(), pa.null()]
    return [types[at] for at in np.select([is_text, has_bool, has_float, has_integer], range(4), 4)]


def _trim(cells: pa.Array, data: Data) -> pa.Array:
    """Trims cells as features do. Empty cells and those in `data.missing` become null."""
    cells = pc.utf8_trim_whitespace(cells)
    return _null_where(cells, pc.is_in(cells, pa.array(["", *data.missing], pa.string())))


def _null_where(cells: pa.Array, mask: pa.Array) -> pa.Array:
    return pc.if_else(mask, _NULL, cells) if mask.true_count else cells


def _mask(flags: pa.Array) -> np.ndarray:
    return flags.to_numpy(zero_copy_only=False)


def number_pattern(decimal_mark: str) -> str:
    digits = rf"(?:0|[1-9][0-9]*)(?:[{decimal_mark}][0-9]*)?|[{decimal_mark}][0-9]+"
    return rf"^[-+]?(?:(?:{digits})(?:e[-+]?[0-9]+)?|inf|infinity)$"


def _beyond_int64(cells: pa.Array, is_integer: np.ndarray) -> np.ndarray:
    """Marks the integers that overflow int64. Integers of equal length compare as text does."""
    beyond = is_integer & (pc.binary_length(cells).to_numpy() >= _INT64_DIGITS)
    if beyond.any():
        long = cells.filter(beyond)
        digits = pc.ascii_ltrim(long, "-")
        lengths = pc.binary_length(digits).to_numpy()
        largest = pc.if_else(pc.starts_with(long, "-"), str(2**63), str(2**63 - 1))
        over = (lengths == _INT64_DIGITS) & _mask(pc.greater(digits, largest))
        beyond[np.flatnonzero(beyond)] = over | (lengths > _INT64_DIGITS)
    return beyond


def infer_json_fields(
    objects: list[JsonObject], path: ColumnPath, data: Data, hints: ColumnHints
) -> list[pa.Field]:
    by_key = defaultdict(list)
    for each in objects:
        for key, value in each.items():
            by_key[key].append(value)
    scalar_keys = [
        key for key, values in by_key.items() if not {dict, list} & set(map(type, values))
    ]
    columns = [_as_text(by_key[key]) for key in scalar_keys]
    are_ids = [hints.is_id((*path, key)) for key in scalar_keys]
    types = dict(zip(scalar_keys, infer_types(columns, are_ids, data), strict=True))
    for key, values in by_key.items():
        if key not in types:
            types[key] = _infer_json_type(values, (*path, key), data, hints)
    fields = [pa.field(_valid_unicode(key), types[key], metadata=JSON_KEY) for key in by_key]
    return merge_fields(fields, path, hints)


def _infer_json_type(
    values: list[Any], path: ColumnPath, data: Data, hints: ColumnHints, in_array: bool = False
) -> pa.DataType:
    """Infers one type for the values at a path. `in_array` says that they are an array's items."""
    objects = [value for value in values if type(value) is dict]
    arrays = [value for value in values if type(value) is list]
    leaves = [value for value in values if type(value) is str or type(value) is bool]
    found = pa.null()
    if leaves:
        (found,) = infer_types([_as_text(leaves)], [hints.is_id(path)], data)
    if arrays:
        items = [item for array in arrays for item in array]
        found = common_type(
            found, pa.list_(_infer_json_type(items, path, data, hints, True)), path, hints
        )
    if not objects:
        return found
    is_bag = hints.is_id(path) and not in_array
    if (
        is_bag
        or len({simplify(_valid_unicode(key)) for key in set().union(*objects)}) > MAX_MEMBERS
    ):
        inner = [value for each in objects for value in each.values()]
        shape = pa.map_(pa.string(), _infer_json_type(inner, (*path, ANY_KEY), data, hints))
    else:
        shape = pa.struct(infer_json_fields(objects, path, data, hints))
    return common_type(found, shape, path, hints)


def parse_json(objects: list[JsonObject], fields: list[pa.Field], data: Data) -> list[pa.Array]:
    """Returns a column for each field, taken from every key that spells the field's name."""
    spellings = defaultdict(list)
    for key in sorted(set().union(*objects)):
        spellings[simplify(_valid_unicode(key))].append(key)
    columns, leaves = {}, {}
    for field in fields:
        keys = spellings[simplify(field.name)]
        if not keys:
            columns[field.name] = pa.nulls(len(objects), field.type)
            continue
        values = [each.get(keys[0]) for each in objects]
        for key in keys[1:]:
            values = [o.get(key) if v is None else v for v, o in zip(values, objects, strict=True)]
        if pa.types.is_nested(field.type):
            columns[field.name] = _parse_json_column(values, field.type, data)
        else:
            leaves[field.name] = _as_text(values)
    types = [field.type for field in fields if field.name in leaves]
    columns.update(zip(leaves, parse_text([*leaves.values()], types, data), strict=True))
    return [columns[field.name] for field in fields]


def _parse_json_column(values: list[Any], target: pa.DataType, data: Data) -> pa.Array:
    if not pa.types.is_nested(target):
        return parse_text([_as_text(values)], [target], data)[0]
    values = [None if type(v) is str and _is_blank(v, data) else v for v in values]
    nulls = pa.array([value is None for value in values], pa.bool_())
    if pa.types.is_struct(target):
        members = parse_json([v if type(v) is dict else {} for v in values], list(target), data)
        return pa.StructArray.from_arrays(members, fields=list(target), mask=nulls)
    if pa.types.is_list(target):
        arrays = [jsonl.items_of(value) for value in values]
        items = _parse_json_column(
            [item for array in arrays for item in array], target.value_type, data
        )
        return pa.ListArray.from_arrays(offsets_of([*map(len, arrays)]), items, target, mask=nulls)
    bags = [jsonl.weighted_items_of(value) for value in values]
    keys = _as_text([key for bag in bags for key, _ in bag]).fill_null("")
    items = _parse_json_column([item for bag in bags for _, item in bag], target.item_type, data)
    return pa.MapArray.from_arrays(offsets_of([*map(len, bags)]), keys, items, target, mask=nulls)


def _is_blank(text: str, data: Data) -> bool:
    """Returns whether text in the place of an array or an object stands for a missing value."""
    return text.strip() in ("", *data.missing) or text.strip().lower() in NOT_AVAILABLE


def _as_text(values: list[Any]) -> pa.Array:
    texts = [v if v is None or type(v) is str else json.dumps(v) for v in values]
    try:
        return pa.array(texts, pa.string())
    except UnicodeError:
        return pa.array([text and _valid_unicode(text) for text in texts], pa.string())


def _valid_unicode(text: str) -> str:
    """Replaces lone surrogates, which a JSON escape can produce and Arrow refuses."""
    return text if text.isascii() else text.encode(errors="replace").decode()
