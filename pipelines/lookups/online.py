"""Adds the columns of a model's joins and aggregates to the rows that are being scored."""

import dataclasses
import logging
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xdeepfm.configs.durations import duration, format_duration
from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Data
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts.bundle import Bundle, registry_of
from xdeepfm.pipelines.artifacts.lookups import Entry, Part, StoredLookups, folder_in, map_part
from xdeepfm.pipelines.features.cells import (
    ColumnContext,
    as_strings,
    is_list,
    text_and_lists,
    to_mask,
    to_text,
)
from xdeepfm.pipelines.features.numbers import to_numbers
from xdeepfm.pipelines.features.spellings import in_plain_spelling
from xdeepfm.pipelines.lookups.aggregates import Aggregation
from xdeepfm.pipelines.lookups.columns import (
    NO_KEY,
    NO_TIME,
    ParsedColumns,
    copy_records,
    format_time,
    now,
)
from xdeepfm.pipelines.lookups.plan import LookupPlan
from xdeepfm.pipelines.lookups.timelines import Lookup, Timeline
from xdeepfm.pipelines.readers.in_memory import from_values
from xdeepfm.pipelines.readers.records import Records
from xdeepfm.pipelines.storage import DamagedError

log = logging.getLogger(__name__)
STALE, UNTIMED = "stale", "untimed"  # the kinds of warning
STALE_PERIODS = 2  # lookups are stale after this many periods of `data.refresh`
REMOTE_POLL_SECONDS = 10  # the interval between checks of a manifest that is not on a local disk
RETRY_FACTOR = 10  # after a repeated failure, wait this many times as long as the attempt took


@dataclass
class OpenedLookups:
    stored: StoredLookups
    timelines: dict[str, Timeline]  # by the part's file name
    has_warned: bool = False

    def timeline(self, part: Part) -> Timeline:
        return self.timelines[part.name]


