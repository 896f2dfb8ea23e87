"""JSON Lines. Numbers are kept as they are written, so that long ids stay distinct."""

import contextlib
import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from xdeepfm.configs.schema import Data
from xdeepfm.pipelines.readers import arrow_json, foreign
from xdeepfm.pipelines.readers.base import TextFormat
from xdeepfm.pipelines.readers.lines import Lines, head, lines_for_names, read_lines
from xdeepfm.pipelines.readers.records import (
    ColumnRequest,
    FileSplit,
    Problems,
    Records,
    merge_order,
    several_columns,
    spellings_of,
)

RUN_BYTES = 8 * 2**20  # rows may be Python objects for a while, so runs are short
SAMPLE_ROWS = 100  # from all over a run, to learn its keys
MAX_DEPTH = 16  # of objects and arrays, with the row itself. Arrow and Parquet have limits too
NOT_AN_OBJECT = "not a JSON object"


class JsonLines(TextFormat):
    """An absent key is a missing value. `a.b` names a key of a nested object."""

    suffixes = ("jsonl", "ndjson", "json")
    first_line = r"\{"

    def read_text(
        self, file_split: FileSplit, data: Data, wanted: ColumnRequest, size: int
    ) -> Iterator[Records]:
        for lines in read_lines(file_split, data.encoding, size or RUN_BYTES):
            lines = lines.keep(lines.where(r"\S"))
            records = lines.records(data.encoding)
            try:
                records.columns, problems = _parse_with_arrow(
                    lines, wanted.required, file_split.url
                )
            except arrow_json.IrregularError:
                records.columns, problems = _columns(
                    parse_objects(lines), wanted.required, file_split.url
                )
            if problems.get(0) == NOT_AN_OBJECT:
                refuse_documents(file_split.url, data.encoding)
            records.problems.add(problems, problems.__getitem__)
            yield records

    def names_in_text(self, url: str, data: Data, no_header: bool) -> list[str]:
        refuse_documents(url, data.encoding)
        names: dict[str, None] = {}
        for line in lines_for_names(url, data.encoding).text.to_pylist():
            names |= dict.fromkeys(_names_in(_parse_object(line) or {}, MAX_DEPTH))
        # A key that is null in some rows holds an object in others.
        parents = {name[:dot] for name in names for dot, mark in enumerate(name) if mark == "."}
        return [name for name in names if name not in parents]


def refuse_documents(url: str, encoding: str) -> None:
    start = "\n".join(line[:80] for line in head(url, encoding)[:20])
    foreign.refuse_json_document(url, start)


def _names_in(row: dict[str, Any], depth: int) -> Iterator[str]:
    for key, value in row.items():
        if isinstance(value, dict) and depth and not _is_weighted_bag(value):
            yield from (f"{key}.{inner}" for inner in _names_in(value, depth - 1))
        else:
            yield key


def _is_weighted_bag(value: dict[str, Any]) -> bool:
    return all(re.fullmatch(r"[-+.\deE]+", str(weight)) for weight in value.values())


def _fraction(text: str) -> str:
    return text.removesuffix(".0")  # writers turn 7 into 7.0 in a column that has nulls


_decode = json.JSONDecoder(
    parse_int=str, parse_float=_fraction, parse_constant=lambda _: None
).decode


def _parse_object(line: str) -> dict[str, Any] | None:
    try:
        row = _decode(line)
    except (ValueError, RecursionError):
        return None
    return row if isinstance(row, dict) else None


def parse_objects(lines: Lines) -> list[dict[str, Any] | None]:
    return [_parse_object(line) for line in lines.text.to_pylist()]


def _columns(
    objects: list[dict[str, Any] | None], names: Collection[str], url: str
) -> tuple[dict[str, pa.Array], Problems]:
    """The definition of what is read, which `_parse_with_arrow` must equal."""
    problems = Problems()
    problems.add((at for at, row in enumerate(objects) if row is None), NOT_AN_OBJECT)
    rows = [row or {} for row in objects]
    columns = {name: to_column(name, values_of(rows, name, url, names), problems) for name in names}
    return columns, problems


