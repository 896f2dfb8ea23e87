"""Reads a bundle's vocabulary, and a chained bundle's tables, with the kernels of lookup.c."""

import ctypes
import functools
from collections.abc import Callable

import numpy as np

from xdeepfm.model.native import build
from xdeepfm.pipelines.artifacts.arrays import StoredTable
from xdeepfm.pipelines.artifacts.overlay import (
    FILTER,
    IDS,
    KEYS,
    PAGE_BITS,
    REMOVED,
    ChangedTable,
    VocabularyIndex,
)
from xdeepfm.pipelines.features.bags import UNKNOWN
from xdeepfm.pipelines.features.encoder import search

Reader = Callable[[np.ndarray], np.ndarray]  # from ids to their rows, or from keys to their ids
Kernel = Callable[[np.ndarray, np.ndarray], np.ndarray]  # from ids or keys, into the second array
_ARGUMENTS = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_long, ctypes.c_void_p


def vocabulary_reader(index: VocabularyIndex) -> Reader:
    """Returns a function that finds the ids of keys. A key that is absent gets UNKNOWN."""
    is_built = build.library("lookup") is not None
    in_whole_copy: Reader = functools.partial(search, index.keys, index.ids)
    if is_built and len(index.keys):
        find = _kernel("search", [index.keys, index.ids], [len(index.keys), UNKNOWN])
        in_whole_copy = lambda keys: find(keys, np.empty(len(keys), np.int32))  # noqa: E731
    if index.overlay is None:
        return in_whole_copy
    if not is_built:
        return lambda keys: index.correct(keys, in_whole_copy(keys), UNKNOWN)
    arrays = [index.overlay[name] for name in (KEYS, IDS, FILTER)]
    correct = _kernel("correct", arrays, [len(arrays[0]), len(arrays[2]) - 1, REMOVED, UNKNOWN])
    return lambda keys: correct(keys, in_whole_copy(keys).astype(np.int32, copy=False))


def table_reader(table: StoredTable | ChangedTable) -> Reader:
    """Returns a function that gives what `table.rows` does."""
    if isinstance(table, StoredTable) or table.offsets.dtype != np.int32:
        return table.rows
    if build.library("lookup") is None:
        return table.rows
    base, changed = table.base, table.changed
    values = _array_reader(table, base.values, changed.values)
    if base.scales is not None and changed.scales is not None:
        scales = _array_reader(table, base.scales, changed.scales)
        return lambda ids: StoredTable(values(ids), scales(ids)).as_float32()
    return values if base.values.dtype == np.float32 else lambda ids: values(ids).astype(np.float32)


def _array_reader(table: ChangedTable, base: np.ndarray, changed: np.ndarray) -> Reader:
    """Returns a function that takes rows of one of a table's arrays: its values, or its scales."""
    arrays, row_shape, dtype = (
        [base, changed, table.pages, table.offsets],
        base.shape[1:],
        base.dtype,
    )
    take = _kernel("take", arrays, [table.count, len(base), base[0].nbytes, PAGE_BITS])
    return lambda ids: take(ids, np.empty((len(ids), *row_shape), dtype))


def _kernel(name: str, arrays: list[np.ndarray], numbers: list[int]) -> Kernel:
    """Binds a function of lookup.c to its first argument, a struct of these arrays and numbers."""
    function = build.holding_gil("lookup", name, *_ARGUMENTS)
    assert function is not None
    words = [*(array.ctypes.data for array in arrays), *numbers]
    struct = (ctypes.c_long * len(words))(*words)
    struct.arrays = arrays  # type: ignore[attr-defined]  # so that they stay mapped

    def call(wanted: np.ndarray, out: np.ndarray) -> np.ndarray:
        if count := len(wanted):
            given = wanted.astype(np.int64, copy=False).tobytes()
            if function(struct, given, count, build.address(out)):
                raise IndexError("An id is beyond its table.")
        return out

    return call
