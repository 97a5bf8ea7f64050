"""Moves that are rolled back, and the cause that each gives."""

import json
import shlex
import threading

import pytest

from tests.support.command import run_podwright
from tests.support.moves import (
    MANUAL_READINESS,
    MOVE_CONFIG,
    assert_only_desired_pods,
    build_deployment,
    concentrate_in_rack_a,
    list_event_messages,
    list_pod_names,
    list_standbys,
    set_nodes_unschedulable,
    wait_for_event,
    wait_for_old_pod_name,
    wait_for_standby,
    wait_until_rebalanced,
    with_move_after,
)
from tests.support.second_webhook import build_add_operation, run_second_webhook
from tests.support.upkeep import build_upkeep_config, list_rack_nodes, record_pod_events, scale_deployment
from tests.support.wait import wait_until
from tests.support.webhook_cluster import grant_config_permissions
from webhook.api.annotations import DELETION_COST_ANNOTATION, MOVE_TO_ANNOTATION
from webhook.sandbox.builders import RACK_LABEL
from webhook.sandbox.fake_kubelet import set_pod_readiness
from webhook.sandbox.workloads import fail_nodes, restore_nodes

ORDER_CONFIG = build_upkeep_config("order")
# A move in flight continues under this config, and no other starts.
DEFERRED_MOVE_CONFIG = with_move_after(MOVE_CONFIG, "1h")


def start_move(cluster, namespace):
    """Start a move whose standby is not ready. Return the standby, and the names of the replicas."""
    with concentrate_in_rack_a(cluster, build_deployment("web", namespace, MANUAL_READINESS)):
        original_names = list_pod_names(cluster, namespace)
    standby = wait_for_standby(cluster, namespace)
    wait_for_event(cluster, namespace, "Moving")
    cluster.configure(**DEFERRED_MOVE_CONFIG)
    return standby, original_names


def has_target_domains(pod):
    return pod["metadata"].get("annotations", {}).get(MOVE_TO_ANNOTATION, "{}") != "{}"


def test_rollback_event_names_its_cause(cluster, namespace):
    expected_causes = {
        "unready": "the replacement was not ready within 3 s",
        "unschedulable": "the scheduler found no node for the replacement",
        "same-rack": "which is in no better domain",
        "deleted-standby": "the standby failed, or another client deleted it",
        "scaled": "the Deployment was scaled from 3 to 4 replicas",
        "paused": "the Deployment was updated",
        "protected": "its pods are annotated karpenter.sh/do-not-disrupt",
        "own-cost": "another client sets its pods' deletion cost",
    }
    node_selectors = {"unschedulable": {"no": "such-node"}, "same-rack": {RACK_LABEL: "a"}}
    late_annotations = {
        "protected": {"karpenter.sh/do-not-disrupt": "true"},
        "own-cost": {DELETION_COST_ANNOTATION: "1000"},
    }

    def restrict_standby(pod):
        selector = has_target_domains(pod) and node_selectors.get(pod["metadata"]["labels"]["app"])
        return [build_add_operation("/spec/nodeSelector", selector)] if selector else []

    api, deployments = cluster.api, [build_deployment(app, namespace, MANUAL_READINESS) for app in expected_causes]
    deployments[0]["spec"]["progressDeadlineSeconds"] = 3
    with run_second_webhook(cluster, "restrict") as webhook, record_pod_events(cluster, namespace) as recorder:
        with concentrate_in_rack_a(cluster, *deployments):
            webhook.build_patch, original_names = restrict_standby, list_pod_names(cluster, namespace)
        standbys = {app: wait_for_standby(cluster, namespace, app) for app in list(expected_causes)[3:]}
        api.delete("Pod", standbys["deleted-standby"]["metadata"]["name"], namespace)
        scale_deployment(cluster, namespace, "scaled", 4)
        api.patch("Deployment", "paused", namespace, {"spec": {"paused": True}}).require_body()
        for app, annotations in late_annotations.items():
            old_pod_name = wait_for_old_pod_name(cluster, namespace, app)
            api.patch("Pod", old_pod_name, namespace, {"metadata": {"annotations": annotations}}).require_body()
            set_pod_readiness(api, standbys[app]["metadata"])
        for app, cause in expected_causes.items():
            assert cause in wait_for_event(cluster, namespace, "MoveUndone", app)
        cluster.configure(**ORDER_CONFIG)
        wait_until(lambda: not list_standbys(cluster, namespace))
    assert original_names <= list_pod_names(cluster, namespace)
    assert (recorder.availability_drops, recorder.condition_changes) == (0, [])


