"""Groups a cluster's pods into workloads, and builds the pod that each workload would create next."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple

import msgspec

from webhook.admission.checks.missing_spread import format_owner_kind
from webhook.admission.checks.replicas import ReplicaInfo
from webhook.admission.decision import Finding
from webhook.admission.prediction import Prediction, predict_admission
from webhook.admission.rules.dedicated import UNAUTHORIZED_ID
from webhook.admission.snapshot import Snapshot
from webhook.api.kinds import build_api_path, build_type_meta
from webhook.api.meta import Labels, Manifest, ObjectRef, OwnerReference
from webhook.api.pod import MIRROR_ANNOTATION, NodeSelectorTerm
from webhook.api.pod_templates import build_pod_from_manifest
from webhook.api.store import Store
from webhook.api.workload import WorkloadObject
from webhook.cluster.client import ForbiddenError
from webhook.cluster.queries import fetch_volume_node_terms
from webhook.cluster.transforms import NON_TERMINAL_POD_SELECTOR, decode_and_transform
from webhook.placement.records import PodRecord, WorkloadRecord, build_pod_record, build_workload_record
from webhook.placement.workloads import WORKLOAD_KINDS, Workload, WorkloadLister
from webhook.policy.resolver import PolicyResolver
from webhook.reports.analysis.spread_owners import SpreadOwner, compute_identifying_keys, find_unused_owners
from webhook.reports.live.pod_diff import PodFieldValues, extract_scheduling_fields
from webhook.reports.live.pod_reconstruction import decode_stored_pod, reconstruct_submitted_pod
from webhook.reports.live.reader import ClusterReader, run_concurrently
from webhook.reports.model import ProgressCallback, ignore_progress

# Owners are listed before their dependents.
COLLECTED_KINDS = (
    "Deployment",
    "StatefulSet",
    "DaemonSet",
    "CronJob",
    "ReplicationController",
    "ReplicaSet",
    "Job",
    "Pod",
)


class PodSummary(NamedTuple):
    node_name: str  # Empty until the pod is scheduled.
    scheduling_fields: PodFieldValues
    priority: int = 0
    priority_class: str = ""


class WorkloadSource(NamedTuple):
    """The object that a workload's pods are built from. It stays encoded, which saves a sixth of `init`'s memory."""

    kind: str
    creation_timestamp: str
    encoded_manifest: bytes

    @classmethod
    def from_manifest(cls, manifest: Manifest) -> "WorkloadSource":
        return cls(manifest["kind"], _get_creation_timestamp(manifest), msgspec.json.encode(manifest))


@dataclass
class LiveWorkload:
    api_version: str
    kind: str
    namespace: str
    name: str
    # The workload object, one of its ReplicaSets, or one of its pods if the owner's kind is not collected.
    source: WorkloadSource
    replicas: list[PodSummary] = field(default_factory=list)
    # The labels that all of its pods have and, if it is operator-managed, the keys that select only its pods.
    shared_labels: Labels = field(default_factory=dict)
    identifying_keys: tuple[str, ...] = ()

    @property
    def manifest(self) -> Manifest:
        return msgspec.json.decode(self.source.encoded_manifest, type=Manifest)

    @property
    def is_operator_managed(self) -> bool:
        """True if a custom controller creates its pods directly, so that no pod template is available."""
        return self.source.kind == "Pod" and self.kind not in COLLECTED_KINDS

    def to_spread_owner(self) -> SpreadOwner:
        kind = format_owner_kind(OwnerReference(self.api_version, self.kind))
        return SpreadOwner(kind, self.namespace, self.name, self.shared_labels)

    @property
    def ref(self) -> ObjectRef:
        return ObjectRef(self.kind, self.namespace, self.name)

    def build_next_pod(self) -> Manifest:
        """Return a new pod manifest for a prediction or a dry run, with `generateName` instead of `name`."""
        pod = (
            reconstruct_submitted_pod(self.manifest)
            if self.source.kind == "Pod"
            else build_pod_from_manifest(self.manifest, self.namespace)
        )
        if name := pod["metadata"].pop("name", None):
            pod["metadata"]["generateName"] = f"{name[:200].rstrip('.-')}-"
        return pod

    @cached_property
    def declared_priority_class(self) -> str:
        """The `priorityClassName` of its next pod, or an empty string."""
        return str(self.build_next_pod()["spec"].get("priorityClassName", ""))

    def predict_admission(self, snapshot: Snapshot, resolver: PolicyResolver) -> Prediction:
        """Predict the admission of its next pod."""
        replicas = ReplicaInfo(len(self.replicas), self.identifying_keys) if self.is_operator_managed else None
        prediction = predict_admission(self.build_next_pod(), snapshot, resolver, self.manifest, replicas)
        if self.kind == "DaemonSet":
            # The pods of an existing DaemonSet are admitted even if hosts.dedicated does not authorize its template.
            decision = prediction.decision
            decision.findings = [
                finding.as_warning() if finding.id == UNAUTHORIZED_ID else finding for finding in decision.findings
            ]
            decision.allowed = all(finding.severity == "warning" for finding in decision.findings)
        return prediction


class WorkloadCollector:
    """Decodes each pod and workload object once, and provides two groupings of the pods.

    `workloads` has one entry for each top-level owner, so the Jobs of a CronJob are one workload. `list_pod_groups`
    groups pods as the server does, so each Job is measured separately. `find_workload` maps a group to its workload.
    """

    def __init__(self, reader: ClusterReader, progress: ProgressCallback = ignore_progress) -> None:
        self.reader = reader
        self.workloads: list[LiveWorkload] = []
        self.pods: Store[PodRecord] = Store()
        # By namespace and PersistentVolumeClaim name, the volume's node affinity; None allows any node.
        self.volumes: dict[str, dict[str, list[NodeSelectorTerm] | None]] = defaultdict(dict)
        # The namespaces in which reading a claim or its volume was denied.
        self.volume_forbidden_namespaces: set[str] = set()
        # By namespace, the PodDisruptionBudgets that `load_budgets` has listed.
        self.budgets: dict[str, list[Manifest]] = {}
        self._records_by_kind: dict[str, Store[WorkloadRecord]] = {kind: Store() for kind in WORKLOAD_KINDS}
        self._lister = WorkloadLister(self.pods, self._records_by_kind)
        # Both indexes also map each ReplicaSet, ReplicationController and Job to the workload that owns it.
        self._workloads_by_uid: dict[str, LiveWorkload] = {}
        self._workloads_by_ref: dict[ObjectRef, LiveWorkload] = {}
        self.has_selection = False
        self._progress, self._object_count = progress, 0

    def add_object(self, kind: str, item: msgspec.Raw) -> None:
        """Add one JSON-encoded object. Owners must be added before their dependents."""
        self._object_count += 1
        self._progress("Reading the cluster", self._object_count, None)
        manifest = msgspec.json.decode(item) | build_type_meta(kind)
        if manifest.get("status", {}).get("phase") in ("Succeeded", "Failed"):
            return
        self._store_record(kind, manifest)
        if not _should_skip_object(manifest) and not self._is_standby(manifest):
            self._assign_to_workload(kind, manifest)

    def select_workloads(self, workloads: Iterable[LiveWorkload]) -> None:
        """Drop all other workloads. Their `pods` are retained, since hard rules and capacity still count them."""
        refs = {workload.ref for workload in workloads}
        self.workloads = [workload for workload in self.workloads if workload.ref in refs]
        self._workloads_by_ref = {ref: item for ref, item in self._workloads_by_ref.items() if item.ref in refs}
        self.has_selection = True

    def is_selected(self, owner: ObjectRef) -> bool:
        """Return True if the report covers the pods of `owner`."""
        if self.has_selection:
            return self.find_workload(owner) is not None
        return self.reader.namespaces is None or owner.namespace in self.reader.namespaces

    def list_pod_groups(self) -> list[Workload]:
        return [self._lister.get(ref) for ref in self._lister.list_refs() if self.is_selected(ref)]

    def find_workload(self, ref: ObjectRef) -> LiveWorkload | None:
        """Return the workload that `ref` names, or that owns the ReplicaSet, ReplicationController or Job `ref`."""
        return self._workloads_by_ref.get(strip_api_group(ref))

    async def load_volumes(self, pods: Iterable[PodRecord]) -> None:
        """Add the node affinity of the volumes of `pods` to `volumes`."""

        async def load_volume(claim: tuple[str, str]) -> None:
            namespace, name = claim
            if namespace in self.volume_forbidden_namespaces or name in self.volumes[namespace]:
                return
            try:
                terms_by_claim = await fetch_volume_node_terms(self.reader.client, namespace, [name])
                self.volumes[namespace][name] = terms_by_claim.get(name)
            except ForbiddenError:
                self.volume_forbidden_namespaces.add(namespace)

        await run_concurrently({(pod.namespace, name) for pod in pods for name in pod.volume_claims}, load_volume)

    async def load_budgets(self, namespace: str) -> None:
        if namespace not in self.budgets:
            self.budgets[namespace] = []
            try:
                items = await self.reader.client.list_items("PodDisruptionBudget", namespace)
                self.budgets[namespace] += map(msgspec.json.decode, items)
            except ForbiddenError:
                self.reader.record_denial("list", "poddisruptionbudgets", namespace)

    async def list_all_pods(self) -> Iterable[PodRecord] | None:
        """Return the pods of all namespaces, which all use node capacity, or None if listing them is denied."""
        if self.reader.namespaces is None:
            return None if self.reader.was_denied("list", "pods") else self.pods
        all_pods: Store[PodRecord] = Store()
        query = {"fieldSelector": NON_TERMINAL_POD_SELECTOR}
        try:
            async for page in self.reader.client.list_pages(build_api_path("Pod"), query):
                for item in page.items or ():
                    with suppress(msgspec.ValidationError):  # The server's informer skips such a pod too.
                        all_pods.put(*decode_and_transform("Pod", item))
        except ForbiddenError:
            return None
        return all_pods

    def _store_record(self, kind: str, manifest: Manifest) -> None:
        """Store the record that the server would cache for `manifest`, so that skew is measured the same way."""
        key = manifest["metadata"]["namespace"], manifest["metadata"]["name"]
        with suppress(msgspec.ValidationError):  # The server's informer skips such an object too.
            if kind == "Pod":
                self.pods.put(key, build_pod_record(decode_stored_pod(manifest)))
            elif kind in WORKLOAD_KINDS:
                record = build_workload_record(kind, msgspec.convert(manifest, WorkloadObject))
                self._records_by_kind[kind].put(key, record)

    def _is_standby(self, manifest: Manifest) -> bool:
        metadata = manifest["metadata"]
        record = self.pods.get(metadata["namespace"], metadata["name"]) if manifest["kind"] == "Pod" else None
        return record is not None and record.is_standby

    def _assign_to_workload(self, kind: str, manifest: Manifest) -> None:
        metadata = manifest["metadata"]
        manifest.pop("status", None)
        if kind != "Pod":
            metadata.pop("managedFields", None)
        if owner := find_grouping_owner(manifest):
            workload = self._workloads_by_uid.get(owner["uid"])
            if workload is None and manifest["spec"].get("replicas") == 0:
                return
            workload = workload or self._add_workload(owner, manifest)
            if kind == workload.source.kind and _get_creation_timestamp(manifest) > workload.source.creation_timestamp:
                workload.source = WorkloadSource.from_manifest(manifest)
        else:
            workload = self._add_workload(metadata | build_type_meta(kind), manifest)
        if kind == "Pod":
            _add_replica(workload, manifest)
        else:
            self._index_workload(workload, kind, metadata)

    def _add_workload(self, reference: Manifest, manifest: Manifest) -> LiveWorkload:
        """Add the workload that `reference` identifies (apiVersion, kind, name, uid), with `manifest` as its source."""
        namespace, source = manifest["metadata"]["namespace"], WorkloadSource.from_manifest(manifest)
        workload = LiveWorkload(reference["apiVersion"], reference["kind"], namespace, reference["name"], source)
        self.workloads.append(workload)
        self._index_workload(workload, workload.kind, reference)
        return workload

    def _index_workload(self, workload: LiveWorkload, kind: str, metadata: Manifest) -> None:
        self._workloads_by_uid[metadata["uid"]] = workload
        self._workloads_by_ref[ObjectRef(kind, workload.namespace, metadata["name"])] = workload


async def collect_workloads(reader: ClusterReader, progress: ProgressCallback = ignore_progress) -> WorkloadCollector:
    """List `COLLECTED_KINDS`, and return a collector whose `workloads` are sorted by namespace and name.

    A bare pod is a workload. Mirror pods, standby pods, and finished or terminating objects, are not.
    """
    collector = WorkloadCollector(reader, progress)
    for kind in COLLECTED_KINDS:
        await reader.visit_objects(kind, partial(collector.add_object, kind))
    reader.require_any_readable("Pod", *COLLECTED_KINDS)
    assign_identifying_keys(collector.workloads)
    collector.workloads.sort(key=lambda workload: (workload.namespace, workload.name, workload.kind))
    return collector


def check_spread_owners(collector: WorkloadCollector, snapshot: Snapshot, resolver: PolicyResolver) -> list[Finding]:
    """Return warnings for unused `spread.owners` entries, or none unless the whole cluster was read."""
    if collector.reader.namespaces is not None or collector.reader.denied_requests or collector.has_selection:
        return []
    return find_unused_owners((workload.build_next_pod() for workload in collector.workloads), snapshot, resolver)


def assign_identifying_keys(workloads: list[LiveWorkload]) -> None:
    """Set `identifying_keys` on the operator-managed `workloads` that have more than one pod."""
    replicated = [workload for workload in workloads if workload.is_operator_managed and len(workload.replicas) > 1]
    keys_by_kind = compute_identifying_keys(
        map(LiveWorkload.to_spread_owner, replicated), map(LiveWorkload.to_spread_owner, workloads)
    )
    for workload in replicated:
        workload.identifying_keys = keys_by_kind[workload.to_spread_owner().kind]


def strip_api_group(ref: ObjectRef) -> ObjectRef:
    """Return `ref` with the kind that reports show: `Rollout` for `Rollout.argoproj.io`."""
    return ref._replace(kind=ref.kind.partition(".")[0])


def find_grouping_owner(manifest: Manifest) -> Manifest | None:
    """Return the controller reference under which `manifest` is grouped, or None if it is a workload itself.

    A Deployment or StatefulSet is a workload even if an operator controls it. So is a pod that a Deployment controls
    directly: it is an application's own worker, as in Flink's native mode, and not a replica.
    """
    references = manifest["metadata"].get("ownerReferences", ())
    owner: Manifest | None = next((reference for reference in references if reference.get("controller")), None)
    if owner and (manifest["kind"], owner["kind"]) == ("Pod", "Deployment"):
        return None
    if owner and (manifest["kind"] in ("Pod", "ReplicaSet", "ReplicationController") or owner["kind"] == "CronJob"):
        return owner
    return None


def _add_replica(workload: LiveWorkload, pod: Manifest) -> None:
    labels = pod["metadata"].get("labels", {})
    workload.shared_labels = dict(workload.shared_labels.items() & labels.items()) if workload.replicas else labels
    fields = extract_scheduling_fields(pod)
    if workload.replicas and workload.replicas[-1].scheduling_fields == fields:
        fields = workload.replicas[-1].scheduling_fields  # Share equal dicts: a cluster has up to 150,000 pods.
    spec = pod["spec"]
    replica = PodSummary(spec.get("nodeName", ""), fields, spec.get("priority", 0), spec.get("priorityClassName", ""))
    workload.replicas.append(replica)


def _get_creation_timestamp(manifest: Manifest) -> str:
    return str(manifest["metadata"].get("creationTimestamp", ""))


def _should_skip_object(manifest: Manifest) -> bool:
    """Return True for a mirror pod, a finished Job, or an object that is being deleted."""
    metadata = manifest["metadata"]
    if manifest["kind"] == "Pod" and MIRROR_ANNOTATION in metadata.get("annotations", ()):
        return True
    is_finished_job = manifest["kind"] == "Job" and any(
        condition["type"] in ("Complete", "Failed") and condition["status"] == "True"
        for condition in manifest.get("status", {}).get("conditions", ())
    )
    return is_finished_job or "deletionTimestamp" in metadata
