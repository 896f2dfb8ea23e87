"""The check before serving, which every export, promotion, rollback and refresh must pass.

The check verifies the files' checksums, and tries the model on a stored sample of real rows, the
trial rows. A model that cannot work raises an error. One that only looks broken has a "fault",
which the user may override.

No message quotes the trial rows, since messages reach MLflow and the status page.
"""

import dataclasses
import importlib.util
import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from xdeepfm.configs.errors import RefusedError, UserError
from xdeepfm.configs.models import is_own_model
from xdeepfm.configs.schema import Data
from xdeepfm.configs.schema.gate import Checks
from xdeepfm.pipelines.artifacts.bundle import Bundle
from xdeepfm.pipelines.artifacts.lookups import Entry, StoredLookups, map_part
from xdeepfm.pipelines.artifacts.run import read_trial_rows
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.lookups.joins import SideTable
from xdeepfm.pipelines.lookups.online import ModelLookups
from xdeepfm.pipelines.lookups.plan import LookupPlan
from xdeepfm.pipelines.lookups.table_checks import TableChange, TableState
from xdeepfm.pipelines.readers.records import Records
from xdeepfm.pipelines.storage import DamagedError

if TYPE_CHECKING:  # `refresh` and `rollback` need no torch
    from xdeepfm.pipelines.scoring.predictor import AllowedClasses, BasePredictor

log = logging.getLogger(__name__)


