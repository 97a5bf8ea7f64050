"""Holds a move in one of its states, kills the leader or disrupts the Deployment, and checks the pods that remain."""

import itertools
import random
import threading
from collections.abc import Iterable
from typing import NamedTuple

from tests.support.autoscaling import run_metrics_server
from tests.support.moves import (
    build_deployment,
    concentrate_in_rack_a,
    delete_workloads,
    list_pod_names,
    run_kubectl,
    set_nodes_unschedulable,
    wait_for_event,
    wait_for_standby,
    wait_until_rebalanced,
)
from tests.support.second_webhook import build_add_operation, run_second_webhook
from tests.support.upkeep import list_pods, list_rack_nodes, scale_deployment, start_rollout
from tests.support.wait import wait_until
from tests.support.webhook_cluster import WebhookCluster
from webhook.api.annotations import MOVE_TO_ANNOTATION, MOVING_LABEL
from webhook.install.names import APP_NAME
from webhook.install.webhook_configurations import build_resource_rules
from webhook.sandbox.fake_kubelet import READY_AFTER_ANNOTATION

STATES = ("SCHEDULING", "STARTING", "HANDING_OVER", "AWAITING_DELETION", "ROLLING_BACK")
# By disruption, the number of pods that must remain of the initial three.
EXPECTED_POD_COUNTS = {
    "none": 3,
    "scale up": 5,
    "scale down": 2,
    "scale to zero": 0,
    "autoscale": 5,
    "rollout": 3,
    "rollout and undo": 3,
    "drain source": 3,
    "drain targets": 3,
    "delete": 0,
}
# Below the second webhook's timeout.
_HOLD_TIMEOUT_SECONDS = 28


class Interruption(NamedTuple):
    state: str
    disruption: str
    kills_leader: bool
    has_autoscaler: bool


def generate_all_interruptions(seed: int) -> list[Interruption]:
    rng = random.Random(seed)
    combinations = list(itertools.product(STATES, EXPECTED_POD_COUNTS, (True, False)))
    return [_build_interruption(rng, *combination) for combination in rng.sample(combinations, len(combinations))]


def generate_sample_interruptions(seed: int) -> list[Interruption]:
    """Return each disruption once, and each state once with and once without a kill of the leader."""
    rng = random.Random(seed)
    disruptions = rng.sample(list(EXPECTED_POD_COUNTS), len(EXPECTED_POD_COUNTS))
    return [
        _build_interruption(rng, state, disruption, kills_leader)
        for (state, kills_leader), disruption in zip(itertools.product(STATES, (True, False)), disruptions, strict=True)
    ]


def run_interruptions(cluster: WebhookCluster, interruptions: Iterable[Interruption]) -> None:
    """Run `interruptions` in a `cluster` from `start_move_cluster`. Raise if one does not end with the desired pods."""
    operations = ["CREATE", "UPDATE", "DELETE"]
    with run_second_webhook(cluster, "hold", operations) as webhook, run_metrics_server(cluster) as metrics_server:
        configuration = cluster.api.get("MutatingWebhookConfiguration", "hold")
        configuration["webhooks"][0]["rules"] += build_resource_rules(["CREATE"], "Pod", subresource="/eviction")
        cluster.api.patch("MutatingWebhookConfiguration", "hold", "", configuration).require_body()
        for interruption in interruptions:
            namespace = cluster.create_namespace()
            try:
                _run_interruption(cluster, namespace, interruption, webhook, metrics_server)
            except Exception as error:
                error.add_note("\n".join([str(interruption), *cluster.find_log_lines(f"{namespace}/")]))
                raise


