"""Proposes `spread.levels` from the nodes' labels."""

from collections.abc import Iterator
from typing import NamedTuple

from webhook.admission.checks.schedulability import find_general_purpose_nodes
from webhook.admission.rules.spread.constraints import MAX_ZONELESS_SHARE
from webhook.admission.snapshot import Snapshot
from webhook.api.selectors import ZONE_LABEL
from webhook.formatting import format_count, format_list
from webhook.placement.node_index import NodeIndex
from webhook.placement.resource_index import NodeSet
from webhook.placement.skew import sort_topology_keys
from webhook.reports.analysis.location_keys import is_location_key

_KARPENTER_SKIP_REASON = "Karpenter provisions nodes even for soft constraints, so set it only if it is worth the cost"
_KARPENTER_COST_NOTE = "Karpenter provisions nodes to satisfy it, which can cost a node in each zone of a NodePool"


class TopologyKeyCandidate(NamedTuple):
    key: str
    rationale: str
    # Why the key should not be in `spread.levels` yet; empty if it should.
    skip_reason: str


def list_topology_key_candidates(snapshot: Snapshot) -> list[TopologyKeyCandidate]:
    """Return the node label keys that look like failure domains, widest first."""
    nodes = snapshot.nodes
    workload_nodes = find_general_purpose_nodes(nodes)
    candidates = []
    for key in sort_topology_keys(_iter_distinct_keys(nodes, workload_nodes), nodes):
        values = sorted(value for (value,) in nodes.get_domains((key,), workload_nodes))
        labelled_count, node_count = (
            (workload_nodes & nodes.get_nodes_with_label(key)).bit_count(),
            workload_nodes.bit_count(),
        )
        rationale = (
            f"{format_count(len(values), 'value')} ({format_list(values, max_items=3)}) "
            f"on {labelled_count:,} of {node_count:,} nodes"
        )
        skip_reason = _find_skip_reason(key, nodes, workload_nodes)
        if snapshot.has_karpenter() and key != ZONE_LABEL:
            skip_reason = skip_reason or _KARPENTER_SKIP_REASON
        elif snapshot.has_karpenter() and (not skip_reason or labelled_count == node_count):
            # Karpenter can launch nodes in zones that have none yet, so the key is proposed even with one zone.
            rationale, skip_reason = f"{rationale}; {_KARPENTER_COST_NOTE}", ""
        candidates.append(TopologyKeyCandidate(key, rationale, skip_reason))
    return candidates


def _iter_distinct_keys(nodes: NodeIndex, workload_nodes: NodeSet) -> Iterator[str]:
    """Yield one key for each distinct partition of `workload_nodes`, preferring the standard key.

    Cloud providers and CSI drivers duplicate the zone under their own keys.
    """
    keys = {key for node in nodes.iter_nodes(workload_nodes) for key in node.metadata.labels}
    distinct_keys: list[str] = []
    for key in sorted(filter(is_location_key, keys), key=lambda key: _rank_topology_key(key, nodes)):
        domain_count = len(nodes.get_domains((key,), workload_nodes))
        labelled_nodes = workload_nodes & nodes.get_nodes_with_label(key)
        is_duplicate = any(
            domain_count
            == len(nodes.get_domains((other_key,), labelled_nodes))
            == len(nodes.get_domains((other_key, key), labelled_nodes))
            for other_key in distinct_keys
        )
        if not is_duplicate and (domain_count > 1 or key == ZONE_LABEL):
            distinct_keys.append(key)
            yield key


def _rank_topology_key(key: str, nodes: NodeIndex) -> tuple[bool, int, bool, str]:
    return (
        key != ZONE_LABEL,
        -nodes.get_nodes_with_label(key).bit_count(),
        not key.startswith("topology.kubernetes.io/"),
        key,
    )


def _find_skip_reason(key: str, nodes: NodeIndex, workload_nodes: NodeSet) -> str:
    domain_count = len(nodes.get_domains((key,), workload_nodes))
    unlabelled_count = (workload_nodes & ~nodes.get_nodes_with_label(key)).bit_count()
    if domain_count < 2:
        return "one domain leaves nothing to spread over"
    # The zone is a default topology key. A constraint on any other key excludes the nodes without that label.
    if unlabelled_count > (MAX_ZONELESS_SHARE * workload_nodes.bit_count() if key == ZONE_LABEL else 0):
        return f"label the other {unlabelled_count:,} first, or pods would avoid them"
    zone_count = len(nodes.get_domains((ZONE_LABEL,), workload_nodes))
    pair_count = len(nodes.get_domains((ZONE_LABEL, key), workload_nodes))
    if pair_count > max(zone_count, domain_count):
        return "make the values unique first: those that recur in several zones count as one domain"
    return ""
