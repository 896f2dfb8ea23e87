"""Streams a split's rows, so that each step's global batch is the same on any number of ranks.

An epoch puts the shards, each shard's blocks and each block's rows in a seeded order, and cuts
that sequence into lanes. A lane fills the same slots of every global batch. A rank takes a range
of slots, so it reads only the lanes that fill them.
"""

import functools
import itertools
import os
from collections.abc import Callable, Collection, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa

from xdeepfm.pipelines.artifacts.dataset import SplitInfo
from xdeepfm.pipelines.artifacts.dataset_files import ShardReader
from xdeepfm.pipelines.features.bags import as_arrow
from xdeepfm.pipelines.training.data import blocks
from xdeepfm.pipelines.training.data.blocks import ArrowRows, Block, ColumnTypes, RowRange, Rows

MAX_LANES = 512  # each keeps a file open
# The threads that read blocks ahead. On a small machine they still hide a store's latency.
READERS = max(8, min(32, len(os.sched_getaffinity(0))))


class RankRows:
    """Holds one rank's rows of a global batch. The thread that first asks for them joins them."""

    def __init__(self, join: Callable[[], Rows], real: np.ndarray) -> None:
        self.real = real  # False for the repeated rows that fill a batch up; they get no weight
        # Before Python 3.12, `cached_property` would make all instances share one lock.
        self._join = join
        self._rows: Rows | None = None
        self._table: pa.RecordBatch | None = None

    @classmethod
    def of(cls, table: pa.RecordBatch, real: np.ndarray) -> "RankRows":
        rows = cls(functools.partial(ArrowRows, table), real)
        rows._table = table
        return rows

    @property
    def rows(self) -> Rows:
        self._rows = self._rows or self._join()
        return self._rows

    @property
    def table(self) -> pa.RecordBatch:
        if self._table is None:
            self._table = _as_table(self.rows)
        return self._table

    def column(self, name: str) -> np.ndarray:
        return self.rows.columns([name]).columns[name].values

    def weights(self) -> np.ndarray:
        if "weight" in self.rows.types.dtypes:
            return self.real * self.column("weight")
        return self.real.astype(np.float32)


