"""Gives rows the values of a model's joins and aggregates, from the lookups beside it."""

import dataclasses
import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xdeepfm.configs.durations import duration, spelt
from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Data
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts.bundle import Bundle, registry_of
from xdeepfm.pipelines.artifacts.lookups import Entry, StoredLookups, folder_in, map_part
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
from xdeepfm.pipelines.lookups.base import Lookup
from xdeepfm.pipelines.lookups.cells import NO_KEY, NO_TIME, Cells, now, shown, with_own_columns
from xdeepfm.pipelines.lookups.plan import LookupPlan
from xdeepfm.pipelines.readers.objects import from_values
from xdeepfm.pipelines.readers.records import Records
from xdeepfm.pipelines.storage import DamagedError

log = logging.getLogger(__name__)
STALE, UNTIMED = "stale", "untimed"  # causes of warnings
STALE_PERIODS = 2  # of `data.refresh`
REMOTE_SECONDS = 10  # between looks at a manifest that is not on a local disk
RETRY_FACTOR = 10  # lookups that failed again wait this many times as long as the attempt took


@dataclass
class OpenedLookups:
    stored: StoredLookups
    timelines: dict[str, pa.RecordBatch]  # by file
    has_warned: bool = False


class ModelLookups:
    """They are opened when a row first needs them, and stay as they were until `follow`."""

    def __init__(
        self,
        bundle: Bundle,
        data: Data,
        draft: StoredLookups | None = None,
        in_place: bool = False,
    ) -> None:
        """A `draft` takes the place of the lookups beside the model, as in retraining."""
        self.plan, self.data = LookupPlan(data, bundle.lookups.joined), data
        self._bundle, self._draft, self._in_place = bundle, draft, in_place
        self._opened: OpenedLookups | None = None
        self._seen: object = None  # the details of the manifest that is open
        self._next_look = 0.0
        self._warnings: dict[str, str] = {}
        self.problem: str | None = None  # why newer lookups are not open
        self.failures = 0  # of attempts to open newer ones

    @property
    def opened(self) -> OpenedLookups | None:
        return self._opened

    def open(self) -> None:
        """Before any row needs them."""
        if self.plan.lookups and self._opened is None:
            self._open()

    def take_warnings(self) -> dict[str, str]:
        """Those since the last call, by cause."""
        warnings, self._warnings = self._warnings, {}
        return warnings

    def follow(self) -> None:
        """Switches to newer lookups, if there are any. Those that do not open are tried again."""
        opened, start = self._opened, time.monotonic()
        if opened is None or start < self._next_look:
            return
        url = opened.stored.url
        self._next_look = 0 if storage.local_path(url) else start + REMOTE_SECONDS
        try:
            if _details(url) != self._seen:
                self._open()
            self.problem = None
        except (UserError, OSError) as error:
            if self.problem is None:
                log.warning("The lookups that are open stay in use: %s", error)
            else:
                wait = RETRY_FACTOR * (time.monotonic() - start)
                self._next_look = max(self._next_look, start + wait)
            self.problem, self.failures = str(error), self.failures + 1

    def added(
        self,
        records: Records,
        data: Data,
        columns: Iterable[str],
        absent: Callable[[str], UserError],
        opened: OpenedLookups | None = None,
    ) -> Records:
        """A copy with those of these columns that lookups give. A row's own value stays.

        `absent` makes the error for a key that is needed, and that the rows lack. With
        `opened`, several calls use the same lookups, even if another thread has followed since.
        """
        records, opened = with_own_columns(records), opened or self._opened
        cells, clock = Cells(records, data), now()
        for lookup, lacking in self._needed(records, data, set(columns)):
            for name in lookup.keys:
                if name not in records.columns:
                    raise absent(name)
            opened = opened or self._open()
            entry = self._entry(opened, lookup)
            in_need = np.logical_or.reduce(list(lacking.values()))
            keys = np.where(in_need, cells.keys(lookup.keys, entry.ids), NO_KEY)
            is_timed = lookup.depends_on_time(entry)
            given = cells.times() if is_timed else np.full(len(records), NO_TIME)
            self._watch(opened, lookup, entry, np.where(given == NO_TIME, clock, given), clock)
            if lookup.needs_time and (given[in_need] == NO_TIME).any():
                self._warnings[UNTIMED] = (
                    f"Rows with no {data.time!r} are scored with the newest lookups. If they are "
                    "past rows, those include their own outcomes: give them their time."
                )
            times = np.where(given == NO_TIME, lookup.time_of_request(entry, clock), given)
            moments = lookup.moments(times, entry)
            lookup.reject_forgotten(keys, moments, entry, records.problems)
            parts = [opened.timelines[part.name] for part in entry.parts]
            answers = lookup.answers(parts, keys, moments)
            found = lookup.columns(answers, keys != NO_KEY, times, self._bundle.lookups.priors)
            for name, rows in lacking.items():
                source = ColumnContext(name, data, records.problems)
                records.columns[name] = _filled(
                    records.columns.get(name), found[name], rows, source
                )
        return records

    def _needed(
        self, records: Records, data: Data, wanted: set[str]
    ) -> list[tuple[Lookup, dict[str, np.ndarray]]]:
        """In order, each with the rows that lack each of its columns."""
        needed = []
        for lookup in reversed(self.plan.lookups):
            marks = [] if isinstance(lookup, Aggregation) else data.missing
            lacking = {
                name: _is_absent(records.columns.get(name), name, marks, len(records))
                for name in wanted.intersection(lookup.outputs)
            }
            if any(rows.any() or name not in records.columns for name, rows in lacking.items()):
                wanted.update(lookup.keys)
                needed.append((lookup, lacking))
        return needed[::-1]

    def _open(self) -> OpenedLookups:
        earlier = self._opened.timelines if self._opened else {}
        stored, details = self._find()
        while True:
            entries = (stored.entries.get(each.fingerprint) for each in self.plan.lookups)
            parts = [part for entry in entries if entry for part in entry.parts]
            try:
                timelines = {
                    part.name: earlier[part.name]
                    if part.name in earlier
                    else map_part(stored.url, part, self._in_place)
                    for part in parts
                }
            except DamagedError:
                tried, (stored, details) = stored, self._find()
                if stored == tried:  # or else a refresh replaced them just now
                    raise
                continue
            opened = OpenedLookups(stored, timelines)
            for lookup in self.plan.lookups:
                self._entry(opened, lookup)
            self._opened, self._seen = opened, details
            return opened

    def _find(self) -> tuple[StoredLookups, object]:
        """Looks beside the model, and then at the top of retraining's folder.

        It also returns the details that the manifest had before it was read.
        """
        if self._draft:
            return self._draft, None
        run = self._bundle.run_url
        for folder in filter(None, [run, registry_of(self._bundle.url)]):
            details = _details(folder_in(folder))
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
            f"The lookups at {opened.stored.url} lack {lacking} as the model at "
            f"{self._bundle.url} reads it. Run `xdeepfm refresh` with that model's config and "
            "tables."
        )

    def _watch(
        self, opened: OpenedLookups, lookup: Lookup, entry: Entry, times: np.ndarray, clock: int
    ) -> None:
        """A side table is as old as its last reading, and goes stale only with `data.refresh`."""
        if isinstance(lookup, Aggregation):
            period, lag = lookup.refresh, int(times.max(initial=NO_TIME)) - entry.until
        else:
            period, lag = duration(self.data.refresh or "0"), clock - entry.until
        if period and lag > STALE_PERIODS * period and not opened.has_warned:
            opened.has_warned = True
            self._warnings[STALE] = (
                f"The lookups are stale: {lookup.setting} has what was known at "
                f"{shown(entry.until)}, which is {spelt(lag)} before these rows. Run "
                f"`xdeepfm refresh` every {self.data.refresh or 'hour'}."
            )


