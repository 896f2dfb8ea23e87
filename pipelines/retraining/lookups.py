"""Updates the lookups that all the models of an output share, and checks them before serving.

`refresh` updates them from a live log, and retraining from the days that it is about to train on.
"""

import contextlib
import dataclasses
import datetime
import logging
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from xdeepfm.configs.durations import DAY, duration
from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Config, Data
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts import owned
from xdeepfm.pipelines.artifacts.bundle import Bundle
from xdeepfm.pipelines.artifacts.lookups import StoredLookups, folder_in, locked
from xdeepfm.pipelines.artifacts.run import RunFolder
from xdeepfm.pipelines.artifacts.versions import Registry
from xdeepfm.pipelines.engine.base import Engine
from xdeepfm.pipelines.engine.choice import GetSpark, run_job
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.lookups import offline, side_tables, watermarks
from xdeepfm.pipelines.lookups.columns import format_time, now
from xdeepfm.pipelines.lookups.counting import LogStats
from xdeepfm.pipelines.lookups.plan import LookupPlan, UpdateOptions
from xdeepfm.pipelines.retraining import days
from xdeepfm.pipelines.scoring import preflight
from xdeepfm.pipelines.sources.raw_rows import FileSet, RawRows, sample_rows
from xdeepfm.pipelines.storage import DamagedError
from xdeepfm.pipelines.storage.lock import Lock

log = logging.getLogger(__name__)
# The keys of `data` that define a model's lookups. The other keys say how the log is read.
_LOOKUP_KEYS = ("joins", "aggregates", "refresh", "label_delay", "time", "missing")


def checked_update(
    config: Config,
    sets: list[FileSet],
    served: StoredLookups,
    store: StoredLookups,
    options: UpdateOptions,
    get_spark: GetSpark,
) -> tuple[StoredLookups, LogStats | None]:
    """Updates the config's lookups in `store`, and any other aggregates of the current model.

    Lookups that no model of the output reads are dropped. The update is refused if the current
    model would do worse with it than with the `served` lookups. The result is not yet published.
    """
    bundle = current_bundle(config.output)
    current = bundle.settings() if bundle else None
    configured = _fingerprints(config.data)

    def check_tables(new: StoredLookups, _: offline.LogRows) -> None:
        if bundle:
            keys = _sample_keys(config, sets[-1], bundle) if options.by_day else None
            faults = preflight.table_faults(bundle, served, new, config.retrain.checks, keys)
            _refuse(faults, options)

    def job(engine: Engine) -> tuple[StoredLookups, LogStats | None]:
        raw = RawRows(config.data, Encoder(config.features), sets)
        with offline.open_log(engine, raw, store, store.url) as rows:
            updated = offline.update(store, rows, options, current, check_tables)
        if current and _fingerprints(current.data) - configured:
            settings = {key: getattr(current.data, key) for key in _LOOKUP_KEYS}
            data = dataclasses.replace(config.data, **settings)
            raw = RawRows(data, Encoder(current.features), sets)
            if others := _count_others(engine, raw, updated.store, options, configured):
                return others.store, updated.stats or others.stats
        return updated.store, updated.stats

    dated = options.dated or config.data
    size = store.size() + sum(files.size() for files in sets) + side_tables.input_bytes(dated)
    marker = storage.join(store.url, owned.LOOKUPS.marker)
    new, stats = run_job(job, config, get_spark, size, side_tables.needs_spark(dated), marker)

    read_by_models = [_fingerprints(each.settings().data) for each in _bundles(config.output)]
    in_use = configured.union(*read_by_models)
    entries = {key: entry for key, entry in new.entries.items() if key in in_use}
    new = dataclasses.replace(new, entries=entries)
    if bundle and current and _fingerprints(current.data) <= new.entries.keys():
        _refuse(preflight.lookup_faults(bundle, new), options)
    elif current and _fingerprints(current.data) <= served.entries.keys():
        fault = "it would drop lookups that the current model reads, and that the config lacks"
        _refuse([fault], options)
    return new, stats


def current_bundle(output: str) -> Bundle | None:
    """Returns the model that an output serves, whether it is a run or a retraining folder."""
    registry = Registry(output)
    name = registry.current_name()
    return Bundle.read(RunFolder(registry.folder(name) if name else output).model_url)


def _count_others(
    engine: Engine,
    raw: RawRows,
    store: StoredLookups,
    options: UpdateOptions,
    done: Collection[str],
) -> offline.Update | None:
    """Counts the aggregates that the current model reads and the config has dropped, if it can."""
    try:
        with offline.open_log(engine, raw, store, store.url) as rows:
            if all(table.fingerprint in store.entries for table in rows.plan.joins):
                return offline.count(store, rows, options, skip=done)
    except UserError as error:
        log.warning("The aggregates that only the current model reads are not updated: %s", error)
    return None


