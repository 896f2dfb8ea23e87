"""Converts cells of any Arrow type to text, and to lists of text."""

import functools
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Data
from xdeepfm.pipelines.features import hashing
from xdeepfm.pipelines.readers.arrow_types import bytes_as_text, without_extension
from xdeepfm.pipelines.readers.lines import bytes_and_offsets, strings_between
from xdeepfm.pipelines.readers.records import Problems

# A call to Arrow costs as much as Python's work on this many cells, and one that compiles a pattern
# far more. So for a request's few cells, Python first checks whether there is anything to do.
FEW = 32
_ONLY_CELL = np.broadcast_to(np.int32(0), 1)  # the index of one cell that has a value
_FLOATS, _NO_NUMBER = (pa.float32(), pa.float64()), -(2**63)
_ENTRY_FORMATS, _ENTRY_COLUMN = ("libffm", "libsvm"), re.compile(r"[0-9]+|index_.+")


@dataclass(frozen=True)
class ColumnContext:
    """Says how to read a column's cells, and where to report those that cannot be read."""

    name: str
    data: Data
    problems: Problems
    rows: np.ndarray | None = None  # the row of each cell, if cells are the entries of lists
    legacy: bool = False  # see `Feature.legacy`

    @property
    def holds_entries(self) -> bool:
        """Says whether a cell may be libsvm's or libffm's `index:value`, which is one value."""
        return self.data.format in _ENTRY_FORMATS or bool(_ENTRY_COLUMN.fullmatch(self.name))

    def reject(self, cells: np.ndarray, reason: str | Callable[[int], str]) -> None:
        """Rejects the rows of the cells that a mask marks."""
        for cell in cells.nonzero()[0].tolist():
            text = reason if isinstance(reason, str) else reason(cell)
            self.problems.add(
                [cell if self.rows is None else self.rows[cell]], f"column {self.name!r}: {text}"
            )


class Text:
    """Holds dictionary-coded text, so that work is done once for each distinct value."""

    def __init__(self, values: "pa.Array | list[str]", index: np.ndarray) -> None:
        self.given = values  # a few may be a list, which is made an array only if one is needed
        self.index = index  # into `values`, or -1 for a missing cell

    @classmethod
    def of(cls, cells: Sequence[str | None]) -> "Text":
        if len(cells) == 1 and cells[0] is not None:
            return cls([cells[0]], _ONLY_CELL)
        places: dict[str, int] = {}
        index = [-1 if cell is None else places.setdefault(cell, len(places)) for cell in cells]
        return cls(list(places), np.array(index, np.int32))

    @property
    def values(self) -> pa.Array:
        if isinstance(self.given, list):
            self.given = pa.array(self.given, pa.string())
        return self.given

    @functools.cached_property
    def hashes(self) -> np.ndarray:
        return hashing.hash_text(self.given)

    def counts(self, cells: np.ndarray) -> np.ndarray:
        """Counts each value in the cells that a mask marks."""
        return np.bincount((self.index + 1) * cells, minlength=len(self.given) + 1)[1:]

    def spread(self, per_value: np.ndarray, missing: object) -> np.ndarray:
        """Expands an array over the distinct values to an array over the cells."""
        if self.index is _ONLY_CELL:
            return per_value
        padded = np.empty(len(per_value) + 1, per_value.dtype)
        padded[:-1], padded[-1] = per_value, missing
        return padded.take(self.index)

    def at(self, cell: int) -> str:
        return excerpt(self.values[self.index[cell]].as_py())


@dataclass
class Lists:
    items: pa.Array
    lengths: np.ndarray
    weights: pa.Array | None = None

    @classmethod
    def none(cls, rows: int) -> "Lists":
        return cls(pa.array([], pa.string()), np.zeros(rows, np.int64))

    def rows(self) -> np.ndarray:
        return np.arange(len(self.lengths)).repeat(self.lengths)


def excerpt(cell: str) -> str:
    """Returns what a rejected row's reason may quote of a cell. The report shows reasons.

    Two stray quotes in a CSV file make one cell of all the cells and lines between them.
    """
    return "(several lines)" if "\n" in cell.strip() else cell[:60]


def to_mask(array: pa.Array) -> np.ndarray:
    return (array.fill_null(False) if array.null_count else array).to_numpy(zero_copy_only=False)


