"""`xdeepfm refresh`: counts a log's new rows and reads the side tables again, with no training."""

import copy
import datetime
import itertools
import logging
from dataclasses import dataclass, replace

from xdeepfm.configs.checks import require
from xdeepfm.configs.durations import DAY, duration
from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Config, Data
from xdeepfm.pipelines import readers, storage
from xdeepfm.pipelines.artifacts import layouts, staged
from xdeepfm.pipelines.artifacts.dataset import SPLITS
from xdeepfm.pipelines.artifacts.lookups import StoredLookups, changing, folder_in
from xdeepfm.pipelines.engine.spark import Engine
from xdeepfm.pipelines.lookups.aggregates import Aggregation
from xdeepfm.pipelines.lookups.batch import counting
from xdeepfm.pipelines.lookups.batch.events import Account
from xdeepfm.pipelines.lookups.batch.side_tables import Reading
from xdeepfm.pipelines.lookups.cells import now, shown
from xdeepfm.pipelines.lookups.plan import LookupPlan
from xdeepfm.pipelines.preprocess.inputs import hashed_rows
from xdeepfm.pipelines.readers.arrival import is_draft
from xdeepfm.pipelines.readers.files import MissingError
from xdeepfm.pipelines.retraining import days, lookups
from xdeepfm.pipelines.sources.raw_rows import FileSet, is_staged, is_table

log = logging.getLogger(__name__)
LONGEST_GAP = 31  # days with no rows, after which no later ones are looked for


@dataclass
class Refreshed:
    url: str
    rows: int  # that were new
    time: int | None  # up to which the aggregates are complete


def refresh(
    config: Config,
    get_spark: days.GetSpark,
    until: int | None,
    rebuild: bool,
    force: bool,
    forget_snapshots: bool,
) -> Refreshed:
    data, url = config.data, folder_in(config.output)
    require(
        data.has_lookups,
        "The config has no data.joins or data.aggregates, so there is nothing to refresh.",
    )
    require(
        bool(data.train) or not data.aggregates, "data.train is not set. It names the log to count."
    )
    current = lookups.current_settings(config.output)
    sections = [data, *([current.data] if current else [])]
    aggregates = [each for section in sections for each in LookupPlan(section, {}).aggregates]
    scope = counting.Scope(now(), duration(data.backfill), is_live=True, until=until)
    if days.has_date(data):
        scope = replace(scope, keep=max(duration(data.backfill), (config.retrain.window + 2) * DAY))

    with changing(url, rebuild) as (served, lock):
        stored = _uncounted(served, config) if rebuild else copy.deepcopy(served)
        date = None
        sets: list[FileSet] = []
        if days.has_date(data):
            date, sets = _days(config, stored, aggregates, scope, get_spark)
        elif aggregates:
            named = [split for split in SPLITS if getattr(data, split)]
            sets = [_rows(config, data, split, at, get_spark) for at, split in enumerate(named)]
        files = [file for each in sets if not each.staged for file in each.files]
        known = (
            set(stored.files_read)
            if {each.fingerprint for each in aggregates} <= set(stored.read_by)
            else set()
        )
        for each in sets:
            each.files = [
                file for file in each.files if counting.file_fingerprint(file) not in known
            ]

        reading = Reading(
            scope.now,
            date,
            keep=scope.keep,
            marker=config.retrain.checks.marker,
            is_forced=force,
            is_rebuild=rebuild,
            forgets_snapshots=forget_snapshots,
        )
        total = lookups.update(config, sets, served, stored, scope, reading, get_spark)
        entries = [entry for each in aggregates if (entry := stored.entries.get(each.fingerprint))]
        if total:
            _judge(total, data.max_rejected)
            still_there = known.intersection(map(counting.file_fingerprint, files))
            stored.files_read = sorted(
                {*still_there, *counting.wholly_counted(files, total, entries)}
            )
            stored.read_by = sorted({each.fingerprint for each in aggregates})
        lock.check()
        stored.publish()
        staged.remove_all(url)

    result = Refreshed(
        url, total.new if total else 0, min((entry.until for entry in entries), default=None)
    )
    if result.time is None:
        log.info("The lookups at %s are up to date.", url)
    else:
        read = total.rows.total() if total else 0
        log.info(
            f"Of the {read:,} rows read, {result.rows:,} were new. The lookups at {url} have what "
            f"was known at {shown(result.time)}."
        )
    return result


