"""A worker process, which follows the current model and answers the connections it is given."""

import asyncio
import contextlib
import functools
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import uvicorn

from xdeepfm.pipelines.scoring.server.app import Routes
from xdeepfm.pipelines.scoring.server.limits import IDLE_SECONDS, LimitedConnection
from xdeepfm.pipelines.scoring.server.reloading import CurrentModel
from xdeepfm.pipelines.scoring.server.samples import Samplers
from xdeepfm.pipelines.scoring.server.settings import Settings
from xdeepfm.pipelines.scoring.server.statistics import Recorder
from xdeepfm.pipelines.scoring.server.supervisor import CLOSED, HAS_MODEL, STARTED, tell

DRAIN_SECONDS = 30  # the time that requests in flight get to finish after a signal


def work(
    settings: Settings,
    recorder: Recorder,
    samplers: Samplers,
    channel: socket.socket,
    is_restart: bool,
) -> None:
    """Serves until the channel ends, and returns once the requests in flight are answered."""
    current = CurrentModel(settings.url, settings.allow)
    current.start(settings.wait or is_restart, settings.poll_seconds)
    recorder.start(current)

    def tell_of_model() -> None:
        current.has_loaded.wait()
        tell(channel, HAS_MODEL)

    threading.Thread(target=tell_of_model, daemon=True).start()
    with samplers, ThreadPoolExecutor(settings.threads) as threads:
        config = uvicorn.Config(
            Routes(current, threads, settings, recorder, samplers).application(),
            http=LimitedConnection,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            lifespan="off",
            ws="none",
            server_header=False,
            timeout_keep_alive=IDLE_SECONDS,
            timeout_graceful_shutdown=DRAIN_SECONDS,
        )
        _ChannelServer(config, channel).run([])


class _ChannelServer(uvicorn.Server):
    """Takes its connections from the supervisor, and stops when the supervisor says so."""

    def __init__(self, config: uvicorn.Config, channel: socket.socket) -> None:
        super().__init__(config)
        self._channel = channel
        self._opening: set[asyncio.Task[object]] = set()  # the loop holds its tasks only weakly

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        asyncio.get_running_loop().add_reader(self._channel, self._take_connection)
        tell(self._channel, STARTED)

    def _take_connection(self) -> None:
        loop, message, descriptors = asyncio.get_running_loop(), b"", list[int]()
        with contextlib.suppress(ConnectionResetError):
            message, descriptors, *_ = socket.recv_fds(self._channel, 1, 1)
        if not message:
            loop.remove_reader(self._channel)
            self.should_exit = True
        elif not descriptors:  # this process has no room for another
            tell(self._channel, CLOSED)
        for descriptor in descriptors:
            connection = socket.socket(fileno=descriptor)
            task = loop.create_task(loop.connect_accepted_socket(self._protocol, connection))
            self._opening.add(task)
            task.add_done_callback(self._opening.discard)

    def _protocol(self) -> LimitedConnection:
        on_close = functools.partial(tell, self._channel, CLOSED)
        return LimitedConnection(self.config, self.server_state, {}, on_close=on_close)
