import pytest
from msgspec.structs import replace

from tests.support.placement import build_feasibility, build_node_index, build_workload_on_nodes
from webhook.api.pod import NodeSelectorRequirement, NodeSelectorTerm
from webhook.api.selectors import HOSTNAME_LABEL, ZONE_LABEL
from webhook.sandbox.builders import RACK_LABEL

NODE_NAMES = ("a11", "a21", "b11", "c11")
MAX_SKEWS = {ZONE_LABEL: 1, HOSTNAME_LABEL: 3}
UNREACHABLE_NODE = {"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}}


def is_skewed(node_names, max_skews=MAX_SKEWS, nodes=None, **spec):
    workload = build_workload_on_nodes(*node_names.split(), **spec)
    return build_feasibility(workload, nodes or build_node_index(*NODE_NAMES), max_skews).is_skewed


@pytest.mark.parametrize(
    ("node_names", "expected"),
    [
        ("a11", False),
        ("a11 b11", False),
        ("a11 a21", True),
        ("a11 b11 c11", False),
        ("a11 a21 b11", True),
        ("a11 a21 b11 b11", False),
        ("a11 a21 a11 b11 c11", True),
    ],
)
def test_distribution_is_skewed_when_domain_exceeds_even_share(node_names, expected):
    assert is_skewed(node_names) == expected


def test_distribution_is_not_skewed_when_difference_is_within_max_skew():
    assert [is_skewed("a11 a21 b11", {ZONE_LABEL: max_skew}) for max_skew in (1, 2)] == [True, False]


@pytest.mark.parametrize(
    "node_override",
    [UNREACHABLE_NODE, {"spec": {"unschedulable": True}}, {"spec": {"taints": [{"key": "a", "effect": "NoSchedule"}]}}],
)
def test_distribution_ignores_unusable_domains(node_override):
    assert not is_skewed("a11 a21 b11", nodes=build_node_index(*NODE_NAMES, c11=node_override))


def test_node_selector_restricts_usable_domains():
    assert not is_skewed("a11 a21 a11", nodeSelector={ZONE_LABEL: "a"})


def test_distribution_ignores_replicas_that_are_not_serving():
    assert not is_skewed("a11 a21 b11", nodes=build_node_index(*NODE_NAMES, a21=UNREACHABLE_NODE))
    workload = build_workload_on_nodes("a11", "a21", "b11")
    workload.pods[0] = replace(workload.pods[0], ready=False)
    assert not build_feasibility(workload, build_node_index(*NODE_NAMES)).is_skewed


def test_declared_constraints_add_to_configured_keys():
    assert is_skewed("a11 a21 b11", topologySpreadConstraints=[{"topologyKey": RACK_LABEL, "maxSkew": 1}])
    assert is_skewed("a11 a11 a11", topologySpreadConstraints=[{"topologyKey": HOSTNAME_LABEL, "maxSkew": 1}])
    assert not is_skewed("a11 a11 b11 c11")
    assert is_skewed("a11 a11 b11 c11", topologySpreadConstraints=[{"topologyKey": RACK_LABEL, "maxSkew": 1}])


def test_declared_max_skew_overrides_configured_one():
    assert not is_skewed("a11 a21 b11", topologySpreadConstraints=[{"topologyKey": ZONE_LABEL, "maxSkew": 2}])


def test_distribution_ignores_hostname_daemon_sets_and_opt_out():
    assert not is_skewed("a11 a11 a11", {HOSTNAME_LABEL: 1})
    assert not is_skewed("a11 a21 b11", kind="DaemonSet")
    assert not is_skewed("a11 a21 b11", annotations={"podwright.dev/spread": "off"})


@pytest.mark.parametrize(
    ("node_names", "unbound_zone", "expected"),
    [
        ("a11 a21 b11", "", False),
        ("a11 a21 b11", "a", True),
        ("a11 a21 b11", "b", False),
        ("a11 a11 a21 b11 c11", "", False),
    ],
)
def test_workload_is_skewed_only_when_volume_of_surplus_pod_allows_another_zone(node_names, unbound_zone, expected):
    workload = build_workload_on_nodes(*node_names.split(), kind="StatefulSet")
    workload.pods = [replace(pod, volume_claims=(pod.node[0],)) for pod in workload.pods]
    feasibility = build_feasibility(workload, build_node_index(*NODE_NAMES))
    feasibility.volumes = {
        zone: [NodeSelectorTerm((NodeSelectorRequirement(ZONE_LABEL, "In", (zone,)),))]
        for zone in "abc"
        if zone != unbound_zone
    }
    assert feasibility.is_skewed == expected
