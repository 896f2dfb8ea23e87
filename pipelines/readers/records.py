"""What the readers of all formats share: requests, batches of rows, and column-name matching."""

import functools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from xdeepfm.configs.errors import UserError, nearest

MAX_BATCH_ROWS = 2**18
NULL_FOLDER = "__HIVE_DEFAULT_PARTITION__"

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
    optional: frozenset[str] = frozenset()  # names in `required` that a file may lack
    hint: str = ""  # appended to the message about a missing column
    # Chooses a CSV file's columns and their positions from its header. If it is set, `required`
    # serves only to find the header.
    select: Callable[[Sequence[str]], dict[str, int]] | None = None


class Problems(dict[int, str]):
    """Maps each rejected row to the first reason why it cannot be read."""

    def add(self, rows: Iterable[int], reason: str | Callable[[int], str]) -> None:
        for row in map(int, rows):
            if row not in self:
                self[row] = reason if isinstance(reason, str) else reason(row)


@dataclass
class Records:
    """A batch of raw rows. A rejected row keeps its position, and is listed in `problems`."""

    columns: dict[str, pa.Array]
    lines: np.ndarray  # each row's line, counted from 0 at the start of this batch
    line_count: int
    problems: Problems = field(default_factory=Problems)
    text: pa.Array | None = None  # each row's first line, if it comes from a text file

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


def rebatch(batches: Iterable[pa.RecordBatch], size: int) -> Iterator[pa.RecordBatch]:
    """Yields the rows in batches of about `size` bytes. Only one row can be 1.5 times that."""
    pending: list[pa.RecordBatch] = []
    rows = total = 0
    for batch in batches:
        for part, part_size in _halve_to_size(batch, size):
            if pending and (total + part_size > size or rows + len(part) > MAX_BATCH_ROWS):
                yield _concat_and_clear(pending)
                rows = total = 0
            pending.append(part)
            rows, total = rows + len(part), total + part_size
    if pending:
        yield _concat_and_clear(pending)


def _halve_to_size(batch: pa.RecordBatch, size: int) -> Iterator[tuple[pa.RecordBatch, int]]:
    """Halves a batch until the parts are small enough, since its rows may differ in size."""
    total = batch.get_total_buffer_size()  # many times faster than `nbytes`, but wrong for a slice
    if len(batch) > 1 and total > 1.5 * size:
        middle = len(batch) // 2
        for half in (batch.slice(0, middle), batch.slice(middle)):
            yield from _halve_to_size(pa.concat_batches([half]), size)  # a copy, not a slice
    elif len(batch):
        yield batch, total


def _concat_and_clear(parts: list[pa.RecordBatch]) -> pa.RecordBatch:
    """Empties the list, so that the parts are freed while the whole batch is in use."""
    batch = parts[0] if len(parts) == 1 else pa.concat_batches(parts)
    parts.clear()
    return batch


def folder_columns(url: str, stored: Iterable[str] = ()) -> dict[str, str | None]:
    """Returns the columns that a path's `name=value` folders add to those `stored` in the file."""
    folders = dict(split_folder(folder) for folder in url.split("/")[:-1] if "=" in folder)
    in_file = set(map(simplify, stored)) if folders else set()
    return {name: value for name, value in folders.items() if simplify(name) not in in_file}


def split_folder(folder: str) -> tuple[str, str | None]:
    """Returns the name and the value of a `name=value` folder, as Hive and Spark write one."""
    name, value = folder.split("=", 1)
    return unquote(name), None if value == NULL_FOLDER else unquote(value)


@functools.lru_cache(maxsize=4096)  # each file asks for the same names
def simplify(name: str) -> str:
    """Returns a column name in lower case, with `_` for each run of spaces, `_` and `-`."""
    return _WORD_GAP.sub("_", name.strip().casefold())


@functools.lru_cache(maxsize=4096)
def joined_words(name: str) -> str:
    """Returns what `video_id`, `videoId` and `VideoID` have in common."""
    return _INNER_GAP.sub("", simplify(name))


def spellings_of(name: str, present: Iterable[str], wanted: Collection[str] = ()) -> list[str]:
    """Returns the names that match a column, except any that match another wanted one better."""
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
    """Returns the position of each required column, and refuses a file that lacks one."""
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
