"""Applies `limits.defaults` to unset requests and limits, unless that could get the pod denied or evicted."""

from contextlib import suppress

from webhook.admission.context import AdmissionContext
from webhook.admission.decision import DeniedBy, Reason
from webhook.admission.resource_patch import ResourceValues
from webhook.admission.rules.limits.limit_range_defaults import copy_container_with_value, copy_spec_with_values
from webhook.admission.rules.limits.violations import find_container_violations, find_pod_violations
from webhook.api.defaulting import with_pod_level_defaults
from webhook.api.pod import PodSpec
from webhook.api.quantity import QuantityError, describe_quantity, parse_millis
from webhook.api.quota import ResourceQuota
from webhook.api.resources import ResourceField, compute_container_totals, to_singular
from webhook.formatting import escape_control_characters, quote_text
from webhook.policy.config import ResourceDefaults

# The container index, resource field and quantity of a value to set.
_ResourceAssignment = tuple[int, ResourceField, str]


def apply_config_defaults(context: AdmissionContext, defaults: ResourceDefaults, quotas: list[ResourceQuota]) -> None:
    """For each resource, set the request and limit if they have no side effect, else the request only, else neither."""
    spec, setting = context.pod.spec, context.policy.get_config_path("limits.defaults")
    pod_level_resources = spec.resources.requests | spec.resources.limits if spec.resources else {}
    for resource in defaults.requests | defaults.limits:
        if resource in pod_level_resources:  # The author sized the pod, not its containers.
            continue
        request = defaults.requests.get(resource)
        assignments = _compute_assignments(context, resource, request, defaults.limits.get(resource))
        if side_effect := _find_side_effect(context, resource, assignments, quotas):
            assignments, skipped = _compute_assignments(context, resource, request, None), f"{resource} limit"
            if request_side_effect := _find_side_effect(context, resource, assignments, quotas):
                assignments, skipped, side_effect = [], resource, request_side_effect
            _warn_default_skipped(context, f"{setting} gives the pod no {skipped}, since {side_effect}; set your own")
        for container_index, resource_field, quantity in assignments:
            explanation = f"the container has no {resource} {to_singular(resource_field)}, so {setting} applies"
            reason = Reason("limits", setting, explanation)
            context.patch_builder.set_resources(
                container_index, ResourceValues((resource_field, resource, quantity, reason))
            )


def _compute_assignments(
    context: AdmissionContext, resource: str, request: str | None, limit: str | None
) -> list[_ResourceAssignment]:
    """Return the unset values that each container can take without a new API or LimitRange violation."""
    assignments: list[_ResourceAssignment] = []
    # The API server defaults a missing request to the limit, so set that request too.
    desired: tuple[tuple[ResourceField, str | None], ...] = (("requests", request or limit), ("limits", limit))
    for container_index, container in enumerate(context.pod.spec.list_all_containers()):
        for resource_field, quantity in desired:
            if quantity is None or resource in getattr(container.resources, resource_field):
                continue
            candidate = copy_container_with_value(container, resource_field, resource, quantity)
            old_violations = find_container_violations(container_index, container.resources, context.limit_ranges)
            new_violations = find_container_violations(container_index, candidate.resources, context.limit_ranges)
            if set(new_violations) <= set(old_violations):
                assignments.append((container_index, resource_field, quantity))
                container = candidate
    return assignments


def _find_side_effect(
    context: AdmissionContext, resource: str, assignments: list[_ResourceAssignment], quotas: list[ResourceQuota]
) -> str | None:
    """Return a description of how `assignments` could get the pod denied or evicted, or None."""
    if not assignments:
        return None
    limit_ranges, minor_version = context.limit_ranges, context.snapshot.minor_version
    before, after = (
        with_pod_level_defaults(spec, minor_version)
        for spec in (context.pod.spec, copy_spec_with_values(context.pod.spec, resource, assignments))
    )
    if limit_ranges.pod_constraints:
        existing_violations = set(find_pod_violations(before, limit_ranges, minor_version))
        for violation in find_pod_violations(after, limit_ranges, minor_version):
            if violation.constraint and violation not in existing_violations:
                return f"the pod would violate LimitRange {quote_text(violation.constraint.source)}"
    limit = next(
        (parse_millis(quantity) for _, resource_field, quantity in assignments if resource_field == "limits"), 0
    )
    if limit and resource == "memory" and limit <= (size := _sum_empty_dir_limits(after, "Memory")):
        # Writes to a memory-backed emptyDir count against the container's memory limit.
        return f"its memory-backed emptyDir volumes may hold {describe_quantity(resource, size)}"
    if limit and resource == "ephemeral-storage" and (side_effect := _find_eviction_risk(before, after)):
        return side_effect
    return _find_quota_impact(quotas, before, after, minor_version)


def _find_eviction_risk(before: PodSpec, after: PodSpec) -> str | None:
    """Return why the new ephemeral-storage limits could get the pod evicted, or None.

    The kubelet limits the whole pod, including its volumes, to the sum of the limits that are set.
    """
    resource = "ephemeral-storage"
    if resource in compute_container_totals(before, "limits"):  # Additional limits only raise the sum.
        return None
    total_limit = compute_container_totals(after, "limits")[resource]
    if total_limit <= (size := _sum_empty_dir_limits(after, "")):
        return (
            f"its emptyDir volumes may hold {describe_quantity(resource, size)}, "
            "and the kubelet would evict it before that"
        )
    if total_limit < (size := compute_container_totals(after, "requests").get(resource, 0)):
        return f"it requests {describe_quantity(resource, size)}, and the kubelet would evict it before it used that"
    return None


def _sum_empty_dir_limits(spec: PodSpec, medium: str) -> int:
    """Return the sum of `sizeLimit` over the pod's emptyDir volumes on `medium`."""
    total = 0
    for empty_dir in (volume.empty_dir for volume in spec.volumes):
        if empty_dir and empty_dir.medium == medium and empty_dir.size_limit:
            with suppress(QuantityError):  # An unparsable size must not let the pod bypass the other rules.
                total += parse_millis(empty_dir.size_limit)
    return total


def _find_quota_impact(quotas: list[ResourceQuota], before: PodSpec, after: PodSpec, minor_version: int) -> str | None:
    """Return how the change from `before` to `after` affects the pod's quota usage, or None.

    Current headroom is ignored, because a quota may be exhausted when the pod is next replaced.
    """
    # If a quota always denies the unchanged pod, the defaults cannot make that worse and may be what it requires.
    is_already_denied = not all(
        quota.fits_hard_limits(before) for quota in quotas if quota.matches_pod(before, minor_version)
    )
    for quota in quotas:
        if not quota.matches_pod(after, minor_version):
            continue
        name = quote_text(quota.metadata.name)
        if quota.matches_pod(before, minor_version):
            usage = quota.compute_pod_usage(after)
            for entry, used in quota.compute_pod_usage(before).items():
                if used is not None and used != usage[entry]:
                    return f"it would count against {escape_control_characters(entry)} of ResourceQuota {name}"
        elif not is_already_denied:
            return f"the pod would come under ResourceQuota {name}"
    return None


def _warn_default_skipped(context: AdmissionContext, message: str) -> None:
    # No user sees the warnings on a pod that a controller creates.
    if context.is_preview or not context.pod.metadata.owner_references:
        context.add_finding("limits/default-withheld", DeniedBy.NONE, message, "/spec/containers")