def _parse_with_arrow(
    lines: Lines, names: Collection[str], url: str
) -> tuple[dict[str, pa.Array], Problems]:
    """A sample and the irregular lines are parsed here, and give pyarrow the keys and types."""
    if len(lines) < 5 * SAMPLE_ROWS:  # too few to repay compiling the pattern
        raise arrow_json.IrregularError
    sampled = np.zeros(len(lines), bool)
    sampled[:: len(lines) // SAMPLE_ROWS] = True
    sample = [row for row in parse_objects(lines.keep(sampled)) if row]
    remaining = sampled | ~arrow_json.regular_lines(lines, sample, names)
    if remaining.all():
        raise arrow_json.IrregularError
    objects = parse_objects(lines.keep(remaining))
    paths = arrow_json.key_paths(names, [row for row in objects if row])
    rest, problems = _columns(objects, names, url)
    types = {paths[name]: rest[name].type for name in names}
    if any(map(pa.types.is_union, types.values())):
        raise arrow_json.IrregularError
    regular = arrow_json.read_columns(lines.keep(~remaining), types)
    order, rows = merge_order(remaining), np.flatnonzero(remaining).tolist()
    return (
        {name: pa.concat_arrays([regular[paths[name]], rest[name]]).take(order) for name in names},
        Problems({rows[at]: reason for at, reason in problems.items()}),
    )


def values_of(
    rows: Sequence[Mapping[str, Any]], name: str, url: str, wanted: Collection[str] = ()
) -> list[Any]:
    """Returns each row's value for a column, under its name or that row's spelling of it."""
    values: list[Any] = [None] * len(rows)
    if "." in name:
        outer, inner = name.split(".", 1)
        objects = [
            value if isinstance(value, dict) else {} for value in values_of(rows, outer, url)
        ]
        values = values_of(objects, inner, url)
    keys = {key: None for row in rows if name not in row for key in row}
    spellings = spellings_of(name, keys, wanted)
    for row in rows if len(spellings) > 1 else ():
        if name not in row and len(own := [key for key in spellings if key in row]) > 1:
            raise several_columns(name, own, url)
    for key in (*spellings, name):
        values = [row.get(key, value) for row, value in zip(rows, values, strict=True)]
    return values


def to_column(name: str, values: list[Any], problems: Problems) -> pa.Array:
    """Text; or lists of text if any row has a list; or weighted lists if any has an object.

    Text beside lists may be a list itself, as `3|4` is. Only a feature can tell, so such a column
    is a union of both.
    """
    types = set(map(type, values))
    if (str in types and list in types) or (dict in types and types & {str, bool}):
        is_text = [type(value) in (str, bool) for value in values]
        texts = [value if own else None for value, own in zip(values, is_text, strict=True)]
        others = [None if own else value for value, own in zip(values, is_text, strict=True)]
        parts = [to_column(name, part, problems) for part in (others, texts)]
        return pa.UnionArray.from_sparse(pa.array(is_text).cast(pa.int8()), parts)

    def text(value: Any, row: int) -> str | None:
        if isinstance(value, dict | list):
            problems.add([row], f"column {name!r} is nested too deeply")
            return None
        if isinstance(value, str):  # an escape can hold half a character
            return value if value.isascii() else value.encode(errors="replace").decode()
        return None if value is None else json.dumps(value)

    if types <= {str, type(None)}:
        with contextlib.suppress(UnicodeError):
            return pa.array(values, pa.string())
    if dict in types:
        pairs = [
            [(text(key, row) or "", text(weight, row)) for key, weight in weighted_items_of(value)]
            for row, value in enumerate(values)
        ]
        return pa.array(pairs, pa.map_(pa.string(), pa.string()))
    if list in types:
        lists = [[text(item, row) for item in items_of(value)] for row, value in enumerate(values)]
        return pa.array(lists, pa.list_(pa.string()))
    return pa.array([text(value, row) for row, value in enumerate(values)], pa.string())


def items_of(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def weighted_items_of(value: Any) -> Collection[tuple[Any, Any]]:
    if isinstance(value, dict):
        return value.items()
    return [(item, "1") for item in items_of(value)]
