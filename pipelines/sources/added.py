"""Puts the columns of joins and aggregates beside a partition's own."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from xdeepfm.configs.errors import UserError
from xdeepfm.pipelines.artifacts import added
from xdeepfm.pipelines.features.cells import to_mask
from xdeepfm.pipelines.sources.row_batches import RowBatch

_CHANGED = "The input files changed while they were being read. Run again."


@dataclass(frozen=True)
class AddedColumns:
    """One that no round has written is missing in every row."""

    names: frozenset[str] = frozenset()
    lookups: str = ""  # the folder with the rounds' files
    rounds: int = 0
    row_bytes: float = 0

    def attached(self, partition: int, runs: Iterable[RowBatch]) -> Iterator[RowBatch]:
        streams = [_Rows(added.read(self.lookups, at, partition)) for at in range(self.rounds)]
        for run in runs:
            records = run.records
            records.columns |= dict.fromkeys(self.names, pa.nulls(len(run), pa.string()))
            for rows in (stream.take(len(run)) for stream in streams if len(run)):
                columns = dict(zip(rows.schema.names, rows.columns, strict=True))
                reasons = columns.pop(added.PROBLEM)
                for row in np.flatnonzero(to_mask(reasons.is_valid())).tolist():
                    records.problems.add([row], reasons[row].as_py())
                records.columns |= columns
            yield run
        if any(stream.has_more() for stream in streams):
            raise UserError(_CHANGED)


class _Rows:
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
                raise UserError(_CHANGED)
            parts.append(self._rest[:count])
            self._rest, count = self._rest[count:], count - len(parts[-1])
        return pa.concat_batches(parts)
