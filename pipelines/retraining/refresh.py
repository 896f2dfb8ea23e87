"""`xdeepfm refresh`: counts a log's new rows and reads the side tables again, with no training."""

import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from xdeepfm.configs.checks import require
from xdeepfm.configs.durations import DAY, duration
from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Config, Data
from xdeepfm.pipelines import readers, storage
from xdeepfm.pipelines.artifacts import dataset_files, owned
from xdeepfm.pipelines.artifacts.bundle import Bundle
from xdeepfm.pipelines.artifacts.dataset import SPLITS
from xdeepfm.pipelines.artifacts.lookups import StoredLookups, folder_in, locked
from xdeepfm.pipelines.engine.choice import GetSpark, spark_engine
from xdeepfm.pipelines.lookups import watermarks
from xdeepfm.pipelines.lookups.aggregates import Aggregation
from xdeepfm.pipelines.lookups.columns import date_of, format_time, now
from xdeepfm.pipelines.lookups.counting import LogStats
from xdeepfm.pipelines.lookups.plan import LookupPlan, UpdateOptions
from xdeepfm.pipelines.preprocess.inputs import hashed_rows
from xdeepfm.pipelines.readers.arrival import is_draft
from xdeepfm.pipelines.readers.files import MissingError
from xdeepfm.pipelines.retraining import days
from xdeepfm.pipelines.retraining.lookups import checked_update, current_bundle
from xdeepfm.pipelines.sources.raw_rows import FileSet, is_staged, is_table

log = logging.getLogger(__name__)
MAX_EMPTY_DAYS = 31  # after this many days in a row with no rows, later days are not looked for


@dataclass(frozen=True)
class Refreshed:
    url: str
    rows: int  # how many rows were new
    time: int | None  # the time up to which all aggregates are complete, if there are any


def refresh(
    config: Config,
    get_spark: GetSpark,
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
    bundle = current_bundle(config.output)
    model_data = bundle.settings().data if bundle else Data()
    aggregates = [*LookupPlan(data, {}).aggregates, *LookupPlan(model_data, {}).aggregates]
    fingerprints = {each.fingerprint for each in aggregates}
    retention = duration(data.backfill)
    if days.has_date(data):
        retention = max(retention, (config.retrain.window + 2) * DAY)
    options = UpdateOptions(
        now(),
        retention,
        until,
        is_live=True,
        marker=config.retrain.checks.marker,
        force=force,
        rebuild=rebuild,
        forget_snapshots=forget_snapshots,
    )

    with locked(url, rebuild) as (served, lock):
        store = _without_aggregates(served, bundle) if rebuild else served
        live_log = _LiveLog(config, list(model_data.lookup_columns()), get_spark)
        if days.has_date(data):
            date, sets = live_log.dates_from(_first_date(aggregates, store, options), options)
            options = replace(options, date=date, dated=days.with_date(data, date))
        else:
            sets = live_log.splits() if aggregates else []
        uncounted = [
            replace(each, files=watermarks.uncounted_files(each.files, store, fingerprints))
            for each in sets
        ]
        store, stats = checked_update(config, uncounted, served, store, options, get_spark)
        if stats:
            _check_unreadable(stats, data.max_rejected)
            files = [file for each in sets if not each.staged for file in each.files]
            store = watermarks.record_files(store, files, fingerprints, stats.newest_by_file)
        lock.check()
        store.publish()
        dataset_files.remove_all_staged(url)

    stats = stats or LogStats()
    entries = [entry for key, entry in store.entries.items() if key in fingerprints]
    complete_until = min((entry.until for entry in entries), default=None)
    if complete_until is None:
        log.info("The lookups at %s are up to date.", url)
    else:
        log.info(
            f"Of the {stats.rows.total():,} rows read, {stats.new:,} were new. The lookups at "
            f"{url} have what was known at {format_time(complete_until)}."
        )
    return Refreshed(url, stats.new, complete_until)


@dataclass(frozen=True)
class _LiveLog:
    """Lists the files of a log that may still be growing. A table's or query's rows are staged."""

    config: Config
    model_columns: list[str]  # the columns that the current model's lookups read
    get_spark: GetSpark

    def splits(self) -> list[FileSet]:
        data = self.config.data
        named = [split for split in SPLITS if getattr(data, split)]
        return [self._file_set(data, split, number) for number, split in enumerate(named)]

    def dates_from(self, first: str, options: UpdateOptions) -> tuple[str, list[FileSet]]:
        """Returns the newest date that has rows, and the rows of each date from `first` on."""
        last = date_of(options.now if options.until is None else options.until)
        sets: list[FileSet] = []
        newest, empty_days = None, 0
        for offset in itertools.count():
            date = days.add_days(first, offset)
            try:
                sets.append(
                    self._file_set(days.with_date(self.config.data, date), "train", len(sets))
                )
                newest, empty_days = date, 0
            except MissingError:
                empty_days += 1
            is_past_end = date > last and (empty_days or options.until is not None)
            if is_past_end or (newest and empty_days > MAX_EMPTY_DAYS):
                break
        if newest is None:
            raise UserError(
                f"There are no rows for any day from {first} to {last}. For an older log, give "
                "--until."
            )
        return newest, sets

    def _file_set(self, data: Data, split: str, number: int) -> FileSet:
        config, patterns, name = self.config, getattr(data, split), f"{split} {number}"
        files = [] if is_table(data) else readers.list_files(patterns, f"data.{split}", data.format)
        if not is_staged(data):
            return FileSet(name, split, [file for file in files if not is_draft(file)])
        url = folder_in(config.output)
        folder = dataset_files.staged_folder(url, f"refresh-{number}")
        with hashed_rows(
            config, self.get_spark, data, patterns, split, self.model_columns, only_lookups=True
        ) as rows:
            engine = spark_engine(config, self.get_spark, storage.join(url, owned.LOOKUPS.marker))
            written = rows.stage(engine, folder)
        return FileSet(name, split, written.files(folder), staged=written)


def _without_aggregates(served: StoredLookups, bundle: Bundle | None) -> StoredLookups:
    """Returns the starting point of a rebuild. Side tables stay, as their past cannot be reread."""
    tables = {key: entry for key, entry in served.entries.items() if entry.stamp}
    dataset = served.dataset or (bundle.source["dataset"] if bundle else None)
    return StoredLookups(served.url, tables, served.generation, dataset)


def _first_date(
    aggregates: Sequence[Aggregation], store: StoredLookups, options: UpdateOptions
) -> str:
    """Returns the first date whose rows any of the aggregates may need."""
    end = options.now if options.until is None else options.until
    retention_start = end - (options.retention or 0)
    # A new aggregate starts a day early, since a log's folders may be named in another time zone.
    dates = [
        watermarks.resume_date(store.entries.get(each.fingerprint))
        or date_of(retention_start - each.lookback() - DAY)
        for each in aggregates
    ]
    return min(dates, default=date_of(end - DAY))


def _check_unreadable(stats: LogStats, max_rejected: float) -> None:
    examples = "".join(f"\n  {example}" for example in stats.examples)
    summary = f"{stats.unreadable:,} of the {stats.rows.total():,} rows cannot be read"
    if stats.unreadable > max_rejected * stats.rows.total():
        raise UserError(
            f"{summary}, and data.max_rejected allows a share of {max_rejected:g}. The lookups "
            f"stay as they were. For example:{examples}"
        )
    if stats.unreadable:
        log.warning(f"{summary}, and are not counted. For example:{examples}")
