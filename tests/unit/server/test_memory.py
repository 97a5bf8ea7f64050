"""The server stays within the manifests' memory limit under many concurrent bodies of the maximum size."""

import http.client
import json
import re
import ssl
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path

import pytest

from tests.support.admission import build_review
from webhook.api.quantity import parse_millis
from webhook.install.parameters import InstallParameters
from webhook.sandbox import builders
from webhook.sandbox.server import WebhookProcess
from webhook.server.request_limits import MAX_BODY_BYTES, MAX_CONTAINERS, MAX_JSON_VALUES

MEMORY_LIMIT_BYTES = parse_millis(InstallParameters().resources["limits"]["memory"]) // 1000
PADDING_MARKER = "PADDING"


def encode_review(manifest):
    return json.dumps(build_review(manifest)).encode()


def encode_max_size_review(manifest, prefix="", repeated_text="x"):
    """Return a review of MAX_BODY_BYTES, padded with one annotation. `prefix` and `repeated_text` are JSON text."""
    manifest["metadata"]["annotations"] = {"note": PADDING_MARKER}
    head, tail = encode_review(manifest).split(PADDING_MARKER.encode())
    padding_bytes = MAX_BODY_BYTES - len(head + prefix.encode() + tail)
    return (head + (prefix + repeated_text * (padding_bytes // len(repeated_text))).encode() + tail).ljust(
        MAX_BODY_BYTES
    )


def build_containers(count):
    return [{"name": f"{index}"} for index in range(count)]


def generate_expensive_requests():
    """Yield (endpoint, body, expected status), using the endpoint that decodes the most of each body."""
    value_count = MAX_JSON_VALUES - 1000
    for endpoint, builder in (
        ("mutate", builders.build_pod),
        ("validate", partial(builders.build_workload, "Deployment")),
    ):
        build_object = partial(builder, "large", "shop")
        yield endpoint, encode_max_size_review(build_object(), "\\n"), 200
        # The API server escapes each `<` like this.
        yield endpoint, encode_max_size_review(build_object(), "😀", "\\u003c"), 200
        yield endpoint, encode_max_size_review(build_object(), "😀"), 413
        yield endpoint, encode_max_size_review(build_object(), "\\ud83d\\ude00"), 413
        yield endpoint, encode_max_size_review(build_object(*build_containers(MAX_CONTAINERS))), 200
        yield endpoint, encode_max_size_review(build_object(*build_containers(MAX_CONTAINERS + 1))), 413
        yield endpoint, encode_max_size_review(build_object(tolerations=[{}] * (value_count // 2))), 200
        yield endpoint, encode_max_size_review(build_object(tolerations=[{}] * value_count)), 413
        yield (
            endpoint,
            encode_max_size_review(build_object(labels={f"{index}": "" for index in range(value_count)})),
            200,
        )


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("memory")
    (tmp_path / "state.yaml").write_text(json.dumps(builders.build_limit_range("team", "shop", max={"cpu": "1"})))
    with WebhookProcess(tmp_path, f"--state={tmp_path}/state.yaml") as process:
        yield process


def post_review(server, endpoint, body):
    context = ssl.create_default_context(cafile=server.tls_dir / "ca.crt")
    with closing(http.client.HTTPSConnection("127.0.0.1", server.port, context=context, timeout=200)) as connection:
        connection.request("POST", f"/{endpoint}", body)
        response = connection.getresponse()
        return response.status, response.read()


def read_peak_memory(server):
    status = Path(f"/proc/{server.child.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) * 1024


def test_server_stays_within_memory_limit_and_handles_small_requests_during_fifty_max_size_bodies(server):
    requests = list(generate_expensive_requests())
    requests += requests[:1] * (50 - len(requests))
    assert {len(body) for _, body, _ in requests} == {MAX_BODY_BYTES}
    with ThreadPoolExecutor(50) as pool:
        futures = [pool.submit(post_review, server, endpoint, body) for endpoint, body, _ in requests]
        for _ in islice(as_completed(futures), 3):
            status, response_body = post_review(server, "mutate", encode_review(builders.build_pod("small", "shop")))
            assert (status, b'"patch"' in response_body) == (200, True)
        assert not all(future.done() for future in futures), "the small requests waited for all the large requests"
    print(f"peak {read_peak_memory(server) / 2**20:.0f} MiB")
    assert [future.result()[0] for future in futures] == [status for _, _, status in requests]
    assert read_peak_memory(server) < MEMORY_LIMIT_BYTES


@pytest.mark.parametrize("extra_fields", [{}, {"template": 5}])
def test_server_returns_413_when_small_body_exceeds_container_limit(server, extra_fields):
    body = encode_review(builders.build_pod("small", "shop", *build_containers(MAX_CONTAINERS + 1), **extra_fields))
    assert post_review(server, "mutate", body) == (413, b"the body contains more than 10,000 containers")
