"""The server's routes, as an ASGI application."""

import asyncio
import hmac
import json
import logging
import time
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.secrets import redact
from xdeepfm.pipelines.scoring.server import answers, bodies, openapi
from xdeepfm.pipelines.scoring.server.current import CurrentModel, ServedModel
from xdeepfm.pipelines.scoring.server.metrics import Metrics
from xdeepfm.pipelines.storage import Json

log = logging.getLogger(__name__)
LONGEST_ERROR = 1000  # characters, since a message may quote the request
Answer = Callable[[ServedModel, Json], Json]


@dataclass(frozen=True)
class Limits:
    body_bytes: int
    requests: int  # that are being read, queued or scored


class Routes:
    def __init__(
        self, current: CurrentModel, workers: Executor, limits: Limits, token: str | None
    ) -> None:
        self._current, self._workers, self._limits = current, workers, limits
        self._token = token and token.encode()
        self._in_flight = 0  # only the event loop's thread changes it
        self._metrics = Metrics(current)
        self._metrics.in_flight.set_function(lambda: self._in_flight)

    def application(self) -> Starlette:
        routes = [
            Route("/score", self.score, methods=["POST"]),
            Route("/rank", self.rank, methods=["POST"]),
            Route("/health", self.health),
            Route("/ready", self.ready),
            Route("/metrics", self.metrics),
            Route("/openapi.json", self.description),
        ]
        return Starlette(routes=routes, exception_handlers={HTTPException: self._refusal})

    async def score(self, request: Request) -> Response:
        return await self._respond("score", request, answers.score)

    async def rank(self, request: Request) -> Response:
        return await self._respond("rank", request, answers.rank)

    async def health(self, request: Request) -> Response:
        return _json({"status": "ok"})

    async def ready(self, request: Request) -> Response:
        return _json({"version": self._model().version})

    def metrics(self, request: Request) -> Response:
        self._authorise(request)
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    def description(self, request: Request) -> Response:
        self._authorise(request)
        return _json(openapi.describe(self._model(), bool(self._token)))

    async def _respond(self, route: str, request: Request, answer: Answer) -> Response:
        started = time.perf_counter()
        try:
            self._authorise(request)
            response = await self._admit(request, answer)
        except HTTPException as error:
            response = await self._refusal(request, error)
        except Exception:
            log.error("A request to /%s failed.\n%s", route, traceback.format_exc())
            response = _json({"error": "The server failed. Its log has the cause."}, 500)
        self._metrics.requests.labels(route, response.status_code).inc()
        if response.status_code == 200:
            self._metrics.seconds.labels(route).observe(time.perf_counter() - started)
        return response

    async def _admit(self, request: Request, answer: Answer) -> Response:
        if self._in_flight >= self._limits.requests:
            raise _unavailable(f"The server is busy with {self._in_flight} requests.")
        self._in_flight += 1
        try:
            body = await bodies.read_body(request, self._limits.body_bytes)
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(self._workers, self._work, answer, body)
        finally:
            self._in_flight -= 1

    def _work(self, answer: Answer, body: bytearray) -> Response:
        model = self._model()
        try:
            return _json(answer(model, bodies.parse_object(body)))
        except UserError as error:
            return _error(str(error), 422, model)

    def _model(self) -> ServedModel:
        if (model := self._current.model) is None:
            raise _unavailable("There is no model yet.")
        return model

    def _authorise(self, request: Request) -> None:
        if not self._token:
            return
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        # Starlette reads a header as Latin-1, so this gives back the bytes that were sent.
        is_right = hmac.compare_digest(given.strip().encode("latin-1"), self._token)
        if not (is_right and scheme.lower() == "bearer"):
            advice = "The token is missing or wrong. Send the header `Authorization: Bearer TOKEN`."
            raise HTTPException(401, advice, {"WWW-Authenticate": "Bearer"})

    async def _refusal(self, request: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        return _json({"error": error.detail[:LONGEST_ERROR]}, error.status_code, error.headers)


def _error(message: str, status: int, model: ServedModel) -> Response:
    return _json({"error": redact(message[:LONGEST_ERROR]), "version": model.version}, status)


def _unavailable(cause: str) -> HTTPException:
    return HTTPException(503, f"{cause} Try again.", {"Retry-After": "1"})


def _json(content: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """In ASCII, since a request's own text may hold half a character."""
    text = json.dumps(content, allow_nan=False) + "\n"
    return Response(text, status, headers, "application/json")
