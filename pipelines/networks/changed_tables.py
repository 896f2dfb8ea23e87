"""Reads a chained bundle's table rows with a C kernel, so that a chain adds little latency."""

import ctypes
from collections.abc import Callable

import numpy as np

from xdeepfm.model.native import build
from xdeepfm.pipelines.artifacts.arrays import StoredTable
from xdeepfm.pipelines.artifacts.overlay import PAGE_BITS, ChangedTable

Reader = Callable[[np.ndarray], np.ndarray]  # is given ids, and returns their rows


def table_reader(table: StoredTable | ChangedTable) -> Reader:
    """Returns a function that gives what `table.rows` does."""
    if isinstance(table, StoredTable) or table.offsets.dtype != np.int32:
        return table.rows
    if (library := build.library("overlay")) is None:
        return table.rows
    base, changed = table.base, table.changed
    values = _Kernel(library, table, base.values, changed.values)
    if base.scales is None or changed.scales is None:
        return lambda ids: values(ids).astype(np.float32, copy=False)
    scales = _Kernel(library, table, base.scales, changed.scales)
    return lambda ids: StoredTable(values(ids), scales(ids)).as_float32()


class _Kernel:
    """Takes rows of one of a table's arrays: its values, or its scales."""

    def __init__(
        self, library: ctypes.CDLL, table: ChangedTable, base: np.ndarray, changed: np.ndarray
    ) -> None:
        self._arrays = base, changed, table.pages, table.offsets  # which must stay mapped
        words = [
            *(array.ctypes.data for array in self._arrays),
            table.count,
            len(base),
            base[0].nbytes,
        ]
        self._table = (ctypes.c_long * 8)(*words, PAGE_BITS)  # as `table` in overlay.c
        self._row_shape, self._dtype, self._take = base.shape[1:], base.dtype, library.take
        self._take.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_long, ctypes.c_void_p

    def __call__(self, ids: np.ndarray) -> np.ndarray:
        ids = np.ascontiguousarray(ids, np.int64)
        rows = np.empty((len(ids), *self._row_shape), self._dtype)
        if self._take(self._table, ids.ctypes.data, len(ids), rows.ctypes.data):
            raise IndexError("An id is beyond its table.")
        return rows
