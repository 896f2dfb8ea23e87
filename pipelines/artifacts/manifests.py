"""Reads and writes manifests, and upgrades what earlier format versions stored.

A folder's manifest is written last, so the folder is complete once the manifest exists.

Every upgrade happens in memory as a file is read, and stored files are never rewritten. To change a
manifest, raise the version of its `ManifestFormat` and add a step to `_UPGRADES`. Stored settings
that lack a config key are completed from configs/stored_defaults.yaml instead.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from xdeepfm.configs.errors import UserError
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.storage import MANIFEST, DamagedError, Json

DELETE_IT = "Delete it, and run the command again."


def read_record(url: str, remedy: str = DELETE_IT) -> Any:
    """Reads a JSON file that xdeepfm wrote. `remedy` tells the user what to do if it is damaged."""
    try:
        return storage.read_json(url)
    except DamagedError as error:
        raise DamagedError(f"{error}. {remedy}") from None


def rename_keys(content: Mapping[str, object], names: Mapping[str, str]) -> Json:
    """Returns a copy with some keys renamed. The order stays, since fingerprints depend on it."""
    return {names.get(key, key): value for key, value in content.items()}


@dataclass(frozen=True)
class ManifestFormat:
    kind: str
    version: int
    # The stored key for each attribute of the record that is stored under another name.
    stored_keys: Mapping[str, str] = field(default_factory=dict)

    def write(self, folder: str, content: Mapping[str, object]) -> None:
        """Replaces the manifest, which is atomic on a disk and on an object store."""
        header = {"kind": self.kind, "format_version": self.version}
        content = rename_keys(content, self.stored_keys)
        storage.write_json(storage.join(folder, MANIFEST), header | content)

    def read(self, folder: str, remedy: str = DELETE_IT) -> Json | None:
        """Returns the content, upgraded to the current version, or None if there is no manifest."""
        if not storage.exists(storage.join(folder, MANIFEST)):
            return None
        content = read_record(storage.join(folder, MANIFEST), remedy)
        if not isinstance(content, dict) or content.pop("kind", None) != self.kind:
            raise DamagedError(f"{folder} is not an xdeepfm {self.kind}.")
        version = content.pop("format_version", None)
        upgrades = _UPGRADES.get(self.kind, {})
        if version not in (self.version, *upgrades):
            raise UserError(
                f"{folder} has {self.kind} format {version}, and this xdeepfm reads up to "
                f"{self.version}. Upgrade xdeepfm."
            )
        for earlier in range(version, self.version):
            content = upgrades[earlier](content)
        return rename_keys(content, {key: name for name, key in self.stored_keys.items()})


# Upgrades of manifests. They work on untyped JSON, since earlier versions have other keys.


def _dataset_from_version_1(content: Json) -> Json:
    """Version 1 built its vocabularies and hashes from the values exactly as they were written."""
    options = {name: {"exact": True} for name in content["fields"]}
    return {**content, "encoding_version": 1, "settled": options, "lookups": {}, "task_infos": {}}


def _dataset_from_version_2(content: Json) -> Json:
    """Version 2 fitted its features under an earlier encoding, so they are still read that way."""
    known = content["settled"]
    options = {name: known.get(name, {}) | {"legacy": True} for name in content["fields"]}
    return {**content, "settled": options}


def _bundle_from_version_1(content: Json) -> Json:
    """Version 1 has exact ids, as its dataset does, and keeps its files beside the manifest."""
    config = content["config"]
    features = {name: feature | {"exact": True} for name, feature in config["features"].items()}
    config = config | {"features": features}
    return {**content, "generation": 1, "config": config, "lookups": {}, "task_infos": {}}


def _bundle_from_version_2(content: Json) -> Json:
    """Version 2 has legacy features, as its dataset does. It has sizes but no checksums."""
    config = content["config"]
    features = {name: feature | {"legacy": True} for name, feature in config["features"].items()}
    return {**content, "config": config | {"features": features}, "checksums": {}}


def _lookups_from_version_1(content: Json) -> Json:
    """Version 1 has no checksums, and all its ids are normalised by the legacy encoding.

    An aggregate has one timeline and a watermark, from which lookups/migration.py continues.
    """
    entries = {}
    for fingerprint, stored in content["entries"].items():
        entry = stored | {"parts": [[*part, None] for part in stored["parts"]], "ids": [[], True]}
        marks = {name: entry.pop(name) for name in ("watermark", "refreshed", "days")}
        if not entry["stamp"]:  # only a join has one
            entry["watermark"] = rename_keys(marks, {"watermark": "newest"})
            entry["segments"], entry["parts"] = [[-(2**62), 2**62, entry["parts"]]], []
            entry["first_row"] = -(2**62)
        entries[fingerprint] = entry
    kept = {key: value for key, value in content.items() if key not in ("files_read", "read_by")}
    return {**kept, "entries": entries}


def _plan_from_version_2(plan: Json) -> Json:
    """Version 2 knows the learned parts of each day, and only its own inputs' fingerprints."""
    parts, counted, stamps = plan["days"], plan["counted"], plan["stamps"]
    inputs = [
        {"period": day, "part": part, "fingerprint": stamps[day], "counted": counted.get(day, [])}
        for day, part in sorted(parts.items())
    ]
    entries = {
        day: {
            "deliveries": [stamps[day]] if day in parts else [],
            "is_held": parts.get(day, "body") == "body" and "held" not in counted.get(day, []),
        }
        for day in sorted({*counted, *parts})
    }
    kept = {key: value for key, value in plan.items() if key not in ("days", "counted", "stamps")}
    return kept | {"inputs": inputs, "ledger": {"entries": entries, "start": min(entries)}}


