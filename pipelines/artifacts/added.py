"""The columns that joins and aggregates add to a log, while a job runs: a file for each partition.

Its rows are in the partition's own order, so the log is neither copied nor shuffled.
"""

import itertools
from collections.abc import Iterator

import pyarrow as pa

from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts import layouts
from xdeepfm.pipelines.storage import ownership

PROBLEM = ""  # a column: why the row cannot be used, if it cannot


def write(lookups: str, round: int, partition: int, batches: Iterator[pa.RecordBatch]) -> None:
    first = next(batches, pa.record_batch({}))
    options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
    with (
        storage.create(_url(lookups, round, partition)) as file,
        pa.ipc.new_stream(file, first.schema, options=options) as writer,
    ):
        for batch in itertools.chain([first], batches):
            writer.write_batch(batch)


def read(lookups: str, round: int, partition: int) -> Iterator[pa.RecordBatch]:
    with storage.open_file(_url(lookups, round, partition)) as file:
        yield from pa.ipc.open_stream(file, options=pa.ipc.IpcReadOptions(use_threads=False))


def remove(lookups: str) -> None:
    ownership.remove(storage.join(lookups, "added"), layouts.ADDED_COLUMNS)


def _url(lookups: str, round: int, partition: int) -> str:
    return storage.join(lookups, "added", f"{round}-{partition:05}.arrow")
