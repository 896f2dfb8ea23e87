"""Brings an output's lookups up to date for every model there, from a day or from a live log."""

import contextlib
import copy
import dataclasses
import datetime
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from xdeepfm.configs.durations import DAY, duration
from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Config, Data
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts import layouts
from xdeepfm.pipelines.artifacts.bundle import Bundle
from xdeepfm.pipelines.artifacts.lookups import StoredLookups, changing, folder_in
from xdeepfm.pipelines.artifacts.run import RunFolder
from xdeepfm.pipelines.artifacts.versions import Registry
from xdeepfm.pipelines.engine.spark import Engine
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.lookups.batch.counting import Scope
from xdeepfm.pipelines.lookups.batch.events import Account
from xdeepfm.pipelines.lookups.batch.job import lookup_job
from xdeepfm.pipelines.lookups.batch.side_tables import Reading
from xdeepfm.pipelines.lookups.cells import now, shown
from xdeepfm.pipelines.lookups.plan import LookupPlan
from xdeepfm.pipelines.retraining import days
from xdeepfm.pipelines.scoring import preflight
from xdeepfm.pipelines.sources import sampling
from xdeepfm.pipelines.sources.raw_rows import FileSet, RawRows
from xdeepfm.pipelines.storage import DamagedError
from xdeepfm.pipelines.storage.lock import Lock

log = logging.getLogger(__name__)


def update(
    config: Config,
    sets: list[FileSet],
    served: StoredLookups,
    stored: StoredLookups,
    scope: Scope,
    reading: Reading,
    get_spark: days.GetSpark,
) -> Account | None:
    """Updates, in `stored`, the config's lookups and any other aggregates of the current model.

    Those that no model of the output reads any more are dropped. The result is refused if the
    current model would do worse with it than with the lookups that are `served`.
    """
    bundle = current_bundle(config.output)
    current = bundle.settings() if bundle else None

    def admit(faults: list[str]) -> None:
        subject = f"The update of the lookups{f' for {reading.date}' if scope.by_day else ''}"
        override = "If the change is meant, add --force."
        preflight.admit(faults, subject, override, reading.is_forced)

    marker = storage.join(stored.url, layouts.LOOKUPS.marker)
    tasks = Engine(get_spark(), config.storage, marker)
    raw = RawRows(config.data, Encoder(config.features), sets)
    with lookup_job(tasks, raw, stored, stored.url, config.spark.conf) as job:
        if current:
            job.follow(current.data, current.features)
        job.read_tables(reading, days.dated(config.data, reading.date) if reading.date else None)
        if bundle:
            rows = _keys_of_day(config, sets[-1], bundle) if scope.by_day else None
            admit(preflight.table_faults(bundle, served, stored, config.retrain.checks, rows))
        total = job.count(scope)
        job.warn_of_merged_ids()
    own = fingerprints(config.data)

    if current and fingerprints(current.data) - own:
        meaning = ("joins", "aggregates", "refresh", "label_delay", "time", "missing")
        data = dataclasses.replace(
            config.data, **{key: getattr(current.data, key) for key in meaning}
        )
        raw = RawRows(data, Encoder(current.features), sets)
        try:
            with lookup_job(tasks, raw, stored, stored.url, config.spark.conf) as job:
                if all(table.fingerprint in stored.entries for table in job.plan.joins):
                    counted = job.count(scope, but=own)
                    total = total or counted
        except UserError as error:
            log.warning("The current model's own aggregates stay as they were: %s", error)

    in_use = own.union(*(fingerprints(each.settings().data) for each in _bundles(config.output)))
    stored.entries = {key: entry for key, entry in stored.entries.items() if key in in_use}
    if bundle and current and fingerprints(current.data) <= stored.entries.keys():
        admit(preflight.lookup_faults(bundle, stored))
    elif bundle and current and fingerprints(current.data) <= served.entries.keys():
        admit(["it would drop lookups that the current model reads, and that the config lacks"])
    return total


