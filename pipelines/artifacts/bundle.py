"""The bundle: everything that scoring raw rows needs, as a JSON manifest and safetensors files.

The safetensors library's writer needs each tensor whole in memory, and an embedding table may not
fit. So the files are written here in blocks, and read by memory mapping.
"""

import dataclasses
import json
import math
import posixpath
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypedDict

import numpy as np

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Config
from xdeepfm.configs.stored import stored_config
from xdeepfm.configs.syntax import Tree
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts import owned
from xdeepfm.pipelines.artifacts.dataset import FieldInfo, LookupInfo, TaskInfo, read_shared_infos
from xdeepfm.pipelines.artifacts.manifests import ManifestFormat
from xdeepfm.pipelines.artifacts.run import RunFolder
from xdeepfm.pipelines.artifacts.verified import ListedFile, written_checksums
from xdeepfm.pipelines.artifacts.versions import Registry
from xdeepfm.pipelines.storage import MANIFEST, Json, ownership

FORMAT = ManifestFormat("bundle", 3)
NETWORK, TABLES, VOCABULARY = "network.safetensors", "tables.safetensors", "vocabulary.safetensors"
NARROWEST_INT8 = 5  # in a narrower row, the scale takes more bytes than int8 saves over float16
_SCALES_SUFFIX = ".scales"
_SAFETENSORS_DTYPES: dict[str, np.dtype] = {
    "F32": np.dtype("<f4"),
    "F16": np.dtype("<f2"),
    "I8": np.dtype("i1"),
    "I32": np.dtype("<i4"),
    "I64": np.dtype("<i8"),
}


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


