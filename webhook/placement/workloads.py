"""Resolves a pod's owner to its workload, and a workload to its pods."""

from collections.abc import Mapping

from msgspec import Struct

from webhook.api.meta import ObjectRef
from webhook.api.store import Store
from webhook.placement.records import PodRecord, WorkloadRecord

WORKLOAD_KINDS = ("Deployment", "ReplicaSet", "StatefulSet", "ReplicationController")


class Workload(Struct):
    ref: ObjectRef
    # None for a kind outside WORKLOAD_KINDS, such as a Job or a custom resource.
    record: WorkloadRecord | None
    # The ReplicaSets with at least one desired replica, newest first.
    replica_sets: list[WorkloadRecord]
    # The replicas. Each pod is in exactly one of these three lists.
    pods: list[PodRecord]
    standbys: list[PodRecord] = []
    terminating_pods: list[PodRecord] = []

    def get_representative_pod(self) -> PodRecord:
        """Return a pod of the newest revision. The workload must have at least one pod."""
        return max(self.get_newest_revision_pods(), key=lambda pod: pod.name)

    def get_newest_revision_pods(self) -> list[PodRecord]:
        """Return the pods of the newest revision that has pods, or all pods if there is no such revision."""
        pods_by_revision = (
            [pod for pod in self.pods if pod.owner == replica_set.ref] for replica_set in self.replica_sets
        )
        return next(filter(None, pods_by_revision), self.pods)


class WorkloadLister:
    """A read-only view of stores that the caller populates, from informers or from list requests."""

    def __init__(self, pods: Store[PodRecord], records: Mapping[str, Store[WorkloadRecord]]) -> None:
        """Create a lister. `records` must have a store for each of WORKLOAD_KINDS."""
        self._pods, self._records = pods, records

    def resolve_owner(self, owner: ObjectRef) -> ObjectRef:
        """Return the workload of a pod's `owner`: the controller of an owned ReplicaSet, otherwise `owner` itself."""
        record = self._find_record(owner) if owner.kind == "ReplicaSet" else None
        return record.owner if record and record.owner else owner

    def list_refs(self) -> list[ObjectRef]:
        """Return a reference to every workload that has pods."""
        return list(dict.fromkeys(map(self.resolve_owner, self._pods.list_owners())))

    def get(self, ref: ObjectRef) -> Workload:
        """Return the workload `ref`. It is empty if `ref` is a ReplicaSet that belongs to another workload."""
        if self.resolve_owner(ref) != ref:
            return Workload(ref, None, [], [])
        replica_sets = sorted(
            self._records["ReplicaSet"].list_by_owner(ref), key=lambda replica_set: -replica_set.revision
        )
        owners = (ref, *(replica_set.ref for replica_set in replica_sets))
        workload = Workload(ref, self._find_record(ref), replica_sets, [])
        for pod in (pod for owner in owners for pod in self._pods.list_by_owner(owner)):
            if pod.deleting:
                workload.terminating_pods.append(pod)
            else:
                (workload.standbys if pod.is_standby else workload.pods).append(pod)
        return workload

    def _find_record(self, ref: ObjectRef) -> WorkloadRecord | None:
        store = self._records.get(ref.kind)
        return store.get(ref.namespace, ref.name) if store else None
