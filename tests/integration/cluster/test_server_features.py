"""Podwright follows the API server's effective version and feature gates."""

import pytest

from tests.support.admission import transform_for_cache
from tests.support.pod_level import build_version_dependent_case
from tests.support.reports import get_finding_ids, run_audit, run_cli, run_json_report
from tests.support.wait import wait_until
from tests.support.webhook_cluster import WebhookCluster, get_applied_annotation
from webhook.admission.snapshot import Snapshot
from webhook.api.decoding import convert_manifest
from webhook.api.kinds import build_api_path
from webhook.api.pod import PodSpec
from webhook.api.quota import QuotaScope
from webhook.api.selectors import ZONE_LABEL
from webhook.cli.connection import run_with_client
from webhook.cluster.queries import discover_server_capabilities
from webhook.sandbox import builders
from webhook.sandbox.builders import build_container
from webhook.sandbox.control_plane import ControlPlane

GPU = "example.com/gpu"
SETTINGS = {"priority": {"default": "standard"}, "hosts": {"ips": {"a": ["192.0.2.1"]}}}
# The versions in which each gate exists but is disabled by default.
ALPHA_VERSIONS = {"DRAExtendedResource": ("1.34", "1.35"), "PodTopologyLabelsAdmission": ("1.33", "1.34")}


def require_version(kubernetes, min_version, feature):
    if kubernetes < min_version:
        pytest.skip(f"{feature} requires Kubernetes {min_version}, and the API server is {kubernetes}")


@pytest.fixture(scope="module")
def cluster(kubernetes):
    flags = [f"--feature-gates={gate}=true" for gate, versions in ALPHA_VERSIONS.items() if kubernetes in versions]
    with WebhookCluster.start(kubernetes, settings=SETTINGS, use_rbac=True, common_flags=flags) as cluster:
        cluster.api.create(builders.build_priority_class("standard", 100))
        for zone in "ab":
            cluster.api.create(builders.build_node(zone, {ZONE_LABEL: zone, "topology.kubernetes.io/region": "eu"}))
        yield cluster


def test_device_class_resource_gets_host_ip_and_no_warning(cluster, kubernetes):
    require_version(kubernetes, "1.34", "DRAExtendedResource")
    cluster.api.create(builders.build_manifest("DeviceClass", "gpu", spec={"extendedResourceName": GPU}))

    def dry_run_with(resource):
        container = build_container(limits={resource: "1"}, ports=[{"containerPort": 80, "hostPort": 80}])
        response = cluster.try_dry_run_pod("default", container, nodeSelector={ZONE_LABEL: "a"})
        return response.body["spec"]["containers"][0]["ports"][0].get("hostIP"), "fits-no-node" in str(
            response.warnings
        )

    wait_until(lambda: dry_run_with(GPU) == ("192.0.2.1", False))
    wait_until(lambda: dry_run_with("example.com/unknown") == (None, True))


def test_bound_pods_share_template_despite_copied_labels(cluster, kubernetes):
    require_version(kubernetes, "1.33", "PodTopologyLabelsAdmission")
    namespace = cluster.create_namespace()
    wait_until(lambda: "priority" in get_applied_annotation(cluster.dry_run_pod(namespace)))

    def create_bound_pod(name, node_name, **labels):
        cluster.api.create(builders.build_pod(name, namespace, labels={"app": "web", **labels}, volumes=[]))
        binding = {"metadata": {"name": name}, "target": {"kind": "Node", "name": node_name}}
        cluster.api.request("POST", build_api_path("Pod", namespace, name) + "/binding", binding).require_body()
        pod = cluster.api.get("Pod", name, namespace)
        assert pod["metadata"]["labels"][ZONE_LABEL] == node_name
        return transform_for_cache(pod).template

    assert create_bound_pod("in-a", "a") is create_bound_pod("in-b", "b")
    declaring_template = create_bound_pod("declares-zone", "a", **{ZONE_LABEL: "a"})
    assert declaring_template.decode_pod().metadata.labels == {"app": "web", ZONE_LABEL: "a"}


def test_best_effort_scope_matches_qos_class_when_pod_level_resources_are_empty(cluster, kubernetes):
    pod = builders.build_pod("pod", "default", build_container(requests={"cpu": "1"}), resources={})
    is_best_effort = cluster.api.create(pod, dry_run=True)["status"]["qosClass"] == "BestEffort"
    spec, minor_version = convert_manifest(pod["spec"], PodSpec), int(kubernetes.removeprefix("1."))
    assert QuotaScope("BestEffort").matches_pod(spec, minor_version) == is_best_effort


