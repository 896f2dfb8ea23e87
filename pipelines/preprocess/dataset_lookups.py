"""Adds the columns of joins and aggregates to the rows of a dataset that is being built.

A plain build makes its own lookups from its own log. Retraining passes in the output's lookups,
which have already counted the rows.
"""

import contextlib
import logging
import posixpath
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from xdeepfm.configs.durations import duration
from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Config, Data
from xdeepfm.configs.tasks import label_columns
from xdeepfm.pipelines.artifacts.dataset import LookupInfo, StoredDataset
from xdeepfm.pipelines.artifacts.lookups import Entry, Snapshot, StoredLookups, folder_in
from xdeepfm.pipelines.engine.base import Engine
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.lookups import offline, side_tables
from xdeepfm.pipelines.lookups.columns import format_time, now
from xdeepfm.pipelines.lookups.event_scan import LogStats
from xdeepfm.pipelines.lookups.ledger import LogListing, source_of
from xdeepfm.pipelines.lookups.offline import LogRows, Update
from xdeepfm.pipelines.lookups.options import UpdateOptions
from xdeepfm.pipelines.lookups.plan import LookupPlan
from xdeepfm.pipelines.preprocess.data_checks import try_files
from xdeepfm.pipelines.preprocess.inputs import Inputs
from xdeepfm.pipelines.readers.records import ColumnRequest, find_columns
from xdeepfm.pipelines.sources.partitions import AddedColumns
from xdeepfm.pipelines.sources.raw_rows import FileSet, RawRows, needed_columns, sample_rows

log = logging.getLogger(__name__)
MAX_COLUMNS_SHOWN = 30


@contextlib.contextmanager
def enriched_rows(
    engine: Engine, raw: RawRows, inputs: Inputs, config: Config, build: str
) -> Iterator[tuple[RawRows, LookupInfo]]:
    """Yields the rows with their lookups' columns, which can be read until the block ends."""
    data, url = config.data, folder_in(build)
    if not data.has_lookups:
        if data.refresh:
            log.warning("data.refresh has no effect, since there is no join or aggregate.")
        yield raw, LookupInfo()
        return
    priors = inputs.parent.lookups.priors if inputs.parent else {}
    store = inputs.lookups or _initial_store(data, config.output, inputs.side_stamps, build)
    with offline.open_log(engine, raw, store, url) as rows:
        if inputs.lookups:
            _require_columns(store, rows)
            updated = Update(store, rows, None)
        else:
            labels = frozenset(label_columns(config.tasks))
            listing = _listing(data, inputs.sets)
            options = UpdateOptions(now(), log=listing, labels=labels, rebuild=True)
            updated = offline.update(store, rows, options, inputs.parent, _check_tables, priors)
        _warn_of_unused_lookups(updated.rows)
        _warn_of_leaks(updated)
        rows = offline.enrich(updated.rows, updated.store, priors)
        if not inputs.lookups:
            offline.prune_large(updated.store, rows, duration(data.backfill)).publish()
        yield rows.raw, rows.info()


def lookup_input_size(config: Config, inputs: Inputs) -> int | None:
    """Returns how many bytes of side tables and stored lookups a build reads.

    Returns None if a side table needs Spark, whatever its size.
    """
    if inputs.lookups:
        return inputs.lookups.size()
    if side_tables.needs_spark(config.data):
        return None
    changed = _readers(config.data, config.output, inputs.side_stamps)
    return side_tables.input_bytes(config.data) + sum(entry.size() for entry, _ in changed.values())


def earlier_snapshots(config: Config, stamps: Sequence[str]) -> list[Snapshot]:
    """Returns the snapshots that a dataset's older rows get instead of the present side tables.

    `stamps` has the `source_fingerprint` of each join's table.
    """
    changed = _readers(config.data, config.output, stamps)
    return [snapshot for _, snapshots in changed.values() for snapshot in snapshots]


def rows_for_trial(
    data: Data, sets: list[FileSet], dataset: StoredDataset
) -> pa.RecordBatch | None:
    """Samples rows with only the columns that a request to the dataset's model would have."""
    encoder, plan = Encoder(dataset.features), LookupPlan(data, dataset.lookups.joined)
    raw = RawRows(data, encoder, sets).with_added(AddedColumns(plan.outputs))
    keys = (key for lookup in plan.dependencies_of(encoder.columns()) for key in lookup.keys)
    columns = {*encoder.columns(), *keys} - plan.outputs
    features = [name for name in encoder.features if encoder.columns([name]).keys() <= columns]
    return sample_rows(raw, columns, features)


