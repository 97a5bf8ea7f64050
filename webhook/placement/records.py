"""Compact records of pods and workloads, as stored in the informer caches.

A decoded pod takes 5 kB, and a cluster has up to 150,000 pods. A `PodRecord` therefore holds only the fields that
differ between replicas. The other fields are in a `SharedPodTemplate`, which is stored compressed and decoded on
demand.
"""

import hashlib
import sys
import zlib
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from weakref import WeakValueDictionary

import msgspec
from msgspec import Struct

from webhook.api import annotations as annotation_keys
from webhook.api.meta import Manifest, ObjectRef, OwnerReference, find_controller_reference
from webhook.api.pod import Pod, PodSpec
from webhook.api.quantity import QuantityError
from webhook.api.resize import with_status_requests
from webhook.api.resources import ResourceList, compute_effective_resources
from webhook.api.workload import WorkloadObject
from webhook.placement.host_ports import HostPorts
from webhook.placement.shared_pod import build_shared_pod

REVISION_LABELS = ("rollouts-pod-template-hash", annotation_keys.TEMPLATE_HASH_LABEL)
# Pods have few distinct costs, and a separate int object per pod would add 5 MB.
_parse_interned_int = lru_cache(maxsize=1024)(int)
_encode_pod, _decode_pod = msgspec.json.Encoder().encode, msgspec.json.Decoder(Pod).decode
# A raw deflate stream with a window of 4 kB.
_WINDOW_BITS = -12
# The text that most encoded templates contain. It shrinks a typical one from 500 to 200 bytes; any other text is valid.
_COMPRESSION_DICTIONARY = (
    b'"topologySpreadConstraints":[{"maxSkew":1,"topologyKey":"topology.kubernetes.io/zone","whenUnsatisfiable":'
    b'"ScheduleAnyway","labelSelector":{"matchLabels":{"app":"}}}],"nodeSelector":{"kubernetes.io/os":"linux"},'
    b'"affinity":{"podAntiAffinity":{"preferredDuringSchedulingIgnoredDuringExecution":[{"weight":1,"podAffinityTerm":'
    b'{"requiredDuringSchedulingIgnoredDuringExecution":[{"topologyKey":"kubernetes.io/hostname","initContainers":'
    b'{"metadata":{"labels":{"app.kubernetes.io/component":"","app.kubernetes.io/instance":"",'
    b'"app.kubernetes.io/managed-by":"Helm","app.kubernetes.io/name":"","app.kubernetes.io/version":"",'
    b'"helm.sh/chart":"","pod-template-hash":""},"annotations":{"podwright.dev/applied":""},"ownerReferences":'
    b'[{"apiVersion":"apps/v1","kind":"ReplicaSet","name":"","controller":true}],"managedFields":[],"namespace":""},'
    b'"spec":{"containers":[{"name":"","resources":{"requests":{"cpu":"100m","memory":"128Mi"},"limits":{"cpu":"1",'
    b'"memory":"512Mi"}}}],"priorityClassName":"","priority":0,"preemptionPolicy":"PreemptLowerPriority",'
    b'"tolerations":[{"key":"node.kubernetes.io/not-ready","operator":"Exists","effect":"NoExecute"},'
    b'{"key":"node.kubernetes.io/unreachable","operator":"Exists","effect":"NoExecute"}]}}'
)


class SharedPodTemplate:
    """The encoded result of `build_shared_pod`, and the fields that are read without decoding it."""

    __slots__ = ("__weakref__", "_compressed", "_requests", "may_have_hard_rules", "namespace", "owner", "was_mutated")

    def __init__(self, encoded_pod: bytes, namespace: str, owner: ObjectRef | None, was_mutated: bool) -> None:
        compressor = zlib.compressobj(wbits=_WINDOW_BITS, memLevel=4, zdict=_COMPRESSION_DICTIONARY)
        self._compressed = compressor.compress(encoded_pod) + compressor.flush()
        self.namespace, self.owner = namespace, owner
        # If False, `parse_hard_rules` finds none, so a search for rules need not decode the template.
        self.may_have_hard_rules = b'"requiredDuringScheduling' in encoded_pod or b'"DoNotSchedule"' in encoded_pod
        # True if the pods have the `podwright.dev/applied` annotation.
        self.was_mutated = was_mutated
        self._requests: ResourceList | None = None

    def decode_pod(self) -> Pod:
        return _decode_pod(zlib.decompressobj(_WINDOW_BITS, _COMPRESSION_DICTIONARY).decompress(self._compressed))

    def get_requests(self) -> ResourceList:
        """Return the requests that the scheduler counts for one pod, or {} if a quantity cannot be parsed.

        Templates with equal requests share the result, so it must not be modified.
        """
        if self._requests is None:
            self._requests = {}
            with suppress(QuantityError):  # The API server accepts quantities longer than MAX_QUANTITY_LENGTH.
                requests = compute_effective_resources(with_status_requests(self.decode_pod()))
                self._requests = _intern_requests(tuple(requests.items()))
        return self._requests