def test_offline_check_agrees_with_server_on_pod_level_defaults(cluster, kubernetes):
    require_version(kubernetes, "1.34", "PodLevelResources")
    namespace = cluster.create_namespace()
    limit_range, pod = build_version_dependent_case(namespace)
    cluster.api.create(limit_range)
    wait_until(lambda: not cluster.try_dry_run_pod(namespace).ok)
    [result] = run_json_report("check", "-", f"--kubernetes-version={kubernetes}", stdin=[limit_range, pod])["results"]
    assert result["allowed"] == cluster.api.try_create(pod, dry_run=True).ok == (kubernetes >= "1.37")


def test_audit_admits_pod_with_derived_pod_level_values_when_default_is_raised(cluster, kubernetes):
    require_version(kubernetes, "1.34", "PodLevelResources")  # Values are derived from defaults only from 1.37.
    namespace = cluster.create_namespace()

    def set_default_memory(memory):
        cluster.api.apply(builders.build_limit_range("team", namespace, default={"memory": memory}))
        wait_until(
            lambda: memory in str(cluster.dry_run_pod(namespace)["spec"]["containers"][0]["resources"]["limits"])
        )

    cluster.api.apply(builders.build_limit_range("team", namespace, default={"memory": "128Mi"}))
    wait_until(lambda: cluster.dry_run_pod(namespace)["spec"]["containers"][0]["resources"])
    cluster.api.create(builders.build_pod("running", namespace, resources={"requests": {"cpu": "1"}}))
    set_default_memory("256Mi")
    [result] = run_audit(cluster, namespace)["results"]
    assert result["allowed"]
    assert "audit/refused" not in get_finding_ids(result)


def test_pod_gets_default_class_when_server_drops_scheduling_group(cluster, kubernetes):
    require_version(kubernetes, "1.36", "spec.schedulingGroup")
    wait_until(lambda: "priority" in get_applied_annotation(cluster.dry_run_pod("default")))
    spec = cluster.dry_run_pod("default", schedulingGroup={"podGroupName": "gang"})["spec"]
    assert (spec.get("schedulingGroup"), spec["priorityClassName"]) == (None, "standard")


def test_commands_report_objects_with_oversized_quantity(cluster):
    namespace, quantity = cluster.create_namespace(), "1" * 129
    kubeconfig_flag = f"--kubeconfig={cluster.control_plane.kubeconfig}"
    cluster.api.create(builders.build_pod("ordinary", namespace))
    cluster.api.create(builders.build_pod("huge", namespace, build_container(requests={"cpu": quantity})))
    cluster.api.create(builders.build_limit_range("huge", namespace, {"type": "Pod", "max": {"cpu": quantity}}))
    for command in (["audit", "-n", namespace], ["topology", "-n", namespace], ["doctor"], ["init"]):
        output = " ".join(run_cli(*command, kubeconfig_flag).stdout.replace("#", "").split())
        assert f'Pod "{namespace}/huge" is left out of the report' in output, command
        if command[0] in ("audit", "doctor"):
            assert f'LimitRange "{namespace}/huge" is left out of the report' in output, command


def test_discovery_returns_emulated_version(kubernetes):
    require_version(kubernetes, "1.33", "emulationMinor")
    emulated_minor, snapshot = int(kubernetes.removeprefix("1.")) - 1, Snapshot()
    flags = [f"--emulated-version=1.{emulated_minor}"]
    with ControlPlane(version=kubernetes, controllers=False, common_flags=flags) as control_plane:
        run_with_client(
            str(control_plane.kubeconfig), None, lambda client: discover_server_capabilities(client, snapshot)
        )
    assert (snapshot.minor_version, snapshot.serves_pod_groups) == (emulated_minor, False)


def test_stand_in_denies_as_emulated_version_does(kubernetes):
    require_version(kubernetes, "1.37", "PodLevelResourcesFixDefaulting")
    with WebhookCluster.start(kubernetes, builtin_plugins=False, common_flags=["--emulated-version=1.36"]) as cluster:
        limit_range, pod = build_version_dependent_case("default")
        cluster.api.create(limit_range)
        wait_until(lambda: "limits/below-min" in cluster.api.try_create(pod, dry_run=True).message)


def test_doctor_reports_pod_groups_without_priority_plugin(kubernetes):
    require_version(kubernetes, "1.37", "PodGroup in scheduling.k8s.io/v1beta1")
    with WebhookCluster.start(
        kubernetes,
        builtin_plugins=False,
        common_flags=["--feature-gates=GenericWorkload=true"],
        api_server_flags=["--runtime-config=scheduling.k8s.io/v1beta1=true"],
    ) as cluster:
        assert (
            "doctor/pod-group-priority" in run_cli("doctor", f"--kubeconfig={cluster.control_plane.kubeconfig}").stdout
        )
