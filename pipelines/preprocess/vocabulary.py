"""Turns value counts into ids, and stores the vocabulary. No vocabulary is collected or broadcast.

A value's key is a hash, so equal ranges of keys fill evenly, and each task takes one range. Ids are
given by falling count and then by key, in three steps:

1. Each range reports how many new values it has of each table and count.
2. A running sum of those sizes gives the rank at which each such group starts.
3. Each range numbers its values from those ranks. Rows that eviction has freed are used first.

A retraining version with a large vocabulary stores only the entries that changed.
vocabulary_output.py writes the files.
"""

import contextlib
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xdeepfm.configs.schema import Dataset, Retrain
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts import chains, dataset_files, vocabulary_chain
from xdeepfm.pipelines.artifacts.dataset import (
    Ageing,
    StoredDataset,
    to_hours,
)
from xdeepfm.pipelines.artifacts.vocabulary_chain import Header
from xdeepfm.pipelines.engine import blobs
from xdeepfm.pipelines.engine.base import Batches, Engine, Frame, Outputs, Result, grouped
from xdeepfm.pipelines.features import hashing
from xdeepfm.pipelines.features.bags import FIRST_ID
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.preprocess.parent_vocabulary import ParentChain, ParentVocabulary
from xdeepfm.pipelines.preprocess.vocabulary_output import (
    Destination,
    NewVocabulary,
    StoredVocabulary,
)

RANGE_BYTES = 2**25  # a task holds about this many bytes of entries
NO_ID = 0
GUARANTEED_ID = 1  # marks a value that gets an id whatever its count. Real ids are larger
# These stand for the partition of an entry that does not come from the log.
NO_PARTITION, IN_PARENT, GUARANTEED_IN_PARENT = -1, -2, -3
NOT_SEEN = 2**31 - 1  # the `idle` of an entry that asks for a value's id, but does not renew it
# An entry is a value with its count, and with the partition and the span that need its id. A span
# is some consecutive batches of a partition, and has the number of the first. `idle` is the number
# of hours since the value was last seen.
ENTRY = pa.schema({
    "table": pa.int32(), "key": pa.int64(), "value": pa.string(), "count": pa.int64(),
    "id": pa.int32(), "partition": pa.int32(), "span": pa.int32(), "idle": pa.int32(),
})  # fmt: skip
KEY_TO_ID = pa.schema({"key": pa.int64(), "id": pa.int32()})
_COUNT_ENTRY = pa.schema([ENTRY.field(name) for name in ("table", "key", "count", "id")])
# A group is the new values of one range, table and count. `rarity` is the negated count.
_GROUP = {"range": pa.int32(), "table": pa.int32(), "rarity": pa.int64()}
_GROUP_SIZES = pa.schema({**_GROUP, "size": pa.int64(), "ranker": pa.int32()})
_GROUP_RANKS = pa.schema({**_GROUP, "rank": pa.int64()})


def entry_batch(
    table: np.ndarray,
    key: np.ndarray,
    value: pa.Array,
    count: np.ndarray,
    ids: np.ndarray | int = NO_ID,
    partition: np.ndarray | int = NO_PARTITION,
    span: int = 0,
    idle: np.ndarray | int = 0,
) -> pa.RecordBatch:
    rest = [np.full(len(key), column, np.int32) for column in (ids, partition, span, idle)]
    return pa.record_batch([table, key, value, count, *rest], ENTRY)


def guaranteed_entries(table: str, table_number: int, values: pa.Array) -> pa.RecordBatch:
    """Returns entries for values that get an id even if no training row has them."""
    tables, counts = np.full(len(values), table_number, np.int32), np.zeros(len(values), np.int64)
    return entry_batch(tables, hashing.keys_in(table, values), values, counts, GUARANTEED_ID)


