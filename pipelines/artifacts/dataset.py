"""A dataset's manifest: the one place where preprocessing and training meet.

Its files are in a build folder, named by their fingerprint. dataset_files.py has their formats.
"""

import dataclasses
import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from xdeepfm.configs.schema import Data, Feature, Task
from xdeepfm.configs.stored import complete, stored_data
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts import layouts
from xdeepfm.pipelines.artifacts.manifests import ManifestFormat
from xdeepfm.pipelines.storage import MANIFEST, Json, ownership

FORMAT = ManifestFormat("dataset", 3)
SPLITS = ("train", "valid", "test")
DATAFRAME = "the DataFrame"  # among `sources`, for one that was given in place of `data.train`


@dataclass
class Shard:
    path: str
    rows: int


@dataclass
class SplitInfo:
    rows: int
    positives: int
    weight: float  # of all rows together
    block_rows: int  # in each Parquet row group but a shard's last
    shards: list[Shard]


@dataclass
class FieldInfo:
    table: str
    table_rows: int  # 0 if the field has no ids
    cardinality: int | None  # distinct training values, if the field has a vocabulary
    values_per_row: float
    missing_rate: dict[str, float]  # of rows, by split
    unknown_rate: dict[str, float]  # of values, by split
    fitted: Json | None  # what it learned from the training rows, such as a scaler and edges
    # If it has pretrained vectors: `seen` and `unseen`, the ids with one that training has and has
    # not, and `share`, of the training rows' values that have one.
    pretrained: Json | None = None
    free_rows: int = 0  # of its table, which no value has since theirs were evicted
    longest_idle: int = 0  # the most days that a value of its vocabulary has gone unseen
    has_gain: bool = False  # see `Field` in model/fields.py


@dataclass(frozen=True)
class Ageing:
    """What a vocabulary forgets as it grows from its parent's. By default, nothing."""

    days: int = 0  # of new data
    half_life_days: int | None = None
    evict_days: int | None = None


@dataclass
class TaskInfo:
    """Of the training rows in which the task's condition happened, or of all if it has none."""

    labelled_share: float
    mean: float
    deviation: float


@dataclass
class LookupInfo:
    """What the joins and the aggregates gave the rows."""

    joined: dict[str, list[str]] = field(default_factory=dict)  # by join: the columns in use
    match_rates: dict[str, float] = field(default_factory=dict)  # by join
    priors: dict[str, float] = field(default_factory=dict)  # by `rate`, from the training rows


@dataclass
class StoredDataset:
    url: str = field(compare=False)  # where it was read from; paths are relative to this
    fingerprint: str  # of the settings, the input files and the encoding's version
    encoding_version: int
    settings: Json
    sources: dict[str, list[str] | None]  # `data.train`, `valid` and `test`, and each join's URL
    rows: dict[str, int]  # read = written + rejected + sampled_out; and those before `data.sql`
    splits: dict[str, SplitInfo]
    fields: dict[str, FieldInfo]
    vocabulary: list[str]  # files, in the order of their keys
    vectors: dict[str, list[str]]  # files of initial embeddings, by table
    rejects: str
    cuts: dict[str, list[float]]  # for a split by time: when valid and test start, by set of files
    settled: dict[str, Json]  # by feature: the options that its config left to the data
    lookups: LookupInfo = field(default_factory=LookupInfo)
    task_infos: dict[str, TaskInfo] = field(default_factory=dict)
    parent: str | None = None  # the fingerprint of the dataset whose ids it keeps
    days: int = 0  # of data that retraining has added to its first parent's
    # By table: a file of the rows, below the parent's count, that kept no value of the parent's.
    freed: dict[str, str] = field(default_factory=dict)

    @classmethod
    def read(cls, url: str) -> "StoredDataset | None":
        content = FORMAT.read(url)
        if content is None:
            return None
        for name, split in content["splits"].items():
            shards = [Shard(**shard) for shard in split["shards"]]
            content["splits"][name] = SplitInfo(**{**split, "shards": shards})
        content["fields"] = {name: FieldInfo(**info) for name, info in content["fields"].items()}
        content["lookups"] = LookupInfo(**content["lookups"])
        content["task_infos"] = read_task_infos(content)
        return cls(storage.absolute(url), **content)

    def publish(self) -> None:
        """Switches the folder over to this build, and then removes every other."""
        content = dataclasses.asdict(self)
        del content["url"]
        FORMAT.write(self.url, content)
        self.remove_other_builds()

    def other_builds(self) -> list[str]:
        """A folder with a manifest of its own is one of a sweep's datasets."""
        names = (name for name in storage.names(self.url) if re.fullmatch(layouts.BUILD_NAME, name))
        urls = (self.url_of(name) for name in names if name != self.fingerprint)
        return [url for url in urls if not storage.exists(storage.join(url, MANIFEST))]

    def remove_other_builds(self) -> None:
        for url in self.other_builds():
            ownership.remove(url, layouts.BUILD)

    def remove_shards(self) -> None:
        """What is left is enough to grow the vocabularies from."""
        ownership.remove(self.build_url, layouts.SHARDS)

    def url_of(self, path: str) -> str:
        return storage.join(self.url, path)

    @property
    def build_url(self) -> str:
        return self.url_of(self.fingerprint)

    @functools.cached_property
    def data(self) -> Data:
        """The `data` section that it was built with, without the input files."""
        return stored_data(self.settings["data"])

    @functools.cached_property
    def features(self) -> dict[str, Feature]:
        features = complete(self.settings)["features"]
        configured = {name: Feature(**features[name]) for name in self.settings["feature_order"]}
        return settled_features(configured, self.settled)

    @functools.cached_property
    def tasks(self) -> dict[str, Task]:
        """Without their weights, which do not change a dataset."""
        tasks = complete(self.settings).get("tasks", {})
        return {name: Task(**tasks[name]) for name in self.settings.get("task_order", [])}


def read_task_infos(manifest: Json) -> dict[str, TaskInfo]:
    return {name: TaskInfo(**info) for name, info in manifest["task_infos"].items()}


def settled_features(
    features: Mapping[str, Feature], settled: Mapping[str, Mapping[str, Any]]
) -> dict[str, Feature]:
    return {
        name: dataclasses.replace(each, **settled.get(name, {})) for name, each in features.items()
    }
