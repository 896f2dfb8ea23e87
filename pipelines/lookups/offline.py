"""Runs a config's joins and aggregates over a whole log, on either engine.

    with open_log(engine, raw, store, scratch) as rows:
        updated = update(store, rows, options)        # stores the side tables, counts new rows
        enriched = enrich(updated.rows, updated.store)  # adds the lookups' columns to the rows
        ...
        updated.store.publish()

Preprocessing, retraining and `refresh` all go through these functions. None of them changes its
arguments, and none publishes: the files that an update writes are unused until the caller does.
"""

import contextlib
import copy
import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Data, Feature
from xdeepfm.pipelines import readers
from xdeepfm.pipelines.artifacts import added, served_columns
from xdeepfm.pipelines.artifacts.dataset import LookupInfo
from xdeepfm.pipelines.artifacts.lookups import IdRule, StoredLookups
from xdeepfm.pipelines.engine.base import Engine, Frame
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.lookups import counting, side_tables
from xdeepfm.pipelines.lookups.as_of_join import AsOfJoin
from xdeepfm.pipelines.lookups.columns import ParsedColumns
from xdeepfm.pipelines.lookups.event_scan import LogStats
from xdeepfm.pipelines.lookups.options import UpdateOptions
from xdeepfm.pipelines.lookups.plan import LookupPlan
from xdeepfm.pipelines.lookups.side_rows import ColumnsInUse
from xdeepfm.pipelines.lookups.timelines import Lookup
from xdeepfm.pipelines.readers.records import simplify
from xdeepfm.pipelines.sources.partitions import AddedColumns
from xdeepfm.pipelines.sources.raw_rows import RawRows

log = logging.getLogger(__name__)
BATCH_BLOBS = 32  # how many blobs the engine hands to a task at a time
LOW_MATCH_RATE = 0.5  # a join that matches a smaller share of the rows gets a warning
MAX_CLASHES_SHOWN = 5


class TrainedInputs(Protocol):
    """The config or the dataset of a model that has been trained."""

    @property
    def data(self) -> Data: ...

    @property
    def features(self) -> Mapping[str, Feature]: ...


@dataclass(frozen=True)
class LogRows:
    """A log's rows, with the columns of the lookups that have been applied to them so far."""

    engine: Engine
    raw: RawRows  # the columns of a lookup that has not been applied are missing in every row
    in_use: ColumnsInUse
    plan: LookupPlan
    applied: frozenset[str] = frozenset()  # the `setting` of each applied lookup
    match_rates: Mapping[str, float] = field(default_factory=dict)  # by the join's name
    priors: Mapping[str, float] = field(default_factory=dict)  # by the rate's name

    def info(self) -> LookupInfo:
        """Returns what a dataset's manifest records about its lookups."""
        joined = {table.name: table.outputs for table in self.plan.joins}
        return LookupInfo(joined, dict(self.match_rates), dict(self.priors))


@dataclass(frozen=True)
class Update:
    """The result of `update` or `count`."""

    store: StoredLookups  # not yet published
    rows: LogRows  # with any lookups that counting applied, so `enrich` need not repeat them
    stats: LogStats | None  # None if there was no aggregate to count


@contextlib.contextmanager
def open_log(engine: Engine, raw: RawRows, store: StoredLookups, scratch: str) -> Iterator[LogRows]:
    """Yields the rows for `update` and `enrich`, which are valid until the block ends.

    `scratch` is a folder of lookups, in which the added columns are kept meanwhile.
    """
    in_use = ColumnsInUse.of(raw.data, raw.encoder)
    raw = raw.with_added(AddedColumns(lookups=scratch))
    try:
        with engine.batch_rows(BATCH_BLOBS):
            yield _replan(LogRows(engine, raw, in_use, LookupPlan(raw.data, {})), store)
    finally:
        added.remove(scratch)


