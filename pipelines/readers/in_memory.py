"""Converts rows that a Python program holds (in dicts, lists, Arrow or pandas) to columns."""

import contextlib
import difflib
import itertools
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from xdeepfm.configs.errors import UserError
from xdeepfm.pipelines.readers import jsonl
from xdeepfm.pipelines.readers.arrow_types import SPARK_VECTOR, bytes_as_text, flattened
from xdeepfm.pipelines.readers.records import Problems, joined_words, several_columns, spellings_of

_ARROW_TYPES = {str: pa.string(), int: pa.int64(), float: pa.float64()}
_ARROW_TYPES |= {np.float32: pa.float32(), np.float64: pa.float64()}
MAX_SPARSE_SIZE = 2**16  # larger than any vector that a feature accepts
_ROWS_SEARCHED = 1000  # a table's first rows are searched for a nested column's parent
_TYPO_SIMILARITY = 0.75  # a key at least this similar to a wanted one is taken for a typo


class Columns:
    """The columns of some in-memory rows. A column is converted only when it is requested."""

    values: Callable[[str], list[Any]] | None = None  # unconverted, if they are Python's own
    objects: list[dict[str, Any]] | dict[str, list[Any]] | None = None  # what holds such cells

    def __init__(
        self, count: int, names: Sequence[str], label: str, wanted: Collection[str]
    ) -> None:
        """`label` names the rows in messages, and `wanted` lists every column that will be read."""
        self.count, self.names, self.label, self._wanted = count, names, label, wanted
        self._exact = set(names)
        self._by_words: dict[str, list[str]] = {}  # filled only when it is needed

    def find(self, name: str) -> str | None:
        """Returns the name if the rows have that column, in any spelling."""
        return name if name in self._exact or self._spellings(name) else None

    def spelt_once(self) -> Collection[str]:
        """Returns the names that no unread column is another spelling of."""
        if unread := set(map(joined_words, self._exact.difference(self._wanted))):
            return {name for name in self._exact if joined_words(name) not in unread}
        return self._exact

    def leaves_null(self, name: str) -> bool:
        """Returns whether an absent `a.b` is a missing value, and not a mistake.

        It is a missing value if some row has an `a`, and no row misspells `b` within its `a`.
        """
        places = [_has_valid_parent(row, name, self._wanted) for row in self._as_dicts(name)]
        return True in places and False not in places

    def convert(self, name: str, problems: Problems) -> pa.Array:
        """Returns a column. Several spellings of it are merged, if no row has more than one."""
        spellings = self._spellings(name)
        if len(spellings) == 1:
            return self._column(spellings[0], problems)
        return from_values(name, self._merged(name, spellings), problems)

    def _merged(self, name: str, spellings: Sequence[str]) -> list[Any]:
        rows = zip(*map(self._cells, spellings), strict=True)
        given = [[cell for cell in row if cell is not None] for row in rows]
        if all(len(cells) < 2 for cells in given):
            return [cells[0] if cells else None for cells in given]
        if name not in spellings:
            raise several_columns(name, spellings, self.label)
        return self._cells(name)

    def _spellings(self, name: str) -> list[str]:
        if not self._by_words:
            for each in self.names:
                self._by_words.setdefault(joined_words(each), []).append(each)
        alike = self._by_words.get(joined_words(name), [])
        return alike if alike in ([], [name]) else spellings_of(name, alike, self._wanted)

    def _column(self, name: str, problems: Problems) -> pa.Array:
        return from_values(name, self._cells(name), problems)

    def _cells(self, name: str) -> list[Any]:
        raise NotImplementedError

    def _as_dicts(self, name: str) -> Sequence[Mapping[str, Any]]:
        """Returns rows that have at least the object which a nested column would lie in."""
        raise NotImplementedError


class _Dicts(Columns):
    def __init__(
        self, rows: Sequence[Any], label: str, nested: Sequence[str], wanted: Collection[str]
    ) -> None:
        keys = set().union(*rows)
        if set(map(type, keys)) != {str}:
            rows = [{str(key): value for key, value in row.items()} for row in rows]
            keys = set(map(str, keys))
        inner = [
            name
            for name in nested
            if name not in keys and any(v is not None for v in jsonl.values_of(rows, name, label))
        ]
        super().__init__(len(rows), sorted([*keys, *inner]), label, wanted)
        self._rows = self.objects = rows if type(rows) is list else list(rows)

    def values(self, name: str) -> list[Any]:
        try:
            return [row[name] for row in self._rows]
        except KeyError:
            return jsonl.values_of(self._rows, name, self.label, self._wanted)

    def convert(self, name: str, problems: Problems) -> pa.Array:
        return from_values(name, self.values(name), problems)

    def _as_dicts(self, name: str) -> Sequence[Mapping[str, Any]]:
        return self._rows


