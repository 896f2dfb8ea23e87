"""Upgrades what earlier format versions stored to what today's code expects.

Every upgrade happens in memory, as a file is read. Stored files are never rewritten. To change a
manifest, raise its `ManifestFormat`'s version and add a step from the last version to `MANIFESTS`.

Stored settings that lack a config key are completed from configs/stored_defaults.yaml instead.
"""

from collections.abc import Callable, Mapping
from typing import Any

import pyarrow as pa

from xdeepfm.pipelines.storage import Json

Upgrade = Callable[[Json], Json]


def _dataset_from_version_1(content: Json) -> Json:
    """Version 1 built its vocabularies and hashes from the values exactly as they were written."""
    settled = {name: {"exact": True} for name in content["fields"]}
    return {**content, "encoding_version": 1, "settled": settled, "lookups": {}, "task_infos": {}}


def _dataset_from_version_2(content: Json) -> Json:
    """Version 2 learned its features under an earlier encoding, by which they are still read."""
    known = content["settled"]
    settled = {name: known.get(name, {}) | {"legacy": True} for name in content["fields"]}
    return {**content, "settled": settled}


def _bundle_from_version_1(content: Json) -> Json:
    """Version 1 has exact ids, as its dataset does, and keeps its files beside the manifest."""
    config = content["config"]
    features = {name: feature | {"exact": True} for name, feature in config["features"].items()}
    config = config | {"features": features}
    return {**content, "generation": 1, "config": config, "lookups": {}, "task_infos": {}}


def _bundle_from_version_2(content: Json) -> Json:
    """Version 2 has legacy features, as its dataset does. It has no checksums, only sizes."""
    config = content["config"]
    features = {name: feature | {"legacy": True} for name, feature in config["features"].items()}
    return {**content, "config": config | {"features": features}, "checksums": {}}


def _lookups_from_version_1(content: Json) -> Json:
    """Version 1 has no checksums. Its ids are all in the plain spelling of its encoding."""
    entries = {
        fingerprint: entry
        | {"parts": [[*part, None] for part in entry["parts"]], "ids": [[], True]}
        for fingerprint, entry in content["entries"].items()
    }
    return {**content, "entries": entries}


def _with_default_keys(content: Json) -> Json:
    """The next version only added keys, and their defaults in the record mean what this one did."""
    return content


# By kind and format version: the step that turns that version's content into the next one's.
MANIFESTS: Mapping[str, Mapping[int, Upgrade]] = {
    "dataset": {1: _dataset_from_version_1, 2: _dataset_from_version_2},
    "bundle": {1: _bundle_from_version_1, 2: _bundle_from_version_2},
    "lookups": {1: _lookups_from_version_1},
    "version": {1: _with_default_keys},
    "day": {1: _with_default_keys},
}


def upgrade_vocabulary(values: pa.RecordBatch) -> pa.RecordBatch:
    """A version 1 dataset does not count idle days, so its values count as just seen."""
    if "idle" in values.schema.names:
        return values
    return values.append_column("idle", pa.repeat(pa.scalar(0, pa.int32()), len(values)))


def upgrade_run_result(content: Json, run: str | None) -> Json:
    """Beside a version 1 bundle, metrics.json and training.json do not name their run.

    Such a folder holds only one run, so they are taken to be of the run that is asked for.
    """
    return {"run": run, **content}


def upgrade_pointer(content: Json) -> Json:
    """A pointer that was written with version 1 days does not record rollbacks."""
    return {"rolled_back": None, **content}


def dataset_fingerprint_parts(parts: list[Any], encoding_version: int) -> list[Any]:
    """A version 1 dataset's fingerprint does not include the encoding, and must stay the same."""
    return parts if encoding_version == 1 else [*parts, encoding_version]


def day_size_unit(earlier_days_have_rows: bool) -> str:
    """Returns the measure by which a day's size is checked. A version 1 day has only its bytes."""
    return "rows" if earlier_days_have_rows else "bytes"
