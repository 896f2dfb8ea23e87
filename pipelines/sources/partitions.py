"""Deals files out to tasks. The result depends on the files alone, and not on the cluster."""

import pickle
import zlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from xdeepfm.configs.schema import Data
from xdeepfm.pipelines import readers
from xdeepfm.pipelines.readers.files import File
from xdeepfm.pipelines.readers.records import FileSplit

PARTITION_BYTES = 2**25  # of whole files that share a task
OPEN_BYTES = 2**17  # opening a file counts as reading this much
_OPENERS = 32  # threads, since a large file is opened to be cut


@dataclass
class InputPartition:
    """What one task reads: a piece of a large file, or several whole files."""

    set_number: int
    first_file_split: int  # its number within the set
    file_splits: list[FileSplit] = field(default_factory=list)


class InputPartitions:
    """Every task is sent all of these, so each stays packed until it is needed."""

    def __init__(self) -> None:
        self._packed: list[bytes] = []
        self._continues_a_file: list[bool] = []
        self.of_set: list[range] = []

    def __len__(self) -> int:
        return len(self._packed)

    def __getitem__(self, number: int) -> InputPartition:
        partition: InputPartition = pickle.loads(zlib.decompress(self._packed[number]))
        return partition

    def add_set(self, files: Sequence[File], data_of: Callable[[File], Data]) -> None:
        """`data_of` says how a file is read."""
        with ThreadPoolExecutor(_OPENERS) as pool:
            cut = list(pool.map(lambda file: readers.file_splits(file, data_of(file)), files))
        partitions: list[InputPartition] = []
        file_splits = room = 0
        for file, own in zip(files, cut, strict=True):
            size = max(file.size, OPEN_BYTES) if len(own) == 1 else PARTITION_BYTES
            for file_split in own:
                if size > room:
                    partitions.append(InputPartition(len(self.of_set), file_splits))
                    room = PARTITION_BYTES
                partitions[-1].file_splits.append(file_split)
                file_splits, room = file_splits + 1, room - size
        self.of_set.append(range(len(self), len(self) + len(partitions)))
        self._packed += [zlib.compress(pickle.dumps(partition)) for partition in partitions]
        self._continues_a_file += [partition.file_splits[0].start > 0 for partition in partitions]

    def first_lines(self, line_counts: Mapping[int, int]) -> list[int]:
        """By partition: the line of its file at which each of its pieces starts."""
        firsts: list[int] = []
        for number, continues in enumerate(self._continues_a_file):
            firsts.append(firsts[-1] + line_counts.get(number - 1, 0) if continues else 1)
        return firsts
