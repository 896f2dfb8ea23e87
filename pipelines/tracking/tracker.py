"""Sends a run to MLflow as it goes. Whatever the server does, the job is only warned."""

import contextlib
import copy
import importlib.util
import logging
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from xdeepfm.configs.errors import JobError
from xdeepfm.configs.schema import Config
from xdeepfm.configs.secrets import redact
from xdeepfm.pipelines.artifacts.bundle import Bundle
from xdeepfm.pipelines.artifacts.checkpoint import Progress
from xdeepfm.pipelines.artifacts.run import RunFolder
from xdeepfm.pipelines.storage import Json

if TYPE_CHECKING:
    from xdeepfm.pipelines.tracking.record import Record

log = logging.getLogger(__name__)
SEND_SECONDS = 10
# Both apply unless the user sets them. By default the client tries a dead server for minutes.
SHORT_WAITS = {"MLFLOW_HTTP_REQUEST_TIMEOUT": "20", "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1"}
QUIET = {"MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true", "MLFLOW_DISABLE_TELEMETRY": "true"}


def require_client(config: Config) -> None:
    if config.mlflow.uri and not all(map(importlib.util.find_spec, ["mlflow", "pandas"])):
        raise JobError("mlflow.uri needs MLflow's client. Install xdeepfm's mlflow extra.")


class _Connection:
    def __init__(self, config: Config, run: str) -> None:
        self._config, self._run = config, run
        self._record: Record | None = None
        self._has_warned = False

    def attempt(self, send: Callable[["Record"], None]) -> str | None:
        """Returns the MLflow run's id, or None if the server did not take everything."""
        try:
            from xdeepfm.pipelines.tracking.record import Record

            self._record = self._record or Record(self._config, self._run)
            send(self._record)
        except Exception as error:  # the client's, those of its libraries, and a store's
            if not self._has_warned:
                self._has_warned = True
                log.warning(
                    redact(f"MLflow at {self._config.mlflow.uri} did not take this run: ")
                    + redact(" ".join(str(error).split()))[:200]
                    + ". The job goes on, and `xdeepfm export` sends what is lacking."
                )
            return None
        return self._record.id


class Tracker:
    """A thread sends the curves, so training never waits for the server."""

    def __init__(self, config: Config, run: str) -> None:
        self._connection = _Connection(config, run)
        self._curves: tuple[list[list[float]], list[Json]] = [], []
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._keep_sending, daemon=True)
        self.metrics: Json | None = None  # once training has finished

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
                self._connection.attempt(self._send_last)

    def _keep_sending(self) -> None:
        self._connection.attempt(lambda record: record.set_status("RUNNING"))
        while not self._ended.wait(SEND_SECONDS):
            self._connection.attempt(lambda record: record.send_curves(*self._curves))

    def _send_last(self, record: "Record") -> None:
        record.send_curves(*self._curves)
        if self.metrics:
            record.send_results(self.metrics)
        record.set_status("FINISHED" if self.metrics else "FAILED")


def send_export(config: Config, lookups_in: str | None, tags: Mapping[str, Any]) -> None:
    """Sends the report, and all that training could not.

    `lookups_in` is the output that holds the model's lookups. With None, no model is sent.
    """
    folder = RunFolder(config.output)
    bundle = Bundle.read(folder.model_url) if config.mlflow.uri else None
    if bundle is None:
        return
    run = bundle.source["run"]

    def send(record: "Record") -> None:
        training, metrics = folder.read_training(run), folder.read_metrics(run)
        if training and metrics:
            record.send_curves(training["curve"], training["history"])
            record.send_results(metrics)
            record.set_status("FINISHED")
        record.tag({"export.tables": config.export.tables, **tags})

    def upload(record: "Record") -> None:
        record.send_report(folder.report_url)
        if lookups_in:
            record.send_model(bundle, lookups_in)

    connection = _Connection(config, run)
    with _client_settings(QUIET | SHORT_WAITS):
        if not connection.attempt(send):
            return
    with _client_settings(QUIET):  # the server is up, and may take long to store a large file
        if (run_id := connection.attempt(upload)) and lookups_in:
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
