"""Tests of skew detection, rebalance plans and simulated outages in the topology report, without a cluster."""

import click
import pytest

from tests.support.topology_report import (
    OPERATOR_KIND,
    build_collector,
    build_running_workload,
    build_zone_nodes,
    compute_topology,
)
from webhook.api.annotations import MOVING_LABEL, SPREAD_ANNOTATION
from webhook.api.selectors import HOSTNAME_LABEL, ZONE_LABEL
from webhook.output.text.topology import render_topology_report
from webhook.reports.topology.coverage import ReasonCount
from webhook.sandbox import builders
from webhook.sandbox.builders import RACK_LABEL


def build_nodes(unready_nodes=""):
    """Return nodes a, b and c, each with 8 CPUs and in the zone of its name. Rack 1 contains a and b."""
    nodes = [
        builders.build_node(name, {ZONE_LABEL: name, RACK_LABEL: rack}) for name, rack in zip("abc", "112", strict=True)
    ]
    for node in nodes:
        node["status"]["conditions"][0]["status"] = "Unknown" if node["metadata"]["name"] in unready_nodes else "True"
    return nodes


def compute_web_topology(*workloads, unready_nodes="", **options):
    return next(
        result
        for result in compute_topology(build_nodes(unready_nodes), *workloads, **options).results
        if result.name == "web"
    )


def build_spread_spec(key, max_skew=1):
    return {
        "topologySpreadConstraints": [{"topologyKey": key, "maxSkew": max_skew, "whenUnsatisfiable": "ScheduleAnyway"}]
    }


@pytest.mark.parametrize(
    ("workload", "expected_skewed", "expected_plan"),
    [
        (build_running_workload("abc"), False, None),
        (build_running_workload("ab"), False, None),
        (
            build_running_workload("aa"),
            True,
            "1 move to zone b would rebalance it; Podwright makes it with upkeep.action: move",
        ),
        (
            build_running_workload("aaaaaa"),
            True,
            "4 moves to zone b, c would rebalance it; Podwright makes them with upkeep.action: move",
        ),
        (build_running_workload("aaa", **build_spread_spec(ZONE_LABEL, 3)), False, None),
        (
            build_running_workload("aaa", **build_spread_spec(HOSTNAME_LABEL)),
            True,
            "2 moves to zone b, c would rebalance it; Podwright makes them with upkeep.action: move",
        ),
        (build_running_workload("aaa", namespace="kube-system", **build_spread_spec(ZONE_LABEL)), False, None),
        (build_running_workload("aaa", kind="Job"), False, None),
        (build_running_workload("aaa", kind="Job", **build_spread_spec(ZONE_LABEL)), False, None),
        (
            build_running_workload("aaa", annotations={SPREAD_ANNOTATION: "off"}),
            False,
            'its pods are annotated podwright.dev/spread: "off"',
        ),
        (
            build_running_workload("aaa", nodeSelector={ZONE_LABEL: "a"}),
            False,
            "as even as it can be: its node selector, affinity and tolerations allow only zone a",
        ),
        (
            build_running_workload("aab", kind="StatefulSet", with_claims=True),
            False,
            "as even as it can be: its volumes allow only zone a, b",
        ),
        (
            build_running_workload("aaab", kind="StatefulSet", with_claims=True),
            False,
            "as even as it can be: no node in zone b can attach its volumes and hold another of its pods",
        ),
        (
            build_running_workload("aaa", kind="StatefulSet"),
            True,
            "restart it, since no pod is moved while a StatefulSet allows no extra pod, and upkeep.evictFirst is false",
        ),
        (
            build_running_workload("caa", unready_count=1),
            True,
            "no pod is moved while not all of its replicas are ready",
        ),
    ],
)
def test_topology_reports_only_avoidable_skew_and_explains_it(workload, expected_skewed, expected_plan):
    result = compute_web_topology(workload)
    assert (result.skewed, result.remedy) == (expected_skewed, expected_plan)
    assert [risk.topology_key for risk in result.levels if risk.skewed] == [ZONE_LABEL] * expected_skewed


