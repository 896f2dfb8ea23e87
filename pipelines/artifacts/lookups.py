"""Stored lookups: each side table and each aggregate as rows of a key, a time and some values.

A file is never changed. A manifest lists those in use, so replacing it switches them all at once.
"""

import contextlib
import dataclasses
import posixpath
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import pyarrow as pa

from xdeepfm.configs.errors import JobError, UserError
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts import layouts
from xdeepfm.pipelines.artifacts.manifests import ManifestFormat
from xdeepfm.pipelines.artifacts.verified import ListedFile, written_checksums
from xdeepfm.pipelines.storage import DamagedError, ownership
from xdeepfm.pipelines.storage.lock import Lock

FORMAT = ManifestFormat("lookups", 2)
WAIT_SECONDS = 1800  # for another job that is changing them
_REBUILD = "`xdeepfm refresh CONFIG --rebuild` makes the lookups again."
_PREPROCESS = "Delete it, and run `xdeepfm preprocess` again."
_CHECK = "Run the date again from `--stage check`."


class Part(NamedTuple):
    """One of a lookup's files."""

    name: str
    size: int
    checksums: list[int] | None  # see verified.py


class IdRule(NamedTuple):
    """Says how a lookup's ids were read when it began, and so how they must always be."""

    exact: Sequence[str] = ()  # the columns whose ids are taken as they are written
    legacy: bool = False  # see `Feature.legacy`


class Snapshot(NamedTuple):
    """One state of a side table that has no `as_of`."""

    seen: int  # it holds from this time on. The first also holds for all earlier times
    stamp: str  # of the table's files or rows


@dataclass
class Watermark:
    """How far a log has been counted. Times are microseconds since 1970."""

    time: int  # of the newest row
    # How many rows of each content have that very time, since more may follow. None if too many.
    ties: dict[str, int] | None


@dataclass
class Entry:
    """One lookup's files. There is a power of two of them, each with an equal range of keys."""

    name: str  # for messages
    parts: list[Part]
    until: int  # it has what happened before this time
    since: int | None = None  # it has forgotten what a row before this time would need
    ids: IdRule = field(default_factory=IdRule)
    # Of a side table:
    columns: list[str] = field(default_factory=list)  # those that are stored
    offered: list[str] = field(default_factory=list)  # all that it could add
    dropped: list[str] = field(default_factory=list)  # stored, though it no longer has them
    stamp: str = ""  # of its source
    address: str = ""  # a fingerprint of its URLs
    is_marked: bool = False  # a file such as _SUCCESS said that it was finished
    snapshots: list[Snapshot] = field(default_factory=list)  # oldest first
    # Of an aggregate:
    watermark: Watermark | None = None
    refreshed: Watermark | None = None  # as the last `refresh` left it
    days: list[str] = field(default_factory=list)  # that retraining has counted

    def size(self) -> int:
        return sum(part.size for part in self.parts)

    def lacks(self, columns: Iterable[str]) -> list[str]:
        """Returns those of a side table's columns that are not stored."""
        return [name for name in columns if name not in self.columns and name not in self.dropped]


