"""Builders of Kubernetes manifests for the sandbox."""

from typing import Any

from webhook.api.kinds import build_type_meta
from webhook.api.meta import Labels, Manifest
from webhook.api.pod import MIRROR_ANNOTATION
from webhook.api.selectors import HOSTNAME_LABEL

IMAGE = "registry.k8s.io/pause:3.10"
RACK_LABEL = "example.com/rack"


def build_manifest(kind: str, name: str, namespace: str = "", labels: Labels | None = None, **fields: Any) -> Manifest:
    metadata = {"name": name, "namespace": namespace, "labels": labels}
    return {**build_type_meta(kind), "metadata": {key: value for key, value in metadata.items() if value}, **fields}


def build_node(
    name: str, labels: Labels | None = None, *, cpu: str = "8", memory: str = "32Gi", **spec: Any
) -> Manifest:
    capacity = {"cpu": cpu, "memory": memory, "pods": "110"}
    status = {"capacity": capacity, "allocatable": capacity, "conditions": [{"type": "Ready", "status": "True"}]}
    return build_manifest("Node", name, labels={HOSTNAME_LABEL: name, **(labels or {})}, spec=spec, status=status)


def build_container(
    name: str = "app", requests: Manifest | None = None, limits: Manifest | None = None, **fields: Any
) -> Manifest:
    resources = {
        resource_field: amounts for resource_field, amounts in (("requests", requests), ("limits", limits)) if amounts
    }
    return {"name": name, "image": IMAGE, "resources": resources, **fields}


def build_pod(name: str, namespace: str, *containers: Manifest, labels: Labels | None = None, **spec: Any) -> Manifest:
    return build_manifest(
        "Pod", name, namespace, labels, spec={"containers": list(containers) or [build_container()], **spec}
    )


def build_mirror_pod(name: str, namespace: str, node: Manifest, *containers: Manifest, **spec: Any) -> Manifest:
    """Return a mirror pod as the kubelet of `node` would create it. `node` must be a stored object, with a UID."""
    node_name, uid = node["metadata"]["name"], node["metadata"]["uid"]
    mirror = build_pod(name, namespace, *containers, nodeName=node_name, **spec)
    mirror["metadata"]["annotations"] = {MIRROR_ANNOTATION: "0123abcd"}
    mirror["metadata"]["ownerReferences"] = [
        {**build_type_meta("Node"), "name": node_name, "uid": uid, "controller": True}
    ]
    return mirror


def build_workload(
    kind: str,
    name: str,
    namespace: str,
    *containers: Manifest,
    replicas: int = 1,
    labels: Labels | None = None,
    **pod_spec: Any,
) -> Manifest:
    selector_labels = {"app": name}
    pod_spec = build_pod(name, namespace, *containers, **pod_spec)["spec"]
    spec: Manifest = {"template": {"metadata": {"labels": selector_labels | (labels or {})}, "spec": pod_spec}}
    if kind in ("Job", "CronJob"):
        pod_spec["restartPolicy"] = "Never"
        spec = spec if kind == "Job" else {"schedule": "0 0 1 1 *", "jobTemplate": {"spec": spec}}
    else:
        spec["selector"] = selector_labels if kind == "ReplicationController" else {"matchLabels": selector_labels}
        spec |= {} if kind == "DaemonSet" else {"replicas": replicas}
    return build_manifest(kind, name, namespace, spec=spec)


def build_priority_class(name: str, value: int, **fields: Any) -> Manifest:
    return build_manifest("PriorityClass", name, value=value, **fields)


def build_limit_range(name: str, namespace: str, *items: Manifest, **container_item: Manifest) -> Manifest:
    """Return a LimitRange with `items`, plus one item of type Container with the fields in `container_item`."""
    limits = [*items, *([{"type": "Container", **container_item}] if container_item else [])]
    return build_manifest("LimitRange", name, namespace, spec={"limits": limits})