@lru_cache(maxsize=4096)
def _intern_requests(items: tuple[tuple[str, int], ...]) -> ResourceList:
    return dict(items)


# Keyed by the SHA-256 digest of the encoded pod.
_TEMPLATES_BY_DIGEST: WeakValueDictionary[bytes, SharedPodTemplate] = WeakValueDictionary()


class PendingStatus(Struct, frozen=True, gc=False):
    """The fields that are needed only until a pod is scheduled."""

    resource_version: str
    nominated_node: str
    # The time at which the scheduler marked the pod Unschedulable.
    unschedulable_since: datetime | None


class PodRecord(Struct, frozen=True, gc=False):
    name: str
    template: SharedPodTemplate
    # Empty until the pod is scheduled.
    node: str = ""
    ready: bool = False
    deleting: bool = False
    # None unless Podwright wrote the pod's deletion cost.
    deletion_cost: int | None = None
    has_foreign_deletion_cost: bool = False
    # True if Podwright's copy remains although another client has changed or removed the cost.
    has_stale_cost_copy: bool = False
    volume_claims: tuple[str, ...] = ()
    # The node that the pod's required node affinity selects by name, if any.
    pinned_node: str = ""
    host_ports: HostPorts | None = None
    pending: PendingStatus | None = None
    is_standby: bool = False
    # The sum over its containers.
    restart_count: int = 0

    @property
    def namespace(self) -> str:
        return self.template.namespace

    @property
    def owner(self) -> ObjectRef:
        """The pod's controller, or the pod itself if it has none."""
        return self.template.owner or ObjectRef("Pod", self.namespace, self.name)


class WorkloadRecord(Struct, frozen=True, gc=False):
    ref: ObjectRef
    owner: ObjectRef | None
    # Set only for a Deployment or StatefulSet, whose move Events refer to it.
    uid: str
    generation: int
    replicas: int
    # The label selector. None if a revision hash label selects the pods, which makes the lookup unnecessary.
    selector: Manifest | None
    # The revision number of a ReplicaSet. The highest is the newest.
    revision: int
    # True if the update strategy allows more pods than `replicas`.
    can_surge: bool
    min_ready_seconds: int
    progress_deadline_seconds: int
    paused: bool = False
    # The `controller-revision-hash` that a StatefulSet gives to new pods.
    update_revision: str = ""
    # The replica count that a ReplicaSet reaches at the end of a rollout. For other kinds, `replicas`.
    final_replicas: int = 0
    # The label keys in a ReplicaSet's selector, without the revision hash.
    selector_keys: frozenset[str] = frozenset()
    # True for a StatefulSet with `podManagementPolicy: Parallel`.
    is_parallel: bool = False
    first_ordinal: int = 0


def build_pod_record(pod: Pod) -> PodRecord:
    metadata, spec, annotations = pod.metadata, pod.spec, pod.metadata.annotations
    owner, is_standby = pod.get_controller(), pod.is_standby()
    if owner and owner.kind == "Deployment" and not is_standby:
        owner = None  # An application's own worker, as in Flink's native mode. It is not a replica.
    cost, managed_cost = (
        annotations.get(annotation_keys.DELETION_COST_ANNOTATION),
        annotations.get(annotation_keys.MANAGED_COST_ANNOTATION),
    )
    is_managed_cost = (
        cost is not None and cost == managed_cost and cost.removeprefix("-").isdecimal() and len(cost) < 10
    )
    return PodRecord(
        metadata.name,
        _intern_template(pod, owner),
        sys.intern(spec.node_name),
        ready=any(condition.type == "Ready" and condition.status == "True" for condition in pod.status.conditions),
        deleting=metadata.deletion_timestamp is not None,
        deletion_cost=_parse_interned_int(cost) if cost and is_managed_cost else None,
        has_foreign_deletion_cost=cost is not None and not is_managed_cost,
        has_stale_cost_copy=managed_cost is not None and managed_cost != cost,
        volume_claims=tuple(spec.list_volume_claim_names(metadata.name)),
        pinned_node=sys.intern(_get_pinned_node(spec)),
        host_ports=HostPorts.from_pod(pod),
        pending=None if spec.node_name else _build_pending_status(pod),
        is_standby=is_standby,
        restart_count=sum(status.restart_count for status in pod.status.container_statuses),
    )


