"""What every format's reader takes and gives."""

import functools
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from xdeepfm.configs.errors import UserError, nearest

_WORD_GAP = re.compile(r"[\s_-]+")
_INNER_GAP = re.compile(r"(?<=[^\W\d_])_(?=[^\W_])|(?<=\d)_(?=[^\W\d_])")  # not in _id or f1_1


@dataclass(frozen=True)
class FileSplit:
    """A part of a file that one task reads: a range of bytes, row groups or stripes."""

    url: str
    start: int = 0
    stop: int | None = None


@dataclass(frozen=True)
class ColumnRequest:
    """The columns to read, each with the config key that asks for it."""

    required: dict[str, str]
    label: str  # not in `required` when scoring
    optional: frozenset[str] = frozenset()  # of `required`: read as missing where a file lacks them
    hint: str = ""  # ends the message about a column that is not there


class Problems(dict[int, str]):
    """The first reason why each row cannot be read, by row."""

    def add(self, rows: Iterable[int], reason: str | Callable[[int], str]) -> None:
        for row in map(int, rows):
            if row not in self:
                self[row] = reason if isinstance(reason, str) else reason(row)


@dataclass
class Records:
    """A run of raw rows. One that cannot be read keeps its place, and is listed in `problems`."""

    columns: dict[str, pa.Array]
    lines: np.ndarray  # each row's line, counted from 0 at the start of this run
    line_count: int
    problems: Problems = field(default_factory=Problems)
    text: pa.ChunkedArray | None = None  # each row's first line, as it stands in a text file

    def __len__(self) -> int:
        return len(self.lines)

    def readable(self) -> np.ndarray:
        mask = np.ones(len(self), bool)
        mask[list(self.problems)] = False
        return mask

    def show(self, row: int) -> str:
        if self.text is not None:
            return self.text[row].as_py().removesuffix("\n")
        return str({name: column[row].as_py() for name, column in self.columns.items()})


def merge_order(last: np.ndarray) -> pa.Array:
    """The indices that put rows back in place, after those marked `last` were moved to the end."""
    moved = np.count_nonzero(last)
    order = np.empty(len(last), np.int32)
    order[~last] = np.arange(len(last) - moved)
    order[last] = np.arange(len(last) - moved, len(last))
    return pa.array(order)


@functools.lru_cache(maxsize=4096)  # each file asks for the same names
def simplify(name: str) -> str:
    """A column name without the differences that saving a file by hand brings."""
    return _WORD_GAP.sub("_", name.strip().casefold())


@functools.lru_cache(maxsize=4096)
def joined_words(name: str) -> str:
    """Returns what `video_id`, `videoId` and `VideoID` have in common."""
    return _INNER_GAP.sub("", simplify(name))


def spellings_of(name: str, present: Iterable[str], wanted: Collection[str] = ()) -> list[str]:
    """Returns the names that spell a column, but for those that spell a wanted one more closely."""
    joined = joined_words(name)
    found = [other for other in present if joined_words(other) == joined]
    if any(simplify(other) != simplify(name) for other in found):
        taken = set(map(simplify, wanted)) - {simplify(name)}
        return [other for other in found if simplify(other) not in taken]
    return found


def several_columns(name: str, spellings: Sequence[str], url: str) -> UserError:
    listed = ", ".join(repr(each[:40]) for each in spellings[:5])
    return UserError(
        f"{url} has {len(spellings)} columns named {name!r}: {listed}. Rename all but one."
    )


def find_column(name: str, present: Sequence[str], url: str) -> int | None:
    spellings: list[Callable[[str], str]] = [str.strip, simplify]
    for spell in spellings:
        found = [at for at, other in enumerate(present) if spell(other) == spell(name)]
        if len(found) > 1:
            raise several_columns(name, [present[at] for at in found], url)
        if found:
            return found[0]
    return None


def find_columns(
    wanted: ColumnRequest, present: Sequence[str], url: str, hint: str = ""
) -> dict[str, int]:
    """The position of each required column."""
    exact = {name: at for at, name in enumerate(present)}
    distinct = len({name.strip() for name in present}) == len(present)
    positions = {}
    for name, key in wanted.required.items():
        if distinct and name in exact:
            positions[name] = exact[name]
            continue
        at = find_column(name, present, url)
        if at is None and (spellings := spellings_of(name, present, wanted.required)):
            if len(spellings) > 1:
                raise several_columns(name, spellings, url)
            at = exact[spellings[0]]
        if at is None and name in wanted.optional:
            continue
        if at is None:
            advice = nearest(name, [other[:40] for other in present])
            raise UserError(
                f"{url} has no column {name!r}, which {key} needs. {advice}{hint}{wanted.hint}"
            )
        positions[name] = at
    return positions
