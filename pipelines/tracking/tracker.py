"""Sends a run to MLflow while it trains. A failing server causes a warning, never a failed job."""

import contextlib
import copy
import importlib.util
import logging
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING

from xdeepfm.configs.errors import JobError
from xdeepfm.configs.schema import Config
from xdeepfm.configs.secrets import redact
from xdeepfm.pipelines.artifacts.bundle import Bundle
from xdeepfm.pipelines.artifacts.checkpoint import Progress, Validation
from xdeepfm.pipelines.artifacts.results import RunMetrics
from xdeepfm.pipelines.artifacts.run import RunFolder

if TYPE_CHECKING:
    from xdeepfm.pipelines.tracking.mlflow_run import MlflowRun

log = logging.getLogger(__name__)
SEND_SECONDS = 10
# The user's own values win. By default, the client retries a dead server for minutes.
SHORT_WAITS = {"MLFLOW_HTTP_REQUEST_TIMEOUT": "20", "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1"}
QUIET = {"MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true", "MLFLOW_DISABLE_TELEMETRY": "true"}


def require_client(config: Config) -> None:
    if config.mlflow.uri and not all(map(importlib.util.find_spec, ["mlflow", "pandas"])):
        raise JobError("mlflow.uri needs MLflow's client. Install xdeepfm's mlflow extra.")


class _Connection:
    def __init__(self, config: Config, run: str) -> None:
        self._config, self._run = config, run
        self._mlflow_run: MlflowRun | None = None
        self._has_warned = False

    def try_sending(self, send: Callable[["MlflowRun"], None]) -> str | None:
        """Returns the MLflow run's id, or None if the server did not take everything."""
        try:
            from xdeepfm.pipelines.tracking.mlflow_run import MlflowRun

            self._mlflow_run = self._mlflow_run or MlflowRun(self._config, self._run)
            send(self._mlflow_run)
        except Exception as error:  # from MLflow's client, its libraries or an object store
            if not self._has_warned:
                self._has_warned = True
                log.warning(
                    redact(f"MLflow at {self._config.mlflow.uri} did not take this run: ")
                    + redact(" ".join(str(error).split()))[:200]
                    + ". The job goes on, and `xdeepfm export` sends what is lacking."
                )
            return None
        return self._mlflow_run.id


class Tracker:
    """Sends the curves from a background thread, so that training never waits for the server."""

    def __init__(self, config: Config, run: str) -> None:
        self._connection = _Connection(config, run)
        self._curves: tuple[list[list[float]], list[Validation]] = [], []
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._keep_sending, daemon=True)
        self.metrics: RunMetrics | None = None  # The caller sets this when training has finished.

    def follow(self, progress: Progress) -> None:
        self._curves = copy.copy(progress.curve), copy.copy(progress.history)

    @contextlib.contextmanager
    def running(self) -> Iterator["Tracker"]:
        with _client_settings(QUIET | SHORT_WAITS):
            self._thread.start()
            try:
                yield self
            finally:
                self._ended.set()
                self._thread.join()
                self._connection.try_sending(self._send_last)

    def _keep_sending(self) -> None:
        self._connection.try_sending(lambda mlflow_run: mlflow_run.set_status("RUNNING"))
        while not self._ended.wait(SEND_SECONDS):
            self._connection.try_sending(lambda mlflow_run: mlflow_run.send_curves(*self._curves))

    def _send_last(self, mlflow_run: "MlflowRun") -> None:
        mlflow_run.send_curves(*self._curves)
        if self.metrics:
            mlflow_run.send_results(self.metrics)
        mlflow_run.set_status("FINISHED" if self.metrics else "FAILED")


def send_export(config: Config, lookups_in: str | None, tags: Mapping[str, object]) -> None:
    """Sends the report, the model, and anything that training failed to send.

    `lookups_in` is the output folder that holds the model's lookups. If it is None, no model is
    sent.
    """
    folder = RunFolder(config.output)
    bundle = Bundle.read(folder.model_url) if config.mlflow.uri else None
    if bundle is None:
        return
    run = bundle.source["run"]

    def send(mlflow_run: "MlflowRun") -> None:
        training, metrics = folder.read_training(run), folder.read_metrics(run)
        if training and metrics:
            mlflow_run.send_curves(training["curve"], training["history"])
            mlflow_run.send_results(metrics)
            mlflow_run.set_status("FINISHED")
        mlflow_run.tag({"export.tables": config.export.tables, **tags})

    def upload(mlflow_run: "MlflowRun") -> None:
        mlflow_run.send_report(folder.report_url)
        if lookups_in:
            mlflow_run.send_model(bundle, lookups_in)

    connection = _Connection(config, run)
    with _client_settings(QUIET | SHORT_WAITS):
        if not connection.try_sending(send):
            return
    with _client_settings(QUIET):  # the server is up, and may take long to store a large file
        if (run_id := connection.try_sending(upload)) and lookups_in:
            log.info("MLflow has the model as runs:/%s/model", run_id)


@contextlib.contextmanager
def _client_settings(settings: Mapping[str, str]) -> Iterator[None]:
    added = {name: value for name, value in settings.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)
