"""Reads CSV and other delimited text, as programs and spreadsheets save it.

pyarrow splits every row into cells. It reads standard CSV only, and after an unclosed quote it
silently merges the rows that follow. So each batch of lines is first made standard: `_Dialect`
replaces the characters that pyarrow cannot take, and `_QuoteRepair` decides which lines form a row.
"""

import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Data
from xdeepfm.pipelines.readers import foreign
from xdeepfm.pipelines.readers.base import TextFormat
from xdeepfm.pipelines.readers.layout import ALIGNED, Layout, find_layout, guess_separator
from xdeepfm.pipelines.readers.lines import (
    BOM,
    MAX_QUOTED_LINES,
    Lines,
    bytes_and_offsets,
    escape,
    head,
    joined,
    matches,
    read_lines,
    strings_between,
)
from xdeepfm.pipelines.readers.records import (
    ColumnRequest,
    FileSplit,
    Problems,
    Records,
    find_columns,
    simplify,
)
from xdeepfm.pipelines.storage import File

UNCLOSED_QUOTE = 'a quote is not closed. If " is plain text in this file, set data.quoted=false'
_UNIT_SEPARATOR = "\x1f"  # replaces a separator that is not one ASCII character
_QUOTED_TEXT = '"(?:[^"]|"")*'  # a quoted cell, up to its closing quote


class Csv(TextFormat):
    suffixes = ("csv", "tsv")
    options = frozenset({"separator", "columns", "quoted", "decimal", "encoding"})

    def file_splits(self, file: File, data: Data) -> list[FileSplit]:
        """Keeps a file whole if its values hold line breaks, since a cut could fall in a row."""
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
        labelled = simplify(wanted.label) in map(simplify, layout.names)
        if wanted.select:
            positions = wanted.select(layout.names)
            labelled = labelled or wanted.label in wanted.required
        else:
            positions = _find_positions(file_split.url, data, wanted, layout)
        yield from _read_rows(file_split, data, layout, positions, labelled, size)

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


def _find_positions(url: str, data: Data, wanted: ColumnRequest, layout: Layout) -> dict[str, int]:
    hint = "" if data.columns else " If the file has no header, list its columns in data.columns."
    try:
        return find_columns(wanted, layout.names, url, hint)
    except UserError:
        foreign.refuse_other_text(url, head(url, data.encoding))
        raise


def _read_rows(
    file_split: FileSplit,
    data: Data,
    layout: Layout,
    positions: dict[str, int],
    labelled: bool,
    size: int,
) -> Iterator[Records]:
    """Yields the columns at `positions`. `labelled` is false for rows to score with no label."""
    lines_to_skip = 0 if file_split.start else layout.skip
    for lines in read_lines(file_split, data.encoding, size, data.quoted):
        keep = np.ones(len(lines), bool)
        keep[:lines_to_skip] = False
        dialect = _Dialect(layout, lines, min(lines_to_skip, lines.count))
        lines_to_skip = max(0, lines_to_skip - lines.count)

        rows, unclosed = dialect.standardize(lines.raw), np.zeros(len(lines), bool)
        if dialect.has_quotes:
            rows = _QuoteRepair(dialect.delimiter, layout).apply(rows, keep, unclosed)
        keep &= ~_is_blank_or_header(lines, layout, labelled)

        kept = lines.keep(keep)
        if rows is lines.raw:
            rows = kept.raw
        elif len(kept) < len(rows):
            rows = rows.filter(keep)
        records = kept.records(data.encoding)
        records.problems.add(np.flatnonzero(unclosed[keep]), UNCLOSED_QUOTE)
        columns = _parse(rows, dialect, len(layout.names), positions, records.problems)
        records.columns = {name: dialect.restore(cells) for name, cells in columns.items()}
        yield records


def _is_blank_or_header(lines: Lines, layout: Layout, labelled: bool) -> np.ndarray:
    """Marks blank lines, and the repeated header of files that were joined end to end."""
    # A row of bare separators is a spreadsheet's empty row, unless it could be a row to score.
    blank = " \x1a\n"
    if labelled:
        blank += '\t\f"' + ("" if layout.separator == ALIGNED else layout.separator)
    header = layout.header or ""
    mask = lines.may_start_with(blank + header[:1])
    if mask.any():
        candidates = lines.keep(mask).raw
        is_blank = pc.and_(
            pc.match_substring_regex(candidates, f"^[{escape(blank)}]*$"),
            pc.not_equal(candidates, '""\n'),  # that is a row of one empty cell
        )
        is_header = pc.equal(candidates, header + "\n")
        mask[np.flatnonzero(mask)] = pc.or_(is_blank, is_header).to_numpy(zero_copy_only=False)
    return mask


