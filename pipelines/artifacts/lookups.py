"""The stored form of joins and aggregates: Arrow files of keys, times and values, and a manifest.

A file is never changed. The manifest lists the files in use, so replacing it switches all the
lookups at once. The field names of these records are the manifest's keys. Times are microseconds
since 1970.
"""

import contextlib
import dataclasses
import posixpath
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import pyarrow as pa

from xdeepfm.configs.errors import JobError, UserError
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts import owned
from xdeepfm.pipelines.artifacts.manifests import ManifestFormat
from xdeepfm.pipelines.artifacts.verified import ListedFile, written_checksums
from xdeepfm.pipelines.storage import DamagedError, ownership
from xdeepfm.pipelines.storage.lock import Lock

FORMAT = ManifestFormat("lookups", 2)
WAIT_SECONDS = 1800  # how long to wait for another job to release the lock
_REBUILD_REMEDY = "`xdeepfm refresh CONFIG --rebuild` makes the lookups again."
_DATASET_REMEDY = "Delete it, and run `xdeepfm preprocess` again."
_DRAFT_REMEDY = "Run the date again from `--stage check`."


class Part(NamedTuple):
    """One of a lookup's files."""

    name: str
    size: int
    checksums: list[int] | None  # see verified.py


class IdRule(NamedTuple):
    """How a lookup reads its id columns. This is fixed when the lookup is first stored."""

    exact: Sequence[str] = ()  # the columns whose ids are taken exactly as they are written
    legacy: bool = False  # see `Feature.legacy`


class Snapshot(NamedTuple):
    """One state of a side table that has no `as_of`."""

    seen: int  # the time from which it applies. The first also applies to all earlier times
    stamp: str  # the fingerprint of the table's files or rows


class Segment(NamedTuple):
    """The events of an aggregate in one span of time, which no other segment overlaps."""

    start: int  # the time of its first event
    end: int  # all its events are before this time
    parts: list[Part]  # a power of two of files, each with an equal range of keys


class PeriodCounts(NamedTuple):
    """What the aggregates have made of the rows in one period's files."""

    arrived: int = 0
    late: int = 0  # they were older than the lookups' time when they arrived
    counted: int = 0
    impossible: int = 0  # they were rejected for their time
    withheld: int = 0  # the checks refused them, so their labels are not counted


@dataclass(frozen=True)
class Entry:
    """One stored join or aggregate."""

    name: str  # its config key, for messages
    parts: list[Part]  # of a join: a power of two of files, each with an equal range of keys
    until: int  # it covers what happened before this time
    since: int | None = None  # the events that rows before this time would need have been dropped
    ids: IdRule = field(default_factory=IdRule)

    # For a join:
    columns: list[str] = field(default_factory=list)  # the columns that are stored
    offered: list[str] = field(default_factory=list)  # every column that the join could add
    dropped: list[str] = field(default_factory=list)  # stored columns that the table has since lost
    stamp: str = ""  # the fingerprint of the table and of the options that it was read with
    address: str = ""  # the fingerprint of the table's URLs
    is_marked: bool = False  # whether the table had a marker file, such as _SUCCESS
    snapshots: list[Snapshot] = field(default_factory=list)  # oldest first

    # For an aggregate:
    segments: list[Segment] = field(default_factory=list)  # oldest first
    ledger: Part | None = None  # the file that lists the inputs which it has counted
    settled: int | None = None  # events before this time no longer change with their inputs
    first_row: int | None = None  # the time of the oldest row that it has ever counted
    withholds: bool = False  # it has left out the inputs that the checks refused
    watermark: storage.Json | None = None  # how far format 1 had counted; see lookups/migration.py

    def timeline_parts(self) -> list[Part]:
        """Returns the files that scoring searches."""
        return [*self.parts, *(part for segment in self.segments for part in segment.parts)]

    def size(self) -> int:
        return sum(part.size for part in self.timeline_parts())

    def lacks(self, columns: Iterable[str]) -> list[str]:
        """Returns the given columns of a side table that are not stored."""
        return [name for name in columns if name not in self.columns and name not in self.dropped]