def _details(url: str) -> object:
    return storage.details(storage.join(url, storage.MANIFEST))


def _is_absent(column: pa.Array | None, name: str, missing: list[str], rows: int) -> np.ndarray:
    """An empty list is a value."""
    absent = np.ones(rows, bool)
    if column is None or column.null_count == rows:
        return absent
    text, lists = text_and_lists(column)
    if text is not None:
        absent &= in_plain_spelling(to_text(text, name, missing), missing).index < 0
    if lists is not None:
        absent &= to_mask(lists.is_null())
    return absent


def _filled(
    given: pa.Array | None, found: pa.Array, lacking: np.ndarray, source: ColumnContext
) -> pa.Array:
    """In a type that holds both."""
    if given is None or lacking.all():
        return found
    if given.type == found.type:
        return pc.if_else(lacking, found, given)
    if is_list(given) or is_list(found):
        pairs = zip(lacking, found.to_pylist(), given.to_pylist(), strict=True)
        return from_values(
            source.name, [ours if lacks else own for lacks, ours, own in pairs], source.problems
        )
    if pa.types.is_float64(found.type) and (
        source.data.decimal == "," or source.name in source.data.aggregates
    ):
        unmarked = dataclasses.replace(source, data=dataclasses.replace(source.data, missing=[]))
        return pc.if_else(lacking, found, to_numbers(pc.if_else(lacking, None, given), unmarked))
    return pc.if_else(lacking, as_strings(found, source.name), as_strings(given, source.name))
