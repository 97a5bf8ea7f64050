"""Tests each rule through a real API server and the default webhook configurations, with and without the plugins."""

import pytest

from tests.support.wait import wait_until
from tests.support.webhook_cluster import WebhookCluster, generate_name, get_applied_annotation
from webhook.api.pod_templates import build_pod_from_manifest
from webhook.api.selectors import HOSTNAME_LABEL, ZONE_LABEL
from webhook.sandbox import builders
from webhook.sandbox.builders import build_container
from webhook.sandbox.client import ImpersonatedUser

MIRROR_ANNOTATION = "kubernetes.io/config.mirror"


@pytest.fixture(scope="module", params=[True, False], ids=["plugins-on", "plugins-off"])
def cluster(request, kubernetes):
    with WebhookCluster.start(kubernetes, builtin_plugins=request.param) as cluster:
        cluster.api.create(builders.build_priority_class("high", 1000))
        cluster.api.create(builders.build_priority_class("non-preempting", 500, preemptionPolicy="Never"))
        cluster.node = cluster.api.create(builders.build_node("n1", {ZONE_LABEL: "a"}))
        cluster.api.create(builders.build_node("n2", {ZONE_LABEL: "b"}))
        yield cluster


@pytest.fixture
def namespace(cluster):
    cluster.configure()
    return cluster.create_namespace()


@pytest.fixture
def global_default(cluster, namespace):
    cluster.api.create(builders.build_priority_class("global-default", 100, globalDefault=True))
    wait_until(lambda: cluster.try_dry_run_pod(namespace).body.get("spec", {}).get("priority") == 100)
    yield
    cluster.api.delete("PriorityClass", "global-default")
    wait_until(lambda: cluster.try_dry_run_pod("default").body.get("spec", {}).get("priority") != 100)


def get_priority(pod):
    return tuple(pod["spec"].get(key) for key in ("priorityClassName", "priority", "preemptionPolicy"))


def get_resources(pod, index=0):
    return pod["spec"]["containers"][index]["resources"]


def create_mirror_pod(cluster, namespace, *containers, **spec):
    mirror_pod = builders.build_mirror_pod(generate_name("static"), namespace, cluster.node, *containers, **spec)
    return cluster.api.create(mirror_pod, as_user=ImpersonatedUser.from_node("n1"))


def build_replica(namespace, kind="Deployment", **spec):
    return build_pod_from_manifest(builders.build_workload(kind, "web", namespace, **spec), namespace)


def test_pod_gets_namespace_default_class_with_value_and_preemption_policy(cluster, namespace):
    cluster.configure(
        priority={"default": "high"}, overrides=[{"namespaces": [namespace], "priority": {"default": "non-preempting"}}]
    )
    pod = cluster.api.create(builders.build_pod("stored", namespace))
    assert get_priority(cluster.api.get("Pod", "stored", namespace)) == ("non-preempting", 500, "Never")
    assert get_applied_annotation(pod) == "priority: overrides[0].priority.default"
    assert get_priority(cluster.dry_run_pod("default")) == ("high", 1000, "PreemptLowerPriority")


def test_declared_class_is_preserved_and_resolved(cluster, namespace):
    cluster.configure(priority={"default": "high"})
    assert get_priority(cluster.dry_run_pod(namespace, priorityClassName="non-preempting")) == (
        "non-preempting",
        500,
        "Never",
    )
    assert get_priority(cluster.dry_run_pod(namespace))[0] == "high"


def test_namespace_default_overrides_global_default_unless_declared(cluster, namespace, global_default):
    cluster.configure(priority={"default": "high"})
    assert get_priority(cluster.dry_run_pod(namespace))[:2] == ("high", 1000)
    assert get_priority(cluster.dry_run_pod(namespace, priorityClassName="global-default"))[:2] == (
        "global-default",
        100,
    )


def test_missing_default_class_is_skipped_and_reported_until_created(cluster, namespace):
    cluster.configure(priority={"default": "later"})
    response = cluster.try_dry_run_pod(namespace)
    assert get_priority(response.require_body()) == (None, 0, "PreemptLowerPriority")
    assert response.warnings[0].startswith('priority/default-missing: priority.default is "later"')

    cluster.api.create(builders.build_priority_class("later", 7))
    assert wait_until(lambda: cluster.try_dry_run_pod(namespace).body.get("spec", {}).get("priority") == 7)


