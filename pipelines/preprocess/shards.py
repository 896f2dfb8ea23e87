"""Gives the parsed rows their ids, shuffles them, and writes them as even Parquet shards."""

import itertools
import math
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from xdeepfm.pipelines.artifacts import dataset_files
from xdeepfm.pipelines.artifacts.dataset import MAX_GROUP_ROWS, SPLITS, ShardFile, group_starts
from xdeepfm.pipelines.engine import blobs
from xdeepfm.pipelines.engine.base import Batches, Engine, Frame, Outputs, Result, task_ranges
from xdeepfm.pipelines.features.bags import take_rows
from xdeepfm.pipelines.features.kinds.base import Counts
from xdeepfm.pipelines.preprocess import parsed_rows, vocabulary
from xdeepfm.pipelines.preprocess.compact_rows import IN_GROUP, SHUFFLE, CompactRows
from xdeepfm.pipelines.preprocess.counting import Summary
from xdeepfm.pipelines.preprocess.groups import GroupSizes
from xdeepfm.pipelines.preprocess.replay import (
    Sampler,
    WithReplayedRows,
    with_marked_ids_hidden,
    with_rare_ids_marked,
)
from xdeepfm.pipelines.preprocess.vocabulary import LogEntries
from xdeepfm.pipelines.runtime.sorting import sort_order
from xdeepfm.pipelines.sources.raw_rows import REJECTED, TRAIN, RawRows

SHARD_VALUES = 24_000_000  # the most numbers in a shard
BLOCK_VALUES = 500_000  # the most numbers in a block, of which a loader holds many
BUFFER_BYTES = 24 * 2**20  # a task sorts this many bytes of encoded rows at once
SLICE_VALUES = 1_000_000  # a shard is put in its final order this many numbers at a time


