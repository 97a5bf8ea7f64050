"""The limits rule: LimitRange defaults, their repair, and validation."""

import pytest

from tests.support.admission import NAMESPACE, add_managed_fields, build_snapshot, run_admission
from webhook.sandbox import builders
from webhook.sandbox.builders import build_container

MUTATE, VALIDATE = "mutate", "validate"


def build_pod(*containers, **spec):
    return add_managed_fields(builders.build_pod("pod", NAMESPACE, *containers, **spec))


def build_limit_range(*items, name="team", **container_limits):
    return builders.build_limit_range(name, NAMESPACE, *items, **container_limits)


def get_cpu_values(result, index=0, group="containers"):
    return tuple(
        result.get_resources(index, group).get(resource_field, {}).get("cpu")
        for resource_field in ("requests", "limits")
    )


def add_plugin_defaults(pod, **defaults):
    """Set CPU values as LimitRanger does, without attributing them to the client in managedFields."""
    for resource_field, amount in defaults.items():
        pod["spec"]["containers"][0]["resources"].setdefault(resource_field, {})["cpu"] = amount
    return pod


DEFAULT_RANGE = build_limit_range(default={"cpu": "500m"}, defaultRequest={"cpu": "200m"}, max={"cpu": "1"})


@pytest.mark.parametrize(
    ("pod", "expected"),
    [
        pytest.param(build_pod(), ("200m", "500m"), id="both are defaulted"),
        pytest.param(
            build_pod(build_container(requests={"cpu": "300m"})), ("300m", "500m"), id="explicit request is retained"
        ),
        pytest.param(
            build_pod(build_container(limits={"cpu": "900m"})), ("900m", "900m"), id="explicit limit is retained"
        ),
        pytest.param(
            build_pod(build_container(requests={"cpu": "700m"})), ("700m", "700m"), id="webhook default is raised"
        ),
        pytest.param(
            add_plugin_defaults(build_pod(build_container(requests={"cpu": "700m"})), limits="500m"),
            ("700m", "700m"),
            id="the plugin's default is raised",
        ),
        pytest.param(
            build_pod(build_container(requests={"cpu": "700m"}, limits={"cpu": "500m"})),
            ("700m", "500m"),
            id="explicit limit equal to default is not raised",
        ),
        pytest.param(
            add_plugin_defaults(build_pod(build_container(requests={"cpu": "2"})), limits="500m"),
            ("2", "500m"),
            id="nothing is raised above the maximum",
        ),
    ],
)
def test_mutate_applies_and_repairs_defaults(pod, expected):
    result = run_admission(pod, [DEFAULT_RANGE])
    assert get_cpu_values(result) == expected
    assert run_admission(result.pod, [DEFAULT_RANGE]).decision.patch == []


@pytest.mark.parametrize(
    ("pod_resources", "second_container", "expected"),
    [
        ({"limits": {"cpu": "300m"}}, None, ("200m", "300m")),
        ({"limits": {"cpu": "100m"}}, None, ("100m", "100m")),
        ({"limits": {"cpu": "300m"}}, build_container("b"), ("150m", "300m")),
        # Before admission, the API server sets the pod-level request to the explicit 250m.
        ({"limits": {"cpu": "300m"}}, build_container("b", {"cpu": "250m"}), ("0", "300m")),
        ({"requests": {"cpu": "300m"}}, build_container("b", {"cpu": "250m"}), ("50m", "500m")),
        ({"requests": {"cpu": "50m"}, "limits": {"cpu": "1"}}, None, ("50m", "500m")),
        ({"limits": {"cpu": "500m"}}, None, ("200m", "500m")),
    ],
)
def test_repair_lowers_defaults_to_pod_level_resources(pod_resources, second_container, expected):
    pod = build_pod(build_container(), *filter(None, [second_container]), resources=pod_resources)
    result = run_admission(pod, [DEFAULT_RANGE], {"standIn": True})
    assert get_cpu_values(result) == expected
    assert run_admission(result.pod, [DEFAULT_RANGE], {"standIn": True}, VALIDATE).ids == []


