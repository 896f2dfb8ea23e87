"""The base classes of the input formats. Each format is a subclass with an entry in `FORMATS`."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace

import pyarrow as pa

from xdeepfm.configs.schema import Data
from xdeepfm.pipelines.readers import files, lines
from xdeepfm.pipelines.readers.records import (
    ColumnRequest,
    FileSplit,
    Records,
    folder_columns,
    simplify,
)
from xdeepfm.pipelines.storage import File

TYPICAL_COMPRESSION_RATIO = 4  # for text


class Format(ABC):
    suffixes: tuple[str, ...] = ()
    # Which of the `data` keys separator, columns, quoted, decimal and encoding the format uses.
    options: frozenset[str] = frozenset()
    unit = "row"  # what `Records.lines` counts, for messages
    is_table = False  # a table's rows have no stable order or splits, so they are staged
    # How `init` recognises a file that has none of the suffixes:
    magic: bytes | None = None  # by its first bytes,
    first_line: str | None = None  # or by a regular expression for the start of its text

    def list_files(self, patterns: Sequence[str], key: str) -> list[File]:
        """Returns the files that hold the rows, in a fixed order. `key` is for messages."""
        return files.list_files(patterns, key)

    @abstractmethod
    def file_splits(self, file: File, data: Data) -> list[FileSplit]:
        """Returns parts of a file that can be read in parallel."""

    @abstractmethod
    def read(
        self, file_split: FileSplit, data: Data, wanted: ColumnRequest, size: int
    ) -> Iterator[Records]:
        """Yields a split's rows in batches of about `size` bytes; 0 is the format's default."""

    @abstractmethod
    def column_names(self, url: str, data: Data, no_header: bool) -> list[str]:
        """Returns the file's column names, and sets in `data` any options that it detects."""

    def estimate_rows(self, file: File, data: Data) -> float:
        """Returns the number of rows to within an order of magnitude, for `init`."""
        return 0

    def sample_file_splits(self, file: File, data: Data, count: int, size: int) -> list[FileSplit]:
        """Returns up to `count` splits from all over a file, for a sample of `size` bytes."""
        file_splits = self.file_splits(file, data)
        return file_splits[:: -(-len(file_splits) // count)]

    def list_kind(self, name: str) -> str:
        """Returns the feature kind that `init` gives a list column, unless it finds a bag."""
        return "multi"


class TextFormat(Format):
    """A format whose rows are lines, so that a file can be split at any byte."""

    options = frozenset({"encoding"})
    unit = "line"

    def file_splits(self, file: File, data: Data) -> list[FileSplit]:
        return lines.split_by_bytes(file, data.encoding)

    @abstractmethod
    def read_text(
        self, file_split: FileSplit, data: Data, wanted: ColumnRequest, size: int
    ) -> Iterator[Records]:
        """Yields rows as `read` does, without the columns that `name=value` folders add."""

    @abstractmethod
    def names_in_text(self, url: str, data: Data, no_header: bool) -> list[str]:
        """Returns names as `column_names` does, without those of `name=value` folders."""

    def read(
        self, file_split: FileSplit, data: Data, wanted: ColumnRequest, size: int
    ) -> Iterator[Records]:
        """Yields the rows, and fills in from a `name=value` folder any value that a row lacks."""
        folders = {simplify(name): value for name, value in folder_columns(file_split.url).items()}
        from_folders = {name for name in wanted.required if simplify(name) in folders}
        in_file = replace(wanted, optional=wanted.optional | from_folders)
        for records in self.read_text(file_split, data, in_file, size):
            for name in from_folders:
                cells = records.columns.get(name, pa.nulls(len(records), pa.string()))
                if pa.types.is_string(cells.type):
                    value = pa.scalar(folders[simplify(name)], pa.string())
                    records.columns[name] = cells.fill_null(value)
            yield records

    def column_names(self, url: str, data: Data, no_header: bool) -> list[str]:
        names = self.names_in_text(url, data, no_header)
        return [*names, *folder_columns(url, names)]

    def estimate_rows(self, file: File, data: Data) -> float:
        head = lines.head(file.url, data.encoding)
        size = file.size * (TYPICAL_COMPRESSION_RATIO if lines.codec_of(file.url) else 1)
        return size * len(head) / (sum(map(len, head)) + len(head) + 1)

    def sample_file_splits(self, file: File, data: Data, count: int, size: int) -> list[FileSplit]:
        if file.size <= size or not lines.is_splittable(file.url, data.encoding):
            return [FileSplit(file.url)]
        split_bytes = size // count
        starts = [(file.size - split_bytes) * place // (count - 1) for place in range(count)]
        return [FileSplit(file.url, start, start + split_bytes) for start in starts]
