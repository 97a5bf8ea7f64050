"""Measures `spread.merge`, and the steering of Parallel StatefulSets, against a baseline without Podwright.

tests/integration/admission/test_spread_comparison.py has a smaller version of this benchmark.
"""

import random

from bench.measure import print_table
from tests.support import pools
from tests.support.pools import SandboxNodePool
from tests.support.scenarios import merge_comparison as scenario
from tests.support.scenarios.spread_comparison import compare_runs
from tests.support.webhook_cluster import WebhookCluster
from webhook.errors import PodwrightError
from webhook.sandbox.binaries import DEFAULT_VERSION


def run(workload_count: int = 20) -> None:
    failures = _run_parallel_sets(workload_count)
    failures += _run_shapes("imbalanced", scenario.IMBALANCED_NODES, workload_count)
    failures += _run_shapes("uneven", scenario.generate_uneven_nodes(random.Random(1)), workload_count)
    if failures:
        raise PodwrightError("the results miss their targets:\n" + "\n".join(failures))


def _run_shapes(cluster_name: str, node_templates: list[pools.NodeTemplate], workload_count: int) -> list[str]:
    with WebhookCluster.start(DEFAULT_VERSION, replica_count=2, use_rbac=True, controllers=True) as cluster:
        pools.configure_with_rbac(cluster)
        runs = scenario.run_shapes(cluster, node_templates, workload_count)
    cells = {
        name: ["{}, {} → {}".format(*(run.at_risk_counts[name] for run in runs))] for name in runs[0].at_risk_counts
    }
    for comparison in compare_runs(*(run.variant for run in runs)):
        cells[comparison.kind].append(
            f"{comparison.baseline}, {comparison.baseline_repeat} → {comparison.with_podwright}"
        )
    print_table(
        f"{cluster_name.title()}: baseline, repeated baseline → Podwright, summed over {workload_count} Deployments",
        ("shape", "lose their majority", "excess in a zone", "excess on a node", "Pending", "off preferred nodes"),
        [(name, *row) for name, row in cells.items()],
    )
    return [f"{cluster_name}: {failure}" for failure in scenario.iter_shape_failures(runs, workload_count)]


def _run_parallel_sets(set_count: int) -> list[str]:
    replica_counts = [3 + index % 7 for index in range(set_count)]
    full_zone = [node._replace(utilization=1) if node.zone == "c" else node for node in scenario.IMBALANCED_NODES]
    rows = []
    with WebhookCluster.start(DEFAULT_VERSION, replica_count=2, use_rbac=True, controllers=True) as cluster:
        pools.configure_with_rbac(cluster, upkeep={"action": "order"})
        for name, prefix, node_templates in (
            ("baseline", "baseline", scenario.IMBALANCED_NODES),
            ("Podwright", "enabled", scenario.IMBALANCED_NODES),
            ("Podwright, one zone full", "enabled", full_zone),
        ):
            zones = scenario.run_parallel_sets(
                SandboxNodePool.from_cluster(cluster, node_templates, prefix), replica_counts
            )
            rows.append((name, sum(map(scenario.is_even, zones)), "".join(zones).count("-")))
    print_table(f"{set_count} Parallel StatefulSets of 3 to 9 members", ("variant", "even", "Pending pods"), rows)
    failures = [f"{name}: {pending_count} members are Pending" for name, _, pending_count in rows if pending_count]
    return failures + ([] if rows[1][1] == set_count else [f"only {rows[1][1]} Parallel StatefulSets are even"])
