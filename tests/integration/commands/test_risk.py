"""The server, `topology` and `audit` agree on what is skewed and at risk, and their remediations work."""

import re

import pytest

from tests.support.reports import get_finding_ids, run_audit, run_json_report, run_text_report
from tests.support.scenarios import risk
from tests.support.scenarios.risk import add_zone_nodes, build_app, build_bound_stateful_set, deploy_apps
from tests.support.scenarios.zone_outage import build_zonal_volume
from tests.support.upkeep import list_pods, start_rollout
from tests.support.wait import wait_until
from tests.support.webhook_cluster import WebhookCluster
from webhook.api.annotations import SPREAD_ANNOTATION
from webhook.api.selectors import HOSTNAME_LABEL, ZONE_LABEL
from webhook.documents.parser import parse_documents
from webhook.sandbox import builders

SETTINGS = {"metrics": {"namespaceLabel": True}}
AT_RISK = "availability/at-risk"


@pytest.fixture(scope="module")
def cluster(kubernetes):
    """One replica, with the shipped permissions for `move`."""
    with WebhookCluster.start(
        kubernetes, use_rbac=True, settings={"upkeep": {"action": "move"}}, controllers=True
    ) as started:
        yield started


@pytest.fixture
def namespace(cluster):
    """A namespace in a cluster without nodes."""
    cluster.configure(**SETTINGS)
    name = cluster.create_namespace()
    yield name
    for kind in ("Deployment", "ReplicaSet", "StatefulSet", "Job", "Pod"):
        cluster.api.delete(kind, namespace=name)
    cluster.api.delete("Node")


def run_topology(cluster, namespace):
    return run_json_report("topology", "-n", namespace, "--strict", f"--kubeconfig={cluster.control_plane.kubeconfig}")


def assert_all_agree(cluster, namespace, at_risk, skewed=None):
    """Assert that both commands name exactly these workloads and that the server counts them. Return the reports."""
    topology, audit = run_topology(cluster, namespace), run_audit(cluster, namespace, "--strict")
    if skewed is None:
        skewed = {result["name"] for result in topology["results"] if result["skewed"]}
    for names, field, finding_id, metric in (
        (at_risk, "atRisk", AT_RISK, "podwright_workloads_at_risk"),
        (skewed, "skewed", "spread/skewed", "podwright_workloads_skewed"),
    ):
        assert {result["name"] for result in topology["results"] if result[field]} == names
        assert {result["name"] for result in audit["results"] if finding_id in get_finding_ids(result)} == names
        wait_until(lambda names=names, metric=metric: cluster.fetch_metric(metric, namespace=namespace) == len(names))
    assert topology["status"] == bool(at_risk or skewed)
    assert audit["status"] >= topology["status"]
    return topology, audit


def build_term(name, topology_key, **fields):
    return {"labelSelector": {"matchLabels": {"app": name}}, "topologyKey": topology_key, **fields}


def build_affinity(field, name, topology_key):
    return {field: {"requiredDuringSchedulingIgnoredDuringExecution": [build_term(name, topology_key)]}}


def build_constraints(name, topology_key, max_skew=1):
    return [build_term(name, topology_key, maxSkew=max_skew, whenUnsatisfiable="ScheduleAnyway")]


