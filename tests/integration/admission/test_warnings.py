"""Tests the admission warnings for workloads, LimitRanges and the config."""

import pytest

from tests.support.second_webhook import build_add_operation, run_second_webhook
from tests.support.wait import wait_until
from tests.support.webhook_cluster import generate_name
from webhook.api.decoding import convert_manifest
from webhook.api.pod import PodSpec
from webhook.api.quota import ResourceQuota
from webhook.api.selectors import ZONE_LABEL
from webhook.install.webhook_configurations import VALIDATED_WORKLOAD_KINDS
from webhook.sandbox import builders
from webhook.sandbox.builders import RACK_LABEL, build_container
from webhook.sandbox.server import build_config_map

DEFAULT_LIMITS = {"cpu": "100m", "memory": "128Mi", "ephemeral-storage": "1Gi"}
CONFIG = {
    "priority": {"allowed": ["non-preempting"]},
    "limits": {"defaults": {"requests": {"cpu": "10m"}}},
    "exemptNamespaces": ["exempt-*"],
    "overrides": [{"namespaces": ["defaulted-*"], "limits": {"defaults": {"limits": DEFAULT_LIMITS}}}],
}


@pytest.fixture(scope="module", autouse=True)
def cluster_objects(cluster):
    cluster.configure(**CONFIG)
    cluster.api.create(builders.build_priority_class("non-preempting", 1))
    cluster.api.create(builders.build_priority_class("gold", 1000))
    cluster.api.create(builders.build_node("n1", {ZONE_LABEL: "a", RACK_LABEL: "1"}))
    cluster.api.create(builders.build_node("n2", {ZONE_LABEL: "b"}))
    cluster.control_plane.create_namespace("shop")
    cluster.api.create(builders.build_limit_range("team", "shop", max={"memory": "1Gi"}))
    wait_until(lambda: fetch_workload_warnings(cluster, build_container(limits={"memory": "2Gi"})))


def get_podwright_warnings(response):
    """Assert that `response` succeeded, and return its warnings without those of the API server."""
    assert response.ok
    return [warning for warning in response.warnings if not warning.startswith("spec.")]


def fetch_workload_warnings(cluster, *containers, kind="Deployment", **spec):
    workload = builders.build_workload(kind, "web", "shop", *containers, **spec)
    return get_podwright_warnings(cluster.api.try_create(workload, dry_run=True))


@pytest.mark.parametrize("kind", VALIDATED_WORKLOAD_KINDS)
def test_workload_of_every_kind_gets_warning_and_is_stored_unchanged(cluster, kind):
    response = cluster.api.try_create(
        builders.build_workload(kind, "big", "shop", build_container(limits={"memory": "2Gi"}))
    )
    assert get_podwright_warnings(response) == [
        'limits/above-max: its pods will be denied: container "app": memory limit 2Gi is above the maximum 1Gi '
        'of LimitRange "team"; lower it to 1Gi or less'
    ]
    assert "10m" not in str(response.body["spec"])
    assert fetch_workload_warnings(cluster, kind=kind) == []


def test_workload_update_gets_warning(cluster):
    cluster.api.apply(builders.build_workload("Deployment", "grows", "shop"))
    updated_workload = builders.build_workload("Deployment", "grows", "shop", build_container(limits={"memory": "2Gi"}))
    assert get_podwright_warnings(cluster.api.try_apply(updated_workload))[0].startswith("limits/above-max")


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        (
            {"priorityClassName": "nope"},
            'priority/unknown-class: its pods will be denied: there is no PriorityClass "no',
        ),
        ({"priorityClassName": "gold"}, 'priority/not-allowed: its pods will be denied: priority class "gold" is not'),
        (
            {"preemptionPolicy": "Never"},
            'priority/mismatch: its pods will be denied: spec.preemptionPolicy is "Never"',
        ),
    ],
)
def test_workload_gets_warning_when_priority_will_be_denied(cluster, spec, expected):
    assert any(warning.startswith(expected) for warning in fetch_workload_warnings(cluster, **spec))


def test_constraint_gets_warning_when_topology_key_is_missing_on_nodes(cluster):
    constraint = {"maxSkew": 1, "whenUnsatisfiable": "ScheduleAnyway", "labelSelector": {"matchLabels": {"app": "web"}}}
    zone_constraints, rack_constraints = ([constraint | {"topologyKey": key}] for key in (ZONE_LABEL, RACK_LABEL))
    assert fetch_workload_warnings(cluster, topologySpreadConstraints=zone_constraints) == []
    zone_a = {ZONE_LABEL: "a"}
    assert fetch_workload_warnings(cluster, topologySpreadConstraints=rack_constraints, nodeSelector=zone_a) == []
    [warning] = fetch_workload_warnings(cluster, topologySpreadConstraints=rack_constraints)
    assert warning.startswith(
        f'spread/label-missing: 1 of the 2 nodes that the pod may run on do not have the label "{RACK_LABEL}"'
    )


