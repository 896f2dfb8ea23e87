"""Types for parsed JSON, nesting included. Its numbers are still text, as `jsonl` parses them."""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from xdeepfm.configs.schema import Data
from xdeepfm.pipelines.readers import jsonl, text_types
from xdeepfm.pipelines.readers.conversion import offsets_of
from xdeepfm.pipelines.readers.records import simplify
from xdeepfm.pipelines.readers.schemas import (
    ANY_KEY,
    JSON_KEY,
    MAX_MEMBERS,
    Needs,
    Path,
    join,
    merge_fields,
)

Object = dict[str, Any]


def is_too_deep(row: Object) -> bool:
    level: list[Any] = [row]
    for _ in range(jsonl.MAX_DEPTH):
        level = [
            inner
            for outer in level
            for inner in (outer.values() if type(outer) is dict else outer)
            if type(inner) is dict or type(inner) is list
        ]
        if not level:
            return False
    return True


def members_in(value: Any, path: Path = ()) -> Iterator[tuple[Path, Object, str]]:
    """Yields each key at any depth, after its simplified path and its object."""
    if type(value) is list:
        for item in value:
            yield from members_in(item, path)
    elif type(value) is dict:
        for key in value:
            inner = (*path, simplify(key))
            yield inner, value, key
            if type(value[key]) is dict or type(value[key]) is list:
                yield from members_in(value[key], inner)


def clean(row: Object, needs: Needs) -> str | None:
    """Applies `needs.cleaners`. An odd value becomes null, and the reason is returned."""
    reason = None
    for path, owner, key in members_in(row):
        if cleaner := needs.cleaners.get(path):
            try:
                owner[key] = cleaner(owner[key])
            except ValueError as error:
                owner[key], reason = None, reason or f"column {'.'.join(path)!r}: {error}"
    return reason


def fields_of(objects: list[Object], path: Path, data: Data, needs: Needs) -> list[pa.Field]:
    by_key = defaultdict(list)
    for each in objects:
        for key, value in each.items():
            by_key[key].append(value)
    plain = [key for key, values in by_key.items() if not {dict, list} & set(map(type, values))]
    columns = [_text(by_key[key]) for key in plain]
    are_ids = [needs.is_text((*path, key)) for key in plain]
    types = dict(zip(plain, text_types.types_of(columns, are_ids, data), strict=True))
    for key, values in by_key.items():
        if key not in types:
            types[key] = _type_of(values, (*path, key), data, needs)
    fields = [pa.field(_valid(key), types[key], metadata=JSON_KEY) for key in by_key]
    return merge_fields(fields, path, needs)


def _type_of(
    values: list[Any], path: Path, data: Data, needs: Needs, listed: bool = False
) -> pa.DataType:
    """`listed` says that the values are the items of arrays."""
    objects = [value for value in values if type(value) is dict]
    arrays = [value for value in values if type(value) is list]
    leaves = [value for value in values if type(value) is str or type(value) is bool]
    found = pa.null()
    if leaves:
        (found,) = text_types.types_of([_text(leaves)], [needs.is_text(path)], data)
    if arrays:
        items = [item for array in arrays for item in array]
        found = join(found, pa.list_(_type_of(items, path, data, needs, True)), path, needs)
    if not objects:
        return found
    is_bag = needs.is_text(path) and not listed
    if is_bag or len({simplify(_valid(key)) for key in set().union(*objects)}) > MAX_MEMBERS:
        inner = [value for each in objects for value in each.values()]
        shape = pa.map_(pa.string(), _type_of(inner, (*path, ANY_KEY), data, needs))
    else:
        shape = pa.struct(fields_of(objects, path, data, needs))
    return join(found, shape, path, needs)


def members_of(objects: list[Object], fields: list[pa.Field], data: Data) -> list[pa.Array]:
    """A column for each field, from the keys that spell its name in any way."""
    spellings = defaultdict(list)
    for key in sorted(set().union(*objects)):
        spellings[simplify(_valid(key))].append(key)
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
            columns[field.name] = _column(values, field.type, data)
        else:
            leaves[field.name] = _text(values)
    types = [field.type for field in fields if field.name in leaves]
    columns.update(zip(leaves, text_types.parse([*leaves.values()], types, data), strict=True))
    return [columns[field.name] for field in fields]


def _column(values: list[Any], target: pa.DataType, data: Data) -> pa.Array:
    if not pa.types.is_nested(target):
        return text_types.parse([_text(values)], [target], data)[0]
    values = [None if type(v) is str and _is_blank(v, data) else v for v in values]
    nulls = pa.array([value is None for value in values], pa.bool_())
    if pa.types.is_struct(target):
        members = members_of([v if type(v) is dict else {} for v in values], list(target), data)
        return pa.StructArray.from_arrays(members, fields=list(target), mask=nulls)
    if pa.types.is_list(target):
        arrays = [jsonl.items_of(value) for value in values]
        items = _column([item for array in arrays for item in array], target.value_type, data)
        return pa.ListArray.from_arrays(offsets_of([*map(len, arrays)]), items, target, mask=nulls)
    bags = [jsonl.weighted_items_of(value) for value in values]
    keys = _text([key for bag in bags for key, _ in bag]).fill_null("")
    items = _column([item for bag in bags for _, item in bag], target.item_type, data)
    return pa.MapArray.from_arrays(offsets_of([*map(len, bags)]), keys, items, target, mask=nulls)


def _is_blank(text: str, data: Data) -> bool:
    """Whether text that stands in the place of an array or an object means that there is none."""
    return text.strip() in ("", *data.missing) or text.strip().lower() in text_types.NOT_AVAILABLE


def _text(values: list[Any]) -> pa.Array:
    texts = [v if v is None or type(v) is str else json.dumps(v) for v in values]
    try:
        return pa.array(texts, pa.string())
    except UnicodeError:
        return pa.array([text and _valid(text) for text in texts], pa.string())


def _valid(text: str) -> str:
    """An escape can hold half a character."""
    return text if text.isascii() else text.encode(errors="replace").decode()