@pytest.mark.parametrize(("minor_version", "expected"), [(33, ("200m", "500m")), (34, ("100m", "100m"))])
def test_repair_ignores_pod_level_resources_when_api_server_drops_them(minor_version, expected):
    pod = add_plugin_defaults(build_pod(resources={"limits": {"cpu": "100m"}}), requests="200m", limits="500m")
    assert get_cpu_values(run_admission(pod, build_snapshot(DEFAULT_RANGE, minor_version=minor_version))) == expected


def test_repair_rounds_lowered_memory_request_to_mebibytes():
    pod = build_pod(*map(build_container, "abc"), resources={"limits": {"memory": "256Mi"}})
    result = run_admission(pod, [build_limit_range(default={"memory": "512Mi"})])
    assert result.get_resources() == {"requests": {"memory": "85Mi"}, "limits": {"memory": "256Mi"}}


def test_repair_does_not_lower_default_below_limit_range_minimum():
    state = [build_limit_range(min={"cpu": "200m"}, default={"cpu": "500m"})]
    result = run_admission(build_pod(resources={"limits": {"cpu": "100m"}}), state, {"standIn": True})
    assert get_cpu_values(result) == ("500m", "500m")


def test_mutate_applies_defaults_to_init_containers():
    result = run_admission(build_pod(initContainers=[build_container("setup")]), [DEFAULT_RANGE])
    assert get_cpu_values(result, 0, "initContainers") == ("200m", "500m")


def test_repair_replaces_plugin_default_with_one_that_all_limit_ranges_accept():
    state = [build_limit_range(name=name, max={"cpu": maximum}) for name, maximum in (("a", "2"), ("b", "1"))]
    assert get_cpu_values(run_admission(add_plugin_defaults(build_pod(), requests="2", limits="2"), state)) == (
        "1",
        "1",
    )


@pytest.mark.parametrize(("is_annotated", "limit"), [(True, "700m"), (False, "500m")])
def test_repair_changes_injected_container_only_when_plugin_annotation_lists_it(is_annotated, limit):
    pod = build_pod()
    pod["spec"]["containers"].append(build_container("proxy", {"cpu": "700m"}, {"cpu": "500m"}))
    annotation = f"LimitRanger plugin set: cpu limit for container {'proxy' if is_annotated else 'app'}"
    pod["metadata"]["annotations"] = {"kubernetes.io/limit-ranger": annotation}
    assert get_cpu_values(run_admission(pod, [DEFAULT_RANGE]), 1) == ("700m", limit)


@pytest.mark.parametrize(
    ("pod", "expected", "expected_when_replacing"),
    [
        (build_pod(build_container(requests={"cpu": "700m"})), ("700m", None), ("700m", "500m")),
        (build_pod(resources={"limits": {"cpu": "100m"}}), (None, None), ("200m", "500m")),
    ],
)
def test_invalid_default_is_reverted_unless_plugins_are_replaced(pod, expected, expected_when_replacing):
    assert get_cpu_values(run_admission(pod, [DEFAULT_RANGE], {"limits": {"repair": False}})) == expected
    assert (
        get_cpu_values(run_admission(pod, [DEFAULT_RANGE], {"limits": {"repair": False}, "standIn": True}))
        == expected_when_replacing
    )


def test_patch_adds_missing_resource_field_in_one_operation():
    state = [build_limit_range(default={"cpu": "1", "memory": "1Gi"})]
    patch = run_admission(build_pod(build_container(requests={"cpu": "1"})), state).decision.patch
    assert [(operation.path, operation.value) for operation in patch if "/resources" in operation.path] == [
        ("/spec/containers/0/resources/limits", {"cpu": "1", "memory": "1Gi"}),
        ("/spec/containers/0/resources/requests/memory", "1Gi"),
    ]


def test_reverted_default_does_not_affect_other_defaults_or_later_pods():
    state, config = [build_limit_range(default={"cpu": "1", "memory": "1Gi"})], {"limits": {"repair": False}}
    results = [run_admission(build_pod(build_container(requests={"cpu": cpu})), state, config) for cpu in "21"]
    assert [result.get_resources()["limits"] for result in results] == [
        {"memory": "1Gi"},
        {"cpu": "1", "memory": "1Gi"},
    ]


