"""Predicts the result of admission for the pod of a manifest."""

from collections import ChainMap
from collections.abc import Container
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec

from webhook.admission.checks.replicas import ReplicaInfo, add_replica_warnings, extract_replica_info
from webhook.admission.decision import AddOperation, Change, Decision, Reason, RemoveOperation
from webhook.admission.pods import preview_pod
from webhook.admission.snapshot import Snapshot
from webhook.api.decoding import strip_nulls
from webhook.api.defaulting import apply_api_defaults, apply_pod_level_defaults, collect_resource_values
from webhook.api.json_pointer import split_pointer
from webhook.api.meta import Manifest
from webhook.api.pod import Pod
from webhook.api.review import AdmissionRequest
from webhook.api.workload import WorkloadObject
from webhook.placement.records import build_workload_record
from webhook.placement.workloads import WORKLOAD_KINDS
from webhook.policy.resolver import PolicyResolver

_REQUEST_FROM_LIMIT_REASON = Reason(
    "api", "API server", "the container has a limit and no request, so the API server copies it"
)
_POD_LEVEL_REASON = Reason(
    "api", "API server", "the API server derives it from the containers, or else from the pod's limit"
)


class Prediction(NamedTuple):
    # The pod as the API server would store it.
    pod: Manifest
    decision: Decision


def predict_admission(
    pod: Manifest,
    snapshot: Snapshot,
    resolver: PolicyResolver,
    workload: Manifest | None = None,
    replica_info: ReplicaInfo | None = None,
) -> Prediction:
    """Predict admission for `pod`, from `build_pod_from_manifest`, including the API server's defaults.

    `workload` is the manifest that the pod was built from, which may not be in `snapshot` yet. It provides the
    replica count unless `replica_info` is set. Raise `ManifestError` if the API server could not decode the pod.
    """
    declared_values, pod = collect_resource_values(pod), msgspec.to_builtins(pod)  # A deep copy.
    defaulted_pod = apply_api_defaults(pod, snapshot.minor_version)
    request = AdmissionRequest(uid="", object=defaulted_pod, namespace=pod["metadata"]["namespace"], dry_run=True)
    snapshot = copy_snapshot_with_owner(snapshot, request, workload)
    decision = preview_pod(request, snapshot, resolver)
    add_replica_warnings(decision, request, replica_info or extract_replica_info(workload), snapshot, resolver)
    # If Podwright overwrites a value that a plugin set, report only the last change.
    last_change_by_path = {change.path: change for change in decision.changes}
    final_changes = [change for change in decision.changes if last_change_by_path[change.path] is change]
    decision.changes = _list_defaulted_changes(pod, declared_values) + final_changes
    for operation in decision.patch:
        _apply_operation(operation, pod)
    if decision.allowed and pod["spec"].get("resources"):
        # The API server derives pod-level values last, from the containers' values after admission.
        admitted_values = collect_resource_values(pod)
        apply_pod_level_defaults(pod, snapshot.minor_version)
        decision.changes += _list_defaulted_changes(pod, admitted_values)
    # The changes of the plugins and the rules are interleaved. Group those that affect the same fields.
    decision.changes.sort(key=lambda change: {"priority": 0, "api": 1, "limits": 1}.get(change.reason.rule, 2))
    return Prediction(pod, decision)


def copy_snapshot_with_owner(snapshot: Snapshot, request: AdmissionRequest[Pod], workload: Manifest | None) -> Snapshot:
    """Return a snapshot that contains `workload` as the pod's controller, if the rules look up its kind."""
    owner = request.object.get_controller()
    if not workload or not owner or owner.kind not in WORKLOAD_KINDS:
        return snapshot
    # A Deployment or Rollout has the replica count and the selector of the ReplicaSet that it would create.
    if owner.kind != ("ReplicaSet" if workload.get("kind") in ("Deployment", "Rollout") else workload.get("kind")):
        return snapshot
    try:
        record = build_workload_record(owner.kind, msgspec.convert(strip_nulls(workload), WorkloadObject))
    except msgspec.ValidationError:
        return snapshot
    return replace(snapshot, objects=ChainMap({owner.to_object_ref(request.namespace): record}, snapshot.objects))


def _apply_operation(operation: AddOperation | RemoveOperation, pod: Manifest) -> None:
    """Apply `operation` to `pod` in place. The jsonpatch library's validation would take longer than admission."""
    *parent_tokens, last_token = split_pointer(operation.path)
    parent: Any = pod
    for token in parent_tokens:
        parent = parent[int(token) if type(parent) is list else token]
    if type(parent) is not list:
        key: Any = last_token
    else:
        key = len(parent) if last_token == "-" else int(last_token)
    if isinstance(operation, RemoveOperation):
        del parent[key]
    elif type(parent) is list:
        parent.insert(key, msgspec.to_builtins(operation.value))
    else:
        parent[key] = msgspec.to_builtins(operation.value)


def _list_defaulted_changes(pod: Manifest, existing_paths: Container[str]) -> list[Change]:
    return [
        Change(path, amount, _POD_LEVEL_REASON if path.startswith("/spec/resources/") else _REQUEST_FROM_LIMIT_REASON)
        for path, amount in collect_resource_values(pod).items()
        if path not in existing_paths
    ]
