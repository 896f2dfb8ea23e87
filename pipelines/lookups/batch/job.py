"""The steps that a build, a day's check and `refresh` take with a log's lookups."""

import contextlib
import copy
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Data, Feature
from xdeepfm.pipelines import readers
from xdeepfm.pipelines.artifacts import added
from xdeepfm.pipelines.artifacts.dataset import LookupInfo
from xdeepfm.pipelines.artifacts.lookups import Entry, IdRule, StoredLookups
from xdeepfm.pipelines.engine import session
from xdeepfm.pipelines.engine.properties import sql_options
from xdeepfm.pipelines.engine.spark import Engine
from xdeepfm.pipelines.lookups.base import Lookup
from xdeepfm.pipelines.lookups.batch import counting, exact_ids, side_rows, side_tables
from xdeepfm.pipelines.lookups.batch.asking import Round
from xdeepfm.pipelines.lookups.batch.events import Account
from xdeepfm.pipelines.lookups.joins import SideTable
from xdeepfm.pipelines.lookups.plan import LookupPlan
from xdeepfm.pipelines.readers.records import simplify
from xdeepfm.pipelines.sources.added import AddedColumns
from xdeepfm.pipelines.sources.raw_rows import RawRows

log = logging.getLogger(__name__)
BATCH_BLOBS = 32
FEW_MATCHES = 0.5
MOST_NAMED = 5


