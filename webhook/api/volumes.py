"""The fields of PersistentVolumeClaims, PersistentVolumes and StorageClasses that restrict a pod's nodes."""

from msgspec import field

from webhook.api.meta import ApiObject, ObjectMeta, PartialStruct
from webhook.api.pod import NodeSelector, NodeSelectorRequirement, NodeSelectorTerm, ResourceRequirements
from webhook.api.selectors import ZONE_LABEL


class VolumeClaimMetadata(ObjectMeta):
    annotations: dict[str, str] = {}
    deletion_timestamp: str | None = None


class VolumeClaimSpec(PartialStruct):
    resources: ResourceRequirements = field(default_factory=ResourceRequirements)
    storage_class_name: str | None = None
    volume_name: str = ""


class PersistentVolumeClaim(PartialStruct):
    metadata: VolumeClaimMetadata
    spec: VolumeClaimSpec

    def is_bound_or_provisioning(self) -> bool:
        """Return True if the claim is bound, or its volume is being provisioned for a node the scheduler selected."""
        return bool(self.spec.volume_name) or "volume.kubernetes.io/selected-node" in self.metadata.annotations


class TopologyRequirement(PartialStruct):
    key: str = ""
    values: tuple[str, ...] = ()


class TopologyTerm(PartialStruct):
    match_label_expressions: tuple[TopologyRequirement, ...] = ()


class StorageClass(ApiObject):
    volume_binding_mode: str = "Immediate"
    allowed_topologies: tuple[TopologyTerm, ...] = ()

    def get_node_selector_terms(self) -> list[NodeSelectorTerm] | None:
        """Return `allowedTopologies` as node selector terms, or None if every node is allowed."""
        return [
            NodeSelectorTerm(
                tuple(
                    NodeSelectorRequirement(requirement.key, "In", requirement.values)
                    for requirement in term.match_label_expressions
                )
            )
            for term in self.allowed_topologies
        ] or None


class VolumeNodeAffinity(PartialStruct):
    required: NodeSelector | None = None


class PersistentVolumeSpec(PartialStruct):
    node_affinity: VolumeNodeAffinity | None = None


class PersistentVolume(ApiObject):
    spec: PersistentVolumeSpec = field(default_factory=PersistentVolumeSpec)

    def get_node_selector_terms(self) -> list[NodeSelectorTerm] | None:
        """Return the volume's node affinity, or None if every node is allowed. Legacy volumes use a zone label."""
        if self.spec.node_affinity and self.spec.node_affinity.required:
            return self.spec.node_affinity.required.node_selector_terms
        if zones := self.metadata.labels.get(ZONE_LABEL):
            return [NodeSelectorTerm((NodeSelectorRequirement(ZONE_LABEL, "In", tuple(zones.split("__"))),))]
        return None
