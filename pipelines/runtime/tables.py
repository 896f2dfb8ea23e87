"""Formats rows of text as a table, for the console or for a Markdown file."""

from collections.abc import Sequence

from tabulate import tabulate

_ALIGNMENTS = {"<": "left", ">": "right"}


def text_table(rows: Sequence[Sequence[str]], align: str = "<") -> str:
    """Returns the rows in aligned columns, with no final newline. A header is just the first row.

    `align` has `<` (left) or `>` (right) for each column. Its last character also applies to all
    further columns, so `<>` suits a name that is followed by numbers.
    """
    if not rows:
        return ""
    columns = max(map(len, rows))
    return tabulate(
        rows,
        tablefmt="plain",
        colalign=[_ALIGNMENTS[side] for side in align.ljust(columns, align[-1])[:columns]],
        disable_numparse=True,
        preserve_whitespace=True,
    )


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Returns a Markdown table whose columns also line up as plain text, with no final newline."""
    header, *rows = ([cell.replace("|", "\\|") for cell in row] for row in (header, *rows))
    return tabulate(rows, header, tablefmt="github", disable_numparse=True)