def _refuse(faults: list[str], options: UpdateOptions) -> None:
    """Refuses an update that has any faults, unless it is forced."""
    subject = f"The update of the lookups{f' for {options.date}' if options.by_day else ''}"
    preflight.refuse_faults(faults, subject, "If the change is meant, add --force.", options.force)


def _sample_keys(config: Config, day: FileSet, bundle: Bundle) -> pa.RecordBatch | None:
    """Returns a sample of a day's rows, with the columns that a model's joins use as keys."""
    keys = {name for join in bundle.settings().data.joins.values() for name in join.key or []}
    return sample_rows(RawRows(config.data, Encoder(config.features), [day]), keys)


def _fingerprints(data: Data) -> set[str]:
    return LookupPlan(data, {}).fingerprints()


def _bundles(output: str) -> Iterator[Bundle]:
    """Yields the output's models. A damaged one cannot be served, and is skipped."""
    registry = Registry(output)
    for folder in [output, *map(registry.folder, registry.names())]:
        with contextlib.suppress(DamagedError):
            yield from filter(None, [Bundle.read(RunFolder(folder).model_url)])


@dataclass(frozen=True)
class Draft:
    """The lookups with a new day's rows, which are served only if the day is accepted."""

    stored: StoredLookups
    forgotten: set[str]  # the dates from before the retention period
    unreadable: set[str]  # the earlier dates that could not be counted
    side_stamps: dict[str, str]  # the fingerprint of each side table, by the join's config key
    lock: Lock

    def publish(self) -> None:
        self.lock.check()
        self.stored.publish()


@contextlib.contextmanager
def drafted(
    config: Config, date: str, sets: Sequence[FileSet], get_spark: GetSpark, force: bool
) -> Iterator[Draft]:
    """Writes a draft of the lookups for a date, and holds their lock until the block ends.

    `sets` are the days to train on. Any other days since the last counted one are counted too.
    """
    with locked(folder_in(config.output)) as (served, lock):
        by_date = {files.name: files for files in sets}
        for other in _skipped_dates(config.data, served, date):
            if other not in by_date and (files := days.fetch_or_skip(config, other, get_spark)):
                by_date[other] = files
        options = UpdateOptions(
            now(),
            retention=max(duration(config.data.backfill), config.retrain.window * DAY),
            by_day=True,
            date=date,
            dated=days.with_date(config.data, date),
            marker=config.retrain.checks.marker,
            force=force,
        )
        unreadable: set[str] = set()
        while True:
            in_order = [by_date[name] for name in sorted(by_date.keys() - unreadable)]
            try:
                store, stats = checked_update(config, in_order, served, served, options, get_spark)
                break
            except UserError as error:
                culprit = days.day_named_in(error, in_order)
                if culprit is None or culprit.name == date:
                    raise
                days.warn_left_out(culprit.name, error)
                unreadable.add(culprit.name)

        expired = _expired_dates(stats, config.data.max_rejected) if stats else set()
        if date in expired:
            since = max(entry.since or 0 for entry in store.entries.values())
            raise UserError(
                f"The lookups no longer have what was known before {format_time(since)}, which "
                f"{date} needs. Raise data.backfill, and run `xdeepfm refresh --rebuild`."
            )
        lock.check()
        store = store.publish(draft=True)
        tables = LookupPlan(config.data, {}).joins
        stamps = {each.setting: store.entries[each.fingerprint].stamp for each in tables}
        yield Draft(store, expired, unreadable, stamps, lock)


def _expired_dates(stats: LogStats, max_rejected: float) -> set[str]:
    """Returns the dates that have too many rows from before the retention period."""
    return {date for date, rows in stats.rows.items() if stats.expired[date] > max_rejected * rows}


def _skipped_dates(data: Data, store: StoredLookups, date: str) -> list[str]:
    """Returns the dates since the last counted one, as far back as any aggregate looks.

    A day that was refused or never run still happened, and serving would have counted it.
    """
    aggregates = LookupPlan(data, {}).aggregates
    entries = [store.entries.get(each.fingerprint) for each in aggregates]
    last_days = list(filter(None, map(watermarks.last_day, entries)))
    if not last_days:
        return []
    gap = (datetime.date.fromisoformat(date) - datetime.date.fromisoformat(min(last_days))).days
    lookback = max(each.lookback() for each in aggregates) // DAY + 1
    return [days.add_days(date, -back) for back in range(min(gap - 1, lookback), 0, -1)]
