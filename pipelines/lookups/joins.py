"""A join's side table as a timeline. Without `as_of`, each row has the time of its snapshot."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pyarrow as pa

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Join
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts.lookups import Entry, IdRule
from xdeepfm.pipelines.features.cells import to_mask
from xdeepfm.pipelines.lookups import timelines
from xdeepfm.pipelines.lookups.columns import LATEST, NO_TIME, format_time
from xdeepfm.pipelines.lookups.snapshots import PRESENT
from xdeepfm.pipelines.lookups.timelines import Lookup, OpenPart, Timeline

EXAMPLES = 3
KEY_TEXT = "key_text"  # a column with the key as it was written, for messages; it is not stored


def stored_name(column: str) -> str:
    """Returns a column's name in a timeline, where it cannot clash with `key` or `time`."""
    return f"value:{column}"


class SideTable(Lookup):
    """A join, which adds the columns `outputs` of its table to the log."""

    def __init__(
        self, name: str, join: Join, outputs: Sequence[str] = (), log_has_time: bool = False
    ) -> None:
        self.name, self.join, self.setting = name, join, f"data.joins.{name}"
        self.keys, self.outputs = join.key or [], list(outputs)
        self.table_key = join.table_key or self.keys
        self.needs_time = join.as_of is not None
        self.reads_time = self.needs_time or log_has_time
        definition = ["join", name, self.table_key, join.as_of, join.prefix, join.sql]
        self.fingerprint = storage.fingerprint(definition)

    def table_id_rule(self) -> IdRule:
        """Returns `ids` with the table's names for the key columns, in place of the log's."""
        pairs = zip(self.keys, self.table_key, strict=True)
        return self.ids._replace(exact=[theirs for name, theirs in pairs if name in self.ids.exact])

    def timeline(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        """Sorts the table's rows into a timeline, and refuses a repeated key."""
        keys, times = rows["key"].to_numpy(), rows["time"].to_numpy()
        order = timelines.sort_order(keys, times)
        starts = np.flatnonzero(timelines.is_first(keys[order], times[order]))
        copies = np.diff(starts, append=len(rows))
        if (copies > 1).any():
            repeated = rows.take(order[starts[copies > 1]][:EXAMPLES]).select([KEY_TEXT, "time"])
            examples = [
                f"{row[KEY_TEXT][:60]!r}"
                + (f" at {format_time(row['time'])}" if self.needs_time else "")
                + f" ({count:,} rows)"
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

    def default_time(self, entry: Entry, now: int) -> int:
        return now if self.needs_time else LATEST

    def cutoff_times(self, times: np.ndarray, entry: Entry) -> np.ndarray:
        """Without `as_of`, all rows of one snapshot get the same cutoff, and so share a search."""
        if self.needs_time:
            return times + 1
        starts = np.array([0, *(each.seen for each in entry.snapshots[1:])])
        times = np.where(times == NO_TIME, LATEST, times)
        return starts[np.searchsorted(starts[1:], times, "right")] + 1

    def search(
        self, entry: Entry, open_part: OpenPart, keys: np.ndarray, cutoff_times: np.ndarray
    ) -> pa.RecordBatch:
        parts = entry.parts
        return self.search_parts(len(parts), lambda at: open_part(parts[at]), keys, cutoff_times)

    def search_parts(
        self, count: int, part: Callable[[int], Timeline], keys: np.ndarray, times: np.ndarray
    ) -> pa.RecordBatch:
        """Searches a table of `count` parts, which `part` returns by their numbers."""
        groups = list(timelines.by_part(count, keys, np.arange(len(keys))))
        results = [self._search_part(part(at), keys[rows], times[rows]) for at, rows in groups]
        if len(results) == 1:
            return results[0]
        order = np.concatenate([rows for _, rows in groups])
        return pa.concat_batches(results).take(np.argsort(order))

    def _search_part(
        self, part: Timeline, keys: np.ndarray, cutoff_times: np.ndarray
    ) -> pa.RecordBatch:
        timeline, (starts, ends) = part.rows, part.key_ranges(keys)
        positions = part.bisect(starts, ends, cutoff_times)
        newest = pa.array(positions - 1, mask=positions == starts)
        values = {name: timeline[name].take(newest) for name in map(stored_name, self.outputs)}
        matched = positions > starts
        if PRESENT in timeline.schema.names:
            matched = to_mask(timeline[PRESENT].take(newest))
        return pa.record_batch({"matched": matched, **values})

    def found_values(
        self, results: pa.RecordBatch, has_key: np.ndarray, priors: Mapping[str, float]
    ) -> dict[str, pa.Array]:
        return {name: results[stored_name(name)] for name in self.outputs}