def update(
    store: StoredLookups,
    rows: LogRows,
    options: UpdateOptions,
    trained: TrainedInputs | None = None,
    check_tables: Callable[[StoredLookups, LogRows], None] | None = None,
    priors: Mapping[str, float] | None = None,
) -> Update:
    """Stores each side table that has changed, and makes the aggregates count `options.log`.

    `rows` must have at least the inputs that `counting.inputs_to_read` names.
    A lookup that is stored for the first time reads its ids as the `trained` model's features do.
    `check_tables` may refuse the new side tables, before any time is spent on counting.
    A caller that will `enrich` the same rows passes its `priors`, which saves a pass over the log.
    """
    rows = _replan(rows, store)
    configured = _declared_exact(rows.raw.data, rows.raw.encoder.features, are_trained=False)
    inherited = _declared_exact(trained.data, trained.features, are_trained=True) if trained else {}
    store, exact_ids = _update_tables(store, rows, options, _ExactIds(inherited | configured))
    rows = _replan(rows, store)
    _refuse_clashes(rows, store)
    if check_tables:
        check_tables(store, rows)
    updated = _count(store, rows, options, exact_ids, priors=priors)
    _warn_of_merged_ids(updated, configured)
    return updated


def count(
    store: StoredLookups, rows: LogRows, options: UpdateOptions, skip: Collection[str] = ()
) -> Update:
    """Does the second half of `update` alone, with the side tables as they are stored.

    `skip` has the fingerprints of aggregates that are already up to date.
    """
    configured = _declared_exact(rows.raw.data, rows.raw.encoder.features, are_trained=False)
    return _count(store, _replan(rows, store), options, _ExactIds(configured), skip)


def enrich(
    rows: LogRows, store: StoredLookups, priors: Mapping[str, float] | None = None
) -> LogRows:
    """Returns the rows with the columns of all their lookups, each as of the row's time.

    A rate's prior is measured on the training rows, unless it is among `priors`.
    """
    rows = _replan(rows, store)
    rows = _apply(_with_priors(rows, priors or {}), store, rows.plan.lookups)
    _check_match_rates(rows, store)
    return rows


def prune_large(store: StoredLookups, rows: LogRows, retention: int) -> StoredLookups:
    """Applies the retention period to the aggregates that are too large to keep their whole log."""
    large = [
        each
        for each in rows.plan.aggregates
        if store.entries[each.fingerprint].size() > side_tables.KEPT_WHOLE_BYTES
    ]
    return counting.prune(rows.engine, large, store, retention) if large else store


def _replan(rows: LogRows, store: StoredLookups) -> LogRows:
    """Takes from the store which columns each join adds, and how each lookup reads its ids."""
    joined = {}
    for table in rows.plan.joins:
        entry = store.entries.get(table.fingerprint)
        joined[table.name] = [name for name in rows.in_use.names if entry and name in entry.columns]
    plan = LookupPlan(rows.raw.data, joined, store.entries)
    raw = rows.raw.with_added(replace(rows.raw.added, names=plan.outputs))
    return replace(rows, raw=raw, plan=plan)


def _with_priors(rows: LogRows, priors: Mapping[str, float]) -> LogRows:
    known = {each.name: priors[each.name] for each in rows.plan.aggregates if each.name in priors}
    return replace(rows, priors={**rows.priors, **known})


def _update_tables(
    store: StoredLookups, rows: LogRows, options: UpdateOptions, exact_ids: "_ExactIds"
) -> tuple[StoredLookups, "_ExactIds"]:
    plan, stored = rows.plan, set(store.entries)
    new_tables = [each for each in plan.joins if options.rebuild or each.fingerprint not in stored]
    undecided = exact_ids.undecided(rows, new_tables)
    exact_ids = exact_ids.decided(undecided, _columns_with_two_spellings(rows, undecided))
    dated_tables = LookupPlan(options.dated or rows.raw.data, {}).joins
    for table, dated in zip(plan.joins, dated_tables, strict=True):
        rule = table.ids
        if table in new_tables and exact_ids.rule_for(table).exact != rule.exact:
            rule = exact_ids.rule_for(table)
        entry = side_tables.update_table(
            rows.engine, store, table, dated.with_ids(rule), rows.in_use, options
        )
        store = store.with_entries({table.fingerprint: entry})
    return store, exact_ids


