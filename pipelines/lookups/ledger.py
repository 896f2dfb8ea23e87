"""The ledger of the inputs that an aggregate has counted, and how it differs from the log.

An *input* is one file, or the staged rows of a table or a query for one period. It is counted
whole, and its id changes with its content. So a file that is appended to or corrected is one input
that has gone and another that is new. Rows that must not be seen yet are stored with the rest,
since a search never looks past the lookups' time.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from xdeepfm.configs.durations import DAY
from xdeepfm.configs.errors import UserError
from xdeepfm.configs.periods import start_of
from xdeepfm.configs.secrets import redact
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts.lookups import Entry, Part, map_part, write_part
from xdeepfm.pipelines.lookups.columns import LATEST, NO_TIME
from xdeepfm.pipelines.sources.raw_rows import FileSet

SAMPLE_ROWS = 32  # an input has come again if so many of its rows have
MAX_SOURCES = 16
_SAMPLE_TYPE = np.dtype([("hash", "<u8"), ("count", "<i8")])


class Input(NamedTuple):
    """A row of a ledger. Its field names are the file's columns."""

    id: int
    name: str  # the file's URL; a later state of the same file or table has the same name
    source: str  # the fingerprint of the patterns that listed it; see `source_of`
    period: str = ""  # in a log with {date}
    stamp: str = ""  # of the files that a query read, so that it need not run again
    is_withheld: bool = False  # the checks refused it, so its labels are not counted

    # What reading it has found:
    rows: int = 0  # not including the rejected ones
    unreadable: int = 0
    impossible: int = 0  # rows that were rejected for their time
    earliest: int = LATEST
    latest: int = NO_TIME
    sample: bytes = b""  # the smallest hashes of its rows, each with its number of rows

    def sampled_rows(self) -> np.ndarray:
        return np.frombuffer(self.sample, _SAMPLE_TYPE)

    def plus(self, other: "Input") -> "Input":
        """Adds what reading some more of the input has found."""
        both = np.append(self.sampled_rows(), other.sampled_rows())
        return self._replace(
            rows=self.rows + other.rows,
            unreadable=self.unreadable + other.unreadable,
            impossible=self.impossible + other.impossible,
            earliest=min(self.earliest, other.earliest),
            latest=max(self.latest, other.latest),
            sample=sample_of(both["hash"], both["count"]),
        )


Ledger = Mapping[int, Input]  # by id
_LISTED_FIELDS = Input._fields.index("rows")  # the fields before this one come from a listing
_TYPES = {int: pa.int64(), str: pa.string(), bool: pa.bool_(), bytes: pa.binary()}
_SCHEMA = pa.schema({name: _TYPES[kind] for name, kind in Input.__annotations__.items()})


def sample_of(hashes: np.ndarray, counts: np.ndarray) -> bytes:
    distinct, places = np.unique(hashes, return_inverse=True)
    totals = np.bincount(places, counts, len(distinct))
    return np.rec.fromarrays([distinct[:SAMPLE_ROWS], totals[:SAMPLE_ROWS]], _SAMPLE_TYPE).tobytes()


def source_of(patterns: Sequence[str]) -> str:
    """Fingerprints the value of `data.train` or another split, with any `{date}` left in."""
    return storage.fingerprint([redact(storage.absolute(each)) for each in patterns])


def read_ledger(url: str, entry: Entry | None) -> Ledger:
    if entry is None or entry.ledger is None:
        return {}
    name, size, checksums = entry.ledger
    return _read(url, name, size, tuple(checksums or ()))


@functools.lru_cache(4)
def _read(url: str, name: str, size: int, checksums: tuple[int, ...]) -> Ledger:
    """A file never changes, and most aggregates share one."""
    columns = map_part(url, Part(name, size, list(checksums))).to_pydict().values()
    return {row[0]: Input._make(row) for row in zip(*columns, strict=True)}


def write_ledger(url: str, ledger: Ledger) -> Part:
    rows = [each._asdict() for each in sorted(ledger.values())]
    return write_part(url, pa.RecordBatch.from_pylist(rows, _SCHEMA))


