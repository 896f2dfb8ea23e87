"""What a join and an aggregate have in common: a timeline, and a question that each row asks it."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from xdeepfm.pipelines.artifacts.lookups import Entry, IdRule
from xdeepfm.pipelines.lookups.cells import NO_KEY, shown
from xdeepfm.pipelines.lookups.timelines import part_of
from xdeepfm.pipelines.readers.records import Problems


class Lookup:
    setting: str  # its place in the config
    fingerprint: str  # of all that decides what is stored, so that models can share that
    keys: list[str]  # the columns by which a row is looked up
    outputs: list[str]  # the columns that it adds
    needs_time: bool  # a row with no time cannot be trained on
    reads_time: bool  # a row's time, if it has one, may decide its values
    ids = IdRule()  # as in its `Entry`. A job sets it before it reads rows for it

    def reads(self) -> list[str]:
        """Every column that it needs of a log's rows, but for the time."""
        return self.keys

    def id_columns(self) -> list[str]:
        """Returns the log's columns that it reads as ids."""
        return self.keys

    def depends_on_time(self, entry: Entry) -> bool:
        return self.needs_time

    def time_of_request(self, entry: Entry, now: int) -> int:
        """For a row that has no time of its own."""
        return now

    def moments(self, times: np.ndarray, entry: Entry) -> np.ndarray:
        """For rows at these times: each sees what the timeline has before its moment."""
        raise NotImplementedError

    def answer(
        self, timeline: pa.RecordBatch, keys: np.ndarray, moments: np.ndarray
    ) -> pa.RecordBatch:
        """One row for each key and moment."""
        raise NotImplementedError

    def answers(
        self, parts: list[pa.RecordBatch], keys: np.ndarray, moments: np.ndarray
    ) -> pa.RecordBatch:
        """As `answer`, from all the parts of a timeline."""
        if len(parts) == 1 or not len(keys):
            return self.answer(parts[0], keys, moments)
        numbers = part_of(keys, len(parts))
        order = np.argsort(numbers, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1)
        found = [self.answer(parts[numbers[rows[0]]], keys[rows], moments[rows]) for rows in groups]
        return pa.concat_batches(found).take(np.argsort(order))

    def columns(
        self,
        answers: pa.RecordBatch,
        has_key: np.ndarray,
        times: np.ndarray,
        priors: Mapping[str, float],
    ) -> dict[str, pa.Array]:
        """The outputs, for rows with these answers and times."""
        raise NotImplementedError

    def reject_forgotten(
        self, keys: np.ndarray, moments: np.ndarray, entry: Entry, problems: Problems
    ) -> None:
        """A row from before what is kept must not be given newer values."""
        if entry.since is not None:
            problems.add(
                np.flatnonzero((moments < entry.since) & (keys != NO_KEY)),
                f"its time is before {shown(entry.since)}, and the lookups no longer have "
                f"{self.setting} as it was then. Give its value in the row, or raise data.backfill "
                "and run `xdeepfm refresh --rebuild`",
            )
