"""CPU time per review for each rule in isolation, and for /validate."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from statistics import median
from typing import NamedTuple

from bench import clusters, pods
from bench.measure import print_table, run_interleaved
from webhook.api.meta import Manifest
from webhook.api.pod import MIRROR_ANNOTATION
from webhook.documents.serializer import dump_yaml
from webhook.sandbox import builders

# This namespace has no LimitRange, so the limits rule changes nothing in it.
_UNLIMITED_NAMESPACE = "default"
_NO_SPREAD_CONFIG = {"spread": {"levels": []}}
_PATCH_MARKER, _ADMITTED_MARKER = '"patch"', '"allowed":true}'


class RuleBenchmark(NamedTuple):
    name: str
    config: Manifest
    bodies: list[bytes]
    expected_text: str = _PATCH_MARKER
    path: str = "/mutate"


def run() -> None:
    with clusters.start_cluster() as cluster, ExitStack() as servers:
        trials = {}
        chart_pods = pods.build_chart_pods(cluster.control_plane.api)
        for index, case in enumerate(_generate_cases(cluster.pods[pods.TYPICAL_SIZE], chart_pods)):
            config_file = cluster.control_plane.directory / f"config-{index}.yaml"
            config_file.write_text(dump_yaml([case.config]))
            server = servers.enter_context(cluster.build_server(f"--config={config_file}"))
            target = clusters.build_load_target(server, case.bodies, case.path, case.expected_text)
            trials[f"{case.path}: {case.name}"] = partial(target.measure_cpu_cost, 3000)
        costs = run_interleaved(trials, rounds=3)
    print_table(
        "Each rule, 8 kB reviews",
        ("review", "CPU µs"),
        [(name, f"{median(samples):.0f}") for name, samples in costs.items()],
    )


def _generate_cases(typical_pods: list[Manifest], chart_pods: dict[str, list[Manifest]]) -> Iterator[RuleBenchmark]:
    def build_reviews(edit_pod=lambda pod: None, namespace=_UNLIMITED_NAMESPACE, user=pods.CONTROLLER_USER):
        edited_pods = copy.deepcopy(typical_pods)
        for pod in edited_pods:
            edit_pod(pod)
        return [pods.encode_review(pod, namespace, user) for pod in edited_pods]

    def make_sidecar_editor(**fields):
        return lambda pod: pod["spec"]["containers"][1].update(fields)

    def mark_as_mirror_pod(pod):
        pod["metadata"]["annotations"][MIRROR_ANNOTATION], pod["spec"]["nodeName"] = "0123abcd", "node"

    def set_resources(pod):
        for container in pod["spec"]["containers"]:
            container["resources"] = {
                field: {"cpu": "1", "memory": f"3{pods.SERIAL_PLACEHOLDER}"} for field in ("requests", "limits")
            }

    default_reviews, limit_range_reviews = build_reviews(), build_reviews(namespace=pods.NAMESPACE)
    pool = {"label": "example.com/pool", "value": "pool-1", "namespaces": [_UNLIMITED_NAMESPACE], "confine": True}
    ips = {
        clusters.format_node_name(node_index): [f"192.0.2.{node_index * 4 + ip_index + 1}" for ip_index in range(3)]
        for node_index in range(10)
    }
    kubelet = {"username": "system:node:node", "groups": ["system:nodes"]}
    yield RuleBenchmark("nothing to change", _NO_SPREAD_CONFIG, default_reviews, _ADMITTED_MARKER)
    yield RuleBenchmark("critical", _NO_SPREAD_CONFIG, build_reviews(mark_as_mirror_pod, user=kubelet))
    yield RuleBenchmark("priority", _NO_SPREAD_CONFIG | {"priority": {"default": "business-high"}}, default_reviews)
    yield RuleBenchmark("limits, from a LimitRange", _NO_SPREAD_CONFIG, limit_range_reviews)
    yield RuleBenchmark(
        "limits, with a repair",
        _NO_SPREAD_CONFIG,
        build_reviews(make_sidecar_editor(resources={"requests": {"cpu": "2"}}), pods.NAMESPACE),
    )
    yield RuleBenchmark(
        "limits.defaults", _NO_SPREAD_CONFIG | {"limits": {"defaults": {"limits": {"memory": "1Gi"}}}}, default_reviews
    )
    yield RuleBenchmark("dedicated", _NO_SPREAD_CONFIG | {"hosts": {"dedicated": [pool]}}, default_reviews)
    host_port_reviews = build_reviews(
        make_sidecar_editor(ports=[{"containerPort": 80, "hostPort": 80, "protocol": "TCP"}])
    )
    yield RuleBenchmark("host ports, 30 IPs, dry run", _NO_SPREAD_CONFIG | {"hosts": {"ips": ips}}, host_port_reviews)
    yield RuleBenchmark("spread", {}, default_reviews)
    yield RuleBenchmark("priority, limits and spread", clusters.CONFIG, limit_range_reviews)
    for shape, manifests in chart_pods.items():
        yield RuleBenchmark(f"the same, with {shape}", clusters.CONFIG, list(map(pods.encode_review, manifests)))
    observe_config = clusters.CONFIG | {"mode": "observe"}
    yield RuleBenchmark(
        "priority and spread, observed",
        observe_config,
        build_reviews(set_resources, pods.NAMESPACE),
        "observe/would-change",
    )
    above_max_reviews = build_reviews(make_sidecar_editor(resources={"limits": {"cpu": "5"}}), pods.NAMESPACE)
    yield RuleBenchmark("a warning", clusters.CONFIG, above_max_reviews, "limits/above-max")
    yield RuleBenchmark(
        "a pod, with standIn",
        {"standIn": True},
        build_reviews(set_resources, pods.NAMESPACE),
        _ADMITTED_MARKER,
        "/validate",
    )
    deployment_reviews = [pods.encode_review(_build_deployment(pod)) for pod in typical_pods]
    yield RuleBenchmark("a Deployment", clusters.CONFIG, deployment_reviews, _ADMITTED_MARKER, "/validate")


def _build_deployment(pod: Manifest) -> Manifest:
    labels = pod["metadata"]["labels"]
    spec = {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod["spec"]}}
    deployment = builders.build_manifest("Deployment", labels["app.kubernetes.io/name"], spec=copy.deepcopy(spec))
    deployment["metadata"]["managedFields"] = pod["metadata"]["managedFields"]
    for priority_plugin_field in ("priority", "preemptionPolicy"):
        del deployment["spec"]["template"]["spec"][priority_plugin_field]
    return deployment
