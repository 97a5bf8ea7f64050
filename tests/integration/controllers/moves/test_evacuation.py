"""`upkeep.evictFirst` and evacuation, on workloads that are shaped like widely used charts."""

import threading
from collections import Counter
from contextlib import suppress
from datetime import datetime
from functools import partial

import pytest

from tests.support import chart_workloads as charts
from tests.support.moves import (
    build_deployment,
    build_slow_stopping_container,
    delete_workloads,
    get_app,
    list_event_messages,
    run_kubectl,
    set_nodes_unschedulable,
    wait_for_event,
)
from tests.support.scenarios.evacuation import (
    CONFIG,
    EVACUATION_ONLY_CONFIG,
    compute_ready_deficits,
    create_workloads,
    get_zone,
    run_evacuation,
    start_zonal_cluster,
    wait_for_replicas,
)
from tests.support.upkeep import (
    SMALL_CONTAINER,
    count_pod_api_requests,
    delete_filler_pods,
    find_skewed_apps,
    list_rack_nodes,
    record_pod_events,
)
from tests.support.wait import wait_until
from tests.support.webhook_cluster import list_logged_problems
from webhook.api.selectors import HOSTNAME_LABEL, ZONE_LABEL
from webhook.sandbox import builders
from webhook.sandbox.fake_kubelet import READY_AFTER_ANNOTATION, set_pod_readiness
from webhook.sandbox.workloads import fail_nodes, restore_nodes


@pytest.fixture(scope="module")
def cluster(kubernetes):
    with start_zonal_cluster(kubernetes) as cluster:
        yield cluster


@pytest.fixture
def namespace(cluster):
    cluster.configure(**EVACUATION_ONLY_CONFIG)
    yield (name := cluster.create_namespace())
    print(*cluster.find_log_lines(f"{name}/"), *cluster.find_log_lines("evacuation: "), sep="\n")
    delete_workloads(cluster, name)
    for kind in ("Deployment", "PodDisruptionBudget"):
        cluster.api.delete(kind, namespace="kube-system")
    set_nodes_unschedulable(cluster, nodes := list_rack_nodes(cluster, "a", "b", "c"), False)
    restore_nodes(cluster.api, nodes)
    delete_filler_pods(cluster, nodes)


def count_evictions(cluster):
    return count_pod_api_requests(cluster, "POST", "eviction")


def count_steered_successors(replica, namespace):
    """Return how many pods of ReplicaSets and StatefulSets `replica` has given a preferred node affinity."""
    reviews = replica.read_log(f'"namespace":"{namespace}"')
    return Counter(line["user"].rpartition(":")[2] for line in reviews if "steer" in line.get("rules", ()))


