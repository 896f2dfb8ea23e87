"""Encoded rows. A field holds a bag of ids, each with a weight, or a dense value, or both."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from xdeepfm.pipelines.io.readers.records import Array

MISSING, UNKNOWN, FIRST_ID = 0, 1, 2  # the first rows of every table
IDS, WEIGHTS, VALUE = "ids", "weights", "value"  # a field's columns are named `ids:NAME` and so on


@dataclass
class Bag:
    """One field's ids, row after row. By default a row has one id, of weight 1."""

    ids: Array
    lengths: Array | None = None
    weights: Array | None = None

    def columns(self, name: str) -> dict[str, pa.Array]:
        columns = {f"{IDS}:{name}": pa.array(self.ids.astype(np.int32, copy=False))}
        if self.weights is not None:
            columns[f"{WEIGHTS}:{name}"] = pa.array(self.weights.astype(np.float32, copy=False))
        if self.lengths is None:
            return columns
        offsets = np.append(0, np.cumsum(self.lengths)).astype(np.int32)
        return {key: pa.ListArray.from_arrays(offsets, values) for key, values in columns.items()}


@dataclass
class Bags:
    """Several fields' bags: all rows of the first field, then all of the second, and so on."""

    ids: Array
    weights: Array
    lengths: Array  # (fields, rows)


def flat(column: pa.Array) -> Array:
    return (column.flatten() if pa.types.is_list(column.type) else column).to_numpy()


def take_rows(rows: pa.RecordBatch, places: Array) -> pa.RecordBatch:
    """As `rows.take(places)`, which is slow for lists, since it copies them one by one."""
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


def _items_of(offsets: Array, places: Array) -> tuple[pa.Array, pa.Array]:
    """The offsets of the lists at these places once they are taken, and their items' places."""
    starts = offsets.take(places)
    lengths = offsets[1:].take(places) - starts
    taken = np.zeros(len(places) + 1, np.int32)
    np.cumsum(lengths, out=taken[1:])
    items = np.repeat(starts - taken[:-1], lengths) + np.arange(taken[-1], dtype=np.int32)
    return pa.array(taken), pa.array(items)


def bags_of(rows: pa.RecordBatch, fields: Sequence[str]) -> Bags:
    """With no Python work per row."""
    if not fields:
        return Bags(
            np.zeros(0, np.int64), np.zeros(0, np.float32), np.zeros((0, len(rows)), np.int32)
        )
    columns = dict(zip(rows.schema.names, rows.columns, strict=True))
    ids = [flat(columns[f"{IDS}:{name}"]) for name in fields]
    weights = np.ones(sum(map(len, ids)), np.float32)
    lengths = np.ones((len(fields), len(rows)), np.int32)
    start = 0
    for at, name in enumerate(fields):
        if isinstance(column := columns[f"{IDS}:{name}"], pa.ListArray):
            lengths[at] = np.diff(column.offsets.to_numpy())
        if f"{WEIGHTS}:{name}" in columns:
            weights[start : start + len(ids[at])] = flat(columns[f"{WEIGHTS}:{name}"])
        start += len(ids[at])
    return Bags(np.concatenate(ids, dtype=np.int64), weights, lengths)


def places_of(rows: pa.RecordBatch, sequence: str, length: int) -> Bags:
    """A bag for each of a history's places, with one id or none. The newest has the last place."""
    column = rows[f"{IDS}:{sequence}"]
    ages = np.arange(length, 0, -1)[:, None]
    offsets = column.offsets.to_numpy()
    filled = ages <= np.diff(offsets)  # (length, rows)
    ids = column.values.to_numpy()[(offsets[1:] - ages)[filled]]
    return Bags(ids.astype(np.int64), np.ones(len(ids), np.float32), filled.astype(np.int32))


def joined(parts: Sequence[Bags]) -> Bags:
    if len(parts) == 1:
        return parts[0]
    return Bags(
        np.concatenate([part.ids for part in parts]),
        np.concatenate([part.weights for part in parts]),
        np.concatenate([part.lengths for part in parts]),
    )


def dense_values(rows: pa.RecordBatch, widths: Mapping[str, int]) -> Array:
    """(rows, the sum of the fields' widths). A missing vector is zeros."""
    values = np.zeros((len(rows), sum(widths.values())), np.float32)
    start = 0
    for name, width in widths.items():
        column = rows[f"{VALUE}:{name}"]
        if isinstance(column, pa.ListArray):
            present = np.diff(column.offsets.to_numpy()) > 0
            values[present, start : start + width] = flat(column).reshape(-1, width)
        else:
            values[:, start] = column.to_numpy()
        start += width
    return values
