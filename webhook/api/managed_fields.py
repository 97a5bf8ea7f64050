"""Field ownership: which fields of a pod were set by its client, and not by an admission plugin or a webhook.

The API server computes managedFields before admission, so a field that no entry owns was set during admission.
"""

import json

import msgspec
from msgspec import Raw, field

from webhook.api.meta import Manifest, PartialStruct
from webhook.api.pod import Container, Pod


class _ResourceFieldSet(PartialStruct):
    requests: dict[str, PartialStruct] = field(default={}, name="f:requests")
    limits: dict[str, PartialStruct] = field(default={}, name="f:limits")


class _ContainerFieldSet(PartialStruct):
    resources: _ResourceFieldSet = field(default_factory=_ResourceFieldSet, name="f:resources")


class _SpecFieldSet(PartialStruct):
    priority_class_name: PartialStruct | None = field(default=None, name="f:priorityClassName")
    priority: PartialStruct | None = field(default=None, name="f:priority")
    preemption_policy: PartialStruct | None = field(default=None, name="f:preemptionPolicy")
    node_name: PartialStruct | None = field(default=None, name="f:nodeName")
    spread_constraints: dict[str, PartialStruct] = field(default={}, name="f:topologySpreadConstraints")
    containers: dict[str, _ContainerFieldSet] = field(default={}, name="f:containers")
    init_containers: dict[str, _ContainerFieldSet] = field(default={}, name="f:initContainers")


class _PodFieldSet(PartialStruct):
    spec: _SpecFieldSet = field(default_factory=_SpecFieldSet, name="f:spec")


class _ManagedFieldsEntry(PartialStruct):
    fields: _PodFieldSet = field(default_factory=_PodFieldSet, name="fieldsV1")


_decode_entries = msgspec.json.Decoder(list[_ManagedFieldsEntry]).decode


def _format_container_key(name: str) -> str:
    return f'k:{{"name":{json.dumps(name)}}}'


def _format_constraint_key(constraint: Manifest) -> str:
    key, action = (json.dumps(constraint.get(name)) for name in ("topologyKey", "whenUnsatisfiable"))
    return f'k:{{"topologyKey":{key},"whenUnsatisfiable":{action}}}'


class ManagedFields:
    """The decoded managedFields of a pod. A `has_<field>` method returns True if the client set that field."""

    def __init__(self, pod: Pod) -> None:
        try:
            self._field_sets = [entry.fields for entry in _decode_entries(pod.metadata.managed_fields)]
        except msgspec.ValidationError:  # A client may send its own entries, with any structure.
            self._field_sets = []

    def has_entries(self) -> bool:
        """Return False if the pod has no managedFields, in which case field ownership is unknown."""
        return bool(self._field_sets)

    def has_priority_class_name(self) -> bool:
        return any(entry.spec.priority_class_name for entry in self._field_sets)

    def has_priority_fields(self) -> bool:
        """Return True if the client set `priority` or `preemptionPolicy`."""
        return any(entry.spec.priority or entry.spec.preemption_policy for entry in self._field_sets)

    def has_spread_constraints(self) -> bool:
        return any(entry.spec.spread_constraints for entry in self._field_sets)

    def has_spread_constraint(self, constraint: Manifest) -> bool:
        """Return True if the client sent a constraint with the same `topologyKey` and `whenUnsatisfiable`."""
        key = _format_constraint_key(constraint)
        return any(key in entry.spec.spread_constraints for entry in self._field_sets)

    def has_node_name(self) -> bool:
        return any(entry.spec.node_name for entry in self._field_sets)

    def has_container(self, name: str) -> bool:
        return bool(self._find_container_field_sets(name))

    def has_resource(self, container_name: str, resource_field: str, resource: str) -> bool:
        return any(
            f"f:{resource}" in getattr(container_fields.resources, resource_field)
            for container_fields in self._find_container_field_sets(container_name)
        )

    def _find_container_field_sets(self, name: str) -> list[_ContainerFieldSet]:
        key = _format_container_key(name)
        return [
            containers[key]
            for entry in self._field_sets
            for containers in (entry.spec.containers, entry.spec.init_containers)
            if key in containers
        ]


def build_managed_fields(pod: Pod) -> Raw:
    """Build the managedFields that the API server would compute if a client sent `pod`."""

    def build_field_set(keys: dict[str, str]) -> dict[str, PartialStruct]:
        return {f"f:{key}": PartialStruct() for key in keys}

    def build_container_field_sets(containers: tuple[Container, ...]) -> dict[str, _ContainerFieldSet]:
        return {
            _format_container_key(container.name): _ContainerFieldSet(
                _ResourceFieldSet(
                    build_field_set(container.resources.requests), build_field_set(container.resources.limits)
                )
            )
            for container in containers
        }

    spec = pod.spec
    fields = _PodFieldSet(
        _SpecFieldSet(
            priority_class_name=PartialStruct() if spec.priority_class_name else None,
            priority=None if spec.priority is None else PartialStruct(),
            preemption_policy=None if spec.preemption_policy is None else PartialStruct(),
            spread_constraints={
                _format_constraint_key(constraint): PartialStruct() for constraint in spec.topology_spread_constraints
            },
            containers=build_container_field_sets(spec.containers),
            init_containers=build_container_field_sets(spec.init_containers),
        ),
    )
    return Raw(msgspec.json.encode([_ManagedFieldsEntry(fields)]))


# The minimal managedFields in which the client owns `priorityClassName`.
CLASS_NAME_MANAGED_FIELDS = Raw(
    msgspec.json.encode([_ManagedFieldsEntry(_PodFieldSet(_SpecFieldSet(priority_class_name=PartialStruct())))])
)
