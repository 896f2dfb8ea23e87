"""Reads a chained bundle's tables and vocabulary: a whole copy, with changes laid over it.

When a bundle is opened, the changes of all its links are merged into one *overlay*. A lookup
therefore costs the same however long the chain is, and the whole copy is never written to.

A file of changes, and an overlay too, has these arrays:

- `rows/GROUP/TABLE`: the sorted numbers of a table's rows that changed;
- `tables/GROUP`, and for int8 its scales: their values, with the tables sorted by name;
- `vocabulary/keys` and `vocabulary/ids`: the sorted keys that changed, and their ids or `REMOVED`.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from xdeepfm.pipelines.artifacts.arrays import BlockedArray, StoredTable

Arrays = Mapping[str, np.ndarray]
TableRows = dict[str, dict[str, int]]  # by group and table, in the order in which they are stored
KeysAndIds = tuple[np.ndarray, np.ndarray]
KEYS, IDS, FILTER = "vocabulary/keys", "vocabulary/ids", "vocabulary/filter"
REMOVED = -1
BLOCK_VALUES = 2**22
PAGE_BITS = 4  # see `ChangedTable`


def first_rows(rows: Mapping[str, int]) -> dict[str, int]:
    """Returns where each table starts, if tables with these numbers of rows lie end to end."""
    return dict(zip(rows, itertools.accumulate(rows.values(), initial=0), strict=False))


@dataclass(frozen=True)
class ChangedTable:
    """One group's tables, of which some rows are in an overlay.

    Count the overlay's rows as following those of `base`. A row then lies at its id plus an offset,
    which for an unchanged row is how far its table has moved as the tables before it grew. The
    offsets are in pages, and a table's pages that have no changed row share one.
    """

    base: StoredTable
    changed: StoredTable
    pages: np.ndarray  # for each page: what to add to an id to find its offset
    offsets: np.ndarray
    count: int  # of the rows in all the tables

    def take(self, ids: np.ndarray) -> StoredTable:
        places = ids + self.offsets.take(ids + self.pages.take(ids >> PAGE_BITS))
        base, changed = self.base, self.changed
        (at,) = (places >= len(base.values)).nonzero()
        in_overlay = places.take(at) - len(base.values)
        values = base.values.take(places, 0, mode="clip")
        _as_items(values)[at] = _as_items(changed.values).take(in_overlay)
        if base.scales is None or changed.scales is None:
            return StoredTable(values)
        scales = base.scales.take(places, mode="clip")
        scales[at] = changed.scales.take(in_overlay)
        return StoredTable(values, scales)

    def rows(self, ids: np.ndarray) -> np.ndarray:
        """Returns the rows for these ids as float32."""
        return self.take(ids).as_float32()


def _as_items(rows: np.ndarray) -> np.ndarray:
    """Views each row as one item, which NumPy moves several times faster than a row."""
    return rows.view(f"V{rows.shape[1] * rows.itemsize}")[:, 0]


@dataclass(frozen=True)
class VocabularyIndex:
    """A whole copy's sorted keys and their ids, and any overlay that corrects them."""

    keys: np.ndarray
    ids: np.ndarray
    overlay: Arrays | None = None

    def correct(self, wanted: np.ndarray, found: np.ndarray, unknown: int) -> np.ndarray:
        """Corrects, in place, the ids that were `found` for some keys in the whole copy."""
        if self.overlay is None:
            return found
        keys, may_have_changed = self.overlay[KEYS], self.overlay[FILTER]
        (at,) = may_have_changed.take(wanted & (len(may_have_changed) - 1)).nonzero()
        if len(at):
            suspects = wanted.take(at)
            places = keys.searchsorted(suspects)
            has_changed = keys.take(places, mode="clip") == suspects
            ids = self.overlay[IDS].take(places[has_changed])
            found[at[has_changed]] = np.where(ids == REMOVED, unknown, ids)
        return found

    def between(self, after: int | None, last: int | None) -> KeysAndIds:
        """Returns the keys above `after` and up to `last`, with their ids. None is no limit."""

        def cut(keys: np.ndarray, ids: np.ndarray) -> KeysAndIds:
            limits = (None if key is None else keys.searchsorted(key, "right") for key in ends)
            part = slice(*limits)
            return keys[part], ids[part]

        ends = after, last
        keys, ids = cut(self.keys, self.ids)
        if self.overlay is None:
            return keys, ids
        changed_keys, changed_ids = cut(self.overlay[KEYS], self.overlay[IDS])
        keys, places = _latest([keys, changed_keys])
        ids = np.concatenate([ids, changed_ids])[places]
        return keys[ids != REMOVED], ids[ids != REMOVED]

    def blocks(self) -> Iterator[KeysAndIds]:
        ends = [None, *self.keys[BLOCK_VALUES::BLOCK_VALUES].tolist(), None]
        return itertools.starmap(self.between, itertools.pairwise(ends))