def _readers(
    data: Data, output: str, stamps: Sequence[str]
) -> dict[str, tuple[Entry, list[Snapshot]]]:
    """Finds the side tables that the output has served with other content than they have now.

    Returns, by the join's fingerprint, the served entry and its snapshots of that other content.
    """
    served = StoredLookups.read(folder_in(output)) if stamps and data.time else None
    if served is None:
        return {}
    changed = {}
    for table, stamp in zip(LookupPlan(data, {}).joins, stamps, strict=True):
        entry = served.entries.get(table.fingerprint)
        if entry and entry.snapshots and entry.address == side_tables.url_fingerprint(table):
            is_unchanged = entry.snapshots[-1].stamp == stamp
            if earlier := entry.snapshots[:-1] if is_unchanged else entry.snapshots:
                changed[table.fingerprint] = entry, earlier
    return changed


def _initial_store(data: Data, output: str, stamps: Sequence[str], build: str) -> StoredLookups:
    """Starts a build's lookups with a copy of the snapshots that the output has served."""
    entries = {key: entry for key, (entry, _) in _readers(data, output, stamps).items()}
    StoredLookups(folder_in(output), entries).copy_files(folder_in(build))
    return StoredLookups(folder_in(build), entries, dataset=posixpath.basename(build))


def _listing(data: Data, sets: list[FileSet]) -> LogListing:
    """Lists a build's inputs as `refresh` will, so that it does not count them again."""
    listing = LogListing()
    for files in sets:
        listing.add(files, source_of(getattr(data, files.given) or [files.given]))
    return listing


def _check_tables(store: StoredLookups, rows: LogRows) -> None:
    for table in rows.plan.joins:
        snapshots = store.entries[table.fingerprint].snapshots
        if len(snapshots) > 1:
            log.warning(
                f"{table.setting} has changed, and rows from before "
                f"{format_time(snapshots[-1].seen)} get the values that it had at their time. If "
                "the change is a correction, run `xdeepfm refresh CONFIG --forget-snapshots`, and "
                "then this command again."
            )
    _require_columns(store, rows)


def _require_columns(store: StoredLookups, rows: LogRows) -> None:
    """Checks that the log has every column that the joins turn out not to add."""
    raw = rows.raw
    offered = [name for each in rows.plan.joins for name in store.entries[each.fingerprint].offered]
    for files in raw.sets:
        if files.staged and files.staged.all_columns:
            needed = needed_columns(raw.data, raw.encoder, files.given) | raw.data.lookup_columns()
            present = [*files.staged.all_columns, *offered, *raw.data.aggregates]
            find_columns(ColumnRequest(needed, raw.data.label), present, files.staged.source)
    try:
        try_files(raw)
    except UserError as error:
        if offered and "has no column" in str(error):
            shown = ", ".join(offered[:MAX_COLUMNS_SHOWN])
            raise UserError(f"{error} The joins add: {shown}.") from None
        raise


def _warn_of_unused_lookups(rows: LogRows) -> None:
    aggregate_inputs = [name for each in rows.plan.aggregates for name in each.input_columns()]
    used = rows.plan.dependencies_of([*rows.raw.encoder.columns(), *aggregate_inputs])
    for lookup in rows.plan.lookups:
        if lookup not in used:
            log.warning("No feature reads what %s adds. Name it under `features`.", lookup.setting)


def _warn_of_leaks(updated: Update) -> None:
    raw = updated.rows.raw
    leaking = updated.rows.plan.label_aggregates(raw.encoder.tasks)
    is_split_by_hash = raw.data.cuts_splits and raw.split.by == "hash"
    if leaking and (is_split_by_hash or (updated.stats and _splits_overlap(updated.stats))):
        log.warning(
            f"The label is in the aggregates {', '.join(leaking)}, and the splits are not by "
            "time. Training rows then see the labels of earlier validation and test rows, so the "
            "metrics will be better than those in service. Set data.split.by=time."
        )


def _splits_overlap(stats: LogStats) -> bool:
    """Returns whether many validation or test rows are older than many training rows."""
    times = {name: sketch for name, sketch in stats.times.items() if len(sketch.values)}
    if "train" not in times:
        return False
    (late_training,) = times.pop("train").quantiles(np.array([0.9]))
    return any(sketch.quantiles(np.array([0.1]))[0] < late_training for sketch in times.values())
