"""Decodes the objects that set a workload's replica count, and the budgets that limit its evictions."""

import re
from typing import Any, NamedTuple

from msgspec import field

from webhook.api.decoding import ManifestError, convert_manifest, strip_nulls
from webhook.api.meta import Labels, ObjectMeta, ObjectRef, PartialStruct
from webhook.api.pod_templates import get_group_kind
from webhook.documents.parser import Document
from webhook.documents.schema import find_selector_errors


class Autoscaler(NamedTuple):
    """A HorizontalPodAutoscaler or a KEDA ScaledObject."""

    ref: ObjectRef
    target: ObjectRef
    min_replicas: int
    max_replicas: int


class DisruptionBudget(NamedTuple):
    ref: ObjectRef
    # None selects no pod, and an empty selector selects every pod in the namespace.
    selector: dict[str, Any] | None
    min_available: int | str | None
    max_unavailable: int | str | None


class _TargetRef(PartialStruct):
    name: str = ""
    # KEDA's default. A HorizontalPodAutoscaler must set it.
    kind: str = "Deployment"


class _AutoscalerSpec(PartialStruct):
    scale_target_ref: _TargetRef = field(default_factory=_TargetRef)
    min_replicas: int = 1
    max_replicas: int = 0
    # KEDA's names and defaults.
    min_replica_count: int = 0
    max_replica_count: int = 100


class _AutoscalerObject(PartialStruct):
    metadata: ObjectMeta = field(default_factory=ObjectMeta)
    spec: _AutoscalerSpec = field(default_factory=_AutoscalerSpec)


class _SelectorRequirement(PartialStruct):
    key: str
    operator: str
    values: list[str] = []


class _BudgetSelector(PartialStruct, forbid_unknown_fields=True):
    match_labels: Labels = {}
    match_expressions: list[_SelectorRequirement] = []


class _BudgetSpec(PartialStruct):
    selector: _BudgetSelector | None = None
    min_available: int | str | None = None
    max_unavailable: int | str | None = None


class _BudgetObject(PartialStruct):
    metadata: ObjectMeta = field(default_factory=ObjectMeta)
    spec: _BudgetSpec = field(default_factory=_BudgetSpec)


def decode_scaling_object(document: Document, namespace: str) -> Autoscaler | DisruptionBudget | None:
    """Decode the manifest `document`, or return None for another kind. Raise DocumentError if it is invalid.

    `namespace` is the default for an object that sets none.
    """
    try:
        match get_group_kind(document.value):
            case ("autoscaling", "HorizontalPodAutoscaler") | ("keda.sh", "ScaledObject"):
                return _decode_autoscaler(document, namespace)
            case ("policy", "PodDisruptionBudget"):
                return _decode_budget(document, namespace)
    except ManifestError as error:
        raise document.build_error(error.path, f"{document.value['kind']}: {error}") from None
    return None


def _decode_autoscaler(document: Document, namespace: str) -> Autoscaler:
    autoscaler = convert_manifest(strip_nulls(document.value), _AutoscalerObject)
    spec = autoscaler.spec
    ref = ObjectRef(document.value["kind"], autoscaler.metadata.namespace or namespace, autoscaler.metadata.name)
    target = ObjectRef(spec.scale_target_ref.kind, ref.namespace, spec.scale_target_ref.name)
    if ref.kind == "ScaledObject":
        return Autoscaler(ref, target, spec.min_replica_count, spec.max_replica_count)
    return Autoscaler(ref, target, spec.min_replicas, max(spec.min_replicas, spec.max_replicas))


def _decode_budget(document: Document, namespace: str) -> DisruptionBudget:
    manifest = strip_nulls(document.value)
    budget = convert_manifest(manifest, _BudgetObject)
    selector = manifest.get("spec", {}).get("selector")
    for error in find_selector_errors(selector, "/spec/selector"):
        raise document.build_error(error.pointer, f"{manifest['kind']}: {error.message}")
    spec = budget.spec
    for key, value in (("minAvailable", spec.min_available), ("maxUnavailable", spec.max_unavailable)):
        if isinstance(value, str) and not re.fullmatch("0*(100|[0-9]{1,2})%", value):
            raise ManifestError(f"/spec/{key}", "must be a whole number without quotes, or a percentage up to 100%")
    if spec.min_available is not None and spec.max_unavailable is not None:
        raise ManifestError("/spec/maxUnavailable", "cannot be set together with minAvailable; remove one")
    ref = ObjectRef(manifest["kind"], budget.metadata.namespace or namespace, budget.metadata.name)
    return DisruptionBudget(ref, selector, spec.min_available, spec.max_unavailable)
