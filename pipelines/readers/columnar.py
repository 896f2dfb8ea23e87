"""Reads Parquet and ORC files, including nested columns and `name=value` partition folders."""

import contextlib
import io
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.orc
import pyarrow.parquet as pq

from xdeepfm.configs.errors import JobError
from xdeepfm.configs.schema import Data
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.readers import failures, lines
from xdeepfm.pipelines.readers.arrow_types import flat_names, flattened, without_dictionaries
from xdeepfm.pipelines.readers.base import Format
from xdeepfm.pipelines.readers.records import (
    MAX_BATCH_ROWS,
    ColumnRequest,
    FileSplit,
    Records,
    find_columns,
    folder_columns,
    rebatch,
)
from xdeepfm.pipelines.storage import File

SMALL_FILE = 2**22  # a file of up to this many bytes is fetched in one request
PARQUET_BUFFER = 2**20  # bytes of each column that are fetched at a time
# A file does not say how large its rows are once decoded, so few rows are decoded at a time.
PARQUET_FIRST_ROWS, PARQUET_MAX_ROWS, ORC_ROWS = 32, 1024, 512
ORC_MIN_PYARROW = 27  # earlier versions decode a whole stripe at once


class SplitReader(ABC):
    """Reads one split of an open file. A section is a Parquet row group or an ORC stripe."""

    def __init__(self, file_split: FileSplit, schema: pa.Schema, section_count: int) -> None:
        self.schema, self.section_count = schema, section_count
        self.sections = range(file_split.start, file_split.stop or section_count)
        self.folders = folder_columns(file_split.url, [*schema.names, *flat_names(schema)])

    @abstractmethod
    def count_rows(self) -> int:
        """Counts the split's rows without reading any column."""

    @abstractmethod
    def stored_batches(self, names: Collection[str], size: int) -> Iterator[pa.RecordBatch]:
        """Yields at least the named columns and struct members, about `size` bytes at a time."""

    def batches(self, names: Collection[str], size: int) -> Iterator[pa.RecordBatch]:
        """Works like `stored_batches`, but `names` may also include partition folders."""

        def with_folders(batch: pa.RecordBatch) -> pa.RecordBatch:
            for name, value in self.folders.items():
                if name in names:
                    constant = pa.scalar(value, pa.string())
                    batch = batch.append_column(name, pa.repeat(constant, len(batch)))
            return batch

        stored = [name for name in names if name not in self.folders]
        return rebatch(map(with_folders, self.stored_batches(stored, size)), size)

    def column_names(self) -> list[str]:
        return [*flat_names(self.schema), *self.folders]


