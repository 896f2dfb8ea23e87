"""A dataset's lookups: made from its own log, or taken from retraining's."""

import contextlib
import logging
import posixpath
from collections.abc import Iterator, Sequence

import numpy as np

from xdeepfm.configs.durations import duration
from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Config, Data
from xdeepfm.pipelines.artifacts.dataset import LookupInfo
from xdeepfm.pipelines.artifacts.lookups import Entry, Snapshot, StoredLookups, folder_in
from xdeepfm.pipelines.engine.spark import Engine
from xdeepfm.pipelines.lookups.batch import counting, side_tables
from xdeepfm.pipelines.lookups.batch.events import Account
from xdeepfm.pipelines.lookups.batch.job import LookupJob, lookup_job
from xdeepfm.pipelines.lookups.cells import now, shown
from xdeepfm.pipelines.lookups.plan import LookupPlan
from xdeepfm.pipelines.preprocess import checks
from xdeepfm.pipelines.preprocess.inputs import Inputs
from xdeepfm.pipelines.readers.records import ColumnRequest, find_columns
from xdeepfm.pipelines.sources.raw_rows import RawRows, needed_columns

log = logging.getLogger(__name__)


@contextlib.contextmanager
def columns_added(
    engine: Engine, raw: RawRows, inputs: Inputs, config: Config, build: str
) -> Iterator[LookupInfo]:
    """Within the block, `raw` has the columns of the joins and the aggregates."""
    data, url = config.data, folder_in(build)
    if not data.has_lookups:
        if data.refresh:
            log.warning("data.refresh has no effect, since there is no join or aggregate.")
        yield LookupInfo()
        return
    stored = inputs.lookups or StoredLookups(url, dataset=posixpath.basename(build))
    with lookup_job(engine, raw, stored, url, config.spark.conf) as job:
        if inputs.lookups is None:
            if inputs.parent:
                job.follow(inputs.parent.data, inputs.parent.features)
            _take_snapshots(stored, config, inputs.side_stamps)
            job.read_tables(side_tables.Reading(now(), is_rebuild=True))
            _warn_of_snapshots(job)
        _require_columns(job)
        total = None if inputs.lookups else job.count(counting.Scope(now()))
        _warn(job, data, total)
        if total:
            entries = [stored.entries[each.fingerprint] for each in job.plan.aggregates]
            files = [file for each in inputs.sets if not each.staged for file in each.files]
            stored.files_read = counting.wholly_counted(files, total, entries)
            stored.read_by = [each.fingerprint for each in job.plan.aggregates]
        job.add_columns(inputs.parent.lookups.priors if inputs.parent else {})
        if inputs.lookups is None:
            large = [
                each
                for each in job.plan.aggregates
                if stored.entries[each.fingerprint].size() > side_tables.KEPT_WHOLE_BYTES
            ]
            if large:
                counting.forget(engine, large, stored, duration(data.backfill))
            stored.publish()
        yield job.info


def earlier_snapshots(config: Config, stamps: Sequence[str]) -> list[Snapshot]:
    """Returns the snapshots that a dataset's older rows get in place of the tables as they are.

    `stamps` are those of the joins' tables.
    """
    return [each for _, earlier in _changed_tables(config, stamps).values() for each in earlier]


def _changed_tables(
    config: Config, stamps: Sequence[str]
) -> dict[str, tuple[Entry, list[Snapshot]]]:
    """Finds, by fingerprint, the tables that the output has served with other content."""
    served = StoredLookups.read(folder_in(config.output)) if stamps and config.data.time else None
    if served is None:
        return {}
    found = {}
    for table, stamp in zip(LookupPlan(config.data, {}).joins, stamps, strict=True):
        entry = served.entries.get(table.fingerprint)
        if entry and entry.snapshots and entry.address == side_tables.address(table):
            is_unchanged = entry.snapshots[-1].stamp == stamp
            if earlier := entry.snapshots[:-1] if is_unchanged else entry.snapshots:
                found[table.fingerprint] = entry, earlier
    return found


def _take_snapshots(stored: StoredLookups, config: Config, stamps: Sequence[str]) -> None:
    entries = {key: entry for key, (entry, _) in _changed_tables(config, stamps).items()}
    StoredLookups(folder_in(config.output), entries).copy_files(stored.url)
    stored.entries |= entries


def _warn_of_snapshots(job: LookupJob) -> None:
    for table in job.plan.joins:
        snapshots = job.stored.entries[table.fingerprint].snapshots
        if len(snapshots) > 1:
            log.warning(
                f"{table.setting} has changed, and rows from before {shown(snapshots[-1].seen)} "
                "get the values that it had at their time. If the change is a correction, run "
                "`xdeepfm refresh CONFIG --forget-snapshots`, and then this command again."
            )


def _require_columns(job: LookupJob) -> None:
    """Only now is it known which columns the log itself must have."""
    raw, offered = job.raw, job.offered()
    for files in raw.sets:
        if files.staged and files.staged.all_columns:
            needed = needed_columns(raw.data, raw.encoder, files.given) | raw.data.lookup_columns()
            present = [*files.staged.all_columns, *offered, *raw.data.aggregates]
            find_columns(ColumnRequest(needed, raw.data.label), present, files.staged.source)
    try:
        checks.try_files(raw)
    except UserError as error:
        if offered and "has no column" in str(error):
            raise UserError(f"{error} The joins add: {', '.join(offered[:30])}.") from None
        raise


def _warn(job: LookupJob, data: Data, total: Account | None) -> None:
    read = job.raw.encoder.columns()
    needed = job.plan.dependencies_of(
        [*read, *(name for each in job.plan.aggregates for name in each.reads())]
    )
    for lookup in job.plan.lookups:
        if lookup not in needed:
            log.warning("No feature reads what %s adds. Name it under `features`.", lookup.setting)
    of_label = job.plan.of_labels(job.raw.encoder.tasks)
    is_cut_by_hash = data.cuts_splits and job.raw.split.by == "hash"
    if of_label and (is_cut_by_hash or (total and _splits_overlap(total))):
        log.warning(
            f"The label is in the aggregates {', '.join(of_label)}, and the splits are not by "
            "time. Training rows then see the labels of earlier validation and test rows, so the "
            "metrics will be better than those in service. Set data.split.by=time."
        )


def _splits_overlap(total: Account) -> bool:
    """Whether many rows of a split that was given are older than many training rows."""
    times = {name: own for name, own in total.times.items() if len(own.values)}
    if "train" not in times:
        return False
    (late_training,) = times.pop("train").quantiles(np.array([0.9]))
    return any(own.quantiles(np.array([0.1]))[0] < late_training for own in times.values())
