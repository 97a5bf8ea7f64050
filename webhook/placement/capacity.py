"""The free capacity of each node, and an estimate of the node that the scheduler would choose for a pod."""

from collections import ChainMap, Counter, defaultdict
from collections.abc import Iterable, Mapping, MutableMapping
from dataclasses import dataclass, field
from itertools import chain, islice

from webhook.api.quantity import parse_millis
from webhook.api.resources import ResourceList
from webhook.placement.node_index import NodeIndex
from webhook.placement.records import PodRecord, SharedPodTemplate
from webhook.placement.resource_index import NodeSet, ResourceIndex, iter_node_indexes

_POD_COUNT_REQUEST = {"pods": parse_millis("1")}
# From this minor version, BalancedAllocation scores the change in balance that a pod causes, not the result.
_BALANCE_CHANGE_MINOR_VERSION = 36
# The number of fitting nodes that are scored per pod. The scheduler also stops early, but after at least 100 nodes.
_MAX_SCORED_NODES = 16


def with_pod_count(requests: ResourceList) -> ResourceList:
    """Return `requests` plus one unit of the `pods` resource, which every pod consumes on its node."""
    return requests | _POD_COUNT_REQUEST


def compute_pod_demand(pod: PodRecord) -> ResourceList:
    """Return what `pod` consumes of its node's allocatable: its effective requests and one unit of `pods`."""
    return with_pod_count(pod.template.get_requests())


@dataclass
class NodeCapacity:
    """Each node's allocatable minus the requests of its pods. Nodes are identified by their index in `NodeIndex`."""

    # Of Kubernetes, which determines how nodes are scored.
    minor_version: int = 0
    _allocatable: dict[int, ResourceList] = field(default_factory=dict)
    _free: MutableMapping[int, ResourceList] = field(default_factory=dict)
    _resource_index: ResourceIndex = field(default_factory=ResourceIndex)
    _last_scored_index: int = 0

    @classmethod
    def from_pods(cls, nodes: NodeIndex, pods: Iterable[PodRecord], minor_version: int = 0) -> "NodeCapacity":
        """Compute the free capacity of `nodes`. `pods` must include the pods of all namespaces."""
        templates_by_node: defaultdict[str, Counter[SharedPodTemplate]] = defaultdict(Counter)
        for pod in pods:
            templates_by_node[pod.node][pod.template] += 1
        capacity = cls(minor_version)
        for node in nodes.iter_nodes(nodes.all_nodes):
            capacity.update_node(nodes, node.metadata.name, templates_by_node[node.metadata.name])
        return capacity

    def update_node(self, nodes: NodeIndex, name: str, pod_counts: Mapping[SharedPodTemplate, int]) -> None:
        """Recompute one node's free capacity from the pods on it. A name that is not in `nodes` is ignored."""
        index, node = nodes.find_index(name), nodes.get(name)
        if index is None or node is None:
            return
        requested: ResourceList = {}
        for template, count in pod_counts.items():
            for resource, amount in with_pod_count(template.get_requests()).items():
                requested[resource] = requested.get(resource, 0) + amount * count
        self._allocatable[index] = node.parse_allocatable()
        self._set_free_resources(index, _subtract_requests(self._allocatable[index], requested))

    def clone(self) -> "NodeCapacity":
        """Return a copy-on-write clone, on which pods can be scheduled without modifying this instance."""
        return NodeCapacity(
            self.minor_version, self._allocatable, ChainMap({}, self._free), self._resource_index.copy()
        )

    def get_nodes_fitting(self, pod: PodRecord, candidates: NodeSet) -> NodeSet:
        """Return the `candidates` whose free capacity covers the demand of `pod`."""
        return self._resource_index.get_nodes_fitting(compute_pod_demand(pod), candidates)

    def schedule_pod(self, pod: PodRecord, candidates: NodeSet) -> NodeSet:
        """Subtract the demand of `pod` from the best-scoring node in `candidates`. Return it, or 0 if none fits."""
        demand = compute_pod_demand(pod)
        if not (fitting_nodes := self._resource_index.get_nodes_fitting(demand, candidates)):
            return 0
        # Each search resumes where the previous one stopped, so that nodes are scored round-robin.
        lower_nodes = fitting_nodes & ((1 << self._last_scored_index) - 1)
        search_order = chain(iter_node_indexes(lower_nodes), iter_node_indexes(fitting_nodes ^ lower_nodes))
        scored_indexes = list(islice(search_order, _MAX_SCORED_NODES))
        self._last_scored_index = scored_indexes[-1]
        best_index = max(scored_indexes, key=lambda index: self._score_node(index, demand))
        self._set_free_resources(best_index, _subtract_requests(self._free[best_index], demand))
        return 1 << best_index

    def _score_node(self, index: int, requests: ResourceList) -> float:
        """Return the sum of the scheduler's LeastAllocated and BalancedAllocation scores, without constant terms.

        Without BalancedAllocation, nodes exhaust one resource while much of the other is unused, and the estimated
        number of unschedulable pods is 5% too high.
        """
        allocatable, free = self._allocatable[index], self._free[index]
        resources = [resource for resource in ("cpu", "memory") if allocatable.get(resource)]
        after = [(free[resource] - requests.get(resource, 0)) / allocatable[resource] for resource in resources]
        if self.minor_version < _BALANCE_CHANGE_MINOR_VERSION or not resources:
            return min(after, default=0)  # The mean of the free fractions, minus half of their difference.
        before = [free[resource] / allocatable[resource] for resource in resources]
        return sum(after) / len(after) - (abs(after[0] - after[-1]) - abs(before[0] - before[-1])) / 4

    def _set_free_resources(self, index: int, free: ResourceList) -> None:
        previous_free, self._free[index] = self._free.get(index, {}), free
        for resource in free.keys() | previous_free.keys():
            changed_bits = free.get(resource, 0) ^ previous_free.get(resource, 0)
            self._resource_index.toggle_amount(1 << index, resource, changed_bits)


def _subtract_requests(free: Mapping[str, int], requests: ResourceList) -> ResourceList:
    return {resource: max(0, amount - requests.get(resource, 0)) for resource, amount in free.items()}
