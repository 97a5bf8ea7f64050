"""Selects which of the configured constraints a pod gets, and whether the hard ones are converted to soft."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from webhook.admission.context import AdmissionContext
from webhook.admission.decision import SkipReason
from webhook.admission.rules.spread.usable_nodes import list_declared_preferences
from webhook.admission.rules.spread.volumes import is_unconstrained_by_claims
from webhook.api.selectors import HOSTNAME_LABEL, ZONE_LABEL
from webhook.formatting import format_list
from webhook.placement.node_index import NodeIndex
from webhook.placement.resource_index import NodeSet
from webhook.policy.resolver import SpreadConstraint

# The scheduler gives no spread score to a node without the label of every soft constraint, so pods avoid that node.
# Up to this share of such nodes, the constraints spread pods better than none; docs/rules.md has the measurement.
MAX_UNLABELLED_SHARE = 0.2
# Zones have a higher threshold, because the scheduler's default constraints concentrate pods on nodes without a zone.
MAX_ZONELESS_SHARE = 0.4


class ConstraintSelection(NamedTuple):
    # Without their labelSelector.
    constraints: list[SpreadConstraint]
    # The configured topology keys that were dropped because too many nodes do not have the label.
    dropped_keys: tuple[str, ...] = ()


def select_constraints(context: AdmissionContext) -> ConstraintSelection:
    policy, spec = context.policy, context.pod.spec
    constraints = list(policy.spread_constraints.values())
    if (
        (spec.volumes or spec.resource_claims or spec.affinity)
        and any(map(is_hard_constraint, constraints))
        and (list_declared_preferences(context) or not is_unconstrained_by_claims(context))
    ):
        constraints = list(map(convert_to_soft_constraint, constraints))
    selected = filter_by_node_labels(context, constraints)
    dropped_keys: tuple[str, ...] = ()
    if len(selected) < len(constraints):
        dropped_keys = list_dropped_keys(context, (key for key in policy.spread_constraints if key not in selected))
        # Soft constraints without the hostname concentrate pods on nodes; the hostname alone is the scheduler default.
        if not any(map(is_hard_constraint, selected.values())) and (
            HOSTNAME_LABEL not in selected or len(selected) == 1
        ):
            return ConstraintSelection([], dropped_keys)
    # Karpenter treats a hostname maxSkew of 3 as three pods per node, and provisions nodes accordingly.
    if policy.has_explicit_constraints and not policy.has_explicit_hostname and uses_karpenter(context):
        selected.pop(HOSTNAME_LABEL, None)
    return ConstraintSelection(list(selected.values()), dropped_keys)


def list_dropped_keys(context: AdmissionContext, unselected_keys: Iterable[str]) -> tuple[str, ...]:
    """Return the `unselected_keys` to report. The default zone key is not reported in a cluster that has no zones."""
    nodes, is_explicit = context.snapshot.nodes, context.policy.has_explicit_constraints
    return tuple(key for key in unselected_keys if nodes.all_nodes and (is_explicit or nodes.get_nodes_with_label(key)))


def explain_dropped_keys(context: AdmissionContext, dropped_keys: tuple[str, ...]) -> SkipReason:
    remediation = f"label those nodes, or change {context.policy.get_config_path('spread.levels')}"
    return SkipReason(
        f"too many nodes that they may run on do not have the label {format_list(dropped_keys)}", remediation
    )


def requires_explicit_topology_keys(context: AdmissionContext) -> bool:
    """Return True if the default keys must be skipped: Karpenter provisions nodes even for soft constraints."""
    return not context.policy.has_explicit_constraints and uses_karpenter(context)


def should_drop_soft_constraint(
    nodes: NodeIndex, topology_key: str, feasible_nodes: NodeSet, labelled_nodes: NodeSet
) -> bool:
    """Return True if a soft constraint on `topology_key` would make pods avoid too many nodes, or a whole zone.

    `labelled_nodes` is the subset of `feasible_nodes` that the scheduler would still score. For example, with 10
    feasible nodes, a rack constraint is retained if 2 have no rack label (20%), and dropped if 3 have none or if the
    2 are the only nodes in their zone. A zone constraint is retained with 4 unlabelled nodes (40%), and dropped with 5.
    """
    max_unlabelled_share = MAX_ZONELESS_SHARE if topology_key == ZONE_LABEL else MAX_UNLABELLED_SHARE
    if (feasible_nodes & ~labelled_nodes).bit_count() > max_unlabelled_share * feasible_nodes.bit_count():
        return True
    return nodes.get_domains((ZONE_LABEL,), labelled_nodes) != nodes.get_domains((ZONE_LABEL,), feasible_nodes)


def is_hard_constraint(constraint: SpreadConstraint) -> bool:
    return bool(constraint["whenUnsatisfiable"] == "DoNotSchedule")


def convert_to_soft_constraint(constraint: SpreadConstraint) -> SpreadConstraint:
    return constraint | {"whenUnsatisfiable": "ScheduleAnyway"}


def build_soft_constraint(topology_key: Any, max_skew: Any) -> SpreadConstraint:
    return {"maxSkew": max_skew, "topologyKey": topology_key, "whenUnsatisfiable": "ScheduleAnyway"}


def filter_by_node_labels(
    context: AdmissionContext, constraints: list[SpreadConstraint]
) -> dict[str, SpreadConstraint]:
    """Return the constraints whose label enough feasible nodes have, keyed by topology key."""
    nodes, by_key = context.snapshot.nodes, {constraint["topologyKey"]: constraint for constraint in constraints}
    if not nodes.all_nodes:
        return by_key if context.snapshot.partial else {}
    if nodes.common_labels.issuperset(by_key):
        return by_key
    feasible_nodes = labelled_nodes = nodes.get_feasible_nodes(context.pod.spec) or nodes.all_nodes
    selected_keys = set()
    # Each selected constraint narrows `labelled_nodes`, so evaluate hard constraints first, then the zone.
    for constraint in sorted(
        constraints,
        key=lambda constraint: (is_hard_constraint(constraint), constraint["topologyKey"] == ZONE_LABEL),
        reverse=True,
    ):
        key = constraint["topologyKey"]
        remaining_nodes = labelled_nodes & nodes.get_nodes_with_label(key)
        excludes_nodes = remaining_nodes != labelled_nodes
        if is_hard_constraint(constraint) and remaining_nodes:
            feasible_nodes = remaining_nodes  # A hard constraint makes the unlabelled nodes infeasible.
        elif excludes_nodes and should_drop_soft_constraint(nodes, key, feasible_nodes, remaining_nodes):
            continue
        labelled_nodes = remaining_nodes
        selected_keys.add(key)
    return {key: constraint for key, constraint in by_key.items() if key in selected_keys}


def uses_karpenter(context: AdmissionContext) -> bool:
    spec = context.pod.spec
    if context.snapshot.has_karpenter():
        return True
    if not spec.node_selector and not spec.affinity:
        return False
    required_keys = [*(spec.node_selector or ())]
    for term in spec.get_required_node_terms() or ():
        required_keys += (
            requirement.key
            for requirement in term.match_expressions
            if requirement.operator not in ("NotIn", "DoesNotExist")
        )
    # Besides karpenter.sh, each cloud provider has its own label prefix, such as karpenter.k8s.aws.
    return any(key.startswith("karpenter.") and "/" in key for key in required_keys)
