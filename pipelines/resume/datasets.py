"""Checks that a stored dataset is the one that a config describes, and explains any difference."""

import contextlib
import copy
import dataclasses
import logging
from collections.abc import Iterator

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import CATALOG_FORMAT, Config, Data
from xdeepfm.configs.secrets import redact
from xdeepfm.configs.stored import differences, without_stored_defaults
from xdeepfm.configs.syntax import Tree
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts.dataset import DATAFRAME, SPLITS, DatasetSettings, StoredDataset
from xdeepfm.pipelines.features import encoder
from xdeepfm.pipelines.storage import lock

log = logging.getLogger(__name__)
# These keys of `data` do not affect how the input files are encoded, so a dataset omits them.
UNSTORED_DATA_KEYS = (*SPLITS, "ids", "max_rejected", "backfill")
# A dataset stores these keys of `dataset` even when they have their default values.
_ALWAYS_STORED_KEYS = ("min_count", "max_size", "shard_rows")
REASONS_SHOWN = 4  # the most differences that an error message lists


def dataset_settings(config: Config) -> DatasetSettings:
    """Returns everything in a config that determines a dataset, except the input files."""
    data = dataclasses.replace(config.data, split=config.data.effective_split)
    data_settings = without_keys(without_stored_defaults(data, "data"), *UNSTORED_DATA_KEYS)
    for join in data_settings.get("joins", {}).values():
        join.pop("url", None)
    always_stored = {key: getattr(config.dataset, key) for key in _ALWAYS_STORED_KEYS}
    settings: DatasetSettings = {
        "data": data_settings,
        "features": {
            name: {"kind": feature.kind}
            | without_keys(without_stored_defaults(feature, "feature"), "dim")
            for name, feature in config.features.items()
        },
        "feature_order": list(config.features),
        "dataset": without_keys(
            always_stored | without_stored_defaults(config.dataset, "dataset"), "url"
        ),
    }
    if config.tasks:
        settings["task_order"] = list(config.tasks)
        settings["tasks"] = {
            name: without_keys(without_stored_defaults(task, "task"), "weight")
            for name, task in config.tasks.items()
        }
    if config.train.ranking_loss:
        settings["grouped"] = True
    return settings


def settings_differences(dataset: StoredDataset, config: Config) -> list[str]:
    """Returns a phrase for each setting in which a stored dataset differs from a config's."""
    stored, wanted = dict(dataset.settings), dict(dataset_settings(config))
    was_grouped, is_grouped = stored.pop("grouped", False), wanted.pop("grouped", False)
    reasons = differences(stored, wanted)
    if was_grouped != is_grouped:
        reasons.append(
            f"train.ranking_loss is {'above 0' if was_grouped else 0} there and "
            f"{config.train.ranking_loss:g} here, which changes how its rows are shuffled"
        )
    return reasons


def without_keys(settings: Tree, *keys: str) -> Tree:
    return {key: value for key, value in settings.items() if key not in keys}


def sources(data: Data) -> dict[str, list[str] | None]:
    """Returns the inputs as a dataset records them: absolute and redacted, by key of `data`."""
    found: dict[str, list[str] | None] = {}
    for key, (urls, format) in _configured_sources(data).items():
        if urls and format != CATALOG_FORMAT:
            urls = [redact(storage.absolute(url)) for url in urls]
        found[key] = urls
    return found


def open_dataset(config: Config) -> StoredDataset:
    """Returns the config's dataset. The config need not name the raw files, nor need they exist."""
    dataset = StoredDataset.read(config.dataset_url)
    if dataset is None:
        raise UserError(
            f"There is no finished dataset at {config.dataset_url}. Run `xdeepfm preprocess` first."
        )
    reasons = settings_differences(dataset, config)
    if not config.data.generate:
        reasons += _source_differences(dataset, config.data)
    if reasons:
        error = mismatch(config.dataset_url, reasons)
        if all(reason.startswith(("data.valid ", "data.test ")) for reason in reasons):
            raise UserError(f"{error} `xdeepfm compare` measures a model on other rows.")
        raise error
    return dataset


@contextlib.contextmanager
def locked_dataset(config: Config) -> Iterator[StoredDataset]:
    """Yields the config's dataset, which no job can rebuild until the block ends."""
    if not storage.exists(storage.join(config.dataset_url, ".lock")):
        open_dataset(config)  # fails early, so that no lock is left in a folder with no dataset
    with lock.reading(config.dataset_url):
        yield open_dataset(config)


def mismatch(url: str, reasons: list[str]) -> UserError:
    """Returns the error for a stored dataset that differs from the config."""
    shown = reasons[:REASONS_SHOWN]
    if len(reasons) > len(shown):
        shown.append(f"and {len(reasons) - len(shown)} more")
    return UserError(
        f"The dataset at {url} does not match the config: {'; '.join(shown)}. "
        "Choose another output or dataset.url, or preprocess with overwrite=true."
    )


def warn_of_encoding(dataset: StoredDataset) -> None:
    """Warns if another encoding built the dataset. It stays usable, as its inputs may be gone."""
    if dataset.encoding_version != encoder.ENCODING_VERSION:
        log.warning(
            f"The dataset at {dataset.url} is out of date, since its encoding is version "
            f"{dataset.encoding_version} and today's is {encoder.ENCODING_VERSION}. It is used as "
            "it is, including any values that were misread then. Set overwrite=true to rebuild it."
        )


def with_stored_split(config: Config, stored: Data, place: str | None = None) -> Config:
    """Returns the config with the stored value for each key of `data.split` that it leaves unset.

    Without this, a changed default would hold out rows that a model has already trained on. If
    `stored` has no time or group column, that column is new and gets the current default.
    `place` names the folder in a warning. With no `place`, nothing is logged.
    """
    configured, effective = config.data.split, config.data.effective_split
    split, kept = dataclasses.replace(configured), []
    ignored_its_times = stored.time and stored.split.by == "hash"
    if configured.by is None and effective.by == "time" and ignored_its_times:
        split.by = "hash"
        kept.append("data.split.by=hash")
    divided_its_groups = stored.group and not stored.split.whole_groups
    if configured.whole_groups is None and effective.whole_groups and divided_its_groups:
        split.whole_groups = False
        kept.append("data.split.whole_groups=false")
    if not kept:
        return config
    if place:
        log.warning(
            "%s keeps its own %s, which the config leaves unset. A new output takes the default.",
            place,
            " and ".join(kept),
        )
    result = copy.deepcopy(config)
    result.data.split = split
    return result


def _configured_sources(data: Data) -> dict[str, tuple[list[str] | None, str | None]]:
    """Returns the URLs and the format of each input, by key of `data`."""
    splits: dict[str, tuple[list[str] | None, str | None]]
    splits = {split: (getattr(data, split), data.format) for split in SPLITS}
    return splits | {f"joins.{name}.url": (j.url, j.format) for name, j in data.joins.items()}


def _source_differences(dataset: StoredDataset, data: Data) -> list[str]:
    reasons = []
    for key, urls in sources(data).items():
        stored = dataset.sources.get(key) or []
        # On another machine, a relative path resolves against another working directory.
        suffixes = [f"/{url}" for url in _configured_sources(data)[key][0] or []]
        suffixes_match = len(suffixes) == len(stored) and all(map(str.endswith, stored, suffixes))
        if urls and stored not in (urls, [DATAFRAME]) and not suffixes_match:
            reasons.append(f"data.{key} is {stored or None} there and {urls} here")
    return reasons
