"""The bundle: everything that scoring raw rows needs, as a JSON manifest and safetensors files.

A whole bundle has its tables and its vocabulary in a file each. A retraining version's may instead
be *chained*: it inherits those files, and has one file of changes. See chains.py and overlay.py.
"""

import contextlib
import dataclasses
import io
import logging
import posixpath
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import IO, TypedDict

import numpy as np

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Config
from xdeepfm.configs.stored import stored_config
from xdeepfm.configs.syntax import Tree
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts import chains, owned, verified
from xdeepfm.pipelines.artifacts.arrays import BlockedArray, arrays_in, dump_arrays, write_arrays
from xdeepfm.pipelines.artifacts.dataset import FieldInfo, LookupInfo, TaskInfo, read_shared_infos
from xdeepfm.pipelines.artifacts.manifests import ManifestFormat
from xdeepfm.pipelines.artifacts.overlay import (
    Arrays,
    BundleArrays,
    TableRows,
    VocabularyIndex,
    merge,
)
from xdeepfm.pipelines.artifacts.positions import PositionInfo
from xdeepfm.pipelines.artifacts.run import RunFolder
from xdeepfm.pipelines.artifacts.verified import ListedFile
from xdeepfm.pipelines.artifacts.versions import Registry
from xdeepfm.pipelines.storage import MANIFEST, DamagedError, Json, ownership

log = logging.getLogger(__name__)
FORMAT = ManifestFormat("bundle", 3)
NETWORK, TABLES, VOCABULARY = "network.safetensors", "tables.safetensors", "vocabulary.safetensors"
CHANGES = "changes.safetensors"


class BundleSource(TypedDict):
    """Identifies the checkpoint that a bundle was exported from."""

    dataset: str  # the dataset's fingerprint
    run: str  # `Checkpoint.run`
    step: int


class Rounding(TypedDict):
    """What storing the tables as float16 or int8 costs, measured on validation rows."""

    tables: str  # the stored type
    rows: int  # how many were scored
    float32: dict[str, float | None]  # `auc` and `logloss` before rounding
    stored: dict[str, float | None]  # the same after rounding
    largest_change: float  # in any row's probability


class Histogram(TypedDict):
    """How one value is spread over validation rows."""

    edges: list[float]
    shares: list[float]  # of the missing values, those below the first edge, and so on
    mean: float


class Distributions(TypedDict):
    """What a server measures drift against: see evaluation/drift.py."""

    probability: Histogram
    features: dict[str, Histogram]  # of each numeric feature's standard scores