def merge_entries(entries: pa.Table) -> tuple[pa.RecordBatch, np.ndarray]:
    """Returns one entry for each value, sorted by key, and each given entry's position among them.

    Values of one table whose 64-bit keys collide are merged, since no lookup can tell them apart.
    """
    if not len(entries):
        return pa.RecordBatch.from_pylist([], entries.schema), np.zeros(0, np.int64)
    keys, tables = entries["key"].to_numpy(), entries["table"].to_numpy()
    order = np.argsort(keys)
    is_start = np.append(True, np.diff(keys[order]) != 0)
    if np.diff(tables[order])[~is_start[1:]].any():  # two tables share a key
        order = np.lexsort((tables, keys))
        is_start[1:] |= np.diff(tables[order]) != 0
    starts = np.flatnonzero(is_start)
    positions = np.empty(len(order), np.int64)
    positions[order] = np.cumsum(is_start) - 1

    columns = {
        "count": np.add.reduceat(entries["count"].to_numpy()[order], starts),
        "id": np.maximum.reduceat(entries["id"].to_numpy()[order], starts),
    }
    if "idle" in entries.column_names:
        columns["idle"] = np.minimum.reduceat(entries["idle"].to_numpy()[order], starts)
    firsts = pa.array(order[starts])
    for name in set(entries.column_names) - columns.keys():
        columns[name] = entries[name].take(firsts).combine_chunks()
    merged = pa.record_batch([columns[name] for name in entries.column_names], entries.schema)
    return merged, positions


@dataclass
class IdLimits:
    """Which values get an id, and which ids are available. Each array is indexed by table."""

    tables: list[str]
    min_count: np.ndarray
    first_new_id: np.ndarray  # the first beyond the parent's rows
    end: np.ndarray  # ids are below this
    free_row_urls: dict[str, str] = field(default_factory=dict)  # lists of reusable ids, by table

    @classmethod
    def of(
        cls, encoder: Encoder, defaults: Dataset, retrain: Retrain, parent: StoredDataset | None
    ) -> "IdLimits":
        tables = encoder.vocabularies()
        limits = np.zeros((3, len(tables)), np.int64)
        for number, name in enumerate(tables):
            feature = encoder.features[name]
            first_new_id, end = FIRST_ID, FIRST_ID + (feature.max_size or defaults.max_size)
            if parent and name in parent.fields:
                first_new_id = parent.fields[name].table_rows
                growth = max(retrain.least_growth, int(retrain.growth * (first_new_id - FIRST_ID)))
                end = min(end, first_new_id + growth)
            limits[:, number] = feature.min_count or defaults.min_count, first_new_id, end
        return cls(tables, limits[0], limits[1], limits[2])