def _version_from_version_2(content: Json) -> Json:
    return {**content, "plan": _plan_from_version_2(content["plan"])}


def _day_from_version_2(content: Json) -> Json:
    """Version 2 has only a day's latest outcome, and not the time at which that was reached."""
    plan, history = content["plan"], []
    if plan and content["outcome"]:
        event = {key: content.get(key) for key in ("outcome", "reasons", "gate")}
        event |= {"time": "", "version": plan["name"], "fingerprint": plan["stamps"][plan["date"]]}
        history.append(event | {"refused_by": "gate" if event["outcome"] == "refused" else None})
    return {**content, "plan": plan and _plan_from_version_2(plan), "history": history, "late": []}


def _unchanged(content: Json) -> Json:
    """The next version only added keys, and the record's defaults keep the earlier meaning."""
    return content


# By kind and format version: the step that turns that version's content into the next one's.
_UPGRADES: Mapping[str, Mapping[int, Callable[[Json], Json]]] = {
    "dataset": {1: _dataset_from_version_1, 2: _dataset_from_version_2},
    "bundle": {1: _bundle_from_version_1, 2: _bundle_from_version_2},
    "lookups": {1: _lookups_from_version_1},
    "checkpoint": {1: _unchanged},
    "version": {1: _unchanged, 2: _version_from_version_2},
    "day": {1: _unchanged, 2: _day_from_version_2},
}


# Other differences between format versions


def upgrade_vocabulary(values: pa.RecordBatch) -> pa.RecordBatch:
    """Adds the `idle` column that a version 1 dataset lacks. Its values count as just seen."""
    if "idle" in values.schema.names:
        return values
    return values.append_column("idle", pa.repeat(pa.scalar(0, pa.int32()), len(values)))


def dataset_fingerprint_parts(parts: list[Any], encoding_version: int) -> list[Any]:
    """Appends the encoding's version, except for version 1, whose fingerprints must not change."""
    return parts if encoding_version == 1 else [*parts, encoding_version]


def day_size_unit(earlier_days_have_rows: bool) -> str:
    """Returns the unit in which a day's size is checked. A version 1 day records only its bytes."""
    return "rows" if earlier_days_have_rows else "bytes"
