"""A bundle's tables, as float32, float16 or row-wise int8."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from xdeepfm.configs.errors import UserError
from xdeepfm.pipelines.artifacts.arrays import BlockedArray

NARROWEST_INT8 = 5  # in a narrower row, the scale takes more than int8 saves over float16
_SCALES = ".scales"


@dataclass(frozen=True)
class StoredTable:
    """A group's tables, end to end."""

    values: np.ndarray
    scales: np.ndarray | None = None  # of int8: what each row's values are multiplied by

    @classmethod
    def among(cls, arrays: Mapping[str, np.ndarray], name: str) -> "StoredTable":
        return cls(arrays[name], arrays.get(name + _SCALES))

    @classmethod
    def of(cls, rows: np.ndarray, dtype: str) -> "StoredTable":
        """From float32. Each row is rounded on its own, so any block of them will do."""
        stored = _stored_dtype(dtype, rows.shape[1])
        if stored == np.float32:
            return cls(rows)
        largest = np.abs(rows).max(1, initial=0)
        if stored == np.int8:
            scales = largest / np.float32(127)
            steps = rows / np.where(scales > 0, scales, 1)[:, None]
            return cls(np.rint(steps).astype(np.int8), scales)
        if largest.max(initial=0) > np.finfo(np.float16).max:
            raise UserError(
                f"A table has the weight {largest.max():g}, which float16 cannot hold. Set "
                "export.tables=float32."
            )
        return cls(rows.astype(np.float16))

    def rows(self, ids: np.ndarray) -> np.ndarray:
        """As float32."""
        rows = self.values.take(ids, 0).astype(np.float32, copy=False)
        if self.scales is not None:
            rows *= self.scales.take(ids)[:, None]
        return rows


def table_arrays(
    name: str, shape: tuple[int, int], blocks: Callable[[], Iterator[np.ndarray]], dtype: str
) -> dict[str, BlockedArray]:
    """What to write for a group. `blocks` gives its float32 rows, and may be called twice."""
    stored = _stored_dtype(dtype, shape[1])
    values = (StoredTable.of(block, dtype).values for block in blocks())
    arrays = {name: BlockedArray(stored, shape, values)}
    if stored == np.int8:
        scales = (np.asarray(StoredTable.of(block, dtype).scales) for block in blocks())
        arrays[name + _SCALES] = BlockedArray(np.float32, shape[:1], scales)
    return arrays


def _stored_dtype(dtype: str, width: int) -> np.dtype:
    return np.dtype("float16" if dtype == "int8" and width < NARROWEST_INT8 else dtype)
