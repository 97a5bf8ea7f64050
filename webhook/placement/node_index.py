"""An inverted index of nodes, which evaluates selectors and tolerations with bitwise operations.

Each node has a bit index, and each label value and taint maps to the bitset of its nodes. For example, if nodes 0 and 1
are in zone a (0b011) and nodes 1 and 2 have a taint (0b110), the feasible nodes of a pod that selects zone a and has no
toleration are 0b011 & ~0b110 = 0b001, which is node 0.
"""

import heapq
from collections.abc import Container, Iterable, Iterator, Mapping
from functools import cached_property
from typing import TypeVar

from webhook.api.meta import Labels
from webhook.api.node import Node
from webhook.api.pod import NodeSelectorRequirement, NodeSelectorTerm, PodSpec, Toleration
from webhook.api.selectors import satisfies_requirement
from webhook.placement.resource_index import NodeSet, ResourceIndex, iter_node_indexes

# One domain for each topology key, widest first. None means that the node does not have the label.
DomainPath = tuple[str | None, ...]

_KeyT = TypeVar("_KeyT")
_MAX_CACHE_SIZE = 256


class _ValueIndex:
    """The nodes that have one label key or taint key, in total and by value."""

    __slots__ = ("all_nodes", "by_value")

    def __init__(self) -> None:
        self.all_nodes: NodeSet = 0
        self.by_value: dict[str, NodeSet] = {}

    def toggle_node(self, value: str, node_bit: NodeSet) -> None:
        self.all_nodes ^= node_bit
        if value_nodes := self.by_value.pop(value, 0) ^ node_bit:
            self.by_value[value] = value_nodes

    def select_by_values(self, values: Iterable[str]) -> NodeSet:
        matching_nodes = 0
        for value in values:
            matching_nodes |= self.by_value.get(value, 0)
        return matching_nodes

    def select_tolerated(self, toleration: Toleration) -> NodeSet:
        if toleration.operator in ("Gt", "Lt"):
            return self.select_by_values(filter(toleration.matches_value, self.by_value))
        return self.all_nodes if toleration.operator == "Exists" else self.select_by_values([toleration.value])


_EMPTY_VALUE_INDEX = _ValueIndex()


