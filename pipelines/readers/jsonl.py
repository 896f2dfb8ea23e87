"""Reads JSON Lines with msgspec. Numbers keep their written digits, so long ids stay distinct.

msgspec checks each line and hands over each member's JSON text, a "cell", without converting it.
Arrow then turns whole columns of cells into strings or lists. Only the cells of a column that
mixes types, or that holds objects, become Python values.
"""

import contextlib
import functools
import io
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xdeepfm.configs.schema import Data
from xdeepfm.pipelines.readers import foreign
from xdeepfm.pipelines.readers.base import TextFormat
from xdeepfm.pipelines.readers.lines import (
    Lines,
    bytes_and_offsets,
    head,
    joined,
    lines_for_names,
    matches,
    read_lines,
    split_lines,
    strings_between,
)
from xdeepfm.pipelines.readers.records import (
    ColumnRequest,
    FileSplit,
    Problems,
    Records,
    joined_words,
    several_columns,
    spellings_of,
)

BATCH_CHARACTERS = 8 * 2**20
MAX_DEPTH = 16  # of objects and arrays, with the row itself. Arrow and Parquet have limits too
NOT_AN_OBJECT = "not a JSON object"

_STEP_LINES = 128  # decoded at a time: few enough that their Python objects stay in the cache
_MAX_STRUCT_KEYS = 2000
_ABSENT = msgspec.Raw(b"")
_DECODE_ERRORS = (msgspec.DecodeError, RecursionError)

_decode_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode_items = msgspec.json.Decoder(list[msgspec.Raw]).decode
_decode_strings = msgspec.json.Decoder(str).decode_lines
# Writers turn 7 into 7.0 in a column that has nulls.
_decode_any = msgspec.json.Decoder(float_hook=lambda text: text.removesuffix(".0")).decode
_join_cells = msgspec.json.Encoder().encode_lines


class JsonLines(TextFormat):
    """An absent key is a missing value. `a.b` names a key of a nested object."""

    suffixes = ("jsonl", "ndjson", "json")
    first_line = r"\{"

    def read_text(
        self, file_split: FileSplit, data: Data, wanted: ColumnRequest, size: int
    ) -> Iterator[Records]:
        splitter = _ObjectSplitter(wanted.required, wanted.required, file_split.url)
        for lines in _filled_lines(file_split, data.encoding, size):
            cells, invalid = splitter.split(_as_bytes(lines.raw))
            records = _records(lines, invalid, file_split.url, data.encoding)
            for name in wanted.required:
                records.columns[name] = _convert_cells(name, cells.pop(name), records.problems)
            yield records

    def names_in_text(self, url: str, data: Data, no_header: bool) -> list[str]:
        _refuse_document(url, data.encoding)
        names: dict[str, None] = {}
        for line in _as_bytes(lines_for_names(url, data.encoding).raw):
            names |= dict.fromkeys(_names_in(_parse_object(line) or {}, MAX_DEPTH))
        # A key that is null in some rows holds an object in others.
        parents = {name[:dot] for name in names for dot, mark in enumerate(name) if mark == "."}
        return [name for name in names if name not in parents]


def read_objects(
    file_split: FileSplit, data: Data, size: int
) -> Iterator[tuple[Records, list[dict[str, Any] | None]]]:
    """Yields rows that have no columns, and each row's object with its numbers as text."""
    for lines in _filled_lines(file_split, data.encoding, size):
        objects = [_parse_object(line) for line in _as_bytes(lines.raw)]
        invalid = [at for at, row in enumerate(objects) if row is None]
        yield _records(lines, invalid, file_split.url, data.encoding), objects


def _filled_lines(file_split: FileSplit, encoding: str, size: int) -> Iterator[Lines]:
    for lines in read_lines(file_split, encoding, size or BATCH_CHARACTERS):
        yield lines.keep(matches(lines.raw, r"\S"))


