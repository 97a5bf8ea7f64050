"""Tests `audit` against a fake API server that paginates its pod list and throttles requests."""

import json
import os
import pty
import subprocess
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest

from tests.support.reports import get_messages_by_name, run_json_report
from webhook.documents.serializer import dump_yaml
from webhook.reports.live.reader import MAX_CONCURRENT_REQUESTS
from webhook.sandbox import builders
from webhook.sandbox.server import PODWRIGHT_COMMAND

PODS = [builders.build_pod(f"pod-{index}", "shop") for index in range(60)]
for index, pod in enumerate(PODS):
    pod["metadata"] |= {"uid": str(index), "creationTimestamp": "2026-01-01T00:00:00Z"}


class ThrottlingHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        if url.path in ("/apis", "/version"):
            return self.send_json(200, {})
        if not url.path.endswith("/pods"):
            return self.send_json(200 if "limit=" in url.query else 404, {"metadata": {}, "items": []})
        start = int(parse_qs(url.query).get("continue", [0])[0])
        continue_token = str(start + 25) if start + 25 < len(PODS) else ""
        return self.send_json(200, {"metadata": {"continue": continue_token}, "items": PODS[start : start + 25]})

    def do_POST(self):
        server, pod = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.paths.add(self.path)
            server.attempt_counts[name := pod["metadata"]["generateName"]] += 1
            server.in_flight += 1
            server.max_in_flight = max(server.max_in_flight, server.in_flight)
        time.sleep(0.1)
        with server.lock:
            server.in_flight -= 1
        self.send_json(*((429, {}) if server.attempt_counts[name] == 1 else (201, pod)))

    def send_json(self, status, body):
        self.send_response(status)
        self.send_header("Retry-After", "0")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


class ThrottlingServer(ThreadingHTTPServer):
    request_queue_size = 100

    def __init__(self):
        super().__init__(("127.0.0.1", 0), ThrottlingHandler)
        self.lock = threading.Lock()
        self.paths = set()
        self.attempt_counts = Counter()
        self.in_flight = self.max_in_flight = 0


@pytest.fixture
def server(tmp_path):
    with ThrottlingServer() as server:
        kubeconfig = {
            "clusters": [{"name": "a", "cluster": {"server": f"http://127.0.0.1:{server.server_port}"}}],
            "users": [{"name": "a", "user": {"token": "a"}}],
            "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
            "current-context": "a",
        }
        (tmp_path / "kubeconfig").write_text(dump_yaml([kubeconfig]))
        server.audit_arguments = ["audit", "-A", f"--kubeconfig={tmp_path}/kubeconfig"]
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        yield server
        server.shutdown()


def test_audit_reads_all_pages_retries_429_and_limits_concurrency(server):
    report = run_json_report(*server.audit_arguments)
    assert (len(report["results"]), get_messages_by_name(report)) == (len(PODS), {})
    assert set(server.attempt_counts.values()) == {2}
    assert server.paths == {"/api/v1/namespaces/shop/pods?dryRun=All"}
    assert 1 < server.max_in_flight <= MAX_CONCURRENT_REQUESTS


def test_audit_writes_progress_bar_to_terminal_and_not_to_stdout(server):
    master_fd, terminal_fd = pty.openpty()
    chunks = []

    def read_terminal():
        while not b"".join(chunks).endswith(b"the end"):
            chunks.append(os.read(master_fd, 4096))

    (reader := threading.Thread(target=read_terminal, daemon=True)).start()
    command = [*PODWRIGHT_COMMAND, *server.audit_arguments, "-o", "json"]
    process = subprocess.run(command, stdout=subprocess.PIPE, stderr=terminal_fd, env={"TERM": "xterm"}, timeout=300)
    os.write(terminal_fd, b"the end")
    reader.join()
    os.close(master_fd)
    os.close(terminal_fd)
    assert b"Dry runs" in b"".join(chunks)
    assert len(json.loads(process.stdout)["results"]) == len(PODS)
