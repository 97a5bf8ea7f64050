"""Runs generated workloads through the same steps with and without Podwright, and compares their spread."""

import math
import random
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from tests.support.pools import NodeTemplate, SandboxNodePool, get_node_name, get_spread_constraints
from tests.support.webhook_cluster import WebhookCluster

STATEFUL_SET_WITH_VOLUMES = "StatefulSet with volumes"
KINDS = ("Deployment", "ReplicaSet", "ReplicationController", "StatefulSet", STATEFUL_SET_WITH_VOLUMES)
STEPS = ("create", "change labels", "scale", "restart")


class WorkloadScenario(NamedTuple):
    kind: str
    name: str
    # The replica count after each of STEPS.
    replicas: tuple[int, ...]


class SpreadResult(NamedTuple):
    """The maximum of each metric for one workload, over all steps."""

    # The number of pods by which the most populated zone, and the most populated node, exceed an even spread.
    zone_excess: int = 0
    node_excess: int = 0
    pending_count: int = 0
    # The number of pods on nodes that their preferred node affinity does not select.
    unpreferred_count: int = 0


class VariantRun(NamedTuple):
    results: dict[WorkloadScenario, SpreadResult]
    # The distinct values, over all workloads, of whether the pods had spread constraints after the last step.
    has_constraints: set[bool]


class SpreadComparison(NamedTuple):
    """One field of `SpreadResult`, summed over the workloads of one kind."""

    kind: str
    metric_name: str
    baseline: int
    baseline_repeat: int
    with_podwright: int
    noise: float

    @property
    def is_worse(self) -> bool:
        return self.with_podwright > (self.baseline + self.baseline_repeat) / 2 + self.noise


def generate_workloads(
    rng: random.Random, counts_by_kind: Mapping[str, int], max_replicas: int
) -> list[WorkloadScenario]:
    """Return workloads that grow to 3 replicas in the step that changes their labels, and then scale up or down."""
    workloads = []
    for index, kind in enumerate(kind for kind, count in counts_by_kind.items() for _ in range(count)):
        final_replicas = rng.randint(2, max_replicas)
        workloads.append(WorkloadScenario(kind, f"app-{index}", (rng.randint(1, 2), 3, final_replicas, final_replicas)))
    return workloads


def run_variants(
    cluster: WebhookCluster, node_templates: list[NodeTemplate], variants: Sequence[tuple[str, list[WorkloadScenario]]]
) -> list[VariantRun]:
    """Run `variants` concurrently, each on its own node pool. A variant is a (namespace prefix, workloads) pair."""

    def run_on_new_pool(variant: tuple[str, list[WorkloadScenario]]) -> VariantRun:
        prefix, workloads = variant
        return _run_variant(SandboxNodePool.from_cluster(cluster, node_templates, prefix), workloads)

    with ThreadPoolExecutor(len(variants)) as executor:
        return list(executor.map(run_on_new_pool, variants))


def compare_runs(
    baseline: VariantRun, baseline_repeat: VariantRun, with_podwright: VariantRun
) -> Iterator[SpreadComparison]:
    """Yield one comparison for each workload kind in `with_podwright` and each field of `SpreadResult`."""
    workloads_by_kind = defaultdict(list)
    for workload in with_podwright.results:
        workloads_by_kind[workload.kind].append(workload)
    for kind, workloads in workloads_by_kind.items():
        for metric_name in SpreadResult._fields:
            baseline_values, repeat_values, podwright_values = (
                [getattr(run.results[workload], metric_name) for workload in workloads]
                for run in (baseline, baseline_repeat, with_podwright)
            )
            # Two standard deviations of the difference between two sums. The 1 is a lower bound, for baseline runs
            # that agree by chance. For example, the baselines [0, 1, 2] and [1, 0, 1] give 2 * sqrt(3 + 1) = 4.
            baseline_distance = math.dist(baseline_values, repeat_values)
            noise = 0 if metric_name == "pending_count" else 2 * math.hypot(baseline_distance, 1)
            yield SpreadComparison(
                kind, metric_name, sum(baseline_values), sum(repeat_values), sum(podwright_values), noise
            )


def _run_variant(pool: SandboxNodePool, workloads: list[WorkloadScenario]) -> VariantRun:
    pool.add_storage_class()
    # Every zone gets a volume for every replica, so volumes never constrain scheduling.
    volume_count = sum(max(workload.replicas) for workload in workloads if workload.kind == STATEFUL_SET_WITH_VOLUMES)
    pool.add_volumes("abc" * volume_count)
    results = dict.fromkeys(workloads, SpreadResult())
    for step in STEPS:
        for workload in workloads:
            _apply_step(pool, workload, step)
        pods_by_workload = pool.wait_for_scheduling()
        for workload in workloads:
            pods = pods_by_workload[workload.name]
            step_result = *pool.compute_excess(pods), sum(not get_node_name(pod) for pod in pods)
            results[workload] = SpreadResult(*map(max, results[workload], step_result))
    return VariantRun(results, {bool(get_spread_constraints(pods)) for pods in pods_by_workload.values()})


def _apply_step(pool: SandboxNodePool, workload: WorkloadScenario, step: str) -> None:
    kind = workload.kind.split()[0]
    labels = {"release": "1" if step == "create" else "2"} | ({"restarted": "true"} if step == "restart" else {})
    claim_templates = [pool.build_claim("data")] if workload.kind == STATEFUL_SET_WITH_VOLUMES else []
    pool.apply_workload(kind, workload.name, workload.replicas[STEPS.index(step)], labels, claim_templates)
    if step == "restart" and kind in ("ReplicaSet", "ReplicationController"):
        # These controllers have no rolling update, so a restart is a deletion of the pods.
        pool.delete_pods(workload.name)