class Loader:
    def __init__(
        self, url: str, split: SplitInfo, batch_size: int, rank: int = 0, size: int = 1
    ) -> None:
        self.url, self.split = url, split
        self.batch_size = batch_size = min(batch_size, split.rows)
        self.steps = -(-split.rows // batch_size)
        # A block on the border of two lanes is read twice, so lanes are several blocks long.
        most = min(
            MAX_LANES,
            batch_size,
            max(8, batch_size // 64),
            max(1, split.rows // split.block_rows // 8),
        )
        lanes = 2 ** (most.bit_length() - 1)
        self._bounds = [batch_size * lane // lanes for lane in range(lanes + 1)]
        # Row-wise sharding needs batches of one size, so the last ranks may repeat the last slot.
        share = -(-batch_size // size)
        self._uncapped = np.arange(rank * share, (rank + 1) * share)
        self.slots = np.minimum(self._uncapped, batch_size - 1)

    def read(
        self, seed: tuple[int, int] | None = None, start: int = 0, unread: Collection[str] = ()
    ) -> Generator[RankRows, None, None]:
        """Yields this rank's rows for each step from `start`, without the `unread` columns.

        `seed` is the run's seed and the epoch. Without it, the rows come in their stored order.
        """
        order = _Order(self.url, self.split, seed, unread)
        slots = self.slots
        in_last_step = self.split.rows - (self.steps - 1) * self.batch_size
        with ThreadPoolExecutor(READERS) as readers:
            mine = []
            for low, high in itertools.pairwise(self._bounds):
                if low <= slots[-1] and high > slots[0]:
                    first = (self.steps - 1) * low + min(low, in_last_step)
                    width = high - low
                    lane = order.blocks(
                        first + start * width, (self.steps - start) * width, readers
                    )
                    mine.append((low, _in_ranges(lane, width)))
            places = slots - mine[0][0]
            for step in range(start, self.steps):
                ranges = [span for _, lane in mine for span in next(lane)]
                real = self._uncapped < (
                    in_last_step if step == self.steps - 1 else self.batch_size
                )
                yield RankRows(functools.partial(_rows_at, ranges, places), real)


def _as_table(rows: Rows) -> pa.RecordBatch:
    return as_arrow(rows.columns(list(rows.types.dtypes)))


def _rows_at(ranges: list[RowRange], places: np.ndarray) -> Rows:
    """Returns the rows at these positions, which are consecutive but may repeat the last."""
    first, end = int(places[0]), int(places[-1]) + 1
    kept, at = [], 0
    for span in ranges:
        low, high = max(first - at, 0), min(end - at, span.rows)
        if low < high:
            kept.append(
                span
                if high - low == span.rows
                else RowRange(span.block, span.start + low, high - low)
            )
        at += span.rows
    rows = blocks.joined(kept)
    return rows if rows.count == len(places) else ArrowRows(_as_table(rows).take(places - first))


def _in_ranges(lane: Iterator[Block], width: int) -> Iterator[list[RowRange]]:
    """Yields a lane's rows `width` at a time, as ranges that may lie in several blocks."""
    ranges, needed = [], width
    for block in lane:
        at = 0
        while count := min(needed, block.num_rows - at):
            ranges.append(RowRange(block, at, count))
            at, needed = at + count, needed - count
            if not needed:
                yield ranges
                ranges, needed = [], width


class _Order:
    """Gives an epoch's sequence of rows, which wraps around at the end."""

    def __init__(
        self, url: str, split: SplitInfo, seed: tuple[int, int] | None, unread: Collection[str]
    ) -> None:
        self.url, self.split, self.seed, self.unread = url, split, seed, unread
        self.shards = self._permutation(len(split.shards), 0)
        self.ends = np.cumsum([split.shards[number].rows for number in self.shards])
        self._types: ColumnTypes | None = None  # every shard's are the same

    def _permutation(self, count: int, *place: int) -> np.ndarray:
        if self.seed is None:
            return np.arange(count)
        return np.random.default_rng([*self.seed, len(place), *place]).permutation(count)

    def blocks(self, first: int, count: int, readers: ThreadPoolExecutor) -> Iterator[Block]:
        """Yields `count` rows from position `first`, always reading one block ahead."""
        files: dict[int, ShardReader] = {}

        def load(number: int, block: int, skip: int, size: int) -> Block:
            if number not in files:
                files.clear()
                files[number] = ShardReader(self.url, self.split.shards[number], self.unread)
            rows = files[number].block(block)
            self._types = self._types or ColumnTypes(rows.schema)
            order = self._permutation(len(rows), number, block)[skip : skip + size]
            return blocks.taken(rows, order, self._types)

        parts = self._parts(first, count)
        coming = [readers.submit(load, *part) for part in itertools.islice(parts, 1)]

        def stream() -> Iterator[Block]:
            while coming:
                rows = coming.pop().result()
                coming.extend(readers.submit(load, *part) for part in itertools.islice(parts, 1))
                yield rows

        return stream()

    def _parts(self, position: int, count: int) -> Iterator[tuple[int, int, int, int]]:
        """Yields the shard, the block, the rows to skip and the rows to take for each read."""
        while count > 0:
            position %= self.split.rows
            at = int(np.searchsorted(self.ends, position, "right"))
            number, rows = int(self.shards[at]), self.split.shards[self.shards[at]].rows
            skip = position - int(self.ends[at] - rows)
            block_count = -(-rows // self.split.block_rows)
            for block in self._permutation(block_count, 1, number, 0).tolist():
                size = min(self.split.block_rows, rows - block * self.split.block_rows)
                if taken := max(0, min(size - skip, count)):
                    yield number, block, skip, taken
                skip, count, position = max(0, skip - size), count - taken, position + taken
