"""Divides input files into partitions, one for each task, and a partition into batches of rows.

The division depends only on the files, and not on the cluster.
"""

import itertools
import pickle
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Data
from xdeepfm.pipelines import readers
from xdeepfm.pipelines.artifacts import added
from xdeepfm.pipelines.features.cells import to_mask
from xdeepfm.pipelines.readers.records import FileSplit, Problems, Records
from xdeepfm.pipelines.storage import File

PARTITION_BYTES = 2**25  # whole files share a partition until they add up to this size
OPEN_BYTES = 2**17  # the least that a file counts for, since opening it takes time too
_THREADS = 32  # a large file must be opened to be split
_FILES_CHANGED = "The input files changed while they were being read. Run again."


@dataclass
class InputPartition:
    """What one task reads: one split of a large file, or several whole files."""

    set_number: int
    first_file_split: int  # the number of its first split within the file set
    file_splits: list[FileSplit] = field(default_factory=list)


class InputPartitions:
    """All partitions of a job. Every task receives them all, so each is stored compressed."""

    def __init__(self) -> None:
        self._compressed: list[bytes] = []
        self._continues_a_file: list[bool] = []
        self.of_set: list[range] = []  # the partition numbers of each file set

    def __len__(self) -> int:
        return len(self._compressed)

    def __getitem__(self, number: int) -> InputPartition:
        partition: InputPartition = pickle.loads(zlib.decompress(self._compressed[number]))
        return partition

    def add_set(self, files: Sequence[File], data_of: Callable[[File], Data]) -> None:
        """Adds the partitions of a set of files. `data_of` returns a file's read options."""
        with ThreadPoolExecutor(_THREADS) as pool:
            splits_by_file = list(
                pool.map(lambda file: readers.file_splits(file, data_of(file)), files)
            )
        partitions: list[InputPartition] = []
        split_count = room = 0
        for file, file_splits in zip(files, splits_by_file, strict=True):
            size = max(file.size, OPEN_BYTES) if len(file_splits) == 1 else PARTITION_BYTES
            for file_split in file_splits:
                if size > room:
                    partitions.append(InputPartition(len(self.of_set), split_count))
                    room = PARTITION_BYTES
                partitions[-1].file_splits.append(file_split)
                split_count, room = split_count + 1, room - size
        self.of_set.append(range(len(self), len(self) + len(partitions)))
        self._compressed += [zlib.compress(pickle.dumps(partition)) for partition in partitions]
        self._continues_a_file += [partition.file_splits[0].start > 0 for partition in partitions]

    def first_lines(self, line_counts: Mapping[int, int]) -> list[int]:
        """Returns the line of its file at which each partition starts, given their line counts."""
        firsts: list[int] = []
        for number, continues in enumerate(self._continues_a_file):
            firsts.append(firsts[-1] + line_counts.get(number - 1, 0) if continues else 1)
        return firsts


@dataclass
class RowBatch:
    """Raw rows, possibly from several files. Line numbers start at 0 in each file split."""

    records: Records
    hashes: np.ndarray
    urls: np.ndarray  # each row's file

    def __len__(self) -> int:
        return len(self.records)

    def size(self) -> int:
        text = self.records.text
        columns = sum(column.get_total_buffer_size() for column in self.records.columns.values())
        return max(columns, 0 if text is None else text.get_total_buffer_size())

    def types(self) -> list[tuple[str, pa.DataType]]:
        return [(name, column.type) for name, column in self.records.columns.items()]

    def cut(self, starts: Iterable[int]) -> Iterator["RowBatch"]:
        """Yields the parts that begin at these rows. The first part keeps the whole line count."""
        whole = self.records
        for start, stop in itertools.pairwise([*starts, len(self)]):
            rows = slice(start, stop)
            problems = {
                at - start: reason for at, reason in whole.problems.items() if start <= at < stop
            }
            records = Records(
                {name: column[rows] for name, column in whole.columns.items()},
                whole.lines[rows],
                0 if start else whole.line_count,
                Problems(problems),
                None if whole.text is None else whole.text[rows],
            )
            yield RowBatch(records, self.hashes[rows], self.urls[rows])


def resized(batches: Iterable[RowBatch], min_bytes: int, max_rows: int) -> Iterator[RowBatch]:
    """Joins small batches whose columns have the same types, and cuts long ones.

    Each call of the encoder has a fixed cost, and each batch must fit in a task's memory.
    """
    for group in _groups(batches, min_bytes):
        batch = _concat(group)
        group.clear()
        yield from batch.cut(range(0, len(batch), max_rows)) if len(batch) > max_rows else [batch]


def _groups(batches: Iterable[RowBatch], min_bytes: int) -> Iterator[list[RowBatch]]:
    group: list[RowBatch] = []
    size = 0
    for batch in batches:
        if group and batch.types() != group[0].types():
            yield group
            group, size = [], 0
        group.append(batch)
        size += batch.size()
        if size >= min_bytes:
            yield group
            group, size = [], 0
    if group:
        yield group


def _concat(batches: list[RowBatch]) -> RowBatch:
    if len(batches) == 1:
        return batches[0]
    parts, problems, start = [batch.records for batch in batches], Problems(), 0
    for part in parts:
        problems.update({start + at: reason for at, reason in part.problems.items()})
        start += len(part)
    texts = [part.text for part in parts if part.text is not None]
    records = Records(
        {
            name: pa.concat_arrays([part.columns[name] for part in parts])
            for name in parts[0].columns
        },
        np.concatenate([part.lines for part in parts]),
        sum(part.line_count for part in parts),
        problems,
        pa.concat_arrays(texts) if texts else None,
    )
    hashes = np.concatenate([batch.hashes for batch in batches])
    return RowBatch(records, hashes, np.concatenate([batch.urls for batch in batches]))


@dataclass(frozen=True)
class AddedColumns:
    """The columns that joins and aggregates add to a log. Any that is not yet written is null."""

    names: frozenset[str] = frozenset()
    lookups: str = ""  # the folder that holds each round's files
    rounds: int = 0  # a round adds the columns of lookups that can run together
    row_bytes: float = 0

    def attached(self, partition: int, batches: Iterable[RowBatch]) -> Iterator[RowBatch]:
        """Yields a partition's batches, with the added columns and their problems attached."""
        streams = [_RowStream(added.read(self.lookups, at, partition)) for at in range(self.rounds)]
        for batch in batches:
            records = batch.records
            records.columns |= dict.fromkeys(self.names, pa.nulls(len(batch), pa.string()))
            for rows in (stream.take(len(batch)) for stream in streams if len(batch)):
                columns = dict(zip(rows.schema.names, rows.columns, strict=True))
                reasons = columns.pop(added.PROBLEM)
                for row in np.flatnonzero(to_mask(reasons.is_valid())).tolist():
                    records.problems.add([row], reasons[row].as_py())
                records.columns |= columns
            yield batch
        if any(stream.has_more() for stream in streams):
            raise UserError(_FILES_CHANGED)


class _RowStream:
    """Hands out the rows of a stream of batches in pieces of any length."""

    def __init__(self, batches: Iterator[pa.RecordBatch]) -> None:
        self._batches, self._rest = batches, pa.record_batch({})

    def has_more(self) -> bool:
        if not len(self._rest):
            self._rest = next(filter(len, self._batches), self._rest)
        return len(self._rest) > 0

    def take(self, count: int) -> pa.RecordBatch:
        parts = []
        while count:
            if not self.has_more():
                raise UserError(_FILES_CHANGED)
            parts.append(self._rest[:count])
            self._rest, count = self._rest[count:], count - len(parts[-1])
        return pa.concat_batches(parts)
