"""Plans how the configured topology keys are merged with the constraints that a pod already has.

The plan never changes a hard constraint, and adds only soft ones. It adds no constraint whose topology key already has
a soft one, because the API server rejects two constraints with the same `topologyKey` and `whenUnsatisfiable`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from webhook.admission.context import AdmissionContext
from webhook.admission.decision import SkipReason
from webhook.admission.rules.spread import selectors
from webhook.admission.rules.spread.constraints import (
    build_soft_constraint,
    convert_to_soft_constraint,
    explain_dropped_keys,
    filter_by_node_labels,
    is_hard_constraint,
    list_dropped_keys,
    uses_karpenter,
)
from webhook.admission.rules.spread.skip_reasons import find_affinity_conflict, find_general_skip_reason
from webhook.admission.rules.spread.usable_nodes import find_node_shortage
from webhook.api.selectors import HOSTNAME_LABEL
from webhook.policy.resolver import SpreadConstraint


@dataclass(slots=True)
class MergePlan:
    # The soft constraints to append, without their labelSelector.
    additions: list[SpreadConstraint] = field(default_factory=list)
    # The indexes of the soft constraints to restrict to the pod's revision.
    scoped_indexes: list[int] = field(default_factory=list)
    # The configured topology keys that were dropped because too many nodes do not have the label.
    dropped_keys: tuple[str, ...] = ()
    # The configured topology keys that the pod still has no constraint for, and why.
    omitted_keys: list[str] = field(default_factory=list)
    omission_reason: SkipReason | None = None
    # The topology keys of the soft constraints that still count all revisions, since they may select other pods.
    unscoped_keys: list[str] = field(default_factory=list)


def plan_merge(context: AdmissionContext, existing: Sequence[SpreadConstraint]) -> MergePlan:
    """Plan the merge with `existing`, the constraints that the pod's client or another webhook set."""
    plan, policy = MergePlan(), context.policy
    if not all(map(_is_well_formed, existing)):
        return plan  # The API server rejects the pod.
    existing_keys = {constraint["topologyKey"] for constraint in existing}
    # The implicit hostname constraint restates a scheduler default, which the pod's own constraints have disabled.
    missing = [
        convert_to_soft_constraint(constraint)
        for key, constraint in policy.spread_constraints.items()
        if key not in existing_keys and (key != HOSTNAME_LABEL or policy.has_explicit_hostname)
    ]
    candidates = missing
    if missing:
        labelled = filter_by_node_labels(context, [*filter(is_hard_constraint, existing), *missing])
        candidates = [constraint for constraint in missing if constraint["topologyKey"] in labelled]
        plan.dropped_keys = list_dropped_keys(context, (c["topologyKey"] for c in missing if c not in candidates))
    skip_reason = find_general_skip_reason(context)
    if not policy.merge_constraints:
        setting = policy.get_config_path("spread.merge")
        skip_reason = SkipReason(f"{setting} is false", "set it to true, or declare that constraint")
    if not skip_reason:
        _plan_scoping(context, existing, plan)
        skip_reason = find_affinity_conflict(context)
    if skip_reason:
        plan.omitted_keys, plan.omission_reason = [c["topologyKey"] for c in candidates], skip_reason
    else:
        _plan_additions(context, existing, candidates, plan)
    if plan.dropped_keys and not plan.omitted_keys:
        plan.omitted_keys, plan.omission_reason = [*plan.dropped_keys], explain_dropped_keys(context, plan.dropped_keys)
    return plan


def is_scopable(context: AdmissionContext, constraint: SpreadConstraint) -> bool:
    """Return True if `constraint` is soft, counts all revisions, and was declared by the pod's client."""
    return (
        not is_hard_constraint(constraint)
        and selectors.matches_all_revisions(context, constraint)
        # Another webhook would not recognize its constraint after an edit, and could append a duplicate.
        and context.managed_fields.has_spread_constraint(constraint)
    )


def _plan_scoping(context: AdmissionContext, existing: Sequence[SpreadConstraint], plan: MergePlan) -> None:
    for index, constraint in enumerate(existing):
        if not is_scopable(context, constraint):
            continue
        if selectors.selects_only_own_workload(context, constraint["labelSelector"]):
            plan.scoped_indexes.append(index)
        else:
            plan.unscoped_keys.append(constraint["topologyKey"])


def _plan_additions(
    context: AdmissionContext, existing: Sequence[SpreadConstraint], candidates: list[SpreadConstraint], plan: MergePlan
) -> None:
    for constraint in candidates:
        if shortage := find_node_shortage(context, existing, constraint["topologyKey"]):
            plan.omitted_keys.append(constraint["topologyKey"])
            plan.omission_reason = plan.omission_reason or shortage
        else:
            plan.additions.append(constraint)
    soft_keys = {constraint["topologyKey"] for constraint in existing if not is_hard_constraint(constraint)}
    for constraint in filter(is_hard_constraint, existing):
        key = constraint["topologyKey"]
        if key in soft_keys or not selectors.matches_all_revisions(context, constraint):
            continue
        # Karpenter provisions a node to satisfy a soft hostname constraint.
        if key != HOSTNAME_LABEL or context.policy.has_explicit_hostname or not uses_karpenter(context):
            plan.additions.append(build_soft_constraint(key, constraint["maxSkew"]))


def _is_well_formed(constraint: SpreadConstraint) -> bool:
    match constraint:
        case {"topologyKey": str(), "maxSkew": int(), "whenUnsatisfiable": "DoNotSchedule" | "ScheduleAnyway"}:
            return True
    return False
