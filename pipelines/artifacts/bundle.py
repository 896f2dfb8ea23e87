"""A bundle: everything that scoring raw rows needs, in JSON and safetensors."""

import dataclasses
import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field

from xdeepfm.configs.errors import JobError, UserError
from xdeepfm.configs.schema import Config
from xdeepfm.configs.stored import stored_config
from xdeepfm.pipelines.artifacts import layouts
from xdeepfm.pipelines.artifacts.arrays import BlockedArray, map_arrays, write_arrays
from xdeepfm.pipelines.artifacts.dataset import FieldInfo, LookupInfo, TaskInfo, read_task_infos
from xdeepfm.pipelines.artifacts.manifests import ManifestFormat
from xdeepfm.pipelines.artifacts.run import RunFolder
from xdeepfm.pipelines.artifacts.versions import Registry
from xdeepfm.pipelines.io import ownership, storage, stores
from xdeepfm.pipelines.io.readers.records import Array
from xdeepfm.pipelines.io.storage import MANIFEST, DamagedError, Json

FORMAT = ManifestFormat("bundle", 2)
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
    generation: int = 1
    task_infos: dict[str, TaskInfo] = field(default_factory=dict)
    rounding: Json | None = None  # what smaller tables cost: see training/rounding.py

    @classmethod
    def read(cls, url: str) -> "Bundle | None":
        content = FORMAT.read(url)
        if content is None:
            return None
        content["fields"] = {name: FieldInfo(**info) for name, info in content["fields"].items()}
        content["lookups"] = LookupInfo(**content["lookups"])
        content["task_infos"] = read_task_infos(content)
        return cls(url, **content)

    @property
    def identity(self) -> tuple[object, ...]:
        """Differs between any two exports into one folder."""
        return self.generation, self.source, self.files

    def write(self, arrays: Mapping[str, Mapping[str, BlockedArray]]) -> None:
        """Writes the arrays, by file name, beside any bundle that is there, and replaces it."""
        old = Bundle.read(self.url)
        self.generation = old.generation + 1 if old else 1
        for name, content in arrays.items():
            self.files[name] = write_arrays(self._file_url(name), content)
            if not self._is_whole(name):
                raise JobError(f"{self._file_url(name)} was not written whole.")
        content = dataclasses.asdict(self)
        del content["url"]
        FORMAT.write(self.url, content)
        current = {MANIFEST, *map(self._file_path, self.files)}
        ownership.remove(self.url, layouts.BUNDLE, keep=current.__contains__)

    def arrays(self, name: str, downloads: str | None) -> dict[str, Array]:
        """A file's arrays, memory-mapped. A remote file is first copied into `downloads`."""
        url = self._file_url(name)
        try:
            if not self._is_whole(name):
                raise FileNotFoundError(url)
            if downloads is None:
                return map_arrays(str(storage.local_path(url)))
            filesystem, path = stores.locate(url)
            with stores.accessing(url):
                filesystem.get_file(path, os.path.join(downloads, name))
            return map_arrays(os.path.join(downloads, name))
        except FileNotFoundError:
            raise _damaged(url) from None

    def copy_to(self, url: str) -> None:
        for path in [*map(self._file_path, self.files), MANIFEST]:
            with (
                storage.open_file(storage.join(self.url, path)) as source,
                storage.create(storage.join(url, path)) as target,
            ):
                shutil.copyfileobj(source, target)

    def require_whole(self) -> None:
        for name in self.files:
            if not self._is_whole(name):
                raise _damaged(self._file_url(name))

    def settings(self) -> Config:
        """Stored text is no template: a bundle must not read the scorer's environment."""
        return stored_config(self.config)

    def _file_path(self, name: str) -> str:
        return ownership.generation_path(self.generation) + name

    def _file_url(self, name: str) -> str:
        return storage.join(self.url, self._file_path(name))

    def _is_whole(self, name: str) -> bool:
        url = self._file_url(name)
        return storage.exists(url) and storage.size(url) == self.files[name]


def _damaged(url: str) -> DamagedError:
    return DamagedError(f"{url} is damaged or gone. Run `xdeepfm export` again.")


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