class ModelLookups:
    """A model's lookups. They are opened on first use, and change only in `reload_if_changed`."""

    def __init__(
        self,
        bundle: Bundle,
        data: Data,
        draft: StoredLookups | None = None,
        in_place: bool = False,
    ) -> None:
        """Retraining passes a `draft`, which is used instead of the lookups beside the model."""
        self.plan, self.data = LookupPlan(data, bundle.lookups.joined), data
        self._bundle, self._draft, self._in_place = bundle, draft, in_place
        self._opened: OpenedLookups | None = None
        self._manifest_details: object = None  # tells whether the open manifest has been replaced
        self._next_check = 0.0
        self._warnings: dict[str, str] = {}
        self.reload_error: str | None = None  # why newer lookups could not be opened
        self.reload_failures = 0

    @property
    def opened(self) -> OpenedLookups | None:
        return self._opened

    def open(self) -> None:
        """Opens the lookups now, rather than when a row first needs them."""
        if self.plan.lookups and self._opened is None:
            self._open()

    def freshness(self) -> Iterator[tuple[str, int, int]]:
        """Yields each open lookup's key, the time up to which it is complete, and its period."""
        if opened := self._opened:
            for lookup in self.plan.lookups:
                until = opened.stored.entries[lookup.fingerprint].until
                yield lookup.setting, until, self._period(lookup)

    def take_warnings(self) -> dict[str, str]:
        """Returns the warnings since the last call, by kind."""
        warnings, self._warnings = self._warnings, {}
        return warnings

    def reload_if_changed(self) -> None:
        """Switches to newer lookups, if there are any. After a failure, a later call retries."""
        opened, start = self._opened, time.monotonic()
        if opened is None or start < self._next_check:
            return
        url = opened.stored.url
        self._next_check = 0 if storage.local_path(url) else start + REMOTE_POLL_SECONDS
        try:
            if _manifest_details(url) != self._manifest_details:
                self._open()
            self.reload_error = None
        except (UserError, OSError) as error:
            if self.reload_error is None:
                log.warning("Cannot open the new lookups, so the old ones stay in use: %s", error)
            else:
                wait = RETRY_FACTOR * (time.monotonic() - start)
                self._next_check = max(self._next_check, start + wait)
            self.reload_error, self.reload_failures = str(error), self.reload_failures + 1

    def enrich(
        self,
        records: Records,
        data: Data,
        columns: Iterable[str],
        missing_key_error: Callable[[str], UserError],
        opened: OpenedLookups | None = None,
    ) -> Records:
        """Returns a copy of the records in which lookups have filled in the given columns.

        A value that a row already has is kept. `missing_key_error` makes the error for a key column
        that the rows lack. Pass `opened` so that several calls use the same lookups, even if
        another thread reloads between them.
        """
        records, opened = copy_records(records), opened or self._opened
        parsed, clock = ParsedColumns(records, data), now()
        for lookup, lacking in self._lookups_needed(records, data, set(columns)):
            for name in lookup.keys:
                if name not in records.columns:
                    raise missing_key_error(name)
            opened = opened or self._open()
            entry = self._entry(opened, lookup)
            is_needed = np.logical_or.reduce(list(lacking.values()))
            keys = np.where(is_needed, parsed.keys(lookup.keys, entry.ids), NO_KEY)
            is_timed = lookup.depends_on_time(entry)
            given = parsed.times() if is_timed else np.full(len(records), NO_TIME)
            self._warn_if_stale(
                opened, lookup, entry, np.where(given == NO_TIME, clock, given), clock
            )
            if lookup.needs_time and (given[is_needed] == NO_TIME).any():
                self._warnings[UNTIMED] = (
                    f"Rows with no {data.time!r} are scored with the newest lookups. If they are "
                    "past rows, those include their own outcomes: give them their time."
                )
            times = np.where(given == NO_TIME, lookup.default_time(entry, clock), given)
            cutoff_times = lookup.cutoff_times(times, entry)
            lookup.reject_expired(keys, cutoff_times, entry, records.problems)
            results = lookup.search(entry, opened.timeline, keys, cutoff_times)
            found = lookup.output_values(
                results, keys != NO_KEY, times, self._bundle.lookups.priors
            )
            for name, rows in lacking.items():
                context = ColumnContext(name, data, records.problems)
                records.columns[name] = _fill_absent(
                    records.columns.get(name), found[name], rows, context
                )
        return records

    def _lookups_needed(
        self, records: Records, data: Data, wanted: set[str]
    ) -> list[tuple[Lookup, dict[str, np.ndarray]]]:
        """Returns the lookups to run, in order, with the rows that lack each of their outputs."""
        needed = []
        for lookup in reversed(self.plan.lookups):
            missing = [] if isinstance(lookup, Aggregation) else data.missing
            lacking = {
                name: _is_absent(records.columns.get(name), name, missing, len(records))
                for name in wanted.intersection(lookup.outputs)
            }
            if any(rows.any() or name not in records.columns for name, rows in lacking.items()):
                wanted.update(lookup.keys)
                needed.append((lookup, lacking))
        return needed[::-1]

    def _open(self) -> OpenedLookups:
        earlier = self._opened.timelines if self._opened else {}
        stored, details = self._find_store()
        while True:
            entries = (stored.entries.get(each.fingerprint) for each in self.plan.lookups)
            parts = [part for entry in entries if entry for part in entry.timeline_parts()]
            try:
                timelines = {
                    part.name: earlier[part.name]
                    if part.name in earlier
                    else Timeline(map_part(stored.url, part, self._in_place))
                    for part in parts
                }
            except DamagedError:
                tried, (stored, details) = stored, self._find_store()
                if stored == tried:  # otherwise a refresh has just replaced the files
                    raise
                continue
            opened = OpenedLookups(stored, timelines)
            for lookup in self.plan.lookups:
                self._entry(opened, lookup)
            self._opened, self._manifest_details = opened, details
            return opened

    def _find_store(self) -> tuple[StoredLookups, object]:
        """Finds the lookups beside the model, or else at the top of the retraining folder.

        Also returns the manifest's file details from before it was read.
        """
        if self._draft:
            return self._draft, None
        run = self._bundle.run_url
        for folder in filter(None, [run, registry_of(self._bundle.url)]):
            details = _manifest_details(folder_in(folder))
            if stored := StoredLookups.read(folder_in(folder)):
                return stored, details
        raise UserError(
            f"The model at {self._bundle.url} needs its lookups, and there are none at "
            f"{folder_in(run)}. Copy that folder with the model, or run `xdeepfm refresh`."
        )

    def _entry(self, opened: OpenedLookups, lookup: Lookup) -> Entry:
        entry, lacking = opened.stored.entries.get(lookup.fingerprint), lookup.setting
        if entry:
            if isinstance(lookup, Aggregation) or not (columns := entry.lacks(lookup.outputs)):
                return entry
            lacking = f"the column {columns[0]!r} of {lookup.setting}"
        raise UserError(
            f"The lookups at {opened.stored.url} lack {lacking}, which the model at "
            f"{self._bundle.url} reads. Run `xdeepfm refresh` with that model's config and "
            "tables."
        )

    def _period(self, lookup: Lookup) -> int:
        """Returns the time between refreshes. A side table has none without `data.refresh`."""
        return (
            lookup.refresh
            if isinstance(lookup, Aggregation)
            else duration(self.data.refresh or "0")
        )

    def _warn_if_stale(
        self, opened: OpenedLookups, lookup: Lookup, entry: Entry, times: np.ndarray, clock: int
    ) -> None:
        """A side table's age counts from its last reading."""
        newest = int(times.max(initial=NO_TIME)) if isinstance(lookup, Aggregation) else clock
        period, lag = self._period(lookup), newest - entry.until
        if period and lag > STALE_PERIODS * period and not opened.has_warned:
            opened.has_warned = True
            self._warnings[STALE] = (
                f"The lookups are stale: {lookup.setting} has what was known at "
                f"{format_time(entry.until)}, which is {format_duration(lag)} before these rows. "
                f"Run `xdeepfm refresh` every {self.data.refresh or 'hour'}."
            )


