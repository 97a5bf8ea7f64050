"""Spreads a workload's pods over failure domains, unless that could be worse than the scheduler's default.

Mutates: spec.topologySpreadConstraints.
"""

from collections.abc import Sequence
from functools import lru_cache

from webhook.admission.context import AdmissionContext
from webhook.admission.decision import Reason
from webhook.admission.patch_builder import WITHDRAWN_SOURCE
from webhook.admission.rules.spread import selectors
from webhook.admission.rules.spread.constraints import (
    build_soft_constraint,
    convert_to_soft_constraint,
    select_constraints,
)
from webhook.admission.rules.spread.merge import MergePlan, is_scopable, plan_merge
from webhook.admission.rules.spread.skip_reasons import find_skip_reason
from webhook.admission.rules.spread.usable_nodes import list_declared_preferences
from webhook.api.meta import Manifest
from webhook.api.selectors import matches_label_selector
from webhook.policy.resolver import SpreadConstraint

RULE_NAME = "spread"


def mutate(context: AdmissionContext) -> None:
    if not context.policy.spread_constraints:
        return
    existing = context.pod.spec.topology_spread_constraints
    if not existing:
        constraints, setting = _select_injected_constraints(context)
        if constraints and (selector := selectors.build_workload_selector(context)):
            context.patch_builder.set_spread_constraints(
                _add_selector(constraints, selector), _build_injection_reason(context, setting, constraints)
            )
    elif context.patch_builder.is_rule_possibly_applied(RULE_NAME):
        _update_constraints(context, existing)
    elif context.policy.merge_constraints:
        _merge_constraints(context, existing)


def _select_injected_constraints(context: AdmissionContext) -> tuple[list[SpreadConstraint], str]:
    """Return the constraints for a pod that has none, and the setting that they are attributed to."""
    if find_skip_reason(context):
        return [], ""
    constraints, context.decision.dropped_topology_keys = select_constraints(context)
    has_preference = context.pod.spec.affinity and list_declared_preferences(context)
    return constraints, "spread.merge" if has_preference else "spread.levels"


def _merge_constraints(context: AdmissionContext, existing: Sequence[SpreadConstraint]) -> None:
    plan = plan_merge(context, existing)
    context.decision.dropped_topology_keys = plan.dropped_keys
    if revision_label := selectors.find_revision_label(context):
        for index in plan.scoped_indexes:
            reason = _build_merge_reason(context, "makes a soft constraint count only the pods of this revision")
            context.patch_builder.add_spread_selector_label(index, *revision_label, reason)
    if plan.additions and (selector := selectors.build_revision_selector(context)):
        existing_keys = [constraint["topologyKey"] for constraint in existing]
        for constraint in _add_selector(plan.additions, selector):
            effect = (
                "adds a soft constraint for this revision, since the hard one counts all revisions"
                if constraint["topologyKey"] in existing_keys
                else "adds a soft constraint for each configured topology key that the pod's own constraints omit"
            )
            context.patch_builder.add_spread_constraint(constraint, _build_merge_reason(context, effect))


def _update_constraints(context: AdmissionContext, existing: Sequence[SpreadConstraint]) -> None:
    """On reinvocation, undo the first invocation's changes, decide again, and patch the pod if the result differs.

    A later webhook may have added constraints, a node selector or a volume since then.
    """
    injected, others = _split_injected_constraints(context, existing)
    desired = [_revert_scoping(context, constraint) for constraint in others]
    if others:
        plan = plan_merge(context, desired) if context.policy.merge_constraints else MergePlan()
        for index in plan.scoped_indexes:
            desired[index] |= {"labelSelector": selectors.add_revision(context, desired[index]["labelSelector"])}
        additions, is_applied = plan.additions, bool(plan.additions or plan.scoped_indexes)
        reason = _build_merge_reason(context, "merges the configured topology keys with the pod's other constraints")
        build_selector = selectors.build_revision_selector
    else:
        additions, setting = _select_injected_constraints(context)
        is_applied, reason = bool(additions), _build_injection_reason(context, setting, additions)
        build_selector = selectors.build_workload_selector
    selector = injected[0]["labelSelector"] if injected else additions and build_selector(context)
    desired_injected = _add_selector(additions, selector) if selector else ()
    if (desired, desired_injected) == (others, tuple(injected)):
        return
    if not is_applied:
        explanation = "a later webhook changed where the pod may run, so Podwright removed its constraints"
        reason = Reason(RULE_NAME, WITHDRAWN_SOURCE, explanation)
    context.patch_builder.set_spread_constraints((*desired, *desired_injected), reason)
    context.patch_builder.mark_rule_reverted(RULE_NAME)


