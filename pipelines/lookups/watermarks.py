"""Records how far each aggregate has counted a log, and tells new rows and files from counted ones.

An aggregate's watermark is the time of the newest row that it has counted. No other module
interprets it, nor the lists of days and files that are stored with it.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from xdeepfm.configs.durations import DAY
from xdeepfm.configs.secrets import redact
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts.lookups import Entry, StoredLookups, Watermark
from xdeepfm.pipelines.lookups.columns import LATEST, NO_TIME, ParsedColumns, date_of
from xdeepfm.pipelines.storage import File

MAX_TIES = 1000  # with more distinct rows at the watermark, its own time is taken to be complete
MAX_DAYS = 1100  # how many counted days an entry remembers


class NewRowFilter:
    """Selects, batch by batch, the rows that come after a watermark."""

    def __init__(self, watermark: Watermark | None) -> None:
        self._watermark = watermark
        self._unseen_ties = Counter(watermark.ties if watermark else None)
        self.newest: Watermark | None = None  # the watermark of the rows selected so far

    def select(self, parsed: ParsedColumns, candidates: np.ndarray) -> np.ndarray:
        times, old = parsed.times(), self._watermark
        is_new = candidates.copy() if old is None else candidates & (times > old.time)
        if old and old.ties is not None:
            tied = np.flatnonzero(candidates & (times == old.time))
            for row, digest in zip(tied, parsed.row_digests(tied), strict=True):
                self._unseen_ties[digest] -= 1
                is_new[row] = self._unseen_ties[digest] < 0
        if is_new.any():
            newest = int(times[is_new].max())
            ties = Counter(parsed.row_digests(np.flatnonzero(is_new & (times == newest))))
            self.newest = latest([self.newest, Watermark(newest, ties)])
        return is_new


def latest(watermarks: Iterable[Watermark | None]) -> Watermark | None:
    """Combines the watermarks of disjoint sets of rows."""
    given = [each for each in watermarks if each]
    if not given:
        return None
    time, ties = max(each.time for each in given), Counter[str]()
    for each in given:
        if each.time == time:
            ties.update(each.ties)
            if each.ties is None or len(ties) > MAX_TIES:
                return Watermark(time, None)
    return Watermark(time, dict(sorted(ties.items())))


def watermark_for(entry: Entry | None, day: str | None) -> Watermark | None:
    """Returns the watermark that applies to a retraining day's files, or to any others."""
    if entry is None:
        return None
    # A new day's rows are new even if they are older than some rows of the day before.
    return entry.refreshed if day is not None and day not in entry.days else entry.watermark


def advance(entry: Entry, newest: Watermark | None, days: Iterable[str] | None) -> Entry:
    """Records that rows up to `newest` are counted. Retraining also gives the days that it read."""
    watermark = latest([entry.watermark, newest])
    if days is None:
        return replace(entry, watermark=watermark, refreshed=watermark)
    return replace(entry, watermark=watermark, days=sorted({*entry.days, *days})[-MAX_DAYS:])


def newest_time(entry: Entry) -> int | None:
    """Returns the time of the newest row that has been counted."""
    return entry.watermark.time if entry.watermark else None


def last_day(entry: Entry | None) -> str | None:
    """Returns the last date that retraining has counted."""
    return entry.days[-1] if entry and entry.days else None


def resume_date(entry: Entry | None) -> str | None:
    """Returns the first date whose files may hold new rows, or None if nothing is counted yet."""
    if entry is None or entry.watermark is None:
        return None
    # This starts a day early, since a log's folders may be named in another time zone.
    return last_day(entry) or date_of(entry.watermark.time - DAY)


def uncounted_files(
    files: Sequence[File], store: StoredLookups, aggregates: Collection[str]
) -> list[File]:
    """Drops the files that all these aggregates, given by fingerprint, have counted in full."""
    counted = _counted_files(store, aggregates)
    return [file for file in files if _file_fingerprint(file) not in counted]


def record_files(
    store: StoredLookups,
    files: Sequence[File],
    aggregates: Collection[str],
    newest_by_file: Mapping[str, int],
) -> StoredLookups:
    """Records which of the log's files the aggregates have now counted in full.

    `newest_by_file` has the time of the newest row in each file that was just read. A file with
    rows at the watermark will be read again, so that ties can be told apart.
    """
    entries = [store.entries[key] for key in aggregates if key in store.entries]
    oldest = min(entry.watermark.time if entry.watermark else NO_TIME for entry in entries)
    counted = _counted_files(store, aggregates).intersection(map(_file_fingerprint, files))
    counted.update(
        _file_fingerprint(file) for file in files if newest_by_file.get(file.url, LATEST) < oldest
    )
    return replace(store, files_read=sorted(counted), read_by=sorted(set(aggregates)))


def _counted_files(store: StoredLookups, aggregates: Collection[str]) -> set[str]:
    return set(store.files_read) if set(aggregates) <= set(store.read_by) else set()


def _file_fingerprint(file: File) -> str:
    return storage.fingerprint([redact(file.url), file.size, file.fingerprint])
