"""The small files in a run's folder: its config, metrics, training record and trial rows."""

import gzip
import logging
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NotRequired, TypedDict

import pyarrow as pa
import yaml

from xdeepfm.configs.loader import dump_config
from xdeepfm.configs.schema import Config
from xdeepfm.configs.syntax import Tree
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts import owned
from xdeepfm.pipelines.artifacts.checkpoint import Validation
from xdeepfm.pipelines.artifacts.manifests import read_record
from xdeepfm.pipelines.artifacts.results import RunMetrics
from xdeepfm.pipelines.artifacts.usage import ExportUsage, TrainingUsage
from xdeepfm.pipelines.storage import ownership

log = logging.getLogger(__name__)
_REMEDY = "Delete it, and run the `train` stage again, which keeps what it has trained."


class TrainingRecord(TypedDict):
    """The content of training.json."""

    ranks: int
    device: str
    precision: str
    fused: bool | None  # whether the CIN ran on its fused kernels
    cuda_graphs: bool
    parameters: int
    steps_per_epoch: int
    curve: list[list[float]]  # this and the next two are copied from `Progress`
    seconds: dict[str, float]
    history: list[Validation]
    plan: Sequence[Mapping[str, Any]]  # the `TablePlan` of each sharded embedding table
    usage: NotRequired[TrainingUsage]


@dataclass(frozen=True)
class RunFolder:
    """A run's output folder. In its methods, `run` is the fingerprint `Checkpoint.run`."""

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

    def read_config(self) -> Tree | None:
        """Returns the config as it was saved, which may lack keys that were added since."""
        if not storage.exists(self.config_url):
            return None
        return yaml.safe_load(storage.read_bytes(self.config_url))

    def write_metrics(self, metrics: RunMetrics, run: str) -> None:
        self._write("metrics.json", metrics, run)

    def read_metrics(self, run: str | None = None) -> RunMetrics | None:
        return self._read("metrics.json", run)

    def write_training(self, record: TrainingRecord, run: str) -> None:
        self._write("training.json", record, run)

    def read_training(self, run: str | None = None) -> TrainingRecord | None:
        return self._read("training.json", run)

    def write_export(self, usage: ExportUsage, run: str) -> None:
        self._write("export.json", usage, run)

    def read_export(self) -> ExportUsage | None:
        return self._read("export.json", None)

    def _write(self, name: str, content: Mapping[str, object], run: str) -> None:
        storage.write_json(storage.join(self.url, name), {**content, "run": run})

    def _read(self, name: str, run: str | None) -> Any:
        """Returns None if the file is missing, or if it belongs to another run than `run`."""
        url = storage.join(self.url, name)
        if not storage.exists(url):
            return None
        content = read_record(url, _REMEDY)
        # Format version 1 does not name the run, but its folders never hold more than one.
        stored_run = content.pop("run", run)
        return content if run in (None, stored_run) else None


# Trial rows are a sample of a log's raw rows, on which a model is tested before it serves. They
# have only the columns that the model reads, and lie outside the bundle, which may be shared.
# `folder` is a dataset's build or a run's output, and `dataset` is the dataset's fingerprint.


def write_trial_rows(folder: str, dataset: str, rows: pa.RecordBatch) -> None:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, rows.schema) as writer:
        writer.write_batch(rows)
    with storage.create(_trial_rows_url(folder, dataset)) as file:
        file.write(gzip.compress(sink.getvalue().to_pybytes(), 1, mtime=0))  # gzip adds a CRC-32


def read_trial_rows(folder: str, dataset: str) -> pa.RecordBatch | None:
    """Returns None if there are no trial rows, as for a bundle that was copied alone."""
    url = _trial_rows_url(folder, dataset)
    if not storage.exists(url):
        return None
    try:
        return pa.ipc.open_stream(gzip.decompress(storage.read_bytes(url))).read_next_batch()
    except (gzip.BadGzipFile, EOFError, zlib.error, pa.ArrowInvalid):
        log.warning("%s is damaged, so the model is tried on an empty row. Delete that file.", url)
        return None


def remove_other_trial_rows(folder: str, dataset: str) -> None:
    url = storage.join(folder, owned.TRIAL_ROWS_NAME)
    ownership.remove(url, owned.TRIAL_ROWS, keep=lambda name: name.startswith(dataset))


def _trial_rows_url(folder: str, dataset: str) -> str:
    return storage.join(folder, owned.TRIAL_ROWS_NAME, f"{dataset}.arrow.gz")
