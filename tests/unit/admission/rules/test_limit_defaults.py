"""`limits.defaults`: the values that it sets, and those that it skips so that no pod is denied or evicted."""

import pytest

from tests.support.admission import NAMESPACE, add_managed_fields, run_admission
from webhook.api.decoding import ManifestError
from webhook.sandbox import builders
from webhook.sandbox.builders import build_container

CPU, MEMORY, STORAGE = "cpu", "memory", "ephemeral-storage"
DEFAULTS = {CPU: ("100m", "500m"), MEMORY: ("128Mi", "512Mi"), STORAGE: ("100Mi", "1Gi")}
CONFIG = {
    "limits": {
        "defaults": {
            "requests": {resource: request for resource, (request, _) in DEFAULTS.items()},
            "limits": {resource: limit for resource, (_, limit) in DEFAULTS.items()},
        }
    }
}
UNSET = (None, None)
NO_COMPUTE = {CPU: UNSET, MEMORY: UNSET}
BURSTABLE = build_container(requests={CPU: "100m"})


def build_pod(*containers, **spec):
    return add_managed_fields(builders.build_pod("pod", NAMESPACE, *containers, **spec))


def build_limit_range(*items, **container_limits):
    return builders.build_limit_range("team", NAMESPACE, *items, **container_limits)


def build_quota(hard, *scopes, namespace=NAMESPACE, **spec):
    name = "-".join(["quota", *scopes]).lower()
    return builders.build_manifest(
        "ResourceQuota", name, namespace, spec={"hard": hard, "scopes": list(scopes), **spec}
    )


def build_class_scope(operator, *names):
    return {"matchExpressions": [{"scopeName": "PriorityClass", "operator": operator, "values": list(names)}]}


def build_empty_dirs(*sizes, medium=""):
    return [
        {"name": f"v{index}", "emptyDir": {"medium": medium, "sizeLimit": size}} for index, size in enumerate(sizes)
    ]


def find_nondefault_values(pod, state=()):
    """Return the first container's (request, limit) for each resource that did not get both defaults."""
    result = run_admission(pod, state, CONFIG)
    assert run_admission(result.pod, state, CONFIG).decision.patch == []
    resources = result.get_resources()
    actual = {
        name: (resources.get("requests", {}).get(name), resources.get("limits", {}).get(name)) for name in DEFAULTS
    }
    return {resource: pair for resource, pair in actual.items() if pair != DEFAULTS[resource]}


@pytest.mark.parametrize(
    ("pod", "state", "expected"),
    [
        (build_pod(), [], {}),
        (build_pod(build_container(requests={CPU: "700m"})), [], {CPU: ("700m", None)}),
        (build_pod(build_container(limits={CPU: "50m"})), [], {CPU: ("50m", "50m")}),
        (build_pod(), [build_limit_range(default={CPU: "2"})], {CPU: ("2", "2")}),
        (build_pod(), [build_limit_range(min={CPU: "600m"})], {CPU: ("600m", None)}),
        (build_pod(resources={"limits": {CPU: "200m"}}), [], {CPU: UNSET}),
        (
            build_pod(build_container(), build_container("b", limits={CPU: "800m"})),
            [build_limit_range({"type": "Pod", "max": {CPU: "1"}})],
            {CPU: ("100m", None)},
        ),
    ],
)
def test_defaults_apply_only_to_unset_values_within_limit_ranges(pod, state, expected):
    assert find_nondefault_values(pod, state) == expected


@pytest.mark.parametrize(
    ("pod", "expected"),
    [
        pytest.param(build_pod(volumes=build_empty_dirs("30Gi")), {STORAGE: ("100Mi", None)}, id="a larger volume"),
        pytest.param(build_pod(volumes=build_empty_dirs(2**30)), {STORAGE: ("100Mi", None)}, id="volume equals limit"),
        pytest.param(
            build_pod(volumes=build_empty_dirs("600Mi", "600Mi")), {STORAGE: ("100Mi", None)}, id="volumes add up"
        ),
        pytest.param(build_pod(volumes=build_empty_dirs("600Mi")), {}, id="a smaller volume"),
        pytest.param(build_pod(volumes=build_empty_dirs(None)), {}, id="a volume that declares no size"),
        pytest.param(
            build_pod(build_container(), build_container("b"), volumes=build_empty_dirs("1500Mi")),
            {},
            id="container limits add up",
        ),
        pytest.param(
            build_pod(initContainers=[build_container("setup")], volumes=build_empty_dirs("1500Mi")),
            {STORAGE: ("100Mi", None)},
            id="init container limit does not add",
        ),
        pytest.param(
            build_pod(build_container(), build_container("b", requests={STORAGE: "20Gi"})),
            {STORAGE: ("100Mi", None)},
            id="one container's limit would cap another's request",
        ),
        pytest.param(
            build_pod(
                build_container(), build_container("b", limits={STORAGE: "1Gi"}), volumes=build_empty_dirs("30Gi")
            ),
            {},
            id="the pod has a limit already",
        ),
        pytest.param(
            build_pod(volumes=build_empty_dirs("2Gi", medium="Memory")),
            {MEMORY: ("128Mi", None)},
            id="memory-backed volume",
        ),
        pytest.param(
            build_pod(build_container(), build_container("b"), volumes=build_empty_dirs("600Mi", medium="Memory")),
            {MEMORY: ("128Mi", None)},
            id="memory-backed volume exceeds one container's limit",
        ),
        pytest.param(build_pod(volumes=build_empty_dirs("64Mi", medium="Memory")), {}, id="small memory-backed volume"),
        pytest.param(
            build_pod(volumes=build_empty_dirs("2Gi", medium="HugePages")), {}, id="hugepages volume is ignored"
        ),
    ],
)
def test_default_limit_is_skipped_when_below_declared_usage(pod, expected):
    assert find_nondefault_values(pod) == expected