def may_match(values: pa.Array, pattern: str) -> bool:
    """Returns False if the values are few and none matches.

    Both `re` and Arrow must read the pattern.
    """
    if len(values) > FEW:
        return True
    return any(value and re.search(pattern, value) for value in values.to_pylist())


def byte_lengths(strings: pa.Array) -> np.ndarray:
    """Returns each string's length in bytes, or 0 for a null."""
    _, offsets = bytes_and_offsets(strings)
    lengths = offsets[1:] - offsets[:-1]
    return lengths * to_mask(strings.is_valid()) if strings.null_count else lengths


def content_of(strings: pa.Array) -> bytes:
    """Returns the strings' bytes end to end. One search of them can rule out work on each."""
    codes, offsets = bytes_and_offsets(strings)
    return codes[offsets[0] : offsets[-1]].tobytes()


def _is_absent(strings: pa.Array, missing: Sequence[str]) -> np.ndarray:
    absent = byte_lengths(strings) == 0
    if missing:
        absent |= to_mask(pc.is_in(strings, pa.array(missing, pa.string())))
    return absent


def convert_present(
    strings: pa.Array, missing: Sequence[str], convert: Callable[[pa.Array], np.ndarray | None]
) -> np.ndarray | None:
    """Converts the cells to numbers in one call, with NaN for a null, empty or `missing` one.

    The result is None if `convert` returns None, or if Arrow cannot read one of the cells.
    """
    present = ~_is_absent(strings, missing)
    (places,) = present.nonzero()
    numbers = np.full(len(strings), np.nan)
    if not len(places):
        return numbers
    is_full = len(places) == len(strings)
    if not is_full and (missing or strings.null_count):
        strings = strings.filter(present)
    elif not is_full:  # the others have no bytes, so only their offsets need go
        codes, offsets = bytes_and_offsets(strings)
        strings = strings_between(codes, np.append(offsets.take(places), offsets[-1]))
    try:
        converted = convert(strings)
    except pa.ArrowInvalid:
        return None
    if converted is None:
        return None
    numbers[slice(None) if is_full else places] = converted
    return numbers


def as_strings(column: pa.Array, name: str) -> pa.Array:
    """Casts cells to text, so that 7, 7.0 and "7" are one id.

    A column's type often differs between files.
    """
    if pa.types.is_string(column.type):
        return column
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    column = without_extension(column)
    if pa.types.is_floating(column.type):
        numbers = column.cast(pa.float64()).to_numpy(zero_copy_only=False)
        whole = (np.abs(numbers) < 2**63) & (numbers == np.floor(numbers))
        integers = pa.array(np.where(whole, numbers, 0).astype(np.int64), mask=~whole).cast(
            pa.string()
        )
        return pc.if_else(whole | np.isnan(numbers), integers, column.cast(pa.string()))
    try:
        strings = column.cast(pa.string())
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid):
        if "binary" in str(column.type) and not pa.types.is_nested(column.type):
            values = [each and bytes_as_text(each) for each in column.to_pylist()]
            return pa.array(values, pa.string())
        raise UserError(
            f"Column {name!r} has the type {column.type}, which cannot be read as text."
        ) from None
    if pa.types.is_decimal(column.type):
        return pc.replace_substring_regex(strings, r"\.0*$|(\.\d*[1-9])0+$", r"\1")
    return strings


def to_text(column: pa.Array, name: str, missing: Sequence[str] = ()) -> Text:
    """Returns the cells as trimmed text. A cell that is null, empty or in `missing` is missing."""
    if pa.types.is_integer(column.type):
        values, index = _distinct(column)
        return _without_absent(values.cast(pa.string()), index, missing)
    if len(column) > FEW and (column.type in _FLOATS or pa.types.is_timestamp(column.type)):
        values, index = _distinct(column)  # printing them costs more than finding them
        values, places = _distinct(as_strings(values, name))
        return _without_absent(values, places.take(index), missing)
    values, index = _distinct(as_strings(column, name))
    content = content_of(values)
    # As signed bytes, all kinds of space are at most the ASCII one.
    if content and np.frombuffer(content, np.int8).min() <= ord(" "):
        trimmed = pc.utf8_trim_whitespace(values)
        if not trimmed.equals(values):
            return recoded(Text(values, index), trimmed, missing)
    return _without_absent(values, index, missing)


