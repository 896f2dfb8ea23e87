"""The runs in a sweep's folder, known by their settings and not by the grid that asked for them."""

import dataclasses
import json
import re
from dataclasses import dataclass

import yaml

from xdeepfm.configs.loader import dump_config
from xdeepfm.configs.models import model_spec
from xdeepfm.configs.schema import Config, Data
from xdeepfm.configs.stored import complete, stored_data
from xdeepfm.configs.syntax import leaves
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts import layouts
from xdeepfm.pipelines.artifacts.dataset import StoredDataset
from xdeepfm.pipelines.artifacts.run import RunFolder
from xdeepfm.pipelines.experiments.grid import Point
from xdeepfm.pipelines.resume import runs
from xdeepfm.pipelines.storage import Json

_SECTIONS = ("seed", "data", "features", "tasks", "dataset", "model", "train")
_NO_EFFECT = (
    "dataset.url",
    "data.ids",
    "data.max_rejected",
    "data.backfill",
    *(f"train.{key}" for key in runs.OPERATIONAL - {"epochs"}),
)


@dataclass
class Record:
    folder: str
    saved: Json  # its config.yaml
    point: Point  # empty if it is not in today's grid

    @classmethod
    def of(cls, config: Config, point: Point) -> "Record":
        return cls(config.output, complete(yaml.safe_load(dump_config(config))), point)

    def data(self) -> Data:
        """Returns its `data` section, with the split that was in effect."""
        data = stored_data(self.saved["data"])
        return dataclasses.replace(data, split=data.effective_split)

    def settings(self) -> Json:
        """By dotted key: all that decides its scores."""
        sections = {name: self.saved.get(name, {}) for name in _SECTIONS}
        sections["data"] = sections["data"] | {"split": dataclasses.asdict(self.data().split)}
        return {
            key: value
            for key, value in leaves(sections)
            if not any(key == other or key.startswith(f"{other}.") for other in _NO_EFFECT)
        }

    def text(self, key: str) -> str:
        """A key's value, for the table. It is empty for an option that the model does not take."""
        section, *path = key.split(".")
        options = ["name", *model_spec(self.saved["model"]["name"]).options]
        if section == "model" and path and path[0] not in options:
            return ""
        values = dict(leaves(self.saved))
        if key not in values:  # such as `base`, or a whole section
            return self.point.get(key, "")
        value = values[key]
        return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))

    def stands_for(self, wanted: "Record") -> bool:
        stored = dict(leaves(self.saved))
        return self.settings() == wanted.settings() and all(
            self.text(key) == wanted.text(key) for key in wanted.point if key in stored
        )

    def metrics(self) -> Json | None:
        """None if it has not finished, or if its dataset has been built again since."""
        dataset = StoredDataset.read(self.saved["dataset"]["url"])
        if dataset is None or not runs.is_trained_on(self.folder, dataset):
            return None
        return RunFolder(self.folder).read_metrics()


def stored_records(output: str) -> list[Record]:
    found = []
    for name in storage.names(storage.join(output, "runs")):
        folder = storage.join(output, "runs", name)
        is_ours = re.fullmatch(layouts.TRIAL_NAME, name) and layouts.RUN.is_ours(folder)
        if is_ours and (saved := RunFolder(folder).read_config()):
            found.append(Record(folder, complete(saved), {}))
    return found


def table_keys(records: list[Record], wanted: list[str]) -> list[str]:
    """The wanted keys, and any more that it takes to tell the runs apart."""
    keys = list(dict.fromkeys(["seed", *wanted]))
    while key := _key_within_a_row(records, keys):
        keys.append(key)
    return keys


def _key_within_a_row(records: list[Record], keys: list[str]) -> str | None:
    """One that differs between two runs that these keys would put in the same row."""
    rows: dict[tuple[str, ...], Json] = {}
    for record in records:
        row = tuple(record.text(key) for key in keys if key != "seed")
        settings = record.settings()
        first = rows.setdefault(row, settings)
        for key in {**first, **settings}:
            if key not in keys and first.get(key) != settings.get(key):
                return key
    return None