@dataclass
class Bundle:
    url: str  # the folder that holds the manifest
    source: BundleSource
    config: Tree  # the config's `data`, `features` and `model`, and any `tasks` and `blend`
    fields: dict[str, FieldInfo]
    forest: Json | None  # boosted trees, if the model needs them: see features/forest.py
    lookups: LookupInfo = field(default_factory=LookupInfo)
    files: dict[str, int] = field(default_factory=dict)  # sizes by file name
    checksums: dict[str, list[int]] = field(default_factory=dict)  # by file name: see verified.py
    generation: int = 1
    task_infos: dict[str, TaskInfo] = field(default_factory=dict)
    positions: list[PositionInfo] = field(default_factory=list)
    rounding: Rounding | None = None
    distributions: Distributions | None = None  # None if an earlier format stored it
    table_rows: TableRows = field(default_factory=dict)  # empty if an earlier format stored it
    inherited: list[chains.Link] = field(default_factory=list)  # empty if the bundle is whole
    base_table_rows: TableRows = field(default_factory=dict)  # of the first inherited link

    @classmethod
    def read(cls, url: str) -> "Bundle | None":
        content = FORMAT.read(url, _remedy(url, "Delete it, and run"))
        if content is None:
            return None
        content["inherited"] = chains.read_links(content.get("inherited", []))
        return cls(url, **content | read_shared_infos(content))

    @property
    def identity(self) -> tuple[object, ...]:
        """A value that differs between any two exports into one folder."""
        return self.generation, self.source, self.files, *self.checksums.values()

    @property
    def run_url(self) -> str:
        """The parent folder, which also holds the trial rows and a run's lookups."""
        return _run_url(self.url)

    def write(
        self, arrays: Mapping[str, Mapping[str, BlockedArray]], check: Callable[["Bundle"], None]
    ) -> None:
        """Writes each file's arrays beside any existing bundle, and then replaces that bundle.

        If `check` raises an error, the existing bundle stays.
        """
        old = Bundle.read(self.url)
        self.generation = old.generation + 1 if old else 1
        for name, content in arrays.items():
            self.files[name], self.checksums[name] = write_arrays(self._file_url(name), content)
        new_paths = set(map(self._file_path, self.files))
        try:
            check(self)
        except UserError:
            ownership.remove(self.url, owned.BUNDLE, keep=lambda path: path not in new_paths)
            raise
        manifest = dataclasses.asdict(self)
        del manifest["url"]
        FORMAT.write(self.url, manifest)
        kept = {MANIFEST, *new_paths, *(_paths_that_others_inherit(self.url) if old else ())}
        ownership.remove(self.url, owned.BUNDLE, keep=kept.__contains__)

    def links(self) -> list[chains.Link]:
        """Returns the chain of a bundle that has checksums, with its own files as the last link."""
        own = [
            chains.ChainFile(self._file_path(name), self.files[name], self.checksums[name])
            for name in ([CHANGES] if self.inherited else [TABLES, VOCABULARY])
        ]
        return [*self.inherited, own]

    def inherit_from(self, parent: "Bundle") -> None:
        """Makes this the next link of the parent's chain. Write it with a file of changes."""
        self.inherited = chains.inherit(parent.links(), parent.url, self.url)
        self.base_table_rows = parent.base_table_rows or parent.table_rows

    def inherited_urls(self) -> list[str]:
        return chains.urls(self.inherited, self.url)

    def open(self, in_place: bool = False) -> BundleArrays:
        """Verifies and maps the files, except those that a process on this machine has open."""
        network, tables, vocabulary, *changes = self._listed_files()
        # The next version may inherit these, and then finds them open.
        share = bool(changes) or tables.size + vocabulary.size >= chains.SMALLEST_BYTES
        base_tables, index = (_arrays(file, in_place, share) for file in (tables, vocabulary))
        overlay = self._overlay(changes, in_place) if changes else None
        return BundleArrays(
            _arrays(network, in_place),
            base_tables,
            VocabularyIndex(index["keys"], index["ids"], overlay),
            self.table_rows,
            overlay,
        )

    def network_arrays(self) -> Arrays:
        """Reads the network's file alone, which works even if an inherited file is damaged."""
        return _arrays(self._listed_files()[0], in_place=True)

    def copy_to(self, url: str) -> None:
        """Writes a whole bundle with the same content."""
        content = self.open(in_place=True)
        arrays = {
            NETWORK: {name: BlockedArray.of(array) for name, array in content.network.items()},
            TABLES: content.whole_tables(),
            VOCABULARY: content.whole_vocabulary(),
        }
        copy = dataclasses.replace(
            self, url=url, files={}, checksums={}, inherited=[], base_table_rows={}
        )
        copy.write(arrays, lambda _: None)

    def verify(self) -> None:
        for file in self._listed_files():
            file.verify()

    def settings(self) -> Config:
        """Returns the stored config uninterpolated, so that it cannot read the environment."""
        return stored_config(self.config)

    def _file_path(self, name: str) -> str:
        return ownership.generation_path(self.generation) + name

    def _file_url(self, name: str) -> str:
        return storage.join(self.url, self._file_path(name))

    def _listed_files(self) -> list[ListedFile]:
        """Returns the network, the whole tables and vocabulary, and then each link's changes."""
        remedy = _remedy(self.url, "Restore it, or run")
        own = {
            name: ListedFile(self._file_url(name), size, self.checksums.get(name), remedy)
            for name, size in self.files.items()
        }
        if not self.inherited:
            return [own[NETWORK], own[TABLES], own[VOCABULARY]]
        remedy = _remedy_for_inherited(self.url)
        inherited = (file.listed(self.url, remedy) for link in self.inherited for file in link)
        return [own[NETWORK], *inherited, own[CHANGES]]

    def _overlay(self, changes: list[ListedFile], in_place: bool) -> Arrays:
        """Merges the changes. Those in an earlier version's open overlay are not read again."""
        states = [FORMAT.version, *(file.state() for file in changes)]

        def write(file: IO[bytes]) -> None:
            merged, count = [], 0
            for length in reversed(range(1, len(changes))):
                if (held := verified.held_copy(states[: length + 1])) is not None:
                    merged, count = [arrays_in(held)], length
                    break
            links = [*merged, *(_arrays(each, in_place) for each in changes[count:])]
            dump_arrays(merge(links, self.base_table_rows, self.table_rows), file)

        try:
            return arrays_in(verified.shared_copy(states, write))
        except OSError as error:
            log.warning(
                f"The changes of {self.url} are held in this process's memory, since the "
                f"temporary folder cannot hold them ({error.strerror}). Set TMPDIR to a folder "
                "with more room."
            )
        write(memory := io.BytesIO())
        return arrays_in(np.frombuffer(memory.getbuffer().toreadonly(), np.uint8))


