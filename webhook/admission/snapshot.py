"""The cluster state that the rules read."""

from collections.abc import MutableMapping
from dataclasses import dataclass, field, replace
from typing import Any

from webhook.api.core import Namespace
from webhook.api.features import DRA_EXTENDED_RESOURCE, NEWEST_MINOR_VERSION
from webhook.api.limit_range import NO_LIMIT_RANGES, LimitRange, NamespaceLimitRanges
from webhook.api.meta import Labels, ObjectRef
from webhook.api.node import Node
from webhook.api.pod import PodSpec
from webhook.api.priority import PriorityClass, PriorityClasses
from webhook.api.quota import ResourceQuota
from webhook.api.resources import ResourceList, compute_effective_resources
from webhook.api.selectors import NAMESPACE_NAME_LABEL
from webhook.placement.host_port_usage import HostPortUsage
from webhook.placement.node_index import NodeIndex

KARPENTER_GROUP = "karpenter.sh"
_KARPENTER_LABELS = ("karpenter.sh/nodepool", "karpenter.sh/provisioner-name")


StateObject = PriorityClass | LimitRange | Namespace | Node | ResourceQuota
STATE_KINDS: dict[str, type[StateObject]] = {
    kind.__name__: kind for kind in (PriorityClass, LimitRange, Namespace, Node, ResourceQuota)
}


@dataclass(slots=True)
class Snapshot:
    """Cached cluster state. A field that is None is unavailable, and the rules that read it are skipped."""

    priority_classes: PriorityClasses | None = field(default_factory=PriorityClasses)
    # `limit_ranges` and `quotas` are keyed by namespace.
    limit_ranges: dict[str, NamespaceLimitRanges] | None = field(default_factory=dict)
    quotas: dict[str, dict[str, ResourceQuota]] | None = field(default_factory=dict)
    namespaces: dict[str, Labels] = field(default_factory=dict)
    nodes: NodeIndex = field(default_factory=NodeIndex)
    host_port_usage: HostPortUsage | None = field(default_factory=HostPortUsage)
    # The objects for `AdmissionContext.find_object`. None means that the object does not exist.
    objects: MutableMapping[ObjectRef, Any] = field(default_factory=dict)
    serves_karpenter_api: bool = False
    # The effective Kubernetes minor version, such as 34 for 1.34. See `api/features.py`.
    minor_version: int = NEWEST_MINOR_VERSION
    # Whether the API server supports gang scheduling; None if unknown.
    serves_pod_groups: bool | None = None
    # The extended resources that DeviceClasses provide; None if unknown.
    device_class_resources: frozenset[str] | None = None
    # Loaded from files, so an object that is missing here may exist in the cluster.
    partial: bool = False

    def get_limit_ranges(self, namespace: str) -> NamespaceLimitRanges:
        return self.limit_ranges.get(namespace, NO_LIMIT_RANGES) if self.limit_ranges else NO_LIMIT_RANGES

    def has_karpenter(self) -> bool:
        return self.serves_karpenter_api or self.nodes.has_any_label(_KARPENTER_LABELS)

    def compute_node_requests(self, spec: PodSpec) -> ResourceList:
        """Return the pod's requests that a node's allocatable must cover: all but those for DRA devices."""
        return {
            resource: amount
            for resource, amount in compute_effective_resources(spec).items()
            if amount and not ("/" in resource and self._may_be_dra_resource(resource))
        }

    def _may_be_dra_resource(self, resource: str) -> bool:
        if self.device_class_resources is not None:
            return resource in self.device_class_resources
        return DRA_EXTENDED_RESOURCE.is_enabled(self.minor_version) and not self.nodes.get_nodes_fitting({resource: 1})

    def put_object(self, state_object: StateObject) -> None:
        name, namespace = state_object.metadata.name, state_object.metadata.namespace
        match state_object:
            case PriorityClass() if self.priority_classes is not None:
                self.priority_classes.put(state_object)
            case LimitRange() if self.limit_ranges is not None:
                self.limit_ranges[namespace] = self.get_limit_ranges(namespace).with_range(state_object)
                # Replace the spec with the equal interned one, which other namespaces share.
                state_object.spec = self.limit_ranges[namespace].ranges[name].spec
            case Namespace():
                self.namespaces[name] = state_object.metadata.labels
                self.namespaces[name][NAMESPACE_NAME_LABEL] = name
            case Node():
                self.nodes.put(state_object)
            case ResourceQuota() if self.quotas is not None:
                self.quotas.setdefault(namespace, {})[name] = state_object

    def remove_object(self, state_object: StateObject) -> None:
        name, namespace = state_object.metadata.name, state_object.metadata.namespace
        match state_object:
            case PriorityClass() if self.priority_classes is not None:
                self.priority_classes.remove(name)
            case LimitRange() if self.limit_ranges is not None:
                remaining_ranges = self.limit_ranges.pop(namespace, NO_LIMIT_RANGES).with_range_removed(name)
                if remaining_ranges.ranges:
                    self.limit_ranges[namespace] = remaining_ranges
            case Namespace():
                self.namespaces.pop(name, None)
            case Node():
                self.nodes.remove(name)
            case ResourceQuota() if self.quotas is not None:
                namespace_quotas = self.quotas.pop(namespace, {})
                namespace_quotas.pop(name, None)
                if namespace_quotas:
                    self.quotas[namespace] = namespace_quotas

    def copy_without_kinds(self, *kinds: str) -> "Snapshot":
        """Return a shallow copy in which `kinds` are unavailable. Kinds outside `STALE_SENSITIVE_KINDS` are ignored."""
        fields: dict[str, Any] = {STALE_SENSITIVE_KINDS[kind]: None for kind in kinds if kind in STALE_SENSITIVE_KINDS}
        return replace(self, **fields)


# The kinds for which a stale cache can cause a pod to be denied, mapped to their `Snapshot` fields.
STALE_SENSITIVE_KINDS = {"PriorityClass": "priority_classes", "LimitRange": "limit_ranges", "ResourceQuota": "quotas"}
