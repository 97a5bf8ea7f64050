"""The share of nodes without a topology key up to which a soft constraint spreads better than the scheduler's defaults.

The default constraints cover zones but not racks, so both keys are measured; nodes with a rack label have no zone.
The workloads declare the constraints themselves, because Podwright drops them above its current maximum share.
"""

import random
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from bench.measure import print_table
from tests.support.pools import NodeTemplate, SandboxNodePool, build_uniform_nodes, generate_mixed_nodes
from webhook.api.selectors import ZONE_LABEL
from webhook.policy.config import Config
from webhook.policy.resolver import PolicyResolver
from webhook.sandbox.builders import RACK_LABEL
from webhook.sandbox.control_plane import ControlPlane

# By node count, the numbers of unlabelled nodes to measure.
_UNLABELLED_COUNTS = {3: (1, 2), 5: (1, 2), 6: (1, 2, 3, 4), 12: (1, 4, 5, 6, 8), 30: (1, 6, 10, 12, 15, 20)}
# The replica count of each workload.
_SMALL_REPLICA_COUNTS, _LARGE_REPLICA_COUNTS = [3] * 6, [6, 12]


class UnlabelledNodesResult(NamedTuple):
    # The number of small workloads that have no pod in at least one domain.
    missing_domain_count: int
    # The pods on the most populated node in excess of an even spread, summed over all workloads.
    node_excess: int


def run() -> None:
    for key in (ZONE_LABEL, RACK_LABEL):
        benchmark_topology_key(key, _UNLABELLED_COUNTS)


def benchmark_topology_key(topology_key: str, cluster_sizes: Iterable[int]) -> None:
    rows = []
    with ControlPlane(real_nodes=True) as control_plane:
        for node_count in cluster_sizes:
            node_sets = build_uniform_nodes(node_count), generate_mixed_nodes(node_count, random.Random(node_count))
            for unlabelled_count in _UNLABELLED_COUNTS[node_count]:
                cells = (
                    _compare_with_baseline(control_plane, topology_key, nodes)
                    for node_set in node_sets
                    for nodes in _generate_unlabelled_layouts(node_set, unlabelled_count)
                )
                rows.append((f"{unlabelled_count} of {node_count}", f"{unlabelled_count / node_count:.0%}", *cells))
    title = (
        f"{topology_key}, default → injected: "
        f"workloads of {len(_SMALL_REPLICA_COUNTS)} with an empty domain / excess pods on a node"
    )
    layouts = (f"{sizes}, {layout}" for sizes in ("even", "uneven") for layout in ("scattered", "together"))
    print_table(title, ("unlabelled", "share", *layouts), rows)


def _compare_with_baseline(control_plane: ControlPlane, topology_key: str, node_templates: list[NodeTemplate]) -> str:
    with ThreadPoolExecutor() as executor:
        baseline, injected = executor.map(
            partial(_schedule_workloads, control_plane, topology_key, node_templates), (False, True)
        )
    return (
        f"{baseline.missing_domain_count} → {injected.missing_domain_count} / "
        f"{baseline.node_excess} → {injected.node_excess}"
    )


def _generate_unlabelled_layouts(
    node_templates: list[NodeTemplate], unlabelled_count: int
) -> Iterator[list[NodeTemplate]]:
    """Yield two layouts: unlabelled nodes distributed round-robin over the zones, then concentrated zone by zone."""
    for ordered_templates in (node_templates, sorted(node_templates, key=lambda template: template.zone)):
        yield [
            template._replace(labelled=index >= unlabelled_count) for index, template in enumerate(ordered_templates)
        ]


def _schedule_workloads(
    control_plane: ControlPlane, topology_key: str, node_templates: list[NodeTemplate], inject: bool
) -> UnlabelledNodesResult:
    pool = SandboxNodePool(control_plane, node_templates, topology_key=topology_key)
    constraints_by_key = PolicyResolver(
        Config.model_validate({"spread": {"levels": [{"topologyKey": topology_key}]}})
    ).cluster_policy.spread_constraints
    for index, replicas in enumerate(_SMALL_REPLICA_COUNTS + _LARGE_REPLICA_COUNTS):
        selector = {"labelSelector": {"matchLabels": {"app": f"app-{index}"}}}
        constraints = [constraint | selector for constraint in constraints_by_key.values() if inject]
        pool.apply_workload("ReplicaSet", f"app-{index}", replicas, topologySpreadConstraints=constraints)
    scheduled_workloads = pool.wait_for_scheduling().values()
    pool.remove()
    missing_domain_count = sum(len(pods) == 3 and pool.format_zones(pods) != "abc" for pods in scheduled_workloads)
    return UnlabelledNodesResult(
        missing_domain_count, sum(pool.compute_excess(pods)[1] for pods in scheduled_workloads)
    )
