"""Runs of raw rows that are worth a call of the encoder, and that fit a task's memory."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from xdeepfm.pipelines.readers.records import Problems, Records


@dataclass
class RowBatch:
    """Its rows may come from several files. A line counts from the start of its piece."""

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
        """The first part keeps the count of lines."""
        whole = self.records
        for start, stop in itertools.pairwise([*starts, len(self)]):
            rows = slice(start, stop)
            problems = {at - start: why for at, why in whole.problems.items() if start <= at < stop}
            records = Records(
                {name: column[rows] for name, column in whole.columns.items()},
                whole.lines[rows],
                0 if start else whole.line_count,
                Problems(problems),
                None if whole.text is None else whole.text[rows],
            )
            yield RowBatch(records, self.hashes[rows], self.urls[rows])


def resized(runs: Iterable[RowBatch], least_bytes: int, most_rows: int) -> Iterator[RowBatch]:
    """Joins small runs, unless their columns' types differ, and cuts long ones."""
    for group in _groups(runs, least_bytes):
        run = _joined(group)
        group.clear()
        yield from run.cut(range(0, len(run), most_rows)) if len(run) > most_rows else [run]


def _groups(runs: Iterable[RowBatch], least_bytes: int) -> Iterator[list[RowBatch]]:
    group: list[RowBatch] = []
    size = 0
    for run in runs:
        if group and run.types() != group[0].types():
            yield group
            group, size = [], 0
        group.append(run)
        size += run.size()
        if size >= least_bytes:
            yield group
            group, size = [], 0
    if group:
        yield group


def _joined(runs: list[RowBatch]) -> RowBatch:
    if len(runs) == 1:
        return runs[0]
    parts, problems, start = [run.records for run in runs], Problems(), 0
    for part in parts:
        problems.update({start + at: why for at, why in part.problems.items()})
        start += len(part)
    chunks = [chunk for part in parts if part.text is not None for chunk in part.text.chunks]
    records = Records(
        {
            name: pa.concat_arrays([part.columns[name] for part in parts])
            for name in parts[0].columns
        },
        np.concatenate([part.lines for part in parts]),
        sum(part.line_count for part in parts),
        problems,
        pa.chunked_array(chunks) if chunks else None,
    )
    hashes = np.concatenate([run.hashes for run in runs])
    return RowBatch(records, hashes, np.concatenate([run.urls for run in runs]))
