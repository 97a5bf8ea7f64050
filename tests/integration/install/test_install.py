"""Installs, upgrades and uninstalls with Helm and kustomize, on a full control plane."""

import json
import signal

import pytest

from tests.support import tools
from tests.support.installed import MUTATE_ALL_CONFIG, InstalledCluster, run_command
from tests.support.paths import REPOSITORY_ROOT
from tests.support.wait import wait_until
from tests.support.webhook_cluster import get_applied_annotation
from webhook.api.kinds import API_RESOURCES, build_api_path
from webhook.api.selectors import ZONE_LABEL
from webhook.cli import serve
from webhook.install.names import APP_NAME
from webhook.sandbox import builders
from webhook.sandbox.server import build_config_map

ADMISSION_POLICY_CONFIG = MUTATE_ALL_CONFIG | {"priority": {"allowed": []}}
PREFER_ZONE_TERM = {"weight": 100, "preference": {"matchExpressions": [{"key": ZONE_LABEL, "operator": "Exists"}]}}


@pytest.fixture(scope="module")
def shared_cluster(kubernetes):
    with InstalledCluster.start(kubernetes, controllers=True) as cluster:
        # Without anti-affinity or spreading, the scheduler would put both replicas on the large node.
        cluster.api.create(builders.build_node("large", {ZONE_LABEL: "a"}, cpu="64", memory="256Gi"))
        cluster.api.create(builders.build_node("small", cpu="100m", memory="600Mi"))
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    yield shared_cluster
    for replica in list(shared_cluster.replicas):
        shared_cluster.remove_endpoint(replica)
        replica.child.kill()


def run_helm(cluster, action, values=None):
    chart_arguments = (REPOSITORY_ROOT / "manifests/chart", "--values=-") if values else ()
    flags = (f"--kubeconfig={cluster.control_plane.kubeconfig}", f"--namespace={APP_NAME}", "--wait=legacy")
    return run_command(tools.ensure_helm(), action, APP_NAME, *chart_arguments, *flags, stdin=json.dumps(values))


def list_podwright_objects(cluster):
    """Return `Kind/name` of every object whose name contains "podwright", except Events, which expire."""
    kinds = API_RESOURCES.keys() - {"Event"}
    items_by_kind = {kind: cluster.api.request("GET", build_api_path(kind)).body.get("items", []) for kind in kinds}
    names = {f"{kind}/{item['metadata']['name']}" for kind, items in items_by_kind.items() for item in items}
    return {name for name in names if APP_NAME in name}


def wait_for_server_created_objects(cluster):
    expected = {"Secret/podwright-tls", "Lease/podwright", "ValidatingAdmissionPolicyBinding/podwright-guard"}
    wait_until(lambda: expected <= list_podwright_objects(cluster))


def test_helm_installs_upgrades_and_uninstalls_cleanly_while_replica_runs(cluster):
    cluster.control_plane.create_namespace(APP_NAME)
    run_helm(cluster, "install", {"config": ADMISSION_POLICY_CONFIG})
    cluster.add_endpoints(cluster.start_replica())
    wait_for_server_created_objects(cluster)

    secret = cluster.fetch_certificate_secret()
    with cluster.create_pods_continuously():
        run_helm(
            cluster, "upgrade", {"config": ADMISSION_POLICY_CONFIG, "image": "podwright:next", "networkPolicy": True}
        )
    assert cluster.fetch_certificate_secret() == secret
    assert "NetworkPolicy/podwright" in list_podwright_objects(cluster)

    run_helm(cluster, "upgrade", {"config": ADMISSION_POLICY_CONFIG | {"standIn": True}})
    wait_until(lambda: cluster.fetch_ca_bundles() == {secret.to_secret_data()["ca.crt"]})
    wait_until(cluster.is_mutating_pods)

    run_helm(cluster, "uninstall")
    wait_until(lambda: list_podwright_objects(cluster) == {"Namespace/podwright"})


def test_helm_rolls_out_host_network_replicas_without_spare_node(cluster):
    cluster.control_plane.create_namespace(APP_NAME)
    cluster.api.apply(builders.build_priority_class("platform", 1000))
    values = {
        "hostNetwork": True,
        "ports": {"webhook": 10260, "metrics": 10261},
        "priorityClassName": "platform",
        "podLabels": {"team": "platform", "app.kubernetes.io/component": "other"},
        # With these two, only the host ports keep the second replica off the large node.
        "topologySpreadConstraints": [{"topologyKey": ZONE_LABEL, "maxSkew": 5, "whenUnsatisfiable": "ScheduleAnyway"}],
        "affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [PREFER_ZONE_TERM]}},
    }
    run_helm(cluster, "install", values)
    image = f"example.com/podwright@sha256:{'0a' * 32}"
    run_helm(cluster, "upgrade", values | {"image": image})
    cluster.run_kubectl("rollout", "status", f"deployment/{APP_NAME}", f"--namespace={APP_NAME}", "--timeout=60s")

    selector = "team=platform,app.kubernetes.io/component=webhook"
    pods = [pod["spec"] for pod in cluster.api.list_objects("Pod", APP_NAME, labelSelector=selector)]
    assert sorted(pod["nodeName"] for pod in pods) == ["large", "small"]
    for pod in pods:
        [container] = pod["containers"]
        assert (pod["priority"], pod["dnsPolicy"], container["image"]) == (1000, "ClusterFirstWithHostNet", image)
        assert [port["hostPort"] for port in container["ports"]] == [10260, 10261]
        options = serve.command.make_context("serve", container["args"][1:]).params
        assert (options["port"], options["metrics_port"]) == (10260, 10261)
    assert "PriorityClass/podwright" not in list_podwright_objects(cluster)

    run_helm(cluster, "uninstall")
    wait_until(lambda: list_podwright_objects(cluster) == {"Namespace/podwright"})


def test_kustomize_installs_restricted_replicas_on_two_nodes_and_removes_them(cluster):
    assert "PodSecurity" not in cluster.run_kubectl("apply", "-k", REPOSITORY_ROOT / "manifests").stderr
    assert "restricted" in cluster.api.try_create(builders.build_pod("unrestricted", APP_NAME)).message
    cluster.run_kubectl("rollout", "status", f"deployment/{APP_NAME}", f"--namespace={APP_NAME}", "--timeout=60s")
    pods = [pod["spec"] for pod in cluster.api.list_objects("Pod", APP_NAME)]
    assert sorted((pod["nodeName"], pod["priority"]) for pod in pods) == [("large", 10**9), ("small", 10**9)]
    wait_until(lambda: cluster.api.get("PodDisruptionBudget", APP_NAME, APP_NAME)["status"]["disruptionsAllowed"] == 1)

    cluster.api.apply(build_config_map(ADMISSION_POLICY_CONFIG))
    cluster.add_endpoints(replica := cluster.start_replica())
    assert cluster.is_mutating_pods()
    wait_for_server_created_objects(cluster)

    # While no replica is running, pods are still admitted, including Podwright's.
    replica.child.process.send_signal(signal.SIGINT)
    replica.child.process.wait(30)
    assert not get_applied_annotation(cluster.api.create(builders.build_pod("unchanged", "default")))
    cluster.api.delete("Pod", namespace=APP_NAME)
    wait_until(lambda: len(cluster.api.list_objects("Pod", APP_NAME)) == 2)

    cluster.run_kubectl("delete", "-k", REPOSITORY_ROOT / "manifests")
    wait_until(lambda: list_podwright_objects(cluster) == set())