def _split_injected_constraints(
    context: AdmissionContext, existing: Sequence[SpreadConstraint]
) -> tuple[list[SpreadConstraint], list[SpreadConstraint]]:
    """Return the constraints that the first invocation added, and all others."""
    configured = list(context.policy.spread_constraints.values())
    possible_constraints = [*configured, *map(convert_to_soft_constraint, configured)] + [
        build_soft_constraint(constraint.get("topologyKey"), constraint.get("maxSkew"))
        for constraint in existing
        if constraint.get("whenUnsatisfiable") == "DoNotSchedule"
    ]
    injected: list[SpreadConstraint] = []
    others: list[SpreadConstraint] = []
    for constraint in existing:
        selector = constraint.get("labelSelector")
        is_injected = (
            not context.managed_fields.has_spread_constraint(constraint)
            and constraint in _add_selector(possible_constraints, selector)
            and all(constraint["topologyKey"] != other["topologyKey"] for other in injected)
            and _is_injected_selector(context, selector)
        )
        (injected if is_injected else others).append(constraint)
    return injected, others


def _is_injected_selector(context: AdmissionContext, selector: Manifest | None) -> bool:
    if not selector or not matches_label_selector(selector, context.pod.metadata.labels):
        return False
    # A later webhook may have changed the labels, but only Podwright writes a revision hash into a selector.
    return selectors.has_revision(context, selector) or selectors.build_workload_selector(context) in (selector, None)


def _revert_scoping(context: AdmissionContext, constraint: SpreadConstraint) -> SpreadConstraint:
    """Return a copy of `constraint`, without its revision hash if a merge would have added that."""
    match constraint:
        case {"whenUnsatisfiable": "ScheduleAnyway", "labelSelector": dict(selector)} if (
            context.policy.merge_constraints and selectors.has_revision(context, selector)
        ):
            unscoped = constraint | {"labelSelector": selectors.remove_revision(context, selector)}
            if is_scopable(context, unscoped) and selectors.selects_only_own_workload(
                context, unscoped["labelSelector"]
            ):
                return unscoped
    return dict(constraint)


def _add_selector(constraints: list[SpreadConstraint], selector: Manifest | None) -> tuple[SpreadConstraint, ...]:
    selector_field = {"labelSelector": selector}
    return tuple([constraint | selector_field for constraint in constraints])


def _build_injection_reason(context: AdmissionContext, setting: str, constraints: list[SpreadConstraint]) -> Reason:
    topology_keys = [constraint["topologyKey"] for constraint in constraints]
    return _build_spread_reason(context.policy.get_config_path(setting), *topology_keys)


@lru_cache(maxsize=1024)
def _build_spread_reason(setting: str, *topology_keys: str) -> Reason:
    explanation = f"{setting} spreads workloads without constraints of their own over {', '.join(topology_keys)}"
    return Reason(RULE_NAME, setting, explanation)


def _build_merge_reason(context: AdmissionContext, effect: str) -> Reason:
    setting = context.policy.get_config_path("spread.merge")
    return Reason(RULE_NAME, setting, f"{setting} {effect}")
