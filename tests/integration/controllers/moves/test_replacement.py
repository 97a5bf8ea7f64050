"""Moves that complete: their effect on Services and conditions, the standby's admission, and their pacing."""

import re
import threading
import time
from contextlib import suppress

from tests.support.moves import (
    MANUAL_READINESS,
    MOVE_CONFIG,
    STANDARD_PRIORITY,
    assert_only_desired_pods,
    build_deployment,
    build_slow_stopping_container,
    concentrate_in_rack_a,
    create_budget,
    get_app,
    list_event_messages,
    list_pod_names,
    wait_for_event,
    wait_for_standby,
    wait_until_rebalanced,
    with_move_after,
)
from tests.support.second_webhook import build_add_operation, run_second_webhook
from tests.support.upkeep import list_pods, list_racks_by_app, record_pod_events
from tests.support.wait import wait_until
from tests.support.webhook_cluster import get_applied_annotation
from webhook.api.annotations import MOVE_TO_ANNOTATION, TEMPLATE_HASH_LABEL
from webhook.api.selectors import HOSTNAME_LABEL
from webhook.sandbox import builders
from webhook.sandbox.builders import RACK_LABEL
from webhook.sandbox.fake_kubelet import READY_AFTER_ANNOTATION, set_pod_readiness
from webhook.sandbox.processes import allocate_port

DEFAULT_CLASS_CONFIG = MOVE_CONFIG | {"priority": {"default": "standard"}}


def test_move_rebalances_deployment_without_losing_endpoints_or_changing_conditions(cluster, namespace):
    ready_counts = []

    def watch_endpoint_slices():
        with suppress(Exception):  # The watch fails when the API server stops.
            for endpoint_slice in cluster.api.watch_objects("EndpointSlice"):
                if endpoint_slice["metadata"]["namespace"] == namespace:
                    ready_counts.append(
                        sum(endpoint["conditions"]["ready"] for endpoint in endpoint_slice.get("endpoints") or ())
                    )

    deployment = build_deployment("web", namespace, {READY_AFTER_ANNOTATION: "0.5"}, spec={"minReadySeconds": 1})
    with record_pod_events(cluster, namespace) as recorder:
        with concentrate_in_rack_a(cluster, deployment):
            original_names, labels = (
                list_pod_names(cluster, namespace),
                list_pods(cluster, namespace)[0]["metadata"]["labels"],
            )
            assert TEMPLATE_HASH_LABEL in labels
            spec = {"selector": labels, "ports": [{"port": 80}]}
            cluster.api.create(builders.build_manifest("Service", "web", namespace, spec=spec))
            threading.Thread(target=watch_endpoint_slices, daemon=True).start()
            wait_until(lambda: ready_counts[-1:] == [3])
            ready_counts.clear()
        wait_until_rebalanced(cluster, namespace)
    assert sorted(list_racks_by_app(cluster, namespace)["web"]) == ["a", "b", "c"]
    assert (min(ready_counts), max(ready_counts)) == (3, 4)
    assert (recorder.availability_drops, recorder.condition_changes) == (0, [])
    wait_until(lambda: len(list_event_messages(cluster, namespace, "Moved", "web")) == 2)
    events = cluster.api.list_objects("Event", namespace, fieldSelector="source=podwright")
    assert {event["involvedObject"]["kind"] for event in events} == {"Deployment"}
    replacements = [pod for pod in list_pods(cluster, namespace) if pod["metadata"]["name"] not in original_names]
    assert ["steer" in get_applied_annotation(pod) for pod in replacements] == [True, True]
    assert [MOVE_TO_ANNOTATION in pod["metadata"]["annotations"] for pod in replacements] == [False, False]


def test_move_rebalances_deployments_with_own_placement_rules_and_one_extra_pod_each(cluster, namespace):
    def build_anti_affinity(app):
        term = {"topologyKey": HOSTNAME_LABEL, "labelSelector": {"matchLabels": {"app": app}}}
        return {
            "preferred": {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 1, "podAffinityTerm": term}]},
            "required": {"requiredDuringSchedulingIgnoredDuringExecution": [term]},
        }[app]

    constraint = {
        "topologyKey": RACK_LABEL,
        "maxSkew": 1,
        "whenUnsatisfiable": "ScheduleAnyway",
        "labelSelector": {"matchLabels": {"app": "by-revision"}},
        "matchLabelKeys": [TEMPLATE_HASH_LABEL],
    }
    deployments = [
        build_deployment("preferred", namespace, affinity={"podAntiAffinity": build_anti_affinity("preferred")}),
        build_deployment(
            "required", namespace, replicas=2, affinity={"podAntiAffinity": build_anti_affinity("required")}
        ),
        build_deployment("by-revision", namespace, topologySpreadConstraints=[constraint]),
        build_deployment(
            "slow-stopping",
            namespace,
            replicas=12,
            container=build_slow_stopping_container(1),
            spec={"strategy": {"rollingUpdate": {"maxSurge": 1}}},
        ),
    ]
    with record_pod_events(cluster, namespace) as recorder:
        with concentrate_in_rack_a(cluster, *deployments):
            pass
        wait_until_rebalanced(cluster, namespace)
    assert recorder.max_pod_counts == {"preferred": 4, "required": 3, "by-revision": 4, "slow-stopping": 13}
    assert (recorder.availability_drops, recorder.condition_changes) == (0, [])