def _records(lines: Lines, invalid: list[int], url: str, encoding: str) -> Records:
    if invalid[:1] == [0]:
        _refuse_document(url, encoding)
    records = lines.records(encoding)
    records.problems.add(invalid, NOT_AN_OBJECT)
    return records


def _refuse_document(url: str, encoding: str) -> None:
    foreign.refuse_json_document(url, head(url, encoding))


def _as_bytes(lines: pa.Array) -> list[bytes]:
    return list(io.BytesIO(joined(lines)))


def _names_in(row: dict[str, Any], depth: int) -> Iterator[str]:
    for key, value in row.items():
        if isinstance(value, dict) and depth and not _is_weighted_bag(value):
            yield from (f"{key}.{inner}" for inner in _names_in(value, depth - 1))
        else:
            yield key


def _is_weighted_bag(value: dict[str, Any]) -> bool:
    return all(re.fullmatch(r"[-+.\deE]+", str(weight)) for weight in value.values())


_ESCAPE = re.compile(
    rb"\\u(?i:d[89ab]..)\\u(?i:d[c-f]..)|(?P<half>\\u(?i:d[89a-f][0-9a-f]{2}))|\\."
)
_INEXACT_INTEGER = re.compile(rb"(?<![^\s:,\[])(-0|-?[1-9]\d{99,}+)(?=\s*[,\]}\n])")
_NEGATIVE_ZERO = re.compile(rb"-0(?![.\d])")


def _repair(text: bytes) -> bytes:
    """Rewrites the values that Python and JavaScript write, but msgspec refuses or changes.

    NaN and Infinity become null, half of a surrogate pair becomes "?", and -0 and integers too
    long for Python become strings.
    """

    def rewrite(escape: re.Match[bytes]) -> bytes:
        return b"?" if escape["half"] else escape[0].replace(b'"', b"u0022")

    # With no escaped quote left, every other part lies outside the strings.
    parts = (_ESCAPE.sub(rewrite, text) if b"\\" in text else text).split(b'"')
    outside = b'"'.join(parts[::2])
    for constant in (b"NaN", b"-Infinity", b"Infinity"):
        outside = outside.replace(constant, b"null")
    parts[::2] = outside.split(b'"')
    if _INEXACT_INTEGER.search(outside):
        parts[::2] = [_INEXACT_INTEGER.sub(rb'"\1"', part) for part in parts[::2]]
    return b'"'.join(parts)


def _decode_or_none(decode: Callable[[bytes], Any], text: bytes) -> Any:
    try:
        return decode(text)
    except _DECODE_ERRORS:
        with contextlib.suppress(*_DECODE_ERRORS):
            return decode(_repair(text))
    return None


def _parse_value(text: bytes) -> Any:
    """Returns a JSON value with its numbers as text, or None if it is invalid."""
    if _NEGATIVE_ZERO.search(text):
        text = _repair(text)
    return _with_integers_as_text([_decode_or_none(_decode_any, text)], MAX_DEPTH + 1)[0]


def _parse_object(line: bytes) -> dict[str, Any] | None:
    row = _parse_value(line)
    return row if isinstance(row, dict) else None


def _with_integers_as_text(container: Any, depth: int) -> Any:
    """Changes a list or a dict in place. Whatever lies deeper than `depth` rejects its row."""
    for key, value in container.items() if type(container) is dict else enumerate(container):
        if (kind := type(value)) is int:
            container[key] = str(value)
        elif (kind is dict or kind is list) and depth:
            _with_integers_as_text(value, depth - 1)
    return container


