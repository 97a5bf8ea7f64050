"""Runs the rules on a pod: `mutate_pod` and `validate_pod` for the two webhooks, and `preview_pod` for both at once.

None of them modifies its request. The rules mutate a copy, and the decision's patch holds the difference.
"""

from collections.abc import Callable, Iterable

from webhook.admission import pod_updates
from webhook.admission.checks import pod, pod_spec
from webhook.admission.context import AdmissionContext
from webhook.admission.decision import Decision, DeniedBy, Finding, apply_policy_mode, is_allowed
from webhook.admission.rules import critical, dedicated, host_ports, preferred_affinity, priority
from webhook.admission.rules.limits import rule as limits
from webhook.admission.rules.spread import rule as spread
from webhook.admission.snapshot import Snapshot
from webhook.api.pod import Pod
from webhook.api.review import AdmissionRequest
from webhook.policy.resolver import BUILT_IN_PLUGINS_POLICY, PolicyResolver

RuleStep = Callable[[AdmissionContext], None]

# The order matters: a rule sees the changes of the rules before it.
MUTATORS: tuple[RuleStep, ...] = (
    priority.mutate,
    limits.mutate,
    dedicated.mutate,
    host_ports.mutate,
    spread.mutate,
    preferred_affinity.mutate,
)
VALIDATORS: tuple[RuleStep, ...] = (priority.validate, limits.validate, dedicated.validate)
# The steps that the built-in plugins also perform.
_PLUGIN_MUTATORS: tuple[RuleStep, ...] = (priority.mutate, limits.mutate)


def mutate_pod(request: AdmissionRequest[Pod], snapshot: Snapshot, resolver: PolicyResolver) -> Decision:
    """Return the mutating webhook's decision.

    Violations are reported but, except for a host port conflict, not denied: a later webhook may fix the pod.
    """
    if request.operation == "UPDATE" and not request.sub_resource and resolver.replaces_plugins:
        return pod_updates.restore_priority_fields(request)
    if not _should_handle_request(request, resolver) or pod_spec.find_spec_error(request.object.spec):
        return Decision()
    policy = resolver.get_pod_policy(request.namespace, snapshot.namespaces, request.object.metadata.labels)
    context = AdmissionContext(request, snapshot, policy, resolver.replaces_plugins)
    if critical.is_mirror_pod_request(request):
        return Decision() if request.sub_resource else _admit_mirror_pod(context)
    decision = _admit_resize(context) if request.sub_resource else _admit_create(context)
    if decision.findings:
        decision.findings = apply_policy_mode(decision.findings, policy, resolver)
        # Deny a port conflict here: no later webhook can fix it, and the pod might preempt the one that uses the port.
        port_conflicts = [finding for finding in decision.findings if finding.id == host_ports.PORT_IN_USE_ID]
        if not is_allowed(port_conflicts, resolver):
            decision.allowed, decision.patch, decision.changes = False, [], []
    return decision


def validate_pod(request: AdmissionRequest[Pod], snapshot: Snapshot, resolver: PolicyResolver) -> Decision:
    """Return the validating webhook's decision on the pod after all mutating webhooks have run."""
    if not _should_handle_request(request, resolver) or critical.is_mirror_pod_request(request):
        return Decision()
    policy = resolver.get_pod_policy(request.namespace, snapshot.namespaces, request.object.metadata.labels)
    context = AdmissionContext(request, snapshot, policy, resolver.replaces_plugins)
    decision = context.decision
    if spec_error := pod_spec.find_spec_error(request.object.spec):
        decision.findings.append(spec_error)
    elif not policy.exempt:
        _run_steps((limits.validate,) if request.sub_resource else VALIDATORS, context)
    if policy.observe:
        # Only `mutate_pod` saw the pod with the suppressed changes applied, and it has already warned.
        decision.findings = _exclude_config_denials(decision.findings)
    decision.findings = apply_policy_mode(decision.findings, policy, resolver)
    decision.allowed = is_allowed(decision.findings, resolver)
    return decision


def preview_pod(request: AdmissionRequest[Pod], snapshot: Snapshot, resolver: PolicyResolver) -> Decision:
    """Simulate all of admission, including the built-in plugins, for a pod built from a manifest."""
    policy = resolver.get_pod_policy(request.namespace, snapshot.namespaces, request.object.metadata.labels)
    context = AdmissionContext(request, snapshot, policy, resolver.replaces_plugins, is_preview=True)
    if spec_error := pod_spec.find_spec_error(request.object.spec):
        decision = Decision(findings=[spec_error])
    else:
        decision = _admit_create(
            context if resolver.replaces_plugins else _apply_builtin_plugins(context, annotate=False)
        )
    decision.findings = apply_policy_mode(decision.findings, policy, resolver)
    decision.allowed = all(finding.denied_by is DeniedBy.NONE for finding in decision.findings)
    return decision


