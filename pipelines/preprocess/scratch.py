"""Files that one step of preprocessing leaves for a later one, in the build's folder.

They lie in the dataset's storage, so they outlast an executor, and they never pass through the JVM.
A file is a compressed stream of records. A record is some named arrays of numbers or strings.
"""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa

from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts import owned
from xdeepfm.pipelines.engine.blobs import buffers_of, strings_of, to_offsets
from xdeepfm.pipelines.storage import ownership, stores

# `values` has a file for each range of keys, and the others one for each input partition.
Content = Literal["rows", "places", "entries", "offered", "values"]
Record = dict[str, np.ndarray]
Write = Callable[[Mapping[str, np.ndarray]], None]
_FOLDER, _CODEC, _HEADER_SIZE_BYTES = "scratch", "zstd", 4
_NARROW_INTEGERS = [np.iinfo(each) for each in (np.int8, np.uint8, np.int16, np.uint16, np.int32)]


@dataclass
class Scratch:
    build: str
    peak_bytes: int = 0  # known only on the driver

    @contextlib.contextmanager
    def writer(self, content: Content, number: int) -> Iterator[Write]:
        """Yields a function that appends a record of flat arrays to a file."""
        with (
            storage.create(self._url(content, number)) as file,
            pa.CompressedOutputStream(file, _CODEC) as stream,
        ):

            def write(record: Mapping[str, np.ndarray]) -> None:
                stored = [
                    np.ascontiguousarray(in_smallest_type(array)) for array in record.values()
                ]
                columns = [
                    (name, given.dtype.str, own.dtype.str, own.nbytes)
                    for (name, given), own in zip(record.items(), stored, strict=True)
                ]
                header = json.dumps(columns).encode()
                stream.write(len(header).to_bytes(_HEADER_SIZE_BYTES) + header)
                for array in stored:
                    stream.write(array)

            yield write

    def read(self, content: Content, number: int) -> Iterator[Record]:
        url = self._url(content, number)
        try:
            with storage.open_file(url) as file, pa.CompressedInputStream(file, _CODEC) as stream:
                while header_size := stream.read(_HEADER_SIZE_BYTES):
                    columns = json.loads(stream.read(int.from_bytes(header_size)))
                    yield {
                        name: np.frombuffer(stream.read_buffer(size), own).astype(given, copy=False)
                        for name, given, own, size in columns
                    }
        except FileNotFoundError:
            raise storage.DamagedError(
                f"{url}, which this job wrote, is gone. Run the `preprocess` stage again."
            ) from None

    def remove(self, content: Content | None = None) -> None:
        """Removes the files of one content, or all, once not even a repeated task needs them."""
        folder = storage.join(self.build, _FOLDER)
        listed = storage.entries(*stores.locate(folder), folder)
        self.peak_bytes = max(self.peak_bytes, sum(entry["size"] for _, entry in listed))
        prefix = f"{_FOLDER}/{content or ''}"
        ownership.remove(self.build, owned.SCRATCH, lambda path: not path.startswith(prefix))

    def _url(self, content: Content, number: int) -> str:
        return storage.join(self.build, _FOLDER, f"{content}-{number:05}.zst")


def in_smallest_type(numbers: np.ndarray) -> np.ndarray:
    """Returns the same numbers in the smallest type that holds them exactly."""
    if numbers.dtype == np.float64:
        with np.errstate(over="ignore"):
            singles = numbers.astype(np.float32)
        return singles if ((singles == numbers) | np.isnan(singles)).all() else numbers
    if numbers.dtype.kind == "i" and numbers.itemsize > 1 and len(numbers):
        least, most = int(numbers.min()), int(numbers.max())
        for limits in _NARROW_INTEGERS:
            if limits.min <= least and most <= limits.max:
                return numbers.astype(limits.dtype, copy=False)
    return numbers


def to_record(batch: pa.RecordBatch) -> Record:
    """Converts columns of numbers, truths and strings, none of which has nulls."""
    record = {}
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        if pa.types.is_string(column.type):
            (record[f"{name}:lengths"], _), (content, offsets) = buffers_of(column)
            assert offsets is not None
            record[name] = content[offsets[0] : offsets[-1]]
        else:
            record[name] = column.to_numpy(zero_copy_only=False)
    return record


def to_batch(record: Record) -> pa.RecordBatch:
    columns = {}
    for name, values in record.items():
        if (lengths := record.get(f"{name}:lengths")) is not None:
            columns[name] = strings_of(to_offsets(lengths), values)
        elif not name.endswith(":lengths"):
            columns[name] = values
    return pa.record_batch(columns)
