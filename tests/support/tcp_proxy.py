"""A TCP proxy to local ports that can simulate network failures."""

import contextlib
import itertools
import socket
import threading


class TcpProxy:
    """Forwards connections on `port` to `target_ports` in round-robin order. Use it as a context manager."""

    def __init__(self, *target_ports):
        self._target_ports = itertools.cycle(target_ports)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._sockets, self._blackholed_sockets = [], set()
        self._accept_mode = "forward"

    def __enter__(self):
        threading.Thread(target=self._accept_connections, daemon=True).start()
        return self

    def __exit__(self, *_):
        _close_socket(self._listener)
        self.disconnect()

    def set_target_ports(self, *target_ports):
        self._target_ports = itertools.cycle(target_ports)

    def disconnect(self):
        """Close all open connections, and close new ones as soon as they are accepted."""
        self._accept_mode = "close"
        while self._sockets:
            _close_socket(self._sockets.pop())

    def drop_traffic(self, *, new_connections):
        """Keep open connections established but discard their data. With `new_connections`, do so for new ones too."""
        self._accept_mode = "blackhole" if new_connections else "forward"
        self._blackholed_sockets.update(self._sockets)

    def restore_traffic(self):
        """Close all open connections, and forward new ones."""
        self.disconnect()
        self._accept_mode = "forward"

    def _accept_connections(self):
        while True:
            try:
                client, _ = self._listener.accept()
            except OSError:
                return
            self._sockets.append(client)
            if self._accept_mode == "close":
                _close_socket(client)
            elif self._accept_mode == "forward":
                self._proxy_connection(client)

    def _proxy_connection(self, client):
        try:
            server = socket.create_connection(("127.0.0.1", next(self._target_ports)))
        except OSError:
            _close_socket(client)
            return
        self._sockets.append(server)
        for socket_pair in ((client, server), (server, client)):
            threading.Thread(target=self._forward_bytes, args=socket_pair, daemon=True).start()

    def _forward_bytes(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                if source not in self._blackholed_sockets:
                    sink.sendall(data)
        if source not in self._blackholed_sockets:
            _close_socket(sink)


def _close_socket(connection):
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    connection.close()
