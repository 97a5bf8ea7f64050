"""The distribution of a workload's replicas over failure domains, and its skew.

A domain is *usable* if it has a node that the pods can use. A distribution is *uneven* for a topology key if its most
populated domain has more than the even share (rounded up), and exceeds the least populated usable domain by more
than maxSkew. `feasibility` decides whether an uneven workload is *skewed*, which means that it could be placed better.

For example, the even share of 7 replicas in 3 zones is 3. With maxSkew 1, the counts 5/1/1 are uneven, with an excess
of 2 replicas. The counts 3/3/1 are not, because no zone has more than 3.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from webhook.api.pod import NodeSelectorTerm, PodSpec
from webhook.api.selectors import HOSTNAME_LABEL
from webhook.placement.node_index import DomainPath, NodeIndex
from webhook.placement.records import PodRecord
from webhook.placement.resource_index import NodeSet

# maxSkew by topology key.
MaxSkewByKey = Mapping[str, int]
# The node affinity of each bound PersistentVolumeClaim's volume, by claim name. An absent claim allows every node.
NodeTermsByClaim = Mapping[str, list[NodeSelectorTerm] | None]

# The pods of these owner kinds are tied to one node, or have no replicas.
NON_SPREADABLE_KINDS = ("DaemonSet", "Node", "Pod")


class DomainCounts(Struct, frozen=True):
    """The replica count of each domain of one topology key."""

    topology_key: str
    max_skew: int
    # Domains without replicas are omitted.
    counts: Counter[str]
    usable_domains: frozenset[tuple[str, ...]]

    @property
    def is_uneven(self) -> bool:
        return self.excess > 0

    @property
    def even_share(self) -> int:
        """The replica count divided by the number of usable domains, rounded up."""
        return -(-self.counts.total() // (len(self.usable_domains) or 1))

    @property
    def excess(self) -> int:
        """The number of replicas above the even share, or 0 if the topology key is not uneven."""
        usable_counts = [count for domain, count in self.counts.items() if (domain,) in self.usable_domains]
        min_count = min(usable_counts, default=0) if len(usable_counts) == len(self.usable_domains) else 0
        if max(self.counts.values(), default=0) - min_count <= self.max_skew:
            return 0
        even_share = self.even_share
        return sum(count - even_share for count in self.counts.values() if count > even_share)


class DestinationTier(NamedTuple):
    """The domain paths that are equally good destinations for one replica."""

    # Of each path, without that replica.
    replica_counts: tuple[int, ...]
    paths: list[tuple[str, ...]]
    nodes: NodeSet
    # Of the distribution once the replica is there.
    excess: tuple[int, ...]


class ReplicaDistribution(Struct, frozen=True):
    """The replica counts for each topology key except the hostname, widest first."""

    domain_counts: tuple[DomainCounts, ...]
    usable_nodes: NodeSet
    nodes: NodeIndex

    @classmethod
    def from_node_names(
        cls, node_names: Iterable[str], max_skews: MaxSkewByKey, usable_nodes: NodeSet, nodes: NodeIndex
    ) -> "ReplicaDistribution":
        """Count one replica for each entry of `node_names`. Names that are not in `nodes` are ignored."""
        node_labels = [node.metadata.labels for name in node_names if (node := nodes.get(name))]
        domain_counts = (
            DomainCounts(
                key,
                max_skews[key],
                Counter(labels[key] for labels in node_labels if key in labels),
                nodes.get_domains((key,), usable_nodes),
            )
            for key in sort_topology_keys(max_skews, nodes)
        )
        return cls(tuple(domain_counts), usable_nodes, nodes)

    @property
    def topology_keys(self) -> tuple[str, ...]:
        return tuple(key_counts.topology_key for key_counts in self.domain_counts)

    @property
    def is_uneven(self) -> bool:
        return any(key_counts.is_uneven for key_counts in self.domain_counts)

    @property
    def excess(self) -> tuple[int, ...]:
        """The excess for each topology key. Lower is better, and tuple comparison gives wider keys precedence."""
        return tuple(key_counts.excess for key_counts in self.domain_counts)

    def __str__(self) -> str:
        """Describe the most populated domain of each uneven topology key."""
        return "; ".join(
            f"{key_counts.topology_key}={domain} holds {count} of {key_counts.counts.total()} replicas "
            f"({len(key_counts.usable_domains)} usable)"
            for key_counts in self.domain_counts
            if key_counts.is_uneven
            for domain, count in [max(sorted(key_counts.counts.items()), key=lambda item: item[1])]
        )

    def get_usable_domain_paths(self) -> frozenset[tuple[str, ...]]:
        return self.nodes.get_domains(self.topology_keys, self.usable_nodes)

    def get_domain_path(self, node_name: str) -> DomainPath:
        return self.nodes.get_domain_path(node_name, self.topology_keys)

    def get_replica_counts(self, domain_path: DomainPath) -> tuple[int, ...]:
        """Return the replica count of each domain in `domain_path`."""
        return tuple(
            0 if domain is None else key_counts.counts[domain]
            for key_counts, domain in zip(self.domain_counts, domain_path, strict=True)
        )

    def with_added_replicas(self, count: int, domain_path: DomainPath) -> "ReplicaDistribution":
        """Return a copy with `count` replicas added at `domain_path`. A negative `count` removes replicas."""
        domain_counts = (
            key_counts if domain is None else replace(key_counts, counts=key_counts.counts + Counter({domain: count}))
            for key_counts, domain in zip(self.domain_counts, domain_path, strict=True)
        )
        return replace(self, domain_counts=tuple(domain_counts))

    def get_path_nodes(self, domain_path: tuple[str, ...]) -> NodeSet:
        labels = dict(zip(self.topology_keys, domain_path, strict=True))
        return self.nodes.get_nodes_matching_labels(labels) & self.usable_nodes

    def rank_destinations(self, source_path: DomainPath | None) -> list[DestinationTier]:
        """Return the usable paths for a replica from `source_path`, or for a new one, least populated first."""
        remaining = self if source_path is None else self.with_added_replicas(-1, source_path)
        paths_by_counts: defaultdict[tuple[int, ...], list[tuple[str, ...]]] = defaultdict(list)
        for path in sorted(self.get_usable_domain_paths()):
            paths_by_counts[remaining.get_replica_counts(path)].append(path)
        return [
            DestinationTier(
                counts, paths, sum(map(self.get_path_nodes, paths)), remaining.with_added_replicas(1, paths[0]).excess
            )
            for counts, paths in sorted(paths_by_counts.items())
        ]


def sort_topology_keys(topology_keys: Iterable[str], nodes: NodeIndex) -> list[str]:
    """Return `topology_keys` widest first (fewest domains), without the hostname and keys that no node has."""
    return sorted(
        (key for key in topology_keys if key != HOSTNAME_LABEL and nodes.get_nodes_with_label(key)),
        key=nodes.count_domains,
    )


def resolve_max_skews(spec: PodSpec, configured_max_skews: MaxSkewByKey) -> MaxSkewByKey:
    """Return the maxSkew values by key of the config and of the constraints in `spec`. A declared value wins."""
    declared_max_skews: dict[str, int] = {}
    for constraint in spec.topology_spread_constraints:
        match constraint:
            case {"topologyKey": str(key), "maxSkew": int(max_skew)}:
                declared_max_skews[key] = min(max_skew, declared_max_skews.get(key, max_skew))
    return {**configured_max_skews, **declared_max_skews}


def is_serving(pod: PodRecord, nodes: NodeIndex) -> bool:
    """Return True if `pod` and its node are both Ready. Pods on a failed node can still report Ready for some time."""
    node = nodes.get(pod.node) if pod.ready else None
    return node is not None and node.is_ready()


def get_volume_feasible_nodes(pods: list[PodRecord], volumes: NodeTermsByClaim, nodes: NodeIndex) -> NodeSet:
    """Return the nodes on which at least one of `pods` can attach all of its volumes."""
    feasible_nodes = 0
    for pod in pods:
        attachable_nodes = nodes.all_nodes
        for claim in pod.volume_claims:
            attachable_nodes &= nodes.get_nodes_matching_terms(volumes.get(claim))
        feasible_nodes |= attachable_nodes
    return feasible_nodes
