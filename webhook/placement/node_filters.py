"""Evaluates hard rules for a move: to which nodes may one pod go from its source node?

The scheduler checks a rule only for the pod that it places. A move also removes a pod, which can violate a rule too.
With a hostname constraint of maxSkew 1 and one pod on each of three nodes, the scheduler admits a fourth pod on any
node. Once the old pod is gone the counts are 0, 2, 1, which is a skew of 2. So a filter checks both steps.
"""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass
from functools import cached_property

import msgspec

from webhook.api.pod import Pod, PodSpec
from webhook.placement.hard_rules import HardRule, HardRuleKind, parse_hard_rules
from webhook.placement.node_index import NodeIndex
from webhook.placement.pod_index import PodIndex
from webhook.placement.records import PodRecord, SharedPodTemplate
from webhook.placement.resource_index import NodeSet


@dataclass
class NodeFilter(ABC):
    rule: HardRule
    nodes: NodeIndex
    # By domain of the rule's topology key, the pods that the rule counts.
    counts: Counter[str]
    # Whether the moved pod is among `counts`.
    counts_moved_pod: bool
    # Whether the rule belongs to another workload's pods, and selects the moved pod.
    is_foreign: bool

    @abstractmethod
    def get_destinations(self, source_node: str, *, surge: bool) -> NodeSet:
        """Return the nodes that the rule allows. With `surge`, the new pod is scheduled while the old one runs."""

    def get_domain(self, node_name: str) -> str | None:
        return self.nodes.get_domain_path(node_name, (self.rule.topology_key,))[0]

    def get_domain_nodes(self, domains: Iterable[str | None]) -> NodeSet:
        return self.nodes.get_nodes_in_domains(self.rule.topology_key, [name for name in domains if name is not None])

    @cached_property
    def occupied_nodes(self) -> NodeSet:
        return self.get_domain_nodes(self.counts)

    def _count_remaining_pods(self, source_domain: str | None) -> int:
        return 0 if source_domain is None else self.counts[source_domain] - self.counts_moved_pod

    def __str__(self) -> str:
        return f"{'another workload' if self.is_foreign else 'its pod template'}'s {self.rule}"


class AntiAffinityFilter(NodeFilter):
    def get_destinations(self, source_node: str, *, surge: bool) -> NodeSet:
        source_domain = self.get_domain(source_node)
        if surge or self._count_remaining_pods(source_domain):
            return ~self.occupied_nodes
        return ~self.occupied_nodes | self.get_domain_nodes([source_domain])


class AffinityFilter(NodeFilter):
    def get_destinations(self, source_node: str, *, surge: bool) -> NodeSet:
        source_domain = self.get_domain(source_node)
        remaining_count = self._count_remaining_pods(source_domain)
        if self.counts_moved_pod and remaining_count == 1:
            return self.get_domain_nodes([source_domain])  # The pod that stays would lose its only match.
        if not remaining_count and len(self.counts) > 1:
            return self.occupied_nodes & ~self.get_domain_nodes([source_domain])  # The only match is the moved pod.
        return self.occupied_nodes


@dataclass
class DependentPodFilter(NodeFilter):
    """Keeps the last selected pod in a domain that has pods with a required affinity to it."""

    dependent_domains: Set[str]

    def get_destinations(self, source_node: str, *, surge: bool) -> NodeSet:
        source_domain = self.get_domain(source_node)
        if source_domain in self.dependent_domains and not self._count_remaining_pods(source_domain):
            return self.get_domain_nodes([source_domain])
        return self.nodes.all_nodes


