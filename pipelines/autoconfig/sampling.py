"""Detects the input's format, columns and label, and draws a sample of rows from all over it.

The functions here record what they detect in the `Data` section that they are given.
"""

import contextlib
import itertools
import math
import re
from collections import Counter
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from xdeepfm.configs.errors import UserError, nearest
from xdeepfm.configs.schema import CATALOG_FORMAT, Data
from xdeepfm.pipelines import readers
from xdeepfm.pipelines.autoconfig.profiles import new_context
from xdeepfm.pipelines.features.cells import single, to_text
from xdeepfm.pipelines.features.classes import ClassCounts
from xdeepfm.pipelines.features.labels import canonical, check_binary, to_labels
from xdeepfm.pipelines.readers.arrow_types import SPARK_VECTOR, flattened, is_spark_vector
from xdeepfm.pipelines.readers.files import list_files
from xdeepfm.pipelines.readers.records import ColumnRequest, Records, find_column, simplify
from xdeepfm.pipelines.readers.text_types import NOT_AVAILABLE
from xdeepfm.pipelines.sources.raw_rows import is_table
from xdeepfm.pipelines.storage import File

SAMPLE_BYTES = 2**24
MAX_SAMPLED_FILES = 8
HEADER_TEST_ROWS = 200
MAX_SPLITS_PER_FILE = 8
MAX_REJECTED = 0.05  # if more of its rows are rejected, a file is being read with wrong options


@dataclass
class RowSample:
    columns: dict[str, pa.Array]  # including the label
    notes: list[str]  # why each other column is unusable
    total_rows: float  # an estimate for the whole input
    rejected_share: float = 0  # of the drawn rows, those that could not be split into cells
    first_problem: str = ""  # why the first of them could not
    names: list[str] = field(default_factory=list)  # of all the columns, usable or not
    sampled_share: float = 1


def draw_sample(pattern: str, data: Data, no_header: bool, format: str | None = None) -> RowSample:
    """Returns a sample. Sets `data`'s files, format and options, and the label's exact spelling.

    A side table's `data.label` is a name by which its header can be found, or else empty.
    """
    data.train = [pattern]
    all_files = [] if format == CATALOG_FORMAT else _non_empty_files(pattern, format)
    files = all_files[:: max(1, math.ceil(len(all_files) / MAX_SAMPLED_FILES))]
    if files and not (format or data.separator):
        format = readers.recognise(files[0].url, data.encoding)
    data.format = format or Data().format
    is_delimited = not data.in_catalog and "columns" in readers.FORMATS[data.format].options
    if (no_header or data.separator) and not is_delimited:
        flag = "--no-header" if no_header else "--separator"
        raise UserError(f"{flag} applies only to delimited text, and {pattern} is {data.format}.")
    no_header = no_header and not data.columns
    if data.in_catalog or data.sql:
        if no_header:  # this call sets `data.columns`
            readers.FORMATS[data.format].column_names(files[0].url, data, no_header)
        return _draw_with_spark(pattern, data)

    reader = readers.FORMATS[data.format]
    url = pattern if is_table(data) else files[0].url
    names = reader.column_names(url, data, no_header)
    data.label = data.label and find_label(data.label, names, url, is_delimited, no_header)
    usable, notes = _usable_columns(names)
    request = ColumnRequest(dict.fromkeys(usable, "the first file"), data.label)
    bytes_per_file = SAMPLE_BYTES // len(files)
    batches = [
        batch for file in files for batch in _sample_file(file, data, request, bytes_per_file)
    ]
    drawn = sum(map(len, batches))
    reasons = [reason for batch in batches for reason in batch.problems.values()]
    if not drawn:
        raise UserError(f"{pattern} has no rows.")
    if len(reasons) > MAX_REJECTED * drawn:
        if is_delimited and data.quoted and "data.quoted" in reasons[0]:
            with contextlib.suppress(UserError):  # the quotes may be ordinary characters
                data.quoted = False
                return draw_sample(pattern, data, no_header, format)
        raise UserError(
            f"{len(reasons):,} of the {drawn:,} rows drawn from {pattern} cannot be read. In the "
            f"first, {reasons[0]}."
        )
    columns = {
        name: concatenate([batch.columns[name].filter(batch.readable()) for batch in batches])
        for name in usable
    }
    estimate = sum(reader.estimate_rows(file, data) for file in files)
    estimate *= sum(file.size for file in all_files) / sum(file.size for file in files)
    total_rows = drawn if estimate < 1.2 * drawn else estimate
    sample = RowSample(_without_vector_members(columns), notes, total_rows, names=names)
    sample.rejected_share, sample.first_problem = len(reasons) / drawn, "".join(reasons[:1])
    sample.sampled_share = (drawn - len(reasons)) / total_rows
    return sample