@dataclass(frozen=True)
class BundleArrays:
    """The content of an open bundle. It is memory-mapped, and outlives the bundle's files."""

    network: Arrays
    base_tables: Arrays
    vocabulary: VocabularyIndex
    table_rows: TableRows
    overlay: Arrays | None = None

    def table(self, group: str) -> StoredTable | ChangedTable:
        base = StoredTable.among(self.base_tables, group)
        if self.overlay is None:
            return base
        changed = StoredTable.among(self.overlay, f"tables/{group}")
        pages, offsets = self.overlay[f"pages/{group}"], self.overlay[f"offsets/{group}"]
        return ChangedTable(base, changed, pages, offsets, sum(self.table_rows[group].values()))

    def whole_tables(self) -> dict[str, BlockedArray]:
        """Returns the arrays that a whole bundle's tables file would have."""
        if self.overlay is None:
            return {name: BlockedArray.of(array) for name, array in self.base_tables.items()}

        def blocks(group: str, name: str, count: int) -> Iterator[np.ndarray]:
            step = max(1, BLOCK_VALUES // self.base_tables[group].shape[1])
            for start in range(0, count, step):
                rows = self.table(group).take(np.arange(start, min(count, start + step)))
                yield rows.arrays(group)[name]

        whole = {}
        for group, tables in self.table_rows.items():
            count = sum(tables.values())
            for name, array in StoredTable.among(self.base_tables, group).arrays(group).items():
                shape = count, *array.shape[1:]
                whole[name] = BlockedArray(array.dtype, shape, blocks(group, name, count))
        return whole

    def whole_vocabulary(self) -> dict[str, BlockedArray]:
        """Returns the arrays that a whole bundle's vocabulary file would have."""
        blocks = self.vocabulary.blocks
        shape = (sum(len(keys) for keys, _ in blocks()),)
        return {
            "keys": BlockedArray(np.int64, shape, (keys for keys, _ in blocks())),
            "ids": BlockedArray(np.int32, shape, (ids for _, ids in blocks())),
        }


# Merging


def merge(changes: Sequence[Arrays], base: TableRows, now: TableRows) -> dict[str, BlockedArray]:
    """Returns the overlay for changes, oldest first, of which the first may be an overlay itself.

    `base` describes the whole copy's tables, and `now` the last version's.
    """
    keys, places = _latest([each[KEYS] for each in changes])
    # One key in 16 or fewer passes this filter by chance, so most need no second search.
    may_have_changed = np.zeros(2 ** (16 * len(keys)).bit_length(), np.int8)
    may_have_changed[keys & (len(may_have_changed) - 1)] = 1
    overlay = {KEYS: BlockedArray.of(keys), FILTER: BlockedArray.of(may_have_changed)}
    overlay[IDS] = _gathered([each[IDS] for each in changes], places)
    for group, tables in now.items():
        rows, places = _latest_rows(changes, group, tables)
        for name in StoredTable.among(changes[-1], f"tables/{group}").arrays(f"tables/{group}"):
            overlay[name] = _gathered([each[name] for each in changes], places)
        pages, offsets = _index(rows, base[group], tables)
        arrays = {f"rows/{group}/{table}": numbers for table, numbers in rows.items()}
        arrays |= {f"pages/{group}": pages, f"offsets/{group}": offsets}
        overlay |= {name: BlockedArray.of(array) for name, array in arrays.items()}
    return overlay


def _latest(sorted_keys: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the distinct keys, and the last place of each among the arrays laid end to end."""
    keys = np.concatenate(sorted_keys)
    order = keys.argsort(kind="stable")  # which merges sorted runs in linear time
    keys = keys[order]
    is_last = np.ones(len(keys), bool)
    is_last[:-1] = keys[:-1] != keys[1:]
    return keys[is_last], order[is_last]


def _latest_rows(
    changes: Sequence[Arrays], group: str, tables: Mapping[str, int]
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Returns each table's changed rows, and the places of their latest values in `changes`.

    Rows and tables that the last version lacks are dropped. If one comes back, it is a change.
    """
    prefix, start = f"rows/{group}/", 0
    parts: dict[str, list[tuple[np.ndarray, int]]] = {table: [] for table in sorted(tables)}
    for each in changes:
        for name in sorted(name for name in each if name.startswith(prefix)):
            if (table := name.removeprefix(prefix)) in tables:
                parts[table].append((each[name][: each[name].searchsorted(tables[table])], start))
            start += len(each[name])
    rows, places = {}, [np.zeros(0, np.int64)]
    for table, found in parts.items():
        rows[table], latest = _latest([np.zeros(0, np.int32), *(numbers for numbers, _ in found)])
        ranges = (np.arange(first, first + len(numbers)) for numbers, first in found)
        places.append(np.concatenate([places[0], *ranges])[latest])
    return rows, np.concatenate(places)


def _gathered(arrays: Sequence[np.ndarray], places: np.ndarray) -> BlockedArray:
    """Returns the rows at some places among arrays that are laid end to end."""
    dtype, row_shape = arrays[-1].dtype, arrays[-1].shape[1:]

    def blocks() -> Iterator[np.ndarray]:
        step = max(1, BLOCK_VALUES // math.prod(row_shape))
        for first in range(0, len(places), step):
            wanted, start = places[first : first + step], 0
            block = np.empty((len(wanted), *row_shape), dtype)
            for array in arrays:
                (at,) = ((wanted >= start) & (wanted < start + len(array))).nonzero()
                block[at] = array.take(wanted[at] - start, 0)
                start += len(array)
            yield block

    return BlockedArray(dtype, (len(places), *row_shape), blocks())


def _index(
    changed: Mapping[str, np.ndarray], base: Mapping[str, int], now: Mapping[str, int]
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the `pages` and the `offsets` of a `ChangedTable`."""
    page_rows, count, base_count = 2**PAGE_BITS, sum(now.values()), sum(base.values())
    dtype: np.dtype = np.dtype(np.int32 if base_count + 2 * count < 2**31 - 2**20 else np.int64)
    first, first_in_base = first_rows(now), first_rows(base)
    starts = np.array(list(first.values()), dtype)
    # A table that the whole copy lacks has no unchanged row, so any offset does for it.
    moves = np.array([first_in_base.get(table, 0) for table in now], dtype) - starts
    parts = (rows.astype(dtype) + first[table] for table, rows in changed.items())
    ids = np.concatenate([starts[:0], *parts])

    # The first pages of offsets are the shared ones. A page in which a table starts has its own.
    page_starts = np.arange(0, count, page_rows, dtype=dtype)
    pages = (starts.searchsorted(page_starts, "right") - 1).astype(dtype)
    has_own = np.zeros(len(pages), bool)
    has_own[ids >> PAGE_BITS] = has_own[starts[starts < count] >> PAGE_BITS] = True
    (own,) = has_own.nonzero()
    offsets = np.concatenate([moves, moves[pages[own]]]).repeat(page_rows)
    pages[own] = np.arange(len(moves), len(moves) + len(own))
    pages = pages * page_rows - page_starts
    for start, move in zip(starts.tolist(), moves, strict=True):
        if start < count:
            place = start + pages[start >> PAGE_BITS]
            offsets[place : place + -start % page_rows] = move
    offsets[ids + pages[ids >> PAGE_BITS]] = base_count + np.arange(len(ids), dtype=dtype) - ids
    return pages, offsets
