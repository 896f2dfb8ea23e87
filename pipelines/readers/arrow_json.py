"""Has pyarrow parse the regular lines of JSON: those on which it is known to agree with `json`.

Left to itself, it turns long integers into floats and dates into timestamps, and takes two objects
on a line or one over two lines. So it is given only the lines that match a pattern, with their
numbers in quotes, and is told that every value is text.
"""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from xdeepfm.pipelines.readers.lines import Lines, joined, matches
from xdeepfm.pipelines.readers.records import joined_words, spellings_of

Objects = list[dict[str, Any]]
KeyPath = tuple[str, ...]

MAX_PATTERN = 20_000  # RE2 runs out of memory for a longer one's DFA, and is then very slow


class IrregularError(Exception):
    """pyarrow cannot give our result for these lines."""


def _sequence(opening: str, item: str, closing: str) -> str:
    return rf"\{opening} *(?:(?:{item}) *(?:, *(?:{item}) *)*)?\{closing}"


def _or_nested(value: str) -> str:
    member = f"{_STRING} *: *{value}"
    return f"(?:{_SCALAR}|{_sequence('[', value, ']')}|{_sequence('{', member, '}')})"


_CHARACTER = r"(?i:[0-9a-ce-f][0-9a-f]{3}|d[0-7][0-9a-f]{2})"
_SURROGATE_PAIR = r"(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2})"
_STRING = rf'"(?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u(?:{_CHARACTER}|{_SURROGATE_PAIR}))*"'
_SCALAR = rf"(?:{_STRING}|-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][-+]?\d+)?|true|false|null)"
_VALUE = _or_nested(_or_nested(_SCALAR))
_IS_WORD = bytes(chr(byte) not in '{}[],:" \n' for byte in range(256))


def regular_lines(lines: Lines, sample: Objects, names: Collection[str]) -> np.ndarray:
    """The lines that are one object, and have only the sample's keys where columns are sought."""
    pattern = _object_pattern(sample, names)
    if len(pattern) > MAX_PATTERN:
        raise IrregularError
    return matches(lines.text, f"^ *{pattern} *$")


def _object_pattern(rows: Objects, names: Collection[str]) -> str:
    inner_names = defaultdict(list)
    for outer, inner in (name.split(".", 1) for name in names if "." in name):
        inner_names[joined_words(outer)].append(inner)
    keys = set().union(*rows)
    parents = {key for key in keys if joined_words(key) in inner_names}
    members = [f"{_any_key(keys - parents)} *: *{_VALUE}"] if keys - parents else []
    for key in parents:
        nested = _object_pattern(_objects_at(key, rows), inner_names[joined_words(key)])
        members.append(f"{_any_key([key])} *: *(?:null|{nested})")
    return _sequence("{", "|".join(members), "}") if members else r"\{ *\}"


def _any_key(keys: Iterable[str]) -> str:
    written = set()
    for key in keys:
        if key.isprintable():
            written |= {json.dumps(key), json.dumps(key, ensure_ascii=False)}
    if not written:
        raise IrregularError
    return f"(?:{'|'.join(map(re.escape, sorted(written)))})"


def _objects_at(key: str, rows: Objects) -> Objects:
    return [row[key] for row in rows if isinstance(row.get(key), dict)]


def read_columns(lines: Lines, types: dict[KeyPath, pa.DataType]) -> dict[KeyPath, pa.Array]:
    schema = pa.schema(_struct(types))
    parsing = pyarrow.json.ParseOptions(schema, unexpected_field_behavior="ignore")
    tables = []
    for chunk in lines.raw.chunks:
        content = pa.py_buffer(_quote_numbers(joined(chunk).to_pybytes()))
        reading = pyarrow.json.ReadOptions(use_threads=False, block_size=len(content))
        try:
            tables.append(pyarrow.json.read_json(pa.BufferReader(content), reading, parsing))
        except pa.ArrowInvalid:  # a key twice in an object, or a value of another type
            raise IrregularError from None
    table = pa.concat_tables(tables)
    columns = {}
    for path in types:
        key, *inner = path
        column = table[key].combine_chunks()
        if inner:
            column = pc.struct_field(column, inner)
        if pa.types.is_list(column.type):  # an absent list is an empty one
            column = pa.ListArray.from_arrays(column.offsets, column.values)
        columns[path] = column
    return columns


def key_paths(names: Collection[str], rows: Objects) -> dict[str, KeyPath]:
    """The keys that lead to each column, which must be the same in every row."""
    spellings = defaultdict(set)
    for key in set().union(*rows):
        spellings[joined_words(key)].add(key)
    paths: dict[str, KeyPath] = {}
    for name in names:
        outer, dot, inner = name.partition(".")
        parents = spellings[joined_words(outer)] if dot else set()
        own = spellings_of(name, spellings[joined_words(name)], names)
        key, *others = parents.union(own) or {name}
        if others:
            raise IrregularError
        paths[name] = (key,)
        if parents:
            paths[name] += key_paths([inner], _objects_at(key, rows))[inner]
    return paths


def _struct(types: dict[KeyPath, pa.DataType]) -> pa.DataType:
    if () in types:
        # pyarrow reads an object only as a struct, and so not as a weighted bag.
        if len(types) > 1 or pa.types.is_map(types[()]):
            raise IrregularError
        return types[()]
    members: dict[str, dict[KeyPath, pa.DataType]] = defaultdict(dict)
    for path, arrow_type in types.items():
        members[path[0]][path[1:]] = arrow_type
    return pa.struct({key: _struct(inner) for key, inner in members.items()})


def _quote_numbers(text: bytes) -> np.ndarray:
    """Valid JSON with its numbers, true and false as strings, and 7.0 as "7"."""
    unescaped = text
    if b"\\" in text:
        unescaped = text.replace(b"\\\\", b"__").replace(b'\\"', b"__")
    in_string = np.logical_xor.accumulate(np.frombuffer(unescaped, np.uint8) == ord('"'))
    in_word = np.frombuffer(text.translate(_IS_WORD), bool) & ~in_string
    words = np.flatnonzero(np.diff(in_word, prepend=False)).reshape(-1, 2)  # starts and stops
    content = np.frombuffer(text, np.uint8).copy()
    words = words[content[words[:, 0]] != ord("n")]  # null stays as it is
    stops = words[:, 1]
    whole = (content[stops - 2] == ord(".")) & (content[stops - 1] == ord("0"))
    content[stops[whole] - 2] = content[stops[whole] - 1] = ord(" ")
    words[whole, 1] -= 2
    return np.insert(content, words.ravel(), ord('"'))
