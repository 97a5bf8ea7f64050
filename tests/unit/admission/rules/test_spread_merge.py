import copy

import pytest

from tests.support.admission import (
    NAMESPACE,
    add_managed_fields,
    build_resolver,
    build_snapshot,
    run_admission,
    transform_for_cache,
)
from tests.support.reports import get_finding_ids, run_json_report
from webhook.admission.checks.missing_spread import NOT_SPREAD_ID
from webhook.admission.prediction import predict_admission
from webhook.api.annotations import APPLIED_ANNOTATION, MOVING_LABEL, SPREAD_ANNOTATION, TEMPLATE_HASH_LABEL
from webhook.api.meta import ObjectRef
from webhook.api.pod_templates import build_pod_from_manifest
from webhook.api.selectors import HOSTNAME_LABEL, ZONE_LABEL
from webhook.sandbox import builders
from webhook.sandbox.builders import RACK_LABEL

SOFT, HARD = "ScheduleAnyway", "DoNotSchedule"
OWN_PODS = {"matchLabels": {"app": "web"}}
OWN_PODS_BY_EXPRESSION = {"matchExpressions": [{"key": "app", "operator": "In", "values": ["web"]}]}
WHOLE_CHART = {"matchLabels": {"chart": "shop"}}
PER_REVISION = {"matchLabelKeys": [TEMPLATE_HASH_LABEL]}
HARD_LEVELS = {"spread": {"levels": [{"topologyKey": ZONE_LABEL, "whenUnsatisfiable": HARD}]}}
NO_MERGE = {"spread": {"merge": False}}
POD_AFFINITY = {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [{"topologyKey": ZONE_LABEL}]}}
SPOT_TERM = {"weight": 100, "preference": {"matchExpressions": [{"key": "spot", "operator": "Exists"}]}}
PREFERS_SPOT = {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [SPOT_TERM]}}


def build_nodes(zones, **labels):
    """Build one node for each letter of `zones`. A capital letter is a spot node, and `-` has no zone."""
    return [
        builders.build_node(
            f"n{index}",
            labels | ({} if zone == "-" else {ZONE_LABEL: zone.lower()}) | ({"spot": ""} if zone.isupper() else {}),
        )
        for index, zone in enumerate(zones)
    ]


NODES = build_nodes("aaaaabbbc")
KARPENTER_NODES = build_nodes("abc", **{"karpenter.sh/nodepool": "default"})


def build_constraint(key, action, selector=OWN_PODS, **fields):
    return {"maxSkew": 1, "topologyKey": key, "whenUnsatisfiable": action, "labelSelector": selector, **fields}


def build_workload(*constraints, kind="Deployment", replicas=3, **spec):
    spec |= {"topologySpreadConstraints": list(constraints)} if constraints else {}
    return builders.build_workload(kind, "web", NAMESPACE, replicas=replicas, labels={"chart": "shop"}, **spec)


def build_review_inputs(workload, nodes=NODES):
    """Return a pod of `workload`, and a snapshot with its controller. A ReplicaSet is at the start of a rollout."""
    pod, owner = add_managed_fields(build_pod_from_manifest(workload, NAMESPACE)), copy.deepcopy(workload)
    pod["spec"] |= {"priority": 0, "preemptionPolicy": "PreemptLowerPriority"}  # As the Priority plugin sets them.
    if workload["kind"] == "Deployment":
        revision = {TEMPLATE_HASH_LABEL: pod["metadata"]["labels"][TEMPLATE_HASH_LABEL]}
        annotations = {"deployment.kubernetes.io/desired-replicas": str(workload["spec"]["replicas"])}
        owner["metadata"] |= {
            "name": pod["metadata"]["ownerReferences"][0]["name"],
            "labels": revision,
            "annotations": annotations,
        }
        owner["spec"] |= {"replicas": 1, "selector": {"matchLabels": {"app": "web"} | revision}}
        owner["kind"] = "ReplicaSet"
    return pod, build_snapshot(*nodes, owner)


