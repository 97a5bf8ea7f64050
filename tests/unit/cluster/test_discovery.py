"""Discovery of the API server's effective version and optional features."""

import asyncio
import json

import pytest

from webhook.admission.snapshot import Snapshot
from webhook.cluster.client import ApiError, ForbiddenError
from webhook.cluster.queries import discover_server_capabilities

DRA_VERSION = "resource.k8s.io/v1"


class DiscoveryClient:
    def __init__(self, version_info, api_versions, device_classes):
        groups = [{"name": name.partition("/")[0], "versions": [{"groupVersion": name}]} for name in api_versions]
        self._responses = {
            "/version": version_info,
            "/apis": {"groups": groups},
            f"/apis/{DRA_VERSION}/deviceclasses": device_classes,
        }

    async def request(self, _method, path, _query=None):
        if isinstance(response := self._responses[path], ApiError):
            raise response
        return json.dumps(response).encode()


def discover_snapshot(version_info, *api_versions, device_classes=None, **fields):
    snapshot = Snapshot(**fields)
    asyncio.run(discover_server_capabilities(DiscoveryClient(version_info, api_versions, device_classes), snapshot))
    return snapshot


@pytest.mark.parametrize(
    ("version_info", "expected"),
    [({"minor": "30"}, 30), ({"minor": "34+"}, 34), ({"minor": "37", "emulationMinor": "36"}, 36), ({}, 37)],
)
def test_discovery_records_effective_version(version_info, expected):
    assert discover_snapshot(version_info).minor_version == expected


@pytest.mark.parametrize(
    ("minor", "api_version", "expected"),
    [("35", "v1alpha1", True), ("37", "v1beta1", True), ("37", "v1", False), ("38", "v1", None)],
)
def test_discovery_detects_pod_groups(minor, api_version, expected):
    assert discover_snapshot({"minor": minor}, f"scheduling.k8s.io/{api_version}").serves_pod_groups is expected


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ({"items": []}, set()),
        (
            {"items": [{"metadata": {"name": "gpu"}, "spec": {"extendedResourceName": "example.com/gpu"}}]},
            {"example.com/gpu", "deviceclass.resource.kubernetes.io/gpu"},
        ),
        (ForbiddenError(403, "forbidden"), None),
        (ApiError(503, "unavailable"), {"example.com/known"}),
    ],
)
def test_discovery_records_device_class_resources(response, expected):
    snapshot = discover_snapshot(
        {"minor": "36"}, DRA_VERSION, device_classes=response, device_class_resources={"example.com/known"}
    )
    assert snapshot.device_class_resources == expected
