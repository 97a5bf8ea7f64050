import itertools
import random
from collections import Counter

import pytest
from msgspec.structs import replace

from tests.support.admission import transform_for_cache
from tests.support.placement import build_feasibility, build_node_index, build_workload_on_nodes
from webhook.api.annotations import (
    DELETION_COST_ANNOTATION,
    EVACUATION_DELETION_COST,
    HAND_OVER_DELETION_COST,
    MANAGED_COST_ANNOTATION,
    SPREAD_ANNOTATION,
)
from webhook.api.selectors import ZONE_LABEL
from webhook.placement.deletion_costs import compute_deletion_costs, plan_cost_updates
from webhook.placement.workloads import Workload
from webhook.sandbox.builders import RACK_LABEL, build_pod

NODE_NAMES = [
    f"{zone}{rack}{host}"
    for zone, racks in (("a", 3), ("b", 2), ("c", 1))
    for rack in range(racks)
    for host in range(3)
]
NODES = build_node_index(*NODE_NAMES)
EVACUATE_TAINT = "podwright.dev/evacuate"
EVACUATING_NODES = build_node_index(
    *NODE_NAMES, c00={"spec": {"taints": [{"key": EVACUATE_TAINT, "effect": "NoSchedule"}]}}
)


def with_deletion_costs(workload):
    costs = compute_deletion_costs(workload, [ZONE_LABEL, RACK_LABEL], NODES)
    return replace(workload, pods=[replace(pod, deletion_cost=costs[pod.name]) for pod in workload.pods])


def compute_imbalance(pods):
    """Return the sums of squared replica counts by zone and by rack. Lower is more even."""
    return tuple(sum(count**2 for count in Counter(pod.node[:depth] for pod in pods).values()) for depth in (1, 2))


def test_deletion_costs_leave_optimal_spread_for_any_scale_down_tie_order_and_earlier_pod_loss():
    rng = random.Random(1)
    for _ in range(60):
        workload = with_deletion_costs(build_workload_on_nodes(*rng.choices(NODE_NAMES, k=11)))
        workload.pods = rng.sample(workload.pods, 8)
        pods = sorted(with_deletion_costs(workload).pods, key=lambda pod: (-pod.deletion_cost, rng.random()))
        assert pods[-1].deletion_cost > 0
        for replica_count in range(1, len(pods)):
            assert compute_imbalance(pods[:replica_count]) == min(
                map(compute_imbalance, itertools.combinations(pods, replica_count))
            )


def test_deletion_costs_are_idempotent_and_few_change_when_pod_is_deleted():
    rng = random.Random(2)
    node_names = [f"{zone}{number:03}" for zone in "abc" for number in range(200)]
    nodes, workload = build_node_index(*node_names), build_workload_on_nodes(*rng.choices(node_names, k=900))
    costs = compute_deletion_costs(workload, [ZONE_LABEL], nodes)
    workload.pods = [replace(pod, deletion_cost=costs[pod.name]) for pod in workload.pods]
    assert compute_deletion_costs(workload, [ZONE_LABEL], nodes) == costs
    workload.pods.remove(max(workload.pods, key=lambda pod: pod.deletion_cost))
    new_costs = compute_deletion_costs(workload, [ZONE_LABEL], nodes)
    assert 0 < sum(costs[name] != cost for name, cost in new_costs.items()) < 15


def test_deletion_cost_is_lowest_for_old_revision_pod_in_zone_of_new_pod():
    for new_pod_node in ("a10", "b00", "c01"):
        old_revision = build_workload_on_nodes("a00", "b00", "c00")
        new_revision = build_workload_on_nodes(new_pod_node, labels={"release": "2"})
        pods = [*old_revision.pods, replace(new_revision.pods[0], name="new")]
        replica_sets = new_revision.replica_sets + old_revision.replica_sets
        workload = with_deletion_costs(Workload(old_revision.ref, old_revision.record, replica_sets, pods))
        assert min(workload.pods[:3], key=lambda pod: pod.deletion_cost).node[0] == new_pod_node[0]


def plan_costs(workload, nodes=NODES, max_skews=None):
    """Return the planned cost by pod name, in the order of the updates."""
    feasibility = build_feasibility(workload, nodes, max_skews, evacuate_taints=frozenset([EVACUATE_TAINT]))
    return {update.pod.name: update.cost for update in plan_cost_updates(feasibility)}


def apply_costs(workload, costs):
    pods = [replace(pod, deletion_cost=costs.get(pod.name, pod.deletion_cost)) for pod in workload.pods]
    return replace(workload, pods=pods)


def with_stored_annotations(workload, *annotation_values):
    """Give the first pods the records of stored (cost, Podwright's copy) annotations. None omits an annotation."""
    pods = list(workload.pods)
    for index, values in enumerate(annotation_values):
        manifest = build_pod("pod", "shop")
        annotations = zip((DELETION_COST_ANNOTATION, MANAGED_COST_ANNOTATION), values, strict=True)
        manifest["metadata"]["annotations"] = {key: value for key, value in annotations if value}
        stored = transform_for_cache(manifest)
        fields = ("deletion_cost", "has_foreign_deletion_cost", "has_stale_cost_copy")
        pods[index] = replace(pods[index], **{name: getattr(stored, name) for name in fields})
    return replace(workload, pods=pods)


