"""Pod-level resources by Kubernetes version. The 1.37 behaviour is derived from its source code, not from a run."""

import pytest

from tests.support.admission import NAMESPACE, build_resolver, build_snapshot, run_admission
from webhook.admission.prediction import predict_admission
from webhook.sandbox import builders
from webhook.sandbox.builders import build_container

RATIO_RANGE = builders.build_limit_range(
    "team", NAMESPACE, {"type": "Pod", "maxLimitRequestRatio": {"memory": "2"}}, defaultRequest={"memory": "128Mi"}
)


def build_pod(resources, *containers, **spec):
    return builders.build_pod("pod", NAMESPACE, *containers, resources=resources, **spec)


def predict_for_version(manifest, version, *state):
    return predict_admission(manifest, build_snapshot(*state, minor_version=version), build_resolver())


def build_cpu_resources(request=None, limit=None):
    return {
        resource_field: {"cpu": quantity}
        for resource_field, quantity in (("requests", request), ("limits", limit))
        if quantity
    }


@pytest.mark.parametrize(
    ("declared", "containers", "before", "since"),
    [
        (
            build_cpu_resources(limit="2"),
            [build_cpu_resources()],
            build_cpu_resources("2", "2"),
            build_cpu_resources("2", "2"),
        ),
        (
            build_cpu_resources(limit="2"),
            [build_cpu_resources("1")],
            build_cpu_resources("1", "2"),
            build_cpu_resources("1", "2"),
        ),
        (
            build_cpu_resources("2"),
            [build_cpu_resources("1", "2"), build_cpu_resources("1", "1")],
            build_cpu_resources("2"),
            build_cpu_resources("2", "3"),
        ),
        (
            build_cpu_resources("4"),
            [build_cpu_resources("1", "2")],
            build_cpu_resources("4"),
            build_cpu_resources("4", "4"),
        ),
        (
            build_cpu_resources("2"),
            [build_cpu_resources("1", "2"), build_cpu_resources("1")],
            build_cpu_resources("2"),
            build_cpu_resources("2"),
        ),
        (
            {"requests": {"memory": "1Gi"}},
            [build_cpu_resources("1")],
            {"requests": {"memory": "1Gi"}},
            {"requests": {"memory": "1Gi", "cpu": "1"}},
        ),
    ],
)
def test_pod_level_defaults_depend_on_version(declared, containers, before, since):
    manifest = build_pod(
        declared, *(build_container(f"c{index}", **resources) for index, resources in enumerate(containers))
    )
    stored = [predict_for_version(manifest, version).pod["spec"]["resources"] for version in (0, 36, 37)]
    assert stored == [before, before, since]


def test_pod_level_request_includes_container_defaults_since_1_37():
    manifest = build_pod({"limits": {"memory": "1Gi"}})
    before, since = (predict_for_version(manifest, version, RATIO_RANGE).decision for version in (36, 37))
    assert (before.allowed, since.allowed) == (True, False)
    assert [finding.id for finding in since.findings] == ["limits/above-ratio"]
    assert "128Mi" in since.findings[0].message


@pytest.mark.parametrize("version", [0, 37])
def test_missing_pod_level_request_causes_no_warning_or_patch(version):
    min_range = builders.build_limit_range("team", NAMESPACE, {"type": "Pod", "min": {"memory": "64Mi"}})
    result = run_admission(build_pod({"limits": {"memory": "1Gi"}}), build_snapshot(min_range, minor_version=version))
    assert (result.ids, result.spec["resources"]) == ([], {"limits": {"memory": "1Gi"}})


def test_derived_pod_level_limit_is_validated_and_reported():
    max_range = builders.build_limit_range("team", NAMESPACE, {"type": "Pod", "max": {"cpu": "3"}})
    pod = build_pod(build_cpu_resources("2500m"), build_container(**build_cpu_resources("1", "1")))
    assert run_admission(pod, build_snapshot(max_range, minor_version=37)).ids == []
    pod = build_pod(build_cpu_resources("4"), build_container(**build_cpu_resources("1", "1")))
    [message] = run_admission(pod, build_snapshot(max_range, minor_version=37)).messages
    assert message.startswith("pod: total cpu limit 4 is above the maximum 3")
