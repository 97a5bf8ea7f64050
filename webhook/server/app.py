"""The two Starlette applications: one for reviews, served over TLS, and one for probes and metrics, in plain HTTP."""

import asyncio
from collections.abc import Callable

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from webhook.server.handler import AdmissionHandler, ReviewResult
from webhook.server.metrics import ENDPOINTS, ServerMetrics
from webhook.server.request_limits import MAX_BODY_BYTES

# The rest of a larger body stays in its socket until a semaphore is acquired, which bounds memory use.
_MAX_SMALL_BODY_BYTES = 256 * 1024
# Bodies up to this size share one semaphore. Larger ones are read one at a time under another, so a client that
# stalls in a large body blocks only other large bodies.
_MAX_MEDIUM_BODY_BYTES = 4 * 1024 * 1024
_MAX_CONCURRENT_MEDIUM_BODIES = 16
_BODY_READ_TIMEOUT_SECONDS = 10
_JSON_CONTENT_TYPE = (b"content-type", b"application/json")
_TEXT_CONTENT_TYPE = (b"content-type", b"text/plain; charset=utf-8")
_BODY_TOO_LARGE_RESULT = 413, b"Content Too Large"


def create_review_app(handler: AdmissionHandler) -> Router:
    """Return a router without middleware. That of `Starlette` would add 10% to the CPU time of a review."""
    semaphores = asyncio.Semaphore(_MAX_CONCURRENT_MEDIUM_BODIES), asyncio.Semaphore(1)
    routes = [Route(f"/{name}", ReviewEndpoint(handler, name, *semaphores), methods=["POST"]) for name in ENDPOINTS]
    return Router(routes, redirect_slashes=False)


class ReviewEndpoint:
    """A plain ASGI endpoint. Starlette's Request and Response objects would add 10% to the CPU time of a review."""

    def __init__(
        self,
        handler: AdmissionHandler,
        endpoint: str,
        medium_body_semaphore: asyncio.Semaphore,
        large_body_semaphore: asyncio.Semaphore,
    ) -> None:
        self._handler = handler
        self._endpoint = endpoint
        self._medium_body_semaphore = medium_body_semaphore
        self._large_body_semaphore = large_body_semaphore

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body, content_length = bytearray(), _get_content_length(scope)
        try:
            if content_length > MAX_BODY_BYTES:
                status, response_body = _BODY_TOO_LARGE_RESULT
            elif await _read_body(receive, body, _MAX_SMALL_BODY_BYTES):
                status, response_body = await self._handler.handle_review(self._endpoint, body)
            else:
                status, response_body = await self._handle_large_body(receive, body, content_length)
        except ClientDisconnect:
            return
        # Yield, so that all reviews of this event loop iteration are decided before any response is written.
        # Interleaved writes evict the CPU caches, which costs 9% more CPU time.
        await asyncio.sleep(0)
        headers = [
            _JSON_CONTENT_TYPE if status == 200 else _TEXT_CONTENT_TYPE,
            (b"content-length", b"%d" % len(response_body)),
        ]
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": response_body})

    async def _handle_large_body(self, receive: Receive, body: bytearray, content_length: int) -> ReviewResult:
        is_medium = content_length <= _MAX_MEDIUM_BODY_BYTES
        async with self._medium_body_semaphore if is_medium else self._large_body_semaphore:
            try:
                async with asyncio.timeout(_BODY_READ_TIMEOUT_SECONDS):
                    await _read_body(receive, body, MAX_BODY_BYTES)
            except TimeoutError:
                return 408, f"the body was not received within {_BODY_READ_TIMEOUT_SECONDS} s".encode()
            if len(body) > MAX_BODY_BYTES:
                return _BODY_TOO_LARGE_RESULT
            return await self._handler.handle_review(self._endpoint, body)


def _get_content_length(scope: Scope) -> int:
    """Return the declared size of the body, or MAX_BODY_BYTES for a chunked body, whose size is unknown."""
    for name, value in scope["headers"]:
        if name == b"content-length":
            # The HTTP parser accepts only a 64-bit number, but with more leading zeros than `int` does.
            return int(value.lstrip(b"0") or b"0")
    return MAX_BODY_BYTES


async def _read_body(receive: Receive, body: bytearray, max_bytes: int) -> bool:
    """Append received data to `body`. Return True once it is complete, or False once it exceeds `max_bytes`."""
    while len(body) <= max_bytes:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        body += message["body"]
        if not message["more_body"]:
            return True
    return False


def create_probe_app(metrics: ServerMetrics, get_unready_reason: Callable[[], str | None]) -> Starlette:
    async def handle_healthz(_: Request) -> Response:
        return PlainTextResponse("ok\n")

    async def handle_readyz(_: Request) -> Response:
        reason = get_unready_reason()
        return PlainTextResponse(f"{reason or 'ok'}\n", 503 if reason else 200)

    async def handle_metrics(_: Request) -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    routes = [Route("/healthz", handle_healthz), Route("/readyz", handle_readyz), Route("/metrics", handle_metrics)]
    return Starlette(routes=routes)
