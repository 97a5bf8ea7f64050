"""Builds the pod that a workload's controller would create."""

import zlib
from typing import Any

import msgspec

from webhook.api.decoding import ManifestError, strip_nulls
from webhook.api.meta import Manifest

# The path to the pod template of each workload kind, by (API group, kind).
TEMPLATE_PATHS = {
    ("apps", "Deployment"): ("spec", "template"),
    ("apps", "StatefulSet"): ("spec", "template"),
    ("apps", "DaemonSet"): ("spec", "template"),
    ("apps", "ReplicaSet"): ("spec", "template"),
    ("", "ReplicationController"): ("spec", "template"),
    ("batch", "Job"): ("spec", "template"),
    ("batch", "CronJob"): ("spec", "jobTemplate", "spec", "template"),
    ("argoproj.io", "Rollout"): ("spec", "template"),
}
# Substitutes for a UID that the API server has not assigned yet.
_PLACEHOLDER_UID = "00000000-0000-0000-0000-000000000000"
_DAEMON_SET_TOLERATIONS = {
    **dict.fromkeys(("not-ready", "unreachable"), "NoExecute"),
    **dict.fromkeys(("disk-pressure", "memory-pressure", "pid-pressure", "unschedulable"), "NoSchedule"),
}


def get_group_kind(manifest: Manifest) -> tuple[str, str]:
    return str(manifest.get("apiVersion", "")).rpartition("/")[0], str(manifest.get("kind", ""))


def is_pod_or_workload(manifest: Manifest) -> bool:
    return get_group_kind(manifest) == ("", "Pod") or get_group_kind(manifest) in TEMPLATE_PATHS


def get_template_pointer(manifest: Manifest) -> str:
    """Return the JSON pointer of the pod template in `manifest`, or "" for a pod."""
    return "".join(f"/{key}" for key in TEMPLATE_PATHS.get(get_group_kind(manifest), ()))


def build_pod_from_manifest(manifest: Manifest, namespace: str) -> Manifest:
    """Build the pod manifest that creating the pod or workload `manifest` in `namespace` would submit.

    Revision hashes and unassigned UIDs are placeholders. Raise ManifestError if the template is missing or malformed.
    """
    kind = get_group_kind(manifest)
    if kind not in TEMPLATE_PATHS:
        metadata = _get_nested_mapping(manifest, "metadata") | {"namespace": namespace}
        return _build_pod_manifest(metadata, _get_nested_mapping(manifest, "spec"))

    path = TEMPLATE_PATHS[kind]
    if not _get_nested_mapping(manifest, *path):
        raise ManifestError(get_template_pointer(manifest), "is missing")
    workload_metadata = _get_nested_mapping(manifest, "metadata")
    name = str(workload_metadata.get("name") or workload_metadata.get("generateName") or "").rstrip("-")
    owner = {
        "apiVersion": manifest["apiVersion"],
        "kind": kind[1],
        "name": name,
        "uid": workload_metadata.get("uid", _PLACEHOLDER_UID),
        "controller": True,
    }
    metadata = {
        "generateName": f"{name}-",
        "namespace": namespace,
        "labels": _get_nested_mapping(manifest, *path, "metadata", "labels"),
        "ownerReferences": [owner],
    }
    if annotations := _get_nested_mapping(manifest, *path, "metadata", "annotations"):
        metadata["annotations"] = annotations
    pod = _build_pod_manifest(metadata, _get_nested_mapping(manifest, *path, "spec"))
    _add_controller_fields(pod, kind[1], _get_nested_mapping(manifest, *path[:-1]))
    return pod


def _build_pod_manifest(metadata: Manifest, spec: Manifest) -> Manifest:
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": strip_nulls(metadata),
        "spec": strip_nulls(spec),
    }


def _add_controller_fields(pod: Manifest, kind: str, workload_spec: Manifest) -> None:
    metadata, spec = pod["metadata"], pod["spec"]
    labels, owner = metadata["labels"], metadata["ownerReferences"][0]
    name = owner["name"]
    revision = format(zlib.crc32(msgspec.json.encode([labels, spec], order="sorted")), "08x")
    match kind:
        case "Deployment" | "Rollout":
            labels["pod-template-hash" if kind == "Deployment" else "rollouts-pod-template-hash"] = revision
            owner.update(apiVersion="apps/v1", kind="ReplicaSet", name=f"{name}-{revision}")
            metadata["generateName"] = f"{name}-{revision}-"
        case "StatefulSet":
            metadata["name"] = spec["hostname"] = f"{name}-0"
            if service := workload_spec.get("serviceName"):
                spec["subdomain"] = service
            labels["controller-revision-hash"] = f"{name}-{revision}"
            labels["statefulset.kubernetes.io/pod-name"] = f"{name}-0"
            labels["apps.kubernetes.io/pod-index"] = "0"
            _add_claim_volumes(spec, f"{name}-0", workload_spec.get("volumeClaimTemplates"))
        case "DaemonSet":
            labels["controller-revision-hash"] = revision
            _add_daemon_set_tolerations(spec)
        case "Job" | "CronJob":
            owner.update(kind="Job")
            if not workload_spec.get("manualSelector"):
                for prefix in ("batch.kubernetes.io/", ""):
                    labels.setdefault(f"{prefix}controller-uid", owner["uid"])
                    labels.setdefault(f"{prefix}job-name", name)


def _add_daemon_set_tolerations(spec: Manifest) -> None:
    if not isinstance(tolerations := spec.setdefault("tolerations", []), list):
        return
    conditions = _DAEMON_SET_TOLERATIONS | ({"network-unavailable": "NoSchedule"} if spec.get("hostNetwork") else {})
    for condition, effect in conditions.items():
        toleration = {"key": f"node.kubernetes.io/{condition}", "operator": "Exists", "effect": effect}
        if toleration not in tolerations:
            tolerations.append(toleration)


def _add_claim_volumes(spec: Manifest, pod_name: str, claim_templates: Any) -> None:
    if not isinstance(claim_templates, list) or not isinstance(spec.get("volumes", []), list):
        return
    claim_names = [
        _get_nested_mapping(template, "metadata").get("name")
        for template in claim_templates
        if isinstance(template, dict)
    ]
    claim_volumes = [
        {"name": name, "persistentVolumeClaim": {"claimName": f"{name}-{pod_name}"}} for name in claim_names
    ]
    other_volumes = [
        volume
        for volume in spec.get("volumes", [])
        if isinstance(volume, dict) and volume.get("name") not in claim_names
    ]
    spec["volumes"] = claim_volumes + other_volumes


def _get_nested_mapping(manifest: Manifest, *path: str) -> Manifest:
    mapping = manifest
    for depth, key in enumerate(path, 1):
        mapping = mapping.get(key) or {}
        if not isinstance(mapping, dict):
            raise ManifestError("/" + "/".join(path[:depth]), "must be a mapping")
    return mapping
