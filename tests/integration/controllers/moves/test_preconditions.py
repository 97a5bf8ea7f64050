"""Moves that must not start, and the reason that each gives."""

import pytest

from tests.support.autoscaling import run_metrics_server
from tests.support.moves import (
    assert_only_desired_pods,
    build_deployment,
    concentrate_in_rack_a,
    create_budget,
    list_event_messages,
    list_pod_names,
    wait_for_event,
    wait_until_rebalanced,
)
from tests.support.upkeep import (
    SMALL_CONTAINER,
    build_upkeep_config,
    create_filler_pods,
    delete_filler_pods,
    list_pods,
    list_rack_nodes,
    list_racks_by_app,
    record_pod_events,
)
from tests.support.wait import wait_until
from webhook.api.annotations import DELETION_COST_ANNOTATION
from webhook.api.selectors import HOSTNAME_LABEL
from webhook.sandbox import builders
from webhook.sandbox.builders import RACK_LABEL


def build_constraint(topology_key, action, labels):
    selector = {"matchLabels": labels}
    return {"topologyKey": topology_key, "maxSkew": 1, "whenUnsatisfiable": action, "labelSelector": selector}


def wait_for_even_spread(cluster, namespace, app):
    wait_until(lambda: sorted(list_racks_by_app(cluster, namespace)[app]) == ["a", "b", "c"], 60)