def summarize_constraints(pod):
    """Return the constraints as text, such as "hard zone" or, with the revision hash in its selector, "soft zone*"."""
    return [
        f"{'hard' if item['whenUnsatisfiable'] == HARD else 'soft'} {item['topologyKey'].rpartition('/')[2]}"
        + "*" * (TEMPLATE_HASH_LABEL in (item["labelSelector"] or {}).get("matchLabels", {}))
        for item in pod["spec"].get("topologySpreadConstraints", ())
    ]


def get_applied_annotation(pod):
    return pod["metadata"].get("annotations", {}).get(APPLIED_ANNOTATION, "")


def build_case(name, workload, expected, warning="", nodes=NODES, config=None):
    return pytest.param(workload, nodes, config or {}, expected, warning, id=name)


SOFT_HOSTNAME, HARD_HOSTNAME = (build_constraint(HOSTNAME_LABEL, action, **PER_REVISION) for action in (SOFT, HARD))
SOFT_ZONE, HARD_ZONE = (build_constraint(ZONE_LABEL, action) for action in (SOFT, HARD))
CASES = [
    build_case("soft-hostname", build_workload(SOFT_HOSTNAME), ["soft hostname", "soft zone*"]),
    build_case("hard-hostname", build_workload(HARD_HOSTNAME, replicas=9), ["hard hostname", "soft zone*"]),
    build_case(
        "stateful-set",
        build_workload(build_constraint(HOSTNAME_LABEL, SOFT), kind="StatefulSet"),
        ["soft hostname", "soft zone"],
    ),
    build_case("hard-levels", build_workload(HARD_HOSTNAME), ["hard hostname", "soft zone*"], config=HARD_LEVELS),
    build_case(
        "too-few-nodes",
        build_workload(SOFT_HOSTNAME, replicas=9),
        ["soft hostname"],
        "c has usable nodes for only 1 of its share of 3",
    ),
    build_case(
        "enough-nodes",
        build_workload(SOFT_HOSTNAME, replicas=9),
        ["soft hostname", "soft zone*"],
        nodes=build_nodes("abc" * 3),
    ),
    build_case(
        "spot-everywhere",
        build_workload(affinity=PREFERS_SPOT),
        ["soft zone*", "soft hostname*"],
        nodes=build_nodes("aAbBC"),
        config=HARD_LEVELS,
    ),
    build_case(
        "spot-in-one-zone",
        build_workload(affinity=PREFERS_SPOT),
        [],
        f"not every {ZONE_LABEL} satisfies",
        build_nodes("Abc"),
    ),
    build_case(
        "spot-in-one-zone-and-hostname",
        build_workload(HARD_HOSTNAME, affinity=PREFERS_SPOT),
        ["hard hostname"],
        "preferred node affinity",
        build_nodes("Abc"),
    ),
    build_case("hard-all-revisions", build_workload(HARD_ZONE), ["hard zone", "soft zone*"]),
    build_case("hard-per-revision", build_workload(HARD_ZONE | PER_REVISION), ["hard zone"]),
    build_case("hard-and-soft", build_workload(HARD_ZONE, SOFT_ZONE), ["hard zone", "soft zone*"]),
    build_case("soft-all-revisions", build_workload(SOFT_ZONE), ["soft zone*"]),
    build_case("soft-per-revision", build_workload(SOFT_ZONE | PER_REVISION), ["soft zone"]),
    build_case(
        "soft-by-expression", build_workload(build_constraint(ZONE_LABEL, SOFT, OWN_PODS_BY_EXPRESSION)), ["soft zone*"]
    ),
    build_case("soft-other-label-keys", build_workload(SOFT_ZONE | {"matchLabelKeys": ["chart"]}), ["soft zone*"]),
    build_case(
        "soft-shared-selector",
        build_workload(build_constraint(ZONE_LABEL, SOFT, WHOLE_CHART)),
        ["soft zone"],
        "may select other workloads' pods",
    ),
    build_case("empty-selector", build_workload(build_constraint(ZONE_LABEL, HARD, {})), ["hard zone"]),
    build_case("stateful-set-has-no-revisions", build_workload(HARD_ZONE, kind="StatefulSet"), ["hard zone"]),
    build_case("pod-affinity", build_workload(HARD_HOSTNAME, affinity=POD_AFFINITY), ["hard hostname"], "pod affinity"),
    build_case(
        "few-unlabelled", build_workload(HARD_HOSTNAME), ["hard hostname", "soft zone*"], nodes=build_nodes("abc--")
    ),
    build_case(
        "many-unlabelled", build_workload(HARD_HOSTNAME), ["hard hostname"], "label those nodes", build_nodes("abc---")
    ),
    build_case("no-zones", build_workload(HARD_HOSTNAME), ["hard hostname"], nodes=build_nodes("---")),
    build_case("karpenter", build_workload(HARD_HOSTNAME), ["hard hostname"], "Karpenter", KARPENTER_NODES),
    build_case(
        "karpenter-with-levels",
        build_workload(build_constraint(HOSTNAME_LABEL, HARD)),
        ["hard hostname", "soft zone*"],
        "",
        KARPENTER_NODES,
        HARD_LEVELS,
    ),
    build_case("merge-off", build_workload(SOFT_HOSTNAME), ["soft hostname"], "spread.merge is false", config=NO_MERGE),
    build_case("merge-off-own-zone", build_workload(SOFT_ZONE), ["soft zone"], config=NO_MERGE),
    build_case(
        "merge-off-spot",
        build_workload(affinity=PREFERS_SPOT),
        [],
        "spread.merge is false",
        build_nodes("ABC"),
        NO_MERGE,
    ),
]


