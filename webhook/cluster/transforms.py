"""The schema and the transform of each kind, applied to the results of both watches and direct reads."""

import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import msgspec

from webhook.admission.snapshot import STATE_KINDS
from webhook.api.core import ConfigMap, Lease, Secret, WebhookConfiguration
from webhook.api.meta import ApiObject, ObjectMeta
from webhook.api.node import Node, NodeCondition
from webhook.api.pod import Pod
from webhook.api.store import ObjectKey
from webhook.api.volumes import PersistentVolume, PersistentVolumeClaim, StorageClass
from webhook.api.workload import WorkloadObject
from webhook.placement.records import build_pod_record, build_workload_record
from webhook.placement.workloads import WORKLOAD_KINDS

# The field selector for pods that still occupy node resources.
NON_TERMINAL_POD_SELECTOR = "status.phase!=Succeeded,status.phase!=Failed"

_SCHEMAS_BY_KIND: dict[str, type] = {
    **STATE_KINDS,
    **{
        schema.__name__: schema
        for schema in (ConfigMap, Lease, Secret, PersistentVolume, PersistentVolumeClaim, StorageClass)
    },
    **dict.fromkeys(("MutatingWebhookConfiguration", "ValidatingWebhookConfiguration"), WebhookConfiguration),
    **dict.fromkeys(WORKLOAD_KINDS, WorkloadObject),
    "Pod": Pod,
}


def _strip_unused_fields(api_object: ApiObject) -> ApiObject:
    """Intern repeated strings and drop unused fields, so that an object compares equal after a heartbeat.

    That saves 14 MB at 5,000 nodes and 10,000 namespaces.
    """
    metadata = api_object.metadata
    labels = {sys.intern(key): sys.intern(value) for key, value in metadata.labels.items()}
    api_object.metadata = ObjectMeta(sys.intern(metadata.name), sys.intern(metadata.namespace), labels)
    if isinstance(api_object, Node):
        api_object.metadata.uid = metadata.uid  # A placeholder may name its node as its owner.
        api_object.status.conditions = _READY_CONDITIONS if api_object.is_ready() else ()
    return api_object


_READY_CONDITIONS = (NodeCondition("Ready", "True"),)
_TRANSFORMS_BY_KIND: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("Node", "Namespace", "LimitRange"), _strip_unused_fields),
    "Pod": build_pod_record,
    **{kind: partial(build_workload_record, kind) for kind in WORKLOAD_KINDS},
}


def decode_and_transform(kind: str, item: msgspec.Raw | bytes) -> tuple[ObjectKey, Any]:
    """Return the object's key and the value to cache: a partial struct, a record, or None to cache nothing."""
    decoded = _get_decoder(kind)(item)
    transformed = _TRANSFORMS_BY_KIND[kind](decoded) if kind in _TRANSFORMS_BY_KIND else decoded
    return (sys.intern(decoded.metadata.namespace), decoded.metadata.name), transformed


@cache
def _get_decoder(kind: str) -> Callable[[msgspec.Raw | bytes], Any]:
    return msgspec.json.Decoder(_SCHEMAS_BY_KIND.get(kind, ApiObject)).decode