@dataclass
class SpreadFilter(NodeFilter):
    """A constraint that is violated already allows the moves that the scheduler admits and that add no skew."""

    # The nodes on which the scheduler counts pods. `counts` has an entry for each of their domains, even if it is 0.
    counted_nodes: NodeSet

    def get_destinations(self, source_node: str, *, surge: bool) -> NodeSet:
        nodes_by_count, domain_totals = dict(self._nodes_by_count), Counter(self._domain_totals)
        admitted = self._get_admitted_nodes(nodes_by_count)
        if not self.counts_moved_pod:
            return admitted
        source_domain = self.get_domain(source_node)
        if source_domain is not None and self.counted_nodes & self.nodes.get_nodes_by_name([source_node]):
            count, source_nodes = self.counts[source_domain], self.get_domain_nodes([source_domain])
            domain_totals += Counter({count: -1, count - 1: 1})
            nodes_by_count[count - 1] = nodes_by_count.get(count - 1, 0) | (nodes_by_count[count] & source_nodes)
            nodes_by_count[count] &= ~source_nodes
            nodes_by_count = {count: nodes_by_count[count] for count in domain_totals}
        if not surge:
            admitted = self._get_admitted_nodes(nodes_by_count)
        allowed_skew = max(self.rule.constraint["maxSkew"], self._compute_skew(self._domain_totals))
        allowed = ~self.counted_nodes if self._compute_skew(domain_totals) <= allowed_skew else 0
        for count, nodes in nodes_by_count.items():
            if self._compute_skew(domain_totals + Counter({count: -1, count + 1: 1})) <= allowed_skew:
                allowed |= nodes
        return admitted & allowed

    def _get_admitted_nodes(self, nodes_by_count: dict[int, NodeSet]) -> NodeSet:
        if self.is_foreign:  # The scheduler applies a constraint only to the pod that has it.
            return self.nodes.all_nodes
        max_count = self._get_min_count(nodes_by_count) + self.rule.constraint["maxSkew"] - self.counts_moved_pod
        return sum(nodes for count, nodes in nodes_by_count.items() if count <= max_count)

    def _compute_skew(self, domain_totals: Counter[int]) -> int:
        return max(domain_totals, default=0) - self._get_min_count(domain_totals)

    def _get_min_count(self, pod_counts: Iterable[int]) -> int:
        return min(pod_counts) if len(self.counts) >= self.rule.constraint.get("minDomains", 1) else 0

    @cached_property
    def _domain_totals(self) -> Counter[int]:
        """By pod count, the number of domains that have it."""
        return Counter(self.counts.values())

    @cached_property
    def _nodes_by_count(self) -> dict[int, NodeSet]:
        nodes_by_count = dict.fromkeys(self._domain_totals, 0)
        for domain, count in self.counts.items():
            nodes_by_count[count] |= self.get_domain_nodes([domain]) & self.counted_nodes
        return nodes_by_count


