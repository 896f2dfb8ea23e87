"""Puts the server together: its workers, the request log's writer and the shadow."""

import contextlib
import functools
import gc
import ipaddress
import logging
import socket

import torch

from xdeepfm.pipelines.runtime.extras import naming_missing_extras
from xdeepfm.pipelines.scoring.server import request_log, shadow, worker
from xdeepfm.pipelines.scoring.server.limits import raise_open_file_limit
from xdeepfm.pipelines.scoring.server.samples import SampleQueue, Sampler, Samplers
from xdeepfm.pipelines.scoring.server.settings import Settings
from xdeepfm.pipelines.scoring.server.statistics import LOG, SHADOW, Board
from xdeepfm.pipelines.scoring.server.supervisor import Child, Job, Supervisor, listen
from xdeepfm.pipelines.storage import naming_full_disks

log = logging.getLogger(__name__)


def serve(settings: Settings, host: str, port: int) -> None:
    """Serves until a signal arrives, and returns once the requests in flight are answered."""
    raise_open_file_limit()
    with listen(host, port) as listener, Supervisor(listener, _children(settings)) as supervisor:
        host, port = listener.getsockname()[:2]
        if not (settings.token or ipaddress.ip_address(host).is_loopback):
            log.warning("Anyone who can reach %s can use this server. Set XDEEPFM_TOKEN.", host)
        supervisor.start()
        log.info("Listening on http://%s:%d", f"[{host}]" if ":" in host else host, port)
        with contextlib.suppress(KeyboardInterrupt):
            supervisor.run()
    log.info("Stopped.")


def _children(settings: Settings) -> list[Child]:
    board, children, queues = Board(), [], {}

    def add(name: str, job: Job, is_worker: bool = False, is_quiet: bool = False) -> None:
        children.append(Child(name, functools.partial(_in_child, job, is_quiet), is_worker))

    if settings.log_url:
        queues[LOG] = queue = SampleQueue(settings.log_share)
        job = functools.partial(request_log.write, settings.log_url, queue, board.recorder())
        add("writer of the request log", job)
    if settings.shadow_url:
        queues[SHADOW] = queue = SampleQueue(settings.shadow_share)
        add("shadow", functools.partial(shadow.score, settings, queue, board.recorder()))
    for number in range(1, settings.workers + 1):
        recorder = board.recorder()
        samplers = Samplers({use: Sampler(use, queue, recorder) for use, queue in queues.items()})
        job = functools.partial(worker.work, settings, recorder, samplers)
        add(f"worker {number}", job, is_worker=True, is_quiet=number > 1)
    return children


def _in_child(job: Job, is_quiet: bool, channel: socket.socket, is_restart: bool) -> None:
    gc.freeze()  # a collection over torch's modules would hold up a request, and copy shared pages
    torch.set_num_threads(1)  # the cores are used for concurrent requests
    if is_quiet:  # one worker is enough to say which version is served
        logging.getLogger("xdeepfm").setLevel(logging.WARNING)
    with naming_missing_extras(), naming_full_disks():
        job(channel, is_restart)
