"""The ASGI application: the key, the limits and the metrics around the routes."""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import logging
import time
import traceback
from typing import Any, Awaitable, Dict

import pydantic_core
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from pipetune.serving.http import bodies, describing, embedding, openapi, predicting, reranking
from pipetune.serving.http.refusals import Refusal
from pipetune.serving.http.route import TRUNCATED_HEADER, UNFINISHED_HEADER, Reply, Route
from pipetune.serving.http.service import Service
from pipetune.utilities.errors import TrainingError, UserError

log = logging.getLogger(__name__)

_JSON = "application/json"
_CALLER_LEFT = 499  # nginx's status for it, which only the metrics and the log see


def model_routes(service: Service) -> list[Route]:
    """Returns the routes that the model can serve, with its main one first."""
    if service.embedder:
        return [*embedding.routes(), *reranking.routes()]
    if service.model.task == "ranking":
        return [*reranking.routes(), *predicting.routes(service)]
    return [*predicting.routes(service), *(reranking.routes() if reranking.score_column(service) else [])]


def _response(route: Route, reply: Reply) -> Response:
    content = pydantic_core.to_json(reply.content) if route.media_type == _JSON else reply.content
    listed = {
        TRUNCATED_HEADER: [str(index) for index, result in enumerate(reply.results) if result.is_cut],
        UNFINISHED_HEADER: [str(index) for index, result in enumerate(reply.results) if result.is_unfinished],
    }
    headers = {name: ",".join(indices) for name, indices in listed.items() if indices}
    return Response(content, headers=headers, media_type=route.media_type)


def _refusing_response(refusal: Refusal, path: str) -> Response:
    return Response(pydantic_core.to_json(refusal.body(path)), refusal.status, refusal.headers, _JSON)


def _as_refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, UserError):
        return Refusal(422, str(error))
    if isinstance(error, TrainingError):
        return Refusal(424, str(error), "Backend")
    # The error's own message might quote a caller's text.
    log.error(
        "A request failed with %s at\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__))
    )
    return Refusal(500, "The server failed on this request. Its log says where.", "Backend")


async def _unless_caller_leaves(work: Awaitable[Reply], upload: bodies.Upload) -> Reply:
    working = asyncio.ensure_future(work)
    leaving = asyncio.ensure_future(upload.disconnection())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()


class App:
    """Answers HTTP requests with a `Service`."""

    def __init__(self, service: Service, api_key: str | None) -> None:
        self._service = service
        self._api_key = api_key
        self._in_progress = 0
        service.metrics.in_progress.set_function(lambda: self._in_progress)
        openapi_route = Route("/openapi.json", "Give this document", self._openapi, Dict[str, Any])
        self.routes: dict[str, list[Route]] = {}
        for route in [*model_routes(service), *describing.routes(), openapi_route]:
            self.routes.setdefault(route.path, []).append(route)
        self._document = openapi.document(self.routes, service.options, has_key=api_key is not None)

    async def _openapi(self, service: Service, body: None) -> Reply:
        return Reply(self._document)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._answer(scope, receive, send)
        except asyncio.CancelledError:  # a second Ctrl-C, for which uvicorn would print a traceback
            with contextlib.suppress(RuntimeError):  # the reply had begun
                await Response(status_code=503)(scope, receive, send)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()
        path = scope["path"].rstrip("/") or "/"
        upload = bodies.Upload(receive)
        try:
            response = await self._respond(Request(scope), path, upload)
        except ClientDisconnect:
            self._record(path, _CALLER_LEFT, started)
            return
        except Exception as error:
            response = _refusing_response(_as_refusal(error), path)
        self._record(path, response.status_code, started)
        await send({"type": "http.response.start", "status": response.status_code, "headers": response.raw_headers})
        await send({"type": "http.response.body", "body": response.body, "more_body": not upload.is_complete})
        if not upload.is_complete:
            await upload.discard_rest()
            await send({"type": "http.response.body"})

    async def _respond(self, request: Request, path: str, upload: bodies.Upload) -> Response:
        if path != describing.HEALTH_PATH:
            self._check_key(request.headers.get("authorization", ""))
        routes = self._routes_at(path, request.method)
        if routes[0].body is None:
            return _response(routes[0], await routes[0].handler(self._service, None))
        options = self._service.options
        if self._in_progress >= options.max_concurrent_requests:
            message = f"The server is at its limit of {self._in_progress:,} requests at once. Try again shortly."
            raise Refusal(429, message, "Overloaded", {"Retry-After": "1"})
        self._in_progress += 1
        try:
            stated_length = request.headers.get("content-length")
            data = await upload.read(stated_length, options.max_body_bytes, options.upload_timeout)
            route, body = bodies.parse(data, routes, options.max_inputs)
            return _response(route, await _unless_caller_leaves(route.handler(self._service, body), upload))
        finally:
            self._in_progress -= 1

    def _check_key(self, authorization: str) -> None:
        if self._api_key is None:
            return
        scheme, _, key = authorization.partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(key.strip().encode(), self._api_key.encode()):
            message = "The API key is missing or wrong. Send the header `Authorization: Bearer KEY`."
            raise Refusal(401, message, headers={"WWW-Authenticate": "Bearer"})

    def _routes_at(self, path: str, method: str) -> list[Route]:
        routes = self.routes.get(path)
        if routes and routes[0].method == ("GET" if method == "HEAD" else method):
            return routes
        served = ", ".join(f"{at_path[0].method} {each}" for each, at_path in self.routes.items())
        advice = f"This model does {self._service.model.task.replace('_', ' ')}, and serves {served}."
        if routes:
            raise Refusal(405, f"{path} takes {routes[0].method}. {advice}", headers={"Allow": routes[0].method})
        raise Refusal(404, f"There is no such route here. {advice}")

    def _record(self, path: str, status: int, started: float) -> None:
        """An unknown path is a caller's text, so it is neither logged nor made a label."""
        route = path if path in self.routes else "other"
        seconds = time.perf_counter() - started
        metrics = self._service.metrics
        metrics.requests.labels(route, status).inc()
        if status == 200:
            metrics.request_seconds.labels(route).observe(seconds)
        log.debug("%s %d %.1f ms", route, status, 1000 * seconds)
