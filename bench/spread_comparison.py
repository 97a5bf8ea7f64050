"""Compares the spread of generated workloads under the default config with a baseline without Podwright.

Each variant runs on an identical node pool. The baseline runs twice, to measure the scheduler's run-to-run noise.
tests/integration/admission/test_spread_comparison.py is a smaller version of this benchmark.
"""

import random
from collections import defaultdict
from collections.abc import Sequence

from bench.measure import print_table
from tests.support import pools
from tests.support.pools import NodeTemplate, build_uniform_nodes, generate_mixed_nodes
from tests.support.scenarios.spread_comparison import KINDS, compare_runs, generate_workloads, run_variants
from tests.support.webhook_cluster import WebhookCluster
from webhook.errors import PodwrightError
from webhook.sandbox.binaries import DEFAULT_VERSION


def run(seeds: Sequence[int] = (1, 2, 3)) -> None:
    rows, regressions = [], []
    for seed in seeds:
        rng = random.Random(seed)
        cluster_name, node_templates = [
            ("uneven zones", [NodeTemplate(zone) for zone in "aaaaabbbc"]),
            ("even", build_uniform_nodes(6)),
            ("uneven nodes", generate_mixed_nodes(12, rng)),
        ][seed % 3]
        workloads = generate_workloads(rng, dict.fromkeys(KINDS, 8), max_replicas=9)
        with WebhookCluster.start(DEFAULT_VERSION, use_rbac=True, controllers=True) as cluster:
            pools.configure_with_rbac(cluster)
            variants = [(prefix, workloads) for prefix in ("baseline", "baseline", "enabled")]
            runs = run_variants(cluster, node_templates, variants)
        if [variant_run.has_constraints for variant_run in runs] != [{False}, {False}, {True}]:
            raise PodwrightError("spread constraints were missing with Podwright, or present in a baseline run")
        cells_by_kind = defaultdict(list)
        for comparison in compare_runs(*runs):
            cells_by_kind[comparison.kind].append(
                f"{comparison.baseline}, {comparison.baseline_repeat} → {comparison.with_podwright}"
            )
            if comparison.is_worse:
                regressions.append(f"seed {seed}: {comparison}")
        rows += [(seed, cluster_name, kind, *cells) for kind, cells in cells_by_kind.items()]
    header = ("seed", "cluster", "kind", "excess in a zone", "excess on a node", "Pending", "off preferred nodes")
    print_table("Baseline, repeated baseline → Podwright, summed over 8 workloads", header, rows)
    if regressions:
        raise PodwrightError("spread is worse than the baseline:\n" + "\n".join(regressions))
