"""One training's run in MLflow. A method sends only what that run lacks, so it can be repeated."""

import os
import re
import tempfile
import time
from collections.abc import Iterable, Mapping
from typing import Any

import mlflow
import yaml
from mlflow.entities import Metric, Param, RunTag

from xdeepfm.configs.loader import dump_config
from xdeepfm.configs.schema import Config
from xdeepfm.configs.secrets import redact
from xdeepfm.configs.syntax import leaves
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts.bundle import Bundle
from xdeepfm.pipelines.resume.runs import OPERATIONAL
from xdeepfm.pipelines.storage import Json
from xdeepfm.pipelines.tracking import pyfunc

LONGEST_NAME, LONGEST_VALUE = 250, 500  # that every MLflow store takes
KEY, LOSS_STEP, VALID_STEP, MODEL = (
    f"xdeepfm.{name}" for name in ("key", "loss_step", "valid_step", "model")
)


class Record:
    def __init__(self, config: Config, run: str) -> None:
        """Finds the MLflow run of these checkpoints in this output, or else starts it."""
        self._config, self._client = config, mlflow.MlflowClient(config.mlflow.uri)
        output = redact(storage.absolute(config.output))
        key, experiment = storage.fingerprint([output, run]), self._experiment()
        found = self._client.search_runs([experiment], f"tags.`{KEY}` = '{key}'", max_results=1)
        tags = {KEY: key, "xdeepfm.output": output}
        name = output.rstrip("/").rpartition("/")[2]
        stored = found[0] if found else self._client.create_run(experiment, None, tags, name)
        self.id, self._tags = stored.info.run_id, dict(stored.data.tags)
        self._send_config(stored.data.params)

    def send_curves(self, curve: list[list[float]], history: list[Json]) -> None:
        """Both are as `Progress` has them."""
        losses = [(int(step), {"train/logloss": loss / rows}) for step, loss, rows in curve]
        validations = [
            (entry["step"], {k.replace("valid_", "valid/"): v for k, v in _curved(entry).items()})
            for entry in history
        ]
        for tag, points in ((LOSS_STEP, losses), (VALID_STEP, validations)):
            new = [(step, own) for step, own in points if step > int(self._tags.get(tag, 0))]
            if new:
                self._send_metrics(new)
                self.tag({tag: new[-1][0]})

    def send_results(self, metrics: Json) -> None:
        """As in metrics.json."""
        chosen = {split: metrics[split] for split in ("valid", "test") if split in metrics}
        figures = {
            "best/" + name.replace(".", "/"): value
            for name, value in leaves(chosen)
            if ".slices" not in name
        }
        self._send_metrics([(metrics["best_step"], figures)])
        self._client.log_dict(self.id, metrics, "metrics.json")

    def send_report(self, url: str) -> None:
        if storage.exists(url):
            self._client.log_text(self.id, storage.read_bytes(url).decode(), "report.html")

    def send_model(self, bundle: Bundle, output: str) -> None:
        """`output` is the folder that holds its lookups."""
        fingerprint = storage.fingerprint([bundle.source, bundle.files])
        if self._tags.get(MODEL) != fingerprint:
            with tempfile.TemporaryDirectory(prefix="xdeepfm-mlflow-") as folder:
                pyfunc.save(bundle, output, os.path.join(folder, "model"))
                self._client.log_artifacts(self.id, os.path.join(folder, "model"), "model")
            self.tag({MODEL: fingerprint})

    def tag(self, tags: Mapping[str, Any]) -> None:
        texts = {_name(key): str(value)[:LONGEST_VALUE] for key, value in tags.items()}
        self._client.log_batch(self.id, tags=[RunTag(*pair) for pair in texts.items()])
        self._tags |= texts

    def set_status(self, status: str) -> None:
        if status == "RUNNING":
            self._client.update_run(self.id, status)
        else:
            self._client.set_terminated(self.id, status)

    def _experiment(self) -> str:
        name = self._config.mlflow.experiment
        found = self._client.get_experiment_by_name(name)
        return found.experiment_id if found else self._client.create_experiment(name)

    def _send_config(self, sent: Mapping[str, str]) -> None:
        """A parameter can never change, so the keys that may differ between attempts are tags."""
        text = dump_config(self._config)
        tree = yaml.safe_load(text)
        self.tag({f"train.{key}": tree["train"].pop(key) for key in sorted(OPERATIONAL)})
        chosen = {key: tree[key] for key in ("seed", "data", "model", "train")}
        params = {_name(key): str(value)[:LONGEST_VALUE] for key, value in leaves(chosen)}
        new = [Param(key, value) for key, value in params.items() if key not in sent]
        self._client.log_batch(self.id, params=new)
        self._client.log_text(self.id, text, "config.yaml")

    def _send_metrics(self, points: Iterable[tuple[int, Json]]) -> None:
        now = int(time.time() * 1000)
        metrics = [
            Metric(_name(name), value, now, step)
            for step, figures in points
            for name, value in figures.items()
            if isinstance(value, int | float)
        ]
        self._client.log_batch(self.id, metrics)


def _curved(entry: Json) -> Json:
    """The training loss has a finer curve of its own."""
    return {key: value for key, value in entry.items() if key not in ("step", "train_logloss")}


def _name(text: str) -> str:
    """In the characters that MLflow allows."""
    return re.sub(r"[^\w\-./ ]|(?<=/)[./]", "_", text)[:LONGEST_NAME]