def _count(
    store: StoredLookups,
    rows: LogRows,
    options: UpdateOptions,
    exact_ids: "_ExactIds",
    skip: Collection[str] = (),
    priors: Mapping[str, float] | None = None,
) -> Update:
    distinct = {each.fingerprint: each for each in rows.plan.aggregates}
    aggregates = [each for fingerprint, each in distinct.items() if fingerprint not in skip]
    if not aggregates:
        return Update(store, rows, None)
    inputs = [name for each in aggregates for name in each.input_columns()]
    if len(rows.raw.partitions):
        rows = _apply(rows, store, rows.plan.dependencies_of(inputs))
    new = [each for each in aggregates if each.fingerprint not in store.entries]
    undecided, rules = (
        exact_ids.undecided(rows, new),
        {e.fingerprint: exact_ids.rule_for(e) for e in new},
    )
    aggregates = [each.with_ids(rules.get(each.fingerprint, each.ids)) for each in aggregates]
    join = None
    # The scan can send the rows' keys if it is known by now that none of the rows has expired.
    if priors is not None and options.retention is None and len(new) == len(distinct):
        group = _passes_left(rows, rows.plan.lookups)[0]
        group = [each.with_ids(rules.get(each.fingerprint, each.ids)) for each in group]
        rows, join = _with_priors(rows, priors), AsOfJoin(rows.raw, group, store)
    try:
        with counting.count(
            rows.engine, rows.raw, aggregates, store, options, undecided, join
        ) as counted:
            rows = _replan(rows, counted.store)
            if join and counted.scanned:
                rows = _joined(rows, join, counted.scanned, counted.store)
            return Update(counted.store, rows, counted.stats)
    except counting.SpellingsError as error:
        exact_ids = exact_ids.decided(undecided, error.columns)
    return _count(store, rows, options, exact_ids, skip, priors)


def _passes_left(rows: LogRows, lookups: Iterable[Lookup]) -> list[list[Lookup]]:
    return rows.plan.passes(each for each in lookups if each.setting not in rows.applied)


def _apply(rows: LogRows, store: StoredLookups, lookups: Iterable[Lookup]) -> LogRows:
    """Adds the columns of those lookups that the rows do not have yet."""
    for group in _passes_left(rows, lookups):
        join = AsOfJoin(rows.raw, group, store)
        with join.send_keys(rows.engine) as sent:
            rows = _joined(rows, join, sent, store)
    return rows


def _joined(rows: LogRows, join: AsOfJoin, sent: Frame, store: StoredLookups) -> LogRows:
    """Finishes a join whose keys have been sent, and returns the rows with its columns."""
    stats, priors = join.finish(rows.engine, sent, store, rows.priors)
    columns, total = rows.raw.added, max(1, stats.rows)
    row_bytes = columns.row_bytes + stats.bytes / total
    applied = {each.setting for each in join.lookups}
    tables = [table.name for table in rows.plan.joins if table.setting in applied]
    return replace(
        rows,
        raw=rows.raw.with_added(replace(columns, rounds=columns.rounds + 1, row_bytes=row_bytes)),
        applied=rows.applied | applied,
        match_rates={**rows.match_rates, **{name: stats.matched[name] / total for name in tables}},
        priors=priors,
    )


@dataclass(frozen=True)
class _ExactIds:
    """Decides which columns a new lookup reads as exact ids, by the rule that features follow."""

    is_exact: Mapping[str, bool]  # by column, for the columns that are decided
    examined: frozenset[str] = frozenset()  # the columns that have been read for this purpose

    def undecided(self, rows: LogRows, lookups: Sequence[Lookup]) -> set[str]:
        """Returns the lookups' id columns that only reading the log can decide.

        A column that a join adds is read again, since the rows may not have had it before.
        """
        columns = {name for each in lookups for name in each.id_columns()} - self.is_exact.keys()
        return columns - (self.examined - rows.plan.outputs)

    def decided(self, examined: set[str], exact: set[str]) -> "_ExactIds":
        return _ExactIds({**self.is_exact, **dict.fromkeys(exact, True)}, self.examined | examined)

    def rule_for(self, lookup: Lookup) -> IdRule:
        return IdRule(tuple(sorted(filter(self.is_exact.get, set(lookup.id_columns())))))


def _declared_exact(
    data: Data, features: Mapping[str, Feature], are_trained: bool
) -> dict[str, bool]:
    """Returns, by column, whether its features have exact ids. Training decides any unset ones."""
    declared: dict[str, bool] = {}
    for name, kind in Encoder(features).kinds.items():
        column, exact = kind.raw_column(name), features[kind.table(name)].exact
        if column in data.aggregates:
            column = data.aggregates[column].of
        if column and "share" in kind.options and (are_trained or exact is not None):
            declared[column] = declared.get(column, False) or bool(exact)
    return declared


