"""Tests Podwright together with a second mutating webhook that runs before or after it."""

import pytest

from tests.support.second_webhook import build_add_operation, run_second_webhook
from tests.support.wait import wait_until
from tests.support.webhook_cluster import WebhookCluster, get_applied_annotation
from webhook.api.pod_templates import build_pod_from_manifest
from webhook.api.selectors import HOSTNAME_LABEL, ZONE_LABEL
from webhook.sandbox import builders
from webhook.sandbox.builders import build_container

FOREIGN_CONSTRAINT = {
    "maxSkew": 2,
    "topologyKey": HOSTNAME_LABEL,
    "whenUnsatisfiable": "ScheduleAnyway",
    "labelSelector": {},
}
POOL = {"label": "example.com/dedicated", "value": "db", "requirePodLabels": {"tier": "db"}}


@pytest.fixture(scope="module", params=[True, False], ids=["plugins-on", "plugins-off"])
def cluster(request, kubernetes):
    with WebhookCluster.start(kubernetes, builtin_plugins=request.param) as cluster:
        cluster.api.create(builders.build_priority_class("high", 1000))
        cluster.api.create(builders.build_node("n1", {ZONE_LABEL: "a"}))
        cluster.control_plane.create_namespace("shop")
        cluster.api.create(builders.build_limit_range("team", "shop", default={"cpu": "500m"}, max={"cpu": "1"}))
        cluster.configure(limits={"defaults": {"requests": {"memory": "64Mi"}}}, hosts={"dedicated": [POOL]})
        wait_until(lambda: "limits" in cluster.dry_run_pod("shop")["spec"]["containers"][0]["resources"])
        yield cluster


@pytest.fixture(scope="module", params=["a-before", "zzz-after"])
def second_webhook(request, cluster):
    with run_second_webhook(cluster, request.param) as server:
        server.runs_first = request.param == "a-before"
        yield server


def try_dry_run_replica(cluster, second_webhook, *patch):
    second_webhook.build_patch = lambda pod: list(patch)
    return cluster.api.try_create(
        build_pod_from_manifest(builders.build_workload("Deployment", "web", "shop"), "shop"), dry_run=True
    )


@pytest.mark.parametrize("container_field", ["containers", "initContainers"])
def test_injected_sidecar_is_defaulted_and_repaired(cluster, second_webhook, container_field):
    sidecar = build_container("proxy", requests={"cpu": "700m"})
    if container_field == "containers":
        patch = build_add_operation("/spec/containers/0", sidecar)
    else:
        patch = build_add_operation("/spec/initContainers", [sidecar | {"restartPolicy": "Always"}])
    spec = try_dry_run_replica(cluster, second_webhook, patch).require_body()["spec"]
    assert spec[container_field][0]["resources"] == {
        "requests": {"cpu": "700m", "memory": "64Mi"},
        "limits": {"cpu": "700m"},
    }
    assert spec["containers"][-1]["resources"]["limits"] == {"cpu": "500m"}
    assert len(spec["containers"] + spec.get("initContainers", [])) == 2


def test_injected_limit_is_preserved_when_equal_to_default(cluster, second_webhook):
    sidecar = build_container("proxy", requests={"cpu": "700m"}, limits={"cpu": "500m"})
    response = try_dry_run_replica(cluster, second_webhook, build_add_operation("/spec/containers/-", sidecar))
    assert response.status == 422
    assert response.warnings[0].startswith('resources/request-above-limit: container "proxy"')


def test_injected_sidecar_is_not_repaired_above_max(cluster, second_webhook):
    sidecar = build_container("proxy", requests={"cpu": "1001m"})
    response = try_dry_run_replica(cluster, second_webhook, build_add_operation("/spec/containers/-", sidecar))
    assert response.status == 422
    assert "limit of 500m" in response.message


def test_constraint_from_second_webhook_is_merged_in_either_order(cluster, second_webhook):
    def append_constraint(pod):
        if "topologySpreadConstraints" in pod["spec"]:
            return [build_add_operation("/spec/topologySpreadConstraints/-", FOREIGN_CONSTRAINT)]
        return [build_add_operation("/spec/topologySpreadConstraints", [FOREIGN_CONSTRAINT])]

    assert "spread" in get_applied_annotation(try_dry_run_replica(cluster, second_webhook).require_body())
    second_webhook.build_patch = append_constraint
    pod = cluster.api.create(
        build_pod_from_manifest(builders.build_workload("Deployment", "web", "shop"), "shop"), dry_run=True
    )
    foreign_constraint, merged_constraint = pod["spec"]["topologySpreadConstraints"]
    assert (foreign_constraint, merged_constraint["topologyKey"]) == (FOREIGN_CONSTRAINT, ZONE_LABEL)
    entries = get_applied_annotation(pod).split("; ")
    assert [entry for entry in entries if entry.startswith("spread")] == ["spread: spread.merge"]
    assert "limits.defaults" in get_applied_annotation(pod)


def test_reinvocation_preserves_changes_and_annotation(cluster, second_webhook):
    single_pass_pod = try_dry_run_replica(cluster, second_webhook).require_body()
    reinvoked_pod = try_dry_run_replica(
        cluster, second_webhook, build_add_operation("/metadata/labels/mesh", "on")
    ).require_body()
    assert get_applied_annotation(reinvoked_pod) == get_applied_annotation(single_pass_pod) != ""
    assert reinvoked_pod["spec"]["topologySpreadConstraints"] == single_pass_pod["spec"]["topologySpreadConstraints"]


def test_toleration_from_second_webhook_does_not_grant_dedicated_node_access(cluster, second_webhook):
    pod = try_dry_run_replica(
        cluster, second_webhook, build_add_operation("/spec/tolerations/-", {"operator": "Exists"})
    ).require_body()
    required = pod["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
    exclusion = {"key": POOL["label"], "operator": "NotIn", "values": ["db"]}
    assert required["nodeSelectorTerms"] == [{"matchExpressions": [exclusion]}]


def test_mismatched_class_and_priority_from_second_webhook_are_denied(cluster, second_webhook):
    patch = build_add_operation("/spec/priorityClassName", "high"), build_add_operation("/spec/priority", 7)
    response = try_dry_run_replica(cluster, second_webhook, *patch)
    expected = "priority (7)" if cluster.control_plane.builtin_plugins else "priority/mismatch: spec.priority is 7"
    assert response.status == 403
    assert expected in response.message


def test_pod_is_admitted_when_second_webhook_fixes_violation(cluster, second_webhook):
    second_webhook.build_patch = lambda pod: [build_add_operation("/spec/containers/0/resources/limits/cpu", "1")]
    response = cluster.try_dry_run_pod("shop", build_container(requests={"cpu": "1"}, limits={"cpu": "2"}))
    assert response.ok
    assert bool(response.warnings) != second_webhook.runs_first
