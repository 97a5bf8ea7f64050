"""Reads one pod or workload with its owners and replicas, by name and label selector."""

from dataclasses import dataclass
from functools import cached_property

import msgspec

from webhook.admission.snapshot import Snapshot
from webhook.api.core import Namespace
from webhook.api.kinds import build_type_meta
from webhook.api.meta import Manifest, ObjectRef, OwnerReference
from webhook.api.quantity import MAX_QUANTITY_LENGTH
from webhook.api.selectors import format_label_selector
from webhook.cluster.client import ApiClient, ForbiddenError
from webhook.errors import PodwrightError
from webhook.formatting import quote_text
from webhook.placement.hard_rules import HardRule, parse_hard_rules
from webhook.placement.records import REVISION_LABELS
from webhook.placement.workloads import Workload
from webhook.reports.live.oversized_quantities import find_oversized_quantity
from webhook.reports.live.pod_reconstruction import decode_stored_pod
from webhook.reports.live.reader import ClusterReader
from webhook.reports.live.workloads import (
    COLLECTED_KINDS,
    LiveWorkload,
    WorkloadCollector,
    assign_identifying_keys,
    find_grouping_owner,
)


@dataclass
class Target:
    """The object that the user named, and the workload that it belongs to."""

    manifest: Manifest
    collector: WorkloadCollector
    # The object whose selector covers all replicas, or a pod if no such object is known.
    selecting_object: Manifest
    # The pods that the selector matches, including finished ones and those of other workloads.
    listed_pods: list[Manifest]

    @cached_property
    def workload(self) -> LiveWorkload | None:
        """None for a mirror pod, and for an object that has finished or is being deleted."""
        return next(filter(None, map(self.collector.find_workload, self._workload_refs)), None)

    @cached_property
    def pod_group(self) -> Workload | None:
        """The replicas as the server groups them, or None if there are none."""
        return next((group for group in self.collector.list_pod_groups() if group.ref in self._workload_refs), None)

    def list_own_pods(self) -> list[Manifest]:
        """Return the named pod, the pods of the named ReplicaSet or Job, or those of the whole workload."""
        if self.manifest["kind"] == "Pod":
            return [self.manifest]
        if self.manifest["kind"] in ("Deployment", "CronJob"):
            names = {pod.name for pod in self.pod_group.pods + self.pod_group.standbys} if self.pod_group else ()
            return [pod for pod in self.listed_pods if pod["metadata"]["name"] in names]
        return [pod for pod in self.listed_pods if _find_owner_ref(pod) == _get_ref(self.manifest)]

    @cached_property
    def _workload_refs(self) -> list[ObjectRef]:
        return list(filter(None, (_get_ref(self.selecting_object), _find_owner_ref(self.selecting_object))))


async def fetch_target(reader: ClusterReader, ref: ObjectRef, snapshot: Snapshot) -> Target:
    """Read `ref`, its workload, and the pods that its hard rules select. Raise `PodwrightError` if it does not exist.

    The Namespaces that a hard rule selects by label are added to `snapshot`.
    """
    client = reader.client
    if not (manifest := await client.get(ref.kind, ref.name, ref.namespace)):
        raise PodwrightError(f"there is no {ref.kind} {quote_text(ref.name)} in namespace {quote_text(ref.namespace)}")
    owner_chain = [manifest]
    while owner := await _fetch_owner(client, owner_chain[-1]):
        owner_chain.append(owner)
    # Each Job is measured separately, so the newest active one stands for its CronJob.
    if ref.kind == "CronJob" and (jobs := manifest.get("status", {}).get("active")):
        owner_chain += filter(None, [await client.get("Job", jobs[-1]["name"], ref.namespace)])
    selecting_object = next((item for item in reversed(owner_chain) if item["kind"] != "CronJob"), manifest)

    replica_sets, pods = [], []
    if (selector := _find_replica_selector(selecting_object)) is not None:
        if selecting_object["kind"] in ("Deployment", "ReplicaSet"):
            replica_sets = await _list_objects(client, "ReplicaSet", ref.namespace, selector)
        pods = await _list_objects(client, "Pod", ref.namespace, selector)
    collector = WorkloadCollector(reader)
    manifests = {item["metadata"]["uid"]: item for item in (*owner_chain, *replica_sets, *pods)}
    for item in sorted(manifests.values(), key=lambda item: COLLECTED_KINDS.index(item["kind"])):
        _add_object(collector, item)
    assign_identifying_keys(collector.workloads)

    target = Target(manifest, collector, selecting_object, pods)
    if target.pod_group and target.pod_group.pods:
        for rule in parse_hard_rules(target.pod_group.get_representative_pod().template.decode_pod()):
            await _load_selected_pods(collector, rule, ref.namespace, snapshot)
    return target


