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
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import IO

from xdeepfm.configs.errors import ERRORS, JobError, UserError, portable_error
from xdeepfm.configs.models import is_own_model
from xdeepfm.configs.own_models import import_root
from xdeepfm.configs.schema import Config
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts import owned
from xdeepfm.pipelines.artifacts.results import RunMetrics
from xdeepfm.pipelines.artifacts.run import RunFolder
from xdeepfm.pipelines.artifacts.versions import Parent
from xdeepfm.pipelines.features.forest import open_forest
from xdeepfm.pipelines.resume import runs
from xdeepfm.pipelines.resume.datasets import open_dataset
from xdeepfm.pipelines.resume.schedule import Cutoffs
from xdeepfm.pipelines.runtime import logs

log = logging.getLogger(__name__)
RANK_MODULE = "xdeepfm.jobs.rank"
LOST_CONTACT = "Lost contact with another rank: it died or was cut off."
POLL_SECONDS = 0.2
SAVE_SECONDS = (
    840  # for ranks that are told to stop. torchrun's own 30 would cut a large save short
)
PR_SET_PDEATHSIG = 1
_MFD_CLOEXEC = 1


@dataclass
class RankTask:
    """Tells each rank what to do."""

    stage: str  # "train" or "evaluate"
    config: Config
    parent: Parent | None = None
    logs_warnings: bool = True  # those on the model; or else the caller does, when it has finished
    import_root: str | None = None  # where the caller found a user's own model
    store_file: str | None = None  # where the ranks meet, in place of torchrun's TCP store
    cutoffs: Cutoffs = ()  # a search sets them, to stop a poor trial early


def launch(task: RankTask, needed_next: Sequence[str] = ()) -> RunMetrics:
    """Runs a stage and returns its metrics.

    The modules `needed_next` are imported while the ranks start.
    """
    _refuse_early(task)
    if is_own_model(name := task.config.model.name):
        task = replace(task, import_root=import_root(name))
    _run_ranks(task, needed_next)
    metrics = RunFolder(task.config.output).read_metrics()
    assert metrics is not None
    return metrics


def _refuse_early(task: RankTask) -> None:
    """Makes the checks that the ranks would make, without the seconds that they take to start."""
    config = task.config
    owned.RUN.refuse_foreign_files(config.output)
    dataset = open_dataset(config)
    open_forest(config.model, dataset)
    if task.stage == "train":
        runs.ConfiguredRun.of(config, dataset).checkpoints_to_train()
    else:
        runs.ConfiguredRun.of(config, dataset).trained_checkpoints()
    if importlib.util.find_spec("torch") is None:
        raise ModuleNotFoundError(name="torch")


def _run_ranks(task: RankTask, needed_next: Sequence[str]) -> None:
    """Runs torchrun, and raises the first rank's error.

    On Ctrl-C the ranks save before it is raised.

    torch's TCP store would listen on every interface, with no password. So torchrun and the ranks
    each meet through a file.
    """
    ranks, output = task.config.train.nproc, task.config.output
    defaults = {
        "OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // ranks)),
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(SAVE_SECONDS),
    }
    prctl = ctypes.CDLL(None).prctl
    with contextlib.ExitStack() as stack:
        pickled, rendezvous, store, progress, warnings, failures = (
            stack.enter_context(_file_in_memory()) for _ in range(6)
        )
        with open(_shared_path(pickled), "wb") as file:
            pickle.dump(task, file)
        ranks_stdout = stack.enter_context(open(_shared_path(progress), "ab"))
        torchrun_log = stack.enter_context(logs.log_file(RunFolder(output).log_url("torchrun")))
        command = [
            *(sys.executable, "-P", "-m", "torch.distributed.run"),
            f"--nproc-per-node={ranks}",
            "--rdzv-backend=c10d",
            f"--rdzv-endpoint=/proc/self/fd/{rendezvous.fileno()}",
            "--rdzv-conf=store_type=file,keep_alive_interval=3600",  # each beat grows the file
            "--local-addr=127.0.0.1",
            f"--log-dir={os.devnull}",
            *("-m", RANK_MODULE, *map(_shared_path, [pickled, store, warnings, failures])),
            str(log.getEffectiveLevel()),
        ]
        child = subprocess.Popen(
            command,
            env={**defaults, **os.environ, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"},
            # A terminal gets the ranks' progress bar. A notebook would not show what they print.
            stdout=None if sys.stdout.isatty() else ranks_stdout,
            stderr=torchrun_log,
            pass_fds=[rendezvous.fileno()],
            start_new_session=True,
            # If this process is killed outright, the ranks are told to save and leave.
            preexec_fn=lambda: prctl(PR_SET_PDEATHSIG, signal.SIGTERM),
        )
        interrupted = _wait(child, progress, warnings, list(needed_next))
        failure = _first_failure(failures)
    if interrupted:
        raise KeyboardInterrupt(str(failure or "Stopped by a signal."))
    if child.returncode:
        raise failure or JobError(
            f"A rank ended without a message. The details are in {storage.join(output, 'logs')}"
        )


def _file_in_memory() -> IO[str]:
    """Opens a file with no disk behind it. A config may hold secrets, and the disk may be full."""
    # conda's Python is built without `os.memfd_create`.
    descriptor = ctypes.CDLL(None).memfd_create(b"xdeepfm", _MFD_CLOEXEC)
    return open(descriptor, encoding="utf-8", errors="replace")


def _shared_path(file: IO[str]) -> str:
    """Returns a path by which this user's other processes can open a file in memory."""
    return f"/proc/{os.getpid()}/fd/{file.fileno()}"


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


def report_failure(error: UserError, failures: IO[str] | None) -> None:
    """A rank calls this to send its error to the process that launched it."""
    if failures:
        sent = portable_error(error)
        failures.write(json.dumps([type(sent).__name__, str(sent)]) + "\n")
        failures.flush()


def _first_failure(failures: IO[str]) -> UserError | None:
    """Returns the error that caused the others. Most ranks only say that they lost contact."""
    errors = [ERRORS[name](message) for name, message in map(json.loads, failures)]
    return min(errors, key=lambda error: LOST_CONTACT in str(error), default=None)
