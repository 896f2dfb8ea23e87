"""Limits the time, the memory and the number of connections that clients can take up.

uvicorn times only an idle connection that has been answered, and stops that clock at the next
byte. It also reads headers of any size.
"""

import asyncio
import http
import json
import resource
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from xdeepfm.pipelines.scoring.server import bodies

MAX_HEADER_BYTES = 64 * 2**10  # the most that the large clouds' load balancers pass on
MAX_CONNECTIONS = 10_000
HEADER_SECONDS = 10
IDLE_SECONDS = 75  # longer than a load balancer keeps a connection, so that it closes first
LINGER_SECONDS = 1  # between a refusal and the end of its connection


def allow_open_files() -> None:
    """The usual soft limit of 1,024 would stop the server from accepting, or opening a model."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


class LimitedConnection(HttpToolsProtocol):
    """Each connection has one timer, which runs for as long as it is open."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._timer: asyncio.TimerHandle | None = None
        self._header_bytes = 0  # since the last end of headers or byte of a body
        self._is_in_headers = self._is_in_body = self._is_refused = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._allow(HEADER_SECONDS)
        most = min(MAX_CONNECTIONS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)
        if len(self.connections) > most:
            self._refuse(503, f"The server is at its limit of {most:,} connections. Try again.")

    def connection_lost(self, exc: Exception | None) -> None:
        if self._timer:
            self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        """The parser gets no more than the limit, whether of headers or of a body's trailers."""
        while data and not (self._is_refused or self.transport.is_closing()):
            room = MAX_HEADER_BYTES - self._header_bytes
            if not room:
                self._refuse(431, f"The headers are over the limit of {MAX_HEADER_BYTES:,} bytes.")
                return
            file_split, data = data[:room], data[room:]
            self._header_bytes += len(file_split)
            super().data_received(file_split)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._is_in_headers = True
        self._allow(HEADER_SECONDS)

    def on_headers_complete(self) -> None:
        self._header_bytes, self._is_in_headers, self._is_in_body = 0, False, True
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._header_bytes, self._is_in_body = 0, False
        super().on_message_complete()
        if not self._is_answering():
            self._allow(IDLE_SECONDS)

    def on_response_complete(self) -> None:
        """A client that was refused early may finish its body, since many read no answer before."""
        super().on_response_complete()
        if not self._is_refused:
            is_sending = self._is_in_headers or self._is_in_body
            self._allow(bodies.READ_SECONDS if is_sending else IDLE_SECONDS)

    def _is_answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _allow(self, seconds: float) -> None:
        if self._timer:
            self._timer.cancel()
        if self in self.connections:  # an answer may end after its connection
            self._timer = self.loop.call_later(seconds, self._expire)

    def _expire(self) -> None:
        if self._is_refused or self.transport.get_write_buffer_size():
            self.transport.abort()  # `close` would wait for a client that does not read
        elif self._is_answering():  # the route has its own limit on the body's time
            self._allow(HEADER_SECONDS)
        elif self._is_in_headers:
            self._refuse(408, f"The headers did not arrive within {HEADER_SECONDS} s.")
        else:
            self.transport.close()

    def _refuse(self, status: int, message: str) -> None:
        """Later bytes are read and dropped, or closing would reset the client's connection."""
        self._is_refused = True
        if self._is_answering():  # a second answer would be taken for that of the first request
            self.transport.abort()
            return
        body = json.dumps({"error": message}) + "\n"
        head = (
            f"HTTP/1.1 {status} {http.HTTPStatus(status).phrase}\r\n"
            f"content-type: application/json\r\ncontent-length: {len(body)}\r\n"
            "connection: close\r\n\r\n"
        )
        self.transport.write((head + body).encode())
        self._allow(LINGER_SECONDS)
