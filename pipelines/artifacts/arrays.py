"""Safetensors files that are written in blocks and read by memory mapping.

The library's own writer needs every tensor whole in memory, so the header is written here.
"""

import json
import math
import struct
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts.verified import written_checksums

_DTYPES: dict[str, np.dtype] = {
    "F32": np.dtype("<f4"),
    "F16": np.dtype("<f2"),
    "I8": np.dtype("i1"),
    "I32": np.dtype("<i4"),
    "I64": np.dtype("<i8"),
}


@dataclass
class BlockedArray:
    """An array that need not fit in memory."""

    dtype: type | np.dtype
    shape: tuple[int, ...]
    blocks: Iterable[np.ndarray]  # of its rows, in order

    @classmethod
    def of(cls, array: np.ndarray) -> "BlockedArray":
        return cls(array.dtype, array.shape, [array])


def write_arrays(url: str, arrays: Mapping[str, BlockedArray]) -> tuple[int, list[int]]:
    """Returns the file's size and its checksums."""
    names = {dtype: name for name, dtype in _DTYPES.items()}
    # The widest types come first, so that each array starts at a multiple of its own size.
    arrays = dict(sorted(arrays.items(), key=lambda item: -np.dtype(item[1].dtype).itemsize))
    header, end = {}, 0
    for name, array in arrays.items():
        dtype = np.dtype(array.dtype)
        start, end = end, end + math.prod(array.shape) * dtype.itemsize
        header[name] = {"dtype": names[dtype], "shape": array.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-(len(text) + 8) % 64)
    with storage.create(url) as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for array in arrays.values():
            for block in array.blocks:
                file.write(np.ascontiguousarray(block, array.dtype).data)
        return 8 + len(text) + end, written_checksums(file)


def arrays_in(content: np.ndarray) -> dict[str, np.ndarray]:
    """Returns views of the arrays in a file's bytes."""
    start = 8 + struct.unpack("<Q", content[:8].tobytes())[0]
    arrays = {}
    for name, entry in json.loads(content[8:start].tobytes()).items():
        first, last = entry["data_offsets"]
        values = content[start + first : start + last].view(_DTYPES[entry["dtype"]])
        arrays[name] = values.reshape(entry["shape"])
    return arrays
