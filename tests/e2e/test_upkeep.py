"""Tests moves, evacuations and drains under steady requests through a Service."""

from collections import Counter

import pytest

from tests.e2e.cluster import TIMEOUT_SECONDS, get_name, is_ready
from tests.e2e.web import create_web_service, send_requests
from tests.support.wait import wait_until
from webhook.api.annotations import MOVING_LABEL
from webhook.sandbox import builders


@pytest.fixture(scope="module", autouse=True)
def installation(cluster):
    taint_keys = ["podwright.dev/evacuate", "node.kubernetes.io/unschedulable"]
    cluster.install_podwright(upkeep={"action": "move", "moveAfter": "2s", "evacuateTaints": taint_keys})


def start_web_service(cluster, namespace, node, replicas):
    """Create the Deployment `web` with all pods on `node`. Return its Service's address, and the names of the pods.

    The other worker stays cordoned, so that no move starts.
    """
    [other_node] = set(cluster.workers) - {node}
    cluster.run_kubectl("cordon", other_node)
    service_address = create_web_service(cluster, "web", namespace, replicas)
    cluster.wait_for_rollout("web", namespace)
    pods = cluster.list_objects("pods", namespace)
    assert [pod["spec"]["nodeName"] for pod in pods] == [node] * replicas
    return service_address, set(map(get_name, pods))


@pytest.fixture(autouse=True)
def schedulable_workers(cluster):
    yield
    uncordon_workers(cluster)


def uncordon_workers(cluster):
    cluster.run_kubectl("uncordon", *cluster.workers)


def create_disruption_budget(cluster, namespace):
    spec = {"minAvailable": 1, "selector": {"matchLabels": {"app": "web"}}}
    cluster.create(builders.build_manifest("PodDisruptionBudget", "web", namespace, spec=spec))


def wait_for_placement(cluster, namespace, expected_counts):
    """Wait until the pod count of each node is as in `expected_counts`, and no standby remains. Return the pod names.

    Fail if fewer pods are ready than the Deployment has replicas at any poll.
    """

    def find_final_pod_names():
        pods = cluster.list_objects("pods", namespace)
        assert sum(map(is_ready, pods)) >= sum(expected_counts.values())
        has_standby = any(MOVING_LABEL in pod["metadata"]["labels"] for pod in pods)
        counts = Counter(pod["spec"].get("nodeName") for pod in pods)
        return counts == expected_counts and not has_standby and set(map(get_name, pods))

    return wait_until(find_final_pod_names, TIMEOUT_SECONDS)


def assert_moves_reported(cluster, namespace, old_names, new_names):
    """Assert that Podwright, and not the ReplicaSet, replaced the pods."""
    messages = " ".join(cluster.list_event_messages(namespace, "Moved"))
    assert [name for name in old_names ^ new_names if name not in messages] == []


def test_pod_deletion_loses_requests(cluster, namespace):
    """The negative control of the other tests: the client detects a replacement without a standby."""
    service_address, _ = start_web_service(cluster, namespace, cluster.workers[0], replicas=1)
    with send_requests(*service_address) as requests:
        cluster.run_kubectl("delete", "pods", "--all", f"--namespace={namespace}")
    assert requests.errors


def test_move_rebalances_zones_without_losing_requests(cluster, namespace):
    service_address, old_names = start_web_service(cluster, namespace, cluster.workers[0], replicas=4)
    with send_requests(*service_address) as requests:
        uncordon_workers(cluster)
        new_names = wait_for_placement(cluster, namespace, dict.fromkeys(cluster.workers, 2))
    assert requests.errors == []
    assert len(new_names - old_names) == 2
    assert set(requests.pod_names) == old_names | new_names
    assert_moves_reported(cluster, namespace, old_names, new_names)


def test_evacuation_moves_single_replica_without_losing_requests(cluster, namespace):
    source_node, target_node = cluster.workers
    service_address, old_names = start_web_service(cluster, namespace, source_node, replicas=1)
    create_disruption_budget(cluster, namespace)
    uncordon_workers(cluster)
    with send_requests(*service_address) as requests, cluster.evacuate_node(source_node):
        new_names = wait_for_placement(cluster, namespace, {target_node: 1})
    assert requests.errors == []
    assert set(requests.pod_names) == old_names | new_names
    assert_moves_reported(cluster, namespace, old_names, new_names)


def test_drain_of_leader_node_completes_without_losing_requests_when_budget_blocks_eviction(cluster, namespace):
    old_leader = wait_until(cluster.find_leader, TIMEOUT_SECONDS)
    source_node = old_leader["spec"]["nodeName"]
    [target_node] = set(cluster.workers) - {source_node}
    service_address, old_names = start_web_service(cluster, namespace, source_node, replicas=1)
    create_disruption_budget(cluster, namespace)
    uncordon_workers(cluster)
    with send_requests(*service_address) as requests:
        drain = cluster.run_kubectl("drain", source_node, "--ignore-daemonsets", f"--timeout={TIMEOUT_SECONDS}s")
        new_names = wait_for_placement(cluster, namespace, {target_node: 1})
    assert "disruption budget" in drain.stderr
    assert requests.errors == []
    assert set(requests.pod_names) == old_names | new_names
    assert_moves_reported(cluster, namespace, old_names, new_names)
    assert get_name(old_leader) not in cluster.fetch_replicas()
