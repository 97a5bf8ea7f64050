"""Upgrades from earlier releases to the working tree, as the changelog describes, while pods are being created."""

import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from bench.measure import print_table
from tests.support import moves
from tests.support.command import run_podwright
from tests.support.installed import InstalledCluster, fetch_serving_certificate, run_command
from tests.support.paths import REPOSITORY_ROOT
from tests.support.upkeep import list_pods
from tests.support.wait import wait_until
from tests.support.webhook_cluster import get_applied_annotation
from webhook.api.annotations import DELETION_COST_ANNOTATION
from webhook.api.pod_templates import build_pod_from_manifest
from webhook.documents.serializer import dump_yaml
from webhook.sandbox import builders
from webhook.sandbox.builders import RACK_LABEL
from webhook.sandbox.workloads import measure_min_ready_count, wait_for_rollouts

FIRST_RELEASE_COMMIT = "ddb03e7"
# The last commit whose moves detach the old pod from its ReplicaSet, and whose deletion costs are near 1,000,000.
DETACHING_RELEASE_COMMIT = "e0ba6a5"
_CONFIG = {
    "priority": {"default": "standard", "allowed": ["standard"]},
    "limits": {"defaults": {"requests": {"cpu": "10m"}}},
    "spread": {"levels": [{"topologyKey": RACK_LABEL}]},
}
_EXPECTED_ANNOTATION = "priority: priority.default; limits: limits.defaults; spread: spread.levels"
_ADMISSION_COLUMNS = ("pods created", "not fully mutated", "serving certificate")
_MAX_DELETION_COST = 19


def run() -> None:
    with _install_release(FIRST_RELEASE_COMMIT, _CONFIG, controllers=False) as (_, upgrade):
        print_table(f"Upgrade from {FIRST_RELEASE_COMMIT}", _ADMISSION_COLUMNS, [upgrade()])
    print_table(
        f"Upgrade from {DETACHING_RELEASE_COMMIT}, during a move",
        (*_ADMISSION_COLUMNS, "minimum ready pods of 3", "completed moves"),
        [_upgrade_during_move()],
    )


def _upgrade_during_move() -> tuple:
    """Upgrade while the old leader has detached a pod of a skewed Deployment, and wait until that is rebalanced."""
    config = _CONFIG | {"upkeep": {"action": "move", "moveAfter": "1s"}}
    with _install_release(DETACHING_RELEASE_COMMIT, config, controllers=True) as (cluster, upgrade):
        namespace, row = cluster.create_namespace(), []
        moves.set_nodes_unschedulable(cluster, "bc", True)
        cluster.api.create(moves.build_deployment("web", namespace, moves.MANUAL_READINESS))

        def start_pods_and_list_costs() -> list[int]:
            moves.mark_pods_ready(cluster, namespace)
            annotations = [pod["metadata"]["annotations"] for pod in list_pods(cluster, namespace)]
            return [int(item[DELETION_COST_ANNOTATION]) for item in annotations if DELETION_COST_ANNOTATION in item]

        def upgrade_and_rebalance() -> None:
            moves.set_nodes_unschedulable(cluster, "bc", False)
            wait_until(lambda: len(list_pods(cluster, namespace)) == 4, 60)  # The replacement stays unready.
            row.extend(upgrade())
            moves.wait_until_rebalanced(cluster, namespace)

        wait_until(lambda: len(start_pods_and_list_costs()) == 3, 60)
        wait_for_rollouts(cluster.api, namespace)
        assert min(start_pods_and_list_costs()) > _MAX_DELETION_COST
        min_ready_count = measure_min_ready_count(cluster.api, namespace, upgrade_and_rebalance)
        wait_until(lambda: max(start_pods_and_list_costs()) <= _MAX_DELETION_COST)
        return (*row, min_ready_count, int(cluster.fetch_metric("podwright_moves_total", outcome="done")))


@contextmanager
def _install_release(
    commit: str, config: dict, *, controllers: bool
) -> Iterator[tuple[InstalledCluster, Callable[[], tuple]]]:
    """Install `commit` with two replicas. Yield the cluster, and a function that calls `_upgrade_replicas` for it."""
    with tempfile.TemporaryDirectory() as directory, InstalledCluster.start(None, controllers=controllers) as cluster:
        run_command("git", "-C", REPOSITORY_ROOT, "archive", f"--output={directory}/old.tar", commit, "webhook")
        run_command("tar", "-xf", f"{directory}/old.tar", "-C", directory)
        old_command = (sys.executable, "-c", f"import sys; sys.path.insert(0, {directory!r}); import webhook.__main__")
        (config_path := Path(directory) / "config.yaml").write_text(dump_yaml([config]))
        cluster.api.create(builders.build_priority_class("standard", 100))
        for rack in "abc":
            cluster.api.create(builders.build_node(rack, {RACK_LABEL: rack}))
        manifests = run_command(*old_command, "manifests", f"--config={config_path}").stdout
        cluster.run_kubectl("apply", "--filename=-", stdin=manifests)
        cluster.add_endpoints(cluster.start_replica(command=old_command), cluster.start_replica(command=old_command))
        wait_until(cluster.is_mutating_pods)
        yield cluster, lambda: _upgrade_replicas(cluster, config_path)


def _upgrade_replicas(cluster: InstalledCluster, config_path: Path) -> tuple:
    """Apply the new manifests and replace each replica, while pods are created. Return the `_ADMISSION_COLUMNS`."""
    old_certificate = fetch_serving_certificate(cluster.replicas[0])
    # The scheduling gate keeps the pods from using the nodes' capacity.
    scheduling_gates = [{"name": "example.com/upgrade"}]
    stateful_set = cluster.api.create(
        builders.build_workload("StatefulSet", "db", "default", replicas=0, schedulingGates=scheduling_gates)
    )

    def build_stateful_set_pod() -> dict:
        pod = build_pod_from_manifest(stateful_set, "default")
        del pod["metadata"]["name"]
        pod["metadata"]["generateName"] = "background-"  # The StatefulSet controller would delete a surplus member.
        return pod

    with cluster.create_pods_continuously(pod_factory=build_stateful_set_pod) as wait_for_more_pods:
        cluster.run_kubectl("apply", "--filename=-", stdin=run_podwright("manifests", f"--config={config_path}").stdout)
        for replica in list(cluster.replicas):
            cluster.add_endpoints(cluster.start_replica())
            replica.child.process.terminate()
            cluster.remove_endpoint(replica)
            replica.child.process.wait(30)
            wait_for_more_pods()
        wait_until(lambda: cluster.wait_for_leader().read_log("Pod objects"))
        annotations = [get_applied_annotation(pod) for pod in cluster.api.list_objects("Pod", "default")]
    certificates = {fetch_serving_certificate(replica) for replica in cluster.replicas}
    return (
        len(annotations),
        sum(annotation != _EXPECTED_ANNOTATION for annotation in annotations),
        "unchanged" if certificates == {old_certificate} else "replaced",
    )
