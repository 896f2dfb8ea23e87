"""Regroups batches of rows by their decoded size."""

from collections.abc import Iterable, Iterator

import pyarrow as pa

RUN_ROWS = 2**18


def in_runs(batches: Iterable[pa.RecordBatch], size: int) -> Iterator[pa.RecordBatch]:
    """The same rows in batches of about `size` bytes. Only a single row is over 1.5 times that."""
    held: list[pa.RecordBatch] = []
    rows = total = 0
    for batch in batches:
        for part, part_size in _parts(batch, size):
            if held and (total + part_size > size or rows + len(part) > RUN_ROWS):
                yield _drain(held)
                rows = total = 0
            held.append(part)
            rows, total = rows + len(part), total + part_size
    if held:
        yield _drain(held)


def _parts(batch: pa.RecordBatch, size: int) -> Iterator[tuple[pa.RecordBatch, int]]:
    """Halves a batch until the parts are small enough, since its rows may differ in size."""
    total = batch.get_total_buffer_size()  # many times faster than `nbytes`, but wrong for a slice
    if len(batch) > 1 and total > 1.5 * size:
        middle = len(batch) // 2
        for half in (batch.slice(0, middle), batch.slice(middle)):
            yield from _parts(pa.concat_batches([half]), size)  # a copy, which is no slice
    elif len(batch):
        yield batch, total


def _drain(held: list[pa.RecordBatch]) -> pa.RecordBatch:
    """Empties the list, so that the parts are freed while their run is in use."""
    run = held[0] if len(held) == 1 else pa.concat_batches(held)
    held.clear()
    return run
