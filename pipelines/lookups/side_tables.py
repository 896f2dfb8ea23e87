"""Stores a join's side table once it is completely written, beside its earlier snapshots."""

import contextlib
import functools
import logging
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import TYPE_CHECKING, cast

import pyarrow as pa

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.periods import start_of
from xdeepfm.configs.schema import CATALOG_FORMAT, Data
from xdeepfm.configs.secrets import redact
from xdeepfm.pipelines import readers, storage
from xdeepfm.pipelines.artifacts.lookups import Entry, Snapshot, StoredLookups, listed_part
from xdeepfm.pipelines.engine.base import Engine
from xdeepfm.pipelines.lookups import side_rows, writer
from xdeepfm.pipelines.lookups.joins import SideTable, stored_name
from xdeepfm.pipelines.lookups.options import UpdateOptions
from xdeepfm.pipelines.lookups.plan import LookupPlan
from xdeepfm.pipelines.lookups.side_rows import ColumnsInUse
from xdeepfm.pipelines.lookups.snapshots import SnapshotUpdate
from xdeepfm.pipelines.readers import files
from xdeepfm.pipelines.readers.arrival import why_unfinished
from xdeepfm.pipelines.readers.files import MissingError
from xdeepfm.pipelines.readers.records import find_column
from xdeepfm.pipelines.sources.raw_rows import is_table
from xdeepfm.pipelines.sources.side_tables import catalog_fingerprint
from xdeepfm.pipelines.storage import DamagedError

if TYPE_CHECKING:
    from xdeepfm.pipelines.engine.spark import SparkEngine

log = logging.getLogger(__name__)
KEPT_WHOLE_BYTES = 2**26  # the retention period does not apply to a lookup as small as this,
MAX_SNAPSHOTS = 1000  # unless it has this many snapshots
DEFAULT_MARKER = "_SUCCESS"


def source_of(table: SideTable, data: Data) -> Data:
    """Returns the `data` section with which a side table is read, detecting its format if unset."""
    urls, format = table.join.url or [], table.join.format
    if format is None and readers.is_delta(urls[0]):
        format = "delta"
    elif format is None:
        first = files.list_files(urls, f"{table.setting}.url")[0]
        format = readers.recognise(first.url, table.join.encoding)
    return data.for_side_table(table.join, format or "csv")


def needs_spark(data: Data) -> bool:
    """Returns whether any side table comes from a query or from Spark's catalog."""
    return any(join.sql or join.format == CATALOG_FORMAT for join in data.joins.values())


def input_bytes(data: Data) -> int:
    """Returns the size of the side tables' files, for the choice of an engine."""
    total = 0
    for table in LookupPlan(data, {}).joins:
        with contextlib.suppress(UserError):  # `update_table` reports a table that is not there
            source = source_of(table, data)
            if not source.in_catalog:
                total += sum(file.size for file in _list_files(table, source))
    return total


def source_fingerprint(get_engine: Callable[[], Engine], table: SideTable, data: Data) -> str:
    """Returns a fingerprint of the table's content. Only a catalog table needs the engine."""
    source = source_of(table, data)
    if not source.in_catalog:
        return files.stamp(_list_files(table, source))
    key, given = f"{table.setting}.url", f"joins.{table.name}.url"
    return catalog_fingerprint(cast("SparkEngine", get_engine()), source.train or [], key, given)


def url_fingerprint(table: SideTable) -> str:
    return storage.fingerprint([redact(url) for url in table.join.url or []])


