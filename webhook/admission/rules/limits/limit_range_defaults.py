"""Applies the defaults of the namespace's LimitRanges to unset requests and limits."""

from functools import lru_cache
from itertools import product

from msgspec.structs import replace

from webhook.admission.context import AdmissionContext
from webhook.admission.decision import Reason
from webhook.admission.resource_patch import ResourceValues
from webhook.admission.rules.limits.violations import find_pod_violations
from webhook.api.limit_range import NamespaceLimitRanges, ResourceDefault
from webhook.api.pod import Container, PodSpec, ResourceRequirements
from webhook.api.resources import ResourceField, to_singular
from webhook.formatting import quote_text


def apply_limit_range_defaults(context: AdmissionContext) -> bool:
    """Apply the defaults, and return True if any container changed."""
    limit_ranges, has_changes = context.limit_ranges, False
    select_defaulted = limit_ranges.defaulted_resources.intersection
    for container_index, container in enumerate(context.pod.spec.list_all_containers()):
        requests, limits = container.resources.requests, container.resources.limits
        if defaults := _compute_missing_defaults(limit_ranges, select_defaulted(requests), select_defaulted(limits)):
            context.patch_builder.set_resources(container_index, defaults)
            has_changes = True
    return has_changes


def revert_invalid_defaults(context: AdmissionContext) -> None:
    """Revert the applied defaults that make the pod fail API validation.

    If LimitRanger is disabled, the pod may be valid without them. If it is enabled, it applies them again.
    """
    spec, patch_builder = context.pod.spec, context.patch_builder
    violations = find_pod_violations(spec, context.limit_ranges, context.snapshot.minor_version)
    invalid_values = {
        (violation.container_index, violation.resource) for violation in violations if violation.constraint is None
    }
    for container_index, default in product(
        range(len(spec.list_all_containers())), context.limit_ranges.effective_defaults
    ):
        is_invalid = (container_index, default.resource) in invalid_values or (None, default.resource) in invalid_values
        if is_invalid and patch_builder.has_resource_change(container_index, default.resource_field, default.resource):
            patch_builder.revert_resource_change(container_index, default.resource_field, default.resource)


def copy_spec_with_values(spec: PodSpec, resource: str, values: list[tuple[int, ResourceField, str]]) -> PodSpec:
    """Return a copy of `spec` with `resource` set to each (container index, resource field, quantity) in `values`."""
    containers = list(spec.list_all_containers())
    for container_index, resource_field, quantity in values:
        containers[container_index] = copy_container_with_value(
            containers[container_index], resource_field, resource, quantity
        )
    container_count = len(spec.containers)
    return replace(
        spec, containers=tuple(containers[:container_count]), init_containers=tuple(containers[container_count:])
    )


def copy_container_with_value(
    container: Container, resource_field: ResourceField, resource: str, quantity: str
) -> Container:
    resources = ResourceRequirements(dict(container.resources.requests), dict(container.resources.limits))
    getattr(resources, resource_field)[resource] = quantity
    return replace(container, resources=resources)


@lru_cache(maxsize=2048)
def _compute_missing_defaults(
    limit_ranges: NamespaceLimitRanges, declared_requests: frozenset[str], declared_limits: frozenset[str]
) -> ResourceValues | None:
    """Return the defaults for a container that sets the named requests and limits, or None if none is missing."""
    values = [
        (default.resource_field, default.resource, default.quantity, _build_default_reason(default))
        for default in limit_ranges.effective_defaults
        if default.resource not in (declared_requests if default.resource_field == "requests" else declared_limits)
    ]
    return ResourceValues(*values) if values else None


def _build_default_reason(default: ResourceDefault) -> Reason:
    field_name = f"{default.resource} {to_singular(default.resource_field)}"
    explanation = f"the container has no {field_name}, so LimitRange {quote_text(default.source)} gives its default"
    return Reason("limits", f"LimitRange/{default.source}", explanation)
