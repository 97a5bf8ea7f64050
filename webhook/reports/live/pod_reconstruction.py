"""Reconstructs, from a stored pod, the pod that its client submitted."""

import msgspec

from webhook.api.annotations import APPLIED_ANNOTATION, LIMIT_RANGER_ANNOTATION, RESERVATION_KEY
from webhook.api.binding_labels import strip_binding_labels
from webhook.api.decoding import strip_nulls
from webhook.api.managed_fields import ManagedFields
from webhook.api.meta import Manifest
from webhook.api.pod import Pod
from webhook.api.resources import RESOURCE_FIELDS
from webhook.placement.host_ports import has_assigned_host_ip
from webhook.reports.live.pod_diff import (
    REQUIRED_AFFINITY_KEY,
    get_applied_rules,
    iter_pod_affinity_terms,
    list_declared_expressions,
)

# Admission recomputes these fields and rejects stale values. Ephemeral containers cannot be set on create.
_DERIVED_SPEC_FIELDS = ("priority", "preemptionPolicy", "overhead", "ephemeralContainers")
_PREFERRED_AFFINITY_KEY = "preferredDuringSchedulingIgnoredDuringExecution"
_ADMISSION_ANNOTATIONS = (APPLIED_ANNOTATION, RESERVATION_KEY, LIMIT_RANGER_ANNOTATION)


def decode_stored_pod(pod: Manifest) -> Pod:
    """Convert `pod` to a struct. `Pod` holds managedFields as raw JSON, so that field is encoded first."""
    managed_fields = msgspec.Raw(msgspec.json.encode(pod["metadata"].get("managedFields", [])))
    return msgspec.convert(pod | {"metadata": pod["metadata"] | {"managedFields": managed_fields}}, Pod)


def reconstruct_submitted_pod(stored_pod: Manifest) -> Manifest:
    """Return a copy of `stored_pod` without the fields that admission or the scheduler set."""
    metadata, spec = stored_pod["metadata"], strip_nulls(stored_pod["spec"])
    for key in _DERIVED_SPEC_FIELDS:
        spec.pop(key, None)
    _unmerge_label_keys(spec)
    pod, applied_rules = decode_stored_pod(stored_pod), get_applied_rules(stored_pod)
    annotations = metadata.get("annotations", {})
    # A hostIP that the client declared is retained.
    if has_assigned_host_ip(annotations):
        _clear_host_assignment(spec)

    spec_field_sets = [entry.get("fieldsV1", {}).get("f:spec", {}) for entry in metadata.get("managedFields", ())]
    client_fields = {key for field_set in spec_field_sets for key in field_set}
    injected_fields = ["nodeName"]
    if client_fields:  # Without managedFields, all other fields must be treated as set by the client.
        injected_fields += ["priorityClassName", "topologySpreadConstraints"]
        injected_fields += ["tolerations", "affinity"] if "dedicated" in applied_rules else []
        injected_fields += ["affinity"] if "steer" in applied_rules else []
        managed_fields = ManagedFields(pod)
        _drop_defaulted_resources(spec, managed_fields)
        _drop_derived_pod_resources(spec, spec_field_sets)
        if "spread" in applied_rules and (constraints := spec.get("topologySpreadConstraints")):
            spec["topologySpreadConstraints"] = list(filter(managed_fields.has_spread_constraint, constraints))
        if "steer" in applied_rules:
            _drop_injected_preference(spec)
    for key in injected_fields:
        if f"f:{key}" not in client_fields:
            spec.pop(key, None)

    submitted_metadata = {
        "name": metadata["name"],
        "namespace": metadata["namespace"],
        "labels": dict(strip_binding_labels(pod)),
        "annotations": {key: text for key, text in annotations.items() if key not in _ADMISSION_ANNOTATIONS},
        # Setting blockOwnerDeletion can require permissions on the owner.
        "ownerReferences": [
            reference | {"blockOwnerDeletion": False} for reference in metadata.get("ownerReferences", ())
        ],
    }
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {key: value for key, value in submitted_metadata.items() if value},
        "spec": spec,
    }


def _list_containers(spec: Manifest) -> list[Manifest]:
    return [*spec["containers"], *spec.get("initContainers", ())]


def _unmerge_label_keys(spec: Manifest) -> None:
    """Undo the API server's merge of matchLabelKeys into selectors. It rejects a new pod with a key in both."""
    terms = [term for _, term in iter_pod_affinity_terms(spec.get("affinity", {}))]
    for term in (*terms, *spec.get("topologySpreadConstraints", ())):
        if "matchExpressions" in term.get("labelSelector", {}):
            term["labelSelector"]["matchExpressions"] = list_declared_expressions(term)


def _clear_host_assignment(spec: Manifest) -> None:
    """Remove the assigned host IP and the node pin, since the next pod gets its own."""
    for container in _list_containers(spec):
        for port in container.get("ports", ()):
            port.pop("hostIP", None)
    node_affinity = spec.get("affinity", {}).get("nodeAffinity", {})
    terms = node_affinity.pop(REQUIRED_AFFINITY_KEY, {}).get("nodeSelectorTerms", ())
    if unpinned_terms := [
        {"matchExpressions": term["matchExpressions"]} for term in terms if term.get("matchExpressions")
    ]:
        node_affinity[REQUIRED_AFFINITY_KEY] = {"nodeSelectorTerms": unpinned_terms}


def _drop_injected_preference(spec: Manifest) -> None:
    """Remove the last preferred node affinity term, which Podwright appended."""
    node_affinity = spec.get("affinity", {}).get("nodeAffinity", {})
    if declared_terms := node_affinity.pop(_PREFERRED_AFFINITY_KEY, [])[:-1]:
        node_affinity[_PREFERRED_AFFINITY_KEY] = declared_terms


def _drop_derived_pod_resources(spec: Manifest, spec_field_sets: list[Manifest]) -> None:
    """Remove the pod-level requests and limits that the API server derived after admission, as it does from 1.37."""
    resources = spec.get("resources", {})
    for resource_field in RESOURCE_FIELDS:
        client_keys = {
            key
            for field_set in spec_field_sets
            for key in field_set.get("f:resources", {}).get(f"f:{resource_field}", ())
        }
        quantities = resources.pop(resource_field, {})
        if declared := {resource: value for resource, value in quantities.items() if f"f:{resource}" in client_keys}:
            resources[resource_field] = declared


def _drop_defaulted_resources(spec: Manifest, managed_fields: ManagedFields) -> None:
    """Remove the requests and limits that the client did not set.

    An injected container is unchanged, because its injector would see it and not inject it again.
    """
    for container in _list_containers(spec):
        name, resources = container["name"], container.get("resources", {})
        for resource_field in RESOURCE_FIELDS if managed_fields.has_container(name) else ():
            quantities = resources.pop(resource_field, {})
            if declared := {
                resource: quantity
                for resource, quantity in quantities.items()
                if managed_fields.has_resource(name, resource_field, resource)
            }:
                resources[resource_field] = declared
