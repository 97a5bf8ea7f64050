"""Tests the chart: install, upgrade from an earlier release, and uninstall."""

import json

import pytest

from tests.e2e.cluster import TIMEOUT_SECONDS, build_busybox_container, build_deployment, get_name, is_ready
from tests.e2e.runner import IMAGE, PREVIOUS_IMAGE
from tests.support.installed import MUTATE_ALL_CONFIG
from tests.support.paths import REPOSITORY_ROOT
from tests.support.wait import wait_until
from tests.support.webhook_cluster import get_applied_annotation
from webhook.api.annotations import MOVING_LABEL
from webhook.install.names import APP_NAME, SELF_MANAGED_SECRET_NAME

CHART = REPOSITORY_ROOT / "manifests/chart"
CONFIG = MUTATE_ALL_CONFIG | {"priority": {"allowed": []}, "upkeep": {"action": "move"}}


@pytest.fixture(autouse=True)
def empty_cluster(cluster):
    """Removes Podwright before and after the test, since Helm does not adopt existing objects."""
    cluster.uninstall_podwright()
    yield
    cluster.run_helm("uninstall", APP_NAME, "--ignore-not-found", "--no-hooks")
    cluster.run_kubectl("delete", "namespace", APP_NAME, "--ignore-not-found")


def install_chart(cluster, chart, image):
    values = json.dumps({"image": image, "config": CONFIG})
    cluster.run_helm("install", APP_NAME, chart, "--create-namespace", "--values=-", stdin=values)
    cluster.wait_for_rollout()


def test_helm_upgrade_mutates_every_pod_and_retains_certificates(cluster, namespace):
    install_chart(cluster, f"{cluster.description.previous_source_directory}/manifests/chart", PREVIOUS_IMAGE)
    cluster.wait_for_mutation(namespace)
    old_replicas, old_secret = cluster.fetch_replicas(), cluster.get("secret", SELF_MANAGED_SECRET_NAME, APP_NAME)

    cluster.run_helm("upgrade", APP_NAME, CHART, "--reset-then-reuse-values", f"--set=image={IMAGE}")
    pods = cluster.dry_run_pods_until_replaced(namespace, old_replicas)
    assert [get_name(pod) for pod in pods if not get_applied_annotation(pod)] == []
    replicas = cluster.fetch_replicas().values()
    assert [(pod["spec"]["containers"][0]["image"], is_ready(pod)) for pod in replicas] == [(IMAGE, True)] * 2
    assert cluster.get("secret", SELF_MANAGED_SECRET_NAME, APP_NAME)["data"] == old_secret["data"]
    wait_until(cluster.find_leader, TIMEOUT_SECONDS)


def test_helm_uninstall_removes_standby_and_all_cluster_scoped_objects(cluster, namespace):
    install_chart(cluster, CHART, IMAGE)
    cluster.wait_for_mutation(namespace)
    source_node, target_node = cluster.workers
    # The pod gets ready only on `source_node`, so its move stays in flight.
    container = build_busybox_container(
        env=[{"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}],
        readinessProbe={"exec": {"command": ["sh", "-c", f"test $NODE = {source_node}"]}, "timeoutSeconds": 10},
    )
    with cluster.cordon_node(target_node):
        cluster.create(build_deployment("web", namespace, container))
        cluster.wait_for_rollout("web", namespace)
    [old_pod] = cluster.list_objects("pods", namespace)
    assert "limits.defaults" in get_applied_annotation(old_pod)

    with cluster.evacuate_node(source_node):
        wait_until(lambda: cluster.list_objects("pods", namespace, f"--selector={MOVING_LABEL}"), TIMEOUT_SECONDS)
        cluster.uninstall_podwright(with_helm=True)
    wait_until(lambda: len(cluster.list_objects("pods", namespace)) == 1, TIMEOUT_SECONDS)
    [pod] = cluster.list_objects("pods", namespace)
    assert (get_name(pod), is_ready(pod)) == (get_name(old_pod), True)
    wait_until(lambda: not cluster.list_cluster_scoped_names(), TIMEOUT_SECONDS)
