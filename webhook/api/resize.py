"""The requests that the scheduler counts for a pod during an in-place resize."""

from msgspec.structs import replace

from webhook.api.pod import Container, ContainerStatus, Pod, PodSpec, PodStatus
from webhook.api.quantity import parse_millis

_EMPTY_STATUS = PodStatus()


def extract_resize_status(pod: Pod) -> PodStatus:
    """Return the part of the status that `with_status_requests` needs. It is empty unless a resize is incomplete."""
    status = pod.status
    statuses = {entry.name: entry for entry in status.container_statuses + status.init_container_statuses}
    resizing_statuses = tuple(
        replace(entry, restart_count=0)
        for container in pod.spec.list_all_containers()
        if (entry := statuses.get(container.name))
        and any(requests != container.resources.requests for requests in _list_status_requests(entry))
    )
    if not resizing_statuses:
        return _EMPTY_STATUS
    conditions = tuple(
        replace(condition, last_transition_time=None)
        for condition in status.conditions
        if condition.type == "PodResizePending"
    )
    return PodStatus(conditions=conditions, container_statuses=resizing_statuses)


def with_status_requests(pod: Pod) -> PodSpec:
    """Return the spec in which each container requests the maximum of its desired, allocated and actual values.

    The desired values are ignored if the kubelet has found the resize infeasible.
    """
    statuses = {entry.name: entry for entry in pod.status.container_statuses + pod.status.init_container_statuses}
    is_infeasible = any(
        (condition.type, condition.reason) == ("PodResizePending", "Infeasible") for condition in pod.status.conditions
    )

    def merge_requests(container: Container) -> Container:
        if container.name not in statuses or not (candidates := _list_status_requests(statuses[container.name])):
            return container
        merged_requests = {} if is_infeasible else dict(container.resources.requests)
        for requests in candidates:
            for resource, quantity in requests.items():
                merged_requests[resource] = max(merged_requests.get(resource, "0"), quantity, key=parse_millis)
        return replace(container, resources=replace(container.resources, requests=merged_requests))

    return replace(
        pod.spec,
        containers=tuple(map(merge_requests, pod.spec.containers)),
        init_containers=tuple(map(merge_requests, pod.spec.init_containers)),
    )


def _list_status_requests(status: ContainerStatus) -> list[dict[str, str]]:
    actual_requests = status.resources.requests if status.resources else None
    return [requests for requests in (status.allocated_resources, actual_requests) if requests]
