"""Repairs a pod that would be denied because of LimitRange defaults, which its author did not set."""

from webhook.admission.context import AdmissionContext
from webhook.admission.decision import Reason
from webhook.admission.resource_patch import ResourceValues
from webhook.admission.rules.limits.limit_range_defaults import copy_spec_with_values
from webhook.admission.rules.limits.violations import Violation, find_pod_violations
from webhook.api.annotations import LIMIT_RANGER_ANNOTATION
from webhook.api.features import POD_LEVEL_RESOURCES
from webhook.api.limit_range import ResourceDefault
from webhook.api.pod import Container
from webhook.api.quantity import describe_quantity, parse_millis
from webhook.api.resources import (
    RESOURCE_FIELDS,
    ResourceField,
    compute_container_totals,
    is_byte_resource,
    to_singular,
)
from webhook.formatting import quote_text

_LIMIT_RANGER_PREFIX = "LimitRanger plugin set: "

_RequestLimitPair = tuple[ResourceDefault | None, ResourceDefault | None]
# The container index, resource field, quantity and explanation of a value to set.
_ResourceRepair = tuple[int, ResourceField, str, str]


def repair_defaulted_resources(context: AdmissionContext, violations: list[Violation]) -> None:
    """For each resource in `violations`, apply the first default request/limit pair that makes the pod valid.

    Only values that came from a LimitRange default change. The current defaults are tried first. Examples:

    - A container requests 700m CPU and gets the default limit 500m, which is invalid. The limit is raised to 700m,
      unless that violates a LimitRange.
    - LimitRange a has a CPU maximum of 2 and b of 1, and each maximum is also a default. If LimitRanger applies a's
      request and limit of 2, they violate b, so both are replaced with b's default of 1.
    - A pod has a pod-level CPU limit of 200m, and its two containers get the default request and limit 500m, which
      are invalid. Each limit is lowered to 200m, and each request to 100m.
    """
    spec, limit_ranges, minor_version = context.pod.spec, context.limit_ranges, context.snapshot.minor_version
    setting = context.policy.get_config_path("limits.repair")
    for resource in dict.fromkeys(violation.resource for violation in violations):
        defaulted = {
            (container_index, resource_field): default
            for container_index, container in enumerate(spec.list_all_containers())
            for resource_field in RESOURCE_FIELDS
            if (default := find_source_default(context, container_index, container, resource_field, resource))
        }
        if not defaulted:
            continue
        unchanged_pair: _RequestLimitPair = (None, None)
        for default_pair in (unchanged_pair, *limit_ranges.list_default_pairs(resource)):
            repairs = _compute_repairs(context, resource, defaulted, default_pair)
            if not repairs:
                continue
            repaired_spec = copy_spec_with_values(spec, resource, [repair[:3] for repair in repairs])
            remaining_violations = find_pod_violations(repaired_spec, limit_ranges, minor_version)
            if any(violation.resource == resource for violation in remaining_violations):
                continue
            for container_index, resource_field, quantity, explanation in repairs:
                values = ResourceValues((resource_field, resource, quantity, Reason("limits", setting, explanation)))
                context.patch_builder.set_resources(container_index, values)
            break


def find_source_default(
    context: AdmissionContext, container_index: int, container: Container, resource_field: ResourceField, resource: str
) -> ResourceDefault | None:
    """Return the LimitRange default that a request or limit came from, or None if it may have been set explicitly."""
    quantity = getattr(container.resources, resource_field).get(resource)
    candidates = context.limit_ranges.candidate_defaults.get((resource_field, resource), ()) if quantity else ()
    default = next((candidate for candidate in candidates if candidate.amount == parse_millis(quantity)), None)
    if default is None or context.patch_builder.has_resource_change(container_index, resource_field, resource):
        return default
    if context.managed_fields.has_container(container.name):
        return None if context.managed_fields.has_resource(container.name, resource_field, resource) else default
    # An injected container has no field manager, so only LimitRanger's annotation identifies its defaulted values.
    annotations = context.pod.metadata.annotations
    return default if is_set_by_limit_ranger(annotations, container.name, resource_field, resource) else None


