"""The server's first process. It starts the others, keeps them running, and deals out connections.

It holds no model and starts no thread, so it is always safe to fork. Each child has a channel to
it, whose end tells the child to finish. So no child outlives it, even if it is killed.
"""

import contextlib
import json
import logging
import os
import selectors
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NoReturn

from xdeepfm.configs.errors import ERRORS, JobError, UserError, portable_error
from xdeepfm.configs.secrets import redact

log = logging.getLogger(__name__)
BACKLOG = 2048  # connections that wait for a worker
RESTART_SECONDS = 1.0
STOP_SECONDS = 40  # after which a child that was told to finish is killed
# What a child tells the supervisor. Anything else is the JSON of an error.
STARTED, HAS_MODEL, CLOSED = b"started", b"model", b"closed"
_SIGNALS = {signal.SIGINT, signal.SIGTERM}
_MESSAGE_BYTES = 2**16

# Is given the child's end of the channel, and whether it replaces a child that has died.
Job = Callable[[socket.socket, bool], None]


@dataclass(eq=False)
class Child:
    name: str
    job: Job
    takes_connections: bool = False
    pid: int = 0
    channel: socket.socket | None = None
    has_started: bool = False
    has_model: bool = False
    connections: int = 0
    restart_at: float | None = None


def listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address[:2], family=family, backlog=BACKLOG)
    except (OSError, UnicodeError) as error:
        raise UserError(f"Cannot listen on {host}, port {port}: {error}.") from None
    # Connections inherit this. Without it a response's body waits for the client's delayed ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.setblocking(False)
    return listener


def tell(channel: socket.socket, message: bytes) -> None:
    """Sends a child's message, unless the supervisor has gone."""
    with contextlib.suppress(OSError):
        channel.send(message)


class Supervisor:
    """Runs the children within a `with` block, at the end of which they finish their work."""

    def __init__(self, listener: socket.socket, children: Sequence[Child]) -> None:
        self._listener, self._children = listener, children
        self._selector = selectors.PollSelector()  # a forked child would share an epoll's state
        self._accepted: socket.socket | None = None  # a connection that no worker has taken yet

    def __enter__(self) -> "Supervisor":
        return self

    def __exit__(self, *_: object) -> None:
        self._listener.close()
        try:
            # The workers finish first, so that the others get all that they send.
            self._stop([child for child in self._children if child.takes_connections])
            self._stop(self._children)
        finally:
            for child in self._children:
                if child.pid:
                    os.kill(child.pid, signal.SIGKILL)
                    self._reap(child)

    def start(self) -> None:
        """Returns once every child has started. It raises the error of one that cannot."""
        for child in self._children:
            self._fork(child, is_restart=False)
        while not all(child.has_started for child in self._children):
            for key, _ in self._selector.select():
                if error := self._hear(key.data):
                    raise error

    def run(self) -> NoReturn:
        """Serves until it is interrupted."""
        self._selector.register(self._listener, selectors.EVENT_READ)
        while True:
            is_restarting = any(child.restart_at for child in self._children)
            for key, _ in self._selector.select(0.1 if is_restarting or self._accepted else None):
                if key.data and (error := self._hear(key.data)):
                    log.warning("%s It is started again.", error)
                    key.data.restart_at = time.monotonic() + RESTART_SECONDS
            for child in self._children:
                if child.restart_at and child.restart_at <= time.monotonic() and not child.pid:
                    self._fork(child, is_restart=True)
            if not self._deal():
                time.sleep(0.01)

    def _deal(self) -> bool:
        """Gives each new connection to the worker with the fewest, and says whether all went."""
        while True:
            try:
                self._accepted = accepted = self._accepted or self._listener.accept()[0]
            except OSError as error:  # such as a lack of descriptors
                return isinstance(error, BlockingIOError | ConnectionAbortedError)
            workers = [c for c in self._children if c.takes_connections and c.has_started]
            for worker in sorted(workers, key=lambda each: (not each.has_model, each.connections)):
                assert worker.channel is not None
                with contextlib.suppress(OSError):  # it has just died, or its channel is full
                    socket.send_fds(worker.channel, [b"+"], [accepted.fileno()])
                    worker.connections += 1
                    break
            else:
                return False
            accepted.close()
            self._accepted = None

    def _hear(self, child: Child) -> UserError | None:
        """Takes one of a child's messages, and returns an error if the child has failed."""
        assert child.channel is not None
        try:
            message = child.channel.recv(_MESSAGE_BYTES)
        except ConnectionResetError:
            message = b""
        if message in (STARTED, HAS_MODEL, CLOSED):
            child.has_started |= message == STARTED
            child.has_model |= message == HAS_MODEL
            child.connections -= message == CLOSED
            return None
        code = self._reap(child)
        if message:
            name, text = json.loads(message)
            return ERRORS[name](text)
        cause = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
        return JobError(f"The server's {child.name} {cause}.")

    def _stop(self, children: Sequence[Child]) -> None:
        for child in children:
            if child.channel and child.has_started:
                child.channel.shutdown(socket.SHUT_WR)
        with contextlib.suppress(KeyError, ValueError):  # it never was, or is no longer, registered
            self._selector.unregister(self._listener)
        deadline = time.monotonic() + STOP_SECONDS
        while any(child.has_started for child in children) and time.monotonic() < deadline:
            for key, _ in self._selector.select(1):
                self._hear(key.data)

    def _reap(self, child: Child) -> int:
        """Waits for a child that is ending, and returns its exit code."""
        assert child.channel is not None
        self._selector.unregister(child.channel)
        child.channel.close()
        pid, child.pid, child.channel, child.connections = child.pid, 0, None, 0
        child.has_started = child.has_model = False
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    def _fork(self, child: Child, is_restart: bool) -> None:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        sys.stdout.flush()
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        try:
            if not (pid := os.fork()):
                for held in (
                    ours,
                    self._listener,
                    self._accepted,
                    *(c.channel for c in self._children),
                ):
                    if held:
                        held.close()
                _run_child(child.job, theirs, is_restart)
            theirs.close()
            ours.setblocking(False)
            child.pid, child.channel, child.restart_at = pid, ours, None
            self._selector.register(ours, selectors.EVENT_READ, child)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


def _run_child(job: Job, channel: socket.socket, is_restart: bool) -> NoReturn:
    """Runs with the signals still blocked. Ctrl-C reaches every process, and they stop in order."""
    status = 1
    try:
        job(channel, is_restart)
        status = 0
    except UserError as error:
        portable = portable_error(error)
        tell(channel, json.dumps([type(portable).__name__, str(portable)[:4000]]).encode())
    except Exception:
        print(redact(traceback.format_exc()), file=sys.stderr, flush=True)
    finally:
        os._exit(status)
