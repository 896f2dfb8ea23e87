"""Rows that a Python program holds: dicts, an Arrow table or a DataFrame."""

import contextlib
import itertools
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from xdeepfm.configs.errors import UserError
from xdeepfm.pipelines.io.readers import jsonl
from xdeepfm.pipelines.io.readers.conversion import bytes_as_text
from xdeepfm.pipelines.io.readers.records import Problems, find_column, simplify
from xdeepfm.pipelines.io.readers.structs import SPARK_VECTOR, flattened

_ARROW_TYPES = {str: pa.string(), int: pa.int64(), float: pa.float64()}
MAX_SPARSE_SIZE = 2**16  # above any vector that a feature takes


@dataclass
class Columns:
    """Only the columns that are asked for are converted."""

    count: int
    names: Sequence[str]
    convert: Callable[[str, Problems], pa.Array]
    label: str  # for messages
    values: Callable[[str], list[Any]] | None = None  # unconverted, if the rows are dicts

    def __post_init__(self) -> None:
        self._exact = set(self.names)
        self._simplified: set[str] = set()  # filled only if a name is not found as it is

    def find(self, name: str) -> str | None:
        if name in self._exact:
            return name
        self._simplified = self._simplified or set(map(simplify, self.names))
        if simplify(name) not in self._simplified:
            return None
        at = find_column(name, self.names, self.label)
        return None if at is None else self.names[at]


def columns_of(rows: Any, label: str, nested: Sequence[str] = ()) -> Columns:
    """`nested` are names like `a.b`, which may be keys of a dict within a row's dict."""
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(rows, pandas.DataFrame):
        return _of_frame(rows.rename(columns=str), label, nested)
    if hasattr(rows, "__arrow_c_stream__"):
        table = flattened(pa.table(rows))
        _require_distinct(table.column_names, label)
        return Columns(
            len(table), table.column_names, lambda n, _: table[n].combine_chunks(), label
        )
    if not isinstance(rows, Sequence) or isinstance(rows, str | bytes):
        raise UserError(
            f"{label} must be a list of dicts, an Arrow table or a DataFrame, "
            f"not this {type(rows).__name__}."
        )
    for at, row in enumerate(rows):
        if type(row) is not dict and not isinstance(row, Mapping):
            raise UserError(
                f"{label} must be a list of dicts, and row {at} is this {type(row).__name__}."
            )
    names = [str(key) for key in set().union(*rows)]
    if set(map(type, rows)) != {dict} or set(map(type, rows[0])) != {str}:
        rows = [{str(key): value for key, value in row.items()} for row in rows]
    inner = [
        name
        for name in nested
        if name not in names and any(v is not None for v in jsonl.values_of(rows, name, label))
    ]

    def values(name: str) -> list[Any]:
        try:
            return [row[name] for row in rows]
        except KeyError:
            return jsonl.values_of(rows, name, label)

    def convert(name: str, problems: Problems) -> pa.Array:
        return from_values(name, values(name), problems)

    return Columns(len(rows), sorted([*names, *inner]), convert, label, values)


def _of_frame(frame: Any, label: str, nested: Sequence[str]) -> Columns:
    _require_distinct(list(frame.columns), label)
    outer = [name for name in frame.columns if any(each.startswith(f"{name}.") for each in nested)]
    within = columns_of(frame[outer].to_dict("records") if outer else [], label, nested)

    def convert(name: str, problems: Problems) -> pa.Array:
        return _series(frame[name], problems) if name in frame else within.convert(name, problems)

    return Columns(len(frame), list(dict.fromkeys([*frame.columns, *within.names])), convert, label)


def _require_distinct(names: Sequence[str], label: str) -> None:
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise UserError(f"{label} has several columns named {twice!r}. Rename all but one.")


def _series(series: Any, problems: Problems) -> pa.Array:
    if series.dtype == "category":  # whose values may be of any type
        series = series.astype(object if series.cat.categories.dtype == object else series.dtype)
    if series.dtype == object:
        return from_values(series.name, series.where(series.notna(), None).tolist(), problems)
    return pa.chunked_array(pa.table({"only": series})["only"]).combine_chunks()


def from_values(name: str, values: list[Any], problems: Problems) -> pa.Array:
    if arrow_type := _common_type(values):
        with contextlib.suppress(OverflowError, UnicodeError, pa.ArrowInvalid):
            return pa.array(values, arrow_type)
    return jsonl.to_column(name, [_as_json(value) for value in values], problems)


def _common_type(values: list[Any]) -> pa.DataType | None:
    """A type in which Arrow takes the values as they are, which is many times faster."""
    kinds = set(map(type, values)) - {type(None)}
    if kinds == {int, float}:  # as JSON gives 4 beside 9.5. Arrow refuses an int that would round
        return pa.float64()
    if len(kinds) != 1:
        return None
    (kind,) = kinds
    if kind is list:
        items = set(map(type, itertools.chain.from_iterable(filter(None, values))))
        item_type = _ARROW_TYPES.get(items.pop()) if len(items) == 1 else None
        return item_type and pa.list_(item_type)
    if kind is np.ndarray:
        (dtype, rank), *others = {(each.dtype, each.ndim) for each in values if each is not None}
        is_plain = not others and rank == 1 and dtype.kind in "iuf" and dtype.isnative
        return pa.list_(pa.from_numpy_dtype(dtype)) if is_plain else None
    return _ARROW_TYPES.get(kind)


def _as_json(value: Any, nested: bool = False) -> Any:
    """As the JSON reader would give it, with numbers as text.

    A container within another rejects its row whatever it holds, so it is left empty.
    """
    if value is None:
        return None
    if isinstance(value, str):
        return str(value)
    if not nested:
        value = _as_container(value)
    if isinstance(value, Mapping):
        pairs = () if nested else value.items()
        return {_as_json(key, nested=True): _as_json(item, nested=True) for key, item in pairs}
    if isinstance(value, list | tuple | set | frozenset) or getattr(value, "ndim", 0) > 0:
        items = () if nested else value
        return [_as_json(item, nested=True) for item in items]
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, bytes | bytearray):
        return bytes_as_text(bytes(value))
    text = str(value)
    return None if text in ("nan", "NaT", "<NA>") else text.removesuffix(".0")


def _as_container(value: Any) -> Any:
    """Other libraries' forms of a list or a dict."""
    if hasattr(value, "toArray"):  # a vector of Spark ML
        return value.toArray()
    if hasattr(value, "detach"):  # a tensor
        return value.tolist()
    if isinstance(value, Mapping) and list(value) == SPARK_VECTOR:  # as pandas reads one
        if value["indices"] is None:
            return value["values"]
        dense = np.zeros(min(int(value["size"]), MAX_SPARSE_SIZE))
        with contextlib.suppress(IndexError):
            dense[np.array(value["indices"], int)] = value["values"]
            return dense
    is_filled_list = isinstance(value, list) and value
    if is_filled_list and all(type(item) is tuple and len(item) == 2 for item in value):
        return dict(value)  # as pandas reads a map
    return value
