"""Evacuates zone c with a taint, and returns to it."""

import json
import time
from collections import Counter
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from tests.support import chart_workloads as charts
from tests.support.command import run_podwright
from tests.support.moves import get_app, list_event_messages, run_kubectl, with_move_after
from tests.support.placement import build_hard_constraint
from tests.support.review_router import route_reviews_round_robin
from tests.support.upkeep import (
    SMALL_CONTAINER,
    add_nodes,
    build_upkeep_config,
    create_filler_pods,
    delete_filler_pods,
    find_skewed_apps,
    is_pod_ready,
    list_pods,
    list_rack_nodes,
    record_pod_events,
    start_upkeep_cluster,
)
from tests.support.wait import wait_until
from webhook.api.selectors import ZONE_LABEL
from webhook.sandbox import builders
from webhook.sandbox.builders import RACK_LABEL

EVACUATE_TAINT_KEY = "podwright.dev/evacuate"
CONFIG = build_upkeep_config("move", ZONE_LABEL)
CONFIG["upkeep"] |= {"evictFirst": True, "evacuateTaints": [EVACUATE_TAINT_KEY, "node.kubernetes.io/unschedulable"]}
# Under this config only evacuations start within a test.
EVACUATION_ONLY_CONFIG = with_move_after(CONFIG, "1h")
# One large idle zone, and two small zones at 50% utilization. A node's name starts with its zone.
_NODES = [("a", 32, 0)] * 5 + [("b", 16, 0.5)] * 3 + [("c", 16, 0.5)] * 3
# For each workload that stays in zone c, a part of the reason that the leader must log.
_SKIP_REASONS = {
    "no-disruption": 'PodDisruptionBudget "no-disruption" allows no disruption',
    "annotated": "annotated karpenter.sh/do-not-disrupt",
    "hard-constraint": f"DoNotSchedule constraint on {ZONE_LABEL}",
    "one-per-zone": f"required pod anti-affinity on {ZONE_LABEL}",
    "zonal-volumes": "can attach its volumes",
    "bare": "only the pods of Deployments and StatefulSets",
    "system": "its namespace is exempt",
    None: "its namespace is exempt",  # The pods that produce the nodes' utilization have no app.
}
_STAYING_APPS = {*_SKIP_REASONS, "tolerating"}
_EVICTED_APPS = ("no-surge", "members")


class EvacuationResult(NamedTuple):
    pod_count: int
    tainted_pod_count: int
    move_count: int
    evacuation_seconds: float
    return_move_count: int


@contextmanager
def start_zonal_cluster(version):
    """Yield a cluster of three zones, whose two replicas both answer reviews. Each zone is also one rack."""
    with start_upkeep_cluster(version, EVACUATION_ONLY_CONFIG) as cluster, route_reviews_round_robin(cluster):
        add_nodes(cluster, _NODES, lambda zone, _index: {ZONE_LABEL: zone, RACK_LABEL: zone})
        yield cluster


def list_ready_pods(cluster, *namespaces):
    return [pod for namespace in namespaces for pod in list_pods(cluster, namespace) if is_pod_ready(pod)]


def get_zone(pod):
    return pod["spec"]["nodeName"][0]


def wait_for_replicas(cluster, namespace, replica_counts, condition=lambda _pods: True):
    """Return the pods of the apps in `replica_counts` once exactly those exist, are ready and satisfy `condition`."""

    def find_ready_pods():
        time.sleep(sum(replica_counts.values()) / 300)  # Each list request competes with the control plane for CPU.
        pods = [pod for pod in cluster.api.list_objects("Pod", namespace) if _get_app_label(pod) in replica_counts]
        is_complete = Counter(map(get_app, pods)) == replica_counts and all(map(is_pod_ready, pods))
        return pods if is_complete and condition(pods) else None

    return wait_until(find_ready_pods, 120 + sum(replica_counts.values()))


def create_workloads(cluster, manifests, **budget_specs):
    """Create `manifests` of one namespace with their budgets, and return the ready pods. See `build_budgets`."""
    namespace = manifests[-1]["metadata"]["namespace"]
    for manifest in (*charts.build_budgets(manifests, namespace, **budget_specs), *manifests):
        cluster.api.create(manifest)
    return wait_for_replicas(cluster, namespace, charts.get_replica_counts(manifests))


def compute_ready_deficits(recorder, replica_counts):
    """Return, for each app that ever had fewer ready pods than desired, the largest difference."""
    min_counts = {app: min(map(len, snapshots)) for app, snapshots in recorder.ready_snapshots.items() if snapshots}
    return {app: replica_counts[app] - count for app, count in min_counts.items() if count < replica_counts[app]}


