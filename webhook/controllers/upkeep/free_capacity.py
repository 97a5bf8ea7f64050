"""Keeps the free capacity of every node current from pod and node events."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable

from webhook.api.node import Node
from webhook.placement.capacity import NodeCapacity
from webhook.placement.moves import Move
from webhook.placement.node_index import NodeIndex
from webhook.placement.records import PodRecord, SharedPodTemplate


class FreeCapacityTracker:
    """An event only marks its node, so requests are summed only when a move is planned."""

    def __init__(self, nodes: NodeIndex, pods: Iterable[PodRecord]) -> None:
        self._nodes, self._capacity = nodes, NodeCapacity()
        self._templates_by_node: defaultdict[str, Counter[SharedPodTemplate]] = defaultdict(Counter)
        self._dirty_nodes = {node.metadata.name for node in nodes.iter_nodes(nodes.all_nodes)}
        for pod in pods:
            self._count_pod(pod, 1)

    def handle_pod_event(self, old: PodRecord | None, new: PodRecord | None) -> None:
        if old:
            self._count_pod(old, -1)
        if new:
            self._count_pod(new, 1)

    def handle_node_event(self, _old: Node | None, new: Node | None) -> None:
        if new:
            self._dirty_nodes.add(new.metadata.name)

    async def get_capacity(self, evictions: Collection[Move] = ()) -> NodeCapacity:
        """Return the free capacity, less that for the successor of each of `evictions`, which may not exist yet."""
        while self._dirty_nodes:
            name = self._dirty_nodes.pop()
            self._capacity.update_node(self._nodes, name, self._templates_by_node.get(name, Counter()))
            await asyncio.sleep(0)  # The first call visits every node, and must not delay reviews.
        capacity = self._capacity.clone() if evictions else self._capacity
        for eviction in evictions:
            capacity.schedule_pod(eviction.pod, eviction.nodes)
        return capacity

    def _count_pod(self, pod: PodRecord, delta: int) -> None:
        # The scheduler reserves a preempting pod's requests on its nominated node.
        if not (name := pod.pending.nominated_node if pod.pending else pod.node):
            return
        templates = self._templates_by_node[name]
        templates[pod.template] += delta
        if not templates[pod.template]:
            del templates[pod.template]
        if not templates:
            del self._templates_by_node[name]
        if self._nodes.get(name):
            self._dirty_nodes.add(name)
