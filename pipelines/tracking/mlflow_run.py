"""One training's run in MLflow. Each method sends only what the run lacks, so it can be retried."""

import os
import re
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence

import mlflow
import yaml
from mlflow.entities import Metric, Param, RunTag

from xdeepfm.configs.loader import dump_config
from xdeepfm.configs.schema import OPERATIONAL_TRAIN_KEYS, Config
from xdeepfm.configs.secrets import redact
from xdeepfm.configs.syntax import leaves
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts.bundle import Bundle
from xdeepfm.pipelines.artifacts.checkpoint import Validation
from xdeepfm.pipelines.artifacts.results import RunMetrics, metrics_by_split
from xdeepfm.pipelines.tracking import pyfunc

Figures = Mapping[str, object]  # Values that are not numbers are not sent.
MAX_NAME_LENGTH, MAX_VALUE_LENGTH = 250, 500  # Every MLflow store accepts these lengths.
KEY_TAG = "xdeepfm.key"  # identifies the training, so that a resumed one finds its run
# These tags record what the run already has.
LOSS_STEP_TAG = "xdeepfm.loss_step"
VALID_STEP_TAG = "xdeepfm.valid_step"
MODEL_TAG = "xdeepfm.model"


class MlflowRun:
    def __init__(self, config: Config, run: str) -> None:
        """Finds the MLflow run for this output folder and this training, or creates it."""
        self._config, self._client = config, mlflow.MlflowClient(config.mlflow.uri)
        output = redact(storage.absolute(config.output))
        key, experiment = storage.fingerprint([output, run]), self._experiment_id()
        found = self._client.search_runs([experiment], f"tags.`{KEY_TAG}` = '{key}'", max_results=1)
        tags = {KEY_TAG: key, "xdeepfm.output": output}
        name = output.rstrip("/").rpartition("/")[2]
        stored = found[0] if found else self._client.create_run(experiment, None, tags, name)
        self.id, self._tags = stored.info.run_id, dict(stored.data.tags)
        self._send_config(stored.data.params)

    def send_curves(self, curve: list[list[float]], history: Sequence[Validation]) -> None:
        """Sends the new points of `Progress.curve` and `Progress.history`."""
        losses: list[tuple[int, Figures]] = [
            (int(step), {"train/logloss": loss / rows}) for step, loss, rows in curve
        ]
        validations = [(entry["step"], _validation_figures(entry)) for entry in history]
        for tag, points in ((LOSS_STEP_TAG, losses), (VALID_STEP_TAG, validations)):
            new = [
                (step, figures) for step, figures in points if step > int(self._tags.get(tag, 0))
            ]
            if new:
                self._send_metrics(new)
                self.tag({tag: new[-1][0]})

    def send_results(self, metrics: RunMetrics) -> None:
        """Sends metrics.json, and its figures as metrics under `best/`."""
        figures = {
            "best/" + name.replace(".", "/"): value
            for name, value in leaves(metrics_by_split(metrics))
            if ".slices" not in name
        }
        self._send_metrics([(metrics["best_step"], figures)])
        self._client.log_dict(self.id, metrics, "metrics.json")

    def send_report(self, url: str) -> None:
        if storage.exists(url):
            self._client.log_text(self.id, storage.read_bytes(url).decode(), "report.html")

    def send_model(self, bundle: Bundle, output: str) -> None:
        """Uploads the bundle as a model. `output` is the folder that holds its lookups."""
        fingerprint = storage.fingerprint([bundle.source, bundle.files, bundle.config.get("blend")])
        if self._tags.get(MODEL_TAG) != fingerprint:
            with tempfile.TemporaryDirectory(prefix="xdeepfm-mlflow-") as folder:
                pyfunc.save(bundle, output, os.path.join(folder, "model"))
                self._client.log_artifacts(self.id, os.path.join(folder, "model"), "model")
            self.tag({MODEL_TAG: fingerprint})

    def tag(self, tags: Mapping[str, object]) -> None:
        texts = {_mlflow_name(key): str(value)[:MAX_VALUE_LENGTH] for key, value in tags.items()}
        self._client.log_batch(self.id, tags=[RunTag(*pair) for pair in texts.items()])
        self._tags |= texts

    def set_status(self, status: str) -> None:
        if status == "RUNNING":
            self._client.update_run(self.id, status)
        else:
            self._client.set_terminated(self.id, status)

    def _experiment_id(self) -> str:
        name = self._config.mlflow.experiment
        found = self._client.get_experiment_by_name(name)
        return found.experiment_id if found else self._client.create_experiment(name)

    def _send_config(self, sent: Mapping[str, str]) -> None:
        """Sends the config. Keys that may change on resuming are tags, since parameters cannot."""
        text = dump_config(self._config)
        tree = yaml.safe_load(text)
        self.tag({f"train.{key}": tree["train"].pop(key) for key in sorted(OPERATIONAL_TRAIN_KEYS)})
        chosen = {key: tree[key] for key in ("seed", "data", "model", "train")}
        params = {_mlflow_name(key): str(value)[:MAX_VALUE_LENGTH] for key, value in leaves(chosen)}
        new = [Param(key, value) for key, value in params.items() if key not in sent]
        self._client.log_batch(self.id, params=new)
        self._client.log_text(self.id, text, "config.yaml")

    def _send_metrics(self, points: Iterable[tuple[int, Figures]]) -> None:
        now = int(time.time() * 1000)
        metrics = [
            Metric(_mlflow_name(name), value, now, step)
            for step, figures in points
            for name, value in figures.items()
            if isinstance(value, int | float)
        ]
        self._client.log_batch(self.id, metrics)


def _validation_figures(entry: Validation) -> Figures:
    """Returns a validation's figures, except the training loss, which has a finer curve."""
    return {
        name.replace("valid_", "valid/"): value
        for name, value in entry.items()
        if name not in ("step", "train_logloss")
    }


def _mlflow_name(text: str) -> str:
    """Replaces the characters that MLflow does not allow in a name."""
    return re.sub(r"[^\w\-./ ]|(?<=/)[./]", "_", text)[:MAX_NAME_LENGTH]
