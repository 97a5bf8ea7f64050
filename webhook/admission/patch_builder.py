"""Builds the JSON patch for a pod. Rules mutate a pod only through this module.

A patch that fails to apply blocks the pod even under `failurePolicy: Ignore`, so rules never write paths. Each method
takes typed values, creates missing parents, and updates a copy of the pod for later rules. The copy shares all
unmodified fields with the original.
"""

from collections.abc import Mapping
from functools import lru_cache
from operator import attrgetter
from typing import Any

import msgspec
from msgspec.structs import replace

from webhook.admission.decision import AddOperation, Change, Reason, RemoveOperation
from webhook.admission.resource_patch import ResourceValues, build_resource_patch, build_resource_pointer
from webhook.api.annotations import APPLIED_ANNOTATION, parse_applied_annotation
from webhook.api.json_pointer import escape_pointer_token
from webhook.api.pod import (
    ABSENT_RESOURCES,
    Affinity,
    Container,
    NodeAffinity,
    NodeSelector,
    NodeSelectorRequirement,
    NodeSelectorTerm,
    Pod,
    PreferredSchedulingTerm,
    ResourceRequirements,
    Toleration,
)
from webhook.api.priority import PriorityClass
from webhook.api.resources import ResourceField

# The source of a change that only undoes an earlier one. The applied annotation omits it.
WITHDRAWN_SOURCE = "withdrawn"
_CONSTRAINTS_PATH = "/spec/topologySpreadConstraints"
_APPLIED_ANNOTATION_PATH = f"/metadata/annotations/{escape_pointer_token(APPLIED_ANNOTATION)}"
# The API server's limit on the keys and values of all annotations together.
_MAX_ANNOTATION_BYTES = 256 * 1024
# An upper bound on the size of the annotation that records the applied rules.
_ANNOTATION_HEADROOM_BYTES = 4096
_REQUIRED_AFFINITY_PATH = "/spec/affinity/nodeAffinity/requiredDuringSchedulingIgnoredDuringExecution"
_PREFERRED_AFFINITY_PATH = "/spec/affinity/nodeAffinity/preferredDuringSchedulingIgnoredDuringExecution"
_get_reason = attrgetter("reason")


