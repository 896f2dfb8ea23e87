"""The registry, which is retraining's folder: its versions, its days and the current version."""

import contextlib
import dataclasses
import datetime
import logging
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.periods import HOUR, start_of
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts import owned
from xdeepfm.pipelines.artifacts.checkpoint import Checkpoint, CheckpointSet
from xdeepfm.pipelines.artifacts.dataset import StoredDataset
from xdeepfm.pipelines.artifacts.dataset_files import open_parquet
from xdeepfm.pipelines.artifacts.ledger import Input, Ledger
from xdeepfm.pipelines.artifacts.manifests import ManifestFormat, read_record
from xdeepfm.pipelines.artifacts.results import DayHealth, GateMetrics, Verdict
from xdeepfm.pipelines.storage import DamagedError, Json, ownership
from xdeepfm.pipelines.storage.lock import Lock

log = logging.getLogger(__name__)
VERSION_FORMAT = ManifestFormat("version", 3)
DAY_FORMAT = ManifestFormat("day", 3, stored_keys={"fingerprint": "stamp"})
POINTER_FORMAT = ManifestFormat("pointer", 1)
LAST_RUN_FORMAT = ManifestFormat("last-run", 1)
PROMOTED, REFUSED, ROLLED_BACK = "promoted", "refused", "rolled_back"
DEFERRED = (
    "deferred"  # the period has too few rows to judge a candidate, so a later run learns them
)
REPLACED = "replaced"  # only in a period's history: its rows changed after it had been promoted
_UNDONE = (ROLLED_BACK, PROMOTED)  # a version that comes back is promoted a second time
MAX_EVENTS = 20  # in a period's history, which keeps its first event and the latest ones
SWITCH_SECONDS = 600  # how long a job waits for another to finish changing the current version
SKETCH_SIZE = 8192
_SKETCH_SCHEMA = pa.schema({"column": pa.string(), "hash": pa.uint64(), "count": pa.int64()})


@dataclass
class Plan:
    """What one attempt at a date trains on, and which version it starts from."""

    name: str  # of the candidate's folder, and of the version that the candidate may become
    date: str
    parent: str | None  # the version to judge the candidate against, and to start from if `warm`
    warm: bool
    cold_date: str  # the date of the latest cold start
    inputs: list[Input]  # oldest first, so the date's own rows are last
    # What has been learned once the inputs have. A period's record drops it when it is decided.
    ledger: Ledger = field(default_factory=Ledger, compare=False)
    replaces: str | None = None  # the current version, if it has the same date
    refitted: list[str] = field(default_factory=list)  # columns whose unit has changed
    epochs: int | None = None  # overrides `train.epochs`
    replay_since: str = ""  # the first period after the latest lasting change
    withdrawn: list[str] = field(default_factory=list)  # learned periods that were replaced since

    @classmethod
    def from_stored(cls, content: Json) -> "Plan":
        inputs = [Input(**each) for each in content["inputs"]]
        return cls(**{**content, "inputs": inputs, "ledger": Ledger.from_stored(content["ledger"])})

    @property
    def own_input(self) -> Input:
        """The rows of the plan's own date, some of which are held out."""
        return self.inputs[-1]

    @property
    def hours(self) -> int:
        return self.own_input.hours

    @property
    def end(self) -> int:
        """The time at which the plan's period ends, in microseconds since 1970."""
        return start_of(self.date) + self.hours * HOUR

    @property
    def days(self) -> dict[str, str]:
        """The part of each period that is trained on, or "late" if only its late rows are."""
        parts: dict[str, str] = {}
        for each in self.inputs:
            parts.setdefault(each.period, "late" if each.is_late and each.is_new else each.part)
        return parts

    @property
    def new_days(self) -> float:
        """The length in days of the periods of which no ancestor has learned anything."""
        return sum(each.hours for each in self.inputs if each.is_new and not each.is_late) / 24

    @property
    def new_rows(self) -> int:
        """Estimates the number of training rows that no ancestor has learned."""
        return sum(each.rows - each.repeated_rows for each in self.inputs)

    @property
    def new_share(self) -> float:
        """Estimates the share of the inputs' training rows that no ancestor has learned."""
        rows = sum(each.rows for each in self.inputs)
        return self.new_rows / rows if rows else 1.0

    @property
    def follows(self) -> str | None:
        """The version that must still be current when this one is promoted."""
        return self.replaces or self.parent