@dataclass
class Bundle:
    url: str  # the folder that holds the manifest
    source: BundleSource
    config: Tree  # the config's `data`, `features` and `model` sections, and any `tasks`
    fields: dict[str, FieldInfo]
    forest: Json | None  # boosted trees, if the model needs them: see features/forest.py
    lookups: LookupInfo = field(default_factory=LookupInfo)
    files: dict[str, int] = field(default_factory=dict)  # sizes by file name
    checksums: dict[str, list[int]] = field(default_factory=dict)  # by file name: see verified.py
    generation: int = 1
    task_infos: dict[str, TaskInfo] = field(default_factory=dict)
    rounding: Rounding | None = None

    @classmethod
    def read(cls, url: str) -> "Bundle | None":
        content = FORMAT.read(url, _remedy(url, "Delete it, and run"))
        return None if content is None else cls(url, **content | read_shared_infos(content))

    @property
    def identity(self) -> tuple[object, ...]:
        """A value that differs between any two exports into one folder."""
        return self.generation, self.source, self.files, *self.checksums.values()

    @property
    def run_url(self) -> str:
        """The parent folder, which also holds the trial rows and a run's lookups."""
        return _run_url(self.url)

    def write(
        self, arrays: Mapping[str, Mapping[str, "BlockedArray"]], check: Callable[["Bundle"], None]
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
        ownership.remove(self.url, owned.BUNDLE, keep={MANIFEST, *new_paths}.__contains__)

    def arrays(self, name: str, in_place: bool = False) -> dict[str, np.ndarray]:
        """Returns a file's arrays, verified and memory-mapped."""
        file = self._listed(name)
        content = file.mapped(in_place)
        try:
            return arrays_in(content)
        except ValueError:  # only a file without checksums gets this far
            raise file.damaged("its header cannot be read") from None

    def copy_to(self, url: str) -> None:
        for path in [*map(self._file_path, self.files), MANIFEST]:
            storage.copy(storage.join(self.url, path), storage.join(url, path))

    def verify(self) -> None:
        for name in self.files:
            self._listed(name).verify()

    def settings(self) -> Config:
        """Returns the stored config uninterpolated, so that it cannot read the environment."""
        return stored_config(self.config)

    def _file_path(self, name: str) -> str:
        return ownership.generation_path(self.generation) + name

    def _file_url(self, name: str) -> str:
        return storage.join(self.url, self._file_path(name))

    def _listed(self, name: str) -> ListedFile:
        url, remedy = self._file_url(name), _remedy(self.url, "Restore it, or run")
        return ListedFile(url, self.files[name], self.checksums.get(name), remedy)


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


# Safetensors files


@dataclass
class BlockedArray:
    """An array that is given in blocks of rows, so that it need not fit in memory."""

    dtype: type | np.dtype
    shape: tuple[int, ...]
    blocks: Iterable[np.ndarray]

    @classmethod
    def of(cls, array: np.ndarray) -> "BlockedArray":
        return cls(array.dtype, array.shape, [array])


def write_arrays(url: str, arrays: Mapping[str, BlockedArray]) -> tuple[int, list[int]]:
    """Writes a safetensors file, and returns its size and its checksums."""
    names = {dtype: name for name, dtype in _SAFETENSORS_DTYPES.items()}
    # The widest types come first, so that each array is aligned to its item size.
    arrays = dict(sorted(arrays.items(), key=lambda item: -np.dtype(item[1].dtype).itemsize))
    header, end = {}, 0
    for name, array in arrays.items():
        dtype = np.dtype(array.dtype)
        start, end = end, end + math.prod(array.shape) * dtype.itemsize
        header[name] = {"dtype": names[dtype], "shape": array.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-(len(text) + 8) % 64)
    with storage.create(url) as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for array in arrays.values():
            for block in array.blocks:
                file.write(np.ascontiguousarray(block, array.dtype).data)
        return 8 + len(text) + end, written_checksums(file)


def arrays_in(content: np.ndarray) -> dict[str, np.ndarray]:
    """Returns views of the arrays in the bytes of a safetensors file."""
    start = 8 + struct.unpack("<Q", content[:8].tobytes())[0]
    arrays = {}
    for name, entry in json.loads(content[8:start].tobytes()).items():
        first, last = entry["data_offsets"]
        values = content[start + first : start + last].view(_SAFETENSORS_DTYPES[entry["dtype"]])
        arrays[name] = values.reshape(entry["shape"])
    return arrays


# Embedding tables


@dataclass(frozen=True)
class StoredTable:
    """One group's embedding tables, concatenated, as float32, float16 or row-wise int8."""

    values: np.ndarray
    scales: np.ndarray | None = None  # for int8: the factor for each row

    @classmethod
    def among(cls, arrays: Mapping[str, np.ndarray], name: str) -> "StoredTable":
        """Returns the group with this name from the arrays of a bundle's tables file."""
        return cls(arrays[name], arrays.get(name + _SCALES_SUFFIX))

    @classmethod
    def of(cls, rows: np.ndarray, dtype: str) -> "StoredTable":
        """Quantises float32 rows. Each row is rounded alone, so a table can be given in blocks."""
        stored = _stored_dtype(dtype, rows.shape[1])
        if stored == np.float32:
            return cls(rows)
        largest = np.abs(rows).max(1, initial=0)
        if stored == np.int8:
            scales = largest / np.float32(127)
            steps = rows / np.where(scales > 0, scales, 1)[:, None]
            return cls(np.rint(steps).astype(np.int8), scales)
        if largest.max(initial=0) > np.finfo(np.float16).max:
            raise UserError(
                f"A table has the weight {largest.max():g}, which float16 cannot hold. Set "
                "export.tables=float32."
            )
        return cls(rows.astype(np.float16))

    def rows(self, ids: np.ndarray) -> np.ndarray:
        """Returns the rows for these ids as float32."""
        rows = self.values.take(ids, 0).astype(np.float32, copy=False)
        if self.scales is not None:
            rows *= self.scales.take(ids)[:, None]
        return rows


def table_arrays(
    name: str, shape: tuple[int, int], blocks: Callable[[], Iterator[np.ndarray]], dtype: str
) -> dict[str, BlockedArray]:
    """Returns the arrays that store a group. `blocks` yields float32 rows, and may run twice."""
    stored = _stored_dtype(dtype, shape[1])
    values = (StoredTable.of(block, dtype).values for block in blocks())
    arrays = {name: BlockedArray(stored, shape, values)}
    if stored == np.int8:
        scales = (np.asarray(StoredTable.of(block, dtype).scales) for block in blocks())
        arrays[name + _SCALES_SUFFIX] = BlockedArray(np.float32, shape[:1], scales)
    return arrays


def _stored_dtype(dtype: str, width: int) -> np.dtype:
    return np.dtype("float16" if dtype == "int8" and width < NARROWEST_INT8 else dtype)