def _uncounted(served: StoredLookups, config: Config) -> StoredLookups:
    """Returns the lookups with no aggregates. A side table's snapshots cannot be read again."""
    tables = {key: entry for key, entry in served.entries.items() if entry.stamp}
    bundle = lookups.current_bundle(config.output)
    dataset = served.dataset or (bundle.source["dataset"] if bundle else None)
    return StoredLookups(served.url, tables, served.generation, dataset)


def _judge(total: Account, allowed: float) -> None:
    examples = "".join(f"\n  {example}" for example in total.examples)
    found = f"{total.unreadable:,} of the {total.rows.total():,} rows cannot be read"
    if total.unreadable > allowed * total.rows.total():
        raise UserError(
            f"{found}, and data.max_rejected allows a share of {allowed:g}. The lookups stay as "
            f"they were. For example:{examples}"
        )
    if total.unreadable:
        log.warning(f"{found}, and are not counted. For example:{examples}")


def _rows(config: Config, data: Data, split: str, number: int, get_spark: days.GetSpark) -> FileSet:
    """Unlike a day that is trained on, these need not be finished."""
    names, files = getattr(data, split), []
    if not is_table(data):
        files = readers.list_files(names, f"data.{split}", data.format)
    if not is_staged(data):
        return FileSet(f"{split} {number}", split, [file for file in files if not is_draft(file)])
    url = folder_in(config.output)
    folder = staged.folder_for(url, f"refresh-{number}")
    current = lookups.current_settings(config.output)
    also = current.data.lookup_columns() if current else {}
    with hashed_rows(config, get_spark, data, names, split, also, only_lookups=True) as rows:
        tasks = Engine(get_spark(), config.storage, storage.join(url, layouts.LOOKUPS.marker))
        written = rows.stage(tasks, folder)
    return FileSet(f"{split} {number}", split, written.files(folder), staged=written)


def _days(
    config: Config,
    stored: StoredLookups,
    aggregates: list[Aggregation],
    scope: counting.Scope,
    get_spark: days.GetSpark,
) -> tuple[str, list[FileSet]]:
    """Returns the newest date that has rows, and each day from the last that was counted."""
    end = scope.now if scope.until is None else scope.until
    first = min(
        (_first_date(each, stored, end - (scope.keep or 0)) for each in aggregates),
        default=_date_of(end - DAY),
    )
    sets: list[FileSet] = []
    newest, gap = None, 0
    for offset in itertools.count():
        date = days.shifted(first, offset)
        try:
            sets.append(_rows(config, days.dated(config.data, date), "train", len(sets), get_spark))
            newest, gap = date, 0
        except MissingError:
            gap += 1
        is_past_end = date > _date_of(end) and (gap or scope.until is not None)
        if is_past_end or (newest and gap > LONGEST_GAP):
            break
    if newest is None:
        raise UserError(
            f"There are no rows for any day from {first} to {_date_of(end)}. For an older log, "
            "give --until."
        )
    return newest, sets


def _first_date(aggregate: Aggregation, stored: StoredLookups, start: int) -> str:
    """A day earlier than the times say, since a log's folders may be named in another time zone."""
    entry = stored.entries.get(aggregate.fingerprint)
    if entry is None or entry.watermark is None:
        return _date_of(start - aggregate.reach() - DAY)
    return entry.days[-1] if entry.days else _date_of(entry.watermark.time - DAY)


def _date_of(time: int) -> str:
    return str(datetime.date(1970, 1, 1) + datetime.timedelta(time // DAY))
