"""Runs a stage in one torchrun rank, and handles the rank's logs, signals and exit status."""

import contextlib
import ctypes
import gc
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import NoReturn, TextIO

from xdeepfm.configs.errors import JobError, UserError, portable_error
from xdeepfm.jobs.console import exit_status, log_to_output, show_error, show_progress
from xdeepfm.jobs.supervisor import Supervisor
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts import owned
from xdeepfm.pipelines.artifacts.run import RunFolder
from xdeepfm.pipelines.runtime import extras
from xdeepfm.pipelines.runtime.logs import log_warnings
from xdeepfm.pipelines.storage import naming_full_disks
from xdeepfm.pipelines.training.distributed.launch import LOST_CONTACT, RankTask, report_failure

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
GetTask = Callable[[], RankTask | None]


def main(
    get_task: GetTask,
    warnings: TextIO | None = None,
    failures: TextIO | None = None,
    level: int = logging.INFO,
) -> NoReturn:
    """Runs the task and exits.

    `warnings` and `failures` are files that `xdeepfm train` reads, if it started the ranks.
    """
    is_leader = os.environ.get("RANK", "0") == "0"
    gc.disable()  # until the imports are done
    show_progress(level if is_leader else logging.ERROR, warnings)
    supervisor = Supervisor()
    if supervisor.fork_rank():
        status = exit_status(lambda: _run_recording_errors(get_task, supervisor, failures))
    else:
        status, failure = supervisor.wait()
        if failure:
            report_failure(failure, failures)
            show_error(failure)
    with contextlib.suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)  # after a failure, a normal exit would wait for threads that wait for peers


def _run_recording_errors(
    get_task: GetTask, supervisor: Supervisor, failures: TextIO | None
) -> None:
    """Runs the task under torchrun's `record`, which reports errors and dumps a crash's stack."""
    from torch.distributed.elastic.multiprocessing.errors import record

    @record
    def work() -> None:
        try:
            with extras.naming_missing_extras(), naming_full_disks():
                if task := get_task():
                    _run_task(task, supervisor)
        except UserError as error:
            report_failure(error, failures)
            raise portable_error(error) from None

    work()


def _run_task(task: RankTask, supervisor: Supervisor) -> None:
    import torch

    from xdeepfm.pipelines.training.distributed.ranks import is_lost_contact

    storage.configure(task.config.storage)
    if task.import_root:
        sys.path.append(task.import_root)
    _keep_freed_memory()
    output, name = task.config.output, f"{task.stage}-rank{os.environ.get('RANK', 0)}"
    url = RunFolder(output).log_url(name)
    with (
        log_to_output(output, owned.RUN, name) as path,
        supervisor.watching(path, url, task.config.storage),
    ):
        extras.check_fbgemm(torch.cuda.is_available(), task.config.train.device)
        try:
            _run_stage(task)
        except RuntimeError as error:
            if not is_lost_contact(error):
                raise
            raise JobError(f"{LOST_CONTACT} The details are in {url}") from error


def _run_stage(task: RankTask) -> None:
    from xdeepfm.pipelines.training import stages
    from xdeepfm.pipelines.training.distributed.ranks import join_ranks

    # A collection that walks torch's million objects stalls this rank, and so all the others.
    gc.freeze()
    gc.enable()
    with join_ranks(task.config.train, task.store_file) as ranks:
        if task.stage == "evaluate":
            metrics = stages.evaluate(task.config, ranks)
        else:
            stop = threading.Event()
            for number in (signal.SIGTERM, signal.SIGINT):  # until now there is nothing to save
                signal.signal(number, lambda *_: stop.set())
            metrics = stages.train(task.config, ranks, stop.is_set, task.parent, task.cutoffs)
    if task.logs_warnings:
        log_warnings(metrics["warnings"])


def _keep_freed_memory() -> None:
    """Makes glibc keep freed memory, so that a step does not page-fault its tensors in again."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 2**25)
        mallopt(_M_TRIM_THRESHOLD, 2**28)
