"""Explains why a pod gets no constraints, regardless of node labels."""

from webhook.admission.context import AdmissionContext
from webhook.admission.decision import SkipReason
from webhook.admission.rules.spread.constraints import requires_explicit_topology_keys
from webhook.admission.rules.spread.selectors import find_owner_skip_reason
from webhook.admission.rules.spread.usable_nodes import find_unpreferred_topology_key, list_declared_preferences
from webhook.api.annotations import SPREAD_ANNOTATION
from webhook.formatting import escape_control_characters


def find_skip_reason(context: AdmissionContext) -> SkipReason | None:
    return find_general_skip_reason(context) or (find_affinity_conflict(context) if context.pod.spec.affinity else None)


def find_general_skip_reason(context: AdmissionContext) -> SkipReason | None:
    """Return why the spread rule does not change the pod in any way, or None."""
    pod = context.pod
    if skip_reason := find_owner_skip_reason(context):
        return skip_reason
    if pod.has_spread_opt_out():
        return SkipReason(f'its pods are annotated {SPREAD_ANNOTATION}: "off"', "remove that")
    if scheduling_field := pod.spec.find_scheduler_bypass():
        return _format_conflict(scheduling_field)
    if requires_explicit_topology_keys(context):
        setting = context.policy.get_config_path("spread.levels")
        return SkipReason(
            "Karpenter provisions nodes even for soft constraints", f"list the required topology keys in {setting}"
        )
    return None


def find_affinity_conflict(context: AdmissionContext) -> SkipReason | None:
    """Return why an added constraint would compete with the pod's affinity, or None."""
    affinity = context.pod.spec.affinity
    if affinity and affinity.pod_affinity and (affinity.pod_affinity.required or affinity.pod_affinity.preferred):
        return _format_conflict("pod affinity")
    if not list_declared_preferences(context):
        return None
    if not context.policy.merge_constraints:
        setting = context.policy.get_config_path("spread.merge")
        return SkipReason(f"its pods have a preferred node affinity, and {setting} is false", "set it to true")
    if key := find_unpreferred_topology_key(context):
        return SkipReason(
            f"its pods have a preferred node affinity that not every {escape_control_characters(key)} satisfies",
            "add matching nodes to the others",
        )
    return None


def _format_conflict(scheduling_field: str) -> SkipReason:
    return SkipReason(
        f"its pods have {scheduling_field}, which constraints would conflict with", "give them explicit constraints"
    )
