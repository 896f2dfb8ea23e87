"""Turns value counts into ids, and stores the vocabulary. No vocabulary is collected or broadcast.

A value's key is a hash, so equal ranges of keys fill evenly, and each task takes one range. Ids are
given by falling count and then by key, in three steps:

1. Each range reports how many new values it has of each table and count.
2. A running sum of those sizes gives the rank at which each such group starts.
3. Each range numbers its values from those ranks. Rows that eviction has freed are used first.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xdeepfm.configs.schema import Dataset, Retrain
from xdeepfm.pipelines.artifacts import dataset_files
from xdeepfm.pipelines.artifacts.dataset import Ageing, FieldInfo, StoredDataset
from xdeepfm.pipelines.engine import blobs
from xdeepfm.pipelines.engine.base import Batches, Engine, Frame, Outputs, Result, grouped
from xdeepfm.pipelines.features import hashing
from xdeepfm.pipelines.features.bags import FIRST_ID
from xdeepfm.pipelines.features.encoder import Encoder

RANGE_BYTES = 2**25  # a task holds about this many bytes of entries
PARENT_ENTRY_BYTES = 64  # an estimate for each value of a parent's vocabulary
NO_ID = 0
GUARANTEED_ID = 1  # marks a value that gets an id whatever its count. Real ids are larger
NO_PARTITION = -1  # marks an entry that does not come from the log
# An entry is a value with its count, and with the partition and the span that need its id. A span
# is some consecutive batches of a partition, and has the number of the first. `idle` is the number
# of days since the value was last seen.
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
    partition: int = NO_PARTITION,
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


@dataclass(frozen=True)
class ParentVocabulary:
    """The vocabulary of an earlier dataset, as it ages: counts halve, and idle values leave."""

    urls: list[str]
    tables: list[str]  # those of the new dataset. The parent's other tables are dropped
    days: int  # the parent's age
    ageing: Ageing
    estimated_bytes: int

    @classmethod
    def of(cls, parent: StoredDataset, tables: list[str], ageing: Ageing) -> "ParentVocabulary":
        urls = [parent.url_of(path) for path in parent.vocabulary]
        infos = [parent.fields[name] for name in tables if name in parent.fields]
        values = sum(max(info.cardinality or 0, info.table_rows) for info in infos)
        return cls(urls, tables, parent.days, ageing, values * PARENT_ENTRY_BYTES)

    def entries(self, file_number: int) -> Iterator[pa.RecordBatch]:
        """Yields the entries of one file that are not evicted, aged by the new days."""
        for stored in dataset_files.vocabulary_batches(self.urls[file_number]):
            is_kept = pc.is_in(stored["table"], pa.array(self.tables, pa.string()))
            if self.ageing.evict_days:
                is_kept = pc.and_(is_kept, pc.less(stored["idle"], self.ageing.evict_days))
            if not len(stored := stored.filter(is_kept)):
                continue
            table = pc.index_in(stored["table"], pa.array(self.tables))
            keys, ids = stored["key"].to_numpy(), stored["id"].fill_null(NO_ID).to_numpy()
            counts = self._decayed(stored["count"].to_numpy(), keys, has_id=ids != NO_ID)
            idle = stored["idle"].to_numpy() + self.ageing.days
            yield entry_batch(table, keys, stored["value"], counts, ids, idle=idle)

    def write_free_rows(
        self, engine: Engine, fields: Mapping[str, FieldInfo], build: str
    ) -> dict[str, str]:
        """Lists the rows of each table that no value keeps. Returns the files' paths by table."""
        evict_days = self.ageing.evict_days or np.inf
        tables = [
            (name, info.table_rows)
            for name in self.tables
            if (info := fields.get(name)) and (info.free_rows or info.longest_idle >= evict_days)
        ]

        def write(task: int) -> Outputs:
            name, size = tables[task]
            number, is_free = self.tables.index(name), np.arange(size, dtype=np.int32) >= FIRST_ID
            for file_number in range(len(self.urls)):
                for kept in self.entries(file_number):
                    is_free[kept["id"].to_numpy()[kept["table"].to_numpy() == number]] = False
            if is_free.any():
                path = dataset_files.write_freed(build, number, np.flatnonzero(is_free))
                yield Result((name, path))

        return dict(sorted(engine.collect(engine.generate(len(tables), write)))) if tables else {}

    def _decayed(self, counts: np.ndarray, keys: np.ndarray, has_id: np.ndarray) -> np.ndarray:
        """Halves each count once per half-life, on a day that its key picks, not all on one day."""
        if not (half_life := self.ageing.half_life_days):
            return counts
        age = self.days + keys % half_life
        halvings = (age + self.ageing.days) // half_life - age // half_life
        halved = counts >> np.minimum(halvings, 63)
        return np.maximum(halved, has_id & (counts > 0))  # 0 would mean that it was never trained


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


