"""Compares `NodeCapacity` with a naive loop over the nodes. A size is a (CPUs, GiB of memory) pair."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.admission import build_snapshot, transform_for_cache
from tests.support.placement import build_node_index, build_workload_on_nodes
from webhook.placement.capacity import NodeCapacity
from webhook.sandbox import builders
from webhook.sandbox.builders import build_container

SIZES = st.tuples(st.integers(0, 8), st.integers(0, 8))


def build_pod(cpu, memory, node=""):
    container = builders.build_container(requests={"cpu": str(cpu), "memory": f"{memory}Gi"})
    return transform_for_cache(builders.build_pod("pod", "shop", container, nodeName=node))


def build_nodes(*sizes):
    nodes = (
        builders.build_node(str(index), cpu=str(cpu), memory=f"{memory}Gi") for index, (cpu, memory) in enumerate(sizes)
    )
    return build_snapshot(*nodes).nodes


@given(st.lists(st.tuples(SIZES, SIZES), min_size=1, max_size=6), SIZES)
def test_get_nodes_fitting_returns_nodes_with_enough_free_capacity(sizes_and_usage, requests):
    nodes = build_nodes(*(size for size, _ in sizes_and_usage))
    capacity = NodeCapacity.from_pods(
        nodes, [build_pod(*usage, node=str(index)) for index, (_, usage) in enumerate(sizes_and_usage)]
    )
    expected_names = [
        str(index)
        for index, (size, usage) in enumerate(sizes_and_usage)
        if all(
            max(0, allocatable - used) >= amount
            for allocatable, used, amount in zip(size, usage, requests, strict=True)
        )
    ]
    assert capacity.get_nodes_fitting(build_pod(*requests), nodes.all_nodes) == nodes.get_nodes_by_name(expected_names)


def test_schedule_pod_picks_least_allocated_node_and_modifies_only_clone():
    nodes = build_nodes((4, 4), (4, 4), (4, 4))
    capacity = NodeCapacity.from_pods(nodes, [build_pod(1, 1, "0"), build_pod(2, 2, "2")])
    clone = capacity.clone()
    assert clone.schedule_pod(build_pod(2, 2), nodes.all_nodes)
    assert clone.get_nodes_fitting(build_pod(3, 3), nodes.all_nodes) == nodes.get_nodes_by_name(["0"])
    assert capacity.get_nodes_fitting(build_pod(3, 3), nodes.all_nodes) == nodes.get_nodes_by_name(["0", "1"])
    assert not clone.schedule_pod(build_pod(3, 3), nodes.get_nodes_by_name(["1", "2"]))


def test_schedule_pod_balances_cpu_and_memory():
    nodes = build_nodes((8, 8), (8, 8))
    capacity = NodeCapacity.from_pods(nodes, [build_pod(4, 0, "0"), build_pod(1, 4, "1")])
    assert capacity.schedule_pod(build_pod(3, 0), nodes.all_nodes)
    assert capacity.get_nodes_fitting(build_pod(4, 4), nodes.all_nodes) == nodes.all_nodes


def test_schedule_pod_scores_all_nodes_of_large_cluster_round_robin():
    nodes = build_nodes(*[(4, 4)] * 100)
    capacity = NodeCapacity.from_pods(nodes, [])
    assert all(capacity.schedule_pod(build_pod(1, 1), nodes.all_nodes) for _ in range(100))
    assert capacity.get_nodes_fitting(build_pod(2, 2), nodes.all_nodes) == nodes.all_nodes


def test_schedule_pod_fails_when_node_reaches_pod_limit():
    nodes = build_nodes((1, 1))
    capacity = NodeCapacity.from_pods(nodes, [build_pod(0, 0, "0")] * 108)
    assert [capacity.schedule_pod(build_pod(0, 0), nodes.all_nodes) for _ in range(3)] == [True, True, False]


@pytest.mark.parametrize(("minor_version", "expected_node"), [(35, "b11"), (36, "a11")])
def test_schedule_pod_scores_balance_as_server_version_does(minor_version, expected_node):
    def build_pod(node_name, cpu, memory):
        containers = [build_container(requests={"cpu": cpu, "memory": memory})]
        return build_workload_on_nodes(node_name, containers=containers).pods[0]

    # Node a11 has more free capacity on average, and b11 is better balanced.
    nodes, pods = build_node_index("a11", "b11"), [build_pod("a11", "4", "0"), build_pod("b11", "3", "12Gi")]
    capacity = NodeCapacity.from_pods(nodes, pods, minor_version)
    assert capacity.schedule_pod(build_pod("", "1", "4Gi"), nodes.all_nodes) == nodes.get_nodes_by_name([expected_node])
