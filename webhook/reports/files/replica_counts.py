"""Resolves the replica counts of workload manifests, which an autoscaler or an Argo Rollout may override."""

from collections.abc import Iterable
from typing import NamedTuple

from webhook.admission.checks.replicas import extract_replica_info
from webhook.api.meta import Manifest, ObjectRef
from webhook.documents.scaling import Autoscaler

SCALABLE_KINDS = ("Deployment", "StatefulSet", "ReplicaSet", "ReplicationController", "Rollout")


class ReplicaRange(NamedTuple):
    minimum: int
    # The declared count, clamped to the range as an autoscaler does.
    initial: int
    maximum: int
    autoscaler: ObjectRef | None = None


def find_workload_ref(manifest: Manifest, namespace: str) -> ObjectRef | None:
    """Return the workload whose pod template the Rollout `manifest` references, if any."""
    match manifest:
        case {"kind": "Rollout", "spec": {"workloadRef": dict(workload_ref)}}:
            return ObjectRef(str(workload_ref.get("kind")), namespace, str(workload_ref.get("name")))
    return None


class ReplicaResolver:
    """Follows the references from an autoscaler to its target, and from a Rollout to the workload with its template."""

    def __init__(self, workloads: dict[ObjectRef, Manifest], autoscalers: Iterable[Autoscaler]) -> None:
        self._autoscalers_by_target = {autoscaler.target: autoscaler for autoscaler in autoscalers}
        self._rollouts_by_target = {
            target: (ref, manifest)
            for ref, manifest in workloads.items()
            if (target := find_workload_ref(manifest, ref.namespace))
        }

    def resolve_range(self, ref: ObjectRef, manifest: Manifest) -> ReplicaRange:
        """Return the number of pods that run from the template of the workload `manifest`."""
        if ref.kind not in SCALABLE_KINDS:
            count = extract_replica_info(manifest).replica_count
            return ReplicaRange(count, count, count)
        ref, manifest = self._rollouts_by_target.get(ref, (ref, manifest))
        declared_count = extract_replica_info(manifest).replica_count
        autoscaler = self._autoscalers_by_target.get(ref)
        # A HorizontalPodAutoscaler is inactive while its target is scaled to zero.
        if autoscaler is None or (declared_count == 0 and autoscaler.ref.kind == "HorizontalPodAutoscaler"):
            return ReplicaRange(declared_count, declared_count, declared_count)
        minimum, maximum = autoscaler.min_replicas, autoscaler.max_replicas
        return ReplicaRange(minimum, min(max(declared_count, minimum), maximum), maximum, autoscaler.ref)
