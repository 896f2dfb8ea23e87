"""Delimited text, as programs and spreadsheets save it.

`str.split` and the `csv` module define a row's cells. pyarrow splits the regular lines: those on
which it is known to agree with them.
"""

import csv
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Data
from xdeepfm.pipelines.readers import foreign
from xdeepfm.pipelines.readers.base import TextFormat
from xdeepfm.pipelines.readers.files import File
from xdeepfm.pipelines.readers.layout import (
    ALIGNED,
    Layout,
    find_layout,
    guess_separator,
    split_line,
)
from xdeepfm.pipelines.readers.lines import (
    BOM,
    MAX_RECORD_LINES,
    Lines,
    escape,
    head,
    joined,
    matches,
    read_lines,
)
from xdeepfm.pipelines.readers.records import (
    ColumnRequest,
    FileSplit,
    Problems,
    Records,
    find_columns,
    merge_order,
    simplify,
)

STAND_IN = "\x1f"  # for a separator that pyarrow does not take: it needs one ASCII character
ESCAPED_QUOTE = '\\"'  # as Spark and MySQL write one within quotes, where others double it


class Csv(TextFormat):
    suffixes = ("csv", "tsv")
    options = frozenset({"separator", "columns", "quoted", "decimal", "encoding"})

    def file_splits(self, file: File, data: Data) -> list[FileSplit]:
        """A file whose values hold line breaks cannot be cut at an arbitrary line."""
        file_splits = super().file_splits(file, data)
        if len(file_splits) == 1 or not data.quoted:
            return file_splits
        if any(line.count('"') % 2 for line in head(file.url, data.encoding)):
            return [FileSplit(file.url)]
        return file_splits

    def read_text(
        self, file_split: FileSplit, data: Data, wanted: ColumnRequest, size: int
    ) -> Iterator[Records]:
        layout = find_layout(file_split.url, data, wanted)
        if layout is None:
            return
        hint = (
            "" if data.columns else " If the file has no header, list its columns in data.columns."
        )
        try:
            positions = find_columns(wanted, layout.names, file_split.url, hint)
        except UserError:
            foreign.refuse_other_text(file_split.url, head(file_split.url, data.encoding))
            raise
        labelled = simplify(wanted.label) in map(simplify, layout.names)
        yield from read_rows(file_split, data, layout, positions, labelled, size)

    def names_in_text(self, url: str, data: Data, no_header: bool) -> list[str]:
        if no_header:
            data.separator, width = guess_separator(url, data)
            data.columns = [f"c{number + 1}" for number in range(width)]
            return data.columns
        layout = find_layout(url, data, ColumnRequest({data.label: "--label"}, data.label))
        if layout is None:
            raise UserError(f"{url} is empty.")
        data.separator = layout.separator
        return [name.strip() for name in layout.names]


def read_rows(
    file_split: FileSplit,
    data: Data,
    layout: Layout,
    positions: dict[str, int],
    labelled: bool,
    size: int,
) -> Iterator[Records]:
    """The columns at `positions`. `labelled` is false for rows to score that have no label."""
    quoted = data.quoted and len(layout.separator) == 1
    skip = 0 if file_split.start else layout.skip
    for lines in read_lines(file_split, data.encoding, size, data.quoted):
        keep = lines.numbers >= skip
        skip = max(0, skip - lines.count)
        irregular = _irregular(lines, layout.separator, quoted)
        quoted_rows: dict[int, list[str]] = {}
        if quoted and irregular.any():
            for at in np.flatnonzero(irregular & lines.containing('"')).tolist():
                if keep[at]:
                    quoted_rows[at], length = _quoted_row(lines, at, layout)
                    keep[at + 1 : at + length] = False
        keep &= ~_filler(lines, keep, layout, labelled)
        lines = lines.keep(keep)
        records = lines.records(data.encoding)
        records.columns = _columns(
            lines, irregular[keep], quoted_rows, layout, quoted, positions, records.problems
        )
        yield records


def _filler(lines: Lines, among: np.ndarray, layout: Layout, labelled: bool) -> np.ndarray:
    """Blank lines, and the repeated header of files that were joined end to end."""
    # A row of bare separators is a spreadsheet's empty row, unless it could be a row to score.
    blank = " \x1a\n"
    if labelled:
        blank += '\t\f"' + ("" if layout.separator == ALIGNED else layout.separator)
    header = layout.header or ""
    filler = among & lines.may_start_with(blank + header[:1])
    if not filler.any():
        return filler
    candidates = lines.keep(filler).raw
    is_blank = matches(candidates, f"^[{escape(blank)}]*$")
    is_blank &= pc.not_equal(candidates, '""\n').to_numpy()  # which is a row of one empty cell
    filler[np.flatnonzero(filler)] = is_blank | pc.equal(candidates, header + "\n").to_numpy()
    return filler


def _delimiter(separator: str) -> str:
    """What pyarrow is to split at."""
    if len(separator) == 1 and separator.isascii() and separator not in '\0\r\n"':
        return separator
    return STAND_IN


def _irregular(lines: Lines, separator: str, quoted: bool) -> np.ndarray:
    """The lines on which pyarrow might differ from us, without saying so."""
    # It drops a byte-order mark that starts its input, and can miss the separators after a NUL.
    irregular = lines.containing(BOM) | lines.containing("\0")
    if _delimiter(separator) != separator:
        irregular |= lines.containing(STAND_IN) | ("\n" in separator)
        if quoted or separator == ALIGNED:
            irregular |= lines.containing('"')
    elif quoted and (has_quote := lines.containing('"')).any():
        # It merges the rows after a quote that is not closed, and keeps the space before a cell.
        mark = escape(separator)
        cell = f'(?:"(?:[^"]|"")*"|[^" {mark}][^{mark}]*|)'
        irregular |= has_quote & ~matches(lines.raw, f"^{cell}(?:{mark}{cell})*\n$")
        if "\\" not in lines.absent:
            irregular |= matches(lines.raw, escape(ESCAPED_QUOTE))
    return irregular


