"""Formats violations as findings that name the container, the value, the LimitRange and the remediation."""

from webhook.admission.context import AdmissionContext
from webhook.admission.decision import DeniedBy, Finding
from webhook.admission.rules.limits.repair import find_source_default
from webhook.admission.rules.limits.violations import Violation, ViolationKind
from webhook.api.defaulting import with_pod_level_defaults
from webhook.api.json_pointer import escape_pointer_token
from webhook.api.limit_range import ResourceConstraint
from webhook.api.pod import PodSpec, ResourceRequirements
from webhook.api.quantity import describe_quantity, parse_millis
from webhook.api.resources import ResourceField, compute_container_totals, compute_pod_totals, to_singular
from webhook.formatting import escape_control_characters, quote_text

_INVALID_RESOURCE_MESSAGES = {
    ViolationKind.UNKNOWN_RESOURCE: "{resource} is not a resource that containers can request; check its spelling",
    ViolationKind.REQUEST_NOT_EQUAL_TO_LIMIT: (
        "{resource} cannot be overcommitted; set its request and its limit to the same value"
    ),
    ViolationKind.FRACTIONAL_QUANTITY: "{resource} {request} is not a whole number of units or pages; round it",
    ViolationKind.HUGEPAGES_WITHOUT_CPU_OR_MEMORY: "{resource} also requires a cpu or memory request; add one",
    ViolationKind.UNSUPPORTED_AT_POD_LEVEL: (
        "spec.resources takes only cpu, memory and hugepages; move {resource} to a container"
    ),
}


def format_container_name(spec: PodSpec, container_index: int | None) -> str:
    if container_index is None:
        return "pod"
    container_type = "container" if container_index < len(spec.containers) else "init container"
    return f"{container_type} {quote_text(spec.list_all_containers()[container_index].name)}"


def build_resource_path(
    spec: PodSpec, container_index: int | None, resource_field: ResourceField, resource: str
) -> str:
    parent_path = "/spec" if container_index is None else spec.get_container_pointer(container_index)
    return f"{parent_path}/resources/{resource_field}/{escape_pointer_token(resource)}"


def build_finding(context: AdmissionContext, violation: Violation) -> Finding:
    spec, container_index = _build_effective_spec(context), violation.container_index
    if violation.constraint:
        finding_id, message = _format_constraint_violation(context, violation, violation.constraint)
    else:
        finding_id, message = _format_validation_error(context, violation)
    denied_by = DeniedBy.PLUGIN if violation.constraint else DeniedBy.API
    path = build_resource_path(spec, container_index, violation.resource_field, violation.resource)
    return Finding(finding_id, denied_by, f"{format_container_name(spec, container_index)}: {message}", path)


def format_min_max_violation(
    kind: str, constraint: ResourceConstraint, subject: str, value: str | None
) -> tuple[str, str]:
    """Return the finding id and message for a violation of `kind` "min" or "max". `value` is None if it is unset."""
    finding_id, amount, relation, bound_name, verb, direction = {
        "min": ("limits/below-min", constraint.min, "below", "minimum", "raise", "more"),
        "max": ("limits/above-max", constraint.max, "above", "maximum", "lower", "less"),
    }[kind]
    quantity = describe_quantity(constraint.resource, amount or 0)
    bound = f"{bound_name} {quantity} of LimitRange {quote_text(constraint.source)}"
    if value is None:
        return "limits/missing", f"{subject} is missing, and the {bound} needs one; set it to {quantity} or {direction}"
    return finding_id, f"{subject} {value} is {relation} the {bound}; {verb} it to {quantity} or {direction}"


def _build_effective_spec(context: AdmissionContext) -> PodSpec:
    return with_pod_level_defaults(context.pod.spec, context.snapshot.minor_version)


