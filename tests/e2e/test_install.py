"""Tests the built image, installed from the generated manifests."""

import json

from tests.e2e.cluster import TIMEOUT_SECONDS, get_name
from tests.support.installed import MUTATE_ALL_CONFIG
from tests.support.wait import wait_until
from tests.support.webhook_cluster import get_applied_annotation
from webhook.install.admission_policy import ADMISSION_POLICY_NAME
from webhook.install.names import APP_NAME, PLACEHOLDER_NAME, SELF_MANAGED_SECRET_NAME


def test_uninstall_removes_all_cluster_scoped_objects(cluster):
    hosts = {
        "limits": [{"nodeSelector": {}, "cpu": "1900m"}],
        "placeholderImage": cluster.description.placeholder_image,
    }
    cluster.install_podwright(priority={"allowed": []}, upkeep={"action": "move"}, hosts=hosts)
    server_created_names = {ADMISSION_POLICY_NAME, PLACEHOLDER_NAME}
    wait_until(
        lambda: server_created_names <= {name.partition("/")[2] for name in cluster.list_cluster_scoped_names()},
        TIMEOUT_SECONDS,
    )

    cluster.uninstall_podwright()
    wait_until(lambda: not cluster.list_cluster_scoped_names(), TIMEOUT_SECONDS)


def test_replicas_generate_certificates_and_become_ready_under_restricted_security_context(cluster):
    cluster.install_podwright()
    statuses = [pod["status"]["containerStatuses"][0] for pod in cluster.fetch_replicas().values()]
    assert [(status["ready"], status["restartCount"]) for status in statuses] == [(True, 0)] * 2
    secret = cluster.get("secret", SELF_MANAGED_SECRET_NAME, APP_NAME)
    assert secret["data"].keys() == {"ca.crt", "ca.key", "tls.crt", "tls.key"}
    exec_arguments = ("exec", f"deployment/{APP_NAME}", f"--namespace={APP_NAME}", "--")
    assert cluster.run_kubectl(*exec_arguments, "id", "-u").stdout == "65532\n"
    assert "Read-only" in cluster.run_kubectl(*exec_arguments, "touch", "/tmp/file", check=False).stderr
    for name in cluster.fetch_replicas():
        lines = cluster.fetch_replica_log(name).splitlines()
        assert [line for line in lines if json.loads(line)["level"] == "error" or "forbidden" in line] == []


def test_rolling_restart_leaves_no_pod_unmutated(cluster, namespace):
    cluster.install_podwright(**MUTATE_ALL_CONFIG)
    cluster.wait_for_mutation(namespace)
    old_replicas = cluster.fetch_replicas()
    cluster.run_kubectl("rollout", "restart", f"deployment/{APP_NAME}", f"--namespace={APP_NAME}")
    pods = cluster.dry_run_pods_until_replaced(namespace, old_replicas)
    assert [get_name(pod) for pod in pods if not get_applied_annotation(pod)] == []