def _quoted_row(lines: Lines, at: int, layout: Layout) -> tuple[list[str], int]:
    """The row that starts at a line, and its length in lines. It has no cells if a quote is open.

    A row may run on only if that makes it well-formed, so a stray quote costs one row.
    """
    if row := _with_escaped_quotes(lines.raw[at].as_py(), layout):
        return row, 1
    following = (lines.raw[i].as_py() for i in range(at, min(at + MAX_RECORD_LINES, len(lines))))
    reader = _reader(following, layout.separator)
    try:
        row = next(reader)
        if reader.line_num == 1 or len(row) == len(layout.names):
            return row, reader.line_num
    except csv.Error:
        line = lines.raw[at].as_py().removesuffix("\n")
        if line.count('"') % 2 == 0:  # such as a space after the closing quote
            return split_line(line, layout.separator, quoted=True), 1
    return [], 1


def _with_escaped_quotes(line: str, layout: Layout) -> list[str] | None:
    """The cells of a line that is well-formed only if a backslash escapes a quote.

    The `csv` module's own escaping would take the backslashes out of unquoted cells too.
    """
    if ESCAPED_QUOTE not in line or _whole_row(line, layout):
        return None

    def with_doubled_quotes(cell: re.Match[str]) -> str:
        return re.sub(r'\\(["\\])', lambda pair: pair[1].replace('"', '""'), cell[0])

    mark = re.escape(layout.separator)
    quoted_cell = rf'(?<![^{mark}])"(?:[^"\\]|\\.)*+"'
    return _whole_row(re.sub(quoted_cell, with_doubled_quotes, line), layout)


def _whole_row(line: str, layout: Layout) -> list[str] | None:
    try:
        row = next(_reader([line], layout.separator))
    except csv.Error:
        return None
    return row if len(row) == len(layout.names) else None


def _reader(lines: Iterable[str], separator: str) -> Any:
    return csv.reader(lines, delimiter=separator, skipinitialspace=separator != " ", strict=True)


def _columns(
    lines: Lines,
    irregular: np.ndarray,
    quoted_rows: dict[int, list[str]],
    layout: Layout,
    quoted: bool,
    positions: dict[str, int],
    problems: Problems,
) -> dict[str, pa.Array]:
    """The wanted cells of the row at each line. Those of a row that cannot be split are null."""
    regular, skipped = _split_with_arrow(lines.keep(~irregular), layout, quoted, positions)
    remaining = irregular.copy()
    if skipped:
        remaining[np.flatnonzero(~irregular)[skipped]] = True
    if not remaining.any():
        return {name: _in_one(regular.pop(name)) for name in positions}

    rest, width = lines.keep(remaining), len(layout.names)
    rows = [
        quoted_rows[number]
        if number in quoted_rows
        else split_line(line, layout.separator, layout.quoted)
        for number, line in zip(rest.numbers.tolist(), rest.text.to_pylist(), strict=True)
    ]
    counts = np.zeros(len(lines), int)
    counts[remaining] = [len(row) for row in rows]
    problems.add(
        np.flatnonzero(remaining & (counts == 0)),
        'a quote is not closed. If " is plain text in this file, set data.quoted=false',
    )
    problems.add(
        np.flatnonzero(remaining & (counts != width)),
        lambda row: f"expected {width} columns, found {counts[row]}",
    )
    cells = pa.array([row if len(row) == width else None for row in rows], pa.list_(pa.string()))
    order = merge_order(remaining)
    return {
        name: pa.concat_arrays([*regular.pop(name).chunks, pc.list_element(cells, at)]).take(order)
        for name, at in positions.items()
    }


def _in_one(column: pa.ChunkedArray) -> pa.Array:
    """`combine_chunks` copies even a single chunk."""
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def _split_with_arrow(
    lines: Lines, layout: Layout, quoted: bool, positions: dict[str, int]
) -> tuple[dict[str, pa.ChunkedArray], list[int]]:
    """The wanted columns, and the lines left out for having too few or too many cells."""
    raw, delimiter = lines.raw, _delimiter(layout.separator)
    if layout.separator == ALIGNED:
        raw = pc.replace_substring_regex(pc.ascii_ltrim(raw, " \t"), r"[ \t]+\n", "\n")
        raw = pc.replace_substring_regex(raw, r"[ \t]+", delimiter)
    elif delimiter != layout.separator:
        raw = pc.replace_substring(raw, layout.separator, delimiter)
    types = dict.fromkeys(map(str, positions.values() or [0]), pa.string())
    tables, skipped, done = [], [], 0

    def skip(row: pyarrow.csv.InvalidRow) -> str:
        skipped.append(done + row.number - 1)  # it numbers rows, and here each row is one line
        return "skip"

    names = [str(at) for at in range(len(layout.names))]
    reading = pyarrow.csv.ReadOptions(column_names=names, use_threads=False)
    parsing = pyarrow.csv.ParseOptions(
        delimiter=delimiter, quote_char='"' if quoted else False, invalid_row_handler=skip
    )
    converting = pyarrow.csv.ConvertOptions(
        column_types=types, include_columns=list(types), check_utf8=False
    )
    for chunk in raw.chunks:
        content = joined(chunk)
        reading.block_size = len(content)
        tables.append(pyarrow.csv.read_csv(content, reading, parsing, converting))
        done += len(chunk)
    table = pa.concat_tables(tables or [pa.schema(types).empty_table()])
    return {name: table[str(at)] for name, at in positions.items()}, skipped
