"""Writes and reads a bundle's safetensors files, and the embedding tables in them.

The safetensors library's writer needs each tensor whole in memory, and an embedding table may not
fit. So the files are written here in blocks, and read by memory mapping.
"""

import json
import math
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import IO

import numpy as np

from xdeepfm.configs.errors import UserError
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts.verified import written_checksums

NARROWEST_INT8 = 5  # in a narrower row, the scale takes more bytes than int8 saves over float16
SCALES_SUFFIX = ".scales"
_SAFETENSORS_DTYPES: dict[str, np.dtype] = {
    "F32": np.dtype("<f4"),
    "F16": np.dtype("<f2"),
    "I8": np.dtype("i1"),
    "I32": np.dtype("<i4"),
    "I64": np.dtype("<i8"),
}


# Safetensors files


@dataclass
class BlockedArray:
    """An array that is given in blocks of rows, so that it need not fit in memory."""

    dtype: type | np.dtype
    shape: tuple[int, ...]
    blocks: Iterable[np.ndarray]

    @classmethod
    def of(cls, array: np.ndarray) -> "BlockedArray":
        return cls(array.dtype, array.shape, [array])

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def joined(self) -> np.ndarray:
        whole, start = np.empty(self.shape, self.dtype), 0
        for block in self.blocks:
            whole[start : start + len(block)] = block
            start += len(block)
        return whole


def write_arrays(url: str, arrays: Mapping[str, BlockedArray]) -> tuple[int, list[int]]:
    """Writes a safetensors file, and returns its size and its checksums."""
    with storage.create(url) as file:
        dump_arrays(arrays, file)
        return file.tell(), written_checksums(file)


def dump_arrays(arrays: Mapping[str, BlockedArray], file: IO[bytes]) -> None:
    names = {dtype: name for name, dtype in _SAFETENSORS_DTYPES.items()}
    # The widest types come first, so that each array is aligned to its item size.
    arrays = dict(sorted(arrays.items(), key=lambda item: -np.dtype(item[1].dtype).itemsize))
    header, end = {}, 0
    for name, array in arrays.items():
        dtype = np.dtype(array.dtype)
        start, end = end, end + array.nbytes
        header[name] = {"dtype": names[dtype], "shape": array.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-(len(text) + 8) % 64)
    file.write(struct.pack("<Q", len(text)) + text)
    for array in arrays.values():
        for block in array.blocks:
            file.write(np.ascontiguousarray(block, array.dtype).data)


def arrays_in(content: np.ndarray) -> dict[str, np.ndarray]:
    """Returns views of the arrays in the bytes of a safetensors file."""
    start = 8 + struct.unpack("<Q", content[:8].tobytes())[0]
    arrays = {}
    for name, entry in json.loads(content[8:start].tobytes()).items():
        first, last = entry["data_offsets"]
        values = content[start + first : start + last].view(_SAFETENSORS_DTYPES[entry["dtype"]])
        arrays[name] = values.reshape(entry["shape"])
    return arrays


# Embedding tables


@dataclass(frozen=True)
class StoredTable:
    """One group's embedding tables, concatenated, as float32, float16 or row-wise int8."""

    values: np.ndarray
    scales: np.ndarray | None = None  # for int8: the factor for each row

    @classmethod
    def among(cls, arrays: Mapping[str, np.ndarray], name: str) -> "StoredTable":
        """Returns the group with this name from the arrays of a bundle's tables file."""
        return cls(arrays[name], arrays.get(name + SCALES_SUFFIX))

    @classmethod
    def of(cls, rows: np.ndarray, dtype: str) -> "StoredTable":
        """Quantises float32 rows. Each row is rounded alone, so a table can be given in blocks."""
        stored = stored_dtype(dtype, rows.shape[1])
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

    def arrays(self, name: str) -> dict[str, np.ndarray]:
        """Returns the arrays that store a group with this name, as `among` expects them."""
        scales = {} if self.scales is None else {name + SCALES_SUFFIX: self.scales}
        return {name: self.values} | scales

    def take(self, ids: np.ndarray) -> "StoredTable":
        """Returns a copy of the rows for these ids, as they are stored."""
        scales = None if self.scales is None else self.scales.take(ids)
        return StoredTable(self.values.take(ids, 0), scales)

    def as_float32(self) -> np.ndarray:
        rows = self.values.astype(np.float32, copy=False)
        if self.scales is not None:
            rows *= self.scales[:, None]  # these rows are a copy, since they were int8
        return rows

    def rows(self, ids: np.ndarray) -> np.ndarray:
        """Returns the rows for these ids as float32."""
        return self.take(ids).as_float32()


def table_arrays(
    name: str, shape: tuple[int, int], blocks: Callable[[], Iterator[np.ndarray]], dtype: str
) -> dict[str, BlockedArray]:
    """Returns the arrays that store a group. `blocks` yields float32 rows, and may run twice."""
    stored = stored_dtype(dtype, shape[1])
    values = (StoredTable.of(block, dtype).values for block in blocks())
    arrays = {name: BlockedArray(stored, shape, values)}
    if stored == np.int8:
        scales = (np.asarray(StoredTable.of(block, dtype).scales) for block in blocks())
        arrays[name + SCALES_SUFFIX] = BlockedArray(np.float32, shape[:1], scales)
    return arrays


def stored_dtype(dtype: str, width: int) -> np.dtype:
    return np.dtype("float16" if dtype == "int8" and width < NARROWEST_INT8 else dtype)
