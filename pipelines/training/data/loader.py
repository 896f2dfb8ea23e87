"""Streams a split's rows, so that each step's global batch is the same on any number of ranks.

An epoch puts the shards, each shard's blocks and each block's rows in a seeded order, and cuts
that sequence into lanes. A lane fills the same slots of every global batch. A rank takes a range
of slots, so it reads only the lanes that fill them.

For a listwise loss, a block's groups are shuffled whole. A lane then gives each step a few rows
more, which overlap the next step's, and a group that lies in both counts in only one. So batches
hold whole groups and have one size, and a step's rows can still be found without reading others.
"""

import functools
import itertools
import os
from collections.abc import Callable, Collection, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa

from xdeepfm.pipelines.artifacts.dataset import MAX_GROUP_ROWS, ShardFile, SplitInfo, group_starts
from xdeepfm.pipelines.artifacts.dataset_files import ShardReader
from xdeepfm.pipelines.features.bags import as_arrow
from xdeepfm.pipelines.training.data import blocks
from xdeepfm.pipelines.training.data.blocks import ArrowRows, Block, ColumnTypes, RowRange, Rows

MAX_LANES = 512  # each keeps a file open
OVERLAPS_IN_LANE = 16  # at least, if the batch is large enough, so that few rows are repeated
# The threads that read blocks ahead. On a small machine they still hide a store's latency.
READERS = max(8, min(32, len(os.sched_getaffinity(0))))


