"""Finds a file's format and columns, and draws rows from all over it."""

import contextlib
import itertools
import math
from dataclasses import dataclass

import pyarrow as pa

from xdeepfm.configs.errors import UserError, nearest
from xdeepfm.configs.schema import CATALOG_FORMAT, Data
from xdeepfm.pipelines import readers
from xdeepfm.pipelines.readers.files import File, list_files
from xdeepfm.pipelines.readers.records import ColumnRequest, Records, find_column
from xdeepfm.pipelines.readers.structs import SPARK_VECTOR, flattened, is_spark_vector
from xdeepfm.pipelines.sources.raw_rows import is_table

PLACES = 8  # the most files that are sampled, and the most places in each
SAMPLE_BYTES = 2**24
MAX_REJECTED = 0.05  # beyond this share of its rows, a file is being read in the wrong way


@dataclass
class RowSample:
    columns: dict[str, pa.Array]  # the label too
    notes: list[str]  # on the columns that could not be read
    rows: float  # about how many there are in all
    rejected: float = 0  # the share that could not be cut into cells


def draw_sample(pattern: str, data: Data, no_header: bool, format: str | None = None) -> RowSample:
    """Sets in `data` the files, their format and options, and the label as they spell it."""
    data.train = [pattern]
    listed: list[File] = []
    if format != CATALOG_FORMAT:
        listed = _filled_files(pattern, format)
    files = listed[:: max(1, math.ceil(len(listed) / PLACES))]
    if files and not (format or data.separator):
        format = readers.recognise(files[0].url, data.encoding)
    data.format = format or Data().format
    is_delimited = not data.in_catalog and "columns" in readers.FORMATS[data.format].options
    if (no_header or data.separator) and not is_delimited:
        flag = "--no-header" if no_header else "--separator"
        raise UserError(f"{flag} applies only to delimited text, and {pattern} is {data.format}.")
    if data.in_catalog or data.sql:
        if no_header:
            readers.FORMATS[data.format].column_names(files[0].url, data, no_header)
        return _draw_with_spark(pattern, data)

    url = pattern if is_table(data) else files[0].url
    names = readers.FORMATS[data.format].column_names(url, data, no_header)
    _find_label(names, url, data, is_delimited, no_header)
    usable, notes = _usable(names)
    wanted = ColumnRequest(dict.fromkeys(usable, "the first file"), data.label)
    runs = [run for file in files for run in _runs(file, data, wanted, SAMPLE_BYTES // len(files))]
    count, reasons = sum(map(len, runs)), [why for run in runs for why in run.problems.values()]
    if not count:
        raise UserError(f"{pattern} has no rows.")
    if len(reasons) > MAX_REJECTED * count:
        if is_delimited and data.quoted and "data.quoted" in reasons[0]:
            with contextlib.suppress(UserError):
                data.quoted, data.columns = False, None
                return draw_sample(pattern, data, no_header, format)
        raise UserError(
            f"{len(reasons):,} of the {count:,} rows drawn from {pattern} cannot be read. In the "
            f"first, {reasons[0]}."
        )
    columns = {
        name: _concatenate([run.columns[name].filter(run.readable()) for run in runs])
        for name in usable
    }
    estimate = sum(readers.FORMATS[data.format].estimate_rows(file, data) for file in files)
    estimate *= sum(file.size for file in listed) / sum(file.size for file in files)
    rows = count if estimate < 1.2 * count else estimate
    return RowSample(_without_vector_members(columns), notes, rows, len(reasons) / count)


def _filled_files(pattern: str, format: str | None) -> list[File]:
    listed = (
        readers.list_files([pattern], "FILE", format) if format else list_files([pattern], "FILE")
    )
    files = [file for file in listed if file.size]
    if not files:
        raise UserError(f"{pattern} is empty.")
    return files


def _draw_with_spark(pattern: str, data: Data) -> RowSample:
    from xdeepfm.pipelines.sources import tables

    drawn, count = tables.sample(data, SAMPLE_BYTES)
    rows = flattened(drawn)
    _find_label(rows.column_names, "The result of --sql" if data.sql else pattern, data)
    usable, notes = _usable(rows.column_names)
    columns = {name: rows[name].combine_chunks() for name in usable}
    return RowSample(_without_vector_members(columns), notes, count)


def _without_vector_members(columns: dict[str, pa.Array]) -> dict[str, pa.Array]:
    vectors = [name for name, column in columns.items() if is_spark_vector(column.type)]
    members = {f"{name}.{member}" for name in vectors for member in SPARK_VECTOR}
    return {name: column for name, column in columns.items() if name not in members}


def _usable(names: list[str]) -> tuple[list[str], list[str]]:
    """The columns that a config can name, and notes on the others."""
    usable, notes = [], []
    for name in dict.fromkeys(names):
        if not name:
            notes.append(f"{name!r}: it has no name")
        elif names.count(name) > 1:
            notes.append(f"{name!r}: two columns have this name")
        else:
            usable.append(name)
    return usable, notes


def _find_label(
    names: list[str], url: str, data: Data, is_delimited: bool = False, no_header: bool = False
) -> None:
    at = find_column(data.label, names, url)
    if at is None:
        message = f"{url} has no column {data.label!r}. {nearest(data.label, names)}"
        if is_delimited and len(names) == 1:
            message += " It seems to have one column: name its separator with --separator."
        if is_delimited and not no_header:
            message += (
                " If the file has no header, add --no-header and name the label by place, as in c1."
            )
        raise UserError(message)
    data.label = names[at]


def _runs(file: File, data: Data, wanted: ColumnRequest, size: int) -> list[Records]:
    """A file may be sorted by its label, so a large one is sampled in several places."""
    file_splits = readers.FORMATS[data.format].sample_file_splits(file, data, PLACES, size)
    runs: list[Records] = []
    for file_split in file_splits:
        runs += itertools.islice(
            readers.read(file_split, data, wanted, size // len(file_splits)), 1
        )
    return runs


def _concatenate(parts: list[pa.Array]) -> pa.Array:
    """A column's type may differ between files. One is enough to judge it by."""
    fullest = max(
        parts, key=lambda part: (pa.types.is_nested(part.type), len(part) - part.null_count)
    )
    return pa.concat_arrays([_cast_or_null(part, fullest.type) for part in parts])


def _cast_or_null(part: pa.Array, arrow_type: pa.DataType) -> pa.Array:
    if part.type == arrow_type:
        return part
    if pa.types.is_union(arrow_type):  # which has no nulls of its own
        lists = _cast_or_null(part, arrow_type.field(0).type)
        kinds = pa.array([0] * len(part), pa.int8())
        return pa.UnionArray.from_sparse(kinds, [lists, pa.nulls(len(part), pa.string())])
    try:
        return part.cast(arrow_type)
    except pa.ArrowException:
        return pa.nulls(len(part), arrow_type)