def test_memory_in_millibytes_gets_warning(cluster):
    assert fetch_workload_warnings(cluster, build_container(requests={"memory": "400m"})) == [
        'resources/milli-bytes: container "app": memory request 400m is thousandths of a byte; you probably mean 400Mi'
    ]
    assert fetch_workload_warnings(cluster, build_container(requests={"memory": "0.1Gi"})) == []


def test_requests_get_warning_when_no_node_fits(cluster):
    assert fetch_workload_warnings(cluster, build_container(requests={"cpu": "8"})) == []
    [warning] = fetch_workload_warnings(
        cluster, build_container(requests={"cpu": "5"}), build_container("second", requests={"cpu": "4"})
    )
    assert warning.startswith("resources/fits-no-node")
    assert "(cpu 9)" in warning


def test_long_warnings_are_delivered_whole_or_counted(cluster):
    warnings = fetch_workload_warnings(
        cluster, *(build_container(f"{'c' * 58}-{index}", limits={"memory": "1025Mi"}) for index in range(30))
    )
    assert all(warning.endswith("lower it to 1Gi or less") for warning in warnings[:-1])
    assert warnings[-1].startswith(f"and {31 - len(warnings)} more")


def test_control_character_in_warning_is_escaped(cluster):
    [warning] = cluster.try_dry_run_pod("shop", build_container("a\nb", limits={"memory": "2Gi"})).warnings
    assert 'container "a\\nb"' in warning


@pytest.mark.parametrize(
    ("first_item", "second_item", "expected"),
    [
        ({"min": {"cpu": "200m"}}, {"max": {"cpu": "100m"}}, 'minimum 200m of LimitRange "first" is above'),
        (
            {"max": {"cpu": "1"}},
            {"default": {"cpu": "2"}},
            'default cpu limit 2 is above the maximum 1 of LimitRange "f',
        ),
        ({"default": {"cpu": "1"}}, {"default": {"cpu": "2"}}, "limitrange/random-default"),
        (
            {"max": {"memory": "1Gi"}},
            {"default": {"cpu": "4"}, "defaultRequest": {"cpu": "1"}, "maxLimitRequestRatio": {"cpu": "2"}},
            "violates the maxLimitRequestRatio 2",
        ),
    ],
)
def test_conflicting_limit_range_gets_warning(cluster, first_item, second_item, expected):
    namespace = cluster.create_namespace()
    response = cluster.api.try_create(builders.build_limit_range("first", namespace, **first_item))
    assert get_podwright_warnings(response) == []
    limit_range = builders.build_limit_range("second", namespace, **second_item)
    assert wait_until(
        lambda: expected in " ".join(get_podwright_warnings(cluster.api.try_create(limit_range, dry_run=True)))
    )


def test_limit_range_update_is_not_compared_with_previous_version(cluster):
    namespace = cluster.control_plane.create_namespace(generate_name("ns"))
    cluster.api.apply(builders.build_limit_range("team", namespace, min={"cpu": "2"}))
    wait_until(lambda: cluster.try_dry_run_pod(namespace, build_container(requests={"cpu": "1"})).warnings)
    response = cluster.api.try_apply(builders.build_limit_range("team", namespace, max={"cpu": "1"}))
    assert get_podwright_warnings(response) == []


def test_denial_names_second_webhook_when_it_set_class(cluster):
    with run_second_webhook(cluster, "a-platform") as second_webhook:
        critical = {"priorityClassName": "system-node-critical", "priority": 2_000_001_000}
        second_webhook.build_patch = lambda pod: [
            build_add_operation(f"/spec/{field}", value) for field, value in critical.items()
        ]
        wait_until(lambda: "podwright-guard" in cluster.try_dry_run_pod("shop").message)
        response = cluster.try_dry_run_pod("shop")
    [warning] = response.warnings
    assert response.message.endswith(warning)
    assert "another mutating webhook set it" in warning


def test_config_gets_warning_when_default_class_is_missing_or_preempts(cluster):
    def apply_default_class(class_name):
        return get_podwright_warnings(
            cluster.api.try_apply(build_config_map(CONFIG | {"priority": {"default": class_name}}))
        )

    try:
        assert apply_default_class("glod") == [
            'priority/default-missing: priority.default is "glod", but there is no such PriorityClass, '
            "so pods do not get it; create the class, or change the setting"
        ]
        assert apply_default_class("gold") == [
            'priority/outranks: pods that get "gold" (1000) from priority.default may preempt older, exempt and '
            "observed pods at 0; use a class that never preempts or a globalDefault as the minimum; "
            "see podwright doctor"
        ]
        cluster.api.create(builders.build_priority_class("brand-new", 1000, preemptionPolicy="Never"))
        wait_until(lambda: apply_default_class("brand-new") == [])  # The class reaches the cache after a delay.
    finally:
        cluster.api.apply(build_config_map(CONFIG))
        wait_until(lambda: cluster.try_dry_run_pod("shop", priorityClassName="gold").status == 403)


