"""Plans the moves that would remove a workload's skew, or explains why its distribution cannot improve."""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct

from webhook.api.node import Node
from webhook.formatting import format_count, format_domains
from webhook.placement.capacity import NodeCapacity
from webhook.placement.feasibility import Feasibility
from webhook.placement.movability import MoveCause, find_permanent_skip_reason, find_temporary_skip_reason
from webhook.placement.moves import Move, MoveSkippedError, plan_move
from webhook.placement.resource_index import NodeSet
from webhook.placement.skew import get_volume_feasible_nodes
from webhook.policy.resolver import NamespacePolicy

# Planning one move iterates over all of the workload's pods, so an unbounded plan would take quadratic time.
_MAX_PLANNED_MOVES = 50


class PlannedMove(Struct):
    pod: str
    # The domain of the replacement pod, by topology key.
    to: dict[str, str]


class RebalancePlan(NamedTuple):
    description: str
    moves: tuple[PlannedMove, ...] = ()


def build_rebalance_plan(
    feasibility: Feasibility, policy: NamespacePolicy, capacity: NodeCapacity | None
) -> RebalancePlan:
    """Plan moves for a skewed workload. If `capacity` is None, assume that every replacement pod fits.

    For example, 6 pods in zone a of the zones a, b and c, with maxSkew 1, need 4 moves: 2 to b and 2 to c.
    """
    if skip_reason := find_permanent_skip_reason(feasibility, MoveCause.SKEW):
        return RebalancePlan(f"restart it, since no pod is moved while {skip_reason}")
    if skip_reason := find_temporary_skip_reason(feasibility, MoveCause.SKEW):
        return RebalancePlan(f"no pod is moved while {skip_reason}")
    key = next(counts.topology_key for counts in feasibility.distribution.domain_counts if counts.is_uneven)
    moves, stop_reason = _plan_moves(feasibility, capacity and capacity.clone())
    if not moves:
        return RebalancePlan(f"no pod is moved while {stop_reason}")
    target_domains = format_domains(key, sorted({move.to[key] for move in moves}))
    effect = "help" if stop_reason else "rebalance it"
    summary = f"{format_count(len(moves), 'move')} to {target_domains} would {effect}"
    suffix = f", and then {stop_reason}" if stop_reason else "" if capacity else ", if there is capacity"
    return RebalancePlan(f"{summary}{suffix}; {_describe_move_conditions(policy, len(moves))}", moves)


def explain_uneven_distribution(feasibility: Feasibility) -> RebalancePlan | None:
    """Name what makes a workload uneven although it is not skewed, or return None if it is even."""
    if not feasibility.compute_distribution(feasibility.nodes.schedulable).is_uneven:
        return None
    if feasibility.pod.has_spread_opt_out():
        return RebalancePlan('its pods are annotated podwright.dev/spread: "off"')
    before = feasibility.compute_distribution(feasibility.nodes.schedulable)
    for cause, allowed_nodes in _iter_node_restrictions(feasibility):
        after = feasibility.compute_distribution(before.usable_nodes & allowed_nodes)
        if not after.is_uneven:
            counts = after.domain_counts[[counts.is_uneven for counts in before.domain_counts].index(True)]
            domains = sorted(domain for (domain,) in counts.usable_domains)
            allowed = f"only {format_domains(counts.topology_key, domains)}" if domains else "no schedulable node"
            return RebalancePlan(f"as even as it can be: {cause} {allowed}")
        before = after
    try:
        plan_move(feasibility, MoveCause.SKEW, None)
    except MoveSkippedError as error:
        return RebalancePlan(f"as even as it can be: {error}")
    return None


def _iter_node_restrictions(feasibility: Feasibility) -> Iterator[tuple[str, NodeSet]]:
    yield "its node selector, affinity and tolerations allow", feasibility.selected_nodes
    yield "its resource requests allow", feasibility.large_enough_nodes
    yield (
        "its volumes allow",
        get_volume_feasible_nodes(feasibility.workload.pods, feasibility.volumes, feasibility.nodes),
    )
    yield "its required pod affinity allows", feasibility.usable_nodes


def _plan_moves(feasibility: Feasibility, capacity: NodeCapacity | None) -> tuple[tuple[PlannedMove, ...], str]:
    """Return the moves, and the reason why skew remains after them (an empty string if none remains)."""
    moves: list[PlannedMove] = []
    while feasibility.is_skewed:
        if len(moves) == _MAX_PLANNED_MOVES:
            return tuple(moves), "more would follow"
        try:
            move = plan_move(feasibility, MoveCause.SKEW, capacity)
        except MoveSkippedError as error:
            return tuple(moves), str(error)
        node = _predict_node(feasibility, move, capacity).metadata
        moves.append(
            PlannedMove(move.pod.name, {key: node.labels[key] for key in feasibility.distribution.topology_keys})
        )
        feasibility = feasibility.with_moved_pod(move.pod, node.name)
    return tuple(moves), ""


def _predict_node(feasibility: Feasibility, move: Move, capacity: NodeCapacity | None) -> Node:
    """Return a node for the replacement in the least populated target domain, and subtract the pod from `capacity`."""
    distribution = feasibility.distribution
    tiers = distribution.rank_destinations(distribution.get_domain_path(move.pod.node))
    nodes_by_path = (distribution.get_path_nodes(path) & move.nodes for tier in tiers for path in tier.paths)
    nodes = next(filter(None, nodes_by_path))
    scheduled_node = capacity.schedule_pod(feasibility.representative, nodes) if capacity else 0
    return next(feasibility.nodes.iter_nodes(scheduled_node or nodes))


def list_missing_settings(policy: NamespacePolicy) -> list[str]:
    """Return the settings that `policy` needs before any pod is moved."""
    return ["upkeep.action: move"] * (not policy.allows_action("move")) + ["mode: enforce"] * policy.observe


def _describe_move_conditions(policy: NamespacePolicy, move_count: int) -> str:
    pronoun = "them" if move_count > 1 else "it"
    if missing_settings := list_missing_settings(policy):
        return f"Podwright makes {pronoun} with {' and '.join(missing_settings)}"
    return f"Podwright makes {pronoun} once the skew has lasted for upkeep.moveAfter"
