"""Tests `upkeep.action: report` and `order` on a full control plane, with two replicas and the generated RBAC rules."""

import asyncio
import random
from collections import Counter

import pytest

from tests.support.admission import transform_for_cache
from tests.support.upkeep import (
    IMBALANCED_NODES,
    SMALL_CONTAINER,
    add_nodes,
    build_upkeep_config,
    configure_upkeep,
    count_pod_api_requests,
    create_filler_pods,
    delete_filler_pods,
    find_skewed_apps,
    is_pod_ready,
    list_pods,
    list_rack_nodes,
    record_pod_events,
    scale_deployment,
    start_rollout,
    start_upkeep_cluster,
)
from tests.support.wait import wait_until
from tests.support.webhook_cluster import generate_name, get_applied_annotation
from webhook.api.annotations import DELETION_COST_ANNOTATION, MANAGED_COST_ANNOTATION
from webhook.cluster.auth.credentials import KubeconfigSource
from webhook.cluster.client import ApiClient
from webhook.controllers.upkeep.order import patch_deletion_cost
from webhook.placement.deletion_costs import CostUpdate
from webhook.sandbox import builders
from webhook.sandbox.builders import RACK_LABEL
from webhook.sandbox.fake_kubelet import READY_AFTER_ANNOTATION
from webhook.sandbox.workloads import fail_nodes, restore_nodes, wait_for_rollouts

APPS = [f"app-{index}" for index in range(20)]


@pytest.fixture(scope="module")
def cluster(kubernetes):
    with start_upkeep_cluster(kubernetes, build_upkeep_config("report")) as cluster:
        add_nodes(cluster, IMBALANCED_NODES)
        cluster.api.create(builders.build_priority_class("standard", 100))
        yield cluster


@pytest.fixture
def namespace(cluster):
    yield (name := cluster.create_namespace())
    for kind in ("Deployment", "StatefulSet", "Pod"):
        cluster.api.delete(kind, namespace=name)
    wait_until(lambda: not cluster.api.list_objects("Pod", name))


def build_spread_deployment(app, namespace, replicas, **spec):
    """Return a Deployment whose explicit hard constraint spreads its pods evenly over the racks."""
    constraint = {
        "topologyKey": RACK_LABEL,
        "maxSkew": 1,
        "whenUnsatisfiable": "DoNotSchedule",
        "matchLabelKeys": ["pod-template-hash"],
    }
    constraints = [constraint | {"labelSelector": {"matchLabels": {"app": app}}}]
    return builders.build_workload(
        "Deployment", app, namespace, SMALL_CONTAINER, replicas=replicas, topologySpreadConstraints=constraints, **spec
    )


def list_deletion_costs(cluster, namespace):
    return [
        pod["metadata"].get("annotations", {}).get(DELETION_COST_ANNOTATION) for pod in list_pods(cluster, namespace)
    ]


def create_balanced_deployments(cluster, namespace, replicas):
    """Create an evenly spread Deployment for each of `APPS`, and wait until every pod has a deletion cost."""
    configure_upkeep(cluster, build_upkeep_config("order"))
    for app in APPS:
        cluster.api.create(build_spread_deployment(app, namespace, replicas))
    wait_for_rollouts(cluster.api, namespace)
    wait_until(lambda: all(list_deletion_costs(cluster, namespace)))


def test_report_counts_skew_and_unmutated_pods_without_writing_to_pods(cluster, namespace):
    configure_upkeep(cluster, build_upkeep_config("report", priority={"default": "standard"}))
    cluster.unregister_webhooks()
    fail_nodes(cluster.api, failed_nodes := list_rack_nodes(cluster, "b", "c"))
    cluster.api.create(builders.build_workload("Deployment", "web", namespace, SMALL_CONTAINER, replicas=3))
    wait_for_rollouts(cluster.api, namespace)
    cluster.register_webhooks()
    wait_until(lambda: cluster.fetch_metric("podwright_pods_missed") == 3)
    assert cluster.fetch_metric("podwright_workloads_skewed") == 0, "a single usable rack cannot be skewed"
    restore_nodes(cluster.api, failed_nodes)
    wait_until(lambda: cluster.fetch_metric("podwright_workloads_skewed") == 1)
    assert cluster.find_log_lines(f"Deployment {namespace}/web is skewed: {RACK_LABEL}=a holds 3 of 3")
    assert count_pod_api_requests(cluster, "PATCH") == count_pod_api_requests(cluster, "POST", "eviction") == 0
    cluster.api.delete("Deployment", "web", namespace)
    wait_until(
        lambda: cluster.fetch_metric("podwright_workloads_skewed") == cluster.fetch_metric("podwright_pods_missed") == 0
    )