def test_skew_excludes_workloads_that_cannot_be_placed_better(cluster, namespace):
    gpu_node = builders.build_node("a0", {ZONE_LABEL: "a"}, cpu="64")
    gpu_node["status"]["allocatable"]["example.com/gpu"] = "8"
    cluster.api.create(gpu_node)
    add_zone_nodes(cluster.api, "a1", "a2", "a3")
    manifests = [
        build_app("gpu", namespace, 3, container=builders.build_container(limits={"example.com/gpu": "1"})),
        build_app("large", namespace, 3, container=builders.build_container(requests={"cpu": "12"})),
        build_app("affinity", namespace, 3, affinity=build_affinity("podAffinity", "affinity", ZONE_LABEL)),
        build_app("opted-out", namespace, 3, annotations={SPREAD_ANNOTATION: "off"}),
        build_app("job", namespace, 3, "Job", topologySpreadConstraints=build_constraints("job", ZONE_LABEL)),
        build_app("hostname", namespace, 3, topologySpreadConstraints=build_constraints("hostname", HOSTNAME_LABEL)),
        build_app("unmovable", namespace, 3, annotations={"karpenter.sh/do-not-disrupt": "true"}),
        build_app("stream", namespace, 1),
    ]
    deploy_apps(cluster, namespace, manifests, 22)
    add_zone_nodes(cluster.api, "b0", "c0")
    owner = {"apiVersion": "apps/v1", "kind": "Deployment", "name": "stream"}
    owner["uid"] = cluster.api.get("Deployment", "stream", namespace)["metadata"]["uid"]
    worker_container = builders.build_container(limits={"memory": "1Gi"})
    databases = {f"db-{index}" for index in range(6)}
    manifests = [
        build_app("exclusive", namespace, 6, affinity=build_affinity("podAntiAffinity", "exclusive", HOSTNAME_LABEL)),
        *risk.build_owned_pods(owner, namespace, "worker", ["a0", "b0", "c0", "a0"], worker_container),
        *(manifest for name in databases for manifest in build_bound_stateful_set(name, namespace, "aab")),
    ]
    deploy_apps(cluster, namespace, manifests, 28)

    skewed = {"hostname", "unmovable"}
    at_risk = {"gpu", "large", "affinity", *skewed, *databases}
    topology, audit = assert_all_agree(cluster, namespace, at_risk, skewed)
    results = topology["by_name"]
    assert {
        name: results[name]["remedy"].removeprefix("as even as it can be: ") for name in ("gpu", "large", "affinity")
    } == {
        "gpu": "its resource requests allow only zone a",
        "large": "its resource requests allow only zone a",
        "affinity": "its required pod affinity allows only zone a",
    }
    assert results["exclusive"]["levels"][0]["domains"] == {"a": 4, "b": 1, "c": 1}
    assert results["unmovable"]["remedy"].startswith("restart it, since")
    assert (results["stream"]["replicas"], results["worker-0"]["kind"]) == (1, "Pod")
    assert [get_finding_ids(audit["by_name"][name]) for name in ("stream", "worker-0")] == [[], []]
    outage = topology["outages"][0]
    assert (outage["domain"], outage["quorumWorkloadsLost"], outage["volumeBound"]) == ("a", 6, 12)

    (policy_report,) = parse_documents(run_text_report(cluster, "audit", namespace, "-o", "policyreport"), "")
    policy_results = policy_report.value["results"]
    assert {result["resources"][0]["name"] for result in policy_results if result["rule"] == AT_RISK} == at_risk
    assert run_text_report(cluster, "audit", namespace).count(f"warning {AT_RISK}") == len(at_risk)
    assert 'Workloads at risk<b class="error">11</b>' in run_text_report(cluster, "audit", namespace, "-o", "html")


@pytest.mark.parametrize("seed", [1, 2])
def test_risk_matches_workloads_that_fail_when_each_zone_is_down(cluster, namespace, seed):
    required_counts = risk.generate_workloads(cluster, namespace, seed, 24)

    def count_ready_replicas():
        """Return the counts once the controllers report the same. An operator's workload has no controller here."""
        counts = risk.count_ready_pods(cluster, namespace)
        owners = [
            owner for kind in ("Deployment", "StatefulSet") for owner in cluster.api.list_objects(kind, namespace)
        ]
        is_current = all(
            owner["status"].get("readyReplicas", 0) == counts[owner["metadata"]["name"]] for owner in owners
        )
        return [counts] if is_current else None

    def list_logged_workloads():
        return set(re.findall(rf"{namespace}/(\S+) is at risk", "\n".join(cluster.find_log_lines("is at risk"))))

    at_risk = {result["name"] for result in run_topology(cluster, namespace)["results"] if result["atRisk"]}
    topology, _ = assert_all_agree(cluster, namespace, at_risk)
    wait_until(lambda: list_logged_workloads() == at_risk)

    failed_by_zone = {}
    for zone in risk.ZONES:
        with risk.simulate_zone_outage(cluster, namespace, zone):
            [counts] = wait_until(count_ready_replicas, 60)
        failed_by_zone[zone] = {
            name for name, required_count in required_counts.items() if counts[name] < required_count
        }
    print(f"\n{len(at_risk)} of {len(required_counts)} workloads are at risk")
    assert set().union(*failed_by_zone.values()) == at_risk
    assert 3 < len(at_risk) < len(required_counts) - 3
    assert all(name in failed_by_zone[topology["by_name"][name]["risk"]["domain"]] for name in at_risk)
    assert {outage["domain"]: outage["survivors"] for outage in topology["outages"]} == {
        zone: len(required_counts) - len(names) for zone, names in failed_by_zone.items()
    }


