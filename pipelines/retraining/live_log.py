"""Lists the inputs of a log that may still be changing, for the aggregates to count."""

import functools
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

from xdeepfm.configs.durations import DAY, duration
from xdeepfm.configs.errors import JobError, UserError
from xdeepfm.configs.periods import HOUR, start_of
from xdeepfm.configs.schema import Config, Data
from xdeepfm.pipelines import readers, storage
from xdeepfm.pipelines.artifacts import owned
from xdeepfm.pipelines.artifacts.bundle import Bundle
from xdeepfm.pipelines.artifacts.dataset import SPLITS
from xdeepfm.pipelines.artifacts.lookups import StoredLookups, folder_in
from xdeepfm.pipelines.artifacts.staged import staged_folder
from xdeepfm.pipelines.artifacts.versions import Day, Registry
from xdeepfm.pipelines.engine.choice import GetSpark, spark_engine
from xdeepfm.pipelines.lookups.ledger import Input, LogListing, read_ledger, source_of
from xdeepfm.pipelines.lookups.plan import LookupPlan
from xdeepfm.pipelines.preprocess.inputs import hashed_rows
from xdeepfm.pipelines.readers.arrival import is_draft
from xdeepfm.pipelines.readers.files import MissingError
from xdeepfm.pipelines.retraining import days, listings
from xdeepfm.pipelines.sources.raw_rows import FileSet, is_staged, is_table
from xdeepfm.pipelines.sources.time_bounds import LEEWAY, REAL_DATES
from xdeepfm.pipelines.storage import DamagedError

ZONE_AHEAD = 14 * HOUR  # a log's folders may be named in a time zone that is so far ahead
MAX_GAP = 31  # the log has ended after so many days with no files, or so many empty queries
# Where only a query can tell what a period holds:
MAX_EARLIER_GAP = 7  # the log has not begun before so many empty periods, or a day of them
MAX_REPEATED_QUERIES = 24  # how many counted periods are queried again for changes
_THREADS = 8


def retention_of(config: Config) -> int:
    """Returns how long before their time the lookups of an output can still be searched."""
    retention = duration(config.data.backfill)
    if not days.has_date(config.data):
        return retention
    window = config.retrain.window * config.retrain.periods.length
    # Retraining looks back that far from a period's start, when the lookups may be two days ahead.
    return max(retention, window) + 2 * DAY