def draw_table_sample(url: str, source: Data, format: str | None, known: set[str]) -> RowSample:
    """Samples a side table as `draw_sample` does, and finds out whether it has a header.

    `known` are column names that show a line to be the header, in their simplified spelling.
    """
    source.label = ""
    if not format:
        format = readers.recognise(_non_empty_files(url, None)[0].url, source.encoding) or "csv"
    if format != "csv" or source.columns:
        return draw_sample(url, source, False, format)
    probe = replace(source, sql=None)
    cells = draw_sample(url, probe, True, format).columns
    top = [cells[name][:HEADER_TEST_ROWS].fill_null("").to_pylist() for name in probe.columns or []]
    name = _name_in_header([[cell.strip() for cell in column] for column in top], known)
    source.label, source.separator = name or "", probe.separator
    return draw_sample(url, source, not name, format)


def _name_in_header(columns: list[list[str]], known: set[str]) -> str | None:
    """Returns a name from the first full row if that row is a header, and otherwise None.

    A header has a known name, or a word above a column of numbers or of ids with digits. A row of
    data has a number, or a value that comes again.
    """
    filled = [sum(map(bool, row)) for row in zip(*columns, strict=True)]
    start = next((at for at, count in enumerate(filled) if count > len(columns) / 2), 0)
    tops = [(each[start], list(filter(None, each[start + 1 :]))) for each in columns if each[start]]
    names = [top for top, _ in tops]
    if found := [name for name in names if simplify(name) in known]:
        return found[0]
    for pattern in (r"^[-+]?[\d.,]+$", r"\d"):
        for top, below in tops:
            matching = sum(bool(re.search(pattern, cell)) for cell in below)
            if matching > 0.9 * len(below) and not re.search(pattern, top) and top not in below:
                return top
    is_data = any(top in below or top[-1].isdigit() for top, below in tops)
    return None if is_data or not names else names[0]


def choose_positive_class(
    column: pa.Array, data: Data, advice: str = "--positive VALUE or --threshold X"
) -> str:
    """Sets `data.positive` or `data.negative` if the label needs it, and returns a comment."""
    context = new_context(data.label, data)
    to_labels(column, context)
    counts = _label_counts(column, data.label)
    missing = len(column) - counts.total()
    unreadable = len(context.problems) - missing
    if data.positive:
        if len(counts) > 2 and not data.negative:
            positive = set(map(canonical, data.positive))
            data.negative = [value for value, _ in counts.most_common(100) if value not in positive]
    elif data.threshold is None and unreadable > 0.01 * len(column):
        if len(counts) != 2:
            raise UserError(
                f"The label {data.label!r} is not binary: it holds {_list_commonest(counts)}. "
                f"Add {advice}."
            )
        rarer, _ = counts.most_common()[1]
        data.positive = [rarer]
        return f"the rarer of {_list_commonest(counts)}"
    return ""


def read_labels(column: pa.Array, data: Data) -> tuple[np.ndarray, np.ndarray]:
    """Returns the labels that can be read, and a mask of their rows."""
    context = new_context(data.label, data)
    labels, negatives = to_labels(column, context)
    check_binary(negatives, data)
    records = Records({data.label: column}, np.arange(len(column)), len(column), context.problems)
    readable = records.readable()
    labels = labels[readable]
    if labels.all() or not labels.any():
        values = _list_commonest(_label_counts(column, data.label)) or "nothing"
        raise UserError(f"The label {data.label!r} has one class in the sample: it holds {values}.")
    if excess := ClassCounts.of(records, data, {}).excess(data.max_rejected):
        raise UserError(f"{excess}. Add --positive VALUE or --threshold X.")
    return labels, readable