def test_report_counts_pods_with_spread_as_missed_until_they_have_new_defaults(cluster, namespace):
    configure_upkeep(cluster, build_upkeep_config("report"))
    for app in ("selected", "other"):
        cluster.api.create(builders.build_workload("Deployment", app, namespace, SMALL_CONTAINER, replicas=2))
    wait_for_rollouts(cluster.api, namespace)
    assert all("spread" in get_applied_annotation(pod) for pod in list_pods(cluster, namespace))
    overrides = [{"podSelector": {"matchLabels": {"app": "selected"}}, "priority": {"default": "standard"}}]
    configure_upkeep(cluster, build_upkeep_config("report", overrides=overrides))
    wait_until(lambda: cluster.fetch_metric("podwright_pods_missed") == 2)
    cluster.api.create(builders.build_limit_range("sizes", namespace, default={"cpu": "1"}))
    wait_until(lambda: cluster.fetch_metric("podwright_pods_missed") == 4)
    for app in ("selected", "other"):
        start_rollout(cluster, namespace, app, "2")
    wait_for_rollouts(cluster.api, namespace)
    wait_until(lambda: cluster.fetch_metric("podwright_pods_missed") == 0)
    classes = {
        (pod["metadata"]["labels"]["app"], pod["spec"].get("priorityClassName"))
        for pod in list_pods(cluster, namespace)
    }
    assert classes == {("selected", "standard"), ("other", None)}


def test_report_ignores_racks_excluded_by_volume_affinity(cluster, namespace):
    for app, racks in (("zonal", ["a"]), ("anywhere", ["a", "b", "c"])):
        volume_name = generate_name(app)
        terms = [{"matchExpressions": [{"key": RACK_LABEL, "operator": "In", "values": racks}]}]
        common_spec = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
        spec = {
            "capacity": {"storage": "1Gi"},
            "local": {"path": "/data"},
            "nodeAffinity": {"required": {"nodeSelectorTerms": terms}},
        }
        cluster.api.create(builders.build_manifest("PersistentVolume", volume_name, spec=common_spec | spec))
        spec = {"volumeName": volume_name, "resources": {"requests": {"storage": "1Gi"}}}
        cluster.api.create(builders.build_manifest("PersistentVolumeClaim", app, namespace, spec=common_spec | spec))
    create_filler_pods(cluster, full_nodes := list_rack_nodes(cluster, "b", "c"))
    for app in ("zonal", "anywhere"):
        volumes = [{"name": "data", "persistentVolumeClaim": {"claimName": app}}]
        cluster.api.create(
            builders.build_workload("Deployment", app, namespace, SMALL_CONTAINER, replicas=3, volumes=volumes)
        )
        wait_for_rollouts(cluster.api, namespace)
    delete_filler_pods(cluster, full_nodes)
    [line] = wait_until(lambda: cluster.find_log_lines(f"{namespace}/anywhere is skewed"))
    assert line.endswith("its pods have volume claims, which a standby may be unable to mount")
    assert cluster.fetch_metric("podwright_workloads_skewed") == 1


def test_order_preserves_even_spread_on_scale_down(cluster, namespace):
    create_balanced_deployments(cluster, namespace, replicas=9)
    rng = random.Random(1)
    for replica_counts in ([rng.choice([4, 5, 6, 7]) for _ in APPS[:10]] + [3] * 10, [3] * 20, [2] * 20):
        for app, replica_count in zip(APPS, replica_counts, strict=True):
            scale_deployment(cluster, namespace, app, replica_count)
        wait_for_rollouts(cluster.api, namespace)
        assert find_skewed_apps(cluster, namespace) == set()


