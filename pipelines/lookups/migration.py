"""Continues the aggregates of lookups format 1, which had a watermark in place of a ledger.

Their events do not name their inputs, so they stay as they are until they expire or are rebuilt.
Meanwhile the rows up to the watermark are skipped in every input, as those events stand for them.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from xdeepfm.pipelines.artifacts.lookups import Entry, IdRule
from xdeepfm.pipelines.features import hashing
from xdeepfm.pipelines.lookups.aggregates import INPUT, Age, Aggregation
from xdeepfm.pipelines.lookups.columns import LATEST, NO_TIME, ParsedColumns
from xdeepfm.pipelines.storage import Json


def watermark_time(entry: Entry | None) -> int:
    """Returns the time of the newest row that format 1 had counted, or `NO_TIME`."""
    newest = entry and entry.watermark and entry.watermark["newest"]
    return int(newest["time"]) if newest else NO_TIME


def with_segment_end(aggregate: Aggregation, entry: Entry) -> Entry:
    """Fills in the end of an upgraded segment, which the manifest alone does not give."""
    end = entry.until + aggregate.refresh
    segments = [each._replace(end=end) if each.end == LATEST else each for each in entry.segments]
    return replace(entry, segments=segments)


def stored_events(aggregate: Aggregation, timeline: pa.RecordBatch) -> pa.RecordBatch:
    """Returns the events of a part in either format. Those of format 1 belong to no input."""
    if INPUT not in timeline.schema.names:
        if isinstance(aggregate, Age):
            timeline = timeline.rename_columns(aggregate.schema.names[:-1])
        timeline = timeline.append_column(INPUT, pa.array(np.zeros(len(timeline), np.int64)))
    return aggregate.events_of(timeline)


class WatermarkFilter:
    """Selects, batch by batch, the rows of one input partition that format 1 had not counted."""

    def __init__(self, watermark: Json, period: str, aggregates: Sequence[Aggregation]) -> None:
        """`aggregates` are all those of format 1, whose columns told rows with one time apart."""
        # Retraining took all rows of a day that it had not read, unless `refresh` had taken them.
        is_unread_day = period and period[:10] not in watermark["days"]
        mark = watermark["refreshed" if is_unread_day else "newest"] or {"time": NO_TIME}
        self._time, self._aggregates = mark["time"], aggregates
        self._unseen_ties = None if mark.get("ties") is None else Counter[str](mark["ties"])

    def select(self, parsed: ParsedColumns, candidates: np.ndarray) -> np.ndarray:
        is_new = candidates & (parsed.times() > self._time)
        tied = np.flatnonzero(candidates & (parsed.times() == self._time))
        if self._unseen_ties is not None and len(tied):
            for row, digest in zip(tied, self._digests(parsed, tied), strict=True):
                self._unseen_ties[digest] -= 1
                is_new[row] = self._unseen_ties[digest] < 0
        return is_new

    def _digests(self, given: ParsedColumns, rows: np.ndarray) -> list[str]:
        parsed, data = ParsedColumns(given.records, given.data), given.data
        for aggregate in self._aggregates:
            aggregate.is_event(parsed)
        for column in [*data.ids, *filter(None, [data.group])]:
            parsed.keys([column], IdRule(legacy=True))
        columns, hashes = parsed.parsed_numbers(), np.zeros(len(rows), np.uint64)
        for name in sorted(columns, key=_name_in_format_1):
            hashes = hashing.combine(hashes, columns[name][rows].view(np.uint64))
        return [f"{each:016x}" for each in hashes.tolist()]


def _name_in_format_1(name: Hashable) -> str:
    return str(("keys", *name[1]) if isinstance(name, tuple) and name[0] == "keys" else name)