class _Dialect:
    """Replaces the characters of one batch that pyarrow cannot take, and restores them in cells."""

    def __init__(self, layout: Layout, lines: Lines, skipped: int) -> None:
        """Quotes in the `skipped` first lines do not count: many tools quote only the header."""
        self._separator = separator = layout.separator
        can_quote = layout.quoted and (len(separator) == 1 or separator == ALIGNED)
        start = int(bytes_and_offsets(lines.raw)[1][skipped])
        self.has_quotes = can_quote and lines.content.find(b'"', start) >= 0
        self.delimiter = separator
        # pyarrow can miss the separators after a NUL. Non-characters occur in no real text.
        self._substitutes = {"\0": "\ufdd0"} if lines.may_contain("\0") else {}
        if len(separator) > 1 or not separator.isascii() or separator in '\0\r\n"':
            self.delimiter = _UNIT_SEPARATOR
            if lines.may_contain(_UNIT_SEPARATOR):
                self._substitutes[_UNIT_SEPARATOR] = "\ufdd1"
            if separator != ALIGNED and "\n" not in separator:
                self._substitutes[separator] = _UNIT_SEPARATOR

    def standardize(self, lines: pa.Array) -> pa.Array:
        for original, substitute in self._substitutes.items():
            lines = pc.replace_substring(lines, original, substitute)
        if self._separator != ALIGNED:
            return lines
        lines = pc.ascii_ltrim(lines, " \t")
        if self.has_quotes:
            cell = rf'({_QUOTED_TEXT}"[^ \t\n]*|[^ \t\n]+)[ \t]*'
            lines = pc.replace_substring_regex(lines, cell, rf"\1{self.delimiter}")
        else:  # three times as fast
            lines = pc.replace_substring_regex(lines, r"[ \t]+", self.delimiter)
        return pc.replace_substring(lines, f"{self.delimiter}\n", "\n")

    def restore(self, cells: pa.Array) -> pa.Array:
        for original, substitute in reversed(self._substitutes.items()):
            if substitute != self.delimiter or self.has_quotes:
                cells = pc.replace_substring(cells, substitute, original)
        return cells


