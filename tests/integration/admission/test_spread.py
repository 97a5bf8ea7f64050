"""Tests the placement of replicas by the real scheduler."""

import random
from collections import Counter

import pytest

from tests.support import pools
from tests.support.pools import (
    SMALL_CONTAINER,
    NodeTemplate,
    SandboxNodePool,
    build_uniform_nodes,
    get_spread_constraints,
)
from tests.support.reports import normalize_whitespace, run_cli, stop_webhook_temporarily
from tests.support.wait import wait_until
from tests.support.webhook_cluster import WebhookCluster, get_applied_annotation
from webhook.api.pod_templates import build_pod_from_manifest
from webhook.api.selectors import HOSTNAME_LABEL, ZONE_LABEL
from webhook.install.names import APP_NAME
from webhook.sandbox import builders
from webhook.sandbox.builders import RACK_LABEL
from webhook.sandbox.workloads import list_domains_by_app, wait_for_rollouts

HARD_ZONE_SPREAD = {"levels": [{"topologyKey": ZONE_LABEL, "whenUnsatisfiable": "DoNotSchedule"}]}
SOFT_CONSTRAINTS = {(ZONE_LABEL, "ScheduleAnyway"), (HOSTNAME_LABEL, "ScheduleAnyway")}
HARD_CONSTRAINTS = {(ZONE_LABEL, "DoNotSchedule"), (HOSTNAME_LABEL, "ScheduleAnyway")}


@pytest.fixture(scope="module")
def cluster(kubernetes):
    with WebhookCluster.start(kubernetes, use_rbac=True, controllers=True) as cluster:
        yield cluster


def configure_rack_spread(cluster, **constraint_fields):
    pools.configure_with_rbac(cluster, spread={"levels": [{"topologyKey": RACK_LABEL, **constraint_fields}]})


def add_nodes(cluster, node_group, nodes):
    """Create `nodes`, which are (rack, cpu, utilization, spec) tuples, with the label `cluster=node_group`."""
    for index, (rack, cpu, utilization, spec) in enumerate(nodes):
        name, labels = f"{node_group}-{index}", {"cluster": node_group} | ({RACK_LABEL: rack} if rack else {})
        pools.add_node(cluster.api, name, labels, cpu, utilization, **spec)
    pools.wait_until_node_cached(cluster, name)


def deploy_apps(cluster, namespace, node_group, app_count, replicas, release="1"):
    fields = {"replicas": replicas, "labels": {"release": release}, "nodeSelector": {"cluster": node_group}}
    for index in range(app_count):
        cluster.api.apply(builders.build_workload("Deployment", f"app-{index}", namespace, SMALL_CONTAINER, **fields))
    wait_for_rollouts(cluster.api, namespace)


def list_max_domain_counts(cluster, namespace, topology_key):
    """Return, for each app in `namespace`, the pod count of its most populated domain of `topology_key`."""
    return [
        max(Counter(domains).values()) for domains in list_domains_by_app(cluster.api, namespace, topology_key).values()
    ]


def test_three_replicas_use_three_racks_after_creation_and_rollout(cluster):
    configure_rack_spread(cluster)
    rng = random.Random(4)
    add_nodes(cluster, "uneven", [(rack, rng.choice([4, 8, 16, 32]), rng.uniform(0, 0.6), {}) for rack in "abc" * 6])
    colocated_counts = {}
    for prefix, releases in (("baseline", "1"), ("enabled", "12")):
        namespace = cluster.create_namespace(prefix)
        for release in releases:
            deploy_apps(cluster, namespace, "uneven", 20, 3, release)
            colocated_counts[prefix, release] = sum(
                count > 1 for count in list_max_domain_counts(cluster, namespace, RACK_LABEL)
            )
        cluster.api.delete("Deployment", namespace=namespace)
        wait_until(lambda namespace=namespace: not cluster.api.list_objects("Pod", namespace))
    print(f"\nDeployments of 20 with two replicas in one rack: {colocated_counts}")
    assert colocated_counts["enabled", "1"] <= 1
    assert colocated_counts["enabled", "2"] <= 1
    assert colocated_counts["baseline", "1"] >= 10


