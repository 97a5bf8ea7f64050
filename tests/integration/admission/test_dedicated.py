"""Dedicated nodes, with the real scheduler and controllers."""

import pytest

from tests.support.wait import wait_until
from tests.support.webhook_cluster import generate_name
from webhook.api.selectors import HOSTNAME_LABEL
from webhook.sandbox import builders
from webhook.sandbox.builders import build_container

DEDICATED_LABEL = "example.com/dedicated"
POOL = {"label": DEDICATED_LABEL, "value": "db", "requirePodLabels": {"tier": "db"}, "namespaces": ["shop"]}
DB_LABELS = {"tier": "db"}
TOLERATE_ALL = [{"operator": "Exists"}]
ON_DB_NODE = {"nodeSelector": {HOSTNAME_LABEL: "db"}}
DENIAL_ID = "dedicated/not-entitled"


@pytest.fixture(scope="module")
def cluster(scheduled_cluster):
    cluster, api = scheduled_cluster, scheduled_cluster.api
    # The dedicated node is much larger than the shared one, so the scheduler prefers it.
    api.create(
        builders.build_node(
            "db",
            {DEDICATED_LABEL: "db"},
            cpu="64",
            taints=[{"key": DEDICATED_LABEL, "value": "db", "effect": "NoSchedule"}],
        )
    )
    api.create(builders.build_node("shared", cpu="2"))
    for name in ("shop", "tenant", "monitoring"):
        cluster.control_plane.create_namespace(name)
    api.create(builders.build_pod("existing", "tenant", tolerations=TOLERATE_ALL, nodeName="db"))
    api.create(builders.build_workload("DaemonSet", "existing", "tenant", tolerations=TOLERATE_ALL))
    cluster.configure(infrastructureNamespaces=["monitoring"], hosts={"dedicated": [POOL]})
    return cluster


@pytest.fixture(scope="module", params=["up", "killed"])
def webhook_state(request, cluster):
    if request.param == "killed":
        cluster.server.child.kill()
    return request.param


def schedule_pod(cluster, namespace, **spec):
    """Create a pod, and return the name of its node, `pending` or `denied`."""
    name = generate_name("pod")
    response = cluster.api.try_create(
        builders.build_pod(name, namespace, build_container(requests={"cpu": "100m"}), **spec)
    )
    if not response.ok:
        assert DENIAL_ID in response.message
        return "denied"

    def fetch_outcome():
        pod = cluster.api.get("Pod", name, namespace)
        return pod["spec"].get("nodeName") or ("Unschedulable" in str(pod["status"]) and "pending")

    return wait_until(fetch_outcome)


def list_daemon_nodes(cluster, namespace, name):
    pods = cluster.api.list_objects("Pod", namespace, labelSelector=f"app={name}")
    return sorted(pod["spec"].get("nodeName", "") for pod in pods)


def test_authorized_and_infrastructure_pods_run_on_dedicated_node(cluster, webhook_state):
    # While the webhook is down, the pod has to declare the toleration itself.
    tolerations = {"tolerations": TOLERATE_ALL} if webhook_state == "killed" else {}
    assert schedule_pod(cluster, "shop", labels=DB_LABELS, **ON_DB_NODE, **tolerations) == "db"
    assert schedule_pod(cluster, "monitoring", **ON_DB_NODE, **tolerations) == "db"
    assert schedule_pod(cluster, "shop", labels=DB_LABELS, nodeName="db") == "db"


def test_unauthorized_pod_runs_on_shared_node(cluster, webhook_state):
    assert schedule_pod(cluster, "shop") == schedule_pod(cluster, "tenant", labels=DB_LABELS) == "shared"
    assert schedule_pod(cluster, "shop", **ON_DB_NODE) == "pending"


def test_pod_with_wildcard_toleration_is_excluded(cluster, webhook_state):
    is_up = webhook_state == "up"
    assert schedule_pod(cluster, "tenant", tolerations=TOLERATE_ALL) == ("shared" if is_up else "denied")
    assert schedule_pod(cluster, "tenant", tolerations=TOLERATE_ALL, **ON_DB_NODE) == ("pending" if is_up else "denied")


def test_pod_with_dedicated_node_name_is_denied(cluster, webhook_state):
    assert schedule_pod(cluster, "tenant", nodeName="db") == "denied"
    assert schedule_pod(cluster, "tenant", nodeName="shared") == ("shared" if webhook_state == "up" else "denied")


def test_update_that_adds_toleration_is_denied(cluster, webhook_state):
    pod = cluster.api.create(builders.build_pod(generate_name("waiting"), "tenant", **ON_DB_NODE))

    def add_toleration(toleration):
        patch = {"spec": {"tolerations": [*pod["spec"]["tolerations"], toleration]}}
        return cluster.api.patch("Pod", pod["metadata"]["name"], "tenant", patch)

    assert DENIAL_ID in add_toleration({"key": DEDICATED_LABEL, "operator": "Exists"}).message
    assert add_toleration({"key": "other", "operator": "Exists"}).ok


def test_daemon_set_runs_on_dedicated_node_only_in_infrastructure_namespace(cluster, webhook_state):
    name = generate_name("agent")
    tolerating = builders.build_workload("DaemonSet", name, "tenant", tolerations=TOLERATE_ALL)
    assert DENIAL_ID in cluster.api.try_create(tolerating).message
    cluster.api.apply(builders.build_workload("DaemonSet", name, "tenant"))
    assert DENIAL_ID in cluster.api.try_apply(tolerating).message
    cluster.api.apply(builders.build_workload("DaemonSet", name, "monitoring", tolerations=TOLERATE_ALL))
    wait_until(lambda: list_daemon_nodes(cluster, "monitoring", name) == ["db", "shared"])
    assert wait_until(lambda: list_daemon_nodes(cluster, "tenant", name) == ["shared"])


def test_existing_workloads_on_dedicated_node_can_be_updated_and_deleted(cluster, webhook_state):
    labels = {"server": webhook_state}
    patch = {"metadata": {"labels": labels, "finalizers": None}, "spec": {"tolerations": TOLERATE_ALL * 2}}
    assert cluster.api.patch("Pod", "existing", "tenant", patch).ok
    daemon_set = builders.build_workload("DaemonSet", "existing", "tenant", labels=labels, tolerations=TOLERATE_ALL)
    assert cluster.api.try_apply(daemon_set).ok
    wait_until(lambda: list_daemon_nodes(cluster, "tenant", f"existing,server={webhook_state}") == ["db", "shared"])
    if webhook_state == "killed":
        cluster.api.delete("Pod", "existing", "tenant")
        assert cluster.api.get("Pod", "existing", "tenant") is None