class _Lists(Columns):
    """Columns that are each a list of Python values."""

    def __init__(
        self, columns: Mapping[Any, Any], label: str, nested: Sequence[str], wanted: Collection[str]
    ) -> None:
        lists = {str(name): _as_list(cells, name, label) for name, cells in columns.items()}
        first, count = next(((name, len(cells)) for name, cells in lists.items()), ("", 0))
        for name, cells in lists.items():
            if len(cells) != count:
                raise UserError(
                    f"The columns of {label} differ in length: {first[:60]!r} has {count:,} "
                    f"cells, and {name[:60]!r} has {len(cells):,}."
                )
        outer = _parents_among(lists, nested)
        objects = zip(*map(lists.__getitem__, outer), strict=True)
        rows = [dict(zip(outer, cells, strict=True)) for cells in objects]
        self._lists = self.objects = lists
        self._nested = _Dicts(rows, label, nested, wanted)
        super().__init__(count, list(dict.fromkeys([*lists, *self._nested.names])), label, wanted)

    def values(self, name: str) -> list[Any]:
        spellings = self._spellings(name)
        return self._cells(spellings[0]) if len(spellings) == 1 else self._merged(name, spellings)

    def _cells(self, name: str) -> list[Any]:
        return self._lists[name] if name in self._lists else self._nested.values(name)

    def _as_dicts(self, name: str) -> Sequence[Mapping[str, Any]]:
        return self._nested._as_dicts(name)


class _Table(Columns):
    def __init__(self, table: pa.Table, label: str, wanted: Collection[str]) -> None:
        self._table, self._flat = table, flattened(table)
        _require_distinct(self._flat.column_names, label)
        super().__init__(len(table), self._flat.column_names, label, wanted)

    def _column(self, name: str, problems: Problems) -> pa.Array:
        return self._flat[name].combine_chunks()

    def _cells(self, name: str) -> list[Any]:
        return list(self._flat[name].to_pylist())

    def _as_dicts(self, name: str) -> Sequence[Mapping[str, Any]]:
        outer = spellings_of(name.partition(".")[0], self._table.column_names)
        return list(self._table.select(outer).slice(0, _ROWS_SEARCHED).to_pylist())


class _Frame(Columns):
    def __init__(
        self, frame: Any, label: str, nested: Sequence[str], wanted: Collection[str]
    ) -> None:
        _require_distinct(list(frame.columns), label)
        outer = _parents_among(frame.columns, nested)
        objects = frame[outer].to_dict("records") if outer else []
        self._frame, self._nested = frame, _Dicts(objects, label, nested, wanted)
        names = list(dict.fromkeys([*frame.columns, *self._nested.names]))
        super().__init__(len(frame), names, label, wanted)

    def _column(self, name: str, problems: Problems) -> pa.Array:
        if name in self._frame:
            return _from_series(self._frame[name], problems)
        return self._nested.convert(name, problems)

    def _cells(self, name: str) -> list[Any]:
        if name not in self._frame:
            return self._nested.values(name)
        series = self._frame[name].astype(object)
        return list(series.where(series.notna(), None))

    def _as_dicts(self, name: str) -> Sequence[Mapping[str, Any]]:
        return self._nested._as_dicts(name)


def columns_of(
    rows: Any, label: str, nested: Sequence[str] = (), wanted: Collection[str] = ()
) -> Columns:
    """Wraps dicts, a dict of columns, an Arrow table or a DataFrame. `label` names them.

    `wanted` lists every column that will be read, so that none is taken for a spelling of another.
    `nested` lists the names like `a.b`, which may be keys of a dict within a row.
    """
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(rows, pandas.DataFrame):
        return _Frame(rows.rename(columns=str), label, nested, wanted)
    if hasattr(rows, "__arrow_c_stream__"):
        return _Table(pa.table(rows), label, wanted)
    if isinstance(rows, Mapping):
        return _Lists(rows, label, nested, wanted)
    if not isinstance(rows, Sequence) or isinstance(rows, str | bytes):
        raise UserError(
            f"{label} must be a list of dicts, a dict of columns, an Arrow table or a DataFrame, "
            f"not this {type(rows).__name__}."
        )
    if not set(map(type, rows)) <= {dict}:
        for at, row in enumerate(rows):
            if not isinstance(row, Mapping):
                raise UserError(
                    f"{label} must be a list of dicts, and row {at} is this {type(row).__name__}."
                )
        rows = list(map(dict, rows))
    return _Dicts(rows, label, nested, wanted)


