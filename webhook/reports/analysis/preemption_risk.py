"""Finds workloads that pods with `priority.default` could preempt, although no lower priority was configured."""

from collections.abc import Iterable

from webhook.admission.checks.config import find_highest_preempting_default
from webhook.admission.decision import DeniedBy, Finding
from webhook.admission.snapshot import Snapshot
from webhook.api.priority import NO_PRIORITY_CLASS, PriorityClasses
from webhook.formatting import format_list
from webhook.policy.resolver import NamespacePolicy, PolicyResolver
from webhook.reports.live.workloads import LiveWorkload

# Their pods cannot simply be rescheduled: one is bound to its node, the other has a stable identity and volumes.
_NON_RELOCATABLE_KINDS = ("DaemonSet", "StatefulSet")


def check_preemption_risk(
    workloads: Iterable[LiveWorkload], snapshot: Snapshot, resolver: PolicyResolver
) -> list[Finding]:
    """Return at most one warning. Policies in observe mode count too, so that it appears before they are enforced."""
    classes = snapshot.priority_classes
    enforced_default = classes and find_highest_preempting_default(resolver.list_enforceable_policies(), classes)
    highest_default = classes and find_highest_preempting_default(resolver.all_policies, classes)
    if not classes or not highest_default:
        return []
    at_risk = [
        workload
        for workload in workloads
        if _is_at_risk(
            workload,
            resolver.get_pod_policy(workload.namespace, snapshot.namespaces, workload.shared_labels),
            classes,
            highest_default.value,
        )
    ]
    if not at_risk:
        return []
    at_risk.sort(key=lambda workload: workload.kind not in _NON_RELOCATABLE_KINDS)
    max_names = max(6, sum(workload.kind in _NON_RELOCATABLE_KINDS for workload in at_risk))
    names = format_list(
        (f"{workload.kind} {workload.namespace}/{workload.name}" for workload in at_risk), min(max_names, 30)
    )
    condition = "" if enforced_default == highest_default else "with mode: enforce, "
    message = f"{condition}{highest_default} may preempt pods that name no class: {names}"
    remediation = (
        "make the default a class with preemptionPolicy: Never until these have restarted with their priority; "
        "where Podwright sets none, name a class in the template "
        f"or add a globalDefault of {highest_default.value} as the minimum"
    )
    return [Finding("priority/outranks", DeniedBy.NONE, message, remediation=remediation)]


def _is_at_risk(
    workload: LiveWorkload, policy: NamespacePolicy, classes: PriorityClasses, highest_default_priority: int
) -> bool:
    default = classes.by_name.get(policy.default_class or "", classes.default)
    next_pod_class = classes.default if policy.observe else default
    lowest_priority = min((replica.priority for replica in workload.replicas), default=next_pod_class.value)
    # A lower default class is a deliberate choice. An exempt namespace has no default.
    has_configured_priority = (
        not policy.exempt and default is not NO_PRIORITY_CLASS and lowest_priority >= default.value
    )
    return (
        lowest_priority < highest_default_priority
        and not has_configured_priority
        and not workload.declared_priority_class
    )