class LiveLog:
    """Builds a `LogListing`. The rows of a table or a query are staged in the lookups' folder."""

    def __init__(
        self, config: Config, bundle: Bundle | None, served: StoredLookups, get_spark: GetSpark
    ) -> None:
        """`bundle` is the current model, whose aggregates are counted as well as the config's."""
        self._config, self._served, self._get_spark = config, served, get_spark
        self._model_data = bundle.settings().data if bundle else Data()
        self._periods, self._registry = config.retrain.periods, Registry(config.output)
        self._source = source_of(config.data.train or [])
        self._listing = LogListing(period_length=self._periods.length)
        self._found: set[str] = set()  # the periods that have rows
        self._sought: set[str] = set()
        self.errors: dict[str, UserError] = {}  # by period
        plans = LookupPlan(config.data, {}), LookupPlan(self._model_data, {})
        self.aggregates = list({a.fingerprint: a for p in plans for a in p.aggregates}.values())

    def listing(self, accepted: str = "") -> LogListing:
        """Returns what has been found, with the refusals that the registry has now.

        The period `accepted` counts as accepted, whatever its record says.
        """
        refused: set[int] = set()
        checked = sorted(self._found.intersection(self._registry.dates()) - {accepted})
        with ThreadPoolExecutor(_THREADS) as pool:
            for day in filter(None, pool.map(self._record_of, checked)):
                refused |= self._refused_inputs(day)
        return self._listing.withholding(refused)

    def newest_period(self, end: int) -> str:
        """Returns the last period with rows that has begun by a time, or else the first."""
        begun = [period for period in self._found if start_of(period) <= end]
        return max(begun, default=min(self._found))

    def search_splits(self) -> None:
        """Lists a log that has no `{date}`."""
        data = self._config.data
        for number, split in enumerate(name for name in SPLITS if getattr(data, name)):
            if is_staged(data):
                files = self._staged(data, split, split, f"refresh-{number}")
            else:
                found = readers.list_files(getattr(data, split), f"data.{split}", data.format)
                files = FileSet(split, split, [file for file in found if not is_draft(file)])
            self._listing.add(files, source_of(getattr(data, split)))

    def search_to_date(self, date: str, sets: Sequence[FileSet], store: StoredLookups) -> None:
        """Lists the periods up to a date. Retraining has already fetched some, as `sets`."""
        for files in sets:
            if files.files:  # rows that retraining already knows have not been staged
                self._add(files)
        if self.aggregates:
            anchor = min([*(start_of(files.name) for files in sets), *self._times(self._served)])
            self._search_back(date, anchor, store)

    def search_to_time(self, end: int, is_given: bool, store: StoredLookups) -> None:
        """Lists the periods up to the clock, or to a time that `is_given` by the user."""
        periods, known = self._periods, self._times(self._served)
        if not (known or is_given) and (dates := self._registry.dates()):
            known = [start_of(dates[-1])]
        anchor, last = min([end, *known]), periods.containing(end + ZONE_AHEAD)
        gap = MAX_GAP * (1 if self._needs_queries else periods.per_day)
        reached = periods.containing(anchor)
        self._search([reached])
        while reached < last:
            newest = max([periods.containing(anchor), *self._found])
            ahead = min(last, periods.shift(newest, gap))
            if ahead <= reached:  # the log has ended, unless it has resumed of late
                self._search(periods.between(periods.containing(end - DAY), last))
                if max([newest, *self._found]) == newest:
                    break
                ahead = last
            self._search(periods.between(reached, ahead))
            reached = ahead
        self._search_back(periods.containing(anchor), anchor, store)
        if not self._found:
            raise next(iter(self.errors.values()), None) or UserError(
                f"There are no rows for any period from {min(self._sought)} to {reached}. For an "
                "older log, give --until."
            )
        if not is_given:  # the windows end where the log does
            newest = max(self._found)
            self._search_back(newest, min(anchor, start_of(newest)), store)

    def stage(self, ids: Collection[int]) -> bool:
        """Stages those inputs that were taken to be counted already, and says if there were any."""
        unstaged = set(ids).difference(self._listing.ids.values())
        for known in [self._listing.inputs.pop(key) for key in sorted(unstaged)]:
            self._add(self._fetch(known.period), known.stamp)
        return bool(unstaged)

    def leave_out(self, period: str, error: UserError) -> None:
        """Keeps what was counted of a period that cannot be read now."""
        self._listing = self._listing.without_period(period)
        self.errors[period] = error

    def is_refused(self, period: str) -> bool:
        day = self._record_of(period)
        return bool(day and day.faults)

    @property
    def _needs_queries(self) -> bool:
        """Whether only a query can tell if a period has rows."""
        data = self._config.data
        return is_table(data) or not days.has_date(Data(train=data.train))

    def _times(self, store: StoredLookups) -> list[int]:
        entries = (store.entries.get(each.fingerprint) for each in self.aggregates)
        return [entry.until for entry in entries if entry and entry.until > REAL_DATES]

    def _search_back(self, last: str, anchor: int, store: StoredLookups) -> None:
        """Searches as far back as rows at the time `anchor` can need."""
        periods, retention, first = self._periods, retention_of(self._config), anchor - DAY
        is_filling = False
        for aggregate in self.aggregates:
            first = min(first, anchor - retention - aggregate.lookback() - LEEWAY)
            if aggregate.fingerprint not in store.entries:
                is_filling, served = True, self._served.entries.get(aggregate.fingerprint)
                if aggregate.has_memory and served and (served.first_row or 0) > REAL_DATES:
                    first = min(first, (served.first_row or 0) - LEEWAY)
        wanted = periods.between(periods.containing(first), last)
        if not self._needs_queries:
            self._search(wanted)
            return
        if not is_filling:
            repeated = min(
                duration(self._config.data.backfill), MAX_REPEATED_QUERIES * periods.length
            )
            wanted = [period for period in wanted if periods.end_of(period) > anchor - repeated]
        empty = 0
        for period in reversed(wanted):
            self._search([period])
            empty = 0 if period in self._found else empty + 1
            if self._found and empty >= max(MAX_EARLIER_GAP, periods.per_day):
                break

    def _search(self, periods: Iterable[str]) -> None:
        wanted = [period for period in periods if period not in self._sought]
        with ThreadPoolExecutor(_THREADS) as pool:
            each = map if is_staged(self._config.data) else pool.map
            for period, (found, stamp) in zip(wanted, each(self._look_up, wanted), strict=True):
                self._sought.add(period)
                if isinstance(found, UserError):
                    self.errors[period] = found
                elif isinstance(found, Input):
                    self._listing.add_counted(found)
                    self._found.add(period)
                else:
                    self._add(found, stamp)

    def _look_up(self, period: str) -> tuple[FileSet | Input | UserError, str]:
        """Returns a period's rows, or the counted input that they still are, and their stamp."""
        data, hours = self._config.data, days.hours_of(self._config)
        try:
            stamp = (is_staged(data) and days.source_fingerprint(data, period, hours)) or ""
            return self._counted_queries.get((period, stamp)) or self._fetch(period), stamp
        except JobError:
            raise
        except UserError as error:
            is_empty = isinstance(error, MissingError) and "is unfinished" not in str(error)
            return FileSet(period, "train", []) if is_empty else error, ""

    @functools.cached_property
    def _counted_queries(self) -> dict[tuple[str, str], Input]:
        """The staged inputs that are counted, by their period and the stamp of their files."""
        entries = (self._served.entries.get(each.fingerprint) for each in self.aggregates)
        try:
            inputs = [i for entry in entries for i in read_ledger(self._served.url, entry).values()]
        except DamagedError:  # a rebuild does not need it
            return {}
        return {(i.period, i.stamp): i for i in inputs if i.stamp and i.source == self._source}

    def _fetch(self, period: str) -> FileSet:
        data, hours = self._config.data, days.hours_of(self._config)
        if is_staged(data):
            return self._staged(days.period_data(data, period, hours), "train", period, period)
        files = days.period_files(data, period, hours)
        return FileSet(period, "train", [file for file in files if not is_draft(file)])

    def _add(self, files: FileSet, stamp: str = "") -> None:
        self._listing.add(files, self._source, files.name, stamp)
        self._sought.add(files.name)
        if files.files:
            self._found.add(files.name)

    def _staged(self, data: Data, split: str, name: str, folder_name: str) -> FileSet:
        config, url = self._config, folder_in(self._config.output)
        folder, also = (
            staged_folder(url, folder_name),
            self._model_data.lookup_columns(),
        )
        with hashed_rows(
            config, self._get_spark, data, getattr(data, split), split, also, only_lookups=True
        ) as rows:
            engine = spark_engine(config, self._get_spark, storage.join(url, owned.LOOKUPS.marker))
            written = rows.stage(engine, folder)
        return FileSet(name, split, written.files(folder), staged=written)

    def _record_of(self, period: str) -> Day | None:
        try:
            return self._registry.day(period)
        except DamagedError:  # retraining reports it, and serving must not wait for that
            return None

    def _refused_inputs(self, day: Day) -> set[int]:
        """Returns those of a period's inputs that the checks have refused.

        A refused period stays refused for as long as any of the files that were checked remains.
        """
        if not (day.faults or any(late.faults for late in day.late)):
            return set()
        own = {key: each for key, each in self._listing.inputs.items() if each.period == day.date}
        files = next((each for each in self._listing.sets if each.name == day.date), None)
        if day.faults and (day.fingerprint or day.source):  # or else a side table was at fault
            is_same = any(each.stamp == day.source for each in own.values() if each.stamp)
            if is_same or (files and self._has_checked_rows(day, files)):
                return set(own)
        if files is None:
            return set()
        passed = listings.without_refused(self._registry, day, files).files
        return own.keys() - {self._listing.ids[file.url] for file in passed}

    def _has_checked_rows(self, day: Day, files: FileSet) -> bool:
        if files.fingerprint() == day.fingerprint:
            return True
        record = storage.join(self._registry.day_folder(day.date), storage.MANIFEST)
        checked_at = storage.modified(record)
        return not files.staged and any(storage.modified(f.url) < checked_at for f in files.files)
