"""Placeholder pods, which reserve a node's resources above `hosts.limits` so that the scheduler enforces the limit."""

import zlib
from datetime import UTC, datetime

import msgspec

from webhook.api.kinds import build_type_meta
from webhook.api.meta import Manifest
from webhook.api.node import Node
from webhook.api.quantity import describe_quantity
from webhook.api.resources import ResourceList
from webhook.install.names import APP_LABELS, APP_NAME, PLACEHOLDER_NAME
from webhook.install.parameters import build_cluster_object
from webhook.placement.records import PodRecord

# Distinct from the server's labels, which its Service and PodDisruptionBudget select.
PLACEHOLDER_LABELS = dict.fromkeys(APP_LABELS, PLACEHOLDER_NAME)
PLACEHOLDER_SELECTOR = ",".join(f"{key}={value}" for key, value in PLACEHOLDER_LABELS.items())
# The highest priority below the system classes. The kubelet would evict other pods to admit a system-critical pod.
_PRIORITY_FIELDS: Manifest = {"preemptionPolicy": "Never", "priority": 1_000_000_000}
# A placeholder that tolerated these taints would be rescheduled onto a node that is being drained.
_DRAIN_TAINT_KEYS = frozenset(
    ("node.kubernetes.io/unschedulable", "ToBeDeletedByClusterAutoscaler", "karpenter.sh/disrupted")
)
# A replacement placeholder is briefly pending too, so only a longer wait indicates a node over its limit.
PENDING_TIMEOUT_SECONDS = 5


def build_placeholder_priority_class(owner_reference: Manifest) -> Manifest:
    manifest = build_cluster_object(
        "PriorityClass",
        PLACEHOLDER_NAME,
        value=_PRIORITY_FIELDS["priority"],
        preemptionPolicy=_PRIORITY_FIELDS["preemptionPolicy"],
        description=f"For the placeholder pods with which {APP_NAME} enforces hosts.limits. Deleting it deletes them.",
    )
    manifest["metadata"]["ownerReferences"] = [owner_reference]
    return manifest


def build_placeholder_pod(node: Node, reserved_resources: ResourceList, image: str, namespace: str) -> Manifest:
    """Return a placeholder pod that requests `reserved_resources` on `node`.

    Its `generateName` contains a hash of the spec, which identifies outdated placeholders.
    """
    node_name = node.metadata.name
    node_term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node_name]}]}
    is_karpenter_node = "karpenter.sh/nodepool" in node.metadata.labels
    tolerated_keys = sorted({key for key, _ in node.get_blocking_taints()} - _DRAIN_TAINT_KEYS)
    container = {
        "name": "idle",
        "image": image,
        "resources": {
            "requests": {
                resource: describe_quantity(resource, amount) for resource, amount in reserved_resources.items()
            }
        },
        # If the pod is deleted, this delay reserves its resources until its replacement is nominated to the node.
        "lifecycle": {"preStop": {"sleep": {"seconds": 10}}},
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "readOnlyRootFilesystem": True,
        },
    }
    spec = {
        "containers": [container],
        # Use affinity, because the kubelet would fail a pod with nodeName on a full node.
        "affinity": {
            "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [node_term]}}
        },
        "tolerations": [
            {"operator": "Exists", "effect": "NoExecute"},
            *({"key": key, "operator": "Exists"} for key in tolerated_keys),
        ],
        "priorityClassName": PLACEHOLDER_NAME,
        **_PRIORITY_FIELDS,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
    }
    node_reference = {**build_type_meta("Node"), "name": node_name, "uid": node.metadata.uid}
    metadata = {
        "generateName": f"{PLACEHOLDER_NAME}-{zlib.crc32(msgspec.json.encode(spec)):08x}-",
        "namespace": namespace,
        "labels": PLACEHOLDER_LABELS,
        # Without this, cluster-autoscaler cannot reschedule the pod in its simulation and never removes the node.
        "annotations": {"cluster-autoscaler.kubernetes.io/daemonset-pod": "true"},
        # Karpenter does the same unless a Node owns the pod. That owner also prevents garbage collection of the pod
        # when its PriorityClass is deleted.
        "ownerReferences": [node_reference] if is_karpenter_node else [],
    }
    return {**build_type_meta("Pod"), "metadata": metadata, "spec": spec}


def is_placeholder(pod: PodRecord, install_namespace: str) -> bool:
    return (
        pod.namespace == install_namespace
        and PLACEHOLDER_LABELS.items() <= pod.template.decode_pod().metadata.labels.items()
    )


def is_draining(node: Node) -> bool:
    return any(key in _DRAIN_TAINT_KEYS for key, _ in node.get_blocking_taints())


def is_over_limit(node: Node, pod: PodRecord) -> bool:
    """Return True if the placeholder `pod` has been unschedulable beyond the timeout, and `node` is not draining."""
    unschedulable_since = pod.pending and pod.pending.unschedulable_since
    if not unschedulable_since or is_draining(node):
        return False
    return (datetime.now(UTC) - unschedulable_since).total_seconds() > PENDING_TIMEOUT_SECONDS
