"""A second mutating webhook, for testing Podwright's interaction with third-party webhooks."""

import base64
import json
import ssl
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler

from tests.support.background import BackgroundHttpServer
from tests.support.wait import wait_until
from webhook.install.webhook_configurations import build_resource_rules, make_url_client_config_factory
from webhook.sandbox import builders

_CONFIGURATION_KIND = "MutatingWebhookConfiguration"


class _SecondWebhookHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["request"]
        self.server.call_count += 1
        response = {"uid": request["uid"], "allowed": True}
        if patch := self.server.build_patch(request["object"]):
            response |= {"patchType": "JSONPatch", "patch": base64.b64encode(json.dumps(patch).encode()).decode()}
        body = json.dumps({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response})
        self.send_response(200)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


@contextmanager
def run_second_webhook(cluster, name, operations=("CREATE",)):
    """Start a webhook for pod `operations`, register it as `name`, and yield its server.

    The API server calls webhooks in name order. Set the server's `build_patch` to a function that takes the pod
    (None for a DELETE) and returns a JSON patch.
    """
    directory = cluster.control_plane.directory
    ssl_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    ssl_context.load_cert_chain(directory / "tls.crt", directory / "tls.key")
    server = BackgroundHttpServer(("127.0.0.1", 0), _SecondWebhookHandler)
    server.socket = ssl_context.wrap_socket(server.socket, server_side=True)
    server.call_count, server.build_patch = 0, lambda pod: []
    with server:
        build_client_config = make_url_client_config_factory(
            f"https://127.0.0.1:{server.server_port}", (directory / "ca.crt").read_bytes()
        )
        webhook = {
            "name": "second-webhook.example.com",
            "admissionReviewVersions": ["v1"],
            "clientConfig": build_client_config("/"),
            "sideEffects": "None",
            "timeoutSeconds": 30,
            "rules": build_resource_rules(operations, "Pod"),
        }

        def is_called():
            initial_call_count = server.call_count
            cluster.api.try_create(builders.build_pod("probe", "default"), dry_run=True)
            return server.call_count > initial_call_count

        cluster.api.create(builders.build_manifest(_CONFIGURATION_KIND, name, webhooks=[webhook]))
        try:
            wait_until(is_called)
            yield server
        finally:
            cluster.api.delete(_CONFIGURATION_KIND, name)
            wait_until(lambda: not is_called())


def build_add_operation(path, value):
    return {"op": "add", "path": path, "value": value}
