"""Routes the API server's calls to a Service, as konnectivity and kube-proxy do on a managed cluster."""

import contextlib
import itertools
import select
import socket
import socketserver
import tempfile
from pathlib import Path

from tests.support.background import BackgroundServerMixin
from tests.support.wait import wait_until
from webhook.documents.serializer import dump_yaml


class ServiceProxy(BackgroundServerMixin, socketserver.ThreadingUnixStreamServer):
    """An egress proxy on a Unix socket, which needs neither root nor a fixed port.

    Use it as a context manager, and start the API server with `api_server_flag`.
    """

    def __init__(self):
        self._directory = tempfile.TemporaryDirectory(prefix="podwright-")
        socket_path, config_path = (Path(self._directory.name) / name for name in ("socket", "egress.yaml"))
        super().__init__(str(socket_path), _TunnelHandler)
        connection = {"proxyProtocol": "HTTPConnect", "transport": {"uds": {"udsName": str(socket_path)}}}
        type_meta = {"apiVersion": "apiserver.k8s.io/v1beta1", "kind": "EgressSelectorConfiguration"}
        config_path.write_text(
            dump_yaml([type_meta | {"egressSelections": [{"name": "cluster", "connection": connection}]}])
        )
        self.api_server_flag = f"--egress-selector-config-file={config_path}"
        # The Service's `ip:port`, and the local ports to which new connections are assigned in round-robin order.
        self.address, self.endpoints = None, []
        self.connection_counter = itertools.count()
        self.open_tunnels = set()

    def __exit__(self, *_):
        super().__exit__()
        self._directory.cleanup()

    def close_connections(self):
        """Close every tunnel, so that the API server's next call verifies the certificate in a new handshake."""
        tunnels = set(self.open_tunnels)
        for tunnel in tunnels:
            with contextlib.suppress(OSError):
                tunnel.shutdown(socket.SHUT_WR)
        # Wait only for these tunnels, since a call from another thread may open a new one at any time.
        wait_until(lambda: tunnels.isdisjoint(self.open_tunnels))


class _TunnelHandler(socketserver.StreamRequestHandler):
    def finish(self):
        self.server.open_tunnels.discard(self.request)
        super().finish()

    def handle(self):
        self.server.open_tunnels.add(self.request)
        requested_address = self.rfile.readline().split()[1].decode()
        while self.rfile.readline().strip():
            pass
        endpoints = list(self.server.endpoints)
        if requested_address != self.server.address or not endpoints:
            return
        port = endpoints[next(self.server.connection_counter) % len(endpoints)]
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)) as upstream:
            upstream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.request.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            peers = {self.request: upstream, upstream: self.request}
            while True:
                for source in select.select(list(peers), [], [])[0]:
                    if not (data := source.recv(65536)):
                        return
                    peers[source].sendall(data)
