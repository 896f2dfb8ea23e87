"""The limits on what a client can make the server read: connections, headers and bodies.

Each limit is enforced as soon as it is exceeded, without waiting for the rest of the request.
"""

import asyncio
import json
import resource
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

MAX_CONNECTIONS = 10_000
MAX_HEADER_BYTES = 64 * 2**10  # the most that the large clouds' load balancers pass on
HEADER_SECONDS = 10
BODY_SECONDS = 10
# A load balancer must be the one to close an idle connection. Google's waits 600 s, and AWS's 60.
IDLE_SECONDS = 620
LINGER_SECONDS = 1  # between a refusal and the closing of its connection

MAX_DEPTH = 20  # of nested objects and arrays
BYTES_PER_CONTAINER = 16  # a body may have one object or array for so many bytes of its limit

_IDLE: dict[HttpToolsProtocol, None] = {}  # the connections between two requests, oldest first


class NestingCounter:
    """Measures the depth and the number of objects and arrays in JSON that arrives in chunks.

    msgspec parses only a complete document. A streaming parser takes many times as long as this,
    all on the event loop's thread.
    """

    def __init__(self) -> None:
        self.max_depth = self.containers = self._depth = self._quotes = 0
        self._escape = b""  # a backslash that ended the last chunk

    def add(self, chunk: bytes) -> None:
        chunk, self._escape = self._escape + chunk, b""
        if b"\\" in chunk:
            chunk = chunk.replace(b"\\\\", b"").replace(b'\\"', b"_")
            self._escape = b"\\" if chunk.endswith(b"\\") else b""
        codes = np.frombuffer(chunk, np.uint8)
        curly = codes | 0x20  # which makes a square bracket a curly one, and nothing else
        (brackets,) = ((curly == ord("{")) | (curly == ord("}"))).nonzero()
        is_quote = np.append(codes == ord('"'), False).view(np.uint8)
        # Only the parity of the quotes up to each bracket counts, so the sums may overflow.
        quotes = np.add.reduceat(is_quote, np.append(0, brackets), dtype=np.uint8).cumsum()
        brackets = brackets[(quotes[:-1] + self._quotes) % 2 == 0]
        self._quotes += int(quotes[-1])
        if len(brackets):
            opens = curly[brackets] == ord("{")
            depths = self._depth + (2 * opens - 1).cumsum()
            self.containers += int(np.count_nonzero(opens))
            self._depth, self.max_depth = int(depths[-1]), max(self.max_depth, int(depths.max()))


async def read_body(request: Request, max_bytes: int) -> bytearray:
    """Raises HTTPException for a body that is too large, too deep, too slow or compressed."""
    too_large = HTTPException(413, f"The body is over the limit of {max_bytes:,} bytes.")
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise too_large
    if (encoding := request.headers.get("content-encoding", "identity")) != "identity":
        raise HTTPException(415, f"The body has the encoding {encoding!r}. Send plain JSON.")
    body, nesting = bytearray(), NestingCounter()
    max_containers = max_bytes // BYTES_PER_CONTAINER
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > max_bytes:
                    raise too_large
                nesting.add(chunk)
                if nesting.max_depth > MAX_DEPTH:
                    raise HTTPException(400, f"The body is nested over {MAX_DEPTH} deep.")
                if nesting.containers > max_containers:
                    raise HTTPException(
                        413, f"The body is over the limit of {max_containers:,} objects and arrays."
                    )
    except TimeoutError:
        raise HTTPException(408, f"The body did not arrive within {BODY_SECONDS} s.") from None
    except ClientDisconnect:
        raise HTTPException(400, "The connection closed before the body had arrived.") from None
    return body


def parse_body(body: bytearray) -> dict[str, Any]:
    try:
        try:
            content = msgspec.json.decode(body)
        except ValueError:  # Python's clients write NaN for a missing number, which msgspec refuses
            content = json.loads(body.decode("utf-8-sig"))
    except ValueError as error:
        raise HTTPException(400, f"The body is not JSON in UTF-8: {error}.") from None
    if not isinstance(content, dict):
        raise HTTPException(400, 'The body must be a JSON object, as in {"rows": [...]}.')
    return content


