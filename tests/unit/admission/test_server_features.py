"""Admission follows the API server's version and features. The reviews have the shapes of Kubernetes 1.35 to 1.37."""

import pytest

from tests.support.admission import NAMESPACE, add_managed_fields, build_snapshot, run_admission
from tests.support.pod_level import build_version_dependent_case
from webhook.sandbox import builders
from webhook.sandbox.builders import build_container

GPU = "example.com/gpu"
STAND_IN = {"standIn": True}


def build_pod(*containers, **spec):
    return add_managed_fields(builders.build_pod("pod", NAMESPACE, *containers, **spec))


@pytest.mark.parametrize(("minor_version", "is_allowed"), [(36, False), (37, True)])
def test_stand_in_validates_pod_level_resources_by_version(minor_version, is_allowed):
    limit_range, pod = build_version_dependent_case(NAMESPACE)
    snapshot = build_snapshot(limit_range, minor_version=minor_version)
    assert run_admission(add_managed_fields(pod), snapshot, STAND_IN, "validate").decision.allowed == is_allowed


@pytest.mark.parametrize("gang_field", [{"schedulingGroup": {"podGroupName": "a"}}, {"workloadRef": {"name": "a"}}])
@pytest.mark.parametrize(("serves_pod_groups", "expected"), [(False, "standard"), (True, None), (None, None)])
def test_gang_pod_gets_default_class_only_when_server_drops_its_group(gang_field, serves_pod_groups, expected):
    snapshot = build_snapshot(builders.build_priority_class("standard", 1), serves_pod_groups=serves_pod_groups)
    result = run_admission(build_pod(**gang_field), snapshot, {"priority": {"default": "standard"}})
    assert result.spec.get("priorityClassName") == expected
    assert result.spec.items() >= gang_field.items()


@pytest.mark.parametrize(
    ("minor_version", "device_class_resources", "is_served"),
    [(36, {GPU}, True), (34, {GPU}, True), (36, set(), False), (36, None, True), (35, None, False)],
)
def test_extended_resource_needs_no_allocatable_when_device_class_may_serve_it(
    minor_version, device_class_resources, is_served
):
    snapshot = build_snapshot(
        builders.build_node("n1"), minor_version=minor_version, device_class_resources=device_class_resources
    )
    container = build_container(limits={GPU: "1"}, ports=[{"containerPort": 80, "hostPort": 80, "protocol": "TCP"}])
    result = run_admission(build_pod(container), snapshot, {"hosts": {"ips": {"n1": ["192.0.2.1"]}}})
    host_ip = result.spec["containers"][0]["ports"][0].get("hostIP")
    assert (result.ids, host_ip) == (([], "192.0.2.1") if is_served else (["resources/fits-no-node"], None))


@pytest.mark.parametrize(("minor_version", "is_defaulted"), [(33, False), (34, True), (36, True), (37, False)])
def test_empty_pod_level_resources_keep_pod_best_effort_up_to_1_36(minor_version, is_defaulted):
    """Defaults are not applied if they would bring the pod into the scope of a quota."""
    quota = builders.build_manifest(
        "ResourceQuota", "quota", NAMESPACE, spec={"hard": {"pods": "9"}, "scopes": ["NotBestEffort"]}
    )
    config = {"limits": {"defaults": {"requests": {"cpu": "50m"}}}}
    result = run_admission(build_pod(resources={}), build_snapshot(quota, minor_version=minor_version), config)
    assert ("cpu" in result.get_resources().get("requests", {})) == is_defaulted


@pytest.mark.parametrize(
    ("config", "sent_fields", "expected_fields"),
    [
        (STAND_IN, {}, {"priority": 0, "preemptionPolicy": "Never"}),
        (STAND_IN, {"priority": 7}, {"priority": 7, "preemptionPolicy": "Never"}),
        ({}, {}, {}),
    ],
)
def test_stand_in_restores_priority_fields_that_update_omits(config, sent_fields, expected_fields):
    stored_pod = build_pod(priority=0, preemptionPolicy="Never")
    result = run_admission(build_pod(**sent_fields), (), config, operation="UPDATE", oldObject=stored_pod)
    assert result.spec == build_pod(**expected_fields)["spec"]


@pytest.mark.parametrize("deletion_timestamp", [None, "2030-01-01T00:00:00Z"])
def test_stand_in_allows_resize_above_maximum_only_when_pod_is_terminating(deletion_timestamp):
    stored_pod = build_pod(build_container(limits={"cpu": "1"}))
    stored_pod["metadata"]["deletionTimestamp"] = deletion_timestamp
    state = [builders.build_limit_range("team", NAMESPACE, max={"cpu": "1"})]
    request = {"operation": "UPDATE", "subResource": "resize", "oldObject": stored_pod}
    result = run_admission(build_pod(build_container(limits={"cpu": "2"})), state, STAND_IN, "validate", **request)
    assert result.decision.allowed == bool(deletion_timestamp)
