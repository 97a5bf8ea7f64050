"""Reduces a pod to the fields that it shares with the other replicas of its workload."""

from msgspec import Raw
from msgspec.structs import replace

from webhook.api import annotations as annotation_keys
from webhook.api.binding_labels import strip_binding_labels
from webhook.api.managed_fields import CLASS_NAME_MANAGED_FIELDS, ManagedFields
from webhook.api.meta import OwnerReference
from webhook.api.pod import MIRROR_ANNOTATION, Affinity, Container, NodeSelector, Pod, PodMetadata
from webhook.api.resize import extract_resize_status

PER_POD_LABELS = frozenset(
    (
        annotation_keys.MOVING_LABEL,
        "statefulset.kubernetes.io/pod-name",
        "apps.kubernetes.io/pod-index",
        "batch.kubernetes.io/job-completion-index",
    )
)
_RETAINED_ANNOTATIONS = (
    MIRROR_ANNOTATION,
    annotation_keys.SPREAD_ANNOTATION,
    annotation_keys.QUORUM_ANNOTATION,
    *annotation_keys.EVICTION_OPT_OUT_ANNOTATIONS,
)
_EMPTY_MANAGED_FIELDS = Raw(b"[]")


def build_shared_pod(pod: Pod, owner: OwnerReference | None) -> Pod:
    """Return `pod` without its name, its node and the preferences that Podwright injected, controlled by `owner`."""
    metadata, spec, annotations = pod.metadata, pod.spec, pod.metadata.annotations
    applied_rules = dict(annotation_keys.parse_applied_annotation(annotations))
    # Of the rules whose changes the template retains, only this one is ever told apart from a declared value.
    retained_rule = "dedicated" if "dedicated" in applied_rules else ""
    managed_fields = ManagedFields(pod)
    has_reservation = annotation_keys.RESERVATION_KEY in annotations
    is_pinned = has_reservation or (owner is not None and owner.kind == "DaemonSet")
    return Pod(
        PodMetadata(
            namespace=metadata.namespace,
            labels={key: value for key, value in strip_binding_labels(pod).items() if key not in PER_POD_LABELS},
            annotations={key: annotations[key] for key in _RETAINED_ANNOTATIONS if key in annotations}
            | ({annotation_keys.APPLIED_ANNOTATION: retained_rule} if applied_rules else {})
            | ({annotation_keys.RESERVATION_KEY: ""} if has_reservation else {}),
            owner_references=(replace(owner, controller=True),) if owner else (),
            managed_fields=CLASS_NAME_MANAGED_FIELDS
            if managed_fields.has_priority_class_name()
            else _EMPTY_MANAGED_FIELDS,
        ),
        replace(
            spec,
            node_name=spec.node_name if managed_fields.has_node_name() else "",
            containers=_strip_container_ports(spec.containers, retain_host_ips=not has_reservation),
            init_containers=_strip_container_ports(spec.init_containers, retain_host_ips=not has_reservation),
            affinity=_strip_per_pod_affinity(
                spec.affinity, is_pinned=is_pinned, has_injected_preference="steer" in applied_rules
            ),
            topology_spread_constraints=tuple(
                constraint
                for constraint in spec.topology_spread_constraints
                if "spread" not in applied_rules
                or constraint.get("whenUnsatisfiable") == "DoNotSchedule"
                or managed_fields.has_spread_constraint(constraint)
            ),
            volumes=tuple(volume for volume in spec.volumes if volume.empty_dir and volume.empty_dir.size_limit),
        ),
        extract_resize_status(pod),
    )


def _strip_container_ports(containers: tuple[Container, ...], *, retain_host_ips: bool) -> tuple[Container, ...]:
    """Return `containers` with only their host ports. Unless `retain_host_ips` is set, each hostIP is cleared."""
    return tuple(
        replace(
            container,
            ports=tuple(
                port if retain_host_ips else replace(port, host_ip="") for port in container.ports if port.host_port
            ),
        )
        for container in containers
    )


def _strip_per_pod_affinity(
    affinity: Affinity | None, *, is_pinned: bool, has_injected_preference: bool
) -> Affinity | None:
    """Return `affinity` without the matchFields that pin a pod to one node, and without the injected preference."""
    if affinity is None or (node_affinity := affinity.node_affinity) is None:
        return affinity
    required = node_affinity.required
    if required and is_pinned:
        terms = [replace(term, match_fields=()) for term in required.node_selector_terms]
        selects_all = any(term.match_fields and not term.match_expressions for term in required.node_selector_terms)
        required = None if selects_all else NodeSelector(terms)
    preferred = node_affinity.preferred[: -1 if has_injected_preference else None]
    shared_node_affinity = (
        replace(node_affinity, required=required, preferred=preferred) if required or preferred else None
    )
    return replace(affinity, node_affinity=shared_node_affinity)
