"""Where a workload's pods could run, and whether a better placement exists. The server and the commands share it.

A workload is skewed if its distribution is uneven (see `skew`) and one of its pods could run in a better domain without
violating a hard rule. Six replicas at 4/1/1 are uneven, but not skewed if they have a required hostname anti-affinity
and the zones have four, one and one nodes. Other workloads' requests are ignored here; `moves` considers them.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from msgspec import structs

from webhook.api.pod import Pod, PodSpec
from webhook.placement.node_filters import AffinityFilter, NodeFilter, NodeFilterBuilder
from webhook.placement.node_index import DomainPath, NodeIndex
from webhook.placement.pod_index import PodIndex
from webhook.placement.records import PodRecord
from webhook.placement.resource_index import NodeSet
from webhook.placement.skew import (
    NON_SPREADABLE_KINDS,
    MaxSkewByKey,
    NodeTermsByClaim,
    ReplicaDistribution,
    get_volume_feasible_nodes,
    is_serving,
    resolve_max_skews,
)
from webhook.placement.workloads import Workload


class UpkeepSettings(NamedTuple):
    """The config that applies to one workload."""

    # None for a kind that is not measured, whatever constraints its pods declare.
    max_skews: MaxSkewByKey | None
    evict_first: bool = False
    evacuate_taints: frozenset[str] = frozenset()


@dataclass
class Feasibility:
    """One workload at one moment. Each property is computed on first use; `workload` must have a pod."""

    workload: Workload
    settings: UpkeepSettings
    nodes: NodeIndex
    pod_index: PodIndex
    # Volumes can only excuse a skew, so a caller fetches them only if the workload is skewed without them.
    volumes: NodeTermsByClaim = field(default_factory=dict)
    # A new pod as admission returned it. Defaults and sidecars may have changed since the running pods were created.
    replacement: PodRecord | None = None
    # If set, these are measured in place of the keys of the config and the pods.
    topology_keys: tuple[str, ...] | None = None
    _planned_nodes: dict[str, str] = field(default_factory=dict)

    @cached_property
    def representative(self) -> PodRecord:
        """The pod whose template stands for the workload's next pod."""
        return self.replacement or self.workload.get_representative_pod()

    @cached_property
    def pod(self) -> Pod:
        return self.representative.template.decode_pod()

    @cached_property
    def max_skews(self) -> MaxSkewByKey:
        if self.settings.max_skews is None or self.workload.ref.kind in NON_SPREADABLE_KINDS:
            return {}
        max_skews = resolve_max_skews(self.pod.spec, self.settings.max_skews)
        return max_skews if self.topology_keys is None else {key: max_skews.get(key, 1) for key in self.topology_keys}

    @cached_property
    def serving_pods(self) -> list[PodRecord]:
        return [pod for pod in self.workload.pods if is_serving(pod, self.nodes)]

    @cached_property
    def evacuating_nodes(self) -> NodeSet:
        return self.nodes.get_untolerated_nodes(self.pod.spec.tolerations, self.settings.evacuate_taints)

    @cached_property
    def evacuating_pods(self) -> list[PodRecord]:
        """The pods on a node with an `upkeep.evacuateTaints` taint that they do not tolerate."""
        if not self.evacuating_nodes or self.workload.ref.kind in ("DaemonSet", "Node"):
            return []
        return [pod for pod in self.workload.pods if self.evacuating_nodes & self.nodes.get_nodes_by_name([pod.node])]

    @cached_property
    def selected_nodes(self) -> NodeSet:
        return get_selected_nodes(self.pod.spec, self.evacuating_nodes, self.nodes)

    @cached_property
    def large_enough_nodes(self) -> NodeSet:
        return get_large_enough_nodes(self._requests, self.nodes)

    @cached_property
    def usable_nodes(self) -> NodeSet:
        """The nodes on which one of the pods could run if the node were empty."""
        usable = self.selected_nodes & self.large_enough_nodes
        for node_filter in self.filters:
            if isinstance(node_filter, AffinityFilter):
                usable &= node_filter.occupied_nodes
        return usable & get_volume_feasible_nodes(self.workload.pods, self.volumes, self.nodes)

    @cached_property
    def filters(self) -> list[NodeFilter]:
        templates = {pod.template for pod in (*self.workload.pods, *self.workload.standbys)}
        return NodeFilterBuilder(self.pod, templates, self.nodes, self.pod_index, self._planned_nodes).build_filters()

    @cached_property
    def distribution(self) -> ReplicaDistribution:
        """The serving replicas over the usable domains."""
        return self.compute_distribution(self.usable_nodes)

    @cached_property
    def may_be_skewed(self) -> bool:
        """False if it is not skewed, whatever its volumes and the hard rules are. That holds for most workloads."""
        # Fewer usable nodes cannot make an even distribution uneven.
        return not self.pod.has_spread_opt_out() and self.compute_distribution(self.selected_nodes).is_uneven

    @cached_property
    def is_skewed(self) -> bool:
        return self.may_be_skewed and any(
            nodes & self.get_destinations(pod, surge=False) for pod, nodes in self.iter_rebalancing_candidates()
        )

    def compute_distribution(self, usable_nodes: NodeSet) -> ReplicaDistribution:
        node_names = (pod.node for pod in self.serving_pods)
        return ReplicaDistribution.from_node_names(node_names, self.max_skews, usable_nodes, self.nodes)

    def iter_rebalancing_candidates(self) -> Iterator[tuple[PodRecord, NodeSet]]:
        """Yield each pod whose move could reduce the excess, and the nodes where it would, ignoring hard rules.

        The most populated domain comes first, and within it the pod with the lowest deletion cost.
        """
        distribution = self.distribution
        pods_by_path: defaultdict[DomainPath, list[PodRecord]] = defaultdict(list)
        for pod in sorted(self.serving_pods, key=lambda pod: (pod.deletion_cost or 0, pod.name)):
            pods_by_path[distribution.get_domain_path(pod.node)].append(pod)
        for path in sorted(pods_by_path, key=distribution.get_replica_counts, reverse=True):
            tiers = distribution.rank_destinations(path)
            if nodes := sum(tier.nodes for tier in tiers if tier.excess < distribution.excess):
                yield from ((pod, nodes) for pod in pods_by_path[path])

    def get_destinations(self, pod: PodRecord, *, surge: bool) -> NodeSet:
        """Return the nodes to which `pod` could move. With `surge`, its replacement must fit while it still runs."""
        nodes = self.usable_nodes & ~self._saturated_nodes & get_volume_feasible_nodes([pod], self.volumes, self.nodes)
        for node_filter in self.filters:
            nodes &= node_filter.get_destinations(pod.node, surge=surge)
        return nodes

    def with_moved_pod(self, pod: PodRecord, node_name: str) -> "Feasibility":
        moved = structs.replace(pod, node=node_name, ready=True)
        pods = [moved if other.name == pod.name else other for other in self.workload.pods]
        planned_nodes = self._planned_nodes | {pod.name: node_name}
        return replace(self, workload=structs.replace(self.workload, pods=pods), _planned_nodes=planned_nodes)

    @cached_property
    def _requests(self) -> dict[str, int]:
        return self.representative.template.get_requests()

    @cached_property
    def _saturated_nodes(self) -> NodeSet:
        """The nodes that this workload's own replicas leave without the resources or host ports for one more."""
        names_by_count: defaultdict[int, list[str]] = defaultdict(list)
        for node_name, count in Counter(pod.node for pod in self.workload.pods).items():
            names_by_count[count].append(node_name)
        has_fixed_host_ports = any(pod.host_ports and not pod.host_ports.holder for pod in self.workload.pods)
        saturated, sized_nodes = 0, self.nodes.get_nodes_fitting(self._requests)
        for count, names in names_by_count.items():
            demand = {resource: amount * (count + 1) for resource, amount in self._requests.items()}
            too_small = sized_nodes & ~self.nodes.get_nodes_fitting(demand)
            saturated |= self.nodes.get_nodes_by_name(names) & (-1 if has_fixed_host_ports else too_small)
        return saturated


def get_selected_nodes(spec: PodSpec, evacuating_nodes: NodeSet, nodes: NodeIndex) -> NodeSet:
    """Return the schedulable nodes that the pod's node selector, required node affinity and tolerations allow."""
    return nodes.get_feasible_nodes(spec) & nodes.schedulable & ~evacuating_nodes


def get_large_enough_nodes(requests: dict[str, int], nodes: NodeIndex) -> NodeSet:
    """Return the nodes whose allocatable resources cover one pod's `requests`, or all nodes if there are none."""
    # The pod may use a resource that nodes do not list, such as a DeviceClass's.
    return nodes.get_nodes_fitting(requests) or nodes.all_nodes


def get_preferred_nodes(spec: PodSpec, candidates: NodeSet, nodes: NodeIndex) -> NodeSet:
    """Narrow `candidates` by each preferred node affinity term that one of them satisfies, highest weight first."""
    for term in sorted(spec.get_preferred_node_terms(), key=lambda term: -term.weight):
        candidates = candidates & nodes.get_nodes_matching_terms([term.preference]) or candidates
    return candidates
