"""Records the time, memory and disk that each stage used, from which `xdeepfm plan` scales up.

They differ from run to run, so they are in no manifest, and nothing else depends on them.
"""

from typing import Any, TypedDict

from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts.dataset import StoredDataset
from xdeepfm.pipelines.artifacts.manifests import read_record
from xdeepfm.pipelines.storage.stores import locate


class EngineUsage(TypedDict):
    on_spark: bool
    cores: int  # that could run tasks at once
    core_seconds: float  # summed over the tasks
    scratch_bytes: int | None  # the most that Spark's shuffles and cached rows hold at once


class PreprocessUsage(TypedDict):
    """The content of a build's seconds.json."""

    preprocessing: float  # the wall time, in seconds
    engine: EngineUsage | None  # None through Spark Connect, which shows no task's time
    input_bytes: int
    work_bytes: int  # the most that the build's temporary files took at once
    stored_bytes: dict[str, int]  # by the build's subfolder


class TrainingUsage(TypedDict):
    """What training used beyond its loop, whose times are in `Progress.seconds`."""

    device_name: str
    ranks_per_node: int
    threads: int  # of each rank
    peak_bytes: int  # the resident memory of the fullest rank
    table_bytes: int  # on the fullest rank, with their optimiser state
    # Of `starting` the process and building the model, `filling` the tables, the `first_step`
    # (which the loop counts too), `finishing` the last save, `loading` the best checkpoint, and
    # `evaluating` it.
    seconds: dict[str, float]


class ExportUsage(TypedDict):
    """The content of export.json."""

    writing_seconds: float  # of the bundle, and of its check
    starting_seconds: float  # of importing torch
    report_seconds: float
    bundle_bytes: int


def write_preprocess_usage(
    build: str, seconds: float, engine: EngineUsage | None, input_bytes: int, work_bytes: int
) -> None:
    stored = {name: _folder_bytes(storage.join(build, name)) for name in storage.names(build)}
    usage: PreprocessUsage = {
        "preprocessing": seconds,
        "engine": engine,
        "input_bytes": input_bytes,
        "work_bytes": work_bytes,
        "stored_bytes": {name: size for name, size in stored.items() if size},
    }
    storage.write_json(storage.join(build, "seconds.json"), usage)


def read_preprocess_usage(dataset: StoredDataset) -> PreprocessUsage | None:
    """Returns None for a dataset of an earlier release, which stored only the wall time."""
    url = storage.join(dataset.build_url, "seconds.json")
    usage: Any = read_record(url) if storage.exists(url) else {}
    return usage if "engine" in usage else None


def _folder_bytes(url: str) -> int:
    size = 0
    for name, entry in storage.entries(*locate(url), url):
        is_folder = entry["type"] == "directory"
        size += _folder_bytes(storage.join(url, name)) if is_folder else entry["size"]
    return size
