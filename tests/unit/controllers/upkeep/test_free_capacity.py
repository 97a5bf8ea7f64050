import asyncio

from msgspec.structs import replace

from tests.support.admission import build_snapshot, transform_for_cache
from tests.support.placement import build_node_index, build_workload_on_nodes
from webhook.controllers.upkeep.free_capacity import FreeCapacityTracker
from webhook.placement.movability import MoveCause
from webhook.placement.moves import Move
from webhook.placement.records import PendingStatus
from webhook.sandbox import builders

# A node has 8 CPUs, and so fits two of these pods.
[POD] = build_workload_on_nodes("a11", containers=[builders.build_container(requests={"cpu": "3"})]).pods


def list_fitting_nodes(tracker, nodes, *evictions):
    fitting_nodes = asyncio.run(tracker.get_capacity(evictions)).get_nodes_fitting(POD, nodes.all_nodes)
    return sorted(node.metadata.name for node in nodes.iter_nodes(fitting_nodes))


def test_tracker_counts_pod_until_it_has_terminated():
    nodes = build_node_index("a11", "b11")
    tracker = FreeCapacityTracker(nodes, [POD, POD])
    assert list_fitting_nodes(tracker, nodes) == ["b11"]
    tracker.handle_pod_event(POD, terminating_pod := replace(POD, deleting=True))
    assert list_fitting_nodes(tracker, nodes) == ["b11"]
    tracker.handle_pod_event(terminating_pod, None)
    assert list_fitting_nodes(tracker, nodes) == ["a11", "b11"]


def test_tracker_counts_pending_pod_only_on_its_nominated_node():
    nodes = build_node_index("a11", "b11")
    tracker = FreeCapacityTracker(nodes, [POD, replace(POD, node="b11")])
    pending_pod, nominated_pod = (replace(POD, node="", pending=PendingStatus("1", name, None)) for name in ("", "b11"))
    tracker.handle_pod_event(None, pending_pod)
    assert list_fitting_nodes(tracker, nodes) == ["a11", "b11"]
    tracker.handle_pod_event(pending_pod, nominated_pod)
    assert list_fitting_nodes(tracker, nodes) == ["a11"]
    tracker.handle_pod_event(nominated_pod, POD)
    assert list_fitting_nodes(tracker, nodes) == ["b11"]


def test_tracker_reserves_capacity_for_successor_only_during_its_eviction():
    nodes = build_node_index("a11", "b11")
    tracker = FreeCapacityTracker(nodes, [POD, replace(POD, node="b11")])
    eviction = Move(POD, MoveCause.EVACUATION, False, nodes.get_nodes_by_name(["b11"]), {})
    assert list_fitting_nodes(tracker, nodes, eviction) == ["a11"]
    assert list_fitting_nodes(tracker, nodes) == ["a11", "b11"]


def test_tracker_counts_pods_that_were_observed_before_their_node():
    snapshot = build_snapshot()
    tracker = FreeCapacityTracker(snapshot.nodes, [POD])
    tracker.handle_pod_event(None, POD)
    for cpu, expected_nodes in (("8", []), ("9", ["a11"])):
        snapshot.put_object(node := transform_for_cache(builders.build_node("a11", cpu=cpu)))
        tracker.handle_node_event(None, node)
        assert list_fitting_nodes(tracker, snapshot.nodes) == expected_nodes