def _keys_of_day(config: Config, files: FileSet, bundle: Bundle) -> pa.RecordBatch | None:
    """Returns a sample of the columns by which a model's joins would find the day's rows."""
    keys = {name for join in bundle.settings().data.joins.values() for name in join.key or []}
    return sampling.draw(RawRows(config.data, Encoder(config.features), [files]), keys)


def fingerprints(data: Data) -> set[str]:
    return {each.fingerprint for each in LookupPlan(data, {}).lookups}


def current_bundle(output: str) -> Bundle | None:
    registry = Registry(output)
    name = registry.current_name()
    return Bundle.read(RunFolder(registry.folder(name) if name else output).model_url)


def current_settings(output: str) -> Config | None:
    bundle = current_bundle(output)
    return bundle.settings() if bundle else None


def _bundles(output: str) -> Iterator[Bundle]:
    """A damaged version cannot be served, and does not hold up the others."""
    registry = Registry(output)
    for folder in [output, *map(registry.folder, registry.names())]:
        with contextlib.suppress(DamagedError):
            yield from filter(None, [Bundle.read(RunFolder(folder).model_url)])


@dataclass
class Draft:
    """The lookups with a day's rows, which serving gets only if the day is accepted."""

    stored: StoredLookups
    forgotten: set[str]  # days that are too far back for them
    unreadable: set[str]  # earlier days that could not be counted
    side_stamps: dict[str, str]
    lock: Lock

    def publish(self) -> None:
        self.lock.check()
        self.stored.publish()


@contextlib.contextmanager
def drafted(
    config: Config, date: str, sets: Sequence[FileSet], get_spark: days.GetSpark, force: bool
) -> Iterator[Draft]:
    """`sets` are the days to train on. Any between them and the last one counted are read too."""
    with changing(folder_in(config.output)) as (served, lock):
        stored = copy.deepcopy(served)
        given = {files.name: files for files in sets}
        for other in _days_passed_over(config.data, stored, date):
            if other not in given and (files := days.fetch_earlier(config, other, get_spark)):
                given[other] = files
        keep = max(duration(config.data.backfill), config.retrain.window * DAY)
        scope = Scope(now(), keep, by_day=True)
        marker, unreadable = config.retrain.checks.marker, set[str]()
        reading = Reading(scope.now, date, by_day=True, keep=keep, marker=marker, is_forced=force)
        while True:
            in_order = [given[name] for name in sorted(given.keys() - unreadable)]
            try:
                total = update(config, in_order, served, stored, scope, reading, get_spark)
                break
            except UserError as error:
                culprit = days.blamed(error, in_order)
                if culprit is None or culprit.name == date:
                    raise
                days.leave_out(culprit.name, error)
                unreadable.add(culprit.name)

        forgotten = set()
        if total:
            allowed = config.data.max_rejected
            forgotten = {
                name for name, rows in total.rows.items() if total.forgotten[name] > allowed * rows
            }
        if date in forgotten:
            since = max(entry.since or 0 for entry in stored.entries.values())
            raise UserError(
                f"The lookups have moved on, and no longer have what was known before "
                f"{shown(since)}, as {date} needs. Raise data.backfill, and run "
                "`xdeepfm refresh --rebuild`."
            )
        lock.check()
        stored.publish(draft=True)
        tables = LookupPlan(config.data, {}).joins
        stamps = {each.setting: stored.entries[each.fingerprint].stamp for each in tables}
        yield Draft(stored, forgotten, unreadable, stamps, lock)


def _days_passed_over(data: Data, stored: StoredLookups, date: str) -> list[str]:
    """A day that was refused or never run still happened, and serving would have counted it."""
    aggregates = LookupPlan(data, {}).aggregates
    entries = [stored.entries.get(each.fingerprint) for each in aggregates]
    last_days = [entry.days[-1] for entry in entries if entry and entry.days]
    if not last_days:
        return []
    gap = (datetime.date.fromisoformat(date) - datetime.date.fromisoformat(min(last_days))).days
    reach = max(each.reach() for each in aggregates) // DAY + 1
    return [days.shifted(date, -back) for back in range(min(gap - 1, reach), 0, -1)]
