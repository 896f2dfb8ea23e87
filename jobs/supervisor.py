"""Reports a rank that dies without a message, as from an abort in C++ or for lack of memory.

Such a rank can neither print its cause nor upload its log. So the process that torchrun starts
forks the rank, and waits for it.
"""

import contextlib
import ctypes
import mmap
import os
import pickle
import re
import shutil
import signal
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from xdeepfm.configs.errors import JobError
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.runtime import logs, memory
from xdeepfm.pipelines.training.distributed.launch import PR_SET_PDEATHSIG

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
FORWARDED_SIGNALS = (*STOP_SIGNALS, signal.SIGABRT, signal.SIGUSR1, signal.SIGUSR2)
TAIL_BYTES = 2**18
MAX_QUOTED_CHARACTERS = 400
# Such a line may be hours older than the rank's death, so it is never quoted as the cause.
_ROUTINE_LOG_LINE = re.compile(r"\b[IW]\d{4} |INFO|(?i:warn)")


@dataclass
class RankLog:
    path: str  # on this machine
    start: int  # the bytes before this are from earlier jobs
    url: str
    storage_options: dict[str, Any]


class Supervisor:
    def __init__(self) -> None:
        # The rank records its open log in shared memory, so that storage secrets reach no disk.
        self._shared = mmap.mmap(-1, 2**20)
        self._publish_log(None)
        self._oom_kills = memory.oom_kills()
        self._pid = 0
        self._was_told_to_stop = False

    def fork_rank(self) -> bool:
        """Returns True in the new process, which is the rank, and False in the supervisor."""
        supervisor, self._pid = os.getpid(), os.fork()
        if self._pid:
            for number in FORWARDED_SIGNALS:
                signal.signal(number, self._forward_signal)
            return False
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != supervisor:
            os._exit(1)
        return True

    @contextlib.contextmanager
    def watching(self, path: str, url: str, storage_options: dict[str, Any]) -> Iterator[None]:
        """Tells the supervisor which log the rank is writing. The rank calls this."""
        self._publish_log(RankLog(path, os.path.getsize(path), url, storage_options))
        try:
            yield
        finally:
            self._publish_log(None)

    def wait(self) -> tuple[int, JobError | None]:
        """Returns the exit status, and the rank's failure if it could not report that itself."""
        code = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
        self._pid = 0
        log: RankLog | None = pickle.loads(self._shared)
        if code >= 0 and log is None:
            return code, None
        output = _read_tail(log) if log else ""
        message = self._describe_death(code, output)
        if log:
            message += f" The details are in {_save_log(log, message)}"
        # A stop signal kills a rank that has not begun to train. That is not a failure to report.
        was_stopped = self._was_told_to_stop and -code in STOP_SIGNALS
        return 1, None if was_stopped else JobError(message)

    def _describe_death(self, code: int, output: str) -> str:
        rank = f"Rank {os.environ.get('RANK', 0)}"
        if code >= 0:
            return f"{rank} died with status {code}.{_quote_last_output(output)}"
        if -code == signal.SIGKILL and memory.oom_kills() > self._oom_kills:
            return (
                f"{rank} ran out of memory, and the system killed it. Lower train.batch_size or "
                "model.dim, or give the job more memory."
            )
        death = f"{rank} died of signal {-code} ({signal.strsignal(-code)})"
        if -code in (signal.SIGKILL, *STOP_SIGNALS):
            return f"{death}, which a user, a scheduler or another program sent."
        crashed = re.search(r'^Current thread.*\n +File "(.*)", line (\d+)', output, re.MULTILINE)
        place = f" at {crashed[1]}:{crashed[2]}" if crashed else ""
        return f"{death}{place}.{_quote_last_output(output)}"

    def _publish_log(self, log: RankLog | None) -> None:
        content = pickle.dumps(log)
        self._shared[: len(content)] = content

    def _forward_signal(self, number: int, _: object) -> None:
        self._was_told_to_stop |= number in STOP_SIGNALS
        if self._pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, number)


def _read_tail(log: RankLog) -> str:
    with contextlib.suppress(OSError), open(log.path, "rb") as file:
        file.seek(max(log.start, os.path.getsize(log.path) - TAIL_BYTES))
        return file.read().decode(errors="replace")
    return ""


def _quote_last_output(output: str) -> str:
    """Quotes an uncaught C++ exception, or else the last line before Python's dump of the stack."""
    output = output.partition("Fatal Python error")[0]
    lines = re.findall(r"what\(\): *(.+)", output) or output.strip().splitlines()
    # An indented line belongs to the message above it, as a Python warning's line of source does.
    starts = [line for line in lines if not line[:1].isspace()]
    if not starts or _ROUTINE_LOG_LINE.search(starts[-1]):
        return ""
    return f' Its last output was "{lines[-1].strip()[:MAX_QUOTED_CHARACTERS]}".'


def _save_log(log: RankLog, message: str) -> str:
    """Appends the message to the log, uploads the log if it is remote, and returns its location."""
    with contextlib.suppress(OSError), open(log.path, "a", encoding="utf-8") as file:
        print(f"\n{message}", file=file)
    storage.configure(log.storage_options)
    if log.path == storage.local_path(log.url):
        return log.url
    if not logs.upload(log.path, log.url):
        return log.path
    shutil.rmtree(os.path.dirname(log.path))
    return log.url
