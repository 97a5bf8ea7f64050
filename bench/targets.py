"""The compared webhooks, which share one certificate, and the check that they produce the same pods."""

import base64
import copy
import http.client
import json
import ssl
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import jsonpatch

from bench.clusters import BenchmarkCluster, is_listening
from bench.measure import BENCH_DIRECTORY, LoadTarget, compile_go_program
from webhook.api.annotations import APPLIED_ANNOTATION
from webhook.api.meta import Manifest
from webhook.sandbox.binaries import ensure_conda_environment
from webhook.sandbox.processes import allocate_port

PODWRIGHT, OPA, LEAN_GO = "Podwright", "OPA", "lean Go"
EMPTY_STARLETTE, EMPTY_ROUTER = "empty Starlette", "empty Router"
PEERS_DIRECTORY = BENCH_DIRECTORY / "peers"


@dataclass
class BenchmarkTarget:
    port: int
    path: str
    pid: int
    ca_file: Path

    def build_load_target(self, bodies: Sequence[bytes]) -> LoadTarget:
        return LoadTarget(f"https://127.0.0.1:{self.port}{self.path}", self.ca_file, bodies, pid=self.pid)

    def mutate_pods(self, bodies: Sequence[bytes]) -> list[Manifest]:
        context = ssl.create_default_context(cafile=self.ca_file)
        results = []
        with closing(http.client.HTTPSConnection("127.0.0.1", self.port, context=context)) as connection:
            for body in bodies:
                connection.request("POST", self.path, body, {"Content-Type": "application/json"})
                patch = json.loads(base64.b64decode(json.load(connection.getresponse())["response"]["patch"]))
                results.append(jsonpatch.apply_patch(json.loads(body)["request"]["object"], patch, in_place=True))
        return results


@contextmanager
def start_targets(cluster: BenchmarkCluster) -> Iterator[dict[str, BenchmarkTarget]]:
    """Yield the running webhooks by name. Only Podwright watches the cluster, logs decisions and records metrics."""
    with cluster.build_server() as server:
        ca_file, certificate, key = _list_tls_files(cluster)
        opa_port, go_port = allocate_port(), allocate_port()
        opa = ensure_conda_environment("opa", "opa") / "opa"
        opa_flags = f"--addr=127.0.0.1:{opa_port}", f"--tls-cert-file={certificate}", f"--tls-private-key-file={key}"
        quiet_flags = "--skip-version-check", "--log-level=error"
        policy, data = PEERS_DIRECTORY / "opa.rego", PEERS_DIRECTORY / "data.json"
        lean_go = compile_go_program(PEERS_DIRECTORY / "lean.go")
        yield {
            PODWRIGHT: BenchmarkTarget(server.port, "/mutate", server.child.process.pid, ca_file),
            OPA: _start_peer(cluster, OPA, opa_port, opa, "run", "--server", *opa_flags, *quiet_flags, policy, data),
            LEAN_GO: _start_peer(cluster, LEAN_GO, go_port, lean_go, data, str(go_port), certificate, key),
        }


def start_empty_apps(cluster: BenchmarkCluster) -> dict[str, BenchmarkTarget]:
    """Start the servers of peers/empty_app.py, which stop with the control plane, and return them by name."""
    _, certificate, key = _list_tls_files(cluster)
    targets = {}
    for name, app_kind in ((EMPTY_STARLETTE, "starlette"), (EMPTY_ROUTER, "router")):
        port = allocate_port()
        command = sys.executable, "-m", "bench.peers.empty_app", app_kind, str(port), certificate, key
        targets[name] = _start_peer(cluster, name, port, *command)
    return targets


def _list_tls_files(cluster: BenchmarkCluster) -> list[Path]:
    return [cluster.control_plane.directory / "podwright-tls" / name for name in ("ca.crt", "tls.crt", "tls.key")]


def _start_peer(cluster: BenchmarkCluster, name: str, port: int, *command: str | Path) -> BenchmarkTarget:
    child = cluster.control_plane.start_process(name, *command)
    child.wait_until(lambda: is_listening(port))
    return BenchmarkTarget(port, "/", child.process.pid, _list_tls_files(cluster)[0])


def require_equal_pods(pods_by_target: Mapping[str, Sequence[Manifest]]) -> None:
    """Exit unless all targets return the same pods, ignoring Podwright's annotation and generated volume names."""
    expected_pods = list(map(_normalize_pod, pods_by_target[PODWRIGHT]))
    if not all(APPLIED_ANNOTATION in pod["metadata"]["annotations"] for pod in pods_by_target[PODWRIGHT]):
        raise SystemExit("Podwright did not mutate every pod")
    for name, target_pods in pods_by_target.items():
        for expected, actual in zip(expected_pods, map(_normalize_pod, target_pods), strict=True):
            if expected != actual:
                raise SystemExit(
                    f"{name} and Podwright returned different pods: {jsonpatch.make_patch(expected, actual)}"
                )


def _normalize_pod(pod: Manifest) -> Manifest:
    spec = copy.deepcopy(pod["spec"])
    for container in spec["containers"]:
        container.pop("volumeMounts", None)
    annotations = {
        key: value for key, value in pod["metadata"].get("annotations", {}).items() if key != APPLIED_ANNOTATION
    }
    return spec | {"volumes": None, "annotations": annotations}