def add_spare_volumes(cluster, namespace):
    """Add an unbound volume in every zone, to be bound once a pod is scheduled, as a zonal disk provisioner does."""
    fields = {"provisioner": "kubernetes.io/no-provisioner", "volumeBindingMode": "WaitForFirstConsumer"}
    cluster.api.create(builders.build_manifest("StorageClass", "zonal", **fields))
    for zone in risk.ZONES:
        volume, _ = build_zonal_volume(f"spare-{zone}", namespace, zone)
        volume["spec"]["storageClassName"] = "zonal"
        cluster.api.create(volume)


def test_each_remediation_clears_its_finding(cluster, namespace):
    api, managed = cluster.api, {"managed": "true"}

    def configure(move_after, **upkeep):
        override = {"podSelector": {"matchLabels": managed}, "upkeep": {"action": "move", **upkeep}}
        cluster.configure(**SETTINGS, upkeep={"moveAfter": move_after, "maxMoves": 5}, overrides=[override])

    def patch_pod_spec(name, spec):
        api.patch("Deployment", name, namespace, {"spec": {"template": {"spec": spec}}}).require_body()

    def get_risks():
        return {
            result["name"]: result["risk"] for result in run_topology(cluster, namespace)["results"] if result["atRisk"]
        }

    configure("1h")
    add_zone_nodes(api, "a0")
    manifests = [
        build_app("restarted", namespace, 3),
        build_app("moved", namespace, 2, labels=managed),
        build_app("evicted", namespace, 3, "StatefulSet", labels=managed),
        build_app("selective", namespace, 2, nodeSelector={ZONE_LABEL: "a"}),
        build_app("lenient", namespace, 2, topologySpreadConstraints=build_constraints("lenient", ZONE_LABEL, 5)),
    ]
    deploy_apps(cluster, namespace, manifests, 12)
    assert get_risks() == {}, "a single zone gives no result"
    add_zone_nodes(api, "b0")
    manifests = [build_app("two-zones", namespace, 3, "StatefulSet"), *build_bound_stateful_set("db", namespace, "aab")]
    deploy_apps(cluster, namespace, manifests, 6)
    two_zones_risk = get_risks()["two-zones"]
    assert (two_zones_risk["action"], "another zone" in two_zones_risk["remedy"]) == ("addNodes", True)
    assert "; then restart it" in two_zones_risk["remedy"]
    assert get_finding_ids(run_audit(cluster, namespace)).count("availability/two-domains") == 1

    add_zone_nodes(api, "c0")
    manifests = [
        build_app("even", namespace, 4, "StatefulSet"),
        *build_bound_stateful_set("degraded", namespace, "abc"),
    ]
    deploy_apps(cluster, namespace, manifests, 7)
    unready_pod = api.get("Pod", "degraded-0", namespace)
    risk.set_pod_readiness(api, unready_pod, "False")
    expected_actions = {
        "restarted": "restart",
        "two-zones": "restart",
        "moved": "waitForMove",
        "evicted": "enableEvictFirst",
        "db": "recreateVolume",
        "selective": "widenSelector",
        "lenient": "addConstraint",
        "even": "scaleUp",
        "degraded": "restoreReplicas",
    }
    risks = get_risks()
    assert {name: entry["action"] for name, entry in risks.items()} == expected_actions
    assert_all_agree(cluster, namespace, set(expected_actions))

    start_rollout(cluster, namespace, "restarted", "2")
    api.delete("Pod", re.search(r"by deleting pod (\S+)$", risks["two-zones"]["remedy"])[1], namespace)
    configure("1s", evictFirst=True)
    add_spare_volumes(cluster, namespace)
    member, claim = re.search(r"volume of (\S+) .* PersistentVolumeClaim (\S+)", risks["db"]["remedy"]).groups()
    api.delete("PersistentVolumeClaim", claim, namespace)
    api.delete("Pod", member, namespace)
    patch_pod_spec("selective", {"nodeSelector": None})
    patch_pod_spec("lenient", {"topologySpreadConstraints": build_constraints("lenient", ZONE_LABEL)})
    api.patch("StatefulSet", "even", namespace, {"spec": {"replicas": 5}}).require_body()
    risk.set_pod_readiness(api, unready_pod, "True")

    def is_converged():
        pods = list_pods(cluster, namespace)
        is_complete = len(pods) == risk.count_ready_pods(cluster, namespace).total() == 26
        return is_complete and not cluster.fetch_metric("podwright_workloads_at_risk") and not get_risks()

    wait_until(is_converged, 120)
