"""Tests `hosts.limits` with the real scheduler and the generated RBAC rules."""

import pytest

from tests.support.installed import run_command
from tests.support.wait import wait_until
from tests.support.webhook_cluster import (
    WebhookCluster,
    generate_name,
    get_applied_annotation,
    grant_permissions,
    list_logged_problems,
)
from webhook.api.kinds import build_api_path
from webhook.api.selectors import HOSTNAME_LABEL
from webhook.install.names import PLACEHOLDER_NAME
from webhook.install.parameters import FEATURE_HOST_LIMITS
from webhook.install.rbac import get_role_name
from webhook.sandbox import builders
from webhook.sandbox.builders import build_container


@pytest.fixture(scope="module")
def cluster(kubernetes):
    with WebhookCluster.start(kubernetes, use_rbac=True, controllers=True) as cluster:
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        cluster.control_plane.create_namespace("podwright", labels)
        cluster.api.create(builders.build_priority_class("high", 1000))
        yield cluster


@pytest.fixture
def node(cluster):
    grant_permissions(cluster.control_plane, FEATURE_HOST_LIMITS)
    taints = [{"key": "example.com/special", "effect": "NoSchedule"}]
    return cluster.api.create(builders.build_node(generate_name("node"), taints=taints))["metadata"]["name"]


def set_node_limit(cluster, node, **limits):
    cluster.configure(hosts={"limits": [{"nodeSelector": {HOSTNAME_LABEL: node}, **limits}]})


def list_placeholders(cluster):
    """Return the node name ("" while Pending) and the requests of each placeholder pod."""
    specs = (pod["spec"] for pod in cluster.api.list_objects("Pod", "podwright"))
    return [(spec.get("nodeName", ""), spec["containers"][0]["resources"]["requests"]) for spec in specs]


def wait_for_placeholder(cluster, node, **requests):
    """Wait until the only placeholder is on `node` and has exactly `requests`."""
    return wait_until(lambda: list_placeholders(cluster) == [(node, requests)])


def create_competing_pods(cluster, node, replicas):
    """Create more 500m pods than fit on `node`, so that free capacity is used at once. Return their namespace."""
    namespace = cluster.create_namespace()
    spec = {
        "nodeSelector": {HOSTNAME_LABEL: node},
        "tolerations": [{"key": "example.com/special", "operator": "Exists"}],
    }
    container = build_container(requests={"cpu": "500m"})
    cluster.api.create(
        builders.build_workload(
            "Deployment", "competing", namespace, container, replicas=replicas, priorityClassName="high", **spec
        )
    )
    return namespace


def list_bound_uids(cluster, namespace):
    return {pod["metadata"]["uid"] for pod in cluster.api.list_objects("Pod", namespace) if "nodeName" in pod["spec"]}


def retry_pending_pods(cluster, namespace):
    """Make the scheduler retry every Pending pod by adding a toleration, and then return the bound pods' UIDs."""
    toleration = {"key": generate_name("retry"), "operator": "Exists"}
    probe = builders.build_pod(generate_name("probe"), "default", nodeSelector={"no": "such-node"})
    wait_until(
        lambda: all(pod["status"].get("conditions") for pod in cluster.api.list_objects("Pod", namespace) or [probe])
    )
    for pod in cluster.api.list_objects("Pod", namespace, fieldSelector="spec.nodeName="):
        patch = {"spec": {"tolerations": [*pod["spec"]["tolerations"], toleration]}}
        cluster.api.patch("Pod", pod["metadata"]["name"], namespace, patch)
    cluster.api.create(probe)
    wait_until(lambda: cluster.api.get("Pod", probe["metadata"]["name"], "default")["status"].get("conditions"))
    return list_bound_uids(cluster, namespace)


def test_server_logs_missing_permissions_and_applies_other_rules(cluster):
    cluster.api.create(builders.build_node("first"))
    cluster.configure(hosts={"limits": [{"nodeSelector": {}, "cpu": 2}]}, priority={"default": "high"})
    [error_message] = wait_until(lambda: list_logged_problems(cluster.server))
    assert error_message.startswith(
        "controller hosts.limits is disabled: missing RBAC permissions: create, delete pods in"
    )
    assert cluster.server.is_ready()
    assert get_applied_annotation(cluster.dry_run_pod("default"))
    grant_permissions(cluster.control_plane, FEATURE_HOST_LIMITS)
    assert wait_for_placeholder(cluster, "first", cpu="6")


def test_node_accepts_pods_up_to_limit_when_limit_is_raised_and_lowered(cluster, node):
    set_node_limit(cluster, node, cpu=2)
    wait_for_placeholder(cluster, node, cpu="6")
    namespace = create_competing_pods(cluster, node, 12)
    wait_until(lambda: len(cluster.api.list_objects("Pod", namespace)) == 12)
    assert len(retry_pending_pods(cluster, namespace)) == 4

    set_node_limit(cluster, node, cpu=3)
    wait_for_placeholder(cluster, node, cpu="5")
    wait_until(lambda: len(list_bound_uids(cluster, namespace)) >= 6)
    bound_uids = retry_pending_pods(cluster, namespace)
    assert len(bound_uids) == 6

    set_node_limit(cluster, node, cpu=1)
    wait_for_placeholder(cluster, "", cpu="7")
    wait_until(lambda: cluster.server.fetch_metric("podwright_nodes_over_limit") == 1)
    assert any(f"node {node} exceeds hosts.limits" in message for message in list_logged_problems(cluster.server))
    assert retry_pending_pods(cluster, namespace) == bound_uids

    # Deleted pods are not replaced on the node until it is within its limit.
    for pod in cluster.api.list_objects("Pod", namespace, fieldSelector=f"spec.nodeName={node}")[:4]:
        cluster.api.delete("Pod", pod["metadata"]["name"], namespace)
    wait_for_placeholder(cluster, node, cpu="7")
    assert len(retry_pending_pods(cluster, namespace) & bound_uids) == len(list_bound_uids(cluster, namespace)) == 2
    assert wait_until(lambda: cluster.server.fetch_metric("podwright_nodes_over_limit") == 0)


