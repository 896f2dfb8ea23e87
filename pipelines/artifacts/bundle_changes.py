"""Finds what differs between a new model's tables and vocabulary and those of its parent's bundle.

The stored bits are compared, so nothing is assumed about which rows training has touched.
overlay.py describes the arrays that hold the changes, and reads them.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import IO

import numpy as np

from xdeepfm.pipelines.artifacts.arrays import BlockedArray, StoredTable, stored_dtype
from xdeepfm.pipelines.artifacts.overlay import (
    IDS,
    KEYS,
    REMOVED,
    BundleArrays,
    KeysAndIds,
    TableRows,
    VocabularyIndex,
    first_rows,
)


@dataclass(frozen=True)
class NewContent:
    """The tables and the vocabulary of a bundle that is being written."""

    table_rows: TableRows
    widths: Mapping[str, int]  # by group
    dtype: str  # `export.tables`
    table_blocks: Callable[[str, str], Iterable[np.ndarray]]  # float32 rows, by group and table
    vocabulary_blocks: Callable[[], Iterable[KeysAndIds]]  # in the order of the keys


def find_changes(
    new: NewContent, parent: BundleArrays, allowance: int, scratch: IO[bytes]
) -> dict[str, BlockedArray] | None:
    """Returns the arrays of changes, which `scratch` holds until they are written.

    Returns None if they take more bytes than the allowance, or if a group has another form.
    """
    if not all(_has_same_form(new, parent, group) for group in new.table_rows):
        return None
    spool = _Spool(scratch)
    for name, block in _changed_blocks(new, parent):
        spool.add(name, block)
        if scratch.tell() > allowance:
            return None
    return spool.arrays()


def _has_same_form(new: NewContent, parent: BundleArrays, group: str) -> bool:
    if group not in parent.table_rows:
        return False
    old, width = parent.base_tables[group], new.widths[group]
    return len(old) > 0 and (old.shape[1], old.dtype) == (width, stored_dtype(new.dtype, width))


def _changed_blocks(new: NewContent, parent: BundleArrays) -> Iterator[tuple[str, np.ndarray]]:
    """Yields the arrays of changes in blocks, each with its array's name."""
    for group, tables in new.table_rows.items():
        old, old_rows = parent.table(group), parent.table_rows[group]
        old_starts = first_rows(old_rows)
        yield from old.take(np.zeros(0, np.int64)).arrays(f"tables/{group}").items()
        for table in sorted(tables):
            start = 0
            for block in new.table_blocks(group, table):
                stored = StoredTable.of(block, new.dtype)
                common = np.arange(start, min(start + len(block), old_rows.get(table, 0)))
                rows = _differing_rows(stored, old.take(common + old_starts.get(table, 0)))
                yield f"rows/{group}/{table}", (rows + start).astype(np.int32)
                yield from stored.take(rows).arrays(f"tables/{group}").items()
                start += len(block)
    for keys, ids in _changed_keys(new.vocabulary_blocks(), parent.vocabulary):
        yield KEYS, keys
        yield IDS, ids


def _differing_rows(new: StoredTable, old: StoredTable) -> np.ndarray:
    """Returns the rows of `new` whose bits differ from those of `old`, or that lie beyond it."""
    differs, count = np.ones(len(new.values), bool), len(old.values)
    bits = f"u{new.values.itemsize}"
    differs[:count] = (new.values[:count].view(bits) != old.values.view(bits)).any(1)
    if new.scales is not None:
        differs[:count] |= new.scales[:count] != old.scales
    return differs.nonzero()[0]


def _changed_keys(blocks: Iterable[KeysAndIds], old: VocabularyIndex) -> Iterator[KeysAndIds]:
    after = None
    for keys, ids in blocks:
        if len(keys):
            yield _key_differences(keys, ids, *old.between(after, keys[-1]))
            after = keys[-1]
    beyond, _ = old.between(after, None)
    yield beyond, np.full(len(beyond), REMOVED, np.int32)


def _key_differences(
    keys: np.ndarray, ids: np.ndarray, old_keys: np.ndarray, old_ids: np.ndarray
) -> KeysAndIds:
    """Compares two vocabularies over a range that ends at the last of the new `keys`."""
    places = keys.searchsorted(old_keys)
    stays = keys[places] == old_keys
    differs = np.ones(len(keys), bool)
    differs[places[stays]] = ids[places[stays]] != old_ids[stays]
    changed = np.concatenate([keys[differs], old_keys[~stays]])
    changed_ids = np.full(len(changed), REMOVED, np.int32)
    changed_ids[: differs.sum()] = ids[differs]
    order = changed.argsort(kind="stable")
    return changed[order], changed_ids[order]


@dataclass
class _Spool:
    """Keeps arrays in a file as they grow, since a safetensors file starts with their shapes."""

    file: IO[bytes]
    _empty: dict[str, np.ndarray] = field(default_factory=dict)  # each array with no rows
    _blocks: dict[str, list[tuple[int, int]]] = field(default_factory=dict)  # position and rows

    def add(self, name: str, block: np.ndarray) -> None:
        self._empty[name] = block[:0].copy()
        self._blocks.setdefault(name, []).append((self.file.tell(), len(block)))
        self.file.write(block.tobytes())

    def arrays(self) -> dict[str, BlockedArray]:
        arrays = {}
        for name, empty in self._empty.items():
            shape = sum(rows for _, rows in self._blocks[name]), *empty.shape[1:]
            arrays[name] = BlockedArray(empty.dtype, shape, self._read(name))
        return arrays

    def _read(self, name: str) -> Iterator[np.ndarray]:
        empty = self._empty[name]
        for position, rows in self._blocks[name]:
            block = np.empty((rows, *empty.shape[1:]), empty.dtype)
            self.file.seek(position)
            yield np.frombuffer(self.file.read(block.nbytes), empty.dtype).reshape(block.shape)