def test_chart_workloads_are_rebalanced_within_budgets_when_lost_zone_returns(cluster, namespace):
    required, own_zone = charts.build_required_anti_affinity, charts.build_soft_constraint
    surging = [
        charts.build_chart_deployment("plain", namespace, replicas=6),
        charts.build_chart_deployment("preferred", namespace, charts.build_preferred_anti_affinity),
        charts.build_chart_deployment("required", namespace, required),
    ]
    evicted = [
        charts.build_chart_deployment("required-no-surge", namespace, required, spec=charts.NO_SURGE, replicas=6),
        charts.build_chart_deployment("own-zone-no-surge", namespace, own_zone, required, spec=charts.NO_SURGE),
        charts.build_chart_deployment("recreate", namespace, spec=charts.RECREATE),
        charts.build_stateful_set("members", namespace, replicas=6),
        charts.build_stateful_set("members-own-zone", namespace, own_zone),
        charts.build_stateful_set("members-hostname", namespace, partial(own_zone, topology_key=HOSTNAME_LABEL)),
        *charts.build_stateful_set_with_volumes("regional-volumes", namespace, ["abc"] * 3),
    ]
    unmovable = [
        charts.build_stateful_set("all-required", namespace),
        *charts.build_stateful_set_with_volumes("zonal-volumes", namespace, "aab"),
    ]
    replica_counts = charts.get_replica_counts(surging + evicted + unmovable)
    create_workloads(cluster, [charts.build_chart_deployment("system", "kube-system", own_zone)])
    create_workloads(cluster, surging + evicted + unmovable, **{"all-required": {"minAvailable": 3}})
    fail_nodes(cluster.api, lost_nodes := list_rack_nodes(cluster, "c"))
    wait_for_replicas(cluster, "kube-system", {"system": 3}, lambda pods: "c" not in map(get_zone, pods))
    pods = wait_for_replicas(cluster, namespace, replica_counts, lambda pods: "c" not in map(get_zone, pods))
    initial_eviction_count = count_evictions(cluster)
    initial_steered_counts = [count_steered_successors(replica, namespace) for replica in cluster.replicas]

    def count_excess_pods(manifests):
        """Return the minimum number of moves that gives each zone a third of each workload's replicas."""
        counts = Counter((get_app(pod), get_zone(pod)) for pod in pods)
        apps = charts.get_replica_counts(manifests)
        return sum(max(count - apps[app] // 3, 0) for (app, _), count in counts.items() if app in apps)

    def is_rebalanced(current_pods):
        return find_skewed_apps(cluster, namespace, pods=current_pods) == {"all-required", "zonal-volumes"}

    with record_pod_events(cluster, namespace) as recorder:
        restore_nodes(cluster.api, lost_nodes)
        cluster.configure(**CONFIG)
        wait_for_replicas(cluster, namespace, replica_counts, is_rebalanced)
        assert "PodDisruptionBudget" in wait_for_event(cluster, namespace, "MoveSkipped", "all-required")
        move_count = count_excess_pods(surging + evicted)
        wait_until(lambda: len(list_event_messages(cluster, namespace, "Moved")) == move_count)
    assert compute_ready_deficits(recorder, replica_counts) == dict.fromkeys(charts.get_replica_counts(evicted), 1)
    assert count_evictions(cluster) - initial_eviction_count == count_excess_pods(evicted)
    assert len(recorder.seen_uids) == len(pods) + move_count
    assert list_event_messages(cluster, namespace, "MoveUndone") == []
    assert "c" not in map(get_zone, wait_for_replicas(cluster, "kube-system", {"system": 3}))
    for replica, initial_counts in zip(cluster.replicas, initial_steered_counts, strict=True):
        steered_counts = count_steered_successors(replica, namespace) - initial_counts
        assert steered_counts.keys() >= {"replicaset-controller", "statefulset-controller"}
        assert list_logged_problems(replica) == []


def test_evict_first_backs_off_when_successor_is_in_no_better_domain(cluster, namespace):
    # The planner does not read the anti-affinity of other namespaces, which here keeps `web` in zone a.
    repelling_fields = charts.build_required_anti_affinity("web", ZONE_LABEL)
    [term] = repelling_fields["affinity"]["podAntiAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
    term["namespaces"] = [namespace]
    for zone in "bc":
        node_name = list_rack_nodes(cluster, zone)[0]
        cluster.api.create(builders.build_pod(zone, "default", SMALL_CONTAINER, nodeName=node_name, **repelling_fields))
    create_workloads(cluster, [charts.build_chart_deployment("web", namespace, spec=charts.RECREATE)])
    leader, initial_eviction_count = cluster.wait_for_leader(), count_evictions(cluster)

    def list_log_times(text):
        return [datetime.fromisoformat(line["time"]) for line in leader.read_log(f"{namespace}/web: {text}")]

    with record_pod_events(cluster, namespace) as recorder:
        cluster.configure(**CONFIG)
        wait_until(lambda: len(list_log_times("the move of pod")) >= 3, 60)
        cluster.api.delete("Pod", namespace="default")
        wait_for_replicas(cluster, namespace, {"web": 3}, lambda pods: set(map(get_zone, pods)) == set("abc"))
    failure_times, eviction_times = list_log_times("the move of pod"), list_log_times("evicted pod")
    # Lower bounds, which a slow machine cannot violate.
    for index, failure_time in enumerate(failure_times):
        assert (eviction_times[index + 1] - failure_time).total_seconds() >= 2**index
    assert all("in no better domain" in message for message in list_event_messages(cluster, namespace, "MoveUndone"))
    assert count_evictions(cluster) - initial_eviction_count == len(failure_times) + 2
    assert compute_ready_deficits(recorder, {"web": 3}) == {"web": 1}


def test_taint_evacuates_every_movable_pod_and_its_removal_restores_spread(cluster, namespace):
    run_evacuation(cluster, namespace, chart_count=3)


def test_evacuation_replaces_unready_pods_when_zone_is_impaired(cluster, namespace):
    pods = create_workloads(cluster, [charts.build_chart_deployment("web", namespace, replicas=9)])
    impaired_pods = [pod for pod in pods if get_zone(pod) == "c"]
    assert len(impaired_pods) > 1
    for pod in impaired_pods:
        set_pod_readiness(cluster.api, pod["metadata"], is_ready=False)
    with record_pod_events(cluster, namespace) as recorder:
        set_nodes_unschedulable(cluster, list_rack_nodes(cluster, "c"), True)
        wait_for_replicas(cluster, namespace, {"web": 9})
    # No ready pod was deleted, and each standby replaced one unready pod.
    ready_counts = list(map(len, recorder.ready_snapshots["web"]))
    assert ready_counts == list(range(10 - len(impaired_pods), 10))
    assert len(recorder.seen_uids) == 9 + len(impaired_pods)


def test_cordon_moves_only_evicted_pod_when_anti_affinity_allows_no_standby(cluster, namespace):
    one_per_zone = partial(charts.build_required_anti_affinity, topology_key=ZONE_LABEL)
    # Its successor is unschedulable until the evicted pod has terminated.
    container = build_slow_stopping_container(2)
    workloads = [
        charts.build_chart_deployment("surging", namespace, one_per_zone),
        charts.build_chart_deployment("evicted", namespace, one_per_zone, spec=charts.NO_SURGE, container=container),
    ]
    pods_in_c = {get_app(pod): pod for pod in create_workloads(cluster, workloads) if get_zone(pod) == "c"}
    with record_pod_events(cluster, namespace) as recorder:
        set_nodes_unschedulable(cluster, {pod["spec"]["nodeName"] for pod in pods_in_c.values()}, True)
        message = wait_for_event(cluster, namespace, "MoveSkipped", "surging")
        wait_for_event(cluster, namespace, "Moved", "evicted")
    assert message.startswith(f"cannot evacuate pod {pods_in_c['surging']['metadata']['name']}: ")
    assert message.endswith(f"anti-affinity on {ZONE_LABEL} while the old pod runs")
    assert (len(recorder.seen_uids), list_event_messages(cluster, namespace, "MoveUndone")) == (7, [])


def test_drain_of_single_replica_completes_with_ready_endpoint_when_budget_blocks_eviction(cluster, namespace):
    ready_pod_names = []

    def watch_endpoint_slices():
        with suppress(Exception):  # The watch fails when the API server stops.
            for endpoint_slice in cluster.api.watch_objects("EndpointSlice"):
                if endpoint_slice["metadata"]["namespace"] == namespace:
                    endpoints = endpoint_slice.get("endpoints") or ()
                    ready_pod_names.append(
                        [item["targetRef"]["name"] for item in endpoints if item["conditions"]["ready"]]
                    )

    deployment = build_deployment("web", namespace, {READY_AFTER_ANNOTATION: "1"}, replicas=1)
    [old_pod] = create_workloads(cluster, [deployment], web={"minAvailable": 1})
    service_spec = {"selector": {"app": "web"}, "ports": [{"port": 80}]}
    cluster.api.create(builders.build_manifest("Service", "web", namespace, spec=service_spec))
    threading.Thread(target=watch_endpoint_slices, daemon=True).start()
    wait_until(lambda: ready_pod_names[-1:] == [[old_pod["metadata"]["name"]]])
    del ready_pod_names[:-1]

    node_name = old_pod["spec"]["nodeName"]
    # The selector omits the bare pod that produces the node's utilization.
    run_kubectl(cluster, "drain", node_name, "--pod-selector=app", "--timeout=90s")
    [new_pod] = wait_for_replicas(cluster, namespace, {"web": 1})
    assert new_pod["spec"]["nodeName"] != node_name
    assert new_pod["metadata"]["name"] in wait_for_event(cluster, namespace, "Moved")
    wait_until(lambda: ready_pod_names[-1] == [new_pod["metadata"]["name"]])
    assert [] not in ready_pod_names
