"""Reads input files as Arrow columns. Preprocessing and scoring both read through this package."""

import re
from collections.abc import Iterator, Sequence

import pyarrow as pa

from xdeepfm.configs.schema import CATALOG_FORMAT, Data
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.readers import (
    columnar,
    delimited,
    delta,
    failures,
    foreign,
    jsonl,
    lines,
    sparse,
)
from xdeepfm.pipelines.readers.base import Format
from xdeepfm.pipelines.readers.records import ColumnRequest, FileSplit, Records
from xdeepfm.pipelines.storage import File

FORMATS: dict[str, Format] = {
    "csv": delimited.Csv(),
    "jsonl": jsonl.JsonLines(),
    "parquet": columnar.Parquet(),
    "orc": columnar.Orc(),
    "delta": delta.Delta(),
    "libffm": sparse.Libffm(),
    "libsvm": sparse.Libsvm(),
}
_TABLE_NAME = re.compile(r"\w+(\.(\w+|`[^`]+`))+")
_OTHER_FILE_SUFFIXES = (".dat", ".data", ".log", ".tar", ".test", ".tgz", ".txt", ".vw", ".xlsx")


def format_names() -> list[str]:
    return [*FORMATS, CATALOG_FORMAT]


def list_files(patterns: Sequence[str], key: str, format: str) -> list[File]:
    """Returns the files that hold a source's rows, in a fixed order. `key` is for messages."""
    return FORMATS[format].list_files(patterns, key)


def is_delta(url: str) -> bool:
    """Returns whether a URL names a Delta table, or one of its `column=value` partitions."""
    return delta.find_table(url) is not None


def table_format(name: str) -> str | None:
    """Returns the format of a Delta table or a `database.table` name, and None for files."""
    if is_delta(name):
        return "delta"
    has_suffix = lines.codec_of(name) or name.lower().endswith(_OTHER_FILE_SUFFIXES)
    looks_like_a_file = format_of(name) or has_suffix or storage.exists(name)
    return CATALOG_FORMAT if _TABLE_NAME.fullmatch(name) and not looks_like_a_file else None


def format_of(url: str) -> str | None:
    """Returns the format that a file's suffix implies, if any."""
    suffix = lines.without_codec_suffix(url).lower().rsplit(".", 1)[-1]
    return next((name for name, format in FORMATS.items() if suffix in format.suffixes), None)


def recognise(url: str, encoding: str) -> str | None:
    """Returns the format that a file's suffix or else its content implies, if any."""
    if name := format_of(url):
        return name
    with failures.reading(url), storage.open_file(url) as file:
        start = file.read(64)
    for name, format in FORMATS.items():
        if format.magic and start.startswith(format.magic):
            return name
    head = lines.head(url, encoding)
    foreign.refuse_other_text(url, head)
    first = next((line.strip() for line in head if line.strip()), "")
    for name, format in FORMATS.items():
        if format.first_line and re.match(format.first_line, first):
            return name
    return None


def file_splits(file: File, data: Data) -> list[FileSplit]:
    """Returns parts of a file that can be read in parallel. They do not depend on the cluster."""
    return FORMATS[data.format].file_splits(file, data)


def read(
    file_split: FileSplit, data: Data, wanted: ColumnRequest, size: int = 0
) -> Iterator[Records]:
    """Yields a split's rows in batches of about `size` bytes, or of the format's default size."""
    for records in FORMATS[data.format].read(file_split, data, wanted, size):
        for name in wanted.optional - records.columns.keys():
            records.columns[name] = pa.nulls(len(records), pa.string())
        yield records
