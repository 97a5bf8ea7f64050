"""Tests `check` and `audit` under hosts.dedicated, hosts.limits and hosts.ips, with the real scheduler."""

import pytest

from tests.support.reports import (
    deploy_workloads,
    get_finding_ids,
    get_messages_by_name,
    join_finding_messages,
    run_audit,
    run_cli,
    run_json_report,
    stop_webhook_temporarily,
)
from tests.support.wait import wait_until
from tests.support.webhook_cluster import get_applied_annotation
from webhook.api.annotations import RESERVATION_KEY
from webhook.api.pod_templates import build_pod_from_manifest
from webhook.api.selectors import HOSTNAME_LABEL
from webhook.documents.serializer import dump_yaml
from webhook.sandbox import builders
from webhook.sandbox.builders import build_container

DEDICATED_LABEL, DB_LABELS = "example.com/for", {"tier": "db"}
DEDICATED_POOL = {"label": DEDICATED_LABEL, "value": "db", "requirePodLabels": DB_LABELS, "confine": True}
HOSTS_CONFIG = {
    "dedicated": [DEDICATED_POOL],
    "limits": [{"nodeSelector": {HOSTNAME_LABEL: "capped"}, "cpu": "2"}],
    "ips": {"n1": ["192.0.2.11", "192.0.2.12"], "n2": ["192.0.2.21"]},
}
TAINT = {"key": DEDICATED_LABEL, "value": "db", "effect": "NoSchedule"}
NODES = [
    builders.build_node("db", {DEDICATED_LABEL: "db"}, taints=[TAINT]),
    builders.build_node("capped"),
    builders.build_node("n1", {"pool": "ips"}),
    builders.build_node("n2", {"pool": "ips"}),
]
TOLERATE_ALL = [{"operator": "Exists"}]


@pytest.fixture(scope="module")
def cluster(scheduled_cluster):
    for node in NODES:
        scheduled_cluster.api.create(node)
    return scheduled_cluster


@pytest.fixture
def namespace(cluster):
    cluster.configure(hosts=HOSTS_CONFIG)
    return cluster.create_namespace()


def build_host_port_workload(name, namespace, port, *, replicas=0, **port_fields):
    """Return a Deployment that uses the host port `port`, or a bare pod if `replicas` is 0."""
    container = build_container(ports=[{"containerPort": 80, "hostPort": port, **port_fields}])
    spec = {"nodeSelector": {"pool": "ips"}}
    if replicas:
        return builders.build_workload("Deployment", name, namespace, container, replicas=replicas, **spec)
    return builders.build_pod(name, namespace, container, **spec)


def build_capped_deployment(name, namespace, cpu):
    return builders.build_workload(
        "Deployment", name, namespace, build_container(requests={"cpu": cpu}), nodeSelector={HOSTNAME_LABEL: "capped"}
    )


def list_lease_uids(cluster):
    return {lease["metadata"]["uid"] for lease in cluster.api.list_objects("Lease", "podwright")}