def test_unmovable_workloads_are_counted_and_logged_with_reason(cluster, namespace):
    annotations = {
        "autoscaler": {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false"},
        "descheduler": {"descheduler.alpha.kubernetes.io/prefer-no-eviction": "true"},
        "karpenter": {"karpenter.sh/do-not-disrupt": "true"},
    }
    no_surge_strategy = {"rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}}
    workloads = [
        *(build_deployment(name, namespace, annotations[name]) for name in annotations),
        build_deployment("recreate", namespace, spec={"strategy": {"type": "Recreate"}}),
        build_deployment("no-surge", namespace, spec={"strategy": no_surge_strategy}),
        builders.build_workload("StatefulSet", "db", namespace, SMALL_CONTAINER, replicas=3),
        build_deployment("own-cost", namespace, {DELETION_COST_ANNOTATION: "5"}),
        build_deployment("budget", namespace),
        # It is neither moved nor counted.
        build_deployment("acknowledged", namespace, {"podwright.dev/spread": "off"}),
    ]
    expected_reasons = {
        **{name: f"annotated {next(iter(annotations[name]))}" for name in annotations},
        **dict.fromkeys(("recreate", "no-surge", "db"), "allows no extra pod"),
        "own-cost": "another client sets its pods' deletion cost",
        "budget": "its PodDisruptionBudget allows no eviction",
    }
    with concentrate_in_rack_a(cluster, *workloads):
        create_budget(cluster, namespace, "budget", minAvailable=3)
        original_names = list_pod_names(cluster, namespace)
    for name, reason in expected_reasons.items():
        wait_until(
            lambda name=name, reason=reason: reason in str(cluster.find_log_lines(f"{namespace}/{name}: no pod"))
        )
    wait_until(lambda: cluster.fetch_metric("podwright_workloads_skewed") == len(expected_reasons))
    assert list_pod_names(cluster, namespace) == original_names
    assert list_event_messages(cluster, namespace, "Moving") == []


@pytest.mark.parametrize("deletion_candidates", [[], ["c4"]], ids=["full", "only-deletion-candidate-is-free"])
def test_move_waits_for_free_capacity_without_preempting(cluster, namespace, deletion_candidates):
    full_nodes = [name for name in list_rack_nodes(cluster, "a", "b", "c") if name not in deletion_candidates]
    taint = {"key": "DeletionCandidateOfClusterAutoscaler", "value": "1700000000", "effect": "PreferNoSchedule"}
    for name in deletion_candidates:
        cluster.api.patch("Node", name, "", {"spec": {"taints": [taint]}}).require_body()
    with record_pod_events(cluster, namespace) as recorder:
        with concentrate_in_rack_a(cluster, build_deployment("web", namespace, priorityClassName="standard")):
            create_filler_pods(cluster, full_nodes)
        message = wait_for_event(cluster, namespace, "MoveSkipped")
        assert message == "no pod is moved: no node in rack b, c has free capacity for another of its pods"
        assert len(recorder.seen_uids) == 3
        for name in deletion_candidates:
            cluster.api.patch("Node", name, "", {"spec": {"taints": []}}).require_body()
        delete_filler_pods(cluster, full_nodes)
        wait_until_rebalanced(cluster, namespace)
    assert (recorder.preempted_pods, recorder.availability_drops) == (set(), 0)
    assert list_event_messages(cluster, namespace, "MoveUndone") == []


def test_move_is_skipped_and_quotes_denial_when_quota_is_exhausted(cluster, namespace):
    with record_pod_events(cluster, namespace) as recorder:
        with concentrate_in_rack_a(cluster, build_deployment("web", namespace)):
            cluster.api.create(
                builders.build_manifest("ResourceQuota", "three", namespace, spec={"hard": {"pods": "3"}})
            )
            wait_until(lambda: cluster.api.get("ResourceQuota", "three", namespace)["status"].get("used"))
        wait_until(lambda: len(list_event_messages(cluster, namespace, "MoveSkipped")) >= 2)
    assert "exceeded quota: three" in wait_for_event(cluster, namespace, "MoveSkipped")
    assert (len(recorder.seen_uids), recorder.condition_changes) == (3, [])
    assert list_event_messages(cluster, namespace, "Moving") == []


def test_move_is_skipped_only_when_autoscaler_would_count_standby(cluster, namespace):
    deployments = [build_deployment(name, namespace, spec={"minReadySeconds": 2}) for name in ("busy", "idle")]
    with run_metrics_server(cluster) as metrics_server:
        with concentrate_in_rack_a(cluster, *deployments):
            metrics_server.create_autoscaler(namespace, "busy", utilization=60)
            metrics_server.create_autoscaler(namespace, "idle", utilization=20)
        message = wait_for_event(cluster, namespace, "MoveSkipped", "busy")
        wait_for_even_spread(cluster, namespace, "idle")
        assert_only_desired_pods(cluster, namespace)
    assert "would count the standby and add a replica" in message
    assert list_event_messages(cluster, namespace, "Moving", "busy") == []
    assert [item["metadata"]["generation"] for item in cluster.api.list_objects("Deployment", namespace)] == [1, 1]


def test_autoscaler_scale_down_keeps_even_spread_when_action_is_order(cluster, namespace):
    # Without deletion costs, the ReplicaSet would keep the oldest pods, which are all in rack a.
    with concentrate_in_rack_a(cluster, build_deployment("web", namespace), config=build_upkeep_config("order")):
        pass
    with run_metrics_server(cluster) as metrics_server:
        metrics_server.create_autoscaler(namespace, "web", utilization=200, max_replicas=6)
        wait_until(lambda: len(list_racks_by_app(cluster, namespace)["web"]) == 6)
        wait_until(
            lambda: all(DELETION_COST_ANNOTATION in str(pod["metadata"]) for pod in list_pods(cluster, namespace))
        )
        wait_until(lambda: not cluster.fetch_metric("podwright_controller_queue_length"))
        metrics_server.utilizations[namespace, "web"] = 10
        wait_until(lambda: len(list_pods(cluster, namespace)) == 3)
    assert sorted(list_racks_by_app(cluster, namespace)["web"]) == ["a", "b", "c"]


def test_move_never_breaks_hard_constraint_of_author(cluster, namespace):
    """`one-per-node` is at 4/1/1. `free` is at 3/3/0, and shares its constraint with three pods in rack c."""
    api = cluster.api
    for name in ("a6", "a7"):
        api.create(builders.build_node(name, {RACK_LABEL: "a"}))
    requirement = {"key": HOSTNAME_LABEL, "operator": "NotIn", "values": ["b3", "c5"]}
    required_terms = {"nodeSelectorTerms": [{"matchExpressions": [requirement]}]}
    shared_fields = {
        "labels": {"service": "cart"},
        "topologySpreadConstraints": [build_constraint(RACK_LABEL, "DoNotSchedule", {"service": "cart"})],
    }
    with concentrate_in_rack_a(cluster, build_deployment("movable", namespace)):
        for deployment in (
            build_deployment("pinned", namespace, nodeSelector={RACK_LABEL: "c"}, **shared_fields),
            build_deployment("free", namespace, replicas=6, **shared_fields),
            build_deployment(
                "one-per-node",
                namespace,
                replicas=6,
                affinity={"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required_terms}},
                topologySpreadConstraints=[
                    build_constraint(RACK_LABEL, "ScheduleAnyway", {"app": "one-per-node"}),
                    build_constraint(HOSTNAME_LABEL, "DoNotSchedule", {"app": "one-per-node"}),
                ],
            ),
        ):
            api.create(deployment)
            assert_only_desired_pods(cluster, namespace)
    wait_for_even_spread(cluster, namespace, "movable")
    wait_until(lambda: cluster.fetch_metric("podwright_workloads_skewed") == 0)
    racks_by_app = {app: "".join(sorted(racks)) for app, racks in list_racks_by_app(cluster, namespace).items()}
    assert racks_by_app == {"movable": "abc", "pinned": "ccc", "free": "aaabbb", "one-per-node": "aaaabc"}
    assert [message for message in list_event_messages(cluster, namespace, "Moving") if "movable" not in message] == []
    for name in ("a6", "a7"):
        api.delete("Node", name)
