"""Runs workloads that declare scheduling constraints, and Parallel StatefulSets, on the real scheduler."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from tests.support.pools import SMALL_CONTAINER, NodeTemplate, SandboxNodePool, get_node_name, get_spread_constraints
from tests.support.scenarios.spread_comparison import SpreadResult, VariantRun, WorkloadScenario, compare_runs
from tests.support.wait import wait_until
from webhook.api.selectors import HOSTNAME_LABEL, ZONE_LABEL
from webhook.sandbox import builders

SOFT, HARD = "ScheduleAnyway", "DoNotSchedule"
_ZONES = "aaaaaaaabbbbbccc"
# One zone is large and idle, so the scheduler's resource scores favour it.
IMBALANCED_NODES = [NodeTemplate("a", 64) if zone == "a" else NodeTemplate(zone, 16, 0.5) for zone in _ZONES]
# Subsets of a pool, as node indexes.
_SPOT_IN_EVERY_ZONE = (0, 1, 2, 3, 8, 9, 10, 13, 14)
_SPOT_IN_ONE_ZONE = (0, 1, 2, 3)
_FIVE_THREE_ONE = (0, 1, 2, 3, 4, 8, 9, 10, 13)


class Shape(NamedTuple):
    """What the pods of a Deployment declare."""

    name: str
    # The (topologyKey, whenUnsatisfiable) of a constraint that selects all revisions.
    constraint: tuple[str, str] | None = None
    preferred_nodes: tuple[int, ...] = ()
    required_nodes: tuple[int, ...] = ()
    replicas: int = 3
    has_rollout: bool = False
    # Whether Podwright must give the pods a soft zone constraint for their revision.
    is_merged: bool = True


SHAPES = (
    Shape("soft-hostname", (HOSTNAME_LABEL, SOFT)),
    Shape("hard-hostname", (HOSTNAME_LABEL, HARD)),
    Shape("spot-in-every-zone", preferred_nodes=_SPOT_IN_EVERY_ZONE),
    Shape("spot-in-one-zone", preferred_nodes=_SPOT_IN_ONE_ZONE, is_merged=False),
    Shape("soft-zone", (ZONE_LABEL, SOFT), has_rollout=True),
    Shape("hard-zone", (ZONE_LABEL, HARD), has_rollout=True),
    Shape("soft-hostname-of-9", (HOSTNAME_LABEL, SOFT), required_nodes=_FIVE_THREE_ONE, replicas=9, is_merged=False),
    Shape("spot-in-one-zone-of-9", preferred_nodes=_SPOT_IN_ONE_ZONE, replicas=9, is_merged=False),
)


class ShapeRun(NamedTuple):
    variant: VariantRun
    # By shape name: the Deployments that lose their majority with one zone, and those whose pods were all merged.
    at_risk_counts: dict[str, int]
    merged_counts: dict[str, int]
    # The Deployments whose hard constraints were changed or violated.
    hard_rule_violations: list[str]


def generate_uneven_nodes(rng):
    return [NodeTemplate(zone, rng.choice([16, 32, 64]), rng.uniform(0, 0.6)) for zone in _ZONES]


def run_shapes(cluster, node_templates, count_per_shape) -> list[ShapeRun]:
    """Run every shape on three identical pools: twice without Podwright, and then with it."""

    def run_on_new_pool(prefix):
        return _run_shapes_on_pool(SandboxNodePool.from_cluster(cluster, node_templates, prefix), count_per_shape)

    with ThreadPoolExecutor(3) as executor:
        return list(executor.map(run_on_new_pool, ("baseline", "baseline", "enabled")))


def iter_shape_failures(runs: list[ShapeRun], count_per_shape) -> Iterator[str]:
    """Describe each way in which the result of `run_shapes` misses its target, or is worse than the baseline."""
    *baselines, enabled = runs
    yield from (f"{name} has a changed or violated hard constraint" for name in enabled.hard_rule_violations)
    yield from (str(comparison) for comparison in compare_runs(*(run.variant for run in runs)) if comparison.is_worse)
    for shape in SHAPES:
        merged_counts = [run.merged_counts[shape.name] for run in runs]
        if merged_counts != [0] * len(baselines) + [count_per_shape * shape.is_merged]:
            yield f"{shape.name}: {merged_counts} Deployments were merged in the three runs"
        if shape.is_merged and (at_risk_count := enabled.at_risk_counts[shape.name]):
            yield f"{shape.name}: {at_risk_count} Deployments lose their majority with one zone"


def run_parallel_sets(pool, replica_counts) -> list[str]:
    """Create a Parallel StatefulSet with volumes for each of `replica_counts`, and return the zones of each."""
    pool.add_storage_class()
    pool.add_volumes("abc" * sum(replica_counts))
    for index, replicas in enumerate(replica_counts):
        apply_parallel_set(pool, f"db-{index}", replicas)
    pods_by_set = pool.wait_for_scheduling()
    return [pool.format_zones(pods_by_set[f"db-{index}"]) for index in range(len(replica_counts))]


def apply_parallel_set(pool, name, replicas):
    pod_spec = {"nodeSelector": {"pool": pool.name}, "terminationGracePeriodSeconds": 0}
    workload = builders.build_workload("StatefulSet", name, pool.name, SMALL_CONTAINER, replicas=replicas, **pod_spec)
    workload["spec"] |= {"podManagementPolicy": "Parallel", "volumeClaimTemplates": [pool.build_claim("data")]}
    pool.api.apply(workload)
    pool.expect_replicas(name, replicas)


def is_even(zones):
    counts = [zones.count(zone) for zone in "abc"]
    return "-" not in zones and max(counts) - min(counts) <= 1


def _run_shapes_on_pool(pool, count_per_shape):
    shapes_by_name = {f"{shape.name}-{index}": shape for index in range(count_per_shape) for shape in SHAPES}
    for release in "12":
        for name, shape in shapes_by_name.items():
            if release == "1" or shape.has_rollout:
                pool.apply_workload(
                    "Deployment", name, shape.replicas, {"release": release}, **_build_spec(pool, shape, name)
                )
        _wait_for_pod_creation(pool, timeout_seconds=120 + 30 * count_per_shape)
        pods_by_name = pool.wait_for_scheduling()
    shape_names = [shape.name for shape in SHAPES]
    run = ShapeRun(VariantRun({}, set()), dict.fromkeys(shape_names, 0), dict.fromkeys(shape_names, 0), [])
    for name, shape in shapes_by_name.items():
        pods, preferred_nodes = pods_by_name[name], _get_node_names(pool, shape.preferred_nodes)
        zones, (zone_excess, node_excess) = pool.format_zones(pods), pool.compute_excess(pods)
        unpreferred_count = sum(get_node_name(pod) not in preferred_nodes for pod in pods) if preferred_nodes else 0
        run.variant.results[WorkloadScenario(shape.name, name, (shape.replicas,))] = SpreadResult(
            zone_excess, node_excess, zones.count("-"), unpreferred_count
        )
        run.at_risk_counts[shape.name] += 2 * max(map(zones.count, "abc")) >= shape.replicas
        run.merged_counts[shape.name] += all(map(_has_revision_zone_constraint, pods))
        declared = _list_hard_constraints(_build_spec(pool, shape, name))
        is_changed = any(_list_hard_constraints(pod["spec"]) != declared for pod in pods)
        if is_changed or (node_excess and (HOSTNAME_LABEL, HARD) in get_spread_constraints(pods)):
            run.hard_rule_violations.append(name)
    return run


def _wait_for_pod_creation(pool, timeout_seconds):
    """Wait until every Deployment has only its updated replicas. Polling 700 pods would slow the control plane."""

    def are_pods_created():
        time.sleep(1)
        return all(
            (status := deployment["status"]).get("observedGeneration") == deployment["metadata"]["generation"]
            and status.get("replicas") == status.get("updatedReplicas") == deployment["spec"]["replicas"]
            for deployment in pool.api.list_objects("Deployment", pool.name)
        )

    wait_until(are_pods_created, timeout_seconds)


def _build_spec(pool, shape, name):
    def build_term(node_indexes):
        values = _get_node_names(pool, node_indexes)
        return {"matchExpressions": [{"key": HOSTNAME_LABEL, "operator": "In", "values": values}]}

    spec = {}
    if shape.constraint:
        key, action = shape.constraint
        selector = {"matchLabels": {"app": name}}
        spec["topologySpreadConstraints"] = [
            {"maxSkew": 1, "topologyKey": key, "whenUnsatisfiable": action, "labelSelector": selector}
        ]
    if shape.preferred_nodes:
        terms = [{"weight": 100, "preference": build_term(shape.preferred_nodes)}]
        spec["affinity"] = {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": terms}}
    if shape.required_nodes:
        required = {"nodeSelectorTerms": [build_term(shape.required_nodes)]}
        spec["affinity"] = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}}
    return spec


def _get_node_names(pool, node_indexes):
    return [f"{pool.name}-{index}" for index in node_indexes]


def _list_hard_constraints(spec):
    return [item for item in spec.get("topologySpreadConstraints", ()) if item["whenUnsatisfiable"] == HARD]


def _has_revision_zone_constraint(pod):
    return any(
        (item["topologyKey"], item["whenUnsatisfiable"]) == (ZONE_LABEL, SOFT)
        and "pod-template-hash" in item["labelSelector"]["matchLabels"]
        for item in pod["spec"].get("topologySpreadConstraints", ())
    )