def build_workload_record(kind: str, workload: WorkloadObject) -> WorkloadRecord | None:
    """Build the record of `workload`, or return None for an owned ReplicaSet that is scaled to 0.

    Those are old revisions, and the majority of a cluster's ReplicaSets.
    """
    metadata, spec, namespace = workload.metadata, workload.spec, sys.intern(workload.metadata.namespace)
    controller = find_controller_reference(metadata.owner_references)
    if kind == "ReplicaSet" and controller and not spec.replicas:
        return None
    selector = spec.selector
    if kind == "ReplicationController":  # A manifest may omit the selector, which defaults to the template's labels.
        selector = {"matchLabels": selector or spec.template.metadata.labels}
    has_revisions = kind == "Deployment" or (kind == "ReplicaSet" and any(map(metadata.labels.get, REVISION_LABELS)))
    revision = metadata.annotations.deployment_revision or metadata.annotations.rollout_revision
    owner_replicas = metadata.annotations.deployment_replicas or metadata.annotations.rollout_replicas
    return WorkloadRecord(
        ObjectRef(kind, namespace, metadata.name),
        controller.to_object_ref(namespace) if controller else None,
        metadata.uid if kind in ("Deployment", "StatefulSet") else "",
        metadata.generation,
        spec.replicas,
        None if has_revisions else selector,
        _parse_count(revision),
        spec.strategy.type != "Recreate" and spec.strategy.rolling_update.max_surge not in (0, "0%"),
        spec.min_ready_seconds,
        spec.progress_deadline_seconds,
        spec.paused,
        workload.status.update_revision,
        final_replicas=max(spec.replicas, _parse_count(owner_replicas)),
        selector_keys=_intern_label_keys(_list_selector_keys(selector) if kind == "ReplicaSet" else frozenset()),
        is_parallel=spec.pod_management_policy == "Parallel",
        first_ordinal=spec.ordinals.start,
    )


def _parse_count(annotation: str) -> int:
    return int(annotation) if annotation.isdecimal() and len(annotation) < 19 else 0


def _list_selector_keys(selector: Manifest) -> frozenset[str]:
    try:
        keys = [*selector.get("matchLabels", ()), *(item["key"] for item in selector.get("matchExpressions", ()))]
        return frozenset(keys).difference(REVISION_LABELS)
    except (LookupError, TypeError):  # A manifest from a file has not been validated.
        return frozenset()


@lru_cache(maxsize=1024)
def _intern_label_keys(keys: frozenset[str]) -> frozenset[str]:
    return keys


def _build_pending_status(pod: Pod) -> PendingStatus:
    unschedulable_conditions = (
        condition
        for condition in pod.status.conditions
        if (condition.type, condition.reason) == ("PodScheduled", "Unschedulable")
    )
    transition_time = next((condition.last_transition_time for condition in unschedulable_conditions), None)
    return PendingStatus(
        pod.metadata.resource_version,
        pod.status.nominated_node_name,
        datetime.fromisoformat(transition_time) if transition_time else None,
    )


def _get_pinned_node(spec: PodSpec) -> str:
    requirements = (
        requirement
        for term in spec.get_required_node_terms() or ()
        for requirement in term.match_fields
        if requirement.operator == "In"
    )
    return next((requirement.values[0] for requirement in requirements if requirement.values), "")


def _intern_template(pod: Pod, owner: OwnerReference | None) -> SharedPodTemplate:
    """Return the shared template of `pod`, reusing an existing instance with the same content."""
    shared_pod = build_shared_pod(pod, owner)
    encoded_pod = _encode_pod(shared_pod)
    digest = hashlib.sha256(encoded_pod).digest()
    if (template := _TEMPLATES_BY_DIGEST.get(digest)) is None:
        namespace = sys.intern(pod.metadata.namespace)
        was_mutated = annotation_keys.APPLIED_ANNOTATION in shared_pod.metadata.annotations
        template = _TEMPLATES_BY_DIGEST[digest] = SharedPodTemplate(
            encoded_pod, namespace, owner.to_object_ref(namespace) if owner else None, was_mutated
        )
    return template
