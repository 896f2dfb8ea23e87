"""Updates the lookups that all the models of an output share, and checks them before serving.

`refresh` updates them from a live log, and retraining from the log up to the period that it runs.
"""

import contextlib
import logging
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from xdeepfm.configs.errors import RefusedError, UserError
from xdeepfm.configs.periods import start_of
from xdeepfm.configs.schema import Config, Data
from xdeepfm.configs.tasks import label_columns
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts import owned
from xdeepfm.pipelines.artifacts.bundle import Bundle
from xdeepfm.pipelines.artifacts.lookups import StoredLookups, folder_in, listed_part, locked
from xdeepfm.pipelines.artifacts.run import RunFolder
from xdeepfm.pipelines.artifacts.staged import remove_all_staged
from xdeepfm.pipelines.artifacts.versions import Registry
from xdeepfm.pipelines.engine.base import Engine
from xdeepfm.pipelines.engine.choice import GetSpark, run_job
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.lookups import counting, offline, side_tables
from xdeepfm.pipelines.lookups.columns import NO_TIME, format_time, now
from xdeepfm.pipelines.lookups.event_scan import LogStats
from xdeepfm.pipelines.lookups.ledger import read_ledger, source_of
from xdeepfm.pipelines.lookups.options import UpdateOptions
from xdeepfm.pipelines.lookups.plan import LookupPlan
from xdeepfm.pipelines.retraining import days
from xdeepfm.pipelines.retraining.live_log import LiveLog, retention_of
from xdeepfm.pipelines.scoring import preflight
from xdeepfm.pipelines.sources.raw_rows import FileSet, RawRows, sample_rows
from xdeepfm.pipelines.storage import DamagedError
from xdeepfm.pipelines.storage.lock import Lock

log = logging.getLogger(__name__)
# The keys of `data` that define a model's lookups. The other keys say how the log is read.
_LOOKUP_KEYS = ("joins", "aggregates", "refresh", "label_delay", "time", "missing")
REVERIFIED_BYTES = 2**24  # each update verifies about this much of the segments that it keeps


