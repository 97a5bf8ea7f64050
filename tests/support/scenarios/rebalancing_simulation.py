"""Simulates a month of scaling, rollouts and outages, and counts the skewed Deployments at 16 checkpoints."""

import random
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field

from tests.support.upkeep import (
    SMALL_CONTAINER,
    add_nodes,
    build_upkeep_config,
    count_pod_api_requests,
    create_filler_pods,
    delete_filler_pods,
    find_skewed_apps,
    is_pod_ready,
    list_pods,
    list_rack_nodes,
    record_pod_events,
    scale_deployment,
    start_rollout,
    start_upkeep_cluster,
)
from tests.support.webhook_cluster import WebhookCluster
from webhook.api.selectors import ZONE_LABEL
from webhook.sandbox import builders
from webhook.sandbox.builders import RACK_LABEL
from webhook.sandbox.processes import SandboxError, wait_for
from webhook.sandbox.workloads import fail_nodes, restore_nodes, wait_for_rollouts

# Used in place of an `upkeep.action` for a run without Podwright.
BASELINE = "baseline"
_NAMESPACE = "shop"
_REBALANCE_TIMEOUT_SECONDS = 90
# Lower than the Deployments' priority, so that their pods could preempt the fillers.
_FILLER_PRIORITY_CLASS = "filler"


@dataclass
class SimulationResult:
    # The number of skewed Deployments, by checkpoint name.
    skewed_counts: dict[str, int] = field(default_factory=dict)
    # From the API server's metrics.
    eviction_count: int = 0
    # From Podwright's metrics.
    move_count: int = 0
    # See `PodEventRecorder`.
    availability_drops: int = 0
    condition_changes: list[str] = field(default_factory=list)
    preemption_count: int = 0
    pending_count: int = 0
    patches_per_pod: float = 0


def start_simulation_cluster(
    version: str | None, topology_keys: Sequence[str], action: str
) -> AbstractContextManager[WebhookCluster]:
    """Start a cluster without nodes in which Podwright runs with `action`, or is absent for `BASELINE`."""
    if action == BASELINE:
        return WebhookCluster.start(version, replica_count=0, controllers=True)
    return start_upkeep_cluster(version, build_upkeep_config(action, *topology_keys))


def simulate_rebalancing(
    cluster: WebhookCluster,
    nodes: Sequence[tuple[str, int, float]],
    topology_keys: Sequence[str],
    action: str,
    deployment_count: int = 20,
) -> SimulationResult:
    """Create `nodes` in a `cluster` from `start_simulation_cluster`, and run all checkpoints.

    If `topology_keys` includes the zone label, each group of `nodes` is a zone with two racks. Otherwise it is a rack.
    """

    def build_node_labels(group: str, index: int) -> dict[str, str]:
        return (
            {ZONE_LABEL: group, RACK_LABEL: f"{group}{index % 2}"}
            if ZONE_LABEL in topology_keys
            else {RACK_LABEL: group}
        )

    add_nodes(cluster, nodes, build_node_labels)
    cluster.control_plane.create_namespace(_NAMESPACE)
    cluster.api.create(builders.build_priority_class(_FILLER_PRIORITY_CLASS, -10))
    result, apps = SimulationResult(), [f"app-{index}" for index in range(deployment_count)]
    with record_pod_events(cluster, _NAMESPACE) as recorder:
        for checkpoint, excluded_nodes in _run_checkpoints(cluster, apps, is_installed=action != BASELINE):
            _wait_until_stable(cluster, topology_keys, excluded_nodes, rebalances=action == "move")
            pods = _wait_for_stable_pods(cluster)
            skewed_apps = find_skewed_apps(cluster, _NAMESPACE, topology_keys, excluded_nodes, pods)
            result.skewed_counts[checkpoint] = len(skewed_apps)
        result.pending_count = sum("nodeName" not in pod["spec"] for pod in list_pods(cluster, _NAMESPACE))
        result.eviction_count = count_pod_api_requests(cluster, "POST", "eviction")
        result.move_count = round(cluster.fetch_metric("podwright_moves_total", outcome="done"))
        result.patches_per_pod = count_pod_api_requests(cluster, "PATCH") / len(recorder.seen_uids)
    result.availability_drops, result.condition_changes = recorder.availability_drops, recorder.condition_changes
    result.preemption_count = len(recorder.preempted_pods)
    return result


