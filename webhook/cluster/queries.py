"""Direct reads from the API server, for objects that no informer has cached."""

import contextlib
from collections.abc import Iterable
from typing import Any

import msgspec

from webhook.admission.snapshot import KARPENTER_GROUP, Snapshot
from webhook.api.features import NEWEST_MINOR_VERSION, parse_effective_minor_version
from webhook.api.kinds import build_api_path
from webhook.api.meta import ObjectRef
from webhook.api.pod import NodeSelectorTerm
from webhook.cluster.client import ApiClient, ApiError, ForbiddenError, NotFoundError
from webhook.cluster.informer import ListOptions
from webhook.cluster.transforms import NON_TERMINAL_POD_SELECTOR, decode_and_transform
from webhook.placement.records import PodRecord

_DRA_API_VERSION = "resource.k8s.io/v1"
# Each DeviceClass provides the extended resource with this prefix and its name.
_IMPLICIT_DRA_RESOURCE_PREFIX = "deviceclass.resource.kubernetes.io/"


async def fetch_by_ref(client: ApiClient, ref: ObjectRef) -> Any:
    """Return the object, transformed as an informer would cache it, or None if it does not exist.

    Return a list if `ref.name` is empty, and always for pods, where `ref.name` is a label selector.
    """
    if ref.kind == "Pod":
        # With resourceVersion 0, the API server reads its watch cache instead of scanning the namespace in etcd.
        query = {**ListOptions(label_selector=ref.name).to_query(ref.kind), "resourceVersion": "0"}
        return _decode_items(ref.kind, await client.list_items(ref.kind, ref.namespace, query))
    if not ref.name:
        return _decode_items(ref.kind, await client.list_items(ref.kind, ref.namespace))
    try:
        return decode_and_transform(ref.kind, await client.request("GET", build_api_path(*ref)))[1]
    except NotFoundError:
        return None


async def list_pods_on_node(client: ApiClient, node_name: str) -> list[PodRecord]:
    field_selector = f"{NON_TERMINAL_POD_SELECTOR},spec.nodeName={node_name}"
    return _decode_items("Pod", await client.list_items("Pod", query={"fieldSelector": field_selector}))


async def fetch_volume_node_terms(
    client: ApiClient, namespace: str, claim_names: Iterable[str]
) -> dict[str, list[NodeSelectorTerm] | None]:
    """Return the node affinity of the volume of each bound claim, by claim name. None means any node."""
    terms_by_claim = {}
    for name in claim_names:
        claim = await fetch_by_ref(client, ObjectRef("PersistentVolumeClaim", namespace, name))
        if claim and claim.spec.volume_name:
            volume = await fetch_by_ref(client, ObjectRef("PersistentVolume", "", claim.spec.volume_name))
            terms_by_claim[name] = volume.get_node_selector_terms() if volume else None
    return terms_by_claim


async def discover_server_capabilities(client: ApiClient, snapshot: Snapshot) -> None:
    """Record in `snapshot` the API server's effective version and its optional APIs. This needs no RBAC rule."""
    groups = msgspec.json.decode(await client.request("GET", "/apis")).get("groups", ())
    api_versions = {version["groupVersion"] for group in groups for version in group.get("versions", ())}
    snapshot.serves_karpenter_api = any(group["name"] == KARPENTER_GROUP for group in groups)
    snapshot.minor_version = parse_effective_minor_version(msgspec.json.decode(await client.request("GET", "/version")))
    # The alpha and beta versions of this group are served only with the gate GenericWorkload. In a later Kubernetes
    # version, PodGroups may be part of v1.
    if any(
        api_version.startswith(("scheduling.k8s.io/v1alpha", "scheduling.k8s.io/v1beta"))
        for api_version in api_versions
    ):
        snapshot.serves_pod_groups = True
    else:
        snapshot.serves_pod_groups = None if snapshot.minor_version > NEWEST_MINOR_VERSION else False
    if _DRA_API_VERSION in api_versions:
        with contextlib.suppress(ApiError):  # A transient error leaves the last result.
            snapshot.device_class_resources = await _fetch_device_class_resources(client)


async def _fetch_device_class_resources(client: ApiClient) -> frozenset[str] | None:
    """Return the extended resources that DeviceClasses provide, or None if listing them is forbidden."""
    try:
        response_body = await client.request("GET", f"/apis/{_DRA_API_VERSION}/deviceclasses", {"resourceVersion": "0"})
    except ForbiddenError:
        return None
    return frozenset(
        resource
        for item in msgspec.json.decode(response_body).get("items") or ()
        for resource in (
            _IMPLICIT_DRA_RESOURCE_PREFIX + item["metadata"]["name"],
            item["spec"].get("extendedResourceName"),
        )
        if resource
    )


def _decode_items(kind: str, items: list[msgspec.Raw]) -> list[Any]:
    objects = []
    for item in items:
        with contextlib.suppress(msgspec.ValidationError):  # The informer has logged the error.
            objects.append(decode_and_transform(kind, item)[1])
    return objects
