"""Finds the resource values of a pod that LimitRanger or API server validation would deny."""

from enum import StrEnum

from msgspec import Struct

from webhook.api.defaulting import with_pod_level_defaults
from webhook.api.limit_range import NamespaceLimitRanges, ResourceConstraint
from webhook.api.pod import PodSpec, ResourceRequirements
from webhook.api.quantity import QuantityError, parse_millis, round_up_to_units
from webhook.api.resources import (
    ResourceField,
    can_overcommit,
    compute_container_totals,
    compute_pod_totals,
    is_extended_resource,
    is_hugepages,
    is_pod_level_resource,
)
from webhook.api.selectors import is_label_key

_STANDARD_RESOURCES = frozenset(("cpu", "memory", "ephemeral-storage"))


class ViolationKind(StrEnum):
    """The check that a resource value failed."""

    # LimitRange constraints. The values are those that `ResourceConstraint.find_violations` returns.
    MIN = "min"
    MAX = "max"
    RATIO = "ratio"
    # API server validation.
    UNKNOWN_RESOURCE = "unknown-resource"
    REQUEST_ABOVE_LIMIT = "request-above-limit"
    REQUEST_NOT_EQUAL_TO_LIMIT = "request-not-equal-to-limit"
    FRACTIONAL_QUANTITY = "fractional-quantity"
    HUGEPAGES_WITHOUT_CPU_OR_MEMORY = "hugepages-without-cpu-or-memory"
    UNSUPPORTED_AT_POD_LEVEL = "unsupported-at-pod-level"
    POD_BELOW_CONTAINER_TOTAL = "pod-below-container-total"
    LIMIT_ABOVE_POD_LIMIT = "limit-above-pod-limit"


class Violation(Struct, frozen=True):
    kind: ViolationKind
    container_index: int | None  # None for a pod-level value or a pod total.
    resource: str
    resource_field: ResourceField
    constraint: ResourceConstraint | None = None  # None for an API server validation error.


def find_pod_violations(spec: PodSpec, limit_ranges: NamespaceLimitRanges, minor_version: int) -> list[Violation]:
    """Return the violations of `spec` after the pod-level defaulting of Kubernetes 1.`minor_version`."""
    spec, violations = with_pod_level_defaults(spec, minor_version), []
    for container_index, container in enumerate(spec.list_all_containers()):
        violations += find_container_violations(container_index, container.resources, limit_ranges)
    if limit_ranges.pod_constraints:
        requests, limits = compute_pod_totals(spec, "requests"), compute_pod_totals(spec, "limits")
        for constraint in limit_ranges.pod_constraints:
            for kind, resource_field in constraint.find_violations(
                requests.get(constraint.resource), limits.get(constraint.resource)
            ):
                violations.append(Violation(ViolationKind(kind), None, constraint.resource, resource_field, constraint))
    if spec.resources:
        violations += _find_pod_level_violations(spec, spec.resources)
    return violations


def find_container_violations(
    container_index: int, resources: ResourceRequirements, limit_ranges: NamespaceLimitRanges
) -> list[Violation]:
    violations = _find_api_violations(container_index, resources)
    requests, limits = resources.requests, resources.limits
    for constraint in limit_ranges.container_constraints:
        resource = constraint.resource
        for kind, resource_field in constraint.find_violations(
            parse_millis(requests[resource]) if resource in requests else None,
            parse_millis(limits[resource]) if resource in limits else None,
        ):
            violations.append(Violation(ViolationKind(kind), container_index, resource, resource_field, constraint))
    return violations


def _find_api_violations(container_index: int | None, resources: ResourceRequirements) -> list[Violation]:
    """Return the API validation errors. Defaulting gives every limit a request, so the requests cover all resources."""
    violations = []
    for resource, request in resources.requests.items():
        limit = resources.limits.get(resource)
        if resource not in _STANDARD_RESOURCES and (
            kind := _classify_nonstandard_violation(resource, parse_millis(request), limit, resources)
        ):
            violations.append(Violation(kind, container_index, resource, "requests"))
        elif limit is not None and parse_millis(request) > parse_millis(limit):
            violations.append(Violation(ViolationKind.REQUEST_ABOVE_LIMIT, container_index, resource, "requests"))
    return violations


def _classify_nonstandard_violation(
    resource: str, request: int, limit: str | None, resources: ResourceRequirements
) -> ViolationKind | None:
    """Validate a hugepages or extended resource, which must be in whole units and cannot be overcommitted."""
    is_unknown = "/" not in resource and not is_hugepages(resource)
    if is_unknown or resource.startswith("requests.") or not is_label_key(resource):
        return ViolationKind.UNKNOWN_RESOURCE
    if not can_overcommit(resource) and (limit is None or parse_millis(limit) != request):
        return ViolationKind.REQUEST_NOT_EQUAL_TO_LIMIT
    if is_extended_resource(resource) and request % 1000:
        return ViolationKind.FRACTIONAL_QUANTITY
    if is_hugepages(resource):
        if not _is_whole_pages(resource, request):
            return ViolationKind.FRACTIONAL_QUANTITY
        if not {"cpu", "memory"} & {*resources.requests, *resources.limits}:
            return ViolationKind.HUGEPAGES_WITHOUT_CPU_OR_MEMORY
    return None


def _is_whole_pages(resource: str, amount: int) -> bool:
    try:
        page_size = parse_millis(resource.removeprefix("hugepages-"))
    except QuantityError:
        return False
    return page_size > 0 and page_size % 1000 == 0 and round_up_to_units(amount) % (page_size // 1000) == 0


def _find_pod_level_violations(spec: PodSpec, pod_resources: ResourceRequirements) -> list[Violation]:
    violations = _find_api_violations(None, pod_resources)
    for resource in pod_resources.requests | pod_resources.limits:
        if not is_pod_level_resource(resource):
            violations.append(Violation(ViolationKind.UNSUPPORTED_AT_POD_LEVEL, None, resource, "requests"))
    for resource, total in compute_container_totals(spec, "requests").items():
        if resource in pod_resources.requests and total > parse_millis(pod_resources.requests[resource]):
            violations.append(Violation(ViolationKind.POD_BELOW_CONTAINER_TOTAL, None, resource, "requests"))
    for resource, total in compute_container_totals(spec, "limits").items():
        if (
            is_hugepages(resource)
            and resource in pod_resources.limits
            and total > parse_millis(pod_resources.limits[resource])
        ):
            violations.append(Violation(ViolationKind.POD_BELOW_CONTAINER_TOTAL, None, resource, "limits"))
    for container_index, container in enumerate(spec.containers):
        for resource, limit in container.resources.limits.items():
            if resource in pod_resources.limits and parse_millis(limit) > parse_millis(pod_resources.limits[resource]):
                violations.append(Violation(ViolationKind.LIMIT_ABOVE_POD_LIMIT, container_index, resource, "limits"))
    return violations
