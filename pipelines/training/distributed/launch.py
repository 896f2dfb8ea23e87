"""Starts a stage's ranks on this machine, through torchrun. It imports no torch itself."""

import contextlib
import ctypes
import importlib.util
import json
import logging
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

from xdeepfm.configs.errors import ERRORS, JobError, UserError
from xdeepfm.configs.models import is_own_model
from xdeepfm.configs.own_models import import_root
from xdeepfm.configs.schema import Config
from xdeepfm.pipelines.artifacts import layouts
from xdeepfm.pipelines.artifacts.run import RunFolder
from xdeepfm.pipelines.artifacts.versions import Parent
from xdeepfm.pipelines.features.forest import open_forest
from xdeepfm.pipelines.io import logs, storage
from xdeepfm.pipelines.io.storage import Json
from xdeepfm.pipelines.resume import runs
from xdeepfm.pipelines.resume.datasets import open_dataset

log = logging.getLogger(__name__)
RANK_MODULE = "xdeepfm.jobs.rank"
LOST_CONTACT = "Lost contact with another rank: it died or was cut off."
POLL_SECONDS = 0.2
SAVE_SECONDS = (
    840  # for ranks that are told to stop. torchrun's own 30 would cut a large save short
)
_PR_SET_PDEATHSIG = 1
_MFD_CLOEXEC = 1


@dataclass
class RankTask:
    """What each rank is to do."""

    stage: str  # "train" or "evaluate"
    config: Config
    parent: Parent | None = None
    logs_warnings: bool = True  # those on the model; or else the caller does, when it has finished
    import_root: str | None = None  # where the caller found a user's own model


def launch(task: RankTask, needed_next: Sequence[str] = ()) -> Json:
    """Returns the run's metrics. The modules `needed_next` are imported while the ranks start."""
    _refuse_early(task)
    if is_own_model(name := task.config.model.name):
        task = replace(task, import_root=import_root(name))
    _run_ranks(task, needed_next)
    metrics = RunFolder(task.config.output).read_metrics()
    assert metrics is not None
    return metrics


def _refuse_early(task: RankTask) -> None:
    """The ranks check all of this too, but take seconds to start."""
    config = task.config
    layouts.RUN.refuse_others(config.output)
    dataset = open_dataset(config)
    open_forest(config.model, dataset)
    if task.stage == "train":
        runs.series_to_train(config, dataset)
    else:
        runs.trained_series(config, dataset)
    if importlib.util.find_spec("torch") is None:
        raise ModuleNotFoundError(name="torch")


def _run_ranks(task: RankTask, needed_next: Sequence[str]) -> None:
    """Raises the first rank's error. On Ctrl-C the ranks save, and then that is raised again."""
    ranks, output = task.config.train.nproc, task.config.output
    defaults = {
        "OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // ranks)),
        "GLOO_SOCKET_IFNAME": "lo",
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(SAVE_SECONDS),
    }
    prctl = ctypes.CDLL(None).prctl
    with (
        tempfile.TemporaryDirectory() as reports,
        open(os.path.join(reports, "warnings"), "w+", encoding="utf-8") as warnings,
        open(os.path.join(reports, "progress"), "w+", encoding="utf-8") as progress,
        open(progress.name, "ab") as ranks_stdout,
        logs.log_file(RunFolder(output).log_url("torchrun")) as torchrun_log,
        _in_memory(task) as task_path,
    ):
        command = [
            *(sys.executable, "-P", "-m", "torch.distributed.run"),
            f"--nproc-per-node={ranks}",
            "--rdzv-backend=c10d",
            "--rdzv-endpoint=127.0.0.1:0",
            "--local-addr=127.0.0.1",
            f"--log-dir={reports}",
            *("-m", RANK_MODULE, task_path, warnings.name, str(log.getEffectiveLevel())),
        ]
        child = subprocess.Popen(
            command,
            env=defaults | dict(os.environ),
            # A terminal gets the ranks' progress bar. A notebook would not show what they print.
            stdout=None if sys.stdout.isatty() else ranks_stdout,
            stderr=torchrun_log,
            start_new_session=True,
            # If this process is killed outright, the ranks are told to save and leave.
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),
        )
        interrupted = _wait(child, progress, warnings, list(needed_next))
        failure = _first_failure(Path(reports))
    if interrupted:
        raise KeyboardInterrupt(str(failure or "Stopped by a signal."))
    if child.returncode:
        raise failure or JobError(
            "A rank ended without a message, perhaps for want of memory. The details are in "
            f"{storage.join(output, 'logs')}"
        )


@contextlib.contextmanager
def _in_memory(task: RankTask) -> Iterator[str]:
    """A path that the ranks can read. A config may hold secrets, so it is on no disk."""
    # conda's Python is built without `os.memfd_create`.
    descriptor = ctypes.CDLL(None).memfd_create(b"xdeepfm-task", _MFD_CLOEXEC)
    with open(descriptor, "wb") as file:
        pickle.dump(task, file)
        file.flush()
        yield f"/proc/{os.getpid()}/fd/{file.fileno()}"


def _wait(
    child: subprocess.Popen[bytes], progress: IO[str], warnings: IO[str], modules: list[str]
) -> bool:
    """Passes on the ranks' messages until they have all ended. Returns whether Ctrl-C came."""
    interrupted, running = False, True
    while running:
        try:
            if modules and not interrupted:
                with contextlib.suppress(Exception):  # the stage that needs it will say
                    importlib.import_module(modules.pop(0))
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(POLL_SECONDS)
            running = child.returncode is None
            for line in progress.readlines():
                log.info("%s", line.rstrip("\n"))
            for line in warnings.readlines():
                log.warning("%s", line.rstrip("\n").removeprefix(logs.WARNING))
        except KeyboardInterrupt:
            interrupted = True
            child.terminate()
    return interrupted


def _first_failure(reports: Path) -> UserError | None:
    """From the files that torchrun's `record` writes. Most ranks only say that they lost one."""
    failures = []
    for path in sorted(reports.rglob("error.json")):
        with contextlib.suppress(ValueError):  # the rank was killed as it wrote
            name, _, message = json.loads(path.read_text())["message"]["message"].partition(": ")
            if name in ERRORS:
                failures.append(ERRORS[name](message))
    return min(failures, key=lambda error: LOST_CONTACT in str(error), default=None)
