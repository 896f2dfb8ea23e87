"""Raw files as Arrow columns. Spark's tasks and `predict` both read through here."""

import re
from collections.abc import Iterator, Sequence

import pyarrow as pa

from xdeepfm.configs.schema import CATALOG_FORMAT, Data
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.readers import (
    compression,
    delimited,
    delta,
    delta_log,
    failures,
    foreign,
    jsonl,
    lines,
    orc,
    parquet,
    sparse,
)
from xdeepfm.pipelines.readers.base import Format
from xdeepfm.pipelines.readers.files import File
from xdeepfm.pipelines.readers.records import ColumnRequest, FileSplit, Records

FORMATS: dict[str, Format] = {
    "csv": delimited.Csv(),
    "jsonl": jsonl.JsonLines(),
    "parquet": parquet.Parquet(),
    "orc": orc.Orc(),
    "delta": delta.Delta(),
    "libffm": sparse.Libffm(),
    "libsvm": sparse.Libsvm(),
}
_TABLE_NAME = re.compile(r"\w+(\.(\w+|`[^`]+`))+")
_OTHER_SUFFIXES = (".dat", ".data", ".log", ".tar", ".test", ".tgz", ".txt", ".vw", ".xlsx")


def format_names() -> list[str]:
    return [*FORMATS, CATALOG_FORMAT]


def list_files(patterns: Sequence[str], key: str, format: str) -> list[File]:
    """The files that hold a source's rows, in a fixed order. `key` is for messages."""
    return FORMATS[format].list_files(patterns, key)


def is_delta(url: str) -> bool:
    """Whether a URL is a Delta table's root, or that with `column=value` segments after it."""
    return delta_log.find_table(url) is not None


def table_format(name: str) -> str | None:
    """For a command that is given no format: that of a Delta table, or of a `database.table`."""
    if is_delta(name):
        return "delta"
    has_suffix = compression.codec_of(name) or name.lower().endswith(_OTHER_SUFFIXES)
    like_a_file = format_of(name) or has_suffix or storage.exists(name)
    return CATALOG_FORMAT if _TABLE_NAME.fullmatch(name) and not like_a_file else None


def format_of(url: str) -> str | None:
    """The format that a file's name implies, if any."""
    suffix = compression.plain_name(url).lower().rsplit(".", 1)[-1]
    return next((name for name, format in FORMATS.items() if suffix in format.suffixes), None)


def recognise(url: str, encoding: str) -> str | None:
    """The format that a file's name implies, or else its content, if any."""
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
    """Parts of a file that can be read apart. They depend on the file alone, not on the cluster."""
    return FORMATS[data.format].file_splits(file, data)


def read(
    file_split: FileSplit, data: Data, wanted: ColumnRequest, size: int = 0
) -> Iterator[Records]:
    """A piece's rows, in runs of about `size` bytes or of the format's own choosing."""
    for records in FORMATS[data.format].read(file_split, data, wanted, size):
        for name in wanted.optional - records.columns.keys():
            records.columns[name] = pa.nulls(len(records), pa.string())
        yield records
