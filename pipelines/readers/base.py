"""What a source format declares. Each has a subclass in its own file, and a line in `FORMATS`."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace

import pyarrow as pa

from xdeepfm.configs.schema import Data
from xdeepfm.pipelines.readers import compression, files, lines
from xdeepfm.pipelines.readers.files import File
from xdeepfm.pipelines.readers.folders import folder_columns
from xdeepfm.pipelines.readers.records import ColumnRequest, FileSplit, Records, simplify

USUAL_COMPRESSION = 4  # of text


class Format(ABC):
    suffixes: tuple[str, ...] = ()
    # Those of the `data` keys separator, columns, quoted, decimal and encoding that apply.
    options: frozenset[str] = frozenset()
    unit = "row"  # what `Records.lines` counts, for messages
    is_table = False  # whether rows have no lasting order or pieces, so that they are staged
    # How `init` recognises a file that has none of the suffixes:
    magic: bytes | None = None  # by its first bytes,
    first_line: str | None = None  # or by a regular expression for the start of its text

    def list_files(self, patterns: Sequence[str], key: str) -> list[File]:
        """The files that hold the rows, in a fixed order. `key` is for messages."""
        return files.list_files(patterns, key)

    @abstractmethod
    def file_splits(self, file: File, data: Data) -> list[FileSplit]:
        """Parts of a file that can be read apart."""

    @abstractmethod
    def read(
        self, file_split: FileSplit, data: Data, wanted: ColumnRequest, size: int
    ) -> Iterator[Records]:
        """A piece's rows, in runs of about `size` bytes, or of the format's choosing if it is 0."""

    @abstractmethod
    def column_names(self, url: str, data: Data, no_header: bool) -> list[str]:
        """The columns that `init` considers. Sets in `data` any options found on the way."""

    def estimate_rows(self, file: File, data: Data) -> float:
        """For `init`, which needs only their order of magnitude."""
        return 0

    def sample_file_splits(self, file: File, data: Data, count: int, size: int) -> list[FileSplit]:
        """Up to `count` pieces from all over a file, of which `init` reads `size` bytes in all."""
        file_splits = self.file_splits(file, data)
        return file_splits[:: -(-len(file_splits) // count)]

    def list_kind(self, name: str) -> str:
        """The kind of feature that `init` makes of a column of lists, unless it sees a bag."""
        return "multi"


class TextFormat(Format):
    """Rows are lines, so a file can be cut at any byte."""

    options = frozenset({"encoding"})
    unit = "line"

    def file_splits(self, file: File, data: Data) -> list[FileSplit]:
        return lines.split_by_bytes(file, data.encoding)

    @abstractmethod
    def read_text(
        self, file_split: FileSplit, data: Data, wanted: ColumnRequest, size: int
    ) -> Iterator[Records]:
        """As `read`, with only what the file itself holds."""

    @abstractmethod
    def names_in_text(self, url: str, data: Data, no_header: bool) -> list[str]:
        """As `column_names`, with only what the file itself holds."""

    def read(
        self, file_split: FileSplit, data: Data, wanted: ColumnRequest, size: int
    ) -> Iterator[Records]:
        """A `name=value` folder gives the value that a row lacks."""
        folders = {simplify(name): value for name, value in folder_columns(file_split.url).items()}
        given = {name for name in wanted.required if simplify(name) in folders}
        own = replace(wanted, optional=wanted.optional | given)
        for records in self.read_text(file_split, data, own, size):
            for name in given:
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
        size = file.size * (USUAL_COMPRESSION if compression.codec_of(file.url) else 1)
        return size * len(head) / (sum(map(len, head)) + len(head) + 1)

    def sample_file_splits(self, file: File, data: Data, count: int, size: int) -> list[FileSplit]:
        if file.size <= size or not lines.can_seek(file.url, data.encoding):
            return [FileSplit(file.url)]
        each = size // count
        starts = [(file.size - each) * place // (count - 1) for place in range(count)]
        return [FileSplit(file.url, start, start + each) for start in starts]