@pytest.mark.parametrize(
    ("racks", "when_unsatisfiable"), [("", "ScheduleAnyway"), ("", "DoNotSchedule"), ("ab", "ScheduleAnyway")]
)
def test_no_constraint_is_injected_when_most_nodes_are_unlabelled(cluster, racks, when_unsatisfiable):
    configure_rack_spread(cluster, whenUnsatisfiable=when_unsatisfiable)
    node_group = f"unlabelled-{len(racks)}-{when_unsatisfiable.lower()}"
    add_nodes(cluster, node_group, [("", 32, 0, {}), *((racks[index : index + 1], 8, 0.5, {}) for index in range(5))])
    namespace = cluster.create_namespace()
    deploy_apps(cluster, namespace, node_group, 1, 6)
    assert list_max_domain_counts(cluster, namespace, HOSTNAME_LABEL)[0] <= 2
    assert not any("topologySpreadConstraints" in pod["spec"] for pod in cluster.api.list_objects("Pod", namespace))

    workload = builders.build_workload("Deployment", "probe", namespace, nodeSelector={"cluster": node_group})
    assert cluster.api.try_create(workload, dry_run=True).warnings[0].startswith("spread/level-left-out")
    if racks:
        workload["spec"]["template"]["spec"]["nodeSelector"][RACK_LABEL] = "a"
        assert get_applied_annotation(cluster.api.create(build_pod_from_manifest(workload, namespace), dry_run=True))


def test_hard_constraint_ignores_tainted_and_cordoned_racks(cluster):
    configure_rack_spread(cluster, whenUnsatisfiable="DoNotSchedule")
    tainted = {"taints": [{"key": "node-role.kubernetes.io/control-plane", "effect": "NoSchedule"}]}
    cordoned = {"unschedulable": True, "taints": [{"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule"}]}
    add_nodes(cluster, "hard", [("d", 8, 0, tainted), ("e", 8, 0, cordoned), *((rack, 8, 0, {}) for rack in "abc")])
    namespace = cluster.create_namespace()
    deploy_apps(cluster, namespace, "hard", 1, 7)
    assert sorted(Counter(list_domains_by_app(cluster.api, namespace, RACK_LABEL)["app-0"]).values()) == [2, 2, 3]
    assert all(get_applied_annotation(pod) for pod in cluster.api.list_objects("Pod", namespace))


@pytest.mark.parametrize("kind", ["StatefulSet", "ReplicaSet", "ReplicationController"])
def test_non_deployment_pods_are_spread_by_owner_selector(cluster, kind):
    configure_rack_spread(cluster)
    node_group, namespace = kind.lower(), cluster.create_namespace()
    add_nodes(cluster, node_group, [*[("a", 8, 0, {})] * 3, ("b", 8, 0.3, {}), ("c", 8, 0.3, {})])
    cluster.api.create(
        builders.build_workload(
            kind, "db", namespace, SMALL_CONTAINER, replicas=3, nodeSelector={"cluster": node_group}
        )
    )
    wait_until(lambda: len(cluster.api.list_objects("Pod", namespace, fieldSelector="status.phase=Running")) == 3)
    assert sorted(list_domains_by_app(cluster.api, namespace, RACK_LABEL)["db"]) == ["a", "b", "c"]


def test_spread_stays_enabled_when_one_of_thirty_nodes_is_unlabelled(cluster):
    pools.configure_with_rbac(cluster)
    pool = SandboxNodePool.from_cluster(cluster, [NodeTemplate("a", labelled=False), *build_uniform_nodes(29)])
    for index in range(20):
        pool.apply_workload("Deployment", f"app-{index}", 3)
    workload_pods = pool.wait_for_scheduling().values()
    assert sum(pool.format_zones(pods) != "abc" for pods in workload_pods) <= 1
    assert all(get_spread_constraints(pods) == SOFT_CONSTRAINTS for pods in workload_pods)


def test_only_soft_constraint_is_dropped_and_reported_when_most_nodes_are_unlabelled(cluster):
    def fetch_dropped_count():
        return cluster.server.fetch_metric("podwright_decisions_total", rule="spread", outcome="dropped")

    pools.configure_with_rbac(cluster)
    pool = SandboxNodePool.from_cluster(
        cluster, [NodeTemplate("a"), NodeTemplate("b"), *[NodeTemplate("c", labelled=False)] * 4]
    )
    initial_count = fetch_dropped_count()
    pool.apply_workload("Deployment", "soft", 6)
    assert get_spread_constraints(pool.wait_for_scheduling()["soft"]) == set()
    assert fetch_dropped_count() == initial_count + 6
    lines = wait_until(
        lambda: [line for line in cluster.server.read_log("mutate") if line.get("namespace") == pool.name]
    )
    assert lines[0]["droppedLevels"] == [ZONE_LABEL]

    pools.configure_with_rbac(cluster, spread=HARD_ZONE_SPREAD)
    pool.apply_workload("Deployment", "hard", 4)
    pods = pool.wait_for_scheduling()["hard"]
    assert (pool.format_zones(pods), get_spread_constraints(pods), fetch_dropped_count()) == (
        "aabb",
        HARD_CONSTRAINTS,
        initial_count + 6,
    )


