"""Moves during which another client evicts pods."""

from concurrent.futures import ThreadPoolExecutor

from tests.support.moves import (
    MANUAL_READINESS,
    MOVE_CONFIG,
    assert_only_desired_pods,
    build_deployment,
    concentrate_in_rack_a,
    create_budget,
    list_pod_names,
    list_standbys,
    mark_pods_ready,
    run_kubectl,
    set_nodes_unschedulable,
    wait_for_event,
    wait_for_old_pod_name,
    wait_for_standby,
    wait_until_rebalanced,
)
from tests.support.upkeep import build_upkeep_config, is_pod_ready, list_pods, list_rack_nodes, record_pod_events
from tests.support.wait import wait_until
from webhook.api.kinds import build_api_path
from webhook.sandbox.fake_kubelet import READY_AFTER_ANNOTATION, set_pod_readiness

# Each requires three of four replicas.
BUDGETS = {
    "min-count": {"minAvailable": 3},
    "min-percent": {"minAvailable": "75%"},
    "max-count": {"maxUnavailable": 1},
    "max-percent": {"maxUnavailable": "25%"},
}


def try_evict_pod(cluster, namespace, name):
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
    return cluster.api.request("POST", build_api_path("Pod", namespace, name) + "/eviction", eviction).ok


def test_rolling_drain_of_all_nodes_succeeds_during_moves(cluster, namespace):
    deployments = [
        # Its standby is never ready, so that the first drain is certain to find one.
        build_deployment("web", namespace, MANUAL_READINESS),
        *(build_deployment(f"app-{index}", namespace, {READY_AFTER_ANNOTATION: "0.5"}) for index in range(4)),
    ]
    with concentrate_in_rack_a(cluster, *deployments):
        create_budget(cluster, namespace, "app-0", maxUnavailable=1)
    first_node = wait_for_standby(cluster, namespace)["spec"]["nodeName"]
    for index, name in enumerate(dict.fromkeys([first_node, *list_rack_nodes(cluster, "a", "b", "c")])):
        if index == 1:  # The second drain finds the old pod of a move, or its sibling.
            wait_for_standby(cluster, namespace)
        run_kubectl(cluster, "drain", name, "--timeout=90s")
        set_nodes_unschedulable(cluster, [name], False)
        if index:
            mark_pods_ready(cluster, namespace)
    wait_until_rebalanced(cluster, namespace)


def test_standby_is_handed_over_at_once_when_another_client_evicts_old_pod(cluster, namespace):
    deployment = build_deployment("web", namespace, MANUAL_READINESS)
    with concentrate_in_rack_a(cluster, deployment):
        pass
    standby, old_pod_name = wait_for_standby(cluster, namespace), wait_for_old_pod_name(cluster, namespace)
    # A ReplicaSet deletes a Pending pod before a Running one, and so keeps the standby.
    set_pod_readiness(cluster.api, standby["metadata"], is_ready=False)
    assert try_evict_pod(cluster, namespace, old_pod_name)
    assert wait_for_event(cluster, namespace, "Moved").endswith("another client deleted the old pod")
    set_pod_readiness(cluster.api, standby["metadata"])
    cluster.configure(**build_upkeep_config("order"))
    assert_only_desired_pods(cluster, namespace)
    assert standby["metadata"]["name"] in list_pod_names(cluster, namespace)


def test_budgets_hold_when_evictions_rely_on_standby_that_is_rolled_back(cluster, namespace):
    deployments = [build_deployment(app, namespace, MANUAL_READINESS, replicas=4) for app in BUDGETS]
    with concentrate_in_rack_a(cluster, *deployments):
        for app, spec in BUDGETS.items():
            create_budget(cluster, namespace, app, **spec)
        original_names = {app: list_pod_names(cluster, namespace, app) for app in BUDGETS}

    def evict_siblings(app):
        """Evict the old pod's three siblings concurrently: one without the standby, and one more with it."""
        standby = wait_for_standby(cluster, namespace, app)
        siblings = original_names[app] - {wait_for_old_pod_name(cluster, namespace, app)}

        def count_remaining_siblings():
            with ThreadPoolExecutor() as pool:
                list(pool.map(lambda name: try_evict_pod(cluster, namespace, name), siblings))
            return len(siblings & list_pod_names(cluster, namespace))

        wait_until(lambda: count_remaining_siblings() == 2)
        set_pod_readiness(cluster.api, standby["metadata"])
        wait_until(lambda: count_remaining_siblings() == 1)
        return standby["metadata"]["name"]

    with record_pod_events(cluster, namespace) as recorder:
        standby_names = set(map(evict_siblings, BUDGETS))
        cluster.configure(**build_upkeep_config("order"))
        wait_until(lambda: not list_standbys(cluster, namespace) and len(list_pods(cluster, namespace)) == 16)
        assert standby_names <= {pod["metadata"]["name"] for pod in list_pods(cluster, namespace) if is_pod_ready(pod)}
        cluster.configure(**MOVE_CONFIG)
        wait_until_rebalanced(cluster, namespace)
    assert recorder.compute_min_ready_count() == 3
    # The test's own evictions, which also shows that the recorder detects what other tests rule out.
    assert recorder.availability_drops == 2 * len(BUDGETS)
    assert {f"{app}: Available=False" for app in BUDGETS} <= set(recorder.condition_changes)