@dataclass
class Event:
    """Something that happened to a period."""

    outcome: str  # PROMOTED, REFUSED, DEFERRED, ROLLED_BACK or REPLACED
    time: str  # a timestamp, or "" if it is not known
    version: str | None = None  # the name of the candidate, if there was one
    fingerprint: str = ""  # of the period's rows at that time
    reasons: list[str] = field(default_factory=list)
    refused_by: str | None = None  # "check" or "gate"
    gate: GateMetrics | None = None


@dataclass
class LateRows:
    """Rows that arrived after their period was learned, and how they checked out."""

    fingerprint: str  # the name of their listing
    rows: int
    faults: list[str]


@dataclass
class Day:
    """The record of one date: how its data checked out, and what became of its candidate."""

    date: str
    fingerprint: str  # of the day's files, or of its staged rows
    health: DayHealth
    faults: list[str]  # why the day's data is refused
    plan: Plan | None = None
    outcome: str | None = None  # PROMOTED, REFUSED, DEFERRED or ROLLED_BACK, once it is decided
    reasons: list[str] = field(default_factory=list)  # for that outcome
    gate: GateMetrics | None = None
    source: str | None = None  # the fingerprint of the raw files that the day's rows came from
    is_new_normal: bool = False  # later days are compared with this one, and not with earlier ones
    hours: int = 24  # the period's length
    history: list[Event] = field(default_factory=list)  # oldest first
    late: list[LateRows] = field(default_factory=list)
    left_out: str = ""  # why some of its rows are not learned, unless `faults` or `outcome` says
    learned_rows: int = 0  # filled in when the period leaves the ledger

    @property
    def promotion(self) -> Event | None:
        """The event of the period's latest promotion, or of its rollback if that came later."""
        events = (each for each in self.history[::-1] if each.outcome in (PROMOTED, ROLLED_BACK))
        return next(events, None)

    def add_event(self, event: Event) -> None:
        """Adds to the history, unless the event has happened since the latest promotion."""
        for earlier in self.history[::-1]:
            if _identity(earlier) == _identity(event):
                return
            if earlier.outcome == PROMOTED or (earlier.outcome, event.outcome) == _UNDONE:
                break
        history = [*self.history, event]
        self.history = [history[0], *history[1:][1 - MAX_EVENTS :]]

    def note_outcome(self) -> None:
        """Adds the record's present outcome to its history, if it is new."""
        name = self.plan.name if self.plan else None
        event = Event(self.outcome or REFUSED, timestamp(), name, self.fingerprint, self.reasons)
        if self.faults:
            event = Event(REFUSED, event.time, None, self.fingerprint, self.faults, "check")
        elif self.outcome and self.plan:
            event.fingerprint, event.gate = self.plan.own_input.fingerprint, self.gate
            event.refused_by = "gate" if self.outcome == REFUSED else None
        if self.faults or self.outcome:
            self.add_event(event)


def _identity(event: Event) -> tuple[str, str | None, str]:
    return event.outcome, event.version, event.fingerprint


@dataclass
class LastRetraining:
    """How the latest `xdeepfm retrain` ended."""

    date: str
    outcome: str  # PROMOTED, REFUSED, DEFERRED, "late" or "failed"
    message: str
    finished: str  # a timestamp


@dataclass
class Version:
    plan: Plan
    step: int  # of the version's checkpoint
    rows_seen: int  # including by the versions that this one was warm-started from
    gate: Verdict
    created: str  # a timestamp


@dataclass
class Pointer:
    """Names the current version."""

    version: str
    rolled_back: str | None = None  # a timestamp, if a rollback chose that version


@dataclass
class Parent:
    """What a warm start takes from an earlier model."""

    checkpoint: Checkpoint
    rows: int  # how many the earlier model has been trained on
    dataset: StoredDataset


def timestamp() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")