class PodPatchBuilder:
    """Records changes to a pod and applies them to `pod`, a copy of the original."""

    __slots__ = ("_changes", "_containers_copied", "_operations", "_reverted_rule", "pod")

    def __init__(self, original: Pod) -> None:
        self.pod = Pod(replace(original.metadata), replace(original.spec))
        self._containers_copied = False
        self._operations: list[AddOperation | RemoveOperation] = []
        self._changes: dict[str, Change] = {}
        self._reverted_rule = ""

    @property
    def changes(self) -> list[Change]:
        return list(self._changes.values())

    def set_priority(self, priority_class: PriorityClass, reason: Reason) -> None:
        """Set the class name, priority and preemption policy together: the Priority plugin denies a mismatch."""
        spec = self.pod.spec
        spec.priority_class_name = priority_class.metadata.name
        spec.priority = priority_class.value
        spec.preemption_policy = priority_class.preemption_policy
        if spec.priority_class_name:
            self._record_change("/spec/priorityClassName", spec.priority_class_name, reason)
        self._record_change("/spec/priority", spec.priority, reason)
        self._record_change("/spec/preemptionPolicy", spec.preemption_policy, reason)

    def set_resources(self, container_index: int, values: ResourceValues) -> None:
        container = self._get_mutable_container(container_index)
        path = self.pod.spec.get_container_pointer(container_index)
        declared = container.resources
        if declared is ABSENT_RESOURCES:
            self._operations.append(AddOperation(f"{path}/resources", {}))
        changes, operations = build_resource_patch(path, values, bool(declared.requests), bool(declared.limits))
        self._changes |= changes
        self._operations += operations
        container.resources = ResourceRequirements(declared.requests | values.requests, declared.limits | values.limits)

    def has_resource_change(self, container_index: int, resource_field: ResourceField, resource: str) -> bool:
        """Return True if this builder set the request or limit."""
        container_path = self.pod.spec.get_container_pointer(container_index)
        return build_resource_pointer(container_path, resource_field, resource) in self._changes

    def revert_resource_change(self, container_index: int, resource_field: ResourceField, resource: str) -> None:
        """Remove a request or limit that this builder added. The original pod must not have had one."""
        path = build_resource_pointer(self.pod.spec.get_container_pointer(container_index), resource_field, resource)
        del self._changes[path]
        self._operations.append(RemoveOperation(path))
        del getattr(self._get_mutable_container(container_index).resources, resource_field)[resource]

    def set_spread_constraints(self, constraints: tuple[dict[str, Any], ...], reason: Reason) -> None:
        self.pod.spec.topology_spread_constraints = constraints
        self._record_change(_CONSTRAINTS_PATH, list(constraints), reason)

    def add_spread_constraint(self, constraint: dict[str, Any], reason: Reason) -> None:
        spec = self.pod.spec
        self._append_to_list(_CONSTRAINTS_PATH, len(spec.topology_spread_constraints), constraint, reason)
        spec.topology_spread_constraints += (constraint,)

    def add_spread_selector_label(self, constraint_index: int, key: str, value: str, reason: Reason) -> None:
        """Add a label to `matchLabels` in the selector of a constraint, which must have a selector."""
        constraints = list(self.pod.spec.topology_spread_constraints)
        selector = constraints[constraint_index]["labelSelector"]
        path = f"{_CONSTRAINTS_PATH}/{constraint_index}/labelSelector/matchLabels"
        if "matchLabels" not in selector:
            self._operations.append(AddOperation(path, {}))
        selector = selector | {"matchLabels": selector.get("matchLabels", {}) | {key: value}}
        constraints[constraint_index] = constraints[constraint_index] | {"labelSelector": selector}
        self.pod.spec.topology_spread_constraints = tuple(constraints)
        self._record_change(f"{path}/{escape_pointer_token(key)}", value, reason)

    def add_toleration(self, toleration: Toleration, reason: Reason) -> None:
        spec = self.pod.spec
        self._append_to_list("/spec/tolerations", len(spec.tolerations), msgspec.to_builtins(toleration), reason)
        spec.tolerations += (toleration,)

    def require_node_label(self, requirement: NodeSelectorRequirement, reason: Reason) -> None:
        """Add `requirement` to every node selector term. Terms are ORed, so a new term would select more nodes."""
        for path, term in self._get_mutable_required_terms():
            if requirement not in term.match_expressions:
                self._append_to_list(
                    f"{path}/matchExpressions", len(term.match_expressions), _serialize_requirement(requirement), reason
                )
                term.match_expressions += (requirement,)

    def require_node_name(self, node_name: str, reason: Reason) -> None:
        requirement = NodeSelectorRequirement("metadata.name", "In", (node_name,))
        for path, term in self._get_mutable_required_terms():
            if requirement not in term.match_fields:
                self._append_to_list(
                    f"{path}/matchFields", len(term.match_fields), _serialize_requirement(requirement), reason
                )
                term.match_fields += (requirement,)

    def add_preferred_affinity(self, targets: Mapping[str, list[str]], reason: Reason) -> None:
        """Prefer the `targets` domains, with the maximum weight.

        A required affinity could preempt pods in those domains, or leave this pod unschedulable.
        """
        node_affinity = self._get_mutable_node_affinity()
        expressions = [{"key": key, "operator": "In", "values": values} for key, values in targets.items()]
        term = {"weight": 100, "preference": {"matchExpressions": expressions}}
        self._append_to_list(_PREFERRED_AFFINITY_PATH, len(node_affinity.preferred), term, reason)
        node_affinity.preferred += (msgspec.convert(term, PreferredSchedulingTerm),)

    def set_host_ip(self, container_index: int, port_index: int, ip: str, reason: Reason) -> None:
        container = self._get_mutable_container(container_index)
        container.ports = tuple(
            replace(port, host_ip=ip) if index == port_index else port for index, port in enumerate(container.ports)
        )
        self._record_change(
            f"{self.pod.spec.get_container_pointer(container_index)}/ports/{port_index}/hostIP", ip, reason
        )

    def set_annotation(self, key: str, value: str, reason: Reason) -> bool:
        """Set the annotation and return True, or return False if it would exceed the annotation size limit."""
        annotations = self.pod.metadata.annotations
        if annotations.get(key) == value:
            return True
        if not _fits_annotation_limit(annotations, len(key + value)):
            return False
        if not annotations:
            self._operations.append(AddOperation("/metadata/annotations", {}))
        self.pod.metadata.annotations = annotations | {key: value}
        self._record_change(f"/metadata/annotations/{escape_pointer_token(key)}", value, reason)
        return True

    def mark_rule_reverted(self, rule: str) -> None:
        """Remove the entries of an earlier invocation of `rule` from the applied annotation."""
        self._reverted_rule = rule

    def is_rule_possibly_applied(self, rule: str) -> bool:
        """Return True if the applied annotation lists `rule`, or may have been omitted because of the size limit."""
        annotations = self.pod.metadata.annotations
        if APPLIED_ANNOTATION in annotations:
            return rule in dict(parse_applied_annotation(annotations))
        return not _fits_annotation_limit(annotations, _ANNOTATION_HEADROOM_BYTES)

    def build_patch(self, *, annotate: bool) -> list[AddOperation | RemoveOperation]:
        """Return the JSON patch for all changes. With `annotate`, it also updates the applied annotation."""
        patch = self._operations.copy() if self._changes else []
        if annotate and (patch or APPLIED_ANNOTATION in self.pod.metadata.annotations):
            patch += self._build_annotation_patch()
        return patch

    def _build_annotation_patch(self) -> list[AddOperation | RemoveOperation]:
        annotations = self.pod.metadata.annotations = dict(self.pod.metadata.annotations)
        has_other_annotations = bool(annotations)
        old_value = annotations.pop(APPLIED_ANNOTATION, None)
        new_value = (
            _format_applied_annotation(*dict.fromkeys(map(_get_reason, self._changes.values())))
            if self._changes
            else old_value
        )
        if self._changes and (old_value or self._reverted_rule):
            old_entries = (
                entry for entry in (old_value or "").split("; ") if entry.partition(": ")[0] != self._reverted_rule
            )
            entries = dict.fromkeys(filter(None, (*old_entries, *(new_value or "").split("; "))))
            new_value = "; ".join(entry for entry in entries if entry.partition(": ")[2] != WITHDRAWN_SOURCE)
        if (
            new_value is None
            or (self._changes and not new_value)
            or not _fits_annotation_limit(annotations, len(APPLIED_ANNOTATION + new_value))
        ):
            return [] if old_value is None else [RemoveOperation(_APPLIED_ANNOTATION_PATH)]
        annotations[APPLIED_ANNOTATION] = new_value
        if new_value == old_value:
            return []
        return [
            AddOperation(_APPLIED_ANNOTATION_PATH, new_value)
            if has_other_annotations
            else AddOperation("/metadata/annotations", {APPLIED_ANNOTATION: new_value})
        ]

    def _get_mutable_container(self, container_index: int) -> Container:
        """Return a container of the copy. The first call copies all containers."""
        spec = self.pod.spec
        if not self._containers_copied:
            self._containers_copied = True
            spec.containers = tuple(map(replace, spec.containers))
            spec.init_containers = tuple(map(replace, spec.init_containers))
        init_index = container_index - len(spec.containers)
        return spec.containers[container_index] if init_index < 0 else spec.init_containers[init_index]

    def _get_mutable_node_affinity(self) -> NodeAffinity:
        """Return a copy of the node affinity, attached to `pod`. Create it and its parents if missing."""
        spec = self.pod.spec
        if spec.affinity is None:
            self._operations.append(AddOperation("/spec/affinity", {}))
        affinity = spec.affinity = replace(spec.affinity or Affinity())
        if affinity.node_affinity is None:
            self._operations.append(AddOperation("/spec/affinity/nodeAffinity", {}))
        affinity.node_affinity = replace(affinity.node_affinity or NodeAffinity())
        return affinity.node_affinity

    def _get_mutable_required_terms(self) -> list[tuple[str, NodeSelectorTerm]]:
        """Return the terms to restrict, with their paths. An empty term matches no node and must stay empty."""
        node_affinity = self._get_mutable_node_affinity()
        is_new = node_affinity.required is None
        if is_new:
            self._operations.append(AddOperation(_REQUIRED_AFFINITY_PATH, {"nodeSelectorTerms": [{}]}))
        existing_terms = node_affinity.required.node_selector_terms if node_affinity.required else [NodeSelectorTerm()]
        required = node_affinity.required = NodeSelector(list(map(replace, existing_terms)))
        terms = enumerate(required.node_selector_terms)
        return [
            (f"{_REQUIRED_AFFINITY_PATH}/nodeSelectorTerms/{index}", term)
            for index, term in terms
            if is_new or not term.is_empty()
        ]

    def _append_to_list(self, path: str, length: int, value: Any, reason: Reason) -> None:
        if not length:
            self._operations.append(AddOperation(path, []))
        self._record_change(f"{path}/{length}", value, reason)

    def _record_change(self, path: str, value: Any, reason: Reason) -> None:
        self._changes[path] = Change(path, value, reason)
        self._operations.append(AddOperation(path, value))


@lru_cache(maxsize=1024)
def _format_applied_annotation(*reasons: Reason) -> str:
    return "; ".join(dict.fromkeys(f"{reason.rule}: {reason.source}" for reason in reasons))


def _serialize_requirement(requirement: NodeSelectorRequirement) -> dict[str, Any]:
    return {"key": requirement.key, "operator": requirement.operator, "values": list(requirement.values)}


def _fits_annotation_limit(annotations: dict[str, str], additional_bytes: int) -> bool:
    available_bytes = _MAX_ANNOTATION_BYTES - additional_bytes
    text = "".join([*annotations, *annotations.values()])
    return len(text) <= available_bytes and len(text.encode()) <= available_bytes
