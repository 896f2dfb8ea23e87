"""Turns value counts into ids, and stores the vocabulary. No vocabulary is collected or broadcast.

A value's key is a hash, so equal ranges of keys fill evenly, and each task takes one range. Ids are
given by falling count and then by key, in three steps:

1. Each range adds up its entries, and finds how many new values it has of each table and count.
2. A running sum of those sizes gives the rank at which each such group starts.
3. Each range numbers its values from those ranks. Rows that eviction has freed are used first.
   It answers each blob of the log's entries with their ids.

The first step leaves its values in a scratch file. So the entries, which are most of the bytes, are
shuffled once, and can be removed as soon as it has ended.

A retraining version with a large vocabulary stores only the entries that changed.
vocabulary_output.py writes the files.
"""

import contextlib
import functools
import posixpath
from collections.abc import Callable, Iterable, Iterator, Sequence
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
from xdeepfm.pipelines.engine.base import (
    Batches,
    Engine,
    Frame,
    Outputs,
    Result,
    grouped,
    task_ranges,
)
from xdeepfm.pipelines.features import hashing
from xdeepfm.pipelines.features.bags import FIRST_ID, UNKNOWN
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.preprocess.parent_vocabulary import ParentChain, ParentVocabulary
from xdeepfm.pipelines.preprocess.scratch import Record, Scratch, to_batch, to_record
from xdeepfm.pipelines.preprocess.vocabulary_output import (
    Destination,
    NewVocabulary,
    StoredVocabulary,
)
from xdeepfm.pipelines.runtime.sorting import sort_order

RANGE_BYTES = 2**25  # a task holds entries of about this `entry_bytes`
_SORTING_BYTES = 8  # for each entry
NO_ID = 0
GUARANTEED_ID = 1  # marks a value that gets an id whatever its count. Real ids are larger
NEW, IN_PARENT, GUARANTEED_IN_PARENT = range(3)  # an entry's `origin`
NOT_SEEN = 2**31 - 1  # the `idle` of an entry that asks for a value's id, but does not renew it
_VALUE = {"table": pa.int32(), "key": pa.int64(), "value": pa.string()}
# An entry is a value with its count. `idle` is the number of hours since the value was last seen.
ENTRY = pa.schema(
    _VALUE | {"count": pa.int64(), "id": pa.int32(), "idle": pa.int32(), "origin": pa.int32()}
)
# The log's entries are far more, and have less to say. `seen` is 0 if the value is not renewed.
LOG_ENTRY = pa.schema(_VALUE | {"count": pa.int32(), "seen": pa.int8()})
_MERGED_BY = {"count": np.add, "id": np.maximum, "idle": np.minimum, "seen": np.maximum}
# A blob of the log's entries says where they lie in the scratch files. Others have no partition.
_ADDRESS = ["partition", "span", "start", "rows"]
_NO_PARTITION = -1
_ENTRY_BLOBS = blobs.frame_schema("range", *_ADDRESS[:-1])
ID_ORDER = ["task", *_ADDRESS[:-1]]  # a task has some partitions, as `task_ranges` deals them
_IDS = pa.schema({"id": pa.int32()})
# A group is the new values of one range, table and count. `rarity` is the negated count.
_GROUP = {"range": pa.int32(), "table": pa.int32(), "rarity": pa.int64()}
_GROUP_SIZES = pa.schema({**_GROUP, "size": pa.int64(), "ranker": pa.int32()})
_GROUP_RANKS = pa.schema({**_GROUP, "rank": pa.int64()})
_GROUP_BATCH_ROWS, _RANGES_PER_RANKER = 2**14, 32


@dataclass(frozen=True)
class EntrySource:
    """Entries that do not come from the log, and that some tasks read or make."""

    tasks: int
    read: Callable[[int], Iterable[pa.RecordBatch]]  # yields a task's batches of `ENTRY`
    size: int  # an estimate of their `entry_bytes`


@dataclass(frozen=True)
class LogEntries:
    """The entries that the pass over the log has left in scratch files."""

    scratch: Scratch
    partitions: int
    size: int  # their `entry_bytes`


def entry_bytes(entries: pa.RecordBatch) -> int:
    """Returns a size by which entries take about the same memory, whether short or long."""
    return int(entries.nbytes) + _SORTING_BYTES * len(entries)


