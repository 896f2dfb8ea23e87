"""Retraining's folder: its versions, the record of each day, and which version is current."""

import contextlib
import dataclasses
import datetime
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass

from xdeepfm.configs.errors import UserError
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts import layouts, migrations
from xdeepfm.pipelines.artifacts.checkpoint import Checkpoint, CheckpointSet
from xdeepfm.pipelines.artifacts.dataset import StoredDataset
from xdeepfm.pipelines.artifacts.manifests import ManifestFormat, read_record
from xdeepfm.pipelines.storage import DamagedError, Json, ownership
from xdeepfm.pipelines.storage.lock import Lock

log = logging.getLogger(__name__)
VERSION_FORMAT = ManifestFormat("version", 2)
DAY_FORMAT = ManifestFormat("day", 2)
POINTER_FORMAT = ManifestFormat("pointer", 1)
LAST_RUN_FORMAT = ManifestFormat("last-run", 1)
PROMOTED, REFUSED, ROLLED_BACK = "promoted", "refused", "rolled_back"
SWITCH_SECONDS = 600  # that a job waits for another to change the current version


@dataclass
class Plan:
    """What one attempt at a date trains on, and from where it starts."""

    name: str  # of its folder, and of the version that it may become
    date: str
    parent: str | None  # the version that it is judged against, and starts from if it is warm
    warm: bool
    cold_date: str  # of the last cold start
    days: dict[str, str]  # the part of each that is trained on: "all", "body" or "held"
    stamps: dict[str, str]  # of each day's files
    counted: dict[str, list[str]]  # parts of days that the vocabularies held before this run
    replaces: str | None = None  # the current version, if that is of the same date
    refitted: list[str] = dataclasses.field(default_factory=list)  # columns in a new unit
    epochs: int | None = None  # in place of `train.epochs`

    @property
    def new_days(self) -> int:
        """How many of its days no earlier version has trained on."""
        return sum(date not in self.counted for date in self.days)

    @property
    def follows(self) -> str | None:
        """The version that must still be current when this one is promoted."""
        return self.replaces or self.parent


@dataclass
class Day:
    date: str
    stamp: str
    health: Json  # what the checks measured: see docs/formats.md
    faults: list[str]  # why its data is refused
    plan: Plan | None = None
    outcome: str | None = None  # PROMOTED, REFUSED or ROLLED_BACK, once the gate has decided
    reasons: list[str] = dataclasses.field(default_factory=list)
    gate: Json | None = None  # the main figures of the gate's verdict
    source: str | None = None  # the stamp of the raw files, from which `stamp` was made
    is_new_normal: bool = False  # later days are compared with this one, and not with earlier ones


@dataclass
class LastRun:
    date: str
    outcome: str  # PROMOTED, REFUSED, "late" or "failed"
    message: str
    finished: str


@dataclass
class Version:
    plan: Plan
    step: int  # of its checkpoint
    rows_seen: int  # by it and by those that it was warm-started from
    gate: Json
    created: str


@dataclass
class Parent:
    """What a warm start takes from a version."""

    checkpoint: Checkpoint
    rows: int  # that it has been trained on
    dataset: StoredDataset


def timestamp() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")