class _ObjectSplitter:
    """Splits JSON objects into one array of cells for each column name.

    A cell ends in a line break, and holds nothing else if the object lacks that key.
    """

    def __init__(self, names: Collection[str], wanted: Collection[str], url: str) -> None:
        self._names, self._wanted, self._url = names, wanted, url
        inner_names = defaultdict(list)
        for outer, inner in (name.split(".", 1) for name in names if "." in name):
            inner_names[outer].append(inner)
        self._nested = {key: _ObjectSplitter(own, (), url) for key, own in inner_names.items()}
        self._useful = set(map(joined_words, [*names, *self._nested]))
        self._known_keys: tuple[str, ...] = ()

    def split(self, objects: Sequence[bytes]) -> tuple[dict[str, pa.Array], list[int]]:
        """Returns the cells by column name, and the positions of the texts that are no object."""
        count = len(objects)
        invalid: list[int] = []
        parts: dict[str, list[bytes]] = defaultdict(list)
        lengths: dict[str, int] = defaultdict(int)
        for start in range(0, count, _STEP_LINES):
            step = objects[start : start + _STEP_LINES]
            members, invalid_in_step = self._decode(step)
            invalid += (start + at for at in invalid_in_step)
            for key, cells in members.items():
                parts[key] += b"\n" * (start - lengths[key]), _join_cells(cells)
                lengths[key] = start + len(step)
        by_words: dict[str, dict[str, pa.Array]] = defaultdict(dict)
        for key, length in lengths.items():
            content = b"".join([*parts.pop(key), b"\n" * (count - length)])
            by_words[joined_words(key)][key] = split_lines(content)

        absent = split_lines(b"\n" * count)
        columns = dict.fromkeys(self._names, absent)
        for outer, splitter in self._nested.items():
            parents = self._merge_spellings(outer, by_words[joined_words(outer)], (), absent)
            parents = pc.if_else(_first_bytes(parents) == ord("{"), parents, "{}\n")
            nested, _ = splitter.split(_as_bytes(parents))
            columns |= {f"{outer}.{inner}": cells for inner, cells in nested.items()}
        for name, fallback in columns.items():
            own = by_words[joined_words(name)]
            columns[name] = self._merge_spellings(name, own, self._wanted, fallback)
        return columns, invalid

    def _decode(self, objects: Sequence[bytes]) -> tuple[dict[str, Sequence[Any]], list[int]]:
        """Returns the cells of the keys that may spell a column, and the invalid positions."""
        # A struct decodes twice as fast as a dict, but needs to know every key.
        with contextlib.suppress(*_DECODE_ERRORS):
            structs = map(_struct_decoder(self._known_keys), objects)
            columns = zip(*map(msgspec.structs.astuple, structs), strict=True)
            members = zip(self._known_keys, columns, strict=True)
            return {key: cells for key, cells in members if joined_words(key) in self._useful}, []
        decoded = [_decode_or_none(_decode_members, text) for text in objects]
        rows = [row or {} for row in decoded]
        keys = dict.fromkeys(itertools.chain.from_iterable(rows))
        known = tuple(dict.fromkeys([*self._known_keys, *filter(_is_field_name, keys)]))
        self._known_keys = known if len(known) <= _MAX_STRUCT_KEYS else self._known_keys
        useful = (key for key in keys if joined_words(key) in self._useful)
        invalid = [at for at, row in enumerate(decoded) if row is None]
        return {key: [row.get(key, _ABSENT) for row in rows] for key in useful}, invalid

    def _merge_spellings(
        self, name: str, by_key: dict[str, pa.Array], wanted: Collection[str], fallback: pa.Array
    ) -> pa.Array:
        """Returns each row's cell under the name itself, or else under that row's spelling."""
        others = [key for key in spellings_of(name, by_key, wanted) if key != name]
        keys = [*others, name] if name in by_key else others
        has = {key: _first_bytes(by_key[key]) != ord("\n") for key in keys}
        if len(others) > 1:
            is_ambiguous = (sum(has[key] for key in others) > 1) & ~has.get(name, np.False_)
            for row in np.flatnonzero(is_ambiguous)[:1]:
                raise several_columns(name, [key for key in others if has[key][row]], self._url)
        cells = fallback
        for key in keys:
            cells = by_key[key] if has[key].all() else pc.if_else(has[key], by_key[key], cells)
        return cells


