"""Counts to ids, and ids to storage. No vocabulary is collected or broadcast.

Keys are hashes, so equal ranges of them fill evenly, and a task takes one range. Ids go by falling
count and then by key. So each range first says how many new values it has of each count, Spark
adds those sizes up in order, and each range then numbers its values from where it is told to start.
Rows that eviction has freed are given out first.
"""

import pickle
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame

from xdeepfm.configs.schema import Dataset, Retrain
from xdeepfm.pipelines.artifacts import dataset_files
from xdeepfm.pipelines.artifacts.dataset import StoredDataset
from xdeepfm.pipelines.engine import legacy_blobs as blobs
from xdeepfm.pipelines.engine.spark import Batches, Engine, in_sql, one_row, padded
from xdeepfm.pipelines.features.bags import FIRST_ID
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.preprocess import entries
from xdeepfm.pipelines.preprocess.ageing import ParentVocabulary
from xdeepfm.pipelines.preprocess.entries import COUNTED, ENTRY, NO_ID, NO_PARTITION, OWED_ID

RANGE_BYTES = 2**25  # of entries, which a task holds at once
PARENT_ENTRY_BYTES = 64
LOOKUP = pa.schema({"key": pa.int64(), "id": pa.int32()})
# A row holds a blob of the ids that a span of rows asked for, or a range's `StoredVocabulary`.
ASSIGNED = pa.schema({
    "partition": pa.int32(), "span": pa.int32(), "rows": pa.int32(), "blob": pa.binary(),
    "stored": pa.binary(),
})  # fmt: skip
_RANGED = f"range int, {blobs.BLOB_COLUMNS}"


@dataclass
class IdLimits:
    """Each array is by table."""

    tables: list[str]
    min_count: np.ndarray
    first_free: np.ndarray  # beyond the parent's rows
    end: np.ndarray
    freed: dict[str, str] = field(default_factory=dict)  # URLs of the lists of other free rows

    @classmethod
    def of(
        cls, encoder: Encoder, defaults: Dataset, retrain: Retrain, parent: StoredDataset | None
    ) -> "IdLimits":
        tables = encoder.vocabularies()
        limits = np.zeros((3, len(tables)), np.int64)
        for at, name in enumerate(tables):
            feature = encoder.features[name]
            first_free, end = FIRST_ID, FIRST_ID + (feature.max_size or defaults.max_size)
            if parent and name in parent.fields:
                first_free = parent.fields[name].table_rows
                growth = max(retrain.least_growth, int(retrain.growth * (first_free - FIRST_ID)))
                end = min(end, first_free + growth)
            limits[:, at] = feature.min_count or defaults.min_count, first_free, end
        return cls(tables, limits[0], limits[1], limits[2])


@dataclass
class StoredVocabulary:
    files: list[str]  # one after another, they hold all values in the order of their keys
    sizes: dict[str, int]  # by table: its rows up to the last that has had a value
    used: dict[str, int]  # rows that have one
    cardinalities: dict[str, int]  # all values seen in training
    longest_idle: dict[str, int]