class LookupJob:
    """It changes `stored.entries` and `raw.added`, and publishes nothing."""

    def __init__(self, engine: Engine, raw: RawRows, stored: StoredLookups, scratch: str) -> None:
        """`scratch` is the folder of lookups in which the rows' columns wait."""
        self.tasks, self.raw, self.stored = engine, raw, stored
        self.info = LookupInfo()
        self._in_use = side_rows.ColumnsInUse.of(raw.data, raw.encoder)
        self._added: set[str] = set()
        self._configured = exact_ids.declared(raw.data, raw.encoder.features, are_trained=False)
        self._is_exact = dict(self._configured)  # by column, for lookups that begin now
        self._examined: set[str] = set()
        raw.added = AddedColumns(lookups=scratch)
        self._plan_again()

    def follow(self, data: Data, trained: Mapping[str, Feature]) -> None:
        """Lookups that begin now will read ids as a trained model's features do."""
        self._is_exact = exact_ids.declared(data, trained, are_trained=True) | self._is_exact

    def read_tables(self, reading: side_tables.Reading, dated: Data | None = None) -> None:
        """`dated` is the config's `data`, with a date filled in."""
        entries, tables = self.stored.entries, self.plan.joins
        anew = [each for each in tables if reading.is_rebuild or each.fingerprint not in entries]
        later = [each for each in self.plan.aggregates if each.fingerprint not in entries]
        self._settle_ids([*anew, *later])
        sources = LookupPlan(dated or self.raw.data, {}).joins
        for table, source in zip(tables, sources, strict=True):
            is_kept = table.fingerprint in entries and table.ids.exact == self._ids(table).exact
            source.ids = table.ids if is_kept or table not in anew else self._ids(table)
            entries[table.fingerprint] = side_tables.store(
                self.tasks, self.stored, table, source, self._in_use, reading
            )
        self._plan_again()
        self._refuse_clashes()

    def count(self, scope: counting.Scope, but: Iterable[str] = ()) -> Account | None:
        """`but` has the fingerprints of aggregates that are up to date."""
        done = set(but)
        by_fingerprint = {each.fingerprint: each for each in self.plan.aggregates}
        aggregates = [each for key, each in by_fingerprint.items() if key not in done]
        if not aggregates or not len(self.raw.partitions):
            return None
        self._add(self.plan.dependencies_of(name for each in aggregates for name in each.reads()))
        anew = [each for each in aggregates if each.fingerprint not in self.stored.entries]
        self._settle_ids(anew)
        for aggregate in anew:
            aggregate.ids = self._ids(aggregate)
        total = counting.count(self.tasks, self.raw, aggregates, self.stored, scope)
        self._take_stored_ids()
        return total

    def warn_of_merged_ids(self) -> None:
        """Stored lookups keep their ids as they began, since their models were trained on those."""
        for lookup in self.plan.lookups:
            for name in set(lookup.id_columns()).difference(lookup.ids.exact):
                if self._configured.get(name) and lookup.fingerprint in self.stored.entries:
                    log.warning(
                        f"{lookup.setting} began when the spellings of {name!r} were merged, "
                        "though its feature is exact. `xdeepfm refresh --rebuild` keeps them apart."
                    )

    def add_columns(self, priors: Mapping[str, float]) -> None:
        """From here on the log's rows have them all. A prior that is not given is measured."""
        rates = {each.name for each in self.plan.aggregates}
        self.info.priors = {name: prior for name, prior in priors.items() if name in rates}
        self._add(self.plan.lookups)
        for table in self.plan.joins:
            rate, keys = self.info.match_rates[table.name], ", ".join(table.keys)
            advice = "Check that both spell it alike" + (
                ", and their times." if table.depends_on_time(self._entry(table)) else "."
            )
            if not rate:
                raise UserError(
                    f"{table.setting}: no row of the log has a match by {keys}. {advice}"
                )
            if rate < FEW_MATCHES:
                log.warning(
                    f"{table.setting}: only {rate:.1%} of the rows have a match by {keys}. {advice}"
                )
            else:
                log.info(f"{table.setting}: {rate:.1%} of the rows have a match.")

    def offered(self) -> list[str]:
        return [name for table in self.plan.joins for name in self._entry(table).offered]

    def _entry(self, table: SideTable) -> Entry:
        return self.stored.entries[table.fingerprint]

    def _settle_ids(self, lookups: Sequence[Lookup]) -> None:
        """Looks in the log for the id columns that no feature has decided.

        One that a join adds is looked at again once the rows have it.
        """
        columns = {name for each in lookups for name in each.id_columns()} - self._is_exact.keys()
        columns -= self._examined - self.plan.outputs
        self._examined |= columns
        found = exact_ids.in_two_spellings(self.tasks, self.raw, columns)
        self._is_exact |= dict.fromkeys(found, True)

    def _ids(self, lookup: Lookup) -> IdRule:
        return IdRule(tuple(sorted(filter(self._is_exact.get, set(lookup.id_columns())))))

    def _take_stored_ids(self) -> None:
        for lookup in self.plan.lookups:
            if entry := self.stored.entries.get(lookup.fingerprint):
                lookup.ids = entry.ids

    def _plan_again(self) -> None:
        for table in LookupPlan(self.raw.data, {}).joins:
            entry = self.stored.entries.get(table.fingerprint)
            columns = entry.columns if entry else []
            self.info.joined[table.name] = [name for name in self._in_use.names if name in columns]
        self.plan = LookupPlan(self.raw.data, self.info.joined)
        self.raw.added = replace(self.raw.added, names=self.plan.outputs)
        self._take_stored_ids()

    def _add(self, lookups: Iterable[Lookup]) -> None:
        for chosen in self.plan.rounds(each for each in lookups if each.setting not in self._added):
            before = self.raw.added
            round = Round(copy.copy(self.raw), chosen, self.stored)
            written = round.run(self.tasks, before.lookups, before.rounds, self.info.priors)
            rows = max(1, written.rows)
            row_bytes = before.row_bytes + written.size / rows
            self.raw.added = replace(before, rounds=before.rounds + 1, row_bytes=row_bytes)
            self._added.update(each.setting for each in chosen)
            for table in self.plan.joins:
                if table in chosen:
                    self.info.match_rates[table.name] = written.matched.get(table.setting, 0) / rows

    def _refuse_clashes(self) -> None:
        owners = dict.fromkeys(map(simplify, self._log_columns()), "the log")
        later = {name: table for table in self.plan.joins for name in table.outputs}
        for lookup in self.plan.lookups:
            is_join = lookup in self.plan.joins
            names = self.stored.entries[lookup.fingerprint].offered if is_join else lookup.outputs
            if clashes := [name for name in names if simplify(name) in owners]:
                listed = [
                    f"{name!r} (in {owners[simplify(name)]})" for name in clashes[:MOST_NAMED]
                ]
                advice = "Give it a `prefix`, or `select` others." if is_join else "Rename it."
                raise UserError(
                    f"{lookup.setting} would add a column that is there already: "
                    f"{', '.join(listed)}. {advice}"
                )
            owners |= dict.fromkeys(map(simplify, names), lookup.setting)
            for name in later.keys() & lookup.keys:
                raise UserError(
                    f"{lookup.setting} reads {name!r}, so it must come after {later[name].setting}."
                )
            later = {name: table for name, table in later.items() if table is not lookup}

    def _log_columns(self) -> Iterator[str]:
        """Of each set's first file. One that cannot be read is refused when its rows are."""
        raw, data = self.raw, self.raw.data
        for files, partitions in zip(raw.sets, raw.partitions.of_set, strict=True):
            if files.staged or data.columns:
                yield from files.staged.all_columns if files.staged else data.columns or []
            elif partitions:
                url = raw.partitions[partitions[0]].file_splits[0].url
                with contextlib.suppress(UserError):
                    yield from readers.FORMATS[data.format].column_names(
                        url, copy.copy(data), False
                    )


@contextlib.contextmanager
def lookup_job(
    engine: Engine, raw: RawRows, stored: StoredLookups, scratch: str, configured: Mapping[str, str]
) -> Iterator[LookupJob]:
    """The rows' columns are removed when the block ends."""
    options = {**session.SQL, session.BATCH_ROWS: str(BATCH_BLOBS)}
    try:
        with sql_options(engine.spark, options, configured):
            yield LookupJob(engine, raw, stored, scratch)
    finally:
        added.remove(scratch)
