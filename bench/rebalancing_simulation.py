"""Runs the rebalancing simulation for each `upkeep.action` on three cluster layouts."""

import random

from bench.measure import print_table
from tests.support.scenarios.rebalancing_simulation import (
    BASELINE,
    SimulationResult,
    assert_moves_were_harmless,
    simulate_rebalancing,
    start_simulation_cluster,
)
from tests.support.upkeep import IMBALANCED_NODES
from webhook.api.selectors import ZONE_LABEL
from webhook.sandbox.builders import RACK_LABEL

_HEADER = (
    "cluster",
    "action",
    "skewed of 320",
    "moves",
    "evictions",
    "availability drops",
    "condition changes",
    "preemptions",
    "Pending",
    "patches per created pod",
)


def run() -> dict[str, dict[str, SimulationResult]]:
    """Print the results, and return them by cluster layout and action."""
    layouts = {
        "typical": (generate_typical_nodes(), [RACK_LABEL], (BASELINE, "report", "order", "move")),
        "imbalanced": (IMBALANCED_NODES, [RACK_LABEL], (BASELINE, "report", "order", "move")),
        "typical, zone and rack": (generate_typical_nodes(), [ZONE_LABEL, RACK_LABEL], ("report", "move")),
    }
    results: dict[str, dict[str, SimulationResult]] = {layout: {} for layout in layouts}
    for layout, (nodes, topology_keys, actions) in layouts.items():
        for action in actions:
            with start_simulation_cluster(None, topology_keys, action) as cluster:
                results[layout][action] = simulate_rebalancing(cluster, nodes, topology_keys, action)
    rows = [
        (
            layout,
            action,
            sum(result.skewed_counts.values()),
            result.move_count,
            result.eviction_count,
            result.availability_drops,
            len(result.condition_changes),
            result.preemption_count,
            result.pending_count,
            f"{result.patches_per_pod:.2f}",
        )
        for layout, results_by_action in results.items()
        for action, result in results_by_action.items()
    ]
    print_table("A simulated month of 20 Deployments", _HEADER, rows)
    for layout, results_by_action in results.items():
        assert_moves_were_harmless(results_by_action["move"], layout)
    return results


def generate_typical_nodes(seed: int = 1) -> list[tuple[str, int, float]]:
    """Return the racks of `IMBALANCED_NODES`, with a random CPU count and utilization for each node."""
    rng = random.Random(seed)
    return [(rack, rng.choice([8, 16, 32]), rng.uniform(0, 0.6)) for rack, *_ in IMBALANCED_NODES]