def is_set_by_limit_ranger(
    annotations: dict[str, str], container_name: str, resource_field: ResourceField, resource: str
) -> bool:
    annotation = annotations.get(LIMIT_RANGER_ANNOTATION, "").removeprefix(_LIMIT_RANGER_PREFIX)
    for container_type in ("container", "init container"):
        prefix, separator, _ = f"{annotation}; ".partition(
            f" {to_singular(resource_field)} for {container_type} {container_name}; "
        )
        if separator and resource in prefix.rpartition("; ")[2].split(", "):
            return True
    return False


def _compute_repairs(
    context: AdmissionContext,
    resource: str,
    defaulted: dict[tuple[int, ResourceField], ResourceDefault],
    default_pair: _RequestLimitPair,
) -> list[_ResourceRepair]:
    """Replace the `defaulted` values with `default_pair`, and adjust them to the explicit values of the pod.

    None in `default_pair` retains the current default for that field.
    """
    containers = context.pod.spec.list_all_containers()
    new_defaults = dict(zip(RESOURCE_FIELDS, default_pair, strict=True))
    new_values = {key: new_defaults[key[1]] or old_default for key, old_default in defaulted.items()}
    maximums = _compute_pod_level_maximums(context, resource, new_values)
    repairs: list[_ResourceRepair] = []
    for (container_index, resource_field), old_default in defaulted.items():
        new_default = new_values[container_index, resource_field]
        subject = (
            f"the default {resource} {to_singular(resource_field)} {old_default.quantity} "
            f"of LimitRange {quote_text(old_default.source)}"
        )
        request = containers[container_index].resources.requests.get(resource)
        if (
            resource_field == "limits"
            and (container_index, "requests") not in defaulted
            and request
            and parse_millis(request) > new_default.amount
        ):
            explanation = f"{subject} is below the container's own request, so it is raised"
            repairs.append((container_index, resource_field, request, explanation))
        elif (maximum := maximums.get(resource_field, new_default.amount)) < new_default.amount:
            explanation = f"{subject} does not fit in the pod-level resources, so it is lowered"
            repairs.append((container_index, resource_field, describe_quantity(resource, maximum), explanation))
        elif new_default.amount != old_default.amount:
            new_source = quote_text(new_default.source)
            explanation = f"{subject} would get the pod denied, so that of LimitRange {new_source} is used"
            repairs.append((container_index, resource_field, new_default.quantity, explanation))
    return repairs


def _compute_pod_level_maximums(
    context: AdmissionContext, resource: str, defaults: dict[tuple[int, ResourceField], ResourceDefault]
) -> dict[ResourceField, int]:
    """Return the largest default limit and request that `spec.resources` allows a container.

    If the containers' requests with `defaults` exceed the pod's, the defaulted ones get equal shares of the amount
    that the explicit ones leave.
    """
    spec = context.pod.spec
    # If the feature is disabled, the API server drops `spec.resources`, but only after mutating admission.
    if not spec.resources or not POD_LEVEL_RESOURCES.is_enabled(context.snapshot.minor_version):
        return {}
    pod_limit = spec.resources.limits.get(resource)
    maximums: dict[ResourceField, int] = {"limits": parse_millis(pod_limit)} if pod_limit else {}
    requests: list[tuple[int, ResourceField, str]] = [
        (index, field, default.quantity) for (index, field), default in defaults.items() if field == "requests"
    ]
    if requests and (pod_request := spec.resources.requests.get(resource, pod_limit)):
        total, explicit_total = (
            compute_container_totals(copy_spec_with_values(spec, resource, values), "requests")[resource]
            for values in (requests, [(index, field, "0") for index, field, _ in requests])
        )
        if explicit_total <= parse_millis(pod_request) < total:
            share = (parse_millis(pod_request) - explicit_total) // len(requests)
            maximums["requests"] = share - share % parse_millis("1Mi") if is_byte_resource(resource) else share
    return maximums
