"""Stores a join's table by key, once it has all arrived, and beside its earlier snapshots."""

import functools
import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import pyarrow as pa

from xdeepfm.configs.schema import CATALOG_FORMAT, Data
from xdeepfm.configs.secrets import redact
from xdeepfm.pipelines import readers, storage
from xdeepfm.pipelines.artifacts.lookups import Entry, Snapshot, StoredLookups, listed_part
from xdeepfm.pipelines.engine.spark import Engine
from xdeepfm.pipelines.lookups.batch import side_rows, storing
from xdeepfm.pipelines.lookups.cells import start_of
from xdeepfm.pipelines.lookups.joins import SideTable, reading_of, stored_name
from xdeepfm.pipelines.lookups.snapshots import Revision
from xdeepfm.pipelines.readers import files
from xdeepfm.pipelines.readers.arrival import why_unfinished
from xdeepfm.pipelines.readers.files import MissingError
from xdeepfm.pipelines.readers.records import ColumnRequest, find_column
from xdeepfm.pipelines.sources import frames, staging
from xdeepfm.pipelines.sources.raw_rows import is_table
from xdeepfm.pipelines.storage import DamagedError

log = logging.getLogger(__name__)
KEPT_WHOLE_BYTES = 2**26  # a lookup this small need not forget its past
MOST_SNAPSHOTS = 1000  # of a table that does not
USUAL_MARKER = "_SUCCESS"


@dataclass(frozen=True)
class Reading:
    """Says when and how a job reads the side tables."""

    now: int
    date: str | None = None  # in a retraining folder: the one that fills in {date}
    by_day: bool = False  # that date is about to be trained on
    keep: int | None = None  # for how long a large table keeps a snapshot that has been replaced
    marker: str | None = None
    is_forced: bool = False
    is_rebuild: bool = False  # what is stored is verified, and its ids are decided anew
    forgets_snapshots: bool = False


def settings_of(table: SideTable, data: Data) -> Data:
    """Returns how the table's files are read."""
    urls, format = table.join.url or [], table.join.format
    if format is None and readers.is_delta(urls[0]):
        format = "delta"
    elif format is None:
        first = files.list_files(urls, f"{table.setting}.url")[0]
        format = readers.recognise(first.url, table.join.encoding)
    return reading_of(table.join, data, format or "csv")


def stamp(get_tasks: Callable[[], Engine], table: SideTable, data: Data) -> str:
    """Changes when the table does. Only one in Spark's catalog needs Spark."""
    own, key = settings_of(table, data), f"{table.setting}.url"
    if own.format != CATALOG_FORMAT:
        return files.stamp(readers.list_files(own.train or [], key, own.format))
    source, given = frames.of_tables(get_tasks(), own.train or [], key), f"joins.{table.name}.url"
    with staging.hashed(get_tasks(), source, Data(), ColumnRequest({}, ""), given, {}) as rows:
        return rows.described.stamp


def address(table: SideTable) -> str:
    """Returns a fingerprint of where the config says that the table is."""
    return storage.fingerprint([redact(url) for url in table.join.url or []])