def test_check_shows_each_host_policy_with_reason():
    manifests = [
        builders.build_workload("Deployment", "db", "shop", labels=DB_LABELS),
        build_host_port_workload("edge", "shop", 80),
        builders.build_workload("DaemonSet", "agent", "shop", tolerations=TOLERATE_ALL),
        build_capped_deployment("large", "shop", "3"),
        build_capped_deployment("small", "shop", "2"),
        *NODES,
    ]
    enforce_inputs = [*manifests, {"kind": "Config", "hosts": HOSTS_CONFIG}]
    output = run_cli("check", "-", stdin=enforce_inputs).stdout
    for text in (
        f"{DEDICATED_LABEL}=db:NoSchedule",
        f"node affinity {DEDICATED_LABEL} In db",
        "hostIP 192.0.2.11",
        "pinned to node n1",
    ):
        assert text in output
    report = run_json_report("check", "-", stdin=enforce_inputs)
    assert {
        name: (result["allowed"], get_finding_ids(result))
        for name, result in report["by_name"].items()
        if result["findings"]
    } == {"agent": (False, ["dedicated/not-entitled"]), "large": (True, ["resources/fits-no-node"])}
    assert "raise hosts.limits" in join_finding_messages(report["by_name"]["large"])
    assert "as if all were free" in report["notes"][-1]

    observe_report = run_json_report(
        "check", "-", stdin=[*manifests, {"kind": "Config", "mode": "observe", "hosts": HOSTS_CONFIG}]
    )
    assert observe_report["status"] == 0
    assert not {
        expected_message["rule"] for result in observe_report["results"] for expected_message in result["changes"]
    } - {"priority"}
    assert "the host-ports rule would change" in join_finding_messages(observe_report["by_name"]["edge"])
    assert "the dedicated rule would change" in join_finding_messages(observe_report["by_name"]["db"])


def test_check_matches_dry_run_and_reserves_no_host_port(cluster, namespace):
    manifests = [
        builders.build_workload("Deployment", "db", namespace, labels=DB_LABELS),
        builders.build_pod("tolerant", namespace, tolerations=TOLERATE_ALL),
        builders.build_pod("pinned", namespace, nodeName="db"),
        build_host_port_workload("edge", namespace, 7000),
    ]
    wait_until(lambda: not cluster.try_dry_run_pod(namespace, nodeName="db").ok)
    wait_until(lambda: "host-ports" in get_applied_annotation(cluster.api.create(manifests[-1], dry_run=True)))

    def extract_scheduling_fields(pod):
        tolerations = [
            toleration for toleration in pod["spec"].get("tolerations", ()) if "tolerationSeconds" not in toleration
        ]
        return (
            tolerations,
            pod["spec"].get("affinity"),
            pod["spec"]["containers"][0].get("ports", [{}])[0].get("hostIP"),
        )

    initial_leases = list_lease_uids(cluster)
    results = run_json_report(
        "check", "-", "--cluster", f"--kubeconfig={cluster.control_plane.kubeconfig}", stdin=manifests
    )["results"]
    assert [result["allowed"] for result in results] == [True, True, False, True]
    for manifest, result in zip(manifests, results, strict=True):
        if result["allowed"]:
            dry_run_pod = cluster.api.create(build_pod_from_manifest(manifest, namespace), dry_run=True)
            assert extract_scheduling_fields(result["pod"]) == extract_scheduling_fields(dry_run_pod)
            assert extract_scheduling_fields(result["pod"])[1]
    assert list_lease_uids(cluster) == initial_leases


def test_audit_only_warns_when_dedicated_rule_affects_daemon_set(cluster, namespace, tmp_path):
    cluster.configure()
    unauthorized = builders.build_workload("DaemonSet", "old", namespace, tolerations=TOLERATE_ALL)
    wait_until(lambda: cluster.api.try_create(unauthorized, dry_run=True).ok)
    authorized = builders.build_workload("DaemonSet", "authorized", namespace, labels=DB_LABELS, tolerations=[TAINT])
    without_toleration = builders.build_workload("DaemonSet", "untolerant", namespace, labels=DB_LABELS)
    plain = builders.build_workload("DaemonSet", "plain", namespace)
    deploy_workloads(cluster, unauthorized, authorized, without_toleration, plain, pod_count=14)

    def assert_only_warned(report, **expected):
        assert (report["status"], [result["allowed"] for result in report["results"]]) == (0, [True] * 4)
        common_findings = {"old": ["dedicated/not-entitled"], "untolerant": ["dedicated/toleration-missing"]}
        actual = {name: get_finding_ids(report["by_name"][name]) for name in get_messages_by_name(report)}
        assert actual == common_findings | expected

    (config_file := tmp_path / "config.yaml").write_text(dump_yaml([{"hosts": {"dedicated": [DEDICATED_POOL]}}]))
    assert_only_warned(run_audit(cluster, namespace, "--config", config_file))

    cluster.configure(hosts=HOSTS_CONFIG)
    assert "podwright-guard" in cluster.try_dry_run_pod(namespace, nodeName="db").message
    report = run_audit(cluster, namespace)
    assert_only_warned(report)
    assert all(
        "dedicated" in get_applied_annotation(report["by_name"][name]["pod"])
        for name in ("old", "authorized", "untolerant")
    )

    with stop_webhook_temporarily(cluster):
        assert_only_warned(run_audit(cluster, namespace), old=["audit/not-tried", "dedicated/not-entitled"])