def update_table(
    engine: Engine,
    store: StoredLookups,
    table: SideTable,
    dated: SideTable,
    in_use: ColumnsInUse,
    options: UpdateOptions,
) -> Entry:
    """Reads a side table unless it is unchanged, and returns its new entry.

    `dated` is the table with any date filled in, and with the id rule to store it by. Columns that
    were stored before stay stored, for the earlier models that read them.
    """
    data, source = in_use.data, source_of(dated, in_use.data)
    old = store.entries.get(table.fingerprint) or Entry(table.setting, [], 0)
    needs_marker = old.is_marked and not options.force
    is_marked = _require_finished(table, source, options.marker, needs_marker)
    wanted = list(dict.fromkeys([*in_use.names, *old.columns, *old.dropped]))
    content = source_fingerprint(lambda: engine, dated, data)
    settings = [str(replace(dated.join, url=None)), dated.join.sql, sorted(in_use.numbers.items())]
    stamp = storage.fingerprint([content, settings])

    is_dated = dated.join != table.join
    seen = options.now
    if options.date and (is_dated or (options.is_retraining and not data.time)):
        seen = start_of(options.date)
    is_reusable = _is_reusable(old, store.url, dated, verify=options.rebuild)
    history = []
    if is_reusable and not table.needs_time:
        history = old.snapshots or [Snapshot(0, content if old.stamp == stamp else "")]
    has_all_columns = set(_matching_columns(wanted, old.offered)) <= set(old.columns)
    is_unchanged = is_reusable and old.stamp == stamp and has_all_columns
    is_newest = not history or history[-1].seen <= seen
    if is_unchanged and is_newest and not (options.rebuild or options.forget_snapshots):
        return replace(old, until=options.now, snapshots=history, address=url_fingerprint(table))

    # Without a time or a date, no row could choose between snapshots.
    if options.forget_snapshots or not (data.time or options.date):
        history = []
    is_dated &= old.address == url_fingerprint(table)
    snapshots = _place_snapshot(history, Snapshot(seen, content), old.size(), is_dated, options)

    rejects = storage.join(store.url, f"join-{table.fingerprint}")
    with side_rows.open_reader(engine, dated, source, in_use, wanted, rejects) as reader:
        offered = reader.offered_columns()
        columns = {
            name: spelling.removeprefix(table.join.prefix)
            for name, spelling in _matching_columns(wanted, offered).items()
        }
        dropped = [name for name in [*old.columns, *old.dropped] if name not in columns]
        with reader.read(columns) as (rows, stats):
            build = functools.partial(_build_part, dated, snapshots, dropped, list(in_use.numbers))
            earlier = [old.parts] if len(snapshots.snapshots) > 1 else []
            spec = writer.TimelineSpec(stats.schema, stats.bytes, build, earlier)
            (written,) = writer.write_timelines(engine, store.url, [spec], rows)
    if not is_table(source) and source_fingerprint(lambda: engine, dated, data) != content:
        raise MissingError(
            f"{table.setting}: the table changed while it was being read. Run again once it is "
            "complete."
        )
    return Entry(
        table.setting,
        written.parts,
        options.now,
        ids=dated.ids,
        columns=list(columns),
        offered=offered,
        dropped=dropped,
        stamp=stamp,
        address=url_fingerprint(table),
        is_marked=is_marked,
        snapshots=[] if table.needs_time else snapshots.snapshots,
    )


def _list_files(table: SideTable, source: Data) -> list[storage.File]:
    return readers.list_files(source.train or [], f"{table.setting}.url", source.format)


def _place_snapshot(
    history: list[Snapshot],
    new: Snapshot,
    stored_bytes: int,
    is_dated: bool,
    options: UpdateOptions,
) -> SnapshotUpdate:
    if not history and new.seen == options.now:  # the first snapshot must precede any dated one
        new = new._replace(seen=0)
    is_large = stored_bytes > KEPT_WHOLE_BYTES or len(history) >= MAX_SNAPSHOTS
    since = new.seen - options.retention if is_large and options.retention is not None else None
    return SnapshotUpdate.of(history, new, is_dated, since)


def _require_finished(
    table: SideTable, source: Data, marker: str | None, needs_marker: bool
) -> bool:
    """Refuses files that are still being written, and returns whether they have a marker."""
    urls = source.train or []
    is_named_file = urls == table.join.url and all(map(storage.is_file, urls))
    if is_table(source) or is_named_file:  # a marker beside a named file is another table's
        return False
    found = files.list_files(urls, f"{table.setting}.url")
    folders = [url for url in urls if (storage.details(url) or {}).get("type") == "directory"]
    if reason := why_unfinished(found, folders, None):
        raise MissingError(
            f"{table.setting} is unfinished: {reason}. Run again once it is written, or remove "
            "what a failed job left."
        )
    no_marker = why_unfinished(found, folders, marker or DEFAULT_MARKER)
    if no_marker and needs_marker:
        raise MissingError(
            f"{table.setting} is unfinished: {no_marker}. Run again once it is written, or add "
            "--force if it no longer gets one."
        )
    return not no_marker


def _is_reusable(old: Entry, url: str, table: SideTable, verify: bool) -> bool:
    """Returns whether a new snapshot can be added to the stored files."""
    if not old.parts or old.ids != table.ids:
        return False
    try:
        for part in old.parts if verify else ():
            listed_part(url, part).verify()
    except DamagedError:
        log.warning("%s is damaged, so any earlier snapshots of it are lost.", table.setting)
        return False
    return True


def _matching_columns(wanted: list[str], offered: list[str]) -> dict[str, str]:
    """Returns the table's spelling of each wanted column that it has."""
    positions = {name: find_column(name, offered, "A side table") for name in wanted}
    return {name: offered[at] for name, at in positions.items() if at is not None}


def _build_part(
    table: SideTable,
    snapshots: SnapshotUpdate,
    dropped: list[str],
    numbers: Collection[str],
    new: pa.RecordBatch,
    old: list[pa.RecordBatch],
) -> pa.RecordBatch:
    timeline = table.timeline(new)
    for name in dropped:
        nulls = pa.nulls(len(timeline), pa.null() if old else pa.string())
        timeline = timeline.append_column(stored_name(name), nulls)
    return snapshots.apply(timeline, old, list(map(stored_name, numbers))) if old else timeline