def test_unknown_class_and_mismatched_values_are_denied(cluster, namespace):
    cluster.configure(priority={"default": "high"})
    for spec in ({"priorityClassName": "nope"}, {"priority": 5}, {"preemptionPolicy": "Never"}):
        response = cluster.try_dry_run_pod(namespace, **spec)
        assert (response.status, response.body["reason"]) == (403, "Forbidden")
        assert cluster.control_plane.builtin_plugins or "priority/" in response.message


def test_second_global_default_is_denied(cluster, global_default):
    response = cluster.api.try_create(builders.build_priority_class("second-default", 1, globalDefault=True))
    assert response.status == 403
    assert "global-default" in response.message


def test_override_matches_current_namespace_labels_from_first_pod(cluster):
    cluster.configure(
        overrides=[{"namespaceSelector": {"matchLabels": {"tier": "gold"}}, "priority": {"default": "high"}}]
    )
    for _ in range(10):
        namespace = cluster.create_namespace(labels={"tier": "gold"})
        assert get_priority(cluster.dry_run_pod(namespace))[0] == "high"
    cluster.api.patch("Namespace", namespace, "", {"metadata": {"labels": {"tier": "tin"}}}).require_body()
    assert wait_until(lambda: get_priority(cluster.dry_run_pod(namespace))[0] is None)


@pytest.mark.parametrize("namespace_name", ["kube-system", "podwright", "default"])
def test_mirror_pod_gets_critical_class_in_every_namespace(cluster, namespace_name):
    cluster.configure(exemptNamespaces=["def*"])
    mirror_pod = create_mirror_pod(cluster, namespace_name)
    assert get_priority(mirror_pod) == ("system-node-critical", 2000001000, "PreemptLowerPriority")
    assert get_applied_annotation(mirror_pod) == "critical: critical.mirrorPods"
    assert MIRROR_ANNOTATION in mirror_pod["metadata"]["annotations"]


def test_mirror_pod_gets_only_priority_class(cluster, namespace):
    cluster.configure(priority={"default": "high", "allowed": []}, limits={"defaults": {"requests": {"cpu": "1"}}})
    mirror_pod = create_mirror_pod(cluster, namespace)
    assert (get_priority(mirror_pod)[0], get_resources(mirror_pod)) == ("system-node-critical", {})
    declared_pod = create_mirror_pod(cluster, namespace, priorityClassName="system-cluster-critical")
    assert get_priority(declared_pod)[:2] == ("system-cluster-critical", 2000000000)


def test_forged_mirror_pod_is_treated_as_regular_pod(cluster, namespace):
    cluster.configure(priority={"default": "non-preempting"})
    pod = cluster.api.create(builders.build_mirror_pod("forged", namespace, cluster.node))
    assert get_priority(pod)[0] == "non-preempting"


def test_mirror_pod_gets_no_class_when_quota_would_deny_it(cluster, namespace):
    scope = {"scopeName": "PriorityClass", "operator": "In", "values": ["system-node-critical"]}
    spec = {"hard": {"pods": "0"}, "scopeSelector": {"matchExpressions": [scope]}}
    cluster.api.create(builders.build_manifest("ResourceQuota", "none", namespace, spec=spec))
    cluster.api.patch(
        "ResourceQuota", "none", namespace, {"status": {"hard": {"pods": "0"}, "used": {"pods": "0"}}}, "/status"
    )
    mirror_pod = builders.build_mirror_pod("static", namespace, cluster.node)

    def get_response_if_warned():
        response = cluster.api.try_create(mirror_pod, dry_run=True, as_user=ImpersonatedUser.from_node("n1"))
        return response.warnings and response

    response = wait_until(get_response_if_warned)
    assert get_priority(response.require_body())[0] is None
    assert response.warnings[0].startswith("critical/quota")