def _non_empty_files(pattern: str, format: str | None) -> list[File]:
    listed = (
        readers.list_files([pattern], "FILE", format) if format else list_files([pattern], "FILE")
    )
    files = [file for file in listed if file.size]
    if not files:
        raise UserError(f"{pattern} is empty.")
    return files


def _sample_file(file: File, data: Data, request: ColumnRequest, size: int) -> list[Records]:
    """Reads from several places in a large file, since a file may be sorted by its label."""
    splits = readers.FORMATS[data.format].sample_file_splits(file, data, MAX_SPLITS_PER_FILE, size)
    batches: list[Records] = []
    for split in splits:
        batches += itertools.islice(readers.read(split, data, request, size // len(splits)), 1)
    return batches


def _draw_with_spark(pattern: str, data: Data) -> RowSample:
    from xdeepfm.pipelines.sources import tables

    drawn, total_rows = tables.sample(data, SAMPLE_BYTES)
    rows = flattened(drawn)
    source = "The result of --sql" if data.sql else pattern
    data.label = data.label and find_label(data.label, rows.column_names, source)
    usable, notes = _usable_columns(rows.column_names)
    columns = {name: rows[name].combine_chunks() for name in usable}
    sample = RowSample(_without_vector_members(columns), notes, total_rows, names=rows.column_names)
    sample.sampled_share = len(rows) / total_rows
    return sample


def _without_vector_members(columns: dict[str, pa.Array]) -> dict[str, pa.Array]:
    """Drops the columns that flattening made from the struct of a Spark ML vector."""
    vectors = [name for name, column in columns.items() if is_spark_vector(column.type)]
    members = {f"{name}.{member}" for name in vectors for member in SPARK_VECTOR}
    return {name: column for name, column in columns.items() if name not in members}


def _usable_columns(names: list[str]) -> tuple[list[str], list[str]]:
    """Returns the columns that a config can name, and a note on each of the others."""
    usable, notes = [], []
    for name in dict.fromkeys(names):
        if not name:
            notes.append(f"{name!r}: it has no name")
        elif names.count(name) > 1:
            notes.append(f"{name!r}: two columns have this name")
        else:
            usable.append(name)
    return usable, notes


def find_label(
    label: str, names: list[str], source: str, is_delimited: bool = False, no_header: bool = False
) -> str:
    """Returns the label column's name as the input spells it."""
    index = find_column(label, names, source)
    if index is None:
        message = f"{source} has no column {label!r}. {nearest(label, names)}"
        if is_delimited and len(names) == 1:
            message += " It seems to have one column: name its separator with --separator."
        if is_delimited and not no_header:
            message += (
                " If the file has no header, add --no-header and name the label by place, as in c1."
            )
        raise UserError(message)
    return names[index]


def concatenate(parts: list[pa.Array]) -> pa.Array:
    """Joins parts whose types may differ between files, in the type of the most informative one."""
    best = max(parts, key=lambda part: (pa.types.is_nested(part.type), len(part) - part.null_count))
    return pa.concat_arrays([_cast_or_null(part, best.type) for part in parts])


def _cast_or_null(part: pa.Array, arrow_type: pa.DataType) -> pa.Array:
    if part.type == arrow_type:
        return part
    if pa.types.is_union(arrow_type):  # a union has no nulls of its own
        lists = _cast_or_null(part, arrow_type.field(0).type)
        type_codes = pa.array([0] * len(part), pa.int8())
        return pa.UnionArray.from_sparse(type_codes, [lists, pa.nulls(len(part), pa.string())])
    try:
        return part.cast(arrow_type)
    except pa.ArrowException:
        return pa.nulls(len(part), arrow_type)


def _label_counts(column: pa.Array, name: str) -> Counter[str]:
    text = to_text(single(column, new_context(name, Data()))[0], name)
    values = map(canonical, text.values.take(text.index[text.index >= 0]).to_pylist())
    return Counter(value for value in values if value not in NOT_AVAILABLE)


def _list_commonest(counts: Counter[str]) -> str:
    values = [repr(value[:30]) for value, _ in counts.most_common(6)]
    if len(counts) > len(values):
        values.append("...")
    return ", ".join(values)
