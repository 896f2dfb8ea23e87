"""A side table as a timeline. Without `as_of`, its rows have their snapshots' times."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Data, Join
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts.lookups import Entry, IdRule
from xdeepfm.pipelines.features.cells import to_mask
from xdeepfm.pipelines.lookups import timelines
from xdeepfm.pipelines.lookups.base import Lookup
from xdeepfm.pipelines.lookups.cells import LATEST, NO_TIME, shown
from xdeepfm.pipelines.lookups.snapshots import PRESENT

EXAMPLES = 3
KEY_TEXT = "key_text"  # of rows on their way to a timeline, for messages


def stored_name(column: str) -> str:
    """A table may have a column of its own called `key` or `time`."""
    return f"value:{column}"


def reading_of(join: Join, data: Data, format: str) -> Data:
    """How the table's files are read."""
    return Data(
        format=format,
        train=join.url,
        sql=join.sql,
        label=(join.table_key or join.key or [""])[0],  # a column that every row has
        separator=join.separator,
        columns=join.columns,
        quoted=join.quoted,
        encoding=join.encoding,
        decimal=join.decimal,
        missing=[*data.missing, *join.missing],
        max_rejected=data.max_rejected,
        time=join.as_of,
        time_format=join.time_format,
    )


class SideTable(Lookup):
    def __init__(
        self, name: str, join: Join, outputs: Sequence[str] = (), log_has_time: bool = False
    ) -> None:
        self.name, self.join, self.setting = name, join, f"data.joins.{name}"
        self.keys, self.outputs = join.key or [], list(outputs)
        self.table_key = join.table_key or self.keys
        self.needs_time = join.as_of is not None
        self.reads_time = self.needs_time or log_has_time
        meaning = ["join", name, self.table_key, join.as_of, join.prefix, join.sql]
        self.fingerprint = storage.fingerprint(meaning)

    def table_ids(self) -> IdRule:
        """Returns the rule for its ids, with the table's names for the key's columns."""
        pairs = zip(self.keys, self.table_key, strict=True)
        return self.ids._replace(exact=[own for name, own in pairs if name in self.ids.exact])

    def timeline(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        """Refuses a repeated key."""
        order, starts = timelines.sort_pairs(rows["key"].to_numpy(), rows["time"].to_numpy())
        copies = np.diff(starts, append=len(rows))
        if (copies > 1).any():
            repeated = rows.take(order[starts[copies > 1]][:EXAMPLES]).select([KEY_TEXT, "time"])
            examples = [
                f"{row[KEY_TEXT][:60]!r}{' at ' + shown(row['time']) if self.needs_time else ''} "
                f"({count:,} rows)"
                for row, count in zip(repeated.to_pylist(), copies[copies > 1], strict=False)
            ]
            advice = "" if self.needs_time else ", or name the column of their times in `as_of`"
            raise UserError(
                f"{self.setting}: the table repeats its key {', '.join(self.table_key)}, as in "
                f"{', '.join(examples)}. Keep one row for each{advice}."
            )
        return rows.drop_columns(KEY_TEXT).take(order)

    def depends_on_time(self, entry: Entry) -> bool:
        return self.needs_time or len(entry.snapshots) > 1

    def time_of_request(self, entry: Entry, now: int) -> int:
        return now if self.needs_time else LATEST

    def moments(self, times: np.ndarray, entry: Entry) -> np.ndarray:
        """Rows of one snapshot share a moment, so a key is asked for once in each."""
        if self.needs_time:
            return times + 1
        starts = np.array([0, *(each.seen for each in entry.snapshots[1:])])
        times = np.where(times == NO_TIME, LATEST, times)
        return starts[np.searchsorted(starts[1:], times, "right")] + 1

    def answer(
        self, timeline: pa.RecordBatch, keys: np.ndarray, moments: np.ndarray
    ) -> pa.RecordBatch:
        starts, ends = timelines.rows_of(timeline, keys)
        places = timelines.first_from(timeline, starts, ends, moments)
        newest = pa.array(places - 1, mask=places == starts)
        values = {name: timeline[name].take(newest) for name in map(stored_name, self.outputs)}
        matched = places > starts
        if PRESENT in timeline.schema.names:
            matched = to_mask(timeline[PRESENT].take(newest))
        return pa.record_batch({"matched": matched, **values})

    def columns(
        self,
        answers: pa.RecordBatch,
        has_key: np.ndarray,
        times: np.ndarray,
        priors: Mapping[str, float],
    ) -> dict[str, pa.Array]:
        return {name: answers[stored_name(name)] for name in self.outputs}
