import json

import pytest

from webhook.reports.live.oversized_quantities import find_oversized_quantity
from webhook.reports.live.reader import SKIPPED_OBJECT
from webhook.reports.model import ReportFinding
from webhook.reports.topology.report import is_report_incomplete
from webhook.sandbox.builders import (
    build_container,
    build_limit_range,
    build_manifest,
    build_node,
    build_pod,
    build_workload,
)


def build_manifests_by_path(quantity):
    container, volume = build_container(limits={"cpu": quantity}), {"name": "a", "emptyDir": {"sizeLimit": quantity}}
    return {
        "spec.containers[0].resources.limits": build_pod("a", "a", container),
        "spec.initContainers[0].resources.limits": build_pod("a", "a", initContainers=[container]),
        "spec.resources.requests": build_pod("a", "a", resources={"requests": {"cpu": quantity}}),
        "spec.volumes[0].emptyDir.sizeLimit": build_pod("a", "a", volumes=[volume]),
        "spec.jobTemplate.spec.template.spec.overhead": build_workload("CronJob", "a", "a", overhead={"cpu": quantity}),
        "spec.limits[0].max": build_limit_range("a", "a", max={"cpu": quantity}),
        "spec.hard": build_manifest("ResourceQuota", "a", "a", spec={"hard": {"pods": quantity}}),
        "status.allocatable": build_node("a", cpu=quantity),
    }


@pytest.mark.parametrize("digit_count", [128, 129])
def test_oversized_quantity_is_found_in_every_kind(digit_count):
    for path, manifest in build_manifests_by_path("1" * digit_count).items():
        assert find_oversized_quantity(json.dumps(manifest).encode()) == (path if digit_count > 128 else None)


def test_report_is_incomplete_when_object_is_skipped():
    assert is_report_incomplete([ReportFinding(SKIPPED_OBJECT, "warning", "a pod is left out of the report")])
