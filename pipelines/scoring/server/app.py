"""The server's routes, as a Starlette application."""

import asyncio
import hmac
import json
import logging
import time
import traceback
import uuid
from collections.abc import Callable, Mapping
from concurrent.futures import Executor

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.secrets import redact
from xdeepfm.configs.tasks import PROBABILITY
from xdeepfm.pipelines.lookups.columns import now
from xdeepfm.pipelines.scoring.server import endpoints
from xdeepfm.pipelines.scoring.server.limits import parse_body, read_body
from xdeepfm.pipelines.scoring.server.metrics import LATENCY_BUCKETS, Metrics
from xdeepfm.pipelines.scoring.server.reloading import CurrentModel
from xdeepfm.pipelines.scoring.server.samples import Sample, Samplers
from xdeepfm.pipelines.scoring.server.served_model import ServedModel
from xdeepfm.pipelines.scoring.server.settings import Settings
from xdeepfm.pipelines.scoring.server.statistics import LOG, Recorder

log = logging.getLogger(__name__)
MAX_ERROR_CHARACTERS = 1000  # an error message may quote the request
SMALL_BODY_BYTES = 2**18  # such a request is soon scored, and a second thread would only slow it
REQUEST_ID, MAX_ID_CHARACTERS = "x-request-id", 200  # the header that names a request in the log

Endpoint = Callable[[ServedModel, endpoints.RequestBody], endpoints.Answer]


class Routes:
    """Reads requests on the event loop. Large and concurrent ones are scored in other threads."""

    def __init__(
        self,
        current: CurrentModel,
        threads: Executor,
        settings: Settings,
        recorder: Recorder,
        samplers: Samplers,
    ) -> None:
        self._current, self._threads, self._settings = current, threads, settings
        self._recorder, self._samplers = recorder, samplers
        self._token = settings.token and settings.token.encode()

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
        text = generate_latest(Metrics(self._recorder.of_all_processes()))
        return Response(text, media_type=CONTENT_TYPE_LATEST)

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
        self._recorder.count("requests", route, str(response.status_code))
        if response.status_code == 200:
            seconds = time.perf_counter() - started
            self._recorder.observe(
                "request_seconds", route, buckets=LATENCY_BUCKETS, values=seconds
            )
        return response

    async def _read_and_dispatch(self, request: Request, endpoint: Endpoint) -> Response:
        statistics = self._recorder.statistics  # only the event loop's thread changes `in_flight`
        if statistics.in_flight >= self._settings.max_requests:
            raise _unavailable(f"The server is busy with {statistics.in_flight} requests.")
        statistics.in_flight += 1
        try:
            body = await read_body(request, self._settings.max_body_bytes)
            given_id = request.headers.get(REQUEST_ID, "")[:MAX_ID_CHARACTERS]
            if endpoint is not endpoints.explain and len(body) <= SMALL_BODY_BYTES:
                await asyncio.sleep(0)  # the requests that came with this one are counted first
                if self._settings.threads == 1 or statistics.in_flight == 1:
                    return self._run_endpoint(endpoint, body, given_id)
            loop, work = asyncio.get_running_loop(), self._run_endpoint
            return await loop.run_in_executor(self._threads, work, endpoint, body, given_id)
        finally:
            statistics.in_flight -= 1

    def _run_endpoint(self, endpoint: Endpoint, body: bytearray, given_id: str) -> Response:
        model = self._model()
        try:
            content, scored = endpoint(model, parse_body(body))
        except UserError as error:
            message = redact(str(error)[:MAX_ERROR_CHARACTERS])
            return _json_response({"error": message, "version": model.version}, 422)
        if scored is None:
            return _json_response(content)
        new_id = uuid.uuid4().hex if LOG in self._samplers and not given_id else ""
        for sampler in self._samplers.values():
            if sampler.wants() and len(scored.predictions[PROBABILITY]):
                sampler.offer(Sample(model.description, given_id or new_id, now(), body, scored))
        headers = {REQUEST_ID: new_id} if new_id else None
        return Response(msgspec.json.encode(content) + b"\n", 200, headers, "application/json")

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
