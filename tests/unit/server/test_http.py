"""HTTP behaviour of `serve --state`, tested without an API server."""

import base64
import http.client
import json
import re
import select
import socket
import ssl
from contextlib import ExitStack, closing
from pathlib import Path

import jsonpatch
import pytest

from tests.support.admission import NAMESPACE, build_review
from tests.support.wait import wait_until
from webhook.documents.serializer import dump_yaml
from webhook.sandbox import builders
from webhook.sandbox.server import WebhookProcess

CAPTURED_REVIEW_PATHS = sorted((Path(__file__).parents[2] / "fixtures" / "reviews").iterdir())
MIB = 2**20


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("serve")
    (directory / "state.yaml").write_text(
        dump_yaml([builders.build_priority_class("low", 1), builders.build_priority_class("high", 9)])
    )
    (directory / "config.yaml").write_text("priority: {default: low}")
    with WebhookProcess(directory, f"--state={directory}/state.yaml", f"--config={directory}/config.yaml") as process:
        process.config_file = directory / "config.yaml"
        yield process


@pytest.fixture
def connection(server):
    context = ssl.create_default_context(cafile=server.tls_dir / "ca.crt")
    https_connection = http.client.HTTPSConnection("127.0.0.1", server.port, context=context, timeout=30)
    yield https_connection
    https_connection.close()


def post_review(connection, body, path="/mutate?timeout=3s"):
    connection.request("POST", path, json.dumps(body) if isinstance(body, dict) else body)
    response = connection.getresponse()
    return response.status, response.read()


def mutate_object(connection, review):
    """Send `review` to /mutate, assert that it is allowed, and return its object with the patch applied."""
    status, body = post_review(connection, review)
    response = json.loads(body)["response"]
    assert (status, response["uid"], response["allowed"]) == (200, review["request"]["uid"], True)
    patch = json.loads(base64.b64decode(response["patch"])) if "patch" in response else []
    return jsonpatch.apply_patch(review["request"]["object"], patch)


def fetch_default_class(connection):
    return mutate_object(connection, build_review(builders.build_pod("pod", NAMESPACE)))["spec"]["priorityClassName"]


@pytest.mark.parametrize("path", CAPTURED_REVIEW_PATHS, ids=lambda path: path.stem)
def test_mutate_patches_only_pod_creations_among_captured_reviews(connection, path):
    review = json.loads(path.read_text())
    request = review["request"]
    is_mutated = mutate_object(connection, review) != request["object"]
    creates_pod = (request["kind"]["kind"], request["operation"]) == ("Pod", "CREATE")
    assert is_mutated == (creates_pod and not request["object"]["spec"].get("priorityClassName"))


def test_mutate_omits_patch_when_pod_is_unchanged(connection):
    review = build_review(mutate_object(connection, build_review(builders.build_pod("pod", NAMESPACE))))
    assert json.loads(post_review(connection, review)[1])["response"] == {
        "uid": review["request"]["uid"],
        "allowed": True,
    }


@pytest.mark.parametrize("path", ["/mutate", "/validate"])
@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (b"", "not JSON"),
        (b"{", "not JSON"),
        (b'{"apiVersion": "\xff"}', "not JSON"),
        (b"[]", "not an AdmissionReview"),
        (b'{"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview"}', "not an AdmissionReview"),
        (
            json.dumps(build_review(builders.build_pod("a", "b")) | {"apiVersion": "admission.k8s.io/v1beta1"}),
            "$.apiVersion",
        ),
        (b'{"a":' * 250_000, "nested too deeply"),
    ],
    ids=["empty", "truncated", "not-utf-8", "array", "no-request", "v1beta1", "deeply-nested"],
)
def test_server_returns_400_and_keeps_connection_open_when_body_is_invalid(connection, path, body, expected):
    status, text = post_review(connection, body, path)
    assert (status, expected in text.decode()) == (400, True)
    assert fetch_default_class(connection) == "low"


def test_server_returns_413_before_reading_body_when_content_length_exceeds_limit(connection):
    connection.putrequest("POST", "/mutate")
    connection.putheader("Content-Length", str(32 * MIB + 1))
    connection.endheaders(b"{")
    assert connection.getresponse().status == 413


def test_server_returns_413_when_chunked_body_exceeds_limit(connection):
    connection.putrequest("POST", "/mutate")
    connection.putheader("Transfer-Encoding", "chunked")
    connection.endheaders()
    for _ in range(33):
        connection.send(b"%x\r\n%b\r\n" % (MIB, b" " * MIB))
    assert connection.getresponse().status == 413


def send_raw_request(connection, data):
    """Send `data`, and return the bytes received up to a `connection: close` header or EOF."""
    connection.connect()
    connection.sock.sendall(data)
    received = b""
    while b"connection: close" not in received and (chunk := connection.sock.recv(65536)):
        received += chunk
    return received


def build_raw_request(headers=""):
    body = json.dumps(build_review(builders.build_pod("pod", NAMESPACE)))
    return f"POST /mutate HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n{headers}\r\n{body}".encode()