def test_placeholder_tracks_node_changes_and_lowest_matching_limit(cluster, node):
    small_node_limit = {"nodeSelector": {"size": "small"}, "cpu": 4, "memory": "8Gi"}
    cluster.configure(hosts={"limits": [{"nodeSelector": {HOSTNAME_LABEL: node}, "cpu": 2}, small_node_limit]})
    wait_for_placeholder(cluster, node, cpu="6")
    cluster.api.patch("Node", node, "", {"metadata": {"labels": {"size": "small"}}}).require_body()
    wait_for_placeholder(cluster, node, cpu="6", memory="24Gi")
    cluster.api.patch("Node", node, "", {"status": {"allocatable": {"cpu": "1"}}}, "/status").require_body()
    wait_for_placeholder(cluster, node, memory="24Gi")
    cluster.api.delete("Node", node)
    assert wait_until(lambda: list_placeholders(cluster) == [])


def test_drain_completes_and_limit_applies_immediately_after_uncordon(cluster, node):
    def run_kubectl(*arguments):
        directory = cluster.control_plane.directory
        run_command(
            cluster.control_plane.bin_directory / "kubectl",
            f"--cache-dir={directory}/cache",
            *arguments,
            KUBECONFIG=str(cluster.control_plane.kubeconfig),
        )

    set_node_limit(cluster, node, cpu=2)
    wait_for_placeholder(cluster, node, cpu="6")
    namespace = create_competing_pods(cluster, node, 8)
    wait_until(lambda: len(list_bound_uids(cluster, namespace)) == 4)
    run_kubectl("drain", node, "--timeout=60s")
    wait_until(
        lambda: (
            [pod["status"].get("nominatedNodeName") for pod in cluster.api.list_objects("Pod", "podwright")] == [node]
        )
    )
    assert cluster.api.list_objects("Pod", fieldSelector=f"spec.nodeName={node}") == []
    run_kubectl("uncordon", node)
    wait_for_placeholder(cluster, node, cpu="6")
    wait_until(lambda: len(list_bound_uids(cluster, namespace)) >= 4)
    assert len(retry_pending_pods(cluster, namespace)) == 4


def test_terminating_placeholder_reserves_capacity_until_replaced(cluster, node):
    set_node_limit(cluster, node, cpu=2)
    wait_for_placeholder(cluster, node, cpu="6")
    namespace = create_competing_pods(cluster, node, 12)
    wait_until(lambda: len(list_bound_uids(cluster, namespace)) == 4)
    [old_name] = (pod["metadata"]["name"] for pod in cluster.api.list_objects("Pod", "podwright"))
    cluster.api.request("DELETE", build_api_path("Pod", "podwright", old_name)).require_body()
    wait_until(
        lambda: any(pod["status"].get("nominatedNodeName") for pod in cluster.api.list_objects("Pod", "podwright"))
    )
    cluster.api.delete("Pod", old_name, "podwright")
    wait_for_placeholder(cluster, node, cpu="6")
    assert len(retry_pending_pods(cluster, namespace)) == 4


def test_placeholder_does_not_block_autoscaler_scale_down(cluster, node):
    cluster.api.patch("Node", node, "", {"metadata": {"labels": {"karpenter.sh/nodepool": "default"}}}).require_body()
    set_node_limit(cluster, node, cpu=2)
    wait_for_placeholder(cluster, node, cpu="6")
    [metadata] = (pod["metadata"] for pod in cluster.api.list_objects("Pod", "podwright"))
    assert metadata["annotations"]["cluster-autoscaler.kubernetes.io/daemonset-pod"] == "true"
    assert [(owner["kind"], owner.get("controller")) for owner in metadata["ownerReferences"]] == [
        ("PriorityClass", True),
        ("Node", None),
    ]


def test_observe_mode_logs_reservation_without_creating_placeholder(cluster, node):
    cluster.configure(mode="observe", hosts={"limits": [{"nodeSelector": {HOSTNAME_LABEL: node}, "cpu": 2}]})
    wait_until(lambda: f"would reserve cpu 6 on node {node}" in str(cluster.server.read_log()))
    assert wait_until(lambda: list_placeholders(cluster) == [])


@pytest.mark.parametrize("removal", ["setting", "role", "webhook-configurations"])
def test_placeholders_and_priority_class_are_deleted_when_feature_is_removed(cluster, node, removal):
    set_node_limit(cluster, node, cpu=2)
    wait_for_placeholder(cluster, node, cpu="6")
    if removal == "setting":
        cluster.configure()
    elif removal == "role":  # As after `helm upgrade` or an uninstall, when the server can no longer delete them.
        for kind in ("Role", "ClusterRole"):
            cluster.api.delete(kind, get_role_name(FEATURE_HOST_LIMITS), "podwright")
    else:
        cluster.unregister_webhooks()
    assert wait_until(lambda: not list_placeholders(cluster) and not cluster.api.get("PriorityClass", PLACEHOLDER_NAME))
