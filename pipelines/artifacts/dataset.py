"""The dataset's manifest, which is the only interface between preprocessing and training.

The data lies in a *build* folder that is named by the dataset's fingerprint. dataset_files.py reads
and writes the files there.
"""

import dataclasses
import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NotRequired, TypedDict

import numpy as np

from xdeepfm.configs.schema import Data, Feature, Task
from xdeepfm.configs.stored import stored_data, with_stored_defaults
from xdeepfm.configs.syntax import Tree
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts import chains, owned
from xdeepfm.pipelines.artifacts.manifests import ManifestFormat
from xdeepfm.pipelines.artifacts.positions import PositionInfo
from xdeepfm.pipelines.storage import MANIFEST, Json, ownership

FORMAT = ManifestFormat("dataset", 3, stored_keys={"inferred_options": "settled"})
SPLITS = ("train", "valid", "test")
HOURS_PER_DAY = 24
MAX_GROUP_ROWS = 256  # a larger group may reach the listwise loss in parts
DATAFRAME = "the DataFrame"  # stands in `sources` for a DataFrame given in place of `data.train`


class DatasetSettings(TypedDict):
    """The parts of a config that determine a dataset's content. Most defaults are left out."""

    data: Tree
    features: dict[str, Tree]
    feature_order: list[str]
    dataset: Tree
    task_order: NotRequired[list[str]]
    tasks: NotRequired[dict[str, Tree]]
    grouped: NotRequired[bool]  # whether the training shards keep each group's rows together


class PretrainedInfo(TypedDict):
    """How far a feature's pretrained vectors cover its ids."""

    seen: int  # ids that have a vector and occur in the training rows
    unseen: int  # ids that have a vector and do not occur there
    share: float  # the share of the training rows' values that have a vector
    width: NotRequired[int]  # of the vectors. Earlier releases did not store it


@dataclass
class ShardFile:
    """One Parquet file of a split's shuffled rows."""

    path: str
    rows: int


@dataclass
class SplitInfo:
    rows: int
    positives: int
    weight: float  # summed over the rows
    block_rows: int  # in each Parquet row group except a file's last
    shards: list[ShardFile]
    # If this is not 0, a group's rows are consecutive, and a block may end early to keep it whole.
    longest_group: int = 0


def group_starts(groups: np.ndarray) -> np.ndarray:
    """Marks the first row of each run of one group. A row with no group is a run of its own."""
    return np.append(True, groups[1:] != groups[:-1]) | (groups == 0)


@dataclass
class FieldInfo:
    table: str
    table_rows: int  # 0 if the field has no ids
    cardinality: int | None  # distinct training values, if the field has a vocabulary
    values_per_row: float
    missing_rate: dict[str, float]  # the share of rows, by split
    unknown_rate: dict[str, float]  # the share of values, by split
    fitted: Json | None  # whatever the feature's kind fits, such as a scaler and bucket edges
    pretrained: PretrainedInfo | None = None
    free_rows: int = 0  # table rows whose values were evicted, and that are not yet reused
    longest_idle: float = 0  # the most days that any value in the vocabulary has gone unseen
    has_gain: bool = False  # see `Field` in model/fields.py


@dataclass(frozen=True)
class Ageing:
    """How counts decay and values are evicted when a vocabulary is grown from its parent's."""

    days: float = 0  # of new data since the parent. An hour is 1 / 24
    half_life_days: int | None = None
    evict_days: int | None = None

    def age_after(self, parent_days: float) -> float:
        """Returns the new dataset's `days`. Hours are added, so that no rounding error grows."""
        return to_days(to_hours(parent_days) + to_hours(self.days))


def to_hours(days: float) -> int:
    return round(days * HOURS_PER_DAY)


def to_days(hours: int) -> float:
    """Returns an int for whole days, which is how a manifest spells them."""
    return hours / HOURS_PER_DAY if hours % HOURS_PER_DAY else hours // HOURS_PER_DAY


@dataclass
class TaskInfo:
    """Statistics of a task's label over the training rows that meet the task's condition."""

    labelled_share: float
    mean: float
    deviation: float


@dataclass
class LookupInfo:
    """What the joins and the aggregates added to the rows."""

    joined: dict[str, list[str]] = field(default_factory=dict)  # the columns in use, by join
    match_rates: dict[str, float] = field(default_factory=dict)  # by join
    priors: dict[str, float] = field(default_factory=dict)  # by aggregate of kind `rate`