def test_unparsable_size_limit_fails_manifest_but_not_admission():
    with pytest.raises(ManifestError, match=r"spec\.volumes\[0\]\.emptyDir\.sizeLimit"):
        build_pod(volumes=build_empty_dirs("lots"))
    pod = build_pod()
    pod["spec"]["volumes"] = build_empty_dirs("9" * 200)
    assert find_nondefault_values(pod) == {}


STORAGE_LIMIT_QUOTA = {"limits.ephemeral-storage": "1Ti"}
NO_STORAGE_LIMIT = {STORAGE: ("100Mi", None)}
CROSS_NAMESPACE_AFFINITY = {
    "podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [{"namespaceSelector": {}}]}
}


@pytest.mark.parametrize(
    ("pod", "quotas", "expected"),
    [
        pytest.param(
            build_pod(), [build_quota({"limits.cpu": "9"}, "NotBestEffort")], NO_COMPUTE, id="would enter scope"
        ),
        pytest.param(
            build_pod(),
            [build_quota({"pods": "9"}, "NotBestEffort")],
            NO_COMPUTE,
            id="would enter scope of pod count quota",
        ),
        pytest.param(
            build_pod(BURSTABLE),
            [build_quota({"limits.cpu": "9"}, "NotBestEffort")],
            {},
            id="in scope and missing required limit",
        ),
        pytest.param(
            build_pod(), [build_quota({"pods": "9"}, "NotBestEffort", "Terminating")], {}, id="stays out of scope"
        ),
        pytest.param(build_pod(), [build_quota({"pods": "9"}, "BestEffort")], {}, id="leaves scope"),
        pytest.param(
            build_pod(),
            [build_quota({"pods": "9"}, "NotBestEffort", namespace="bank")],
            {},
            id="quota in other namespace",
        ),
        pytest.param(build_pod(), [build_quota({"pods": "9"})], {}, id="usage is unchanged"),
        pytest.param(build_pod(), [build_quota({CPU: "9", "limits.memory": "9Gi"})], {}, id="quota requires values"),
        pytest.param(
            build_pod(),
            [build_quota({CPU: "9"}), build_quota({"pods": "9"}, "NotBestEffort")],
            {},
            id="denied without defaults",
        ),
        pytest.param(
            build_pod(),
            [build_quota({"pods": "0"}, "BestEffort"), build_quota({CPU: "9"}, "NotBestEffort")],
            {},
            id="zero quota without defaults",
        ),
        pytest.param(build_pod(), [build_quota(STORAGE_LIMIT_QUOTA)], NO_STORAGE_LIMIT, id="counts storage limits"),
        pytest.param(build_pod(), [build_quota({STORAGE: "1Ti"})], {STORAGE: UNSET}, id="counts storage requests"),
        pytest.param(
            build_pod(),
            [build_quota({CPU: "9"} | STORAGE_LIMIT_QUOTA)],
            NO_STORAGE_LIMIT,
            id="requires cpu and counts storage",
        ),
        pytest.param(
            build_pod(resources={"requests": {CPU: "1"}}),
            [build_quota({"limits.memory": "9Gi"})],
            {CPU: UNSET, MEMORY: ("128Mi", None)},
            id="pod-level resources make limits optional",
        ),
        pytest.param(build_pod(), [build_quota(STORAGE_LIMIT_QUOTA, "Terminating")], {}, id="no deadline"),
        pytest.param(
            build_pod(activeDeadlineSeconds=9),
            [build_quota(STORAGE_LIMIT_QUOTA, "Terminating")],
            NO_STORAGE_LIMIT,
            id="deadline",
        ),
        pytest.param(
            build_pod(), [build_quota(STORAGE_LIMIT_QUOTA, "NotTerminating")], NO_STORAGE_LIMIT, id="not terminating"
        ),
        pytest.param(
            build_pod(),
            [build_quota(STORAGE_LIMIT_QUOTA, scopeSelector=build_class_scope("In", "gold"))],
            {},
            id="another class",
        ),
        pytest.param(
            build_pod(),
            [build_quota(STORAGE_LIMIT_QUOTA, scopeSelector=build_class_scope("NotIn", "gold"))],
            NO_STORAGE_LIMIT,
            id="class",
        ),
        pytest.param(
            build_pod(), [build_quota(STORAGE_LIMIT_QUOTA, "CrossNamespacePodAffinity")], {}, id="no affinity"
        ),
        pytest.param(
            build_pod(affinity=CROSS_NAMESPACE_AFFINITY),
            [build_quota(STORAGE_LIMIT_QUOTA, "CrossNamespacePodAffinity")],
            NO_STORAGE_LIMIT,
            id="affinity",
        ),
    ],
)
def test_default_is_skipped_when_it_adds_avoidable_quota_usage(pod, quotas, expected):
    assert find_nondefault_values(pod, quotas) == expected


def test_warning_names_skipped_default_and_cause():
    result = run_admission(
        build_pod(volumes=build_empty_dirs("30Gi")), [build_quota({"pods": "9"}, "NotBestEffort")], CONFIG
    )
    assert result.ids == ["limits/default-withheld"] * 3
    assert result.messages[1:] == [
        'limits.defaults gives the pod no memory, since the pod would come under ResourceQuota "quota-notbesteffort"; '
        "set your own",
        "limits.defaults gives the pod no ephemeral-storage limit, since its emptyDir volumes may hold 30Gi, "
        "and the kubelet would evict it before that; set your own",
    ]
