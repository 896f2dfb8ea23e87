"""Timelines, in which joins and aggregates are both stored, and the base class of the two.

A timeline is a batch of rows sorted by the columns `key` and `time`. A large one is stored in
parts, each with a range of keys. A log row looks up its key at a cutoff time, and sees only the
timeline's rows from before that time. An aggregate has one timeline for each segment of time.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Self

import numpy as np
import pyarrow as pa

from xdeepfm.pipelines.artifacts.lookups import Entry, IdRule, Part
from xdeepfm.pipelines.lookups.columns import NO_KEY, format_time
from xdeepfm.pipelines.readers.records import Problems
from xdeepfm.pipelines.runtime import sorting

MANY_KEYS = 1024  # a search for fewer keys than this is dominated by its number of calls


class Timeline:
    """The rows of one part. Each column is converted to NumPy once, and not for each request."""

    def __init__(self, rows: pa.RecordBatch) -> None:
        self.rows = rows
        self._columns: dict[str, np.ndarray] = {}

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._columns:
            self._columns[name] = self.rows[name].to_numpy()
        return self._columns[name]

    def key_ranges(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the positions at which each key's rows start and end."""
        stored = self["key"]
        if len(keys) < MANY_KEYS or not _is_sorted(keys):
            return stored.searchsorted(keys, "left"), stored.searchsorted(keys, "right")
        # An as-of join's keys are sorted, so they repeat, and lie close together in the timeline.
        firsts = np.flatnonzero(is_first(keys))
        distinct, copies = keys[firsts], np.diff(firsts, append=len(keys))
        offset = stored.searchsorted(distinct[0])
        near = stored[offset : stored.searchsorted(distinct[-1], "right")]
        starts, ends = near.searchsorted(distinct, "left"), near.searchsorted(distinct, "right")
        return (starts + offset).repeat(copies), (ends + offset).repeat(copies)

    def bisect(self, starts: np.ndarray, ends: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Returns, in each range of rows, the first at or after the time, or else its end."""
        stored, earlier, last = self["time"], starts - 1, ends - 1
        for bit in reversed(range(int((ends - starts).max(initial=0)).bit_length())):
            further = np.minimum(earlier + (1 << bit), last)
            earlier += (further - earlier) * (stored[further] < times)  # `np.where` would branch
        return earlier + 1

    def before(self, column: str, positions: np.ndarray) -> np.ndarray:
        """Returns the column's value in the row before each position, or 0 before the first row."""
        values = self[column]
        return values[positions - 1] * (positions > 0) if len(values) else np.zeros_like(positions)


OpenPart = Callable[[Part], Timeline]


class Lookup:
    """A join or an aggregate."""

    name: str
    setting: str  # the config key that declares it, such as data.joins.items
    fingerprint: str  # of the options that decide what is stored; models that agree share the files
    keys: list[str]  # the columns by which a row is looked up
    outputs: list[str]  # the columns that it adds
    needs_time: bool  # whether a row with no time is rejected from training
    reads_time: bool  # whether a row's time, if it has one, may change its values
    ids = IdRule()

    def with_ids(self, rule: IdRule) -> Self:
        """Returns a copy that reads its id columns by the given rule."""
        changed = copy.copy(self)
        changed.ids = rule
        return changed

    def input_columns(self) -> list[str]:
        """Returns the columns that the lookup reads from the log, apart from the time."""
        return self.keys

    def id_columns(self) -> list[str]:
        """Returns the input columns that are read as ids."""
        return self.keys

    def depends_on_time(self, entry: Entry) -> bool:
        return self.needs_time

    def default_time(self, entry: Entry, now: int) -> int:
        """Returns the time at which a row that has none is looked up."""
        return now

    def cutoff_times(self, times: np.ndarray, entry: Entry) -> np.ndarray:
        """Returns, for log rows at these times, the time before which each sees the timeline."""
        raise NotImplementedError

    def search(
        self, entry: Entry, open_part: OpenPart, keys: np.ndarray, cutoff_times: np.ndarray
    ) -> pa.RecordBatch:
        """Returns one row of results for each key and cutoff time. It opens only what it needs."""
        raise NotImplementedError

    def found_values(
        self, results: pa.RecordBatch, has_key: np.ndarray, priors: Mapping[str, float]
    ) -> dict[str, pa.Array]:
        """Turns the results of `search` into values that all rows with that cutoff time share."""
        raise NotImplementedError

    def at_times(self, values: dict[str, pa.Array], times: np.ndarray) -> dict[str, pa.Array]:
        """Turns `found_values` into the columns of rows that have these times."""
        return values

    def output_values(
        self,
        results: pa.RecordBatch,
        has_key: np.ndarray,
        times: np.ndarray,
        priors: Mapping[str, float],
    ) -> dict[str, pa.Array]:
        """Turns the results of `search` into the columns that are added to the rows."""
        return self.at_times(self.found_values(results, has_key, priors), times)

    def reject_expired(
        self, keys: np.ndarray, cutoff_times: np.ndarray, entry: Entry, problems: Problems
    ) -> None:
        """Rejects rows from before the retention period, which must not be given newer values."""
        if entry.since is not None:
            problems.add(
                np.flatnonzero((cutoff_times < entry.since) & (keys != NO_KEY)),
                f"its time is before {format_time(entry.since)}, and the lookups no longer have "
                f"{self.setting} as it was then. Give its value in the row, or raise data.backfill "
                "and run `xdeepfm refresh --rebuild`",
            )


def sort_order(*columns: np.ndarray) -> np.ndarray:
    """Returns the stable order that sorts rows by these int64 columns, the first of them first."""
    order = None
    for column in reversed(columns):
        values = column if order is None else column[order]
        if not _is_sorted(values):
            own = sorting.sort_order(values)
            order = own if order is None else order[own]
    return np.arange(len(columns[0])) if order is None else order


def _is_sorted(values: np.ndarray) -> bool:
    return bool((values[1:] >= values[:-1]).all())


def is_first(*columns: np.ndarray) -> np.ndarray:
    """Returns whether each row differs from the row before it."""
    first = np.zeros(len(columns[0]), bool)
    first[:1] = True
    for values in columns:
        first[1:] |= values[1:] != values[:-1]
    return first


def places_in_runs(is_start: np.ndarray) -> np.ndarray:
    """Returns each row's distance from the last row at which `is_start` is true."""
    places = np.arange(len(is_start))
    return places - np.maximum.accumulate(np.where(is_start, places, 0))


def by_part(count: int, keys: np.ndarray, rows: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yields the number of each part that holds any of these rows' keys, with those rows."""
    if count == 1 or not len(rows):
        yield 0, rows
        return
    numbers = part_of(keys[rows], count)
    for number in np.flatnonzero(np.bincount(numbers)).tolist():
        yield number, rows[numbers == number]


def part_of(keys: np.ndarray, parts: int | np.ndarray) -> np.ndarray:
    """Returns the part that holds each key. The number of parts is a power of two.

    Keys are hashes, so their leading bits cut them into ranges that fill evenly.
    """
    return ((keys >> 32) + 2**31) * parts >> 32
