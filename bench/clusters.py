"""A control plane of a given size, configured with the same policy as bench/peers/data.json."""

import json
import socket
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

from bench import pods
from bench.measure import BENCH_DIRECTORY, LoadTarget
from webhook import pki
from webhook.api.meta import Manifest
from webhook.api.selectors import ZONE_LABEL
from webhook.install.names import format_service_host
from webhook.policy.config import DEFAULT_NAMESPACE
from webhook.sandbox import builders
from webhook.sandbox.control_plane import ControlPlane
from webhook.sandbox.server import WebhookProcess, build_config_map

PEER_DATA = json.loads((BENCH_DIRECTORY / "peers" / "data.json").read_text())
CONFIG = {"overrides": [{"namespaces": [f"{pods.NAMESPACE}*"], "priority": {"default": "business-high"}}]}
# The number of distinct LimitRanges. It affects memory use, because identical LimitRanges share one cached object.
_LIMIT_RANGE_VARIANT_COUNT = 100
# Otherwise LimitRanger would apply the defaults before any benchmark target is called.
_API_SERVER_FLAGS = ("--disable-admission-plugins=LimitRanger",)


@dataclass
class BenchmarkCluster:
    control_plane: ControlPlane
    namespaces: list[str]
    # Pods by review size, in the form in which a webhook receives them.
    pods: dict[str, list[Manifest]]

    def build_server(self, *arguments: str) -> WebhookProcess:
        return WebhookProcess(self.control_plane.directory, f"--kubeconfig={self.control_plane.kubeconfig}", *arguments)

    def build_reviews(self, size: str = pods.TYPICAL_SIZE) -> list[bytes]:
        """Return encoded AdmissionReviews that cover every pod of `size` and every namespace at least once."""
        manifests = self.pods[size]
        return [
            pods.encode_review(manifests[index % len(manifests)], self.namespaces[index % len(self.namespaces)])
            for index in range(max(len(manifests), len(self.namespaces)))
        ]


def build_load_target(
    server: WebhookProcess, bodies: Sequence[bytes], path: str = "/mutate", expected_text: str = '"patch"'
) -> LoadTarget:
    return LoadTarget(server.url + path, server.tls_dir / "ca.crt", bodies, expected_text, server.child.process.pid)


@contextmanager
def start_cluster(
    node_count: int = 10,
    namespace_count: int = 1,
    review_sizes: Iterable[str] = (pods.TYPICAL_SIZE,),
    flags: Sequence[str] = (),
) -> Iterator[BenchmarkCluster]:
    """Start a control plane with one LimitRange per namespace. `flags` are extra kube-apiserver flags."""
    namespaces = [pods.NAMESPACE, *(f"{pods.NAMESPACE}-{index}" for index in range(1, namespace_count))]
    with ControlPlane(controllers=False, api_server_flags=(*_API_SERVER_FLAGS, *flags)) as control_plane:
        pki.write_certificate_files(
            control_plane.directory / "podwright-tls", [*pki.LOOPBACK_NAMES, format_service_host(DEFAULT_NAMESPACE)]
        )
        control_plane.create_namespace(DEFAULT_NAMESPACE)
        control_plane.create_namespace(pods.NAMESPACE)
        pods_by_size = {
            size: pods.apply_server_defaults(control_plane.api, pods.generate_pods(size)) for size in review_sizes
        }
        with ThreadPoolExecutor(4) as pool:
            for manifests in (
                [
                    build_config_map(CONFIG),
                    *(builders.build_priority_class(name, **fields) for name, fields in PEER_DATA["classes"].items()),
                ],
                map(_build_node, range(node_count)),
                (
                    builders.build_manifest("Namespace", name, labels={"team": name, "env": "prod"})
                    for name in namespaces[1:]
                ),
                (_build_limit_range(name, index % _LIMIT_RANGE_VARIANT_COUNT) for index, name in enumerate(namespaces)),
            ):
                for _ in pool.map(control_plane.api.create, manifests):
                    pass
        yield BenchmarkCluster(control_plane, namespaces, pods_by_size)


def format_node_name(index: int) -> str:
    return f"ip-10-0-{index // 250}-{index % 250}.eu-west-1.compute.internal"


def format_zone_name(node_index: int) -> str:
    return f"eu-west-1{'abc'[node_index % 3]}"


def _build_limit_range(namespace: str, variant: int) -> Manifest:
    item = PEER_DATA["limitRanges"][pods.NAMESPACE]
    return builders.build_limit_range("team", namespace, **item | {"max": item["max"] | {"cpu": str(4 + variant)}})


def _build_node(index: int) -> Manifest:
    """Build a 7 kB Node with the labels, conditions and images of a cloud provider's node."""
    zone, instance_type = format_zone_name(index), f"m7i.{2 ** (index % 4 + 1)}xlarge"
    labels = {
        **dict.fromkeys((ZONE_LABEL, "failure-domain.beta.kubernetes.io/zone", "topology.ebs.csi.aws.com/zone"), zone),
        **dict.fromkeys(("topology.kubernetes.io/region", "failure-domain.beta.kubernetes.io/region"), "eu-west-1"),
        **dict.fromkeys(("node.kubernetes.io/instance-type", "beta.kubernetes.io/instance-type"), instance_type),
        **dict.fromkeys(("kubernetes.io/arch", "beta.kubernetes.io/arch"), "amd64"),
        **dict.fromkeys(("kubernetes.io/os", "beta.kubernetes.io/os"), "linux"),
        "example.com/pool": f"pool-{index % 20}",
        builders.RACK_LABEL: f"rack-{index // 40}",
    }
    node = builders.build_node(
        format_node_name(index), labels, cpu=str(2 ** (index % 4 + 3)), memory=f"{32_000_000 + index}Ki"
    )
    timestamps = dict.fromkeys(("lastHeartbeatTime", "lastTransitionTime"), "2027-01-01T00:00:00Z")
    node["status"]["conditions"] += [
        {"type": f"{kind}Pressure", "status": "False", "reason": f"KubeletHasNo{kind}Pressure", **timestamps}
        for kind in ("Memory", "Disk", "PID")
    ]
    node["status"]["images"] = [
        {
            "names": [
                f"registry.example.com/app-{image_index}@sha256:{image_index:064x}",
                f"registry.example.com/app-{image_index}:1",
            ],
            "sizeBytes": image_index,
        }
        for image_index in range(1, 31)
    ]
    return node


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
