"""The labels that the API server copies from a node to a pod when it binds the pod, by default from Kubernetes 1.35."""

import msgspec

from webhook.api.meta import Labels, PartialStruct
from webhook.api.pod import Pod
from webhook.api.selectors import ZONE_LABEL

BINDING_LABELS = frozenset((ZONE_LABEL, "topology.kubernetes.io/region"))


class _MetadataFieldSet(PartialStruct):
    labels: dict[str, PartialStruct] = msgspec.field(default={}, name="f:labels")


class _LabelOwnership(PartialStruct):
    metadata: _MetadataFieldSet = msgspec.field(default_factory=_MetadataFieldSet, name="f:metadata")


class _LabelManager(PartialStruct):
    fields: _LabelOwnership = msgspec.field(default_factory=_LabelOwnership, name="fieldsV1")


_decode_entries = msgspec.json.Decoder(list[_LabelManager]).decode


def strip_binding_labels(pod: Pod) -> Labels:
    """Return the labels of `pod` without those that its binding added. One that a client set is retained."""
    labels = pod.metadata.labels
    if not pod.spec.node_name or BINDING_LABELS.isdisjoint(labels):
        return labels
    try:
        entries = _decode_entries(pod.metadata.managed_fields)
    except msgspec.ValidationError:  # A client may send its own entries, with any structure.
        entries = []
    return {
        key: value
        for key, value in labels.items()
        if key not in BINDING_LABELS or any(f"f:{key}" in entry.fields.metadata.labels for entry in entries)
    }