def _format_constraint_violation(
    context: AdmissionContext, violation: Violation, constraint: ResourceConstraint
) -> tuple[str, str]:
    resource, resource_field = violation.resource, violation.resource_field
    total = "total " if violation.container_index is None else ""
    if violation.kind is not ViolationKind.RATIO:
        subject = f"{total}{resource} {to_singular(resource_field)}"
        return format_min_max_violation(
            violation.kind, constraint, subject, _format_value_with_source(context, violation, resource_field)
        )

    request, limit = (
        _compute_amount(_build_effective_spec(context), violation, field) for field in ("requests", "limits")
    )
    ratio = f"{(constraint.max_ratio or 0) / 1000:g}"
    bound = f"the maxLimitRequestRatio {ratio} of LimitRange {quote_text(constraint.source)}"
    if not request or not limit:
        return (
            "limits/missing",
            f"{total}{resource} {to_singular(resource_field)} is missing or 0, and {bound} needs one; set it",
        )
    # The API server's floating-point arithmetic denies some ratios that equal the maximum.
    relation = "exceeds" if limit * 1000 > request * (constraint.max_ratio or 0) else "is, after rounding, more than"
    return "limits/above-ratio", (
        f"{total}{resource} limit {_format_value_with_source(context, violation, 'limits')} over request "
        f"{_format_value_with_source(context, violation, 'requests')} {relation} {bound}; "
        "lower the limit or raise the request"
    )


def _format_validation_error(context: AdmissionContext, violation: Violation) -> tuple[str, str]:
    spec, resource, resource_field = _build_effective_spec(context), violation.resource, violation.resource_field
    pod_level = spec.resources or ResourceRequirements()
    resources = (
        pod_level
        if violation.container_index is None
        else spec.list_all_containers()[violation.container_index].resources
    )
    if violation.kind in _INVALID_RESOURCE_MESSAGES:
        message = _INVALID_RESOURCE_MESSAGES[violation.kind].format(
            resource=escape_control_characters(resource), request=resources.requests.get(resource)
        )
        return "resources/invalid", message
    if violation.kind is ViolationKind.POD_BELOW_CONTAINER_TOTAL:
        total = describe_quantity(resource, compute_container_totals(spec, resource_field)[resource])
        return "resources/above-pod-level", (
            f"the containers' {resource} {resource_field}, defaults included, add up to {total}, above the pod's own "
            f"{getattr(pod_level, resource_field)[resource]}; raise spec.resources or lower them"
        )
    limit = (
        resources.limits[resource]
        if violation.container_index is None
        else _format_value_with_source(context, violation, "limits")
    )
    if violation.kind is ViolationKind.LIMIT_ABOVE_POD_LIMIT:
        pod_limit = pod_level.limits[resource]
        return "resources/above-pod-level", (
            f"{resource} limit {limit} is above the pod's own limit {pod_limit}; set it to {pod_limit} or less"
        )
    request = (
        resources.requests[resource]
        if violation.container_index is None
        else _format_value_with_source(context, violation, "requests")
    )
    return "resources/request-above-limit", (
        f"{resource} request {request} is above its limit {limit}; "
        f"set a limit of {resources.requests[resource]} or more, or lower the request"
    )


def _compute_amount(spec: PodSpec, violation: Violation, resource_field: ResourceField) -> int | None:
    if violation.container_index is None:
        return compute_pod_totals(spec, resource_field).get(violation.resource)
    container = spec.list_all_containers()[violation.container_index]
    quantity = getattr(container.resources, resource_field).get(violation.resource)
    return None if quantity is None else parse_millis(quantity)


def _format_value_with_source(
    context: AdmissionContext, violation: Violation, resource_field: ResourceField
) -> str | None:
    """Format a value with its LimitRange if it is a default, or a total with its largest container; None if unset."""
    spec, container_index, resource = _build_effective_spec(context), violation.container_index, violation.resource
    amount = _compute_amount(spec, violation, resource_field)
    if amount is None:
        return None
    if container_index is not None:
        container = spec.list_all_containers()[container_index]
        default = find_source_default(context, container_index, container, resource_field, resource)
        quantity: str = getattr(container.resources, resource_field)[resource]
        return f"{quantity} (the default of LimitRange {quote_text(default.source)})" if default else quantity

    amount_by_index = {
        index: parse_millis(quantities[resource])
        for index, container in enumerate(spec.list_all_containers())
        if resource in (quantities := getattr(container.resources, resource_field))
    }
    total = describe_quantity(resource, amount)
    if len(amount_by_index) < 2 or (spec.resources and resource in getattr(spec.resources, resource_field)):
        return total
    largest_index = max(amount_by_index, key=amount_by_index.__getitem__)
    largest_amount = describe_quantity(resource, amount_by_index[largest_index])
    return f"{total} ({largest_amount} of it from {format_container_name(spec, largest_index)})"
