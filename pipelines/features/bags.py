"""Holds encoded rows. A field has a bag of weighted ids, a dense value, or both."""

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

MISSING, UNKNOWN, FIRST_ID = 0, 1, 2  # the first rows of every table
IDS, WEIGHTS, VALUE = "ids", "weights", "value"  # a field's columns are named `ids:NAME` and so on


class Column(NamedTuple):
    """Holds one value for each row or, with `lengths`, each row's list of values, end to end."""

    values: np.ndarray
    lengths: np.ndarray | None = None

    def to_arrow(self) -> pa.Array:
        if self.lengths is None:
            return pa.array(self.values)
        offsets = np.zeros(len(self.lengths) + 1, np.int32)
        offsets[1:] = self.lengths.cumsum()
        return pa.ListArray.from_arrays(offsets, pa.array(self.values))


@dataclass
class EncodedRows:
    """Holds encoded columns in NumPy.

    For a few rows, Arrow's arrays cost more to make than to use.
    """

    columns: dict[str, Column]
    count: int

    def __len__(self) -> int:
        return self.count

    @property
    def column_names(self) -> Collection[str]:
        return self.columns.keys()


Encoded: TypeAlias = EncodedRows | pa.RecordBatch


def as_arrow(rows: Encoded) -> pa.RecordBatch:
    if isinstance(rows, EncodedRows):
        return pa.record_batch({key: column.to_arrow() for key, column in rows.columns.items()})
    return rows


def column_of(rows: Encoded, key: str) -> Column:
    if isinstance(rows, EncodedRows):
        return rows.columns[key]
    column = rows[key]
    is_list = isinstance(column, pa.ListArray)
    return Column(flat(column), np.diff(column.offsets.to_numpy()) if is_list else None)


@dataclass
class Bag:
    """Holds one field's ids, row after row. By default each row has one id, of weight 1."""

    ids: np.ndarray
    lengths: np.ndarray | None = None
    weights: np.ndarray | None = None

    def columns(self, name: str) -> dict[str, Column]:
        columns = {f"{IDS}:{name}": Column(self.ids.astype(np.int32, copy=False), self.lengths)}
        if self.weights is not None:
            weights = self.weights.astype(np.float32, copy=False)
            columns[f"{WEIGHTS}:{name}"] = Column(weights, self.lengths)
        return columns


@dataclass
class Bags:
    """Holds several fields' bags: all rows of the first field, then of the second, and so on."""

    ids: np.ndarray
    weights: np.ndarray
    lengths: np.ndarray  # (fields, rows)


class GatheredFields(NamedTuple):
    names: tuple[str, ...]
    numeric: tuple[str, ...]
    weighted: Collection[str]
    listed: Collection[str]  # those whose rows may have several ids


class GatheredRows(EncodedRows):
    """Holds encoded rows whose bags lie end to end already, as a network's pooling takes them."""

    def __init__(
        self, fields: GatheredFields, bags: Bags, sizes: np.ndarray, numbers: np.ndarray
    ) -> None:
        """`sizes` counts each field's ids. `numbers` has NaN for a missing dense value."""
        self.fields, self.bags, self.sizes, self.numbers = fields, bags, sizes, numbers
        self.count = bags.lengths.shape[1]

    @functools.cached_property
    def columns(self) -> dict[str, Column]:  # type: ignore[override]
        fields, ids, columns, start = self.fields, self.bags.ids.astype(np.int32), {}, 0
        ends = self.sizes.cumsum().tolist()
        for name, lengths, end in zip(fields.names, self.bags.lengths, ends, strict=True):
            own = lengths if name in fields.listed else None
            columns[f"{IDS}:{name}"] = Column(ids[start:end], own)
            if name in fields.weighted:
                columns[f"{WEIGHTS}:{name}"] = Column(self.bags.weights[start:end], own)
            start = end
        values = zip(fields.numeric, np.where(np.isnan(self.numbers), 0, self.numbers), strict=True)
        return columns | {f"{VALUE}:{name}": Column(own) for name, own in values}


def side_by_side(first: EncodedRows, second: EncodedRows) -> EncodedRows:
    """Joins two sets of columns of the same rows."""
    return EncodedRows(first.columns | second.columns, first.count)


def flat(column: pa.Array) -> np.ndarray:
    return (column.flatten() if pa.types.is_list(column.type) else column).to_numpy()


