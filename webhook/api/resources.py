"""Resource name predicates, and the total requests and limits of a pod."""

from typing import Literal

from webhook.api.pod import PodSpec
from webhook.api.quantity import parse_millis

ResourceField = Literal["requests", "limits"]
RESOURCE_FIELDS: tuple[ResourceField, ResourceField] = ("requests", "limits")
ResourceList = dict[str, int]


def to_singular(resource_field: ResourceField) -> str:
    return resource_field[:-1]


def is_hugepages(resource: str) -> bool:
    return resource.startswith("hugepages-")


def is_extended_resource(resource: str) -> bool:
    return "/" in resource and "kubernetes.io/" not in resource


def is_byte_resource(resource: str) -> bool:
    return resource in ("memory", "ephemeral-storage", "storage") or is_hugepages(resource)


def is_milli_bytes(resource: str, quantity: str) -> bool:
    """Return True if `quantity` is a byte amount below 1M with the suffix `m`, which is too small to be intended.

    Larger amounts are legitimate: the API server stores `1.1Gi` in thousandths.
    """
    return quantity.endswith("m") and is_byte_resource(resource) and parse_millis(quantity) < parse_millis("1M")


def can_overcommit(resource: str) -> bool:
    """Return True if a request for `resource` may be lower than its limit."""
    return not is_extended_resource(resource) and not is_hugepages(resource)


def is_pod_level_resource(resource: str) -> bool:
    """Return True if `resource` is allowed in `spec.resources`."""
    return resource in ("cpu", "memory") or is_hugepages(resource)


def compute_container_totals(spec: PodSpec, resource_field: ResourceField) -> ResourceList:
    """Return the peak concurrent total of the containers. An init container runs with the sidecars that precede it.

    For example, a sidecar with 1 CPU, then an init container with 3, and a container with 2 need max(1 + 3, 1 + 2) = 4.
    """
    totals: ResourceList = {}
    init_peak: ResourceList = {}
    for container in spec.init_containers:
        for resource, quantity in getattr(container.resources, resource_field).items():
            combined_amount = totals.get(resource, 0) + parse_millis(quantity)
            if container.restart_policy == "Always":
                totals[resource] = combined_amount
            else:
                init_peak[resource] = max(init_peak.get(resource, 0), combined_amount)
    for container in spec.containers:
        for resource, quantity in getattr(container.resources, resource_field).items():
            totals[resource] = totals.get(resource, 0) + parse_millis(quantity)
    for resource, amount in init_peak.items():
        totals[resource] = max(totals.get(resource, 0), amount)
    return totals


def compute_pod_totals(spec: PodSpec, resource_field: ResourceField) -> ResourceList:
    """Return the totals that a LimitRange checks: pod-level cpu and memory replace the sum; overhead is excluded."""
    totals = compute_container_totals(spec, resource_field)
    if spec.resources:
        for resource, quantity in getattr(spec.resources, resource_field).items():
            if resource in ("cpu", "memory"):
                totals[resource] = parse_millis(quantity)
    return totals


def compute_effective_resources(spec: PodSpec, resource_field: ResourceField = "requests") -> ResourceList:
    """Return the totals that the scheduler and quotas count: the pod totals plus the RuntimeClass overhead."""
    totals = compute_pod_totals(spec, resource_field)
    for resource, quantity in (spec.overhead or {}).items():
        if resource_field == "requests" or resource in totals:
            totals[resource] = totals.get(resource, 0) + parse_millis(quantity)
    return totals