def test_standby_gets_same_priority_spread_resources_and_sidecar_as_replica(cluster, namespace):
    def normalize_spec(pod):
        """Return the spec without its node, and without the random suffix of its token volume."""
        spec = {field: value for field, value in pod["spec"].items() if field not in ("nodeName", "affinity")}
        return re.sub(r"kube-api-access-\w+", "token", str(spec))

    config = DEFAULT_CLASS_CONFIG | {"limits": {"defaults": {"requests": {"cpu": "10m"}}}}
    deployment = build_deployment("web", namespace, MANUAL_READINESS, container=builders.build_container())
    with run_second_webhook(cluster, "sidecar") as webhook:
        webhook.build_patch = lambda _: [build_add_operation("/spec/containers/-", builders.build_container("proxy"))]
        with concentrate_in_rack_a(cluster, deployment, config=config):
            replica = list_pods(cluster, namespace)[0]
        standby = wait_for_standby(cluster, namespace)
    spec = standby["spec"]
    assert normalize_spec(standby) == normalize_spec(replica)
    assert (spec["priorityClassName"], spec["priority"]) == ("standard", STANDARD_PRIORITY)
    assert RACK_LABEL in [constraint["topologyKey"] for constraint in spec["topologySpreadConstraints"]]
    assert [(container["name"], container["resources"]) for container in spec["containers"]] == [
        (name, {"requests": {"cpu": "10m"}}) for name in ("app", "proxy")
    ]
    [term] = spec["affinity"]["nodeAffinity"]["preferredDuringSchedulingIgnoredDuringExecution"]
    assert term["preference"]["matchExpressions"] == [{"key": RACK_LABEL, "operator": "In", "values": ["b", "c"]}]


def test_moves_stop_when_canary_turns_unready_and_resume_when_it_recovers(cluster, namespace):
    deployment = build_deployment("web", namespace, replicas=9)
    with concentrate_in_rack_a(cluster, deployment, config=with_move_after(MOVE_CONFIG, "5s")):
        create_budget(cluster, namespace, "web", maxUnavailable=1)
        original_names = list_pod_names(cluster, namespace)
    with record_pod_events(cluster, namespace) as recorder:
        wait_for_event(cluster, namespace, "Moved")
        time.sleep(1)  # New pods fail after a while, and sooner than moveAfter.
        new_pods = [pod for pod in list_pods(cluster, namespace) if pod["metadata"]["name"] not in original_names]
        for pod in new_pods:
            set_pod_readiness(cluster.api, pod["metadata"], is_ready=False)
        message = wait_for_event(cluster, namespace, "MoveSkipped")
        [canary] = new_pods
        assert message == f"moves are paused: replacement {canary['metadata']['name']} turned unready"
        cluster.configure(**MOVE_CONFIG)
        wait_until(
            lambda: cluster.find_log_lines(f"{namespace}/web: no pod is moved: not all of its replicas are ready")
        )
        assert len(list_event_messages(cluster, namespace, "Moving")) == 1
        set_pod_readiness(cluster.api, canary["metadata"])
        wait_until_rebalanced(cluster, namespace)
    assert recorder.compute_min_ready_count() == 8


def test_unmutated_pods_are_replaced_only_when_webhook_is_reachable(cluster, namespace):
    api = cluster.api
    cluster.configure(**with_move_after(DEFAULT_CLASS_CONFIG, "1h"))
    cluster.register_webhooks(port=allocate_port())
    api.create(build_deployment("web", namespace))
    api.create(build_deployment("paused", namespace))
    api.create(build_deployment("single", namespace, replicas=1, volumes=[{"name": "data", "emptyDir": {}}]))
    wait_until(lambda: len(list_pods(cluster, namespace)) == 7)
    assert_only_desired_pods(cluster, namespace)
    api.patch("Deployment", "paused", namespace, {"spec": {"paused": True}}).require_body()
    unmovable_names = list_pod_names(cluster, namespace) - list_pod_names(cluster, namespace, "web")
    api.create(builders.build_workload("Deployment", "pending", namespace, nodeSelector={"no": "such-node"}))
    api.create(builders.build_workload("Job", "job", namespace, nodeSelector={"no": "such-node"}))
    wait_until(lambda: cluster.fetch_metric("podwright_pods_missed") == 9)
    with record_pod_events(cluster, namespace) as recorder:
        cluster.configure(**DEFAULT_CLASS_CONFIG)
        wait_until(lambda: len(list_event_messages(cluster, namespace, "MoveUndone", "web")) >= 2)
        cluster.register_webhooks()
        # The Job's pod remains too, since the Job would count its deletion as a failure.
        wait_until(lambda: cluster.fetch_metric("podwright_pods_missed") == 5, 120)
        wait_until(lambda: len(list_pods(cluster, namespace)) == 9)
    assert "the webhook did not apply" in wait_for_event(cluster, namespace, "MoveUndone")
    priorities = sorted((get_app(pod), pod["spec"]["priority"]) for pod in list_pods(cluster, namespace))
    assert priorities == [("job", 0), *[("paused", 0)] * 3, ("pending", 100), ("single", 0), *[("web", 100)] * 3]
    assert unmovable_names <= list_pod_names(cluster, namespace)
    assert cluster.find_log_lines(f"{namespace}/paused: no pod is moved: it is paused")
    assert cluster.find_log_lines(f"{namespace}/single: no pod is moved: it has a single replica")
    assert (recorder.availability_drops, recorder.compute_min_ready_count()) == (0, 3)
    assert 1 <= len(cluster.find_log_lines(f"deleted pod {namespace}/pending")) <= 5
    api.request("DELETE", f"/apis/batch/v1/namespaces/{namespace}/jobs/job", {"propagationPolicy": "Background"})