class FaultsError(RefusedError):
    """Raised when a change to the served model or lookups is refused for its faults."""

    def __init__(self, message: str, faults: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.faults = list(faults)


def refuse_faults(faults: Sequence[str], subject: str, override: str, force: bool) -> None:
    """Raises FaultsError if there are faults, or with `force` only warns of them.

    `subject` names the change, and `override` tells the user how to force it.
    """
    if faults and not force:
        refusal = f"{subject} is refused: {'; '.join(faults)}."
        raise FaultsError(f"{refusal} What is served stays as it was. {override}", faults)
    if faults:
        log.warning("%s goes ahead, though %s.", subject, "; ".join(faults))


def model_faults(
    bundle: Bundle, allow: "AllowedClasses", lookups: StoredLookups | None = None
) -> list[str]:
    """Tries a bundle on its trial rows, with the given lookups or else with its published ones."""
    name = bundle.config["model"]["name"]
    if is_own_model(name) and name not in allow:
        why_unscored = f"To have it score rows too, add --allow {name}."
    elif importlib.util.find_spec("torch") is None:
        why_unscored = "With no torch here, it has not scored any rows."
    else:
        from xdeepfm.pipelines.scoring.predictor import Predictor

        return predictor_faults(Predictor(bundle, draft=lookups, allow=allow, in_place=True))
    bundle.verify()
    faults = lookup_faults(bundle, lookups)
    log.warning("The model's files are intact. %s", why_unscored)
    return faults


def predictor_faults(model: "BasePredictor") -> list[str]:
    """Tries an open model on its trial rows. Opening it has already verified its files."""
    data = model.config.data
    records = _trial_rows_with_lookups(model.bundle, model.lookups, model.encoder)
    rows = model.encode(records, data)
    if len(rows) and not np.isfinite(list(model.predictions(rows).values())).all():
        raise UserError(f"The model at {model.bundle.url} gives scores that are not numbers.")
    model.take_counts()
    model.lookups.take_warnings()
    return _unreadable_row_faults(records, data)


def lookup_faults(bundle: Bundle, lookups: StoredLookups | None) -> list[str]:
    """Parses the trial rows with these lookups, which needs neither the weights nor torch."""
    config = bundle.settings()
    encoder = Encoder(config.features)
    model_lookups = ModelLookups(bundle, config.data, lookups, in_place=True)
    records = _trial_rows_with_lookups(bundle, model_lookups, encoder)
    encoder.parse(records, config.data)
    return _unreadable_row_faults(records, config.data)


def dropped_columns(bundle: Bundle, lookups: StoredLookups | None) -> list[str]:
    """Returns a fault for each column that a model reads, and that its side table has lost."""
    return [
        f"{table.setting} no longer has the column {name!r}, which the model reads (it has "
        f"{', '.join(entry.offered[:30]) or 'only its key'})"
        for table in LookupPlan(bundle.settings().data, bundle.lookups.joined).joins
        if lookups and (entry := lookups.entries.get(table.fingerprint))
        for name in table.outputs
        if name in entry.dropped
    ]


def table_faults(
    bundle: Bundle,
    before: StoredLookups,
    after: StoredLookups,
    limits: Checks,
    new_rows: pa.RecordBatch | None = None,
) -> list[str]:
    """Compares each side table that a model reads with the one that it would replace.

    `new_rows` are recent rows of the log, which take the place of the trial rows.
    """
    known = dropped_columns(bundle, before)
    faults = [fault for fault in dropped_columns(bundle, after) if fault not in known]
    config = bundle.settings()
    data, encoder = config.data, Encoder(config.features)
    tables = LookupPlan(data, bundle.lookups.joined).joins
    changed = [
        table for table in tables if _stored_parts(before, table) != _stored_parts(after, table)
    ]
    if not changed:
        return faults

    rows = _trial_rows(bundle) if new_rows is None else new_rows
    old, new = (_table_states(tables, lookups, rows, data) for lookups in (before, after))
    for table in filter(new.__contains__, changed):
        rate = bundle.lookups.match_rates[table.name]
        change = TableChange(old.get(table), new[table], rate, new_rows is not None, limits)
        faults += change.key_faults()
        for name in table.outputs:
            if name in after.entries[table.fingerprint].columns:
                faults += change.column_faults(name, data, encoder)
    return faults


def export_faults(
    bundle: Bundle, before: StoredLookups, after: StoredLookups, limits: Checks
) -> list[str]:
    """Compares the side tables that come with a new model with those that it would replace."""
    if not any(len(entry.snapshots) > 1 for entry in after.entries.values()):
        # The model was trained on these very values, whatever they were before.
        limits = dataclasses.replace(limits, unit_change=None, unknown_rise=1)
    replacing = {key: entry for key, entry in after.entries.items() if key in before.entries}
    after = dataclasses.replace(after, entries=replacing)
    return table_faults(bundle, before, after, limits, _trial_rows(bundle))


def _trial_rows(bundle: Bundle) -> pa.RecordBatch | None:
    return read_trial_rows(bundle.run_url, bundle.source["dataset"])


def _as_records(rows: pa.RecordBatch | None) -> Records:
    """Converts the trial rows. If there are none, returns a single row with no columns."""
    if rows is None:
        return Records({}, np.zeros(1, int), 1)
    columns = dict(zip(rows.schema.names, rows.columns, strict=True))
    return Records(columns, np.arange(len(rows)), len(rows))


def _trial_rows_with_lookups(bundle: Bundle, lookups: ModelLookups, encoder: Encoder) -> Records:
    """Returns the trial rows with the newest values of the lookups, as requests would get them."""
    records, data = _as_records(_trial_rows(bundle)), lookups.data
    empty = pa.nulls(len(records), pa.string())
    needed = [*encoder.columns(), *data.lookup_columns()]
    records.columns = dict.fromkeys(needed, empty) | records.columns
    if not data.has_lookups:
        return records
    lookups.open()
    if data.time:
        records.columns[data.time] = empty
    return lookups.enrich(records, data, encoder.columns(), UserError)


def _unreadable_row_faults(records: Records, data: Data) -> list[str]:
    unreadable = len(records.problems)
    if unreadable <= data.max_rejected * len(records):
        return []
    column = next(iter(records.problems.values())).partition(":")[0]
    return [f"the model cannot read {unreadable:,} of the {len(records):,} sample rows ({column})"]


def _stored_parts(lookups: StoredLookups, table: SideTable) -> object:
    return lookups.entries.get(table.fingerprint, Entry("", [], 0)).parts


def _table_states(
    tables: Sequence[SideTable], lookups: StoredLookups, rows: pa.RecordBatch | None, data: Data
) -> dict[SideTable, TableState]:
    """Joins the rows to each table. Skips an absent or damaged one: `lookup_faults` reports it."""
    records, states = _as_records(rows), {}
    for table in tables:
        entry = lookups.entries.get(table.fingerprint)
        if entry is None or not entry.parts or entry.lacks(table.outputs):
            continue
        try:
            timelines = [map_part(lookups.url, part) for part in entry.parts]
        except DamagedError:
            continue
        states[table] = TableState(table, timelines)
        states[table].join(records, data, entry.ids)
    return states
