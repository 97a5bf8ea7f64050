"""The fields of a pod that the admission rules and the controllers read."""

import re
from typing import Any

import msgspec
from msgspec.structs import replace

from webhook.api.annotations import MOVING_LABEL, SPREAD_ANNOTATION, TEMPLATE_HASH_LABEL
from webhook.api.meta import FrozenPartialStruct, Labels, OwnerReference, PartialStruct, find_controller_reference

MIRROR_ANNOTATION = "kubernetes.io/config.mirror"


class ResourceRequirements(FrozenPartialStruct, frozen=True):
    requests: dict[str, str] = {}
    limits: dict[str, str] = {}


# The sentinel for a missing `resources` key, which a patch must create before it adds a field below it.
ABSENT_RESOURCES = ResourceRequirements()


class ContainerPort(PartialStruct):
    host_port: int = 0
    host_ip: str = msgspec.field(default="", name="hostIP")
    protocol: str = "TCP"


class Container(PartialStruct):
    name: str = ""
    resources: ResourceRequirements = ABSENT_RESOURCES
    restart_policy: str = ""
    ports: tuple[ContainerPort, ...] = ()


class NodeSelectorRequirement(FrozenPartialStruct, frozen=True):
    key: str = ""
    operator: str = ""
    values: tuple[str, ...] = ()


class NodeSelectorTerm(PartialStruct):
    match_expressions: tuple[NodeSelectorRequirement, ...] = ()
    match_fields: tuple[NodeSelectorRequirement, ...] = ()

    def is_empty(self) -> bool:
        """Return True if the term has no requirements. An empty term matches no node."""
        return not (self.match_expressions or self.match_fields)


class NodeSelector(PartialStruct):
    node_selector_terms: list[NodeSelectorTerm] = []


class PreferredSchedulingTerm(PartialStruct):
    weight: int = 0
    preference: NodeSelectorTerm = msgspec.field(default_factory=NodeSelectorTerm)


class NodeAffinity(PartialStruct):
    required: NodeSelector | None = msgspec.field(default=None, name="requiredDuringSchedulingIgnoredDuringExecution")
    preferred: tuple[PreferredSchedulingTerm, ...] = msgspec.field(
        default=(), name="preferredDuringSchedulingIgnoredDuringExecution"
    )


class PodAffinityTerm(PartialStruct):
    namespaces: tuple[str, ...] = ()
    namespace_selector: dict[str, Any] | None = None


class RequiredPodAffinityTerm(PodAffinityTerm):
    topology_key: str = ""
    # In a stored pod, the API server has merged `matchLabelKeys` and `mismatchLabelKeys` into it.
    label_selector: dict[str, Any] | None = None


class WeightedPodAffinityTerm(PartialStruct):
    pod_affinity_term: PodAffinityTerm = msgspec.field(default_factory=PodAffinityTerm)


class PodAffinity(PartialStruct):
    required: tuple[RequiredPodAffinityTerm, ...] = msgspec.field(
        default=(), name="requiredDuringSchedulingIgnoredDuringExecution"
    )
    preferred: tuple[WeightedPodAffinityTerm, ...] = msgspec.field(
        default=(), name="preferredDuringSchedulingIgnoredDuringExecution"
    )


class Affinity(PartialStruct):
    node_affinity: NodeAffinity | None = None
    pod_affinity: PodAffinity | None = None
    pod_anti_affinity: PodAffinity | None = None


def parse_taint_integer(value: str) -> int | None:
    """Parse `value` for the operators Gt and Lt: a 64-bit integer without a plus sign or leading zero, else None."""
    return int(value) if re.fullmatch("0|-?[1-9][0-9]{0,18}", value) and -(2**63) <= int(value) < 2**63 else None


class Toleration(FrozenPartialStruct, frozen=True):
    key: str = ""
    operator: str = ""
    value: str = ""
    effect: str = ""

    def matches_key_and_effect(self, key: str, effect: str) -> bool:
        """Return True if the toleration applies to taints with `key` and `effect`, regardless of their value."""
        return self.key in ("", key) and self.effect in ("", effect)

    def tolerates_taint(self, key: str, value: str, effect: str) -> bool:
        return self.matches_key_and_effect(key, effect) and self.matches_value(value)

    def matches_value(self, value: str) -> bool:
        """Return True if the toleration accepts the taint value `value`, regardless of key and effect."""
        if self.operator not in ("Gt", "Lt"):
            return self.operator == "Exists" or self.value == value
        taint_value, threshold = parse_taint_integer(value), parse_taint_integer(self.value)
        if taint_value is None or threshold is None:
            return False
        return taint_value > threshold if self.operator == "Gt" else taint_value < threshold


class VolumeClaimSource(PartialStruct):
    claim_name: str = ""


class EmptyDir(PartialStruct):
    medium: str = ""
    size_limit: str | None = None


class Volume(PartialStruct):
    name: str = ""
    persistent_volume_claim: VolumeClaimSource | None = None
    ephemeral: PartialStruct | None = None
    empty_dir: EmptyDir | None = None