@dataclass
class NodeFilterBuilder:
    """Builds the filters for moving a replica of one workload."""

    pod: Pod
    # The templates of the workload's pods and standbys.
    own_templates: Set[SharedPodTemplate]
    nodes: NodeIndex
    pod_index: PodIndex
    # By pod name, the nodes to assume for the workload's pods that a plan has moved.
    planned_nodes: dict[str, str]

    def build_filters(self) -> list[NodeFilter]:
        """Return a filter for each rule of the pod, and for each rule in its namespace that selects it."""
        own_rules = parse_hard_rules(self.pod)
        return [*(self._build_own_filter(rule, own_rules) for rule in own_rules), *self._iter_foreign_filters()]

    def _build_own_filter(self, rule: HardRule, own_rules: list[HardRule]) -> NodeFilter:
        # The scheduler counts a pod for a required affinity term only if the pod matches every such term.
        is_affinity = rule.kind is HardRuleKind.AFFINITY
        rules = [other for other in own_rules if other.kind is rule.kind] if is_affinity else [rule]
        metadata = self.pod.metadata
        selects_pod = all(self.pod_index.selects_pod(term, metadata.namespace, metadata.labels) for term in rules)
        if rule.kind is HardRuleKind.SPREAD:
            counted_nodes = self._get_counted_nodes(rule, self.pod.spec)
            return self._build_spread_filter(rule, counted_nodes, selects_pod=selects_pod, is_foreign=False)
        pods = self.pod_index.find_selected_pods(rule)
        if len(rules) > 1:
            templates = set.intersection(
                *({pod.template for pod in self.pod_index.find_selected_pods(term)} for term in rules)
            )
            pods = (pod for pod in pods if pod.template in templates)
        filter_type = AffinityFilter if is_affinity else AntiAffinityFilter
        return filter_type(rule, self.nodes, self._count_pods(rule, pods), selects_pod, is_foreign=False)

    def _iter_foreign_filters(self) -> Iterator[NodeFilter]:
        """Yield one filter for each distinct rule, so that a rule that many workloads share is counted once."""
        rules: dict[tuple[bytes, NodeSet], HardRule] = {}
        holders: defaultdict[tuple[bytes, NodeSet], list[PodRecord]] = defaultdict(list)
        for rule, group in self.pod_index.find_rules_selecting(self.pod.metadata.namespace, self.pod.metadata.labels):
            if group.template not in self.own_templates:
                is_spread = rule.kind is HardRuleKind.SPREAD
                counted_nodes = self._get_counted_nodes(rule, group.template.decode_pod().spec) if is_spread else 0
                key = msgspec.json.encode(rule), counted_nodes
                rules[key] = rule
                holders[key] += group.pods.values()
        for key in sorted(rules):  # The first filter that forbids a move gives the skip reason, which must be stable.
            yield self._build_foreign_filter(rules[key], holders[key], counted_nodes=key[1])

    def _build_foreign_filter(self, rule: HardRule, holders: list[PodRecord], counted_nodes: NodeSet) -> NodeFilter:
        if rule.kind is HardRuleKind.SPREAD:
            return self._build_spread_filter(rule, counted_nodes, selects_pod=True, is_foreign=True)
        holder_counts = self._count_pods(rule, holders)
        if rule.kind is HardRuleKind.ANTI_AFFINITY:
            return AntiAffinityFilter(rule, self.nodes, holder_counts, counts_moved_pod=False, is_foreign=True)
        counts = self._count_pods(rule, self.pod_index.find_selected_pods(rule))
        return DependentPodFilter(
            rule, self.nodes, counts, counts_moved_pod=True, is_foreign=True, dependent_domains=holder_counts.keys()
        )

    def _get_counted_nodes(self, rule: HardRule, spec: PodSpec) -> NodeSet:
        """Return the nodes on which the scheduler counts pods for the constraint `rule` of `spec`."""
        counted_nodes = self.nodes.all_nodes
        for constraint in spec.topology_spread_constraints:
            if constraint["whenUnsatisfiable"] == "DoNotSchedule":
                counted_nodes &= self.nodes.get_nodes_with_label(constraint["topologyKey"])
        if rule.constraint.get("nodeAffinityPolicy") != "Ignore":
            counted_nodes &= self.nodes.get_nodes_selected_by(spec)
        if rule.constraint.get("nodeTaintsPolicy") == "Honor":
            counted_nodes &= ~self.nodes.get_untolerated_nodes(spec.tolerations)
        return counted_nodes

    def _build_spread_filter(
        self, rule: HardRule, counted_nodes: NodeSet, *, selects_pod: bool, is_foreign: bool
    ) -> NodeFilter:
        counts = Counter({domain: 0 for (domain,) in self.nodes.get_domains((rule.topology_key,), counted_nodes)})
        pods = (pod for pod in self.pod_index.find_selected_pods(rule) if not (pod.deleting or pod.is_standby))
        counts.update(self._count_pods(rule, pods, counted_nodes))
        return SpreadFilter(rule, self.nodes, counts, selects_pod, is_foreign, counted_nodes)

    def _count_pods(self, rule: HardRule, pods: Iterable[PodRecord], counted_nodes: NodeSet = -1) -> Counter[str]:
        """Count `pods` by domain. The workload's standby is omitted, since the filters decide where it may be."""
        pods_by_node = Counter(
            self.planned_nodes.get(pod.name, pod.node) if pod.template in self.own_templates else pod.node
            for pod in pods
            if not (pod.is_standby and pod.template in self.own_templates)
        )
        counts: Counter[str] = Counter()
        for node_name, count in pods_by_node.items():
            [domain] = self.nodes.get_domain_path(node_name, (rule.topology_key,))
            if domain is not None and counted_nodes & self.nodes.get_nodes_by_name([node_name]):
                counts[domain] += count
        return counts