class _MoveHold:
    """An admission webhook's logic that keeps the first move in `state` until `release`."""

    def __init__(self, state, original_names):
        self.is_reached, self._is_released = threading.Event(), threading.Event()
        self._state, self._original_names = state, original_names

    def release(self):
        self._is_released.set()

    def review_object(self, manifest):
        if self.is_reached.is_set():
            return []
        if self._is_held_write(manifest):
            self.is_reached.set()
            self._is_released.wait(_HOLD_TIMEOUT_SECONDS)
        elif manifest and _is_new_standby(manifest["metadata"]):
            return self._mutate_standby()
        return []

    def _is_held_write(self, manifest):
        if manifest is None:
            return self._state == "AWAITING_DELETION"
        metadata = manifest["metadata"]
        if manifest["kind"] == "Eviction":
            return self._state == "ROLLING_BACK" and metadata["name"] not in self._original_names
        # The second write of a hand-over, which follows the old pod's deletion cost.
        is_transfer = "resourceVersion" in metadata and metadata["name"] not in self._original_names
        return self._state == "HANDING_OVER" and is_transfer and MOVING_LABEL not in metadata["labels"]

    def _mutate_standby(self):
        if self._state == "ROLLING_BACK":
            return [build_add_operation("/spec/nodeSelector", {"no": "such-node"})]
        if self._state == "SCHEDULING":
            self.is_reached.set()
            return [build_add_operation("/spec/schedulingGates", [{"name": "example.com/hold"}])]
        if self._state == "STARTING":
            self.is_reached.set()
            return [build_add_operation(f"/metadata/annotations/{READY_AFTER_ANNOTATION.replace('/', '~1')}", "never")]
        return []


def _is_new_standby(metadata):
    """Return False for the dry run that precedes a move, which has no target domains."""
    return "resourceVersion" not in metadata and metadata.get("annotations", {}).get(MOVE_TO_ANNOTATION, "{}") != "{}"


def _build_interruption(rng, state, disruption, kills_leader):
    can_autoscale = not disruption.startswith("scale")
    return Interruption(
        state, disruption, kills_leader, disruption == "autoscale" or (can_autoscale and rng.random() < 0.3)
    )


def _run_interruption(cluster, namespace, interruption, webhook, metrics_server):
    api, leader = cluster.api, cluster.wait_for_leader()
    with concentrate_in_rack_a(cluster, build_deployment("web", namespace)):
        if interruption.has_autoscaler:
            metrics_server.create_autoscaler(namespace, "web", utilization=20)
        hold = _MoveHold(interruption.state, list_pod_names(cluster, namespace))
        webhook.build_patch = hold.review_object
    try:
        wait_until(hold.is_reached.is_set)
        wait_for_event(cluster, namespace, "Moving")
        if interruption.state == "STARTING":
            wait_for_standby(cluster, namespace)
        assert len(list_pods(cluster, namespace)) == 4
        if interruption.kills_leader:
            leader.child.kill()
        _disrupt_deployment(cluster, namespace, interruption.disruption, metrics_server)
    finally:
        hold.release()
    if interruption.kills_leader:
        # This saves the 10 s until the Lease expires. The condition leaves a Lease that has changed hands alone.
        lease = api.get("Lease", APP_NAME, APP_NAME)
        if not cluster.fetch_metric("podwright_leader"):
            api.patch("Lease", APP_NAME, APP_NAME, lease | {"spec": {"holderIdentity": ""}})
        leader.start()
    for pod in list_pods(cluster, namespace):
        if "schedulingGates" in pod["spec"]:
            api.patch("Pod", pod["metadata"]["name"], namespace, {"spec": {"schedulingGates": None}})
    wait_until_rebalanced(cluster, namespace)
    releases = [pod["metadata"]["labels"].get("release") for pod in list_pods(cluster, namespace)]
    expected_release = "2" if interruption.disruption == "rollout" else None
    assert releases == [expected_release] * EXPECTED_POD_COUNTS[interruption.disruption]
    leader.child.wait_until(leader.is_ready)
    delete_workloads(cluster, namespace)


def _disrupt_deployment(cluster, namespace, disruption, metrics_server):
    api, expected_count = cluster.api, EXPECTED_POD_COUNTS[disruption]
    if disruption.startswith("scale"):
        scale_deployment(cluster, namespace, "web", expected_count)
    elif disruption == "autoscale":
        metrics_server.utilizations[namespace, "web"] = 200
        wait_until(lambda: api.get("Deployment", "web", namespace)["spec"]["replicas"] == expected_count)
    elif disruption.startswith("rollout"):
        start_rollout(cluster, namespace, "web", "2")
        wait_until(lambda: len(api.list_objects("ReplicaSet", namespace)) == 2)
        if disruption == "rollout and undo":
            start_rollout(cluster, namespace, "web", None)
    elif disruption.startswith("drain"):
        node_names = list_rack_nodes(cluster, *("a" if disruption == "drain source" else "bc"))
        run_kubectl(cluster, "drain", "--timeout=60s", *node_names)
        set_nodes_unschedulable(cluster, node_names, False)
    elif disruption == "delete":
        api.delete("Deployment", "web", namespace)
