"""Loads cluster state from manifests."""

from collections.abc import Iterable
from functools import lru_cache

from webhook.admission.snapshot import STATE_KINDS, Snapshot, StateObject
from webhook.api.decoding import ManifestError, convert_manifest, strip_nulls
from webhook.api.json_pointer import escape_pointer_token
from webhook.api.kinds import API_RESOURCES
from webhook.api.limit_range import LimitRange, LimitRangeItem
from webhook.api.meta import Manifest
from webhook.api.pod_templates import TEMPLATE_PATHS, get_group_kind
from webhook.api.quantity import QuantityError, canonicalize_quantity
from webhook.documents.files import read_manifests
from webhook.documents.parser import Document, DocumentError
from webhook.documents.suggestions import find_closest_name
from webhook.formatting import quote_text

_VALIDATED_KINDS = tuple(
    kind for kind in ("Pod", *STATE_KINDS, *(kind for _, kind in TEMPLATE_PATHS)) if kind in API_RESOURCES
)
_LIMIT_RANGE_ITEM_TYPES = ("Container", "Pod", "PersistentVolumeClaim")
_LIMIT_RANGE_ITEM_KEYS = LimitRangeItem.__struct_encode_fields__


def validate_api_object(document: Document) -> Manifest:
    """Return the manifest of `document`.

    Raise DocumentError if it is not a Kubernetes object, or has a misspelled kind or the wrong apiVersion for a kind
    that Podwright reads.
    """
    manifest = document.value
    if isinstance(manifest, list):
        raise document.build_error(
            "", "is a list, not a Kubernetes object; separate objects with ---, or use `kind: List`"
        )
    if not isinstance(manifest, dict) or not manifest.get("kind"):
        raise document.build_error("", "is not a Kubernetes object: it has no kind")
    group, declared_kind = get_group_kind(manifest)
    if kind := _find_intended_kind(group, declared_kind):
        if declared_kind != kind:
            raise document.build_error("/kind", f"there is no kind {quote_text(declared_kind)}; write {kind}")
        if manifest.get("apiVersion") != (served_version := API_RESOURCES[kind].api_version):
            raise document.build_error(
                "/apiVersion", f"Kubernetes serves a {kind} only with `apiVersion: {served_version}`"
            )
    return manifest


def decode_state_object(document: Document, namespace: str = "default") -> StateObject | None:
    """Decode `document`, or return None if its kind is not in STATE_KINDS. Raise DocumentError if it is invalid.

    `namespace` is the default for a namespaced object that sets none.
    """
    group, kind = get_group_kind(validate_api_object(document))
    if kind not in STATE_KINDS or group != API_RESOURCES[kind].group:
        return None
    manifest = strip_nulls(document.value)
    try:
        if kind == LimitRange.__name__:
            _validate_limit_range(manifest)
        state_object = convert_manifest(manifest, STATE_KINDS[kind])
    except ManifestError as error:
        raise document.build_error(error.path, f"{kind}: {error}") from None
    if not state_object.metadata.name:
        raise document.build_error("/metadata", f"{kind}: metadata.name is missing")
    if API_RESOURCES[kind].namespaced:
        state_object.metadata.namespace = state_object.metadata.namespace or namespace
    return state_object


def load_state(paths: Iterable[str], namespace: str = "default") -> Snapshot:
    """Build a snapshot from `paths`. Raise the first DocumentError, as a partial snapshot would give wrong results."""
    snapshot = Snapshot()
    for document in read_manifests(paths):
        if isinstance(document, DocumentError):
            raise document
        if state_object := decode_state_object(document, namespace):
            snapshot.put_object(state_object)
    return snapshot


@lru_cache(maxsize=1024)
def _find_intended_kind(group: str, declared_kind: str) -> str | None:
    """Return the known kind that `declared_kind` equals or is a typo of, or None.

    Without this check, a misspelled kind would be skipped as a custom resource, and its pods would not be checked.
    """
    if not (closest_kind := find_closest_name(declared_kind, _VALIDATED_KINDS)) or declared_kind.endswith("List"):
        return None
    # The group of a custom resource contains a dot, and its kinds may have the same names as built-in kinds.
    has_wrong_group = "." not in group and declared_kind.lower() == closest_kind.lower()
    return closest_kind if has_wrong_group or group == API_RESOURCES[closest_kind].group else None


def _validate_limit_range(limit_range: Manifest) -> None:
    """Raise ManifestError for mistakes that the API server rejects, and that would otherwise decode as no limit."""
    match limit_range:
        case {"spec": {"limits": list(items)}}:
            seen_types: set[str] = set()
            for index, item in enumerate(items):
                if isinstance(item, dict):
                    _validate_limit_range_item(item, f"/spec/limits/{index}", seen_types)
        case {"spec": dict(spec)} if spec and "limits" not in spec:
            raise ManifestError(f"/spec/{escape_pointer_token(next(iter(spec)))}", "unknown key (valid here: limits)")
        case {"limits": _}:
            raise ManifestError("/limits", "belongs under spec")


def _validate_limit_range_item(item: Manifest, path: str, seen_types: set[str]) -> None:
    item_type = str(item.get("type"))
    if item_type not in _LIMIT_RANGE_ITEM_TYPES and "/" not in item_type:
        raise ManifestError(f"{path}/type", f"must be one of {', '.join(_LIMIT_RANGE_ITEM_TYPES)}")
    if item_type in seen_types:
        raise ManifestError(f"{path}/type", f"there is a {item_type} item already; merge the two")
    seen_types.add(item_type)
    for key, quantities in item.items():
        if key not in _LIMIT_RANGE_ITEM_KEYS:
            raise ManifestError(
                f"{path}/{escape_pointer_token(key)}", f"unknown key (valid here: {', '.join(_LIMIT_RANGE_ITEM_KEYS)})"
            )
        if quantities and item_type == "Pod" and key.startswith("default"):
            raise ManifestError(f"{path}/{key}", "a Pod item takes no defaults; move them to a Container item")
        for resource, raw_quantity in quantities.items() if isinstance(quantities, dict) else ():
            try:
                canonicalize_quantity(raw_quantity if isinstance(raw_quantity, int | float) else str(raw_quantity))
            except QuantityError as error:
                raise ManifestError(f"{path}/{key}/{escape_pointer_token(resource)}", str(error)) from None