def test_defaults_track_limit_range_updates(cluster, namespace):
    cluster.configure(limits={"defaults": {"requests": {"memory": "64Mi"}}})
    for cpu in ("500m", "750m"):
        cluster.api.apply(
            builders.build_limit_range("team", namespace, default={"cpu": cpu}, defaultRequest={"cpu": "100m"})
        )
        expected = {"requests": {"cpu": "100m", "memory": "64Mi"}, "limits": {"cpu": cpu}}
        wait_until(lambda expected=expected: get_resources(cluster.dry_run_pod(namespace)) == expected)
    applied = get_applied_annotation(cluster.dry_run_pod(namespace))
    assert ("LimitRange/team" in applied) != cluster.control_plane.builtin_plugins
    cluster.api.delete("LimitRange", "team", namespace)
    assert wait_until(lambda: get_resources(cluster.dry_run_pod(namespace)) == {"requests": {"memory": "64Mi"}})


def test_all_violations_are_reported_in_one_response(cluster, namespace):
    cluster.api.create(builders.build_limit_range("team", namespace, max={"memory": "1Gi"}, min={"cpu": "100m"}))
    containers = build_container("app", limits={"memory": "2Gi"}), build_container("proxy", requests={"cpu": "10m"})
    wait_until(lambda: len(cluster.try_dry_run_pod(namespace, *containers).warnings) == 2)
    response = wait_until(
        lambda: (response := cluster.try_dry_run_pod(namespace, *containers)).status == 403 and response
    )
    assert response.warnings == [
        'limits/above-max: container "app": memory limit 2Gi is above the maximum 1Gi of LimitRange "team"; '
        "lower it to 1Gi or less",
        'limits/below-min: container "proxy": cpu request 10m is below the minimum 100m of LimitRange "team"; '
        "raise it to 100m or more",
    ]
    assert cluster.control_plane.builtin_plugins or all(warning in response.message for warning in response.warnings)


def test_request_above_default_limit_is_repaired_within_max(cluster, namespace):
    cluster.api.create(builders.build_limit_range("team", namespace, default={"cpu": "500m"}, max={"cpu": "1"}))
    wait_until(lambda: get_resources(cluster.dry_run_pod(namespace)))
    repaired_pod = cluster.dry_run_pod(namespace, build_container(requests={"cpu": "700m"}))
    assert get_resources(repaired_pod) == {"requests": {"cpu": "700m"}, "limits": {"cpu": "700m"}}
    assert "limits: limits.repair" in get_applied_annotation(repaired_pod)

    declared_limit_response = cluster.try_dry_run_pod(
        namespace, build_container(requests={"cpu": "700m"}, limits={"cpu": "500m"})
    )
    above_max_response = cluster.try_dry_run_pod(namespace, build_container(requests={"cpu": "1200m"}))
    for response in (declared_limit_response, above_max_response):
        assert response.status == 422
        assert "limit of 500m" in response.message
    assert 'its limit 500m (the default of LimitRange "team")' in above_max_response.warnings[0]


def test_pod_without_resources_is_always_admitted_under_two_limit_ranges(cluster, namespace):
    cluster.api.create(builders.build_limit_range("wide", namespace, max={"cpu": "2"}))
    wait_until(lambda: get_resources(cluster.dry_run_pod(namespace)))
    cluster.api.create(builders.build_limit_range("narrow", namespace, max={"cpu": "1"}))
    wait_until(lambda: cluster.try_dry_run_pod(namespace, build_container(limits={"cpu": "2"})).status == 403)
    pods = [cluster.dry_run_pod(namespace) for _ in range(100)]
    assert {get_resources(pod)["limits"]["cpu"] for pod in pods} == {"1"}
    assert any(map(get_applied_annotation, pods))


def test_replica_gets_one_constraint_per_topology_key(cluster, namespace):
    pod = cluster.api.create(build_replica(namespace))
    selector = {"matchLabels": pod["metadata"]["labels"]}
    assert pod["spec"]["topologySpreadConstraints"] == [
        {"maxSkew": max_skew, "topologyKey": key, "whenUnsatisfiable": "ScheduleAnyway", "labelSelector": selector}
        for key, max_skew in ((ZONE_LABEL, 1), (HOSTNAME_LABEL, 3))
    ]
    assert "spread: spread.levels" in get_applied_annotation(pod)


def test_spread_tracks_node_changes(cluster, namespace):
    def is_spread_injected():
        return "topologySpreadConstraints" in cluster.api.create(build_replica(namespace), dry_run=True)["spec"]

    assert is_spread_injected()
    unlabelled_nodes = [f"zoneless-{index}" for index in range(len(cluster.api.list_objects("Node")))]
    for name in unlabelled_nodes:
        cluster.api.create(builders.build_node(name))
    wait_until(lambda: not is_spread_injected())
    for name in unlabelled_nodes:
        cluster.api.delete("Node", name)
    assert wait_until(is_spread_injected)