def _columns_with_two_spellings(rows: LogRows, columns: set[str]) -> set[str]:
    """Returns the columns in which one file has two spellings of a value, such as 1.1 and 1.10."""
    raw = rows.raw

    def search_partition(partition: int) -> set[str]:
        found: set[str] = set()
        for batch in raw.batches(partition, {}, columns):
            parsed = ParsedColumns(batch.records, raw.data)
            found |= {n for n in columns - found if parsed.has_two_spellings(n, batch.urls)}
        return found

    if not (columns and len(raw.partitions)):
        return set()
    return set[str]().union(*rows.engine.call(len(raw.partitions), search_partition))


def _warn_of_merged_ids(updated: Update, configured: Mapping[str, bool]) -> None:
    """A stored lookup keeps its id rule when the config changes, since models depend on it."""
    for lookup in updated.rows.plan.lookups:
        for name in set(lookup.id_columns()).difference(lookup.ids.exact):
            if configured.get(name) and lookup.fingerprint in updated.store.entries:
                log.warning(
                    f"{lookup.setting} was first stored with the spellings of {name!r} merged, but "
                    "its feature is now exact. `xdeepfm refresh --rebuild` keeps them apart."
                )


def _check_match_rates(rows: LogRows, store: StoredLookups) -> None:
    for table in rows.plan.joins:
        rate, keys = rows.match_rates[table.name], ", ".join(table.keys)
        advice = "Check that the log and the table spell the key alike"
        is_timed = table.depends_on_time(store.entries[table.fingerprint])
        advice += ", and check their times." if is_timed else "."
        if not rate:
            raise UserError(f"{table.setting}: no row of the log has a match by {keys}. {advice}")
        if rate < LOW_MATCH_RATE:
            log.warning(
                f"{table.setting}: only {rate:.1%} of the rows have a match by {keys}. {advice}"
            )
        else:
            log.info(f"{table.setting}: {rate:.1%} of the rows have a match.")


def _refuse_clashes(rows: LogRows, store: StoredLookups) -> None:
    """Refuses a column that would be added twice, or that is used before its join has added it.

    A request log has the lookups' columns already, and they are made again.
    """
    plan = rows.plan
    origins = dict.fromkeys(map(simplify, _log_columns(rows.raw)), "the log")
    if served_columns.VERSION in origins:
        origins = {}
        if plan.aggregates:
            log.warning(
                "The rows are from a request log, so the aggregates count only the requests that "
                "were logged. To train on the logged values, leave out data.aggregates."
            )
    not_yet_added = {name: table for table in plan.joins for name in table.outputs}
    for lookup in plan.lookups:
        is_join = lookup in plan.joins
        names = store.entries[lookup.fingerprint].offered if is_join else lookup.outputs
        if clashes := [name for name in names if simplify(name) in origins][:MAX_CLASHES_SHOWN]:
            listed = ", ".join(f"{name!r} (in {origins[simplify(name)]})" for name in clashes)
            advice = "Give it a `prefix`, or `select` others." if is_join else "Rename it."
            raise UserError(
                f"{lookup.setting} would add a column that is there already: {listed}. {advice}"
            )
        origins |= dict.fromkeys(map(simplify, names), lookup.setting)
        for name in not_yet_added.keys() & lookup.keys:
            raise UserError(
                f"{lookup.setting} reads {name!r}, so it must come after "
                f"{not_yet_added[name].setting}."
            )
        not_yet_added = {name: each for name, each in not_yet_added.items() if each is not lookup}


def _log_columns(raw: RawRows) -> Iterator[str]:
    """Yields the columns of each set's first file. An unreadable file is refused later on."""
    data = raw.data
    for files, partitions in zip(raw.sets, raw.partitions.of_set, strict=True):
        if files.staged:
            yield from files.staged.all_columns
        elif data.columns:
            yield from data.columns
        elif partitions:
            url = raw.partitions[partitions[0]].file_splits[0].url
            with contextlib.suppress(UserError):
                yield from readers.FORMATS[data.format].column_names(url, copy.copy(data), False)
