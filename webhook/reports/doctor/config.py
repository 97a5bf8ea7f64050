"""Checks that the config is valid, that its PriorityClasses exist, and that it admits the running workloads."""

from dataclasses import replace

from webhook.admission.checks.config import check_missing_default_classes, check_shadowed_modes
from webhook.admission.decision import is_webhook_denial
from webhook.formatting import quote_text
from webhook.policy.config import CONFIG_MAP_NAME
from webhook.policy.resolver import PolicyResolver
from webhook.reports.analysis.preemption_risk import check_preemption_risk
from webhook.reports.audit.drift import with_enforce_mode
from webhook.reports.doctor.context import REAPPLY_REMEDIATION, UNKNOWN_CONFIG_SUMMARY, CheckContext, CheckResult
from webhook.reports.live.reader import FORBIDDEN
from webhook.reports.live.workloads import check_spread_owners, collect_workloads
from webhook.reports.state import ConfigStatus


async def check_live_config(context: CheckContext, check: CheckResult) -> str:
    for finding in context.state.findings:
        if finding.id == FORBIDDEN:
            check.add_warning(FORBIDDEN, finding.message, "Run doctor as a user with that permission.")
        else:
            remediation = f"Run `kubectl -n {context.install_namespace} edit configmap {CONFIG_MAP_NAME}`."
            check.add_error(finding.id, finding.message, remediation)
    if not context.state.is_config_known:
        return "not known"
    if context.state.config_status is ConfigStatus.MISSING:
        message = (
            f"there is no ConfigMap {context.install_namespace}/{CONFIG_MAP_NAME}, so the checks assume the defaults"
        )
        check.add_warning("doctor/no-config", message, REAPPLY_REMEDIATION)
        return "missing"
    for warning in check_shadowed_modes(context.resolver, context.snapshot.namespaces):
        check.add_warning(warning.id, warning.message, _format_sentence(warning.remediation))
    return f"valid, mode: {context.resolver.config.mode}"


async def check_priority_classes(context: CheckContext, check: CheckResult) -> str:
    if not context.state.is_config_known:
        return UNKNOWN_CONFIG_SUMMARY
    existing_classes = context.priority_classes.by_name
    default_classes = {policy.default_class for policy in context.resolver.all_policies if policy.default_class}
    allowed_by_path = {
        policy.get_config_path("priority.allowed"): policy.allowed_classes or ()
        for policy in context.resolver.all_policies
    }
    remediation = "Create the class, or change the setting."
    for finding in check_missing_default_classes(context.resolver, context.priority_classes):
        check.add_error("doctor/class-missing", finding.message, remediation)
    for config_path, names in allowed_by_path.items():
        for name in (name for name in names if name not in existing_classes):
            check.add_warning(
                "doctor/class-missing", f"{config_path} lists {quote_text(name)}, which does not exist", remediation
            )
    named_classes = {*default_classes, *(name for names in allowed_by_path.values() for name in names)}
    return (
        f"{len(named_classes & existing_classes.keys())} of the {len(named_classes)} named exist"
        if named_classes
        else "the config names none"
    )


async def check_workloads(context: CheckContext, check: CheckResult) -> str:
    if not context.state.is_config_known:
        return UNKNOWN_CONFIG_SUMMARY
    enforcing_resolver = PolicyResolver(with_enforce_mode(context.resolver.config), context.install_namespace)
    # A replacement pod reuses its predecessor's host ports.
    snapshot = replace(context.snapshot, host_port_usage=None)
    collector = await collect_workloads(context.reader, context.progress)
    workloads = collector.workloads
    for workload in workloads:
        findings = workload.predict_admission(snapshot, enforcing_resolver).decision.findings
        if causes := [finding.message for finding in findings if is_webhook_denial(finding, enforcing_resolver)]:
            is_observed = context.resolve_policy(workload.namespace).observe
            outcome = "would be denied with mode: enforce" if is_observed else "will be denied"
            message = f"the next pod of {workload.kind} {workload.namespace}/{workload.name} {outcome}: {causes[0]}"
            remediation = f"Change the workload or the config. `podwright audit -n {workload.namespace}` shows details."
            (check.add_warning if is_observed else check.add_error)("doctor/would-refuse", message, remediation)
    summary = f"the config admits {len(workloads) - len(check.findings):,} of {len(workloads):,}"
    owner_findings = check_spread_owners(collector, context.snapshot, context.resolver)
    for finding in (*check_preemption_risk(workloads, context.snapshot, context.resolver), *owner_findings):
        check.add_warning(finding.id, finding.message, _format_sentence(finding.remediation))
    for denial in context.reader.build_denial_findings():
        check.add_warning(denial.id, denial.message, "Run doctor as a user with that permission.")
    for skipped in context.reader.skipped_objects.values():
        message, _, remediation = skipped.message.rpartition("; ")
        check.add_warning(skipped.id, message, _format_sentence(remediation))
    return summary


def _format_sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."