@dataclass(frozen=True)
class LookupUpdate:
    """Updates the config's lookups, and any other aggregates of the current model.

    Lookups that no model of the output reads are dropped. The update is refused if the current
    model would do worse with it than with the `served` lookups.
    """

    config: Config
    live_log: LiveLog
    served: StoredLookups
    options: UpdateOptions
    get_spark: GetSpark
    own_rows: FileSet | None = None  # the period that retraining runs

    def run(self, store: StoredLookups) -> tuple[StoredLookups, LogStats]:
        """Returns the updated store, which is not yet published.

        An earlier period that cannot be read is left as it was counted, with a warning.
        """
        live_log, config = self.live_log, self.config
        bundle, labels = current_bundle(config.output), set(label_columns(config.tasks))
        labels.update(label_columns(bundle.settings().tasks) if bundle else ())
        if bundle and store.sources is None and any(e.watermark for e in store.entries.values()):
            trained = bundle.settings().data  # lookups format 1 does not say what its log was
            splits = filter(None, [trained.train, trained.valid, trained.test])
            store = replace(store, sources=list(map(source_of, splits)))
        while True:
            for period, error in live_log.errors.items():
                if not self._can_leave_out(period):
                    raise error
            listing = live_log.listing(self.own_rows.name if self.own_rows else "")
            options = replace(self.options, log=listing, labels=frozenset(labels))
            needed = counting.inputs_to_read(store, live_log.aggregates, options)
            if live_log.stage(needed):
                continue
            sets = listing.sets_of(needed)
            try:
                new, stats = self._computed(store, sets, options, bundle)
                break
            except counting.RecountError as recount:
                entries = {k: e for k, e in store.entries.items() if k not in recount.fingerprints}
                store = replace(store, entries=entries)
            except UserError as error:
                culprit = days.day_named_in(error, sets) if options.date else None
                if culprit is None:
                    raise
                live_log.leave_out(culprit.name, error)

        for period, reason in live_log.errors.items():
            days.warn_left_out(period, reason)
        if stats.removed:
            log.warning(
                f"{stats.removed:,} rows that were counted are no longer in the log, and have been "
                "taken out of the aggregates."
            )
        return self._checked(new, bundle), stats

    def _can_leave_out(self, period: str) -> bool:
        if self.own_rows:
            return period != self.own_rows.name
        return period < str(self.options.date) or self.live_log.is_refused(period)

    def _computed(
        self,
        store: StoredLookups,
        sets: list[FileSet],
        options: UpdateOptions,
        bundle: Bundle | None,
    ) -> tuple[StoredLookups, LogStats]:
        config, current = self.config, bundle.settings() if bundle else None
        configured = _fingerprints(config.data)

        def check_tables(new: StoredLookups, _: offline.LogRows) -> None:
            if bundle:
                keys = _sample_keys(config, self.own_rows, bundle) if self.own_rows else None
                limits = config.retrain.checks
                _refuse(preflight.table_faults(bundle, self.served, new, limits, keys), options)

        def job(engine: Engine) -> tuple[StoredLookups, LogStats]:
            raw = RawRows(config.data, Encoder(config.features), sets)
            with offline.open_log(engine, raw, store, store.url) as rows:
                updated = offline.update(store, rows, options, current, check_tables)
            if current and _fingerprints(current.data) - configured:
                settings = {key: getattr(current.data, key) for key in _LOOKUP_KEYS}
                raw = RawRows(replace(config.data, **settings), Encoder(current.features), sets)
                if others := _count_others(engine, raw, updated.store, options, configured):
                    periods = (updated if updated.stats else others).store.periods
                    stats = updated.stats or others.stats or LogStats()
                    return replace(others.store, periods=periods), stats
            return updated.store, updated.stats or LogStats()

        # Stored aggregates do not count: the segments that change choose Spark if they are large.
        dated, tables = options.dated or config.data, [e for e in store.entries.values() if e.stamp]
        size = sum(entry.size() for entry in tables) + side_tables.input_bytes(dated)
        size += sum(files.size() for files in sets)
        needs_spark = side_tables.needs_spark(dated)
        return run_job(job, config, self.get_spark, size, needs_spark, _marker(store))

    def _checked(self, new: StoredLookups, bundle: Bundle | None) -> StoredLookups:
        output, served = self.config.output, self.served
        read_by_models = [_fingerprints(each.settings().data) for each in _bundles(output)]
        in_use = _fingerprints(self.config.data).union(*read_by_models)
        new = replace(new, entries={k: entry for k, entry in new.entries.items() if k in in_use})
        needed = _fingerprints(bundle.settings().data) if bundle else set()
        unverified = _without_kept_segments(new, served)
        if bundle and needed <= new.entries.keys():
            _refuse(preflight.lookup_faults(bundle, unverified), self.options)
        elif bundle and needed <= served.entries.keys():
            fault = "it would drop lookups that the current model reads, and that the config lacks"
            _refuse([fault], self.options)
        return new


def _without_kept_segments(new: StoredLookups, served: StoredLookups) -> StoredLookups:
    """Leaves out the segments that are already served, and verifies some of those in turn."""
    known = {part.name for part in served.parts()}
    entries, kept = {}, []
    for key, entry in new.entries.items():
        written = [each for each in entry.segments if each.parts[0].name not in known]
        kept += [part for each in entry.segments if each not in written for part in each.parts]
        entries[key] = replace(entry, segments=written)
    turns = sum(part.size for part in kept) // REVERIFIED_BYTES + 1
    for part in kept[new.generation % turns :: turns]:
        listed_part(new.url, part).verify()
    return replace(new, entries=entries)


def _marker(store: StoredLookups) -> str:
    return storage.join(store.url, owned.LOOKUPS.marker)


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
    subject = f"The update of the lookups{f' for {options.date}' if options.is_retraining else ''}"
    preflight.refuse_faults(faults, subject, "If the change is meant, add --force.", options.force)


def _sample_keys(config: Config, day: FileSet, bundle: Bundle) -> pa.RecordBatch | None:
    """Returns a sample of a period's rows, with the columns that a model's joins use as keys."""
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