@contextlib.contextmanager
def write(
    engine: Engine,
    entries: Frame,
    entry_bytes: int,
    limits: IdLimits,
    parent: StoredDataset | None,
    ageing: Ageing,
    build: str,
) -> Iterator[NewVocabulary]:
    """Writes the vocabulary of a frame of blobs of `ENTRY`, and of the parent's values."""
    folder, aged, free_rows = posixpath.dirname(build), None, {}
    if parent:
        aged = ParentVocabulary.of(parent, limits.tables, ageing)
        free_rows = aged.write_free_rows(engine, parent.fields, build)
        urls = {name: storage.join(folder, rows.path) for name, rows in free_rows.items()}
        limits = replace(limits, free_row_urls=urls)
    bits = ((entry_bytes + (aged.estimated_bytes if aged else 0)) // RANGE_BYTES).bit_length()
    header, chain = None, None
    if chains.version_of(build):
        days = ageing.age_after(parent.days) if parent else 0
        header = Header(days, bits, 0, limits.tables, ageing)
        chain = ParentChain.of(engine, parent, header, entry_bytes, folder) if parent else None
    destination = Destination(build, bits, header, chain)
    parent_sizes = dict(zip(limits.tables, (limits.first_new_id - FIRST_ID).tolist(), strict=True))
    with engine.cached(_assign_ids(engine, entries, limits, aged, destination)) as assigned:
        stored = StoredVocabulary.joined(engine.collect(assigned), parent_sizes)
        yield NewVocabulary(assigned, stored, free_rows, destination)


def _assign_ids(
    engine: Engine,
    entries: Frame,
    limits: IdLimits,
    parent: ParentVocabulary | None,
    destination: Destination,
) -> Frame:
    """Returns the step that writes the files. Its results are each range's `StoredVocabulary`."""
    bits = destination.bits
    counts = _entries_by_range(engine, entries, parent, bits, _COUNT_ENTRY)
    ranks = _group_ranks(engine, counts, 2**bits, limits)

    def assign(key_range: int, batches: Batches) -> Outputs:
        unpacked, group_ranks = [], []
        for batch in batches:
            unpacked.append(blobs.unpack(batch, ENTRY))
            group_ranks.append(batch["rank"].drop_null().to_numpy())
        received = pa.Table.from_batches(unpacked, ENTRY)
        values, positions = merge_entries(received)
        ids = _ids(values, np.concatenate(group_ranks), limits)
        outcome = _outcome(received, positions, values, ids)
        yield Result(destination.write_range(outcome, limits.tables, key_range))
        yield _ids_for_spans(received, ids[positions])

    both = _entries_by_range(engine, entries, parent, bits, ENTRY).union(ranks)
    schema = blobs.frame_schema("partition", "span")
    return engine.shuffle(both, ["range", "table", "rarity"], 2**bits, assign, schema)


def _entries_by_range(
    engine: Engine, entries: Frame, parent: ParentVocabulary | None, bits: int, columns: pa.Schema
) -> Frame:
    """Repacks some columns of the log's and the parent's entries, by the top bits of their keys."""

    def pack(batch: pa.RecordBatch) -> pa.RecordBatch:
        ranges = vocabulary_chain.key_ranges(batch["key"].to_numpy(), bits)
        return blobs.pack(batch.select(columns.names), range=ranges)

    def repack(batches: Batches) -> Batches:
        return (pack(blobs.unpack(batch, ENTRY)) for batch in batches)

    schema = blobs.frame_schema("range")
    by_range = engine.map(entries, repack, schema)
    if parent is None:
        return by_range
    return by_range.union(
        engine.generate(len(parent.urls), lambda file: map(pack, _inherited(parent, file)), schema)
    )


def _inherited(parent: ParentVocabulary, file_number: int) -> Batches:
    for stored in parent.entries(file_number):
        table = pc.index_in(stored["table"], pa.array(parent.tables)).to_numpy()
        keys, counts, guaranteed = (stored[n].to_numpy() for n in ("key", "count", "guaranteed"))
        ids, values = stored["id"].fill_null(NO_ID).to_numpy(), stored["value"].combine_chunks()
        partition = np.where(guaranteed, GUARANTEED_IN_PARENT, IN_PARENT)
        # The guarantee may have ended. If not, another entry renews the value.
        idle = vocabulary_chain.idle_hours(stored) + guaranteed * to_hours(parent.ageing.days)
        yield entry_batch(table, keys, values, counts, ids, partition, idle=idle)


def _group_ranks(engine: Engine, counts: Frame, ranges: int, limits: IdLimits) -> Frame:
    """Returns, for each group of new values, how many new values of its table come before it."""
    rankers = max(1, min(ranges, len(limits.tables)))

    def measure(key_range: int, batches: Batches) -> Batches:
        values, _ = merge_entries(blobs.unpack_all(batches, _COUNT_ENTRY))
        new, starts = _new_values(values, limits)
        tables = values["table"].to_numpy()[new[starts]]
        yield pa.record_batch(
            {
                "range": np.full(len(starts), key_range),
                "table": tables,
                "rarity": -values["count"].to_numpy()[new[starts]],
                "size": np.diff(starts, append=len(new)),
                "ranker": tables % rankers,
            }
        )

    def rank(_: int, batches: Batches) -> Batches:
        for _, table_batches in grouped(batches, "table"):
            total = 0
            for batch in table_batches:
                sizes = batch["size"].to_numpy()
                yield batch.append_column("rank", pa.array(total + np.cumsum(sizes) - sizes))
                total += int(sizes.sum())

    sizes = engine.shuffle(counts, ["range"], ranges, measure, _GROUP_SIZES)
    order = ["ranker", "table", "rarity", "range"]
    return engine.shuffle(sizes, order, rankers, rank, _GROUP_RANKS)


def _new_values(values: pa.RecordBatch, limits: IdLimits) -> tuple[np.ndarray, np.ndarray]:
    """Returns the positions of the values that need an id, in the order in which they get one, and
    where each group starts among them."""
    tables, counts, ids = (values[name].to_numpy() for name in ("table", "count", "id"))
    is_frequent = counts >= limits.min_count[tables]
    new = np.flatnonzero((is_frequent & (ids == NO_ID)) | (ids == GUARANTEED_ID))
    new = new[np.lexsort((-counts[new], tables[new]))]
    return new, np.flatnonzero(np.diff(tables[new], prepend=-1) | np.diff(counts[new], prepend=0))


def _ids(values: pa.RecordBatch, group_ranks: np.ndarray, limits: IdLimits) -> np.ndarray:
    """Returns each value's id, which is `NO_ID` if it is too rare or its table is full."""
    new, starts = _new_values(values, limits)
    tables, ids = values["table"].to_numpy()[new], values["id"].to_numpy().copy()
    ranks = np.arange(len(new)) + np.repeat(group_ranks - starts, np.diff(starts, append=len(new)))
    new_ids = limits.first_new_id[tables] + ranks
    for name, url in limits.free_row_urls.items():
        in_table = np.flatnonzero(tables == limits.tables.index(name))
        if len(in_table):
            free_rows = dataset_files.read_freed(url)
            reusing = in_table[ranks[in_table] < len(free_rows)]
            new_ids[in_table] -= len(free_rows)
            new_ids[reusing] = free_rows[ranks[reusing]]
    ids[new] = np.where(new_ids < limits.end[tables], new_ids, NO_ID)
    return ids


def _outcome(
    received: pa.Table, positions: np.ndarray, values: pa.RecordBatch, ids: np.ndarray
) -> pa.RecordBatch:
    """Returns the values to keep, and whether each differs from the parent's aged entry."""
    is_guaranteed = np.zeros(len(values), bool)
    is_guaranteed[positions[received["id"].to_numpy() == GUARANTEED_ID]] = True
    counts, idle = values["count"].to_numpy(), values["idle"].to_numpy()

    partitions = received["partition"].to_numpy()
    rows = np.flatnonzero(partitions <= IN_PARENT)
    before = {name: received[name].to_numpy()[rows] for name in ("count", "id", "idle")}
    at, is_changed = positions[rows], np.ones(len(values), bool)
    is_changed[at] = (
        (before["count"] != counts[at])
        | (before["id"] != ids[at])
        | ((partitions[rows] == GUARANTEED_IN_PARENT) != is_guaranteed[at])
        | ((before["idle"] != idle[at]) & ~is_guaranteed[at])
    )
    columns = {
        **{name: values[name] for name in ("table", "key", "value", "count")},
        "id": pa.array(ids, mask=ids == NO_ID),
        "idle": idle,
        "guaranteed": is_guaranteed,
        "changed": is_changed,
    }
    return pa.record_batch(columns).filter((counts > 0) | (ids != NO_ID))


def _ids_for_spans(entries: pa.Table, ids: np.ndarray) -> pa.RecordBatch:
    """Packs the id of each entry that has one, addressed to the span that sent the entry."""
    partitions, spans, keys = (entries[name].to_numpy() for name in ("partition", "span", "key"))
    known = np.flatnonzero((ids != NO_ID) & (partitions > NO_PARTITION))
    order = known[np.lexsort((spans[known], partitions[known]))]
    rows = pa.record_batch([keys[order], ids[order]], KEY_TO_ID)
    return blobs.pack(rows, partition=partitions[order], span=spans[order])