@pytest.mark.parametrize(
    ("full_zones", "expected_zones", "expected_plan"),
    [
        ("", "bc", "2 moves to zone b, c would rebalance it"),
        ("b", "c", "1 move to zone c would help, and then no node in zone b has free capacity for another of its pods"),
        ("bc", "", "no pod is moved while no node in zone b, c has free capacity for another of its pods"),
    ],
)
def test_rebalance_plan_targets_only_zones_with_capacity(full_zones, expected_zones, expected_plan):
    result = compute_web_topology(
        build_running_workload("aaa"), build_running_workload(full_zones, "agent", "DaemonSet", "kube-system", cpu="8")
    )
    assert ("".join(move.to[ZONE_LABEL] for move in result.moves), result.remedy.partition(";")[0]) == (
        expected_zones,
        expected_plan,
    )


@pytest.mark.parametrize(
    ("settings", "expected_condition"),
    [
        ({"upkeep": {"action": "move"}}, "once the skew has lasted for upkeep.moveAfter"),
        ({"upkeep": {"action": "move"}, "mode": "observe"}, "with mode: enforce"),
        ({"upkeep": {"action": "none"}, "mode": "observe"}, "with upkeep.action: move and mode: enforce"),
    ],
)
def test_rebalance_plan_names_missing_settings(settings, expected_condition):
    assert compute_web_topology(build_running_workload("aa"), **settings).remedy.endswith(
        f"Podwright makes it {expected_condition}"
    )


def test_rebalance_plan_stops_at_maximum_move_count():
    result = compute_web_topology(build_running_workload("a" * 200, cpu="1m"))
    assert (len(result.moves), "more would follow" in result.remedy) == (50, True)


def test_topology_evaluates_requested_key_when_workload_has_no_constraint_for_it():
    assert not compute_web_topology(build_running_workload("ab")).skewed
    result = compute_web_topology(build_running_workload("ab"), topology_keys=[RACK_LABEL])
    assert (result.skewed, result.moves, "add the key" in result.remedy) == (True, (), True)


def test_topology_counts_only_ready_replicas_on_ready_nodes():
    assert compute_web_topology(build_running_workload("abc")).quorum_survives
    for result in (
        compute_web_topology(build_running_workload("abc"), unready_nodes="a"),
        compute_web_topology(build_running_workload("abc", unready_count=1)),
    ):
        assert (result.replicas, result.unready, result.unplaced, result.quorum_survives) == (2, 1, 0, False)
        assert (result.levels[0].domains, result.skewed) == ({"b": 1, "c": 1}, False)
    result = compute_web_topology(build_running_workload("aa"), unready_nodes="a")
    assert (result.replicas, result.worst_share, result.quorum_survives, result.skewed) == (0, 1, False, False)


def test_outages_report_impact_of_losing_each_domain():
    report = compute_topology(
        build_nodes(),
        build_running_workload("aa", "colocated"),
        build_running_workload("ab", "pair"),
        build_running_workload("b", "single"),
        build_running_workload("c", "db", "StatefulSet", with_claims=True),
        build_running_workload("c", "pinned", nodeSelector={ZONE_LABEL: "c"}),
        build_running_workload("abc", "agent", "DaemonSet", cpu="4"),
        spread={"levels": [{"topologyKey": ZONE_LABEL}, {"topologyKey": RACK_LABEL}]},
    )
    assert {
        outage.domain: (
            outage.workloads_down,
            outage.quorums_lost,
            outage.single_replicas_down,
            outage.displaced,
            outage.without_room,
        )
        for outage in report.outages
    } == {
        "a": (1, 1, 0, 3, 0),
        "b": (0, 1, 1, 2, 0),
        "c": (0, 0, 2, 2, 2),
        "1": (2, 0, 1, 5, 3),
        "2": (0, 0, 2, 2, 2),
    }


def test_outages_count_quorums_only_for_quorum_workloads_and_volume_bound_pods_apart():
    report = compute_topology(
        build_nodes(),
        build_running_workload("ab", "pair"),
        build_running_workload("aab", "db", "StatefulSet", with_claims=True),
        build_running_workload("aa", "pinned", nodeSelector={ZONE_LABEL: "a"}),
        build_running_workload("bc", "down", unready_count=2),
    )
    assert {
        outage.domain: (outage.survivors, outage.quorum_workloads_lost, outage.without_room, outage.volume_bound)
        for outage in report.outages
    } == {"a": (1, 1, 4, 2), "b": (3, 0, 1, 1), "c": (3, 0, 0, 0)}