@dataclass
class StoredLookups:
    url: str
    entries: dict[str, Entry] = field(default_factory=dict)  # by the lookup's fingerprint
    generation: int = 0  # rises with each switch
    dataset: str | None = None  # the fingerprint of the one that they began with
    # Fingerprints of the log's files that are wholly counted, and of the aggregates that did so.
    files_read: list[str] = field(default_factory=list)
    read_by: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, url: str, draft: bool = False) -> "StoredLookups | None":
        """The draft is retraining's own: it has a day that serving may not have yet."""
        remedy = _CHECK if draft else _PREPROCESS if _is_of_a_dataset(url) else _REBUILD
        content = FORMAT.read(_manifest_folder(url, draft), remedy)
        if content is None:
            return None
        for fingerprint, entry in content["entries"].items():
            entry["parts"] = list(map(Part._make, entry["parts"]))
            entry["ids"] = IdRule(tuple(entry["ids"][0]), entry["ids"][1])
            entry["snapshots"] = list(map(Snapshot._make, entry.get("snapshots", [])))
            for mark in ("watermark", "refreshed"):
                entry[mark] = entry[mark] and Watermark(**entry[mark])
            content["entries"][fingerprint] = Entry(**entry)
        return cls(url, **content)

    def publish(self, draft: bool = False, keep: Iterable[str] = ()) -> None:
        """Switches to these entries, and then removes the files that no manifest lists."""
        self.generation += 1
        content = dataclasses.asdict(self)
        del content["url"]
        FORMAT.write(_manifest_folder(self.url, draft), content)
        _remove_unlisted(self.url, keep)

    def parts(self) -> list[Part]:
        return [part for entry in self.entries.values() for part in entry.parts]

    @contextlib.contextmanager
    def installed(self, url: str) -> Iterator[tuple["StoredLookups", "StoredLookups"]]:
        """Puts a dataset's lookups in a run's folder, unless those there began with them.

        Others that are there stay until the block, which replaces their model, has ended. It
        yields the lookups that are served before the block, and those that will be after it.
        """
        with changing(url) as (there, lock):
            if there.dataset == self.dataset and self.entries.keys() <= there.entries.keys():
                yield there, there
                return
            self.copy_files(url)
            lock.check()
            both = dataclasses.replace(there, entries=self.entries | there.entries)
            both.publish(keep=[part.name for part in self.parts()])
            installed = dataclasses.replace(self, url=url, generation=both.generation)
            try:
                yield there, installed
            except UserError:
                lock.check()
                dataclasses.replace(there, generation=both.generation).publish()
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
    """Of a run, a registry or a dataset's build."""
    return storage.absolute(storage.join(output, layouts.LOOKUPS_NAME))


@contextlib.contextmanager
def changing(url: str, rebuild: bool = False) -> Iterator[tuple[StoredLookups, Lock]]:
    """Yields the lookups as they stand, which no other job can change until the block ends.

    To a `rebuild`, a damaged manifest is as good as none. A block that is refused leaves no files.
    """
    layouts.LOOKUPS.take(url)
    with contextlib.closing(Lock(url, "lookups")) as lock:
        lock.acquire_within(WAIT_SECONDS)
        stored = None
        with contextlib.suppress(*[DamagedError] if rebuild else []):
            stored = StoredLookups.read(url)
        try:
            yield stored or StoredLookups(url), lock
        except UserError as error:
            if not isinstance(error, JobError):
                with contextlib.suppress(UserError):  # it must not hide the cause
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
    remedy = _PREPROCESS if _is_of_a_dataset(url) else _REBUILD
    return ListedFile(_parts_url(url, part.name), part.size, part.checksums, remedy)


def map_part(url: str, part: Part, in_place: bool = True) -> pa.RecordBatch:
    """Returns a file's rows, verified and memory-mapped. They outlive the file's removal."""
    file = listed_part(url, part)
    content = pa.py_buffer(file.mapped(in_place))
    try:
        return pa.ipc.open_file(content).get_batch(0)
    except (OSError, pa.ArrowInvalid):  # a file with no checksums gets this far
        raise file.damaged("it is not an Arrow file") from None


def _remove_unlisted(url: str, keep: Iterable[str] = ()) -> None:
    manifests = [StoredLookups.read(url)]
    with contextlib.suppress(DamagedError):  # the next check writes the draft again
        manifests.append(StoredLookups.read(url, draft=True))
    in_use = {*keep, *(part.name for each in manifests if each for part in each.parts())}
    ownership.remove(_parts_url(url), layouts.LOOKUP_PARTS, keep=in_use.__contains__)


def _is_of_a_dataset(url: str) -> bool:
    return bool(re.fullmatch(layouts.BUILD_NAME, posixpath.basename(posixpath.dirname(url))))


def _manifest_folder(url: str, draft: bool) -> str:
    return storage.join(url, "draft") if draft else url


def _parts_url(url: str, *name: str) -> str:
    return storage.join(url, "parts", *name)