def _manifest_details(url: str) -> object:
    return storage.details(storage.join(url, storage.MANIFEST))


def _is_absent(column: pa.Array | None, name: str, missing: list[str], rows: int) -> np.ndarray:
    """Returns which rows have no value in the column. An empty list counts as a value."""
    absent = np.ones(rows, bool)
    if column is None or column.null_count == rows:
        return absent
    text, lists = text_and_lists(column)
    if text is not None:
        absent &= in_plain_spelling(to_text(text, name, missing), missing).index < 0
    if lists is not None:
        absent &= to_mask(lists.is_null())
    return absent


def _fill_absent(
    given: pa.Array | None, found: pa.Array, lacking: np.ndarray, context: ColumnContext
) -> pa.Array:
    """Fills the `lacking` rows of `given` from `found`, in a type that can hold both."""
    if given is None or lacking.all():
        return found
    if given.type == found.type:
        return pc.if_else(lacking, found, given)
    if is_list(given) or is_list(found):
        cells = zip(lacking, found.to_pylist(), given.to_pylist(), strict=True)
        return from_values(
            context.name, [new if lacks else old for lacks, new, old in cells], context.problems
        )
    if pa.types.is_float64(found.type) and (
        context.data.decimal == "," or context.name in context.data.aggregates
    ):
        unmarked = dataclasses.replace(context, data=dataclasses.replace(context.data, missing=[]))
        return pc.if_else(lacking, found, to_numbers(pc.if_else(lacking, None, given), unmarked))
    return pc.if_else(lacking, as_strings(found, context.name), as_strings(given, context.name))