def build_cpu_container(request, limit, name="app", **fields):
    return build_container(name, {"cpu": request}, {"cpu": limit} if limit else None, **fields)


BOUNDED_RANGE = build_limit_range(
    {"type": "Pod", "max": {"cpu": "3"}}, min={"cpu": "100m"}, max={"cpu": "2"}, maxLimitRequestRatio={"cpu": "4"}
)


@pytest.mark.parametrize(
    ("pod", "ids"),
    [
        pytest.param(build_pod(build_cpu_container("100m", "400m")), [], id="at the minimum and the ratio"),
        pytest.param(
            build_pod(build_cpu_container("2", "2"), build_cpu_container("1", "1", "b")), [], id="at both maxima"
        ),
        pytest.param(build_pod(build_cpu_container("99m", "100m")), ["limits/below-min"], id="below the minimum"),
        pytest.param(build_pod(build_cpu_container("1", "2001m")), ["limits/above-max"], id="above the maximum"),
        pytest.param(build_pod(build_cpu_container("100m", "401m")), ["limits/above-ratio"], id="above the ratio"),
        pytest.param(
            build_pod(build_cpu_container("1", "2"), build_cpu_container("1", "2", "b")),
            ["limits/above-max"],
            id="above the pod's maximum",
        ),
        pytest.param(
            build_pod(build_cpu_container("1", "2"), initContainers=[build_cpu_container("1", "2", "b")]),
            [],
            id="init containers do not add to total",
        ),
        pytest.param(
            build_pod(
                build_cpu_container("1", "2"),
                initContainers=[build_cpu_container("1", "2", "b", restartPolicy="Always")],
            ),
            ["limits/above-max"],
            id="sidecars add to total",
        ),
    ],
)
def test_validate_enforces_limit_range_bounds(pod, ids):
    result = run_admission(pod, [BOUNDED_RANGE], {"standIn": True}, VALIDATE)
    assert (result.decision.allowed, result.ids) == (not ids, ids)


def test_mutate_uses_first_default_by_name_that_all_limit_ranges_accept():
    state = [
        build_limit_range(name=name, max={"cpu": maximum}) for name, maximum in (("a", "2"), ("b", "1"), ("c", "1"))
    ]
    result = run_admission(build_pod(), state)
    assert get_cpu_values(result) == ("1", "1")
    assert result.pod["metadata"]["annotations"]["podwright.dev/applied"].endswith("limits: LimitRange/b")


def test_violation_names_default_when_repair_is_disabled():
    pod = build_pod(build_container(requests={"cpu": "700m"}))
    state = [build_limit_range(default={"cpu": "10m"}, max={"cpu": "1"})]
    assert get_cpu_values(run_admission(pod, state)) == ("700m", "700m")
    result = run_admission(pod, state, {"standIn": True, "limits": {"repair": False}})
    assert result.messages == [
        'container "app": cpu request 700m is above its limit 10m (the default of LimitRange "team"); '
        "set a limit of 700m or more, or lower the request"
    ]


def test_pod_total_violation_names_largest_container():
    state = [build_limit_range({"type": "Pod", "max": {"memory": "1Gi"}}, default={"memory": "2Gi"})]
    pod = build_pod(build_container(limits={"memory": "100Mi"}), initContainers=[build_container("setup")])
    [message] = run_admission(pod, state).messages
    assert message.startswith("pod: total memory limit 2Gi")
    assert 'init container "setup"' in message


def test_violation_is_denied_only_when_plugins_are_replaced():
    pod, state = build_pod(build_container(limits={"cpu": "2"})), [build_limit_range(max={"cpu": "1"})]
    allowed_by_case = {
        (phase, replaces_plugins): run_admission(pod, state, {"standIn": replaces_plugins}, phase).decision.allowed
        for phase in (MUTATE, VALIDATE)
        for replaces_plugins in (False, True)
    }
    assert [key for key, allowed in allowed_by_case.items() if not allowed] == [(VALIDATE, True)]