@dataclass
class StoredDataset:
    url: str = field(compare=False)  # where it was read from; the paths below are relative to this
    fingerprint: str  # covers the settings, the input files and the encoding's version
    encoding_version: int
    settings: DatasetSettings
    sources: dict[str, list[str] | None]  # `data.train`, `valid` and `test`, and each join's URL
    rows: dict[str, int]  # read = written + rejected + sampled_out, and the count before `data.sql`
    splits: dict[str, SplitInfo]
    fields: dict[str, FieldInfo]
    vocabulary: list[str]  # files, in the order of their keys
    vectors: dict[str, list[str]]  # files of initial embeddings, by table
    rejects: str  # the folder of rejected rows
    cuts: dict[str, list[float]]  # for a split by time: when valid and test start, by set of files
    inferred_options: dict[str, Tree]  # by feature: the options that the config left to the data
    lookups: LookupInfo = field(default_factory=LookupInfo)
    task_infos: dict[str, TaskInfo] = field(default_factory=dict)
    parent: str | None = None  # the fingerprint of the dataset whose ids this one keeps
    days: float = 0  # of data that retraining has added since the first ancestor
    # By table: a file that lists the parent's rows that no longer hold the parent's value.
    freed: dict[str, str] = field(default_factory=dict)
    # The sample of raw rows that warm starts mix in.
    replay: list[str] = field(default_factory=list)
    # The earlier versions' vocabulary files, if `vocabulary` holds only the changes to them.
    inherited: list[chains.Link] = field(default_factory=list)
    positions: list[PositionInfo] = field(default_factory=list)  # of `data.position`

    @classmethod
    def read(cls, url: str) -> "StoredDataset | None":
        content = FORMAT.read(url)
        if content is None:
            return None
        for name, split in content["splits"].items():
            shards = [ShardFile(**shard) for shard in split["shards"]]
            content["splits"][name] = SplitInfo(**{**split, "shards": shards})
        content["inherited"] = chains.read_links(content.get("inherited", []))
        return cls(storage.absolute(url), **content | read_shared_infos(content))

    def publish(self) -> None:
        """Points the manifest at this build, and then removes every other build."""
        content = dataclasses.asdict(self)
        del content["url"]
        for name in ("replay", "inherited", "positions"):  # most datasets have none of these
            if not content[name]:
                del content[name]
        FORMAT.write(self.url, content)
        self.remove_other_builds()

    def other_builds(self) -> list[str]:
        """Returns the other builds' URLs. A folder with its own manifest is a sweep's dataset."""
        names = (name for name in storage.names(self.url) if re.fullmatch(owned.BUILD_NAME, name))
        urls = (self.url_of(name) for name in names if name != self.fingerprint)
        return [url for url in urls if not storage.exists(storage.join(url, MANIFEST))]

    def remove_other_builds(self) -> None:
        for url in self.other_builds():
            ownership.remove(url, owned.BUILD)

    def remove_shards(self) -> None:
        """Removes the rows and the initial embeddings, which no later dataset needs."""
        for paths in (owned.SHARDS, owned.VECTORS):
            ownership.remove(self.build_url, paths)

    def inherited_urls(self) -> list[str]:
        return chains.urls(self.inherited, self.url)

    def url_of(self, path: str) -> str:
        return storage.join(self.url, path)

    @property
    def fresh_rows(self) -> int:
        """The number of training rows, without those that are replayed from the parent's sample."""
        return self.splits["train"].rows - self.rows.get("replayed", 0)

    @property
    def build_url(self) -> str:
        return self.url_of(self.fingerprint)

    @functools.cached_property
    def data(self) -> Data:
        """The `data` section that the dataset was built with, without the input files."""
        return stored_data(self.settings["data"])

    @functools.cached_property
    def features(self) -> dict[str, Feature]:
        """The features that the dataset was built with, including their inferred options."""
        features = with_stored_defaults(self.settings)["features"]
        configured = {name: Feature(**features[name]) for name in self.settings["feature_order"]}
        return with_inferred_options(configured, self.inferred_options)

    @functools.cached_property
    def tasks(self) -> dict[str, Task]:
        """The tasks, without their loss weights, which do not affect a dataset."""
        tasks = with_stored_defaults(self.settings).get("tasks", {})
        return {name: Task(**tasks[name]) for name in self.settings.get("task_order", [])}


def read_shared_infos(manifest: Json) -> Json:
    """Returns, as records, the entries that the manifests of datasets and bundles both have."""
    return {
        "fields": {name: FieldInfo(**info) for name, info in manifest["fields"].items()},
        "lookups": LookupInfo(**manifest["lookups"]),
        "task_infos": {name: TaskInfo(**info) for name, info in manifest["task_infos"].items()},
    }


def with_inferred_options(
    features: Mapping[str, Feature], options: Mapping[str, Mapping[str, Any]]
) -> dict[str, Feature]:
    return {
        name: dataclasses.replace(feature, **options.get(name, {}))
        for name, feature in features.items()
    }