def raise_open_file_limit() -> None:
    """Lifts the usual soft limit of 1,024, at which the server could not even open a model."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


class LimitedConnection(HttpToolsProtocol):
    """uvicorn's HTTP protocol, with limits on the headers' size, on time and on connections.

    uvicorn times only an idle connection that has been answered, and stops that clock at the next
    byte. It also reads headers of any size. Here a timer runs for as long as a connection is open.
    """

    def __init__(
        self, *args: Any, on_close: Callable[[], None] = lambda: None, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self._on_close = on_close
        self._timer: asyncio.TimerHandle | None = None
        self._header_bytes = 0  # received since the end of the last headers or chunk of a body
        self._is_in_headers = self._is_in_body = self._is_refused = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._restart_timer(HEADER_SECONDS)
        limit = min(MAX_CONNECTIONS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)
        if len(self.connections) <= limit:
            return
        if longest_idle := next((each for each in _IDLE if each in self.connections), None):
            del _IDLE[longest_idle]
            longest_idle.transport.close()
        else:
            self._refuse(503, f"The server is at its limit of {limit:,} connections. Try again.")

    def connection_lost(self, exc: Exception | None) -> None:
        if self._timer:
            self._timer.cancel()
        _IDLE.pop(self, None)
        self._on_close()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        """Feeds the parser no more than the limit, whether of headers or of a body's trailers."""
        while data and not (self._is_refused or self.transport.is_closing()):
            room = MAX_HEADER_BYTES - self._header_bytes
            if not room:
                self._refuse(431, f"The headers are over the limit of {MAX_HEADER_BYTES:,} bytes.")
                return
            chunk, data = data[:room], data[room:]
            self._header_bytes += len(chunk)
            super().data_received(chunk)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._is_in_headers = True
        self._restart_timer(HEADER_SECONDS)

    def on_headers_complete(self) -> None:
        self._header_bytes, self._is_in_headers, self._is_in_body = 0, False, True
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._header_bytes, self._is_in_body = 0, False
        super().on_message_complete()
        if not self._is_responding():
            self._become_idle()

    def on_response_complete(self) -> None:
        """Lets a client that was refused early finish its body, since many read only after that."""
        super().on_response_complete()
        if self._is_refused:
            return
        if self._is_in_headers or self._is_in_body:
            self._restart_timer(BODY_SECONDS)
        else:
            self._become_idle()

    def _become_idle(self) -> None:
        self._restart_timer(IDLE_SECONDS)
        is_busy = self._is_responding() or self.transport.get_write_buffer_size()
        if self in self.connections and not is_busy:
            _IDLE[self] = None

    def _is_responding(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _restart_timer(self, seconds: float) -> None:
        _IDLE.pop(self, None)
        if self._timer:
            self._timer.cancel()
        if self in self.connections:  # a response may finish after its connection has closed
            self._timer = self.loop.call_later(seconds, self._on_timeout)

    def _on_timeout(self) -> None:
        if self._is_refused or self.transport.get_write_buffer_size():
            self.transport.abort()  # `close` would wait for a client that does not read
        elif self._is_responding():  # `read_body` has its own time limit
            self._restart_timer(HEADER_SECONDS)
        elif self._is_in_headers:
            self._refuse(408, f"The headers did not arrive within {HEADER_SECONDS} s.")
        else:
            self.transport.close()

    def _refuse(self, status: int, message: str) -> None:
        """Sends an error, then drops input for a while: closing at once would reset the client."""
        self._is_refused = True
        if self._is_responding():  # the client would take a second response for the first one's
            self.transport.abort()
            return
        body = (json.dumps({"error": message}) + "\n").encode()
        headers = (
            f"content-type: application/json\r\ncontent-length: {len(body)}\r\n"
            "connection: close\r\n\r\n"
        )
        self.transport.write(STATUS_LINE[status] + headers.encode() + body)
        self._restart_timer(LINGER_SECONDS)