def store(
    engine: Engine,
    stored: StoredLookups,
    table: SideTable,
    dated: SideTable,
    in_use: side_rows.ColumnsInUse,
    reading: Reading,
) -> Entry:
    """Returns the table's new entry. `dated` is the table with any date filled in.

    Columns that were stored stay, for the earlier models that read them.
    """
    data, own = in_use.data, settings_of(dated, in_use.data)
    old = stored.entries.get(table.fingerprint) or Entry(table.setting, [], 0)
    is_marked = _require_finished(table, own, reading, old.is_marked and not reading.is_forced)
    wanted = list(dict.fromkeys([*in_use.names, *old.columns, *old.dropped]))
    settings = [str(replace(dated.join, url=None)), dated.join.sql, sorted(in_use.numbers.items())]
    source_stamp = stamp(lambda: engine, dated, data)
    new_stamp = storage.fingerprint([source_stamp, settings])

    is_dated = dated.join != table.join
    seen = reading.now
    if reading.date and (is_dated or (reading.by_day and not data.time)):
        seen = start_of(reading.date)
    is_usable = _is_usable(old, stored.url, dated, reading)
    history = []
    if is_usable and not table.needs_time:
        history = old.snapshots or [Snapshot(0, source_stamp if old.stamp == new_stamp else "")]
    is_unchanged = is_usable and old.stamp == new_stamp and not _has_more(old, wanted)
    is_in_force = not history or history[-1].seen <= seen
    if is_unchanged and is_in_force and not (reading.is_rebuild or reading.forgets_snapshots):
        return replace(old, until=reading.now, snapshots=history, address=address(table))

    if reading.forgets_snapshots or not (data.time or reading.date):  # no row can tell them apart
        history = []
    if not history and seen == reading.now:  # so that it comes before any date's
        seen = 0
    is_large = old.size() > KEPT_WHOLE_BYTES or len(history) >= MOST_SNAPSHOTS
    since = seen - reading.keep if is_large and reading.keep is not None else None
    is_dated &= old.address == address(table)
    revision = Revision.of(history, Snapshot(seen, source_stamp), is_dated, since)

    rejects = storage.join(stored.url, f"join-{table.fingerprint}")
    with side_rows.opened(engine, rejects, dated, own, in_use, wanted) as opened:
        offered, prefix = opened.offered(), table.join.prefix
        columns = {name: it.removeprefix(prefix) for name, it in _found(wanted, offered).items()}
        dropped = [name for name in [*old.columns, *old.dropped] if name not in columns]
        with opened.rows(engine, columns) as (sent, total):
            assert total.schema is not None
            build = functools.partial(_timeline, dated, revision, dropped, list(in_use.numbers))
            earlier = old.parts if len(revision.snapshots) > 1 else []
            timeline = storing.Timeline(total.schema, total.size, build, earlier)
            (parts,) = storing.store(engine, stored.url, [timeline], sent)
    if not is_table(own) and stamp(lambda: engine, dated, data) != source_stamp:
        raise MissingError(
            f"{table.setting}: the table changed while it was being read. Run again once it is "
            "complete."
        )
    return Entry(
        table.setting,
        parts,
        reading.now,
        ids=dated.ids,
        columns=list(columns),
        offered=offered,
        dropped=dropped,
        stamp=new_stamp,
        address=address(table),
        is_marked=is_marked,
        snapshots=[] if table.needs_time else revision.snapshots,
    )


def _require_finished(table: SideTable, own: Data, reading: Reading, was_marked: bool) -> bool:
    """Refuses files that are still being written, and returns whether they have a marker.

    A marker is needed only by a table that had one when it was last read.
    """
    urls = own.train or []
    is_named_file = urls == table.join.url and all(map(storage.is_file, urls))
    if is_table(own) or is_named_file:  # what lies beside such a file is another table's
        return False
    found = files.list_files(urls, f"{table.setting}.url")
    folders = [url for url in urls if (storage.details(url) or {}).get("type") == "directory"]
    unmarked = why_unfinished(found, folders, reading.marker or USUAL_MARKER)
    if reason := why_unfinished(found, folders, None):
        raise MissingError(
            f"{table.setting} is unfinished: {reason}. Run again once it is written, or remove "
            "what a failed job left."
        )
    if unmarked and was_marked:
        raise MissingError(
            f"{table.setting} is unfinished: {unmarked}. Run again once it is written, or add "
            "--force if it no longer gets one."
        )
    return not unmarked


def _is_usable(old: Entry, url: str, table: SideTable, reading: Reading) -> bool:
    """Tells whether a new snapshot can be added to the stored files."""
    if not old.parts or old.ids != table.ids:
        return False
    try:
        for part in old.parts if reading.is_rebuild else ():
            listed_part(url, part).verify()
    except DamagedError:
        log.warning("%s is damaged, so any earlier snapshots of it are lost.", table.setting)
        return False
    return True


def _has_more(old: Entry, wanted: list[str]) -> bool:
    """Tells whether the table has wanted columns that are not stored."""
    return not set(_found(wanted, old.offered)) <= set(old.columns)


def _found(wanted: list[str], offered: list[str]) -> dict[str, str]:
    """The table's spelling of each wanted column that it has."""
    places = {name: find_column(name, offered, "A side table") for name in wanted}
    return {name: offered[at] for name, at in places.items() if at is not None}


def _timeline(
    table: SideTable,
    revision: Revision,
    dropped: list[str],
    numbers: Collection[str],
    rows: pa.RecordBatch,
    earlier: list[pa.RecordBatch],
) -> pa.RecordBatch:
    rows = table.timeline(rows)
    for name in dropped:
        empty = pa.nulls(len(rows), pa.null() if earlier else pa.string())
        rows = rows.append_column(stored_name(name), empty)
    if not earlier:
        return rows
    return revision.applied(rows, earlier, list(map(stored_name, numbers)))
