"""Determines whether a pod's volume or resource claims restrict the nodes that it can run on."""

from webhook.admission.context import AdmissionContext
from webhook.api.volumes import PersistentVolume, PersistentVolumeClaim, StorageClass
from webhook.placement.resource_index import NodeSet

_UNKNOWN = object()


def is_unconstrained_by_claims(context: AdmissionContext) -> bool:
    """Return True for a pod without claims, or a StatefulSet pod whose volumes are provisioned after scheduling."""
    pod = context.pod
    # A device is attached to one node, so all pods that share its claim run there.
    if pod.spec.resource_claims:
        return False
    claim_names, owner = pod.spec.list_volume_claim_names(""), pod.get_controller()
    if not claim_names:
        return True
    pod_name = pod.metadata.labels.get("statefulset.kubernetes.io/pod-name")
    # A shared claim is bound in the domain of the first pod that uses it, regardless of the other pods' constraints.
    if (
        not owner
        or owner.kind != "StatefulSet"
        or not pod_name
        or not all(name.endswith(f"-{pod_name}") for name in claim_names)
    ):
        return False
    # A list avoids short-circuiting, so that all cache misses are recorded and the server fetches them at once.
    return all([_is_claim_unconstrained(context, name) for name in claim_names])  # noqa: C419


def find_bound_volume_nodes(context: AdmissionContext, claim_names: list[str]) -> NodeSet | None:
    """Return the nodes that can attach the volumes of all `claim_names`, or None if one is unbound or unavailable."""
    # Lists avoid short-circuiting, so that the server fetches all cache misses at once.
    claims: list[PersistentVolumeClaim | None] = [
        context.find_object("PersistentVolumeClaim", name) for name in claim_names
    ]
    volumes: list[PersistentVolume | None] = [
        context.find_object("PersistentVolume", claim.spec.volume_name) if claim and claim.spec.volume_name else None
        for claim in claims
    ]
    attachable_nodes = context.snapshot.nodes.all_nodes
    for volume in volumes:
        if volume is None:
            return None
        attachable_nodes &= context.snapshot.nodes.get_nodes_matching_terms(volume.get_node_selector_terms())
    return attachable_nodes


def _is_claim_unconstrained(context: AdmissionContext, claim_name: str) -> bool:
    # A preview models a new pod, whose claims do not exist yet.
    claim = context.find_object("PersistentVolumeClaim", claim_name, None if context.is_preview else _UNKNOWN)
    if not isinstance(claim, PersistentVolumeClaim):
        return claim is None
    if claim.is_bound_or_provisioning() or not claim.spec.storage_class_name:
        return False
    # Without WaitForFirstConsumer, the claim is bound in an arbitrary zone before its pod is scheduled.
    storage_class: StorageClass | None = context.find_object("StorageClass", claim.spec.storage_class_name)
    if storage_class is None or storage_class.volume_binding_mode != "WaitForFirstConsumer":
        return False
    nodes = context.snapshot.nodes
    return not nodes.get_feasible_nodes(context.pod.spec) & ~nodes.get_nodes_matching_terms(
        storage_class.get_node_selector_terms()
    )