def entry_batch(
    table: np.ndarray,
    key: np.ndarray,
    value: pa.Array,
    count: np.ndarray,
    ids: np.ndarray | int = NO_ID,
    idle: np.ndarray | int = 0,
    origin: np.ndarray | int = NEW,
) -> pa.RecordBatch:
    rest = [np.full(len(key), column, np.int32) for column in (ids, idle, origin)]
    return pa.record_batch([table, key, value, count, *rest], ENTRY)


def guaranteed_entries(table: str, table_number: int, values: pa.Array) -> pa.RecordBatch:
    """Returns entries for values that get an id even if no training row has them."""
    tables, counts = np.full(len(values), table_number, np.int32), np.zeros(len(values), np.int64)
    return entry_batch(tables, hashing.keys_in(table, values), values, counts, GUARANTEED_ID)


def fixed_entries(encoder: Encoder) -> EntrySource:
    """Returns the values that have an id by their feature's kind, even if the log lacks them."""
    batches = [
        guaranteed_entries(table, number, pa.array(values))
        for number, table in enumerate(encoder.vocabularies())
        if (values := encoder.kinds[table].fixed_values(table))
    ]
    return EntrySource(int(bool(batches)), lambda _: batches, 0)


def merge_entries(entries: pa.Table) -> tuple[pa.RecordBatch, np.ndarray]:
    """Returns one entry for each value, sorted by key, and each given entry's position among them.

    Values of one table whose 64-bit keys collide are merged, since no lookup can tell them apart.
    """
    if not len(entries):
        return pa.RecordBatch.from_pylist([], entries.schema), np.zeros(0, np.int32)
    keys, tables = entries["key"].to_numpy(), entries["table"].to_numpy()
    order = sort_order(keys)
    is_start = _run_starts(keys.take(order))
    if (_run_starts(tables.take(order)) > is_start).any():  # two tables share a key
        order = np.lexsort((tables, keys))
        is_start |= _run_starts(tables.take(order))
    del keys, tables
    firsts = order[is_start]
    positions = np.empty(len(order), np.int32)
    positions[order] = np.cumsum(is_start, dtype=np.int32) - 1
    del order

    columns = {}
    for name in entries.column_names:
        if merge := _MERGED_BY.get(name):
            given = entries[name].to_numpy()
            columns[name] = np.zeros(len(firsts), np.int64) if merge is np.add else given[firsts]
            merge.at(columns[name], positions, given.astype(columns[name].dtype, copy=False))
        else:
            columns[name] = entries[name].take(firsts).combine_chunks()
    return pa.record_batch(columns), positions