class _QuoteRepair:
    """Rewrites the rows whose quoting is not standard, or that take several lines."""

    def __init__(self, delimiter: str, layout: Layout) -> None:
        width = len(layout.names)
        self._delimiter, self._width = delimiter, width
        # Aligned columns were told apart line by line, so their values cannot hold line breaks.
        self._max_lines = 1 if layout.separator == ALIGNED else MAX_QUOTED_LINES
        mark = f"\\x{ord(delimiter):02x}"
        cell = f'(?:{_QUOTED_TEXT}"|[^" {mark}][^{mark}]*|)'
        self._standard_line = f"^{cell}(?:{mark}{cell})*\n$"  # for Arrow; the others are for `re`

        padding = "" if delimiter == " " else " *+"  # as in `1, "a, b"`
        cell = f'{padding}(?:{_QUOTED_TEXT}+"|(?!")[^{mark}\n]*+)'
        self._any_row = re.compile(f"{cell}(?:{mark}{cell})*+\n")
        self._full_row = re.compile(f"{cell}(?:{mark}{cell}){{{width - 1}}}\n")
        self._open_row = re.compile(f"(?:{cell}{mark})*+{padding}{_QUOTED_TEXT}+")
        self._backslash_cell = re.compile(rf'(?<![^{mark}])"(?:[^"\\]|\\.)*+"')
        self._padded_cell = re.compile(f'{padding}((?:{_QUOTED_TEXT}+")?[^{mark}]*+{mark}?)')
        self._open_last_cell = re.compile(
            f'(?:(?:{_QUOTED_TEXT}+"|(?!"))[^{mark}]*+{mark})*+{_QUOTED_TEXT}+'
        )

    def apply(self, lines: pa.Array, keep: np.ndarray, unclosed: np.ndarray) -> pa.Array:
        """Returns the lines, with each repaired row in the place of its first line.

        Clears `keep` for a row's later lines, and sets `unclosed` where a quote stays open.
        """
        is_odd = keep & ~matches(lines, self._standard_line)
        if is_odd.any():
            is_odd &= matches(lines, '"')
        if ord("\\") in bytes_and_offsets(lines)[0]:
            is_odd |= keep & matches(lines, r'\\"')
        rows = []
        for at in np.flatnonzero(is_odd).tolist():
            if not keep[at]:
                is_odd[at] = False
                continue
            row = self._row_at(lines, at)
            if row is None:
                unclosed[at] = True
                row = self._delimiter * self._width + "\n"  # pyarrow skips it for its extra cell
            keep[at + 1 : at + row.count("\n")] = False
            rows.append(row)
        return pc.replace_with_mask(lines, is_odd, pa.array(rows, pa.string())) if rows else lines

    def _row_at(self, lines: pa.Array, at: int) -> str | None:
        """Returns the row that starts at a line as standard CSV, or None if its quote stays open.

        A row takes more lines only if that makes it well-formed, so a stray quote costs one row.
        """
        line = lines[at].as_py()
        if '\\"' in line and not self._full_row.fullmatch(line):
            # Spark and MySQL write \" within quotes. pyarrow's `escape_char` would also take the
            # backslashes out of unquoted cells.
            row = self._backslash_cell.sub(_with_doubled_quotes, line)
            if self._full_row.fullmatch(row):
                return self._without_padding(row)
        if self._open_row.fullmatch(line):
            row = line + self._rest_of_row(lines[at + 1 : at + self._max_lines])
            if self._full_row.fullmatch(row):
                return self._without_padding(row)
            if self._any_row.fullmatch(row):
                return None
        row = self._without_padding(line)
        if self._any_row.fullmatch(line):
            return row
        # If the quotes pair up, the fault is text after a closing quote, as in `"a" ,b`. pyarrow
        # adds that text to the cell.
        if line.count('"') % 2:
            return None
        return row[:-1] + '"\n' if self._open_last_cell.fullmatch(row) else row

    def _rest_of_row(self, following: pa.Array) -> str:
        """Returns the lines up to the first that ends outside quotes."""
        rest = []
        for line in following:
            rest.append(line.as_py())
            if not self._open_row.fullmatch('"' + rest[-1]):
                break
        return "".join(rest)

    def _without_padding(self, row: str) -> str:
        if not row.startswith(" ") and f"{self._delimiter} " not in row:
            return row
        return "".join(self._padded_cell.findall(row))


def _with_doubled_quotes(cell: re.Match[str]) -> str:
    return re.sub(r'\\(["\\])', lambda escaped: escaped[1].replace('"', '""'), cell[0])


def _parse(
    rows: pa.Array, dialect: _Dialect, width: int, positions: dict[str, int], problems: Problems
) -> dict[str, pa.Array]:
    """Returns the wanted columns. A row with too few or too many cells is null, and a problem."""
    if not len(rows):
        return {name: pa.array([], pa.string()) for name in positions}
    content = joined(rows)
    if content[:3].to_pybytes() == BOM.encode():  # pyarrow drops one, and this one is in a cell
        content = pa.py_buffer(BOM.encode() + content)
    widths: dict[int, int] = {}

    def skip(row: pyarrow.csv.InvalidRow) -> str:
        widths[row.number - 1] = row.actual_columns
        return "skip"

    types = dict.fromkeys(map(str, positions.values() or [0]), pa.string())
    table = pyarrow.csv.read_csv(
        content,
        pyarrow.csv.ReadOptions(
            column_names=list(map(str, range(width))), use_threads=False, block_size=len(content)
        ),
        pyarrow.csv.ParseOptions(
            delimiter=dialect.delimiter,
            quote_char='"' if dialect.has_quotes else False,
            ignore_empty_lines=False,
            invalid_row_handler=skip,
        ),
        pyarrow.csv.ConvertOptions(
            column_types=types, include_columns=list(types), check_utf8=False
        ),
    )
    columns = {name: table[str(at)].chunk(0) for name, at in positions.items()}
    if not widths:
        return columns
    problems.add(widths, lambda row: f"expected {width} columns, found {widths[row]}")
    return {name: _with_nulls_at(cells, list(widths)) for name, cells in columns.items()}


def _with_nulls_at(cells: pa.Array, rows: list[int]) -> pa.Array:
    """Inserts nulls so that they are at `rows`. Unlike `take`, this copies only the offsets."""
    codes, offsets = bytes_and_offsets(cells)
    places = np.array(rows) - np.arange(len(rows))
    is_valid = np.ones(len(cells) + len(rows), bool)
    is_valid[rows] = False
    return strings_between(codes, np.insert(offsets, places, offsets[places]), is_valid)
