"""`ApiClient.evict_pod` against a local server. Both throttling and a PodDisruptionBudget return status 429."""

import asyncio
import json
from http.server import BaseHTTPRequestHandler

import pytest

from tests.support.background import BackgroundHttpServer
from webhook.cluster.auth.credentials import KubeconfigSource
from webhook.cluster.client import ApiClient, DisruptionBudgetError, TooManyRequestsError

THROTTLED = (429, {"code": 429, "reason": "TooManyRequests", "message": "Too many requests, please try again later."})
BLOCKED = (429, THROTTLED[1] | {"message": "Cannot evict pod", "details": {"causes": [{"reason": "DisruptionBudget"}]}})
EVICTED = (201, {"status": "Success"})


class EvictionHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        status, body = self.server.responses.pop(0)
        self.send_response(status)
        self.send_header("Retry-After", "0")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


def evict_pod(directory, responses):
    """Evict a pod on a server that removes each response from `responses` as it sends it."""

    async def send_eviction():
        async with ApiClient(KubeconfigSource(str(directory / "kubeconfig"))) as client:
            await client.evict_pod("shop", "web-0", "uid")

    with BackgroundHttpServer(("127.0.0.1", 0), EvictionHandler) as server:
        server.responses = responses
        kubeconfig = {
            "clusters": [{"name": "a", "cluster": {"server": f"http://127.0.0.1:{server.server_port}"}}],
            "users": [{"name": "a", "user": {"token": "a"}}],
            "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
            "current-context": "a",
        }
        (directory / "kubeconfig").write_text(json.dumps(kubeconfig))
        asyncio.run(send_eviction())


def test_evict_pod_retries_when_throttled(tmp_path):
    evict_pod(tmp_path, responses := [THROTTLED, THROTTLED, EVICTED])
    assert responses == []


def test_evict_pod_raises_without_retry_when_budget_blocks_it(tmp_path):
    with pytest.raises(DisruptionBudgetError, match="Cannot evict pod"):
        evict_pod(tmp_path, responses := [BLOCKED, EVICTED])
    assert responses == [EVICTED]


def test_evict_pod_raises_throttling_error_when_retries_are_exhausted(tmp_path):
    with pytest.raises(TooManyRequestsError):
        evict_pod(tmp_path, [THROTTLED] * 20)
