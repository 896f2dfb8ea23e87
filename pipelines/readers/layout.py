"""Finds the separator and the header of delimited text, below any title lines.

It tries each separator on each of the first lines. That is hundreds of one-line trials, for which
the `csv` module is far cheaper than pyarrow. No row of data is read here.
"""

import csv
import functools
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Data
from xdeepfm.pipelines.readers.lines import MAX_LINE, UNDECODABLE, head
from xdeepfm.pipelines.readers.records import ColumnRequest, simplify

SEPARATORS = (",", "\t", ";", "|")
ALIGNED = r"\s+"  # any run of spaces and tabs, as pandas names it
# These are tried only if no usual separator fits, since ordinary text contains some of them.
RARE_SEPARATORS = ("\x01", "::", " ", ALIGNED)
MAX_TITLE_LINES = 50
MAX_COLUMNS = 20_000

csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))


@dataclass(frozen=True)
class Layout:
    """How a file is delimited. A candidate for the header is the layout that it would give."""

    separator: str
    names: list[str]
    skip: int  # lines before the first row
    header: str | None  # the header line as it is written, if the file has one
    quoted: bool


def _split_line(line: str, separator: str, quoted: bool) -> list[str]:
    if separator == ALIGNED:
        if quoted and '"' in line:
            spaced = line.replace("\t", " ").strip(" ")
            return next(csv.reader([spaced], delimiter=" ", skipinitialspace=True))
        return re.split(r"[ \t]+", line.strip(" \t"))
    if quoted and '"' in line and len(separator) == 1:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=separator != " "))
    return line.split(separator)


def find_layout(url: str, data: Data, wanted: ColumnRequest) -> Layout | None:
    """Takes as the header the line that names the most wanted columns. None for no lines."""
    filled = ((at, line) for at, line in enumerate(head(url, data.encoding)) if line.strip())
    lines = list(itertools.islice(filled, MAX_TITLE_LINES))
    if not lines:
        return None
    names = {simplify(name) for name in wanted.required.keys() - wanted.optional}
    # The configured separator wins a tie, but a file that was saved again may have another.
    usual = list(dict.fromkeys([*_configured_separators(data), *SEPARATORS]))
    candidates = _candidates(lines, usual, data.quoted)
    best, named = _likeliest_header(candidates, names, not data.columns)
    if data.columns and named < len(names):
        if not any(len(each.names) == len(data.columns) for each in candidates):
            candidates += _candidates(lines, RARE_SEPARATORS, data.quoted)
        return _layout_without_header(url, data.columns, wanted, candidates)
    if not named:
        best = max(candidates[: len(usual)], key=lambda layout: len(layout.names))
        rare = _consistent_headers(_candidates(lines, RARE_SEPARATORS, data.quoted))
        if rare and (found := _likeliest_header(rare, names, has_header=True))[1]:
            best, named = found
    if len(best.names) > MAX_COLUMNS:
        raise UserError(f"{url} has {len(best.names):,} columns; the limit is {MAX_COLUMNS:,}.")
    if named < len(names) and UNDECODABLE in str(best.header):
        raise UserError(
            f"{url} is not {data.encoding} text. Save it as UTF-8, or set data.encoding."
        )
    return best


def _configured_separators(data: Data) -> list[str]:
    return [data.separator.replace("\\t", "\t")] if data.separator else []


def _candidates(
    lines: list[tuple[int, str]], separators: Sequence[str], quoted: bool
) -> list[Layout]:
    return [
        Layout(separator, _split_line(line, separator, quoted), at + 1, line, quoted)
        for at, line in lines
        for separator in separators
    ]


def _consistent_headers(candidates: list[Layout]) -> list[Layout]:
    """Returns the candidates with no empty name, and as many names as most later rows have cells.

    Otherwise a title that mentions a column would pass for a header with spaces between its names.
    """
    fitting = []
    for header in candidates:
        widths = [
            len(row.names)
            for row in candidates
            if row.separator == header.separator and row.skip > header.skip
        ]
        if widths and all(header.names) and widths.count(len(header.names)) >= 0.9 * len(widths):
            fitting.append(header)
    return fitting


def _likeliest_header(
    candidates: list[Layout], names: set[str], has_header: bool
) -> tuple[Layout, int]:
    """Returns the candidate that has the most of `names`, and how many it has.

    A tie goes to the widest line, then to the first. Unless the file `has_header`, a line counts
    only if it has all the names.
    """
    # Simplifying every cell would take most of a small file's time. A line can have a name only
    # if its text has that name's longest word, which is quick to see.
    words = [max(name.replace('"', "").split("_"), key=len) for name in names]

    @functools.cache
    def max_matches(line: str) -> int:
        found = map(line.replace('"', "").casefold().__contains__, words)
        return sum(found) if has_header else len(names) * all(found)

    best, most = candidates[0], (0, 0)
    for layout in candidates:
        line, width = str(layout.header), len(layout.names)
        if (min(len(names), width), width) > most and (max_matches(line), width) > most:
            cells = layout.names[:MAX_COLUMNS] if max_matches(line) else []
            score = len(names.intersection(map(simplify, cells))), width
            if score > most:
                best, most = layout, score
    return best, most[0]


def _layout_without_header(
    url: str, columns: list[str], wanted: ColumnRequest, lines: list[Layout]
) -> Layout:
    """Picks the separator under which the most lines have one cell for each configured column."""
    choices = [columns]
    if wanted.label not in wanted.required:  # rows to be scored may lack the label
        choices.append([name for name in columns if name != wanted.label])
    fits = []
    for separator in dict.fromkeys(line.separator for line in lines):
        split = [line for line in lines if line.separator == separator]
        for names in choices:
            fits.append((names, split, [line for line in split if len(line.names) == len(names)]))
    names, split, rows = max(fits, key=lambda fit: len(fit[2]))
    if not rows:
        found = max(len(line.names) for line in lines)
        raise UserError(f"{url} has {found} columns, and data.columns names {len(columns)}.")
    # A line that is only too short or too long is a bad row, not a title.
    first = next(
        line for line in split if line is rows[0] or sum(map(bool, line.names)) > len(names) / 2
    )
    return Layout(first.separator, names, first.skip - 1, None, first.quoted)


def guess_separator(url: str, data: Data) -> tuple[str, int]:
    """Returns the likeliest separator of a file with no header, and its number of columns.

    A separator must give most lines the same number of cells. Among those that do, any other is
    preferred to spaces, and then the one that gives the most columns wins.
    """
    rows = [line for line in head(url, data.encoding)[:MAX_TITLE_LINES] if line.strip()] or [""]
    scores = {}
    for separator in _configured_separators(data) or (*SEPARATORS, *RARE_SEPARATORS):
        widths = [len(_split_line(row, separator, data.quoted)) for row in rows]
        width = int(np.median(widths))
        is_regular = width > 1 and widths.count(width) >= 0.8 * len(rows)
        is_space = separator in (" ", ALIGNED)
        if separator == " " and all("  " in f" {row} " for row in rows):
            continue  # the columns are aligned
        scores[separator] = is_regular, not is_space, width
    best = max(scores, key=scores.__getitem__, default=ALIGNED)
    return best, int(np.median([len(_split_line(row, best, data.quoted)) for row in rows]))
