"""Plans the next move of a workload: which pod, by which method and to which domains, or why none may be moved."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from webhook.formatting import format_domains
from webhook.placement.capacity import NodeCapacity
from webhook.placement.feasibility import Feasibility, get_preferred_nodes
from webhook.placement.movability import MoveCause, can_surge, find_preference_skip_reason
from webhook.placement.records import PodRecord
from webhook.placement.resource_index import NodeSet
from webhook.placement.skew import DestinationTier, is_serving
from webhook.placement.target_domains import TargetDomains, build_target_domains

# The cluster autoscaler is about to remove a node with this PreferNoSchedule taint.
_DELETION_CANDIDATE_TAINTS = frozenset(("DeletionCandidateOfClusterAutoscaler",))


class Move(NamedTuple):
    pod: PodRecord
    cause: MoveCause
    # True to create a standby first, and False to evict the pod first.
    surge: bool
    # The nodes that can take the replacement now, and the domains that it is told to prefer.
    nodes: NodeSet
    targets: TargetDomains


class MoveSkippedError(Exception):
    """The message says why no pod is moved, as a clause about the workload: "its strategy allows no extra pod"."""


def plan_move(
    feasibility: Feasibility,
    cause: MoveCause,
    capacity: NodeCapacity | None,
    unmutated_pods: Collection[PodRecord] = (),
) -> Move:
    """Return the best move for `cause`, or raise MoveSkippedError. The caller has checked the two skip reasons.

    Without `capacity`, every node that is large enough is assumed to have free capacity. If no move reduces a
    skew, one of `unmutated_pods` is replaced instead.
    """
    surge, first_reason = can_surge(feasibility), None
    for pod, useful_nodes in _iter_candidates(feasibility, cause, unmutated_pods):
        nodes, obstruction = _restrict_nodes(feasibility, pod, cause, capacity, useful_nodes)
        if obstruction is None:
            return _select_targets(feasibility, pod, cause, nodes, surge=surge)
        first_reason = first_reason or f"{_describe_nodes(feasibility, nodes)} {obstruction}"
    if cause is MoveCause.SKEW and unmutated_pods:
        return plan_move(feasibility, MoveCause.UNMUTATED, capacity, unmutated_pods)
    raise MoveSkippedError(first_reason or "no move reduces the skew of one topology key without adding to a wider one")


def find_evacuation_skip_reason(feasibility: Feasibility, pod: PodRecord, capacity: NodeCapacity | None) -> str | None:
    """Return why no node can take the replacement of the evacuating `pod`, or None."""
    cause = MoveCause.EVACUATION
    nodes, obstruction = _restrict_nodes(feasibility, pod, cause, capacity, _get_useful_nodes(feasibility, pod, cause))
    return obstruction and f"{_describe_nodes(feasibility, nodes)} {obstruction}"


def find_misplacement(feasibility: Feasibility, move: Move, node_name: str) -> str | None:
    """Return why `node_name` is not an acceptable node for the replacement of `move.pod`, or None.

    `feasibility` has `move.pod` among its pods, and not the replacement.
    """
    node = feasibility.nodes.get_nodes_by_name([node_name])
    if not node & feasibility.selected_nodes & ~_get_deletion_candidates(feasibility):
        return "is cordoned, tainted or not ready"
    if not node & _get_useful_nodes(feasibility, move.pod, move.cause):
        return "is in no better domain"
    for node_filter in feasibility.filters if move.surge else ():
        if not node & node_filter.get_destinations(move.pod.node, surge=False):
            return f"would violate {node_filter}"
    return None


def _iter_candidates(
    feasibility: Feasibility, cause: MoveCause, unmutated_pods: Collection[PodRecord]
) -> Iterator[tuple[PodRecord, NodeSet]]:
    """Yield the pods to try in order, each with the nodes on which its replacement would serve `cause`."""
    if cause is MoveCause.SKEW:
        return feasibility.iter_rebalancing_candidates()
    pods = feasibility.evacuating_pods if cause is MoveCause.EVACUATION else unmutated_pods
    # While a pod is down, evicting another could cost a quorum, and a hand-over would delete the unready one anyway.
    pods = [pod for pod in pods if not is_serving(pod, feasibility.nodes)] or pods
    in_order = sorted(pods, key=lambda pod: (pod.ready, pod.deletion_cost or 0, pod.name))
    return ((pod, _get_useful_nodes(feasibility, pod, cause)) for pod in in_order)


def _get_useful_nodes(feasibility: Feasibility, pod: PodRecord, cause: MoveCause) -> NodeSet:
    if cause is MoveCause.EVACUATION:
        return feasibility.usable_nodes
    excess = feasibility.distribution.excess
    return sum(
        tier.nodes
        for tier in _rank_destinations(feasibility, pod)
        if tier.excess < excess or (tier.excess == excess and cause is MoveCause.UNMUTATED)
    )


def _restrict_nodes(
    feasibility: Feasibility, pod: PodRecord, cause: MoveCause, capacity: NodeCapacity | None, nodes: NodeSet
) -> tuple[NodeSet, str | None]:
    """Return those of `nodes` that can take the replacement, or else the last candidates and what none satisfies."""
    for allowed_nodes, obstruction in _iter_node_restrictions(feasibility, pod, cause, capacity):
        if not nodes & allowed_nodes:
            return nodes, obstruction
        nodes &= allowed_nodes
    return nodes, None


def _iter_node_restrictions(
    feasibility: Feasibility, pod: PodRecord, cause: MoveCause, capacity: NodeCapacity | None
) -> Iterator[tuple[NodeSet, str]]:
    """Yield each set of nodes that the replacement is restricted to, and a predicate that describes all others."""
    surge = can_surge(feasibility)
    for node_filter in feasibility.filters:
        when = " while the old pod runs" if surge else ""
        yield node_filter.get_destinations(pod.node, surge=surge), f"satisfies {node_filter}{when}"
    yield feasibility.get_destinations(pod, surge=surge), "can attach its volumes and hold another of its pods"
    yield ~_get_deletion_candidates(feasibility), "is safe from a scale-down by the cluster autoscaler"
    if cause is not MoveCause.EVACUATION:
        preferred_nodes = get_preferred_nodes(feasibility.pod.spec, feasibility.usable_nodes, feasibility.nodes)
        yield preferred_nodes, "satisfies its preferred node affinity"
        if not surge:
            # The webhook gives a successor the least populated domains, and knows nothing else of the move.
            least_populated = next(iter(_rank_destinations(feasibility, pod)), None)
            yield least_populated.nodes if least_populated else 0, "is in its least populated domain"
    if capacity:
        own_node = 0 if surge else feasibility.nodes.get_nodes_by_name([pod.node])
        fitting_nodes = capacity.get_nodes_fitting(feasibility.representative, feasibility.usable_nodes)
        yield fitting_nodes | own_node, "has free capacity for another of its pods"


def _select_targets(feasibility: Feasibility, pod: PodRecord, cause: MoveCause, nodes: NodeSet, *, surge: bool) -> Move:
    is_evacuation = cause is MoveCause.EVACUATION
    if is_evacuation and (feasibility.pod.has_spread_opt_out() or find_preference_skip_reason(feasibility)):
        return Move(pod, cause, surge, nodes, {})  # Targets would override the preference of the pod's author.
    distribution = feasibility.distribution
    tiers = [tier for tier in _rank_destinations(feasibility, pod) if tier.nodes & nodes]
    # Any other tier would need a further move later.
    min_excess = min((tier.excess for tier in tiers), default=())
    tiers = [tier for tier in tiers if tier.excess == min_excess]
    # Evening out one topology key should not make another less even, unless there is no other way.
    source_counts = distribution.get_replica_counts(distribution.get_domain_path(pod.node))
    no_worse = [tier for tier in tiers if all(map(int.__lt__, tier.replica_counts, source_counts))]
    tiers = tiers[:1] if is_evacuation else no_worse or tiers
    paths = [path for tier in tiers for path in tier.paths if distribution.get_path_nodes(path) & nodes]
    target_nodes = sum(tier.nodes for tier in tiers) & nodes or nodes
    return Move(pod, cause, surge, target_nodes, build_target_domains(distribution, paths))


def _rank_destinations(feasibility: Feasibility, pod: PodRecord) -> list[DestinationTier]:
    distribution = feasibility.distribution
    return distribution.rank_destinations(distribution.get_domain_path(pod.node))


def _get_deletion_candidates(feasibility: Feasibility) -> NodeSet:
    return feasibility.nodes.get_untolerated_nodes((), _DELETION_CANDIDATE_TAINTS)


def _describe_nodes(feasibility: Feasibility, nodes: NodeSet) -> str:
    """Return the subject of a skip reason, such as "no node in zone b, c"."""
    for key in feasibility.distribution.topology_keys[:1]:
        if domains := sorted(domain for (domain,) in feasibility.nodes.get_domains((key,), nodes)):
            return f"no node in {format_domains(key, domains)}"
    return "no usable node"