def test_topology_counts_neither_workers_nor_standbys_as_replicas():
    deployment, replica_set, *pods = build_running_workload("abca")
    deployment["spec"]["replicas"] = replica_set["spec"]["replicas"] = 1
    for pod in pods[1:]:
        pod["metadata"]["ownerReferences"] = replica_set["metadata"]["ownerReferences"]
    pods[3]["metadata"]["labels"] |= {MOVING_LABEL: "hash"}
    results = compute_topology(build_nodes(), [deployment, replica_set, *pods]).results
    assert {(result.kind, result.name, result.member_count, *result.standbys) for result in results} == {
        ("Deployment", "web", 1, "web-3"),
        ("Pod", "web-1", 1),
        ("Pod", "web-2", 1),
    }
    audited_workloads = build_collector([deployment, replica_set, *pods]).workloads
    assert {workload.name: len(workload.replicas) for workload in audited_workloads} == {
        "web": 1,
        "web-1": 1,
        "web-2": 1,
    }


def test_coverage_gives_workload_reason_before_setting():
    report = compute_topology(
        build_nodes(),
        build_running_workload("ab", "web"),
        build_running_workload("ab", "api"),
        build_running_workload("ab", "db", "StatefulSet"),
        build_running_workload("ab", "broker", OPERATOR_KIND),
        build_running_workload("a", "single"),
        upkeep={"action": "order"},
    )
    spread, ordered, movable = report.coverage.values()
    assert (spread.workloads, spread.reasons) == (3, [ReasonCount("spread.owners does not list their owner's kind", 1)])
    assert (ordered.workloads, movable.workloads) == (2, 0)
    assert ReasonCount("it is a StatefulSet, which ignores deletion costs", 1) in ordered.reasons
    assert movable.reasons[0] == ReasonCount("upkeep.action is order", 2)


def test_evacuation_gives_reason_for_each_pod_that_cannot_be_moved():
    nodes = build_nodes()
    nodes[2]["spec"]["taints"] = [{"key": "podwright.dev/evacuate", "effect": "NoSchedule"}]
    db = build_running_workload("cc", "db", "StatefulSet", with_claims=True)
    db[2]["spec"]["volumes"] = []
    bare_pod = build_running_workload("c", "bare")[-1]
    del bare_pod["metadata"]["ownerReferences"]
    report = compute_topology(
        nodes,
        build_running_workload("abc"),
        build_running_workload("c", "dns", namespace="kube-system"),
        build_running_workload("c", "agent", "DaemonSet"),
        build_running_workload("c", "batch", "Job"),
        build_running_workload("c", "tolerant", tolerations=[{"operator": "Exists"}]),
        db,
        [bare_pod],
        upkeep={"action": "move", "evictFirst": True},
    )
    assert {pod.pod: pod.blocked_by for result in report.results for pod in result.evacuating} == {
        "web-2": None,
        "db-0": "no node in zone a, b can attach its volumes and hold another of its pods",
        "db-1": None,
        "dns-0": "its namespace is exempt",
        "batch-0": "it is a Job, and only the pods of Deployments and StatefulSets are moved",
        "bare-0": "it is a Pod, and only the pods of Deployments and StatefulSets are moved",
    }
    text = " ".join(line.strip() for block in render_topology_report(report) for line in block)
    assert "Evacuation: 6 pods left on tainted nodes, 0 moves in flight, 4 cannot be moved." in click.unstyle(text)
    assert all(name in text for name in ("shop/db-0", "kube-system/dns-0", "shop/batch-0", "shop/bare-0"))


def test_topology_lists_replicated_workload_when_no_pod_is_scheduled():
    workloads = build_running_workload(["", ""], unready_count=2), build_running_workload([""], "job", unready_count=1)
    [result] = compute_topology(build_zone_nodes(), *workloads).results
    assert (result.name, result.replicas, result.unplaced, result.quorum_survives) == ("web", 0, 2, False)
