"""A metrics.k8s.io API on loopback, so that the real HorizontalPodAutoscaler controller acts on a test's values."""

import json
import ssl
from contextlib import contextmanager
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qsl, urlsplit

from tests.support.background import BackgroundHttpServer
from tests.support.upkeep import SMALL_CONTAINER
from tests.support.wait import wait_until
from webhook.sandbox import builders

_GROUP_VERSION = "metrics.k8s.io/v1beta1"
_API_SERVICES_PATH, _API_SERVICE_NAME = "/apis/apiregistration.k8s.io/v1/apiservices", "v1beta1.metrics.k8s.io"
_MEMORY_REQUEST_BYTES = int(SMALL_CONTAINER["resources"]["requests"]["memory"].removesuffix("Mi")) * 2**20
_TARGET_UTILIZATION = 70


class _MetricsHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        url, status = urlsplit(self.path), 200
        if url.path == f"/apis/{_GROUP_VERSION}":
            resource = {"name": "pods", "namespaced": True, "kind": "PodMetrics", "verbs": ["get", "list"]}
            body = {"apiVersion": "v1", "kind": "APIResourceList", "groupVersion": _GROUP_VERSION}
            body["resources"] = [resource]
        elif url.path.endswith("/pods"):
            selector = dict(parse_qsl(url.query)).get("labelSelector", "")
            pods = self.server.api.list_objects("Pod", url.path.split("/")[-2], labelSelector=selector)
            items = [self._build_pod_metrics(pod["metadata"]) for pod in pods]
            body = {"apiVersion": _GROUP_VERSION, "kind": "PodMetricsList", "items": items}
        else:
            status, body = 404, {}
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass

    def _build_pod_metrics(self, metadata):
        utilization = self.server.utilizations[metadata["namespace"], metadata["labels"]["app"]]
        return {
            "metadata": {field: metadata[field] for field in ("name", "namespace", "labels")},
            "timestamp": f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}",
            "window": "15s",
            "containers": [{"name": "app", "usage": {"memory": str(_MEMORY_REQUEST_BYTES * utilization // 100)}}],
        }


class MetricsServer(BackgroundHttpServer):
    """Reports the same memory utilization for every pod of an app, whose container must be SMALL_CONTAINER."""

    def __init__(self, api):
        super().__init__(("127.0.0.1", 0), _MetricsHandler)
        # In percent of the request, by (namespace, app).
        self.api, self.utilizations = api, {}

    def create_autoscaler(self, namespace, app, utilization, *, min_replicas=3, max_replicas=5):
        """Autoscale the Deployment `app` to a memory utilization of 70%, and wait for the first evaluation."""
        self.utilizations[namespace, app] = utilization
        target = {"type": "Utilization", "averageUtilization": _TARGET_UTILIZATION}
        spec = {
            "scaleTargetRef": {"apiVersion": "apps/v1", "kind": "Deployment", "name": app},
            "minReplicas": min_replicas,
            "maxReplicas": max_replicas,
            "metrics": [{"type": "Resource", "resource": {"name": "memory", "target": target}}],
            "behavior": {"scaleDown": {"stabilizationWindowSeconds": 0}},
        }
        self.api.create(builders.build_manifest("HorizontalPodAutoscaler", app, namespace, spec=spec))
        wait_until(
            lambda: "averageUtilization" in str(self.api.get("HorizontalPodAutoscaler", app, namespace)["status"]), 60
        )


@contextmanager
def run_metrics_server(cluster):
    """Start a MetricsServer, register it as an APIService, and yield it once the API server proxies to it."""
    api, directory = cluster.api, cluster.control_plane.directory
    ssl_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    ssl_context.load_cert_chain(directory / "tls.crt", directory / "tls.key")
    server = MetricsServer(api)
    server.socket = ssl_context.wrap_socket(server.socket, server_side=True)
    group, version = _GROUP_VERSION.split("/")
    api_service = {
        "metadata": {"name": _API_SERVICE_NAME},
        "spec": {
            "group": group,
            "version": version,
            "groupPriorityMinimum": 100,
            "versionPriority": 100,
            "service": {"namespace": "kube-system", "name": "metrics", "port": server.server_port},
            # The certificate names the loopback addresses, and not the Service.
            "insecureSkipTLSVerify": True,
        },
    }
    service_spec = {"type": "ExternalName", "externalName": "127.0.0.1"}
    with server:
        api.create(builders.build_manifest("Service", "metrics", "kube-system", spec=service_spec))
        api.request("POST", _API_SERVICES_PATH, api_service).require_body()
        try:
            wait_until(lambda: api.request("GET", f"/apis/{_GROUP_VERSION}").ok)
            yield server
        finally:
            api.request("DELETE", f"{_API_SERVICES_PATH}/{_API_SERVICE_NAME}").require_body()
            api.delete("Service", "metrics", "kube-system")
