"""Carries Arrow rows of any types across a shuffle, and each task's account to the driver."""

import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame

from xdeepfm.configs.errors import JobError, UserError
from xdeepfm.pipelines.engine.blobs import BLOB_BYTES
from xdeepfm.pipelines.engine.spark import Batches, in_sql, one_row, padded
from xdeepfm.pipelines.lookups.timelines import is_first

# `target` is the task that a blob goes to. `start` is where it was cut from a run of rows.
ADDRESS = ("target", "lookup", "partition", "span", "start")
MESSAGE = pa.schema(
    {**dict.fromkeys(ADDRESS, pa.int32()), "blob": pa.binary(), "account": pa.binary()}
)
MESSAGES = in_sql(MESSAGE)


class Targets:
    """Numbers the tasks of a step in which each lookup has its own number of them."""

    def __init__(self, counts: Sequence[int]) -> None:
        self.counts, self.firsts = list(counts), [0, *itertools.accumulate(counts)]
        self.total = self.firsts[-1]

    def place(self, target: int) -> tuple[int, int]:
        """Its lookup, and its number among that one's tasks."""
        lookup = int(np.searchsorted(self.firsts, target, "right")) - 1
        return lookup, target - self.firsts[lookup]


def power_of_two(least: float) -> int:
    return 2 ** int(least).bit_length()


def packed(rows: pa.RecordBatch, targets: np.ndarray | int = 0, **address: int) -> pa.RecordBatch:
    """Messages with the rows. Those of one target are together."""
    targets = np.broadcast_to(targets, len(rows))
    most_rows = max(1, 2 * BLOB_BYTES * len(rows) // max(1, rows.nbytes))
    is_start = is_first(targets)
    is_start[::most_rows] = True
    starts = np.flatnonzero(is_start)
    bounds = itertools.pairwise([*starts, len(rows)])
    columns = {name: np.full(len(starts), value) for name, value in address.items()}
    columns |= {"target": targets[starts], "start": starts + address.get("start", 0)}
    blobs = pa.array([_serialised(rows[start:stop]) for start, stop in bounds], pa.binary())
    return padded(pa.record_batch({**columns, "blob": blobs}), MESSAGE)


def _serialised(rows: pa.RecordBatch) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, rows.schema) as writer:
        writer.write_batch(rows)
    return sink.getvalue().to_pybytes()


def unpacked(messages: Iterable[pa.RecordBatch]) -> Iterator[tuple[dict[str, int], pa.RecordBatch]]:
    """Each blob's address and rows."""
    for batch in messages:
        addresses = batch.select(ADDRESS).to_pylist()
        for address, blob in zip(addresses, batch["blob"].to_pylist(), strict=True):
            if blob is not None:
                yield address, pa.ipc.open_stream(blob).read_next_batch()


def account(partition: int, content: object) -> pa.RecordBatch:
    return padded(one_row(partition=partition, account=pickle.dumps(content)), MESSAGE)


def reporting_bad_input(task: Callable[..., Batches]) -> Callable[..., Batches]:
    """As `summary.reporting_bad_input`: the error is the task's account."""

    def run(*arguments: Any) -> Batches:
        try:
            yield from task(*arguments)
        except JobError:
            raise
        except UserError as error:
            yield account(-1, UserError(str(error)))

    return run


def accounts(frame: DataFrame) -> list[Any]:
    """In the order of their partitions. Raises any that is an error."""
    rows = frame.where("account is not null").select("partition", "account").collect()
    found = [pickle.loads(row.account) for row in sorted(rows)]
    for each in found:
        if isinstance(each, UserError):
            raise each
    return found
