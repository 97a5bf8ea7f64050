"""Applies resource defaults, repairs LimitRange defaults that would get the pod denied, and validates the result.

Mutates: resources.requests and resources.limits of spec.containers[*] and spec.initContainers[*].
"""

from webhook.admission.context import AdmissionContext
from webhook.admission.rules.limits import config_defaults, limit_range_defaults, messages, repair
from webhook.admission.rules.limits.violations import find_pod_violations


def mutate(context: AdmissionContext) -> None:
    spec, limit_ranges, policy = context.pod.spec, context.limit_ranges, context.policy
    has_new_defaults = limit_ranges.effective_defaults and limit_range_defaults.apply_limit_range_defaults(context)
    violations = find_pod_violations(spec, limit_ranges, context.snapshot.minor_version)
    if violations and policy.repair_limits:
        repair.repair_defaulted_resources(context, violations)
    if violations and has_new_defaults and not context.replaces_plugins:
        limit_range_defaults.revert_invalid_defaults(context)
    if policy.resource_defaults:
        if context.snapshot.limit_ranges is None or context.snapshot.quotas is None:
            context.skip_rule("limits")
        else:
            quotas = context.snapshot.quotas.get(context.request.namespace, {})
            config_defaults.apply_config_defaults(
                context, policy.resource_defaults, [quotas[name] for name in sorted(quotas)]
            )
    context.resources_valid = not violations


def validate(context: AdmissionContext) -> None:
    if not context.resources_valid:
        violations = find_pod_violations(context.pod.spec, context.limit_ranges, context.snapshot.minor_version)
        context.decision.findings += [messages.build_finding(context, violation) for violation in violations]