CROSS_NAMESPACE_TERM = {"topologyKey": ZONE_LABEL, "labelSelector": {}, "namespaces": ["other"]}
POD_SPECS = [
    {},
    {"containers": [build_container(requests={"cpu": "0"})]},
    {"containers": [build_container(requests={"cpu": "50m"})]},
    {"containers": [build_container(limits={"cpu": "50m", "memory": "64Mi"})]},
    {"initContainers": [build_container("setup", requests={"memory": "1Mi"})]},
    {"resources": {"requests": {"cpu": "50m"}}},
    {"activeDeadlineSeconds": 60},
    {"priorityClassName": "non-preempting"},
    {"affinity": {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [CROSS_NAMESPACE_TERM]}}},
    {
        "affinity": {
            "podAntiAffinity": {
                "preferredDuringSchedulingIgnoredDuringExecution": [
                    {"weight": 1, "podAffinityTerm": CROSS_NAMESPACE_TERM}
                ]
            }
        }
    },
]
PLAIN_SCOPES = ["BestEffort", "NotBestEffort", "Terminating", "NotTerminating", "CrossNamespacePodAffinity"]
SCOPES = [
    *({"scopeName": name, "operator": "Exists"} for name in (*PLAIN_SCOPES, "PriorityClass")),
    {"scopeName": "PriorityClass", "operator": "NotIn", "values": ["non-preempting"]},
]


def create_exhausted_quota(cluster, prefix, hard, *scopes):
    """Return a new namespace and its exhausted ResourceQuota. No controller runs, so this writes the status."""
    namespace = cluster.create_namespace(prefix)
    spec = {"hard": hard, "scopeSelector": {"matchExpressions": list(scopes)}}
    quota = cluster.api.create(builders.build_manifest("ResourceQuota", "team", namespace, spec=spec))
    cluster.api.patch("ResourceQuota", "team", namespace, {"status": {"hard": hard, "used": hard}}, "/status")
    return namespace, convert_manifest(quota, ResourceQuota)


@pytest.mark.parametrize("scope", SCOPES, ids=lambda scope: f"{scope['scopeName']} {scope['operator']}")
def test_quota_scope_matching_agrees_with_api_server(cluster, scope, kubernetes):
    namespace, quota = create_exhausted_quota(cluster, "exempt", {"pods": "1"}, scope)
    wait_until(
        lambda: any("exceeded quota" in cluster.try_dry_run_pod(namespace, **spec).message for spec in POD_SPECS)
    )
    for spec in POD_SPECS:
        pod_spec = convert_manifest(cluster.dry_run_pod("kube-system", **spec)["spec"], PodSpec)
        is_denied = "exceeded quota" in cluster.try_dry_run_pod(namespace, **spec).message
        assert quota.matches_pod(pod_spec, int(kubernetes.removeprefix("1."))) == is_denied, spec


@pytest.mark.parametrize(
    ("hard", "scopes"),
    [
        ({"limits.cpu": "1"}, SCOPES[1:2]),
        ({"pods": "1"}, SCOPES[1:2]),
        ({"limits.memory": "1Gi"}, []),
        ({"requests.ephemeral-storage": "1Gi"}, []),
        ({"limits.ephemeral-storage": "1Gi"}, []),
    ],
    ids=str,
)
def test_config_defaults_cause_no_denial_under_exhausted_quota(cluster, hard, scopes):
    namespaces = [create_exhausted_quota(cluster, prefix, hard, *scopes)[0] for prefix in ("exempt", "defaulted")]
    exempt_namespace, defaulted_namespace = namespaces
    container = build_container(limits=DEFAULT_LIMITS)
    wait_until(lambda: all("exceeded quota" in cluster.try_dry_run_pod(name, container).message for name in namespaces))
    admitted_specs = [spec for spec in POD_SPECS if cluster.try_dry_run_pod(exempt_namespace, **spec).ok]
    if not admitted_specs:
        pytest.skip("this version has no pod-level resources, and the quota denies every other pod in POD_SPECS")
    wait_until(
        lambda: (
            "limits/default-withheld" in str(cluster.try_dry_run_pod(defaulted_namespace, **admitted_specs[0]).warnings)
        )
    )
    messages = [cluster.try_dry_run_pod(defaulted_namespace, **spec).message for spec in admitted_specs]
    assert messages == [""] * len(admitted_specs)