def test_dry_run_pod_is_mutated_but_not_stored(cluster, namespace):
    cluster.configure(priority={"default": "high"})
    assert get_applied_annotation(cluster.dry_run_pod(namespace))
    assert cluster.api.list_objects("Pod", namespace) == []
    log_lines = wait_until(lambda: [line for line in cluster.server.read_log() if line.get("namespace") == namespace])
    assert (log_lines[0]["dryRun"], log_lines[0]["outcome"], log_lines[0]["rules"]) == (True, "changed", ["priority"])


def test_observe_mode_reports_changes_and_sets_only_plugin_values(cluster, namespace):
    cluster.configure(mode="observe", priority={"default": "high"})
    initial_count = cluster.server.fetch_metric("podwright_decisions_total", outcome="observed")
    response = cluster.api.try_create(build_replica(namespace), dry_run=True)
    assert get_priority(response.require_body()) == (None, 0, "PreemptLowerPriority")
    assert "topologySpreadConstraints" not in response.body["spec"]
    assert [warning.split(":")[0] for warning in response.warnings] == ["observe/would-change"] * 2
    assert cluster.server.fetch_metric("podwright_decisions_total", outcome="observed") == initial_count + 2


@pytest.mark.parametrize("namespace_name", ["kube-system", "podwright", "default"])
def test_exempt_namespace_gets_only_plugin_values(cluster, namespace, namespace_name):
    cluster.configure(exemptNamespaces=["def*"], priority={"default": "non-preempting"})
    assert get_priority(cluster.dry_run_pod(namespace))[0] == "non-preempting"
    assert get_priority(cluster.dry_run_pod(namespace_name)) == (None, 0, "PreemptLowerPriority")
    assert get_priority(cluster.dry_run_pod(namespace_name, priorityClassName="high"))[:2] == ("high", 1000)


def test_pod_update_is_neither_mutated_nor_denied(cluster, namespace):
    pod = builders.build_pod("old", namespace, build_container(limits={"cpu": "2"}))
    pod["metadata"]["finalizers"] = ["example.com/hold"]
    original_pod = cluster.api.create(pod)
    cluster.configure(priority={"default": "high", "allowed": []})
    cluster.api.create(builders.build_limit_range("team", namespace, max={"cpu": "1", "memory": "1Gi"}))
    assert get_applied_annotation(wait_until(lambda: cluster.try_dry_run_pod(namespace).require_body()))
    updated_pod = cluster.api.patch("Pod", "old", namespace, {"metadata": {"finalizers": None}}).require_body()
    assert updated_pod["spec"] == original_pod["spec"]


@pytest.mark.parametrize(
    "containers",
    [None, [], [build_container(requests={"cpu": "-1"})], [build_container("app"), build_container("app")]],
    ids=["null", "empty", "negative", "duplicate-name"],
)
def test_invalid_pod_is_passed_unchanged_to_api_server_validation(cluster, namespace, containers):
    cluster.configure(priority={"default": "high"})
    labels = {"endpoint": "mutate", "outcome": "unchanged"}
    initial_count = cluster.server.fetch_metric("podwright_reviews_total", **labels)
    pod = builders.build_manifest("Pod", "invalid", namespace, spec={"containers": containers})
    assert cluster.api.try_create(pod).status == 422
    assert cluster.server.fetch_metric("podwright_reviews_total", **labels) > initial_count


def test_applied_annotation_is_omitted_when_size_limit_is_reached(cluster, namespace):
    cluster.configure(priority={"default": "high"})
    pod = builders.build_pod("full", namespace)
    pod["metadata"]["annotations"] = {"a": "é" * (128 * 1024 - 1)}
    pod = cluster.api.create(pod, dry_run=True)
    assert (get_priority(pod)[0], get_applied_annotation(pod)) == ("high", "")


def test_largest_possible_review_is_handled(cluster, namespace):
    cluster.configure(priority={"default": "high"})
    container = build_container(env=[{"name": "MARKUP", "value": "<" * 3_000_000}])
    assert get_priority(cluster.dry_run_pod(namespace, container))[0] == "high"