class RankRows:
    """Holds one rank's rows of a global batch. The thread that first asks for them joins them."""

    def __init__(
        self, join: Callable[[], Rows], real: np.ndarray, groups: np.ndarray | None = None
    ) -> None:
        self.real = real  # False for the repeated rows that fill a batch up; they get no weight
        self.groups = groups  # for a listwise loss: the global slot where each row's group starts
        # Before Python 3.12, `cached_property` would make all instances share one lock.
        self._join = join
        self._rows: Rows | None = None
        self._table: pa.RecordBatch | None = None

    def with_table(self, table: pa.RecordBatch) -> "RankRows":
        """Returns the same rows with other columns."""
        rows = RankRows(functools.partial(ArrowRows, table), self.real, self.groups)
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
        self,
        url: str,
        split: SplitInfo,
        batch_size: int,
        rank: int = 0,
        size: int = 1,
        whole_groups: bool = False,
    ) -> None:
        self.url, self.split = url, split
        self.batch_size = batch_size = min(batch_size, split.rows)
        self.steps = -(-split.rows // batch_size)
        # The overlap shows where the group that a step's border falls in ends.
        longest = min(split.longest_group, MAX_GROUP_ROWS, batch_size)
        self._overlap = overlap = longest + 1 if whole_groups else 0
        # A block on the border of two lanes is read twice, so lanes are several blocks long.
        most = min(
            MAX_LANES,
            max(1, batch_size // max(1, OVERLAPS_IN_LANE * overlap)),
            max(8, batch_size // 64),
            max(1, split.rows // split.block_rows // 8),
        )
        lanes = 2 ** (most.bit_length() - 1)
        self._bounds = [batch_size * lane // lanes for lane in range(lanes + 1)]
        # Row-wise sharding needs batches of one size, so the last ranks may repeat the last slot.
        self._slot_count = batch_size + lanes * overlap
        share = -(-self._slot_count // size)
        self._uncapped = np.arange(rank * share, (rank + 1) * share)
        self.slots = np.minimum(self._uncapped, self._slot_count - 1)

    def read(
        self, seed: tuple[int, int] | None = None, start: int = 0, unread: Collection[str] = ()
    ) -> Generator[RankRows, None, None]:
        """Yields this rank's rows for each step from `start`, without the `unread` columns.

        `seed` is the run's seed and the epoch. Without it, the rows come in their stored order.
        """
        order = _Order(self.url, self.split, seed, unread)
        slots, overlap = self.slots, self._overlap
        in_last_step = self.split.rows - (self.steps - 1) * self.batch_size
        with ThreadPoolExecutor(READERS) as readers:
            mine, streams = [], []
            for number, (low, high) in enumerate(itertools.pairwise(self._bounds)):
                slot, width = low + number * overlap, high - low
                if slot <= slots[-1] and slot + width + overlap > slots[0]:
                    first = (self.steps - 1) * low + min(low, in_last_step) + start * width
                    lane = order.blocks(first, (self.steps - start) * width + overlap, readers)
                    mine.append((slot, low, width))
                    streams.append(_in_ranges(lane, width, overlap))
            starts, lows, widths = np.array(mine).T
            places = slots - starts[0]
            for step in range(start, self.steps):
                ranges = [span for lane in streams for span in next(lane)]
                join = functools.partial(_rows_at, ranges, places)
                count = in_last_step if step == self.steps - 1 else self.batch_size
                if not overlap:
                    yield RankRows(join, self._uncapped < count)
                    continue
                counts = np.clip(count - lows, 0, widths)
                real, groups = _whole_groups(ranges, starts - starts[0], counts, overlap)
                real = real[places] & (self._uncapped < self._slot_count)
                yield RankRows(join, real, starts[0] + groups[places])


def _whole_groups(
    ranges: list[RowRange], starts: np.ndarray, counts: np.ndarray, overlap: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns whether each of these lanes' rows counts in this step, and where its group starts.

    A lane's rows begin at its place in `starts`, and `counts` of them are due. Both borders of
    those move on to the next group's start, unless that lies beyond the overlap.
    """
    is_start = group_starts(blocks.joined(ranges).columns(["group"]).columns["group"].values)
    is_start[starts] = True
    firsts = np.append(np.flatnonzero(is_start), len(is_start))
    borders = np.stack([starts, starts + counts], 1).ravel()
    moved = firsts[np.searchsorted(firsts, borders, "right")]
    borders = np.where(moved < borders + overlap, moved, borders)
    real = np.searchsorted(borders, np.arange(len(is_start)), "right") % 2 == 1
    return real, np.repeat(firsts[:-1], np.diff(firsts))


def _as_table(rows: Rows) -> pa.RecordBatch:
    return as_arrow(rows.columns(list(rows.types.dtypes)))


def _rows_at(ranges: list[RowRange], places: np.ndarray) -> Rows:
    """Returns the rows at these positions, which are consecutive but may repeat the last."""
    first = int(places[0])
    rows = blocks.joined(_between(ranges, first, int(places[-1]) + 1))
    return rows if rows.count == len(places) else ArrowRows(_as_table(rows).take(places - first))


def _between(ranges: list[RowRange], first: int, end: int) -> list[RowRange]:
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
    return kept


def _in_ranges(lane: Iterator[Block], width: int, overlap: int) -> Iterator[list[RowRange]]:
    """Yields a lane's next `width` rows and the overlap, as ranges of one or more blocks."""
    ranges, needed = [], width + overlap
    for block in lane:
        at = 0
        while count := min(needed, block.num_rows - at):
            ranges.append(RowRange(block, at, count))
            at, needed = at + count, needed - count
            if not needed:
                yield ranges
                ranges, needed = _between(ranges, width, width + overlap) if overlap else [], width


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

    def _row_order(self, rows: pa.RecordBatch, *place: int) -> np.ndarray:
        if not self.split.longest_group:
            return self._permutation(len(rows), *place)
        firsts = np.flatnonzero(group_starts(rows["group"].to_numpy()))
        order = self._permutation(len(firsts), *place)
        sizes = np.diff(firsts, append=len(rows))[order]
        return np.arange(len(rows)) + np.repeat(firsts[order] - (np.cumsum(sizes) - sizes), sizes)

    def _block_sizes(self, shard: ShardFile) -> list[int]:
        if self.split.longest_group:
            return ShardReader(self.url, shard).block_sizes()
        full = self.split.block_rows
        return [min(full, shard.rows - first) for first in range(0, shard.rows, full)]

    def blocks(self, first: int, count: int, readers: ThreadPoolExecutor) -> Iterator[Block]:
        """Yields `count` rows from position `first`, always reading one block ahead."""
        files: dict[int, ShardReader] = {}

        def load(number: int, block: int, skip: int, size: int) -> Block:
            if number not in files:
                files.clear()
                files[number] = ShardReader(self.url, self.split.shards[number], self.unread)
            rows = files[number].block(block)
            self._types = self._types or ColumnTypes(rows.schema)
            order = self._row_order(rows, number, block)[skip : skip + size]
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
            sizes = self._block_sizes(self.split.shards[number])
            for block in self._permutation(len(sizes), 1, number, 0).tolist():
                size = sizes[block]
                if taken := max(0, min(size - skip, count)):
                    yield number, block, skip, taken
                skip, count, position = max(0, skip - size), count - taken, position + taken
