"""The server's routes as a Starlette application, and the uvicorn process that runs them."""

import asyncio
import contextlib
import gc
import hmac
import ipaddress
import json
import logging
import socket
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass

import torch
import uvicorn
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.secrets import redact
from xdeepfm.pipelines.scoring.server import endpoints
from xdeepfm.pipelines.scoring.server.limits import (
    IDLE_SECONDS,
    LimitedConnection,
    parse_body,
    raise_open_file_limit,
    read_body,
)
from xdeepfm.pipelines.scoring.server.metrics import Metrics
from xdeepfm.pipelines.scoring.server.reloading import CurrentModel, ServedModel

log = logging.getLogger(__name__)
MAX_ERROR_CHARACTERS = 1000  # an error message may quote the request
DRAIN_SECONDS = 30  # the time that requests in flight get to finish after a signal

Endpoint = Callable[[ServedModel, endpoints.RequestBody], Mapping[str, object]]


@dataclass(frozen=True)
class Limits:
    body_bytes: int
    requests: int  # the most that may be in flight: being read, queued or scored


def listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address[:2], family=family)
    except (OSError, UnicodeError) as error:
        raise UserError(f"Cannot listen on {host}, port {port}: {error}.") from None
    # Connections inherit this. Without it a response's body waits for the client's delayed ACK.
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
    """Serves until a signal arrives, and returns once the requests in flight are answered."""
    host, port = listener.getsockname()[:2]
    if not (token or ipaddress.ip_address(host).is_loopback):
        log.warning("Anyone who can reach %s can use this server. Set XDEEPFM_TOKEN.", host)
    raise_open_file_limit()
    torch.set_num_threads(1)  # the cores are used for concurrent requests
    stopped = threading.Event()
    threading.Thread(target=current.poll, args=(poll_seconds, stopped), daemon=True).start()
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
        with contextlib.suppress(KeyboardInterrupt):  # uvicorn raises the signal again as it exits
            uvicorn.Server(config).run([listener])
    stopped.set()
    log.info("Stopped.")


class Routes:
    """Reads requests on the event loop, and parses and scores them in the worker threads."""

    def __init__(
        self, current: CurrentModel, workers: Executor, limits: Limits, token: str | None
    ) -> None:
        self._current, self._workers, self._limits = current, workers, limits
        self._token = token and token.encode()
        self._in_flight = 0  # needs no lock, since only the event loop's thread changes it
        self._metrics = Metrics(current)
        self._metrics.in_flight.set_function(lambda: self._in_flight)

    def application(self) -> Starlette:
        routes = [
            Route("/score", self.score, methods=["POST"]),
            Route("/rank", self.rank, methods=["POST"]),
            Route("/explain", self.explain, methods=["POST"]),
            Route("/health", self.health),
            Route("/ready", self.ready),
            Route("/metrics", self.metrics),
            Route("/openapi.json", self.openapi),
        ]
        return Starlette(routes=routes, exception_handlers={HTTPException: _error_response})

    async def score(self, request: Request) -> Response:
        return await self._handle("score", request, endpoints.score)

    async def rank(self, request: Request) -> Response:
        return await self._handle("rank", request, endpoints.rank)

    async def explain(self, request: Request) -> Response:
        return await self._handle("explain", request, endpoints.explain)

    async def health(self, request: Request) -> Response:
        return _json_response({"status": "ok"})

    async def ready(self, request: Request) -> Response:
        return _json_response({"version": self._model().version})

    def metrics(self, request: Request) -> Response:
        self._authorise(request)
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    def openapi(self, request: Request) -> Response:
        self._authorise(request)
        return _json_response(endpoints.describe_api(self._model(), bool(self._token)))

    async def _handle(self, route: str, request: Request, endpoint: Endpoint) -> Response:
        """Turns every failure into a response, and records the request in the metrics."""
        started = time.perf_counter()
        try:
            self._authorise(request)
            response = await self._read_and_dispatch(request, endpoint)
        except HTTPException as error:
            response = await _error_response(request, error)
        except Exception:
            log.error("A request to /%s failed.\n%s", route, traceback.format_exc())
            response = _json_response({"error": "The server failed. Its log has the cause."}, 500)
        self._metrics.requests.labels(route, response.status_code).inc()
        if response.status_code == 200:
            self._metrics.seconds.labels(route).observe(time.perf_counter() - started)
        return response

    async def _read_and_dispatch(self, request: Request, endpoint: Endpoint) -> Response:
        if self._in_flight >= self._limits.requests:
            raise _unavailable(f"The server is busy with {self._in_flight} requests.")
        self._in_flight += 1
        try:
            body = await read_body(request, self._limits.body_bytes)
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(self._workers, self._run_endpoint, endpoint, body)
        finally:
            self._in_flight -= 1

    def _run_endpoint(self, endpoint: Endpoint, body: bytearray) -> Response:
        model = self._model()
        try:
            return _json_response(endpoint(model, parse_body(body)))
        except UserError as error:
            message = redact(str(error)[:MAX_ERROR_CHARACTERS])
            return _json_response({"error": message, "version": model.version}, 422)

    def _model(self) -> ServedModel:
        if (model := self._current.model) is None:
            raise _unavailable("There is no model yet.")
        return model

    def _authorise(self, request: Request) -> None:
        if not self._token:
            return
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        # Starlette decodes a header as Latin-1, so this gives back the bytes that were sent.
        matches = hmac.compare_digest(given.strip().encode("latin-1"), self._token)
        if not (matches and scheme.lower() == "bearer"):
            advice = "The token is missing or wrong. Send the header `Authorization: Bearer TOKEN`."
            raise HTTPException(401, advice, {"WWW-Authenticate": "Bearer"})


def _unavailable(cause: str) -> HTTPException:
    return HTTPException(503, f"{cause} Try again.", {"Retry-After": "1"})


async def _error_response(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    content = {"error": error.detail[:MAX_ERROR_CHARACTERS]}
    return _json_response(content, error.status_code, error.headers)


def _json_response(
    content: Mapping[str, object], status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    """Writes ASCII. Starlette's JSONResponse fails on a lone surrogate quoted from a request."""
    text = json.dumps(content, allow_nan=False) + "\n"
    return Response(text, status, headers, "application/json")