class Registry:
    """Reads and writes a retraining folder. Hold `lock()` to change it.

    A *candidate* is a folder under `versions/` that has no manifest yet. The folder of a pruned
    version also has none, and stays for as long as other versions inherit files from it.
    """

    def __init__(self, output: str) -> None:
        self.output = output

    def lock(self) -> Lock:
        return Lock(self.output, "retrain")

    @contextlib.contextmanager
    def switching(self) -> Iterator[Lock]:
        """Takes the lock for changing the current version or for removing versions.

        This lock is held only briefly. A rollback needs no other, so it can happen during
        retraining.
        """
        with contextlib.closing(Lock(self.output, "current")) as lock:
            lock.acquire_within(SWITCH_SECONDS)
            yield lock

    def folder(self, name: str) -> str:
        return storage.join(self.output, "versions", name)

    def names(self) -> list[str]:
        """Returns the names of the versions and the candidates, oldest first."""
        names = storage.names(storage.join(self.output, "versions"))
        return [name for name in names if re.fullmatch(owned.VERSION_NAME, name)]

    def version(self, name: str) -> Version | None:
        remedy = f"Choose another version with {self._rollback_command()}, and delete that file."
        content = VERSION_FORMAT.read(self.folder(name), remedy)
        if not content:
            return None
        return Version(**{**content, "plan": Plan.from_stored(content["plan"])})

    def existing_version(self, name: str) -> Version:
        version = self.version(name)
        if version is None:
            raise UserError(
                f"The current version, {self.folder(name)}, is gone. Use `xdeepfm rollback --to`."
            )
        return version

    def versions(self) -> dict[str, Version]:
        """Returns the versions by name, oldest first. A damaged one is skipped with a warning."""
        found: list[Version] = []
        for name in self.names():
            try:
                found += filter(None, [self.version(name)])
            except DamagedError as error:
                log.warning("%s", error)
        in_order = sorted(found, key=lambda version: (version.plan.date, version.created))
        return {version.plan.name: version for version in in_order}

    def write_version(self, version: Version) -> None:
        VERSION_FORMAT.write(self.folder(version.plan.name), dataclasses.asdict(version))

    def remove(self, name: str, keep: Collection[str] = ()) -> None:
        """Removes a version or a candidate, except the paths in `keep`, which others inherit."""
        folder = self.folder(name)
        is_ours = owned.RUN.is_ours(folder) or owned.DATASET.is_ours(self.dataset_url(name))
        # A removal that was killed may have left only empty folders, with no marker.
        ownership.remove(folder, owned.VERSION, keep=lambda path: not is_ours or path in keep)
        storage.remove_empty_folder(folder)

    def checkpoint(self, version: Version) -> Checkpoint:
        folder = self.folder(version.plan.name)
        for checkpoint_set in CheckpointSet.all_in(folder):
            if checkpoint := Checkpoint.read(checkpoint_set.url(version.step)):
                return checkpoint
        raise DamagedError(
            f"The checkpoint of {folder} is damaged or gone. Roll back, or add --rebuild."
        )

    def dataset(self, name: str) -> StoredDataset:
        dataset = StoredDataset.read(self.dataset_url(name))
        if dataset is None:
            raise DamagedError(
                f"{self.dataset_url(name)} is gone, and the vocabularies with it. Roll back, or "
                "add --rebuild."
            )
        return dataset

    def dataset_url(self, name: str) -> str:
        return storage.join(self.folder(name), "dataset")

    def verdict(self, name: str) -> Verdict | None:
        url = storage.join(self.folder(name), "gate.json")
        return read_record(url, self.candidate_remedy(name)) if storage.exists(url) else None

    def candidate_remedy(self, name: str) -> str:
        return f"Delete the folder {self.folder(name)}, and run the date again."

    def write_verdict(self, name: str, verdict: Verdict) -> None:
        storage.write_json(storage.join(self.folder(name), "gate.json"), verdict)

    def current_name(self) -> str | None:
        pointer = self._pointer()
        return pointer.version if pointer else None

    def current(self) -> Version | None:
        name = self.current_name()
        return self.existing_version(name) if name else None

    def rolled_back_at(self) -> str | None:
        """Returns the time of the rollback that chose the current version, if one did."""
        pointer = self._pointer()
        return pointer.rolled_back if pointer else None

    def make_current(self, name: str, is_rollback: bool = False) -> None:
        pointer = Pointer(name, timestamp() if is_rollback else None)
        POINTER_FORMAT.write(storage.join(self.output, "current"), dataclasses.asdict(pointer))

    def _pointer(self) -> Pointer | None:
        remedy = (
            f"Name the version to serve with {self._rollback_command()}. `xdeepfm versions` lists "
            "them."
        )
        content = POINTER_FORMAT.read(storage.join(self.output, "current"), remedy)
        return Pointer(content["version"], content.get("rolled_back")) if content else None

    def _rollback_command(self) -> str:
        return f"`xdeepfm rollback {self.output} --to NAME`"

    def day_folder(self, date: str) -> str:
        return storage.join(self.output, "days", date)

    def dates(self) -> list[str]:
        """Returns the dates that have a folder, oldest first."""
        names = storage.names(storage.join(self.output, "days"))
        return [name for name in names if re.fullmatch(owned.DATE, name)]

    def day(self, date: str) -> Day | None:
        content = DAY_FORMAT.read(self.day_folder(date))
        if content is None:
            return None
        plan = Plan.from_stored(content["plan"]) if content["plan"] else None
        history = [Event(**event) for event in content["history"]]
        late = [LateRows(**rows) for rows in content["late"]]
        return Day(**{**content, "plan": plan, "history": history, "late": late})

    def write_day(self, day: Day) -> None:
        """Stores a period's record, after adding any new outcome to its history."""
        day.note_outcome()
        if day.plan and day.outcome:  # many records are read at once, and a ledger is long
            day = dataclasses.replace(day, plan=dataclasses.replace(day.plan, ledger=Ledger()))
        DAY_FORMAT.write(self.day_folder(day.date), dataclasses.asdict(day))

    def listings_folder(self, period: str) -> str:
        return storage.absolute(storage.join(self.day_folder(period), "listings"))

    def last_run(self) -> LastRetraining | None:
        content = LAST_RUN_FORMAT.read(storage.join(self.output, "last_run"))
        return LastRetraining(**content) if content else None

    def write_last_run(self, run: LastRetraining) -> None:
        LAST_RUN_FORMAT.write(storage.join(self.output, "last_run"), dataclasses.asdict(run))