def _should_handle_request(request: AdmissionRequest[Pod], resolver: PolicyResolver) -> bool:
    if request.sub_resource:
        return (
            request.sub_resource == "resize" and resolver.replaces_plugins and not pod_updates.is_terminating(request)
        )
    return request.operation == "CREATE"


def _admit_create(context: AdmissionContext) -> Decision:
    policy = context.policy
    if not (policy.exempt or policy.observe):
        _run_steps(MUTATORS, context)
        _commit_changes(context, annotate=True)
    elif context.replaces_plugins:
        context = _apply_builtin_plugins(context, annotate=True)
    if context.is_preview or not policy.exempt:
        _run_steps(VALIDATORS, context)
    if policy.exempt:
        return context.decision
    # No user sees the warnings on a pod that a controller creates.
    if context.is_preview or not context.pod.metadata.owner_references:
        pod.check_pod(context)
    if policy.observe:
        _run_observe_mode(context)
    return context.decision


def _run_observe_mode(context: AdmissionContext) -> None:
    """Run the rules on a copy of the pod, and record their changes and findings without a patch."""
    decision = context.decision
    trial_context = context.create_next_context(context.policy, replaces_plugins=context.replaces_plugins)
    _run_steps(MUTATORS, trial_context)
    # Plugin denials apply to the unmutated pod that is admitted; config denials would apply to the mutated pod.
    decision.findings = _exclude_config_denials(decision.findings) + trial_context.decision.findings
    trial_context.decision.findings = []
    _run_steps(VALIDATORS, trial_context)
    decision.findings += [
        finding for finding in trial_context.decision.findings if finding.denied_by is DeniedBy.CONFIG
    ]
    decision.missing_refs |= trial_context.decision.missing_refs
    decision.skipped_rules |= trial_context.decision.skipped_rules
    _suppress_changes(trial_context, decision)


def _apply_builtin_plugins(context: AdmissionContext, *, annotate: bool) -> AdmissionContext:
    """Apply the defaults of the Priority and LimitRanger plugins, and return a context for the resulting pod."""
    plugin_context = context.create_next_context(BUILT_IN_PLUGINS_POLICY, replaces_plugins=True)
    _run_steps(_PLUGIN_MUTATORS, plugin_context)
    _commit_changes(plugin_context, annotate=annotate)
    next_context = plugin_context.create_next_context(context.policy, replaces_plugins=context.replaces_plugins)
    next_context.decision = plugin_context.decision
    return next_context


def _admit_mirror_pod(context: AdmissionContext) -> Decision:
    critical.mutate(context)
    if context.policy.observe:
        _suppress_changes(context, context.decision)
    else:
        _commit_changes(context, annotate=True)
    return context.decision


def _admit_resize(context: AdmissionContext) -> Decision:
    """Default and validate the resources of a resized pod, as LimitRanger does."""
    plugin_context = context.create_next_context(BUILT_IN_PLUGINS_POLICY, replaces_plugins=True)
    limits.mutate(plugin_context)
    _commit_changes(plugin_context, annotate=False)  # The API server drops annotations from a resize.
    limits.validate(plugin_context)
    return plugin_context.decision


def _run_steps(steps: Iterable[RuleStep], context: AdmissionContext) -> None:
    for step in steps:
        step(context)


def _commit_changes(context: AdmissionContext, *, annotate: bool) -> None:
    decision = context.decision
    decision.changes += context.patch_builder.changes
    # Omit the annotation if a rule was skipped, so that a move does not accept the pod as a replacement.
    decision.patch += context.patch_builder.build_patch(annotate=annotate and not decision.skipped_rules)


def _suppress_changes(context: AdmissionContext, decision: Decision) -> None:
    decision.suppressed_changes = context.patch_builder.changes
    for reason in dict.fromkeys(change.reason for change in decision.suppressed_changes):
        message = f"with mode: enforce, the {reason.rule} rule would change this pod: {reason.explanation}"
        decision.findings.append(Finding("observe/would-change", DeniedBy.NONE, message))


def _exclude_config_denials(findings: list[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.denied_by is not DeniedBy.CONFIG]
