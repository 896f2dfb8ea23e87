"""A bundle: everything that scoring raw rows needs, in JSON and safetensors."""

import dataclasses
import posixpath
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Config
from xdeepfm.configs.stored import stored_config
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts import layouts
from xdeepfm.pipelines.artifacts.arrays import BlockedArray, arrays_in, write_arrays
from xdeepfm.pipelines.artifacts.dataset import FieldInfo, LookupInfo, TaskInfo, read_task_infos
from xdeepfm.pipelines.artifacts.manifests import ManifestFormat
from xdeepfm.pipelines.artifacts.run import RunFolder
from xdeepfm.pipelines.artifacts.verified import ListedFile
from xdeepfm.pipelines.artifacts.versions import Registry
from xdeepfm.pipelines.storage import MANIFEST, Json, ownership

FORMAT = ManifestFormat("bundle", 3)
NETWORK, TABLES, VOCABULARY = "network.safetensors", "tables.safetensors", "vocabulary.safetensors"


@dataclass
class Bundle:
    url: str  # of the folder with the manifest
    source: Json  # the dataset, run and step that it was made from
    config: Json  # `data`, `features`, `model` and any `tasks`
    fields: dict[str, FieldInfo]
    forest: Json | None  # boosted trees, if the model needs them
    lookups: LookupInfo = field(default_factory=LookupInfo)
    files: dict[str, int] = field(default_factory=dict)  # sizes by name
    checksums: dict[str, list[int]] = field(default_factory=dict)  # by name: see verified.py
    generation: int = 1
    task_infos: dict[str, TaskInfo] = field(default_factory=dict)
    rounding: Json | None = None  # what smaller tables cost: see training/rounding.py

    @classmethod
    def read(cls, url: str) -> "Bundle | None":
        content = FORMAT.read(url, _remedy(url, "Delete it, and run"))
        if content is None:
            return None
        content["fields"] = {name: FieldInfo(**info) for name, info in content["fields"].items()}
        content["lookups"] = LookupInfo(**content["lookups"])
        content["task_infos"] = read_task_infos(content)
        return cls(url, **content)

    @property
    def identity(self) -> tuple[object, ...]:
        """Differs between any two exports into one folder."""
        return self.generation, self.source, self.files, *self.checksums.values()

    @property
    def run_url(self) -> str:
        """The folder that holds the bundle, beside its trial rows and a run's lookups."""
        return _run_url(self.url)

    def write(
        self, arrays: Mapping[str, Mapping[str, BlockedArray]], check: Callable[["Bundle"], None]
    ) -> None:
        """Writes the arrays, by file name, beside any bundle that is there.

        It replaces that bundle unless `check` raises an error.
        """
        old = Bundle.read(self.url)
        self.generation = old.generation + 1 if old else 1
        for name, content in arrays.items():
            self.files[name], self.checksums[name] = write_arrays(self._file_url(name), content)
        try:
            check(self)
        except UserError:
            own = set(map(self._file_path, self.files))
            ownership.remove(self.url, layouts.BUNDLE, keep=lambda path: path not in own)
            raise
        content = dataclasses.asdict(self)
        del content["url"]
        FORMAT.write(self.url, content)
        current = {MANIFEST, *map(self._file_path, self.files)}
        ownership.remove(self.url, layouts.BUNDLE, keep=current.__contains__)

    def arrays(self, name: str, in_place: bool = False) -> dict[str, np.ndarray]:
        """Returns a file's arrays, verified and memory-mapped."""
        file = self._listed(name)
        content = file.mapped(in_place)
        try:
            return arrays_in(content)
        except ValueError:  # a file with no checksums gets this far
            raise file.damaged("its header cannot be read") from None

    def copy_to(self, url: str) -> None:
        for path in [*map(self._file_path, self.files), MANIFEST]:
            with (
                storage.open_file(storage.join(self.url, path)) as source,
                storage.create(storage.join(url, path)) as target,
            ):
                shutil.copyfileobj(source, target)

    def verify(self) -> None:
        for name in self.files:
            self._listed(name).verify()

    def settings(self) -> Config:
        """Stored text is no template: a bundle must not read the scorer's environment."""
        return stored_config(self.config)

    def _file_path(self, name: str) -> str:
        return ownership.generation_path(self.generation) + name

    def _file_url(self, name: str) -> str:
        return storage.join(self.url, self._file_path(name))

    def _listed(self, name: str) -> ListedFile:
        url, remedy = self._file_url(name), _remedy(self.url, "Restore it, or run")
        return ListedFile(url, self.files[name], self.checksums.get(name), remedy)


def _run_url(url: str) -> str:
    return posixpath.dirname(storage.absolute(url).rstrip("/"))


def registry_of(url: str) -> str | None:
    """Returns the retraining folder among whose versions the bundle at a URL lies, if any."""
    output, name = posixpath.split(posixpath.dirname(_run_url(url)))
    return output if name == "versions" else None


def _remedy(url: str, before_export: str) -> str:
    if output := registry_of(url):
        return (
            f"Restore it, or choose another version with `xdeepfm rollback {output} --to NAME`. If "
            f"this one was never promoted, delete {_run_url(url)} and run its date again."
        )
    return f"{before_export} `xdeepfm export` again."


def find_bundle(url: str) -> Bundle:
    """The bundle at a URL, or in the run's folder there, or the current version there."""
    if current := Registry(url).current_name():
        url = Registry(url).folder(current)
    for place in (RunFolder(url).model_url, url):
        if bundle := Bundle.read(place):
            return bundle
    raise UserError(
        f"There is no finished model in {url}. `xdeepfm run` and `xdeepfm export` write one."
    )