@dataclass
class Draft:
    """The lookups with a new period's rows, which are served only if the period is accepted."""

    stored: StoredLookups
    forgotten: set[str]  # the periods from before the retention period
    unreadable: set[str]  # the earlier periods that could not be counted
    side_stamps: dict[str, str]  # the fingerprint of each side table, by the join's config key
    _update: LookupUpdate
    _refused: set[int]  # the inputs whose labels `stored` leaves out
    _lock: Lock

    def publish(self) -> None:
        """Serves the draft, without the labels of any period that the checks have since refused."""
        update, date = self._update, str(self._update.options.date)
        if _refused_inputs(update.live_log, date) != self._refused:
            recounted, _ = update.run(self.stored)
            self._lock.check()
            self.stored = recounted.publish(draft=True)
        # Rows that lie past their period's end are trained on as of their own times, but must not
        # move the time that is served.
        entries, end = {}, update.config.retrain.periods.end_of(date)
        for aggregate in update.live_log.aggregates:
            if entry := self.stored.entries.get(aggregate.fingerprint):
                served = update.served.entries.get(aggregate.fingerprint)
                limit = max(aggregate.period_start(end), served.until if served else NO_TIME)
                limit = max(limit, entry.since or NO_TIME)
                entries[aggregate.fingerprint] = replace(entry, until=min(entry.until, limit))
        self._lock.check()
        self.stored.with_entries(entries).publish()


@contextlib.contextmanager
def drafted(
    config: Config, date: str, sets: Sequence[FileSet], get_spark: GetSpark, force: bool
) -> Iterator[Draft]:
    """Writes a draft of the lookups for a period, and holds their lock until the block ends.

    `sets` are the periods to train on. The rest of the log up to `date` is counted too. If the
    block refuses the period, any labels that `refresh` has counted of it are taken out.
    """
    with locked(folder_in(config.output)) as (served, lock):
        live_log = LiveLog(config, current_bundle(config.output), served, get_spark)
        live_log.search_to_date(date, sets, served)
        options = UpdateOptions(
            now(),
            retention_of(config),
            trains_from=min(start_of(files.name) for files in sets),
            date=date,
            dated=days.with_date(config.data, date),
            marker=config.retrain.checks.marker,
            force=force,
        )
        own_rows = next(files for files in sets if files.name == date)
        update = LookupUpdate(config, live_log, served, options, get_spark, own_rows)
        store, _ = update.run(served)
        forgotten = _forgotten_periods(store, config.data, {files.name for files in sets})
        if date in forgotten:
            since = max(entry.since or 0 for entry in store.entries.values())
            raise UserError(
                f"The lookups no longer have what was known before {format_time(since)}, which "
                f"{date} needs. Raise data.backfill, and run `xdeepfm refresh --rebuild`."
            )
        lock.check()
        store = store.publish(draft=True)
        tables = LookupPlan(config.data, {}).joins
        stamps = {each.setting: store.entries[each.fingerprint].stamp for each in tables}
        refused = _refused_inputs(live_log, date)
        try:
            yield Draft(store, forgotten, set(live_log.errors), stamps, update, refused, lock)
        except RefusedError:
            _withhold_refused(update, lock)
            raise
        remove_all_staged(served.url)


def _refused_inputs(live_log: LiveLog, accepted: str = "") -> set[int]:
    return {key for key, each in live_log.listing(accepted).inputs.items() if each.is_withheld}


def _withhold_refused(update: LookupUpdate, lock: Lock) -> None:
    """Takes the labels of refused inputs out of the served aggregates, and changes nothing else."""
    served, listed = (
        StoredLookups.read(update.served.url),
        update.live_log.listing().inputs.values(),
    )
    refused = {each.name for each in listed if each.is_withheld}
    if served is None or not refused:
        return

    def job(engine: Engine) -> StoredLookups:
        aggregates = update.live_log.aggregates
        return counting.withhold(engine, aggregates, served, lambda each: each.name in refused)

    store = run_job(job, update.config, update.get_spark, 0, shared_file=_marker(served))
    if store != served:
        lock.check()
        store.publish()


def _forgotten_periods(store: StoredLookups, data: Data, periods: Collection[str]) -> set[str]:
    """Returns the periods that begin, and have rows, before the retention period."""
    forgotten = set()
    for aggregate in LookupPlan(data, {}).aggregates:
        entry = store.entries[aggregate.fingerprint]
        for each in read_ledger(store.url, entry).values():
            if each.period in periods and max(each.earliest, start_of(each.period)) < (
                entry.since or NO_TIME
            ):
                forgotten.add(each.period)
    return forgotten
