"""Warns that a workload's replicas do not get the configured spread, with the cause and the remediation."""

from webhook.admission.context import AdmissionContext
from webhook.admission.decision import DeniedBy, MissingSpread, SkipReason
from webhook.admission.rules.spread.constraints import explain_dropped_keys, select_constraints
from webhook.admission.rules.spread.merge import plan_merge
from webhook.admission.rules.spread.selectors import find_owner_label_keys, find_owner_skip_reason, find_revision_label
from webhook.admission.rules.spread.skip_reasons import find_skip_reason
from webhook.api.annotations import SPREAD_ANNOTATION
from webhook.api.meta import OwnerReference
from webhook.api.selectors import HOSTNAME_LABEL
from webhook.formatting import escape_control_characters, format_list
from webhook.placement.skew import NON_SPREADABLE_KINDS

NOT_SPREAD_ID = "spread/not-spread"
JOB_NAME_LABEL = "batch.kubernetes.io/job-name"
OPT_OUT_REMEDIATION = f'if that is intended, annotate the pods {SPREAD_ANNOTATION}: "off"'


def check_missing_spread(context: AdmissionContext, replica_count: int, identifying_keys: tuple[str, ...]) -> None:
    """Add a warning if the replicas are not spread.

    `context` must hold the pod from before the spread rule, and the decision from after all rules.
    `identifying_keys` are the pod label keys to suggest for `spread.owners`.
    """
    decision, owner = context.decision, context.pod.get_controller()
    if owner is None or owner.kind in NON_SPREADABLE_KINDS or _has_explicit_opt_out(context):
        return
    if context.pod.spec.topology_spread_constraints:
        missing = _explain_missing_merge(context, owner, identifying_keys)
    elif any(change.reason.rule == "spread" for change in (*decision.changes, *decision.suppressed_changes)):
        return
    else:
        missing = _explain_missing_spread(context, owner, identifying_keys)
    if missing:
        decision.missing_spread = missing
        context.add_finding(NOT_SPREAD_ID, DeniedBy.NONE, _format_message(missing, replica_count))


def format_owner_kind(owner: OwnerReference) -> str:
    """Return the owner's kind in the format of a `spread.owners` key."""
    return owner.to_object_ref("").kind


def _has_explicit_opt_out(context: AdmissionContext) -> bool:
    return not context.policy.spread_constraints or context.pod.has_spread_opt_out()


def _format_message(missing: MissingSpread, replica_count: int) -> str:
    keys = (
        f" over {format_list(map(escape_control_characters, missing.topology_keys))}" if missing.topology_keys else ""
    )
    when = " after a rollout" if missing.is_only_after_rollout else ""
    opt_out = f", or {OPT_OUT_REMEDIATION}" if missing.suggests_opt_out else ""
    return f"its {replica_count} replicas are not spread{keys}{when}: {missing.reason}{opt_out}"


def _explain_missing_merge(
    context: AdmissionContext, owner: OwnerReference, identifying_keys: tuple[str, ...]
) -> MissingSpread | None:
    plan = plan_merge(context, context.pod.spec.topology_spread_constraints)
    if plan.omitted_keys and (reason := plan.omission_reason):
        if _needs_owner_entry(context, owner):
            reason = _explain_missing_owner_entry(context, owner, identifying_keys)
        return MissingSpread(reason, tuple(plan.omitted_keys))
    unscoped_keys = tuple(key for key in plan.unscoped_keys if key != HOSTNAME_LABEL)
    if unscoped_keys and (revision_label := find_revision_label(context)):
        reason = SkipReason(
            "their soft constraint counts all revisions, and may select other workloads' pods",
            f"add `matchLabelKeys: [{revision_label[0]}]` to it",
        )
        return MissingSpread(reason, unscoped_keys, is_only_after_rollout=True)
    return None


def _needs_owner_entry(context: AdmissionContext, owner: OwnerReference) -> bool:
    return bool(find_owner_skip_reason(context)) and find_owner_label_keys(context.policy.spread_owners, owner) is None


def _explain_missing_spread(
    context: AdmissionContext, owner: OwnerReference, identifying_keys: tuple[str, ...]
) -> MissingSpread | None:
    constraints, dropped_keys = select_constraints(context)
    if not constraints:
        # If no key was dropped, nodes are the cluster's only topology domains and there is nothing to fix.
        dropped_keys = context.decision.dropped_topology_keys or dropped_keys
        return (
            MissingSpread(explain_dropped_keys(context, dropped_keys), suggests_opt_out=False) if dropped_keys else None
        )
    if context.pod.spec.node_name:
        return MissingSpread(SkipReason("they all name one node", "remove nodeName"))
    if _needs_owner_entry(context, owner):
        return MissingSpread(_explain_missing_owner_entry(context, owner, identifying_keys))
    skip_reason = find_skip_reason(context)
    return MissingSpread(skip_reason) if skip_reason else None


def _explain_missing_owner_entry(
    context: AdmissionContext, owner: OwnerReference, label_keys: tuple[str, ...]
) -> SkipReason:
    kind, setting = format_owner_kind(owner), context.policy.get_config_path("spread.owners")
    if kind == "Job" and JOB_NAME_LABEL in context.pod.metadata.labels:
        label_keys = (JOB_NAME_LABEL,)
    if label_keys:
        remediation = f"add `{kind}: [{', '.join(label_keys)}]` to it"
    else:
        remediation = f"give the pods of each {owner.kind} a unique label, and add `{kind}: [THAT-LABEL]` to it"
    return SkipReason(f"{setting} does not list their owner's kind", remediation)
