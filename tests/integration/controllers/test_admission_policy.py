"""The server reconciles its ValidatingAdmissionPolicy, which stays enforced after the server stops."""

import itertools

import pytest

from tests.support.background import create_pods_in_background
from tests.support.wait import wait_until
from tests.support.webhook_cluster import get_applied_annotation
from webhook.install.admission_policy import ADMISSION_POLICY_KINDS, ADMISSION_POLICY_NAME
from webhook.sandbox import builders
from webhook.sandbox.client import ImpersonatedUser
from webhook.sandbox.server import WebhookProcess

RESTRICTED_CONFIG = {"priority": {"allowed": ["batch"]}, "infrastructureNamespaces": ["monitoring"]}


@pytest.fixture(scope="module")
def cluster(scheduled_cluster):
    for name in ("batch", "gold"):
        scheduled_cluster.api.create(builders.build_priority_class(name, 10))
    for name in ("shop", "monitoring"):
        scheduled_cluster.control_plane.create_namespace(name)
    return scheduled_cluster


def is_class_denied(cluster, class_name, namespace="shop"):
    return "priority/not-allowed" in cluster.try_dry_run_pod(namespace, priorityClassName=class_name).message


def list_policy_objects(cluster):
    """Return the ValidatingAdmissionPolicy and its binding, omitting any that does not exist."""
    return [
        policy_object
        for kind in ADMISSION_POLICY_KINDS
        if (policy_object := cluster.api.get(kind, ADMISSION_POLICY_NAME))
    ]


def restrict_priority_classes(cluster):
    cluster.configure(**RESTRICTED_CONFIG)
    wait_until(lambda: is_class_denied(cluster, "gold"))


def test_policy_tracks_config_and_is_absent_when_nothing_is_restricted(cluster):
    assert not list_policy_objects(cluster)
    restrict_priority_classes(cluster)
    assert not is_class_denied(cluster, "batch")
    cluster.configure(priority={"allowed": ["gold"]})
    assert (is_class_denied(cluster, "batch"), is_class_denied(cluster, "gold")) == (True, False)
    cluster.configure(mode="observe", priority={"allowed": ["gold"]})
    assert (list_policy_objects(cluster), is_class_denied(cluster, "batch")) == ([], False)
    assert "mode: enforce would deny this" in cluster.try_dry_run_pod("shop", priorityClassName="batch").warnings[0]


def test_default_class_change_denies_no_pod_when_both_classes_are_allowed(cluster):
    """The procedure from docs/install.md. The policy lags the server, so its old and new version must allow both."""
    cluster.configure(priority={"default": "batch", "allowed": []})
    responses = []
    with create_pods_in_background(
        lambda: responses.append(cluster.try_dry_run_pod("shop")), responses, batch_size=5, timeout=30
    ):
        cluster.configure(priority={"default": "batch", "allowed": ["batch", "gold"]})
        cluster.configure(priority={"default": "gold", "allowed": ["batch", "gold"]})
        cluster.configure(priority={"default": "gold", "allowed": []})
    class_names = (response.body["spec"]["priorityClassName"] for response in responses)
    assert [name for name, _ in itertools.groupby(class_names)] == ["batch", "gold"]


def test_policy_allows_system_classes_only_in_infrastructure_namespaces(cluster):
    restrict_priority_classes(cluster)
    assert is_class_denied(cluster, "system-cluster-critical")
    pod = cluster.dry_run_pod("monitoring", priorityClassName="system-cluster-critical")
    assert pod["spec"]["priority"] == 2_000_000_000


def test_policy_tracks_global_default_class(cluster):
    restrict_priority_classes(cluster)
    cluster.api.apply(builders.build_priority_class("gold", 10, globalDefault=True))
    wait_until(lambda: not is_class_denied(cluster, "gold"))
    cluster.api.apply(builders.build_priority_class("gold", 10, globalDefault=False))
    assert wait_until(lambda: is_class_denied(cluster, "gold"))


def test_policy_is_restored_when_deleted_or_edited(cluster):
    restrict_priority_classes(cluster)
    cluster.api.delete(ADMISSION_POLICY_KINDS[0], ADMISSION_POLICY_NAME)
    cluster.api.patch(
        ADMISSION_POLICY_KINDS[1], ADMISSION_POLICY_NAME, "", {"spec": {"validationActions": ["Audit"]}}
    ).require_body()
    wait_until(
        lambda: len(objects := list_policy_objects(cluster)) == 2 and "Deny" in objects[1]["spec"]["validationActions"]
    )
    assert wait_until(lambda: is_class_denied(cluster, "gold"))


def test_policy_outlives_config_and_server_until_webhook_configurations_are_deleted(cluster):
    restrict_priority_classes(cluster)
    cluster.api.delete("ConfigMap", "podwright", "podwright")
    wait_until(lambda: cluster.server.fetch_metric("podwright_config_valid") == 0)
    assert cluster.server.is_ready()
    cluster.server.child.kill()

    assert cluster.try_dry_run_pod("shop", priorityClassName="gold").message.endswith(
        'priority/not-allowed: priority class "gold" is not in priority.allowed for namespace "shop"; '
        "use batch or no class"
    )
    assert not get_applied_annotation(cluster.dry_run_pod("shop"))
    assert cluster.try_dry_run_pod("kube-system", priorityClassName="system-node-critical").ok
    mirror_pod = builders.build_mirror_pod(
        "static", "shop", cluster.api.create(builders.build_node("n1")), priorityClassName="gold"
    )
    assert wait_until(lambda: cluster.api.try_create(mirror_pod, as_user=ImpersonatedUser.from_node("n1")).ok)

    new_replica = WebhookProcess(cluster.control_plane.directory, f"--kubeconfig={cluster.control_plane.kubeconfig}")
    new_replica.start()
    try:
        wait_until(lambda: f"{ADMISSION_POLICY_NAME} exists" in new_replica.probe("/readyz")[1])
        assert not new_replica.is_ready()
        assert is_class_denied(cluster, "gold")
    finally:
        new_replica.child.kill()

    cluster.unregister_webhooks()
    assert wait_until(lambda: not list_policy_objects(cluster) and not is_class_denied(cluster, "gold"))
