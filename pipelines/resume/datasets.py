"""Matches a config to the dataset in its folder."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import CATALOG_FORMAT, Config, Data
from xdeepfm.configs.secrets import redact
from xdeepfm.configs.stored import compact, differences
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts.dataset import DATAFRAME, SPLITS, StoredDataset
from xdeepfm.pipelines.features import encoder
from xdeepfm.pipelines.storage import Json, lock

log = logging.getLogger(__name__)
# These keys of `data` do not change what the input files become.
NOT_STORED = (*SPLITS, "ids", "max_rejected", "backfill")
_ALWAYS_STORED = ("min_count", "max_size", "shard_rows")  # of `dataset`
_REASONS_SHOWN = 4


def dataset_settings(config: Config) -> Json:
    """Everything in a config that decides what a dataset holds, but for the input files."""
    data = dataclasses.replace(config.data, split=config.data.effective_split)
    features, options = config.features, config.dataset
    sizes = {key: getattr(options, key) for key in _ALWAYS_STORED} | compact(options, "dataset")
    own = {key: item for key, item in compact(data, "data").items() if key not in NOT_STORED}
    for join in own.get("joins", {}).values():
        join.pop("url", None)
    settings: Json = {
        "data": own,
        "features": {
            name: {"kind": feature.kind, **compact(feature, "feature")}
            for name, feature in features.items()
        },
        "feature_order": list(features),
        "dataset": {key: value for key, value in sizes.items() if key != "url"},
    }
    if config.tasks:
        settings["task_order"] = list(config.tasks)
        settings["tasks"] = {
            name: {key: value for key, value in compact(task, "task").items() if key != "weight"}
            for name, task in config.tasks.items()
        }
    return settings


def sources(data: Data) -> dict[str, list[str] | None]:
    """By key of `data`."""
    found: dict[str, list[str] | None] = {}
    for key, (urls, format) in _named_sources(data).items():
        if urls and format != CATALOG_FORMAT:
            urls = [redact(storage.absolute(url)) for url in urls]
        found[key] = urls
    return found


def _named_sources(data: Data) -> dict[str, tuple[list[str] | None, str | None]]:
    named: dict[str, tuple[list[str] | None, str | None]]
    named = {split: (getattr(data, split), data.format) for split in SPLITS}
    return named | {f"joins.{name}.url": (j.url, j.format) for name, j in data.joins.items()}


def open_dataset(config: Config) -> StoredDataset:
    """The config's dataset. The raw files need not be within reach, or even be named."""
    dataset = StoredDataset.read(config.dataset_url)
    if dataset is None:
        raise UserError(
            f"There is no finished dataset at {config.dataset_url}. Run `xdeepfm preprocess` first."
        )
    wanted = dataset_settings(config)
    reasons = differences(dataset.settings, wanted)
    if not config.data.generate:
        reasons += _other_sources(dataset, config.data)
    if reasons:
        error = mismatch(config.dataset_url, reasons)
        if all(reason.startswith(("data.valid ", "data.test ")) for reason in reasons):
            raise UserError(f"{error} `xdeepfm compare` measures a model on other rows.")
        raise error
    return dataset


@contextlib.contextmanager
def locked_dataset(config: Config) -> Iterator[StoredDataset]:
    """The config's dataset, which no job can rebuild until the block ends."""
    if not storage.exists(storage.join(config.dataset_url, ".lock")):
        open_dataset(config)  # so that no lock is left in a folder that holds no dataset
    with lock.reading(config.dataset_url):
        yield open_dataset(config)


def mismatch(url: str, reasons: list[str]) -> UserError:
    shown = reasons[:_REASONS_SHOWN]
    if len(reasons) > len(shown):
        shown.append(f"and {len(reasons) - len(shown)} more")
    return UserError(
        f"The dataset at {url} does not match the config: {'; '.join(shown)}. "
        "Choose another output or dataset.url, or preprocess with overwrite=true."
    )


def warn_of_encoding(dataset: StoredDataset) -> None:
    """It is still used, since its raw files may be gone."""
    if dataset.encoding_version != encoder.ENCODING_VERSION:
        log.warning(
            f"The dataset at {dataset.url} is out of date, since its encoding is version "
            f"{dataset.encoding_version} and today's is {encoder.ENCODING_VERSION}. It is used as "
            "it is, with anything that was misread then. overwrite=true builds it again."
        )


def _other_sources(dataset: StoredDataset, data: Data) -> list[str]:
    reasons = []
    for key, urls in sources(data).items():
        stored = dataset.sources.get(key) or []
        # A relative path is named differently from another machine's working folder.
        endings = [f"/{url}" for url in _named_sources(data)[key][0] or []]
        same_endings = len(endings) == len(stored) and all(map(str.endswith, stored, endings))
        if urls and stored not in (urls, [DATAFRAME]) and not same_endings:
            reasons.append(f"data.{key} is {stored or None} there and {urls} here")
    return reasons