def with_ids(rows: pa.RecordBatch, field: str, ids: np.ndarray) -> pa.RecordBatch:
    """Replaces a field's ids, given end to end as `flat` gives them."""
    at = rows.schema.get_field_index(f"{IDS}:{field}")
    column, values = rows[at], pa.array(ids)
    if isinstance(column, pa.ListArray):
        offsets = column.offsets.to_numpy()
        values = pa.ListArray.from_arrays(offsets - offsets[0], values)
    return rows.set_column(at, rows.schema.field(at), values.cast(column.type))


def take_rows(rows: pa.RecordBatch, places: np.ndarray) -> pa.RecordBatch:
    """Does what `rows.take(places)` does.

    That is slow for lists, since it copies them one by one.
    """
    columns, wanted = [], pa.array(places)
    offsets = taken_offsets = items = None
    for column in rows.columns:
        if not isinstance(column, pa.ListArray):
            columns.append(column.take(wanted))
            continue
        if offsets is None or not column.offsets.equals(offsets):  # weights follow their ids
            offsets = column.offsets
            taken_offsets, items = _items_of(offsets.to_numpy(), places)
        columns.append(pa.ListArray.from_arrays(taken_offsets, column.values.take(items)))
    return pa.record_batch(columns, rows.schema)


def _items_of(offsets: np.ndarray, places: np.ndarray) -> tuple[pa.Array, pa.Array]:
    """Returns the new offsets of the lists that are taken, and the positions of their items."""
    starts = offsets.take(places)
    lengths = offsets[1:].take(places) - starts
    taken = np.zeros(len(places) + 1, np.int32)
    np.cumsum(lengths, out=taken[1:])
    items = np.repeat(starts - taken[:-1], lengths) + np.arange(taken[-1], dtype=np.int32)
    return pa.array(taken), pa.array(items)


def bags_of(rows: Encoded, fields: Sequence[str]) -> Bags:
    """Gathers these fields' bags, with no Python work for each row."""
    if not fields:
        return Bags(
            np.zeros(0, np.int64), np.zeros(0, np.float32), np.zeros((0, len(rows)), np.int32)
        )
    keys, columns = set(rows.column_names), [column_of(rows, f"{IDS}:{name}") for name in fields]
    ids = np.concatenate([column.values for column in columns], dtype=np.int64)
    weights, lengths = np.empty(len(ids), np.float32), np.empty((len(fields), len(rows)), np.int32)
    weights.fill(1)
    lengths.fill(1)
    start = 0
    for at, (name, column) in enumerate(zip(fields, columns, strict=True)):
        stop = start + len(column.values)
        if column.lengths is not None:
            lengths[at] = column.lengths
        if f"{WEIGHTS}:{name}" in keys:
            weights[start:stop] = column_of(rows, f"{WEIGHTS}:{name}").values
        start = stop
    return Bags(ids, weights, lengths)


def places_of(rows: Encoded, sequence: str, length: int) -> Bags:
    """Returns a bag of one id, or none, for each position in a history.

    The newest entry is the last.
    """
    values, lengths = column_of(rows, f"{IDS}:{sequence}")
    assert lengths is not None
    ages = np.arange(length, 0, -1)[:, None]
    filled = ages <= lengths  # (length, rows)
    ids = values[(np.cumsum(lengths) - ages)[filled]]
    return Bags(ids.astype(np.int64), np.ones(len(ids), np.float32), filled.astype(np.int32))


def joined(parts: Sequence[Bags]) -> Bags:
    if len(parts) == 1:
        return parts[0]
    return Bags(
        np.concatenate([part.ids for part in parts]),
        np.concatenate([part.weights for part in parts]),
        np.concatenate([part.lengths for part in parts]),
    )


def dense_values(rows: Encoded, widths: Mapping[str, int]) -> np.ndarray:
    """Returns (rows, the sum of the fields' widths). A missing vector becomes zeros."""
    values = np.zeros((len(rows), sum(widths.values())), np.float32)
    start = 0
    for name, width in widths.items():
        numbers, lengths = column_of(rows, f"{VALUE}:{name}")
        if lengths is None:
            values[:, start] = numbers
        else:
            values[lengths > 0, start : start + width] = numbers.reshape(-1, width)
        start += width
    return values