def _arrays(file: ListedFile, in_place: bool, share: bool = False) -> Arrays:
    content = file.mapped(in_place, share)
    try:
        return arrays_in(content)
    except ValueError:  # only a file without checksums gets this far
        raise file.damaged("its header cannot be read") from None


def _paths_that_others_inherit(url: str) -> set[str]:
    """Returns the files in a version's bundle that a new export there must leave for others."""
    output, urls = registry_of(url), []
    for folder in map(Registry(output).folder, Registry(output).names()) if output else ():
        with contextlib.suppress(DamagedError):
            if other := Bundle.read(RunFolder(folder).model_url):
                urls += other.inherited_urls()
    return {chains.relative(inherited, url) for inherited in urls}


def find_bundle(url: str) -> Bundle:
    """Returns the bundle for the URL of a registry, of a run's folder or of the bundle itself."""
    if current := Registry(url).current_name():
        url = Registry(url).folder(current)
    for place in (RunFolder(url).model_url, url):
        if bundle := Bundle.read(place):
            return bundle
    remedy = "`xdeepfm run` and `xdeepfm export` write one."
    if storage.exists(config_url := RunFolder(url).config_url):
        remedy = f"Run `xdeepfm export {config_url}` to write one."
    raise UserError(f"There is no finished model in {url}. {remedy}")


def version_of(bundle: Bundle) -> str:
    """Returns a promoted version's name, or else a fingerprint of the export."""
    if registry_of(bundle.url):
        return posixpath.basename(bundle.run_url)
    return storage.fingerprint(bundle.identity)[:12]


def registry_of(url: str) -> str | None:
    """Returns the retraining folder if the bundle at this URL belongs to one of its versions."""
    output, name = posixpath.split(posixpath.dirname(_run_url(url)))
    return output if name == "versions" else None


def _run_url(url: str) -> str:
    return posixpath.dirname(storage.absolute(url).rstrip("/"))


def _remedy(url: str, before_export: str) -> str:
    if output := registry_of(url):
        return (
            f"Restore it, or choose another version with `xdeepfm rollback {output} --to NAME`. If "
            f"this one was never promoted, delete {_run_url(url)} and run its date again."
        )
    return f"{before_export} `xdeepfm export` again."


def _remedy_for_inherited(url: str) -> str:
    version = _run_url(url)
    if not (output := registry_of(url)):
        return (
            f"The bundle at {url} has only what changed since earlier versions, so it cannot be "
            "copied alone. Use `xdeepfm copy` on its retraining folder."
        )
    return (
        f"Version {posixpath.basename(version)} inherits it. Restore it, or make that version "
        f"whole again from its checkpoint with `xdeepfm export {RunFolder(version).config_url} "
        f"output={version}`, or choose another with `xdeepfm rollback {output} --to NAME`."
    )