@pytest.mark.parametrize(
    ("data", "expected_statuses"),
    [
        (b"hello\r\n\r\n", [b"400"]),
        (b"POST /mutate HTTP/1.1\r\nContent-Length: two\r\n\r\n", [b"400"]),
        (build_raw_request("Transfer-Encoding: chunked\r\n"), [b"400"]),
        (b"POST /mutate HTTP/1.1\r\nX: " + b"x" * MIB, [b"400"]),
        (build_raw_request("Connection: close\r\n"), [b"200"]),
        (build_raw_request("Connection: close\r\nExpect: 100-continue\r\n"), [b"100", b"200"]),
        (build_raw_request() + build_raw_request("Connection: close\r\n"), [b"200", b"200"]),
    ],
    ids=["not-http", "invalid-length", "two-lengths", "oversized-header", "close", "expect", "pipelined"],
)
def test_server_responds_and_closes_connection_when_request_is_malformed_or_final(connection, data, expected_statuses):
    received = send_raw_request(connection, data)
    assert re.findall(rb"HTTP/1.1 (\d+)", received) == expected_statuses
    assert b"connection: close" in received


@pytest.mark.parametrize("size", [1, 70_000, 300_000, 3 * MIB])
def test_server_returns_same_response_when_body_is_chunked(connection, size):
    body = json.dumps(build_review(builders.build_pod("pod", NAMESPACE))).encode()
    expected, padded = post_review(connection, body), body.ljust(size)
    for chunk_size in (len(padded) // 50, len(padded)):
        assert (
            post_review(
                connection, (padded[offset : offset + chunk_size] for offset in range(0, len(padded), chunk_size))
            )
            == expected
        )
    assert b'"patch"' in expected[1]


def test_server_handles_other_requests_when_client_disconnects_in_large_body(server, connection):
    connection.putrequest("POST", "/mutate")
    connection.putheader("Content-Length", str(8 * MIB))
    connection.endheaders(b" " * 4 * MIB)
    connection.close()
    assert post_review(connection, json.dumps(build_review(builders.build_pod("pod", NAMESPACE))).ljust(MIB))[0] == 200
    assert "ailed" not in str(server.read_log())


def test_server_handles_other_requests_when_client_stalls_in_large_body(server, connection):
    context = ssl.create_default_context(cafile=server.tls_dir / "ca.crt")
    with ExitStack() as stack:
        stalled_connections = []
        for content_length in (30 * MIB, 30 * MIB, 2 * MIB):
            stalled_connections.append(
                stack.enter_context(closing(http.client.HTTPSConnection("127.0.0.1", server.port, context=context)))
            )
            stalled_connections[-1].putrequest("POST", "/mutate")
            stalled_connections[-1].putheader("Content-Length", str(content_length))
            stalled_connections[-1].endheaders(b" " * 300_000)
        assert (
            post_review(connection, json.dumps(build_review(builders.build_pod("pod", NAMESPACE))).ljust(MIB))[0] == 200
        )
        # If that request had been blocked, the stalled connections would have received a 408 by now.
        assert (
            select.select([stalled_connection.sock for stalled_connection in stalled_connections], [], [], 0)[0] == []
        )


def test_value_limit_ignores_delimiters_in_strings(connection):
    container = builders.build_container(env=[{"name": "SERIES", "value": '1,[{\\"' * 310_000}])
    assert (
        mutate_object(connection, build_review(builders.build_pod("pod", NAMESPACE, container)))["spec"]["priority"]
        == 1
    )


@pytest.mark.parametrize("method", ["GET", "HEAD"])
def test_probe_gets_response_when_client_half_closes_connection(server, method):
    for _ in range(50):
        with socket.create_connection(("127.0.0.1", server.metrics_port), timeout=30) as probe:
            probe.sendall(f"{method} /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
            probe.shutdown(socket.SHUT_WR)
            assert probe.recv(12) == b"HTTP/1.1 200"


def test_server_rejects_unknown_paths_and_methods(connection):
    assert post_review(connection, b"{}", "/mutate/")[0] == 404
    connection.request("GET", "/mutate")
    assert connection.getresponse().status == 405


@pytest.mark.parametrize("spec", [{"containers": None}, {"containers": [{"name": 5}]}, {"containers": "x"}, None])
def test_mutate_allows_pod_unchanged_when_spec_is_malformed(connection, spec):
    review = build_review(builders.build_manifest("Pod", "malformed", NAMESPACE, spec=spec))
    assert mutate_object(connection, review) == review["request"]["object"]


def test_decision_is_logged_as_one_line_without_pod_contents(server, connection):
    container = builders.build_container(env=[{"name": "PASSWORD", "value": "hunter2"}])
    mutate_object(
        connection, build_review(builders.build_pod('a"\nb', NAMESPACE, container), name='a"\nb', uid="logged")
    )
    post_review(connection, b'{"hunter2": hunter2}')
    [line] = wait_until(lambda: [entry for entry in server.read_log() if entry.get("uid") == "logged"])
    assert (line["name"], line["outcome"], line["rules"]) == ('a"\nb', "changed", ["priority"])
    assert "hunter2" not in str(server.read_log())


def test_config_file_is_reloaded_and_last_valid_config_is_retained(server, connection):
    server.config_file.write_text("priority: {default: high}")
    wait_until(lambda: fetch_default_class(connection) == "high")

    def count_errors():
        return sum(line["level"] == "error" for line in server.read_log())

    for break_config in (lambda: server.config_file.write_text("priorty: {}"), server.config_file.unlink):
        error_count = count_errors()
        break_config()
        wait_until(lambda initial_count=error_count: count_errors() > initial_count)
        assert (fetch_default_class(connection), server.fetch_metric("podwright_config_valid")) == ("high", 0)
    server.config_file.write_text("priority: {default: low}")
    assert wait_until(lambda: fetch_default_class(connection) == "low")