@dataclass(frozen=True)
class StoredLookups:
    """The manifest of a folder of lookups. An update returns a new one, which is then published."""

    url: str
    entries: dict[str, Entry] = field(default_factory=dict)  # by the lookup's fingerprint
    generation: int = 0  # rises by one with each `publish`
    dataset: str | None = None  # the fingerprint of the dataset that they were first built with
    # Fingerprints of the patterns that name the log itself. Files under any other only add to it.
    sources: list[str] | None = None
    # The columns by which a row is recognised in a file that has been moved or copied.
    row_columns: list[str] | None = None
    # By input, hashes of the rows that were ahead of the clock. They stay rejected once it passes.
    early_rows: dict[str, list[int]] = field(default_factory=dict)
    periods: dict[str, PeriodCounts] = field(default_factory=dict)  # the recent ones of a dated log

    @classmethod
    def read(cls, url: str, draft: bool = False) -> "StoredLookups | None":
        """Reads the manifest, or returns None if there is none.

        The draft is retraining's manifest, which may include a day that has not been accepted yet.
        """
        content = FORMAT.read(
            _manifest_folder(url, draft), _DRAFT_REMEDY if draft else _remedy(url)
        )
        if content is None:
            return None
        for fingerprint, entry in content["entries"].items():
            entry["parts"] = list(map(Part._make, entry["parts"]))
            entry["ids"] = IdRule(tuple(entry["ids"][0]), entry["ids"][1])
            entry["snapshots"] = list(map(Snapshot._make, entry.get("snapshots", [])))
            entry["segments"] = [
                Segment(start, end, list(map(Part._make, parts)))
                for start, end, parts in entry.get("segments", [])
            ]
            entry["ledger"] = Part._make(entry["ledger"]) if entry.get("ledger") else None
            content["entries"][fingerprint] = Entry(**entry)
        periods = {name: PeriodCounts(*each) for name, each in content.pop("periods", {}).items()}
        return cls(url, **content, periods=periods)

    def publish(self, draft: bool = False, keep: Iterable[str] = ()) -> "StoredLookups":
        """Writes the manifest, and removes the files that neither a manifest nor `keep` lists.

        Returns the lookups with their new generation.
        """
        published = dataclasses.replace(self, generation=self.generation + 1)
        content = dataclasses.asdict(published)
        del content["url"]
        FORMAT.write(_manifest_folder(self.url, draft), content)
        _remove_unlisted(self.url, keep)
        return published

    def with_entries(self, entries: Mapping[str, Entry]) -> "StoredLookups":
        """Returns a copy in which these entries are added, or replace those with the same keys."""
        return dataclasses.replace(self, entries={**self.entries, **entries})

    def parts(self) -> list[Part]:
        """Returns all the files in use. Aggregates with the same history share a ledger."""
        entries = self.entries.values()
        ledgers = {entry.ledger.name: entry.ledger for entry in entries if entry.ledger}
        return [*(part for entry in entries for part in entry.timeline_parts()), *ledgers.values()]

    def size(self) -> int:
        return sum(part.size for part in self.parts())

    @contextlib.contextmanager
    def installed(self, url: str) -> Iterator[tuple["StoredLookups", "StoredLookups"]]:
        """Copies a dataset's lookups to a run's folder, unless those there descend from them.

        Yields the lookups that are served now, and those that will be served afterwards. The old
        ones stay until the block, which replaces their model, has ended.
        """
        with locked(url) as (served, lock):
            if served.dataset == self.dataset and self.entries.keys() <= served.entries.keys():
                yield served, served
                return
            self.copy_files(url)
            lock.check()
            both = dataclasses.replace(served, entries=self.entries | served.entries)
            both = both.publish(keep=[part.name for part in self.parts()])
            installed = dataclasses.replace(self, url=url, generation=both.generation)
            try:
                yield served, installed
            except UserError:
                lock.check()
                dataclasses.replace(served, generation=both.generation).publish()
                raise
            installed.publish()

    def copy_files(self, url: str) -> None:
        for part in self.parts():
            file = listed_part(self.url, part)
            file.verify()
            with (
                storage.open_file(file.url) as original,
                storage.create(_parts_url(url, part.name)) as copy,
            ):
                shutil.copyfileobj(original, copy)


