"""Tests that the scheduler, the disruption controller and the API server do what `check` predicts."""

from collections import Counter

import pytest

from tests.support.budgets import BUDGET_CASES, build_budget
from tests.support.reports import get_finding_ids, join_finding_messages, run_json_report
from tests.support.wait import wait_until
from tests.support.webhook_cluster import WebhookCluster
from webhook.api.annotations import SPREAD_ANNOTATION
from webhook.api.selectors import HOSTNAME_LABEL, ZONE_LABEL
from webhook.sandbox import builders
from webhook.sandbox.builders import build_container
from webhook.sandbox.workloads import wait_for_rollouts


@pytest.fixture(scope="module")
def cluster(kubernetes):
    with WebhookCluster.start(kubernetes, controllers=True) as cluster:
        for zone in "ab":
            cluster.api.create(builders.build_node(zone, {ZONE_LABEL: zone}))
        yield cluster


def check_and_create(cluster, *manifests):
    """Create `manifests`, and return the results of `check` for them by name."""
    options = ("--cluster", f"--kubeconfig={cluster.control_plane.kubeconfig}")
    report = run_json_report("check", "-", *options, stdin=list(manifests))
    for manifest in manifests:
        cluster.api.create(manifest)
    return report["by_name"]


def list_pods(cluster, namespace, app):
    return cluster.api.list_objects("Pod", namespace, labelSelector=f"app={app}")


def wait_for_placement(cluster, namespace, app, replica_count):
    """Return the pod count by node once the scheduler has tried every pod. Unschedulable pods count as None."""

    def count_pods_if_tried():
        pods = [pod for pod in list_pods(cluster, namespace, app) if pod["status"].get("conditions")]
        return len(pods) == replica_count and Counter(pod["spec"].get("nodeName") for pod in pods)

    return wait_until(count_pods_if_tried)


def test_scheduler_leaves_predicted_pod_count_pending_when_domains_are_too_few(cluster):
    namespace = cluster.create_namespace()
    constraint = {"topologyKey": ZONE_LABEL, "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule", "minDomains": 3}
    constraint["labelSelector"] = {"matchLabels": {"app": "web"}}
    deployment = builders.build_workload(
        "Deployment", "web", namespace, replicas=5, topologySpreadConstraints=[constraint]
    )
    assert "3 of 5 replicas stay Pending" in join_finding_messages(check_and_create(cluster, deployment)["web"])
    assert wait_for_placement(cluster, namespace, "web", 5) == {"a": 1, "b": 1, None: 3}


def test_scheduler_ignores_empty_selector_unless_match_label_keys_extend_it(cluster):
    namespace = cluster.create_namespace()
    constraint = {
        "topologyKey": HOSTNAME_LABEL,
        "maxSkew": 1,
        "whenUnsatisfiable": "DoNotSchedule",
        "labelSelector": {},
    }
    preference = {"matchExpressions": [{"key": ZONE_LABEL, "operator": "In", "values": ["a"]}]}
    terms = [{"weight": 100, "preference": preference}]
    deployments = [
        builders.build_workload(
            "Deployment",
            name,
            namespace,
            replicas=4,
            affinity={"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": terms}},
            topologySpreadConstraints=[constraint | fields],
        )
        for name, fields in (("empty", {}), ("extended", {"matchLabelKeys": ["app"]}))
    ]
    for deployment in deployments:  # Only the declared constraint may spread the pods.
        deployment["spec"]["template"]["metadata"]["annotations"] = {SPREAD_ANNOTATION: "off"}
    results = check_and_create(cluster, *deployments)
    assert (get_finding_ids(results["empty"]), get_finding_ids(results["extended"])) == (
        ["spread/selector-mismatch"],
        [],
    )
    assert wait_for_placement(cluster, namespace, "empty", 4) == {"a": 4}
    assert wait_for_placement(cluster, namespace, "extended", 4) == {"a": 2, "b": 2}


def test_eviction_is_denied_exactly_when_check_warns_about_budget(cluster):
    namespace, api = cluster.create_namespace(), cluster.api
    manifests = [
        builders.build_workload("Deployment", "overlap", namespace, replicas=2),
        *(build_budget(name, namespace, "overlap", maxUnavailable=1) for name in ("first", "second")),
    ]
    for index, (spec, replica_count, _) in enumerate(BUDGET_CASES):
        manifests.append(builders.build_workload("Deployment", f"app-{index}", namespace, replicas=replica_count))
        manifests.append(build_budget(f"app-{index}", namespace, **spec))
    results = check_and_create(cluster, *manifests)
    wait_for_rollouts(api, namespace)

    def are_budgets_current():
        return all(
            budget["status"]["currentHealthy"] == len(list_pods(cluster, namespace, app))
            for budget in api.list_objects("PodDisruptionBudget", namespace)
            for app in budget["spec"]["selector"]["matchLabels"].values()
        )

    def evict_pod(app):
        name = list_pods(cluster, namespace, app)[0]["metadata"]["name"]
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        return api.request("POST", f"/api/v1/namespaces/{namespace}/pods/{name}/eviction", eviction).status

    wait_until(are_budgets_current)
    assert {(*get_finding_ids(result), evict_pod(name)) for name, result in results.items()} == {
        (201,),
        ("budget/blocks-drain", 429),
        ("budget/overlap", 500),
    }


def test_api_server_admits_pod_level_limit_below_default_only_with_repair(cluster, kubernetes):
    if kubernetes < "1.34":
        pytest.skip("this version has no pod-level resources")
    namespace = cluster.create_namespace()
    cluster.api.create(builders.build_limit_range("team", namespace, default={"cpu": "500m"}))
    pod = builders.build_pod("web", namespace, *map(build_container, "ab"), resources={"limits": {"cpu": "200m"}})

    def get_admitted_resources():
        response = cluster.api.try_create(pod, dry_run=True)
        return [container["resources"] for container in response.body["spec"]["containers"]] if response.ok else None

    cluster.configure(limits={"repair": False})
    wait_until(lambda: cluster.api.try_create(pod, dry_run=True).status == 422)
    cluster.configure()
    expected = [{"requests": {"cpu": "100m"}, "limits": {"cpu": "200m"}}] * 2
    assert wait_until(get_admitted_resources) == expected
    predicted_pod = check_and_create(cluster, pod)["web"]["pod"]
    assert [container["resources"] for container in predicted_pod["spec"]["containers"]] == expected
