"""What Parquet, ORC and Delta share: typed columns, `struct.member` and `name=value` folders."""

import contextlib
import io
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager
from typing import IO

import numpy as np
import pyarrow as pa

from xdeepfm.configs.schema import Data
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.readers import failures, lines
from xdeepfm.pipelines.readers.base import Format
from xdeepfm.pipelines.readers.files import File
from xdeepfm.pipelines.readers.records import ColumnRequest, FileSplit, Records, find_columns
from xdeepfm.pipelines.readers.runs import in_runs
from xdeepfm.pipelines.readers.structs import flat_names, flattened

SMALL_FILE = 2**22  # bytes that are fetched in one request, and not in one for each column


class OpenFileSplit(ABC):
    """A piece of a file that is open."""

    schema: pa.Schema
    sections: int  # the whole file's row groups or stripes
    folders: dict[str, str | None]  # the columns that only the file's path gives

    @abstractmethod
    def count_rows(self) -> int:
        """Without reading any column."""

    @abstractmethod
    def batches(self, names: Collection[str], size: int) -> Iterator[pa.RecordBatch]:
        """At least the named columns and `struct.member`s, in runs of about `size` bytes."""

    def with_folders(self, names: Collection[str], size: int) -> Iterator[pa.RecordBatch]:
        """As `batches`, where `names` may also be those of `folders`."""

        def extend(batch: pa.RecordBatch) -> pa.RecordBatch:
            for name, value in self.folders.items():
                if name in names:
                    constant = pa.scalar(value, pa.string())
                    batch = batch.append_column(name, pa.repeat(constant, len(batch)))
            return batch

        stored = [name for name in names if name not in self.folders]
        return in_runs(map(extend, self.batches(stored, size)), size)


class Columnar(Format):
    @abstractmethod
    def open(
        self, file_split: FileSplit, microseconds: bool = False
    ) -> AbstractContextManager[OpenFileSplit]:
        """`microseconds` asks for that unit where a file leaves its timestamps' unit open."""

    def file_splits(self, file: File, data: Data) -> list[FileSplit]:
        if file.size <= lines.FILE_SPLIT_BYTES:
            return [FileSplit(file.url)]
        with self.open(FileSplit(file.url)) as opened:
            sections = opened.sections
        count = min(sections, -(-file.size // lines.FILE_SPLIT_BYTES))
        return [
            FileSplit(file.url, sections * i // count, sections * (i + 1) // count)
            for i in range(count)
        ]

    def read(
        self, file_split: FileSplit, data: Data, wanted: ColumnRequest, size: int
    ) -> Iterator[Records]:
        with self.open(file_split) as opened:
            present = [*flat_names(opened.schema), *opened.folders]
            found = find_columns(wanted, present, file_split.url)
            names = {name: present[at] for name, at in found.items()}
            for batch in opened.with_folders(set(names.values()), size or lines.FILE_SPLIT_BYTES):
                flat = flattened(batch)
                arrays = dict(zip(flat.column_names, flat.columns, strict=True))
                columns = {name: arrays[stored].chunk(0) for name, stored in names.items()}
                yield Records(columns, np.arange(len(batch)), len(batch))

    def column_names(self, url: str, data: Data, no_header: bool = False) -> list[str]:
        with self.open(FileSplit(url)) as opened:
            return [*flat_names(opened.schema), *opened.folders]

    def estimate_rows(self, file: File, data: Data) -> float:
        with self.open(self.file_splits(file, data)[0]) as opened:
            return opened.count_rows() * len(self.file_splits(file, data))


def fields_holding(names: Collection[str], schema: pa.Schema) -> list[pa.Field]:
    """The columns that are named, or that have a `struct.member` that is."""
    named = set(names)
    return [field for field in schema if named.intersection([field.name, *flat_names([field])])]


class _Watched(io.RawIOBase):
    """Keeps a read's failure, which Arrow's readers may reword as if the file were damaged."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self.failure: Exception | None = None

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        return self.file.seek(offset, whence)

    def tell(self) -> int:
        return self.file.tell()

    def read(self, size: int = -1) -> bytes:
        try:
            return self.file.read(size)
        except Exception as error:
            self.failure = error
            raise


@contextlib.contextmanager
def open_source(url: str, format_name: str) -> Iterator[pa.NativeFile]:
    """A file for one of Arrow's readers, whose errors are explained."""
    damage = (pa.ArrowInvalid, pa.ArrowNotImplementedError, UnicodeError)
    with failures.reading(f"{url} as {format_name}", *damage), storage.open_ranges(url) as file:
        file.seek(0, io.SEEK_END)
        size = file.tell()
        file.seek(0)
        if size <= SMALL_FILE:
            yield pa.BufferReader(file.read(size))
            return
        watched = _Watched(file)
        try:
            yield pa.PythonFile(watched, "r")
        except Exception as error:
            raise watched.failure or error from None