def _get_ref(manifest: Manifest) -> ObjectRef:
    return ObjectRef(manifest["kind"], manifest["metadata"]["namespace"], manifest["metadata"]["name"])


def _find_owner_ref(manifest: Manifest) -> ObjectRef | None:
    """Return the owner under which `manifest` is grouped. For a standby pod, that is its Deployment."""
    namespace = manifest["metadata"]["namespace"]
    if manifest["kind"] == "Pod" and (pod := decode_stored_pod(manifest)).is_standby():
        owner = pod.get_controller()
    else:
        owner = msgspec.convert(find_grouping_owner(manifest), OwnerReference | None)
    return owner.to_object_ref(namespace) if owner else None


async def _fetch_owner(client: ApiClient, manifest: Manifest) -> Manifest | None:
    owner = _find_owner_ref(manifest)
    # Owners precede their dependents in COLLECTED_KINDS, so a cycle of owner references is not followed.
    if owner and owner.kind in COLLECTED_KINDS[: COLLECTED_KINDS.index(manifest["kind"])]:
        return await client.get(owner.kind, owner.name, owner.namespace)
    return None


def _find_replica_selector(manifest: Manifest) -> Manifest | None:
    """Return a label selector that matches all replicas of the workload of `manifest`, or None if it has no others."""
    owner = _find_owner_ref(manifest)
    match manifest["kind"]:
        case "Pod":  # An operator's selector is unknown, so any pod in the namespace may be a replica.
            return {} if owner and owner.kind != "Node" else None
        case "CronJob":
            return None
        case "ReplicationController":
            return {"matchLabels": manifest["spec"]["selector"]}
    selector: Manifest = manifest["spec"]["selector"]
    if manifest["kind"] == "ReplicaSet" and owner:  # A Rollout, for example, has one ReplicaSet for each revision.
        labels = selector.get("matchLabels", {})
        return selector | {"matchLabels": {key: labels[key] for key in labels if key not in REVISION_LABELS}}
    return selector


async def _list_objects(client: ApiClient, kind: str, namespace: str, selector: Manifest) -> list[Manifest]:
    items = await client.list_items(kind, namespace, {"labelSelector": format_label_selector(selector)})
    return [msgspec.json.decode(item) | build_type_meta(kind) for item in items]


def _add_object(collector: WorkloadCollector, manifest: Manifest) -> None:
    item = msgspec.Raw(msgspec.json.encode(manifest))
    if field_path := find_oversized_quantity(item):
        raise PodwrightError(
            f"{_get_ref(manifest)}: {field_path} has a quantity of more than {MAX_QUANTITY_LENGTH} characters"
        )
    collector.add_object(manifest["kind"], item)


async def _load_selected_pods(
    collector: WorkloadCollector, rule: HardRule, own_namespace: str, snapshot: Snapshot
) -> None:
    """Add the pods that `rule` selects to `collector`, and record the namespaces in which that is denied."""
    reader = collector.reader
    other_namespaces = rule.namespaces if rule.namespace_selector is None else ("",)
    for namespace in dict.fromkeys((own_namespace, *other_namespaces)):
        try:
            pods = await _list_objects(reader.client, "Pod", namespace, rule.selector)
            unknown_names = {pod["metadata"]["namespace"] for pod in pods}.difference(snapshot.namespaces)
            for name in unknown_names if rule.namespace_selector else ():
                if manifest := await reader.client.get("Namespace", name):
                    snapshot.put_object(msgspec.convert(manifest, Namespace))
        except ForbiddenError:
            reader.record_denial("read", f"all pods that its {rule.kind.value} selects", namespace)
            continue
        for pod in pods:
            if not collector.pods.get(pod["metadata"]["namespace"], pod["metadata"]["name"]):
                _add_object(collector, pod)
