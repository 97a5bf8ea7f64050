"""The defaults that the API server applies to a pod before admission, for the fields that the rules read."""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec.structs import replace

from webhook.api import managed_fields
from webhook.api.decoding import ManifestError, convert_manifest
from webhook.api.features import LATE_POD_LEVEL_DEFAULTING, OLDEST_MINOR_VERSION
from webhook.api.json_pointer import escape_pointer_token
from webhook.api.meta import Manifest
from webhook.api.pod import Pod, PodSpec, ResourceRequirements
from webhook.api.quantity import QuantityError, canonicalize_quantity, describe_quantity, parse_millis
from webhook.api.resources import (
    RESOURCE_FIELDS,
    can_overcommit,
    compute_container_totals,
    is_hugepages,
    is_pod_level_resource,
)


def apply_api_defaults(manifest: Manifest, minor_version: int = OLDEST_MINOR_VERSION) -> Pod:
    """Apply the API defaults to the pod `manifest` in place, and return the pod as admission receives it.

    `minor_version` is the Kubernetes minor version. Raise ManifestError if a field is invalid.
    """
    spec = manifest["spec"]
    manifest["metadata"].pop("managedFields", None)
    for path, container in _iter_containers(spec):
        resources = container.setdefault("resources", {})
        _canonicalize_fields(resources, f"{path}/resources", *RESOURCE_FIELDS)
        if isinstance(resources, dict) and isinstance(resources.get("limits"), dict):
            requests = resources.setdefault("requests", {})
            if isinstance(requests, dict):
                resources["requests"] = resources["limits"] | requests
    _canonicalize_fields(spec.get("resources"), "/spec/resources", *RESOURCE_FIELDS)
    _canonicalize_fields(spec, "/spec", "overhead")
    for index, volume in enumerate(spec["volumes"] if isinstance(spec.get("volumes"), list) else ()):
        match volume:
            case {"emptyDir": {"sizeLimit": str() | int() | float() as size} as empty_dir}:
                empty_dir["sizeLimit"] = _canonicalize_value(size, f"/spec/volumes/{index}/emptyDir/sizeLimit")
    if not LATE_POD_LEVEL_DEFAULTING.is_enabled(minor_version):
        apply_pod_level_defaults(manifest, minor_version)
    pod = convert_manifest(manifest, Pod)
    pod.metadata.managed_fields = managed_fields.build_managed_fields(pod)
    return pod


def collect_resource_values(manifest: Manifest) -> dict[str, Any]:
    """Return every request and limit in the pod `manifest`, by JSON pointer."""
    return {
        f"{path}/resources/{resource_field}/{escape_pointer_token(resource)}": quantity
        for path, parent in (("/spec", manifest["spec"]), *_iter_containers(manifest["spec"]))
        if isinstance(resources := parent.get("resources"), dict)
        for resource_field in RESOURCE_FIELDS
        if isinstance(resources.get(resource_field), dict)
        for resource, quantity in resources[resource_field].items()
    }


def _iter_containers(spec: Manifest) -> Iterator[tuple[str, Manifest]]:
    """Yield (pointer, container) pairs. Values of the wrong type are skipped; `convert_manifest` reports them."""
    for list_key in ("containers", "initContainers"):
        if isinstance(spec.get(list_key), list):
            for index, container in enumerate(spec[list_key]):
                if isinstance(container, dict):
                    yield f"/spec/{list_key}/{index}", container


def _canonicalize_fields(parent: Any, path: str, *keys: str) -> None:
    for key in keys:
        quantities = parent.get(key) if isinstance(parent, dict) else None
        if not isinstance(quantities, dict):
            continue
        for resource, raw_quantity in quantities.items():
            quantities[resource] = _canonicalize_value(raw_quantity, f"{path}/{key}/{escape_pointer_token(resource)}")


def _canonicalize_value(raw_quantity: Any, path: str) -> str:
    try:
        return canonicalize_quantity(raw_quantity if isinstance(raw_quantity, int | float) else str(raw_quantity))
    except QuantityError as error:
        raise ManifestError(path, str(error)) from None


def apply_pod_level_defaults(manifest: Manifest, minor_version: int) -> None:
    """Apply `with_pod_level_defaults` to the pod `manifest` in place."""
    if manifest["spec"].get("resources"):
        defaulted_spec = with_pod_level_defaults(convert_manifest(manifest, Pod).spec, minor_version)
        manifest["spec"]["resources"] |= msgspec.to_builtins(defaulted_spec.resources)


def with_pod_level_defaults(spec: PodSpec, minor_version: int) -> PodSpec:
    """Return `spec` with the defaults that Kubernetes 1.`minor_version` sets in `spec.resources`."""
    if spec.resources is None or not (spec.resources.requests or spec.resources.limits):
        return spec
    resources = ResourceRequirements(dict(spec.resources.requests), dict(spec.resources.limits))
    is_defaulted_late = LATE_POD_LEVEL_DEFAULTING.is_enabled(minor_version)
    container_limits = compute_container_totals(spec, "limits")
    for resource, amount in container_limits.items():
        if is_hugepages(resource) and resource not in resources.requests:
            resources.limits.setdefault(resource, describe_quantity(resource, amount))
    if resources.limits or is_defaulted_late:
        for resource, amount in compute_container_totals(spec, "requests").items():
            if is_pod_level_resource(resource) and can_overcommit(resource):
                resources.requests.setdefault(resource, describe_quantity(resource, amount))
    for resource, limit in resources.limits.items():
        if is_pod_level_resource(resource):
            resources.requests.setdefault(resource, limit)
    for resource, request in resources.requests.items() if is_defaulted_late else ():
        if is_pod_level_resource(resource) and all(
            resource in container.resources.limits for container in spec.list_all_containers()
        ):
            resources.limits.setdefault(
                resource, describe_quantity(resource, max(parse_millis(request), container_limits.get(resource, 0)))
            )
    return replace(spec, resources=resources)
