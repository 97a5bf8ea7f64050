"""Tests of the definition of risk, and of the remediation that the topology report selects, without a cluster."""

import pytest

from tests.support.topology_report import OPERATOR_KIND, build_running_workload, build_zone_nodes, compute_topology
from webhook.api.annotations import QUORUM_ANNOTATION, SPREAD_ANNOTATION
from webhook.api.selectors import HOSTNAME_LABEL, ZONE_LABEL
from webhook.sandbox import builders

CAPACITY_TYPE = "karpenter.sh/capacity-type"
MOVE = {"upkeep": {"action": "move"}}


def find_risk(workload, nodes="abc", others=(), **options):
    results = compute_topology(build_zone_nodes(nodes), workload, *others, **options).results
    (result,) = (result for result in results if result.name == "web")
    assert result.at_risk == (result.risk is not None) == any(level.at_risk for level in result.levels)
    return result.risk


def build_affinity(field, topology_key):
    term = {"topologyKey": topology_key, "labelSelector": {"matchLabels": {"app": "web"}}}
    return {field: {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}


@pytest.mark.parametrize(
    ("nodes", "options", "expected_domain"),
    [
        ("a", {}, None),
        ("bb", {}, "b"),
        ("aab", {}, None),
        ("ab", {"unready_count": 1}, "b"),
        ("aa", {"unready_count": 2}, None),
        ("ab", {"kind": "StatefulSet"}, None),
        ("abc", {"kind": "StatefulSet"}, None),
        ("abb", {"kind": "StatefulSet"}, "b"),
        ("abcc", {"kind": "StatefulSet"}, "c"),
        ("aabbc", {"kind": "StatefulSet"}, None),
        ("abc", {"kind": "StatefulSet", "unready_count": 1}, "b"),
        ("aab", {"kind": OPERATOR_KIND}, "a"),
        ("aab", {"kind": "StatefulSet", "annotations": {QUORUM_ANNOTATION: "false"}}, None),
        ("aab", {"annotations": {QUORUM_ANNOTATION: "true"}}, "a"),
        ("aab", {"annotations": {QUORUM_ANNOTATION: "yes"}}, None),
        ("aaa", {"annotations": {SPREAD_ANNOTATION: "off"}}, None),
        ("aaa", {"kind": "Job"}, None),
        ("aaa", {"namespace": "kube-system"}, None),
    ],
)
def test_risk_names_domain_whose_loss_takes_workload_down(nodes, options, expected_domain):
    risk = find_risk(build_running_workload(nodes, **options))
    assert (risk and risk.domain) == expected_domain


def test_risk_ignores_surge_pod_of_single_replica():
    manifests = build_running_workload("aa")
    manifests[0]["spec"]["replicas"] = 1
    assert find_risk(manifests) is None


def test_risk_treats_custom_kind_with_replica_sets_as_stateless():
    _, replica_set, *pods = build_running_workload("aab")
    replica_set["metadata"]["ownerReferences"][0] |= {"apiVersion": "argoproj.io/v1alpha1", "kind": "Rollout"}
    assert find_risk([replica_set, *pods]) is None


def test_risk_has_no_result_when_cluster_has_single_domain():
    nodes = [*build_zone_nodes("a"), builders.build_node("control-plane")]
    assert not compute_topology(nodes, build_running_workload("aaa")).results[0].at_risk


@pytest.mark.parametrize(
    ("zones", "kind", "expected_count"), [("ab", "StatefulSet", 1), ("ab", "Deployment", 0), ("abc", "StatefulSet", 0)]
)
def test_report_has_one_cluster_finding_when_quorums_have_two_domains(zones, kind, expected_count):
    report = compute_topology(build_zone_nodes(zones), *(build_running_workload("aab", name, kind) for name in "xy"))
    assert [finding.id for finding in report.findings] == ["availability/two-domains"] * expected_count


@pytest.mark.parametrize(
    ("nodes", "kind", "expected_remediation"),
    [
        ("aa", "Deployment", f"add {CAPACITY_TYPE} to spread.levels, and then restart it"),
        ("aab", "StatefulSet", f"give it a required node affinity that excludes {CAPACITY_TYPE}=spot"),
        ("ab", "Deployment", None),
        ("bbb", "StatefulSet", None),
    ],
)
def test_risk_for_capacity_type_considers_only_loss_of_spot(nodes, kind, expected_remediation):
    cluster = [builders.build_node(name, {CAPACITY_TYPE: value}) for name, value in (("a", "spot"), ("b", "on-demand"))]
    report = compute_topology(cluster, build_running_workload(nodes, kind=kind), topology_keys=[CAPACITY_TYPE])
    risk = report.results[0].risk
    assert (risk and risk.remedy.partition(" with kubectl")[0], report.findings) == (expected_remediation, [])


STATEFUL = {"kind": "StatefulSet"}
WIDE_CONSTRAINT = {"topologyKey": ZONE_LABEL, "maxSkew": 3, "whenUnsatisfiable": "ScheduleAnyway"}


@pytest.mark.parametrize(
    ("nodes", "workload_options", "options", "expected_action", "expected_text"),
    [
        ("aa", {}, {}, "restart", "kubectl -n shop rollout restart deployment/web"),
        ("aaa", STATEFUL, {}, "restart", "by deleting pod web-1, web-2, one at a time"),
        ("aa", {}, MOVE, "waitForMove", "upkeep will move"),
        ("aa", {"annotations": {"karpenter.sh/do-not-disrupt": "true"}}, MOVE, "restart", "restart it"),
        ("aab", STATEFUL, MOVE, "enableEvictFirst", "set upkeep.evictFirst: true"),
        ("aab", STATEFUL, {"upkeep": {"action": "move", "evictFirst": True}}, "waitForMove", "upkeep will move"),
        ("aab", STATEFUL | {"with_claims": True}, MOVE, "recreateVolume", "PersistentVolumeClaim a-web-1 and the pod"),
        ("aaa", STATEFUL | {"with_claims": True}, {}, "recreateVolume", "volume of web-1, web-2 in another zone"),
        ("aa", {"nodeSelector": {ZONE_LABEL: "a"}}, {}, "widenSelector", "to another zone, as they allow only zone a"),
        ("aa", {"affinity": build_affinity("podAffinity", ZONE_LABEL)}, {}, "widenSelector", "required pod affinity"),
        ("aab", STATEFUL, {"nodes": "ab"}, "addNodes", "only zone a, b; then restart it"),
        ("aab", STATEFUL | {"with_claims": True}, {"nodes": "ab"}, "addNodes", "; then recreate the volume of web-1"),
        (
            "aa",
            {},
            {"others": [build_running_workload("bc", "agent", "DaemonSet", cpu="8")]} | MOVE,
            "addNodes",
            "add a node in zone b, c, as none there has free capacity",
        ),
        (
            ["a1", "a2", "a3", "b", "c"],
            STATEFUL | {"affinity": build_affinity("podAntiAffinity", HOSTNAME_LABEL)},
            {"nodes": ["a1", "a2", "a3", "b", "c"]},
            "addNodes",
            "add a node in zone b, c, as none there satisfies its pod template's required pod anti-affinity",
        ),
        ("aabc", STATEFUL, {}, "scaleUp", "scale it to 5 replicas"),
        ("ab", {"annotations": {QUORUM_ANNOTATION: "true"}}, {}, "scaleUp", "scale it to 3 replicas"),
        ("abc", STATEFUL | {"unready_count": 1}, {}, "restoreReplicas", "its 1 unready or missing replica"),
        ("aa", {"topologySpreadConstraints": [WIDE_CONSTRAINT]}, {}, "addConstraint", "from 3 to 1"),
        ("aa", {}, {"mode": "observe"}, "addConstraint", "set mode: enforce, and then restart it"),
        ("aab", {"kind": OPERATOR_KIND}, {}, "addConstraint", "Database.example.com: [app]` to it, and then restart"),
    ],
)
def test_remediation_addresses_outermost_restriction(nodes, workload_options, options, expected_action, expected_text):
    risk = find_risk(build_running_workload(nodes, **workload_options), **options)
    assert risk.action == expected_action
    assert expected_text in risk.remedy


def test_remediation_names_claim_when_pods_share_zonal_volume():
    manifests = build_running_workload("aa", with_claims=True)
    manifests[-1]["spec"]["volumes"] = manifests[-2]["spec"]["volumes"]
    assert find_risk(manifests).remedy.startswith("recreate PersistentVolumeClaim a-web-0, which its pods share")


def test_remediation_asks_for_label_when_replicas_run_on_unlabelled_nodes():
    nodes = [*build_zone_nodes("ab"), builders.build_node("x")]
    risk = compute_topology(nodes, build_running_workload("xx")).results[0].risk
    assert (risk.domain, risk.remedy) == ("(no label)", f"give its nodes the label {ZONE_LABEL}")
