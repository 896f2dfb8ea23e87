"""The small files in a run's folder: its config, its metrics and the record of its training."""

from dataclasses import dataclass

import yaml

from xdeepfm.configs.loader import dump_config
from xdeepfm.configs.schema import Config
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts import migrations
from xdeepfm.pipelines.artifacts.manifests import read_record
from xdeepfm.pipelines.storage import Json

_REMEDY = "Delete it, and run the `train` stage again, which keeps what it has trained."


@dataclass(frozen=True)
class RunFolder:
    url: str

    @property
    def config_url(self) -> str:
        return storage.join(self.url, "config.yaml")

    @property
    def model_url(self) -> str:
        return storage.join(self.url, "model")

    @property
    def report_url(self) -> str:
        return storage.join(self.url, "report.html")

    def log_url(self, name: str) -> str:
        return storage.join(self.url, "logs", f"{name}.log")

    def write_config(self, config: Config) -> None:
        storage.write_text(self.config_url, dump_config(config))

    def read_config(self) -> Json | None:
        """Returns the config as it was saved, which may lack keys that were added since."""
        if not storage.exists(self.config_url):
            return None
        return yaml.safe_load(storage.read_bytes(self.config_url))

    def write_metrics(self, metrics: Json, run: str) -> None:
        storage.write_json(storage.join(self.url, "metrics.json"), {**metrics, "run": run})

    def read_metrics(self, run: str | None = None) -> Json | None:
        return self._read("metrics.json", run)

    def write_training(self, record: Json, run: str) -> None:
        storage.write_json(storage.join(self.url, "training.json"), {**record, "run": run})

    def read_training(self, run: str | None = None) -> Json | None:
        return self._read("training.json", run)

    def _read(self, name: str, run: str | None) -> Json | None:
        """None if there is none, or if it is of other checkpoints than those of `run`."""
        url = storage.join(self.url, name)
        if not storage.exists(url):
            return None
        content = migrations.upgrade_run_result(read_record(url, _REMEDY), run)
        found = content.pop("run")
        return content if run in (None, found) else None