def assign_ids(
    engine: Engine,
    seen: DataFrame,
    entry_bytes: int,
    limits: IdLimits,
    parent: StoredDataset | None,
    inherited: ParentVocabulary | None,
    build: str,
) -> DataFrame:
    """Writes the vocabulary's files, and gives the columns of `ASSIGNED`."""
    if parent:
        infos = [parent.fields[name] for name in limits.tables if name in parent.fields]
        values = sum(max(info.cardinality or 0, info.table_rows) for info in infos)
        entry_bytes += values * PARENT_ENTRY_BYTES
    bits = (entry_bytes // RANGE_BYTES).bit_length()
    counted, ranged = (
        _ranged_entries(engine, seen, inherited, bits, columns)
        for columns in (COUNTED.names, ENTRY.names)
    )

    def measure(number: int, batches: Batches) -> Batches:
        values, _ = entries.add_up(blobs.unpack_all(batches, COUNTED))
        new, starts = _new_values(values, limits)
        firsts = new[starts]
        yield pa.record_batch(
            {
                "table": values["table"].take(firsts),
                "rarity": -values["count"].to_numpy()[firsts],
                "range": np.full(len(starts), number, np.int32),
                "rank": np.diff(starts, append=len(new)),  # its size, until those are added up
            }
        )

    def assign(number: int, batches: Batches) -> Batches:
        given, ranks = [], []
        for batch in batches:
            given.append(blobs.unpack(batch, ENTRY))
            ranks.append(batch["rank"].drop_null().to_numpy())
        asked = pa.Table.from_batches(given, ENTRY)
        values, places = entries.add_up(asked)
        ids = _ids(values, np.concatenate(ranks), limits)
        stored = _store(values, ids, limits.tables, build, number)
        yield padded(one_row(stored=pickle.dumps(stored)), ASSIGNED)
        yield padded(_answers(asked, ids[places]), ASSIGNED)

    schema = "table int, rarity long, range int, rank long"
    sizes = engine.for_each_group(counted, ["range"], 2**bits, measure, schema)
    ranks = engine.sum_before(sizes, "rank", "table", ["rarity", "range"], len(limits.tables))
    both = engine.union(ranged, ranks)
    order = ["range", "table", "rarity"]
    return engine.for_each_group(both, order, 2**bits, assign, in_sql(ASSIGNED))


def stored_vocabulary(engine: Engine, assigned: DataFrame, limits: IdLimits) -> StoredVocabulary:
    tables, least = limits.tables, (limits.first_free - FIRST_ID).tolist()  # a table never shrinks
    rows = engine.collect(engine.having(assigned, "stored", ["stored"]))
    parts: list[StoredVocabulary] = [pickle.loads(stored) for (stored,) in rows]
    return StoredVocabulary(
        sorted(file for part in parts for file in part.files),
        {
            name: max([size, *(part.sizes[name] for part in parts)])
            for name, size in zip(tables, least, strict=True)
        },
        {name: sum(part.used[name] for part in parts) for name in tables},
        {name: sum(part.cardinalities[name] for part in parts) for name in tables},
        {name: max((part.longest_idle[name] for part in parts), default=0) for name in tables},
    )


def lookups(engine: Engine, assigned: DataFrame, partitions: int) -> DataFrame:
    """partition, span, and blobs of `LOOKUP`: the part of the vocabulary that each span needs."""
    # A partition must be encoded even if none of its values is known.
    every = engine.numbered(partitions, "partition", span=-1)
    return engine.union(
        engine.having(assigned, "blob", ["partition", "span", "rows", "blob"]), every
    )


def _ranged_entries(
    engine: Engine,
    seen: DataFrame,
    inherited: ParentVocabulary | None,
    bits: int,
    columns: list[str],
) -> DataFrame:
    def by_range(values: pa.RecordBatch) -> pa.RecordBatch:
        keys = values["key"].to_numpy()
        ranges = (keys >> (64 - bits)) + 2 ** (bits - 1) if bits else np.zeros(len(keys))
        ranged = values.select(columns).append_column("range", pa.array(ranges.astype(np.int32)))
        return blobs.pack(ranged, ["range"])

    def cut(batches: Batches) -> Batches:
        return (by_range(blobs.unpack(batch, ENTRY)) for batch in batches)

    ranged = engine.map(engine.having(seen, "blob", ["rows", "blob"]), cut, _RANGED)
    if inherited is None:
        return ranged

    def read(number: int) -> Batches:
        return map(by_range, inherited.entries(number))

    return engine.union(ranged, engine.for_each(len(inherited.urls), read, _RANGED))


def _new_values(values: pa.RecordBatch, limits: IdLimits) -> tuple[np.ndarray, np.ndarray]:
    """The values that have earned an id, in the order in which they get one, and where each group
    of one table and count starts among them."""
    tables, counts = values["table"].to_numpy(), values["count"].to_numpy()
    ids = values["id"].to_numpy()
    new = np.flatnonzero(((counts >= limits.min_count[tables]) & (ids == NO_ID)) | (ids == OWED_ID))
    new = new[np.lexsort((-counts[new], tables[new]))]
    return new, np.flatnonzero(np.diff(tables[new], prepend=-1) | np.diff(counts[new], prepend=0))


def _ids(values: pa.RecordBatch, group_ranks: np.ndarray, limits: IdLimits) -> np.ndarray:
    new, starts = _new_values(values, limits)
    tables, ids = values["table"].to_numpy()[new], values["id"].to_numpy().copy()
    ranks = np.arange(len(new)) + np.repeat(group_ranks - starts, np.diff(starts, append=len(new)))
    next_ids = limits.first_free[tables] + ranks
    for name, url in limits.freed.items():
        own = np.flatnonzero(tables == limits.tables.index(name))
        if len(own):
            freed = dataset_files.read_freed(url)
            reusing = own[ranks[own] < len(freed)]
            next_ids[own] -= len(freed)
            next_ids[reusing] = freed[ranks[reusing]]
    ids[new] = np.where(next_ids < limits.end[tables], next_ids, NO_ID)
    return ids


def _store(
    values: pa.RecordBatch, ids: np.ndarray, tables: list[str], build: str, number: int
) -> StoredVocabulary:
    kept = (values["count"].to_numpy() > 0) | (ids != NO_ID)
    values, ids = values.filter(kept), ids[kept]
    trained_on = values["count"].to_numpy() > 0
    table, ends = values["table"].to_numpy(), np.full(len(tables), FIRST_ID)
    np.maximum.at(ends, table, ids.astype(np.int64) + 1)
    columns = {
        "table": pa.array(tables, pa.string()).take(table),
        **{name: values[name] for name in ("key", "value", "count")},
        "id": pa.array(ids, mask=ids == NO_ID),
        "idle": values["idle"],
    }
    used, longest_idle = np.bincount(table[ids != NO_ID], minlength=len(tables)), 0 * ends
    np.maximum.at(longest_idle, table, values["idle"].to_numpy())
    cardinalities = np.bincount(table[trained_on], minlength=len(tables))
    return StoredVocabulary(
        [dataset_files.write_vocabulary(build, number, pa.table(columns))] if len(ids) else [],
        *(
            dict(zip(tables, by_table.tolist(), strict=True))
            for by_table in (ends - FIRST_ID, used, cardinalities, longest_idle)
        ),
    )


def _answers(asked: pa.Table, ids: np.ndarray) -> pa.RecordBatch:
    columns = {name: asked[name].to_numpy() for name in ("partition", "span", "key")} | {"id": ids}
    known = np.flatnonzero((ids != NO_ID) & (columns["partition"] != NO_PARTITION))
    order = known[np.lexsort((columns["span"][known], columns["partition"][known]))]
    answers = pa.record_batch({name: column[order] for name, column in columns.items()})
    return blobs.pack(answers, ["partition", "span"])