@dataclass
class ShardSizes:
    """How the splits are cut. Shard numbers run on from one split to the next."""

    shards: list[int]  # by split
    block_rows: list[int]  # by split
    slices: int  # in each shard
    groups: GroupSizes | None = None  # if the training shards keep groups together

    @classmethod
    def of(cls, summary: Summary, max_shard_rows: int, grouped: bool = False) -> "ShardSizes":
        values_per_row = max(1, summary.values / summary.rows.sum())
        shard_rows = max(1, min(max_shard_rows, int(SHARD_VALUES / values_per_row)))
        split_rows = [int(rows) for rows in summary.rows[: len(SPLITS)]]
        # A small split gets small blocks, so that it still has enough of them to shuffle and share.
        max_block_rows = max(16, min(8192, int(BLOCK_VALUES / values_per_row)))
        block_rows = [min(max_block_rows, max(256, rows // 128)) for rows in split_rows]
        if grouped:
            block_rows[TRAIN] = max(block_rows[TRAIN], MAX_GROUP_ROWS)
        return cls(
            shards=[-(-rows // shard_rows) for rows in split_rows],
            block_rows=block_rows,
            slices=math.ceil(min(shard_rows, max(split_rows)) * values_per_row / SLICE_VALUES),
            groups=summary.groups if grouped else None,
        )

    def locate(self, shard: int) -> tuple[int, int]:
        """Returns a shard's split, and its number within that split."""
        split = int(np.searchsorted(np.cumsum(self.shards), shard, "right"))
        return split, shard - sum(self.shards[:split])


@dataclass
class WrittenShard:
    split: str
    shard: ShardFile
    weight: float  # the sum over its rows
    counts: dict[str, Counts]  # by feature
    longest_group: int  # 0 if its groups are not kept together


def deal(
    engine: Engine,
    log: LogEntries,
    span_ids: Frame,
    raw: RawRows,
    compact: CompactRows,
    sizes: ShardSizes,
    sampler: Sampler | None = None,
) -> Frame:
    """Returns blobs of compact rows with their `shard`, given the ids of the log's entries.

    The raw rows that are offered to the replay sample travel as one more shard, after the last.
    """
    scratch, encoder, partitions = log.scratch, compact.encoder, task_ranges(log.partitions)
    slice_starts = np.unique(np.arange(8) * sum(sizes.shards) // 8)
    replayed = raw.replayed_partition if isinstance(raw, WithReplayedRows) else None
    sampled = raw if sampler else None  # only then do the tasks need the list of files

    def compact_batches(task: int, batches: Batches) -> Batches:
        ids = vocabulary.ids_by_span(batches)
        for partition in partitions[task]:
            for rows in parsed_rows.read(scratch, partition, encoder, ids):
                if sizes.groups:
                    keys = sizes.groups.shuffle_keys(rows)
                    rows.columns |= {SHUFFLE: keys, IN_GROUP: rows.columns[SHUFFLE]}
                encoded = compact.encode(rows)
                if partition == replayed:
                    encoded = with_rare_ids_marked(encoded, encoder)
                yield _with_shard_numbers(compact.pack(encoded), rows.split, sizes)

    def task(number: int, batches: Batches) -> Batches:
        for buffer in _buffered(compact_batches(number, batches)):
            for rows in _sorted_slices(buffer, "shard", slice_starts):
                yield blobs.pack(rows.drop_columns("shard"), shard=rows["shard"].to_numpy())
        for partition in partitions[number]:
            if sampler and sampled and partition != replayed:
                for offered in sampler.offered(sampled, scratch, partition):
                    yield blobs.pack(offered, with_schema=True, shard=sum(sizes.shards))

    # A partition must be dealt even if it has no entries.
    order, schema = vocabulary.ID_ORDER, blobs.frame_schema("shard")
    return engine.shuffle(span_ids, order, len(partitions), task, schema, include_empty=True)


def write(
    engine: Engine,
    dealt: Frame,
    compact: CompactRows,
    sizes: ShardSizes,
    build: str,
    sampler: Sampler | None = None,
) -> tuple[list[WrittenShard], list[str]]:
    """Returns the shards that it has written, and the paths of the replay sample."""
    encoder, schema, stored_schema = compact.encoder, compact.schema, compact.stored_schema
    is_weighted = "weight" in stored_schema.names

    def write_shard(number: int, batches: Batches) -> WrittenShard:
        split, number_in_split = sizes.locate(number)
        weights, counts = [], {name: Counts() for name in encoder.kinds}
        grouped, longest = sizes.groups is not None and split == TRAIN, [0]

        def counted(slices: Batches) -> Batches:
            for packed in filter(len, slices):
                rows = compact.unpack(packed)
                weight = rows["weight"].to_numpy().sum(dtype=float) if is_weighted else len(rows)
                weights.append(weight)
                for name, kind in encoder.kinds.items():
                    counts[name].add(kind.count(name, rows))
                if grouped:  # a slice holds all rows of its keys
                    longest.append(int(np.unique(packed[SHUFFLE], return_counts=True)[1].max()))
                yield with_marked_ids_hidden(rows, encoder) if sampler else rows

        slices = _shuffled((blobs.unpack(batch, schema) for batch in batches), schema, sizes.slices)
        blocks = in_blocks(counted(slices), stored_schema, sizes.block_rows[split], grouped)
        name = SPLITS[split]
        shard = dataset_files.write_shard(build, name, number_in_split, stored_schema, blocks)
        return WrittenShard(name, shard, float(sum(weights)), counts, max(longest))

    def task(number: int, batches: Batches) -> Outputs:
        if sampler and number == sum(sizes.shards):
            yield Result(sampler.write((rows for _, rows in blobs.unpack_each(batches)), build))
        elif first := next(filter(len, batches), None):
            yield Result(write_shard(number, itertools.chain([first], batches)))

    # The parent's sample is carried over even if no new row is offered.
    groups = sum(sizes.shards) + bool(sampler)
    results = engine.collect(engine.shuffle(dealt, ["shard"], groups, task, include_empty=True))
    written = [each for each in results if isinstance(each, WrittenShard)]
    sample = [path for each in results if isinstance(each, list) for path in each]
    return sorted(written, key=lambda each: each.shard.path), sample


def in_blocks(
    batches: Iterable[pa.RecordBatch], schema: pa.Schema, block_rows: int, grouped: bool = False
) -> Iterator[pa.Table]:
    """Yields blocks of this length. The last may be shorter, as may one that ends with a group."""
    rest = schema.empty_table()
    for batch in batches:
        rest = pa.concat_tables([rest, pa.table(batch)])
        while len(rest) > block_rows:
            end = block_rows
            if grouped:
                end = np.flatnonzero(group_starts(rest["group"][: end + 1].to_numpy()))[-1] or end
            yield rest[:end].combine_chunks()
            rest = rest[end:]
    if len(rest):
        yield rest.combine_chunks()


def _with_shard_numbers(
    encoded: pa.RecordBatch, splits: np.ndarray, sizes: ShardSizes
) -> pa.RecordBatch:
    """Drops the rows that are in no split, and gives each other row a shard by its hash."""
    is_kept = splits < REJECTED
    counts, split = np.array(sizes.shards), splits[is_kept]
    encoded = encoded if is_kept.all() else encoded.filter(is_kept)
    in_split = encoded[SHUFFLE].to_numpy() % np.maximum(1, counts[split]).astype(np.uint64)
    shards = (np.cumsum(counts) - counts)[split] + in_split.astype(np.int64)
    return encoded.append_column("shard", pa.array(shards.astype(np.int32)))


def _buffered(batches: Batches) -> Iterator[list[pa.RecordBatch]]:
    """Yields the batches in lists of about `BUFFER_BYTES`."""
    buffer: list[pa.RecordBatch] = []
    size = 0
    for batch in batches:
        buffer.append(batch)
        size += batch.get_total_buffer_size()
        if size >= BUFFER_BYTES:
            yield buffer
            buffer, size = [], 0
    if buffer:
        yield buffer


def _sorted_slices(buffer: list[pa.RecordBatch], column: str, starts: np.ndarray) -> Batches:
    """Yields the rows sorted by a column, in slices that begin at the values `starts`.

    This empties the buffer and makes one slice at a time, so that the rows are seldom held twice.
    """
    rows = pa.concat_batches(buffer)
    buffer.clear()
    values = rows[column].to_numpy()
    if column == SHUFFLE and IN_GROUP in rows.schema.names:
        order = sort_order(rows[IN_GROUP].to_numpy())
        order = order[sort_order(values[order])]
    else:
        order = sort_order(values)
    for positions in np.split(order, np.searchsorted(values[order], starts[1:])):
        yield take_rows(rows, positions)


def _shuffled(batches: Batches, schema: pa.Schema, slices: int) -> Batches:
    """Yields a shard's rows in the order of their hashes, by an external sort on the local disk."""
    starts = np.array([2**64 * number // slices for number in range(slices)], np.uint64)
    with tempfile.NamedTemporaryFile(prefix="xdeepfm-shard-") as spill:
        with pa.ipc.new_file(spill.name, schema) as writer:
            for buffer in _buffered(batches):
                for rows in _sorted_slices(buffer, SHUFFLE, starts):
                    writer.write_batch(rows)
        with pa.OSFile(spill.name) as file:
            reader = pa.ipc.open_file(file)
            for number in range(slices):
                pieces = map(reader.get_batch, range(number, reader.num_record_batches, slices))
                yield from _sorted_slices(list(pieces), SHUFFLE, starts[:1])
