import random

import pytest
from msgspec.structs import replace

from tests.support.placement import (
    build_affinity,
    build_feasibility,
    build_hard_constraint,
    build_node_index,
    build_workload_on_nodes,
)
from tests.support.scenarios.placement_search import compare_with_search
from webhook.api.selectors import HOSTNAME_LABEL, ZONE_LABEL
from webhook.sandbox.builders import build_container, build_node

NODE_NAMES = ("a11", "a12", "a13", "a14", "b11", "c11")
NODES = build_node_index(*NODE_NAMES)
CART = {"service": "cart"}


def is_skewed(node_names, *other_workloads, nodes=NODES, **fields):
    workload = build_workload_on_nodes(*node_names, **fields)
    return build_feasibility(workload, nodes, other_workloads=other_workloads).is_skewed


def build_node_size(**allocatable):
    status = build_node("any")["status"]
    return {"status": status | {"allocatable": status["allocatable"] | allocatable}}


@pytest.mark.parametrize(
    "fields", [build_affinity("podAntiAffinity", HOSTNAME_LABEL, app="web"), build_hard_constraint(HOSTNAME_LABEL)]
)
def test_workload_is_not_skewed_when_hard_hostname_rule_leaves_no_other_placement(fields):
    assert is_skewed(NODE_NAMES)
    assert not is_skewed(NODE_NAMES, **fields)
    assert is_skewed(NODE_NAMES, nodes=build_node_index(*NODE_NAMES, "b12"), **fields)


def test_workload_is_not_skewed_when_only_its_zone_has_extended_resource():
    gpu_pod = {"containers": [build_container(requests={"example.com/gpu": "1"})]}
    gpu_node = build_node_size(**{"example.com/gpu": "1"})
    assert not is_skewed(["a11", "a12"], nodes=build_node_index(*NODE_NAMES, a11=gpu_node, a12=gpu_node), **gpu_pod)
    assert is_skewed(
        ["a11", "a12"], nodes=build_node_index(*NODE_NAMES, a11=gpu_node, a12=gpu_node, b11=gpu_node), **gpu_pod
    )


def test_workload_is_not_skewed_when_own_replicas_fill_other_zones():
    assert not is_skewed(NODE_NAMES, containers=[build_container(requests={"cpu": "5"})])
    assert is_skewed(NODE_NAMES, containers=[build_container(requests={"cpu": "4"})])
    assert not is_skewed(NODE_NAMES, containers=[build_container(ports=[{"hostPort": 80}])])


def test_required_pod_affinity_restricts_usable_domains():
    fields = build_affinity("podAffinity", ZONE_LABEL, app="db")
    assert not is_skewed(["a11", "a12"], build_workload_on_nodes("a13", name="db"), **fields)
    assert is_skewed(["a11", "a12"], build_workload_on_nodes("a13", "b11", name="db"), **fields)
    assert not is_skewed(["a11", "a12"], **build_affinity("podAffinity", ZONE_LABEL, app="web"))


def test_hard_constraint_counts_pods_of_other_workloads():
    fields = {"labels": CART, **build_hard_constraint(ZONE_LABEL, CART)}
    pinned = build_workload_on_nodes(*["c11"] * 3, name="pinned", nodeSelector={ZONE_LABEL: "c"}, **fields)
    node_names = ["a11"] * 3 + ["b11"] * 3
    assert is_skewed(node_names, **fields)
    assert not is_skewed(node_names, pinned, **fields)


@pytest.mark.parametrize(
    ("other_nodes", "fields"),
    [
        (["b11", "c11"], build_affinity("podAntiAffinity", ZONE_LABEL, app="web")),
        (["a11", "a12"], build_affinity("podAffinity", HOSTNAME_LABEL, app="web")),
        (["b11", "b11", "c11", "c11"], {"labels": CART, **build_hard_constraint(ZONE_LABEL, CART)}),
    ],
    ids=["anti-affinity", "affinity", "constraint"],
)
def test_hard_rule_of_another_workload_forbids_move(other_nodes, fields):
    assert is_skewed(["a11", "a12"], build_workload_on_nodes(*other_nodes, name="other"), labels=CART)
    assert not is_skewed(["a11", "a12"], build_workload_on_nodes(*other_nodes, name="other", **fields), labels=CART)


def test_hard_constraint_that_is_violated_already_allows_improving_move():
    assert is_skewed(["a11"] * 6, **build_hard_constraint(ZONE_LABEL))


def test_hard_constraint_with_min_domains_forbids_move_above_max_skew():
    node_names = ["a11"] * 4 + ["b11", "c11"]
    assert is_skewed(node_names, **build_hard_constraint(ZONE_LABEL))
    assert not is_skewed(node_names, **build_hard_constraint(ZONE_LABEL, minDomains=4))


def test_skewed_gives_no_false_alarm_against_exhaustive_search():
    outcomes = compare_with_search(random.Random(1), case_count=500)
    assert outcomes["false alarm"] == 0
    assert min(outcomes["both skewed"], outcomes["neither skewed, although uneven"]) > 50
    assert outcomes["missed"] < outcomes["both skewed"] / 10


def test_required_pod_affinity_counts_only_pods_that_match_every_term():
    terms = [{"topologyKey": ZONE_LABEL, "labelSelector": {"matchLabels": labels}} for labels in ({"app": "db"}, CART)]
    affinity = {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}}
    both = {"name": "db", "labels": CART}
    cart = build_workload_on_nodes("b11", name="cart", labels=CART)
    database = build_workload_on_nodes("b11", name="db")
    database.pods = [replace(database.pods[0], name="db-other")]
    assert is_skewed(["a11", "a12"], build_workload_on_nodes("a13", "b11", **both), affinity=affinity)
    assert not is_skewed(["a11", "a12"], build_workload_on_nodes("a13", **both), cart, database, affinity=affinity)


def test_required_pod_affinity_is_not_satisfied_by_moved_pod_itself():
    workload = build_workload_on_nodes("a11", "b11", "b11", **build_affinity("podAffinity", ZONE_LABEL, app="web"))
    destinations = build_feasibility(workload, NODES).get_destinations(workload.pods[0], surge=False)
    assert destinations == NODES.get_nodes_by_name(["b11"])


def test_hard_constraint_with_empty_selector_counts_pods_by_match_label_keys():
    assert is_skewed(NODE_NAMES, **build_hard_constraint(HOSTNAME_LABEL, labelSelector={}))
    assert not is_skewed(NODE_NAMES, **build_hard_constraint(HOSTNAME_LABEL, labelSelector={}, matchLabelKeys=["app"]))


@pytest.mark.parametrize(
    "fields", [build_hard_constraint(ZONE_LABEL, CART), build_affinity("podAffinity", ZONE_LABEL, **CART)]
)
def test_workloads_that_share_hard_rule_give_one_filter(fields):
    others = [build_workload_on_nodes("b11", name=f"other{index}", labels=CART, **fields) for index in range(20)]
    feasibility = build_feasibility(build_workload_on_nodes("a11", "a12", labels=CART), NODES, other_workloads=others)
    assert len(feasibility.filters) == 1


def test_anti_affinity_that_workloads_share_excludes_domains_of_each():
    fields = build_affinity("podAntiAffinity", ZONE_LABEL, app="web")
    in_b, in_c = (build_workload_on_nodes(node, name=f"on-{node}", **fields) for node in ("b11", "c11"))
    assert is_skewed(["a11", "a12"], in_b)
    assert not is_skewed(["a11", "a12"], in_b, in_c)