def test_audit_reports_toleration_and_affinity_drift_when_pod_loses_authorization(cluster, namespace):
    deploy_workloads(
        cluster,
        builders.build_workload("Deployment", "db", namespace, labels=DB_LABELS),
        builders.build_pod("bare", namespace, labels=DB_LABELS),
        pod_count=2,
    )
    cluster.configure(hosts={"dedicated": [DEDICATED_POOL | {"namespaces": ["elsewhere"]}]})
    expected_message = (
        "a restart changes its pod: toleration of example.com/for=db:NoSchedule removed; "
        "required node affinity from (example.com/for In db) to none"
    )
    assert get_messages_by_name(run_audit(cluster, namespace)) == {"bare": expected_message, "db": expected_message}


def test_audit_warns_of_workload_above_host_limit_but_not_of_placeholder(cluster, namespace):
    wait_until(lambda: [pod for pod in cluster.api.list_objects("Pod", "podwright") if pod["spec"].get("nodeName")])
    deploy_workloads(
        cluster,
        build_capped_deployment("large", namespace, "3"),
        build_capped_deployment("small", namespace, "1"),
        pod_count=1,
    )
    report = run_audit(cluster, namespace)
    assert (report["status"], list(map(get_finding_ids, report["results"]))) == (0, [["resources/fits-no-node"], []])
    assert "raise hosts.limits" in join_finding_messages(report["by_name"]["large"])
    placeholder_report = run_audit(cluster, "podwright")
    assert [(result["allowed"], get_finding_ids(result)) for result in placeholder_report["results"]] == [(True, [])]


def test_audit_ignores_changed_host_ip_warns_of_port_conflict_and_creates_no_lease(cluster, namespace):
    pods = deploy_workloads(
        cluster,
        build_host_port_workload("bare", namespace, 8080),
        build_host_port_workload("explicit-ip", namespace, 8081, hostIP="192.0.2.12"),
        build_host_port_workload("partial", namespace, 8082, replicas=2),
        build_host_port_workload("full", namespace, 8083, replicas=3),
        pod_count=7,
    )
    assert all(RESERVATION_KEY in pod["metadata"]["annotations"] for pod in pods)
    initial_leases = list_lease_uids(cluster)
    report = run_audit(cluster, namespace)
    assert list_lease_uids(cluster) <= initial_leases
    assert {name: get_finding_ids(report["by_name"][name]) for name in get_messages_by_name(report)} == {
        "full": ["audit/no-room"],
        "explicit-ip": ["audit/no-room"],
    }
    assert (report["status"], "host-ports/taken" in join_finding_messages(report["by_name"]["full"])) == (0, True)

    def get_host_ip(pod):
        return pod["spec"]["containers"][0]["ports"][0]["hostIP"]

    used_ips = {get_host_ip(pod) for pod in pods if pod["metadata"]["name"].startswith("partial")}
    assert {get_host_ip(report["by_name"]["partial"]["pod"]), *used_ips} == {"192.0.2.11", "192.0.2.12", "192.0.2.21"}
    # The last free IP would be unavailable if the audit had reserved it.
    assert get_host_ip(cluster.api.create(build_host_port_workload("last", namespace, 8082))) not in used_ips
