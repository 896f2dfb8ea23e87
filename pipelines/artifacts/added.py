"""Scratch files with the columns that joins and aggregates add to a log while a job runs.

Each pass over the log writes one file for each input partition. The rows are in the partition's
own order, so the log itself is neither copied nor shuffled.
"""

import itertools
from collections.abc import Iterator

import pyarrow as pa

from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts import owned
from xdeepfm.pipelines.storage import ownership

PROBLEM = ""  # the name of the column that says why a row is rejected, or is null


def write(folder: str, pass_number: int, partition: int, batches: Iterator[pa.RecordBatch]) -> None:
    first = next(batches, pa.record_batch({}))
    options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
    with (
        storage.create(_url(folder, pass_number, partition)) as file,
        pa.ipc.new_stream(file, first.schema, options=options) as writer,
    ):
        for batch in itertools.chain([first], batches):
            writer.write_batch(batch)


def read(folder: str, pass_number: int, partition: int) -> Iterator[pa.RecordBatch]:
    with storage.open_file(_url(folder, pass_number, partition)) as file:
        yield from pa.ipc.open_stream(file, options=pa.ipc.IpcReadOptions(use_threads=False))


def remove(folder: str) -> None:
    ownership.remove(storage.join(folder, "added"), owned.ADDED_COLUMNS)


def _url(folder: str, pass_number: int, partition: int) -> str:
    return storage.join(folder, "added", f"{pass_number}-{partition:05}.arrow")
