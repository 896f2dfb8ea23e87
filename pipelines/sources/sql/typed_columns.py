"""Keeps the type of a text file's column that a query treats as numbers or as times.

One cell such as `9.5 EUR` would make the whole column text. So numbers are read as a numeric
feature's are, and a row with a cell that cannot be read is rejected before the query runs.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from xdeepfm.configs.schema import Data
from xdeepfm.pipelines.features.cells import excerpt
from xdeepfm.pipelines.features.numbers import parse_number
from xdeepfm.pipelines.readers import FORMATS, text_types, whole
from xdeepfm.pipelines.readers.base import TextFormat
from xdeepfm.pipelines.readers.files import File
from xdeepfm.pipelines.readers.schemas import Needs, Path
from xdeepfm.pipelines.sources.sql.uses import typed_columns

SAMPLED_FILES, SAMPLED_PLACES = 8, 4  # and in each file
SAMPLE_BYTES = 2**19  # of each file
NUMBER, TRUTH, TIME, OTHER = "a number", "true or false", "a time", "other"  # what a cell holds
_PLAIN = {mark: re.compile(text_types.number_pattern(mark), re.IGNORECASE) for mark in ".,"}
# The start of a time that Spark reads with no format, and that sorts rightly as text.
_ISO_TIME = re.compile(r"\d{4}-(0?[1-9]|1[0-2])(-(0?[1-9]|[12]\d|3[01])(?!\d)|$)|\d\d?:\d\d")
_LONG_INTEGER = re.compile(r"(?<![.,0-9])[0-9]{19,}")


@dataclass(frozen=True)
class Cleaner:
    """Spells a cell so that its column keeps its type, or raises ValueError with the reason."""

    data: Data
    kind: str = NUMBER
    in_lists: bool = False
    is_id: bool = False  # an id keeps its digits as they are written

    def __call__(self, cell: Any) -> Any:
        if type(cell) is list and self.in_lists:
            return [self._single(item) for item in cell]
        return self._single(cell)

    def _single(self, cell: Any) -> Any:
        if type(cell) is list or type(cell) is dict:
            raise ValueError(
                f"{'a list' if type(cell) is list else 'an object'} is not {self.kind}"
            )
        text, mark = "" if cell is None else str(cell).strip(), self.data.decimal or "."
        if not text or text in self.data.missing:
            return cell
        if self.kind == TIME:
            return _time(text)
        if self.kind == NUMBER and _PLAIN[mark].match(text) and not _is_beyond_int64(text):
            return text.removesuffix(f"{mark}0") if self.is_id else cell
        try:
            number = parse_number(text, self.data.decimal)
        except ValueError as error:
            reason = error if self.kind == NUMBER else f"is not {TRUTH}"
            raise ValueError(f"{excerpt(text)!r} {reason}") from None
        if math.isnan(number):
            return None
        if self.is_id and self.kind == NUMBER:
            return cell
        if self.kind == NUMBER:
            return repr(number).removesuffix(".0").replace(".", mark)
        if number not in (0, 1):
            raise ValueError(f"{excerpt(text)!r} is not {TRUTH}")
        return "true" if number else "false"


def with_cleaners(needs: Needs, files: Sequence[File], data: Data) -> Needs:
    """Adds a cleaner for each such column. The commonest kind of cell in a sample decides which."""
    format = FORMATS[data.format]
    typed = typed_columns(data.sql, needs.text) if data.sql else {}
    if not (typed and isinstance(format, TextFormat)):
        return needs
    kinds: dict[Path, Counter[tuple[str, bool]]] = defaultdict(Counter)
    long: Counter[Path] = Counter()
    for file in files[:: -(-len(files) // SAMPLED_FILES)]:
        for file_split in format.sample_file_splits(file, data, SAMPLED_PLACES, SAMPLE_BYTES):
            for path, cell in whole.first_cells(file_split, data, needs, typed.keys()):
                in_lists = type(cell) is list
                if kind := _kind_of(next(iter(cell), None) if in_lists else cell, data):
                    kinds[path][kind, in_lists] += 1
                    long[path] += bool(_LONG_INTEGER.search(str(cell)))
    cleaners = {}
    for path, counts in kinds.items():
        kind, in_lists = max(counts, key=lambda key: (counts[key], key[0] != OTHER))
        column = typed[path[-1]]
        if kind == OTHER and column.is_time:
            cleaners[path] = Cleaner(data, TIME, in_lists)
        elif kind != OTHER:
            has_long_ids = long[path] > counts.total() / 10  # which a float would round
            cleaners[path] = Cleaner(data, kind, in_lists, column.is_id or has_long_ids)
    return replace(needs, cleaners=cleaners)


def _time(text: str) -> str | None:
    if _ISO_TIME.match(text):
        return text
    if text.lower() in text_types.NOT_AVAILABLE:
        return None
    raise ValueError(
        f"{excerpt(text)!r} is not a time like 2026-03-31 12:00:00. In a query, to_timestamp reads "
        "any other format"
    )


def _kind_of(cell: Any, data: Data) -> str | None:
    """Returns None for a missing value."""
    text = "" if cell is None else str(cell).strip()
    if not text or text in data.missing:
        return None
    if text.lower() in ("true", "false"):
        return TRUTH
    try:
        # A number that is ambiguous by its comma is still one, and is rejected for that.
        return None if math.isnan(parse_number(text.replace(",", ""), data.decimal)) else NUMBER
    except ValueError:
        return OTHER


def _is_beyond_int64(text: str) -> bool:
    digits = text.removeprefix("-")
    return len(digits) > 18 and digits.isdigit() and (len(digits) > 19 or int(digits) >= 2**63)