def folder_in(output: str) -> str:
    """Returns the folder of lookups within a run, a registry or a dataset's build."""
    return storage.absolute(storage.join(output, owned.LOOKUPS_NAME))


def counted_rows(output: str) -> tuple[dict[str, PeriodCounts], int | None]:
    """Returns what an output's aggregates have counted by period, and the newest one's time."""
    stored = StoredLookups.read(folder_in(output)) or StoredLookups("")
    times = [entry.until for entry in stored.entries.values() if not entry.stamp]
    return stored.periods, max(times, default=None)


@contextlib.contextmanager
def locked(url: str, rebuild: bool = False) -> Iterator[tuple[StoredLookups, Lock]]:
    """Locks a folder of lookups against other jobs, and yields its manifest and the lock.

    With `rebuild`, a damaged manifest counts as none. If the block raises a UserError, the files
    that it wrote are removed.
    """
    owned.LOOKUPS.take(url)
    with contextlib.closing(Lock(url, "lookups")) as lock:
        lock.acquire_within(WAIT_SECONDS)
        stored = None
        with contextlib.suppress(*[DamagedError] if rebuild else []):
            stored = StoredLookups.read(url)
        try:
            yield stored or StoredLookups(url), lock
        except UserError as error:
            if not isinstance(error, JobError):
                with contextlib.suppress(UserError):  # a failure here must not hide the cause
                    lock.check()
                    _remove_unlisted(url)
            raise


def write_part(url: str, rows: pa.RecordBatch) -> Part:
    name = f"{uuid.uuid4().hex}.arrow"
    with storage.create(_parts_url(url, name)) as file:
        with pa.ipc.new_file(file, rows.schema) as writer:
            writer.write_batch(rows)
        return Part(name, file.tell(), written_checksums(file))


def listed_part(url: str, part: Part) -> ListedFile:
    return ListedFile(_parts_url(url, part.name), part.size, part.checksums, _remedy(url))


def map_part(url: str, part: Part, in_place: bool = True) -> pa.RecordBatch:
    """Returns a file's rows, verified and memory-mapped. They outlive the file's removal."""
    file = listed_part(url, part)
    content = pa.py_buffer(file.mapped(in_place))
    try:
        return pa.ipc.open_file(content).get_batch(0)
    except (OSError, pa.ArrowInvalid):  # only a file without checksums gets this far
        raise file.damaged("it is not an Arrow file") from None


def _remove_unlisted(url: str, keep: Iterable[str] = ()) -> None:
    manifests = [StoredLookups.read(url)]
    with contextlib.suppress(DamagedError):  # the next check writes the draft again
        manifests.append(StoredLookups.read(url, draft=True))
    in_use = {*keep, *(part.name for each in manifests if each for part in each.parts())}
    ownership.remove(_parts_url(url), owned.LOOKUP_PARTS, keep=in_use.__contains__)


def _remedy(url: str) -> str:
    """Returns the advice for damaged lookups, which depends on whether they are a dataset's."""
    is_in_dataset = re.fullmatch(owned.BUILD_NAME, posixpath.basename(posixpath.dirname(url)))
    return _DATASET_REMEDY if is_in_dataset else _REBUILD_REMEDY


def _manifest_folder(url: str, draft: bool) -> str:
    return storage.join(url, "draft") if draft else url


def _parts_url(url: str, *name: str) -> str:
    return storage.join(url, "parts", *name)