def test_move_is_rolled_back_when_earlier_replacement_turns_unready(cluster, namespace):
    with concentrate_in_rack_a(cluster, build_deployment("web", namespace, MANUAL_READINESS, replicas=6)):
        pass
    canary_metadata = wait_for_standby(cluster, namespace)["metadata"]
    set_pod_readiness(cluster.api, canary_metadata)
    wait_until(lambda: len(list_event_messages(cluster, namespace, "Moving")) == 2)
    set_pod_readiness(cluster.api, canary_metadata, is_ready=False)
    message = wait_for_event(cluster, namespace, "MoveUndone")
    assert message.endswith(f"replacement {canary_metadata['name']} turned unready")
    assert list_standbys(cluster, namespace) == []


def test_move_keeps_original_pods_while_target_racks_flap(cluster, namespace):
    target_nodes = list_rack_nodes(cluster, "b", "c")
    with record_pod_events(cluster, namespace) as recorder:
        with concentrate_in_rack_a(cluster, build_deployment("web", namespace, MANUAL_READINESS)):
            original_names = list_pod_names(cluster, namespace)
        wait_for_standby(cluster, namespace)
        fail_nodes(cluster.api, target_nodes)
        wait_for_event(cluster, namespace, "MoveUndone")
        restore_nodes(cluster.api, target_nodes)
        standby = wait_for_standby(cluster, namespace)
        set_nodes_unschedulable(cluster, target_nodes, True)
        # The gauge shows that the leader's cache has the cordons.
        wait_until(lambda: cluster.fetch_metric("podwright_workloads_skewed") == 0)
        set_pod_readiness(cluster.api, standby["metadata"])
        wait_until(lambda: "is cordoned" in str(list_event_messages(cluster, namespace, "MoveUndone")))
        assert list_pod_names(cluster, namespace) == original_names
        set_nodes_unschedulable(cluster, target_nodes, False)
        wait_until_rebalanced(cluster, namespace)
    assert (recorder.availability_drops, recorder.condition_changes) == (0, [])


@pytest.mark.parametrize(
    ("trigger", "expected_cause"),
    [
        ("lower-action", "the config no longer enables moves for it"),
        ("observe", "the config no longer enables moves for it"),
        ("unregister", "the webhook configurations were deleted"),
        ("shutdown", "Podwright is stopping"),
    ],
)
def test_move_in_progress_is_rolled_back(cluster, namespace, trigger, expected_cause):
    _, original_names = start_move(cluster, namespace)
    if trigger == "shutdown":
        (leader := cluster.wait_for_leader()).child.terminate()
        leader.start()
        leader.child.wait_until(leader.is_ready)
    elif trigger == "unregister":
        cluster.unregister_webhooks()
    else:
        cluster.configure(**ORDER_CONFIG if trigger == "lower-action" else MOVE_CONFIG | {"mode": "observe"})
    assert wait_for_event(cluster, namespace, "MoveUndone").endswith(expected_cause)
    assert list_pod_names(cluster, namespace) == original_names
    cluster.register_webhooks()


def test_standby_is_removed_when_action_is_lowered_during_its_creation(cluster, namespace):
    create_started, create_allowed = threading.Event(), threading.Event()

    def block_creation(pod):
        if has_target_domains(pod):
            create_started.set()
            create_allowed.wait(25)

    with run_second_webhook(cluster, "slow") as webhook:
        with concentrate_in_rack_a(cluster, build_deployment("web", namespace, MANUAL_READINESS)):
            webhook.build_patch, original_names = block_creation, list_pod_names(cluster, namespace)
        wait_until(create_started.is_set)
        cluster.configure(**ORDER_CONFIG)
        create_allowed.set()
        wait_for_event(cluster, namespace, "MoveUndone")
    assert list_pod_names(cluster, namespace) == original_names


def test_standby_is_removed_when_permission_to_evict_is_revoked_first(cluster, namespace):
    _, original_names = start_move(cluster, namespace)
    grant_config_permissions(cluster.control_plane, ORDER_CONFIG)
    cluster.configure(**ORDER_CONFIG)
    wait_until(lambda: list_pod_names(cluster, namespace) == original_names)
    assert_only_desired_pods(cluster, namespace)


def test_doctor_prints_command_that_removes_standby_when_server_is_down(cluster, namespace):
    """This test leaves no replica running, so it is the module's last."""
    _, original_names = start_move(cluster, namespace)
    for replica in cluster.replicas:
        replica.child.kill()
    expired_lease = {"spec": {"renewTime": "2020-01-01T00:00:00.000000Z"}}
    cluster.api.patch("Lease", "podwright", "podwright", expired_lease).require_body()
    kubeconfig_flag = f"--kubeconfig={cluster.control_plane.kubeconfig}"
    result = run_podwright("doctor", kubeconfig_flag, "-ojson")
    [finding] = next(check for check in json.loads(result.stdout)["checks"] if check["name"] == "upkeep")["findings"]
    run_podwright(*shlex.split(finding["remedy"].split("`")[1])[1:], kubeconfig_flag)
    wait_until(lambda: list_pod_names(cluster, namespace) == original_names)
    assert_only_desired_pods(cluster, namespace)
