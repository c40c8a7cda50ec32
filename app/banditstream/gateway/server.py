"""The gateway's routes, the status of each failure, and its lifetime."""

import asyncio
import gc
import logging
import signal
import socket
import time
from collections.abc import Awaitable, Callable
from contextlib import closing
from functools import cache
from typing import Any

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from banditstream.client.pending import ServiceUnavailableError
from banditstream.gateway import bodies, metrics
from banditstream.gateway.admission import AdmissionController
from banditstream.gateway.bodies import Error, EventFields
from banditstream.gateway.endpoints import Endpoints
from banditstream.gateway.openapi import build_openapi_document
from banditstream.gateway.responses import build_post_response, build_response
from banditstream.kafka.errors import ClusterError
from banditstream.web.auth import AuthMiddleware
from banditstream.web.listener import is_on_loopback, serve_site
from banditstream_schemas import Config, InvalidEvent, UserError

log = logging.getLogger(__name__)

TOKEN_VARIABLE = "BANDITSTREAM_GATEWAY_TOKEN"
SHUTDOWN_TIMEOUT_SECONDS = bodies.BODY_TIMEOUT_SECONDS + bodies.MAX_TIMEOUT_SECONDS

_GC_THRESHOLD = 100_000

_Operation = Callable[[list[EventFields]], Awaitable[Any]]

_get_response_histogram = cache(metrics.RESPONSE_SECONDS.labels)


class Gateway:
    """A handler for aiohttp's low-level server, which is faster than an Application."""

    def __init__(self, endpoints: Endpoints, auth: AuthMiddleware, max_pending_events: int) -> None:
        self._endpoints, self._auth = endpoints, auth
        self._admission = AdmissionController(max_pending_events)
        self._operations: dict[str, _Operation] = {
            "/v1/decisions": endpoints.decide,
            "/v1/rewards": endpoints.write_rewards,
            "/v1/observations": endpoints.write_observations,
        }
        self._pages: dict[str, Callable[[], web.Response]] = {
            "/openapi.json": lambda: build_response(build_openapi_document()),
            "/healthz": lambda: web.Response(text="live\n"),
            "/readyz": self._check_readiness,
            "/metrics": _export_metrics,
        }
        metrics.PENDING_EVENTS.set_function(lambda: self._admission.event_count)

    async def handle_request(self, request: web.BaseRequest) -> web.StreamResponse:
        started, path = time.monotonic(), request.path
        operation = self._operations.get(path)
        try:
            self._auth.check_access(request)
            if operation and request.method == "POST":
                response = await self._handle_events(request, operation)
            else:
                response = self._get_page(request.method, path)
        except web.HTTPError as error:
            response = build_response(Error((error.text or "").strip()), error.status)
            del error.headers["Content-Type"]
            response.headers.extend(error.headers)
        except (ServiceUnavailableError, ClusterError) as error:
            response = build_response(Error(str(error)), 503)
        except InvalidEvent as error:
            response = build_response(Error(str(error)), 422)
        except TimeoutError as error:
            response = build_response(Error(str(error)), 504)
        if operation:
            histogram = _get_response_histogram(path, response.status)
            histogram.observe(time.monotonic() - started)
        return response

    async def _handle_events(
        self, request: web.BaseRequest, operation: _Operation
    ) -> web.StreamResponse:
        admission, byte_count = self._admission, bodies.get_max_body_size(request)
        admission.reserve_bytes(byte_count)
        try:
            stream = request.content
            content = (
                stream.read_nowait() if stream.is_eof() else await bodies.receive_body(request)
            )
            body = bodies.parse_body(content)
            events = body if isinstance(body, list) else [body]
            admission.reserve_events(len(events))
            try:
                result = await operation(events)
            finally:
                admission.release_events(len(events))
        finally:
            admission.release_bytes(byte_count)
        is_single = isinstance(result, list) and not isinstance(body, list)
        return build_post_response(request, result[0] if is_single else result)

    def _get_page(self, method: str, path: str) -> web.Response:
        if path in self._operations:
            raise web.HTTPMethodNotAllowed(method, ["POST"], text=f"{path} takes only POST")
        if path not in self._pages:
            raise web.HTTPNotFound(text="no such path; /openapi.json lists them")
        if method not in ("GET", "HEAD"):
            raise web.HTTPMethodNotAllowed(method, ["GET", "HEAD"], text=f"{path} takes only GET")
        return self._pages[path]()

    def _check_readiness(self) -> web.Response:
        if problem := self._endpoints.connection.problem:
            raise web.HTTPServiceUnavailable(text=problem)
        return web.Response(text="ready\n")


def _export_metrics() -> web.Response:
    headers = {"Content-Type": CONTENT_TYPE_PLAIN_0_0_4}
    return web.Response(body=generate_latest(metrics.REGISTRY), headers=headers)


async def run_gateway(
    config: Config, listener: socket.socket, token: str, max_pending_events: int
) -> None:
    """Serve until SIGTERM or SIGINT, and then finish the requests in progress."""
    auth = AuthMiddleware(token, TOKEN_VARIABLE, on_loopback=is_on_loopback(listener))
    if auth.is_token_missing:
        raise UserError(f"beyond loopback the gateway needs a token; set {TOKEN_VARIABLE}")
    stop_requested = asyncio.Event()
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(signal_number, stop_requested.set)
    with closing(Endpoints(config)) as endpoints:
        server = web.Server(
            Gateway(endpoints, auth, max_pending_events).handle_request,
            access_log=None,
            handler_cancellation=True,
            auto_decompress=False,
        )
        runner = web.ServerRunner(server, shutdown_timeout=SHUTDOWN_TIMEOUT_SECONDS)
        # Requests in flight would trigger collections constantly at the default threshold.
        gc.freeze()
        gc.set_threshold(_GC_THRESHOLD)
        async with serve_site(runner, listener):
            await stop_requested.wait()
            log.info("stopping once the requests in progress are answered")