def recoded(text: Text, values: pa.Array, missing: Sequence[str]) -> Text:
    """Gives the text these values in the place of its own. Some may be equal, or missing."""
    merged = _without_absent(*_distinct(values), missing)
    return Text(merged.values, text.spread(merged.index, -1))


def _distinct(column: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Returns the distinct values, of which null may be one, and each cell's index in them."""
    coded = column.dictionary_encode("encode")
    return coded.dictionary, coded.indices.to_numpy()


def _without_absent(values: pa.Array, index: np.ndarray, missing: Sequence[str]) -> Text:
    present = ~_is_absent(values, missing)
    if present.all():
        return Text(values, index)
    places = present.cumsum(dtype=np.int32) * present - 1
    return Text(values.filter(present), places.take(index))


def whole_numbers(numbers: np.ndarray) -> Text:
    """Returns whole numbers as text, with NaN as missing."""
    if len(numbers) <= FEW:
        return Text.of([None if math.isnan(each) else str(int(each)) for each in numbers.tolist()])
    integers = np.fmax(numbers, _NO_NUMBER).astype(np.int64)  # Arrow is slower with nulls
    return to_text(pa.array(integers), "", [str(_NO_NUMBER)])


def is_list(column: pa.Array) -> bool:
    """Says whether a column holds lists, or a union of lists and text as JSON can give."""
    return pa.types.is_nested(column.type) and not pa.types.is_struct(column.type)


def text_and_lists(column: pa.Array) -> tuple[pa.Array | None, pa.Array | None]:
    """Splits a column into its single values and its lists.

    Most columns have only one of the two.
    """
    column = without_extension(column)
    if not pa.types.is_union(column.type):
        return (None, column) if is_list(column) else (column, None)
    return column.field(1), column.field(0)


def merge_lists(first: Lists, second: Lists) -> Lists:
    """Joins two sets of lists row by row. Unless one has no entries, both must hold text."""
    if not (len(first.items) and len(second.items)):
        return first if len(first.items) else second
    both = first, second
    order = np.argsort(np.concatenate([each.rows() for each in both]), kind="stable")
    merged = Lists(
        pa.concat_arrays([each.items for each in both]).take(order), first.lengths + second.lengths
    )
    if first.weights is not None or second.weights is not None:
        weights = [pa.repeat("1", len(e.items)) if e.weights is None else e.weights for e in both]
        merged.weights = pa.concat_arrays(weights).take(order)
    return merged


def to_lists(column: pa.Array) -> Lists:
    """Returns a list column's entries.

    A map, or a list of two-member structs, gives weights too.
    """
    if pa.types.is_union(column.type):
        text = column.field(1)
        singles = Lists(text.drop_null(), to_mask(text.is_valid()).astype(np.int64))
        return merge_lists(to_lists(column.field(0)), singles)
    if pa.types.is_map(column.type):
        column = column.cast(pa.list_(pa.struct([column.type.key_field, column.type.item_field])))
    if isinstance(column, pa.ListArray) and not column.null_count:
        offsets = column.offsets.to_numpy()
        lengths = offsets[1:] - offsets[:-1]
    else:
        lengths = pc.list_value_length(column).fill_null(0).to_numpy()
    items = column.flatten()
    if pa.types.is_struct(items.type) and items.type.num_fields == 2:
        values, weights = items.flatten()
        return Lists(values, lengths, weights)
    return Lists(items, lengths)


def single(column: pa.Array, context: ColumnContext) -> tuple[pa.Array, pa.Array | None]:
    """Returns one value a row and, if the column has weights, that of each value that has one."""
    if not is_list(column):
        return column, None
    lists = to_lists(column)
    first = pa.array(np.cumsum(lists.lengths) - lists.lengths, mask=lists.lengths == 0)
    weights = None
    if lists.weights is not None:
        text, _ = text_and_lists(column)
        is_text = np.zeros(len(column), bool) if text is None else to_mask(text.is_valid())
        weights = lists.weights.take(pc.if_else(is_text, None, first))
        if not (context.holds_entries or context.legacy):
            reason = (
                f"an object where one value is expected. Its keys are read as {context.name}.KEY"
            )
            context.reject((lists.lengths > 0) & ~is_text, reason)
    context.reject(lists.lengths > 1, "several values where one is expected. Use `kind: multi`")
    return lists.items.take(first), weights