def test_stateful_set_has_one_replica_per_zone_when_scaled_during_label_change(cluster):
    pools.configure_with_rbac(cluster)
    pool = SandboxNodePool.from_cluster(cluster, build_uniform_nodes(6))
    pool.add_storage_class()
    pool.add_volumes("abc" * 24)
    for release, replicas in (("1", 1), ("2", 3)):
        for index in range(12):
            pool.apply_workload(
                "StatefulSet", f"db-{index}", replicas, {"release": release}, [pool.build_claim("data")]
            )
        workload_pods = pool.wait_for_scheduling().values()
    assert [(pool.format_zones(pods), get_spread_constraints(pods)) for pods in workload_pods] == [
        ("abc", SOFT_CONSTRAINTS)
    ] * 12


def test_restart_under_hard_constraint_schedules_pods_with_zonal_volumes(cluster):
    def restart_workloads(release):
        pool.apply_workload("StatefulSet", "db", 3, {"release": release}, [pool.build_claim("data")])
        pool.apply_workload("Deployment", "sharing", 3, {"release": release}, volumes=[shared_volume])
        pool.apply_workload("Deployment", "scratch", 2, {"release": release}, volumes=[ephemeral_volume])
        pool.apply_workload("Deployment", "web", 3, {"release": release})
        return {
            name: (pool.format_zones(pods), get_spread_constraints(pods))
            for name, pods in pool.wait_for_scheduling().items()
        }

    pools.configure_with_rbac(cluster)
    pool = SandboxNodePool.from_cluster(cluster, build_uniform_nodes(3))
    pool.add_storage_class()
    for index, zone in enumerate("aab"):
        pool.add_volumes(zone, claimRef={"namespace": pool.name, "name": f"data-db-{index}"})
    pool.add_volumes("c" * 5)
    cluster.api.create(pool.build_claim("shared"))
    shared_volume = {"name": "data", "persistentVolumeClaim": {"claimName": "shared"}}
    ephemeral_volume = {"name": "data", "ephemeral": {"volumeClaimTemplate": {"spec": pool.build_claim("")["spec"]}}}
    restart_workloads("1")
    pools.configure_with_rbac(cluster, spread=HARD_ZONE_SPREAD)
    assert restart_workloads("2") == {
        "db": ("aab", SOFT_CONSTRAINTS),
        "sharing": ("ccc", SOFT_CONSTRAINTS),
        "scratch": ("cc", SOFT_CONSTRAINTS),
        "web": ("abc", HARD_CONSTRAINTS),
    }


def test_constraint_stays_hard_only_when_volume_can_be_provisioned_in_any_zone(cluster):
    pools.configure_with_rbac(cluster, spread=HARD_ZONE_SPREAD)
    unrestricted_pool, restricted_pool, classless_pool = (
        SandboxNodePool.from_cluster(cluster, build_uniform_nodes(3)) for _ in range(3)
    )
    unrestricted_pool.add_storage_class()
    unrestricted_pool.add_volumes("aaabbbccc")
    restricted_pool.add_storage_class(
        allowedTopologies=[{"matchLabelExpressions": [{"key": ZONE_LABEL, "values": ["a", "b"]}]}]
    )
    for pool in (restricted_pool, classless_pool):
        pool.add_volumes("aab")
    for pool in (unrestricted_pool, restricted_pool, classless_pool):
        pool.apply_workload("StatefulSet", "db", 3, claims=[pool.build_claim("data")])
    placements = [
        (pool.format_zones(pods := pool.wait_for_scheduling()["db"]), get_spread_constraints(pods))
        for pool in (unrestricted_pool, restricted_pool, classless_pool)
    ]
    assert placements == [("abc", HARD_CONSTRAINTS), ("aab", SOFT_CONSTRAINTS), ("aab", SOFT_CONSTRAINTS)]


def test_replicas_sharing_resource_claim_are_scheduled_under_hard_constraint(cluster):
    def create_resource(path, kind, spec):
        manifest = {"apiVersion": "resource.k8s.io/v1", "kind": kind, "metadata": {"name": "gpu"}, "spec": spec}
        cluster.api.request("POST", f"/apis/resource.k8s.io/v1/{path}", manifest).require_body()

    if not cluster.api.request("GET", "/apis/resource.k8s.io/v1").ok:
        pytest.skip("ResourceClaims require Kubernetes 1.34")
    pools.configure_with_rbac(cluster, spread=HARD_ZONE_SPREAD)
    pool = SandboxNodePool.from_cluster(cluster, build_uniform_nodes(3))
    devices = {"pool": {"name": "gpu", "generation": 1, "resourceSliceCount": 1}, "devices": [{"name": "gpu"}]}
    create_resource("deviceclasses", "DeviceClass", {})
    create_resource(
        "resourceslices", "ResourceSlice", {"driver": "example.com", "nodeName": min(pool.nodes), **devices}
    )
    requests = [{"name": "gpu", "exactly": {"deviceClassName": "gpu"}}]
    create_resource(f"namespaces/{pool.name}/resourceclaims", "ResourceClaim", {"devices": {"requests": requests}})
    pool.apply_workload("Deployment", "model", 3, resourceClaims=[{"name": "gpu", "resourceClaimName": "gpu"}])
    pods = pool.wait_for_scheduling()["model"]
    assert (pool.format_zones(pods), get_spread_constraints(pods)) == ("aaa", SOFT_CONSTRAINTS)