class Registry:
    """Changes need the lock. A candidate is a version's folder that has no manifest yet."""

    def __init__(self, output: str) -> None:
        self.output = output

    def lock(self) -> Lock:
        return Lock(self.output, "retrain")

    @contextlib.contextmanager
    def switching(self) -> Iterator[Lock]:
        """For changing the current version, and removing others. It is held only for moments, and
        a rollback needs no other lock, so that one can happen during a run."""
        with contextlib.closing(Lock(self.output, "current")) as lock:
            lock.acquire_within(SWITCH_SECONDS)
            yield lock

    def folder(self, name: str) -> str:
        return storage.join(self.output, "versions", name)

    def names(self) -> list[str]:
        """Of the versions and the candidates, oldest first."""
        names = storage.names(storage.join(self.output, "versions"))
        return [name for name in names if re.fullmatch(layouts.VERSION_NAME, name)]

    def version(self, name: str) -> Version | None:
        remedy = f"Choose another version with {self._rollback_command()}, and delete that file."
        content = VERSION_FORMAT.read(self.folder(name), remedy)
        return Version(**{**content, "plan": Plan(**content["plan"])}) if content else None

    def existing_version(self, name: str) -> Version:
        version = self.version(name)
        if version is None:
            raise UserError(
                f"The current version, {self.folder(name)}, is gone. Use `xdeepfm rollback --to`."
            )
        return version

    def versions(self) -> dict[str, Version]:
        """Returns them oldest first. A damaged one does not keep the others from being used."""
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

    def remove(self, name: str) -> None:
        folder = self.folder(name)
        is_ours = layouts.RUN.is_ours(folder) or layouts.DATASET.is_ours(self.dataset_url(name))
        # A removal that was killed may have left only empty folders, with no marker.
        ownership.remove(folder, layouts.VERSION, keep=lambda path: not is_ours)
        storage.remove_empty_folder(folder)

    def checkpoint(self, version: Version) -> Checkpoint:
        folder = self.folder(version.plan.name)
        for series in CheckpointSet.all_in(folder):
            if checkpoint := Checkpoint.read(series.url(version.step)):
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

    def verdict(self, name: str) -> Json | None:
        url = storage.join(self.folder(name), "gate.json")
        return read_record(url, self.candidate_remedy(name)) if storage.exists(url) else None

    def candidate_remedy(self, name: str) -> str:
        return f"Delete the folder {self.folder(name)}, and run the date again."

    def write_verdict(self, name: str, verdict: Json) -> None:
        storage.write_json(storage.join(self.folder(name), "gate.json"), verdict)

    def current_name(self) -> str | None:
        content = self._pointer()
        return content["version"] if content else None

    def current(self) -> Version | None:
        name = self.current_name()
        return self.existing_version(name) if name else None

    def rolled_back_at(self) -> str | None:
        """If it was a rollback that chose the current version."""
        content = self._pointer()
        return migrations.upgrade_pointer(content)["rolled_back"] if content else None

    def make_current(self, name: str, is_rollback: bool = False) -> None:
        content = {"version": name, "rolled_back": timestamp() if is_rollback else None}
        POINTER_FORMAT.write(storage.join(self.output, "current"), content)

    def _pointer(self) -> Json | None:
        remedy = (
            f"Name the version to serve with {self._rollback_command()}. `xdeepfm versions` lists "
            "them."
        )
        return POINTER_FORMAT.read(storage.join(self.output, "current"), remedy)

    def _rollback_command(self) -> str:
        return f"`xdeepfm rollback {self.output} --to NAME`"

    def day_folder(self, date: str) -> str:
        return storage.join(self.output, "days", date)

    def dates(self) -> list[str]:
        """That have a folder, oldest first."""
        names = storage.names(storage.join(self.output, "days"))
        return [name for name in names if re.fullmatch(layouts.DATE, name)]

    def day(self, date: str) -> Day | None:
        content = DAY_FORMAT.read(self.day_folder(date))
        if content is None:
            return None
        plan = Plan(**content["plan"]) if content["plan"] else None
        return Day(**{**content, "plan": plan})

    def days_before(self, date: str, count: int) -> list[Day]:
        """Newest first."""
        earlier = [other for other in reversed(self.dates()) if other < date][:count]
        return [day for other in earlier if (day := self.day(other))]

    def write_day(self, day: Day) -> None:
        DAY_FORMAT.write(self.day_folder(day.date), dataclasses.asdict(day))

    def last_run(self) -> LastRun | None:
        content = LAST_RUN_FORMAT.read(storage.join(self.output, "last_run"))
        return LastRun(**content) if content else None

    def write_last_run(self, run: LastRun) -> None:
        LAST_RUN_FORMAT.write(storage.join(self.output, "last_run"), dataclasses.asdict(run))
