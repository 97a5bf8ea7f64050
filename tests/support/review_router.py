"""Distributes the API server's reviews over all replicas. With a TCP proxy, one connection would carry nearly all."""

import itertools
import json
import ssl
from collections import defaultdict
from contextlib import ExitStack, closing, contextmanager
from http.server import BaseHTTPRequestHandler

from tests.support.background import BackgroundHttpServer
from tests.support.wait import wait_until
from webhook.api.annotations import MOVING_LABEL
from webhook.sandbox.client import SandboxClient


class _ReviewForwarder(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_POST(self):
        review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        client = next(self.server.clients_by_category[self.path, *_classify_request(review["request"])])
        response = client.request("POST", self.path, review)
        body = json.dumps(response.body).encode()
        self.send_response(response.status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def _classify_request(request):
    is_standby = MOVING_LABEL in (request.get("object") or {}).get("metadata", {}).get("labels", {})
    return request["operation"], request["userInfo"]["username"], request["dryRun"], is_standby


@contextmanager
def route_reviews_round_robin(cluster):
    """Alternate between the replicas for each category of review, such as the pods that ReplicaSets create."""
    tls_directory, ssl_context = cluster.server.tls_dir, ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    ssl_context.load_cert_chain(tls_directory / "tls.crt", tls_directory / "tls.key")
    with ExitStack() as cleanup:
        clients = [
            cleanup.enter_context(closing(SandboxClient(replica.port, tls_directory / "ca.crt", token="")))
            for replica in cluster.replicas
        ]
        router = BackgroundHttpServer(("127.0.0.1", 0), _ReviewForwarder)
        router.socket = ssl_context.wrap_socket(router.socket, server_side=True, do_handshake_on_connect=False)
        router.port, router.clients_by_category = router.server_port, defaultdict(lambda: itertools.cycle(clients))
        cluster.load_balancer = cleanup.enter_context(router)
        cluster.register_webhooks()
        wait_until(lambda: cluster.try_dry_run_pod("default").ok and router.clients_by_category)
        yield