class NodeIndex:
    """A cluster's nodes, indexed by name, label, taint and allocatable. Queries return a `NodeSet`."""

    def __init__(self) -> None:
        self.all_nodes: NodeSet = 0
        # The nodes that are Ready and not cordoned.
        self.schedulable: NodeSet = 0
        # The nodes that report no allocatable resources, as in a manifest without a status.
        self.unknown_size: NodeSet = 0
        self._nodes: dict[int, Node] = {}
        self._index_by_name: dict[str, int] = {}
        self._free_indexes: list[int] = []
        self._labels: dict[str, _ValueIndex] = {}
        self._taints: dict[tuple[str, str], _ValueIndex] = {}
        self._allocatable = ResourceIndex()
        self._domain_cache: dict[tuple[tuple[str, ...], NodeSet], frozenset[tuple[str, ...]]] = {}

    def __len__(self) -> int:
        return len(self._nodes)

    def get(self, name: str) -> Node | None:
        return self._nodes[self._index_by_name[name]] if name in self._index_by_name else None

    def find_index(self, name: str) -> int | None:
        return self._index_by_name.get(name)

    def get_domain_path(self, node_name: str, topology_keys: Iterable[str]) -> DomainPath:
        """Return the node's label value for each of `topology_keys`; None where the label or the node is missing."""
        node = self.get(node_name)
        return tuple(node.metadata.labels.get(key) if node else None for key in topology_keys)

    def iter_nodes(self, nodes: NodeSet) -> Iterator[Node]:
        return (self._nodes[index] for index in iter_node_indexes(nodes))

    def put(self, node: Node) -> None:
        """Add `node`, or replace the node with the same name. The index of a removed node is reused."""
        name = node.metadata.name
        old_node = self.get(name)
        if old_node is None:
            self._index_by_name[name] = heapq.heappop(self._free_indexes) if self._free_indexes else len(self._nodes)
        index = self._index_by_name[name]
        self._nodes[index] = node
        if old_node is not None:
            self._toggle_node(old_node, index)
        self._toggle_node(node, index)

    def remove(self, name: str) -> None:
        if name in self._index_by_name:
            index = self._index_by_name.pop(name)
            self._toggle_node(self._nodes.pop(index), index)
            heapq.heappush(self._free_indexes, index)

    def get_nodes_by_name(self, names: Iterable[str]) -> NodeSet:
        return sum(1 << self._index_by_name[name] for name in set(names) if name in self._index_by_name)

    def get_nodes_with_label(self, key: str) -> NodeSet:
        return self._labels.get(key, _EMPTY_VALUE_INDEX).all_nodes

    def get_nodes_in_domains(self, topology_key: str, domains: Iterable[str]) -> NodeSet:
        return self._labels.get(topology_key, _EMPTY_VALUE_INDEX).select_by_values(domains)

    def has_any_label(self, keys: Iterable[str]) -> bool:
        return not self._labels.keys().isdisjoint(keys)

    @cached_property
    def common_labels(self) -> frozenset[str]:
        """The label keys that every node has."""
        return frozenset(key for key, value_index in self._labels.items() if value_index.all_nodes == self.all_nodes)

    def get_nodes_matching_labels(self, labels: Labels) -> NodeSet:
        matching_nodes = self.all_nodes
        for key, value in labels.items():
            matching_nodes &= self._labels.get(key, _EMPTY_VALUE_INDEX).by_value.get(value, 0)
        return matching_nodes

    def get_nodes_selected_by(self, spec: PodSpec) -> NodeSet:
        """Return the nodes that match the nodeName, node selector and required node affinity of `spec`."""
        matching_nodes = self.get_nodes_matching_labels(spec.node_selector) if spec.node_selector else self.all_nodes
        if spec.node_name:
            matching_nodes &= self.get_nodes_by_name([spec.node_name])
        return matching_nodes & self.get_nodes_matching_terms(spec.get_required_node_terms())

    def get_nodes_matching_terms(self, terms: list[NodeSelectorTerm] | None) -> NodeSet:
        """Return the nodes that match at least one of `terms`, or all nodes if `terms` is None."""
        if terms is None:
            return self.all_nodes
        matching_nodes = 0
        for term in terms:
            matching_nodes |= self._match_term(term)
        return matching_nodes

    def get_domains(self, topology_keys: tuple[str, ...], nodes: NodeSet) -> frozenset[tuple[str, ...]]:
        """Return the distinct domain paths of `nodes`, skipping nodes that do not have all `topology_keys`.

        This iterates over `nodes`. Most workloads pass the same arguments, so results are cached until a node changes.
        """
        if (topology_keys, nodes) not in self._domain_cache:
            if len(self._domain_cache) >= _MAX_CACHE_SIZE:
                self._domain_cache.clear()
            node_labels = (node.metadata.labels for node in self.iter_nodes(nodes))
            self._domain_cache[topology_keys, nodes] = frozenset(
                tuple(labels[key] for key in topology_keys)
                for labels in node_labels
                if all(key in labels for key in topology_keys)
            )
        return self._domain_cache[topology_keys, nodes]

    def count_domains(self, topology_key: str) -> int:
        return len(self._labels.get(topology_key, _EMPTY_VALUE_INDEX).by_value)

    def get_untolerated_nodes(self, tolerations: tuple[Toleration, ...], keys: Container[str] | None = None) -> NodeSet:
        """Return the nodes with a taint that `tolerations` do not tolerate.

        The taints that count are those with one of `keys`, or by default those with effect NoSchedule or NoExecute.
        """
        untolerated_nodes = 0
        for (key, effect), value_index in self._taints.items():
            if effect == "PreferNoSchedule" if keys is None else key not in keys:
                continue
            tainted_nodes = value_index.all_nodes
            for toleration in tolerations:
                if toleration.matches_key_and_effect(key, effect):
                    tainted_nodes &= ~value_index.select_tolerated(toleration)
            untolerated_nodes |= tainted_nodes
        return untolerated_nodes

    def get_feasible_nodes(self, spec: PodSpec) -> NodeSet:
        """Return the nodes that `spec` selects and whose taints it tolerates. Capacity is not considered."""
        return self.get_nodes_selected_by(spec) & ~self.get_untolerated_nodes(spec.tolerations)

    def get_nodes_fitting(self, requests: Mapping[str, int]) -> NodeSet:
        """Return the nodes whose allocatable covers `requests`."""
        return self._allocatable.get_nodes_fitting(requests, self.all_nodes)

    def _match_term(self, term: NodeSelectorTerm) -> NodeSet:
        matching_nodes = 0 if term.is_empty() else self.all_nodes
        for requirement in term.match_expressions:
            matching_nodes &= self._match_requirement(requirement)
        for requirement in term.match_fields:
            named_nodes = self.get_nodes_by_name(requirement.values)
            matching_nodes &= named_nodes if requirement.operator == "In" else ~named_nodes
        return matching_nodes

    def _match_requirement(self, requirement: NodeSelectorRequirement) -> NodeSet:
        value_index = self._labels.get(requirement.key, _EMPTY_VALUE_INDEX)
        match requirement.operator:
            case "In":
                return value_index.select_by_values(requirement.values)
            case "NotIn":
                return ~value_index.select_by_values(requirement.values)
            case "Exists":
                return value_index.all_nodes
            case "DoesNotExist":
                return ~value_index.all_nodes
        return value_index.select_by_values(
            value
            for value in value_index.by_value
            if satisfies_requirement(value, requirement.operator, requirement.values)
        )

    def _toggle_node(self, node: Node, index: int) -> None:
        """Flip bit `index` in every set that `node` belongs to. The first call adds the node, the second removes it."""
        node_bit = 1 << index
        self.all_nodes ^= node_bit
        if node.is_ready() and not node.spec.unschedulable:
            self.schedulable ^= node_bit
        self._domain_cache.clear()
        vars(self).pop("common_labels", None)
        _toggle_value_indexes(self._labels, node.metadata.labels, node_bit)
        _toggle_value_indexes(self._taints, node.get_taints(), node_bit)
        if not node.status.allocatable:
            self.unknown_size ^= node_bit
        for resource, amount in node.parse_allocatable().items():
            self._allocatable.toggle_amount(node_bit, resource, amount)


def _toggle_value_indexes(
    value_indexes: dict[_KeyT, _ValueIndex], values: Mapping[_KeyT, str], node_bit: NodeSet
) -> None:
    for key, value in values.items():
        value_index = value_indexes.get(key) or value_indexes.setdefault(key, _ValueIndex())
        value_index.toggle_node(value, node_bit)
        if not value_index.all_nodes:
            del value_indexes[key]
