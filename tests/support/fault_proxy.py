"""An API server proxy that records direct reads, and can delay them, throttle them or block a watch."""

import contextlib
import http.client
import ssl
import time
from http.server import BaseHTTPRequestHandler

from tests.support.background import BackgroundHttpServer

_DISCOVERY_PATHS = ("/apis", "/version", "/apis/resource.k8s.io/v1/deviceclasses")


class FaultInjectingProxy(BackgroundHttpServer):
    """Use it as a context manager, and set `delay`, `is_throttling` or `blocked_resource` to inject a fault."""

    def __init__(self, control_plane):
        super().__init__(("127.0.0.1", 0), _FaultInjectingHandler)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(control_plane.directory / "tls.crt", control_plane.directory / "tls.key")
        self.socket = context.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self.control_plane, self.port, self.read_paths = control_plane, self.server_port, []
        self.upstream_ssl_context = ssl.create_default_context(cafile=control_plane.directory / "ca.crt")
        self.reset()

    def reset(self):
        # The seconds by which each direct read is delayed.
        self.delay = 0
        # If True, direct reads get status 429.
        self.is_throttling = False
        # The plural name of a resource whose watch events are not delivered until this changes.
        self.blocked_resource = None

    def handle_error(self, *_):
        pass


class _FaultInjectingHandler(BaseHTTPRequestHandler):
    def forward_request(self):
        proxy, (path, _, query) = self.server, self.path.partition("?")
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        is_watch = "watch=true" in self.path
        is_periodic = "/leases/" in path or path in _DISCOVERY_PATHS or "limit=1" in query.split("&")
        if self.command == "GET" and not is_watch and not is_periodic:
            proxy.read_paths.append(path)
            time.sleep(proxy.delay)
            if proxy.is_throttling:
                self.send_response(429)
                self.send_header("Retry-After", "1")
                self.end_headers()
                return
        connection = http.client.HTTPSConnection(
            "127.0.0.1", proxy.control_plane.port, context=proxy.upstream_ssl_context
        )
        with contextlib.closing(connection):
            connection.request(self.command, self.path, body, dict(self.headers))
            response = connection.getresponse()
            self.send_response(response.status)
            self.end_headers()
            while data := response.read1():
                while is_watch and proxy.blocked_resource and path.endswith(proxy.blocked_resource):
                    time.sleep(0.05)
                self.wfile.write(data)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = forward_request

    def log_message(self, *_):
        pass
