"""A uvicorn server that is configured for the Kubernetes API server as its client."""

import asyncio
import contextlib
import socket
import ssl
from collections.abc import Iterator

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from webhook.errors import PodwrightError

# The API server closes idle connections after 90 s. Closing one first would race with its next request.
IDLE_TIMEOUT_SECONDS = 120
MAX_HEADER_BYTES = 64 * 1024
_SHUTDOWN_TIMEOUT_SECONDS = 5


class _BoundedProtocol(HttpToolsProtocol):
    """Limits the header size and the duration of a request, which uvicorn's protocol does not."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._header_bytes = 0
        self._stall_timer = self.loop.call_later(IDLE_TIMEOUT_SECONDS, self._abort_if_stalled, None)

    def connection_lost(self, exc: Exception | None) -> None:
        self._stall_timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes | memoryview) -> None:
        super().data_received(data)
        # uvicorn creates a request-response cycle when the headers are complete.
        is_reading_headers = self.cycle is None or self.cycle.scope is not self.scope
        self._header_bytes = self._header_bytes + len(data) if is_reading_headers else 0
        if self._header_bytes > MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"the headers are larger than {MAX_HEADER_BYTES // 1024} kB")

    def eof_received(self) -> bool:  # type: ignore[override]
        """Keep a half-closed connection open until its response is sent, since some probes shut down after writing."""
        if self.scheme == "https" or self.cycle is None or self.cycle.response_complete or self.cycle.more_body:
            return False
        self.cycle.keep_alive = False
        return True

    def _abort_if_stalled(self, last_cycle: object) -> None:
        if self.cycle is last_cycle:
            self.transport.abort()
        else:
            self._stall_timer = self.loop.call_later(IDLE_TIMEOUT_SECONDS, self._abort_if_stalled, self.cycle)


class Listener(uvicorn.Server):
    def __init__(self, app: ASGIApp, host: str, port: int, ssl_context: ssl.SSLContext | None = None) -> None:
        """Bind `port` immediately, so that a bind error is raised before any other component starts."""
        self._socket = _create_server_socket(host, port)
        config = uvicorn.Config(
            app,
            http=_BoundedProtocol,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            date_header=False,
            timeout_keep_alive=IDLE_TIMEOUT_SECONDS,
            timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
            timeout_lame_duck=0,  # `stop` sets it. Naming it here makes a renamed option fail at startup.
            ssl_context_factory=(lambda *_: ssl_context) if ssl_context else None,
        )
        super().__init__(config)

    async def listen(self) -> None:
        await self.serve([self._socket])

    def stop(self, drain_seconds: int = 0) -> None:
        """Stop after serving for `drain_seconds` more, with `Connection: close` on each response."""
        self.force_exit = self.should_exit and not drain_seconds
        self.config.timeout_lame_duck, self.should_exit = drain_seconds, True

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Install no signal handlers, because the caller must stop two listeners and release a Lease in order."""
        yield


def _create_server_socket(host: str, port: int) -> socket.socket:
    """Return a listening socket. An empty `host` means all addresses, both IPv4 and IPv6 where supported."""
    is_dual_stack = not host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if is_dual_stack or ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, dualstack_ipv6=is_dual_stack)
    except OSError as error:
        raise PodwrightError(f"cannot listen on {host}:{port}: {str(error.strerror).partition(' (')[0]}") from None
