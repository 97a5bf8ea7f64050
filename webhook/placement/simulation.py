"""Estimates which pods would stay Pending if their nodes were lost."""

from collections.abc import Iterable, Mapping

from webhook.placement.capacity import NodeCapacity
from webhook.placement.node_index import NodeIndex
from webhook.placement.records import PodRecord, SharedPodTemplate
from webhook.placement.resource_index import NodeSet
from webhook.placement.skew import NON_SPREADABLE_KINDS, NodeTermsByClaim, get_volume_feasible_nodes

_GOLDEN_RATIO = 0.6180339887


def is_recreated_on_node_loss(pod: PodRecord) -> bool:
    """Return True if a controller would recreate `pod` on another node. DaemonSet, static and bare pods have none."""
    return bool(pod.node) and not (pod.deleting or pod.is_standby) and pod.owner.kind not in NON_SPREADABLE_KINDS


class SchedulingSimulator:
    """Schedules pods one at a time, considering requests, node selector, required node affinity, taints and volumes."""

    def __init__(self, nodes: NodeIndex, capacity: NodeCapacity, volumes: Mapping[str, NodeTermsByClaim]) -> None:
        """Create a simulator. `volumes` is keyed by namespace."""
        self._nodes, self._capacity, self._volumes = nodes, capacity, volumes
        self._template_cache: dict[SharedPodTemplate, tuple[int, NodeSet]] = {}

    def find_unschedulable_pods(self, displaced_pods: Iterable[PodRecord], lost_nodes: NodeSet) -> list[PodRecord]:
        """Return the `displaced_pods` that fit on no node outside `lost_nodes`, scheduling by descending priority."""
        capacity, remaining_nodes = self._capacity.clone(), self._nodes.schedulable & ~lost_nodes
        queue = sorted(_interleave_by_size(displaced_pods), key=lambda pod: -self._get_priority_and_nodes(pod)[0])
        return [pod for pod in queue if not capacity.schedule_pod(pod, remaining_nodes & self._get_feasible_nodes(pod))]

    def is_bound_by_volumes(self, pod: PodRecord, lost_nodes: NodeSet) -> bool:
        """Return True if only `lost_nodes` can attach the volumes of `pod`, so that no added capacity would help."""
        return bool(pod.volume_claims) and not self._get_volume_nodes(pod) & ~lost_nodes

    def _get_feasible_nodes(self, pod: PodRecord) -> NodeSet:
        return self._get_priority_and_nodes(pod)[1] & self._get_volume_nodes(pod)

    def _get_volume_nodes(self, pod: PodRecord) -> NodeSet:
        return get_volume_feasible_nodes([pod], self._volumes.get(pod.namespace, {}), self._nodes)

    def _get_priority_and_nodes(self, pod: PodRecord) -> tuple[int, NodeSet]:
        """Return the priority of `pod` and its feasible nodes, ignoring volumes. The result is cached per template."""
        if pod.template not in self._template_cache:
            spec = pod.template.decode_pod().spec
            self._template_cache[pod.template] = spec.priority or 0, self._nodes.get_feasible_nodes(spec)
        return self._template_cache[pod.template]


def _interleave_by_size(pods: Iterable[PodRecord]) -> list[PodRecord]:
    """Order `pods` so that every contiguous range has a proportional share of each request size.

    Pods reach the scheduler in arbitrary order, and fewer stay Pending when small pods come first. This deterministic
    order approximates the average case.
    """
    pods_by_size = sorted(pods, key=lambda pod: (sorted(pod.template.get_requests().items()), pod.name))
    return [
        pod for _, pod in sorted(enumerate(pods_by_size), key=lambda indexed_pod: indexed_pod[0] * _GOLDEN_RATIO % 1)
    ]
