import random

import msgspec
import pytest
from msgspec.structs import replace

from tests.support.placement import (
    build_affinity,
    build_feasibility,
    build_hard_constraint,
    build_node_index,
    build_workload_on_nodes,
)
from webhook.api.pod import NodeSelectorTerm
from webhook.api.selectors import HOSTNAME_LABEL, ZONE_LABEL
from webhook.placement.capacity import NodeCapacity
from webhook.placement.movability import MoveCause, find_permanent_skip_reason, find_temporary_skip_reason
from webhook.placement.moves import MoveSkippedError, find_misplacement, plan_move
from webhook.sandbox.builders import RACK_LABEL, build_container

NODE_NAMES = ("a11", "a21", "b11", "b21", "c11", "c21")
NODES = build_node_index(*NODE_NAMES)
MAX_SKEWS = {RACK_LABEL: 1, ZONE_LABEL: 1}
EVACUATE_TAINTS = frozenset(["podwright.dev/evacuate"])


def build_taint(key, effect="NoSchedule"):
    return {"spec": {"taints": [{"key": key, "effect": effect}]}}


def build_rack_preference(*racks):
    term = {"weight": 50, "preference": {"matchExpressions": [{"key": RACK_LABEL, "operator": "In", "values": racks}]}}
    return {"affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [term]}}}


def build_evacuation(*node_names, effect="NoSchedule", **fields):
    """Return the model of a workload while zone a is being evacuated."""
    taint = build_taint("podwright.dev/evacuate", effect)
    nodes = build_node_index(*NODE_NAMES, a11=taint, a21=taint)
    return build_feasibility(build_workload_on_nodes(*node_names, **fields), nodes, evacuate_taints=EVACUATE_TAINTS)


def get_skip_reason(feasibility, cause=MoveCause.SKEW, capacity=None):
    with pytest.raises(MoveSkippedError) as error:
        plan_move(feasibility, cause, capacity)
    return str(error.value)


def test_plan_move_picks_lowest_cost_pod_of_most_populated_domain():
    workload = build_workload_on_nodes("a11", "a21", "b11")
    workload.pods = [replace(pod, deletion_cost=cost) for pod, cost in zip(workload.pods, (9, 5, 1), strict=True)]
    move = plan_move(build_feasibility(workload, NODES, MAX_SKEWS), MoveCause.SKEW, None)
    assert (move.pod.node, move.targets) == ("a21", {ZONE_LABEL: ["c"], RACK_LABEL: ["c1", "c2"]})


def test_planned_moves_terminate_without_skew():
    rng = random.Random(3)
    for _ in range(200):
        workload = build_workload_on_nodes(*rng.choices(NODE_NAMES[: rng.randint(1, 6)], k=rng.randint(2, 14)))
        feasibility = build_feasibility(workload, NODES, MAX_SKEWS)
        for _ in workload.pods:
            if feasibility.is_skewed:
                move = plan_move(feasibility, MoveCause.SKEW, None)
                feasibility = feasibility.with_moved_pod(move.pod, next(NODES.iter_nodes(move.nodes)).metadata.name)
        assert not feasibility.distribution.is_uneven


def test_workload_is_not_skewed_when_fixing_rack_would_skew_zone():
    nodes = build_node_index("a11", "a21", "a31", "b11")
    feasibility = build_feasibility(build_workload_on_nodes("a11", "a21", "b11", "b11"), nodes, MAX_SKEWS)
    assert (feasibility.distribution.is_uneven, feasibility.is_skewed) == (True, False)
    assert "wider" in get_skip_reason(feasibility)


def test_plan_move_targets_only_domains_with_free_capacity():
    large = {"containers": [build_container(requests={"cpu": "5"})]}
    feasibility = build_feasibility(build_workload_on_nodes("a11", "a21", **large), NODES)
    in_zone_b = build_workload_on_nodes("b11", "b21", name="load", **large).pods
    in_zone_c = build_workload_on_nodes("c11", "c21", name="load", **large).pods
    assert plan_move(feasibility, MoveCause.SKEW, NodeCapacity.from_pods(NODES, in_zone_b)).targets == {
        ZONE_LABEL: ["c"]
    }
    reason = get_skip_reason(feasibility, capacity=NodeCapacity.from_pods(NODES, in_zone_b + in_zone_c))
    assert reason == "no node in zone b, c has free capacity for another of its pods"


def test_plan_move_uses_requests_of_admitted_standby():
    feasibility = build_feasibility(build_workload_on_nodes("a11", "a21"), NODES)
    large = {"containers": [build_container(requests={"cpu": "5"})]}
    load = build_workload_on_nodes(*NODE_NAMES, name="load", **large).pods
    feasibility.replacement = build_workload_on_nodes("", **large).pods[0]
    assert "free capacity" in get_skip_reason(feasibility, capacity=NodeCapacity.from_pods(NODES, load))


def test_plan_move_avoids_cluster_autoscaler_deletion_candidate():
    candidate = build_taint("DeletionCandidateOfClusterAutoscaler", "PreferNoSchedule")
    feasibility = build_feasibility(
        build_workload_on_nodes("a11", "a21"), build_node_index("a11", "a21", "b11", b11=candidate)
    )
    assert "cluster autoscaler" in get_skip_reason(feasibility)


def test_plan_move_keeps_preferred_node_affinity_satisfied():
    workload = build_workload_on_nodes("a11", "a11", **build_rack_preference("a1", "b1", "c1"))
    move = plan_move(build_feasibility(workload, NODES), MoveCause.SKEW, None)
    assert move.nodes == NODES.get_nodes_by_name(["b11", "c11"])


def test_plan_move_without_surge_targets_least_populated_domain_only():
    workload = build_workload_on_nodes(*["a11"] * 5, "b11", kind="StatefulSet")
    move = plan_move(build_feasibility(workload, NODES, evict_first=True), MoveCause.SKEW, None)
    assert (move.surge, move.targets) == (False, {ZONE_LABEL: ["c"]})


@pytest.mark.parametrize("effect", ["NoSchedule", "PreferNoSchedule"])
def test_evacuation_targets_least_populated_untainted_domain(effect):
    move = plan_move(build_evacuation("a11", "b11", "b21", effect=effect), MoveCause.EVACUATION, None)
    assert (move.pod.node, move.targets) == ("a11", {ZONE_LABEL: ["c"]})


def test_evacuation_skips_pods_that_tolerate_taint():
    assert build_evacuation("a11", tolerations=[{"operator": "Exists"}]).evacuating_pods == []


def test_evacuation_moves_single_replica_and_opted_out_pods():
    feasibility = build_evacuation("a11", annotations={"podwright.dev/spread": "off"})
    assert find_permanent_skip_reason(feasibility, MoveCause.EVACUATION) is None
    assert "single replica" in find_permanent_skip_reason(feasibility, MoveCause.UNMUTATED)


def test_evacuation_replaces_unready_pod_on_tainted_node_first():
    feasibility = build_evacuation("a11", "a21", "b11")
    feasibility.workload.pods[1] = replace(feasibility.workload.pods[1], ready=False)
    assert find_temporary_skip_reason(feasibility, MoveCause.EVACUATION) is None
    assert plan_move(feasibility, MoveCause.EVACUATION, None).pod.node == "a21"


def test_evacuation_evicts_no_ready_member_when_unready_member_cannot_move():
    feasibility = build_evacuation("a11", "a21", "b11", kind="StatefulSet")
    pods = feasibility.workload.pods
    pods[1] = replace(pods[1], ready=False, volume_claims=("data",))
    requirement = {"key": ZONE_LABEL, "operator": "In", "values": ["a"]}
    feasibility.volumes = {"data": [msgspec.convert({"matchExpressions": [requirement]}, NodeSelectorTerm)]}
    assert "can attach its volumes" in get_skip_reason(feasibility, MoveCause.EVACUATION)


@pytest.mark.parametrize(("kind", "is_skipped"), [("Deployment", False), ("StatefulSet", True)])
def test_evacuation_skips_only_stateful_set_when_node_is_not_ready(kind, is_skipped):
    lost_node = build_taint("podwright.dev/evacuate") | {"status": {"conditions": []}}
    workload, nodes = build_workload_on_nodes("a11", "b11", kind=kind), build_node_index(*NODE_NAMES, a11=lost_node)
    feasibility = build_feasibility(workload, nodes, evacuate_taints=EVACUATE_TAINTS)
    skip_reason = find_temporary_skip_reason(feasibility, MoveCause.EVACUATION)
    assert "could not terminate" in skip_reason if is_skipped else skip_reason is None


@pytest.mark.parametrize("fields", [{"annotations": {"podwright.dev/spread": "off"}}, build_rack_preference("b1")])
def test_evacuation_has_no_targets_when_pod_opts_out_or_prefers_one_domain(fields):
    assert plan_move(build_evacuation("a11", "b11", "b21", **fields), MoveCause.EVACUATION, None).targets == {}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        (build_affinity("podAntiAffinity", ZONE_LABEL, app="web"), "required pod anti-affinity"),
        (build_hard_constraint(ZONE_LABEL), "DoNotSchedule constraint"),
    ],
)
def test_evacuation_is_skipped_when_hard_rule_leaves_no_node(fields, expected):
    assert expected in get_skip_reason(build_evacuation("a11", "b11", "c11", **fields), MoveCause.EVACUATION)