@dataclass
class StoredVocabulary:
    """The vocabulary's files, and figures by table."""

    files: list[str]  # in this order, they hold all values sorted by key
    sizes: dict[str, int]  # the rows up to the last that has ever had a value
    used: dict[str, int]  # the rows that have a value
    cardinalities: dict[str, int]  # the distinct values of the training rows
    longest_idle: dict[str, int]

    @classmethod
    def joined(cls, ranges: list["StoredVocabulary"], limits: IdLimits) -> "StoredVocabulary":
        tables = limits.tables
        parent_sizes = dict(zip(tables, (limits.first_new_id - FIRST_ID).tolist(), strict=True))
        return cls(
            sorted(file for part in ranges for file in part.files),
            # A table never shrinks.
            {
                name: max([parent_sizes[name], *(part.sizes[name] for part in ranges)])
                for name in tables
            },
            {name: sum(part.used[name] for part in ranges) for name in tables},
            {name: sum(part.cardinalities[name] for part in ranges) for name in tables},
            {name: max((part.longest_idle[name] for part in ranges), default=0) for name in tables},
        )


def assign_ids(
    engine: Engine,
    entries: Frame,
    entry_bytes: int,
    limits: IdLimits,
    parent: ParentVocabulary | None,
    build: str,
) -> Frame:
    """Returns the step that writes the vocabulary's files, given a frame of blobs of `ENTRY`.

    The step's results are each range's `StoredVocabulary`. Its rows are blobs of `KEY_TO_ID` with
    the `partition` and `span` that need them.
    """
    bits = ((entry_bytes + (parent.estimated_bytes if parent else 0)) // RANGE_BYTES).bit_length()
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
        yield Result(_write_range(values, ids, limits.tables, build, key_range))
        yield _ids_for_spans(received, ids[positions])

    both = _entries_by_range(engine, entries, parent, bits, ENTRY).union(ranks)
    schema = blobs.frame_schema("partition", "span")
    return engine.shuffle(both, ["range", "table", "rarity"], 2**bits, assign, schema)


def _entries_by_range(
    engine: Engine, entries: Frame, parent: ParentVocabulary | None, bits: int, columns: pa.Schema
) -> Frame:
    """Repacks some columns of the log's and the parent's entries, by the top bits of their keys."""

    def pack(batch: pa.RecordBatch) -> pa.RecordBatch:
        ranges = (batch["key"].to_numpy() >> (64 - bits)) + 2 ** (bits - 1) if bits else 0
        return blobs.pack(batch.select(columns.names), range=ranges)

    def repack(batches: Batches) -> Batches:
        return (pack(blobs.unpack(batch, ENTRY)) for batch in batches)

    schema = blobs.frame_schema("range")
    by_range = engine.map(entries, repack, schema)
    if parent is None:
        return by_range
    return by_range.union(
        engine.generate(len(parent.urls), lambda file: map(pack, parent.entries(file)), schema)
    )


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


def _write_range(
    values: pa.RecordBatch, ids: np.ndarray, tables: list[str], build: str, key_range: int
) -> StoredVocabulary:
    is_kept = (values["count"].to_numpy() > 0) | (ids != NO_ID)
    values, ids = values.filter(is_kept), ids[is_kept]
    table = values["table"].to_numpy()
    columns = {
        "table": pa.array(tables, pa.string()).take(table),
        **{name: values[name] for name in ("key", "value", "count")},
        "id": pa.array(ids, mask=ids == NO_ID),
        "idle": values["idle"],
    }
    files = (
        [dataset_files.write_vocabulary(build, key_range, pa.table(columns))] if len(ids) else []
    )

    def count_by_table(is_counted: np.ndarray) -> dict[str, int]:
        counts = np.bincount(table[is_counted], minlength=len(tables))
        return dict(zip(tables, counts.tolist(), strict=True))

    def max_by_table(numbers: np.ndarray) -> dict[str, int]:
        largest = np.zeros(len(tables), np.int64)
        np.maximum.at(largest, table, numbers.astype(np.int64))
        return dict(zip(tables, largest.tolist(), strict=True))

    return StoredVocabulary(
        files,
        sizes=max_by_table(ids - (FIRST_ID - 1)),
        used=count_by_table(ids != NO_ID),
        cardinalities=count_by_table(values["count"].to_numpy() > 0),
        longest_idle=max_by_table(values["idle"].to_numpy()),
    )


def _ids_for_spans(entries: pa.Table, ids: np.ndarray) -> pa.RecordBatch:
    """Packs the id of each entry that has one, addressed to the span that sent the entry."""
    partitions, spans, keys = (entries[name].to_numpy() for name in ("partition", "span", "key"))
    known = np.flatnonzero((ids != NO_ID) & (partitions != NO_PARTITION))
    order = known[np.lexsort((spans[known], partitions[known]))]
    rows = pa.record_batch([keys[order], ids[order]], KEY_TO_ID)
    return blobs.pack(rows, partition=partitions[order], span=spans[order])