def _parents_among(names: Iterable[str], nested: Sequence[str]) -> list[str]:
    """Returns the columns whose cells may be objects that hold a nested column."""
    parents = {joined_words(name.partition(".")[0]) for name in nested}
    return [name for name in names if joined_words(name) in parents] if parents else []


def _as_list(cells: Any, name: object, label: str) -> list[Any]:
    if type(cells) is list:
        return cells
    if hasattr(cells, "to_pylist"):
        return list(cells.to_pylist())
    if isinstance(cells, list | tuple | range) or getattr(cells, "ndim", 0) > 0:
        return list(cells)
    raise UserError(
        f"{label} must be a list of dicts or a dict of columns, and {str(name)[:60]!r} is not a "
        "list of cells. To give one row, put it in a list."
    )


def _has_valid_parent(row: Mapping[str, Any], name: str, wanted: Collection[str]) -> bool | None:
    """Returns whether the row's `a` is null or an object that does not misspell `b`.

    It returns None if the row has no `a`.
    """
    outer, _, inner = name.partition(".")
    keys = spellings_of(outer, map(str, row))
    if not keys:
        return None
    value = row.get(keys[0])
    if not isinstance(value, dict):
        return _as_json(value) is None
    if (deeper := _has_valid_parent(value, inner, wanted)) is not None:
        return deeper or "." not in inner
    known = {joined_words(part) for each in wanted for part in each.split(".")}
    unknown = {joined_words(str(key)) for key in value} - known
    return not difflib.get_close_matches(
        joined_words(inner.split(".")[0]), unknown, 1, _TYPO_SIMILARITY
    )


def _require_distinct(names: Sequence[str], label: str) -> None:
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise UserError(f"{label} has several columns named {twice!r}. Rename all but one.")


def _from_series(series: Any, problems: Problems) -> pa.Array:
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
    """Returns a type to which Arrow can convert the values directly, which is much faster."""
    kinds = set(map(type, values)) - {type(None)}
    if kinds == {list}:
        items = set(map(type, itertools.chain.from_iterable(filter(None, values))))
        item_type = _scalar_type(items)
        return item_type and pa.list_(item_type)
    if kinds == {np.ndarray}:
        (dtype, rank), *others = {(each.dtype, each.ndim) for each in values if each is not None}
        is_plain = not others and rank == 1 and dtype.kind in "iuf" and dtype.isnative
        return pa.list_(pa.from_numpy_dtype(dtype)) if is_plain else None
    return _scalar_type(kinds)


def _scalar_type(kinds: set[type]) -> pa.DataType | None:
    if kinds == {int, float}:  # JSON mixes 4 with 9.5. Arrow refuses an int that would round
        return pa.float64()
    return _ARROW_TYPES.get(kinds.pop()) if len(kinds) == 1 else None


def _as_json(value: Any, nested: bool = False) -> Any:
    """Returns the value as the JSON reader would give it, with numbers as text.

    A container within another container rejects its row whatever it holds, so it is left empty.
    """
    if value is None:
        return None
    if isinstance(value, str):
        return str(value)
    if type(value) is int:
        return str(value)
    if type(value) is list and not nested:  # a fast path for lists from JSON
        kinds = set(map(type, value))
        if kinds & {list, dict}:
            return [[]]
        if kinds <= {int, str}:
            return list(map(str, value))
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
    if isinstance(value, float) and 2**53 <= abs(value) < 1e16:
        return f"{value:.16e}"  # Python's own text would pass for an exact integer
    is_whole_float32 = isinstance(value, np.float32) and value.is_integer()
    text = str(int(value) if is_whole_float32 else value)
    return None if text in ("nan", "NaT", "<NA>") else text.removesuffix(".0")


def _as_container(value: Any) -> Any:
    """Converts Spark ML vectors, tensors and pandas' maps to a list, an array or a dict."""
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
