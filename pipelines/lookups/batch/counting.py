"""Adds a log's new rows to the stored aggregates, and forgets what no row can need any more."""

import functools
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from xdeepfm.configs.durations import DAY
from xdeepfm.configs.errors import UserError
from xdeepfm.configs.secrets import redact
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts.lookups import Entry, StoredLookups, Watermark
from xdeepfm.pipelines.engine.spark import Engine
from xdeepfm.pipelines.lookups.aggregates import Aggregation
from xdeepfm.pipelines.lookups.batch import storing
from xdeepfm.pipelines.lookups.batch.events import NEVER, Account, Bounds, Scan
from xdeepfm.pipelines.lookups.cells import NO_TIME
from xdeepfm.pipelines.lookups.watermarks import latest
from xdeepfm.pipelines.readers.files import File
from xdeepfm.pipelines.sources.raw_rows import RawRows

log = logging.getLogger(__name__)
# A few rows with a wrong clock would move the watermark past all the true rows to come.
MISTAKEN_SHARE = 0.01
REMEMBERED_DAYS = 1100


@dataclass(frozen=True)
class Scope:
    """The defaults count a whole log, and forget nothing."""

    now: int
    keep: int | None = None  # how long before the lookups' time a row can still be answered
    by_day: bool = False  # each set of files is a day, which counts once, and will be trained on
    is_live: bool = False  # the log is still being written, so its newest labels may change
    until: int | None = None  # later rows are left, and the log is complete up to here


def count(
    engine: Engine,
    raw: RawRows,
    aggregates: Sequence[Aggregation],
    stored: StoredLookups,
    scope: Scope,
) -> Account:
    """Writes new files and puts them in `stored.entries`, which is for the caller to publish."""
    olds = [stored.entries.get(each.fingerprint) for each in aggregates]
    bounds = [_bounds(each, old, raw, scope) for each, old in zip(aggregates, olds, strict=True)]
    since = max((old.since for old in olds if old and old.since is not None), default=NO_TIME)
    for future in (scope.now + DAY, NEVER):
        with Scan(raw, aggregates, bounds, since, future).run(engine) as (sent, total):
            if total.future > MISTAKEN_SHARE * total.rows.total():
                continue
            if total.future:
                log.warning(
                    f"{total.future:,} rows are over a day in the future, and are not counted."
                )
            entries, timelines = [], []
            for number, (aggregate, old) in enumerate(zip(aggregates, olds, strict=True)):
                entry = _advanced(aggregate, old, total.watermarks[number], total, scope)
                entries.append(entry)
                timelines.append(_timeline(aggregate, entry, total.sizes[number]))
            if total.new or None in olds:
                for entry, parts in zip(
                    entries, storing.store(engine, stored.url, timelines, sent), strict=True
                ):
                    entry.parts = parts
            break
    stored.entries |= {
        each.fingerprint: entry for each, entry in zip(aggregates, entries, strict=True)
    }
    return total


def forget(
    engine: Engine, aggregates: Sequence[Aggregation], stored: StoredLookups, keep: int
) -> None:
    """Of stored aggregates: all but what rows need from `keep` before the lookups' time on."""
    entries = [stored.entries[each.fingerprint] for each in aggregates]
    for aggregate, entry in zip(aggregates, entries, strict=True):
        entry.since = aggregate.boundary(entry.until - keep)
    timelines = [_timeline(*pair, 0) for pair in zip(aggregates, entries, strict=True)]
    for entry, parts in zip(
        entries, storing.store(engine, stored.url, timelines, None), strict=True
    ):
        entry.parts = parts


def file_fingerprint(file: File) -> str:
    return storage.fingerprint([redact(file.url), file.size, file.stamp])


def wholly_counted(files: Sequence[File], total: Account, entries: Sequence[Entry]) -> list[str]:
    """Their fingerprints. A file with rows at the watermark is read again, to tell ties apart."""
    mark = min(entry.watermark.time if entry.watermark else NO_TIME for entry in entries)
    return [file_fingerprint(file) for file in files if total.newest.get(file.url, NEVER) < mark]


def _bounds(aggregate: Aggregation, old: Entry | None, raw: RawRows, scope: Scope) -> Bounds:
    def watermark(name: str) -> Watermark | None:
        if old is None:
            return None
        # A new day's rows may be older than some of the day before, and are new all the same.
        return old.refreshed if scope.by_day and name not in old.days else old.watermark

    before = NEVER
    if scope.until is not None:
        before = scope.until - aggregate.delay
    elif scope.is_live and aggregate.delay:
        before = scope.now - aggregate.delay
    return Bounds([watermark(files.name) for files in raw.sets], before)


def _advanced(
    aggregate: Aggregation, old: Entry | None, found: Watermark | None, total: Account, scope: Scope
) -> Entry:
    """With the files that it had."""
    entry = replace(old, name=aggregate.setting) if old else Entry(aggregate.setting, [], NO_TIME)
    entry.ids = aggregate.ids
    entry.watermark = latest([entry.watermark, found])
    if scope.by_day:
        entry.days = sorted({*entry.days, *total.rows})[-REMEMBERED_DAYS:]
    else:
        entry.refreshed = entry.watermark

    if scope.until is not None:
        entry.until = max(entry.until, aggregate.boundary(scope.until))
    elif entry.watermark:
        start = aggregate.boundary(entry.watermark.time + aggregate.delay)
        is_under_way = start == aggregate.boundary(scope.now)
        entry.until = max(entry.until, start if is_under_way else start + aggregate.refresh)
    else:
        example = f" For example, {total.examples[0]}." if total.examples else ""
        raise UserError(f"{aggregate.setting}: the log has no row that it can count.{example}")

    if scope.keep is not None:
        since = min(entry.until - scope.keep, total.earliest if scope.by_day else NEVER)
        entry.since = max(
            aggregate.boundary(since), NO_TIME if entry.since is None else entry.since
        )
    return entry


def _timeline(aggregate: Aggregation, entry: Entry, size: int) -> storing.Timeline:
    build = functools.partial(_built, aggregate, entry.since)
    return storing.Timeline(aggregate.schema, size, build, entry.parts, aggregate.events_in)


def _built(
    aggregate: Aggregation, since: int | None, new: pa.RecordBatch, earlier: list[pa.RecordBatch]
) -> pa.RecordBatch:
    events = aggregate.merged(pa.concat_batches([new, *earlier]))
    return aggregate.timeline(events if since is None else aggregate.still_needed(events, since))