@dataclass
class LogListing:
    """The inputs that a log has now, of which nothing has been read yet."""

    inputs: dict[int, Input] = field(default_factory=dict)  # by id
    sets: list[FileSet] = field(default_factory=list)
    ids: dict[str, int] = field(default_factory=dict)  # each file's input, by its URL
    # Where the listing has looked: each source, with the start of a period if it has {date}.
    searched: set[tuple[str, int | None]] = field(default_factory=set)
    period_length: int = DAY

    def add(self, files: FileSet, source: str, period: str = "", stamp: str = "") -> None:
        """Adds the files that a search has found. One that was found before keeps its period."""
        self.searched.add(_place(source, period))
        files = replace(files, files=[each for each in files.files if each.url not in self.ids])
        self.sets.append(files)
        for file in files.files:
            name = f"{source} {period}" if files.staged else redact(file.url)
            content = [name, file.fingerprint, None if files.staged else file.size]
            number = self.ids[file.url] = int(storage.fingerprint(content), 16) >> 1
            self.inputs[number] = Input(number, name, source, period, stamp)

    def add_counted(self, known: Input) -> None:
        """Adds a query's rows that are known to be unchanged, and so have not been staged."""
        self.searched.add(_place(known.source, known.period))
        self.inputs[known.id] = known

    def has_searched_for(self, known: Input) -> bool:
        return _place(known.source, known.period) in self.searched

    def withholding(self, ids: Collection[int]) -> "LogListing":
        inputs = {key: each._replace(is_withheld=key in ids) for key, each in self.inputs.items()}
        return replace(self, inputs=inputs)

    def without_period(self, period: str) -> "LogListing":
        """Leaves a period out as if it had not been searched, so what was counted of it stays."""
        return replace(
            self,
            inputs={key: each for key, each in self.inputs.items() if each.period != period},
            sets=[files for files in self.sets if files.name != period],
            searched={place for place in self.searched if place[1] != start_of(period)},
        )

    def sets_of(self, ids: Collection[int]) -> list[FileSet]:
        """Returns the sets that have any of these inputs, with only those inputs' files."""
        chosen = (
            replace(each, files=[file for file in each.files if self.ids[file.url] in ids])
            for each in self.sets
        )
        return [each for each in chosen if each.files]


def _place(source: str, period: str) -> tuple[str, int | None]:
    return source, start_of(period) if period else None


@dataclass(frozen=True)
class Departures:
    """What has become of the counted inputs that a listing lacks. Any others stay counted."""

    replaced: set[int]  # their rows, or a correction of them, are in an input that was just read
    removed: set[int]  # they have gone from the log
    sources: list[str]  # see `StoredLookups.sources`

    @classmethod
    def of(
        cls,
        missing: Sequence[Input],
        listing: LogListing,
        read: Ledger,
        found: Counter[int],
        sources: Sequence[str] | None,
    ) -> "Departures":
        """`found` has the number of rows that were read with each hash of the inputs' samples."""
        listed = sorted({source for source, _ in listing.searched})
        sources = listed if sources is None else sources
        resent = [each for each in missing if found and _is_among(each, found)]
        moved = {each.source for each in _vanished(resent, listed) if each.source in sources}
        replaced = {each.id for each in resent}
        removed = {e.id for e in _vanished([e for e in missing if e.source in moved], listed)}
        by_name = {listing.inputs[key].name: each for key, each in read.items()}
        for known in missing:
            is_of_log, later = known.period or known.source in sources, by_name.get(known.name)
            if later is None:
                if is_of_log and listing.has_searched_for(known):
                    removed.add(known.id)
            # Outside the log itself, a file that is written over may hold the next batch of rows.
            elif is_of_log or not known.rows or 2 * later.earliest <= known.earliest + known.latest:
                replaced.add(known.id)
        sources = list(dict.fromkeys([*sources, *(listed if moved else [])]))
        return cls(replaced, removed, sources[-MAX_SOURCES:])


def _is_among(known: Input, found: Counter[int]) -> bool:
    sample = known.sampled_rows().tolist()
    return bool(sample) and all(found[key] >= rows for key, rows in sample)


def _vanished(inputs: Iterable[Input], searched: Collection[str]) -> list[Input]:
    """Returns the files of other sources that no longer exist."""

    def has_vanished(file: Input) -> bool:
        try:
            return not storage.exists(file.name)
        except UserError:  # this job need not have access to it
            return False

    files = [e for e in inputs if e.source not in searched and not e.name.startswith(e.source)]
    with ThreadPoolExecutor(32) as pool:
        return list(itertools.compress(files, pool.map(has_vanished, files)))


@dataclass(frozen=True)
class LedgerChange:
    """A ledger before and after an update."""

    old: Ledger
    new: Ledger
    added: list[Input]
    # Of the inputs that have gone: those whose rows came again in an added input, and the others.
    replaced: list[Input]
    removed: list[Input]

    @classmethod
    def of(cls, old: Ledger, listing: LogListing, read: Ledger, gone: Departures) -> "LedgerChange":
        """`read` has what was found in the new inputs."""
        new = {
            key: Input._make(listed[:_LISTED_FIELDS] + (old.get(key) or read[key])[_LISTED_FIELDS:])
            for key, listed in listing.inputs.items()
        }
        added = [each for key, each in new.items() if key not in old]
        replaced, removed = [], []
        for known in unlisted(old, listing):
            if known.id in gone.replaced:
                replaced.append(known)
            elif known.id in gone.removed:
                removed.append(known)
            else:
                new[known.id] = known
        return cls(old, new, added, replaced, removed)


def unlisted(ledger: Ledger, listing: LogListing) -> list[Input]:
    return [each for key, each in ledger.items() if key not in listing.inputs]


def counted_ids(ledger: Ledger, withholds: bool) -> set[int]:
    """Returns the inputs whose events an aggregate holds, given whether it reads a label."""
    return {key for key, each in ledger.items() if not (withholds and each.is_withheld)}


def total_rows(inputs: Iterable[Input]) -> int:
    return sum(each.rows for each in inputs)