def test_evacuation_satisfies_hard_constraint_that_honours_taints():
    feasibility = build_evacuation("a11", "b11", "c11", **build_hard_constraint(ZONE_LABEL, nodeTaintsPolicy="Honor"))
    assert plan_move(feasibility, MoveCause.EVACUATION, None).pod.node == "a11"


@pytest.mark.parametrize(
    ("node_name", "expected"),
    [("c11", None), ("a21", "is in no better domain"), ("c21", "is cordoned, tainted or not ready")],
)
def test_find_misplacement_names_cause(node_name, expected):
    nodes = build_node_index(*NODE_NAMES, c21={"spec": {"unschedulable": True}})
    feasibility = build_feasibility(build_workload_on_nodes("a11", "a21", "b11"), nodes)
    assert find_misplacement(feasibility, plan_move(feasibility, MoveCause.SKEW, None), node_name) == expected


def test_find_misplacement_names_hard_rule_that_removal_of_old_pod_would_violate():
    nodes = build_node_index("a11", "a21", "a31", "b11", "b21")
    workload = build_workload_on_nodes("a11", "a21", "a31", "b11", **build_hard_constraint(HOSTNAME_LABEL))
    feasibility = build_feasibility(workload, nodes)
    move = plan_move(feasibility, MoveCause.SKEW, None)
    assert find_misplacement(feasibility, move, "b21") is None
    assert "DoNotSchedule" in find_misplacement(feasibility, move, "b11")


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"nodeSelector": {"kubernetes.io/os": "linux"}}, None),
        ({"topologySpreadConstraints": [{"topologyKey": ZONE_LABEL, "maxSkew": 1}]}, None),
        (build_affinity("podAntiAffinity", HOSTNAME_LABEL, app="web"), None),
        ({"volumes": [{"name": "a", "persistentVolumeClaim": {"claimName": "a"}}]}, "volume claims"),
        ({"volumes": [{"name": "a", "ephemeral": {}}]}, "volume claims"),
        ({"resourceClaims": [{"name": "gpu"}]}, "resource claims"),
        ({"initContainers": [build_container(ports=[{"hostPort": 80}], restartPolicy="Always")]}, "host ports"),
        ({"schedulerName": "volcano"}, "scheduler"),
        (build_rack_preference("a1", "b1"), "preferred node affinity"),
        (build_rack_preference("a1", "b1", "c1"), None),
        ({"affinity": {"podAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [{}]}}}, "pod affinity"),
        ({"annotations": {"karpenter.sh/do-not-disrupt": "true"}}, "do-not-disrupt"),
        ({"annotations": {"karpenter.sh/do-not-disrupt": "30m"}}, "do-not-disrupt"),
        ({"annotations": {"karpenter.sh/do-not-disrupt": "false"}}, None),
        ({"annotations": {"descheduler.alpha.kubernetes.io/prefer-no-eviction": "true"}}, "prefer-no-eviction"),
        ({"annotations": {"podwright.dev/spread": "off"}}, "podwright.dev/spread"),
        ({"annotations": {"controller.kubernetes.io/pod-deletion-cost": "1"}}, "another client"),
        ({"kind": "ReplicaSet"}, "only the pods of Deployments"),
        ({"kind": "StatefulSet"}, "upkeep.evictFirst"),
    ],
    ids=str,
)
def test_find_permanent_skip_reason_names_blocking_field(fields, expected):
    feasibility = build_feasibility(build_workload_on_nodes("a11", "a21", **fields), NODES)
    skip_reason = find_permanent_skip_reason(feasibility, MoveCause.SKEW)
    assert expected in skip_reason if expected else skip_reason is None


def test_find_permanent_skip_reason_names_argo_rollout():
    workload = build_workload_on_nodes("a11", "a21")
    workload.ref = workload.ref._replace(kind="Rollout.argoproj.io")
    assert "Rollout" in find_permanent_skip_reason(build_feasibility(workload, NODES), MoveCause.SKEW)


def test_find_temporary_skip_reason_names_state_of_deployment():
    workload = build_workload_on_nodes("a11", "a21")

    def find_reason(**fields):
        return find_temporary_skip_reason(build_feasibility(replace(workload, **fields), NODES), MoveCause.SKEW)

    assert find_reason() is None
    assert "rollout" in find_reason(replica_sets=workload.replica_sets * 2)
    assert "paused" in find_reason(record=replace(workload.record, paused=True))
    assert "ready" in find_reason(pods=[workload.pods[0], replace(workload.pods[1], ready=False)])
    assert "terminating" in find_reason(terminating_pods=workload.pods[:1])
    assert find_reason(terminating_pods=[replace(workload.pods[0], node="lost")]) is None


def test_find_temporary_skip_reason_reports_stateful_set_with_pending_update():
    workload = build_workload_on_nodes("a11", "a21", kind="StatefulSet")
    assert find_temporary_skip_reason(build_feasibility(workload, NODES), MoveCause.SKEW) is None
    workload.record = replace(workload.record, update_revision="next")
    assert "rollout" in find_temporary_skip_reason(build_feasibility(workload, NODES), MoveCause.SKEW)


@pytest.mark.parametrize(("claims", "is_movable"), [(("data-0", "data-1"), True), (("data", "data"), False)])
def test_find_permanent_skip_reason_forbids_eviction_when_pods_share_volume_claim(claims, is_movable):
    workload = build_workload_on_nodes("a11", "a11", kind="StatefulSet")
    workload.pods = [replace(pod, volume_claims=(claim,)) for pod, claim in zip(workload.pods, claims, strict=True)]
    skip_reason = find_permanent_skip_reason(build_feasibility(workload, NODES, evict_first=True), MoveCause.SKEW)
    assert skip_reason is None if is_movable else "share a volume claim" in skip_reason


@pytest.mark.parametrize(("replica_count", "is_skipped"), [(100, False), (101, True)])
def test_evict_first_skips_skew_when_successor_would_get_no_target_domain(replica_count, is_skipped):
    workload = build_workload_on_nodes(*["a11"] * replica_count, kind="StatefulSet")
    feasibility = build_feasibility(workload, NODES, evict_first=True)
    assert bool(find_permanent_skip_reason(feasibility, MoveCause.SKEW)) == is_skipped
    assert find_permanent_skip_reason(feasibility, MoveCause.EVACUATION) is None