@pytest.mark.parametrize(("replica_count", "expected_max"), [(2, 19), (12, 19), (13, 39), (48, 79), (384, 639)])
def test_deletion_costs_are_positive_small_and_never_round(replica_count, expected_max):
    node_names = itertools.islice(itertools.cycle(["a00", "b00", "c00", "a10", "b10", "c01"]), replica_count)
    costs = plan_costs(build_workload_on_nodes(*node_names)).values()
    assert max(costs) == expected_max
    assert all(cost > 0 and cost % 5 for cost in costs)


def test_deletion_costs_of_existing_pods_change_only_when_capacity_changes():
    costs, repatched_counts = {}, []
    for replica_count in (*range(2, 26), 24, 25, 24, *range(23, 1, -1)):
        workload = build_workload_on_nodes(*itertools.islice(itertools.cycle(["a00", "b00", "c00"]), replica_count))
        costs = {pod.name: costs[pod.name] for pod in workload.pods if pod.name in costs}
        updates = plan_costs(apply_costs(workload, costs))
        if updates.keys() & costs.keys():
            repatched_counts.append(replica_count)
        costs |= updates
    assert repatched_counts == [13, 25, 12]


def test_plan_rewrites_costs_of_first_release_lowest_first():
    stored_costs = ["1000000", "999790", "999900", "1000000"]
    workload = with_stored_annotations(
        build_workload_on_nodes("a00", "a00", "a01", "b00"), *zip(stored_costs, stored_costs, strict=True)
    )
    expected = [("web-1", 9), ("web-2", 14), ("web-0", 19), ("web-3", 19)]
    for index in range(len(expected) + 1):  # The plan is stable when it is interrupted after any update.
        assert list(plan_costs(apply_costs(workload, dict(expected[:index]))).items()) == expected[index:]


@pytest.mark.parametrize(
    ("node_names", "annotations"),
    [pytest.param(["a00"], {}, id="one replica"), pytest.param(["a00", "b00"], {SPREAD_ANNOTATION: "off"}, id="off")],
)
def test_plan_removes_costs_when_workload_is_not_ordered(node_names, annotations):
    workload = build_workload_on_nodes(*node_names, annotations=annotations)
    assert plan_costs(with_stored_annotations(workload, ("1000000", "1000000"))) == {"web-0": None}


@pytest.mark.parametrize("desired_replicas", [3, 1])
@pytest.mark.parametrize("stale_copy", [None, "19"])
def test_plan_removes_own_costs_when_user_cost_appears(stale_copy, desired_replicas):
    workload = build_workload_on_nodes("a00", "a01", "c00")
    workload = with_stored_annotations(workload, ("1000", stale_copy), ("14", "14"), ("19", "19"))
    workload.replica_sets = [replace(workload.replica_sets[0], replicas=desired_replicas)]
    expected = {"web-2": None, "web-1": None} | ({"web-0": None} if stale_copy else {})
    assert plan_costs(workload, EVACUATING_NODES) == expected


def test_plan_rewrites_hand_over_cost_unless_hand_over_is_in_progress():
    workload = build_workload_on_nodes("c00", "b00")
    workload = apply_costs(workload, {"web-0": HAND_OVER_DELETION_COST, "web-1": 19})
    assert plan_costs(workload) == {"web-0": 19}
    new_pod = replace(workload.pods[1], name="new", node="a00", deletion_cost=None)
    for in_progress in (replace(workload, standbys=[new_pod]), replace(workload, pods=[*workload.pods, new_pod])):
        assert plan_costs(in_progress) == plan_costs(in_progress, EVACUATING_NODES) == {}


@pytest.mark.parametrize(
    ("node_names", "annotations", "max_skews", "expected_final_cost"),
    [
        pytest.param(["c00", "a00", "b00"], {}, None, 19, id="spread"),
        pytest.param(["c00", "a00"], {}, {}, None, id="no topology key"),
        pytest.param(["c00", "a00"], {SPREAD_ANNOTATION: "off"}, None, None, id="spread off"),
        pytest.param(["c00"], {}, None, None, id="one replica"),
    ],
)
def test_plan_sets_evacuation_cost_until_taint_is_removed(node_names, annotations, max_skews, expected_final_cost):
    workload = build_workload_on_nodes(*node_names, annotations=annotations)
    costs = plan_costs(workload, EVACUATING_NODES, max_skews)
    assert {name: cost for name, cost in costs.items() if cost < 0} == {"web-0": EVACUATION_DELETION_COST}
    assert plan_costs(apply_costs(workload, costs), NODES, max_skews) == {"web-0": expected_final_cost}


def test_plan_is_empty_for_stateful_set():
    assert plan_costs(build_workload_on_nodes("c00", "a00", kind="StatefulSet"), EVACUATING_NODES) == {}
