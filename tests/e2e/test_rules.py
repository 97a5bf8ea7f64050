"""Tests that the kubelet and the scheduler act on the mutations of the four rules."""

import json
import re
from collections import Counter

import pytest

from tests.e2e.cluster import TIMEOUT_SECONDS, build_busybox_container, build_deployment, get_name, is_ready
from tests.support.command import run_podwright
from tests.support.wait import wait_until
from tests.support.webhook_cluster import get_applied_annotation
from webhook.api.selectors import HOSTNAME_LABEL, ZONE_LABEL
from webhook.sandbox import builders

STATIC_POD_DIRECTORY = "/etc/kubernetes/manifests"
KUBEADM_COMPONENTS = ("etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler")


@pytest.fixture(scope="module", autouse=True)
def installation(cluster):
    cluster.create(builders.build_priority_class("standard", 1000))
    limits = {"defaults": {"requests": {"memory": "16Mi"}, "limits": {"memory": "64Mi"}}}
    cluster.install_podwright(priority={"default": "standard"}, limits=limits)
    cluster.wait_for_mutation("default", "priority.default")
    yield
    cluster.run_kubectl("delete", "priorityclass", "standard")


def run_deployment(cluster, namespace, container, replicas=1):
    cluster.create(build_deployment("web", namespace, container, replicas=replicas))
    cluster.wait_for_rollout("web", namespace)
    return cluster.list_objects("pods", namespace)


def count_mirror_pod_reviews(cluster):
    """Return the number of successful calls of the webhook for mirror pods, from the API server's metrics."""
    metrics = cluster.run_kubectl("get", "--raw=/metrics").stdout
    pattern = r'^apiserver_admission_webhook_request_total\{code="200",name="mirror[^"]*".*type="admit"\} (\d+)$'
    return sum(map(int, re.findall(pattern, metrics, re.MULTILINE)))


def test_critical_rule_marks_mirror_pod_of_static_pod(cluster, namespace):
    node, path = cluster.workers[0], f"{STATIC_POD_DIRECTORY}/static.json"
    pod = builders.build_pod("static", namespace, build_busybox_container(), terminationGracePeriodSeconds=0)
    cluster.run_on_node(node, "mkdir", "-p", STATIC_POD_DIRECTORY)
    cluster.run_on_node(node, "tee", path, stdin=json.dumps(pod))

    def find_running_mirror_pod():
        mirror = cluster.get("pod", f"static-{node}", namespace)
        return mirror and mirror["status"]["phase"] == "Running" and mirror

    try:
        spec = wait_until(find_running_mirror_pod, TIMEOUT_SECONDS)["spec"]
    finally:
        cluster.run_on_node(node, "rm", path)
    assert (spec["priorityClassName"], spec["priority"]) == ("system-node-critical", 2000001000)
    assert spec["containers"][0]["resources"] == {}


def test_critical_rule_admits_kubeadm_mirror_pods_unchanged(cluster):
    def fetch_mirror_pods():
        pods = cluster.list_objects("pods", "kube-system", "--selector=tier=control-plane")
        return {pod["metadata"]["uid"]: pod for pod in pods}

    def find_recreated_pods():
        pods = fetch_mirror_pods()
        return len(pods.keys() - old_pods.keys()) == len(KUBEADM_COMPONENTS) and pods

    old_pods, old_review_count = fetch_mirror_pods(), count_mirror_pod_reviews(cluster)
    cluster.run_kubectl("delete", "pods", "--namespace=kube-system", "--selector=tier=control-plane", "--wait=false")
    new_pods = wait_until(find_recreated_pods, TIMEOUT_SECONDS)
    assert count_mirror_pod_reviews(cluster) >= old_review_count + len(KUBEADM_COMPONENTS)
    assert [pod["spec"] for pod in new_pods.values()] == [pod["spec"] for pod in old_pods.values()]
    assert {pod["spec"]["priorityClassName"] for pod in new_pods.values()} == {"system-node-critical"}


def test_static_command_accepts_kubeadm_manifests(cluster, tmp_path):
    for component in KUBEADM_COMPONENTS:
        path = f"{STATIC_POD_DIRECTORY}/{component}.yaml"
        (tmp_path / component).write_text(cluster.run_on_node(cluster.description.control_plane_node, "cat", path))
    result = run_podwright("static", tmp_path)
    assert (result.returncode, "4 static pods" in result.stdout) == (0, True), result.stdout


def test_priority_rule_sets_default_class_on_running_pod(cluster, namespace):
    [pod] = run_deployment(cluster, namespace, build_busybox_container())
    assert (pod["spec"]["priorityClassName"], pod["spec"]["priority"], is_ready(pod)) == ("standard", 1000, True)


def test_limits_rule_sets_repaired_and_default_limits_in_cgroup(cluster, namespace):
    cluster.create(builders.build_limit_range("team", namespace, default={"cpu": "100m"}))
    cluster.wait_for_mutation(namespace)
    wait_until(lambda: "cpu" in cluster.dry_run_pod(namespace)["spec"]["containers"][0]["resources"]["limits"])
    [pod] = run_deployment(cluster, namespace, build_busybox_container(requests={"cpu": "300m"}))
    assert pod["spec"]["containers"][0]["resources"] == {
        "requests": {"cpu": "300m", "memory": "16Mi"},
        "limits": {"cpu": "300m", "memory": "64Mi"},
    }
    # The files of cgroup v2, or else those of v1.
    script = "cd /sys/fs/cgroup; cat memory.max cpu.max || cat memory/memory.limit_in_bytes cpu/cpu.cfs_quota_us"
    output = cluster.run_kubectl("exec", get_name(pod), f"--namespace={namespace}", "--", "sh", "-c", script).stdout
    assert output.split()[:2] == [str(64 * 2**20), "30000"]


def test_spread_rule_distributes_pods_across_zones(cluster, namespace):
    pods = run_deployment(cluster, namespace, build_busybox_container(), replicas=4)
    for pod in pods:
        assert "spread: spread.levels" in get_applied_annotation(pod)
        keys = [constraint["topologyKey"] for constraint in pod["spec"]["topologySpreadConstraints"]]
        assert keys == [ZONE_LABEL, HOSTNAME_LABEL]
    assert Counter(pod["spec"]["nodeName"] for pod in pods) == dict.fromkeys(cluster.workers, 2)