def test_order_never_leaves_quorum_in_one_rack_during_rollout(cluster, namespace):
    create_balanced_deployments(cluster, namespace, replicas=3)
    with record_pod_events(cluster, namespace) as recorder:
        for app in APPS:
            patch = {"spec": {"template": {"metadata": {"annotations": {READY_AFTER_ANNOTATION: "3"}}}}}
            cluster.api.patch("Deployment", app, namespace, patch).require_body()
        wait_for_rollouts(cluster.api, namespace)
    assert all(len(recorder.ready_snapshots[app]) >= 5 for app in APPS)
    apps_at_risk = {
        app for app in APPS for racks in recorder.ready_snapshots[app] if len(racks) - max(Counter(racks).values()) < 2
    }
    assert apps_at_risk == set()


def test_stateful_set_pods_prefer_least_populated_rack(cluster, namespace):
    configure_upkeep(cluster, build_upkeep_config("order"))
    replica_counts = {app: 3 + index % 7 for index, app in enumerate(APPS)}
    for app, replica_count in replica_counts.items():
        cluster.api.create(
            builders.build_workload("StatefulSet", app, namespace, SMALL_CONTAINER, replicas=replica_count)
        )
    wait_until(lambda: sum(map(is_pod_ready, list_pods(cluster, namespace))) == sum(replica_counts.values()), 90)
    assert find_skewed_apps(cluster, namespace) == set()
    annotations = [get_applied_annotation(pod) for pod in list_pods(cluster, namespace)]
    assert sum("steer: upkeep.action" in annotation for annotation in annotations) > len(APPS)
    assert not any(list_deletion_costs(cluster, namespace))


def test_order_skips_workloads_with_user_costs_and_observed_or_exempt_namespaces(cluster, namespace):
    observed_namespace, exempt_namespace = (cluster.create_namespace(prefix) for prefix in ("observed", "exempt"))
    overrides = [{"namespaces": [observed_namespace], "mode": "observe"}]
    configure_upkeep(cluster, build_upkeep_config("order", overrides=overrides, exemptNamespaces=[exempt_namespace]))
    user_managed = build_spread_deployment("user-managed", namespace, 3)
    user_managed["spec"]["template"]["metadata"]["annotations"] = {DELETION_COST_ANNOTATION: "5"}
    for deployment in (
        user_managed,
        build_spread_deployment("web", observed_namespace, 3),
        build_spread_deployment("web", exempt_namespace, 3),
        build_spread_deployment("managed", namespace, 3),
    ):
        cluster.api.create(deployment)
        wait_for_rollouts(cluster.api, deployment["metadata"]["namespace"])
    wait_until(lambda: all(list_deletion_costs(cluster, namespace)))
    assert list_deletion_costs(cluster, namespace).count("5") == 3
    assert (
        list_deletion_costs(cluster, observed_namespace) == list_deletion_costs(cluster, exempt_namespace) == [None] * 3
    )
    assert cluster.find_log_lines("with mode: enforce, upkeep would set the deletion cost")


def get_cost_annotations(pod):
    annotations = pod["metadata"].get("annotations", {})
    return annotations.get(DELETION_COST_ANNOTATION), annotations.get(MANAGED_COST_ANNOTATION)


def annotate_pod(cluster, pod, annotations):
    metadata = pod["metadata"]
    patch = {"metadata": {"annotations": annotations}}
    return cluster.api.patch("Pod", metadata["name"], metadata["namespace"], patch).require_body()