# The values of each column on one day, which later days are compared with


@dataclass
class ValueSketch:
    """A bottom-k sketch: the counts of the values that have the `SKETCH_SIZE` smallest hashes.

    Two days' sketches therefore cover the same values. The values themselves are not stored.
    """

    hashes: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint64))  # sorted, distinct
    counts: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))

    def __len__(self) -> int:
        return len(self.hashes)

    @property
    def limit(self) -> np.uint64:
        """The hash up to which the sketch has every value of its day."""
        return self.hashes[-1] if len(self) == SKETCH_SIZE else np.uint64(np.iinfo(np.uint64).max)

    def add(self, hashes: np.ndarray, counts: np.ndarray) -> None:
        kept = (hashes <= self.limit) & (counts > 0)
        distinct, places = np.unique(np.append(self.hashes, hashes[kept]), return_inverse=True)
        totals = np.bincount(places, np.append(self.counts, counts[kept]), len(distinct))
        self.hashes, self.counts = distinct[:SKETCH_SIZE], totals[:SKETCH_SIZE].astype(np.int64)

    def share_in(self, other: "ValueSketch") -> float:
        """Returns the share of this sketch's cells whose value also occurs in the other."""
        own, _ = self._common_shares(other)
        return float(own.sum())

    def overlap(self, other: "ValueSketch") -> float:
        """Returns 1 minus the total variation distance between the two distributions of values."""
        return float(np.minimum(*self._common_shares(other)).sum())

    def _common_shares(self, other: "ValueSketch") -> tuple[np.ndarray, np.ndarray]:
        _, here, there = np.intersect1d(self.hashes, other.hashes, True, return_indices=True)
        limit = min(self.limit, other.limit)
        return self.counts[here] / self._cells(limit), other.counts[there] / other._cells(limit)

    def _cells(self, limit: np.uint64) -> int:
        return max(1, int(self.counts[self.hashes <= limit].sum()))


def write_sketches(day_folder: str, sketches: Mapping[str, ValueSketch]) -> None:
    parts = [
        pa.record_batch([pa.repeat(name, len(each)), each.hashes, each.counts], _SKETCH_SCHEMA)
        for name, each in sketches.items()
    ]
    with storage.create(storage.join(day_folder, "samples.parquet")) as file:
        pq.write_table(pa.Table.from_batches(parts, _SKETCH_SCHEMA), file, write_page_checksum=True)


def read_sketches(day_folder: str) -> dict[str, ValueSketch]:
    """Returns a day's sketches by column. Only recent days keep any."""
    url = storage.join(day_folder, "samples.parquet")
    if not storage.exists(url):
        return {}
    with open_parquet(url, "Delete it, and run the date again without that day's values.") as file:
        table = file.read()
    sketches = {}
    for name in table["column"].unique().to_pylist():
        rows = table.filter(pc.equal(table["column"], name))
        sketches[name] = ValueSketch(rows["hash"].to_numpy(), rows["count"].to_numpy())
    return sketches