@pytest.mark.parametrize(("workload", "nodes", "config", "expected", "warning"), CASES)
def test_merge_follows_table_and_is_idempotent(workload, nodes, config, expected, warning):
    pod, snapshot = build_review_inputs(workload, nodes)
    result = run_admission(pod, snapshot, config)
    assert summarize_constraints(result.pod) == expected
    assert get_applied_annotation(result.pod) == ("spread: spread.merge" if result.spec != pod["spec"] else "")
    declared, merged = (
        [item for item in spec.get("topologySpreadConstraints", ()) if item["whenUnsatisfiable"] == HARD]
        for spec in (pod["spec"], result.spec)
    )
    assert merged == declared
    assert run_admission(result.pod, snapshot, config).decision.patch == []


@pytest.mark.parametrize(("workload", "nodes", "config", "expected", "warning"), CASES)
def test_prediction_merges_or_explains_why_not(workload, nodes, config, expected, warning):
    pod = build_pod_from_manifest(workload, NAMESPACE)
    prediction = predict_admission(pod, build_snapshot(*nodes), build_resolver(**config), workload)
    messages = [finding.message for finding in prediction.decision.findings if finding.id == NOT_SPREAD_ID]
    assert summarize_constraints(prediction.pod) == expected
    assert [warning in message for message in messages] == [True] * bool(warning)


@pytest.mark.parametrize(("workload", "nodes", "config", "expected", "warning"), CASES)
def test_standby_gets_same_constraints_and_opted_out_pod_gets_none(workload, nodes, config, expected, warning):
    pod, snapshot = build_review_inputs(workload, nodes)
    opted_out_pod = pod | {"metadata": pod["metadata"] | {"annotations": {SPREAD_ANNOTATION: "off"}}}
    assert run_admission(opted_out_pod, snapshot, config).decision.patch == []
    if workload["kind"] == "Deployment":
        [owner] = pod["metadata"]["ownerReferences"]
        pod["metadata"]["ownerReferences"] = [
            owner | {"kind": "Deployment", "name": "web"},
            owner | {"controller": False},
        ]
        pod["metadata"]["labels"][MOVING_LABEL] = "x"
        assert summarize_constraints(run_admission(pod, snapshot, config).pod) == expected


@pytest.mark.parametrize(
    ("workload", "needs_read"),
    [
        (build_workload(), False),
        (build_workload(affinity=PREFERS_SPOT), False),
        (build_workload(HARD_HOSTNAME), False),
        (build_workload(HARD_ZONE), False),
        (build_workload(build_constraint(ZONE_LABEL, SOFT, {"matchLabels": {"app": "web", "chart": "shop"}})), False),
        (build_workload(SOFT_ZONE), True),
        (build_workload(SOFT_HOSTNAME), True),
    ],
)
def test_replica_set_is_read_only_for_its_replica_count_or_selector(workload, needs_read):
    pod, _ = build_review_inputs(workload)
    decision = run_admission(pod, NODES).decision
    owner = ObjectRef("ReplicaSet", NAMESPACE, pod["metadata"]["ownerReferences"][0]["name"])
    assert (decision.missing_refs, bool(decision.patch)) == (({owner}, False) if needs_read else (set(), True))