def test_order_never_outranks_user_cost_even_after_uninstall(cluster, namespace):
    configure_upkeep(cluster, build_upkeep_config("report"))
    for app in APPS[:6]:
        cluster.api.create(build_spread_deployment(app, namespace, 6))
    wait_for_rollouts(cluster.api, namespace)
    for index, pod in enumerate(pods := list_pods(cluster, namespace)):  # The values of the first release.
        cost = str(1_000_000 - 100 * (index % 6))
        annotate_pod(cluster, pod, {DELETION_COST_ANNOTATION: cost, MANAGED_COST_ANNOTATION: cost})
    configure_upkeep(cluster, build_upkeep_config("order"))
    wait_until(lambda: all(0 < int(cost) < 20 for cost in list_deletion_costs(cluster, namespace)))

    protected_pods = {pod["metadata"]["labels"]["app"]: pod for pod in pods}
    for app in APPS[:3]:
        annotate_pod(cluster, protected_pods[app], {DELETION_COST_ANNOTATION: "1000"})

    def count_cost_annotations():
        pods = (pod for pod in list_pods(cluster, namespace) if pod["metadata"]["labels"]["app"] in APPS[:3])
        return Counter(map(get_cost_annotations, pods))

    wait_until(lambda: count_cost_annotations() == {("1000", None): 3, (None, None): 15})
    configure_upkeep(cluster, build_upkeep_config("report"))  # Leaves the costs behind, as an uninstall does.
    for app in APPS[3:6]:
        annotate_pod(cluster, protected_pods[app], {DELETION_COST_ANNOTATION: "1000"})
    assert sum(cost not in (None, "1000") for cost in list_deletion_costs(cluster, namespace)) == 15
    for app in APPS[:6]:
        scale_deployment(cluster, namespace, app, 1)
    wait_for_rollouts(cluster.api, namespace)
    assert list_deletion_costs(cluster, namespace) == ["1000"] * 6


@pytest.mark.parametrize("new_cost", [14, None])
@pytest.mark.parametrize(
    "annotations", [{}, {"example.com/a": "b"}, {DELETION_COST_ANNOTATION: "19", MANAGED_COST_ANNOTATION: "19"}]
)
def test_cost_patch_applies_unless_user_cost_was_set_since_read(cluster, namespace, annotations, new_cost):
    async def apply_update(pod):
        async with ApiClient(KubeconfigSource(str(cluster.control_plane.kubeconfig))) as client:
            await patch_deletion_cost(client, CostUpdate(transform_for_cache(pod), new_cost))

    for name, expected in (("unchanged", new_cost and str(new_cost)), ("changed", "1000")):
        manifest = builders.build_pod(name, namespace, priorityClassName="standard")
        manifest["metadata"]["annotations"] = annotations
        pod = cluster.api.create(manifest)
        assert pod["metadata"].get("annotations", {}) == annotations
        if name == "changed":
            annotate_pod(cluster, pod, {DELETION_COST_ANNOTATION: "1000"})
        asyncio.run(apply_update(pod))
        assert get_cost_annotations(cluster.api.get("Pod", name, namespace))[0] == expected


def test_order_sets_evacuation_cost_on_selected_pods_until_taint_is_removed(cluster, namespace):
    overrides = [{"podSelector": {"matchLabels": {"app": "selected"}}, "upkeep": {"action": "order"}}]
    configure_upkeep(cluster, build_upkeep_config("report", overrides=overrides))
    for app in ("other", "selected"):
        cluster.api.create(build_spread_deployment(app, namespace, 3))
    wait_for_rollouts(cluster.api, namespace)

    def get_costs():
        return {
            (pod["metadata"]["labels"]["app"], pod["spec"]["nodeName"][0]): cost
            for pod in list_pods(cluster, namespace)
            if (cost := get_cost_annotations(pod)[0])
        }

    def set_taints(taints):
        for node in list_rack_nodes(cluster, "c"):
            cluster.api.patch("Node", node, "", {"spec": {"taints": taints}}).require_body()

    expected = {("selected", rack): "19" for rack in "abc"}
    set_taints([{"key": "podwright.dev/evacuate", "effect": "NoSchedule"}])
    try:
        wait_until(lambda: get_costs() == expected | {("selected", "c"): "-1"})
    finally:
        set_taints(None)
    wait_until(lambda: get_costs() == expected)


def test_order_evicts_no_pod(cluster):
    assert count_pod_api_requests(cluster, "POST", "eviction") == cluster.fetch_metric("podwright_moves_total") == 0
