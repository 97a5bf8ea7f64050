"""Smaller versions of bench/spread_comparison.py and bench/merge_comparison.py."""

import random

import pytest

from tests.support import pools
from tests.support.scenarios import merge_comparison
from tests.support.scenarios.spread_comparison import (
    KINDS,
    STATEFUL_SET_WITH_VOLUMES,
    compare_runs,
    generate_workloads,
    run_variants,
)
from tests.support.webhook_cluster import WebhookCluster, get_applied_annotation
from webhook.api.selectors import HOSTNAME_LABEL, ZONE_LABEL


@pytest.fixture(scope="module")
def cluster(kubernetes):
    with WebhookCluster.start(kubernetes, replica_count=2, use_rbac=True, controllers=True) as cluster:
        yield cluster


def test_spread_is_no_worse_than_baseline_unless_selector_has_all_labels(cluster):
    counts_by_kind = dict.fromkeys(KINDS, 3) | {STATEFUL_SET_WITH_VOLUMES: 12}
    workloads = generate_workloads(random.Random(1), counts_by_kind, max_replicas=4)
    with_volumes = [workload for workload in workloads if workload.kind == STATEFUL_SET_WITH_VOLUMES]
    # A negative control: replicas with different `release` labels do not match each other's selector.
    faulty_override = {"namespaces": ["faulty-*"], "spread": {"owners": {"StatefulSet": ["app", "release"]}}}
    # Zone a is less utilized, so it gets every replica whose selector matches no pod. Equal nodes would be random.
    node_templates = [pools.NodeTemplate(zone, utilization=0 if zone == "a" else 0.2) for zone in "abcabc"]
    pools.configure_with_rbac(cluster, overrides=[faulty_override])
    variants = [("baseline", workloads), ("baseline", workloads), ("enabled", workloads), ("faulty", with_volumes)]
    runs = *baseline_runs, default_run, faulty_run = run_variants(cluster, node_templates, variants)
    default_comparisons = list(compare_runs(*baseline_runs, default_run))
    faulty_comparisons = list(compare_runs(*baseline_runs, faulty_run))
    print("", *default_comparisons, *faulty_comparisons, sep="\n")
    assert [run.has_constraints for run in runs] == [{False}, {False}, {True}, {True}]
    assert [comparison for comparison in default_comparisons if comparison.is_worse] == []
    assert "zone_excess" in [comparison.metric_name for comparison in faulty_comparisons if comparison.is_worse]


def test_merge_protects_majority_and_is_no_worse_than_baseline(cluster):
    pools.configure_with_rbac(cluster)
    runs = merge_comparison.run_shapes(cluster, merge_comparison.IMBALANCED_NODES, count_per_shape=2)
    print("", *(run.at_risk_counts for run in runs), sep="\n")
    assert list(merge_comparison.iter_shape_failures(runs, count_per_shape=2)) == []
    for shape_name in ("soft-hostname", "hard-hostname", "spot-in-every-zone"):
        assert runs[0].at_risk_counts[shape_name] == 2


def test_merged_pod_is_valid_when_constraints_have_match_label_keys(cluster):
    pools.configure_with_rbac(cluster)
    pool = pools.SandboxNodePool.from_cluster(cluster, pools.build_uniform_nodes(3))
    constraint = {"maxSkew": 1, "whenUnsatisfiable": "ScheduleAnyway", "labelSelector": {"matchLabels": {"app": "web"}}}
    constraints = [
        constraint | {"topologyKey": ZONE_LABEL, "matchLabelKeys": ["release"]},
        constraint | {"topologyKey": HOSTNAME_LABEL, "matchLabelKeys": ["pod-template-hash"]},
    ]
    pool.apply_workload("Deployment", "web", 1, {"release": "1"}, topologySpreadConstraints=constraints)
    [pod] = pool.wait_for_scheduling()["web"]
    label_keys = [set(item["labelSelector"]["matchLabels"]) for item in pod["spec"]["topologySpreadConstraints"]]
    assert (label_keys, get_applied_annotation(pod)) == (
        [{"app", "pod-template-hash"}, {"app"}],
        "spread: spread.merge",
    )


def test_parallel_stateful_sets_are_even(cluster):
    pools.configure_with_rbac(cluster, upkeep={"action": "order"})
    pool = pools.SandboxNodePool.from_cluster(cluster, merge_comparison.IMBALANCED_NODES)
    zones = merge_comparison.run_parallel_sets(pool, [3, 5, 6, 9])
    assert all(map(merge_comparison.is_even, zones)), zones


def test_parallel_stateful_set_is_scheduled_when_one_zone_is_full(cluster):
    pools.configure_with_rbac(cluster, upkeep={"action": "order"})
    node_templates = [pools.NodeTemplate("a"), pools.NodeTemplate("b"), pools.NodeTemplate("c", utilization=1)]
    pool = pools.SandboxNodePool.from_cluster(cluster, node_templates)
    [zones] = merge_comparison.run_parallel_sets(pool, [6])
    assert set(zones) == {"a", "b"}
    assert all("steer" in get_applied_annotation(pod) for pod in cluster.api.list_objects("Pod", pool.name))


def test_uneven_parallel_stateful_set_becomes_even_when_it_grows(cluster):
    pools.configure_with_rbac(cluster, upkeep={"action": "order"})
    pool = pools.SandboxNodePool.from_cluster(cluster, merge_comparison.IMBALANCED_NODES)
    pool.add_storage_class()
    pool.add_volumes("abc" * 6)
    for name in ("running", "stopped"):
        for ordinal, zone in enumerate("aab"):
            pool.add_volumes(zone, claimRef={"namespace": pool.name, "name": f"data-{name}-{ordinal}"})
    # While it is scaled to 0, only its volumes show where the members of `stopped` are.
    for replica_counts, expected in (((3, 3), ["aab"] * 2), ((3, 0), ["aab"]), ((6, 6), ["aabbcc"] * 2)):
        for name, replicas in zip(("running", "stopped"), replica_counts, strict=True):
            merge_comparison.apply_parallel_set(pool, name, replicas)
        assert list(map(pool.format_zones, pool.wait_for_scheduling().values())) == expected
