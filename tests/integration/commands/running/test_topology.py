"""Tests `podwright topology` on a full control plane, with pods created by its controllers."""

import pytest

from tests.support.audit_config import AUDIT_CONFIG
from tests.support.reports import (
    deploy_workloads,
    get_finding_ids,
    normalize_whitespace,
    run_audit,
    run_json_report,
    run_text_report,
)
from tests.support.scenarios import zone_outage
from tests.support.wait import wait_until
from webhook.api.selectors import HOSTNAME_LABEL, ZONE_LABEL
from webhook.reports.live.pod_diff import PREFERRED_AFFINITY_KEY
from webhook.sandbox import builders


def run_topology(cluster, *options):
    return run_json_report("topology", *options, f"--kubeconfig={cluster.control_plane.kubeconfig}")


def wait_for_replicas(cluster, namespace, replicas):
    """Wait until the topology report of `namespace` counts `replicas` replicas in total, and return it."""

    def get_report_if_complete():
        report = run_topology(cluster, "-n", namespace, "--strict")
        return sum(result["replicas"] for result in report["results"]) == replicas and report

    return wait_until(get_report_if_complete)


def test_topology_sorts_worst_first_and_counts_unscheduled_replicas(cluster, namespace):
    def build_workload(name, replicas, **spec):
        return builders.build_workload("Deployment", name, namespace, replicas=replicas, **spec)

    anti_affinity_term = {"labelSelector": {"matchLabels": {"app": "unsatisfiable"}}, "topologyKey": HOSTNAME_LABEL}
    unsatisfiable = build_workload(
        "unsatisfiable",
        5,
        affinity={"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [anti_affinity_term]}},
    )
    daemon_set = builders.build_workload("DaemonSet", "agent", namespace)
    preferred_term = {"weight": 1, "podAffinityTerm": anti_affinity_term}
    pod_affinity = {"podAffinity": {PREFERRED_AFFINITY_KEY: [preferred_term]}}
    deploy_workloads(
        cluster,
        build_workload("even", 3),
        build_workload("colocated", 2, nodeSelector={ZONE_LABEL: "a"}, affinity=pod_affinity),
        build_workload("one", 1),
        unsatisfiable,
        daemon_set,
        pod_count=12,
    )

    report = wait_for_replicas(cluster, namespace, 9)
    summary = [
        (result["name"], result["worstShare"], result["quorumSurvives"], result["unplaced"])
        for result in report["results"]
    ]
    assert summary == [
        ("colocated", 1, False, 0),
        ("one", 1, False, 0),
        ("unsatisfiable", 1 / 3, False, 2),
        ("even", 1 / 3, True, 0),
    ]
    assert [get_finding_ids(result) for result in report["results"]] == [["spread/not-spread"], [], [], []]
    assert ([result["atRisk"] for result in report["results"]], report["status"]) == ([True, False, False, False], 1)
    domains_by_key = {level["topologyKey"]: level["domains"] for level in report["by_name"]["even"]["levels"]}
    assert domains_by_key == {ZONE_LABEL: {"a": 1, "b": 1, "c": 1}, HOSTNAME_LABEL: {"n1": 1, "n2": 1, "n3": 1}}
    output = normalize_whitespace(run_text_report(cluster, "topology", namespace))
    assert "zone loses 100% ██ a 2 ·· b 0 ·· c 0" in output
    assert "no node has the label x.io/row" in run_text_report(cluster, "topology", namespace, "--level", "x.io/row")


def test_topology_and_audit_match_skew_metric_after_zone_outage(cluster, namespace):
    def set_zone_c_ready(is_ready):
        status_patch = {"status": {"conditions": [{"type": "Ready", "status": "True" if is_ready else "Unknown"}]}}
        cluster.api.patch("Node", "n3", "", status_patch, "/status").require_body()
        cluster.api.patch("Node", "n3", "", {"spec": {"unschedulable": not is_ready}}).require_body()

    def list_skewed_workloads():
        """Return the skewed workloads in `namespace`, once the webhook's metric equals the count of `topology -A`."""

        def get_report_if_metric_matches():
            report = run_topology(cluster, "-A")
            skewed_count = sum(result["skewed"] for result in report["results"])
            return skewed_count == cluster.server.fetch_metric("podwright_workloads_skewed") and report

        results = wait_until(get_report_if_metric_matches)["results"]
        names = {result["name"] for result in results if result["skewed"] and result["namespace"] == namespace}
        audit_report = run_audit(cluster, namespace, "--strict")
        assert {
            result["name"] for result in audit_report["results"] if "spread/skewed" in get_finding_ids(result)
        } == names
        is_at_risk = any(result["atRisk"] for result in results if result["namespace"] == namespace)
        statuses = {run_topology(cluster, "-n", namespace, "--strict")["status"], audit_report["status"]}
        assert statuses == {bool(names) or is_at_risk}
        return names

    def build_workload(name, replicas, kind="Deployment", **spec):
        return builders.build_workload(kind, name, namespace, replicas=replicas, **spec)

    for manifest in zone_outage.build_zonal_volume("data", namespace, "a"):
        cluster.api.create(manifest)
    wait_until(lambda: cluster.api.get("PersistentVolumeClaim", "data", namespace)["status"]["phase"] == "Bound")
    zonal = build_workload("zonal", 3, volumes=[{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}])
    pinned = build_workload("pinned", 3, nodeSelector={ZONE_LABEL: "b"})
    deploy_workloads(
        cluster, build_workload("web", 6), build_workload("db", 3, "StatefulSet"), zonal, pinned, pod_count=15
    )
    assert "its volumes allow only" in wait_for_replicas(cluster, namespace, 15)["by_name"]["zonal"]["remedy"]

    set_zone_c_ready(False)
    try:
        db_result = wait_for_replicas(cluster, namespace, 12)["by_name"]["db"]
        assert (db_result["replicas"], db_result["unready"], db_result["quorumSurvives"], db_result["skewed"]) == (
            2,
            1,
            False,
            False,
        )
        for pod in cluster.api.list_objects("Pod", namespace, fieldSelector="spec.nodeName=n3"):
            cluster.api.delete("Pod", pod["metadata"]["name"], namespace)
        assert not any(result["skewed"] for result in wait_for_replicas(cluster, namespace, 15)["results"])
    finally:
        set_zone_c_ready(True)

    assert list_skewed_workloads() == {"web", "db"}
    log_text = "".join(line["msg"] for line in cluster.server.read_log("is skewed"))
    assert all(f"{namespace}/{name} is skewed" in log_text for name in ("web", "db"))
    moves = run_topology(cluster, "-n", namespace)["by_name"]["web"]["moves"]
    assert [move["to"] for move in moves] == [{ZONE_LABEL: "c"}] * 2
    assert "\nwarning spread/skewed  2 workloads\n" in run_text_report(cluster, "audit", namespace)
    assert 'Skewed workloads<b class="warning">2</b>' in run_text_report(cluster, "audit", namespace, "-o", "html")

    move_settings = {
        "upkeep": {"moveAfter": "1s"},
        "overrides": [{"namespaces": [namespace], "upkeep": {"action": "move"}}],
    }
    cluster.configure(**AUDIT_CONFIG, **move_settings)
    wait_until(lambda: cluster.server.fetch_metric("podwright_moves_total", outcome="done") == 2, 60)
    assert list_skewed_workloads() == {"db"}
    cluster.api.delete("StatefulSet", "db", namespace)
    for name in ("pinned", "zonal"):  # They are not skewed, but at risk.
        cluster.api.delete("Deployment", name, namespace)
    assert wait_for_replicas(cluster, namespace, 6)["status"] == 0
    assert list_skewed_workloads() == set()


def test_topology_estimate_is_close_to_actual_pending_count(cluster, namespace, kubernetes):
    if kubernetes == "1.30":
        pytest.skip("on 1.30, taint-based eviction needs the node lifecycle controller, which the sandbox does not run")
    # The pods get their own node pool. All have one size, because with so few pods their order would decide the result.
    profile = zone_outage.ClusterProfile(
        2, zone_count=2, node_count=8, cpu_utilization=0.7, tainted_node_share=1, millicore_choices=(750,)
    )
    try:
        trial = zone_outage.run_trial(cluster.control_plane, profile, namespace)
    finally:
        cluster.api.delete("Deployment", namespace=namespace)
        for index in range(profile.node_count):
            cluster.api.delete("Node", f"node-{index}")
    assert 0.8 * trial.displaced_count > trial.pending_count > 5
    assert trial.estimated_pending_count == pytest.approx(trial.pending_count, rel=0.1)