def assert_moves_were_harmless(result: SimulationResult, layout: str) -> None:
    """Assert that a run with `move` moved pods, left no skew at any checkpoint, and had no side effect."""
    description = f"{layout}: {result}"
    assert result.move_count > 0, description
    assert list(result.skewed_counts.values()) == [0] * 16, description
    assert (result.availability_drops, result.preemption_count, result.pending_count) == (0, 0, 0), description
    assert result.condition_changes == [], description


def _wait_until_stable(
    cluster: WebhookCluster, topology_keys: Sequence[str], excluded_nodes: list[str], *, rebalances: bool
) -> None:
    wait_for_rollouts(cluster.api, _NAMESPACE)
    if rebalances:
        with suppress(SandboxError):  # The caller counts the apps that are still skewed after the timeout.
            wait_for(
                "rebalancing to finish",
                lambda: not find_skewed_apps(cluster, _NAMESPACE, topology_keys, excluded_nodes),
                _REBALANCE_TIMEOUT_SECONDS,
            )
        wait_for_rollouts(cluster.api, _NAMESPACE)
    # Checkpoints represent events that are days apart, so the deletion costs must be up to date before the next one.
    time.sleep(0.5)
    wait_for("the work queues to drain", lambda: not cluster.fetch_metric("podwright_controller_queue_length"))


def _wait_for_stable_pods(cluster: WebhookCluster) -> list[dict]:
    """Return the pods between two moves. The standby of a move that is then rolled back would count as a replica."""
    deployments = cluster.api.list_objects("Deployment", _NAMESPACE)
    desired_count = sum(deployment["spec"]["replicas"] for deployment in deployments)

    def find_stable_pods() -> list[dict] | None:
        pods = list_pods(cluster, _NAMESPACE)
        return pods if len(pods) == desired_count and all(map(is_pod_ready, pods)) else None

    return wait_for("no move to be in progress", find_stable_pods, _REBALANCE_TIMEOUT_SECONDS)


def _run_checkpoints(
    cluster: WebhookCluster, apps: list[str], *, is_installed: bool
) -> Iterator[tuple[str, list[str]]]:
    """Perform each step, and yield the checkpoint's name and the nodes that cannot accept pods at that point."""
    api, rng = cluster.api, random.Random(7)

    def scale_apps(replica_counts: dict[str, int]) -> None:
        for app, count in replica_counts.items():
            scale_deployment(cluster, _NAMESPACE, app, count)

    for index, app in enumerate(apps):
        api.create(builders.build_workload("Deployment", app, _NAMESPACE, SMALL_CONTAINER, replicas=3))
        if index % 2:
            budget_spec = {"selector": {"matchLabels": {"app": app}}, "maxUnavailable": 1}
            api.create(builders.build_manifest("PodDisruptionBudget", app, _NAMESPACE, spec=budget_spec))
    yield "create 3", []
    for count in (9, 3, 6):
        scale_apps(dict.fromkeys(apps, count))
        yield f"scale to {count}", []
    for app in apps:
        start_rollout(cluster, _NAMESPACE, app, "2")
    yield "rollout", []
    replica_counts = dict.fromkeys(apps, 2)
    scale_apps(replica_counts)
    yield "scale to 2", []
    for step in range(1, 5):
        replica_counts = {app: max(2, count + rng.choice([-2, -1, 1, 2])) for app, count in replica_counts.items()}
        scale_apps(replica_counts)
        yield f"random step {step}", []
    drained_node = rng.choice(list_rack_nodes(cluster, "b"))
    fail_nodes(api, [drained_node])
    wait_for_rollouts(api, _NAMESPACE)
    restore_nodes(api, [drained_node])
    yield "drain a node", []
    failed_nodes = list_rack_nodes(cluster, "c")
    fail_nodes(api, failed_nodes)
    yield "rack down", failed_nodes
    create_filler_pods(cluster, failed_nodes, priorityClassName=_FILLER_PRIORITY_CLASS)
    restore_nodes(api, failed_nodes)
    time.sleep(3)  # Moves become due, and find no free capacity.
    yield "rack up, full", failed_nodes
    delete_filler_pods(cluster, failed_nodes)
    yield "capacity restored", []
    if is_installed:
        cluster.unregister_webhooks()
    scale_apps(dict.fromkeys(apps, 6))
    wait_for_rollouts(api, _NAMESPACE)
    if is_installed:
        cluster.register_webhooks()
    yield "to 6, Podwright off", []
    scale_apps(dict.fromkeys(apps, 3))
    yield "scale back to 3", []
