"""Runs the application under uvicorn, until a signal stops it."""

import contextlib
import gc
import ipaddress
import logging
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
import uvicorn

from xdeepfm.configs.errors import UserError
from xdeepfm.pipelines.scoring.server.app import Limits, Routes
from xdeepfm.pipelines.scoring.server.connections import (
    IDLE_SECONDS,
    LimitedConnection,
    allow_open_files,
)
from xdeepfm.pipelines.scoring.server.current import CurrentModel

log = logging.getLogger(__name__)
DRAIN_SECONDS = 30  # for the requests in flight, after a signal


def listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address[:2], family=family)
    except (OSError, UnicodeError) as error:
        raise UserError(f"Cannot listen on {host}, port {port}: {error}.") from None
    # Connections inherit this. Without it an answer's body waits for the client's delayed ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def serve(
    current: CurrentModel,
    listener: socket.socket,
    limits: Limits,
    token: str | None,
    threads: int,
    poll_seconds: float,
) -> None:
    """Returns once the requests in flight have been answered."""
    host, port = listener.getsockname()[:2]
    if not (token or ipaddress.ip_address(host).is_loopback):
        log.warning("Anyone who can reach %s can use this server. Set XDEEPFM_TOKEN.", host)
    allow_open_files()
    torch.set_num_threads(1)  # the cores go to requests side by side
    stopped = threading.Event()
    threading.Thread(target=current.follow, args=(poll_seconds, stopped), daemon=True).start()
    with ThreadPoolExecutor(threads) as workers:
        config = uvicorn.Config(
            Routes(current, workers, limits, token).application(),
            http=LimitedConnection,
            log_level="warning",
            lifespan="off",
            ws="none",
            server_header=False,
            timeout_keep_alive=IDLE_SECONDS,
            timeout_graceful_shutdown=DRAIN_SECONDS,
        )
        gc.freeze()  # a full collection over torch's modules would hold up a request
        log.info("Listening on http://%s:%d", f"[{host}]" if ":" in host else host, port)
        with contextlib.suppress(KeyboardInterrupt):  # uvicorn raises the signal again at its end
            uvicorn.Server(config).run([listener])
    stopped.set()
    log.info("Stopped.")