class Columnar(Format):
    """A format whose files store typed columns."""

    @abstractmethod
    def open(
        self, file_split: FileSplit, microseconds: bool = False
    ) -> AbstractContextManager[SplitReader]:
        """Opens a split. `microseconds` sets the unit of timestamps that are stored with none."""

    def file_splits(self, file: File, data: Data) -> list[FileSplit]:
        if file.size <= lines.FILE_SPLIT_BYTES:
            return [FileSplit(file.url)]
        with self.open(FileSplit(file.url)) as reader:
            sections = reader.section_count
        count = min(sections, -(-file.size // lines.FILE_SPLIT_BYTES))
        return [
            FileSplit(file.url, sections * i // count, sections * (i + 1) // count)
            for i in range(count)
        ]

    def read(
        self, file_split: FileSplit, data: Data, wanted: ColumnRequest, size: int
    ) -> Iterator[Records]:
        with self.open(file_split) as reader:
            present = reader.column_names()
            found = find_columns(wanted, present, file_split.url)
            names = {name: present[at] for name, at in found.items()}
            for batch in reader.batches(set(names.values()), size or lines.FILE_SPLIT_BYTES):
                flat = flattened(batch)
                arrays = dict(zip(flat.column_names, flat.columns, strict=True))
                columns = {name: arrays[stored].chunk(0) for name, stored in names.items()}
                yield Records(columns, np.arange(len(batch)), len(batch))

    def column_names(self, url: str, data: Data, no_header: bool = False) -> list[str]:
        with self.open(FileSplit(url)) as reader:
            return reader.column_names()

    def estimate_rows(self, file: File, data: Data) -> float:
        file_splits = self.file_splits(file, data)
        with self.open(file_splits[0]) as reader:
            return reader.count_rows() * len(file_splits)


class Parquet(Columnar):
    suffixes = ("parquet",)
    magic = b"PAR1"

    @contextlib.contextmanager
    def open(self, file_split: FileSplit, microseconds: bool = False) -> Iterator[SplitReader]:
        if type(file_split) is not FileSplit:
            raise TypeError(f"{file_split.url} is part of a table, and must be read in its format.")
        with open_parquet(file_split.url, microseconds) as file:
            yield ParquetReader(file, file_split)


class ParquetReader(SplitReader):
    def __init__(self, file: pq.ParquetFile, file_split: FileSplit) -> None:
        super().__init__(file_split, file.schema_arrow, file.num_row_groups)
        self.file = file

    def count_rows(self) -> int:
        return self._rows_in(self.sections)

    def first_row(self) -> int:
        return self._rows_in(range(self.sections.start))

    def stored_batches(self, names: Collection[str], size: int) -> Iterator[pa.RecordBatch]:
        return rebatch(self._decode(sorted(names), size), size)

    def _rows_in(self, groups: range) -> int:
        return sum(self.file.metadata.row_group(group).num_rows for group in groups)

    def _decode(self, names: list[str], size: int) -> Iterator[pa.RecordBatch]:
        """Yields small batches, choosing each one's length from the size of the rows before it."""
        if not self.sections:
            return
        decoded = None
        for batch in self.file.iter_batches(
            PARQUET_FIRST_ROWS, self.sections, names, use_threads=False
        ):
            if decoded is None:
                decoded = pa.schema(without_dictionaries(pa.struct(batch.schema)))
                has_dictionaries = decoded != batch.schema
            if has_dictionaries:
                batch = batch.cast(decoded)
            fitting = len(batch) * size // (4 * batch.get_total_buffer_size() + 1)
            self.file.reader.set_batch_size(min(max(fitting, 1), PARQUET_MAX_ROWS))
            yield batch


class Orc(Columnar):
    suffixes = ("orc",)
    magic = b"ORC"

    @contextlib.contextmanager
    def open(self, file_split: FileSplit, microseconds: bool = False) -> Iterator[SplitReader]:
        if pa.cpp_version_info.major < ORC_MIN_PYARROW:
            raise JobError(
                f"Reading ORC needs pyarrow {ORC_MIN_PYARROW} or later, "
                f"and this is {pa.__version__}."
            )
        with _open_for_arrow(file_split.url, "ORC") as source:
            yield OrcReader(pyarrow.orc.ORCFile(source), file_split)


class OrcReader(SplitReader):
    def __init__(self, file: pyarrow.orc.ORCFile, file_split: FileSplit) -> None:
        super().__init__(file_split, file.schema, file.nstripes)
        self.file = file

    def count_rows(self) -> int:
        if len(self.sections) == self.section_count:
            return self.file.nrows
        return sum(map(len, self.file.iter_batches(MAX_BATCH_ROWS, self.sections, columns=[])))

    def stored_batches(self, names: Collection[str], size: int) -> Iterator[pa.RecordBatch]:
        columns = [field.name for field in fields_holding(names, self.schema)]
        return rebatch(self.file.iter_batches(ORC_ROWS, self.sections, columns), size)


def fields_holding(names: Collection[str], schema: pa.Schema) -> list[pa.Field]:
    """Returns the top-level fields that are named, or that contain a named `struct.member`."""
    named = set(names)
    return [field for field in schema if named.intersection([field.name, *flat_names([field])])]


@contextlib.contextmanager
def open_parquet(url: str, microseconds: bool = False) -> Iterator[pq.ParquetFile]:
    """Opens a file. Spark's INT96 timestamps need `microseconds` for years after 2262."""
    with _open_for_arrow(url, "Parquet") as source:
        yield pq.ParquetFile(
            source,
            buffer_size=PARQUET_BUFFER,
            pre_buffer=False,  # pre-buffering would hold whole row groups in memory
            coerce_int96_timestamp_unit="us" if microseconds else None,
        )


@contextlib.contextmanager
def _open_for_arrow(url: str, format_name: str) -> Iterator[pa.NativeFile]:
    """Opens a file for one of Arrow's readers, and turns that reader's errors into ours."""
    damage = (pa.ArrowInvalid, pa.ArrowNotImplementedError, UnicodeError)
    with failures.reading(f"{url} as {format_name}", *damage), storage.open_ranges(url) as file:
        file.seek(0, io.SEEK_END)
        size = file.tell()
        file.seek(0)
        if size <= SMALL_FILE:
            yield pa.BufferReader(file.read(size))
            return
        recorder = _FailureRecorder(file)
        try:
            yield pa.PythonFile(recorder, "r")
        except Exception as error:
            raise recorder.failure or error from None


class _FailureRecorder(io.RawIOBase):
    """Remembers why a read failed, because Arrow may report that as a damaged file."""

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