@pytest.mark.parametrize("owner_key", ["StatefulSet", "StatefulSet.apps.kruise.io"])
def test_openkruise_and_builtin_stateful_sets_are_both_spread(cluster, owner_key):
    pools.configure_with_rbac(cluster, spread={"owners": {owner_key: ["set"]}})
    pool = SandboxNodePool.from_cluster(
        cluster, [*[NodeTemplate("a")] * 3, NodeTemplate("b", utilization=0.3), NodeTemplate("c", utilization=0.3)]
    )
    pool.apply_workload("StatefulSet", "built-in", 3)
    # This owner has the kind and name of the built-in StatefulSet, and must not be confused with it.
    owner = {"apiVersion": "apps.kruise.io/v1beta1", "kind": "StatefulSet", "name": "built-in", "uid": "1"}
    labels = {"app": "kruise", "set": "x"}
    for index in range(3):
        pod = builders.build_pod(
            f"kruise-{index}", pool.name, SMALL_CONTAINER, labels=labels, nodeSelector={"pool": pool.name}
        )
        pod["metadata"]["ownerReferences"] = [owner | {"controller": True}]
        cluster.api.create(pod)
    pool.expect_replicas("kruise", 3)
    workload_pods = pool.wait_for_scheduling().values()
    placements = [(pool.format_zones(pods), get_spread_constraints(pods)) for pods in workload_pods]
    assert placements == [("abc", SOFT_CONSTRAINTS)] * 2


def test_spread_degrades_and_doctor_reports_it_when_permissions_are_missing(cluster):
    def revoke_permissions(*resources):
        for role in cluster.api.list_objects("ClusterRole"):
            if role["metadata"]["name"].startswith(APP_NAME):
                rules = [rule for rule in role["rules"] if rule["resources"][0] not in resources]
                cluster.api.patch("ClusterRole", role["metadata"]["name"], "", {"rules": rules}).require_body()

    pools.configure_with_rbac(cluster, spread=HARD_ZONE_SPREAD)
    # An open watch continues after its permission is revoked.
    with stop_webhook_temporarily(cluster):
        revoke_permissions("replicationcontrollers", "persistentvolumeclaims")
    pool = SandboxNodePool.from_cluster(cluster, build_uniform_nodes(3))
    pool.add_storage_class()
    pool.add_volumes("abc")
    pool.apply_workload("ReplicationController", "old", 2)
    pool.apply_workload("StatefulSet", "db", 1, claims=[pool.build_claim("data")])
    pool.apply_workload("Deployment", "web", 2)
    assert {name: get_spread_constraints(pods) for name, pods in pool.wait_for_scheduling().items()} == {
        "old": set(),
        "db": SOFT_CONSTRAINTS,
        "web": HARD_CONSTRAINTS,
    }
    # doctor cannot determine the ServiceAccount to check while a webhook configuration has an external URL.
    cluster.unregister_webhooks()
    output = normalize_whitespace(run_cli("doctor", f"--kubeconfig={cluster.control_plane.kubeconfig}").stdout)
    cluster.server.register_webhooks(cluster.control_plane)
    assert "get, list, watch replicationcontrollers" in output
    assert "get persistentvolumeclaims" in output


def test_karpenter_is_detected_by_api_group_before_it_has_nodes(cluster):
    """This must be the last test of the module, because it leaves the Karpenter CRD installed."""

    def fetch_injected_constraints():
        return get_spread_constraints([cluster.api.create(pod, dry_run=True)])

    pools.configure_with_rbac(cluster)
    pool = SandboxNodePool.from_cluster(cluster, build_uniform_nodes(3))
    pod = build_pod_from_manifest(
        builders.build_workload("Deployment", "web", pool.name, nodeSelector={"pool": pool.name}), pool.name
    )
    assert fetch_injected_constraints() == SOFT_CONSTRAINTS
    definition = {
        "group": "karpenter.sh",
        "scope": "Cluster",
        "names": {"kind": "NodePool", "plural": "nodepools"},
        "versions": [
            {"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": {"type": "object"}}}
        ],
    }
    path, name = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", "nodepools.karpenter.sh"
    cluster.api.request("POST", path, {"metadata": {"name": name}, "spec": definition}).require_body()
    wait_until(lambda: not fetch_injected_constraints(), timeout=30)
    pools.configure_with_rbac(cluster, spread={"levels": [{"topologyKey": ZONE_LABEL}]})
    assert fetch_injected_constraints() == {(ZONE_LABEL, "ScheduleAnyway")}
