"""Types for cells of text, so that a query compares numbers as numbers and ids stay as written.

Columns are handled end to end in one array. Each call to Arrow has a fixed cost, which for one
call a column would be most of a small file's time.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xdeepfm.configs.schema import Data
from xdeepfm.pipelines.readers.lines import matches

NOT_AVAILABLE = {"na", "n/a", "#n/a", "nan", "nat", "null", "none", "nil", "?", "-", "\\n", "<na>"}
SAMPLE_CELLS = 64

_NOT_AVAILABLE = pa.array(sorted(NOT_AVAILABLE))
_TRUTH = pa.array(["true", "false"])
_NULL = pa.scalar(None, pa.string())
_INT64_DIGITS = 19


def types_of(columns: Sequence[pa.Array], are_ids: Sequence[bool], data: Data) -> list[pa.DataType]:
    """For each column, the first of null, int64, float64, bool and string that holds every cell.

    An id takes a type only if that gives back the same text.
    """
    # A few cells show that most columns of text are text.
    types = _types_of([column[:SAMPLE_CELLS] for column in columns], are_ids, data)
    undecided = [
        at
        for at, column in enumerate(columns)
        if len(column) > SAMPLE_CELLS and types[at] != pa.string()
    ]
    found = _types_of([columns[at] for at in undecided], [are_ids[at] for at in undecided], data)
    for at, arrow_type in zip(undecided, found, strict=True):
        types[at] = arrow_type
    return types


def parse(columns: Sequence[pa.Array], types: Sequence[pa.DataType], data: Data) -> list[pa.Array]:
    """Each column in the type that `types_of` gives it, or in a wider one."""
    parsed = {}
    for target in set(types):
        places = [at for at, each in enumerate(types) if each == target]
        cells = _clean(pa.concat_arrays([columns[at] for at in places]), data)
        if not pa.types.is_string(target):
            cells = pc.ascii_lower(cells)
            cells = _without(cells, pc.is_in(cells, _NOT_AVAILABLE))
            if data.decimal == ",":
                cells = pc.replace_substring(cells, ",", ".")
            cells = cells.cast(target)
        for at in places:
            parsed[at], cells = cells[: len(columns[at])], cells[len(columns[at]) :]
    return [parsed[at] for at in range(len(columns))]


def _types_of(columns: list[pa.Array], are_ids: Sequence[bool], data: Data) -> list[pa.DataType]:
    if not columns:
        return []
    cells = _clean(pa.concat_arrays(columns), data)
    owners = np.repeat(np.arange(len(columns), dtype=np.int32), [len(c) for c in columns])
    owners, cells = owners[_mask(cells.is_valid())], cells.drop_null()

    def per_column(chosen: np.ndarray) -> np.ndarray:
        return np.bincount(owners[chosen], minlength=len(columns)) > 0

    is_integer = matches(cells, r"^(?:0|-?[1-9][0-9]*)$")
    has_integer = per_column(is_integer)
    has_long_id = per_column(_beyond_int64(cells, is_integer))

    owners, cells = owners[~is_integer], cells.filter(~is_integer)
    is_id, lowered = np.array(are_ids, bool)[owners], pc.ascii_lower(cells)
    is_null = ~is_id & _mask(pc.is_in(lowered, _NOT_AVAILABLE))
    is_float = ~is_id & matches(lowered, number_pattern(data.decimal or "."))
    is_bool = np.where(is_id, _mask(pc.is_in(cells, _TRUTH)), _mask(pc.is_in(lowered, _TRUTH)))
    has_float, has_bool = per_column(is_float), per_column(is_bool)
    has_text = per_column(~(is_null | is_float | is_bool))

    is_text = has_text | has_long_id | (has_bool & (has_integer | has_float))
    types = [pa.string(), pa.bool_(), pa.float64(), pa.int64(), pa.null()]
    return [types[at] for at in np.select([is_text, has_bool, has_float, has_integer], range(4), 4)]


def _clean(cells: pa.Array, data: Data) -> pa.Array:
    """Trimmed, as features read them. Empty cells and those in `data.missing` are null."""
    cells = pc.utf8_trim_whitespace(cells)
    return _without(cells, pc.is_in(cells, pa.array(["", *data.missing], pa.string())))


def _without(cells: pa.Array, mask: pa.Array) -> pa.Array:
    return pc.if_else(mask, _NULL, cells) if mask.true_count else cells


def _mask(flags: pa.Array) -> np.ndarray:
    return flags.to_numpy(zero_copy_only=False)


def number_pattern(mark: str) -> str:
    digits = rf"(?:0|[1-9][0-9]*)(?:[{mark}][0-9]*)?|[{mark}][0-9]+"
    return rf"^[-+]?(?:(?:{digits})(?:e[-+]?[0-9]+)?|inf|infinity)$"


def _beyond_int64(cells: pa.Array, is_integer: np.ndarray) -> np.ndarray:
    """Which of the integers are too large. Those of one length compare as their digits do."""
    beyond = is_integer & (pc.binary_length(cells).to_numpy() >= _INT64_DIGITS)
    if beyond.any():
        long = cells.filter(beyond)
        digits = pc.ascii_ltrim(long, "-")
        lengths = pc.binary_length(digits).to_numpy()
        largest = pc.if_else(pc.starts_with(long, "-"), str(2**63), str(2**63 - 1))
        over = (lengths == _INT64_DIGITS) & _mask(pc.greater(digits, largest))
        beyond[np.flatnonzero(beyond)] = over | (lengths > _INT64_DIGITS)
    return beyond
