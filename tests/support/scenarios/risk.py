"""Workloads with known or generated placements, and zone outages, for the tests of "at risk"."""

import random
from collections import Counter
from contextlib import contextmanager

from tests.support.scenarios.zone_outage import build_zonal_volume
from tests.support.upkeep import SMALL_CONTAINER, is_pod_ready, list_pods
from tests.support.wait import wait_until
from webhook.api.annotations import QUORUM_ANNOTATION
from webhook.api.selectors import ZONE_LABEL
from webhook.sandbox import builders

ZONES = "abc"


def add_zone_nodes(api, *names, **options):
    """Create a node for each of `names`, in the zone of its first letter."""
    for name in names:
        api.create(builders.build_node(name, {ZONE_LABEL: name[0]}, **options))


def build_app(name, namespace, replicas, kind="Deployment", container=SMALL_CONTAINER, annotations=None, **spec):
    manifest = builders.build_workload(kind, name, namespace, container, replicas=replicas, **spec)
    manifest["spec"]["template"]["metadata"]["annotations"] = annotations or {}
    if kind == "StatefulSet":
        manifest["spec"]["podManagementPolicy"] = "Parallel"
    elif kind == "Job":
        manifest["spec"]["parallelism"] = replicas
    return manifest


def build_bound_stateful_set(name, namespace, zones, **options):
    """Return a StatefulSet with one member for each of `zones`, preceded by the volumes that bind them there."""
    stateful_set = build_app(name, namespace, len(zones), "StatefulSet", **options)
    claim_spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    stateful_set["spec"]["volumeClaimTemplates"] = [
        {"metadata": {"name": "data"}, "spec": claim_spec | {"storageClassName": "zonal"}}
    ]
    volumes = (build_zonal_volume(f"data-{name}-{index}", namespace, zone) for index, zone in enumerate(zones))
    return [*(manifest for pair in volumes for manifest in pair), stateful_set]


def build_owned_pods(owner, namespace, name, node_names, container=SMALL_CONTAINER, annotations=None):
    """Return a pod on each of `node_names`, with the object that the reference `owner` names as its controller."""
    pods = [
        builders.build_pod(f"{name}-{index}", namespace, container, labels={"app": name}, nodeName=node_name)
        for index, node_name in enumerate(node_names)
    ]
    for pod in pods:
        pod["metadata"] |= {"ownerReferences": [owner | {"controller": True}], "annotations": annotations or {}}
    return pods


def count_ready_pods(cluster, namespace):
    return Counter(pod["metadata"]["labels"]["app"] for pod in list_pods(cluster, namespace) if is_pod_ready(pod))


def deploy_apps(cluster, namespace, manifests, ready_count):
    """Create `manifests`, and wait until `ready_count` more pods are ready in `namespace`."""
    expected_count = count_ready_pods(cluster, namespace).total() + ready_count
    for manifest in manifests:
        cluster.api.create(manifest)
    wait_until(lambda: count_ready_pods(cluster, namespace).total() == expected_count, 120)


def set_pod_readiness(api, pod, status):
    patch = {"status": {"conditions": [{"type": "Ready", "status": status}]}}
    api.patch("Pod", pod["metadata"]["name"], pod["metadata"]["namespace"], patch, "/status").require_body()


def generate_workloads(cluster, namespace, seed, count):
    """Create nodes and `count` workloads, and return the replicas that each one needs to be available, by name.

    The zones appear one after another, as in a growing cluster, so the earlier workloads are placed unevenly.
    """
    rng, required_counts = random.Random(seed), {}
    for zone_count, zone in enumerate(ZONES, 1):
        add_zone_nodes(cluster.api, *(f"{zone}{index}" for index in range(rng.randint(1, 3))))
        manifests, pod_count = [], 0
        for _ in range(count // len(ZONES)):
            shape = rng.choice(("deployment", "stateful", "volumes", "operator"))
            name, replicas = f"{shape}-{len(required_counts)}", rng.choice((2, 3, 3, 4, 5))
            declared = rng.choice((None, None, None, None, "true", "false"))
            annotations = {QUORUM_ANNOTATION: declared} if declared else {}
            is_quorum = declared == "true" if declared else shape != "deployment" and replicas >= 3
            required_counts[name], pod_count = replicas // 2 + 1 if is_quorum else 1, pod_count + replicas
            zones = rng.sample(ZONES[:zone_count] * 2, 2 * zone_count) + rng.choices(ZONES[:zone_count], k=replicas)
            if shape == "volumes":
                manifests += build_bound_stateful_set(name, namespace, zones[:replicas], annotations=annotations)
            elif shape == "operator":
                owner = {"apiVersion": "example.com/v1", "kind": "Database", "name": name, "uid": f"{namespace}-{name}"}
                node_names = [f"{zone}0" for zone in zones[:replicas]]
                manifests += build_owned_pods(owner, namespace, name, node_names, annotations=annotations)
            else:
                kind = "Deployment" if shape == "deployment" else "StatefulSet"
                manifests.append(build_app(name, namespace, replicas, kind, annotations=annotations))
        deploy_apps(cluster, namespace, manifests, pod_count)
    return required_counts


@contextmanager
def simulate_zone_outage(cluster, namespace, zone):
    """Mark the zone's nodes unreachable and their pods unready, as the node lifecycle controller does.

    That is the state until the pods are evicted five minutes later. The zone returns first, so no pod moves.
    """
    nodes = cluster.api.list_objects("Node", labelSelector=f"{ZONE_LABEL}={zone}")
    node_names = {node["metadata"]["name"] for node in nodes}
    pods = [pod for pod in list_pods(cluster, namespace) if pod["spec"]["nodeName"] in node_names]

    def set_readiness(node_status, pod_status):
        for name in node_names:
            patch = {"status": {"conditions": [{"type": "Ready", "status": node_status}]}}
            cluster.api.patch("Node", name, "", patch, "/status").require_body()
        for pod in pods:
            set_pod_readiness(cluster.api, pod, pod_status)

    set_readiness("Unknown", "False")
    try:
        yield
    finally:
        set_readiness("True", "True")
