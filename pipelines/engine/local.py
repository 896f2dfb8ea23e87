"""The engine that runs tasks one after another in this process. It needs no Java."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
import pyarrow as pa

from xdeepfm.configs.errors import UserError, portable_error
from xdeepfm.pipelines.engine.base import (
    NO_COLUMNS,
    Batches,
    Engine,
    Frame,
    Outputs,
    Result,
    conformed,
)

MAX_FRAME_BYTES = 2**27


class TooLargeError(Exception):
    """A step has made more rows than this process should hold, so Spark must take over."""


@dataclass(frozen=True)
class LocalFrame(Frame):
    rows: pa.Table
    results: list[Any] = field(default_factory=list)

    def having(self, column: str, columns: Sequence[str]) -> Frame:
        return LocalFrame(self.rows.select(columns).filter(self.rows[column].is_valid()))

    def union(self, other: Frame) -> Frame:
        tables = [self.rows, cast(LocalFrame, other).rows]
        return LocalFrame(pa.concat_tables(tables, promote_options="permissive"))


class LocalEngine(Engine):
    """Runs each step as soon as it is defined, and keeps its rows in memory."""

    def __init__(self) -> None:
        self._batch_rows = 10_000  # Spark's default

    def generate(
        self, count: int, task: Callable[[int], Outputs], schema: pa.Schema = NO_COLUMNS
    ) -> Frame:
        return _run((task(number) for number in range(count)), schema)

    def map(
        self, frame: Frame, task: Callable[[Batches], Outputs], schema: pa.Schema = NO_COLUMNS
    ) -> Frame:
        return self.generate(1, lambda _: task(self._batches(cast(LocalFrame, frame).rows)), schema)

    def shuffle(
        self,
        frame: Frame,
        by: Sequence[str],
        groups: int,
        task: Callable[[int, Batches], Outputs],
        schema: pa.Schema = NO_COLUMNS,
        include_empty: bool = False,
    ) -> Frame:
        rows = cast(LocalFrame, frame).rows
        keys = [rows[name].cast(pa.int64()).fill_null(-(2**63)).to_numpy() for name in by]
        order = np.lexsort(keys[::-1])
        bounds = np.searchsorted(keys[0][order], np.arange(groups + 1))

        def run(group: int) -> Outputs:
            positions = order[bounds[group] : bounds[group + 1]]
            if len(positions) or include_empty:
                yield from task(group, self._batches(rows.take(positions)))

        return self.generate(groups, run, schema)

    def collect(self, frame: Frame) -> list[Any]:
        return list(cast(LocalFrame, frame).results)

    def cached(self, frame: Frame) -> AbstractContextManager[Frame]:
        return contextlib.nullcontext(frame)

    @contextlib.contextmanager
    def batch_rows(self, rows: int) -> Iterator[None]:
        previous, self._batch_rows = self._batch_rows, rows
        try:
            yield
        finally:
            self._batch_rows = previous

    def _batches(self, rows: pa.Table) -> Batches:
        return (batch for batch in rows.to_batches(self._batch_rows) if len(batch))


def _run(tasks: Iterable[Outputs], schema: pa.Schema) -> LocalFrame:
    batches, results, size = [], [], 0
    try:
        for outputs in tasks:
            for output in outputs:
                if isinstance(output, Result):
                    results.append(output.value)
                    continue
                batches.append(conformed(output, schema))
                size += batches[-1].nbytes
                if size > MAX_FRAME_BYTES:
                    raise TooLargeError
    except UserError as error:
        raise portable_error(error) from None  # the driver gets the same error from Spark
    return LocalFrame(pa.Table.from_batches(batches, schema), results)
