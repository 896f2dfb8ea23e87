"""The second pass: encodes the rows, shuffles them and writes evenly sized Parquet shards."""

import functools
import math
import pickle
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame

from xdeepfm.pipelines.artifacts import dataset_files
from xdeepfm.pipelines.artifacts.dataset import SPLITS, Shard
from xdeepfm.pipelines.engine import legacy_blobs as blobs
from xdeepfm.pipelines.engine.spark import Batches, Engine, grouped, one_row
from xdeepfm.pipelines.features.bags import take_rows
from xdeepfm.pipelines.features.encoder import Encoder, search
from xdeepfm.pipelines.features.kinds.base import Counts, Fitted, KeySearch, Learned
from xdeepfm.pipelines.preprocess.summary import Summary
from xdeepfm.pipelines.preprocess.vocabulary import LOOKUP
from xdeepfm.pipelines.sources.raw_rows import REJECTED, LabelledRows, RawRows

SHARD_VALUES = 24_000_000
BLOCK_VALUES = 500_000  # a loader holds many blocks
HELD_BYTES = 24 * 2**20  # of encoded rows, which a task sorts at once
SLICE_VALUES = 1_000_000  # of a shard, which are sorted at once


@dataclass
class ShardSizes:
    """By split. Shards are numbered on from one split to the next."""

    shards: list[int]
    block_rows: list[int]
    slices: int  # of each shard

    @classmethod
    def of(cls, total: Summary, shard_rows: int) -> "ShardSizes":
        values_per_row = max(1, total.values / total.rows.sum())
        limit = max(1, min(shard_rows, int(SHARD_VALUES / values_per_row)))
        rows = [int(count) for count in total.rows[: len(SPLITS)]]
        # A small split gets small blocks, so that it still has enough of them to shuffle and share.
        largest = max(16, min(8192, int(BLOCK_VALUES / values_per_row)))
        return cls(
            shards=[-(-count // limit) for count in rows],
            block_rows=[min(largest, max(256, count // 128)) for count in rows],
            slices=math.ceil(min(limit, max(rows)) * values_per_row / SLICE_VALUES),
        )

    def place(self, shard: int) -> tuple[int, int]:
        """A shard's split, and its number within it."""
        split = int(np.searchsorted(np.cumsum(self.shards), shard, "right"))
        return split, shard - sum(self.shards[:split])


@dataclass
class WrittenShard:
    split: str
    shard: Shard
    weight: float  # of its rows together
    counts: dict[str, Counts]  # by feature


def encoded_schema(raw: RawRows, fitted: dict[str, Fitted]) -> pa.Schema:
    lookup = _lookup(LOOKUP.empty_table())
    return _encoded(raw.encoder, raw.no_rows(), Learned(fitted, lookup)).schema


def encode(
    engine: Engine, lookups: DataFrame, raw: RawRows, fitted: dict[str, Fitted], sizes: ShardSizes
) -> DataFrame:
    """shard, and blobs of `encoded_schema`"""

    shard_starts = np.unique(np.arange(8) * sum(sizes.shards) // 8)

    def runs(partition: int, batches: Batches) -> Batches:
        spans = ((span, blobs.unpack_all(own, LOOKUP)) for span, own in grouped(batches, "span"))
        upcoming = next(spans, None)  # every partition has a span before its first run
        for run, rows in enumerate(raw.read(partition)):
            while upcoming and upcoming[0] <= run:
                learned, upcoming = Learned(fitted, _lookup(upcoming[1])), next(spans, None)
            yield _with_shards(_encoded(raw.encoder, rows, learned), rows, sizes)

    def task(partition: int, batches: Batches) -> Batches:
        for held in _held(runs(partition, batches)):
            for rows in _in_slices(held, "shard", shard_starts):
                yield blobs.pack(rows, ["shard"])

    schema = f"shard int, {blobs.BLOB_COLUMNS}"
    return engine.for_each_group(lookups, ["partition", "span"], len(raw.partitions), task, schema)


def write(
    engine: Engine,
    encoded: DataFrame,
    schema: pa.Schema,
    encoder: Encoder,
    sizes: ShardSizes,
    build: str,
) -> list[WrittenShard]:
    stored_schema = schema.remove(schema.get_field_index("shuffle"))

    def task(number: int, batches: Batches) -> Batches:
        split, within = sizes.place(number)
        weights, counts = [], {name: Counts() for name in encoder.kinds}

        def counted(slices: Batches) -> Batches:
            for rows in slices:
                weighted = "weight" in schema.names
                weights.append(
                    rows["weight"].to_numpy().sum(dtype=float) if weighted else len(rows)
                )
                for name, kind in encoder.kinds.items():
                    counts[name].add(kind.count(name, rows))
                yield rows.drop_columns("shuffle")

        slices = _shuffled((blobs.unpack(batch, schema) for batch in batches), schema, sizes.slices)
        blocks = _blocks(counted(slices), stored_schema, sizes.block_rows[split])
        shard = dataset_files.write_shard(build, SPLITS[split], within, stored_schema, blocks)
        written = WrittenShard(SPLITS[split], shard, float(sum(weights)), counts)
        yield one_row(shard=pickle.dumps(written))

    rows = engine.for_each_group(encoded, ["shard"], sum(sizes.shards), task, "shard binary")
    written = (pickle.loads(shard) for (shard,) in engine.collect(rows))
    return sorted(written, key=lambda each: each.shard.path)


def _lookup(known: pa.Table) -> KeySearch:
    keys, ids = known["key"].to_numpy(), known["id"].to_numpy()
    order = np.lexsort((ids, keys))
    return functools.partial(search, keys[order], ids[order])


def _encoded(encoder: Encoder, rows: LabelledRows, learned: Learned) -> pa.RecordBatch:
    return pa.record_batch({**rows.columns, **encoder.encode(rows.parsed, learned)})


def _with_shards(encoded: pa.RecordBatch, rows: LabelledRows, sizes: ShardSizes) -> pa.RecordBatch:
    """Each row that is kept goes to a shard of its split, chosen by its hash."""
    kept = rows.split < REJECTED
    counts, split = np.array(sizes.shards), rows.split[kept]
    within = rows.columns["shuffle"][kept] % np.maximum(1, counts[split]).astype(np.uint64)
    shards = (np.cumsum(counts) - counts)[split] + within.astype(np.int64)
    encoded = encoded if kept.all() else encoded.filter(kept)
    return encoded.append_column("shard", pa.array(shards.astype(np.int32)))


def _held(batches: Batches) -> Iterator[list[pa.RecordBatch]]:
    """The batches in lists of about `HELD_BYTES`."""
    held: list[pa.RecordBatch] = []
    size = 0
    for batch in batches:
        held.append(batch)
        size += batch.get_total_buffer_size()
        if size >= HELD_BYTES:
            yield held
            held, size = [], 0
    if held:
        yield held


def _in_slices(held: list[pa.RecordBatch], column: str, starts: np.ndarray) -> Batches:
    """The rows in a column's order, cut at its values `starts`. It empties the list, and makes one
    slice at a time, so that the rows are seldom held twice."""
    rows = pa.concat_batches(held)
    held.clear()
    values = rows[column].to_numpy()
    order = np.argsort(values, kind="stable")
    for places in np.split(order, np.searchsorted(values[order], starts[1:])):
        yield take_rows(rows, places)


def _shuffled(batches: Batches, schema: pa.Schema, slices: int) -> Batches:
    """A shard's rows in the order of their hashes. They wait on a local disk, not in memory."""
    starts = np.array([2**64 * number // slices for number in range(slices)], np.uint64)
    with tempfile.NamedTemporaryFile(prefix="xdeepfm-shard-") as spill:
        with pa.ipc.new_file(spill.name, schema) as writer:
            for held in _held(batches):
                for rows in _in_slices(held, "shuffle", starts):
                    writer.write_batch(rows)
        with pa.OSFile(spill.name) as file:
            reader = pa.ipc.open_file(file)
            for number in range(slices):
                places = range(number, reader.num_record_batches, slices)
                yield from _in_slices(list(map(reader.get_batch, places)), "shuffle", starts[:1])


def _blocks(batches: Iterable[pa.RecordBatch], schema: pa.Schema, size: int) -> Iterator[pa.Table]:
    """Of `size` rows each, but for the last."""
    rest = schema.empty_table()
    for batch in batches:
        rest = pa.concat_tables([rest, pa.table(batch)])
        while len(rest) >= size:
            yield rest[:size].combine_chunks()
            rest = rest[size:]
    if len(rest):
        yield rest.combine_chunks()