@pytest.mark.parametrize(
    ("declared", "foreign", "expected", "annotation"),
    [
        ([], build_constraint(HOSTNAME_LABEL, SOFT), ["soft hostname", "soft zone*"], "spread: spread.merge"),
        ([], SOFT_ZONE, ["soft zone"], ""),
        ([HARD_HOSTNAME], SOFT_ZONE, ["hard hostname", "soft zone"], ""),
        ([HARD_ZONE], SOFT_ZONE, ["hard zone", "soft zone"], ""),
        (
            [SOFT_ZONE],
            build_constraint(RACK_LABEL, HARD),
            ["soft zone*", "hard rack", "soft rack*"],
            "spread: spread.merge",
        ),
    ],
)
@pytest.mark.parametrize("runs_first", [True, False])
def test_result_is_independent_of_second_webhook_order(declared, foreign, expected, annotation, runs_first):
    pod, snapshot = build_review_inputs(build_workload(*declared))
    pod = pod if runs_first else run_admission(pod, snapshot).pod
    pod["spec"].setdefault("topologySpreadConstraints", []).append(foreign)
    pod = run_admission(pod, snapshot).pod
    assert (summarize_constraints(pod), get_applied_annotation(pod)) == (expected, annotation)
    assert run_admission(pod, snapshot).decision.patch == []


@pytest.mark.parametrize("selector", [OWN_PODS, OWN_PODS_BY_EXPRESSION])
def test_merge_is_undone_when_later_webhook_sets_node_name(selector):
    pod, snapshot = build_review_inputs(build_workload(build_constraint(HOSTNAME_LABEL, SOFT, selector)))
    merged_pod = run_admission(pod, snapshot).pod
    assert summarize_constraints(merged_pod) == ["soft hostname*", "soft zone*"]
    merged_pod["spec"]["nodeName"] = "n0"
    result = run_admission(merged_pod, snapshot)
    assert result.spec["topologySpreadConstraints"] == pod["spec"]["topologySpreadConstraints"]
    assert get_applied_annotation(result.pod) == ""


@pytest.mark.parametrize(("selector", "config"), [(WHOLE_CHART, {}), (OWN_PODS, NO_MERGE)])
def test_reinvocation_retains_revision_hash_that_client_declared(selector, config):
    """A backup tool resubmits a stored pod, with its applied annotation."""
    pod, snapshot = build_review_inputs(build_workload(build_constraint(ZONE_LABEL, SOFT, copy.deepcopy(selector))))
    [constraint] = pod["spec"]["topologySpreadConstraints"]
    constraint["labelSelector"]["matchLabels"][TEMPLATE_HASH_LABEL] = pod["metadata"]["labels"][TEMPLATE_HASH_LABEL]
    pod["metadata"]["annotations"] = {APPLIED_ANNOTATION: "spread: spread.levels"}
    assert run_admission(pod, snapshot, config).decision.patch == []


def test_reinvocation_retains_scoping_when_replica_set_read_fails():
    scoped_pod = run_admission(*build_review_inputs(build_workload(SOFT_ZONE))).pod
    assert summarize_constraints(run_admission(scoped_pod, NODES).pod) == ["soft zone*"]


def test_stored_template_omits_appended_constraint():
    pod = run_admission(*build_review_inputs(build_workload(HARD_ZONE))).pod
    assert transform_for_cache(pod).template.decode_pod().spec.topology_spread_constraints == (HARD_ZONE,)


def test_check_shows_zone_constraint_for_hostname_only_deployment():
    report = run_json_report("check", "-", "--strict", stdin=[build_workload(build_constraint(HOSTNAME_LABEL, SOFT))])
    [result] = report["results"]
    assert (report["status"], get_finding_ids(result)) == (0, [])
    scoping, addition = (change for change in result["changes"] if "spread.merge" in change["because"])
    assert (scoping["path"].rpartition("/")[2], addition["value"]["topologyKey"]) == (TEMPLATE_HASH_LABEL, ZONE_LABEL)