def _run_starts(values: np.ndarray) -> np.ndarray:
    return np.append(True, values[1:] != values[:-1])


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
    log: LogEntries,
    others: Sequence[EntrySource],
    limits: IdLimits,
    parent: StoredDataset | None,
    ageing: Ageing,
) -> Iterator[NewVocabulary]:
    """Writes the vocabulary of the log's values, of the other sources', and of the parent's."""
    scratch, build, sources = log.scratch, log.scratch.build, list(others)
    new_bytes = log.size + sum(each.size for each in others)
    folder, free_rows = posixpath.dirname(build), {}
    if parent:
        aged = ParentVocabulary.of(parent, limits.tables, ageing)
        free_rows = aged.write_free_rows(engine, parent.fields, build)
        urls = {name: storage.join(folder, rows.path) for name, rows in free_rows.items()}
        limits = replace(limits, free_row_urls=urls)
        read = functools.partial(_inherited, aged)
        sources.append(EntrySource(len(aged.urls), read, aged.estimated_bytes))
    bits = ((log.size + sum(each.size for each in sources)) // RANGE_BYTES).bit_length()
    header, chain = None, None
    if chains.version_of(build):
        days = ageing.age_after(parent.days) if parent else 0
        header = Header(days, bits, 0, limits.tables, ageing)
        chain = ParentChain.of(engine, parent, header, new_bytes, folder) if parent else None
    destination = Destination(build, bits, header, chain)
    parent_sizes = dict(zip(limits.tables, (limits.first_new_id - FIRST_ID).tolist(), strict=True))

    def add_up(key_range: int, batches: Batches) -> Outputs:
        with scratch.writer("values", key_range) as write_record:
            for record in _range_records(batches, limits):
                write_record(record)
        return ()

    entries = _entries_by_range(engine, log, sources, bits)
    engine.collect(engine.shuffle(entries, ["range"], 2**bits, add_up, include_empty=True))
    scratch.remove("entries")
    with contextlib.ExitStack() as stack:
        with engine.batch_rows(_GROUP_BATCH_ROWS):
            assigned = stack.enter_context(
                engine.cached(_assign_ids(engine, log, limits, destination))
            )
        stored = StoredVocabulary.joined(engine.collect(assigned), parent_sizes)
        yield NewVocabulary(assigned, stored, free_rows, destination)


def ids_by_span(batches: Batches) -> Iterator[np.ndarray]:
    """Yields the ids of each span's entries, given blobs of `span_ids` in the order `ID_ORDER`."""
    for _, of_partition in grouped(batches, "partition"):
        for _, own in grouped(of_partition, "span"):
            yield blobs.unpack_all(own, _IDS)["id"].to_numpy()


def _entries_by_range(
    engine: Engine, log: LogEntries, sources: Sequence[EntrySource], bits: int
) -> Frame:
    """Returns blobs of all entries, with the top bits of their keys as `range`."""
    scratch, partitions = log.scratch, task_ranges(log.partitions)

    def pack(entries: pa.RecordBatch, partition: int, span: int) -> pa.RecordBatch:
        ranges = vocabulary_chain.key_ranges(entries["key"].to_numpy(), bits)
        return blobs.pack(entries, range=ranges, partition=partition, span=span)

    def read_log(task: int) -> Batches:
        for partition in partitions[task]:
            for span, record in enumerate(scratch.read("entries", partition)):
                yield pack(to_batch(record), partition, span)

    def read_other(source: EntrySource, task: int) -> Batches:
        for entries in source.read(task):
            yield pack(entries.take(sort_order(entries["key"].to_numpy())), _NO_PARTITION, 0)

    frame = engine.generate(len(partitions), read_log, _ENTRY_BLOBS)
    for source in sources:
        if source.tasks:
            read = functools.partial(read_other, source)
            frame = frame.union(engine.generate(source.tasks, read, _ENTRY_BLOBS))
    return frame


def _range_records(batches: Batches, limits: IdLimits) -> Iterator[Record]:
    """Yields a range's groups, its values, the addresses of the log's blobs, and the position of
    each of their entries among the values."""
    from_log, others, addresses = [], [], []
    for batch in batches:
        if (is_other := batch["partition"].to_numpy() == _NO_PARTITION).any():
            others.append(blobs.unpack(batch.filter(is_other), ENTRY))
            batch = batch.filter(~is_other)
        from_log.append(blobs.unpack(batch, LOG_ENTRY))
        addresses.append(np.array([batch[name].to_numpy() for name in _ADDRESS]))
    counted, positions = merge_entries(pa.Table.from_batches(from_log, LOG_ENTRY))
    from_log.clear()
    table, key, count, seen = (counted[n].to_numpy() for n in ("table", "key", "count", "seen"))
    values = entry_batch(table, key, counted["value"], count, idle=np.where(seen, 0, NOT_SEEN))
    other, other_positions = pa.Table.from_batches(others, ENTRY), positions[:0]
    if len(other):
        values, moved = merge_entries(pa.concat_tables([pa.table(values), other]))
        positions, other_positions = moved.take(positions), moved[len(counted) :]
    del counted, table, key, count, seen

    new, starts = _new_values(values, limits)
    yield {
        "table": values["table"].to_numpy()[new[starts]],
        "rarity": -values["count"].to_numpy()[new[starts]],
        "size": np.diff(starts, append=len(new)),
    }
    yield to_record(_compared_with_parent(values, other, other_positions))
    columns = np.concatenate([np.zeros((len(_ADDRESS), 0), np.int32), *addresses], 1)
    yield dict(zip(_ADDRESS, columns, strict=True))
    yield {"positions": positions}


def _assign_ids(
    engine: Engine, log: LogEntries, limits: IdLimits, destination: Destination
) -> Frame:
    """Returns the step that writes the files. Its results are each range's `StoredVocabulary`."""
    scratch, ranges = log.scratch, 2**destination.bits
    partitions_per_task = len(task_ranges(log.partitions)[0]) if log.partitions else 1

    def assign(key_range: int, batches: Batches) -> Outputs:
        ranks = np.concatenate([np.zeros(0, np.int64), *(each["rank"] for each in batches)])
        _, record, addresses, entries = scratch.read("values", key_range)
        values = to_batch(record)
        ids = _ids(values, ranks, limits)
        yield Result(destination.write_range(_outcome(values, ids), limits.tables, key_range))
        answers = np.where(ids == NO_ID, UNKNOWN, ids).take(entries["positions"])
        keys = pa.record_batch(addresses | {"task": addresses["partition"] // partitions_per_task})
        yield blobs.replaced(keys, pa.record_batch([answers], _IDS))

    ranks, order = _group_ranks(engine, scratch, ranges, limits), ["range", "table", "rarity"]
    schema = blobs.frame_schema(*ID_ORDER)
    return engine.shuffle(ranks, order, ranges, assign, schema, include_empty=True)


def _inherited(parent: ParentVocabulary, file_number: int) -> Batches:
    for stored in parent.entries(file_number):
        table = pc.index_in(stored["table"], pa.array(parent.tables)).to_numpy()
        keys, counts, guaranteed = (stored[n].to_numpy() for n in ("key", "count", "guaranteed"))
        ids, values = stored["id"].fill_null(NO_ID).to_numpy(), stored["value"].combine_chunks()
        origin = np.where(guaranteed, GUARANTEED_IN_PARENT, IN_PARENT)
        # The guarantee may have ended. If not, another entry renews the value.
        idle = vocabulary_chain.idle_hours(stored) + guaranteed * to_hours(parent.ageing.days)
        yield entry_batch(table, keys, values, counts, ids, idle, origin)


def _group_ranks(engine: Engine, scratch: Scratch, ranges: int, limits: IdLimits) -> Frame:
    """Returns, for each group of new values, how many new values of its table come before it."""
    tasks = -(-ranges // _RANGES_PER_RANKER)
    rankers = max(1, min(tasks, len(limits.tables)))

    def read_sizes(task: int) -> Batches:
        for key_range in range(task, ranges, tasks):
            groups = next(scratch.read("values", key_range))
            keys = {"range": np.full_like(groups["table"], key_range)}
            yield pa.record_batch(groups | keys | {"ranker": groups["table"] % rankers})

    def rank(_: int, batches: Batches) -> Batches:
        for _, table_batches in grouped(batches, "table"):
            total = 0
            for batch in table_batches:
                sizes = batch["size"].to_numpy()
                yield batch.append_column("rank", pa.array(total + np.cumsum(sizes) - sizes))
                total += int(sizes.sum())

    sizes = engine.generate(tasks, read_sizes, _GROUP_SIZES)
    order = ["ranker", "table", "rarity", "range"]
    return engine.shuffle(sizes, order, rankers, rank, _GROUP_RANKS)


def _new_values(values: pa.RecordBatch, limits: IdLimits) -> tuple[np.ndarray, np.ndarray]:
    """Returns the positions of the values that need an id, in the order in which they get one, and
    where each group starts among them."""
    tables, counts, ids = (values[name].to_numpy() for name in ("table", "count", "id"))
    is_frequent = counts >= limits.min_count[tables]
    new = np.flatnonzero((is_frequent & (ids == NO_ID)) | (ids == GUARANTEED_ID))
    new = new[sort_order(-counts[new])]
    new = new[sort_order(tables[new])]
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


def _compared_with_parent(
    values: pa.RecordBatch, entries: pa.Table, positions: np.ndarray
) -> pa.RecordBatch:
    """Adds whether each value is guaranteed an id, and whether, apart from any new id, it differs
    from the parent's aged entry. `entries` are those that do not come from the log."""
    is_guaranteed = np.zeros(len(values), bool)
    is_guaranteed[positions[entries["id"].to_numpy() == GUARANTEED_ID]] = True
    origins = entries["origin"].to_numpy()
    rows = np.flatnonzero(origins != NEW)
    at, is_changed = positions[rows], np.ones(len(values), bool)

    def differs(name: str) -> np.ndarray:
        return entries[name].to_numpy()[rows] != values[name].to_numpy()[at]

    is_changed[at] = (
        differs("count")
        | ((origins[rows] == GUARANTEED_IN_PARENT) != is_guaranteed[at])
        | (differs("idle") & ~is_guaranteed[at])
    )
    values = values.drop_columns("origin").append_column("guaranteed", pa.array(is_guaranteed))
    return values.append_column("changed", pa.array(is_changed))


def _outcome(values: pa.RecordBatch, ids: np.ndarray) -> pa.RecordBatch:
    """Returns the values to keep, with their ids."""
    columns = dict(zip(values.schema.names, values.columns, strict=True))
    is_new = (ids != NO_ID) & (values["id"].to_numpy() < FIRST_ID)
    columns["changed"] = pc.or_(values["changed"], is_new)
    columns["id"] = pa.array(ids, mask=ids == NO_ID)
    return pa.record_batch(columns).filter((values["count"].to_numpy() > 0) | (ids != NO_ID))