class PodSpec(PartialStruct):
    containers: tuple[Container, ...] = ()
    init_containers: tuple[Container, ...] = ()
    resources: ResourceRequirements | None = None
    overhead: dict[str, str] | None = None
    priority_class_name: str = ""
    priority: int | None = None
    preemption_policy: str | None = None
    node_name: str = ""
    node_selector: Labels | None = None
    affinity: Affinity | None = None
    tolerations: tuple[Toleration, ...] = ()
    # Decoded in full, because removing the injected constraints requires writing the others back.
    topology_spread_constraints: tuple[dict[str, Any], ...] = ()
    scheduler_name: str = "default-scheduler"
    runtime_class_name: str = ""
    host_network: bool = False
    active_deadline_seconds: int | None = None
    volumes: tuple[Volume, ...] = ()
    resource_claims: tuple[PartialStruct, ...] = ()
    # Either field enables gang scheduling: `workloadRef` in Kubernetes 1.35, and `schedulingGroup` in later versions.
    scheduling_group: PartialStruct | None = None
    workload_ref: PartialStruct | None = None

    def has_scheduling_group(self) -> bool:
        return self.scheduling_group is not None or self.workload_ref is not None

    def find_scheduler_bypass(self) -> str | None:
        """Describe the field that keeps the default scheduler from placing this pod by itself, or return None."""
        if self.node_name:
            return "a nodeName"
        if self.scheduler_name != "default-scheduler":
            return "a custom scheduler"
        return "a scheduling group" if self.has_scheduling_group() else None

    def get_preferred_node_terms(self) -> tuple[PreferredSchedulingTerm, ...]:
        return self.affinity.node_affinity.preferred if self.affinity and self.affinity.node_affinity else ()

    def list_volume_claim_names(self, pod_name: str) -> list[str]:
        """Return the names of the pod's PersistentVolumeClaims, including those generated for ephemeral volumes."""
        return [
            volume.persistent_volume_claim.claim_name if volume.persistent_volume_claim else f"{pod_name}-{volume.name}"
            for volume in self.volumes
            if volume.persistent_volume_claim or volume.ephemeral
        ]

    def list_all_containers(self) -> tuple[Container, ...]:
        """Return the containers followed by the init containers. A *container index* is an index into this tuple."""
        return self.containers + self.init_containers

    def get_container_pointer(self, container_index: int) -> str:
        container_count = len(self.containers)
        if container_index < container_count:
            return f"/spec/containers/{container_index}"
        return f"/spec/initContainers/{container_index - container_count}"

    def get_required_node_terms(self) -> list[NodeSelectorTerm] | None:
        """Return the terms of the required node affinity, or None if the pod has none."""
        node_affinity = self.affinity.node_affinity if self.affinity else None
        if node_affinity is None or node_affinity.required is None:
            return None
        return node_affinity.required.node_selector_terms


class PodMetadata(PartialStruct):
    name: str = ""
    generate_name: str = ""
    labels: Labels = {}
    annotations: dict[str, str] = {}
    owner_references: tuple[OwnerReference, ...] = ()
    # Not decoded, since it is often half of the pod's size and rarely needed. See `ManagedFields`.
    managed_fields: msgspec.Raw = msgspec.Raw(b"[]")
    namespace: str = ""
    resource_version: str = ""
    deletion_timestamp: str | None = None


class PodCondition(PartialStruct):
    type: str = ""
    status: str = ""
    reason: str = ""
    last_transition_time: str | None = None


class ContainerStatus(PartialStruct):
    name: str = ""
    restart_count: int = 0
    # These differ from the container's `resources` during an in-place resize.
    allocated_resources: dict[str, str] | None = None
    resources: ResourceRequirements | None = None


class PodStatus(FrozenPartialStruct, frozen=True):
    phase: str = ""
    nominated_node_name: str = ""
    conditions: tuple[PodCondition, ...] = ()
    container_statuses: tuple[ContainerStatus, ...] = ()
    init_container_statuses: tuple[ContainerStatus, ...] = ()


class Pod(PartialStruct):
    metadata: PodMetadata
    spec: PodSpec
    status: PodStatus = PodStatus()

    def get_controller(self) -> OwnerReference | None:
        """Return the pod's controller. For a standby, return the ReplicaSet that will adopt it."""
        owners = self.metadata.owner_references
        if MOVING_LABEL in self.metadata.labels and self.is_standby():
            owners = (*(replace(owner, controller=True) for owner in owners if owner.kind == "ReplicaSet"), *owners)
        return find_controller_reference(owners)

    def is_detached(self) -> bool:
        """Return True for a pod that an earlier release detached for a move, with its hash in the moving label."""
        labels, owners = self.metadata.labels, self.metadata.owner_references
        return (
            MOVING_LABEL in labels
            and TEMPLATE_HASH_LABEL not in labels
            and any(owner.kind == "ReplicaSet" for owner in owners)
        )

    def is_standby(self) -> bool:
        """Return True for the extra pod of a move, whose controller is the Deployment until the hand-over."""
        return MOVING_LABEL in self.metadata.labels and any(
            owner.controller and owner.kind == "Deployment" for owner in self.metadata.owner_references
        )

    def has_spread_opt_out(self) -> bool:
        return self.metadata.annotations.get(SPREAD_ANNOTATION) == "off"