def _is_field_name(key: str) -> bool:
    """Returns whether msgspec lets a struct's field have this name."""
    return not re.search(r'["\\\x00-\x1f]', key)


@functools.lru_cache(maxsize=64)
def _struct_decoder(keys: tuple[str, ...]) -> Callable[[bytes], Any]:
    """Returns a decoder that gives an object's cells in this order, and refuses any other key."""
    renames = {f"field{at}": key for at, key in enumerate(keys)}
    fields = [(field, msgspec.Raw, _ABSENT) for field in renames]
    struct = msgspec.defstruct("Row", fields, rename=renames, forbid_unknown_fields=True, gc=False)
    return msgspec.json.Decoder(struct).decode


def _first_bytes(cells: pa.Array) -> np.ndarray:
    codes, offsets = bytes_and_offsets(cells)
    return codes.take(offsets[:-1])


def _are_scalars(cells: pa.Array) -> bool:
    first = _first_bytes(cells).tobytes()
    return b"[" not in first and b"{" not in first


def _convert_cells(name: str, cells: pa.Array, problems: Problems) -> pa.Array:
    """Returns the column that `to_column` makes of the cells' values."""
    if _are_scalars(cells):
        return _scalars_as_text(cells)
    first = _first_bytes(cells)
    if np.isin(first, list(b"[n\n")).all():  # lists, null and absent
        lists = pc.if_else(first == ord("["), cells, "[]\n")
        lengths, content = _list_items(_as_bytes(lists))
        items = split_lines(content)
        if _are_scalars(items):
            offsets = pa.array(np.cumsum([0, *lengths]), pa.int32())
            return pa.ListArray.from_arrays(offsets, _scalars_as_text(items))
    return to_column(name, [_parse_value(cell) for cell in _as_bytes(cells)], problems)


def _list_items(lists: Iterable[bytes]) -> tuple[list[int], bytes]:
    """Returns each list's length, and the cells of all their items."""
    lengths, parts = [], []
    for items in map(_decode_items, lists):
        lengths.append(len(items))
        parts.append(_join_cells(items))
    return lengths, b"".join(parts)


def _scalars_as_text(cells: pa.Array) -> pa.Array:
    """Returns strings without their quotes, and other scalars as written, except 7.0 as 7."""
    codes, offsets = bytes_and_offsets(cells)
    starts, stops = offsets[:-1], offsets[1:] - 1
    first = codes.take(starts)
    is_string, is_null = first == ord('"'), (first == ord("n")) | (first == ord("\n"))
    last, before_last = codes.take(stops - 1, mode="clip"), codes.take(stops - 2, mode="clip")
    is_whole = (before_last == ord(".")) & (last == ord("0")) & ~is_null
    # Every other string of this array is a value; those between are the quotes and line breaks.
    bounds = np.full(2 * len(cells) + 1, offsets[-1], np.int32)
    bounds[:-1:2], bounds[1::2] = starts + is_string, stops - is_string - 2 * is_whole
    values = pa.array(np.arange(0, 2 * len(cells), 2), mask=is_null if is_null.any() else None)
    text = strings_between(codes, bounds).take(values)
    if not (codes == ord("\\")).any():
        return text
    has_escape = pc.match_substring(cells, "\\")
    unescaped = pa.array(_decode_strings(joined(cells.filter(has_escape))), pa.string())
    return pc.replace_with_mask(text, has_escape, unescaped)


def values_of(
    rows: Sequence[Mapping[str, Any]], name: str, url: str, wanted: Collection[str] = ()
) -> list[Any]:
    """Returns each dict's value for a column, under its name or that row's spelling of it."""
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
    """Returns strings; or lists if any row has a list; or weighted bags if any has an object.

    A string beside lists may be a list itself, as `3|4` is. Only a feature can tell, so such a
    column is a union of both types.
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
        if isinstance(value, str):  # a Python string can hold half of a surrogate pair
            return value if value.isascii() else value.encode(errors="replace").decode()
        return None if value is None else str(value).lower()  # a boolean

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