def run_evacuation(cluster, namespace, chart_count):
    """Evacuate `chart_count` chart Deployments of 3 and 6 replicas, and one workload of each special case."""
    cluster.configure(**EVACUATION_ONLY_CONFIG)
    replica_counts = _create_scenario(cluster, namespace, chart_count)
    pods = list_ready_pods(cluster, namespace, "kube-system")
    tainted_pods = [pod for pod in pods if get_zone(pod) == "c"]
    blocked_pods = [pod for pod in tainted_pods if _get_app_label(pod) in _SKIP_REASONS]
    assert set(map(_get_app_label, tainted_pods)) == {*replica_counts, "system", None}
    staying_uids = {pod["metadata"]["uid"] for pod in tainted_pods if _get_app_label(pod) in _STAYING_APPS}
    move_count, leader = len(tainted_pods) - len(staying_uids), cluster.wait_for_leader()
    taint_zone = partial(run_kubectl, cluster, "taint", "nodes", "-l", f"{ZONE_LABEL}=c")

    def is_evacuated(current_pods):
        return all(pod["metadata"]["uid"] in staying_uids for pod in current_pods if get_zone(pod) == "c")

    with record_pod_events(cluster, namespace) as recorder:
        start_time = time.monotonic()
        taint_zone(f"{EVACUATE_TAINT_KEY}:NoSchedule")
        wait_for_replicas(cluster, namespace, replica_counts, is_evacuated)
        evacuation_seconds = time.monotonic() - start_time
        _assert_blocked_pods_are_reported(cluster, leader, blocked_pods)
        assert staying_uids <= {pod["metadata"]["uid"] for pod in list_ready_pods(cluster, namespace, "kube-system")}
        assert len(recorder.seen_uids) == sum(replica_counts.values()) + move_count

        taint_zone(f"{EVACUATE_TAINT_KEY}-")
        wait_until(lambda: _list_progress_lines(leader)[-1] == "evacuation: no pod is left on tainted nodes")
        cluster.configure(**CONFIG)

        def is_spread(current_pods):
            return find_skewed_apps(cluster, namespace, pods=current_pods) <= {"spread-off"}

        final_pods = wait_for_replicas(cluster, namespace, replica_counts, is_spread)
    returned_pods = [pod for pod in final_pods if get_zone(pod) == "c" and pod["metadata"]["uid"] not in staying_uids]
    replicated_apps = {app for app, count in replica_counts.items() if count > 2}
    assert set(map(get_app, returned_pods)) == replicated_apps - _STAYING_APPS
    assert compute_ready_deficits(recorder, replica_counts) == dict.fromkeys(_EVICTED_APPS, 1)
    assert [change for change in recorder.condition_changes if not change.startswith(_EVICTED_APPS)] == []
    assert (list_event_messages(cluster, namespace, "MoveUndone"), recorder.preempted_pods) == ([], set())
    assert len(recorder.seen_uids) == sum(replica_counts.values()) + move_count + len(returned_pods)
    return EvacuationResult(len(pods), len(tainted_pods), move_count, evacuation_seconds, len(returned_pods))


def _create_scenario(cluster, namespace, chart_count):
    """Create the workloads, each with a pod in zone c. Return the replica counts of those in `namespace`."""
    build = partial(charts.build_chart_deployment, namespace=namespace)
    in_zone_c = [
        build("single", replicas=1),
        build("single-min-1", replicas=1),
        build("spread-off", replicas=2, annotations={"podwright.dev/spread": "off"}),
        build("annotated", replicas=1, annotations={"karpenter.sh/do-not-disrupt": "true"}),
        build("tolerating", replicas=1, tolerations=[{"key": EVACUATE_TAINT_KEY, "operator": "Exists"}]),
    ]
    create_filler_pods(cluster, other_nodes := list_rack_nodes(cluster, "a", "b"))
    cluster.api.create(builders.build_pod("bare", namespace, SMALL_CONTAINER, labels={"app": "bare"}))
    create_workloads(cluster, [charts.build_chart_deployment("system", "kube-system", replicas=1)])
    create_workloads(cluster, in_zone_c, **{"single-min-1": {"minAvailable": 1}})
    delete_filler_pods(cluster, other_nodes)

    shapes = [(), (charts.build_preferred_anti_affinity,), (charts.build_required_anti_affinity,)]
    spread = [
        build("no-disruption"),
        build("hard-constraint", **build_hard_constraint(ZONE_LABEL, {"app": "hard-constraint"})),
        build(
            "honours-taints", **build_hard_constraint(ZONE_LABEL, {"app": "honours-taints"}, nodeTaintsPolicy="Honor")
        ),
        build("one-per-zone", **charts.build_required_anti_affinity("one-per-zone", ZONE_LABEL)),
        build("no-surge", spec=charts.NO_SURGE, **charts.build_required_anti_affinity("no-surge")),
        charts.build_stateful_set("members", namespace),
        *charts.build_stateful_set_with_volumes("zonal-volumes", namespace, "abc"),
        *(
            charts.build_chart_deployment(f"chart-{index}", namespace, *shapes[index % 3], replicas=3 + index % 2 * 3)
            for index in range(chart_count)
        ),
    ]
    create_workloads(cluster, spread, **{"no-disruption": {"maxUnavailable": 0}})
    return charts.get_replica_counts(in_zone_c + spread) | {"bare": 1}


def _assert_blocked_pods_are_reported(cluster, leader, blocked_pods):
    final_line = f"evacuation: {len(blocked_pods)} pods left on tainted nodes, {len(blocked_pods)} cannot be moved"
    wait_until(lambda: _list_progress_lines(leader)[-1:] == [final_line])
    output = run_podwright("topology", "-A", "-o", "json", f"--kubeconfig={cluster.control_plane.kubeconfig}").stdout
    reasons = {
        item["pod"]: item["blockedBy"] for result in json.loads(output)["results"] for item in result["evacuating"]
    }
    assert reasons.keys() == {pod["metadata"]["name"] for pod in blocked_pods}
    for pod in blocked_pods:
        name, expected_reason = pod["metadata"]["name"], _SKIP_REASONS[_get_app_label(pod)]
        assert expected_reason in leader.read_log(f"cannot evacuate pod {name}: ")[-1]["msg"]
        assert expected_reason in reasons[name]


def _list_progress_lines(leader):
    return [line["msg"] for line in leader.read_log('"evacuation: ')]


def _get_app_label(pod):
    return pod["metadata"].get("labels", {}).get("app")
