"""Commands use an HTTP proxy in the same cases as kubectl."""

import select
import socket
from contextlib import suppress
from http.server import BaseHTTPRequestHandler

import pytest

from tests.support.background import BackgroundHttpServer
from tests.support.kubeconfigs import (
    ALICE,
    assert_same_user_as_kubectl,
    authenticate_with_kubeconfig,
    build_kubeconfig,
    encode_base64,
    write_file,
)
from webhook.cluster.auth.kubeconfig import ClusterInfo
from webhook.cluster.auth.proxy import resolve_proxy_url
from webhook.cluster.client import ApiError


@pytest.fixture
def proxy(control_plane):
    """A password-protected CONNECT proxy that records each requested host and always tunnels to the API server."""

    class ConnectProxyHandler(BaseHTTPRequestHandler):
        def do_CONNECT(self):
            if self.headers["Proxy-Authorization"] != f"Basic {encode_base64('user:valid-secret')}":
                self.send_error(407)
                return
            server.requested_hosts.append(self.path)
            self.send_response(200)
            self.end_headers()
            with socket.create_connection(("127.0.0.1", control_plane.port)) as upstream, suppress(OSError):
                peers = {self.connection: upstream, upstream: self.connection}
                while (readable := select.select(list(peers), [], [], 10)[0]) and (data := readable[0].recv(65536)):
                    peers[readable[0]].sendall(data)

    with BackgroundHttpServer(("127.0.0.1", 0), ConnectProxyHandler) as server:
        server.requested_hosts, server.url = [], f"http://user:valid-secret@127.0.0.1:{server.server_port}"
        yield server


@pytest.mark.parametrize("source", ["proxy-url", "HTTPS_PROXY"])
def test_client_uses_proxy_and_ignores_netrc(control_plane, proxy, monkeypatch, source):
    write_file(".netrc", "default login someone password else")
    cluster_fields = {"server": "https://api.invalid:6443", "tls-server-name": "localhost"}
    write_file(
        "a/config",
        build_kubeconfig(control_plane, ALICE, cluster_fields | ({source: proxy.url} if source == "proxy-url" else {})),
    )
    monkeypatch.setenv("HTTPS_PROXY", proxy.url if source == "HTTPS_PROXY" else "http://127.0.0.1:1")
    assert assert_same_user_as_kubectl()["username"] == "alice"
    assert proxy.requested_hosts == ["api.invalid:6443"] * 2


def test_error_omits_proxy_password_when_proxy_returns_407(control_plane, proxy):
    write_file("a/config", build_kubeconfig(control_plane, ALICE, {"proxy-url": proxy.url.replace("valid", "wrong")}))
    with pytest.raises(ApiError, match="407") as error_info:
        authenticate_with_kubeconfig()
    assert "-secret" not in str(error_info.value)


@pytest.mark.parametrize(
    ("server", "no_proxy", "is_proxied"),
    [
        ("https://api.example.com", "", True),
        ("http://api.example.com", "", False),
        ("https://127.0.0.2:6443", "", False),
        ("https://[::1]:6443", "", False),
        ("https://api.example.com", "*", False),
        ("https://api.example.com", "other, Example.com", False),
        ("https://api.example.com", "*.example.com:443", False),
        ("https://api.example.com", "example.com:80,ample.com,.api.example.com,", True),
        ("https://192.0.2.7:6443", "192.0.2.0/24", False),
        ("https://192.0.2.7:6443", "192.0.2.7:6443", False),
        ("https://192.0.2.7:6443", "192.0.2.128/25,2001:db8::/32", True),
    ],
)
def test_resolve_proxy_url_honors_no_proxy(monkeypatch, server, no_proxy, is_proxied):
    monkeypatch.setenv("https_proxy", "proxy.example:3128")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert resolve_proxy_url(ClusterInfo(server)) == ("http://proxy.example:3128" if is_proxied else "")
